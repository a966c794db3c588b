"""Audio as a stream of mono blocks, whether from a file, an array, a pipe or a microphone.

`track` takes packets out of a container, `timeline` puts their sound at its true time, and `wav`
knows where a WAV file's samples are. `network` reads a stream at an address, and `meter` is a
sound level meter.
"""

import io
import itertools
import math
import queue
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path
from time import monotonic
from types import SimpleNamespace
from typing import Any, BinaryIO

import av
import numpy as np
import soxr
from numpy.typing import ArrayLike

from earmark.audio import wav
from earmark.audio.timeline import (
    BLOCK_SAMPLES,
    LOUDEST,
    Block,
    Timeline,
    Warn,
    ignore_note,
    mono,
    silence,
)
from earmark.audio.track import OPTIONS, Track, open_file, tracks
from earmark.audio.wav import read_guano
from earmark.errors import AudioError, EarmarkError, EarmarkWarning, LostAudioWarning, missing_extra

SHORT_BYTES = 1 << 22  # A smaller file counts as short.
RATES = range(1_000, 10_000_001)
# The value of silence, and of full scale, for each type of integer samples.
_PCM = {
    np.dtype(np.uint8): (2**7, 2**7),
    np.dtype(np.int16): (0, 2**15),
    np.dtype(np.int32): (0, 2**31),
}
_ADVICE = (
    "Send WAV, as `ffmpeg -i SOURCE -f wav -` does, or give `listen` the --rate of bare samples."
)
_BYTES_AT_A_TIME = 1 << 14
# By default FFmpeg would study a stream for seconds.
_HURRIED = {"probesize": "2048", "max_probe_packets": "1", "max_size": "4096"}
_ADTS_STARTS = (b"\xff\xf0", b"\xff\xf1", b"\xff\xf8", b"\xff\xf9")  # Of AAC without a container.
# For a microphone.
BLOCK_SECONDS = 0.05
MOST_BEHIND = 60  # Seconds that may wait for a model that is slower than real time.
SILENT_SECONDS = 5  # Without any block for so long, the device is gone.


# The stream, and ways to read a file through it.


