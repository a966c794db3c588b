"""The losses, over what each example knows and nothing else.

Each is a mean over the examples that know anything. Their unknown cells count as zeros.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def _mean(losses: Tensor, weights: Tensor) -> Tensor:
    used = weights.flatten(1).any(dim=1).sum().clamp(min=1)
    return (losses * weights).sum() / (used * losses[0].numel())


def frame_loss(logits: Tensor, targets: Tensor, known: Tensor, positive: float) -> Tensor:
    """Cross-entropy in which an active frame counts `positive` times as much as an idle one."""
    weight = logits.new_tensor(positive)
    each = binary_cross_entropy_with_logits(logits, targets, reduction="none", pos_weight=weight)
    return _mean(each, known)


def clip_loss(logits: Tensor, targets: Tensor, known: Tensor) -> Tensor:
    return _mean(binary_cross_entropy_with_logits(logits, targets, reduction="none"), known)


def consistency_loss(student: Tensor, teacher: Tensor, known: Tensor) -> Tensor:
    """The squared difference of probabilities, from logits."""
    return _mean((student.sigmoid() - teacher.sigmoid()) ** 2, known)


def pooled_logits(logits: Tensor, pooling: str, power: float) -> Tensor:
    """Pooling without attention: (batch, frames, labels) to (batch, labels)."""
    if pooling == "peak":
        return (logits * logits.detach().softmax(dim=1)).sum(dim=1)
    log_on, log_off = (torch.nn.functional.logsigmoid(x) for x in (logits, -logits))
    # With weights w = p^power, the odds of sum(w p) / sum(w) are sum(w p) / sum(w (1 - p)).
    log_weights = power * log_on
    return (log_weights + log_on).logsumexp(dim=1) - (log_weights + log_off).logsumexp(dim=1)
