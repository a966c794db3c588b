"""frame_mn (Schmid et al., 2025): MobileNetV3-Large with strides that keep 40 ms frames.

fmn10-tf (Morocutti et al., 2025) puts a small transformer with rotary positions on top.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from earmark.networks.transformer import Attention, Block, dot_product

# Kernel, inner channels, output channels, squeeze-excitation, and stride in frequency and time.
_BLOCKS = (
    (3, 16, 16, False, (1, 1)),
    (3, 64, 24, False, (2, 2)),
    (3, 72, 24, False, (2, 1)),
    (5, 72, 40, True, (1, 1)),
    (5, 120, 40, True, (1, 1)),
    (5, 120, 40, True, (2, 1)),
    (3, 240, 80, False, (1, 1)),
    (3, 200, 80, False, (2, 1)),
    (3, 184, 80, False, (1, 1)),
    (3, 184, 80, False, (1, 1)),
    (3, 480, 112, True, (2, 1)),
    (3, 672, 112, True, (1, 1)),
    (5, 672, 160, True, (1, 1)),
    (5, 960, 160, True, (1, 1)),
    (5, 960, 160, True, (2, 1)),
)
_RELU_BLOCKS = 6  # The rest use hard swish.
_HEADS = 8


def _rounded(channels: float) -> int:
    """To a multiple of 8, and never down by over a tenth."""
    near = max(8, int(channels + 4) // 8 * 8)
    return near + 8 * (near < 0.9 * channels)


@dataclass(frozen=True)
class MobileNetSettings:
    name: Literal["mobilenet"] = "mobilenet"
    scale: float = 1.0  # Of all channel counts.
    transformer_layers: int = 0
    transformer_width: int = 256
    stride: ClassVar[int] = 4

    @property
    def width(self) -> int:
        return self.transformer_width if self.transformer_layers else 6 * _rounded(160 * self.scale)

    def build(self, bands: int) -> MobileNet:
        return MobileNet(self)


class _HardSwish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * nn.functional.hardsigmoid(x)  # ONNX Runtime keeps its fast layout for this form.


def _unit(
    before: int,
    after: int,
    activation: type[nn.Module],
    kernel: int = 1,
    stride: tuple[int, int] = (1, 1),
) -> nn.Module:
    groups = before if kernel > 1 else 1
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after, eps=0.001, momentum=0.01), activation())


class _SqueezeExcitation(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(channels, _rounded(channels // 4), 1)
        self.fc2 = nn.Conv2d(_rounded(channels // 4), channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        mean = nn.functional.avg_pool2d(x, x.shape[2:])
        return x * self.fc2(self.fc1(mean).relu()).sigmoid()


class _InvertedResidual(nn.Module):
    def __init__(self, layers: list[nn.Module], residual: bool) -> None:
        super().__init__()
        self.block, self.residual = nn.Sequential(*layers), residual

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x) if self.residual else self.block(x)


class _RotaryGated(Attention):
    def __init__(self, width: int) -> None:
        super().__init__(width, _HEADS, qkv_bias=False, out_bias=False)
        self.gates = nn.Linear(width, _HEADS)

    def attend(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None
    ) -> Tensor:
        frames, size = q.shape[2:]
        index = torch.arange(size, device=x.device)
        angles = torch.arange(frames, device=x.device)[:, None] * 10_000 ** (index // 2 * -2 / size)
        # Each adjacent pair (a, b) turns by its angle. `quarter` makes it (-b, a).
        step = index - index[:, None]
        quarter = (step * (index // 2 == index[:, None] // 2)).float()

        def turned(y: Tensor) -> Tensor:
            return (y * angles.cos() + (y @ quarter) * angles.sin()).to(v.dtype)

        return (
            dot_product(turned(q), turned(k), v)
            * self.gates(x).sigmoid().transpose(1, 2)[..., None]
        )


class MobileNet(nn.Module):
    def __init__(self, settings: MobileNetSettings) -> None:
        super().__init__()
        before = _rounded(16 * settings.scale)
        stages = [_unit(1, before, _HardSwish, 3, (2, 2))]
        for index, (kernel, inner, after, excited, stride) in enumerate(_BLOCKS):
            inner, after = _rounded(inner * settings.scale), _rounded(after * settings.scale)
            activation = nn.ReLU if index < _RELU_BLOCKS else _HardSwish
            layers = [_unit(before, inner, activation)] if inner != before else []
            layers.append(_unit(inner, inner, activation, kernel, stride))
            layers += [_SqueezeExcitation(inner)] if excited else []
            layers.append(_unit(inner, after, nn.Identity))
            stages.append(_InvertedResidual(layers, stride == (1, 1) and before == after))
            before = after
        self.features = nn.Sequential(*stages, _unit(before, 6 * before, _HardSwish))
        self.narrow: nn.Module = nn.Identity()
        self.norm: nn.Module = nn.Identity()
        norm, width = partial(nn.RMSNorm, eps=1e-12), settings.width
        self.blocks = nn.Sequential(
            *(Block(_RotaryGated(width), norm) for _ in range(settings.transformer_layers))
        )
        if settings.transformer_layers:
            self.narrow, self.norm = nn.Linear(6 * before, width), norm(width)

    def forward(self, mel: Tensor) -> Tensor:
        x = self.features(mel.transpose(1, 2)[:, None]).mean(dim=2).transpose(1, 2)
        return self.norm(self.blocks(self.narrow(x)))
