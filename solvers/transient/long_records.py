"""Marches linear equations with constant coefficients through long records of data, hundreds of steps at a time.

Each reading of a table is a break, at which steps must end. With thousands of breaks, a march of single steps spends
its time on their overhead. The steps here are the same Radau IIA steps, solved together by `CondensedSteps`. They
are graded alike after every break, so they have only a few widths.

An interval lies between two breaks, a share is a fraction of it, and a block is the intervals that are solved together.
A step's `values` are the states at its start and its stages. Errors are one at the tolerance.
"""

from dataclasses import dataclass

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.characteristic_exponents import exponents_in_a_step
from pdsl.solvers.discretisation.interface import Discretisation, Flags
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linearisation import Linearisation
from pdsl.solvers.transient.clock import with_stops
from pdsl.solvers.transient.condensed_steps import LARGEST_SHARED, CondensedSteps, is_condensed
from pdsl.solvers.transient.error_control import ErrorControl, truncation_errors
from pdsl.solvers.transient.given_steps import RadauSteps
from pdsl.solvers.transient.growth import SIGNIFICANT

_LONG_RECORD = 40  # breaks, from which the inverses cost less than the single steps that they spare
_LEAST_TARGET = 1e-9  # a solve by an explicit inverse is not iterated on, and may err by a hundredth of this
_BLOCK_VALUES = 400_000  # of all stages of a block: enough to spread the overhead, and few enough for the cache
_MOST_TURN = 3.0  # radians of a lasting oscillation in an interval, which the stages of one step still show
_LOCAL_EXCESS = 5.0  # the error that any one step may have, where the block's root mean square is within one
_LEAST_REACH = 0.01  # of a block's own movement, which stands in for that so far. More would loosen a first block.
_FIRST_CUT = 0.25  # of a step that starts at a break, where the solution is like a fractional power of time
_MOST_ROUNDS = 12  # of cuts, which reach a ten-millionth of an interval


@dataclass(frozen=True)
class SolvedBlock:
    """Steps that end on a break, with `values` as (steps, nodes, unknowns). They count unless they ask for a mesh."""

    edges: Floats
    values: Floats
    finer: Discretisation | None


