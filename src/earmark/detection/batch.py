"""Detecting in many recordings: on threads, on processes or on a Dask cluster, with results that
are written as they come, so that a stopped job can go on.
"""

import hashlib
import logging
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from earmark import __version__
from earmark.audio import AudioStream, header_duration
from earmark.decoding.decoder import Decoder
from earmark.detection.model import Audio, Model, Profile, Source, audio_paths
from earmark.detection.published import configured_model, fingerprint, load_source
from earmark.detection.runtimes import OnnxRuntime
from earmark.errors import (
    AudioError,
    EarmarkError,
    EarmarkWarning,
    LostAudioWarning,
    SkippedAudioWarning,
    missing_extra,
    some,
)
from earmark.events import Events
from earmark.files import Journal, Journals, digest, file_state, remove_drafts
from earmark.formats.reading import read_events
from earmark.formats.score_files import ScoreFolder, save_scores
from earmark.formats.writing import EventFolder, event_writer, is_folder, refuse_same_folder
from earmark.jobs import Progress, core_count, unshown
from earmark.names import find_recordings
from earmark.scores import Scores
from earmark.settings import DetectSettings, with_settings

# Processes take half a second to start, and pay only for so many files or so many bytes.
FILES_FOR_PROCESSES = 300
BYTES_FOR_PROCESSES = 500e6
FILES_MEASURED = 200  # For more files than this, progress counts files and not seconds.
_CHUNK_FILES, _CHUNK_BYTES = 16, 8e6

log = logging.getLogger("earmark")


@with_settings
def detect(audio: Audio, sample_rate: int | None = None, *, settings: DetectSettings) -> Events:
    """Find the events in a file, a folder, a list of either, or an array with its `sample_rate`.

    With a folder as `output`, a job that was stopped goes on when you repeat the call. The events
    of the recordings that were done already are then read back from that folder.
    """
    paths = audio_paths(audio, sample_rate)
    if paths is None:
        if settings.output or settings.scores or settings.cluster:
            raise EarmarkError("`output`, `scores` and `cluster` are for files, not for an array.")
        return configured_model(settings).detect(audio, sample_rate, channel=settings.channel)
    job = DetectionJob(paths, settings)
    found = {events.recordings[0]: events for events in job.run()}
    found |= {name: job.read_result(name) for name in job.done_before}
    return Events.concatenate([found[name] for name in job.files if name in found])


class Task(NamedTuple):
    """One recording, and where its scores go."""

    name: str
    audio: Path
    scores: Path | None = None
    journal: Journal | None = None


class Outcome(NamedTuple):
    name: str
    events: Events | AudioError
    notes: Sequence[EarmarkWarning] = ()  # A worker cannot show them, so its caller does.


class DetectionJob:
    """Making one checks the settings and the outputs. `run` does the work."""

    def __init__(self, paths: Sequence[Path], settings: DetectSettings) -> None:
        if not any(path.exists() for path in paths) and settings.skip_bad:
            raise EarmarkError(f"There is no file or folder {some(paths)}.")
        refuse_same_folder(settings.output, settings.scores)
        self.settings = settings
        self.files = find_recordings(paths)
        self.model = configured_model(settings)
        self.done_before: list[str] = []
        self.failed: list[str] = []
        self._scores = self._results = None
        if settings.scores:
            self._scores = ScoreFolder(
                settings.scores,
                self.files,
                binary=settings.score_format == "npz",
                overwrite=settings.overwrite,
            )
        if is_folder(settings.output):
            folder = EventFolder(settings, self.files, "detections", audio=self.files)
            self._results = _Results(folder, f"{_identity(self.model)} {settings.channel}")

    def run(self, progress: Progress = unshown, again: Container[str] = ()) -> Iterator[Events]:
        """Each recording's events, in order. Those in `again` are done even if they were before."""
        with ExitStack() as stack:
            write = self._open_outputs(stack)
            tasks = self._tasks(again)
            advance = stack.enter_context(_progress_by_recording(progress, tasks))
            for name, events, notes in self._outcomes(tasks, advance):
                advance(name, None)
                for note in notes:
                    warnings.warn(note, stacklevel=1)
                if isinstance(events, AudioError):
                    self._skip(name, events)
                    continue
                if self._results:
                    is_whole = not any(isinstance(note, LostAudioWarning) for note in notes)
                    self._results.write(tasks[name], events, is_whole)
                elif write:
                    write(events)
                yield events
            if len(self.failed) == len(self.files):  # This keeps an earlier result in its place.
                raise AudioError("No recording could be read.")

    def read_result(self, name: str) -> Events:
        assert self._results
        events = read_events(self._results.folder.paths[name])
        events = events.renamed(dict.fromkeys(events.durations, name), {})
        return replace(events, durations=events.durations or {name: None})

    def _open_outputs(self, stack: ExitStack) -> Callable[[Events], None] | None:
        """Gives the function that writes to the one file of events, if there is one."""
        for folder in (self._scores, self._results.folder if self._results else None):
            if folder:
                stack.callback(remove_drafts, folder.paths.values())
                stack.callback(folder.journal.tidy)
        if self._results or not self.settings.output:
            return None
        inputs = list(self.files.values())
        if isinstance(self.settings.decoder, str | os.PathLike):
            inputs.append(Path(self.settings.decoder))
        writer = event_writer(self.settings, self.files, "detections", inputs, self.files)
        return stack.enter_context(writer)

    def _tasks(self, again: Container[str]) -> dict[str, Task]:
        tasks = {name: Task(name, path) for name, path in self.files.items()}
        if self._scores:
            # So that `decode` and `report` know the rules of the labels that a decoder leaves out.
            journal = self._scores.journal.with_note(self.model.own_decoder.model_dump_json())
            for name, path in self._scores.paths.items():
                tasks[name] = Task(name, self.files[name], path, journal)
        if self._results:
            self.done_before = [
                name
                for name, task in tasks.items()
                if self._results.is_done(task) and name not in again
            ]
        if self.done_before:
            log.info("%d of %d recordings were done already.", len(self.done_before), len(tasks))
        for name in self.done_before:
            del tasks[name]
        return tasks

    def _outcomes(self, tasks: Mapping[str, Task], advance: Advance) -> Iterator[Outcome]:
        model, settings = self.model, self.settings
        may_spread = settings.processes and isinstance(model.runtime, OnnxRuntime)
        if settings.cluster or (may_spread and _is_large(tasks)):
            return _on_workers(_Assignment.of(model, settings.channel), tasks, settings.cluster)
        streams = {
            name: AudioStream.from_file(task.audio, settings.channel)
            for name, task in tasks.items()
        }
        return model.for_each(
            lambda name, audio: _detect_one(model, tasks[name], audio, advance), streams
        )

    def _skip(self, name: str, error: AudioError) -> None:
        if not self.settings.skip_bad:
            raise error
        self.failed.append(name)
        warnings.warn(SkippedAudioWarning(str(error)), stacklevel=1)


