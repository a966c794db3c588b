"""`find`: more sounds like a few examples, and the spans whose verdicts would teach it most."""

import os
import shutil
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from earmark import __version__
from earmark.audio import AudioStream, header_duration, read_audio, read_excerpts, read_rate
from earmark.decoding.decoder import Decoder, Rule
from earmark.detection.features import (
    FRAMES_A_SECOND,
    Cache,
    Corpus,
    Extractor,
    analysis_rate,
    spectrogram,
)
from earmark.detection.finder import (
    FINDERS,
    Finder,
    Found,
    best_overlaps,
    learn,
    one_label_each,
    save_finders,
)
from earmark.detection.model import GRAPH, MANIFEST, WEIGHTS, Manifest, Profile, decoder_file
from earmark.detection.published import cache_folder, fingerprint, load_model, model_folder
from earmark.errors import AudioError, EarmarkError, SkippedAudioWarning, some
from earmark.events import (
    LONGEST_SECONDS,
    NO_THRESHOLD,
    USUAL_THRESHOLD,
    Events,
    covered,
    joined,
    reviewed_except,
)
from earmark.files import PathLike, new_folder
from earmark.formats.reading import kinds_under, read_label_files, with_audio
from earmark.formats.writing import event_writer
from earmark.jobs import Progress, in_threads, unshown
from earmark.names import (
    AUDIO_SUFFIXES,
    files_under,
    find_recordings,
    has_audio_suffix,
    match_recordings,
    pick_labels,
    refuse_twins,
)
from earmark.settings import FindSettings, with_settings

LONGEST_EXAMPLE = 60.0  # Seconds.
MOST_VERDICTS = 400  # Of each kind for one label. Of more, it learns from a random sample.
_MINUTE = 60 * FRAMES_A_SECOND
_SAMPLED_MINUTES = 24  # From which the background is learnt.
_BLOCK = 10 * _MINUTE  # So many frames are searched at a time.
# A saved model's frames are events already, and the shortest boxes follow their edges.
_DECODER = Decoder(default=Rule(method="none", box_length=2 / FRAMES_A_SECOND))
_LEAST_LOGIT = -8.0  # A candidate under it is neither reported nor suggested.


@with_settings
def find(
    audio: PathLike | Sequence[PathLike], *, settings: FindSettings, progress: Progress = unshown
) -> Events:
    """Find more sounds like a few examples, in a file, a folder or a list of either.

    One example is enough, and time that is not marked counts as unknown. Rows whose `verdict` is
    "no" are counter-examples. The result has the marked events too, with a confidence of 1.

    The first call on a recording stores its features in Earmark's cache, so later ones are quick.
    """
    files = find_recordings([audio] if isinstance(audio, str | os.PathLike) else audio)
    if settings.save:
        _refuse_to_save_over(settings.save)
    with ExitStack() as stack:
        write = None
        if settings.output:
            inputs = [path for path in example_paths(settings) if path.is_file()]
            writer = event_writer(settings, files, "detections", inputs, files)
            write = stack.enter_context(writer)
        search = _Search(files, settings, progress)
        if settings.suggest:
            events = search.suggestions(settings.suggest)
        else:
            events = search.events(settings.threshold)
        if settings.save:
            search.save(settings.save)
        if write:
            write(events)
    return events


# The examples.


def _sources(settings: FindSettings) -> list[Path | Events]:
    like = settings.like
    given = [like] if isinstance(like, str | os.PathLike | Events) else like
    if not given:
        raise EarmarkError("Give examples with --like: a label file, or a folder of clips.")
    return [source if isinstance(source, Events) else Path(source) for source in given]


def example_paths(settings: FindSettings) -> list[Path]:
    return [source for source in _sources(settings) if isinstance(source, Path)]


def _read_examples(
    settings: FindSettings, files: Mapping[str, Path]
) -> tuple[Events, dict[str, Path], dict[Path, str]]:
    """Return the marks, the recordings that are marked but not searched, and each clip's label."""
    tables, label_paths = [], []
    clips: dict[Path, str] = {}
    for source in _sources(settings):
        if isinstance(source, Events):
            pairs = match_recordings(source.durations, files, given_together=True)
            _refuse_lost([name for name in dict.fromkeys(source.recording) if name not in pairs])
            tables.append(_with_whole_reviewed(source).within(pairs).renamed(pairs, {}))
        elif has_audio_suffix(source.name) and source.is_file():
            clips[source] = source.stem
        elif source.is_dir() and not _holds_labels(source):
            for name, path in find_recordings([source]).items():
                clips[path] = name.split("/")[0] if "/" in name else source.resolve().name
        else:
            label_paths.append(source)
    others: dict[str, Path] = {}
    if label_paths:
        marks, others = _read_marks(label_paths, files, settings.label_column)
        tables.append(marks)
    marks = Events.concatenate(tables)
    refuse_twins([*marks.label, *clips.values()], "The examples")
    return marks.select(~np.isnan(marks.onset)), others, clips


