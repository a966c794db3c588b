"""Splitting each source into what is trained on and what is held out for validation.

A held-out figure is honest only if nothing like its audio was trained on. So whole recordings are
held out, and of a bank, all the clips that were cut from one recording.
"""

import logging
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earmark.detection.model import Model
from earmark.errors import EarmarkError, some
from earmark.events import Events, joined, reviewed_except
from earmark.jobs import in_threads
from earmark.names import match_labels
from earmark.scores import Scores
from earmark.synthesis import recorded_entries
from earmark.synthesis.bank import Bank, choose_held_out, decoded, read_bank, shuffled
from earmark.synthesis.mixing import render
from earmark.synthesis.scenes import plan_scene
from earmark.training.dataset import (
    LONGEST_MARGIN,
    MARGIN_SHARE,
    SAMPLE_BYTES,
    AudioCache,
    CropDataset,
    LabelEncoder,
    LabelMap,
    Sampler,
    SceneDataset,
    Segment,
    balanced_order,
    round_robin,
)
from earmark.training.discover import SourceManifest, existing
from earmark.training.recipe import Recipe, SourceSettings, ValidationSettings

log = logging.getLogger("earmark")


# Choosing what to hold out.

LEAST_EVENTS = 10  # For a figure. With fewer, one miss moves it by over a tenth.
LARGER_SHARES = (0.2, 0.25, 0.33)  # They are tried if the usual share has too few events.
LEAST_RECORDINGS = 3  # Fewer than so many are cut into...
STRETCHES = 14  # ...about so many stretches, of which some are held out.

type Groups = dict[str, list[Segment]]  # A group is held out whole, or not at all.


def sufficient_share(share: float, count_events: Callable[[float], int]) -> float:
    """The first share, from `share` on, that holds out enough events for a figure."""
    for candidate in (share, *(larger for larger in LARGER_SHARES if larger > share)):
        if count_events(candidate) >= LEAST_EVENTS:
            return candidate
    return share


def _scorable(segments: list[Segment]) -> list[Segment]:
    """Only audio in which every event was marked can show false alarms."""
    return [segment for segment in segments if not segment.is_partial and segment.known_seconds()]


