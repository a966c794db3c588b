"""A model: its folder, and the one path from a stream of audio to scores and events."""

import copy
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, model_validator

from earmark.audio import AudioStream
from earmark.decoding.decoder import Decoder
from earmark.detection.catalogue import where_to_find
from earmark.detection.runtimes import NEAR_GRAPH, Halves, OnnxRuntime, Runtime, SlidingRuntime
from earmark.detection.windows import stitch, trailing_windows, windows
from earmark.errors import EarmarkError, some
from earmark.events import SECOND, Events
from earmark.files import PathLike
from earmark.jobs import in_threads
from earmark.names import find_recordings, match_labels, pick_labels
from earmark.scores import Scores
from earmark.settings import Names, ProfileName, Settings, StoredSettings

MANIFEST = "model.json"
GRAPH = "model.onnx"
WEIGHTS = "weights.safetensors"


# `model.json`: what a model folder says about itself.


def decoder_file(profile: ProfileName) -> str:
    return f"decoder-{profile}.json"


def weights_header(weights: bytes) -> tuple[dict[str, Any], int]:
    """Each tensor's type, shape and place in a safetensors file, and where those places begin."""
    start = 8 + int.from_bytes(weights[:8], "little")
    return json.loads(weights[8:start]), start


def damaged(file: Path, error: Exception) -> EarmarkError:
    return EarmarkError(f"{file} is missing or damaged ({error}). Copy or import the model again.")


class Profile(Settings):
    """How long audio is cut into windows and put together again. Lengths are seconds."""

    window: float = Field(gt=0, le=3600)
    hop: float = Field(gt=0)
    stitch: Literal["mean", "max"] = "mean"
    floor: float = Field(0.3, ge=0, le=1)
    # Go on starting windows after one has reached the end, as RealDESED's own code does.
    past_end: bool = False
    # Instead of stitching, settle each frame once so much more has been heard. For live audio.
    look_ahead: float | None = Field(None, ge=0)

    @model_validator(mode="after")
    def _leaves_no_gap(self) -> Self:
        if self.hop > (most := self.window - (self.look_ahead or 0)):
            raise ValueError(f"the hop must not exceed {most:g} s, or windows would leave gaps")
        return self


def fixed_windows(window: float) -> dict[str, Profile]:
    """The two profiles of a network that knows only windows of this length."""
    return {
        "offline": Profile(window=window, hop=window / 2),
        "live": Profile(window=window, hop=window / 10, look_ahead=window / 20),
    }


class Manifest(StoredSettings):
    format_version: Literal[1] = 1
    labels: tuple[str, ...]  # None at all for a backbone without a head.
    sample_rate: int = Field(ge=1_000, le=10_000_000)
    frame_samples: int = Field(gt=0)
    variable_length: bool  # Whether the graph takes any whole number of frames.
    offline: Profile
    live: Profile
    parameters: int | None = None
    macs: int | None = None  # Multiply-accumulates for 10 s, without the front end.
    # `networks` builds the PyTorch network from these. Detection needs only the graph.
    front_end: dict[str, Any] | None = {}  # None for a network that a user brought.
    architecture: dict[str, Any] = {}
    frozen: dict[str, Any] | None = None
    attention: bool = False
    gate: dict[str, Any] | None = None
    provenance: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, keys: Any) -> Any:
        return migrate_network(keys)


def migrate_network(keys: Any) -> Any:
    """Rewrite the keys with which releases up to 0.3 described a network."""
    if not isinstance(keys, dict):
        return keys
    keys = dict(keys)
    if keys.get("first_frame_offset") == 0:  # No release wrote another value.
        del keys["first_frame_offset"]
    frames, share = keys.pop("nearby_frames", 0), keys.pop("nearby_share", 0.4)
    if frames:
        gate = keys.get("gate")
        if not isinstance(gate, dict):
            gate = {"frames": 0, "power": 0, "smoothing": 0}  # This gate lowers nothing.
        keys["gate"] = gate | {"lift_frames": frames, "lift_share": share}
    return keys


