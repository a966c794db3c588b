"""The rules that `tune` tries."""

from typing import NamedTuple

from earmark.decoding.decoder import Rule
from earmark.errors import EarmarkError

GRIDS = ("wide", "standard", "median", "live")


class Grid(NamedTuple):
    rules: list[Rule]
    # A class picks the rule with the best sum of its own score and this much of the class mean.
    # That keeps a class with few events from following its noise.
    pull: float = 0.0


def _boxes(lengths: list[float], absolute: list[float], relative: list[float]) -> list[Rule]:
    limits = [*((a, None) for a in absolute), *((None, r) for r in relative)]
    return [Rule(length=length, absolute=a, relative=r) for length in lengths for a, r in limits]


def _medians(lengths: list[float]) -> list[Rule]:
    return [Rule(method="median" if length else "none", length=length) for length in lengths]


def make_grid(name: str, frame: float, probabilities: bool) -> Grid:
    """`frame` is the scores' frame length. Boxes need scores that are `probabilities`."""

    def useful(*lengths: float) -> list[float]:
        return [length for length in lengths if length >= 2 * frame]

    if name == "standard":  # As published with cSEBBs.
        return Grid(_boxes([0.32, 0.48, 0.64], [0.15, 0.2, 0.3], [1.5, 2, 3]))
    if name == "median":
        return Grid(_medians([step / 5 for step in range(11)]))
    if name == "live":  # These look ahead by half a second at most.
        return Grid(_medians([0, *useful(0.05, 0.1, 0.2, 0.4, 0.6, 1)]), 0.5)
    if name != "wide":
        raise EarmarkError(f"There is no grid {name!r}. Choose from {', '.join(GRIDS)}.")
    lengths = useful(0.04, 0.08, 0.16, 0.24, 0.32, 0.48, 0.64, 0.96, 1.5) or [2 * min(frame, 30)]
    boxes = _boxes(lengths, [0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.6], [1.1, 1.25, 1.5, 2, 3, 5])
    return Grid(boxes * probabilities + _medians([0, *useful(0.05, 0.2, 0.6, 1.4)]), 0.5)
