"""Random masks for training."""

import torch
from torch import Tensor


def random_spans(count: int, size: int, most: int, device: torch.device) -> Tensor:
    """(count, size), with one run of 0 to `most` in each row."""
    width = torch.randint(min(most, size) + 1, (count, 1), device=device)
    first = (torch.rand(count, 1, device=device) * (size - width + 1)).long()
    place = torch.arange(size, device=device)
    return (first <= place) & (place < first + width)


def kept(images: Tensor, dropout: float) -> Tensor:
    """A dropout mask, channels last. A draw serves four values, as draws are slow on a CPU."""
    count, channels, height, width = images.shape
    draws = torch.empty(images.numel() // 4 + 1, dtype=torch.int64, device=images.device)
    values = draws.random_(-(2**63), None).view(torch.int16)[: images.numel()]
    mask = (values >= round(dropout * 2**16) - 2**15).to(images.dtype)
    return mask.view(count, height, width, channels).permute(0, 3, 1, 2)
