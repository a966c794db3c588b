"""Choosing rules and thresholds on all recordings, and again with each fold held out."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from earmark.cores import in_threads
from earmark.decoding import thresholds
from earmark.decoding.decoder import Rule
from earmark.decoding.grids import Grid
from earmark.decoding.trials import Trials
from earmark.metrics.batches import Batch, event_batches
from earmark.metrics.catalogue import Definition
from earmark.metrics.criteria import Intersections
from earmark.metrics.engine import Scorecard
from earmark.metrics.figures import Figures
from earmark.metrics.pruning import Pruning
from earmark.metrics.reference import Spans
from earmark.metrics.resampling import Weights, class_mean
from earmark.metrics.tally import Sweep
from earmark.times import HOUR


class Fit(NamedTuple):
    rules: np.ndarray  # For each class, an index into the grid.
    thresholds: np.ndarray
    shared_threshold: float
    false_alarms: np.ndarray  # An hour, for each class, at those thresholds.


class Search:
    """Row 0 of `fitted` marks all recordings, and row 1 + k all but those of fold k."""

    def __init__(
        self,
        trials: Trials,
        grid: Grid,
        metric: Definition,
        fold: np.ndarray,
        false_alarms: float | None,
    ) -> None:
        self._trials, self._grid, self._metric, self._fold = trials, grid, metric, fold
        self._false_alarms = false_alarms
        self._reference = trials.reference
        self.fold_count = int(fold.max()) + 1 if fold.any() else 0
        self._fitted = (fold != np.arange(-1, self.fold_count)[:, None]).astype(np.int32)
        criterion = metric.criterion
        if isinstance(criterion, Intersections):
            criterion = replace(criterion, cttc=None)
        # A metric at one threshold is stood in for by its family's F1 at the best threshold.
        self._best_f1 = Definition(criterion, "optimal")
        self._ranking = self._best_f1 if metric.at_one_threshold else metric

        figures: list[Figures] = []
        for _, (first, *rest) in groupby(grid.rules, lambda r: r.method == "boxes" and r.length):
            if first.method == "boxes":
                trials.candidates(first.filter_length)  # Once, before the threads that share them.
            figures += in_threads(self._try, [first, *rest])
        self._overall = np.nan_to_num([own.overall for own in figures])  # Rules by rows.
        self._per_label = np.array([own.per_label for own in figures])

    def _try(self, rule: Rule) -> Figures:
        return self._score(self._trials.output(rule), self._ranking, Weights(self._fitted))

    def _score(self, output: Iterable[Batch], metric: Definition, weights: Weights) -> Figures:
        reference, pruning = self._reference, None
        if psds := metric.psds:
            output, peaks = list(output), np.full(reference.tags.shape, -np.inf)
            for batch in output:
                peaks[batch.units] = np.maximum(peaks[batch.units], batch.recording_peaks())
            pruning = Pruning(
                reference, peaks, [psds.counted_weights(reference, weights)], psds.max_rate
            )
        return Scorecard(reference, output, [metric], pruning=pruning).figures(metric, weights)

    def choose(self, row: int, per_class: bool) -> np.ndarray:
        """Each class's rule. The first of equally good ones wins."""
        scores = self._per_label[:, row]
        shared = np.full(scores.shape[1], self._overall[:, row].argmax())
        if not per_class:
            return shared
        pulled = scores + self._grid.pull * class_mean(scores)[:, None]
        return np.where(np.isnan(scores[0]), shared, np.nan_to_num(pulled).argmax(axis=0))

    def fit(self, row: int, per_class: bool) -> Fit:
        rules, weights = self.choose(row, per_class), self._fitted[row]
        sweeps = self._sweeps(rules)
        positives = self._best_f1.criterion.positives(self._reference)
        hours = weights @ self._reference.durations / HOUR
        if self._false_alarms is not None:
            chosen = thresholds.within_rate(sweeps, weights, self._false_alarms * hours)
            shared = float(chosen.max())
        else:
            own, shared = thresholds.best_for_f1(sweeps, weights, positives)
            # Only recordings that this row fits on may have a say.
            inner = [r for i, r in enumerate(self._fitted[1:], 1) if i != row]
            share = thresholds.best_own_share(sweeps, weights, inner, positives)
            chosen = thresholds.blend(own, shared, share)
        alarms = [s.counts_at(weights, t[None])[1][0] for s, t in zip(sweeps, chosen, strict=True)]
        return Fit(rules, chosen, shared, np.array(alarms) / hours)

    def figure(self, per_class: bool, held_out: bool) -> float:
        """The metric over all recordings, each decoded with what the other folds chose if
        `held_out`, and otherwise with what all chose."""
        rows = range(1, 1 + self.fold_count) if held_out else range(1)
        row_of_unit = self._fold if held_out else np.zeros_like(self._fold)
        choice = np.array([self.choose(row, per_class) for row in rows])[row_of_unit]
        batches: Iterable[Batch] = self._trials.mixed(self._grid.rules, choice)
        if self._metric.at_one_threshold:
            over = np.array([self.fit(row, per_class).thresholds for row in rows])[row_of_unit]
            batches = self._thresholded(batches, over.ravel())
        return float(self._score(batches, self._metric, Weights(self._fitted[:1])).overall[0])

    def _sweeps(self, rules: np.ndarray) -> list[Sweep]:
        choice = np.tile(rules, (len(self._fold), 1))
        card = Scorecard(
            self._reference, self._trials.mixed(self._grid.rules, choice), [self._best_f1]
        )
        return [card.tallies[self._best_f1.criterion].sweep(c) for c in range(len(rules))]

    def _thresholded(self, batches: Iterable[Batch], over: np.ndarray) -> Iterator[Batch]:
        """The detections when each lane has its own threshold."""
        parts = []
        for forest in (f for batch in batches for f in batch.forests(merge=False)):
            is_over = np.append(forest.level > over[forest.lane], False)
            parts.append(forest.spans().take(is_over[:-1] & ~is_over[forest.parent]))
        return event_batches(Spans.joined(parts), self._reference, self._trials.segment)
