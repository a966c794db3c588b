"""ATST-F (Li, Shao and Li, 2024): a transformer over patches of all bands and four frames."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from earmark.networks.transformer import Attention, Block


@dataclass(frozen=True)
class AtstSettings:
    name: Literal["atst"] = "atst"
    width: int = 768
    layers: int = 12
    heads: int = 12
    frames: int = 250  # The most that it has positions for.
    stride: ClassVar[int] = 4

    def build(self, bands: int) -> Atst:
        return Atst(self, bands)


class Atst(nn.Module):
    def __init__(self, settings: AtstSettings, bands: int) -> None:
        super().__init__()
        width, norm = settings.width, partial(nn.LayerNorm, eps=1e-6)
        self.stride = settings.stride
        self.patches = nn.Linear(bands * self.stride, width)
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + settings.frames, width))
        self.blocks = nn.Sequential(
            *(
                Block(Attention(width, settings.heads, qkv_bias=False), norm)
                for _ in range(settings.layers)
            )
        )
        self.norm = norm(width)

    def forward(self, mel: Tensor) -> Tensor:
        frames = mel.shape[1] // self.stride
        patches = (
            mel[:, : frames * self.stride].unflatten(1, (frames, -1)).transpose(2, 3).flatten(2)
        )
        return self.norm(self.blocks(self.patches(patches) + self.positions[:, 1 : 1 + frames]))