class AudioStream:
    """One recording, to be read once. `seconds` is exactly how much has been read so far.

    `blocks` is the audio. A source that can give warnings is instead a function that takes the
    function to warn with, and returns the blocks.
    """

    def __init__(
        self,
        blocks: Iterable[Block] | Callable[[Warn], Iterable[Block]],
        name: str,
        is_short: bool = False,
        is_live: bool = False,
    ) -> None:
        self.name = name
        self.is_short = is_short
        self.is_live = is_live  # Then nothing may wait for audio that it does not need.
        self.is_stopped = False  # Setting it ends the recording with the next block.
        self.warn: Warn = warnings.warn
        self.on_block: Callable[[Block], None] = lambda block: None  # Sees each as it is read.
        self.began: float | None = None  # The timestamp of live audio's start, if it is known.
        self.is_empty = False  # Whether it ended without a sample.
        self.seconds = Fraction(0)
        self._blocks = blocks

    @classmethod
    def from_file(cls, path: Path, channel: int | None = None) -> AudioStream:
        """Read the mean of the file's channels, or one `channel`, counted from 1."""
        is_short = path.is_file() and path.stat().st_size < SHORT_BYTES
        return cls(lambda warn: _file_blocks(path, channel, warn), str(path), is_short)

    @classmethod
    def from_pipe(
        cls, pipe: BinaryIO, raw_rate: int | None = None, channel: int | None = None
    ) -> AudioStream:
        """Read live audio in any format that can be streamed, or bare samples at a `raw_rate`."""
        name = "The stream"

        def blocks(warn: Warn) -> Iterator[Block]:
            return pipe_blocks(pipe, Timeline(name, warn, channel, is_live=True), raw_rate)

        return cls(blocks, name, is_live=True)

    @classmethod
    def from_array(
        cls, samples: ArrayLike, sample_rate: float, channel: int | None = None
    ) -> AudioStream:
        """Read floats at a full scale of 1, or PCM integers. The longer of two axes is time."""
        array = np.asarray(samples)
        if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype in _PCM):
            raise EarmarkError(
                f"Audio must be a 1-D or 2-D array of floats, int16, int32 or uint8, "
                f"not {array.ndim}-D {array.dtype}."
            )
        array = np.atleast_2d(array)
        if array.shape[0] <= array.shape[1]:
            array = array.T
        zero, scale = _PCM.get(array.dtype, (0, 1))
        parts = (array[i : i + BLOCK_SAMPLES] for i in range(0, len(array), BLOCK_SAMPLES))
        floats = ((part.astype(np.float32) - zero) / scale for part in parts if part.size)
        return cls((Block(mono(x, channel, "audio"), round(sample_rate)) for x in floats), "audio")

    def resampled(self, sample_rate: int) -> Iterator[np.ndarray]:
        """Read the recording, as blocks of float32 samples at `sample_rate`."""
        return self._resampled(self._checked(), sample_rate)

    def at_first_rate(self) -> tuple[int, Iterator[np.ndarray]]:
        """Return the sample rate with which the recording begins, and its blocks at that rate."""
        first = next(rest := self._checked())
        return first.rate, self._resampled(itertools.chain([first], rest), first.rate)

    def _resampled(self, checked: Iterable[Block], sample_rate: int) -> Iterator[np.ndarray]:
        for rate, blocks in itertools.groupby(checked, lambda block: block.rate):
            if rate == sample_rate:
                yield from (block.samples for block in blocks)
                continue
            resampler = soxr.ResampleStream(rate, sample_rate, 1)
            yield from (resampler.resample_chunk(block.samples) for block in blocks)
            # A few samples resample to none. The extra ones lie past the end and are ignored.
            spare = rate // sample_rate + 1 if self.seconds * sample_rate < 1 else 0
            yield resampler.resample_chunk(np.zeros(spare, np.float32), last=True)

    def _note(self, note: EarmarkWarning) -> None:
        if not (self.is_stopped and isinstance(note, LostAudioWarning)):  # Stopping cuts it off.
            self.warn(note)

    def _checked(self) -> Iterator[Block]:
        """Count the blocks' time, silence NaN, and refuse what cannot be audio."""
        broken = 0
        blocks = self._blocks(self._note) if callable(self._blocks) else self._blocks
        for samples, rate in blocks:
            if rate not in RATES:
                raise AudioError(f"{self.name}: a rate of {rate} Hz is outside 1 kHz to 10 MHz.")
            if not -LOUDEST <= samples.min(initial=0) <= samples.max(initial=0) <= LOUDEST:
                finite = np.isfinite(samples)
                broken += int((~finite).sum())
                samples = np.where(finite, samples, np.float32(0))
                if (peak := np.abs(samples).max()) > LOUDEST:
                    raise AudioError(
                        f"{self.name}: samples reach {peak:g}. Scale them to between -1 and 1."
                    )
            self.seconds += Fraction(len(samples), rate)
            self.on_block(Block(samples, rate))
            yield Block(samples, rate)
            if self.is_stopped:
                break
        if not self.seconds:
            self.is_empty = True
            raise AudioError(f"{self.name}: holds no samples.")
        if broken:
            text = f"{self.name}: {broken} samples are NaN or infinite. They count as silence."
            self.warn(EarmarkWarning(text))


def read_audio(path: Path, sample_rate: int) -> np.ndarray:
    """Read a whole file as mono samples at `sample_rate`."""
    return np.concatenate(list(AudioStream.from_file(path).resampled(sample_rate)))


