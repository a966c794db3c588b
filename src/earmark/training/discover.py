"""Finding a run's recordings and labels, and choosing the settings that suit them.

Everything here happens before the audio is decoded in full, so that a mistake shows at once.
"""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from earmark.annotators import combine_annotators, text_column
from earmark.audio import read_excerpts, read_rate, stated_duration
from earmark.decoding.decoder import Decoder, Rule, box_length_for
from earmark.errors import AudioError, EarmarkError, some
from earmark.events import Event, Events, hardened, merged, spans_by_recording, without_unjudged
from earmark.formats.reading import (
    LabelFile,
    implied_name,
    is_metadata,
    kinds_under,
    read_events,
    read_label_files,
    read_named,
    with_audio,
)
from earmark.formats.score_files import open_scores
from earmark.jobs import in_threads
from earmark.names import find_recordings, folded, match_recordings, refuse_twins
from earmark.networks.frontend import LONGEST_FFT
from earmark.networks.network import NetworkSettings
from earmark.scores import Scores
from earmark.synthesis import RECORD
from earmark.training.recipe import (
    LABELLED_SOURCE,
    UNLABELLED_SOURCE,
    DataSet,
    DataSettings,
    Recipe,
    SourceSettings,
    fine_tuning_defaults,
)

log = logging.getLogger("earmark")


@dataclass(frozen=True)
class SourceManifest:
    """One source's audio files and their labels, paired and checked."""

    name: str
    settings: SourceSettings
    files: dict[str, Path]
    events: Events | None = None  # By the names of `files`. A bank's are weak labels.
    scores: Mapping[str, Scores] | None = None
    # If the labels are verdicts, those that say no or unsure. The others are the `events`.
    verdicts: Events | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels as the files have them, before any mapping."""
        if self.scores:
            return next(iter(self.scores.values())).labels
        return () if self.events is None else tuple(sorted(set(self.events.label)))

    @property
    def is_weak(self) -> bool:
        """Whether these are recordings whose labels all lack times."""
        if self.settings.bank or not self.events:
            return False
        return bool(np.isnan(self.events.onset).all())


def find_sources(recipe: Recipe, data: Path) -> list[SourceManifest]:
    """The sources that the recipe names, or else those that the folder's layout suggests."""
    if recipe.sources:
        return [_read_source(name, settings, data) for name, settings in recipe.sources.items()]
    return _sources_by_layout(data, recipe.data)


def model_labels(recipe: Recipe, sources: Sequence[SourceManifest]) -> tuple[str, ...]:
    """The classes that the model will have, in the order of its outputs."""
    occurring: set[str] = set()
    named = set(recipe.loop.class_weights)
    for source in sources:
        settings = source.settings
        named.update(settings.annotates or (), settings.mapping.values())
        if settings.share:
            occurring.update(settings.mapping.get(label, label) for label in source.labels)
    labels = recipe.labels or tuple(sorted(occurring))
    if not labels or len(set(labels)) < len(labels):
        raise EarmarkError("There must be at least one label to learn, and none listed twice.")
    if unknown := sorted(named - set(labels)):
        raise EarmarkError(
            f"The recipe names {some(unknown)}, but the labels are {some(labels, 30)}."
        )
    return labels


# Sources that a recipe names.


def existing(data: Path, patterns: Iterable[str]) -> list[Path]:
    """The paths that a recipe's patterns stand for. Each must match something, except that one
    which begins with !* takes its matches away from those before it.
    """
    found: list[Path] = []
    for pattern in patterns:
        if pattern.startswith("!*"):
            found = [path for path in found if not path.full_match(data / pattern[1:])]
            continue
        if "*" in pattern and not Path(pattern).is_absolute():
            paths = sorted(data.glob(pattern))
        else:
            paths = [data / pattern]
        if not paths or not paths[0].exists():
            raise EarmarkError(f"The recipe needs {data / pattern}, which does not exist.")
        found += paths
    return found