class LongRecord:
    """Solves blocks of a march, for as long as that suits the problem. `breaks` include the march's two ends."""

    def __init__(self, level: Level, breaks: Floats, stops: Floats) -> None:
        """`stops` are all the times at which steps must end."""
        march = level.plan.march
        assert march
        self._level = level
        self._breaks = breaks
        self._stops = stops
        is_plain = march.depth == 1 and march.end > march.start and not level.plan.statement.kinds
        self.is_usable = is_plain and len(breaks) > _LONG_RECORD and level.target >= _LEAST_TARGET
        self._shares = np.zeros(1)  # at which the steps of a typical interval start
        self._jacobian: Linearisation | None = None

    def block(self, system: Discretisation, control: ErrorControl, time: float, state: Floats) -> SolvedBlock | None:
        """The next block from a break, to the tolerances of `control`. None leaves the rest to single steps."""
        self.is_usable = self.is_usable and self._suits(system, time, state)
        if not self.is_usable:
            return None
        rest = self._breaks[-1] - time
        first = int(np.searchsorted(self._breaks, time))
        count = _BLOCK_VALUES // (system.size * self._level.stages * len(self._shares))
        breaks = self._breaks[first : first + 1 + max(count, 1)]
        graded = np.append(breaks[:-1, None] + np.diff(breaks)[:, None] * self._shares, breaks[-1])
        edges = with_stops(graded, self._stops[(self._stops > breaks[0]) & (self._stops < breaks[-1])])
        for _ in range(_MOST_ROUNDS):
            steps = RadauSteps(edges, self._level.stages, depth=1)
            starts_at_a_break = np.isin(edges[:-1], breaks)
            if (values := self._solved(system, steps, state, starts_at_a_break)) is None:
                break
            # A field that has been at rest so far would otherwise be allowed no error.
            usual = control.in_a_step(system, state, rest, increments=_LEAST_REACH * (values[:, -1] - state))
            allowed = control.amplified(system, state[None], time, rest, usual)
            is_cut = _too_long(system, steps, values, breaks, allowed)
            if not is_cut.any():
                self._shares = _typical_shares(edges, breaks)
                control.observe_reach(system, values[:, -1])
                return SolvedBlock(edges, values, self._finer_mesh(system, control, steps, values))
            cuts = edges[:-1] + steps.widths * np.where(starts_at_a_break, _FIRST_CUT, 0.5)
            edges = np.union1d(edges, cuts[is_cut])
        self.is_usable = False
        return None

    def _finer_mesh(
        self, system: Discretisation, control: ErrorControl, steps: RadauSteps, values: Floats
    ) -> Discretisation | None:
        """The mesh that the block's states ask for in the mean square over time, if that is another."""
        if not (self._level.adaptive and self._level.plan.grid):
            return None
        weighted = values[:, -1] * np.sqrt(steps.widths / steps.widths.mean())[:, None]
        return system.refined(system.indicators(weighted, control.in_a_cell(1.0)))

    def _suits(self, system: Discretisation, time: float, state: Floats) -> bool:
        """Whether the equations are small, linear and constant, with no mode that grows or that a step could miss."""
        if self._jacobian and self._jacobian.system is system:
            return True
        if not system.has_constant_jacobian or system.size > LARGEST_SHARED:
            return False
        if system.has_nonlocal or system.has_pressure:
            return False
        self._jacobian = system.linearise(Point([state[None], 0 * state[None]], np.array([time])))
        longest = np.diff(self._breaks).max()
        try:
            exponents = exponents_in_a_step(self._jacobian.dense()[0], longest)
        except np.linalg.LinAlgError:
            return False
        grows = exponents.real * np.ptp(self._breaks) / longest > SIGNIFICANT
        rings = exponents.imag > np.maximum(-exponents.real, _MOST_TURN)
        return not (grows | rings).any()

    def _solved(self, system: Discretisation, steps: RadauSteps, state: Floats, at_a_break: Flags) -> Floats | None:
        """The steps' values, from this state. None if they have too many widths, or the data are not well behaved."""
        assert self._jacobian
        if not is_condensed(system, steps):
            return None
        self._level.task.tick(f"{len(steps):,} steps from {steps.edges[0]:.4g}, {system.size:,} unknowns")
        # The path is found as a change from rest at the first state, so that a large level costs no digits.
        times = steps.times.ravel()
        rest = np.broadcast_to(state, (len(times), system.size))
        forcing = system.residual(Point([rest, np.zeros(rest.shape)], times))
        try:
            linear_steps = CondensedSteps(self._jacobian, steps, slice(None))
        except np.linalg.LinAlgError:
            return None
        path = linear_steps.tangent(forcing.reshape(len(steps), steps.stages, -1, 1), np.zeros((1, system.size, 1)))
        increments = path[:, :-1, :, 0]
        values = np.repeat(state + path[:, -1:, :, 0], steps.stages + 1, axis=1)
        values[:, 1:] += increments
        # Constraints may jump at a break, so what has no rate of its own is taken from just after it.
        values[at_a_break, 0] += (steps.method.back_to_start @ increments[at_a_break]) * ~system.has_rate
        return values if np.isfinite(values).all() else None


def _too_long(system: Discretisation, steps: RadauSteps, values: Floats, breaks: Floats, allowed: Floats) -> Flags:
    """Flags the steps to cut, by the error of the worst field."""
    squares = truncation_errors(system, steps.method, values, allowed).max(axis=1) ** 2
    # As for single steps, a layer that has only just begun weighs by the share of its interval that has gone by.
    interval = np.searchsorted(breaks, steps.edges[:-1], side="right")
    youth = (steps.edges[1:] - breaks[interval - 1]) / (breaks[interval] - breaks[interval - 1])
    is_good_on_average = np.average(squares, weights=steps.widths) <= 1
    excess = squares * youth
    return np.asarray(excess > (_LOCAL_EXCESS**2 if is_good_on_average else min(1.0, excess.max() / 2)))


def _typical_shares(edges: Floats, breaks: Floats) -> Floats:
    """The shares at which steps start, in the interval that has the median number of them."""
    firsts = np.searchsorted(edges, breaks)
    typical = np.argsort(np.diff(firsts))[(len(breaks) - 1) // 2]
    starts = edges[firsts[typical] : firsts[typical + 1]]
    return np.asarray((starts - breaks[typical]) / (breaks[typical + 1] - breaks[typical]))