def _with_whole_reviewed(table: Events) -> Events:
    """Joined tables may take plain labels to be complete. Here only a table's own word counts."""
    stated = {name: [(0.0, LONGEST_SECONDS)] for name in table.whole}
    return replace(table, reviewed={**table.reviewed, **stated}, whole=frozenset())


def _holds_labels(folder: Path) -> bool:
    """A bank of clips may have a table of credits, which labels nothing."""
    return any(kind in ("labels", "detections") for _, _, kind in kinds_under(folder))


def _read_marks(
    paths: Sequence[Path], files: Mapping[str, Path], label_column: str | None
) -> tuple[Events, dict[str, Path]]:
    """A recording is looked for among those that are searched, and then beside its labels."""
    label_files = [
        replace(file, events=_with_whole_reviewed(file.events))
        for file in read_label_files(paths, "labels", label_column)
    ]
    marks, lost = with_audio(label_files, files)
    others: dict[str, Path] = {}
    if lost:
        searched = {path.resolve() for path in files.values()}
        for folder in dict.fromkeys(path if path.is_dir() else path.parent for path in paths):
            for name, path in files_under(folder, AUDIO_SUFFIXES):
                if path.resolve() not in searched:
                    others.setdefault(name, path)
        others = {name: path for name, path in others.items() if name not in files}
        marks, lost = with_audio(label_files, {**files, **others})
    if lost and len(label_files) == len(files) == 1 and not marks.durations:
        lone = label_files[0].events  # One file of marks, given together with one recording.
        if pairs := match_recordings(lone.durations, files, given_together=True):
            return lone.renamed(pairs, {}), {}
    marked = {name for file in label_files for name in file.events.recording}
    _refuse_lost([name for name in lost if name in marked])
    return marks, {name: path for name, path in others.items() if name in set(marks.recording)}


def _refuse_lost(names: Sequence[str]) -> None:
    if names:
        raise EarmarkError(
            f"The examples are in {some(names)}, which is not among the recordings. "
            "Put that audio with them, or beside its label file."
        )


