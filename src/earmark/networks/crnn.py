"""The DCASE 2024 Task 4 baseline: gated convolutions, a frozen backbone's embeddings, a BiGRU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from earmark.networks.masks import kept, random_spans
from earmark.networks.recurrence import recur
from earmark.networks.transformer import pooled

_SUMMARY_UNITS = 512
_PART_VALUES = 200_000  # Of the mel frames.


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

    def build(self, bands: int, frozen_width: int = 0) -> "Crnn":
        return Crnn(self, bands, frozen_width)


class _GatedBlock(nn.Module):
    def __init__(
        self, before: int, after: int, pool: tuple[int, int], settings: CrnnSettings
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(before, after, 3, padding=1)
        self.norm = nn.BatchNorm2d(after, eps=0.001, momentum=settings.momentum)
        self.gate = nn.Conv2d(after, after, 1)
        self.pool, self.dropout, self.momentum = pool, settings.dropout, settings.momentum

    def forward(self, x: Tensor) -> Tensor:
        return self._gated(self.norm(self.conv(x)))

    def in_parts(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """The same in training, for a batch that is held as several parts.

        On a CPU the time goes into memory traffic. A few clips stay in the processor's cache, and
        computing the gate again for the gradient is quicker than storing five large tensors.
        """
        parts, norm = [self.conv(part) for part in parts], self.norm
        count = sum(part.numel() for part in parts) / norm.num_features
        rows = [part.permute(0, 2, 3, 1).flatten(0, 2).float() for part in parts]
        mean = torch.stack([own.sum(dim=0) for own in rows]).sum(dim=0) / count
        square = torch.stack([(own * own).sum(dim=0) for own in rows]).sum(dim=0) / count
        variance = (square - mean * mean).clamp(min=0)
        with torch.no_grad():
            norm.get_buffer("running_mean").lerp_(mean, self.momentum)
            norm.get_buffer("running_var").lerp_(variance * count / (count - 1), self.momentum)
        scale = norm.weight * (variance + norm.eps).rsqrt()
        shift = norm.bias - mean * scale

        def rest(part: Tensor) -> Tensor:
            return self._gated(torch.addcmul(shift[:, None, None], part, scale[:, None, None]))

        return [checkpoint(rest, part, use_reentrant=False) for part in parts]

    def _gated(self, x: Tensor) -> Tensor:
        x = self.gate(x) * x.sigmoid()
        if not (self.training and self.dropout):
            return nn.functional.avg_pool2d(x, self.pool)
        return nn.functional.avg_pool2d(x * kept(x, self.dropout), self.pool) / (1 - self.dropout)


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
        x = self._convolved(mel[:, None]).transpose(1, 2).flatten(2)
        if frozen is not None:
            both = [self._masked(x), self._masked(self._aligned(frozen, x.shape[1]))]
            x = self.fuse(self.dropout(torch.cat(both, dim=2)))
        return self.dropout(recur(self.gru, x))

    def _convolved(self, x: Tensor) -> Tensor:
        if not self.training or x.device.type != "cpu" or x.numel() <= _PART_VALUES:
            return self.blocks(x)
        parts = list(x.split(max(1, _PART_VALUES // x[0].numel())))
        for block in self.blocks:
            assert isinstance(block, _GatedBlock)
            parts = block.in_parts(parts) if block.training else list(map(block, parts))
        return torch.cat(parts)

    def shortened(self, frozen: Tensor, frames: int) -> Tensor:
        """The least of the frozen embeddings that gives the same result."""
        return frozen if self.fusion == "frame" else self._aligned(frozen, frames)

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
