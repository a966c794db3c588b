"""Muon (Jordan et al., 2024): momentum whose update is orthogonalised, for hidden matrices.

PyTorch's own needs release 2.9, takes no convolution kernels and computes in bfloat16, which is
slow on most CPUs.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.AdamW):
    """Muon for the groups marked "hidden" and AdamW for the rest, with updates of a like size."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group, weight in ((g, w) for g in self.param_groups for w in g["params"]):
            if not group["hidden"] or weight.grad is None:
                continue
            state = self.state[weight]
            if not state:  # AdamW restores no state that lacks a step.
                state.update(step=torch.tensor(0.0), velocity=torch.zeros_like(weight))
            velocity = state["velocity"].mul_(MOMENTUM).add_(weight.grad)
            update = _orthogonalised(weight.grad.add(velocity, alpha=MOMENTUM).flatten(1))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            size = 0.2 * max(update.shape) ** 0.5
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * size)
            weight.grad = None  # So AdamW passes it by.
        super().step()
        return loss


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    a, b, c = _QUINTIC
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