def read_data_set(
    name: str, settings: DataSet, data: Path
) -> tuple[dict[str, Path], Events | None]:
    """The audio files by their names, and their labels if the data set has any."""
    files = find_recordings(existing(data, settings.audio))
    events = None
    if settings.labels:
        tables = read_label_files(existing(data, settings.labels), "labels", settings.label_column)
        events, missing = _pair_with_audio(tables, files)
        if not events.durations:
            raise EarmarkError(
                f"{name}: the labels name {some(missing)}, but the audio is {some(files)}."
            )
        if missing:
            log.warning(
                "%s: %d labelled recording(s) have no audio: %s.", name, len(missing), some(missing)
            )
        files = _labelled_files(files, events)
    if settings.only:
        files = {key: path for key, path in files.items() if settings.only.search(key)}
    if settings.without:
        files = {key: path for key, path in files.items() if not settings.without.search(key)}
    if not files:
        raise EarmarkError(f"{name}: `only` and `without` leave no recording.")
    return files, None if events is None else events.within(files)


def _pair_with_audio(
    tables: Sequence[LabelFile], files: Collection[str]
) -> tuple[Events, list[str]]:
    """The labels by the names of `files`, and the labelled recordings that have no audio."""
    for table in tables:
        refuse_twins(table.events.label, table.path)
    return with_audio(tables, files)


def _labelled_files(files: dict[str, Path], events: Events) -> dict[str, Path]:
    return {name: path for name, path in files.items() if name in events.durations}


def _read_source(name: str, settings: SourceSettings, data: Path) -> SourceManifest:
    if sum(map(bool, (settings.bank, settings.labels, settings.scores))) > 1:
        raise EarmarkError(f"The source {name} can have only one of bank, labels and scores.")
    if settings.bank:
        no_class = {Path(data, p).resolve() for p in (settings.backgrounds, settings.others) if p}
        files = {
            clip: path
            for clip, path in find_recordings(existing(data, [settings.bank])).items()
            if no_class.isdisjoint(path.resolve().parents)
        }
        tags = [(clip, np.nan, np.nan, clip.split("/")[0]) for clip in files if "/" in clip]
        return SourceManifest(name, settings, files, Events.from_rows(tags))
    files, events = read_data_set(name, settings, data)
    if events is not None:
        return _labelled_source(name, settings, files, events, data)
    if not settings.scores:
        return SourceManifest(name, settings, files)
    stored = open_scores(existing(data, [settings.scores])[0])
    if not (pairs := match_recordings(files, stored)):
        raise EarmarkError(
            f"{name}: the scores name {some(stored)}, but the audio is {some(files)}."
        )
    scores = stored.renamed({theirs: ours for ours, theirs in pairs.items()})
    return SourceManifest(name, settings, {key: files[key] for key in pairs}, scores=scores)


