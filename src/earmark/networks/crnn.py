"""The DCASE 2024 Task 4 baseline: gated convolutions, a frozen backbone's embeddings, a BiGRU."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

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
    stride: ClassVar[int] = 4

    @property
    def width(self) -> int:
        return 2 * self.units

    def build(self, bands: int, frozen_width: int = 0) -> "Crnn":
        return Crnn(self, bands, frozen_width)


class _GatedBlock(nn.Module):
    def __init__(self, before: int, after: int, pool: tuple[int, int], dropout: float) -> None:
        super().__init__()
        self.conv = nn.Conv2d(before, after, 3, padding=1)
        self.norm = nn.BatchNorm2d(after, eps=0.001, momentum=0.99)
        self.gate = nn.Conv2d(after, after, 1)
        self.pool = nn.Sequential(nn.Dropout(dropout), nn.AvgPool2d(pool))

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        return self.pool(self.gate(x) * x.sigmoid())


class Crnn(nn.Module):
    def __init__(self, settings: CrnnSettings, bands: int, frozen_width: int) -> None:
        super().__init__()
        self.fusion = settings.fusion
        sizes = zip((1, *settings.channels), settings.channels, strict=False)
        self.blocks = nn.Sequential(
            *(
                _GatedBlock(a, b, (2 if i < 2 else 1, 2), settings.dropout)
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
            x = self.fuse(self.dropout(torch.cat([x, self._aligned(frozen, x.shape[1])], dim=2)))
        return self.dropout(self.gru(x)[0])

    def _aligned(self, frozen: Tensor, frames: int) -> Tensor:
        if self.fusion == "pool1d":
            return pooled(frozen, frames)
        if self.fusion == "interpolate":
            centres = 2 * torch.arange(frames, device=frozen.device) + 1
            return frozen.index_select(1, centres * frozen.shape[1] // (2 * frames))
        return self.shrink(self.summary(frozen)[0][:, -1:]).expand(-1, frames, -1)
