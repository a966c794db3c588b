"""Sources of training examples. Every kind of data becomes the same four arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from earmark.synthesis.bank import Bank
from earmark.synthesis.scenes import SceneSettings, mix_scene


class Example(NamedTuple):
    samples: np.ndarray
    frame_targets: np.ndarray  # (frames, labels), from 0 to 1.
    clip_targets: np.ndarray  # (labels,)
    known: np.ndarray  # (frames, labels). Where it is 0, nothing is learned.


@dataclass
class SceneSource(Dataset[Example]):
    """Scenes mixed on the fly. Each depends on the seed and its index alone."""

    bank: Bank
    settings: SceneSettings
    frame_samples: int
    count: int
    seed: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Example:
        scene = mix_scene(self.bank, self.settings, np.random.default_rng([self.seed, index]))
        labels = self.bank.labels
        frames = -(-len(scene.samples) // self.frame_samples)
        centres = (np.arange(frames) + 0.5) * self.frame_samples / self.bank.sample_rate
        targets = np.zeros((frames, len(labels)), np.float32)
        for label, spans in scene.events.items():
            for onset, offset in spans:
                targets[(onset <= centres) & (centres < offset), labels.index(label)] = 1
        doubtful = np.isin(labels, scene.unknown)
        known = np.where(doubtful, targets, np.float32(1))
        samples = np.pad(scene.samples, (0, -len(scene.samples) % self.frame_samples))
        return Example(samples, targets, targets.max(axis=0), known)