def _labelled_source(
    name: str, settings: SourceSettings, files: dict[str, Path], events: Events, data: Path
) -> SourceManifest:
    """Attach the spans that were reviewed, and combine the labels of several annotators."""
    if settings.reviewed:
        spans = read_events(existing(data, [settings.reviewed]))
        pairs = match_recordings(spans.durations, _labelled_files(files, events))
        if lost := [recording for recording in spans.durations if recording not in pairs]:
            raise EarmarkError(f"The reviewed spans name {some(lost)}, which have no label file.")
        reviewed = spans_by_recording(spans.renamed(pairs, {}))
        if events.verdict is not None:  # The table's own stretches count too.
            for recording, own in events.reviewed.items():
                reviewed[recording] = [*reviewed.get(recording, ()), *own]
        events = replace(events, reviewed=reviewed)
    verdicts = None
    if events.verdict is not None:
        # A verdict's confidence is only what a detector thought before someone listened.
        extra = {key: column for key, column in events.extra.items() if key != "confidence"}
        events = without_unjudged(replace(events, extra=extra))
        verdicts, events = events.select(events.verdict != "yes"), events.with_verdict("yes")
        if not len(events):
            raise EarmarkError(f"{name}: no verdict is yes, so there is nothing to learn.")
    status = np.array([folded(text) for text in text_column(events, "review_status")], object)
    annotated = set(zip(events.recording, text_column(events, "annotator"), strict=True))
    for recording, annotators in events.annotators.items():
        annotated.update((recording, annotator) for annotator in annotators)
    if status.any() or len(annotated) > len({recording for recording, _ in annotated}):
        log.info("%s: annotators are combined by %s.", name, settings.combine)
        combined = combine_annotators(events, settings.combine, power=settings.power)
        if settings.combine == "random-epoch":  # Each crop draws one of the annotators.
            events = events.select(np.isin(status, ["", "unreviewed"])).within(combined.durations)
        else:
            events = combined
    return SourceManifest(name, settings, _labelled_files(files, events), events, None, verdicts)


# Sources that a folder's layout suggests.

_BACKGROUNDS = {"background", "backgrounds", "noise", "negative", "negatives", "background_noise"}
_NOT_CLASSES = {"audio", "recordings", "wav", "wavs", "data", "train", "test", "clips"}
_LABEL_FILE = re.compile(r"label|annot|event|selection", re.IGNORECASE)


def _sources_by_layout(data: Path, settings: DataSettings) -> list[SourceManifest]:
    if not data.is_dir():
        raise EarmarkError(f"{data} is not a folder. Give the folder that holds audio and labels.")
    if (data / settings.bank).is_dir():
        folders = settings.model_dump(include={"bank", "backgrounds", "others"})
        return [_read_source("bank", SourceSettings(**folders), data)]
    files = find_recordings([data])
    if (data / RECORD).exists():  # From `earmark synth`, whose stems are no recordings.
        files = {name: path for name, path in files.items() if not name.startswith("stems/")}
    if not (tables := _label_tables(data, files, settings)):
        return [_folders_of_clips(data, files)]
    events, missing = _pair_with_audio(tables, files)
    if not len(events):
        named = (name for table in tables for name in table.events.durations or [table.name])
        raise EarmarkError(
            f"No event belongs to a recording. The labels name {some(named)}, and the audio is "
            f"{some(files)}. Name each label file like its recording, or add a filename column."
        )
    if missing:
        message = "%d labelled recording(s) have no audio, and are left out: %s."
        log.warning(message, len(missing), some(missing))
    labelling = settings.model_dump(include={"reviewed", "partial_labels", "combine"})
    labelled = LABELLED_SOURCE.changed(**labelling)
    sources = [_labelled_source("labelled", labelled, files, events, data)]
    if events.verdict is not None:
        events = without_unjudged(events)
    covered = {*events.durations, *sources[0].files}
    if rest := {name: path for name, path in files.items() if name not in covered}:
        log.info("%d recording(s) have no labels. They count as unlabelled, not empty.", len(rest))
        sources.append(SourceManifest("unlabelled", UNLABELLED_SOURCE, rest))
    return sources


