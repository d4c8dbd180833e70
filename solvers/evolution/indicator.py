"""The error indicator of a tensor-product basis: what a slightly thinner one would lose of a state, by cell.

A thinner basis has fewer knots, and a cell lies between two knots. A cell's loss is the mean square that a field loses
there when it is projected on that basis. A field is known + factor * network: `space.reading(...).terms[0]` has that
factor and the network's outputs. `shares` are quadrature weights that sum to one. A moment is the weights at one time,
and `allowed` is the absolute RMS error allowed in each field.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.evolution.normal_equations import NormalEquations
from pdsl.compiler.evolution.sampled import StateBatch
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable
from pdsl.numerics.kronecker import sums_along
from pdsl.solvers.evolution.architectures import AdaptiveBasis

_THINNER = 0.8  # the density of the basis that a state is tried on, which warns before the real one falls short
_FEWER_CELLS = 1.5  # at least, so that rounding up leaves a small basis thinner too
_COARSER_CUTOFF = 3  # times the real one, so that the weakest directions are tested as well
_NARROWING = 0.65  # of a marked cell: enough for growth to be rare, since each needs a refit
_MARKED = 0.05  # of the worst cell's loss, from which a cell and its neighbours are narrowed
_DECADES = 4  # of time, among which the error that diffusion soon removes is shared


class TruncationIndicator:
    """Tells where a basis is about to fall short, and proposes a finer one."""

    def __init__(self, architecture: AdaptiveBasis, system: NormalEquations) -> None:
        """Builds the thinner basis along each axis of each field. `architecture` has the present knots, and `system`
        the networks on them, with their quadrature points.
        """
        self._architecture = architecture
        self._system = system
        # For each field and axis: the roots of the quadrature weights, and the thinner basis, orthonormal under them.
        self._bases: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        space = system.space
        for axis, (spacing, rule) in enumerate(zip(architecture.spacings, space.rules)):
            thinner = spacing.scaled(min(_THINNER, 1 - _FEWER_CELLS / len(spacing.gaps)))
            basis = thinner.basis(rule, _COARSER_CUTOFF * architecture.cutoff, space.first_weights)
            outputs = basis.outputs(space.tensor(rule.points))
            for name in (name for name in space.networks if space.everywhere(name)[axis] is None):
                factor = space.reading(JetVariable(name)).terms[0][0]
                roots = sums_along(system.shares[name] * factor.square(), axis).sqrt()
                self._bases[name, axis] = roots, torch.linalg.qr(roots[:, None] * outputs)[0]

    def grown(self, moment: StateBatch, allowed: Mapping[str, float], age: float) -> AdaptiveBasis | None:
        """A basis that would do better, or None if this one will do. `age` is the time since the data jumped."""
        old = self._architecture
        factors: dict[int, Floats] = {}
        for name, axis in self._bases:
            losses = self._losses(name, axis, moment.weights) / allowed[name] ** 2
            # A loss spreads far beyond its cause, so it lasts as long as a ripple in the worst cell does.
            gap = old.spacings[axis].gaps[losses.argmax()]
            if losses.sum() > 1 and losses.sum() * self._lasting(name, axis, gap, moment, age) > 1:
                marked = np.convolve(losses > _MARKED * losses.max(), np.ones(3), "same") > 0
                factors[axis] = np.where(marked, _NARROWING, factors.get(axis, 1.0))
        if not factors:
            return None
        spacings = list(old.spacings)
        for axis, own in factors.items():
            spacings[axis] = spacings[axis].narrowed(own, old.cutoff)
        return replace(old, spacings=tuple(spacings))

    def _losses(self, name: str, axis: int, weights: Tensor) -> Floats:
        """The mean square of a field that each cell of an axis would lose in the projection onto the thinner basis."""
        space = self._system.space
        spacing = self._architecture.spacings[axis]
        factor, _, outputs = space.reading(JetVariable(name)).terms[0]
        roots, basis = self._bases[name, axis]
        values = outputs.values(weights[:, space.columns[name]]).movedim(axis + 1, -1) * roots
        lost = factor * ((values - values @ basis @ basis.T) / roots).movedim(-1, axis + 1)
        squares = sums_along(self._system.shares[name] * lost.square(), axis).cpu().numpy()
        return np.bincount(spacing.cells_of(space.rules[axis].points), squares, len(spacing.gaps)).astype(float)

    def _lasting(self, name: str, axis: int, gap: float, moment: StateBatch, age: float) -> float:
        """The share of the run for which an error as fine as `gap` counts: diffusion may wipe it out at once.

        The result weights a loss, so that the basis does not grow for an error that is soon gone.
        """
        form = self._architecture.form
        slopes = self._system.equations[name].partials(moment)
        mass = slopes.get(JetVariable(name, (TIME,)))
        rate = 0.0  # the least at which second and fourth derivatives damp a ripple of that width
        for order, sign in ((2, -1), (4, 1)):
            slope = slopes.get(JetVariable(name, (form.axes[axis],) * order))
            if mass is not None and slope is not None:
                rate += float((sign * slope / mass).nan_to_num().min()) * (np.pi / gap) ** order
        return min(1.0, _DECADES * (age + 1 / rate) / form.statement.length(TIME)) if rate > 0 else 1.0
