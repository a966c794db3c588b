"""What counts as a hit in each family of metrics: intersections, matches, segments and tags.

The classes at the end of this file are the criteria. The parts before them do their matching.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from earmark.errors import EarmarkError
from earmark.events import covered
from earmark.metrics import loop, quickest
from earmark.metrics.trees import (
    Batch,
    EventBatch,
    Forest,
    Grid,
    Reference,
    Spans,
    Verdicts,
    ranges,
    with_overlaps_merged,
)

HIT, FALSE_ALARM = -2, -1  # A kind from 0 up is a cross-trigger on that class.
NEVER = -1.0  # In place of a confidence, for a reference that no threshold hits.
MOST_PAIRS = 5_000_000  # More are allowed where there are no more than PAIRS_AN_EVENT.
PAIRS_AN_EVENT = 100


class CountChanges(NamedTuple):
    """When the threshold falls below `score`, a class's count of `kind` grows by `amount`."""

    clip_class: np.ndarray
    score: np.ndarray
    kind: np.ndarray
    amount: np.ndarray

    @classmethod
    def of(
        cls, kind: int, clip_class: np.ndarray, score: np.ndarray, amount: np.ndarray
    ) -> CountChanges:
        rows = np.flatnonzero(amount)
        return cls(clip_class[rows], score[rows], np.full(len(rows), kind), amount[rows])


# The intersection criteria of PSDS (Bilen et al., 2020), at every threshold at once.
#
# A detection is relevant if references of its class cover the share `dtc` of it. Otherwise it is a
# false alarm, and also a cross-trigger on each other class that covers the share `cttc`. A
# reference is a hit if relevant detections cover the share `gtc` of it.


def intersection_changes(
    forest: Forest,
    reference: Reference,
    verdicts: Verdicts | None,
    dtc: float,
    gtc: float,
    cttc: float | None,
) -> Iterator[CountChanges]:
    events, starts, classes = reference.merged, reference.merged_starts, len(reference.labels)
    known = verdicts.cover(forest.spans()) if verdicts else None
    alarms, covers = _classified(forest, events, starts, classes, dtc, cttc or 0.0, known)
    node, kind, amount = alarms.T
    yield CountChanges(forest.clip_class[node], forest.score[node], kind, amount)
    node, _, flips = _hits(forest, events, covers, gtc)
    yield CountChanges.of(HIT, forest.clip_class[node], forest.score[node], flips)