def _label_tables(data: Path, files: dict[str, Path], settings: DataSettings) -> list[LabelFile]:
    """The label files in a folder, which may also hold notes, metadata and detections."""
    reviewed = (data / settings.reviewed).resolve() if settings.reviewed else None
    kinds = [entry for entry in kinds_under(data) if entry[1].resolve() != reviewed]
    if detected := sum(kind == "detections" for _, _, kind in kinds):
        log.info("%d file(s) are Earmark's unedited detections, and are not labels.", detected)
    candidates = {name: path for name, path, kind in kinds if kind == "labels"}
    stems = {folded(path.stem) for path in files.values()}
    named_like_audio = {
        path
        for name, path in candidates.items()
        if folded(path.stem) in stems or folded(Path(implied_name(name)).name) in stems
    }
    failures: dict[Path, EarmarkError] = {}
    tables = read_named(candidates, settings.label_column, failures=failures)
    # Notes and metadata are passed over. Anything that may be labels must be understood.
    for path, error in failures.items():
        is_table = path.suffix.lower() in (".tsv", ".csv")
        if path in named_like_audio:
            raise error
        if is_table and is_metadata(path):
            continue
        if is_table or _LABEL_FILE.search(path.relative_to(data).as_posix()):
            raise error
        log.warning("Not used as labels: %s", error)
    # A list of recordings without any event, such as their durations, does not label them.
    return [
        table
        for table in tables
        if len(table.events)
        or table.events.verdict is not None
        or (table.path in named_like_audio and len(table.events.durations) < 2)
    ]


def _folders_of_clips(data: Path, files: dict[str, Path]) -> SourceManifest:
    folders = sorted({name.split("/")[0] for name in files if "/" in name})
    if len(folders) < 2 or _NOT_CLASSES & set(map(folded, folders)):
        raise EarmarkError(
            f"{data} has no labels. Put a label file beside each recording, or one table beside "
            "them all, or the clips of each class in a folder of its own."
        )
    log.info("There are no label files, so each subfolder is a class of clips.")
    backgrounds = next((name for name in folders if folded(name).strip("_") in _BACKGROUNDS), None)
    return _read_source("clips", SourceSettings(bank=".", backgrounds=backgrounds), data)


# Fitting a default run to the data. Only the front end changes, so all of the starting model's
# weights still apply. With finer frames it hears a sound slowed down, and at a higher sample rate
# it hears it lower.

MOST_FRAMES_PER_EVENT = 100  # Frames get longer only for events that would still span this many.
LEAST_HOP = 16  # Samples.
LONGEST_WEAK_CROP = 30.0  # Seconds.


def fit_to_data(
    recipe: Recipe,
    start: NetworkSettings,
    start_window: float,
    sources: Sequence[SourceManifest],
    gpu: bool,
) -> dict[str, Any]:
    """The settings for fine-tuning the network `start`, whose windows last `start_window` s."""
    network = _fit_network(start, recipe, sources)
    frame = network.frame_samples / network.sample_rate
    fixed_window = None
    if not network.variable_length:  # It keeps its number of frames.
        fixed_window = start_window * frame / (start.frame_samples / start.sample_rate)
    weak = [source for source in sources if source.is_weak and source.settings.share]
    frozen = not gpu  # A CPU would manage only a few steps of a whole published network.
    if "frozen" in recipe.loop.model_fields_set:
        frozen = "backbone" in recipe.loop.frozen
    settings = fine_tuning_defaults(
        frame, fixed_window, gpu=gpu, weak_labels=bool(weak), frozen=frozen
    )
    if network.variable_length:
        crop = settings["crop"]
        if all(source.settings.bank for source in sources):
            crop = recipe.scenes.seconds
        if weak:  # A weak label holds somewhere in the recording, so a crop should take it all.
            paths = [path for source in weak for path in islice(source.files.values(), 200)]
            typical = np.quantile([stated_duration(path) for path in paths], 0.9)
            crop = min(LONGEST_WEAK_CROP, typical or crop)
        settings["crop"] = math.ceil(crop / frame - 1e-6) * frame
    settings["network"] = asdict(network)
    settings["validation"] = {"plain": _plain_decoder(sources, frame).model_dump()}
    return settings


