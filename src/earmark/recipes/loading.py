"""A recipe's settings: its file, the one that it extends, its variants, and the user's changes."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from earmark.errors import EarmarkError, some
from earmark.networks.published import NETWORKS
from earmark.settings import overlaid, read_settings, with_changes

SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def load_recipe(
    recipe: str | os.PathLike[str] | None,
    variants: Iterable[str] = (),
    changes: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    settings = _read(recipe, Path(), []) if recipe else {}
    offered = settings.pop("variants", {})
    for variant in variants:
        if variant not in offered:
            choice = f"Choose from {some(offered, 20)}." if offered else "The recipe has none."
            raise EarmarkError(f"There is no variant {variant!r}. {choice}")
        settings = overlaid(settings, offered[variant])
    settings = with_changes(settings, changes or {})
    network = settings.get("network")
    if isinstance(network, dict) and (like := network.pop("like", None)):
        if like not in NETWORKS:
            raise EarmarkError(f"network.like is {like!r}. Choose from {some(NETWORKS, 20)}.")
        settings["network"] = overlaid(asdict(NETWORKS[like]), network)
    return settings


def _read(recipe: str | os.PathLike[str], beside: Path, chain: list[Path]) -> dict[str, Any]:
    path = SHIPPED.get(str(recipe), beside / recipe)
    if not path.is_file():
        raise EarmarkError(
            f"There is no recipe {str(recipe)!r}. Give {some(SHIPPED, 20)} or a TOML file."
        )
    settings = read_settings(path)
    if path.resolve() in chain or not isinstance(settings, dict):
        raise EarmarkError(f"{path} extends itself, or is not a table of settings.")
    if base := settings.pop("extends", None):
        return overlaid(_read(str(base), path.parent, [*chain, path.resolve()]), settings)
    return settings
