"""From recordings and banks of clips to batches.

Strong, weak, soft and partial labels, and none at all, give examples of one shape. They differ only
in their targets, and in the mask that says which targets are known.
"""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from earmark.audio import read_duration, read_excerpts, stated_duration
from earmark.errors import AudioError, EarmarkError
from earmark.events import LARGE_OVERRUN, Events, covered, joined
from earmark.jobs import in_threads
from earmark.scores import Scores
from earmark.synthesis import mixing
from earmark.synthesis.bank import Bank, shuffled
from earmark.synthesis.scenes import SceneSettings, pick, plan_scene
from earmark.training.discover import SourceManifest
from earmark.training.recipe import SourceSettings

type LabelMap = dict[str, list[str]]  # For each of a source's labels, those of the model.

log = logging.getLogger("earmark")


# Examples and batches.


@dataclass(frozen=True)
class LabelEncoder:
    """Turns spans in seconds into the frames of an example's targets."""

    labels: tuple[str, ...]
    sample_rate: int
    frame_samples: int
    crop_samples: int
    rule: str = "centre"  # Or cover.

    @property
    def frame(self) -> float:
        return self.frame_samples / self.sample_rate

    def zeros(self) -> np.ndarray:
        return np.zeros((self.crop_samples // self.frame_samples, len(self.labels)), np.float32)

    def frames(self, onset: float, offset: float) -> slice:
        """The frames whose centre lies in the span, or all that it touches, and at least one."""
        start, end = round(onset / self.frame, 6), round(offset / self.frame, 6)
        if self.rule == "centre":
            first, stop = math.ceil(start - 0.5), math.ceil(end - 0.5)
        else:
            first, stop = math.floor(start), math.ceil(end)
        if stop <= first:
            first = math.floor((start + end) / 2)
            stop = first + 1
        return slice(max(0, first), max(0, stop))

    def mark(
        self, array: np.ndarray, onset: float, offset: float, label: str, value: float = 1.0
    ) -> None:
        """Write one event into `array`. Where events overlap, the greatest value holds."""
        cells = array[self.frames(onset, offset), self.labels.index(label)]
        np.maximum(cells, value, out=cells)


class Example(NamedTuple):
    samples: np.ndarray
    frame_targets: np.ndarray  # (frames, labels), from 0 to 1.
    known: np.ndarray  # (frames, labels). Where it is 0, nothing is learned from the targets.
    clip_targets: np.ndarray  # (labels,)
    clip_known: np.ndarray  # (labels,)
    key: str = ""  # Names these exact samples, if they will come again.


class Dataset(Protocol):
    def example(self, rng: Generator) -> Example: ...


@dataclass(frozen=True)
class Sampler:
    """Draws one dataset's share of each batch."""

    dataset: Dataset
    share: float
    annotated: np.ndarray  # (labels,). The other labels get no gradient and draw no attention.
    mixup_group: int | None  # Examples are mixed with those of the same group, if they have one.
    consistent: bool  # Whether the student must agree with the teacher on these examples.


class Batch(NamedTuple):
    """The fields of the examples and of their samplers, with a row for each example."""

    samples: np.ndarray
    frame_targets: np.ndarray
    known: np.ndarray
    clip_targets: np.ndarray
    clip_known: np.ndarray
    annotated: np.ndarray
    consistent: np.ndarray
    mixup_groups: tuple[int | None, ...]
    keys: tuple[str, ...]


def make_batch(samplers: Sequence[Sampler], size: int, seed: Sequence[int]) -> Batch:
    """A batch that depends on the seed alone. Shares that give whole numbers are met exactly."""
    rng = np.random.default_rng(seed)
    bounds = np.cumsum([sampler.share for sampler in samplers])
    places = (np.arange(size) + rng.uniform(1e-6, 1 - 1e-6)) / size * bounds[-1]
    drawn = [samplers[index] for index in np.searchsorted(bounds, places)]
    *arrays, keys = zip(*(sampler.dataset.example(rng) for sampler in drawn), strict=True)
    samples, frame_targets, known, clip_targets, clip_known = map(np.stack, arrays)
    annotated = np.stack([sampler.annotated for sampler in drawn])
    return Batch(
        samples,
        frame_targets,
        known * annotated[:, None],
        clip_targets,
        clip_known * annotated,
        annotated,
        np.array([sampler.consistent for sampler in drawn]),
        tuple(sampler.mixup_group for sampler in drawn),
        keys,
    )


# Recordings are cut into segments, whose samples lie in one cache file.

LONGEST_SEGMENT = 300.0  # Seconds...
MOST_FRAMES = 15_000  # ...and frames, so that a segment is quick to score.
SAMPLED_SECONDS = 60.0  # From the start of each recording, in an archive that is sampled.
LEAST_SEGMENTS = 4  # So many are decoded even if the time is up.
SAMPLE_BYTES = 4


@dataclass(frozen=True)
class Segment:
    """A stretch of one recording. Times in `events` and `scores` are the whole recording's."""

    recording: str
    sample_rate: int
    first: int  # Samples.
    length: int
    events: Events | None
    partial_labels: bool
    cache: Path
    position: int = 0  # In the cache.
    scores: Scores | None = None
    clips: Sequence[tuple[str, str]] = ()  # In a synthetic scene, each sound's label and clip.
    verdicts: Events | None = None  # The recording's rows that say no or unsure.

    @property
    def name(self) -> str:
        return f"{self.recording} from {self.first}" if self.first else self.recording

    @property
    def span(self) -> tuple[float, float]:
        return self.first / self.sample_rate, (self.first + self.length) / self.sample_rate

    @property
    def is_partial(self) -> bool:
        """Whether only its events are known, and not what lies between them."""
        if not (self.partial_labels and self.events):
            return False
        return self.recording not in self.events.reviewed

    def read(self, start: int = 0, most: float = math.inf) -> np.ndarray:
        count = int(min(most, self.length - start))
        offset = SAMPLE_BYTES * (self.position + start)
        return np.fromfile(self.cache, np.float32, count, offset=offset)

    def rows(self) -> np.ndarray:
        """The rows of the events that reach into it, and of the weak labels."""
        if self.events is None:
            return np.zeros(0, int)
        start, end = self.span
        return np.flatnonzero(~((self.events.onset >= end) | (self.events.offset < start)))

    def reviewed_rows(self) -> np.ndarray:
        """Those of its rows that also reach into what was reviewed."""
        rows, events = self.rows(), self.events
        if events is None or self.recording not in events.reviewed:
            return rows
        spans = joined(np.reshape(events.reviewed[self.recording], (-1, 2)))
        # The first span that ends after the onset must start before the offset.
        following = np.searchsorted(spans[:, 1], events.onset[rows], "right")
        starts = np.append(spans[:, 0], np.inf)[following]
        return rows[(starts < events.offset[rows]) | np.isnan(events.offset[rows])]

    def answers(self) -> list[tuple[float, float]]:
        """The spans in it that have the verdict yes or no."""
        if self.events is None or self.verdicts is None:
            return []
        spans = np.vstack([self.events.extents(), self.verdicts.with_verdict("no").extents()])
        start, end = self.span
        return [(a, b) for a, b in spans[(spans[:, 0] < end) & (spans[:, 1] >= start)].tolist()]

    def labels(self) -> set[str]:
        return set() if self.events is None else set(self.events.label[self.rows()])

    def known_seconds(self) -> float:
        """How much of it was reviewed, or with partial labels, marked."""
        events = self.events
        if events and self.is_partial:
            spans = [self.span if np.isnan(e.onset) else (e.onset, e.offset) for e in events]
        elif events is not None and self.recording in events.reviewed:
            spans = list(events.reviewed[self.recording])
        else:
            return self.length / self.sample_rate
        inside = joined(np.reshape(spans, (-1, 2)).clip(*self.span))
        return float(covered(np.array([self.span]), inside)[0])

    def cut(self, longest: int) -> list[Segment]:
        """Equal parts of at most `longest` samples."""
        bounds = np.linspace(0, self.length, math.ceil(self.length / longest) + 1).astype(int)
        return [
            replace(self, first=self.first + a, length=b - a, position=self.position + a)
            for a, b in pairwise(bounds.tolist())
        ]


def round_robin[Item](queues: Iterable[Iterable[Item]]) -> list[Item]:
    """The first item of each queue, then the second of each, and so on."""
    return [item for turn in zip_longest(*queues) for item in turn if item is not None]


def balanced(classes: Mapping[str, Collection[str]]) -> list[str]:
    """The names in an order that takes each class in turn, so that any start has the rare ones too.

    Having no class counts as one more.
    """
    queues: dict[str | None, list[str]] = defaultdict(list)
    for name in shuffled(classes):
        for label in sorted(classes[name]):
            queues[label].append(name)
        if not classes[name]:
            queues[None].append(name)
    return list(dict.fromkeys(round_robin(queues.values())))


def balanced_order(segments: Sequence[Segment]) -> list[Segment]:
    by_name = {segment.name: segment for segment in segments}
    order = balanced({name: segment.labels() for name, segment in by_name.items()})
    return [by_name[name] for name in order]


class AudioCache:
    """Decodes audio into one file. Sources that share a recording share its samples."""

    def __init__(self, path: Path, encoder: LabelEncoder) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        self.path, self.size = path, 0
        self._rate, self._lock = encoder.sample_rate, threading.Lock()
        self._longest = min(LONGEST_SEGMENT, MOST_FRAMES * encoder.frame)
        # For a file, first sample and length: the position, and the length that was really there.
        self._stored: dict[tuple[Path, int, int], tuple[int, int]] = {}

    def add(self, source: SourceManifest, seconds: float, deadline: float) -> list[Segment]:
        """Up to so many `seconds` of a source, or as much as can be decoded by the deadline."""
        planned = defaultdict(list)
        for segment in self._plan(source, seconds):
            planned[segment.recording].append(segment)
        errors: list[AudioError] = []
        done: list[Segment] = []

        def decode(recording: str) -> list[Segment]:
            found: list[Segment] = []
            wanted = sorted(planned[recording], key=lambda segment: segment.first)
            decoded = self._decode(source.files[recording], wanted)
            try:
                for _ in wanted:
                    if time.time() >= deadline and len(done) + len(found) >= LEAST_SEGMENTS:
                        break
                    found.append(next(decoded))
            except AudioError as error:
                errors.append(error)
            return found

        for found in in_threads(decode, planned):
            done += found
        if errors and (source.events is not None or not done):
            raise EarmarkError(
                f"{len(errors)} recording(s) cannot be read. Mend them or move them away. "
                + " ".join(map(str, errors[:5]))
            )
        if errors:
            log.warning(
                "%d recording(s) cannot be read and are left out: %s", len(errors), errors[0]
            )
        if len(done) + len(errors) < sum(map(len, planned.values())) and time.time() >= deadline:
            log.warning("%s: there was time to decode only part of it.", source.name)
        return sorted((s for s in done if s.length), key=lambda s: (s.recording, s.first))

    def _plan(self, source: SourceManifest, seconds: float) -> list[Segment]:
        """The segments to decode: all, or a sample that lasts about so many `seconds`."""
        labels = {} if source.events is None else dict(source.events.by_recording())
        verdicts = {} if source.verdicts is None else dict(source.verdicts.by_recording())
        per_file = math.inf if labels else max(SAMPLED_SECONDS, seconds / len(source.files))
        longest = round(min(self._longest, seconds / 8) * self._rate) + 1
        partial = source.settings.partial_labels
        segments, total = [], 0.0
        for name in shuffled(source.files):
            events = labels.get(name)
            duration = min(per_file, _checked_duration(source.files[name], events))
            length = math.ceil(duration * self._rate) + 1
            whole = Segment(name, self._rate, 0, length, events, partial, self.path)
            parts = replace(whole, verdicts=verdicts.get(name)).cut(longest)
            if name in verdicts:  # Most of a long recording may have none.
                judged = [part for part in parts if part.answers() or part.known_seconds()]
                duration, parts = duration * len(judged) / len(parts), judged
            segments += parts
            total += duration
            if total > seconds and not labels:
                break
        if total <= seconds:
            return segments
        log.info("%s is sampled: %.0f minutes of it are used.", source.name, seconds / 60)
        order = balanced_order(segments)
        ends = np.cumsum([segment.length for segment in order]) / self._rate
        return order[: max(1, int(np.searchsorted(ends, seconds)))]

    def _decode(self, path: Path, segments: list[Segment]) -> Iterator[Segment]:
        keys = [(path.resolve(), segment.first, segment.length) for segment in segments]
        new = [key for key in keys if key not in self._stored]
        excerpts = read_excerpts(path, self._rate, [(first, first + n) for _, first, n in new])
        for segment, key in zip(segments, keys, strict=True):
            if key not in self._stored:
                samples = next(excerpts)
                with self._lock, self.path.open("ab") as file:
                    file.write(samples.tobytes())  # `tofile` would not say why it failed.
                    self._stored[key] = self.size // SAMPLE_BYTES, len(samples)
                    self.size += samples.nbytes
            position, length = self._stored[key]
            yield replace(segment, position=position, length=length)


def _checked_duration(path: Path, events: Events | None) -> float:
    """Headers can be wrong, so one that the labels overrun is checked by decoding."""
    seconds = stated_duration(path)
    if events is None:
        return seconds or SAMPLED_SECONDS
    last = np.nan_to_num(events.offset).max(initial=0)
    if seconds and last <= seconds:
        return seconds
    try:
        seconds = read_duration(path)
    except AudioError:
        return 1.0  # Decoding lists it later, with the other broken files.
    if last > seconds + LARGE_OVERRUN:
        raise EarmarkError(
            f"{events.where(int(np.nanargmax(events.offset)))}: the event ends at {last:g} s, but "
            f"{path} lasts {seconds:g} s. Times must be seconds."
        )
    return seconds


# Examples that are cropped from recordings.

# With partial labels, a class is taken to be absent on either side of each of its events, for this
# share of the event's length, and for at most so many seconds.
MARGIN_SHARE = 0.3
LONGEST_MARGIN = 1.0

type Place = tuple[Segment, float, float]  # An onset and an offset in the segment's recording.


@dataclass
class CropDataset:
    """Random crops of recordings, with any kind of label or none."""

    segments: list[Segment]
    settings: SourceSettings
    encoder: LabelEncoder
    is_weak: bool = False  # Whether even a recording without events has only a clip target.

    @property
    def size(self) -> float:
        """The number of crops in an epoch."""
        return float(self._weights.sum())

    def example(self, rng: Generator) -> Example:
        crop, rate = self.encoder.crop_samples, self.encoder.sample_rate
        if rng.random() < self.settings.noise_share / 10:
            return self._faint_noise(rng)
        segment, start = self._draw_crop(rng)
        samples = segment.read(start, crop)
        samples = np.pad(samples, (0, crop - len(samples)))
        comes_again = bool(self._hop) or segment.length <= crop + rate // 10
        if rng.random() < self.settings.noise_share:
            noise = mixing.noise(crop, rate, rng)
            level = mixing.rms(samples) * mixing.amplitude(rng.uniform(-30, -8))
            samples += noise * np.float32(level / mixing.rms(noise))
            comes_again = False
        seconds = (segment.first + start) / rate
        if segment.scores is not None:
            example = self._with_scores(samples, segment.scores, seconds)
        elif segment.events is not None:
            example = self._with_labels(samples, segment, segment.events, seconds, rng)
        else:
            nothing = self.encoder.zeros()
            example = Example(samples, nothing, nothing, nothing[0], nothing[0])
        return example._replace(key=str(segment.position + start)) if comes_again else example

    def _faint_noise(self, rng: Generator) -> Example:
        """An example without any class. One in five is digital silence."""
        noise = mixing.noise(self.encoder.crop_samples, self.encoder.sample_rate, rng)
        level = mixing.amplitude(rng.uniform(-90, -55))
        if rng.random() >= 0.8:
            level = 0.0
        samples = noise * np.float32(level / mixing.rms(noise))
        targets = self.encoder.zeros()
        known = np.ones_like(targets)
        return Example(samples, targets, known, targets[0], known[0])

    # Where a crop lies.

    @property
    def _hop(self) -> int:
        return round((self.settings.crop_hop or 0) * self.encoder.sample_rate)

    @cached_property
    def _weights(self) -> np.ndarray:
        """How many crops each segment is worth in an epoch."""
        lengths = np.array([segment.length for segment in self.segments])
        crop = self.encoder.crop_samples
        if self._hop:
            return 1 + np.ceil((lengths - crop).clip(0) / self._hop)
        return np.maximum(1, lengths / crop) if self.settings.by_length else np.ones(len(lengths))

    @cached_property
    def _events_by_class(self) -> list[list[Place]]:
        places = defaultdict(list)
        for segment in self.segments:
            if events := segment.events:
                for row in segment.rows():
                    if events.confidence is not None and events.confidence[row] < 0.5:
                        continue
                    place = segment, events.onset[row], events.offset[row]
                    places[events.label[row]].append(place)
        return [places[label] for label in sorted(places)]

    @cached_property
    def _known(self) -> list[list[Place]]:
        """The reviewed stretches, and the spans with a verdict, if there are any of each."""
        reviewed, answered = [], []
        for segment in self.segments:
            if segment.events is not None:
                start, end = segment.span
                spans = segment.events.reviewed.get(segment.recording, ())
                reviewed += [(segment, a, b) for a, b in spans if a < end and b > start]
                answered += [(segment, a, b) for a, b in segment.answers()]
        return [places for places in (reviewed, answered) if places]

    def _draw_crop(self, rng: Generator) -> tuple[Segment, int]:
        """A segment, and the sample in it at which the crop starts."""
        rate, crop = self.encoder.sample_rate, self.encoder.crop_samples
        segment = self.segments[rng.choice(len(self.segments), p=self._weights / self.size)]
        onset = offset = math.nan  # Of a span to aim at. A weak label has none either.
        if (events := segment.events) is not None:
            by_class = self._events_by_class
            if by_class and (segment.is_partial or rng.random() < self.settings.event_share):
                segment, onset, offset = pick(pick(by_class, rng), rng)
            elif segment.recording in events.reviewed and self._known:
                places = pick(self._known, rng) if len(self._known) > 1 else self._known[0]
                segment, onset, offset = pick(places, rng)
        last = max(0, segment.length - crop)
        start = rng.uniform(0, last + 1)
        if not math.isnan(onset):  # The crop holds the whole span, or is half filled by it.
            first, stop = np.clip(
                np.array([onset, offset]) * rate - segment.first, 0, segment.length
            )
            inside = min(stop - first, crop / 2)
            start = rng.uniform(first + inside - crop, stop - inside)
        if self._hop:
            start = round(start / self._hop) * self._hop
        return segment, int(np.clip(start, 0, last))

    # The targets of a crop that begins `start` seconds into its recording.

    def _with_scores(self, samples: np.ndarray, scores: Scores, start: float) -> Example:
        targets, known = self.encoder.zeros(), self.encoder.zeros()
        centres = start + (np.arange(len(targets)) + 0.5) * self.encoder.frame
        frames = np.searchsorted(scores.edges, centres, "right") - 1
        inside = (frames >= 0) & (frames < len(scores))
        targets[inside], known[inside] = scores.values[frames[inside]], 1
        return Example(samples, targets, known, targets.max(axis=0), known.max(axis=0))

    def _with_labels(
        self, samples: np.ndarray, segment: Segment, events: Events, start: float, rng: Generator
    ) -> Example:
        encoder, recording = self.encoder, segment.recording
        targets, known = encoder.zeros(), encoder.zeros()
        partial = self.settings.partial_labels and len(events) > 0
        if recording in events.reviewed:
            for onset, offset in events.reviewed[recording]:
                known[encoder.frames(onset - start, offset - start)] = 1
        elif not partial:
            known[:] = 1

        # Labels with times.
        end = start + len(targets) * encoder.frame
        near = (events.onset < end + LONGEST_MARGIN) & (events.offset > start - LONGEST_MARGIN)
        confidence = np.ones(len(events)) if events.confidence is None else events.confidence
        confidence = np.nan_to_num(confidence, nan=1)
        for row in np.flatnonzero(near & self._draw_annotator(events, rng)):
            onset, offset = events.onset[row] - start, events.offset[row] - start
            encoder.mark(targets, onset, offset, events.label[row], confidence[row])
            margin = 0.0
            if partial:  # The other classes are absent during the event, and this one around it.
                known[encoder.frames(onset, offset)] = 1
                margin = min(LONGEST_MARGIN, MARGIN_SHARE * (offset - onset))
                margin = max(2 * encoder.frame, margin)
            encoder.mark(known, onset - margin, offset + margin, events.label[row])
        if segment.verdicts is not None:
            known = self._with_verdicts(known, targets, segment.verdicts, start)
        if self.settings.separate and events.confidence is None:
            for middle, label in _touching(events.select(near, {}), 2 * encoder.frame):
                gap = encoder.frames(middle - start - encoder.frame, middle - start + encoder.frame)
                targets[gap, encoder.labels.index(label)] = 0

        # Weak labels.
        weak = np.isnan(events.onset)
        tags, tags_known = targets.max(axis=0), np.maximum(known.min(axis=0), targets.any(axis=0))
        for row in np.flatnonzero(weak):
            column = encoder.labels.index(events.label[row])
            tags[column], tags_known[column] = max(tags[column], confidence[row]), 1
            if events.label[row] not in events.label[~weak]:
                known[:, column] = 0
        if self.settings.spread:
            return Example(samples, targets + tags, np.ones_like(known), tags, tags_known)
        if self.is_weak or (len(events) and weak.all()):
            known[:] = 0
        return Example(samples, targets, known, tags, tags_known)

    def _with_verdicts(
        self, known: np.ndarray, targets: np.ndarray, verdicts: Events, start: float
    ) -> np.ndarray:
        """The mask, where a no is known for its label and an unsure is not. An event stays one."""
        marked = {"no": self.encoder.zeros(), "unsure": self.encoder.zeros()}
        onset, offset = (verdicts.extents() - start).T
        for row in np.flatnonzero((onset < len(known) * self.encoder.frame) & (offset > 0)):
            array = marked[verdicts.extra["verdict"][row]]
            self.encoder.mark(array, onset[row], offset[row], verdicts.label[row])
        return np.maximum.reduce([known * (1 - marked["unsure"]), marked["no"], targets > 0])

    def _draw_annotator(self, events: Events, rng: Generator) -> np.ndarray:
        """A mask of the rows that count for this crop, which is usually all of them."""
        annotators = events.extra.get("annotator")
        if annotators is None or not len(annotators) or self.settings.combine != "random-epoch":
            return np.ones(len(events), bool)
        return annotators == pick(sorted(set(annotators)), rng)


def _touching(events: Events, within: float) -> Iterator[tuple[float, str]]:
    """Where one event follows another of its class so closely that frames would join them."""
    ends: dict[str, float] = {}
    for _, onset, offset, label, _ in events:
        if label in ends and 0 <= onset - ends[label] < within and offset - onset > 2 * within:
            yield (onset + ends[label]) / 2, label
        ends[label] = max(offset, ends.get(label, 0))


# Examples that are mixed from clips.


@dataclass(frozen=True)
class SceneDataset:
    """Scenes that are mixed on the fly from a bank of clips."""

    bank: Bank
    settings: SceneSettings
    encoder: LabelEncoder
    label_map: LabelMap

    @property
    def size(self) -> float:
        """The number of scenes in an epoch."""
        return len(self.bank.events)

    def example(self, rng: Generator) -> Example:
        scene = mixing.render(plan_scene(self.bank, self.settings, rng), self.bank)
        targets = self.encoder.zeros()
        for name, spans in scene.events.items():
            for label in self.label_map[name]:
                for onset, offset in spans:
                    self.encoder.mark(targets, onset, offset, label)
        unknown = [label for name in scene.unknown for label in self.label_map.get(name, [name])]
        known = np.where(np.isin(self.encoder.labels, unknown), targets, np.float32(1))
        return Example(scene.samples, targets, known, targets.max(axis=0), known.min(axis=0))