def _fit_network(
    start: NetworkSettings, recipe: Recipe, sources: Sequence[SourceManifest]
) -> NetworkSettings:
    start = replace(start, gate=None)  # It suits only the labels it had.
    if start.frozen:  # It has two front ends, which must keep in step.
        return start
    if not start.front_end:
        if recipe.frame or recipe.sample_rate:
            raise EarmarkError("Your own network sets its frame and sample_rate by itself.")
        return start
    rate = recipe.sample_rate or _fit_rate(start.sample_rate, _highest_frequency(sources))
    usual = start.frame_samples / start.sample_rate
    frame = recipe.frame or _fit_frame(usual, recipe.frames_per_event, sources)
    mel = start.front_end
    hop = max(LEAST_HOP, 2 * round(frame * rate / start.architecture.stride / 2))
    window = mel.window
    if hop != mel.hop:
        window = 4 * math.ceil(np.clip(mel.window, 1.6 * hop, 8 * hop) / 4)
    if window > LONGEST_FFT:
        raise EarmarkError(
            f"Frames of {frame:g} s are too long at {rate} Hz. Lower frame or sample_rate."
        )
    ratio = rate / start.sample_rate
    front_end = replace(
        mel,
        hop=hop,
        window=window,
        fft=max(window, mel.fft or mel.window),
        gain=mel.gain * mel.window / window,
        low_hz=mel.low_hz * ratio,
        high_hz=mel.high_hz * ratio,
        knee_hz=mel.knee_hz * ratio,
    )
    return replace(start, sample_rate=rate, front_end=front_end)


def _fit_frame(usual: float, per_event: float, sources: Sequence[SourceManifest]) -> float:
    """A frame length for the class with the shortest events, in octaves from the usual one."""
    lengths = defaultdict(list)
    for source in sources:
        if source.events is not None:
            for event in hardened(source.events, 0.25):
                if event.offset > event.onset:
                    lengths[event.label].append(event.offset - event.onset)
    if not lengths:
        return usual
    shortest = min(float(np.median(of_class)) for of_class in lengths.values())
    finer = min(0, round(math.log2(shortest / per_event / usual)))
    coarser = min(2, max(0, math.floor(math.log2(shortest / MOST_FRAMES_PER_EVENT / usual))))
    return usual * 2 ** (finer + coarser)


def _fit_rate(usual: int, highest_hz: float | None) -> int:
    """A whole number of octaves from the usual rate, and the usual one unless there is a reason."""
    if not highest_hz:
        return usual
    octaves = math.ceil(math.log2(max(highest_hz, 1) / (0.46 * usual)))
    if octaves <= 0:  # Going down keeps two octaves to spare.
        octaves = min(0, octaves + 2)
    return max(1000, round(usual * 2.0**octaves))


# Measuring how high the labelled sounds reach.

EXCERPTS = 60  # In all, and at most four a class.
BINS = 512


