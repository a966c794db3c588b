"""Scoring the held-out data: to pick the best weights, to tune the decoders, and to report.

It all goes through the windows, stitching and decoder that detection uses.
"""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from earmark.decoding.decoder import UNTUNED, Decoder
from earmark.decoding.tuning import tune
from earmark.detection.model import GRAPH, Manifest, Model, decoder_file
from earmark.detection.runtimes import OnnxRuntime
from earmark.errors import EarmarkError
from earmark.events import Events, covered, hardened, joined
from earmark.jobs import in_threads
from earmark.metrics import compile_every_loop
from earmark.metrics.evaluation import evaluate
from earmark.networks.export import save_network
from earmark.networks.network import Network, TorchRuntime
from earmark.scores import Scores
from earmark.settings import ProfileName
from earmark.training.dataset import (
    CropDataset,
    LabelEncoder,
    Sampler,
    balanced_order,
    make_batch,
    round_robin,
)
from earmark.training.recipe import Recipe
from earmark.training.split import (
    LEAST_EVENTS,
    DataModule,
    HeldOutRecordings,
    ValidationClip,
    ValidationSet,
)

log = logging.getLogger("earmark")


# A model's scores for the held-out clips.


@dataclass(frozen=True)
class Predictions:
    """The scores of some validation clips beside their labels. The keys are the clips' names."""

    reference: Events
    scores: dict[str, Scores]
    clips: dict[str, ValidationClip]  # Without their samples.

    @property
    def counts(self) -> Counter[str]:
        """Each label's distinct events. A bank's clip counts once, in however many scenes."""
        recorded = (e.label for e in self.reference if not self.clips[e.recording].sounds)
        mixed = {sound for clip in self.clips.values() for sound in clip.sounds}
        return Counter(recorded) + Counter(label for label, _ in mixed)

    @property
    def is_enough(self) -> bool:
        return self.counts.total() >= LEAST_EVENTS

    @property
    def has_times(self) -> bool:
        return not np.isnan(self.reference.onset).all()

    @property
    def seconds(self) -> float:
        """How much of the audio was reviewed."""
        return sum(
            end - start
            for name, scores in self.scores.items()
            for start, end in self.reference.reviewed.get(name, [(0, scores.duration)])
        )

    @property
    def grouping(self) -> dict[str, Any]:
        """The keywords with which `evaluate` and `tune` keep each group of clips together."""
        groups = [clip.group for clip in self.clips.values()]
        if len(set(groups)) < 2:
            return {}
        return {"metadata": {"filename": list(self.clips), "group": groups}, "group": "group"}

    def halves(self) -> tuple[Predictions, Predictions] | None:
        """Two halves that share no group, or failing that no clip. One clip has no halves."""
        if len(self.clips) < 2:
            return None
        by_group = bool(self.grouping)
        unit_of = {name: clip.group if by_group else name for name, clip in self.clips.items()}
        units = list(dict.fromkeys(unit_of.values()))

        def half(chosen: set[str]) -> Predictions:
            clips = {name: clip for name, clip in self.clips.items() if unit_of[name] in chosen}
            reference = replace(self.reference.within(set(clips)), labels=())
            return Predictions(reference, {name: self.scores[name] for name in clips}, clips)

        return half(set(units[::2])), half(set(units[1::2]))


def predict(model: Model, sets: Sequence[ValidationSet], most: int | None = None) -> Predictions:
    """Score up to `most` clips, taken from the sets in turn."""

    def score(place: tuple[ValidationSet, int]) -> tuple[ValidationClip, Scores]:
        held_out, index = place
        clip = held_out.clip(index)
        scores = model.score(clip.samples, model.manifest.sample_rate)
        scores.values[:, np.isin(model.labels, clip.unknown)] = 0
        return clip._replace(samples=np.zeros(0)), scores

    places = round_robin([(held_out, i) for i in range(len(held_out))] for held_out in sets)
    scored = list(in_threads(score, places[:most], model.threads))
    # Beside labels with times, clips with weak labels are left out.
    if any(np.isfinite(clip.events.onset).any() for clip, _ in scored):
        scored = [(clip, scores) for clip, scores in scored if np.isfinite(clip.events.onset).all()]
    reference = hardened(Events.concatenate([clip.events for clip, _ in scored]))
    return Predictions(
        replace(reference, labels=()),
        {clip.name: scores for clip, scores in scored},
        {clip.name: clip for clip, _ in scored},
    )


