"""From counts to figures: F1 and error rates at one threshold, and the curves over all of them.

Every figure is computed at once for several rows of weights on the clips. Row 0 is the sample
itself. The other rows are its resamples, or in tuning its folds.
"""

import tempfile
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from earmark.events import HOUR
from earmark.jobs import in_threads
from earmark.metrics import loop, quickest
from earmark.metrics.criteria import (
    FALSE_ALARM,
    HIT,
    CountChanges,
    Counts,
    Criterion,
    Intersections,
    Segments,
)
from earmark.metrics.trees import Batch, EventBatch, Reference

IN_MEMORY = 1 << 28  # Bytes. A larger CountStore goes to a temporary file.
_ROW = np.dtype([("score", "f8"), ("clip", "i4"), ("kind", "i4"), ("amount", "i4")])
_STEPS_AT_A_TIME = 1 << 22  # Of PSDS's staircases, over all rows of weights.
_SAMPLED = 20_000  # Scores from which a long clip's quantiles are guessed.
_LONG = 500  # Frames. A shorter clip is quicker to score than to simplify.


class Weights:
    """Whole-number weights, given as rows by clips."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = np.ascontiguousarray(matrix, np.int32)

    def sums(self, table: np.ndarray) -> np.ndarray:
        """The weighted sums of a table that has a row for each clip."""
        return self.matrix @ table.astype(np.float64)

    def count_sums(self, table: np.ndarray, clip: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Likewise for a table whose rows belong to the clips `clip`, `size` times each."""
        return self.sums(grouped(table, size, clip, self.matrix.shape[1]))


def grouped(table: np.ndarray, size: np.ndarray, group: np.ndarray, count: int) -> np.ndarray:
    """Sum the rows of each of `count` groups, taking each row `size` times."""
    columns = table.reshape(len(table), -1).T
    sums = np.column_stack([np.bincount(group, column * size, count) for column in columns])
    return sums.reshape(count, *table.shape[1:])


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return top / np.where(bottom > 0, bottom, np.nan)


def class_mean(values: np.ndarray) -> np.ndarray:
    """The mean of each row over the classes that have a value."""
    return ratio(np.nansum(values, axis=1), np.isfinite(values).sum(axis=1))


# How each clip's counts change as the threshold falls, kept by class.


