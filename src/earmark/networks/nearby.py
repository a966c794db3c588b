"""Scores that heed what was heard nearby. Logits are (batch, labels, frames).

A network learns to be sure of its own training sounds frame by frame. On new ones, a weak score
beside a strong one is likely right, and a weak score alone is likely wrong. Neither function is
used in training, where the network would learn to undo it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d, softplus

RAISED_CEILING = -2.0  # A logit. What was raised stays under it, and makes no event.


@dataclass(frozen=True)
class Gate:
    """Lowers a label wherever it has no sure frame nearby, and leaves sure events as they are."""

    frames: int = 70  # On either side.
    sure: float = 2.0  # A logit.
    power: float = 1.5
    smoothing: int = 1  # Frames on either side that the result is a mean of.

    def __post_init__(self) -> None:
        if min(self.frames, self.power, self.smoothing) < 0:
            raise ValueError("frames, power and smoothing must not be negative")

    def __call__(self, logits: Tensor) -> Tensor:
        gated = logits - self.power * softplus(self.sure - _highest(logits, self.frames))
        return avg_pool1d(gated, 2 * self.smoothing + 1, 1, self.smoothing, count_include_pad=False)


def raised(logits: Tensor, frames: int, share: float) -> Tensor:
    """Low logits, moved by `share` towards their label's highest within `frames` on either side."""
    moved = logits + share * (_highest(logits, frames) - logits)
    return torch.maximum(logits, RAISED_CEILING - softplus(RAISED_CEILING - moved))


def _highest(logits: Tensor, reach: int) -> Tensor:
    return max_pool1d(logits, 2 * reach + 1, 1, reach)
