"""Long audio through a network that sees one window at a time (RealDESED's method).

Everything here counts samples and frames, and holds about one window in memory.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal

import numpy as np

# With a floor of 0, a frame that one window alone covers still needs a weight.
_LEAST_WEIGHT = 1e-6


def windows(
    blocks: Iterable[np.ndarray], length: int, hop: int, frame: int | None, past_end: bool = False
) -> Iterator[np.ndarray]:
    """Windows of `length` samples that start every `hop`, until one reaches the end.

    That one is padded with zeros, or for a network that takes any whole number of frames, only
    filled up to a `frame`. With `past_end`, a window starts at every hop before the end.
    """
    parts: list[np.ndarray] = []
    count = 0
    for block in blocks:
        parts.append(block)
        count += len(block)
        if count > length:
            held = np.concatenate(parts)
            while len(held) > length:
                yield held[:length]
                held = held[hop:]
            parts, count = [held], len(held)
    held = np.concatenate(parts)
    for start in range(0, count, hop) if past_end else [0]:
        yield _filled(held[start:], length, frame)


def trailing_windows(
    blocks: Iterable[np.ndarray], length: int, hop: int, ahead: int, frame: int, variable: bool
) -> Iterator[tuple[np.ndarray, slice]]:
    """Windows that end `ahead` of each next `hop`, and the frames of each that it settles.

    Each comes as soon as its samples have. The last one's slice is open.
    """
    held, done = np.zeros(0, np.float32), 0  # What is held begins on a frame.
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > (end := done + hop + ahead):
            surplus = max(0, -((length - end) // frame) * frame)
            held, done, end = held[surplus:], done - surplus, end - surplus
            window = held[:end] if variable else _filled(held[:end], length, None)
            yield window, slice(done // frame, (done + hop) // frame)
            done += hop
    surplus = min(done, max(0, -((length - len(held)) // frame) * frame))
    window = _filled(held[surplus:], length, frame if variable else None)
    yield window, slice((done - surplus) // frame, None)


def _filled(samples: np.ndarray, length: int, frame: int | None) -> np.ndarray:
    # After a constant offset zeros would click, but networks of fixed length learned on them.
    if frame:
        return np.append(samples, samples[-1:].repeat(-len(samples) % frame))
    return np.pad(samples, (0, length - len(samples)))


@lru_cache(maxsize=8)
def _weights(length: int, floor: float) -> np.ndarray:
    triangle = 1 - np.abs(np.linspace(-1, 1, length))
    return np.maximum(floor + (1 - floor) * triangle, _LEAST_WEIGHT)[:, None]


def stitch(
    logits: Iterable[np.ndarray], length: int, hop: int, mode: Literal["mean", "max"], floor: float
) -> Iterator[tuple[np.ndarray, bool]]:
    """Consecutive frames of logits, from windows of `length` frames that start every `hop`.

    With each stretch comes whether it is the last.
    The mean weighs each window by a triangle that falls to `floor` at its ends.
    """
    weights = _weights(length, floor)
    total, weight = np.zeros((0, 0)), np.zeros((0, 1))
    for window in logits:
        if len(total):
            yield total[:hop] / weight[:hop], False
        total_before, weight_before = total[hop:], weight[hop:]
        overlap = len(total_before)
        weight = weights[: len(window)].astype(window.dtype)
        if mode == "max":
            weight[:] = 1
        total = window * weight
        if overlap and mode == "mean":
            total[:overlap] += total_before
            weight[:overlap] += weight_before
        elif overlap:
            total[:overlap] = np.maximum(total[:overlap], total_before)
    yield total / weight, True
