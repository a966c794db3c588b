"""Systems as settings for the one trainer."""

import os
from pathlib import Path

from earmark.errors import EarmarkError, some
from earmark.training.recipe import Recipe


def find_recipe(recipe: str | os.PathLike[str]) -> Recipe:
    shipped = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}
    path = shipped.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise EarmarkError(
            f"There is no recipe {str(recipe)!r}. Give {some(shipped)} or a TOML file."
        )
    return Recipe.load(path)
