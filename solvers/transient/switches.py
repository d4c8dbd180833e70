"""Keeps steps from striding across the switches that one value of the solution sets off.

They are located on each step's interpolating polynomial, as in Shampine, Gladwell and Brankin, ACM Trans. Math. Softw.
17 (1991), so that a level which crosses and returns within one step is seen too.

A switch is a jump or a kink in the equations, and its level is the expression whose sign selects the branch. A ramp is
a steep linear stand-in for a jump. A share is a fraction of the step. A step's nodes are its start and its stages, and
a `Point` holds the states and the times at those, as one batch.
"""

from functools import lru_cache

import numpy as np
from numpy.polynomial import legendre
from sympy import Expr

from pdsl.compiler.enclosure.subterms import subterms
from pdsl.compiler.plan import Plan
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.calculus import dependence
from pdsl.language.symbols import If, jet_variables
from pdsl.numerics.polynomials import Nodes, basis, to_legendre
from pdsl.solvers.discretisation.interface import Discretisation

_STRIDE = 2.0  # widths of a ramp, that a step which meets one of its ends may cover
_APPROACH = 0.95  # of the way to a ramp, which is estimated along a chord
_LEAST_SHARE = 1e-3  # of a step, since the estimate is poor when the step was far too long
_ROUNDING = 1e-13  # of the most that a level has been
_RESOLVED = 0.01  # of a level's range: with larger highest terms, the roots of its polynomial tell nothing
_AT_THE_START = 1e-5  # of a step: a kink so early in it causes an error of about the square of this
_PAST_THE_KINK = 1.1  # times its estimated place, so that the stages of the shorter step lie on both sides of it
_SHORT_OF_THE_KINK = 1 - _AT_THE_START / 10  # times its place, so that the next step finds it at its very start


class Ramps:
    """The ramps that stand in for jumps. The height on each is 0 where it starts and 1 where it ends."""

    def __init__(self, system: Discretisation) -> None:
        self._sampler = system.sampler(system.plan.ramps, pointwise=False)

    def on_a_ramp(self, point: Point) -> bool:
        """Whether any switch is between its two branches, as a block that sticks is."""
        return any(((heights > 0) & (heights < 1)).any() for heights in self._sampler.values(point))

    def sides(self, point: Point) -> np.ndarray:
        """As (ramps, batch): 0 where a state is below the ramp, 1 where it is on it, and 2 where it is above."""
        return np.digitize([np.ravel(heights) for heights in self._sampler.values(point)], [0, 1], right=True)

    def moved(self, before: Point, after: Point) -> float:
        """The largest change of height on any ramp between two points, by which a step's iteration is judged."""
        pairs = zip(self._sampler.values(before), self._sampler.values(after))
        return max(float(np.abs(first.clip(0, 1) - second.clip(0, 1)).max()) for first, second in pairs)

    def share(self, nodes: Point, places: Floats) -> float:
        """The share of a step that may be taken, so that it does not stride over an end of a ramp.

        `nodes` are the step's start and its stages, and `places` their shares of it.
        """
        share = 1.0
        for heights in map(np.ravel, self._sampler.values(nodes)):
            sides = np.digitize(heights, [0, 1], right=True)
            if (sides != sides[0]).any() and np.ptp(heights) > _STRIDE:
                after = int(np.argmax(sides != sides[0]))
                edge = sides[0] - (sides[after] < sides[0])
                within = (edge - heights[after - 1]) / (heights[after] - heights[after - 1])
                meeting = places[after - 1] + within * (places[after] - places[after - 1])
                share = min(share, max(_APPROACH * meeting, 1 / np.ptp(heights), _LEAST_SHARE))
        return float(share)


