"""A spectrogram for the eye, made from a stream."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earmark.audio import read_rate

ROWS = 160
WINDOW = 512
RANGE_DB = 70


@dataclass(frozen=True)
class Spectrogram:
    """The height of a frequency is its square root, which suits both engines and bats."""

    image: np.ndarray  # uint8, with the highest row first.
    columns_a_second: float
    top_hz: float


def display_rate(path: Path) -> int:
    """Sound over 16 kHz is shown only for recordings that were made for it."""
    rate = read_rate(path)
    return rate if rate > 48000 else max(1000, min(rate, 32000))


def spectrogram(blocks: Iterable[np.ndarray], rate: int, columns_a_second: float) -> Spectrogram:
    """A column shows the loudest of the windows in it, so that no click is lost."""
    from scipy.fft import rfft

    pooled = max(1, int(np.ceil(rate / columns_a_second / WINDOW)))
    hop = max(1, round(rate / columns_a_second / pooled))
    bins = (np.linspace(0, 1, ROWS, endpoint=False) ** 2 * (WINDOW // 2)).astype(int) + 1
    taper = np.hanning(WINDOW).astype(np.float32) / (WINDOW / 4)
    held = np.zeros((WINDOW - hop) // 2, np.float32)
    parts, partial = [], np.zeros((0, ROWS), np.float32)

    def add(block: np.ndarray, final: bool) -> None:
        nonlocal held, partial
        held = np.concatenate([held, block])
        if len(held) >= WINDOW:
            frames = np.lib.stride_tricks.sliding_window_view(held, WINDOW)[::hop]
            rows = np.maximum.reduceat(np.abs(rfft(frames * taper)), bins, axis=1)
            held, partial = held[len(frames) * hop :], np.concatenate([partial, rows])
        if whole := len(partial) if final else len(partial) // pooled * pooled:
            columns = np.maximum.reduceat(partial[:whole], np.arange(0, whole, pooled))
            parts.append((40 * np.log10(columns + 1e-9) + 255).clip(0, 255).astype(np.uint8))
            partial = partial[whole:]

    for block in blocks:
        add(block, False)
    add(np.zeros(WINDOW - 1, np.float32), True)
    levels = np.concatenate(parts)  # In half decibels.
    low, high = np.percentile(levels[:: 1 + len(levels) // 2000], [20, 99.9])
    low = min(max(low, high - 2 * RANGE_DB), high - 60)
    shades = np.interp(np.arange(256), [max(low, 0), max(high, 60)], [0, 255]).astype(np.uint8)
    return Spectrogram(shades[levels].T[::-1], rate / (hop * pooled), rate / 2)
