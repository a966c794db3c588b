"""RealDESED's ten ways to make one table from several annotators' labels.

Votes are counted in continuous time, so frames of any length get what a vote on frames would give.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Literal, get_args

import numpy as np

from earmark.annotators.agreement import quality
from earmark.annotators.panels import Opinion, Panel, panels, tally
from earmark.errors import EarmarkError
from earmark.events import Events
from earmark.times import SECOND

Strategy = Literal[
    "random-fixed",
    "random-epoch",
    "majority",
    "intersection",
    "union",
    "collector",
    "uniform-soft",
    "weighted-soft",
    "majority-reviewed",
    "weighted-reviewed",
]
STRATEGIES = get_args(Strategy)  # In the order of the paper's table.
POWER = 16.0


def combine_annotators(
    events: Events, strategy: str = "majority-reviewed", *, seed: int = 0, power: float = POWER
) -> Events:
    """One opinion. The soft strategies give a confidence, and weigh by quality to a `power`.

    A recording whose rows the strategy cannot use is left out: nobody said that it has no events.
    `random-epoch` is one of its draws, as `random-fixed` is. The trainer draws it anew each time.
    """
    if strategy not in STRATEGIES:
        raise EarmarkError(
            f"There is no strategy {strategy!r}. Choose from {', '.join(STRATEGIES)}."
        )
    if not (0 <= power <= 1000 and seed >= 0):
        raise EarmarkError("The power must be from 0 to 1000, and the seed at least 0.")
    found, rng = panels(events), np.random.default_rng(seed)
    scores = quality(found) if strategy.startswith("weighted") else {}
    soft = strategy.startswith(("weighted", "uniform"))
    rows, durations = [], dict(events.durations)
    for name, panel in sorted(found.items()):
        if not (voters := _voters(panel, strategy, rng)):
            del durations[name]
            continue
        weighted = scores and voters is not panel.accepted
        weights = np.array([scores[who] if weighted else 1.0 for who in voters]) + 1e-12
        weights = (weights / weights.max()) ** power
        least = None if soft else {"intersection": 1.0, "union": 1e-9}.get(strategy, 0.5)
        rows += sorted(_votes(name, voters, weights / weights.sum(), least), key=lambda r: r[1:4])
    table = Events.from_rows(rows, durations)
    reviewed = {name: spans for name, spans in events.reviewed.items() if name in durations}
    return replace(table, labels=events.labels, reviewed=reviewed)


def _voters(panel: Panel, strategy: str, rng: np.random.Generator) -> Mapping[str, Opinion]:
    everyone = panel.unreviewed
    if strategy.endswith("reviewed") and panel.accepted:
        return panel.accepted
    if strategy.startswith("random") and everyone:
        return dict([list(everyone.items())[rng.integers(len(everyone))]])
    if strategy == "collector":
        return {who: own for who, own in everyone.items() if who in panel.creators} or everyone
    return everyone


def _votes(
    recording: str, voters: Mapping[str, Opinion], weights: np.ndarray, least: float | None
) -> Iterator[tuple]:
    """Rows with the share of the vote as confidence, or else where that share is at `least`."""
    for label in sorted({label for opinion in voters.values() for label in opinion}):
        tracks = [opinion.get(label, np.zeros((0, 2), int)) for opinion in voters.values()]
        edges, shares = tally(tracks, list(weights))
        shares = shares.round(6) if least is None else 1.0 * (shares >= least)
        bounds = np.flatnonzero(np.diff(shares, prepend=-1, append=-1))
        for first, stop in pairwise(bounds):
            if shares[first] > 0:
                times = edges[[first, stop]] / SECOND if edges[first] >= 0 else [np.nan] * 2
                yield recording, *times, label, shares[first] if least is None else None