def replace_rules(folder: Path, profile: ProfileName, tuned: Decoder) -> None:
    """Give a model the tuned rules. The labels that were not tuned keep theirs."""
    labels = Manifest.load(folder / MANIFEST).labels
    pairs = match_labels(labels, list(tuned.labels))
    if not pairs:
        raise EarmarkError(f"The model in {folder} has none of the labels {some(tuned.labels)}.")
    path = folder / decoder_file(profile)
    before = Decoder.load(path)
    rules = before.labels | {label: tuned.labels[other] for label, other in pairs.items()}
    before.changed(labels=rules).save(path)


# A model: the one path from a stream of audio to scores and events.


type Audio = PathLike | Sequence[PathLike] | ArrayLike | AudioStream


class Embeddings(NamedTuple):
    values: np.ndarray
    edges: np.ndarray


class Source(NamedTuple):
    """The arguments with which `load_model` would load a model again, in any process."""

    models: tuple[str, ...]
    device: str
    runtime: str
    precision: str
    profile: ProfileName


class Model:
    """A network, with the windows in which it hears a recording and the decoder for its scores.

    Get one from `earmark.load_model` or `earmark.train`. `labels` are its classes, `decoder` turns
    its scores into events, and `manifest` is what its folder says about it.
    """

    def __init__(
        self,
        manifest: Manifest,
        runtime: Runtime,
        decoder: Decoder,
        profile: ProfileName = "offline",
    ) -> None:
        self.manifest = manifest
        self.runtime = runtime
        self.decoder = self.own_decoder = decoder  # `using` changes only the first.
        self.profile = manifest.offline if profile == "offline" else manifest.live
        self.labels = manifest.labels
        self.source: Source | None = None
        self._halves: Halves | None = None
        self.threads: int | None = getattr(runtime, "concurrency", None)  # None is one a core.

    @classmethod
    def load(
        cls, folder: Path, profile: ProfileName = "offline", runtime: Runtime | None = None
    ) -> Model:
        manifest = Manifest.load(folder / MANIFEST)
        if not manifest.labels:
            raise EarmarkError(f"{folder} is a backbone without classes, so it cannot detect.")
        decoder = Decoder.load(folder / decoder_file(profile))
        model = cls(manifest, runtime or OnnxRuntime(folder / GRAPH), decoder, profile)
        if not runtime and model.profile.look_ahead is not None and (folder / NEAR_GRAPH).exists():
            model._halves = Halves(folder)
        return model

    def using(
        self,
        *,
        labels: Names | None = None,
        threshold: float | None = None,
        decoder: Decoder | PathLike | None = None,
        hop: float | None = None,
        stitch: Literal["mean", "max"] | None = None,
    ) -> Model:
        """Return the same network with other settings, which mean what they do in `detect`.

        Those that you leave out stay as they are, and this model is not changed.
        """
        if threshold is not None and not 0 <= threshold <= 1:
            raise EarmarkError(f"The threshold is {threshold}. Give a value from 0 to 1.")
        model = copy.copy(self)
        model.profile = self.profile.changed(hop=hop, stitch=stitch)
        if decoder is not None:
            given = decoder if isinstance(decoder, Decoder) else Decoder.load(Path(decoder))
            model.decoder = given.over(self.decoder, self.manifest.labels)
        model.decoder = model.decoder.with_threshold(threshold)
        if labels is not None:
            model.labels = pick_labels(labels, self.manifest.labels, where_to_find)
        return model

    def score(
        self, audio: Audio, sample_rate: int | None = None, *, channel: int | None = None
    ) -> Scores:
        """Return the probabilities for one file, or for an array with its `sample_rate`."""
        return Scores.concatenate(list(self.stream(_one_stream(audio, sample_rate, channel))))

    def detect(
        self, audio: Audio, sample_rate: int | None = None, *, channel: int | None = None
    ) -> Events:
        """Find the events in a file, a folder, a list of either, or an array of samples."""

        def events(name: str, stream: AudioStream) -> Events:
            return self.decoder.decode_stream(self.stream(stream), name)

        return Events.concatenate(
            list(self.for_each(events, _streams(audio, sample_rate, channel)))
        )

    def for_each[T](
        self, work: Callable[[str, AudioStream], T], streams: Mapping[str, AudioStream]
    ) -> Iterator[T]:
        """Call `work` with each recording's name and stream, and yield the results in order.

        Short recordings run side by side. A long one keeps all cores busy by itself.
        """

        def one(name: str) -> T:
            return work(name, streams[name])

        for is_short, names in groupby(streams, lambda name: streams[name].is_short):
            yield from in_threads(one, names, self.threads if is_short else 1)

    def stream(self, audio: AudioStream) -> Iterator[Scores]:
        """Yield a recording's scores in consecutive stretches, as its audio is read."""
        model = self
        if self._halves:  # This stream gets a runtime of its own.
            model, frame = copy.copy(self), self.manifest.frame_samples
            model.runtime = SlidingRuntime(self._halves, frame, self._hop_frames * frame)
            model.threads = model.runtime.concurrency
        for logits, edges in model._stretches(audio, model._logits):
            values = 1 / (1 + np.exp(-logits.clip(-80, 80)))
            yield Scores(values.astype(np.float32, copy=False), self.labels, edges=edges)

    def embed(
        self, audio: Audio, sample_rate: int | None = None, *, channel: int | None = None
    ) -> Embeddings:
        """Return the network's last layer for one file, or for an array with its `sample_rate`.

        The result's `values` are frames by features. Frame i lasts from `edges[i]` to
        `edges[i + 1]` seconds.
        """
        runtime = self.runtime
        if not isinstance(runtime, OnnxRuntime):
            raise EarmarkError("Embeddings come from one network that runs in ONNX Runtime.")

        def of_window(window: np.ndarray) -> np.ndarray:
            return self._one_row_a_frame(runtime.embeddings(window[None])[0], window)

        parts = list(self._stretches(_one_stream(audio, sample_rate, channel), of_window))
        edges = np.concatenate([[0], *(edges[1:] for _, edges in parts)])
        return Embeddings(np.concatenate([values for values, _ in parts], dtype=np.float32), edges)

    @property
    def _window_frames(self) -> int:
        samples = round(self.profile.window * self.manifest.sample_rate)
        return max(1, samples // self.manifest.frame_samples)

    @property
    def _hop_frames(self) -> int:
        """Windows start on a frame, or else their frames could not be laid over each other."""
        frames = self.profile.hop * self.manifest.sample_rate / self.manifest.frame_samples
        return min(self._window_frames, max(1, round(frames)))

    def _stretches(
        self, audio: AudioStream, network: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield consecutive frames of what `network` gives for windows, with their edges."""
        manifest, first = self.manifest, 0
        for part, is_last in self._settled(audio, network):
            frames = np.arange(first, first + len(part) + 1)
            samples = frames * manifest.frame_samples
            edges = np.rint(samples * SECOND / manifest.sample_rate)
            end = max(1, int(audio.seconds * SECOND))  # Of what was read: at the last part, of all.
            count = int(np.searchsorted(edges[:-1], end))
            edges = np.append(edges[:count], end if is_last else min(edges[count], end))
            if count:
                yield part[:count], edges / SECOND
            first += len(part)

    def _settled(
        self, audio: AudioStream, network: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """Stretches of logits, each with whether it is the last."""
        profile, variable = self.profile, self.manifest.variable_length
        rate, frame = self.manifest.sample_rate, self.manifest.frame_samples
        frames, hop = self._window_frames, self._hop_frames
        length = frames * frame if variable else round(profile.window * rate)
        blocks = audio.resampled(rate)
        # A triggered recording is mostly gaps, whose windows are all alike.
        of_silence = lru_cache(1)(lambda count: network(np.zeros(count, np.float32)))

        def logits(window: np.ndarray) -> np.ndarray:
            return network(window) if window.any() else of_silence(len(window))

        run = partial(in_threads, threads=1 if audio.is_live else self.threads)
        if profile.look_ahead is None:
            cut = windows(
                blocks, length, hop * frame, frame if variable else None, profile.past_end
            )
            return stitch(run(logits, cut), frames, hop, profile.stitch, profile.floor)
        ahead = min(frames - hop, round(profile.look_ahead * rate / frame))
        return run(
            lambda pair: (logits(pair[0])[pair[1]], pair[1].stop is None),
            trailing_windows(blocks, length, hop * frame, ahead * frame, frame, variable),
        )

    def _logits(self, window: np.ndarray) -> np.ndarray:
        logits = self.runtime(window[None])[0]
        labels = self.manifest.labels
        if logits.shape[1] != len(labels):
            raise EarmarkError(
                f"The network has {logits.shape[1]} outputs, but {MANIFEST} lists "
                f"{len(labels)} labels."
            )
        columns = slice(None) if self.labels is labels else list(map(labels.index, self.labels))
        return self._one_row_a_frame(logits[:, columns], window)

    def _one_row_a_frame(self, output: np.ndarray, window: np.ndarray) -> np.ndarray:
        frames = max(1, len(window) // self.manifest.frame_samples)
        if abs(len(output) - frames) > 1:  # Networks differ by one in how they treat the end.
            raise EarmarkError(
                f"The network gives {len(output)} frames for {len(window)} samples, but "
                f"{MANIFEST} says that frame_samples is {self.manifest.frame_samples}."
            )
        return output.take(np.arange(frames), axis=0, mode="clip")


def audio_paths(audio: Audio, sample_rate: int | None) -> list[Path] | None:
    """The files and folders that `audio` names, or None if it is the sound itself."""
    given: Sequence[Any] = audio if isinstance(audio, list | tuple) else [audio]
    if not all(isinstance(item, str | os.PathLike) for item in given):
        return None
    if sample_rate is not None:
        raise EarmarkError("A file states its own sample rate. Leave `sample_rate` out.")
    return list(map(Path, given))


def _one_stream(audio: Audio, sample_rate: int | None, channel: int | None) -> AudioStream:
    streams = list(_streams(audio, sample_rate, channel).values())
    if len(streams) != 1:
        raise EarmarkError(f"This call takes one recording, not {len(streams)}.")
    return streams[0]


def _streams(audio: Audio, sample_rate: int | None, channel: int | None) -> dict[str, AudioStream]:
    if isinstance(audio, AudioStream):
        return {audio.name: audio}
    if (paths := audio_paths(audio, sample_rate)) is not None:
        files = find_recordings(paths)
        return {name: AudioStream.from_file(path, channel) for name, path in files.items()}
    if sample_rate is None:
        raise EarmarkError("An array of samples needs its `sample_rate`.")
    return {"audio": AudioStream.from_array(audio, sample_rate, channel)}  # type: ignore[arg-type]


# Several models as one, by the mean of their logits.


class _MeanOfLogits:
    def __init__(self, members: Sequence[Model], labels: Sequence[str]) -> None:
        self._members = [(m.runtime, [m.labels.index(label) for label in labels]) for m in members]
        self.concurrency = getattr(members[0].runtime, "concurrency", None)

    def __call__(self, samples: np.ndarray, /) -> np.ndarray:
        logits = [runtime(samples).take(columns, axis=2) for runtime, columns in self._members]
        frames = min(member.shape[1] for member in logits)
        return np.mean([member[:, :frames] for member in logits], axis=0)


def ensemble(models: Sequence[Model]) -> Model:
    """It has the windows and the decoder of the first model, or of the first of fixed length."""
    if not models:
        raise EarmarkError("The list of models is empty.")
    if len(models) == 1:
        return models[0]
    fixed = [model for model in models if not model.manifest.variable_length]
    lead = (fixed or models)[0]
    if odd := {label for model in models for label in set(model.labels) ^ set(lead.labels)}:
        raise EarmarkError(
            f"An ensemble's models need the same labels. Only some have {some(sorted(odd))}."
        )
    timings = {(m.manifest.sample_rate, m.manifest.frame_samples) for m in models}
    if len(timings) > 1 or len({model.profile.window for model in fixed}) > 1:
        raise EarmarkError("An ensemble's models need the same sample rate, frames and window.")
    joined = Model(lead.manifest, _MeanOfLogits(models, lead.labels), lead.decoder)
    joined.profile = lead.profile
    return joined
