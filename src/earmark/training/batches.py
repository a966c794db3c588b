"""Examples and batches. Every kind of label differs only in its targets and in what is known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator


class Example(NamedTuple):
    samples: np.ndarray
    frame_targets: np.ndarray  # (frames, labels), from 0 to 1.
    known: np.ndarray  # (frames, labels). Where it is 0, nothing is learned from the targets.
    clip_targets: np.ndarray  # (labels,)
    clip_known: np.ndarray  # (labels,)
    key: str = ""  # Names these exact samples, if they will come again.


class Source(Protocol):
    def example(self, rng: Generator) -> Example: ...


@dataclass(frozen=True)
class Feed:
    """A source, and its part in a batch."""

    source: Source
    share: float
    annotated: np.ndarray  # (labels,). The others get no gradient and draw no attention.
    mixes: int  # Examples are mixed with those that have the same number, unless it is -1.
    consistent: bool  # Whether the student must agree with the teacher on it.


class Batch(NamedTuple):
    samples: np.ndarray
    frame_targets: np.ndarray
    known: np.ndarray
    clip_targets: np.ndarray
    clip_known: np.ndarray
    annotated: np.ndarray
    mixes: np.ndarray
    consistent: np.ndarray
    keys: tuple[str, ...]


def make_batch(feeds: Sequence[Feed], size: int, seed: Sequence[int]) -> Batch:
    """It depends on the seed alone. Shares that divide it into whole numbers are met exactly."""
    rng = np.random.default_rng(seed)
    bounds = np.cumsum([feed.share for feed in feeds])
    places = (np.arange(size) + rng.uniform(1e-6, 1 - 1e-6)) / size * bounds[-1]
    chosen = [feeds[index] for index in np.searchsorted(bounds, places)]
    *arrays, keys = zip(*(feed.source.example(rng) for feed in chosen), strict=True)
    samples, frame_targets, known, clip_targets, clip_known = map(np.stack, arrays)
    annotated = np.stack([feed.annotated for feed in chosen])
    return Batch(
        samples,
        frame_targets,
        known * annotated[:, None],
        clip_targets,
        clip_known * annotated,
        annotated,
        np.array([feed.mixes for feed in chosen]),
        np.array([feed.consistent for feed in chosen]),
        keys,
    )
