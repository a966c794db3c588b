"""The reference and a system's output as arrays, and the detections at every threshold as trees.

Times are whole microseconds. A clip is a recording, or a reviewed span of one, and is known by its
index. Each class in each clip has one index too: `clip_class = clip * class_count + class`.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from earmark.errors import EarmarkError, some
from earmark.events import Events, microseconds, union
from earmark.metrics import loop, quickest
from earmark.names import match_labels
from earmark.scores import Scores

LOWEST = float(np.finfo(np.float64).min)  # A score of -inf is never a detection.
MOST_SEGMENTS = 2_000_000_000  # In one recording. The stored counts have 32 bits.
MOST_CELLS = 200_000_000  # Rows of a Grid times classes.
BATCH_VALUES = 1 << 18  # Few enough for a batch's trees to stay in the processor's cache.
KEPT_VALUES = 1 << 25  # Scores up to this many stay in memory between two passes.


# Events, and the reference.


class Spans(NamedTuple):
    """Events in microseconds, sorted by clip, class and onset. `score` is their confidence."""

    clip_class: np.ndarray
    onset: np.ndarray
    offset: np.ndarray
    score: np.ndarray

    def take(self, rows: Any) -> Spans:
        return Spans(*(column[rows] for column in self))

    @classmethod
    def joined(cls, parts: Sequence[Spans]) -> Spans:
        """Join sorted tables, of which no two have events of the same class in the same clip."""
        spans = cls(*map(np.concatenate, zip(*parts, strict=True)))
        in_order = (spans.clip_class[1:] >= spans.clip_class[:-1]).all()
        return spans if in_order else spans.take(np.argsort(spans.clip_class, kind="stable"))

    def sorted(self) -> Spans:
        return self.take(np.lexsort((self.onset, self.clip_class)))

    def with_length(self) -> Spans:
        return self.take(self.offset > self.onset)

    def united(self) -> Spans:
        """Merge the events that overlap or touch."""
        opens, closes = union(self.clip_class, self.onset, self.offset)
        return self.take(opens)._replace(offset=self.offset[closes])

    def at(self, times: np.ndarray) -> np.ndarray:
        """Keys for searching, from a time for each row. They sort by `clip_class`, then by time.

        They are complex numbers, which sort by their real part first.
        """
        return self.clip_class + 1j * times

    def middles(self) -> np.ndarray:
        return self.at((self.onset + self.offset) // 2)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Whether each key lies within one of these spans."""
        begun = np.searchsorted(self.at(self.onset), keys, "right")
        return begun > np.searchsorted(np.sort(self.at(self.offset)), keys, "right")

    def plus(self, other: Spans) -> Spans:
        return Spans(*map(np.concatenate, zip(self, other, strict=True))).sorted()


class Verdicts(NamedTuple):
    """What is known, where a reference leaves some time open for some classes."""

    reviewed: Spans  # For every class.
    answered: Spans  # The rows that say yes or no.
    unsure: Spans

    def cover(self, found: Spans, despite_unsure: bool = False) -> np.ndarray:
        """Which detections can be false alarms. The others lie in unknown time.

        They are those that hold the middle of an answered row, or whose own middle lies in one, or
        in reviewed time that is not unsure.
        """
        middle, answers = found.middles(), np.sort(self.answered.middles())
        first = np.searchsorted(answers, found.at(found.onset))
        has_answer = first < np.searchsorted(answers, found.at(found.offset), "right")
        is_reviewed = self.reviewed.holds(middle) & (despite_unsure | ~self.unsure.holds(middle))
        return has_answer | self.answered.holds(middle) | is_reviewed


