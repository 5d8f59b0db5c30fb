"""Muon (Jordan et al. 2024): SGD with momentum, whose update of each matrix is made orthogonal.

torch.optim.Muon takes one matrix at a time, and for a small head its launches last longer than the whole backward pass.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # the authors' coefficients
_ADAM_RMS = 0.2  # the updates are scaled to this, so that AdamW's rate and weight decay fit (Liu et al. 2025)


class Muon(torch.optim.Optimizer):
    """Updates all matrices of one shape together."""

    def __init__(self, matrices: list[Tensor], weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for each in matrices:
            by_shape[each.shape].append(each)
        super().__init__([{"params": each} for each in by_shape.values()], {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, rate = group["params"], group["lr"]
            gradients = torch.stack([each.grad for each in matrices])
            if not (state := self.state[matrices[0]]):
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 1 - _MOMENTUM)
            updates = _orthogonal(gradients.lerp_(momentum, _MOMENTUM))
            torch._foreach_mul_(matrices, 1 - rate * group["weight_decay"])
            torch._foreach_add_(matrices, updates.unbind(), alpha=-rate * _ADAM_RMS * max(matrices[0].shape) ** 0.5)


def _orthogonal(matrices: Tensor) -> Tensor:
    """A stack of matrices with all singular values brought near 1. The result is written over it."""
    wide = matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices
    x = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if x.is_cuda else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    wide.copy_(x)
    return matrices