class SwitchLocator:
    """Finds a switch that one value of the solution sets off and resets between two nodes of a step.

    The level is interpolated through the nodes, and its extremes are the roots of that polynomial's derivative.
    """

    def __init__(self, system: Discretisation, nodes: Nodes) -> None:
        """Compiles the levels of the discrete equations `system`. `nodes` are a step's, on [-1, 1]."""
        levels = switch_levels(system.plan)
        self._sampler = system.sampler(levels, pointwise=False) if levels else None
        self._nodes = nodes
        self._sizes: dict[int, float] = {}  # the most that each level has been

    def __bool__(self) -> bool:
        return self._sampler is not None

    def _levels(self, point: Point) -> list[Floats]:
        """Each level at the nodes of a step."""
        return [np.ravel(values) for values in self._sampler.values(point)] if self._sampler else []

    def share(self, point: Point) -> float:
        """The share of the step at which a level that crosses zero and returns between two nodes is furthest across.

        It is one if no level does. A step that is retried with that length ends where its nodes see the switch.
        """
        share = 1.0
        for index, levels in enumerate(self._levels(point)):
            if not np.isfinite(levels).all():
                continue
            self._sizes[index] = size = max(self._sizes.get(index, 0.0), np.abs(levels).max())
            series = to_legendre(self._nodes) @ levels
            if abs(series[0]) >= np.abs(series[1:]).sum():  # no Legendre polynomial exceeds one
                continue
            roots = legendre.legroots(legendre.legder(series))
            turns = roots.real[(roots.imag == 0) & (np.abs(roots) < 1)]
            extremes = legendre.legval(turns, series)
            after = np.searchsorted(self._nodes, turns)
            unseen = (extremes * levels[after - 1] < 0) & (extremes * levels[after] < 0)
            if (chosen := unseen & (np.abs(extremes) > _ROUNDING * size)).any():
                # The polynomial through a level that is not smooth may cross where the level does not.
                real = self._level_at(point, index, turns[chosen]) * extremes[chosen] > 0
                share = min(share, ((turns[chosen][real] + 1) / 2).min(initial=1.0))
        return float(share)

    def until_an_unseen_kink(self, point: Point) -> float:
        """The share of the step that ends just past a switch between its start and its first stage, or one.

        All stages lie beyond such a switch, so they show no error. The level is interpolated along its chord.
        """
        share = 1.0
        gap = (self._nodes[1] + 1) / 2
        for index, levels in enumerate(self._levels(point)):
            start, first = levels[:2]
            if start * first < 0 and abs(start) > _ROUNDING * self._sizes.get(index, 0.0):
                place = gap * start / (start - first)
                if place > _AT_THE_START:
                    share = min(share, _PAST_THE_KINK * place)
        return float(share)

    def until_a_kink(self, point: Point) -> float:
        """The share of the step that ends just short of the first switch which its nodes show, or one."""
        share = 1.0
        for index, levels in enumerate(self._levels(point)):
            crosses = np.isfinite(levels).all() and levels.min() < 0 < levels.max()
            if crosses and np.ptp(levels) > _ROUNDING / _AT_THE_START * self._sizes.get(index, 0.0):
                series = to_legendre(self._nodes) @ levels
                if np.abs(series[-2:]).max() > _RESOLVED * np.ptp(levels):
                    continue
                places = (legendre.legroots(series) + 1) / 2
                places = places.real[(places.imag == 0) & (places.real > _AT_THE_START) & (places.real < 1)]
                share = min(share, (places * _SHORT_OF_THE_KINK).min(initial=1.0))
        return float(share)

    def _level_at(self, point: Point, index: int, places: Floats) -> Floats:
        """One level at these places of a step, given on [-1, 1], from the interpolated states."""
        weights = basis(self._nodes, places)
        return self._levels(Point([weights @ state for state in point.states], weights @ point.time))[index]


@lru_cache(maxsize=8)
def switch_levels(plan: Plan) -> list[Expr]:
    """The expressions whose signs decide the jumps and kinks that depend on the solution, and not on the place."""
    found = [level for height in plan.ramps for level in (height, height - 1)]
    for field in plan.fields.values():
        for level in (part.term.args[0] for part in subterms(field.residual) if isinstance(part.term, If)):
            if jet_variables(level) and not dependence(level, plan.grid, plan.statement.fields):
                found.append(level)
    return list(dict.fromkeys(found))