# During training.


@dataclass(frozen=True)
class ValidationMetric:
    """The sum of the metrics that the sources `select` by. An error rate counts against it."""

    sets: Sequence[ValidationSet]
    manifest: Manifest
    encoder: LabelEncoder
    decoder: Decoder | None

    def __call__(self, network: Network) -> float:
        device = next(network.parameters()).device
        runtime = TorchRuntime(network, str(device), half=device.type == "cuda")
        model = Model(self.manifest, runtime, Decoder())
        return sum(self._value(predict(model, [held_out]), held_out) for held_out in self.sets)

    def _value(self, predictions: Predictions, held_out: ValidationSet) -> float:
        metric, reference = str(held_out.settings.select), predictions.reference
        if metric == "accuracy":
            return self._accuracy(predictions)
        if not len(reference):
            raise EarmarkError(f"{held_out.name}: no event is held out to select by.")
        scores = predictions.scores
        if self.decoder and predictions.has_times:
            scores = {name: self.decoder.process(raw) for name, raw in scores.items()}
        wanted = held_out.settings.select_labels or reference.labels
        labels = [label for label in reference.labels if label in wanted]
        (result,) = evaluate(reference, scores, metrics=metric, labels=labels).values()
        value = float(np.nan_to_num(result.value))
        return -value if "_er" in metric else value

    def _accuracy(self, predictions: Predictions) -> float:
        """The share of frames and labels on the right side of 0.5, as the 2017 baseline has it."""
        right = []
        for name, events in predictions.reference.by_recording():
            scores = predictions.scores[name].values
            targets = np.zeros(scores.shape, np.float32)
            for _, onset, offset, label, _ in events:
                if np.isnan(onset):  # A weak label holds throughout.
                    targets[:, self.encoder.labels.index(label)] = 1
                else:
                    self.encoder.mark(targets, onset, offset, label)
            right.append((scores > 0.5) == targets)
        return float(np.concatenate(right).mean())


# After training: decoders and figures.

RESAMPLES = 500
LUCK = 0.15  # The gain in F1 that is needed with one event a class. It falls with their root.


def choose_decoder(
    predictions: Predictions, recipe: Recipe, profile: ProfileName
) -> tuple[Decoder, dict[str, Any]]:
    """A decoder, and if it was tuned, its in-sample and cross-validated figures."""
    settings, plain = recipe.validation, recipe.validation.plain
    if profile == "live" and recipe.live_decoder:
        return recipe.live_decoder, {}
    if recipe.decoder:
        return recipe.decoder, {}
    # Weak labels cannot tell how long a filter should be.
    if not (predictions.has_times and predictions.is_enough):
        return plain or UNTUNED, {}
    reference, scores = predictions.reference, predictions.scores
    tuning = tune(
        reference,
        scores,
        metric=settings.metric,
        grid="live" if profile == "live" else "wide",
        sharing=settings.sharing,
        **predictions.grouping,
    )
    figures = {"metric": tuning.metric, "sharing": tuning.sharing, **tuning.figures}
    if not plain:
        return tuning.decoder.changed(default=tuning.shared), figures
    rules = dict(plain.labels)
    for label, rule in tuning.decoder.labels.items():
        (plain_rule,) = plain.rules([label])
        rules[label] = rule.changed(max_gap=plain_rule.max_gap, min_length=plain_rule.min_length)
    tuned = plain.changed(labels=rules)

    def mean_f1(decoder: Decoder) -> float:
        metrics = "event_f1_macro,intersection_f1_macro"
        result = evaluate(reference, decoder.decode(scores), metrics=metrics)
        return float(np.mean([np.nan_to_num(metric.value) for metric in result.values()]))

    # On few events, tuning finds gains that are luck.
    luck = LUCK / np.sqrt(len(reference) / len(reference.labels))
    if mean_f1(tuned) > mean_f1(plain) + luck:
        return tuned, figures
    return plain, {}


