"""A CRNN block's batch norm, gate, dropout and pooling for training on a CPU, with its gradient.

There the time goes into memory traffic: autograd would write and keep six tensors as large as the
convolution's output. This works through a few rows at a time, which stay in the processor's cache,
and keeps only that output and a mask.
"""

from typing import Any

import torch
from torch import Tensor, nn

from earmark.networks.masks import kept

PART_VALUES = 1 << 18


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
        ctx.masks = [kept(part.shape, dropout, x.device) for part in parts]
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