def _highest_frequency(sources: Sequence[SourceManifest]) -> float | None:
    """The frequency under which every class has nine tenths of what sets it apart."""
    # Each class's first event in each file, because audio is decoded from its start.
    firsts: dict[str, dict[Path, Event]] = defaultdict(dict)
    for source in sources:
        for event in sorted(source.events or (), key=_by_time):
            if event.recording in source.files:
                firsts[event.label].setdefault(source.files[event.recording], event)
    if not firsts:
        return None
    per_class = min(4, max(1, EXCERPTS // len(firsts)))
    excerpts = [pair for by_file in firsts.values() for pair in islice(by_file.items(), per_class)]
    measured = in_threads(lambda excerpt: _top_frequency(*excerpt), excerpts)
    tops = defaultdict(list)
    for (_, event), hertz in zip(excerpts, measured, strict=True):
        if hertz:
            tops[event.label].append(hertz)
    return max((float(np.median(of_class)) for of_class in tops.values()), default=None)


def _by_time(event: Event) -> tuple[float, float, str]:
    if math.isnan(event.onset):
        return 0.0, 0.0, event.recording
    return event.onset, event.offset, event.recording


def _top_frequency(path: Path, event: Event) -> float | None:
    """The frequency under which one event has nine tenths of its energy over the background."""
    is_weak = math.isnan(event.onset)
    onset, offset = (0.0, 10.0) if is_weak else (event.onset, min(event.offset, event.onset + 10))
    try:
        rate = read_rate(path)
        first = max(0, round((onset - 2) * rate))
        samples = next(read_excerpts(path, rate, [(first, round((offset + 2) * rate))]))
    except AudioError:
        return None  # Decoding lists it later, with the other broken files.
    if len(samples) < 4 * BINS:
        return None
    frames = np.lib.stride_tricks.sliding_window_view(samples, 2 * BINS)[::BINS]
    frames = frames - frames.mean(axis=1, keepdims=True)
    power = np.abs(np.fft.rfft(frames * np.hanning(2 * BINS).astype(np.float32))) ** 2
    centres = (first + BINS * (1 + np.arange(len(power)))) / rate
    during = (centres >= onset - BINS / rate) & (centres <= offset + BINS / rate)
    if not during.any():
        return None
    around = power[~during] if (~during).sum() > 8 and not is_weak else power
    # The median ignores other events. For steady noise it is ln 2 times the mean.
    background = _smoothed(np.median(around, axis=0) / np.log(2)) + 1e-7 * power.max() + 1e-30
    spectrum = _smoothed(power[during].mean(axis=0))
    # Rumble can hold more energy than a faint insect, but does not stand out from its surroundings.
    contrast = 10 * np.log10(spectrum / background + 1e-9)
    if contrast.max() > 5:
        spectrum = np.where(contrast > contrast.max() / 2, spectrum - background, 0)
    return float(np.searchsorted(np.cumsum(spectrum), 0.9 * spectrum.sum()) * rate / (2 * BINS))


def _smoothed(spectrum: np.ndarray) -> np.ndarray:
    return np.convolve(spectrum, np.ones(5) / 5, "same")


# A decoder that needs no tuning.

# The quantile that stands for the shortest, which a slip of the mouse must not set.
SHORTEST = 0.05
LONGEST_DELAY = 1.0  # Seconds that the filter may span or an event may need. Both delay `listen`.
MANY_EVENTS = 20  # If none of so many follows another closely, a short gap is a pause in one.
NO_GAP = 1e6  # Seconds before a class's first event in a recording: longer than any limit.


def _plain_decoder(sources: Sequence[SourceManifest], frame: float) -> Decoder:
    """A rule for each class, made from the lengths of its labelled events and their gaps."""
    lengths, gaps = defaultdict(list), defaultdict(list)
    for source in sources:
        if source.events is None:
            continue
        events = hardened(source.events)
        if not source.settings.separate:
            events = merged(events)
        ends: dict[tuple[str, str], float] = {}
        for recording, onset, offset, label, _ in sorted(e for e in events if e.offset > e.onset):
            mapped = source.settings.mapping.get(label, label)
            lengths[mapped].append(offset - onset)
            previous_end = ends.get((recording, label), -NO_GAP)
            if onset >= previous_end:
                gaps[mapped].append(onset - previous_end)
            ends[recording, label] = max(offset, previous_end)
    usual = Rule(method="hysteresis", length=min(LONGEST_DELAY, 5 * frame), release=0.7)
    rules = {}
    for label in sorted(lengths):
        length, gap = np.quantile(lengths[label], SHORTEST), np.quantile(gaps[label], SHORTEST)
        longest_pause = float(length) / 4
        if len(lengths[label]) >= MANY_EVENTS:
            longest_pause = max(longest_pause, min(LONGEST_DELAY, median(lengths[label])))
        sizes = {
            "length": min(LONGEST_DELAY, length / 2, gap),
            "max_gap": min(60, longest_pause, gap / 2),
            "min_length": min(LONGEST_DELAY, length / 3),
        }
        rules[label] = usual.changed(
            **{key: round(float(size), 4) for key, size in sizes.items()},
            box_length=box_length_for(median(lengths[label])),
        )
    return Decoder(default=usual, labels=rules)
