"""How large an error a march may make in each field, and how large a one each step has made.

A step's error is estimated by the highest Legendre terms of its collocation polynomial, as for spectral elements
(Mavriplis, Comput. Methods Appl. Mech. Eng. 116, 1994). That is the error between the nodes, which readings see.

A reading is a value that the user takes from the solution, at any time. A march is an integration in time, or along the
coordinate that plays its part. Its span is its whole length. A break is a place or a time at which the data jump or
kink. `level.target` is the relative error that this solve aims at. Of a step, `values` are the states at its start and
its stages, as (nodes, unknowns), and `increments` are the stages less the start. A field's reach is the furthest that
it has come from its initial mean, as an RMS. A self-seeding field is one whose rate vanishes with it. The `safeguards`
say which errors an earlier march has shown to grow.
"""

from typing import Any

import numpy as np

from pdsl.compiler.auxiliary_fields import delayed_values
from pdsl.compiler.point import Point
from pdsl.fields.axes import highest_terms
from pdsl.fields.base import Floats
from pdsl.language.symbols import jet_variables
from pdsl.numerics.radau import Radau
from pdsl.results.measure import equation_scale
from pdsl.results.work import Work
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.transient.safeguards import Safeguards
from pdsl.solvers.transient.sensitivity import DENSE_UNKNOWNS, ROUNDING, local_errors, tails

_GROWTH_SLACK = 10.0  # times the target, that an error may grow to: the highest terms overstate it by far more
_NEAR_A_PEAK = 1e-3  # the relative error that is then allowed, so that a rate which vanishes with a field stops it
_NOISE = 10.0  # times the usual rounding, which an iteration must be able to reach
_SPEED_SLACK = 100.0  # times the target, for a jump in the speed: it need only show a ripple, and not bound its error
_SPEED_ROUNDING = 1e-10  # a relative jump in the speed that differentiating the stages can make by itself
_RESTING_SPEED = 1e-6  # of a field's level, per span: what stands in for the speed of a field that has not moved
# The error allowed in a field of second order in time, in distances travelled during the step. On a mesh most of the
# estimate is in modes that the answer hardly holds.
_TRAVEL_OF_ODES = 10.0
_TRAVEL_ON_A_MESH = 100.0
_YOUNGEST = 0.01  # the least `youth` that counts for ODEs, which limits their allowance since their errors do not heal
_PASSED_ON = 1e-28  # of the other fields: all of their rounding that reaches a field whose rate vanishes with it
_LEAST_NEAR_ZERO = 1e-6  # relative, since the equation that gives so small a field may lose many digits
_SMALLEST = 1e-150  # the least tolerance, so that its square does not underflow


def truncation_errors(system: Discretisation, method: Radau, values: Floats, allowed: Floats) -> Floats:
    """Each field's error within a step, over what is `allowed`: the size of the highest terms of its polynomial.

    `values` is (nodes, unknowns), or has an axis of steps before those, and then so has the result.
    """
    highest = highest_terms(method.nodes) @ (values - values[..., :1, :]) / system.spread(allowed)
    return np.sqrt(np.add.reduceat(np.square(highest).sum(axis=-2) * system.shares, system.starts, axis=-1))


