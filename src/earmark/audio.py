"""Audio as a stream of mono blocks, whether it comes from a file or an array."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import soxr
from av.audio.frame import AudioFrame
from av.container import InputContainer
from numpy.typing import ArrayLike

from earmark.errors import AudioError, EarmarkError, EarmarkWarning
from earmark.truncation import LONGEST_OGG_PAGE, ends_early, is_cut_off

BLOCK_SAMPLES = 1 << 17
SHORT_BYTES = 1 << 22
LONGEST_LEAD_IN = 3600  # Seconds. A later start is a clock that the picture does not share.
RATES = range(1_000, 10_000_001)
LOUDEST = 100.0  # 40 dB over full scale. Anything louder is integers stored as floats.


class Block(NamedTuple):
    """Consecutive float32 samples of one channel, at the recording's own rate."""

    samples: np.ndarray
    rate: int


class AudioStream:
    """One recording, to be read once. `seconds` is exactly how much has been read so far."""

    def __init__(
        self, blocks: Iterable[Block], name: str, is_short: bool = False, is_live: bool = False
    ) -> None:
        self.name = name
        self.is_short = is_short
        self.is_live = is_live  # Then nothing may wait for audio that it does not need.
        self.warn: Callable[[str], None] = partial(warnings.warn, category=EarmarkWarning)
        self.seconds = Fraction(0)
        self._blocks = blocks

    @classmethod
    def from_file(cls, path: Path, channel: int | None = None) -> AudioStream:
        """The mean of the file's channels, or one `channel`, counted from 1."""
        is_short = path.is_file() and path.stat().st_size < SHORT_BYTES
        return cls(_file_blocks(path, channel), str(path), is_short)

    @classmethod
    def from_array(
        cls, samples: ArrayLike, sample_rate: float, channel: int | None = None
    ) -> AudioStream:
        """Floats at a full scale of 1, or PCM integers. The longer of two axes is time."""
        array = np.asarray(samples)
        if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype in _PCM):
            raise EarmarkError(
                f"Audio must be a 1-D or 2-D array of floats, int16, int32 or uint8, "
                f"not {array.ndim}-D {array.dtype}."
            )
        array = np.atleast_2d(array)
        array = array.T if array.shape[0] <= array.shape[1] else array
        zero, scale = _PCM.get(array.dtype, (0, 1))
        parts = (array[i : i + BLOCK_SAMPLES] for i in range(0, len(array), BLOCK_SAMPLES))
        floats = ((part.astype(np.float32) - zero) / scale for part in parts if part.size)
        return cls((Block(mono(x, channel, "audio"), round(sample_rate)) for x in floats), "audio")

    def resampled(self, sample_rate: int) -> Iterator[np.ndarray]:
        for rate, blocks in itertools.groupby(self._checked(), lambda block: block.rate):
            if rate == sample_rate:
                yield from (block.samples for block in blocks)
                continue
            resampler = soxr.ResampleStream(rate, sample_rate, 1)
            yield from (resampler.resample_chunk(block.samples) for block in blocks)
            # A few samples resample to none. The extra ones lie past the end and are ignored.
            spare = rate // sample_rate + 1 if self.seconds * sample_rate < 1 else 0
            yield resampler.resample_chunk(np.zeros(spare, np.float32), last=True)

    def _checked(self) -> Iterator[Block]:
        broken = 0
        for samples, rate in self._blocks:
            if rate not in RATES:
                raise AudioError(f"{self.name}: a rate of {rate} Hz is outside 1 kHz to 10 MHz.")
            if not np.abs(samples).max(initial=0) <= LOUDEST:
                finite = np.isfinite(samples)
                broken += int((~finite).sum())
                samples = np.where(finite, samples, np.float32(0))
                if (peak := np.abs(samples).max()) > LOUDEST:
                    raise AudioError(
                        f"{self.name}: samples reach {peak:g}. Scale them to between -1 and 1."
                    )
            self.seconds += Fraction(len(samples), rate)
            yield Block(samples, rate)
        if not self.seconds:
            raise AudioError(f"{self.name}: holds no samples.")
        if broken:
            self.warn(f"{self.name}: {broken} samples are NaN or infinite. They count as silence.")


_PCM = {
    np.dtype(np.uint8): (2**7, 2**7),
    np.dtype(np.int16): (0, 2**15),
    np.dtype(np.int32): (0, 2**31),
}


def read_audio(path: Path, sample_rate: int) -> np.ndarray:
    """A whole file as mono samples at `sample_rate`."""
    return np.concatenate(list(AudioStream.from_file(path).resampled(sample_rate)))


def read_excerpts(
    path: Path, sample_rate: int, spans: Iterable[tuple[int, int]]
) -> Iterator[np.ndarray]:
    """The samples from each first to each stop, for spans in the order of their firsts.

    It decodes from the start, because seeking is inexact in some formats, and as far as needed.
    """
    blocks = AudioStream.from_file(path).resampled(sample_rate)
    held, end = [np.zeros(0, np.float32)], 0  # Consecutive blocks, and the sample they end before.
    for first, stop in spans:
        while end < stop and (block := next(blocks, None)) is not None:
            held = [*held, block] if end > first else [block]
            end += len(block)
        joined = np.concatenate(held)
        held = [joined[max(0, first - end + len(joined)) :]]
        yield held[0][: stop - first]


