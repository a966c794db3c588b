"""The manual's page of training settings has every key, with the default that the code has."""

import re
import tomllib
from functools import reduce
from pathlib import Path
from typing import get_args

import pytest
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from earmark.detection.model import Profile
from earmark.networks.frontend import MelSettings
from earmark.networks.network import Architecture, Gate, NetworkSettings, OwnSettings
from earmark.recipes import experiments
from earmark.synthesis.scenes import SceneSettings
from earmark.training import recipe

PAGE = (Path(__file__).parent.parent / "docs/settings.md").read_text("utf-8")
# For each heading: its class, and the keys that have a table or a sentence of their own.
SECTIONS = {
    "The top level": (recipe.Recipe, "data sources scenes network loop validation offline live"),
    "`data`": (recipe.DataSettings, ""),
    "`sources.NAME`": (recipe.SourceSettings, ""),
    "`loop`": (recipe.LoopSettings, ""),
    "`validation`": (recipe.ValidationSettings, "scenes"),
    "`scenes`": (SceneSettings, ""),
    "`network`": (NetworkSettings, "front_end architecture"),
    "`network.front_end`": (MelSettings, ""),
    "`network.gate`": (Gate, "lift_frames lift_share"),  # Only for models of release 0.2.
    "`offline` and `live`": (Profile, ""),
    "`experiment`": (experiments.Experiment, ""),
    "`test`": (experiments.TestSettings, " ".join(recipe.DataSet.model_fields)),
}


def table(heading):
    """The cells of each row under a heading, by the key in its first cell."""
    section = PAGE.split(f"# {heading}\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| `([\w.]+)` \|(.*)\|$", section, re.MULTILINE)
    return {key: cells.split("|") for key, cells in rows}


def value(cell):
    return tomllib.loads(f"value = {cell.strip('` ')}")["value"] if cell.strip() else None


@pytest.mark.parametrize("heading", SECTIONS)
def test_every_key_has_its_base_value(heading):
    kind, elsewhere = SECTIONS[heading]
    if hasattr(kind, "model_fields"):
        fields = kind.model_fields.items()
        defaults = {key: None if field.is_required() else field.default for key, field in fields}
    else:
        defaults = vars(kind())
    expected = {key: default for key, default in defaults.items() if key not in elsewhere.split()}
    shown = {key: value(cells[0]) for key, cells in table(heading).items()}
    assert shown == to_jsonable_python(expected, exclude_none=True)


def test_every_architecture_has_its_base_values():
    rows = table("`network.architecture`")
    for kind in set(get_args(Architecture)) - {OwnSettings}:  # No recipe describes that one.
        shown = tomllib.loads("\n".join(re.findall("`(.*?)`", rows[kind().name][0])))
        assert shown | {"name": kind().name} == TypeAdapter(kind).dump_python(kind(), mode="json")


@pytest.mark.parametrize(
    ("column", "window", "gpu"), [(0, None, False), (1, None, True), (2, 10, False), (3, 10, True)]
)
def test_a_default_run_has_the_values_shown(column, window, gpu):
    defaults = recipe.fine_tuning_defaults(0.04, window, gpu=gpu, weak_labels=False, frozen=not gpu)
    used = recipe.Recipe.parse(defaults, "defaults").model_dump(mode="json")
    rows = table("A default run")
    assert {f"loop.{key}" for key in defaults["loop"]} <= set(rows)
    for key, cells in rows.items():
        assert value(cells[column]) == reduce(dict.get, key.split("."), used), key
