"""Audio as a stream of mono blocks, whether it comes from a file or an array."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import soxr
from numpy.typing import ArrayLike

from earmark.errors import AudioError

BLOCK_SAMPLES = 1 << 17


class Block(NamedTuple):
    """Consecutive float32 samples of one channel, at the recording's own rate."""

    samples: np.ndarray
    rate: int


def file_blocks(path: Path, channel: int | None = None) -> Iterator[Block]:
    with av.open(str(path.absolute())) as container:
        frames = container.decode(audio=0)
        converter = av.AudioResampler("flt", frame_size=BLOCK_SAMPLES)
        for frame in itertools.chain(frames, [None]):
            for big in converter.resample(frame):
                yield Block(big.to_ndarray().reshape(big.samples, -1).mean(1), big.sample_rate)


def read_audio(path: Path, sample_rate: int) -> np.ndarray:
    blocks = list(file_blocks(path))
    return soxr.resample(np.concatenate([b.samples for b in blocks]), blocks[0].rate, sample_rate)
