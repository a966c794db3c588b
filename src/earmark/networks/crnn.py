"""The DCASE 2024 Task 4 baseline: gated convolutions, a frozen backbone's embeddings, a BiGRU."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from earmark.networks.gating import gated_in_parts
from earmark.networks.masks import kept, random_spans
from earmark.networks.recurrence import recur
from earmark.networks.transformer import pooled

_SUMMARY_UNITS = 512


@dataclass(frozen=True)
class CrnnSettings:
    name: Literal["crnn"] = "crnn"
    channels: tuple[int, ...] = (16, 32, 64, 128, 128, 128, 128)
    units: int = 192  # In each direction.
    dropout: float = 0.2
    # How the frozen backbone's frames become ours: by means, by the nearest, or one summary.
    fusion: Literal["pool1d", "interpolate", "frame"] = "pool1d"
    time_pools: int = 2  # The first blocks, which halve time as well as frequency.
    momentum: float = 0.99  # Of the batch norms, in PyTorch's sense.
    # In training, a span of fewer frames than this is zeroed in each of the two that are fused.
    masked_frames: int = 0

    @property
    def stride(self) -> int:
        return 2**self.time_pools

    @property
    def width(self) -> int:
        return 2 * self.units

    def build(self, bands: int, frozen_width: int = 0) -> Crnn:
        return Crnn(self, bands, frozen_width)


class _GatedBlock(nn.Module):
    def __init__(
        self, before: int, after: int, pool: tuple[int, int], settings: CrnnSettings
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(before, after, 3, padding=1)
        self.norm = nn.BatchNorm2d(after, eps=0.001, momentum=settings.momentum)
        self.gate = nn.Conv2d(after, after, 1)
        self.pool, self.dropout = pool, settings.dropout

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        if self.training and x.is_cpu and x.dtype == torch.float32:
            return gated_in_parts(x, self.norm, self.gate, self.dropout, self.pool)
        x = self.norm(x)
        x = nn.functional.dropout(self.gate(x) * x.sigmoid(), self.dropout, self.training)
        return nn.functional.avg_pool2d(x, self.pool)


class Crnn(nn.Module):
    def __init__(self, settings: CrnnSettings, bands: int, frozen_width: int) -> None:
        super().__init__()
        self.fusion, self.masked_frames = settings.fusion, settings.masked_frames
        sizes = zip((1, *settings.channels), settings.channels, strict=False)
        self.blocks = nn.Sequential(
            *(
                _GatedBlock(a, b, (2 if i < settings.time_pools else 1, 2), settings)
                for i, (a, b) in enumerate(sizes)
            )
        )
        width = settings.channels[-1] * (bands >> len(settings.channels))
        if frozen_width and self.fusion == "frame":
            self.summary = nn.GRU(
                frozen_width, _SUMMARY_UNITS, batch_first=True, bidirectional=True
            )
            self.shrink = nn.Sequential(nn.Linear(2 * _SUMMARY_UNITS, width), nn.LayerNorm(width))
            frozen_width = width
        if frozen_width:
            self.fuse = nn.Linear(width + frozen_width, width)
        self.gru = nn.GRU(width, settings.units, 2, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, mel: Tensor, frozen: Tensor | None = None) -> Tensor:
        x = self.blocks(mel[:, None]).transpose(1, 2).flatten(2)
        if frozen is not None:
            both = [self._masked(x), self._masked(self._aligned(frozen, x.shape[1]))]
            x = self.fuse(self._dropped(torch.cat(both, dim=2)))
        return self.dropout(recur(self.gru, x))

    def shortened(self, frozen: Tensor, frames: int) -> Tensor:
        """The least of the frozen embeddings that gives the same result."""
        return frozen if self.fusion == "frame" else self._aligned(frozen, frames)

    def _dropped(self, x: Tensor) -> Tensor:
        share = self.dropout.p
        return x * kept(x.shape, share, x.device) / (1 - share) if self.training else x

    def _masked(self, x: Tensor) -> Tensor:
        if not (self.training and self.masked_frames):
            return x
        return x * ~random_spans(len(x), x.shape[1], self.masked_frames - 1, x.device)[..., None]

    def _aligned(self, frozen: Tensor, frames: int) -> Tensor:
        if self.fusion == "pool1d":
            return pooled(frozen, frames)
        if self.fusion == "interpolate":
            centres = 2 * torch.arange(frames, device=frozen.device) + 1
            return frozen.index_select(1, centres * frozen.shape[1] // (2 * frames))
        return self.shrink(recur(self.summary, frozen)[:, -1:]).expand(-1, frames, -1)