def read_rate(path: Path) -> int:
    return next(_file_blocks(path, None), Block(np.zeros(0), 0)).rate


def read_duration(path: Path) -> float:
    """The exact length of a file, found by decoding it: headers only estimate it."""
    return float(sum(Fraction(len(samples), rate) for samples, rate in _file_blocks(path, None)))


def stated_duration(path: Path) -> float:
    """The length that a file claims, or 0. It is good enough for a progress bar."""
    try:
        with _open(path) as container:
            return (container.duration or 0) / av.time_base
    except av.FFmpegError, OSError:
        return 0.0


def read_tags(path: Path) -> dict[str, str]:
    """A file's metadata, by keys in lower case. One that cannot be opened has none."""
    try:
        with _open(path) as container:
            tables = [container.metadata, *(stream.metadata for stream in container.streams.audio)]
            return {key.lower(): text for table in reversed(tables) for key, text in table.items()}
    except av.FFmpegError, OSError:
        return {}


def _open(path: Path) -> InputContainer:
    options = {"protocol_whitelist": "file"}  # A playlist posing as audio opens no connection.
    if path.suffix.lower() == ".wav":
        # Large packets are read faster. But FFmpeg searches the first ones for other codecs,
        # which would take as long as detecting in a short file.
        packet = min(max(path.stat().st_size >> 7, 1 << 14), 1 << 18)
        options |= {"max_size": str(packet), "max_probe_packets": "1"}
    # An absolute path cannot be mistaken for an address, as "12:30.wav" would be.
    return av.open(str(path.absolute()), options=options)


def mono(samples: np.ndarray, channel: int | None, name: str) -> np.ndarray:
    """(samples, channels) to (samples,)."""
    count = samples.shape[1]
    if channel is not None and not 1 <= channel <= count:
        raise AudioError(f"{name}: has no channel {channel}. Its channels are 1 to {count}.")
    if channel is not None or count == 1:
        return np.ascontiguousarray(samples[:, (channel or 1) - 1])
    return np.einsum("ij->i", samples) / count


def _file_blocks(path: Path, channel: int | None) -> Iterator[Block]:
    try:
        if path.is_file() and not path.stat().st_size:
            raise AudioError(f"{path}: is empty.")
        with _open(path) as container:
            if not container.streams.audio:
                raise AudioError(f"{path}: has no sound track.")
            yield from _lead_in(container)
            yield from as_blocks(_file_frames(container, path), BLOCK_SAMPLES, channel, str(path))
    except OSError as error:
        raise AudioError(f"{path}: {error.strerror}.") from None
    except av.FFmpegError as error:
        raise AudioError(f"{path}: is not audio, or is damaged ({error.strerror}).") from None


def as_blocks(
    frames: Iterable[AudioFrame], size: int | None, channel: int | None, name: str
) -> Iterator[Block]:
    # Joined files can change their rate or channels part way.
    for (rate, *_), alike in itertools.groupby(frames, _form):
        converter = av.AudioResampler("flt", frame_size=size)
        for frame in itertools.chain(alike, [None]):
            for big in converter.resample(frame):
                yield Block(mono(big.to_ndarray().reshape(big.samples, -1), channel, name), rate)


def _form(frame: AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _lead_in(container: InputContainer) -> Iterator[Block]:
    """Silence for the time before a video's sound begins, so that times match the picture."""
    stream = container.streams.audio[0]
    if container.streams.video and stream.start_time and stream.time_base and stream.cctx:
        late = stream.start_time * stream.time_base - (container.start_time or 0) / av.time_base
        rate = stream.cctx.sample_rate
        count = round(late * rate) if late < LONGEST_LEAD_IN else 0
        for start in range(0, count, BLOCK_SAMPLES):
            yield Block(np.zeros(min(BLOCK_SAMPLES, count - start), np.float32), rate)


def decoded_frames(container: InputContainer) -> Iterator[AudioFrame]:
    for packet in _packets(container):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":  # Sound MP3 files hold stray tags.
                raise


def _packets(container: InputContainer) -> Iterator[av.Packet[av.AudioStream]]:
    """The sound's packets, without the empty one that ends each track of an Ogg file from VLC.

    FFmpeg passes that packet on for FLAC and Speex. For Vorbis and Opus it raises the same error
    as for a damaged stretch longer than any page. So reading goes on after such an error, and the
    error stands if the next packet lies that far ahead.
    """
    empty_packets = len(container.streams) if container.format.name == "ogg" else 0
    position = 0  # Of the last packet, in bytes.
    errors: list[av.InvalidDataError] = []  # Since the last packet.
    while len(errors) <= empty_packets:
        try:
            for packet in container.demux(audio=0):
                if errors and packet.pos and packet.pos > position + LONGEST_OGG_PAGE:
                    break
                position, errors = packet.pos or position, []
                # PyAV's own last packet, which flushes the decoder, is empty and has no time.
                if packet.size or packet.pts is None:
                    yield packet
            break
        except av.InvalidDataError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _file_frames(container: InputContainer, path: Path) -> Iterator[AudioFrame]:
    last = None
    if not is_cut_off(path):
        for last in decoded_frames(container):
            yield last
        if not (isinstance(last, AudioFrame) and ends_early(container, last)):
            return
    raise AudioError(
        f"{path}: is cut off before its end. Copy it again, or save what is left as a new file."
    )