def _figures(
    predictions: Predictions, recipe: Recipe, decoder: Decoder, is_tuned: bool
) -> dict[str, Any]:
    """The metrics of the scores and of the events. A tuned decoder's are cross-validated."""
    estimates: dict[str, Any] = {}  # By the metrics to compute of them.
    event_metrics = "tagging_f1"
    if predictions.has_times:
        estimates["psds1_macro,mpauc"] = predictions.scores
        event_metrics = "event_f1,segment_f1,tagging_f1"
    if not is_tuned:
        estimates[event_metrics] = decoder.decode(predictions.scores)
    elif halves := predictions.halves():
        first, second = (choose_decoder(half, recipe, "offline")[0] for half in halves)
        crossed = [second.decode(halves[0].scores), first.decode(halves[1].scores)]
        estimates[event_metrics] = Events.concatenate(crossed)

    interval = {}
    if len(predictions.clips) > 1:
        interval = {"resamples": RESAMPLES, **predictions.grouping}
    common = {label for label, count in predictions.counts.items() if count >= LEAST_EVENTS}
    figures = {}
    for metrics, estimate in estimates.items():
        result = evaluate(predictions.reference, estimate, metrics=metrics, **interval)
        for name, metric in result.to_dict()["metrics"].items():
            figures[name] = {key: metric[key] for key in ("value", "low", "high")}
            figures[name]["per_label"] = {
                label: value for label, value in metric["per_label"].items() if label in common
            }
    return figures


# What the user is told about the model.

PROBE_CROPS = 8
PROBE_SECONDS = 120
FINDS_NOTHING = (
    "The model finds none of the labelled events at its threshold. Train for longer, or label more "
    "events. To see what it comes closest to finding, run detect with --threshold 0.1."
)
FINDS_ONLY_MARKS = (
    "In a sample of your recordings, the model finds nothing but what you marked. If they hold "
    "more such sounds, mark some of those, as varied as you can, and train again."
)
OF_STRETCHES = (
    "The figures are for the rest of these recordings. To learn how it does on new ones, label "
    "three or more."
)
SPLIT_CHANGED = (
    "There are no figures of how good it is. An earlier release began this run, and may have "
    "trained on what is now held out. Use earmark evaluate on other recordings."
)


def _too_few_events(predictions: Predictions, recipe: Recipe, has_verdicts: bool) -> str:
    text = (
        f"There are no figures of how good it is. They need {LEAST_EVENTS} held-out events or "
        f"clips, and there are {predictions.counts.total()}."
    )
    if has_verdicts:
        return (
            f"{text} Only those in reviewed stretches count, because a detection elsewhere may be "
            "right or wrong. Review some more stretches."
        )
    if recipe.data.partial_labels or any(s.partial_labels for s in recipe.sources.values()):
        return (
            f"{text} Partial labels do not count, because a detection outside the marks may be "
            "right or wrong. Mark every event in a few stretches, and give those with --reviewed."
        )
    return f"{text} Label more events or add more clips, or raise data.held_out_share."


def _finds_nothing(
    model: Model, decoder: Decoder, predictions: Predictions, samplers: Sequence[Sampler]
) -> bool:
    """It looks at the held-out events, or if there are none, at crops that were trained on."""
    scores = {name: predictions.scores[name] for name in set(predictions.reference.recording)}
    if not scores:
        batch = make_batch(samplers, PROBE_CROPS, [0])
        crops = batch.samples[batch.clip_targets.max(axis=1) > 0.5]
        rate = model.manifest.sample_rate
        scores = {str(index): model.score(crop, rate) for index, crop in enumerate(crops)}
    return bool(scores) and not len(decoder.decode(scores))


def _finds_only_marks(model: Model, decoder: Decoder, samplers: Sequence[Sampler]) -> bool:
    """It looks at some of the partly labelled audio, as a model can learn a few marks by heart."""
    rate, probed = model.manifest.sample_rate, 0
    for sampler in samplers:
        if not isinstance(sampler.dataset, CropDataset):
            continue
        for segment in balanced_order([s for s in sampler.dataset.segments if s.is_partial]):
            if probed >= PROBE_SECONDS * rate:
                break
            assert segment.events
            samples = segment.read(0, PROBE_SECONDS * rate)
            probed += len(samples)
            found = decoder.decode({"": model.score(samples, rate)})
            spans = np.column_stack([found.onset, found.offset]) + segment.span[0]
            marks = np.column_stack([segment.events.onset, segment.events.offset])
            if not covered(spans, joined(marks[np.isfinite(marks[:, 0])])).all():
                return False
    return probed > 0


