"""A bank of decoded clips, and its cache on disk. Reading the cache needs only NumPy."""

import json
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Clip:
    """One sound. For a background, `labels` are the classes that it is likely to hold."""

    samples: np.ndarray
    labels: tuple[str, ...]
    source: str


@dataclass(frozen=True)
class Bank:
    """Event clips of one label each, and backgrounds to lay them over."""

    events: list[Clip]
    backgrounds: list[Clip]
    sample_rate: int

    @cached_property
    def by_label(self) -> dict[str, list[Clip]]:
        clips = defaultdict(list)
        for clip in self.events:
            clips[clip.labels[0]].append(clip)
        return dict(sorted(clips.items()))

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.by_label)

    def split(self, share: float) -> tuple["Bank", "Bank"]:
        """Training and held-out banks, which share their backgrounds but no event source.

        Clips cut from one recording sound alike, so whole sources are held out: about `share`
        of each label's, and at least one. The choice depends on their names alone.
        """
        held: set[str] = set()
        for clips in self.by_label.values():
            sources = sorted({c.source for c in clips}, key=lambda s: (zlib.crc32(s.encode()), s))
            held.update(sources[: max(1, round(share * len(sources)))])
        kept = [clip for clip in self.events if clip.source not in held]
        aside = [clip for clip in self.events if clip.source in held]
        return (
            Bank(kept, self.backgrounds, self.sample_rate),
            Bank(aside, self.backgrounds, self.sample_rate),
        )

    def save(self, folder: Path) -> None:
        clips = self.events + self.backgrounds
        np.save(folder / "samples.npy", np.concatenate([clip.samples for clip in clips]))
        index = {
            "sample_rate": self.sample_rate,
            "events": len(self.events),
            "clips": [(len(clip.samples), clip.labels, clip.source) for clip in clips],
        }
        (folder / "index.json").write_text(json.dumps(index))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Map a cache into memory, so that the processes of one run share it."""
        index = json.loads((folder / "index.json").read_text())
        samples = np.asarray(np.load(folder / "samples.npy", mmap_mode="r"))
        clips, start = [], 0
        for length, labels, source in index["clips"]:
            clips.append(Clip(samples[start : start + length], tuple(labels), source))
            start += length
        return cls(clips[: index["events"]], clips[index["events"] :], index["sample_rate"])
