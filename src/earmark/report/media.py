"""A recording as a browser can use it: MP3 sound, and its spectrogram in JPEG tiles."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from matplotlib.image import imsave

from earmark.audio import AudioStream
from earmark.report.spectrogram import display_rate, spectrogram

TILE = 2048  # Columns.
MP3_RATE, MP3_BITS = 32000, 48000


@dataclass(frozen=True)
class Media:
    seconds: float
    sound: bytes
    tiles: list[bytes]
    columns_a_second: float
    top_hz: float


def make_media(path: Path, columns_a_second: float) -> Media:
    audio, rate, sound = AudioStream.from_file(path), display_rate(path), io.BytesIO()
    with av.open(sound, "w", "mp3") as container:
        low = rate <= 16000
        options = {"compression_level": "9"}
        stream = container.add_stream(
            "libmp3lame", 16000 if low else MP3_RATE, options, layout="mono"
        )
        assert isinstance(stream, av.AudioStream)
        stream.cctx.bit_rate = 32000 if low else MP3_BITS

        def encoding() -> Iterator[np.ndarray]:
            for block in filter(len, audio.resampled(rate)):
                frame = av.AudioFrame.from_ndarray(block[None], "fltp", "mono")
                frame.sample_rate = rate
                container.mux(stream.encode(frame))
                yield block

        picture = spectrogram(encoding(), rate, columns_a_second)
        container.mux(stream.encode(None))
    tiles = []
    for first in range(0, picture.image.shape[1], TILE):
        part, tile = picture.image[:, first : first + TILE], io.BytesIO()
        imsave(tile, part, 0, 255, "magma", "jpeg", pil_kwargs={"quality": 60})
        tiles.append(tile.getvalue())
    return Media(
        float(audio.seconds), sound.getvalue(), tiles, picture.columns_a_second, picture.top_hz
    )