def read_excerpts(
    path: Path, sample_rate: int, spans: Iterable[tuple[int, int]]
) -> Iterator[np.ndarray]:
    """Yield the samples of each span, which is a first and a stop sample. Sort them by first.

    It decodes from the start, because seeking is inexact in some formats, and as far as needed.
    """
    blocks = AudioStream.from_file(path).resampled(sample_rate)
    held, end = [np.zeros(0, np.float32)], 0  # Consecutive blocks, and the sample they end before.
    for first, stop in spans:
        while end < stop and (block := next(blocks, None)) is not None:
            if end <= first:
                held.clear()
            held.append(block)
            end += len(block)
        joined = np.concatenate(held) if len(held) > 1 else held[0]
        held = [joined[max(0, first - end + len(joined)) :]]
        yield held[0][: stop - first]


def read_rate(path: Path) -> int:
    """Return the sample rate at the start of a file, or 0 if it holds no samples."""
    return next(_file_blocks(path, None, ignore_note), Block(np.zeros(0), 0)).rate


def read_duration(path: Path) -> float:
    """Find the exact length of a file by decoding it."""
    blocks = _file_blocks(path, None, warnings.warn)
    return float(sum(Fraction(len(samples), rate) for samples, rate in blocks))


def stated_duration(path: Path) -> float:
    """Find the true length to about a tenth of a second, or 0 for a file that cannot be read.

    It is the length that the file states if its packets bear that out, and then none is decoded.
    """
    if not path.is_file():
        return 0.0
    with suppress(av.FFmpegError, OSError, AudioError), closing(tracks(path)) as opened:
        return next(opened).quick_length() or read_duration(path)
    return 0.0


def header_duration(path: Path) -> float:
    """Return the length that a file claims, or 0. It is good enough for a progress bar."""
    with suppress(av.FFmpegError, OSError), open_file(path) as container:
        return (container.duration or 0) / av.time_base
    return 0.0


def read_tags(path: Path) -> dict[str, str]:
    """Return a file's metadata, by keys in lower case. One that cannot be opened has none.

    GUANO's keys begin with `guano.`, and `seconds` is the length that the file claims.
    """
    with suppress(av.FFmpegError, OSError), open_file(path) as container:
        tables = [container.metadata, *(stream.metadata for stream in container.streams.audio)]
        tags = {key.lower(): text for table in reversed(tables) for key, text in table.items()}
        if container.format.name == "wav" and path.is_file():
            tags |= {f"guano.{key.lower()}": text for key, text in read_guano(path).items()}
        return tags | {"seconds": str((container.duration or 0) / av.time_base)}
    return {}


def _file_blocks(path: Path, channel: int | None, warn: Warn) -> Iterator[Block]:
    timeline = Timeline(str(path), warn, channel)
    try:
        if path.is_file() and not path.stat().st_size:
            raise AudioError(f"{path}: is empty.")
        if path.is_fifo():
            with path.open("rb") as pipe:
                yield from pipe_blocks(pipe, timeline)
            return
        for track in tracks(path):
            yield from timeline.blocks(track)
    except OSError as error:
        raise AudioError(f"{path}: {error.strerror}.") from None
    except av.FFmpegError as error:
        if not timeline.seconds:
            raise AudioError(f"{path}: is not audio, or is damaged ({error.strerror}).") from None
        text = f"{path}: cannot be read past {timeline.seconds:.2f} s ({error.strerror})."
        warn(LostAudioWarning(text))


# Audio from a pipe, as soon as it comes.


def pipe_blocks(pipe: Any, timeline: Timeline, raw_rate: int | None = None) -> Iterator[Block]:
    """Read any format that can be streamed, or with a `raw_rate`, bare 16-bit mono samples."""
    header = wav.read_header(io.BytesIO(wav.plain_header(raw_rate)) if raw_rate else pipe)
    try:
        yield from _blocks(pipe, header, timeline)
    except av.FFmpegError as error:
        raise AudioError(
            f"{timeline.name}: is not audio, or is damaged ({error.strerror}). {_ADVICE}"
        ) from None
    if not timeline.seconds:
        raise AudioError(f"{timeline.name}: holds no sound that can be read as it comes. {_ADVICE}")


