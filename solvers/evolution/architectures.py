"""The two kinds of network: a tensor-product basis that grows with the fields, and dense ones of a given size.

A unit is one Gaussian along an axis, centred on a knot, and a cell lies between two knots. A panel is an interval of
the composite Gauss rule. A run is one integration over all of time, and its aim is the relative error that it allows.
`trials` has each field's ansatz, the formula around its network that builds in boundary values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import ClassVar, Self

import numpy as np
import torch

from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.evolution.ansatz import Ansatz
from pdsl.compiler.evolution.form import EvolutionForm
from pdsl.compiler.evolution.quadrature import PanelRule
from pdsl.compiler.evolution.space import NetworkSpace
from pdsl.fields.perceptron import Inputs, Perceptron
from pdsl.fields.tensor_product import TensorProductNetwork
from pdsl.results.work import Work
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.evolution.knots import KnotVector
from pdsl.solvers.evolution.shifted_solver import ROUNDING_DAMPING

# Along each axis, by the number of axes, so that a first run is cheap in any dimension.
_FIRST_CELLS = {1: 16, 2: 8, 3: 4}
_DENSE_POINTS = {1: 256, 2: 64, 3: 16}
_NODES_IN_A_PANEL = 8  # for a dense network
# Beyond these a run takes many minutes, and finite differences are the better choice.
_MOST_WEIGHTS = 40_000
_MOST_CELLS = 1000
_REFINEMENT = 0.3  # the share of weights that a finer basis adds, which lowers a smooth field's error many times
_CUTOFF_SHARE = 0.03  # of a run's aim, so that what a basis leaves out does not count
_CUTOFFS = (1e-11, 1e-4)  # below, the orthonormal basis is rounding; above, it is too coarse to guide its own growth


@dataclass(frozen=True)
class AdaptiveBasis:
    """Tensor-product networks with units at given knots. `cutoff` is the relative error they need not get below."""

    damping: ClassVar[float] = ROUNDING_DAMPING
    form: EvolutionForm
    spacings: tuple[KnotVector, ...]
    cutoff: float

    @classmethod
    def first(cls, form: EvolutionForm, aim: float) -> Self:
        """The coarse basis from which a run that aims for this relative error starts."""
        cells = _FIRST_CELLS[len(form.axes)]
        cutoff = _cutoff(aim)
        return cls(form, tuple(KnotVector.first(form.statement, name, cells, cutoff) for name in form.axes), cutoff)

    def finer(self, aim: float) -> Self:
        """The basis with more knots everywhere, for a run with that aim."""
        density = 1 + _REFINEMENT / len(self.spacings)
        return replace(self, spacings=tuple(item.scaled(density) for item in self.spacings), cutoff=_cutoff(aim))

    def saved(self) -> Work:
        return {"knots": [spacing.knots for spacing in self.spacings], "cutoff": self.cutoff}

    def restored(self, saved: Work) -> Self:
        """The basis with the knots along each axis, and the cutoff, that `saved` returned."""
        spacings = tuple(replace(spacing, knots=knots) for spacing, knots in zip(self.spacings, saved["knots"]))
        return replace(self, spacings=spacings, cutoff=saved["cutoff"])

    def space(self, trials: Mapping[str, Ansatz], task: Task) -> NetworkSpace:
        """A network for each field, with zero weights. Raises Stalled if they would be too large."""
        if max(len(spacing.gaps) for spacing in self.spacings) > _MOST_CELLS:
            raise Stalled(f"The network would need over {_MOST_CELLS} units along an axis. Use method 'fd'.")
        like = torch.zeros((), dtype=torch.float64, device=task.device)
        rules = [spacing.rule() for spacing in self.spacings]
        bases = [spacing.basis(rule, self.cutoff, like) for spacing, rule in zip(self.spacings, rules)]
        networks = {}
        for name, own in self.form.statement.fields.items():
            chosen = tuple(basis for axis, basis in zip(self.form.axes, bases) if axis in own)
            weights = like.new_zeros(prod(basis.mixing.shape[1] for basis in chosen))
            networks[name] = TensorProductNetwork(chosen, weights)
        count = sum(len(network.weights) for network in networks.values())
        if count > _MOST_WEIGHTS:
            raise Stalled(f"The network would need {count} weights, and the most is {_MOST_WEIGHTS}. Use method 'fd'.")
        return NetworkSpace(self.form, trials, networks, rules)


@dataclass(frozen=True)
class DenseArchitecture:
    """A tanh network for each field. Its Jacobian is nearly singular, so its steps need real damping."""

    damping: ClassVar[float] = 1e-8
    form: EvolutionForm
    layers: Sequence[int]
    points: int | None

    def finer(self, aim: float) -> Self:
        """The same layers with one more panel of points along each axis, which also gives them other first weights."""
        return replace(self, points=self._count + _NODES_IN_A_PANEL)

    def saved(self) -> Work:
        return {"points": self.points}

    def restored(self, saved: Work) -> Self:
        return replace(self, points=saved["points"])

    def space(self, trials: Mapping[str, Ansatz], task: Task) -> NetworkSpace:
        """A network for each field, with random weights, on even panels that also end where the data break."""
        statement = self.form.statement
        axes = self.form.axes
        inputs = Inputs(tuple(statement.domain[c] for c in axes), tuple(c in statement.periodic for c in axes))
        random = np.random.default_rng([task.seed, self._count])
        networks = {name: Perceptron.drawn(inputs, self.layers, "tanh", 1.0, random, task.device) for name in trials}
        panels = ceil(self._count / _NODES_IN_A_PANEL)
        edges = [np.union1d(np.linspace(*statement.domain[c], panels + 1), breaks(statement)[c]) for c in axes]
        return NetworkSpace(self.form, trials, networks, [PanelRule(part, _NODES_IN_A_PANEL) for part in edges])

    @property
    def _count(self) -> int:
        """The number of quadrature points along each axis."""
        return self.points or _DENSE_POINTS[len(self.form.axes)]


Architecture = AdaptiveBasis | DenseArchitecture


def _cutoff(aim: float) -> float:
    """The relative strength below which a basis drops directions, in a run with that aim."""
    return float(np.clip(_CUTOFF_SHARE * aim, *_CUTOFFS))