def judge(
    references: np.ndarray, detections: np.ndarray, confidence: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The verdicts of `intersection_f1` on single events, for one label of one recording.

    Spans are rows in microseconds, and references are merged. Gives whether each detection is
    relevant by itself, and the confidence that each reference's hit rests on.
    """

    def as_spans(rows: np.ndarray, score: np.ndarray) -> Spans:
        onset, offset = rows.astype(np.int64).T
        return Spans(np.zeros(len(rows), np.int64), onset, offset, score.astype(float)).sorted()

    right = covered(detections, references) >= _needed(np.diff(detections)[:, 0], 0.5)
    events = as_spans(references, np.ones(len(references)))
    forest = with_overlaps_merged(as_spans(detections[right], confidence[right]))
    _, covers = _classified(forest, events, np.array([0, len(references)]), 1, 0.0, 0.0)
    node, event, flips = _hits(forest, events, covers, 0.5)
    needs = np.full(len(references), NEVER)
    np.maximum.at(needs, event[flips > 0], forest.score[node[flips > 0]])
    return right, needs


def _classified(
    forest: Forest,
    events: Spans,
    starts: np.ndarray,
    classes: int,
    dtc: float,
    cttc: float,
    known: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Call `_classify` with plain arrays, which Numba takes fastest."""
    known = np.ones(len(forest.clip_class), bool) if known is None else known
    nodes = forest.clip_class, forest.start, forest.stop, forest.parent, known, forest.times
    truth = events.clip_class, events.onset, events.offset, starts
    each = classes if cttc else 1  # The classes that a node is compared with.
    steps = (4 + each) * len(known) + each * len(forest.times) + 10 * len(events.onset)
    return quickest(_classify, steps)(*nodes, *truth, classes, dtc, cttc)


def _hits(
    forest: Forest, events: Spans, covers: np.ndarray, gtc: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes, references, and 1 where the node makes the reference a hit or -1 where it ends one."""
    # For each reference, sum its coverage from the highest score down, and see where it suffices.
    node, event, amount = covers[np.lexsort((-forest.score[covers[:, 0]], covers[:, 1]))].T
    total = np.cumsum(amount)
    begins = np.diff(event, prepend=-1) != 0
    coverage = total - (total - amount)[begins][np.cumsum(begins) - 1]
    needed = _needed(events.offset[event] - events.onset[event], gtc)
    return node, event, (coverage >= needed).astype(np.int64) - (coverage - amount >= needed)


@loop
def _needed(length: np.ndarray, share: float) -> np.ndarray:
    """How many microseconds make the share of a length."""
    return np.maximum(1.0, np.rint(share * length))


@loop
def _coverage(times: np.ndarray, onset: np.ndarray, offset: np.ndarray, out: np.ndarray) -> None:
    """How much the references cover up to each of `times`."""
    event, total = 0, 0
    for i in range(len(times)):
        while event < len(onset) and offset[event] <= times[i]:
            total += offset[event] - onset[event]
            event += 1
        out[i] = total + (max(0, times[i] - onset[event]) if event < len(onset) else 0)


@loop
def _add_overlaps(
    rows: list,
    node: int,
    sign: int,
    begin: int,
    end: int,
    onset: np.ndarray,
    offset: np.ndarray,
    event: int,
    last: int,
) -> None:
    """Note how much of each reference from `event` to `last` lies between `begin` and `end`."""
    high = last
    while event < high:
        middle = (event + high) // 2
        event, high = (middle + 1, high) if offset[middle] <= begin else (event, middle)
    while event < last and onset[event] < end:
        rows.append((node, event, sign * (min(end, offset[event]) - max(begin, onset[event]))))
        event += 1


@loop
def _table(rows: list) -> np.ndarray:
    table = np.empty((len(rows), 3), np.int64)
    for i in range(len(rows)):
        table[i, 0], table[i, 1], table[i, 2] = rows[i]
    return table


@loop
def _classify(
    clip_class: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    parent: np.ndarray,
    known: np.ndarray,
    times: np.ndarray,
    event_class: np.ndarray,
    onset: np.ndarray,
    offset: np.ndarray,
    starts: np.ndarray,
    classes: int,
    dtc: float,
    cttc: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of (node, kind, change in its count), and of (node, reference, change in coverage).

    A node's change is its state less its children's, which `inherited` gathers. Only a node that
    is in `known` time can be a false alarm.
    """
    alarms = [(0, 0, 0) for _ in range(0)]  # Empty lists whose type Numba can tell.
    covers = [(0, 0, 0) for _ in range(0)]
    cover = np.empty(len(times), np.int64)
    relevant = np.zeros(len(clip_class), np.int64)
    inherited = np.zeros(len(clip_class) + 1, np.int64)  # The spare last one is the roots' parent.
    reached = np.empty(len(clip_class), np.int64)
    end = 0
    while end < len(clip_class):
        begin, here, low = end, clip_class[end], start[end]
        while end < len(clip_class) and clip_class[end] == here:
            low = min(low, start[end])
            end += 1
        points = slice(low, stop[end - 1] + 1)

        a, b = starts[here], starts[here + 1]
        if a < b:
            _coverage(times[points], onset[a:b], offset[a:b], cover[points])
            for n in range(begin, end):
                length = times[stop[n]] - times[start[n]]
                relevant[n] = cover[stop[n]] - cover[start[n]] >= _needed(length, dtc)
                reached[n] = start[n]
            # A parent changes the coverage between its children, and under those that are not
            # as relevant as it is. So the work is linear in the frames, however deep the tree.
            for n in range(begin, end):
                p = parent[n]
                for node, sign, i, j in (
                    (n, relevant[n], reached[n], stop[n]),
                    (p, relevant[p] * (p >= 0), reached[p], start[n]),
                    (p, (relevant[p] - relevant[n]) * (p >= 0), start[n], stop[n]),
                ):
                    if sign and cover[j] > cover[i]:
                        _add_overlaps(covers, node, sign, times[i], times[j], onset, offset, a, b)
                if p >= 0:
                    reached[p] = stop[n]

        # False alarms first, then cross-triggers on each other class in the recording.
        kind = FALSE_ALARM
        first_class = here - here % classes
        other, last = starts[first_class], starts[first_class + classes]
        while True:
            for n in range(begin, end):
                state = (1 - relevant[n]) * known[n]
                if state and kind >= 0:
                    length = times[stop[n]] - times[start[n]]
                    state = cover[stop[n]] - cover[start[n]] >= _needed(length, cttc)
                if state != inherited[n]:
                    alarms.append((n, kind, state - inherited[n]))
                inherited[n] = 0
                inherited[parent[n]] += state
            other = b if other == a else other
            if not cttc or other == last:
                break
            kind, after = event_class[other] % classes, starts[event_class[other] + 1]
            _coverage(times[points], onset[other:after], offset[other:after], cover[points])
            other = after
    return _table(alarms), _table(covers)


# Matching detections to references one to one, by their edges or by how much they overlap.


def _candidates(
    found: Spans, truth: Spans, earliest: np.ndarray, latest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows: each detection, and the references of its class that begin in its range."""
    near = np.flatnonzero(np.isin(found.clip_class, truth.clip_class))
    keys, found = truth.at(truth.onset), found.take(near)
    first = np.searchsorted(keys, found.at(earliest[near]), "left")
    stop = np.searchsorted(keys, found.at(latest[near]), "right")
    pairs = (stop - first).sum()
    if pairs > max(MOST_PAIRS, PAIRS_AN_EVENT * (len(near) + len(keys))):
        raise EarmarkError(
            f"{pairs:,} pairs of events lie close enough to match, which is over the "
            f"limit of {MOST_PAIRS:,} pairs and of {PAIRS_AN_EVENT} for each event. "
            "Remove repeated rows, or use a smaller collar or a larger --iou."
        )
    index, event = ranges(first, stop)
    return near[index], event


@dataclass(frozen=True)
class Collar:
    """Inclusive tolerances in microseconds. Without `offset`, only onsets are compared."""

    onset: int
    offset: int | None = None
    ratio: float = 0.0  # The offset may also be out by this share of the reference's length.

    def pairs(self, found: Spans, truth: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The rows of every detection and reference of one clip and class that fit each other."""
        row, event = _candidates(found, truth, found.onset - self.onset, found.onset + self.onset)
        if self.offset is None:
            return row, event
        length = truth.offset[event] - truth.onset[event]
        allowed = np.maximum(self.offset, np.rint(self.ratio * length))
        fits = np.abs(found.offset[row] - truth.offset[event]) <= allowed
        return row[fits], event[fits]


@dataclass(frozen=True)
class Overlap:
    """The intersection over union must be strictly over `least`, as in DCASE's few-shot task."""

    least: float

    def pairs(self, found: Spans, truth: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The rows of every detection and reference of one clip and class that fit each other."""
        length, octaves = found.offset - found.onset, np.frexp(truth.offset - truth.onset)[1]
        pairs = [np.zeros((2, 0), np.int64)]
        # Only events of a like length can fit. So one long event does not widen the whole search.
        for octave in np.unique(octaves).tolist():
            longest, events = 2**octave, np.flatnonzero(octaves == octave)
            is_like = (length > self.least * longest / 2) & (length * self.least < longest)
            rows = np.flatnonzero(is_like)
            like = found.take(rows)
            row, event = _candidates(like, truth.take(events), like.onset - longest, like.offset)
            pairs.append(np.stack([rows[row], events[event]]))
        row, event = np.hstack(pairs)
        a, b = found.take(row), truth.take(event)
        shared = np.minimum(a.offset, b.offset) - np.maximum(a.onset, b.onset)
        fits = shared / (np.maximum(a.offset, b.offset) - np.minimum(a.onset, b.onset)) > self.least
        return row[fits], event[fits]


type Fit = Collar | Overlap


def match_changes(
    forest: Forest, truth: Spans, fit: Fit, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each clip and class, score and change in the size of a matching of the `counted` nodes.

    The matching is kept optimal as each node appears and vanishes.
    """
    row, event = fit.pairs(forest.spans(), truth)
    row, event = row[counted[row]], event[counted[row]]
    nodes, row = np.unique(row, return_inverse=True)
    mortal = np.flatnonzero(forest.parent[nodes] >= 0)
    step = np.concatenate([mortal, np.arange(len(nodes))])
    score = forest.score[np.concatenate([forest.parent[nodes[mortal]], nodes])]
    order = np.argsort(-score, kind="stable")
    step, score = step[order], score[order]
    gains, _ = _follow(row, event, len(nodes), len(truth.clip_class), step)
    return forest.clip_class[nodes[step]], score, gains


def match(found: Spans, truth: Spans, fit: Fit, greedy: bool) -> tuple[np.ndarray, np.ndarray]:
    """Which detections and which references are matched."""
    row, event = fit.pairs(found, truth)
    count = len(found.clip_class)
    if greedy:
        order = np.lexsort((row, event))
        size = count + len(truth.clip_class)
        mate = quickest(_first_come, len(row))(row[order], event[order] + count, size)
    else:
        _, mate = _follow(row, event, count, len(truth.clip_class), np.arange(count))
    return mate[:count] >= 0, mate[count:] >= 0


@loop
def _first_come(left: np.ndarray, right: np.ndarray, size: int) -> np.ndarray:
    mate = np.full(size, -1)
    for i in range(len(left)):
        if mate[left[i]] < 0 and mate[right[i]] < 0:
            mate[left[i]], mate[right[i]] = right[i], left[i]
    return mate


def _follow(
    row: np.ndarray, event: np.ndarray, rows: int, events: int, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each step makes a detection appear, or vanish if it is there. Returns what each did to the
    size of the matching, and the final mates, with references numbered after the detections."""
    ends = np.concatenate([row, event + rows])
    order = np.argsort(ends, kind="stable")
    neighbours = np.concatenate([event + rows, row])[order]
    first = np.searchsorted(ends[order], np.arange(rows + events + 1))
    links = np.diff(first)  # A search gets further only through a detection that has several.
    longest_search = min(len(neighbours), links.max(initial=0) * (1 + (links[:rows] > 1).sum()))
    run = quickest(_augment, len(steps) * (5 + int(longest_search)))
    return run(first, neighbours, np.arange(rows + events) >= rows, steps)


@loop
def _augment(
    first: np.ndarray, neighbours: np.ndarray, present: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """After one step, only a path from the new detection or the freed reference can gain."""
    mate, seen = np.full(len(present), -1), np.full(len(present), -1)
    came_from, queue = np.full(len(present), -1), np.full(len(present), -1)
    gains = np.zeros(len(steps), np.int64)
    for step in range(len(steps)):
        source = steps[step]
        present[source] = not present[source]
        if not present[source]:
            if mate[source] < 0:
                continue
            freed = mate[source]
            mate[source] = mate[freed] = -1
            source, gains[step] = freed, -1
        queue[0], head, tail, free = source, 0, 1, -1
        while head < tail and free < 0:
            vertex = queue[head]
            head += 1
            for other in neighbours[first[vertex] : first[vertex + 1]]:
                if present[other] and seen[other] != step:
                    seen[other], came_from[other] = step, vertex
                    if mate[other] < 0:
                        free = other
                        break
                    queue[tail] = mate[other]
                    tail += 1
        gains[step] += free >= 0
        while free >= 0:
            vertex = came_from[free]
            released = mate[vertex]
            mate[vertex], mate[free] = free, vertex
            free = released
    return gains, mate


# What counts as a hit: one class for each family of metrics.
#
# Each gives `changes` over all thresholds, `counts` for one set of detections, and the number of
# `positives` that there are to find in each clip and class.


class Counts(NamedTuple):
    """A row for each clip or run of segments. The first three have a column for each class."""

    hits: np.ndarray
    false_alarms: np.ndarray
    misses: np.ndarray
    substitutions: np.ndarray
    clip: np.ndarray
    size: np.ndarray  # How many times the row counts: the number of its segments, or 1.


def _by_clip(
    reference: Reference,
    clips: np.ndarray,
    clip_class: np.ndarray,
    amounts: np.ndarray | None = None,
) -> np.ndarray:
    """Like `Reference.per_clip_class`, with rows only for some `clips`."""
    classes = len(reference.labels)
    cell = np.searchsorted(clips, clip_class // classes) * classes + clip_class % classes
    return np.bincount(cell, amounts, len(clips) * classes).astype(np.int32).reshape(-1, classes)


def _compare(found: np.ndarray, truth: np.ndarray, clip: np.ndarray, size: np.ndarray) -> Counts:
    false_alarms, misses = found & ~truth, truth & ~found
    substitutions = np.minimum(false_alarms.sum(axis=1), misses.sum(axis=1))
    return Counts(found & truth, false_alarms, misses, substitutions, clip, size)


def _rank(peaks: np.ndarray, truth: np.ndarray, clip: np.ndarray, size: np.ndarray) -> CountChanges:
    row, column = np.nonzero(peaks > -np.inf)
    kind = np.where(truth[row, column], HIT, FALSE_ALARM)
    clip_class = clip[row] * truth.shape[1] + column
    return CountChanges(clip_class, peaks[row, column], kind, size[row])


@dataclass(frozen=True)
class Segments:
    """A hit is a segment in which both sides have the class."""

    length: int

    def positives(self, reference: Reference) -> np.ndarray:
        events, size = reference.events, self.length
        last = -(-reference.extents[events.clip_class // len(reference.labels)] // size)
        begin, end = events.onset // size, np.minimum(-(-events.offset // size), last)
        rows = Spans(events.clip_class, begin, end, events.score).with_length().united()
        return reference.per_clip_class(rows.clip_class, rows.offset - rows.onset)

    def changes(self, batch: Batch, reference: Reference) -> Iterator[CountChanges]:
        grid, peaks = batch.segment_peaks(reference, self.length)
        yield _rank(peaks, grid.truth(), grid.clip_of_row, grid.size)

    def counts(self, found: Spans, clips: np.ndarray, reference: Reference) -> Counts:
        grid = Grid.for_events(reference, clips, self.length, found)
        return _compare(grid.paint(found) > -np.inf, grid.truth(), grid.clip_of_row, grid.size)


@dataclass(frozen=True)
class Matches:
    """A hit is a detection that is matched to a reference that it fits.

    With verdicts, a second matching finds the false alarms. It takes only the detections in known
    time, and lets them match unsure rows too.
    """

    fit: Fit
    greedy: bool = False

    def positives(self, reference: Reference) -> np.ndarray:
        return reference.per_clip_class(reference.events.clip_class)

    def _known(self, found: Spans, verdicts: Verdicts) -> np.ndarray:
        # In DCASE's few-shot task, an unsure row excuses only the detection that it matches.
        return verdicts.cover(found, despite_unsure=isinstance(self.fit, Overlap))

    def changes(self, batch: Batch, reference: Reference) -> Iterator[CountChanges]:
        truth = reference.within(reference.events, batch.clips)
        verdicts = reference.verdicts_within(batch.clips)
        for forest in batch.forests(merge=False):
            counted = np.ones(len(forest.clip_class), bool)
            clip_class, score, gains = match_changes(forest, truth, self.fit, counted)
            yield CountChanges.of(HIT, clip_class, score, gains)
            if verdicts:
                counted, excuses = (
                    self._known(forest.spans(), verdicts),
                    truth.plus(verdicts.unsure),
                )
                clip_class, score, gains = match_changes(forest, excuses, self.fit, counted)
            detections = forest.count_changes(counted)
            yield CountChanges.of(FALSE_ALARM, forest.clip_class, forest.score, detections)
            yield CountChanges.of(FALSE_ALARM, clip_class, score, -gains)

    def counts(self, found: Spans, clips: np.ndarray, reference: Reference) -> Counts:
        truth = reference.within(reference.events, clips)
        used, hit = match(found, truth, self.fit, self.greedy)
        if verdicts := reference.verdicts_within(clips):
            found = found.take(self._known(found, verdicts))
            used, _ = match(found, truth.plus(verdicts.unsure), self.fit, self.greedy)
        spare, missed = found.take(~used), truth.take(~hit)
        hits = _by_clip(reference, clips, truth.clip_class[hit])
        false_alarms = _by_clip(reference, clips, spare.clip_class)
        misses = _by_clip(reference, clips, missed.clip_class)
        # A substitution is a miss and a false alarm that fit in time. As in sed_eval, the first
        # that fits is taken.
        classes = len(reference.labels)
        spare, missed = (
            s._replace(clip_class=s.clip_class // classes).sorted() for s in (spare, missed)
        )
        swapped = missed.clip_class[match(spare, missed, self.fit, greedy=True)[1]]
        substitutions = np.bincount(np.searchsorted(clips, swapped), minlength=len(clips))
        return Counts(hits, false_alarms, misses, substitutions, clips, np.ones_like(clips))


@dataclass(frozen=True)
class Intersections:
    """A hit is a reference that relevant detections cover. `cttc` adds cross-triggers."""

    dtc: float
    gtc: float
    cttc: float | None = None

    def positives(self, reference: Reference) -> np.ndarray:
        return reference.per_clip_class(reference.merged.clip_class)

    def changes(self, batch: Batch, reference: Reference) -> Iterator[CountChanges]:
        verdicts = reference.verdicts_within(batch.clips)
        for forest in batch.forests():
            yield from intersection_changes(
                forest, reference, verdicts, self.dtc, self.gtc, self.cttc
            )

    def counts(self, found: Spans, clips: np.ndarray, reference: Reference) -> Counts:
        parts = self.changes(EventBatch(clips, len(reference.labels), found), reference)
        clip_class, _, kind, amount = map(np.concatenate, zip(*parts, strict=True))
        hits = _by_clip(reference, clips, clip_class, amount * (kind == HIT))
        false_alarms = _by_clip(reference, clips, clip_class, amount * (kind == FALSE_ALARM))
        present = _by_clip(reference, clips, reference.within(reference.merged, clips).clip_class)
        substitutions, size = np.zeros_like(clips), np.ones_like(clips)
        return Counts(hits, false_alarms, present - hits, substitutions, clips, size)


@dataclass(frozen=True)
class Tags:
    """A hit is a clip in which both sides have the class."""

    def positives(self, reference: Reference) -> np.ndarray:
        return reference.tags

    def changes(self, batch: Batch, reference: Reference) -> Iterator[CountChanges]:
        clips = batch.clips
        yield _rank(batch.clip_peaks(), reference.tags[clips], clips, np.ones_like(clips))

    def counts(self, found: Spans, clips: np.ndarray, reference: Reference) -> Counts:
        tagged = _by_clip(reference, clips, found.clip_class) > 0
        return _compare(tagged, reference.tags[clips], clips, np.ones_like(clips))


type Criterion = Segments | Matches | Intersections | Tags
