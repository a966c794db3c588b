"""The built-in backbone: convolutions over time and frequency, then over time alone.

It looks a few seconds each way and no further, so it takes windows of any length.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class ConvNetSettings:
    name: Literal["convnet"] = "convnet"
    # For each layer: channels, stride in time, stride in frequency.
    layers: tuple[tuple[int, int, int], ...] = (
        (32, 2, 2),
        (48, 2, 2),
        (48, 1, 1),
        (96, 1, 2),
        (128, 1, 2),
    )
    width: int = 192
    dilations: tuple[int, ...] = (1, 2, 4)
    # For each block: the frames on either side that its running means cover.
    contexts: tuple[tuple[int, ...], ...] = ((8, 32), (8, 32))
    dropout: float = 0.1

    @property
    def stride(self) -> int:
        """Mel frames in one output frame."""
        return math.prod(time for _, time, _ in self.layers)

    def build(self, bands: int) -> ConvNet:
        return ConvNet(self, bands)


class ConvNet(nn.Module):
    """(batch, mel frames, bands) to (batch, frames, width)."""

    def __init__(self, settings: ConvNetSettings, bands: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        before = 1
        for channels, time, frequency in settings.layers:
            size = 5 if before == 1 else 3
            conv = _Conv(before, channels, size, (time, frequency), size // 2, bias=False)
            layers.append(_unit(conv))
            before, bands = channels, math.ceil(bands / frequency)
        self.spectral = nn.Sequential(*layers)
        width = settings.width
        self.collapse = _unit(_Conv(before, width, (1, bands), bias=False))
        # These stay 2-D, with one band, because that has the fast CPU kernels.
        self.temporal = nn.ModuleList(
            _unit(_Conv(width, width, (3, 1), padding=(d, 0), dilation=(d, 1), bias=False))
            for d in settings.dilations
        )
        self.temporal.extend(_Context(width, reaches) for reaches in settings.contexts)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, mel: Tensor) -> Tensor:
        x = self.dropout(self.collapse(self.spectral(mel.transpose(1, 2)[:, None])))
        for block in self.temporal:
            x = x + block(x)
        return self.dropout(x.flatten(2).transpose(1, 2))


class _Conv(nn.Conv2d):
    """Declared and stored with time first, but run with time last, which is a fifth quicker."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.transpose(2, 3).clone(memory_format=torch.channels_last)
        turned = self.stride[::-1], self.padding[::-1], self.dilation[::-1]
        return nn.functional.conv2d(x, weight, None, *turned)  # type: ignore[arg-type]


class _Context(nn.Module):
    """Shows each frame the means of its surroundings, which tell textures apart."""

    def __init__(self, width: int, reaches: tuple[int, ...]) -> None:
        super().__init__()
        self.means = nn.ModuleList(
            nn.AvgPool2d((1, 2 * reach + 1), 1, (0, reach), count_include_pad=False)
            for reach in reaches
        )
        self.mix = _unit(_Conv(width * (1 + len(reaches)), width, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(torch.cat([x, *(mean(x) for mean in self.means)], dim=1))


def _unit(conv: nn.Conv2d) -> nn.Module:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True))
