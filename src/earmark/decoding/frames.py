"""Decoding frame by frame: a median filter, then a threshold with or without hysteresis."""

import numpy as np

from earmark.decoding.pieces import NO_PIECES, Pieces, continued, runs


class MedianFilter:
    """A running median of `length` microseconds, with the recording mirrored at its `ends`.

    Or there it is "zero", or the frames without a full window "copy" the nearest that has one.
    The length becomes the nearest odd number of frames, going by the first frame.
    Where a lane stays at or under its `idle` level, so would its median, and it is not filtered.
    """

    def __init__(
        self, length: int, ends: str = "mirror", idle: np.ndarray | float = -np.inf
    ) -> None:
        self._length, self._ends, self._idle = length, ends, idle
        self._reach = 0  # Frames on each side of the centre.
        self._edges = np.zeros(0, np.int64)  # Of the frames not yet given out.
        self._values: np.ndarray | None = None  # Those frames, after `_behind` earlier ones.
        self._behind = 0

    def push(
        self, edges: np.ndarray, values: np.ndarray, final: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take (lanes, frames), and give the edges and values of the frames now settled."""
        if self._values is not None:
            edges = np.concatenate([self._edges, edges[1:]])
            values = np.concatenate([self._values, values], axis=1)
        elif len(edges) > 1:
            self._reach = int(self._length // (edges[1] - edges[0])) // 2
        else:
            return edges, values
        reach, behind = self._reach, self._behind
        ready = max(0, len(edges) - 1 - (0 if final else reach + (self._ends == "copy")))
        if self._ends == "copy" and not (behind or final) and ready <= reach:
            ready = 0
        self._behind = reach if ready else behind
        if not ready:
            self._edges, self._values = edges, values
            return edges[:1], values[:, :0]
        widths = (0, 0), (reach - behind, reach if final else 0)
        padded = np.pad(values, widths, "constant" if self._ends == "zero" else "symmetric")
        self._edges, self._values = edges[ready:], padded[:, ready:]
        medians = _medians(padded, reach, self._idle)
        if self._ends == "copy" and (first := widths[1][0]) <= (last := ready - 1 - widths[1][1]):
            medians = medians[:, np.arange(ready).clip(first, last)]
        return edges[: ready + 1], medians


def _medians(padded: np.ndarray, reach: int, idle: np.ndarray | float) -> np.ndarray:
    if not reach:
        return padded
    medians, busy = padded.copy(), padded.max(axis=1) > idle
    if busy.any():
        from scipy.ndimage import median_filter

        # Its filter for one dimension is much the faster. The padding keeps the lanes apart.
        medians[busy] = median_filter(padded[busy].ravel(), 2 * reach + 1).reshape(busy.sum(), -1)
    return medians[:, reach:-reach]


class FrameDecoder:
    """An event opens when the filtered score is over `opens`, and lasts while it is over `holds`.

    Both have one row a lane. It looks ahead by half of the filter's length.
    """

    def __init__(self, length: int, ends: str, opens: np.ndarray, holds: np.ndarray) -> None:
        self._filter = MedianFilter(length, ends, idle=holds)
        self._opens, self._holds = opens[:, None], holds[:, None]
        self._current = NO_PIECES  # The run that each lane is in.

    def push(self, edges: np.ndarray, values: np.ndarray, final: bool) -> Pieces:
        """The events that have closed."""
        edges, values = self._filter.push(edges, values, final)
        on = values > self._opens
        if (self._holds < self._opens).any():
            frame = np.arange(1, values.shape[1] + 1)
            was_on = np.zeros((len(values), 1), bool)
            was_on[self._current.lane, 0] = self._current.on
            opened = np.maximum.accumulate(np.where(on, frame, np.where(was_on, 0, -2)), axis=1)
            closed = np.maximum.accumulate(np.where(values > self._holds, -1, frame), axis=1)
            on = opened > closed
        pieces = continued(self._current, runs(edges, np.where(on, values, 0), on))
        current = pieces.among_last(1)
        self._current = pieces.take(current)
        return pieces.take(pieces.on if final else pieces.on & ~current)

    def state(self) -> tuple[Pieces, np.ndarray, np.ndarray]:
        """The events that are open; and lanes, with the time before which no other can begin."""
        return self._current.take(self._current.on), self._current.lane, self._current.offset
