"""Muon: Nesterov momentum whose matrices are made nearly orthogonal before each step.

See Jordan et al., Muon: An Optimizer for Hidden Layers in Neural Networks (2024), and for the weight decay and the size
of a step, Liu et al., Muon is Scalable for LLM Training (arXiv:2502.16982, 2025).
torch's own works in bfloat16, which is many times slower on processors that lack it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95  # as published
_DECAY = 0.03  # of the weights, times the rate: steps of one size would let them grow without bound
_QUINTIC = (3.4445, -4.7750, 2.0315)  # the published polynomial, which is steepest at zero
_NEWTON_SCHULZ_STEPS = 5  # enough for singular values down to a few thousandths
_ADAM_STEP_SIZE = 0.2  # the RMS of a typical step of Adam, so that one rate serves both


def orthogonalised(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which take the singular values to between 0.6 and 1.3."""
    tall = len(matrix) > matrix.shape[1]
    result = (matrix.T if tall else matrix) / (matrix.norm() + 1e-20)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.T
        result = result.addmm(gram.addmm(gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2]), result, beta=_QUINTIC[0])
    return result.T if tall else result


class Muon(torch.optim.Optimizer):
    """The optimiser, for weight matrices only. `rate` is the learning rate."""

    def __init__(self, matrices: Iterable[Tensor], rate: Tensor) -> None:
        super().__init__(matrices, {"lr": rate})

    def step(self, closure: Any = None) -> Any:
        """Decays each matrix, and moves it along its orthogonalised Nesterov momentum. `closure` is not used."""
        (group,) = self.param_groups
        kept = 1 - group["lr"] * _DECAY
        with torch.no_grad():
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"]
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                change = orthogonalised(weight.grad.lerp(momentum, _MOMENTUM))
                weight.mul_(kept).addcmul_(change, group["lr"], value=-_ADAM_STEP_SIZE * max(weight.shape) ** 0.5)
