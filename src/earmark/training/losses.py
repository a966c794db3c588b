"""The loss, over what a source knows and nothing else."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def frame_loss(logits: Tensor, targets: Tensor, known: Tensor, positive: float) -> Tensor:
    """Cross-entropy in which an active frame counts `positive` times as much as an idle one."""
    weight = known * (1 + (positive - 1) * targets)
    return binary_cross_entropy_with_logits(logits, targets, weight=weight)


def clip_loss(logits: Tensor, targets: Tensor, known: Tensor) -> Tensor:
    """Each label's frames are pooled by a softmax of their own logits, a smooth maximum."""
    pooled = (logits * logits.detach().softmax(dim=1)).sum(dim=1)
    return binary_cross_entropy_with_logits(pooled, targets, weight=known.amin(dim=1))
