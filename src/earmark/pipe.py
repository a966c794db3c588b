"""Audio from a pipe, as soon as it comes."""

import struct
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import av
import numpy as np

from earmark.audio import AudioStream, Block, as_blocks, decoded_frames, mono
from earmark.errors import AudioError

_ADVICE = "Send WAV, as `ffmpeg -i SOURCE -f wav -` does, or give --rate for bare samples."
_PLAIN_WAV = struct.Struct("<4s4x8sIHHI6xH")
_UNKNOWN_LENGTH = 0x7FFF0000  # Programs that stream WAV state this much or more, or else 0.
_BYTES_AT_A_TIME = 1 << 14


def piped(pipe: Any, raw_rate: int | None = None, channel: int | None = None) -> AudioStream:
    """Any format that can be streamed, or with a `raw_rate`, bare 16-bit mono samples."""
    blocks = _samples(pipe, raw_rate, 1, 0, channel) if raw_rate else _by_content(pipe, channel)
    return AudioStream(blocks, "The stream", is_live=True)


def _by_content(pipe: Any, channel: int | None) -> Iterator[Block]:
    """FFmpeg waits for 64 KiB of a 16-bit WAV, two seconds at 16 kHz, so that is read here."""
    head = pipe.read(_PLAIN_WAV.size)
    riff, kind, size, tag, channels, rate, bits = _PLAIN_WAV.unpack(head.ljust(_PLAIN_WAV.size))
    if (riff, kind, tag, bits) != (b"RIFF", b"WAVEfmt ", 1, 16) or not channels:
        yield from _through_ffmpeg(head, pipe, channel)
        return
    name, size = b"", size - 16
    while name != b"data":
        if not 0 <= size < 1 << 26 or len(start := pipe.read(size + size % 2 + 8)[-8:]) < 8:
            raise AudioError(f"The stream ends within its header. {_ADVICE}")
        name, size = struct.unpack("<4sI", start)
    yield from _samples(pipe, rate, channels, size * (size < _UNKNOWN_LENGTH), channel)


def _samples(
    pipe: Any, rate: int, channels: int, size: int, channel: int | None
) -> Iterator[Block]:
    left, held = size or 1 << 62, b""
    while left and (data := pipe.read1(min(left, _BYTES_AT_A_TIME))):
        left, held = left - len(data), held + data
        whole = len(held) - len(held) % (2 * channels)
        samples = np.frombuffer(held[:whole], "<i2").reshape(-1, channels) / np.float32(2**15)
        held = held[whole:]
        yield Block(mono(samples, channel, "The stream"), rate)


def _through_ffmpeg(head: bytes, pipe: Any, channel: int | None) -> Iterator[Block]:
    first = [head]
    file: Any = SimpleNamespace(read=lambda count: first.pop() if first else pipe.read1(count))
    # By default it would study the stream for seconds. It must not follow a playlist.
    options = {"probesize": "2048", "max_probe_packets": "1", "max_size": "4096"}
    options["protocol_whitelist"] = "none"
    try:
        with av.open(file, "r", None, options) as container:
            if not container.streams.audio:
                raise AudioError("The stream has no sound track.")
            yield from as_blocks(decoded_frames(container), None, channel, "The stream")
    except av.FFmpegError as error:
        raise AudioError(
            f"The stream is not audio, or is damaged ({error.strerror}). {_ADVICE}"
        ) from None