class Curve(NamedTuple):
    """One class's hits and false alarms over all thresholds, as changes from the top score down."""

    score: np.ndarray
    clip: np.ndarray
    kind: np.ndarray
    amount: np.ndarray

    def points(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A threshold, the hits and the false alarms at each point, from no detections on.

        Each threshold lies midway between two scores.
        """
        amount = self.amount * weights[self.clip]
        used = np.flatnonzero((amount != 0) & (self.kind < 0))
        score, amount, is_hit = self.score[used], amount[used], self.kind[used] == HIT
        last = np.flatnonzero(np.append(score[1:] != score[:-1], True)[: len(score)])
        hits, false_alarms = (np.append(0, np.cumsum(amount * k)[last]) for k in (is_hit, ~is_hit))
        score = score[last].clip(-1e300, 1e300)
        if not len(score):
            return np.ones(1), hits, false_alarms
        below = np.append(score[1:], score[-1] - (abs(score[-1]) or 1))
        middle = np.minimum((score + below) / 2, np.nextafter(score, -np.inf))
        return np.append(score[0], middle), hits, false_alarms

    def counts_at(
        self, weights: np.ndarray, thresholds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The hits and the false alarms at each of `thresholds`."""
        amount, over = self.amount * weights[self.clip], np.searchsorted(-self.score, -thresholds)
        hits, false_alarms = (
            np.append(0, np.cumsum(amount * (self.kind == kind)))[over]
            for kind in (HIT, FALSE_ALARM)
        )
        return hits, false_alarms

    def least_cost(self, weights: np.ndarray, costs: np.ndarray, most_hits: int) -> np.ndarray:
        """For each row of weights and each number of hits, the least cost of that many or more.

        A row of `costs` prices a false alarm, and then a cross-trigger on each class.
        """
        least = np.full((len(weights), most_hits + 1), np.inf)
        run = quickest(_least_cost, steps=len(weights) * (2 * len(self.score) + most_hits))
        run(*self, np.ascontiguousarray(weights.T), np.ascontiguousarray(costs.T), least)
        return least

    def best_f1(self, weights: np.ndarray, present: np.ndarray) -> np.ndarray:
        """For each row of weights, the F1 at its best threshold. NaN without references."""
        run = quickest(_best_f1, steps=2 * len(weights) * len(self.score))
        best = run(*self, np.ascontiguousarray(weights.T), np.maximum(present, 1))
        return np.where(present > 0, best, np.nan)

    def roc_area(
        self, weights: np.ndarray, present: np.ndarray, absent: np.ndarray, most: float
    ) -> np.ndarray:
        """For each row of weights, hits summed over the first share `most` of the false alarms."""
        run = quickest(_roc_area, steps=len(weights) * len(self.score))
        return run(*self, weights, present, absent, most)


@loop
def _best_f1(
    score: np.ndarray,
    clip: np.ndarray,
    kind: np.ndarray,
    amount: np.ndarray,
    weights: np.ndarray,
    present: np.ndarray,
) -> np.ndarray:
    """`weights` has a column a resample, so the inner loops are vector operations."""
    rows = len(present)
    hits, false_alarms, best = np.zeros(rows), np.zeros(rows), np.zeros(rows)
    may_gain = False
    for i in range(len(score)):
        counts = hits if kind[i] == HIT else false_alarms
        change, recording = float(amount[i]), clip[i]
        for row in range(rows):
            counts[row] += change * weights[recording, row]
        may_gain |= change > 0 if kind[i] == HIT else change < 0
        if may_gain and (i + 1 == len(score) or score[i + 1] != score[i]):
            may_gain = False
            for row in range(rows):
                f1 = 2 * hits[row] / (present[row] + hits[row] + false_alarms[row])
                best[row] = f1 if f1 > best[row] else best[row]
    return best


@loop
def _roc_area(
    score: np.ndarray,
    clip: np.ndarray,
    kind: np.ndarray,
    amount: np.ndarray,
    weights: np.ndarray,
    present: np.ndarray,
    absent: np.ndarray,
    most: float,
) -> np.ndarray:
    areas = np.zeros(len(weights))
    for row in range(len(weights)):
        limit = most * absent[row]
        x = y = last_x = last_y = 0.0
        for i in range(len(score) + 1):
            if i == len(score):  # Whatever never scored is tied for last.
                x, y = absent[row], present[row]
            elif kind[i] == HIT:
                y += float(amount[i]) * weights[row, clip[i]]
            else:
                x += float(amount[i]) * weights[row, clip[i]]
            if i + 1 >= len(score) or score[i + 1] != score[i]:
                if x > last_x:
                    width = min(x, limit) - last_x
                    areas[row] += width * (last_y + (y - last_y) * width / (x - last_x) / 2)
                if x >= limit:
                    break
                last_x, last_y = x, y
    return areas


@loop
def _least_cost(
    score: np.ndarray,
    clip: np.ndarray,
    kind: np.ndarray,
    amount: np.ndarray,
    weights: np.ndarray,
    costs: np.ndarray,
    least: np.ndarray,
) -> None:
    """`weights` and `costs` have a column a resample, so the inner loops are vector operations."""
    rows = len(least)
    hits, cost = np.zeros(rows, np.int64), np.zeros(rows)
    lowest = np.zeros(rows)  # Of the cost, since the hits last changed.
    for i in range(len(score) + 1):
        if i == len(score) or kind[i] == HIT:
            for row in range(rows):
                if lowest[row] < np.inf:
                    least[row, hits[row]] = min(least[row, hits[row]], lowest[row])
                lowest[row] = np.inf
                if i < len(score):
                    hits[row] += np.int64(amount[i]) * weights[clip[i], row]
        else:
            change, recording, price = float(amount[i]), clip[i], kind[i] + 1
            for row in range(rows):
                cost[row] += change * weights[recording, row] * costs[price, row]
        if i + 1 == len(score) or (i < len(score) and score[i + 1] != score[i]):
            for row in range(rows):
                lowest[row] = cost[row] if cost[row] < lowest[row] else lowest[row]
    for best in least:
        for count in range(len(best) - 2, 0, -1):
            best[count] = min(best[count], best[count + 1])


class CountStore:
    """Gathers all batches' changes, on disk if they are many, and gives each class's curve."""

    def __init__(self, class_count: int) -> None:
        self._class_count = class_count
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._bounds: list[np.ndarray] = []  # For each write, the row at which each class begins.
        self._rows = 0
        self._reading = threading.Lock()
        self._curves: dict[int, Curve] = {}

    def add(self, changes: CountChanges) -> None:
        if not len(changes.clip_class):
            return
        clip, column = np.divmod(changes.clip_class, self._class_count)
        order = np.argsort(column.astype(np.min_scalar_type(self._class_count)), kind="stable")
        rows = np.empty(len(order), _ROW)
        columns = changes.score, clip, changes.kind, changes.amount
        for name, values in zip(Curve._fields, columns, strict=True):
            rows[name] = values[order]
        self._file.write(rows.data)
        counts = np.bincount(column, minlength=self._class_count)
        self._bounds.append(self._rows + np.append(0, np.cumsum(counts)))
        self._rows += len(rows)

    def curve(self, column: int) -> Curve:
        if column in self._curves:
            return self._curves[column]
        parts = []
        for bounds in self._bounds:
            if count := int(bounds[column + 1] - bounds[column]):
                with self._reading:
                    self._file.seek(int(bounds[column]) * _ROW.itemsize)
                    parts.append(self._file.read(count * _ROW.itemsize))
        rows = np.frombuffer(b"".join(parts), _ROW)
        order = np.argsort(-rows["score"])
        curve = Curve(*(rows[name][order] for name in Curve._fields))
        if self._rows * _ROW.itemsize < IN_MEMORY:
            self._curves[column] = curve
        return curve


# F1, error rates and mpAUC.


type Points = tuple[np.ndarray, np.ndarray]


@dataclass
class Figures:
    """One metric's values. A class without references has NaN, and no part in a class mean."""

    overall: np.ndarray  # One value a row of weights.
    per_label: np.ndarray  # Rows by classes.
    # The rest describe row 0 alone.
    details: dict[str, float] = field(default_factory=dict)
    label_details: dict[str, np.ndarray] = field(default_factory=dict)
    curves: dict[int | None, Points] = field(default_factory=dict)  # By class; None is overall.
    lost_again: float = 0.0  # For PSDS's interval: the share of hits that a lower threshold undoes.


def f1_of(hits: np.ndarray, false_alarms: np.ndarray, present: np.ndarray) -> np.ndarray:
    return ratio(2 * hits, (present + hits + false_alarms) * (present > 0))


def _rates(hits: np.ndarray, false_alarms: np.ndarray, misses: np.ndarray) -> dict[str, np.ndarray]:
    present = hits + misses
    return {
        "f1": f1_of(hits, false_alarms, present),
        "er": ratio(misses + false_alarms, present),
        "precision": hits / np.maximum(hits + false_alarms, 1),
        "recall": ratio(hits, present),
        "deletions": ratio(misses, present),
        "insertions": ratio(false_alarms, present),
        "hits": hits,
        "false_alarms": false_alarms,
        "misses": misses,
    }


def from_counts(counts: Counts, weights: Weights, measure: str, macro: bool) -> Figures:
    """`measure` is f1 or er. Substitutions, deletions and insertions are shares of references."""
    hits, false_alarms, misses, swapped = (
        weights.count_sums(table, counts.clip, counts.size)
        for table in (counts.hits, counts.false_alarms, counts.misses, counts.substitutions)
    )
    per_label = _rates(hits, false_alarms, misses)
    overall = _rates(hits.sum(axis=1), false_alarms.sum(axis=1), misses.sum(axis=1))
    if macro:
        for key in ("f1", "er", "precision", "recall", "deletions", "insertions"):
            overall[key] = class_mean(np.where(hits + misses > 0, per_label[key], np.nan))
    else:
        overall["substitutions"] = ratio(swapped, overall["hits"] + overall["misses"])
        for key in ("er", "deletions", "insertions"):
            overall[key] = overall[key] - overall["substitutions"]
    shown = (
        ["substitutions", "deletions", "insertions"] if measure == "er" else ["precision", "recall"]
    )
    shown += ["hits", "false_alarms", "misses"]
    return Figures(
        overall[measure],
        per_label[measure],
        {key: float(overall[key][0]) for key in shown if key in overall},
        {key: per_label[key][0] for key in shown if key in per_label},
    )


def best_f1(store: CountStore, positives: np.ndarray, weights: Weights) -> Figures:
    """F1 at each class's best threshold, with the curves of precision against recall."""
    totals = weights.sums(positives)
    figures = Figures(np.empty(0), np.empty(totals.shape))
    best = np.empty((3, totals.shape[1]))

    def of_class(column: int) -> Points:
        curve, total = store.curve(column), totals[:, column]
        figures.per_label[:, column] = curve.best_f1(weights.matrix, total)
        thresholds, hits, false_alarms = curve.points(weights.matrix[0])
        # A point with no more hits than the one before, and no fewer false alarms, is no better.
        gains = np.append(True, (np.diff(hits) != 0) | (np.diff(false_alarms) < 0))
        thresholds, hits, false_alarms = thresholds[gains], hits[gains], false_alarms[gains]
        rates = _rates(hits, false_alarms, total[0] - hits)
        at = np.nan_to_num(rates["f1"]).argmax()
        best[:, column] = thresholds[at], rates["precision"][at], rates["recall"][at]
        # Recall can fall again as detections merge. The curve has the best precision at each.
        reached, point = np.unique(hits, return_inverse=True)
        precision = np.zeros(len(reached))
        np.maximum.at(precision, point, rates["precision"])
        return reached / max(total[0], 1), np.maximum.accumulate(precision[::-1])[::-1]

    figures.curves = dict(enumerate(in_threads(of_class, range(totals.shape[1]))))
    figures.overall = class_mean(figures.per_label)
    figures.label_details = dict(zip(("threshold", "precision", "recall"), best, strict=True))
    return figures


def partial_auc(
    store: CountStore, positives: np.ndarray, segments: np.ndarray, weights: Weights, most: float
) -> Figures:
    """The area under each ROC up to the false-positive rate `most`, over `most`, by trapezoids."""
    present = weights.sums(positives)
    absent = weights.sums(segments)[:, None] - present
    areas = np.full(present.shape, np.nan)
    for column in range(present.shape[1]):
        rows = np.flatnonzero((present[:, column] > 0) & (absent[:, column] > 0))
        limits = most * absent[rows, column]
        area = store.curve(column).roc_area(
            weights.matrix[rows], present[rows, column], absent[rows, column], most
        )
        areas[rows, column] = area / (limits * present[rows, column])
    return Figures(class_mean(areas), areas)


def mean_of_runs(runs: Sequence[Figures]) -> Figures:
    return Figures(
        np.mean([run.overall for run in runs], axis=0),
        np.mean([run.per_label[:1] for run in runs], axis=0),
        {key: float(np.mean([run.details[key] for run in runs])) for key in runs[0].details},
        {k: np.mean([r.label_details[k] for r in runs], axis=0) for k in runs[0].label_details},
        runs[0].curves,
        float(np.mean([run.lost_again for run in runs])),
    )


# The polyphonic sound detection score: the area under a staircase of hits against false alarms.


@dataclass(frozen=True)
class Psds:
    criterion: Intersections
    alpha_ct: float
    alpha_st: float | None  # None is the mean of the classes' areas.
    max_rate: float  # False alarms an hour.
    needs_events: bool = False  # Leave out the recordings that have no reference event.

    def counted_weights(self, reference: Reference, weights: Weights) -> Weights:
        """The weights without the clips that this score leaves out."""
        if self.needs_events:
            return Weights(weights.matrix * reference.tags.any(axis=1))
        return weights

    def costs(self, reference: Reference, counted: Weights) -> np.ndarray:
        """For each row, the share of the greatest rate that one error takes: a false alarm, and
        then a cross-trigger on each class."""
        events = reference.merged
        hours = (
            counted.sums(reference.per_clip_class(events.clip_class, events.offset - events.onset))
            / HOUR
        )
        others = np.maximum((hours > 0).sum(axis=1, keepdims=True) - 1, 1)
        prices = [ratio(np.ones(1), counted.sums(reference.durations / HOUR))]
        prices.append(ratio(self.alpha_ct / others, hours))
        return np.nan_to_num(np.column_stack(prices)) / self.max_rate

    def _staircases(
        self, store: CountStore, reference: Reference, weights: Weights
    ) -> list[np.ndarray]:
        """For each class and row, the share of the greatest rate at which each hit is gained.

        A hit that is never gained has 1, and one past the class's references has NaN.
        """
        counted = self.counted_weights(reference, weights)
        present = counted.sums(self.criterion.positives(reference))
        costs = self.costs(reference, counted)
        matrix = np.asfortranarray(counted.matrix)  # As the curves want it, once for all classes.
        steps = []
        for column, total in enumerate(present.T):
            least = store.curve(column).least_cost(matrix, costs, int(total.max()))[:, 1:]
            beyond = np.arange(least.shape[1]) >= total[:, None]
            steps.append(np.where(beyond, np.nan, least.clip(0, 1)))
        return steps

    def figures(self, store: CountStore, reference: Reference, weights: Weights) -> Figures:
        size = min(128, max(1, _STEPS_AT_A_TIME // max(1, len(reference.merged.clip_class))))
        chunks = (weights.matrix[i : i + size] for i in range(0, len(weights.matrix), size))
        parts = list(
            in_threads(
                lambda rows: self._area(self._staircases(store, reference, Weights(rows))), chunks
            )
        )
        overall = np.concatenate([part.overall for part in parts])
        per_label = np.concatenate([part.per_label for part in parts])
        figures = Figures(overall, per_label, curves=parts[0].curves)
        if len(weights.matrix) > 1:
            figures.lost_again = self._lost_again(store, reference, Weights(weights.matrix[:1]))
        return figures

    def _lost_again(self, store: CountStore, reference: Reference, sample: Weights) -> float:
        """The class mean of how far the hit rate has fallen from its best, at the greatest rate.

        Where it falls, the staircase keeps the best threshold, and gains from the sample's luck.
        """
        counted = self.counted_weights(reference, sample)
        present = counted.sums(self.criterion.positives(reference))[0]
        price, falls = self.costs(reference, counted)[0, 0], []
        for column in np.flatnonzero(present).tolist():
            _, hits, false_alarms = store.curve(column).points(counted.matrix[0])
            hits = hits[np.maximum.accumulate(false_alarms) * price < 1]
            falls.append((hits.max() - hits[-1]) / present[column])
        return float(np.mean(falls)) if falls else 0.0

    def _area(self, steps: Sequence[np.ndarray]) -> Figures:
        """The score is the area under the classes' mean, less `alpha_st` standard deviations."""
        present = np.column_stack([np.isfinite(s).sum(axis=1) for s in steps])
        steps = [np.fmin(s, 1) for s in steps]
        per_label = ratio(np.column_stack([(1 - s).sum(axis=1) for s in steps]), present)
        steps = [s[:, : (s < 1).sum(axis=1).max()] for s in steps]  # The rest add no area.
        curves: dict[int | None, Points] = {
            c: self._points(s[0], np.arange(1, s.shape[1] + 1) / present[0, c])
            for c, s in enumerate(steps)
            if present[0, c]
        }
        # Walk all classes' steps in order, keeping the sums of their heights and of the squares.
        rows = len(present) if self.alpha_st else 1
        rate = np.hstack([s[:rows] for s in steps])
        order = np.argsort(rate, axis=1)
        rate = np.take_along_axis(rate, order, axis=1)
        column = np.repeat(np.arange(len(steps)), [s.shape[1] for s in steps])[order]
        rise = np.take_along_axis(1 / np.maximum(present[:rows], 1), column, axis=1)
        odd = np.concatenate([2 * np.arange(s.shape[1]) + 1 for s in steps])[order]
        classes = np.maximum((present[:rows] > 0).sum(axis=1, keepdims=True), 1)
        mean = np.cumsum(rise, axis=1) / classes
        variance = np.cumsum(odd * rise * rise, axis=1) / classes - mean * mean
        deviation = np.sqrt(np.where(variance > 1e-13, variance, 0))
        height = np.maximum(mean - (self.alpha_st or 0) * deviation, 0)
        curves[None] = self._points(rate[0], height[0])
        overall = class_mean(per_label)
        if self.alpha_st:
            area = (height * np.diff(rate, axis=1, append=1)).sum(axis=1)
            overall = np.where(np.isnan(overall), np.nan, area)
        return Figures(overall, per_label, curves=curves)

    def _points(self, rate: np.ndarray, height: np.ndarray) -> Points:
        last = (np.diff(rate, append=1) > 0) & (rate < 1)  # Of the steps at each rate.
        rate, height = np.append(0, rate[last]), np.append(0, height[last])
        return np.append(rate, 1) * self.max_rate, np.append(height, height[-1])


# Simplifying scores at thresholds that are sure to be past PSDS's greatest rate.
#
# Most of a tree is noise at such thresholds. Both rules bound the false alarms from below, for
# every resample, so no figure changes.


class Pruning:
    """`peaks` has each clip's and class's top score. `samples` are all the weights to be used."""

    def __init__(
        self, reference: Reference, peaks: np.ndarray, psds: Psds, samples: Iterable[Weights]
    ) -> None:
        self._reference = reference
        self._allowed = 0  # The most false alarms that any row of weights allows a class.
        # A recording without the class has a false alarm at every threshold under its peak. Under
        # the floor, those alone are too many.
        self._floors = np.full(len(reference.labels), np.inf)
        for sample in samples:
            weights = psds.counted_weights(reference, sample).matrix
            allowed = psds.max_rate * (weights @ (reference.durations / HOUR))
            weights, allowed = weights[allowed > 0], allowed[allowed > 0, None].astype(np.int64)
            self._allowed = max(self._allowed, allowed.max(initial=0))
            for column, floor in enumerate(self._floors):
                without = np.flatnonzero(~reference.tags[:, column])
                order = without[np.argsort(-peaks[without, column])]
                sure = np.cumsum(weights.take(order, axis=1), axis=1, dtype=np.int32)
                needed = (sure <= allowed).sum(axis=1).max(initial=0)
                lowest = peaks[order[needed], column] if needed < len(order) else -np.inf
                self._floors[column] = min(floor, lowest)

    def apply(self, batch: Batch) -> Batch:
        if isinstance(batch, EventBatch):
            over = batch.events.score >= self._floors[batch.events.clip_class % batch.class_count]
            return replace(batch, events=batch.events.take(np.flatnonzero(over)))
        values = np.where(batch.values >= self._floors[batch.classes], batch.values, -np.inf)
        for r in np.flatnonzero(np.diff(batch.first) > max(_LONG, 8 * (self._allowed + 1))):
            begin, end = batch.first[r : r + 2]
            edges = batch.times[begin + r : end + r + 1]
            indices = batch.clips[r] * batch.class_count + batch.classes
            for scores, clip_class in zip(values[begin:end].T, indices, strict=True):
                scores[:] = self._flattened(scores.copy(), edges, clip_class)
        return replace(batch, values=values)

    def _flattened(self, scores: np.ndarray, edges: np.ndarray, clip_class: int) -> np.ndarray:
        """A long recording can have too many false alarms by itself, between two thresholds.

        Each rise from under `low` to over `high` and back, away from any reference, is one at every
        threshold between the two. If there are enough, the scores between them can all be tied.
        """
        first, stop = self._reference.merged_starts[clip_class : clip_class + 2]
        events = self._reference.merged.take(slice(first, stop))
        sample = np.sort(scores[:: len(scores) // _SAMPLED + 1])
        tail = 3 * (self._allowed + 1) / len(scores)
        while tail < 0.5:
            low, high = sample[[int(tail * len(sample)), -int(tail * len(sample)) - 1]]
            marked = np.flatnonzero((scores < low) | (scores > high))
            lows = np.flatnonzero(scores[marked] < low)
            rises = np.flatnonzero(np.diff(lows) > 1)
            onset, offset = edges[marked[lows[rises]]], edges[marked[lows[rises + 1]]]
            clear = np.searchsorted(events.offset, onset) == np.searchsorted(events.onset, offset)
            if clear.sum() > self._allowed:
                return np.where((low <= scores) & (scores <= high), high, scores)
            tail *= 2
        return scores


# One pass over a system's output gathers what all the metrics need.


class Definition(NamedTuple):
    """A metric: what counts as a hit, and how the counts become a figure."""

    criterion: Criterion
    measure: Literal["psds", "mpauc", "optimal", "f1", "er"]
    macro: bool = False
    psds: Psds | None = None
    max_fpr: float | None = None

    @property
    def at_one_threshold(self) -> bool:
        return self.measure in ("f1", "er")


class Evaluator:
    """Counts at `threshold`, and their changes over all thresholds, for each criterion in use.

    `pruning` serves the criteria that only PSDS uses. It must know all the weights used later.
    """

    def __init__(
        self,
        reference: Reference,
        batches: Iterable[Batch],
        definitions: Collection[Definition],
        threshold: float = -np.inf,
        pruning: Pruning | None = None,
    ) -> None:
        self.reference, self.threshold = reference, threshold
        self.stores: dict[Criterion, CountStore] = {}
        counted: dict[Criterion, list[Counts]] = {}
        for definition in definitions:
            criterion = definition.criterion
            if definition.at_one_threshold:
                counted[criterion] = []
            else:
                self.stores[criterion] = CountStore(len(reference.labels))
        whole = {d.criterion for d in definitions if not (d.psds or d.at_one_threshold)}
        for batch in batches:
            pruned = pruning.apply(batch) if pruning else batch
            work = [(c, batch if c in whole else pruned) for c in self.stores]
            list(in_threads(lambda pair: self._add(*pair), work))
            del pruned, work
            if counted:
                found = batch.detections(threshold)
                for criterion, parts in counted.items():
                    parts.append(criterion.counts(found, batch.clips, reference))
        self._counts = {
            criterion: Counts(*map(np.concatenate, zip(*parts, strict=True)))
            for criterion, parts in counted.items()
        }

    def _add(self, criterion: Criterion, batch: Batch) -> None:
        store = self.stores[criterion]
        for changes in criterion.changes(batch, self.reference):
            store.add(changes)
            if batch.until > -np.inf:
                score = np.full(len(changes.clip_class), batch.until)
                store.add(changes._replace(score=score, amount=-changes.amount))

    def figures(self, definition: Definition, weights: Weights) -> Figures:
        criterion, measure = definition.criterion, definition.measure
        if definition.at_one_threshold:
            return from_counts(self._counts[criterion], weights, measure, definition.macro)
        store = self.stores[criterion]
        if definition.psds:
            return definition.psds.figures(store, self.reference, weights)
        positives = criterion.positives(self.reference)
        if isinstance(criterion, Segments) and definition.max_fpr:
            segments = -(-self.reference.extents // criterion.length)
            return partial_auc(store, positives, segments, weights, definition.max_fpr)
        return best_f1(store, positives, weights)
