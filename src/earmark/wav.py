"""Writing mono WAV files."""

import wave
from pathlib import Path

import numpy as np


def write_wav(path: Path, samples: np.ndarray, sample_rate: int, bits: int = 16) -> None:
    width, top = bits // 8, 2 ** (bits - 1)
    whole = np.rint(samples * top).clip(-top, top - 1).astype("<i2" if width == 2 else "<i4")
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, width, sample_rate, 0, "NONE", ""))
        file.writeframes((whole if width == 2 else whole[:, None].view("u1")[:, :3]).tobytes())
