"""`earmark train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from earmark.cli import printing


def train(
    data: Annotated[Path, Argument(help="The folder that holds the recipe's data.")],
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the model.")],
    recipe: Annotated[str, Option(help="builtin, or a TOML file.")],
    seed: int = 0,
    steps: Annotated[int | None, Option(help="Train for this many steps instead.")] = None,
) -> None:
    """Train a model on scenes mixed from a bank of clips."""
    from earmark import api

    model = api.train(data, output, recipe=recipe, seed=seed, steps=steps)
    figures = model.manifest.provenance["validation"]["offline"]
    value = printing.figure(figures[figures["sharing"]]["cross_validated"], 3)
    printing.say(f"Saved {output}. On held-out sources, {figures['metric']} is {value}.")
