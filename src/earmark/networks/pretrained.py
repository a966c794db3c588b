"""The backbones of the published AudioSet models: ATST-F, BEATs and MobileNetV3.

They are written anew from the papers. `detection.conversion` gives them their authors' weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

# The attention block of ATST-F, BEATs and fmn10-tf. They differ in norms and positions.


class Attention(nn.Module):
    """Subclasses change `attend`, which gets the input and (batch, heads, frames, size) tensors."""

    def __init__(self, width: int, heads: int, *, qkv_bias: bool, out_bias: bool = True) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, qkv_bias)
        self.out = nn.Linear(width, width, out_bias)

    def forward(self, x: Tensor, positions: Tensor | None) -> Tensor:
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2)
        )
        return self.out(self.attend(x, q, k, v, positions).transpose(1, 2).flatten(2))

    def attend(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None
    ) -> Tensor:
        return dot_product(q, k, v)


def dot_product(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    if not torch.compiler.is_compiling():
        return nn.functional.scaled_dot_product_attention(q, k, v, bias)
    # The exporter's own version adds passes over the whole matrix to guard against full masks.
    weights = (q * q.shape[3] ** -0.5) @ k.transpose(2, 3)
    return (weights if bias is None else weights + bias).softmax(dim=3) @ v


class Block(nn.Module):
    """Norms come before each branch, or with a `residual_scale`, after it (DeepNorm)."""

    def __init__(
        self, attention: Attention, norm: Callable[[int], nn.Module], residual_scale: float = 0.0
    ) -> None:
        super().__init__()
        width = attention.out.out_features
        self.attention, self.residual_scale = attention, residual_scale
        self.norm1, self.norm2 = norm(width), norm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        if self.residual_scale:
            x = self.norm1(x * self.residual_scale + self.attention(x, positions))
            return self.norm2(x * self.residual_scale + self._feed_forward(x))
        x = x + self.attention(self.norm1(x), positions)
        return x + self._feed_forward(self.norm2(x))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.down(nn.functional.gelu(self.up(x)))


def pooled(x: Tensor, frames: int) -> Tensor:
    """Pool (batch, any frames, width) to `frames` by adaptive means, in a way that ONNX has."""
    count = x.shape[1]
    source = torch.arange(count, device=x.device)
    target = torch.arange(frames, device=x.device)[:, None]
    inside = ((source + 1) * frames > target * count) & (source * frames < (target + 1) * count)
    weights = inside.float()
    return (weights / weights.sum(dim=1, keepdim=True)) @ x


# ATST-F (Li, Shao and Li, 2024): a transformer over patches of all bands and four frames.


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
        mel = mel[:, : frames * self.stride]
        patches = mel.unflatten(1, (frames, -1)).transpose(2, 3).flatten(2)
        return self.norm(self.blocks(self.patches(patches) + self.positions[:, 1 : 1 + frames]))


# BEATs (Chen et al., 2023): a transformer over square patches, with a gated relative bias.


_BEATS_PATCH = 16
_BEATS_BUCKETS = 320  # Distances between tokens fall into so many kinds, each with its own bias.
_BEATS_FURTHEST = 800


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
    """Attention with a bias for each distance, which the query scales."""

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
        self.patches = nn.Conv2d(1, 512, _BEATS_PATCH, _BEATS_PATCH, bias=False)
        self.patch_norm = nn.LayerNorm(512)
        self.widen = nn.Linear(512, width)
        self.positions = nn.Conv1d(width, width, 128, padding=64, groups=16)
        self.norm = nn.LayerNorm(width)
        self.bias = nn.Embedding(_BEATS_BUCKETS, settings.heads)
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
    """Give each pair of tokens a bucket: by exact distance when near, by its logarithm when far."""
    exact = _BEATS_BUCKETS // 4
    by_distance = list(range(min(count, exact)))
    for distance in range(exact, count):
        steps = int(exact * math.log(distance / exact, _BEATS_FURTHEST / exact))
        by_distance.append(min(exact + steps, 2 * exact - 1))
    token = torch.arange(count, device=device)
    ahead = token - token[:, None]
    buckets = torch.tensor(by_distance, device=device)[ahead.abs()]
    return torch.where(ahead > 0, buckets + 2 * exact, buckets)


# frame_mn (Schmid et al., 2025): MobileNetV3-Large with strides that keep 40 ms frames.
#
# fmn10-tf (Morocutti et al., 2025) puts a small transformer with rotary positions on top.


# Kernel, inner channels, output channels, squeeze-excitation, and stride in frequency and time.
_MOBILENET_BLOCKS = (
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
_ROTARY_HEADS = 8


def _round_channels(channels: float) -> int:
    """Round to a multiple of 8, but never down by over a tenth."""
    near = max(8, int(channels + 4) // 8 * 8)
    return near + 8 if near < 0.9 * channels else near


@dataclass(frozen=True)
class MobileNetSettings:
    name: Literal["mobilenet"] = "mobilenet"
    scale: float = 1.0  # Of all channel counts.
    transformer_layers: int = 0
    transformer_width: int = 256
    stride: ClassVar[int] = 4

    @property
    def width(self) -> int:
        return (
            self.transformer_width
            if self.transformer_layers
            else 6 * _round_channels(160 * self.scale)
        )

    def build(self, bands: int) -> MobileNet:
        return MobileNet(self)


class _HardSwish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * nn.functional.hardsigmoid(x)  # ONNX Runtime keeps its fast layout for this form.


def _conv_block(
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
        self.fc1 = nn.Conv2d(channels, _round_channels(channels // 4), 1)
        self.fc2 = nn.Conv2d(_round_channels(channels // 4), channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc2(self.fc1(_channel_means(x)).relu()).sigmoid()


def _channel_means(x: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return x.mean((2, 3), keepdim=True)
    # Only this operator is quick in ONNX Runtime whatever the number of channels.
    shape = (*x.shape[:2], 1, 1)
    return torch.onnx.ops.symbolic("GlobalAveragePool", (x,), dtype=x.dtype, shape=shape)


class _InvertedResidual(nn.Module):
    def __init__(self, layers: list[nn.Module], residual: bool) -> None:
        super().__init__()
        self.block, self.residual = nn.Sequential(*layers), residual

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x) if self.residual else self.block(x)


class _RotaryGated(Attention):
    """Attention with rotary positions, and a gate on each head."""

    def __init__(self, width: int) -> None:
        super().__init__(width, _ROTARY_HEADS, qkv_bias=False, out_bias=False)
        self.gates = nn.Linear(width, _ROTARY_HEADS)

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

        attended = dot_product(turned(q), turned(k), v)
        return attended * self.gates(x).sigmoid().transpose(1, 2)[..., None]


class MobileNet(nn.Module):
    def __init__(self, settings: MobileNetSettings) -> None:
        super().__init__()
        before = _round_channels(16 * settings.scale)
        stages = [_conv_block(1, before, _HardSwish, 3, (2, 2))]
        for index, (kernel, inner, after, excited, stride) in enumerate(_MOBILENET_BLOCKS):
            inner, after = (
                _round_channels(inner * settings.scale),
                _round_channels(after * settings.scale),
            )
            activation = nn.ReLU if index < _RELU_BLOCKS else _HardSwish
            layers = [_conv_block(before, inner, activation)] if inner != before else []
            layers.append(_conv_block(inner, inner, activation, kernel, stride))
            if excited:
                layers.append(_SqueezeExcitation(inner))
            layers.append(_conv_block(inner, after, nn.Identity))
            stages.append(_InvertedResidual(layers, stride == (1, 1) and before == after))
            before = after
        self.features = nn.Sequential(*stages, _conv_block(before, 6 * before, _HardSwish))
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