def _noise_floor(recording: Path, rate: int) -> np.ndarray:
    """Return the magnitude spectrum of what is steady in a recording's first half minute."""
    (samples,) = read_excerpts(recording, rate, [(0, 30 * rate)])
    size = rate // 20
    frames = np.resize(samples, (max(1, len(samples) // size), size)) * np.hanning(size)
    # Of steady noise, the 30th percentile is 0.6 of the mean magnitude. The window takes 0.61.
    return np.percentile(np.abs(np.fft.rfft(frames)), 30, axis=0) / (0.6 * 0.61 * np.sqrt(size))


def _clip_in_noise(
    clip: Path, floor: np.ndarray, rate: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a clip amid noise with the spectrum `floor`, and the span of its sound in seconds.

    A clip by itself has no floor to be measured against, and no surroundings.
    """
    samples = read_audio(clip, rate)
    if len(samples) > LONGEST_EXAMPLE * rate:
        raise EarmarkError(f"{clip} lasts over {LONGEST_EXAMPLE:g} s. Cut it to one sound.")
    power = (10 ** (spectrogram(samples, rate) / 10))[:, 1:].sum(axis=1)
    loud = np.flatnonzero(power >= max(power.max() / 100, min(4 * power.min(), power.max() / 2)))
    margin = 2 + len(samples) // rate  # Seconds on either side.
    count = len(samples) + 2 * margin * rate
    white = np.fft.rfft(np.random.default_rng(seed).standard_normal(count))
    gains = np.interp(np.linspace(0, len(floor) - 1, len(white)), np.arange(len(floor)), floor)
    mix = np.fft.irfft(white * gains, count) + np.pad(samples, margin * rate)
    return mix.astype(np.float32), margin + np.array([loud[0], loud[-1] + 1]) / FRAMES_A_SECOND


# The search.


class _Search:
    """Making one reads the examples, computes what features are missing, and learns each label."""

    def __init__(
        self, files: Mapping[str, Path], settings: FindSettings, progress: Progress
    ) -> None:
        self._marks, others, clips = _read_examples(settings, files)
        shown = [*self._marks.with_verdict("yes").label, *clips.values()]
        if not shown:
            raise EarmarkError("The examples have no event with an onset and an offset.")
        self.labels = tuple(sorted(set(shown)))
        if settings.labels is not None:
            self.labels = pick_labels(settings.labels, self.labels)

        self._model_name = settings.model
        model = load_model(settings.model)
        if (model_folder(settings.model) / FINDERS).exists():
            raise EarmarkError(
                f"{settings.model} is from `find`. Give the model that it was made with."
            )
        recordings = dict(files) | others
        first = next((name for name in self._marks.recording), None)
        rate = analysis_rate(read_rate(recordings[first] if first else next(iter(clips))))
        model.threads = 1  # Whole windows run side by side instead.
        self._extractor = Extractor(model, rate)
        assert model.source
        cache = Cache(cache_folder() / "features", self._extractor, fingerprint(model.source))
        stored = _stored_features(cache, recordings, set(self._marks.recording), progress)
        self._durations = {name: cache.seconds(stored[name]) for name in files if name in stored}
        if not self._durations:
            raise AudioError("No recording could be read.")

        parts: dict[str, Path | np.ndarray] = dict(stored)
        if clips:
            parts |= self._add_clips(clips, files[next(iter(self._durations))], rate)
        longest = float(np.max(self._marks.offset - self._marks.onset, initial=0))
        gap = round(FRAMES_A_SECOND * 2 * min(longest, 2.0)) + 8
        self._corpus = Corpus(parts, self._extractor.row, gap)
        self._starts = dict(zip(self._corpus.names, self._corpus.starts.tolist(), strict=True))
        self._end = int(self._corpus.stops[len(self._durations) - 1])
        self._check_marks({name: cache.seconds(stored[name]) for name in others})
        sample = self._sample()
        self._finders = list(in_threads(partial(self._learn, sample), self.labels))
        self._found = self._search_all()
        cache.trim()

    def _add_clips(self, clips: Mapping[Path, str], recording: Path, rate: int) -> dict:
        floor = _noise_floor(recording, rate)
        parts, rows = {}, []
        for seed, (clip, label) in enumerate(clips.items()):
            mix, span = _clip_in_noise(clip, floor, rate, seed)
            parts[f"clip {clip}"] = self._extractor.of_samples(mix)
            rows.append((f"clip {clip}", *span, label))
        self._marks = Events.concatenate([self._marks, Events.from_rows(rows)])
        return parts

    def _check_marks(self, other_durations: Mapping[str, float]) -> None:
        durations = self._durations | dict(other_durations)
        examples = self._marks.with_verdict("yes")
        for row, event in enumerate(examples):
            if event.onset >= durations.get(event.recording, np.inf):
                raise EarmarkError(
                    f"{examples.where(row)}: the event begins at {event.onset:g} s, but "
                    f"{event.recording!r} lasts {durations[event.recording]:g} s."
                )
        for label in self.labels:
            usual = np.median((examples.offset - examples.onset)[examples.label == label])
            if not 0 < usual <= LONGEST_EXAMPLE:
                raise EarmarkError(
                    f"The examples of {label!r} last {usual:g} s. Mark each sound from its onset "
                    f"to its offset, for at most {LONGEST_EXAMPLE:g} s."
                )

    def _spans(self, events: Events) -> np.ndarray:
        """Return the events' spans on the corpus's axis, in order."""
        starts = np.array([self._starts[name] for name in events.recording]).reshape(-1, 1)
        spans = starts + FRAMES_A_SECOND * np.column_stack([events.onset, events.offset])
        return spans[np.argsort(spans.mean(axis=1))]

    def _marked(self, verdict: str, label: str) -> np.ndarray:
        events = self._marks.with_verdict(verdict)
        return self._spans(events.select(events.label == label))

    def _reviewed(self) -> np.ndarray:
        """Return the spans in which every event is marked, each within its own recording."""
        reviewed = reviewed_except(self._marks, self._marks.with_verdict("unsure"))
        spans = [np.zeros((0, 2))]
        for name, start, stop in zip(
            self._starts, self._starts.values(), self._corpus.stops, strict=True
        ):
            if name in self._marks.reviewed:
                frames = FRAMES_A_SECOND * np.reshape(reviewed[name], (-1, 2))
                spans.append((start + frames).clip(start, stop))
        return joined(np.vstack(spans))

    def _sample(self) -> list[np.ndarray]:
        """Return evenly spread stretches of the recordings that are searched."""
        minutes = self._corpus.blocks(self._end, 2 * _MINUTE)
        picked = np.unique(np.linspace(0, len(minutes) - 1, _SAMPLED_MINUTES // 2).astype(int))
        return [
            self._corpus.rows(start, max(stop, start + _MINUTE))
            for start, stop in (minutes[i] for i in picked)
        ]

    def _learn(self, sample: Sequence[np.ndarray], label: str) -> Finder:
        rng = np.random.default_rng(0)
        yes, no = self._marked("yes", label), self._marked("no", label)
        # Another label's example is a counter-example, unless this label is marked there too.
        everything = self._spans(self._marks.with_verdict("yes"))
        others = everything[covered(everything, joined(yes)) <= 0]
        yes_sample = rng.permutation(yes)[:MOST_VERDICTS]
        no = np.vstack([rng.permutation(no), rng.permutation(others)])[:MOST_VERDICTS]
        finder = learn(self._corpus, sample, yes_sample, no)
        if not len(reviewed := self._reviewed()):
            return finder
        # In a reviewed stretch, whatever it would take for the sound and is not marked is wrong.
        blocks = [
            b
            for b in self._corpus.blocks(int(reviewed.max()), _BLOCK)
            if covered(np.array([b]), reviewed)
        ]
        found = _joined([self._search_block([finder], block)[0] for block in blocks[:12]])
        found = found.take(
            (_share_in(found.spans, reviewed) > 0.5) & (_share_in(found.spans, yes) <= 0)
        )
        wrong = found.spans[np.argsort(-found.logits)[: MOST_VERDICTS // 2]]
        return learn(self._corpus, sample, yes_sample, np.vstack([no, wrong]))

    def _search_block(self, finders: Sequence[Finder], block: tuple[int, int]) -> list[Found]:
        reach = max(finder.reach for finder in finders)
        rows = self._corpus.rows(block[0] - reach, block[1] + reach)
        results = []
        for finder in finders:
            spans, logits = finder.search(rows)
            found = Found(spans + block[0] - reach, logits)
            middle = found.spans.mean(axis=1)
            results.append(
                found.take((block[0] <= middle) & (middle < block[1]) & (logits > _LEAST_LOGIT))
            )
        return results

    def _search_all(self) -> list[Found]:
        """Return each label's candidates, without those that the user has already answered for."""
        blocks = self._corpus.blocks(self._end, _BLOCK)
        by_block = list(in_threads(partial(self._search_block, self._finders), blocks))
        found = [_joined(parts).without_overlaps() for parts in zip(*by_block, strict=True)]
        unjudged = []
        for label, candidates in zip(self.labels, one_label_each(found), strict=True):
            yes = self._marked("yes", label)
            known = np.vstack([yes, self._marked("no", label), self._reviewed()])
            is_open = _share_in(candidates.spans, known) < 0.5
            if len(yes):
                is_open &= best_overlaps(candidates.spans, yes)[1] < 0.2
            unjudged.append(candidates.take(is_open))
        return unjudged

    def _as_events(self, found: Sequence[Found]) -> Events:
        """Return the candidates that lie in a recording, in seconds from its start."""
        spans, logits = _joined(found)
        labels = np.repeat(np.array(self.labels, object), [len(part.logits) for part in found])
        index = (np.searchsorted(self._corpus.starts, spans.mean(axis=1), "right") - 1).clip(0)
        seconds = (spans - self._corpus.starts[index, None]) / FRAMES_A_SECOND
        seconds = seconds.clip(0, np.array(list(self._durations.values()))[index, None]).round(6)
        confidence = (1 / (1 + np.exp(-logits.astype(float).clip(-30, 30)))).round(6)
        names = np.array(list(self._durations), object)[index]
        extra = {"confidence": confidence}
        events = Events(
            names, seconds[:, 0], seconds[:, 1], labels, extra, self._durations, self.labels
        )
        return events.select(events.offset > events.onset)

    def events(self, threshold: float | None) -> Events:
        threshold = USUAL_THRESHOLD if threshold is None else threshold
        marks = self._marks.with_verdict("yes").within(self._durations)
        marks = marks.select(np.isin(marks.label, self.labels))
        known = Events.from_rows((*event[:4], 1.0) for event in marks)
        events = Events.concatenate([self._as_events(self._found).counted(threshold), known])
        events = events.select(np.argsort(events.onset, kind="stable"))
        order = [row for rows in events.rows_by_recording().values() for row in rows]
        return replace(events.select(np.array(order, int)), threshold=threshold or NO_THRESHOLD)

    def suggestions(self, count: int) -> Events:
        """Return the candidates that are most worth asking about, taking the labels in turn."""
        ranked = []
        for label, found in zip(self.labels, self._found, strict=True):
            ranked.append(found.take(_share_in(found.spans, self._marked("unsure", label)) < 0.5))
        events = self._as_events(ranked)
        assert events.confidence is not None
        turn = np.zeros(len(events))
        for label in self.labels:
            rows = np.flatnonzero(events.label == label)
            turn[rows] = _turns(events.confidence[rows])
        events = events.select(np.argsort(turn, kind="stable")[:count])
        verdicts = np.full(len(events), "unsure", object)
        events = events.within(set(events.recording))
        return replace(events, extra={**events.extra, "verdict": verdicts})

    def save(self, folder: Path) -> None:
        rate, base = self._extractor.rate, model_folder(self._model_name)
        longest = max(finder.length for finder in self._finders) / FRAMES_A_SECOND
        window, live_window = np.ceil([max(60, 12 * longest), max(8, 8 * longest)])
        examples = self._marks.with_verdict("yes").label
        manifest = Manifest(
            labels=self.labels,
            sample_rate=rate,
            frame_samples=rate // FRAMES_A_SECOND,
            variable_length=True,
            offline=Profile(window=window, hop=window - np.ceil(max(4, 4 * longest)), floor=0),
            live=Profile(window=live_window, hop=0.52, look_ahead=round(0.3 + 2 * longest, 2)),
            architecture={
                "name": "finder",
                "embeddings": Manifest.load(base / MANIFEST).model_dump(exclude={"provenance"}),
                "width": self._extractor.width,
            },
            provenance={
                "earmark": __version__,
                "source": "learnt from examples by `earmark find`",
                "examples": {label: int((examples == label).sum()) for label in self.labels},
            },
        )
        with new_folder(folder, overwrite=(folder / FINDERS).exists()) as draft:
            for name in (GRAPH, WEIGHTS):
                shutil.copyfile(base / name, draft / name)
            save_finders(self._finders, draft / FINDERS)
            _DECODER.save(draft / decoder_file("offline"))
            _DECODER.save(draft / decoder_file("live"))
            manifest.save(draft / MANIFEST)


def _turns(confidence: np.ndarray) -> np.ndarray:
    """Rank candidates for asking. Two in three are the least certain ones.

    The third is any that would be reported, because a look-alike can be mistaken with confidence.
    """
    by_doubt = 1.5 * np.argsort(np.argsort(np.abs(confidence - USUAL_THRESHOLD)))
    reported = np.random.default_rng(0).permutation(np.flatnonzero(confidence > USUAL_THRESHOLD))
    by_doubt[reported] = np.minimum(by_doubt[reported], 2 + 3 * np.arange(len(reported)))
    return by_doubt


def _joined(parts: Sequence[Found]) -> Found:
    return Found(
        np.vstack([part.spans for part in parts]), np.concatenate([p.logits for p in parts])
    )


def _share_in(spans: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return how much of each span lies in any of the others."""
    return covered(spans.astype(float), joined(others)) / np.diff(spans)[:, 0].clip(1)


def _stored_features(
    cache: Cache, recordings: Mapping[str, Path], needed: set[str], progress: Progress
) -> dict[str, Path]:
    """Return the file of each recording's features. One that is not `needed` may be unreadable."""
    paths = {name: cache.path(path) for name, path in recordings.items()}
    missing = [name for name, path in paths.items() if not path.exists()]

    def compute(name: str, threads: int | None = 1) -> AudioError | None:
        try:
            cache.compute(AudioStream.from_file(recordings[name]), paths[name], threads, advance)
        except AudioError as error:
            return error
        return None

    with progress(lambda: sum(header_duration(recordings[name]) for name in missing)) as advance:
        # Many recordings run side by side. Of a few, each one's minutes do.
        if len(missing) < 8:
            errors = [compute(name, None) for name in missing]
        else:
            errors = list(in_threads(compute, missing))
    for name, error in zip(missing, errors, strict=True):
        if error and name in needed:
            raise error
        if error:
            warnings.warn(SkippedAudioWarning(str(error)), stacklevel=1)
            del paths[name]
    return paths


def _refuse_to_save_over(folder: Path) -> None:
    """Only an earlier model from `find` is replaced, and only if nothing was added or tuned."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    decoders = {decoder_file("offline"), decoder_file("live")}
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    is_as_saved = names == {GRAPH, WEIGHTS, MANIFEST, FINDERS, *decoders} and all(
        Decoder.load(folder / name) == _DECODER for name in decoders
    )
    if not is_as_saved:
        raise EarmarkError(f"{folder} already exists. Choose a new folder, or remove it.")
