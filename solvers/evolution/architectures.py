"""The two kinds of network: a lattice that grows where the fields outrun it, and dense ones of a given size."""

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

_FIRST_CELLS = {1: 16, 2: 8, 3: 4}
_DENSE_POINTS = {1: 256, 2: 64, 3: 16}
_MOST_WEIGHTS = 40_000
_MOST_CELLS = 1000


@dataclass(frozen=True)
class AdaptiveBasis:
    """A lattice. `cutoff` is the relative error that its branches need not get below."""

    damping: ClassVar[float] = 1e-14
    form: EvolutionForm
    spacings: tuple[KnotVector, ...]
    cutoff: float

    @classmethod
    def first(cls, form: EvolutionForm, aim: float) -> Self:
        cells, cutoff = _FIRST_CELLS[len(form.axes)], _cutoff(aim)
        return cls(form, tuple(KnotVector.first(form.statement, name, cells, cutoff) for name in form.axes), cutoff)

    def finer(self, aim: float) -> Self:
        density = 1 + 0.3 / len(self.spacings)
        return replace(self, spacings=tuple(item.scaled(density) for item in self.spacings), cutoff=_cutoff(aim))

    def saved(self) -> Work:
        return {"knots": [spacing.knots for spacing in self.spacings], "cutoff": self.cutoff}

    def restored(self, saved: Work) -> Self:
        spacings = tuple(replace(spacing, knots=knots) for spacing, knots in zip(self.spacings, saved["knots"]))
        return replace(self, spacings=spacings, cutoff=saved["cutoff"])

    def space(self, trials: Mapping[str, Ansatz], task: Task) -> NetworkSpace:
        if max(len(spacing.gaps) for spacing in self.spacings) > _MOST_CELLS:
            raise Stalled(f"The network would need over {_MOST_CELLS} units along an axis. Use method 'fd'.")
        like, rules = torch.zeros((), dtype=torch.float64, device=task.device), [item.rule() for item in self.spacings]
        branches = [item.branch(rule, self.cutoff, like) for item, rule in zip(self.spacings, rules)]
        networks = {}
        for name, own in self.form.statement.fields.items():
            chosen = tuple(branch for axis, branch in zip(self.form.axes, branches) if axis in own)
            networks[name] = TensorProductNetwork(
                chosen, like.new_zeros(prod(branch.mixing.shape[1] for branch in chosen))
            )
        if (count := sum(len(network.weights) for network in networks.values())) > _MOST_WEIGHTS:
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
        """With more points, and another start."""
        return replace(self, points=self._count + 8)

    def saved(self) -> Work:
        return {"points": self.points}

    def restored(self, saved: Work) -> Self:
        return replace(self, points=saved["points"])

    def space(self, trials: Mapping[str, Ansatz], task: Task) -> NetworkSpace:
        statement, axes = self.form.statement, self.form.axes
        inputs = Inputs(tuple(statement.domain[c] for c in axes), tuple(c in statement.periodic for c in axes))
        random = np.random.default_rng([task.seed, self._count])
        networks = {name: Perceptron.drawn(inputs, self.layers, "tanh", 1.0, random, task.device) for name in trials}
        edges = [
            np.union1d(np.linspace(*statement.domain[c], ceil(self._count / 8) + 1), breaks(statement)[c]) for c in axes
        ]
        return NetworkSpace(self.form, trials, networks, [PanelRule(part, 8) for part in edges])

    @property
    def _count(self) -> int:
        return self.points or _DENSE_POINTS[len(self.form.axes)]


def _cutoff(aim: float) -> float:
    return float(np.clip(0.03 * aim, 1e-11, 1e-4))