def _blocks(pipe: Any, header: wav.Header, timeline: Timeline) -> Iterator[Block]:
    options = {"protocol_whitelist": "none"}  # It must not follow a playlist.
    if timeline.is_live:
        options |= _HURRIED
    # FFmpeg waits for 64 KiB of a WAV, two seconds at 16 kHz, so it gets only the header.
    if header.form:
        with av.open(io.BytesIO(header.content), "r", None, options) as container:
            if (track := Track(container, timeline.name)).is_plain:
                sound = timeline.plain(track, _samples(pipe, header), header, None)
                yield from timeline.blocks(track, sound)
                return
    head = io.BytesIO(header.content)
    file: Any = SimpleNamespace(read=lambda count: head.read(count) or pipe.read1(count))
    if header.content[:2] in _ADTS_STARTS:
        options |= OPTIONS["aac"]
    with av.open(file, "r", None, options) as container:
        yield from timeline.blocks(Track(container, timeline.name))


def _samples(pipe: Any, header: wav.Header) -> Iterator[bytes]:
    """Yield as many bytes as the header states, and all the rest too unless tags come next."""
    left = header.size or 0
    while left and (part := pipe.read1(min(left, _BYTES_AT_A_TIME))):
        left -= len(part)
        yield part
    if header.size:
        part = pipe.read(512)
        if len(part) < 512 or wav.TAGS.match(part.lstrip(b"\0")):
            return
        yield part
    while part := pipe.read1(_BYTES_AT_A_TIME):
        yield part


# A microphone as a stream of blocks.


def microphone(device: str | None = None, channel: int | None = None) -> AudioStream:
    """Listen to `device`, which is a number or part of a name, or else to the system's default."""
    try:
        import sounddevice
    except ImportError:
        raise missing_extra("A microphone", "listen") from None
    except OSError:
        raise EarmarkError(
            "A microphone needs PortAudio, which Debian calls libportaudio2."
        ) from None
    chosen = int(device) if device and device.isdigit() else device
    waiting: queue.Queue[tuple[np.ndarray, float, bool]] = queue.Queue()
    most = MOST_BEHIND / BLOCK_SECONDS

    def keep(samples: np.ndarray, count: int, time: Any, status: Any) -> None:
        if waiting.qsize() <= 2 * most:
            stamp = time.inputBufferAdcTime or monotonic()  # Some drivers state no time.
            waiting.put((samples.copy(), stamp, status.input_overflow))

    def blocks(warn: Warn) -> Iterator[Block]:
        try:
            rate = round(sounddevice.query_devices(chosen, "input")["default_samplerate"])
            size = round(BLOCK_SECONDS * rate)
            stream = sounddevice.InputStream(
                rate, size, chosen, channel or 1, "float32", callback=keep
            )
        except (sounddevice.PortAudioError, ValueError) as error:
            raise EarmarkError(
                f"The microphone cannot be opened: {error}. `python -m sounddevice` lists them."
            ) from None
        due = math.inf  # The stamp of the next block, unless samples are dropped.
        with stream:
            while waiting.qsize() <= most:
                try:
                    samples, stamp, overflowed = waiting.get(timeout=SILENT_SECONDS)
                except queue.Empty:
                    raise AudioError("The microphone has stopped.") from None
                if overflowed and (lost := stamp - due) > 0:
                    text = f"The microphone dropped {lost:.2f} s at {float(audio.seconds):.2f} s"
                    warn(LostAudioWarning(f"{text}, which counts as silence."))
                    yield from silence(lost, rate)
                due = stamp + len(samples) / rate
                yield Block(mono(samples, channel, "The microphone"), rate)
        raise AudioError("The model cannot keep up with the microphone. Give a longer --hop.")

    audio = AudioStream(blocks, "the microphone", is_live=True)
    return audio
