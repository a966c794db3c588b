"""The attention block of ATST-F, BEATs and fmn10-tf. They differ in norms and positions."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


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
    """Adaptive mean pooling of (batch, any frames, width), as a product that ONNX can express."""
    count = x.shape[1]
    source, target = (
        torch.arange(count, device=x.device),
        torch.arange(frames, device=x.device)[:, None],
    )
    inside = ((source + 1) * frames > target * count) & (source * frames < (target + 1) * count)
    weights = inside.float()
    return (weights / weights.sum(dim=1, keepdim=True)) @ x
