"""torch's optimisers that need only the gradient, over a flat vector of weights.

Adam: Kingma and Ba, Adam: a method for stochastic optimization (ICLR, 2015). L-BFGS: Liu and Nocedal, Mathematical
Programming 45 (1989).
"""

from collections.abc import Callable

import torch
from torch import Tensor

_LINE_SEARCH_EVALUATIONS = 25  # torch's own limit for one search, which a lower max_eval would cut short


class GradientOptimiser:
    """One of torch's optimisers, which holds its own copy of the weights and is advanced step by step.

    `name` is "adam", "lbfgs" or "gd", which is plain gradient descent. `rate` is the learning rate, which L-BFGS
    ignores.
    """

    def __init__(self, name: str, weights: Tensor, rate: float) -> None:
        """Starts the optimiser from a copy of `weights`. L-BFGS is set to take one iteration for each `step`."""
        self._weights = weights.clone().requires_grad_()
        self._optimiser: torch.optim.Optimizer
        if name == "lbfgs":
            # Its default tolerances are absolute, and would stop it long before a small loss has converged.
            self._optimiser = torch.optim.LBFGS(
                [self._weights],
                max_iter=1,
                max_eval=_LINE_SEARCH_EVALUATIONS,
                tolerance_grad=0,
                tolerance_change=0,
                line_search_fn="strong_wolfe",
            )
        else:
            self._optimiser = (torch.optim.Adam if name == "adam" else torch.optim.SGD)([self._weights], lr=rate)

    def step(self, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """The weights after one more step."""

        def evaluate() -> Tensor:
            """Returns the loss at the current weights and stores its gradient, as torch's optimisers expect."""
            self._optimiser.zero_grad()
            value = loss(self._weights)
            value.backward()
            return value.detach()

        self._optimiser.step(evaluate)  # type: ignore[arg-type]
        return self._weights.detach().clone()