# It is given a recording's seconds so far, or None when the recording is done.
type Advance = Callable[[str, float | None], None]


def _detect_one(model: Model, task: Task, audio: AudioStream, advance: Advance) -> Outcome:
    """The whole path of one recording: audio to scores, perhaps to a file, and to events."""

    def counted(parts: Iterable[Scores]) -> Iterator[Scores]:
        for part in parts:
            advance(task.name, part.duration)
            yield part

    notes: list[EarmarkWarning] = []
    audio.warn = notes.append
    try:
        parts = counted(model.stream(audio))
        if task.scores:
            parts = save_scores(task.scores, parts, task.journal)
        return Outcome(task.name, model.decoder.decode_stream(parts, task.name), notes)
    except AudioError as error:
        return Outcome(task.name, error)


@contextmanager
def _progress_by_recording(progress: Progress, tasks: Mapping[str, Task]) -> Iterator[Advance]:
    sizes: dict[str, float] = {}
    shown: dict[str, float] = {}

    def measure() -> float:
        if len(tasks) > FILES_MEASURED:
            return len(tasks)
        for name, task in tasks.items():
            sizes[name] = header_duration(task.audio) if task.audio.is_file() else 1
        return sum(sizes.values())

    def advance(name: str, seconds: float | None) -> None:
        size, before = sizes.get(name, 1), shown.pop(name, 0)
        if seconds is not None:
            shown[name] = min(seconds, size)
        step(shown.get(name, size) - before)

    with progress(measure) as step:
        yield advance


# Going on with a stopped job.


class _Results:
    """A result holds while its audio, its scores and the `identity` of the job stay the same."""

    def __init__(self, folder: EventFolder, identity: str) -> None:
        self.folder, self._identity = folder, identity
        self._journals = Journals()
        self._audio_states: dict[str, tuple[int, ...]] = {}

    def is_done(self, task: Task) -> bool:
        # Noted before the audio is read, so that a file which grows meanwhile is done again.
        self._audio_states[task.name] = file_state(task.audio)
        entries = self._journals.entries(self.folder.paths[task.name])
        return bool(entries) and self._key(task) in (entry.key for entry in entries)

    def write(self, task: Task, events: Events, is_whole: bool) -> None:
        """A damaged recording never counts as done, so that every run tells of the loss."""
        self.folder.write(events, self._key(task) if is_whole else "damaged")

    def _key(self, task: Task) -> str:
        scores = digest(task.scores) if task.scores and task.scores.is_file() else None
        facts = task.name, self._audio_states[task.name], self._identity, scores
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _identity(model: Model) -> str:
    """A checksum of all that decides the results. A model made in code is never the same twice."""
    weights = fingerprint(model.source) if model.source else time.time_ns()
    described = model.manifest.model_dump(exclude={"provenance"}), model.profile, model.decoder
    facts = __version__, weights, described, model.labels
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


# Other processes, on this machine or on a cluster.


