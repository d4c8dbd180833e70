"""Tells where a lattice is about to fall short, by what a slightly thinner one would lose of the state."""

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

_THINNER = 0.8  # the density of the lattice that a state is tried on
_NARROWING = 0.65
_MARKED = 0.05  # of the worst cell's loss
_DECADES = 4  # of time, among which the error that diffusion soon removes is shared


class TruncationIndicator:
    def __init__(self, layout: AdaptiveBasis, system: NormalEquations) -> None:
        self._layout, self._system, space = layout, system, system.space
        self._bases: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        for axis, (spacing, rule) in enumerate(zip(layout.spacings, space.rules)):
            thinner = spacing.scaled(min(_THINNER, 1 - 1.5 / len(spacing.gaps)))
            outputs = thinner.branch(rule, 3 * layout.cutoff, space.first_weights).outputs(space.tensor(rule.points))
            for name in (name for name in space.networks if space.everywhere(name)[axis] is None):
                factor = space.reading(JetVariable(name)).terms[0][0]
                roots = sums_along(system.shares[name] * factor.square(), axis).sqrt()
                self._bases[name, axis] = roots, torch.linalg.qr(roots[:, None] * outputs)[0]

    def grown(self, moment: StateBatch, allowed: Mapping[str, float], age: float) -> AdaptiveBasis | None:
        """A lattice that would do better, or None if this one will do. `age` is the time since the data jumped."""
        factors: dict[int, Floats] = {}
        for name, axis in self._bases:
            losses = self._losses(name, axis, moment.weights) / allowed[name] ** 2
            gaps = self._layout.spacings[axis].gaps
            # A loss spreads far beyond its cause, so it lasts as long as a ripple in the worst cell does.
            if losses.sum() > 1 and losses.sum() * self._lasting(name, axis, gaps[losses.argmax()], moment, age) > 1:
                marked = np.convolve(losses > _MARKED * losses.max(), np.ones(3), "same") > 0
                factors[axis] = np.where(marked, _NARROWING, factors.get(axis, 1.0))
        spacings = (
            old.narrowed(factors[i], self._layout.cutoff) if i in factors else old
            for i, old in enumerate(self._layout.spacings)
        )
        return replace(self._layout, spacings=tuple(spacings)) if factors else None

    def _losses(self, name: str, axis: int, weights: Tensor) -> Floats:
        """The mean square that each cell of an axis would lose."""
        space, spacing = self._system.space, self._layout.spacings[axis]
        factor, _, outputs = space.reading(JetVariable(name)).terms[0]
        roots, basis = self._bases[name, axis]
        values = outputs.values(weights[:, space.columns[name]]).movedim(axis + 1, -1) * roots
        lost = factor * ((values - values @ basis @ basis.T) / roots).movedim(-1, axis + 1)
        squares = sums_along(self._system.shares[name] * lost.square(), axis).cpu().numpy()
        return np.bincount(spacing.cells_of(space.rules[axis].points), squares, len(spacing.gaps)).astype(float)

    def _lasting(self, name: str, axis: int, gap: float, moment: StateBatch, age: float) -> float:
        """The share of the run for which an error as fine as `gap` counts: diffusion may wipe it out at once."""
        form, slopes, rate = self._layout.form, self._system.equations[name].partials(moment), 0.0
        mass = slopes.get(JetVariable(name, (TIME,)))
        for order, sign in ((2, -1), (4, 1)):
            if mass is not None and (slope := slopes.get(JetVariable(name, (form.axes[axis],) * order))) is not None:
                rate += float((sign * slope / mass).nan_to_num().min()) * (np.pi / gap) ** order
        return min(1.0, _DECADES * (age + 1 / rate) / form.statement.length(TIME)) if rate > 0 else 1.0
