"""An experiment's readings to first order in the unknowns, where the solution may have jumps that those move.

A reading within a smeared jump has a huge slope that belongs to the grid, and a value that no grid gets right. So it is
given no slope, and any value that the jump passes through. What it does tell is its side of the jump, for which the
jump's distance from it is followed to first order too.

A reading is a measured value. Values come from a fine grid. Slopes are differences on a coarse one, which costs less
and also shows the error of the values. A bracket is the unknowns with one constant or coefficient moved down and up.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.arrays import slices
from pdsl.numerics.gauss_newton import Flags
from pdsl.solvers.discretisation.fully_discrete import FullyDiscreteScheme
from pdsl.solvers.discretisation.parameter_derivatives import Bracket, Values, brackets, flattened
from pdsl.solvers.inverse.black_box import Solved, observed_expression, readings_of
from pdsl.solvers.inverse.forward_model import Unsolvable
from pdsl.solvers.inverse.jump_likelihood import SidedReadings
from pdsl.solvers.inverse.nearest_jumps import SMEAR, JumpFinder, Jumps
from pdsl.solvers.inverse.scheme_model import SchemeModel

Arrays = TypeVar("Arrays", Jumps, SidedReadings)

_SHARES = (0.03, 0.08, 0.2)  # of an unknown's size, to either end of its bracket
_INFLATED = 1.08  # times the slopes across a wider bracket: a standard error may be too small by no more
_DISAGREEMENT = 0.5  # of the steeper one-sided difference, beyond which that has crossed a jump
_BEYOND_NOISE = 4.0  # times the median residual, which is nearly three standard deviations
_MOST_SIDED = 100  # readings nearest to a jump. Those further off rule out nothing more.


@dataclass(frozen=True)
class FrontTangent:
    """The readings around `values`. `steps` has the reach of each unknown's bracket.

    `coarser` and `coarser_distances` are what the coarse grid makes of `fitted` and of the `sided` readings' distances.
    A reading `is_smooth` if no jump is smeared over it on either grid, and `is_clear` if none reaches it in a bracket.
    """

    values: Values
    steps: Floats
    fitted: Floats
    jacobian: Floats
    sided: SidedReadings
    coarser: Floats
    coarser_distances: Floats
    is_smooth: Flags
    is_clear: Flags

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The tangent of several experiments, with their readings end to end."""
        starts = np.cumsum([0, *(len(part.fitted) for part in parts)])
        sided = [replace(part.sided, rows=part.sided.rows + start) for part, start in zip(parts, starts)]
        names = ("fitted", "jacobian", "coarser", "coarser_distances", "is_smooth", "is_clear")
        arrays: dict[str, Any] = {name: np.concatenate([vars(own)[name] for own in parts]) for name in names}
        return replace(parts[0], sided=_concatenated(sided), **arrays)

    def reaches(self, values: Values, times: float = 1.0) -> bool:
        """Whether values lie within so many `times` the brackets. Within one, the tangent is as good as a solve."""
        return bool((np.abs(flattened(values) - flattened(self.values)) <= times * self.steps).all())

    def on_the_coarse_grid(self) -> Self:
        return replace(self, fitted=self.coarser, sided=replace(self.sided, distances=self.coarser_distances))

    def on_their_own_sides(self, readings: Floats) -> Self:
        """With each reading that fits the other side of its jump taken for being there, and so without a slope.

        Such a reading then moves the jump by its side alone, and is not mistaken for noise meanwhile.
        """
        sided = self.sided
        own, other = np.where(sided.distances > 0, [sided.after, sided.before], [sided.before, sided.after])
        is_astray = np.abs(readings[sided.rows] - other) < np.abs(readings[sided.rows] - own) / 2
        is_astray &= np.abs(own - other) > _BEYOND_NOISE * np.median(np.abs(readings - self.fitted))
        fitted, jacobian = self.fitted.copy(), self.jacobian.copy()
        fitted[sided.rows[is_astray]] = other[is_astray]
        jacobian[sided.rows[is_astray]] = 0.0
        return replace(self, fitted=fitted, jacobian=jacobian)