def ranges(first: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair (i, j) with first[i] <= j < stop[i]."""
    counts = np.maximum(stop - first, 0)
    owner = np.repeat(np.arange(len(first)), counts)
    return owner, np.arange(len(owner)) + (first - (np.cumsum(counts) - counts))[owner]


@dataclass
class Reference:
    """The true events of all clips."""

    recordings: list[str]
    labels: tuple[str, ...]
    durations: np.ndarray  # Microseconds.
    extents: np.ndarray  # How far segments run: for event tables, to the last event if later.
    events: Spans
    tags: np.ndarray  # Whether each class occurs in each recording. Weak labels count.
    verdicts: Verdicts | None = None  # Without them, all the time of every clip is known.

    @cached_property
    def merged(self) -> Spans:
        """The events as intersections need them: with a length, and apart from each other."""
        return self.events.with_length().united()

    @cached_property
    def merged_starts(self) -> np.ndarray:
        """Where each `clip_class` begins in `merged`, and where the last one ends."""
        return np.append(0, np.cumsum(self.per_clip_class(self.merged.clip_class)))

    def per_clip_class(
        self, clip_class: np.ndarray, amounts: np.ndarray | None = None
    ) -> np.ndarray:
        """Counts, or sums of `amounts`, as clips by classes."""
        return np.bincount(clip_class, amounts, self.tags.size).reshape(self.tags.shape)

    def within(self, events: Spans, clips: np.ndarray) -> Spans:
        """Those of `events` that lie in some `clips`."""
        first = np.searchsorted(events.clip_class, clips * len(self.labels))
        stop = np.searchsorted(events.clip_class, (clips + 1) * len(self.labels))
        return events.take(ranges(first, stop)[1])

    def verdicts_within(self, clips: np.ndarray) -> Verdicts | None:
        if self.verdicts is None:
            return None
        return Verdicts(*(self.within(spans, clips) for spans in self.verdicts))


# All the detections that any threshold gives, as trees.
#
# As the threshold falls, a class's detections grow and join. So each is a node that appears at its
# `score` and lives until its parent appears. That is a max-tree, with at most one node a frame.


class Forest(NamedTuple):
    """Nodes by clip and class, in time order, with children before their parent."""

    clip_class: np.ndarray
    start: np.ndarray  # Indices into `times`.
    stop: np.ndarray
    score: np.ndarray
    parent: np.ndarray  # -1 for a root.
    times: np.ndarray

    def spans(self) -> Spans:
        return Spans(self.clip_class, self.times[self.start], self.times[self.stop], self.score)

    def count_changes(self, counted: np.ndarray) -> np.ndarray:
        """By how much the number of `counted` nodes changes as each replaces its children."""
        children = np.bincount(self.parent[counted] + 1, minlength=len(self.clip_class) + 1)
        return counted - children[1:]


def as_they_are(events: Spans) -> Forest:
    """Events with confidences are nodes already: roots without children."""
    start = 2 * np.arange(len(events.clip_class))
    times = np.column_stack([events.onset, events.offset]).ravel()
    return Forest(events.clip_class, start, start + 1, events.score, np.full(len(start), -1), times)


def with_overlaps_merged(events: Spans) -> Forest:
    """At each threshold, events that overlap or touch are one detection."""
    events = events.with_length()
    same_class = events.clip_class[1:] == events.clip_class[:-1]
    if not (same_class & (events.onset[1:] <= events.offset[:-1])).any():
        return as_they_are(events)
    clip_class = np.tile(events.clip_class, 2)
    time = np.concatenate([events.onset, events.offset])
    order = np.lexsort((time, clip_class))
    clip_class, time = clip_class[order], time[order]
    distinct = np.append(True, (clip_class[1:] != clip_class[:-1]) | (time[1:] != time[:-1]))
    clip_class, time = clip_class[distinct], time[distinct]
    point = np.empty(len(order), np.int64)
    point[order] = np.cumsum(distinct) - 1
    begin, end = np.split(point, 2)
    # No event spans two clips or classes, so they can all pass as one clip of one class.
    values = highest_open(begin, end, events.score, len(time) - 1).reshape(-1, 1)
    zero = np.zeros(1, np.int64)
    first = np.array([0, len(values)])
    forest = grow(values, first, time, zero, zero, zero, LOWEST, np.inf)
    return forest._replace(clip_class=clip_class[forest.start])


def highest_open(begin: np.ndarray, end: np.ndarray, score: np.ndarray, size: int) -> np.ndarray:
    """At each index up to `size`, the highest score of the ranges that hold it, or -inf."""
    order = np.argsort(begin, kind="stable")
    run = quickest(_highest_open, steps=size + 3 * len(begin))
    return run(begin[order], end[order], score[order], size)


@loop
def _highest_open(begin: np.ndarray, end: np.ndarray, score: np.ndarray, size: int) -> np.ndarray:
    highest = np.empty(size)
    heap = [(0.0, 0) for _ in range(0)]  # An empty list whose type Numba can tell.
    event = 0
    for index in range(size):
        while event < len(begin) and begin[event] <= index:
            heapq.heappush(heap, (-score[event], end[event]))
            event += 1
        while heap and heap[0][1] <= index:
            heapq.heappop(heap)
        highest[index] = -heap[0][0] if heap else -np.inf
    return highest


def grow(
    values: np.ndarray,
    first: np.ndarray,
    times: np.ndarray,
    bases: np.ndarray,
    columns: np.ndarray,
    classes: np.ndarray,
    floor: float,
    ceiling: float,
) -> Forest:
    """The trees of some `columns` of `values`, which has the frames of clips end to end.

    Clip r has frames `first[r]` to `first[r + 1]`, and in `times` one edge more than that. Its
    `clip_class` indices are `bases[r] + classes`. Scores under `floor` are left out, and those
    over `ceiling` are tied.
    """
    size = len(values) * len(columns)
    clip_class, start, stop, parent = (np.empty(size, np.int64) for _ in range(4))
    score = np.empty(size)
    nodes = clip_class, start, stop, score, parent
    run = quickest(_grow, steps=2 * size)
    count = run(values, first, bases, columns, classes, floor, ceiling, *nodes)
    return Forest(
        clip_class[:count], start[:count], stop[:count], score[:count], parent[:count], times
    )


@loop
def _grow(
    values: np.ndarray,
    first: np.ndarray,
    bases: np.ndarray,
    columns: np.ndarray,
    classes: np.ndarray,
    floor: float,
    ceiling: float,
    clip_class: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    score: np.ndarray,
    parent: np.ndarray,
) -> int:
    # The stack holds the open nodes, over a base of -inf. A node has no number until it closes,
    # so meanwhile its children are chained through `parent`.
    open_score = np.empty(len(values) + 1)
    open_start = np.empty(len(values) + 1, np.int64)
    last_child = np.empty(len(values) + 1, np.int64)
    open_score[0] = -np.inf
    count = 0
    for r in range(len(first) - 1):
        for c in range(len(columns)):
            top, end, column = 0, first[r + 1], columns[c]
            if end == first[r] or values[first[r] : end, column].max() < floor:
                continue
            for frame in range(first[r], end + 1):
                value = -np.inf
                if frame < end and values[frame, column] >= floor:
                    value = min(values[frame, column], ceiling)
                begin, closed = frame + r, -1
                while open_score[top] > value:
                    if closed >= 0:
                        parent[closed] = count
                    child = last_child[top]
                    while child >= 0:
                        sibling = parent[child]
                        parent[child] = count
                        child = sibling
                    begin, closed = open_start[top], count
                    clip_class[count], score[count] = bases[r] + classes[c], open_score[top]
                    start[count], stop[count], parent[count] = begin, frame + r, -1
                    count += 1
                    top -= 1
                if value > open_score[top]:
                    top += 1
                    open_score[top], open_start[top], last_child[top] = value, begin, -1
                if top and closed >= 0:
                    parent[closed], last_child[top] = last_child[top], closed
    return count


# Fixed-length segments: the highest score, and the truth, of each class in each.
#
# A run of segments in which nothing begins or ends is one row, so a long event costs no more than a
# short one.


class Grid:
    """The segments of some clips, end to end. The last of a clip may be short.

    Rows are cut at the references, and at the `times` of the estimate in the clips `clip`.
    """

    def __init__(
        self,
        reference: Reference,
        clips: np.ndarray,
        length: int,
        clip: np.ndarray,
        times: np.ndarray,
    ) -> None:
        self._clips, self._length, self._classes = clips, length, len(reference.labels)
        counts = -(-reference.extents[clips] // length)
        self._first = np.append(0, np.cumsum(counts))
        self._truth = truth = reference.within(reference.events, clips)
        cuts = [
            self._first,
            *self._segments(truth.clip_class // self._classes, truth.onset, truth.offset),
            *self._segments(clip, times, times),
        ]
        self._cuts = np.unique(np.concatenate([c[np.diff(c, prepend=-1) != 0] for c in cuts]))
        self.size = np.diff(self._cuts)  # The number of segments in each row.
        self.clip_of_row = clips[np.searchsorted(self._first, self._cuts[:-1], "right") - 1]
        if counts.max(initial=0) > MOST_SEGMENTS or len(self.size) * self._classes > MOST_CELLS:
            raise EarmarkError(
                f"{reference.recordings[clips[counts.argmax()]]!r} has {counts.max():,} segments. "
                f"The limits are {MOST_SEGMENTS:,} segments, and {MOST_CELLS:,} differing segments "
                "times classes. Check that times are in seconds, or use longer segments."
            )

    @classmethod
    def for_events(cls, reference: Reference, clips: np.ndarray, length: int, found: Spans) -> Grid:
        clip = np.tile(found.clip_class // len(reference.labels), 2)
        return cls(reference, clips, length, clip, np.concatenate([found.onset, found.offset]))

    def _segments(
        self, clip: np.ndarray, onset: np.ndarray, offset: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first segment that each span reaches into, and the one after its last."""
        at = np.searchsorted(self._clips, clip)
        first, stop = self._first[at], self._first[at + 1]
        begin, end = first + onset // self._length, first - (-offset // self._length)
        return np.minimum(begin, stop), np.minimum(end, stop)

    def rows(self, clip: np.ndarray, onset: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """The first row that each span reaches into, and the one after its last."""
        return np.searchsorted(self._cuts, self._segments(clip, onset, offset))

    def paint(self, events: Spans) -> np.ndarray:
        """The highest score of the events that reach into each row, or -inf."""
        clip, column = np.divmod(events.clip_class, self._classes)
        begin, end = self.rows(clip, events.onset, events.offset) + column * len(self.size)
        peaks = highest_open(begin, end, events.score, self._classes * len(self.size))
        return peaks.reshape(self._classes, -1).T

    def truth(self) -> np.ndarray:
        return self.paint(self._truth) > -np.inf


def frame_peaks(values: np.ndarray, begin: np.ndarray, end: np.ndarray, rows: int) -> np.ndarray:
    """The highest score in each row, or -inf. A frame reaches from row `begin` up to row `end`."""
    first, stop = (np.searchsorted(edge, np.arange(rows), "right") for edge in (end, begin))
    filled = np.flatnonzero(stop > first)
    first, last = first[filled], stop[filled] - 1
    before_last = np.maximum.reduceat(values, np.column_stack([first, last]).ravel())[::2]
    peaks = np.full((rows, values.shape[1]), -np.inf)
    peaks[filled] = np.maximum(before_last, values[last])
    return peaks


# A system's output for some clips, in the forms that the criteria ask for.


@dataclass
class EventBatch:
    clips: np.ndarray
    class_count: int
    events: Spans
    until: float = -np.inf  # An operating point's events vanish again at this threshold.

    def forests(self, merge: bool = True) -> Iterator[Forest]:
        yield with_overlaps_merged(self.events) if merge else as_they_are(self.events)

    def segment_peaks(self, reference: Reference, length: int) -> tuple[Grid, np.ndarray]:
        grid = Grid.for_events(reference, self.clips, length, self.events)
        return grid, grid.paint(self.events)

    def clip_peaks(self) -> np.ndarray:
        peaks = np.full((len(self.clips), self.class_count), -np.inf)
        first = np.flatnonzero(np.diff(self.events.clip_class, prepend=-1))
        clip, column = np.divmod(self.events.clip_class[first], self.class_count)
        cells = np.searchsorted(self.clips, clip) * self.class_count + column
        peaks.flat[cells] = np.maximum.reduceat(self.events.score, first)
        return peaks

    def detections(self, threshold: float) -> Spans:
        events = self.events.take(self.events.score > threshold)
        return events._replace(score=np.ones(len(events.clip_class)))


@dataclass
class FrameBatch:
    """The frames of clips end to end, laid out as `grow` describes."""

    clips: np.ndarray
    classes: np.ndarray  # Of the columns of `values`.
    class_count: int  # In the reference.
    values: np.ndarray
    first: np.ndarray
    times: np.ndarray
    until: float = -np.inf

    def forests(self, merge: bool = True) -> Iterator[Forest]:
        return self._grow(LOWEST, np.inf)  # Frames never overlap, so there is nothing to merge.

    def segment_peaks(self, reference: Reference, length: int) -> tuple[Grid, np.ndarray]:
        clip = np.repeat(self.clips, np.diff(self.first) + 1)  # Of each edge.
        grid = Grid(reference, self.clips, length, clip, self.times)
        begin, end = grid.rows(clip, self.times, self.times)
        opens = np.flatnonzero(clip[1:] == clip[:-1])
        return grid, self._peaks(begin[opens], end[opens + 1], len(grid.size))

    def clip_peaks(self) -> np.ndarray:
        row = np.repeat(np.arange(len(self.clips)), np.diff(self.first))
        return self._peaks(row, row + 1, len(self.clips))

    def detections(self, threshold: float) -> Spans:
        least = float(np.nextafter(threshold, np.inf))
        events = Spans.joined([forest.spans() for forest in self._grow(least, least)])
        return events._replace(score=np.ones(len(events.clip_class)))

    def _grow(self, floor: float, ceiling: float) -> Iterator[Forest]:
        step = max(1, 2 * BATCH_VALUES // max(1, len(self.values)))
        bases = self.clips * self.class_count
        for begin in range(0, len(self.classes), step):
            columns = np.arange(begin, min(begin + step, len(self.classes)))
            classes = self.classes[columns]
            yield grow(self.values, self.first, self.times, bases, columns, classes, floor, ceiling)

    def _peaks(self, begin: np.ndarray, end: np.ndarray, rows: int) -> np.ndarray:
        peaks = np.full((rows, self.class_count), -np.inf)
        peaks[:, self.classes] = frame_peaks(self.values, begin, end, rows)
        return peaks


type Batch = EventBatch | FrameBatch


def event_batches(
    events: Spans, reference: Reference, segment: int, until: float = -np.inf
) -> Iterator[EventBatch]:
    """All the clips, in batches that have a bounded number of segments of length `segment`."""
    classes = len(reference.labels)
    cells = np.cumsum(reference.extents // segment + 1) * classes
    cuts = np.flatnonzero(np.diff(cells // (8 * BATCH_VALUES))) + 1
    for clips in np.split(np.arange(len(cells)), cuts):
        inside = reference.within(events, clips) if len(cuts) else events
        yield EventBatch(clips, classes, inside, until)


# A system's output, whatever its form, as batches in the reference's order and classes.


@dataclass(frozen=True)
class OperatingPoints:
    """One system's detections at several thresholds, as an estimate for `evaluate`.

    `tables` has an Events for each threshold, in any order. They give PSDS over those points, and
    the `_f1_optimal` metrics at each class's best point.
    """

    tables: Sequence[Events]


type Output = Events | Mapping[str, Scores] | OperatingPoints


def tables_of(output: Events | OperatingPoints) -> Sequence[Events]:
    return output.tables if isinstance(output, OperatingPoints) else [output]


def to_spans(
    events: Events, clips: Mapping[str, int], classes: Mapping[str, int], count: int
) -> Spans:
    """The events in known recordings and classes. A weak label becomes a point at time zero."""
    clip = np.array([clips.get(name, -1) for name in events.recording], np.int64)
    column = np.array([classes.get(label, -1) for label in events.label], np.int64)
    onset, offset = (microseconds(np.nan_to_num(t)) for t in (events.onset, events.offset))
    score = np.ones(len(events)) if events.confidence is None else events.confidence.astype(float)
    spans = Spans(clip * count + column, onset, offset, np.where(np.isnan(score), 1.0, score))
    return spans.take((clip >= 0) & (column >= 0) & (spans.score > -np.inf)).sorted()


def _classes(labels: Sequence[str], estimated: Sequence[str]) -> dict[str, int]:
    """For each of the estimate's labels that the reference has too, its index there."""
    pairs = match_labels(labels, estimated)
    if estimated and not pairs:
        raise EarmarkError(
            f"No label is in both the reference ({some(labels)}) and the estimate "
            f"({some(estimated)}). Rename one side's, for example with --label-names."
        )
    return {pairs[label]: column for column, label in enumerate(labels) if label in pairs}


class FrameEstimate:
    """Frame scores, read as they are needed. The first pass finds `ends`, `peaks` and `labels`."""

    def __init__(
        self, scores: Mapping[str, Scores], names: Sequence[str], labels: Sequence[str]
    ) -> None:
        self._scores, self._names, self._reference_labels = scores, names, labels
        self._columns: dict[tuple[str, ...], list[int]] = {}
        self._kept: list[FrameBatch] | None = None
        self._ends = np.zeros(len(names), np.int64)
        self._peaks = np.full((len(names), len(labels)), -np.inf)
        self._surveyed = False

    def _survey(self) -> FrameEstimate:
        if not self._surveyed:
            for _ in self.batches():
                pass
        return self

    @property
    def ends(self) -> np.ndarray:
        """Where each clip's scores end."""
        return self._survey()._ends

    @property
    def peaks(self) -> np.ndarray:
        """The highest score of each clip and class."""
        return self._survey()._peaks

    @property
    def labels(self) -> list[str]:
        """The estimate's labels, as it spells them."""
        return list(dict.fromkeys(chain.from_iterable(self._survey()._columns)))

    def batches(self) -> Iterator[FrameBatch]:
        if self._kept is not None:
            yield from self._kept
            return
        kept: list[FrameBatch] = []
        total = 0
        for batch in self._read():
            if not self._surveyed:
                self._peaks[batch.clips] = batch.clip_peaks()
                self._ends[batch.clips] = batch.times[batch.first[1:] + np.arange(len(batch.clips))]
            total += batch.values.size
            kept = [*kept, batch] if total <= KEPT_VALUES else []
            yield batch
        self._kept, self._surveyed = kept or None, True

    def _read(self) -> Iterator[FrameBatch]:
        values, edges, size = [], [], 0
        for clip, name in enumerate(self._names, 1):
            scores = self._scores[name]
            values.append(self._in_order(scores, name))
            edges.append(scores.edges)
            size += values[-1].size
            if size >= BATCH_VALUES or clip == len(self._names):
                joined = values[0] if len(values) == 1 else np.concatenate(values)
                yield FrameBatch(
                    np.arange(clip - len(values), clip),
                    np.arange(len(self._reference_labels)),
                    len(self._reference_labels),
                    np.require(joined, np.float64, ["C", "W"]),
                    np.cumsum([0, *map(len, values)]),
                    microseconds(np.concatenate(edges)),
                )
                values, edges, size = [], [], 0

    def _in_order(self, scores: Scores, name: str) -> np.ndarray:
        """The columns of the reference's classes. A class that the system lacks is -inf."""
        if scores.labels not in self._columns:
            columns = [-1] * len(self._reference_labels)
            for label, column in _classes(self._reference_labels, scores.labels).items():
                columns[column] = scores.labels.index(label)
            first = next(iter(self._columns.values()), columns)
            differs = np.less(first, 0) != np.less(columns, 0)
            if differs.any():
                odd = [
                    self._reference_labels[column] for column in np.flatnonzero(differs).tolist()
                ]
                raise EarmarkError(
                    f"Only one of {self._names[0]!r} and {name!r} has scores for {some(odd)}. "
                    "Every recording needs the same classes."
                )
            self._columns[scores.labels] = columns
        columns = self._columns[scores.labels]
        if columns == list(range(len(scores.labels))):
            return scores.values
        values = scores.values.take(columns, axis=1)
        values[:, np.less(columns, 0)] = -np.inf
        return values


class EventEstimate:
    """One event table, or one for each operating point."""

    def __init__(
        self, output: Events | OperatingPoints, names: Sequence[str | None], labels: Sequence[str]
    ) -> None:
        self.has_points = isinstance(output, OperatingPoints)
        self.tables = tables_of(output)
        self.clips = {name: clip for clip, name in enumerate(names) if name is not None}
        self.labels = list(dict.fromkeys(n for table in self.tables for n in table.labels))
        classes = _classes(labels, self.labels)
        self.spans = [to_spans(table, self.clips, classes, len(labels)) for table in self.tables]
        self.ends = np.zeros(len(names), np.int64)
        for spans in self.spans:
            np.maximum.at(self.ends, spans.clip_class // len(labels), spans.offset)

    @property
    def is_thresholded(self) -> bool:
        """Whether the table says so, or says nothing and has no event under the usual threshold."""
        table = self.tables[0]
        if table.threshold is not None:
            return table.is_thresholded
        return len(table.counted()) == len(table)

    def batches(self, reference: Reference, segment: int) -> Iterator[EventBatch]:
        for point, spans in enumerate(self.spans):
            if self.has_points:  # Each table is alive for a range of made-up thresholds.
                alive = spans._replace(score=np.full(len(spans.clip_class), point + 1.0))
                yield from event_batches(alive, reference, segment, until=point)
            else:
                yield from event_batches(spans, reference, segment)


type Estimate = FrameEstimate | EventEstimate