@dataclass(frozen=True)
class _Assignment:
    """What a worker needs to have the same model. Those with one identity share a loaded model."""

    identity: str
    channel: int | None
    source: Source = field(compare=False)
    labels: tuple[str, ...] = field(compare=False)
    profile: Profile = field(compare=False)
    decoder: Decoder = field(compare=False)

    @classmethod
    def of(cls, model: Model, channel: int | None) -> _Assignment:
        if model.source is None:
            raise EarmarkError("Workers can only run a model that `load_model` loaded.")
        return cls(
            _identity(model), channel, model.source, model.labels, model.profile, model.decoder
        )


_loading = threading.Lock()


@lru_cache(maxsize=1)
def _assigned_model(assignment: _Assignment) -> Model:
    model = load_source(assignment.source)
    if assignment.labels != model.labels:
        model.labels = assignment.labels
    model.profile, model.decoder, model.threads = assignment.profile, assignment.decoder, 1
    if _identity(model) != assignment.identity:
        raise EarmarkError("A worker has another model or another release of Earmark.")
    return model


def _work(assignment: _Assignment, chunk: list[Task]) -> list[Outcome]:
    with _loading:
        model = _assigned_model(assignment)
    return [
        _detect_one(model, task, AudioStream.from_file(task.audio, assignment.channel), _unheard)
        for task in chunk
    ]


def _unheard(name: str, seconds: float | None) -> None:
    """A worker's progress within a recording is not shown."""


def _is_large(tasks: Mapping[str, Task]) -> bool:
    if core_count() == 1 or len(tasks) < 2 * core_count():
        return False
    return (
        len(tasks) >= FILES_FOR_PROCESSES or sum(map(_size, tasks.values())) > BYTES_FOR_PROCESSES
    )


def _on_workers(
    assignment: _Assignment, tasks: Mapping[str, Task], cluster: str | None
) -> Iterator[Outcome]:
    """In order. A cluster's workers must find the same files at the same paths."""
    with _dask(cluster) if cluster else _processes() as (executor, workers, lost):
        chunks = _chunks(tasks.values(), min(_CHUNK_FILES, 1 + len(tasks) // (4 * workers)))
        for chunk, future in _submitted(executor, assignment, chunks, 8 * workers):
            try:
                yield from future.result()
            except lost:
                for task in chunk:
                    yield Outcome(
                        task.name, AudioError(f"{task.audio}: several workers died on it.")
                    )


def _submitted(
    executor: Executor, assignment: _Assignment, chunks: Iterable[list[Task]], ahead: int
) -> Iterator[tuple[list[Task], Future[list[Outcome]]]]:
    """Each chunk with its future, in order, while so many later ones are under way.

    `Executor.map` would stop at the first chunk that fails, and Dask's takes no `buffersize`.
    """
    running: deque[tuple[list[Task], Future[list[Outcome]]]] = deque()
    try:
        for chunk in chunks:
            running.append((chunk, executor.submit(_work, assignment, chunk)))
            if len(running) > ahead:
                yield running.popleft()
        while running:
            yield running.popleft()
    finally:
        for _, future in running:
            future.cancel()


def _size(task: Task) -> int:
    return task.audio.stat().st_size if task.audio.is_file() else 0


def _chunks(tasks: Iterable[Task], most: int) -> Iterator[list[Task]]:
    chunk, size = [], 0
    for task in tasks:
        scores = task.scores and task.scores.absolute()
        chunk.append(task._replace(audio=task.audio.absolute(), scores=scores))
        if (size := size + _size(task)) > _CHUNK_BYTES or len(chunk) >= most:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _end_with_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.

    def wait() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


@contextmanager
def _processes() -> Iterator[tuple[Executor, int, Any]]:
    workers = min(core_count(), 61) if os.name == "nt" else core_count()  # Windows's limit.
    context = multiprocessing.get_context("spawn")
    try:
        with ProcessPoolExecutor(workers, context, _end_with_parent) as pool:
            yield pool, workers, ()
    except BrokenExecutor:
        raise EarmarkError("A worker process was killed. Run the command again to go on.") from None


@contextmanager
def _dask(address: str) -> Iterator[tuple[Executor, int, Any]]:
    try:
        from distributed import Client, KilledWorker
        from distributed.client import ClosedClientError
        from distributed.comm import CommClosedError
    except ImportError:
        raise missing_extra("A cluster", "cluster") from None
    # It would log a traceback for each failure that is told below.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        client = Client(address, timeout=20, set_as_default=False)
    except (OSError, ValueError) as error:
        raise EarmarkError(f"No Dask scheduler answers at {address}: {error}") from None
    try:
        with client:  # A cluster may yet grow, so it is sent more than its present workers need.
            workers = max(8, sum(client.nthreads().values()))
            yield client.get_executor(pure=False), workers, KilledWorker
    except CancelledError, ClosedClientError, CommClosedError:
        raise EarmarkError(
            f"The Dask scheduler at {address} was lost, or cancelled the job. "
            "With -o DIR/, the same command goes on where it stopped."
        ) from None
