"""Brings the saved tensors of a `convlstm` from an earlier version up to date, so that it answers as it did.

Its convolutions get zero weights for the channels that came later. Its inverse network gets an output that gives the
local estimate no share, and a kriging that changes nothing. Its forecasts keep the trend as their baseline.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from pdsl.solvers.identifiers.guided import GuidedInverse
from pdsl.solvers.identifiers.kriging import NO_PRIOR
from pdsl.solvers.identifiers.layers import SpatialConvolution
from pdsl.solvers.identifiers.learner import Learner

_NEVER = -100.0  # a logit whose share is zero to rounding


def migrated_weights(learner: Learner, saved: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """The saved state of the learner, in today's shapes."""
    if not isinstance(learner, GuidedInverse):
        return saved
    later = ("mean_run", "kriging", "persistence")
    lacking = tuple(part for part in later if not any(key.startswith(part) for key in saved))
    weights = {
        key: torch.full_like(value, NO_PRIOR if key.endswith("nugget") else 0)
        for key, value in learner.state_dict().items()
        if key.startswith(lacking)
    }
    if not weights:
        return saved
    weights |= {key: widened(learner, key, value) for key, value in saved.items()}
    bias = "inverse_network.last.bias"
    weights[bias][len(saved[bias]) :] = _NEVER
    return weights


def widened(learner: Learner, key: str, saved: Tensor) -> Tensor:
    """A tensor like the learner's own of that name, with zeros for any channels that it lacks."""
    owner, _, name = key.rpartition(".")
    layer = learner.get_submodule(owner)
    if not (isinstance(layer, SpatialConvolution) and saved.ndim):
        return saved
    outputs = len(layer.bias) - len(saved)
    if name == "bias":
        return functional.pad(saved, (0, outputs))
    taps = layer.size[0] * layer.size[1]
    inputs = (layer.weight.shape[1] - saved.shape[1]) // taps
    return functional.pad(saved.reshape(len(saved), taps, -1), (0, inputs, 0, 0, 0, outputs)).flatten(1)
