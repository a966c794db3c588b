"""The backbones that are trained from nothing: the built-in one, and two baselines of DCASE."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from earmark.networks.pretrained import pooled

PART_VALUES = 1 << 18  # So many values of a gated block are worked on at a time.
_SUMMARY_UNITS = 512  # Of the GRU that sums up a frozen backbone's frames, in each direction.


# The built-in backbone: convolutions over time and frequency, then over time alone.
#
# It looks a few seconds each way and no further, so it takes windows of any length.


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
        """The number of mel frames in one output frame."""
        return math.prod(time for _, time, _ in self.layers)

    @property
    def near_reach(self) -> int:
        """The mel frames on either side that the layers see together."""
        reach, stride = 0, 1
        for index, (_, time, _) in enumerate(self.layers):
            reach, stride = reach + _kernel_size(index) // 2 * stride, stride * time
        return reach

    def build(self, bands: int) -> ConvNet:
        return ConvNet(self, bands)


class ConvNet(nn.Module):
    """Maps (batch, mel frames, bands) to (batch, frames, width)."""

    def __init__(self, settings: ConvNetSettings, bands: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        before = 1
        for index, (channels, time, frequency) in enumerate(settings.layers):
            size = _kernel_size(index)
            conv = _Conv(before, channels, size, (time, frequency), size // 2, bias=False)
            layers.append(_conv_block(conv))
            before, bands = channels, math.ceil(bands / frequency)
        self.spectral = nn.Sequential(*layers)
        width = settings.width
        self.collapse = _conv_block(_Conv(before, width, (1, bands), bias=False))
        # These stay 2-D, with one band, because that has the fast CPU kernels.
        self.temporal = nn.ModuleList(
            _conv_block(_Conv(width, width, (3, 1), padding=(d, 0), dilation=(d, 1), bias=False))
            for d in settings.dilations
        )
        self.temporal.extend(_Context(width, reaches) for reaches in settings.contexts)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, mel: Tensor) -> Tensor:
        return self.in_context(self.near(mel))

    def near(self, mel: Tensor) -> Tensor:
        """The first half, in which a frame sees about four others each way.

        It gives (batch, width, 1, frames).
        """
        return self.dropout(self.collapse(self.spectral(mel.transpose(1, 2).unsqueeze(1))))

    def in_context(self, x: Tensor) -> Tensor:
        for block in self.temporal:
            x = x + block(x)
        return self.dropout(x.squeeze(2).transpose(1, 2))


def _kernel_size(layer: int) -> int:
    return 3 if layer else 5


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
        self.mix = _conv_block(_Conv(width * (1 + len(reaches)), width, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(torch.cat([x, *(mean(x) for mean in self.means)], dim=1))


def _conv_block(conv: nn.Conv2d) -> nn.Module:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True))


# The DCASE 2017 baseline: a small perceptron over a few standardised frames.


@dataclass(frozen=True)
class MlpSettings:
    name: Literal["mlp"] = "mlp"
    reach: int = 2  # Frames on either side.
    width: int = 50
    dropout: float = 0.2
    stride: ClassVar[int] = 1

    def build(self, bands: int) -> Mlp:
        return Mlp(self, bands)


class Mlp(nn.Module):
    def __init__(self, settings: MlpSettings, bands: int) -> None:
        super().__init__()
        width, reach = settings.width, settings.reach
        self.layers = nn.Sequential(
            nn.BatchNorm1d(bands, momentum=None, affine=False),  # Statistics of all the training.
            nn.Conv1d(bands, width, 2 * reach + 1, padding=reach, padding_mode="replicate"),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
            nn.Conv1d(width, width, 1),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
        )

    def forward(self, mel: Tensor) -> Tensor:
        return self.layers(mel.transpose(1, 2)).transpose(1, 2)


# Random masks for training.


def random_spans(count: int, size: int, most: int, device: torch.device) -> Tensor:
    """Draw a mask of (count, size), with one run of 0 to `most` true values in each row."""
    width = torch.randint(min(most, size) + 1, (count, 1), device=device)
    first = (torch.rand(count, 1, device=device) * (size - width + 1)).long()
    place = torch.arange(size, device=device)
    return (first <= place) & (place < first + width)


def dropout_mask(shape: Sequence[int], dropout: float, device: torch.device) -> Tensor:
    """Draw 1 for each value that is kept. One draw serves four, as draws are slow on a CPU."""
    draws = torch.empty(math.prod(shape) // 4 + 1, dtype=torch.int64, device=device)
    values = draws.random_(-(2**63), None).view(torch.int16)[: math.prod(shape)]
    return (values >= round(dropout * 2**16) - 2**15).view(torch.uint8).view(*shape)


# The DCASE 2024 Task 4 baseline: gated convolutions, a frozen backbone's embeddings, a BiGRU.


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
    """A convolution, a batch norm, a gated linear unit, dropout and pooling."""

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
        self.blocks = nn.Sequential()
        for index, (before, after) in enumerate(pairwise((1, *settings.channels))):
            pool = (2, 2) if index < settings.time_pools else (1, 2)
            self.blocks.append(_GatedBlock(before, after, pool, settings))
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
        return self.dropout(_run_gru(self.gru, x))

    def shortened(self, frozen: Tensor, frames: int) -> Tensor:
        """Reduce the frozen embeddings as far as gives the same result, so that they cache well."""
        return frozen if self.fusion == "frame" else self._aligned(frozen, frames)

    def _dropped(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return x * dropout_mask(x.shape, self.dropout.p, x.device) / (1 - self.dropout.p)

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
        return self.shrink(_run_gru(self.summary, frozen)[:, -1:]).expand(-1, frames, -1)


# A gated block's batch norm, gate, dropout and pooling for training on a CPU, with its gradient.
#
# Autograd would keep six tensors as large as the convolution's output, and a step of the DCASE 2024
# baseline would need 7.7 GB in place of 2.7. This works through a few rows at a time, which stay in
# the processor's cache, and keeps only that output and a mask.


def gated_in_parts(
    x: Tensor, norm: nn.BatchNorm2d, gate: nn.Conv2d, dropout: float, pool: tuple[int, int]
) -> Tensor:
    weights = norm.weight, norm.bias, gate.weight.flatten(1), gate.bias
    return _Gate.apply(x.permute(0, 2, 3, 1).contiguous(), *weights, norm, dropout, pool).permute(
        0, 3, 1, 2
    )


def _parts(x: Tensor, shape: torch.Size, pool: tuple[int, int]) -> list[Tensor]:
    """What pools into `shape`, as a few frames by all their bands and channels.

    Arithmetic along so long a row is much quicker than along the channels alone.
    """
    step = pool[0] * max(1, PART_VALUES // (shape[2] * pool[1] * shape[3] * pool[0]))
    used = x[:, : shape[1] * pool[0], : shape[2] * pool[1]].flatten(2)
    return [part for clip in used for part in clip.split(step)]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, gamma, beta, weight, bias, norm, dropout, pool = arguments
        count, frames, bands, channels = x.shape
        size, everything = x.numel() // channels, _parts(x, x.shape, (1, 1))
        mean = x.view(count * frames, -1).sum(dim=0).view(-1, channels).sum(dim=0) / size
        centre = mean.repeat(bands)
        squares = torch.stack([(part - centre).square_().sum(dim=0) for part in everything])
        squares = squares.view(-1, channels).sum(dim=0)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(squares / max(1, size - 1), norm.momentum)
        inverse = (squares / size + norm.eps).rsqrt()

        shape = torch.Size((count, frames // pool[0], bands // pool[1], channels))
        width, pooled = shape[2] * pool[1], x.new_empty(shape)
        scale, shift = (v.repeat(width) for v in (gamma * inverse, beta - mean * gamma * inverse))
        parts = _parts(x, shape, pool)
        ctx.masks = [dropout_mask(part.shape, dropout, x.device) for part in parts]
        outs = pooled.flatten(0, 1).split([len(part) // pool[0] for part in parts])
        for part, mask, out in zip(parts, ctx.masks, outs, strict=True):
            z = torch.addcmul(shift, part, scale).view(-1, channels)
            gated = torch.addmm(bias, z, weight.T).mul_(z.sigmoid_()).mul_(mask.view(z.shape))
            image = gated.view(1, -1, width, channels).permute(0, 3, 1, 2)
            torch.div(
                nn.functional.avg_pool2d(image, pool)[0].permute(1, 2, 0), 1 - dropout, out=out
            )
        ctx.save_for_backward(x, weight, bias, mean, inverse, scale, shift)
        ctx.pool, ctx.share = pool, 1 / (pool[0] * pool[1] * (1 - dropout))
        return pooled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, inverse, scale, shift = ctx.saved_tensors
        pool, shape, channels = ctx.pool, gradients[0].shape, x.shape[3]
        of_x, centre = torch.empty_like(x), mean.repeat(shape[2] * pool[1])
        of_x[:, shape[1] * pool[0] :], of_x[:, :, shape[2] * pool[1] :] = 0, 0
        of_weight, sums = torch.zeros_like(weight), x.new_zeros(3, len(scale))
        parts, targets = _parts(x, shape, pool), _parts(of_x, shape, pool)
        sizes = [len(part) // pool[0] for part in parts]
        incoming = gradients[0].contiguous().flatten(0, 1).split(sizes)
        for part, mask, coming, target in zip(parts, ctx.masks, incoming, targets, strict=True):
            z = torch.addcmul(shift, part, scale).view(-1, channels)
            opening = z.sigmoid()
            of_linear = opening * mask.view(z.shape)
            spread = torch.cat([coming * ctx.share] * pool[1], dim=2)
            of_linear.view(len(coming), pool[0], -1).mul_(spread.view(len(coming), 1, -1))
            of_weight.addmm_(of_linear.T, z)
            of_z = torch.addmm(bias, z, weight.T).mul_(of_linear)
            of_z = of_z.addcmul_(of_z, opening, value=-1).addmm_(of_linear, weight).view(part.shape)
            torch.mul(of_z, scale, out=target)
            sums[0] += of_linear.view(part.shape).sum(dim=0)
            sums[1] += of_z.sum(dim=0)
            sums[2] += of_z.mul_(part - centre).sum(dim=0)
        of_bias, of_beta, along_x = sums.view(3, -1, channels).sum(dim=1)
        # Every value also moved the batch's mean and variance.
        each = scale[:channels] * channels / x.numel()
        slope = each * along_x * inverse**2
        slope, level = (v.repeat(x.shape[2]) for v in (slope, mean * slope - each * of_beta))
        of_x.flatten(2).addcmul_(x.flatten(2), slope, value=-1).add_(level)
        ctx.masks = None
        return of_x, along_x * inverse, of_beta, of_weight, of_bias, None, None, None


# A bidirectional GRU that exports as ONNX's own operator.
#
# PyTorch's exporter would first trace it frame by frame, which takes over a minute.


def _run_gru(gru: nn.GRU, x: Tensor) -> Tensor:
    """Run the GRU from (batch, frames, width) to (batch, frames, 2 * units)."""
    if not torch.compiler.is_compiling():
        return gru(x)[0]

    def weights(kind: str, layer: int) -> Tensor:
        both = torch.stack([getattr(gru, f"{kind}_l{layer}{way}") for way in ("", "_reverse")])
        reset, update, new = both.chunk(3, dim=1)  # ONNX has these in another order.
        return torch.cat([update, reset, new], dim=1)

    x = x.transpose(0, 1)
    for layer in range(gru.num_layers):
        bias = torch.cat([weights("bias_ih", layer), weights("bias_hh", layer)], dim=1)
        x = _gru_layer(x, weights("weight_ih", layer), weights("weight_hh", layer), bias)
        x = x.transpose(1, 2).flatten(2)
    return x.transpose(0, 1)


@torch.library.custom_op("earmark::gru_layer", mutates_args=())
def _gru_layer(x: Tensor, inputs: Tensor, hidden: Tensor, bias: Tensor) -> Tensor:
    raise NotImplementedError("This operator is only for exporting.")


@_gru_layer.register_fake
def _gru_layer_shape(x: Tensor, inputs: Tensor, hidden: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], 2, x.shape[1], hidden.shape[2])


def _gru_layer_in_onnx(x: Any, inputs: Any, hidden: Any, bias: Any) -> Any:
    from onnxscript import opset18

    options: Any = {"direction": "bidirectional", "linear_before_reset": 1}
    return opset18.GRU(x, inputs, hidden, bias, hidden_size=hidden.shape[2], **options)[0]


ONNX_TRANSLATIONS: dict[Any, Any] = {torch.ops.earmark.gru_layer.default: _gru_layer_in_onnx}