def _hold_out(
    segments: list[Segment], settings: SourceSettings, share: float, crop_samples: int
) -> tuple[list[Segment], Groups]:
    """The segments to train on, and the others by their group."""
    if not share:
        return segments, {}
    scorable = _scorable(segments)
    if settings.partial_labels and not any(segment.labels() for segment in scorable):
        return segments, {}
    has_verdicts = any(segment.verdicts is not None for segment in segments)
    if has_verdicts and sum(len(s.reviewed_rows()) for s in scorable) < 2 * LEAST_EVENTS:
        return segments, {}  # Too few for a figure, and the verdicts near them would be lost.
    if share < 1 and not (settings.group or settings.select) and any(s.clips for s in segments):
        return _hold_out_scenes(segments, share)

    def by_recording(segment: Segment) -> str:
        return _search(settings.group, segment.recording, default=segment.recording)

    kept, held = _hold_out_groups(segments, by_recording, settings, share)
    has_enough = share == 1 or len({s.recording for s in scorable}) >= LEAST_RECORDINGS
    if has_enough and any(segment.labels() for group in held.values() for segment in group):
        return kept, held
    known = sum(segment.known_seconds() * segment.sample_rate for segment in scorable)
    longest = max(2 * crop_samples, round(known) // STRETCHES)
    stretches = [stretch for segment in segments for stretch in segment.cut(longest)]
    return _hold_out_groups(stretches, lambda stretch: stretch.name, settings, share)


def _hold_out_groups(
    segments: list[Segment],
    group_of: Callable[[Segment], str],
    settings: SourceSettings,
    share: float,
) -> tuple[list[Segment], Groups]:
    strata: dict[str, Groups] = defaultdict(lambda: defaultdict(list))
    for segment in _scorable(segments):
        stratum = _search(settings.stratum, segment.recording, default="")
        strata[stratum][group_of(segment)].append(segment)

    def choose(share: float) -> Groups:
        held: Groups = {}
        for groups in strata.values():
            classes = {
                name: {label for segment in group for label in segment.labels()}
                for name, group in groups.items()
            }
            names = list(groups) if share == 1 else choose_held_out(classes, share, least_kept=1)
            held |= {name: groups[name] for name in names}
        return held

    def count_events(share: float) -> int:
        return sum(len(s.reviewed_rows()) for group in choose(share).values() for s in group)

    if settings.held_out is None:
        share = sufficient_share(share, count_events)
    held = choose(share)
    return [segment for segment in segments if group_of(segment) not in held], held


def _hold_out_scenes(scenes: list[Segment], share: float) -> tuple[list[Segment], Groups]:
    """Scenes from `earmark synth` share clips. So clips are held out, each with all its scenes.

    That takes up to half of the scenes, and none if those would be too few for a figure.
    """
    scenes_of, clips_of = defaultdict(set), defaultdict(set)
    for index, scene in enumerate(scenes):
        for label, clip in scene.clips:
            scenes_of[clip].add(index)
            clips_of[label].add(clip)
    candidates = round_robin(
        shuffled(clips_of[label])[: len(clips_of[label]) // 2] for label in shuffled(clips_of)
    )
    held: Groups = {}
    taken: set[int] = set()

    def scored_clips(scene: Segment) -> set[str]:
        familiar = {label for label, clip in scene.clips if clip not in held}
        return {clip for label, clip in scene.clips if label not in familiar}

    for clip in candidates:
        new = sorted(scenes_of[clip] - taken)
        if clip in held or len(taken) + len(new) > len(scenes) / 2:
            continue
        held[clip] = [scenes[index] for index in new]
        taken.update(new)
        if len(taken) < min(share, max(LARGER_SHARES)) * len(scenes):
            continue
        if len({clip for index in taken for clip in scored_clips(scenes[index])}) >= LEAST_EVENTS:
            return [scene for index, scene in enumerate(scenes) if index not in taken], held
    return scenes, {}


def _search(pattern: re.Pattern[str] | None, name: str, default: str) -> str:
    match = pattern.search(name) if pattern else None
    return match[0] if match else default


# What was held out, as clips with their labels.

BANK_FOLDS = 3


class ValidationClip(NamedTuple):
    name: str
    group: str  # Clips of one group are alike, so they share a fold and a bootstrap resample.
    samples: np.ndarray
    events: Events  # Of one recording, which is called `name`.
    unknown: Sequence[str]  # Labels that nobody looked for, which are not scored.
    sounds: Sequence[tuple[str, str]]  # In a scene, each event's label and its clip in the bank.


@dataclass
class HeldOutRecordings:
    name: str
    settings: SourceSettings
    segments: list[tuple[str, Segment]]  # Each with its group.
    unknown: Sequence[str]
    trained_clips: Collection[str]  # A scene's labels that have one of these are not scored.
    are_stretches: bool  # Of recordings whose rest was trained on.

    def __len__(self) -> int:
        return len(self.segments)

    def clip(self, index: int) -> ValidationClip:
        group, segment = self.segments[index]
        segment = _without_doubts(segment)
        assert segment.events is not None
        name = f"{self.name} {index}"
        start, seconds = segment.span[0], segment.length / segment.sample_rate
        familiar = [label for label, clip in segment.clips if clip in self.trained_clips]
        events = segment.events.select(segment.reviewed_rows())
        events = events.select(~np.isin(events.label, familiar))
        reviewed = {}
        if segment.recording in events.reviewed:
            spans = joined(np.reshape(events.reviewed[segment.recording], (-1, 2)) - start)
            reviewed[name] = [(a, b) for a, b in spans.clip(0, seconds).tolist() if b > a]
        events = replace(
            events,
            recording=np.full(len(events), name, object),
            onset=(events.onset - start).clip(0, seconds),
            offset=(events.offset - start).clip(0, seconds),
            durations={name: seconds},
            reviewed=reviewed,
        )
        sounds = [(label, clip) for label, clip in segment.clips if label in events.label]
        unknown = [*self.unknown, *familiar]
        return ValidationClip(name, f"{self.name} {group}", segment.read(), events, unknown, sounds)


def _without_doubts(segment: Segment) -> Segment:
    """An unsure span is not scored. Nor is its margin, into which its detection may reach."""
    if segment.events is None or segment.verdicts is None:
        return segment
    unsure = segment.verdicts.with_verdict("unsure")
    margin = np.minimum(LONGEST_MARGIN, MARGIN_SHARE * (unsure.offset - unsure.onset))
    unsure = replace(unsure, onset=(unsure.onset - margin).clip(0), offset=unsure.offset + margin)
    certain = reviewed_except(segment.events, unsure)
    return replace(segment, events=replace(segment.events, reviewed=certain))


@dataclass
class HeldOutScenes:
    name: str
    settings: SourceSettings
    bank: Bank
    validation: ValidationSettings
    label_map: LabelMap
    seed: int
    unknown: Sequence[str]

    def __len__(self) -> int:
        return self.validation.count

    @cached_property
    def _folds(self) -> list[Bank]:
        """Scenes reuse clips, so cross-validation is only honest across folds that share none."""
        clips = [clip for of_label in self.bank.by_label.values() for clip in of_label]
        sources = dict.fromkeys(clip.source for clip in clips)
        count = min(BANK_FOLDS, len(sources))
        fold_of = {source: index % count for index, source in enumerate(sources)}
        return [
            replace(self.bank, events=[clip for clip in clips if fold_of[clip.source] == fold])
            for fold in range(count)
        ]

    def clip(self, index: int) -> ValidationClip:
        name, fold = f"{self.name} {index}", index % len(self._folds)
        bank, rng = self._folds[fold], np.random.default_rng([self.seed, index, 1])
        plan = plan_scene(bank, self.validation.scenes, rng)
        scene = render(plan, bank)
        unknown = [label for key in scene.unknown for label in self.label_map.get(key, [key])]
        # A sound that has two of the model's labels is scored under the first.
        scored_as = {key: labels[0] for key, labels in self.label_map.items() if labels}
        rows = [
            (name, onset, offset, scored_as[key])
            for key, spans in sorted(scene.events.items())
            if key in scored_as and scored_as[key] not in unknown
            for onset, offset in spans
        ]
        events = Events.from_rows(rows, {name: len(scene.samples) / bank.sample_rate})
        sounds = [
            (scored_as[sound.label], f"{self.name} {sound.clip}")
            for sound in plan.sounds
            if sound.label in scored_as and scored_as[sound.label] in events.labels
        ]
        unknown += self.unknown
        return ValidationClip(name, f"{self.name} {fold}", scene.samples, events, unknown, sounds)


type ValidationSet = HeldOutRecordings | HeldOutScenes


# Preparing every source of a run.

DECODING_SHARE = 0.25  # Of a run's minutes, at most.
HOURS_A_MINUTE = 2  # More audio than a run could train on.


class DataModule:
    """Decodes and splits the sources. It then has samplers to train on, and validation sets."""

    def __init__(
        self,
        recipe: Recipe,
        sources: Sequence[SourceManifest],
        encoder: LabelEncoder,
        data: Path,
        cache: Path,
        seed: int,
    ) -> None:
        self.recipe, self.encoder = recipe, encoder
        self.samplers: list[Sampler] = []
        self.validation_sets: list[ValidationSet] = []
        self.epoch_size = math.inf  # Examples until the first source runs out.
        self.has_verdicts = any(s.verdicts is not None and s.verdicts.reviewed for s in sources)
        self._data, self._seed = data, seed
        self._audio = AudioCache(cache / "samples", encoder)

        if not (shares := sum(source.settings.share for source in sources)):
            raise EarmarkError("No source has a share of the batch.")
        names = [source.name for source in sources]
        began, minutes = time.time(), recipe.minutes or math.inf
        for index, source in enumerate(sources):
            settings = source.settings
            # Each source may take its part of the room and of the time that are left.
            room = self.cache_bytes_left / (len(sources) - index)
            seconds = min(
                room / (SAMPLE_BYTES * encoder.sample_rate),
                3600 * (settings.hours or math.inf),
                3600 * minutes * HOURS_A_MINUTE * (settings.share / shares or 1),
            )
            deadline = began + 60 * minutes * DECODING_SHARE * (index + 1) / len(sources)
            label_map, unknown = _map_labels(source, encoder.labels)
            dataset: CropDataset | SceneDataset
            if settings.bank:
                dataset = self._split_bank(source, label_map, unknown, seconds)
            else:
                dataset = self._split_recordings(source, label_map, unknown, seconds, deadline)
            if settings.share:
                annotated = ~np.isin(encoder.labels, unknown)
                group = _mixup_group(source, names)
                sampler = Sampler(dataset, settings.share, annotated, group, settings.consistency)
                self.samplers.append(sampler)
                self.epoch_size = min(self.epoch_size, dataset.size * shares / settings.share)

    def distil(self, teacher: Model) -> None:
        """Add the teacher's scores for all the recordings that are trained on, as a source."""
        labels, share = self.encoder.labels, self.recipe.teacher_share
        label_map: LabelMap = {label: [] for label in teacher.labels}
        for ours, theirs in match_labels(labels, teacher.labels).items():
            label_map[theirs].append(ours)
        annotated = np.isin(labels, [label for own in label_map.values() for label in own])
        crops = [s.dataset for s in self.samplers if isinstance(s.dataset, CropDataset)]
        if not (annotated.any() and crops):
            raise EarmarkError("Teachers need labels of the model's, and recordings to label.")
        weight = self.recipe.loop.positive_weight

        def labelled(segment: Segment) -> Segment:
            scores = teacher.score(segment.read(), segment.sample_rate)
            scores = _map_scores(segment.recording, scores, label_map, labels)
            # The loss will multiply the odds by that weight, as it did the teacher's already.
            values = scores.values / (scores.values + weight * (1 - scores.values))
            scores = Scores(values, labels, edges=scores.edges + segment.span[0])
            return replace(segment, events=None, verdicts=None, scores=scores)

        segments = {segment.position: segment for own in crops for segment in own.segments}
        log.info("The teachers are labelling the training audio.")
        taught = list(in_threads(labelled, segments.values(), teacher.threads))
        settings = SourceSettings(
            crop_hop=min(filter(None, (own.settings.crop_hop for own in crops)), default=None),
            noise_share=max(own.settings.noise_share for own in crops),
        )
        dataset = CropDataset(taught, settings, self.encoder)
        others = sum(sampler.share for sampler in self.samplers)
        group = -1  # It mixes only with itself.
        self.samplers.append(
            Sampler(dataset, others * share / (1 - share), annotated, group, False)
        )

    @property
    def cache_bytes_left(self) -> float:
        return self.recipe.cache_gigabytes * 1e9 - self._audio.size

    def _held_out_share(self, settings: SourceSettings) -> float:
        return self.recipe.data.held_out_share if settings.held_out is None else settings.held_out

    def _split_bank(
        self, source: SourceManifest, label_map: LabelMap, unknown: list[str], seconds: float
    ) -> SceneDataset:
        name, settings, recipe = source.name, source.settings, self.recipe
        rate = self.encoder.sample_rate
        events, backgrounds, others = (
            existing(self._data, [path])[0] if path else None
            for path in (settings.bank, settings.backgrounds, settings.others)
        )
        assert events
        bank = decoded(read_bank(events, backgrounds, rate, others), seconds)
        share = self._held_out_share(settings)
        if share and settings.held_out is None:
            share = sufficient_share(share, lambda share: len(bank.split(share)[1].events))
        kept, held = bank.split(share) if share else (bank, replace(bank, events=[]))
        if lost := sorted(set(bank.labels) - set(kept.labels)):
            raise EarmarkError(
                f"{some(lost)} need clips from more sources: one is held out for validation."
            )
        recipe.scenes.check(kept)
        message = "%s: %d clips to mix into scenes, and %d held out."
        log.info(message, name, len(kept.events), len(held.events))
        if held.events:
            self.validation_sets.append(
                HeldOutScenes(
                    name, settings, held, recipe.validation, label_map, self._seed, unknown
                )
            )
        scenes = replace(recipe.scenes, seconds=self.encoder.crop_samples / rate)
        return SceneDataset(kept, scenes, self.encoder, label_map)

    def _split_recordings(
        self,
        source: SourceManifest,
        label_map: LabelMap,
        unknown: list[str],
        seconds: float,
        deadline: float,
    ) -> CropDataset:
        name, settings, is_weak, share = source.name, source.settings, source.is_weak, 0.0
        if source.events is not None:
            source = replace(source, events=_map_events(source.events, label_map))
            share = self._held_out_share(settings)
        if source.verdicts is not None:
            source = replace(source, verdicts=_map_verdicts(source.verdicts, label_map))
        segments = _with_clips(self._audio.add(source, seconds, deadline), source, label_map)
        kept, groups = _hold_out(segments, settings, share, self.encoder.crop_samples)
        if source.scores:
            recordings = dict.fromkeys(segment.recording for segment in kept)
            labels = self.encoder.labels
            targets = {r: _map_scores(r, source.scores[r], label_map, labels) for r in recordings}
            kept = [replace(segment, scores=targets[segment.recording]) for segment in kept]
        if settings.share and not kept:
            raise EarmarkError(f"{name}: all of it is held out. Give it a share of 0.")

        held = balanced_order([segment for group in groups.values() for segment in group])
        if held:
            stretches = bool({s.recording for s in kept} & {s.recording for s in held})
            if stretches:
                log.info("There are too few recordings to hold whole ones out, so stretches are.")
            group_of = {segment.name: key for key, group in groups.items() for segment in group}
            grouped = [(group_of[segment.name], segment) for segment in held]
            trained = {clip for segment in kept for _, clip in segment.clips}
            self.validation_sets.append(
                HeldOutRecordings(name, settings, grouped, unknown, trained, stretches)
            )
        known = sum(segment.known_seconds() for segment in segments)
        known_held = sum(segment.known_seconds() for segment in held)
        unit, size = ("minutes", 60) if known >= 6 else ("seconds", 1)
        message = "%s: %.1f %s, of which %.1f are held out. %s"
        log.info(message, name, known / size, unit, known_held / size, _assumptions(source))
        return CropDataset(kept, settings, self.encoder, is_weak)


def _mixup_group(source: SourceManifest, names: list[str]) -> int | None:
    mixes = source.settings.mixes
    if mixes is False:
        return None
    partner = source.name if mixes is True else mixes
    if partner not in names:
        raise EarmarkError(f"{source.name} mixes with {partner!r}, which is no source.")
    return names.index(partner)


def _assumptions(source: SourceManifest) -> str:
    """Tells the user how a source's labels are understood."""
    events = source.events
    if events is None:
        return "Scores are its targets." if source.scores else "It has no labels."
    if source.settings.partial_labels:
        text = "What is not marked is taken as unknown."
    elif source.verdicts is not None and events.reviewed:
        text = "That is the reviewed time. Elsewhere, only the spans with a verdict are known."
        if whole := len(source.files.keys() - events.reviewed.keys()):
            text += f" {whole} recording(s) without verdicts count whole (see --partial-labels)."
    elif events.reviewed:
        text = "What was reviewed and not marked is taken as absent."
        if whole := len(source.files.keys() - events.reviewed.keys()):
            text += f" {whole} recording(s) without reviewed spans count whole."
    else:
        text = "What is not marked is taken as absent (see --partial-labels)."
    if events.confidence is not None:
        text += " Confidences are soft targets."
    return text


# From a source's labels to the model's.


def _map_labels(source: SourceManifest, labels: tuple[str, ...]) -> tuple[LabelMap, list[str]]:
    """The source's label map, and those of the model's labels that it says nothing about."""
    same, mapping = match_labels(source.labels, labels), source.settings.mapping
    label_map = {
        label: list(dict.fromkeys(filter(None, (same.get(label), mapping.get(label)))))
        for label in source.labels
    }
    if unused := [label for label, mapped in label_map.items() if not mapped]:
        log.info("%s: %s are not among the model's labels.", source.name, some(unused))
    if not (source.settings.annotates or label_map):
        return label_map, []
    annotated = source.settings.annotates or [k for mapped in label_map.values() for k in mapped]
    return label_map, [label for label in labels if label not in annotated]


def _map_events(events: Events, label_map: LabelMap) -> Events:
    """A row for each of the model's labels, in an order that no file format changes."""
    pairs = [(row, mapped) for row, label in enumerate(events.label) for mapped in label_map[label]]
    onset, offset = np.nan_to_num(events.onset), np.nan_to_num(events.offset)
    pairs.sort(key=lambda pair: (onset[pair[0]], offset[pair[0]], pair[1]))
    rows = np.array([row for row, _ in pairs], int)
    labels = np.array([label for _, label in pairs], object)
    events = replace(events.select(rows), label=labels, labels=())
    if events.confidence is not None:
        wrong = np.flatnonzero((events.confidence < 0) | (events.confidence > 1))
        if len(wrong):
            raise EarmarkError(f"{events.where(wrong[0])}: a confidence must be from 0 to 1.")
    return events


def _map_verdicts(verdicts: Events, label_map: LabelMap) -> Events:
    """Where several labels become one, a no to one of them does not rule out the others."""
    uses = Counter(label for mapped in label_map.values() for label in mapped)
    verdicts = verdicts.select(np.isin(verdicts.label, list(label_map)))
    verdicts = _map_events(verdicts, label_map)
    is_single = np.array([uses[label] == 1 for label in verdicts.label], bool)
    return verdicts.select(is_single | (verdicts.verdict == "unsure"))


def _map_scores(name: str, scores: Scores, label_map: LabelMap, labels: tuple[str, ...]) -> Scores:
    if scores.labels != tuple(label_map):
        raise EarmarkError(f"The scores of {name!r} have other columns than the first file's.")
    if ((scores.values > 1) | ((scores.values < 0) & np.isfinite(scores.values))).any():
        raise EarmarkError(f"The scores of {name!r} must be probabilities, from 0 to 1.")
    values = np.zeros((len(scores), len(labels)), np.float32)
    for label, mapped in label_map.items():
        for column in map(labels.index, mapped):
            values[:, column] = np.maximum(values[:, column], scores[label])
    return Scores(values, labels, edges=scores.edges)


def _with_clips(
    segments: list[Segment], source: SourceManifest, label_map: LabelMap
) -> list[Segment]:
    """Note the clips in each scene from `earmark synth`. Those of one origin count as one."""
    clips = {
        name: [
            (label, entry.sources.get(sound.clip, sound.clip))
            for sound in entry.plan.sounds
            for label in label_map.get(sound.label or "", ())
        ]
        for name, entry in recorded_entries(source.files).items()
    }
    return [replace(segment, clips=clips.get(segment.recording, ())) for segment in segments]
