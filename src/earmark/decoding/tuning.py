"""`tune`: a grid search for the decoder that suits a system's scores, with cross-validation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from earmark.decoding.decoder import BLOCK_VALUES, Decoder, Rule, box_length_for
from earmark.decoding.filters import Candidates, MedianFilter, Segments, bridged
from earmark.errors import EarmarkError
from earmark.events import HOUR, SECOND, Events
from earmark.jobs import in_threads
from earmark.metrics.criteria import Intersections
from earmark.metrics.curves import (
    Curve,
    Definition,
    Evaluator,
    Figures,
    Pruning,
    Weights,
    class_mean,
    f1_of,
)
from earmark.metrics.inputs import (
    align,
    as_column,
    as_durations,
    as_output,
    as_reference,
    clusters_of,
    note_coverage,
)
from earmark.metrics.protocols import define, metric_names, obstacle
from earmark.metrics.trees import Batch, FrameBatch, FrameEstimate, Reference, Spans, event_batches
from earmark.settings import EventsLike, ScoresLike, TuneSettings, with_settings

KEPT_VALUES = 1 << 28  # Boxes are remembered for this many scores, summed over the rules.
CLASS_SHARES = (0.0, 0.5, 1.0)  # How far a class's best threshold may outweigh the shared one.
METRIC_FOR_VERDICTS = "iou_f1_macro"  # Unless the user names one. They cannot give PSDS.


# The rules that `tune` tries.


class Grid(NamedTuple):
    rules: list[Rule]
    # A class picks the rule with the best sum of its figure and this much of the class mean.
    # That keeps a class with few events from following its noise.
    pull: float = 0.0


def _boxes(lengths: list[float], absolute: list[float], relative: list[float]) -> list[Rule]:
    limits = [*((a, None) for a in absolute), *((None, r) for r in relative)]
    return [Rule(length=length, absolute=a, relative=r) for length in lengths for a, r in limits]


def _medians(lengths: list[float]) -> list[Rule]:
    return [Rule(method="median" if length else "none", length=length) for length in lengths]


def make_grid(name: str, frame: float, event: float, probabilities: bool) -> Grid:
    """`frame` is the scores' frame length, and `event` the usual length of the longest class's.

    Boxes need scores that are `probabilities`.
    """

    def useful(*lengths: float) -> list[float]:
        return [length for length in lengths if length >= 2 * frame]

    if name == "standard":  # As published with cSEBBs.
        return Grid(_boxes([0.32, 0.48, 0.64], [0.15, 0.2, 0.3], [1.5, 2, 3]))
    if name == "median":
        return Grid(_medians([step / 5 for step in range(11)]))
    if name == "live":  # These look ahead by half a second at most.
        return Grid(_medians([0, *useful(0.05, 0.1, 0.2, 0.4, 0.6, 1)]), 0.5)
    medians = _medians([0, *useful(0.05, 0.2, 0.6, 1.4)])
    if not probabilities:
        return Grid(medians, 0.5)
    lengths = useful(0.04, 0.08, 0.16, 0.24, 0.32, 0.48, 0.64, 0.96, 1.5) or [2 * min(frame, 30)]
    lengths = [length for length in lengths if length <= 2 * event] or lengths[:1]
    boxes = _boxes(lengths, [0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.6], [1.1, 1.25, 1.5, 2, 3, 5])
    return Grid(boxes + medians, 0.5)


# Trying many rules on one set of scores, with the decoder's filters on many clips at once.


class _Block(NamedTuple):
    """Clips that have the same frames. `values` has a row for each clip and class."""

    clips: np.ndarray
    classes: np.ndarray
    clip_classes: np.ndarray
    edges: np.ndarray
    values: np.ndarray


class RuleRunner:
    """A system's scores, held so that any rule can be applied to them quickly."""

    def __init__(self, estimate: FrameEstimate, reference: Reference, segment: int) -> None:
        self.reference, self.segment = reference, segment
        self._blocks = list(_blocks(estimate, len(reference.labels)))
        if not self._blocks:
            raise EarmarkError("The score files hold no frames.")
        # Rules of one length share their candidates, and chosen rules are asked for again.
        kept = KEPT_VALUES // sum(block.values.size for block in self._blocks)
        self._cut: tuple[int, list[Segments]] = -1, []
        self._boxes = lru_cache(kept)(self._find_boxes)

    @property
    def frame(self) -> float:
        """The usual length of a frame, in microseconds."""
        return float(np.median([np.median(np.diff(block.edges)) for block in self._blocks]))

    @property
    def are_probabilities(self) -> bool:
        return all(
            (((b.values >= 0) & (b.values <= 1)) | np.isneginf(b.values)).all()
            for b in self._blocks
        )

    def output(self, rule: Rule, keep: np.ndarray | None = None) -> Iterator[Batch]:
        """What the rule gives before its threshold. `keep` marks the `clip_class`es wanted."""
        if rule.method == "boxes":
            yield from event_batches(self._boxes(rule), self.reference, self.segment)
            return
        for clips, classes, clip_classes, edges, values in self._blocks:
            rows = (
                np.arange(len(clip_classes)) if keep is None else np.flatnonzero(keep[clip_classes])
            )
            if not len(rows):
                continue
            filtered = np.full(values.shape, -np.inf)
            filtered[rows] = MedianFilter(rule.filter_length).push(edges, values[rows], True)[1]
            frames = filtered.reshape(len(clips), len(classes), -1).transpose(0, 2, 1)
            yield FrameBatch(
                clips,
                classes,
                len(self.reference.labels),
                np.ascontiguousarray(frames.reshape(-1, len(classes))),
                np.arange(len(clips) + 1) * values.shape[1],
                np.tile(edges, len(clips)),
            )

    def mixed(self, rules: Sequence[Rule], choice: np.ndarray) -> Iterator[Batch]:
        """The output where each clip and class follows the rule whose index `choice` gives."""
        parts = []
        for index in np.unique(choice):
            rule, keep = rules[index], (choice == index).ravel()
            if rule.method == "boxes":
                boxes = self._boxes(rule)
                parts.append(boxes.take(np.flatnonzero(keep[boxes.clip_class])))
            else:
                yield from self.output(rule, keep)
        if parts:
            yield from event_batches(Spans.joined(parts), self.reference, self.segment)

    def candidates(self, length: int) -> list[Segments]:
        """Each block's candidates. Those of the last length asked for are remembered."""
        if self._cut[0] != length:
            cut = in_threads(
                lambda b: Candidates(length).push(b.edges, b.values, True), self._blocks
            )
            self._cut = length, list(cut)
        return self._cut[1]

    def _find_boxes(self, rule: Rule) -> Spans:
        parts = []
        for block, candidates in zip(
            self._blocks, self.candidates(rule.filter_length), strict=True
        ):
            boxes = bridged(candidates, *rule.limits)
            boxes = boxes.take(boxes.active)
            parts.append(
                Spans(
                    block.clip_classes[boxes.class_index],
                    boxes.onset,
                    boxes.offset,
                    boxes.confidence,
                )
            )
        return Spans.joined(parts)