class ErrorControl:
    """Errors are judged by how far each field has come from its mean at the start, and how fast it has moved.

    The errors that it returns are one at the tolerance. `youth` is the share of the time since the last break that has
    gone by: a layer that has only just begun weighs little in an error over the whole span, and it heals.
    """

    def __init__(
        self, level: Level, method: Radau, system: Discretisation, state: Floats, safeguards: Safeguards
    ) -> None:
        """Takes each field's mean and reach from the initial `state`, which is a flat array."""
        assert level.plan.march
        march = level.plan.march
        self._level = level
        self._plan = level.plan
        self._method = method
        self._span = abs(march.end - march.start)
        self._inertial = np.array([march.orders.get(name, 0) > 1 for name in level.plan.fields])  # of second order
        self._has_inertia = bool(self._inertial.any())
        self._is_pressure = np.array([system.has_pressure and not march.orders.get(name) for name in level.plan.fields])
        # A delayed value's error is that of the past, which no shorter step or finer mesh would mend.
        self._is_delayed = np.array([name in delayed_values(level.plan.lowered) for name in level.plan.fields])
        self._safeguards = safeguards
        # Pure transport heals nothing. Along one axis, the further pass which that may cost is too cheap to matter.
        jets = (jet for equation in level.plan.statement.equations for jet in jet_variables(equation.residual))
        only_carries = len(level.plan.grid) > 1 and all(len(jet.derivative) <= 1 for jet in jets)
        only_carries &= 0 not in march.orders.values()  # else it may be diffusion, with its flux as a field
        self._mesh_heals = not (safeguards.gradual or safeguards.dispersive or only_carries)
        self.near_a_peak = False  # whether a step of ODEs has met a peak of a term, which may be narrower than tol
        self._regrowing = np.array([name in safeguards.regrowing for name in level.plan.fields])
        self._never_zero = np.array([name in level.plan.never_zero for name in level.plan.fields])
        self._passed_on = np.array(
            [_PASSED_ON if name in level.plan.self_seeding else ROUNDING for name in level.plan.fields]
        )
        statement = level.plan.statement
        coupled = len(statement.fields) > 1 and bool(level.plan.grid)
        self._natural = np.array(
            [equation_scale(statement, n) if coupled and n in statement.fields else 0.0 for n in level.plan.fields]
        )
        self._centres = system.means(state[None])  # at the start
        self._reach = system.norms(state[None] - system.uniform(self._centres))  # the largest RMS from those
        self._speeds = np.zeros(len(self._inertial))  # the largest RMS so far

    def saved(self) -> dict[str, Any]:
        """For a checkpoint: each field's initial mean, reach and top speed, and whether a peak has been met."""
        return {"centres": self._centres, "reach": self._reach, "speeds": self._speeds, "peak": self.near_a_peak}

    def restore(self, saved: Work) -> None:
        """Takes up what `saved` returned."""
        self._centres = saved["centres"]
        self._reach = saved["reach"]
        self._speeds = saved["speeds"]
        self.near_a_peak = saved.get("peak", False)

    @property
    def sizes(self) -> Floats:
        """Each field's magnitude so far."""
        return np.abs(self._centres) + self._reach

    @property
    def scales(self) -> Floats:
        """The fields' sizes, or those that the statement suggests if they are larger."""
        return np.maximum(self.sizes, self._natural)

    def observe(self, system: Discretisation, values: Floats, increments: Floats, step: float) -> None:
        """Takes note of how far and how fast an attempt at a step has moved."""
        self.observe_reach(system, values)
        self._speeds = np.maximum(self._speeds, system.norms(increments) / abs(step))

    def observe_reach(self, system: Discretisation, states: Floats) -> None:
        """Takes note of how far these states are from the start."""
        self._reach = np.maximum(self._reach, system.norms(states - system.uniform(self._centres)))

    def in_a_cell(self, youth: float) -> Floats:
        """The error that the mesh may leave in each field. A pressure, as the square of a speed, grows late."""
        youth = youth if self._mesh_heals else 1.0
        allowed = self._level.allowed(self._reach, self.sizes) / youth ** np.where(self._is_pressure, 1.0, 0.5)
        return np.where(self._is_delayed, np.inf, allowed)

    def in_a_step(self, system: Discretisation, state: Floats, step: float, increments: Floats | None = None) -> Floats:
        """The error that a step from this state may leave in each field, given its increments if they are known."""
        moved = np.zeros(len(self._reach)) if increments is None else system.norms(increments)
        scales = reach = np.maximum(self._reach, moved)
        if self._has_inertia:
            # An error in a short step is an error in the velocity, which lasts.
            travelled = np.maximum(self._speeds * abs(step), moved)
            limit = travelled * (_TRAVEL_ON_A_MESH if self._plan.grid else _TRAVEL_OF_ODES)
            scales = np.where(self._inertial, np.minimum(reach, limit), reach)
        allowed = self._level.allowed(scales, np.abs(self._centres) + reach)
        if system.has_pressure:
            # An error in the velocity shows in the pressure divided by the step (Hairer and Wanner, Solving Ordinary
            # Differential Equations II, section VII.4), so a shorter step would not mend it.
            allowed = np.where(self._is_pressure, allowed * self._span / abs(step), allowed)
        if self._safeguards.regrowing:
            allowed = np.minimum(allowed, self._while_faded(system, state, increments))
        if self.near_a_peak:
            allowed = np.minimum(allowed, self._near_a_peak(state, increments, moved))
        return allowed

    def _while_faded(self, system: Discretisation, state: Floats, increments: Floats | None) -> Floats:
        """A relative tolerance for the fields that grow back however small they become, and their errors with them.

        It is returned as an absolute error for each field, and is infinite for the other fields.
        """
        ends = [state] if increments is None else [state, state + increments[-1]]
        sizes = np.max([system.norms(end[None]) for end in ends], 0)
        floor = self._passed_on * self.scales * np.nanmax(sizes / self.scales, initial=0.0) + _SMALLEST
        relative = (self._level.target * _GROWTH_SLACK + 2 * ROUNDING) * sizes + floor
        return np.where(self._regrowing & (system.norms(state[None]) > 0), relative, np.inf)

    def _clear_of_zero(self, values: Floats) -> Floats:
        """A relative tolerance for the fields that cannot be zero, and so may matter however small they are.

        It is returned as `_while_faded` returns its own.
        """
        share = max(self._level.target * _GROWTH_SLACK, _LEAST_NEAR_ZERO)
        relative = share * np.abs(values).max(axis=0) + ROUNDING * self.sizes + _SMALLEST
        return np.where(self._never_zero, relative, np.inf)

    def _near_a_peak(self, state: Floats, increments: Floats | None, moved: Floats) -> Floats:
        """For ODEs, a tolerance that keeps a step from crossing a peak of a term that is narrower than tol."""
        sizes = np.abs(state) + (0 if increments is None else np.abs(increments[-1]))
        relative = _NEAR_A_PEAK * sizes + self._level.allowed(0 * sizes, self.sizes)
        allowed = np.where(state != 0, relative, np.inf)
        if increments is None:
            return allowed
        # Inside a peak of its capacity, a field moves by far less than its tolerance.
        return np.minimum(allowed, self._level.allowed(moved, _NOISE * (sizes + self.sizes)))

    def amplified(self, system: Discretisation, stages: Floats, time: float, step: float, usual: Floats) -> Floats:
        """Each field's tolerance in a step: the `usual` one, lowered where the step's errors will grow later.

        `sensitivity.weights` says by how much each field's error in this step shows in the answer. The safeguards'
        `frequency` is that of a growing oscillation, or zero.
        """
        if sensitivity := self._safeguards.sensitivity:
            strict = _GROWTH_SLACK * self._level.target / sensitivity.weights(time, step)
        elif self._safeguards.frequency:  # by how much the oscillation decays first is not known
            strict = usual * self._level.target
        else:
            return usual
        return np.minimum(usual, strict + ROUNDING * system.norms(stages) + _SMALLEST)

    def amplified_error(self, system: Discretisation, nodes: Point, values: Floats, time: float, step: float) -> float:
        """What the error of a step of ODEs will grow to, as a share of what it may. Zero if that is slight."""
        if not (sensitivity := self._safeguards.sensitivity):
            return 0.0
        # No slack: a pass must be far better than the one before, for their difference to bound its error.
        weights = sensitivity.weights(time, step) / self._level.target
        if (weights * tails(self._method.nodes, values[None])).max() < 1:  # and a sharper estimate is no larger
            return 0.0
        end = Point([state[-1:] for state in nodes.states], nodes.time[-1:])
        matrices = system.linearise(end).dense() if system.size <= DENSE_UNKNOWNS else None
        return float(np.max(local_errors(self._method, matrices, values[None], np.array([step]), weights)))

    def step_error(
        self, system: Discretisation, values: Floats, step: float, youth: float, slope: Floats | None
    ) -> float:
        """The error between a step's nodes, over its tolerance, in the worst field.

        `slope` is that with which the step before ended, where a jump may come too early for the highest terms to show.
        """
        weight = youth if self._plan.grid else max(youth, _YOUNGEST)
        allowed = self.in_a_step(system, values[0], step) / weight**0.5
        if self._never_zero.any():
            allowed = np.minimum(allowed, self._clear_of_zero(values))
        errors = truncation_errors(system, self._method, values, allowed)
        if slope is not None:
            kink = (self._method.speed_at_start(values[1:] - values[0], step) - slope) * system.has_rate
            errors = np.maximum(errors, system.norms(kink * step * self._method.fractions[0]) / allowed)
        return float(errors[~self._is_delayed].max())

    def speed_error(
        self, system: Discretisation, start: list[Floats], increments: Floats, step: float, youth: float
    ) -> float:
        """The jump in the speed at a step's start, over its tolerance. It shows a quick ripple that the step wiped out.

        It counts only for fields of second order in time. `start` holds the state and its rate.
        """
        if not (self._has_inertia and (self._plan.velocities_matter or self._plan.has_state_jumps)):
            return 0.0
        jumps = system.norms(self._method.speed_at_start(increments, step) - start[1])
        slowest = (self._reach + _RESTING_SPEED * np.abs(self._centres)) / self._span
        speeds = np.maximum(self._speeds, slowest) + _SMALLEST
        slack = 1 if self._plan.has_state_jumps else _SPEED_SLACK
        share = slack * (self._level.target + _SPEED_ROUNDING) / max(youth, _YOUNGEST) ** 0.5
        return float(np.max(jumps / (share * speeds), initial=0, where=self._inertial))