# From a trained network to a model folder.

VALIDATION_SHARE = 0.12  # Of a run's minutes, at most.
SPARE_SECONDS = 2.0


@dataclass
class Exporter:
    """Writes a network into `folder`, and validates it from there, as a user would run it."""

    data: DataModule
    folder: Path
    is_unseen: bool = True  # Whether no part of the run can have trained on the held-out data.
    most_clips: int | None = None  # As many validation clips as there is time for.

    def export(self, network: Network) -> Manifest:
        recipe, labels = self.data.recipe, self.data.encoder.labels
        return save_network(
            network, self.folder, labels=labels, offline=recipe.offline, live=recipe.live
        )

    def validate(self, manifest: Manifest) -> dict[str, Any]:
        """Write the decoders, and return the figures that the labels support, with advice."""
        recipe, sets, samplers = self.data.recipe, self.data.validation_sets, self.data.samplers
        runtime = OnnxRuntime(self.folder / GRAPH)
        model = Model(manifest, runtime, Decoder(), "offline")
        predictions = live_predictions = predict(model, sets, self.most_clips)
        if live_count := recipe.validation.live_count:
            live_model = Model(manifest, runtime, Decoder(), "live")
            most = min(live_count, self.most_clips or live_count)
            live_predictions = predict(live_model, sets, most)
        decoder, tuning = choose_decoder(predictions, recipe, "offline")
        decoder.save(self.folder / decoder_file("offline"))
        live_decoder, live_tuning = choose_decoder(live_predictions, recipe, "live")
        live_decoder.save(self.folder / decoder_file("live"))

        figures, notes = {}, []
        if not predictions.is_enough:
            notes.append(_too_few_events(predictions, recipe, self.data.has_verdicts))
        elif not self.is_unseen:
            notes.append(SPLIT_CHANGED)
        else:
            figures = _figures(predictions, recipe, decoder, is_tuned=bool(tuning))
            if any(isinstance(s, HeldOutRecordings) and s.are_stretches for s in sets):
                notes.append(OF_STRETCHES)
        if _finds_nothing(model, decoder, predictions, samplers):
            notes.append(FINDS_NOTHING)
        elif not figures and _finds_only_marks(model, decoder, samplers):
            notes.append(FINDS_ONLY_MARKS)
        return {
            "offline": tuning,
            "live": live_tuning,
            "figures": figures,
            "seconds": round(predictions.seconds, 1),
            "notes": notes,
        }

    def estimate_seconds(self, network: Network, minutes: float) -> float:
        """How much of the run's minutes to keep for exporting and validating.

        It times both with the untrained network on a few clips, and sets `most_clips` to fit.
        """
        self.export(network)  # Only the first export traces the graph.
        began = time.time()
        manifest = self.export(network)
        export_seconds = time.time() - began

        compile_every_loop()  # Now, and not after the time is shared out.
        has_figures = False

        def trial(clips: int) -> float:
            """The seconds that so many clips take. The first figures also load the metrics."""
            nonlocal has_figures
            self.most_clips, began = clips, time.time()
            if self.validate(manifest)["figures"] and not has_figures:
                has_figures = True
                return trial(clips)
            return time.time() - began

        # Trials grow while they take under a second for each of the run's minutes.
        total = sum(map(len, self.data.validation_sets))
        tried = min(total, 2)
        seconds = trial(tried)
        per_clip, is_measured = seconds / max(1, tried), False
        while seconds < minutes and tried < total and not is_measured:
            fewer, shorter, is_measured = tried, seconds, has_figures
            tried = min(total, 3 * tried)
            seconds = trial(tried)
            # The difference leaves out the costs that do not grow with the audio.
            per_clip = max((seconds - shorter) / (tried - fewer), seconds / tried / 4)

        affordable = int(60 * minutes * VALIDATION_SHARE / per_clip)
        self.most_clips = max(tried, min(total, affordable))
        if self.most_clips < total:
            log.info("There is time for %d of the %d held-out clips.", self.most_clips, total)
        validation_seconds = seconds + per_clip * (self.most_clips - tried)
        # A trained network's decoder may also need cross-validating.
        return export_seconds + 1.5 * validation_seconds + SPARE_SECONDS