def _blocks(estimate: FrameEstimate, class_count: int) -> Iterator[_Block]:
    alike = defaultdict(list)
    for batch in estimate.batches():
        for r, (begin, end) in enumerate(zip(batch.first[:-1], batch.first[1:], strict=True)):
            edges = batch.times[begin + r : end + r + 1]
            if begin < end:
                alike[edges.tobytes()].append((batch.clips[r], batch.values[begin:end].T))
    for key, members in alike.items():
        edges = np.frombuffer(key, np.int64)
        rows = max(1, BLOCK_VALUES // 2 // len(edges))
        step = max(1, rows // class_count)
        for first in range(0, len(members), step):
            chosen = members[first : first + step]
            clips = np.array([clip for clip, _ in chosen])
            for classes in np.array_split(np.arange(class_count), -(-class_count // rows)):
                values = np.concatenate([scores[classes] for _, scores in chosen])
                clip_classes = (clips[:, None] * class_count + classes).ravel()
                yield _Block(clips, classes, clip_classes, edges, values)


# Setting each class's threshold: for the best F1, or for a rate of false alarms.


def within_rate(curves: Sequence[Curve], weights: np.ndarray, allowed: float) -> np.ndarray:
    """The lowest thresholds down to which no class has more than `allowed` false alarms."""
    found = []
    for curve in curves:
        thresholds, _, false_alarms = curve.points(weights)
        found.append(thresholds[np.argmax(np.append(false_alarms > allowed + 1e-9, True)) - 1])
    return np.array(found)


def best_for_f1(
    curves: Sequence[Curve], weights: np.ndarray, positives: np.ndarray
) -> tuple[np.ndarray, float]:
    """Each class's best threshold, and the best one for all classes to share."""
    present = weights @ positives
    by_class, useful = np.full(len(curves), np.nan), []
    for column, curve in enumerate(curves):
        thresholds, hits, false_alarms = curve.points(weights)
        if hits.any():
            by_class[column] = thresholds[f1_of(hits, false_alarms, present[column]).argmax()]
            useful.append(thresholds[1:][np.diff(hits) > 0])
    if not useful:
        return np.full(len(curves), 0.5), 0.5
    tried = np.quantile(np.concatenate(useful), np.linspace(1, 0, 400), method="nearest")
    f1 = [f1_of(*s.counts_at(weights, tried), n) for s, n in zip(curves, present, strict=True)]
    shared = float(tried[class_mean(np.transpose(f1)).argmax()])
    return np.where(np.isnan(by_class), shared, by_class), shared


def blend(by_class: np.ndarray, shared: float, class_share: float) -> np.ndarray:
    return by_class * class_share + shared * (1 - class_share)


def best_class_share(
    curves: Sequence[Curve], weights: np.ndarray, folds: Sequence[np.ndarray], positives: np.ndarray
) -> float:
    """How far to trust each class's best threshold, going by F1 on held-out folds.

    Each of `folds` marks the recordings to fit on, among those that `weights` marks.
    """
    if len(folds) < 2:
        return 0.5
    counts = np.zeros((2, len(CLASS_SHARES), len(curves)))
    for fitted in folds:
        by_class, shared = best_for_f1(curves, weights * fitted, positives)
        tried = np.array([blend(by_class, shared, share) for share in CLASS_SHARES])
        for column, curve in enumerate(curves):
            counts[:, :, column] += curve.counts_at(weights * (1 - fitted), tried[:, column])
    return CLASS_SHARES[class_mean(f1_of(counts[0], counts[1], weights @ positives)).argmax()]


# Choosing rules and thresholds on all recordings, and again with each fold held out.


def _box_length(rule: Rule) -> int | None:
    return rule.filter_length if rule.method == "boxes" else None


class Fit(NamedTuple):
    rules: np.ndarray  # For each class, an index into the grid.
    thresholds: np.ndarray
    shared_threshold: float
    false_alarms: np.ndarray  # An hour, for each class, at those thresholds.


class GridSearch:
    """Scores every rule of a grid, and then chooses among them.

    Each choice is made for a row: row 0 fits on all clips, and row 1 + k on all but fold k.
    """

    def __init__(
        self,
        runner: RuleRunner,
        grid: Grid,
        metric: Definition,
        fold: np.ndarray,
        false_alarms: float | None,
    ) -> None:
        self._runner, self._grid, self._metric, self._fold = runner, grid, metric, fold
        self._false_alarms = false_alarms
        self._reference = runner.reference
        self.fold_count = int(fold.max()) + 1 if fold.any() else 0
        self._fitted = (fold != np.arange(-1, self.fold_count)[:, None]).astype(np.int32)
        criterion = metric.criterion
        if isinstance(criterion, Intersections):
            criterion = replace(criterion, cttc=None)
        # A metric at one threshold is stood in for by its family's F1 at the best threshold.
        self._best_f1 = Definition(criterion, "optimal")
        self._ranking = self._best_f1 if metric.at_one_threshold else metric

        figures: list[Figures] = []
        for length, rules in groupby(grid.rules, _box_length):
            if length is not None:
                runner.candidates(length)  # Once, before the threads that share them.
            figures += in_threads(self._try, rules)
        self._overall = np.nan_to_num([each.overall for each in figures])  # Rules by rows.
        self._per_label = np.array([each.per_label for each in figures])

    def _try(self, rule: Rule) -> Figures:
        return self._score(self._runner.output(rule), self._ranking, Weights(self._fitted))

    def _score(self, output: Iterable[Batch], metric: Definition, weights: Weights) -> Figures:
        reference, pruning = self._reference, None
        if psds := metric.psds:
            output, peaks = list(output), np.full(reference.tags.shape, -np.inf)
            for batch in output:
                peaks[batch.clips] = np.maximum(peaks[batch.clips], batch.clip_peaks())
            pruning = Pruning(reference, peaks, psds, [weights])
        return Evaluator(reference, output, [metric], pruning=pruning).figures(metric, weights)

    def choose(self, row: int, per_class: bool) -> np.ndarray:
        """Each class's rule. The first of equally good ones wins."""
        scores = self._per_label[:, row]
        shared = np.full(scores.shape[1], self._overall[:, row].argmax())
        if not per_class:
            return shared
        pulled = scores + self._grid.pull * class_mean(scores)[:, None]
        return np.where(np.isnan(scores[0]), shared, np.nan_to_num(pulled).argmax(axis=0))

    def fit(self, row: int, per_class: bool) -> Fit:
        """Each class's rule and threshold."""
        rules, weights = self.choose(row, per_class), self._fitted[row]
        curves = self._curves(rules)
        positives = self._best_f1.criterion.positives(self._reference)
        hours = weights @ self._reference.durations / HOUR
        if self._false_alarms is not None:
            chosen = within_rate(curves, weights, self._false_alarms * hours)
            shared = float(chosen.max())
        else:
            by_class, shared = best_for_f1(curves, weights, positives)
            # Only recordings that this row fits on may have a say.
            inner = [r for i, r in enumerate(self._fitted[1:], 1) if i != row]
            share = best_class_share(curves, weights, inner, positives)
            chosen = blend(by_class, shared, share)
        alarms = [s.counts_at(weights, t[None])[1][0] for s, t in zip(curves, chosen, strict=True)]
        return Fit(rules, chosen, shared, np.array(alarms) / hours)

    def figure(self, per_class: bool, held_out: bool) -> float:
        """The metric over all recordings, each decoded with what the other folds chose if
        `held_out`, and otherwise with what all chose."""
        rows = range(1, 1 + self.fold_count) if held_out else range(1)
        row_of_clip = self._fold if held_out else np.zeros_like(self._fold)
        choice = np.array([self.choose(row, per_class) for row in rows])[row_of_clip]
        batches: Iterable[Batch] = self._runner.mixed(self._grid.rules, choice)
        if self._metric.at_one_threshold:
            over = np.array([self.fit(row, per_class).thresholds for row in rows])[row_of_clip]
            batches = self._thresholded(batches, over.ravel())
        return float(self._score(batches, self._metric, Weights(self._fitted[:1])).overall[0])

    def _curves(self, rules: np.ndarray) -> list[Curve]:
        choice = np.tile(rules, (len(self._fold), 1))
        evaluator = Evaluator(
            self._reference, self._runner.mixed(self._grid.rules, choice), [self._best_f1]
        )
        return [evaluator.stores[self._best_f1.criterion].curve(c) for c in range(len(rules))]

    def _thresholded(self, batches: Iterable[Batch], over: np.ndarray) -> Iterator[Batch]:
        """The detections when each clip and class has a threshold in `over`."""
        parts = []
        for forest in (f for batch in batches for f in batch.forests(merge=False)):
            is_over = np.append(forest.score > over[forest.clip_class], False)
            parts.append(forest.spans().take(is_over[:-1] & ~is_over[forest.parent]))
        return event_batches(Spans.joined(parts), self._reference, self._runner.segment)


# The call, and what it returns.


@dataclass(frozen=True)
class Tuning:
    """What `tune` returns.

    Attributes:
      decoder: The best decoder. It has rules only for the labels that were tuned.
      shared: The best single rule for all of those labels.
      metric: The metric that was tuned for.
      sharing: Whether the decoder's rules are "shared" or "per-class".
      figures: For each kind of sharing that was tried, the metric "in_sample" and
          "cross_validated".
      false_alarms: Each label's false alarms an hour, on the recordings that were tuned on. They
          are NaN if the reference leaves time unknown between its verdicts.
      notes: What was done to line the inputs up, and what to beware of.
    """

    decoder: Decoder
    shared: Rule
    metric: str
    sharing: str
    figures: dict[str, dict[str, float | None]]
    false_alarms: dict[str, float]
    notes: list[str]

    @property
    def in_sample(self) -> float | None:
        """The decoder's figure on the recordings that it was tuned on, which flatters it."""
        return self.figures[self.sharing]["in_sample"]

    @property
    def cross_validated(self) -> float | None:
        """The figure to expect on new recordings. It is None if there was only one to tune on."""
        return self.figures[self.sharing]["cross_validated"]

    def to_dict(self) -> dict[str, Any]:
        """Return what `earmark tune --json` prints."""
        rules = {"decoder": self.decoder.model_dump(), "shared": self.shared.model_dump()}
        rates = {k: None if np.isnan(rate) else rate for k, rate in self.false_alarms.items()}
        return self.figures[self.sharing] | vars(self) | rules | {"false_alarms": rates}


@with_settings
def tune(reference: EventsLike, scores: ScoresLike, settings: TuneSettings) -> Tuning:
    """Find the decoder that gives a system's frame scores the best `metric` on a reference.

    The reference is Events, a data frame, or the path of a label file or folder. The scores are
    `{recording: Scores}`, or a folder of score files. Each rule of the `grid` is tried. Thresholds
    are then set for the best F1 of the metric's family, or for a rate of `false_alarms`.
    """
    name, *more = metric_names(settings.metric)
    if more:
        raise EarmarkError("Give one metric to tune for.")
    if (settings.metadata is None) != (settings.group is None):
        raise EarmarkError("--metadata goes with --group, which names its column.")
    definition = define(name, settings)

    notes: list[str] = []
    truth = as_reference(
        reference, notes, settings.label_column, settings.label_names, settings.reviewed
    )
    output, durations = as_output(scores, notes), as_durations(settings.durations)
    alignment = align(truth, [output], durations, truth.labels, notes)
    (estimate,) = alignment.estimates
    if not isinstance(estimate, FrameEstimate):
        raise EarmarkError(
            "Tuning needs frame scores, as `earmark detect --scores DIR` writes them."
        )
    if alignment.reference.verdicts:
        _check_verdicts(truth, settings)
        if "metric" not in settings.model_fields_set:
            name, definition = METRIC_FOR_VERDICTS, define(METRIC_FOR_VERDICTS, settings)
    if reason := obstacle(definition, alignment):
        raise EarmarkError(f"{name} cannot be tuned for: {reason}.")
    runner = RuleRunner(estimate, alignment.reference, round(settings.segment * SECOND))
    note_coverage(estimate, alignment.reference, notes)

    usual = _usual_lengths(truth)
    longest = max(usual.values(), default=np.inf)
    grid = make_grid(settings.grid, runner.frame / SECOND, longest, runner.are_probabilities)
    fold = _folds(alignment.origins, settings)
    search = GridSearch(runner, grid, definition, fold, settings.false_alarms)
    if not search.fold_count:
        notes.append("One recording or group cannot be cross-validated. The figure is optimistic.")
    minutes = alignment.reference.durations.sum() / SECOND / 60
    if settings.false_alarms and settings.false_alarms * minutes < 60 - 1e-6:
        notes.append(
            f"In {minutes:.1f} minutes, one false alarm is already {60 / minutes:.0f} an hour. So "
            "the thresholds allow none here, and may miss much. Give more audio, or a higher rate."
        )

    figures = _figures_by_sharing(search, settings.sharing)
    best = min if definition.measure == "er" else max
    sharing = best(figures, key=lambda kind: figures[kind]["cross_validated"] or 0)
    fit, labels = search.fit(0, sharing == "per-class"), alignment.reference.labels
    rules = grid.rules
    if settings.grid == "live":
        rules = [rule.changed(method="hysteresis") for rule in rules]
        notes.append(
            "The figures are of the filter and thresholds, before hysteresis holds events open."
        )
    chosen = {
        label: rules[index].changed(threshold=threshold)
        for label, index, threshold in zip(labels, fit.rules, fit.thresholds.tolist(), strict=True)
    }
    for label, rule in chosen.items():
        if rule.method != "boxes" and label in usual:
            chosen[label] = rule.changed(box_length=box_length_for(usual[label]))
    rates = fit.false_alarms
    if alignment.reference.verdicts and truth.reviewed:
        rates = np.full(len(labels), np.nan)
    return Tuning(
        decoder=Decoder(labels=chosen),
        shared=rules[search.choose(0, per_class=False)[0]].changed(threshold=fit.shared_threshold),
        metric=name,
        sharing=sharing,
        figures=figures,
        false_alarms=dict(zip(labels, rates.tolist(), strict=True)),
        notes=list(dict.fromkeys(notes)),
    )


def _usual_lengths(truth: Events) -> dict[str, float]:
    """The median length of each label's events."""
    timed = truth.with_verdict("yes")
    timed = timed.select(timed.offset > timed.onset)
    lengths = timed.offset - timed.onset
    return {label: float(np.median(lengths[timed.label == label])) for label in set(timed.label)}


def _check_verdicts(truth: Events, settings: TuneSettings) -> None:
    if not truth.reviewed:  # But for some unsure spans, all the time is known.
        return
    if settings.false_alarms is not None:
        raise EarmarkError(
            "Verdicts on single spans cannot tell how many false alarms an hour has. Give "
            "stretches in which every event was marked with --reviewed, or drop --false-alarms."
        )
    is_reviewed = any(len(truth.reviewed.get(name, [0])) for name in truth.durations)
    if not (is_reviewed or len(truth.with_verdict("no"))):
        raise EarmarkError(
            "Every verdict is yes, so no threshold would be too low. Add some that say no, or "
            "mark a stretch as reviewed."
        )


def _folds(origins: Sequence[str], settings: TuneSettings) -> np.ndarray:
    """Each clip's fold. The clips of one recording or group stay together."""
    clusters = clusters_of(origins, as_column(settings.metadata, settings.group))
    names, cluster = np.unique(clusters, return_inverse=True)
    order = np.random.default_rng(settings.seed).permutation(len(names))
    return order[cluster] % settings.folds


def _figures_by_sharing(search: GridSearch, sharing: str) -> dict[str, dict[str, float | None]]:
    kinds = [sharing]
    if sharing == "auto":  # Without folds, nothing could show that a rule for each class is better.
        kinds = ["shared", "per-class"] if search.fold_count else ["shared"]
    figures: dict[str, dict[str, float | None]] = {}
    for kind in kinds:
        per_class = kind == "per-class"
        in_sample = search.figure(per_class, held_out=False)
        cross_validated = search.figure(per_class, held_out=True) if search.fold_count else None
        figures[kind] = {"in_sample": in_sample, "cross_validated": cross_validated}
    return figures
