"""The two ways to cut a class's scores into events: a threshold after a median filter, and boxes.

Everything here works on a stream. `push` takes the next block: the frames' edges in microseconds,
and their scores with a row for each class. `final` marks the last block. Between blocks only a few
segments of each class are kept, so memory does not grow with the length of an event.

The code is NumPy over all classes at once, and not compiled loops, so that `detect` starts quickly.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from earmark.errors import EarmarkError

_FEW_VALUES = 1 << 17  # NumPy takes the medians of so few, so live audio never loads SciPy.
_FLAT = 1e-13  # A slope this small is rounding error between tied scores.
_RATIO_FLOOR = 0.001


# Segments, the table that both methods produce.


class Segments(NamedTuple):
    """Stretches of time in microseconds, sorted by class and then by onset."""

    class_index: np.ndarray  # The row of the scores that the segment was cut from.
    onset: np.ndarray
    offset: np.ndarray
    active: np.ndarray  # True for part of an event, and False for a gap between events.
    area: np.ndarray  # The score, summed over every microsecond.
    extreme: np.ndarray  # The highest score, or for a gap, minus the lowest.

    def take(self, rows: np.ndarray) -> Segments:
        """Select segments by a mask or by indices."""
        if rows.dtype == bool:
            rows = np.flatnonzero(rows)  # Once here is quicker than once for each column.
        return Segments(*(column[rows] for column in self))

    def joined(self, begins: np.ndarray, extreme_of_last: bool = False) -> Segments:
        """Make one segment of each run of rows. `begins` marks the first row of each."""
        if begins.all():
            return self
        first = np.flatnonzero(begins)
        last = np.append(first[1:], len(begins)) - 1
        return Segments(
            self.class_index[first],
            self.onset[first],
            self.offset[last],
            self.active[first],
            np.add.reduceat(self.area, first),
            self.extreme[last] if extreme_of_last else np.maximum.reduceat(self.extreme, first),
        )

    def among_last(self, count: int) -> np.ndarray:
        """Mark the last `count` segments of each class."""
        last = np.ones(len(self.class_index), bool)
        last[:-count] = self.class_index[:-count] != self.class_index[count:]
        return last

    @property
    def confidence(self) -> np.ndarray:
        """The mean score, rounded so that the order of summing cannot move it over a threshold."""
        return np.round(self.area / (self.offset - self.onset), 12)


NO_SEGMENTS = Segments(*(np.zeros(0, kind) for kind in ["i8", "i8", "i8", "?", "f8", "f8"]))


def changes(*columns: np.ndarray) -> np.ndarray:
    """Mark the first row, and each that differs from the row before it in any column."""
    changed = np.ones(len(columns[0]), bool)
    changed[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return changed


def runs(edges: np.ndarray, values: np.ndarray, active: np.ndarray) -> Segments:
    """Cut each class where `active` changes. It and `values` are classes by frames."""
    if not active.size:
        return NO_SEGMENTS
    begins = np.ones(active.shape, bool)
    begins[:, 1:] = active[:, 1:] != active[:, :-1]
    first = np.flatnonzero(begins)
    class_index, frame = np.divmod(first, active.shape[1])
    sign = 2 * active.view(np.int8) - 1  # 1 in an event and -1 in a gap.
    return Segments(
        class_index,
        edges[frame],
        edges[frame + np.diff(first, append=active.size)],
        active.ravel()[first],
        np.add.reduceat((values * np.diff(edges)).ravel(), first),
        np.maximum.reduceat((values * sign).ravel(), first),
    )


def in_order(parts: Sequence[Segments]) -> Segments:
    """Concatenate tables that follow each other in time, and sort the result by class."""
    parts = [part for part in parts if len(part.class_index)]
    if len(parts) < 2:
        return parts[0] if parts else NO_SEGMENTS
    segments = Segments(*map(np.concatenate, zip(*parts, strict=True)))
    return segments.take(np.argsort(segments.class_index, kind="stable"))


def continued(before: Segments, after: Segments) -> Segments:
    """Join the segments of two consecutive blocks, merging those that cross the boundary."""
    if not len(before.class_index):
        return after
    segments = in_order([before, after])
    return segments.joined(changes(segments.class_index, segments.active))


# Decoding frame by frame: a median filter, then a threshold with or without hysteresis.


class MedianFilter:
    """A running median of `length` microseconds, rounded to an odd number of frames.

    At its `ends` the recording is extended by a "mirror" image or by "zero", or else the frames
    without a full window "copy" the nearest frame that has one. A class whose scores stay at or
    under its `idle` score is not filtered, because its median could not exceed that either.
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
        """Return the edges and the medians of the frames that later blocks cannot change."""
        if self._values is not None:
            edges = np.concatenate([self._edges, edges[1:]])
            values = np.concatenate([self._values, values], axis=1)
        elif len(edges) > 1:
            self._reach = int(self._length // (edges[1] - edges[0])) // 2
        else:
            return edges, values
        reach, behind = self._reach, self._behind
        ready = len(edges) - 1
        if not final:
            ready = max(0, ready - reach)
            if self._ends == "copy":
                # The first and the last frames must come out with the frame that they copy.
                ready = max(0, ready - 1)
                if not behind and ready <= reach:
                    ready = 0
        self._behind = reach if ready else behind
        if not ready:
            self._edges, self._values = edges, values
            return edges[:1], values[:, :0]
        before, after = reach - behind, reach if final else 0
        mode: Literal["constant", "symmetric"] = "constant" if self._ends == "zero" else "symmetric"
        padded = np.pad(values, ((0, 0), (before, after)), mode) if before or after else values
        self._edges, self._values = edges[ready:], padded[:, ready:]
        medians = _medians(padded, reach, self._idle)
        if self._ends == "copy" and before + after < ready:
            medians = medians[:, np.arange(ready).clip(before, ready - 1 - after)]
        return edges[: ready + 1], medians


def _medians(padded: np.ndarray, reach: int, idle: np.ndarray | float) -> np.ndarray:
    if not reach:
        return padded
    medians, busy = padded.copy(), padded.max(axis=1) > idle
    if not busy.any():
        return medians[:, reach:-reach]
    if busy.sum() * padded.shape[1] * reach < _FEW_VALUES:
        frames = np.arange(padded.shape[1] - 2 * reach)[:, None] + np.arange(2 * reach + 1)
        windows = padded[busy].take(frames, axis=1)
        medians[busy, reach:-reach] = np.partition(windows, reach)[..., reach]
    else:
        from scipy.ndimage import median_filter

        # Its filter for one dimension is much the faster. The padding keeps the classes apart.
        medians[busy] = median_filter(padded[busy].ravel(), 2 * reach + 1).reshape(busy.sum(), -1)
    return medians[:, reach:-reach]


class FrameDecoder:
    """An event opens when the filtered score is over `opens`, and lasts while it is over `holds`.

    Both have a value for each class. The decoder looks ahead by half of the filter's length.
    """

    def __init__(self, length: int, ends: str, opens: np.ndarray, holds: np.ndarray) -> None:
        self._filter = MedianFilter(length, ends, idle=holds)
        self._opens, self._holds = opens[:, None], holds[:, None]
        self._current = NO_SEGMENTS  # The segment that each class is in.

    def push(self, edges: np.ndarray, values: np.ndarray, final: bool) -> Segments:
        """Return the events that have closed."""
        edges, values = self._filter.push(edges, values, final)
        active = values > self._opens
        if (self._holds < self._opens).any():
            active = self._held_open(active, values <= self._holds)
        segments = continued(self._current, runs(edges, np.where(active, values, 0), active))
        current = segments.among_last(1)
        self._current = segments.take(current)
        return segments.take(segments.active if final else segments.active & ~current)

    def _held_open(self, opens: np.ndarray, closes: np.ndarray) -> np.ndarray:
        """Apply hysteresis: a frame is active if its class opened more recently than it closed."""
        frame = np.arange(1, opens.shape[1] + 1)
        was_active = np.zeros((len(opens), 1), bool)  # Frame 0 stands for all earlier blocks.
        was_active[self._current.class_index, 0] = self._current.active
        last_opened = np.maximum.accumulate(np.where(opens, frame, 0), axis=1)
        last_closed = np.maximum.accumulate(np.where(closes, frame, 0), axis=1)
        return (last_opened > last_closed) | (was_active & (last_closed == 0))

    def open_events(self) -> Segments:
        return self._current.take(self._current.active)

    def settled(self) -> tuple[np.ndarray, np.ndarray]:
        """Return classes, and for each the time before which no new event can begin."""
        return self._current.class_index, self._current.offset


# Event boxes from change points: cSEBBs (Ebbers, Germain, Wichern and Le Roux, 2024).
#
# The change at time t is the mean score over the next L/2 less the mean over the last L/2. A
# candidate runs from a maximum of the change to the next minimum, so it is a stretch in which the
# change does not rise. The change's slope is s(t + L/2) - 2 s(t) + s(t - L/2), which needs no
# running sum and so does not depend on where a block ends.


class Candidates:
    """Cuts each class into candidates and the gaps between them."""

    def __init__(self, length: int) -> None:
        self._half = max(1, length // 2)
        self._edges = np.zeros(0, np.int64)
        self._values: np.ndarray | None = None
        self._done = 0

    def push(self, edges: np.ndarray, values: np.ndarray, final: bool) -> Segments:
        values = _probabilities(values)
        if self._values is None:
            self._done = edges[0]
        else:
            edges = np.concatenate([self._edges, edges[1:]])
            values = np.concatenate([self._values, values], axis=1)
        half, start = self._half, self._done
        end = self._done = max(start, edges[-1] - (0 if final else half))
        keep = max(0, int(np.searchsorted(edges, end - half, "right")) - 1)
        self._edges, self._values = edges[keep:], values[:, keep:]

        points = np.unique(np.concatenate([edges - half, edges, edges + half]).clip(start, end))
        outside = np.zeros((len(values), 1))  # Scores are zero outside the recording.
        padded = np.hstack([outside, values, outside])
        before, now, after = (
            padded.take(np.searchsorted(edges, points[:-1] + shift, "right"), axis=1)
            for shift in (-half, 0, half)
        )
        slope = before  # The sum is made in place, which is quicker.
        slope += after
        slope -= now
        slope -= now
        return runs(points, now, slope <= _FLAT)


def _probabilities(values: np.ndarray) -> np.ndarray:
    if values.size and (values.min() < 0 or values.max() > 1):
        values = np.where(values == -np.inf, 0, values)
        if values.min() < 0 or values.max() > 1:
            raise EarmarkError(
                f"Event boxes need probabilities, but the scores span {values.min():g} to "
                f"{values.max():g}. If they are logits, apply a sigmoid first."
            )
    return values


def bridged(segments: Segments, absolute: float, relative: float, final: bool = True) -> Segments:
    """Join candidates across each gap that is shallow beside the peaks on both of its sides.

    Unless `final`, the last candidate of a class may yet rise, so its gap is left undecided.
    """
    if len(segments.class_index) < 3:
        return segments
    peak, dip = (
        np.maximum(segments.extreme[:-2], segments.extreme[2:]),
        np.abs(segments.extreme[1:-1]),
    )
    bridge = np.zeros(len(segments.class_index), bool)
    bridge[1:-1] = (
        ~segments.active[1:-1]
        & (segments.class_index[:-2] == segments.class_index[2:])
        & (peak - dip < absolute)
        & ((peak + _RATIO_FLOOR) / (dip + _RATIO_FLOOR) < relative)
    )
    if not final:
        bridge &= ~segments.among_last(2)
    begins = changes(segments.class_index, segments.active | bridge)
    # The next gap is judged against the box's last candidate, not against all of it.
    return segments.joined(begins, extreme_of_last=True)


class BoxDecoder:
    """Finds the event boxes whose confidence is over their class's threshold."""

    def __init__(
        self, length: int, absolute: float, relative: float, thresholds: np.ndarray
    ) -> None:
        self._candidates = Candidates(length)
        self._limits = absolute, relative
        self._thresholds = thresholds
        self._undecided = NO_SEGMENTS

    def push(self, edges: np.ndarray, values: np.ndarray, final: bool) -> Segments:
        """Return the boxes that later blocks cannot change."""
        segments = continued(self._undecided, self._candidates.push(edges, values, final))
        segments = bridged(segments, *self._limits, final)
        # The last two candidates may yet be bridged across the gap between them.
        undecided = np.zeros_like(segments.active) if final else segments.among_last(3)
        self._undecided = segments.take(undecided)
        return segments.take(
            segments.active
            & ~undecided
            & (segments.confidence > self._thresholds[segments.class_index])
        )

    def open_events(self) -> Segments:
        """There are none, because a box is not known until it is whole."""
        return NO_SEGMENTS

    def settled(self) -> tuple[np.ndarray, np.ndarray]:
        """Return classes, and for each the time before which no new box can begin."""
        first = self._undecided.take(changes(self._undecided.class_index))
        return first.class_index, first.onset
