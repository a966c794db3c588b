"""Random masks for training."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def random_spans(count: int, size: int, most: int, device: torch.device) -> Tensor:
    """(count, size), with one run of 0 to `most` in each row."""
    width = torch.randint(min(most, size) + 1, (count, 1), device=device)
    first = (torch.rand(count, 1, device=device) * (size - width + 1)).long()
    place = torch.arange(size, device=device)
    return (first <= place) & (place < first + width)


def kept(shape: Sequence[int], dropout: float, device: torch.device) -> Tensor:
    """A dropout mask of bytes. A draw serves four values, as draws are slow on a CPU."""
    draws = torch.empty(math.prod(shape) // 4 + 1, dtype=torch.int64, device=device)
    values = draws.random_(-(2**63), None).view(torch.int16)[: math.prod(shape)]
    return (values >= round(dropout * 2**16) - 2**15).view(torch.uint8).view(*shape)