class TangentMaker:
    """Makes the tangents of one experiment, on a `fine` grid and a `coarse` one."""

    def __init__(self, model: SchemeModel, fine: FullyDiscreteScheme, coarse: FullyDiscreteScheme) -> None:
        self.model = model
        self.fine = fine
        self.coarse = coarse
        self.ratio = fine.refinement / coarse.refinement
        self._experiment = model.experiment
        self._shares: dict[str, float] = {}  # of each unknown's bracket, as the first tangent has chosen them
        self.finders = [JumpFinder(own.points, len(own.rows)) for own in self._experiment.observed]

    def at(self, values: Values) -> FrontTangent:
        """The tangent at these values. Raises Unsolvable."""
        experiment = self._experiment
        fine, coarse = (self.model.solved_on(scheme, values) for scheme in (self.fine, self.coarse))
        found = [
            finder.nearest(observed_expression(experiment, fine.statement, index), fine, coarse, self.ratio)
            for index, finder in enumerate(self.finders)
        ]
        own_places = np.concatenate([finder.own_places(own) for finder, own in zip(self.finders, found)])
        jumps = _concatenated(found)
        distances = (own_places - jumps.places) / jumps.widths
        differences = _CoarseDifferences(self, values, coarse, found)
        coarser, coarser_places = differences.centre
        coarser_distances = (own_places - coarser_places) / jumps.widths
        # A comparison with NaN is false, so a reading that has no jump counts as smooth and clear.
        clearance = np.fmin(np.abs(distances), np.abs(coarser_distances)) - SMEAR * self.ratio
        is_smooth = ~(clearance < 0)
        self._shares = self._shares or {name: differences.share_past_ripples(name, is_smooth) for name in values}
        unknowns = experiment.statement.unknowns
        ends = [bracket for name, share in self._shares.items() for bracket in brackets(unknowns[name], values, share)]
        steps = np.array([bracket.width / 2 for bracket in ends])
        jacobian, shifts = np.stack([differences.across(bracket) for bracket in ends], axis=-1)
        slopes = -shifts / jumps.widths[:, None]
        reach = np.abs(slopes) @ steps
        is_clear = ~(clearance < reach)
        fitted = readings_of(experiment, [fine])
        is_within = np.abs(distances) < SMEAR
        before = np.where(distances <= -SMEAR, fitted, jumps.before)
        after = np.where(distances >= SMEAR, fitted, jumps.after)
        for own, part in zip(experiment.observed, slices(len(own.rows) for own in experiment.observed)):
            fitted[part] = _across_smears(own.values, fitted[part], is_within[part], before[part], after[part])
        moving = np.flatnonzero((reach > 0) & np.isfinite(coarser_distances))
        rows = moving[np.argsort((np.abs(distances) / (reach + SMEAR))[moving])[:_MOST_SIDED]]
        return FrontTangent(
            values=values,
            steps=steps,
            fitted=fitted,
            jacobian=jacobian * is_smooth[:, None],
            sided=SidedReadings(rows, distances[rows], slopes[rows], before[rows], after[rows], ~is_clear[rows]),
            coarser=np.where(is_smooth, coarser, fitted),
            coarser_distances=coarser_distances[rows],
            is_smooth=is_smooth,
            is_clear=is_clear,
        )


class _CoarseDifferences:
    """The coarse grid's solves around one set of values, and their differences.

    Of each solve it keeps, as (2, readings), the value at each reading and the place of that reading's jump.
    """

    def __init__(self, maker: TangentMaker, values: Values, centre: Solved, jumps: Sequence[Jumps]) -> None:
        self._maker = maker
        self._values = values
        self._jumps = jumps
        self._unknowns = maker.model.experiment.statement.unknowns
        self._known: dict[bytes, Floats] = {}
        self.centre = self._observed(centre)

    def _observed(self, solved: Solved) -> Floats:
        experiment = self._maker.model.experiment
        places = [
            finder.followed(observed_expression(experiment, solved.statement, index), solved, jumps).places
            for index, (finder, jumps) in enumerate(zip(self._maker.finders, self._jumps))
        ]
        return np.array([readings_of(experiment, [solved]), np.concatenate(places)])

    def across(self, bracket: Bracket) -> Floats:
        """The slopes across a bracket. An end is passed over if it has no room or no solution."""
        quotients = []
        failure = Unsolvable("an unknown has no room in its range")
        for end in (bracket.below, bracket.above):
            step = float((flattened(end) - flattened(self._values)).sum())
            if abs(step) < bracket.width / 4:
                continue
            try:
                if (key := flattened(end).tobytes()) not in self._known:
                    self._known[key] = self._observed(self._maker.model.solved_on(self._maker.coarse, end))
                quotients.append((self._known[key] - self.centre) / step)
            except Unsolvable as reason:
                failure = reason
        if not quotients:
            raise failure
        return _limited(quotients[0], quotients[-1])

    def share_past_ripples(self, name: str, is_smooth: Flags) -> float:
        """The narrowest bracket of an unknown whose slopes at the smooth readings a wider one finds no smaller.

        A front that moves by less than a cell shows the slopes of the grid's ripples, which would pass for information.
        """
        unknown = self._unknowns[name]
        if unknown.of:  # a function has too many coefficients to try
            return _SHARES[0]
        slopes = (self.across(next(brackets(unknown, self._values, share)))[0, is_smooth] for share in _SHARES)
        with suppress(Unsolvable):
            for share, (narrower, wider) in zip(_SHARES, pairwise(slopes)):
                if np.linalg.norm(narrower) <= _INFLATED * np.linalg.norm(wider):
                    return share
            return _SHARES[-1]
        return _SHARES[0]


def _across_smears(readings: Floats, fitted: Floats, is_within: Flags, before: Floats, after: Floats) -> Floats:
    """One column's fitted values, with those within a smeared jump moved to where it comes nearest to their readings.

    A reading that differs from an end of its jump only by noise gets that end, or the noise would be underestimated.
    """
    nearer = np.where(np.abs(readings - before) < np.abs(readings - after), before, after)
    is_noise = np.abs(readings - nearer) < _BEYOND_NOISE * np.median(np.abs(readings - fitted))
    passed = readings.clip(np.minimum(before, after), np.maximum(before, after))
    return np.where(is_within, np.where(is_noise, nearer, passed), fitted)


def _concatenated(parts: Sequence[Arrays]) -> Arrays:
    """One dataclass of arrays from several, end to end."""
    return replace(parts[0], **{name: np.concatenate([vars(own)[name] for own in parts]) for name in vars(parts[0])})


def _limited(backward: Floats, forward: Floats) -> Floats:
    """The mean of two one-sided differences, or the gentler where they disagree or one is missing."""
    sizes = np.nan_to_num(np.abs([backward, forward]), nan=np.inf)
    gentler = np.nan_to_num(np.where(sizes[0] < sizes[1], backward, forward))
    agree = np.abs(forward - backward) <= _DISAGREEMENT * sizes.max(axis=0)
    return np.where(agree, (backward + forward) / 2, gentler)
