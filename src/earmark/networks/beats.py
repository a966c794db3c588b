"""BEATs (Chen et al., 2023): a transformer over square patches, with a gated relative bias."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from earmark.networks.transformer import Attention, Block, dot_product, pooled

PATCH = 16
BUCKETS = 320
FURTHEST = 800


@dataclass(frozen=True)
class BeatsSettings:
    name: Literal["beats"] = "beats"
    width: int = 768
    layers: int = 12
    heads: int = 12
    # Its tokens are 62 times by 8 bands. The published systems pool them as though all were time,
    # so the true resolution is 160 ms. None leaves the tokens as they are.
    frames: int | None = 250
    stride: ClassVar[int] = 4

    def build(self, bands: int) -> Beats:
        return Beats(self)


class _GatedBias(Attention):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, qkv_bias=True)
        self.gates = nn.Linear(width // heads, 8)
        self.gate_scale = nn.Parameter(torch.ones(1, heads, 1, 1))

    def attend(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None
    ) -> Tensor:
        assert positions is not None
        a, b = self.gates(q).unflatten(3, (2, 4)).sum(dim=4).sigmoid().chunk(2, dim=3)
        return dot_product(q, k, v, ((a * (b * self.gate_scale - 1) + 2) * positions).to(q.dtype))


class Beats(nn.Module):
    def __init__(self, settings: BeatsSettings) -> None:
        super().__init__()
        width, self.frames = settings.width, settings.frames
        self.patches = nn.Conv2d(1, 512, PATCH, PATCH, bias=False)
        self.patch_norm = nn.LayerNorm(512)
        self.widen = nn.Linear(512, width)
        self.positions = nn.Conv1d(width, width, 128, padding=64, groups=16)
        self.norm = nn.LayerNorm(width)
        self.bias = nn.Embedding(BUCKETS, settings.heads)
        scale = (2 * settings.layers) ** 0.25
        self.blocks = nn.ModuleList(
            Block(_GatedBias(width, settings.heads), nn.LayerNorm, scale)
            for _ in range(settings.layers)
        )

    def forward(self, mel: Tensor) -> Tensor:
        x = self.widen(self.patch_norm(self.patches(mel[:, None]).flatten(2).transpose(1, 2)))
        positions = nn.functional.gelu(self.positions(x.transpose(1, 2))[..., :-1])
        x = self.norm(x + positions.transpose(1, 2))
        bias = self.bias(_buckets(x.shape[1], x.device)).permute(2, 0, 1).contiguous()
        for block in self.blocks:
            x = block(x, bias)
        return x if self.frames is None else pooled(x, self.frames)


def _buckets(count: int, device: torch.device) -> Tensor:
    """For each pair of tokens: exact when they are near, and logarithmic when they are far."""
    exact = BUCKETS // 4
    steps = (exact * math.log(max(d, 1) / exact, FURTHEST / exact) for d in range(count))
    by_distance = [
        d if d < exact else min(exact + int(s), 2 * exact - 1) for d, s in enumerate(steps)
    ]
    token = torch.arange(count, device=device)
    ahead = token - token[:, None]
    return torch.tensor(by_distance, device=device)[ahead.abs()] + (ahead > 0) * (2 * exact)
