"""Stretches of time in many lanes at once. A lane is one label's scores in one recording.

Decoders are NumPy over all lanes, not compiled loops, so that `detect` starts quickly. Between
blocks they keep a few pieces a lane, never the frames of an open event.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Pieces(NamedTuple):
    """Sorted by lane, then by time. Times are microseconds."""

    lane: np.ndarray
    onset: np.ndarray
    offset: np.ndarray
    on: np.ndarray  # Part of an event, or a gap between events.
    area: np.ndarray  # The score, summed over every microsecond.
    extreme: np.ndarray  # The highest score, or for a gap, minus the lowest.

    def take(self, rows: Any) -> Pieces:
        rows = np.flatnonzero(rows) if getattr(rows, "dtype", None) == np.bool_ else rows
        return Pieces(*(column[rows] for column in self))

    def joined(self, begins: np.ndarray, extreme_of_last: bool = False) -> Pieces:
        """One piece for each run of rows. `begins` marks the first row of each."""
        if begins.all():
            return self
        first = np.flatnonzero(begins)
        last = np.append(first[1:], len(begins)) - 1
        return Pieces(
            self.lane[first],
            self.onset[first],
            self.offset[last],
            self.on[first],
            np.add.reduceat(self.area, first),
            self.extreme[last] if extreme_of_last else np.maximum.reduceat(self.extreme, first),
        )

    def among_last(self, count: int) -> np.ndarray:
        """Which rows are among the last `count` of their lane."""
        last = np.ones(len(self.lane), bool)
        last[:-count] = self.lane[:-count] != self.lane[count:]
        return last

    @property
    def confidence(self) -> np.ndarray:
        """The mean score, rounded so that the order of summing cannot move it over a threshold."""
        return np.round(self.area / (self.offset - self.onset), 12)


NO_PIECES = Pieces(*(np.zeros(0, kind) for kind in ["i8", "i8", "i8", "?", "f8", "f8"]))


def changes(*columns: np.ndarray) -> np.ndarray:
    """Which rows differ from the row before in any column. The first does."""
    changed = np.ones(len(columns[0]), bool)
    changed[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return changed


def runs(edges: np.ndarray, values: np.ndarray, on: np.ndarray) -> Pieces:
    """The runs of equal `on`. It and `values` are (lanes, frames)."""
    if not on.size:
        return NO_PIECES
    begins = np.ones(on.shape, bool)
    begins[:, 1:] = on[:, 1:] != on[:, :-1]
    first = np.flatnonzero(begins)
    lane, frame = np.divmod(first, on.shape[1])
    return Pieces(
        lane,
        edges[frame],
        edges[frame + np.diff(first, append=on.size)],
        on.ravel()[first],
        np.add.reduceat((values * np.diff(edges)).ravel(), first),
        np.maximum.reduceat((values * (2 * on.view(np.int8) - 1)).ravel(), first),
    )


def in_order(parts: Sequence[Pieces]) -> Pieces:
    """One table from tables that follow each other in time."""
    parts = [part for part in parts if len(part.lane)]
    if len(parts) < 2:
        return parts[0] if parts else NO_PIECES
    pieces = Pieces(*map(np.concatenate, zip(*parts, strict=True)))
    return pieces.take(np.argsort(pieces.lane, kind="stable"))


def continued(before: Pieces, after: Pieces) -> Pieces:
    """Runs from one block, carried on by the runs from the next."""
    if not len(before.lane):
        return after
    pieces = in_order([before, after])
    return pieces.joined(changes(pieces.lane, pieces.on))
