"""The forward problem on a frozen mesh and frozen steps, where it is exactly differentiable.

That is internal numerical differentiation: Bock, Numerical treatment of inverse problems in chemical reaction kinetics,
in Modelling of Chemical Reaction Systems (Springer, 1981). The last solution is a good guess for all of time, so
Newton's method takes many steps at once, and its last factors give the sensitivities.

A path is the discrete solution, as (steps, stages + depth, unknowns of the mesh): each Radau step's increments, then
its starting state and that state's derivatives in time. The depth is the order in time, and zero if steady. A window is
a slice of steps that are solved at once. `values` are the fit's unknowns, tangents are the path's derivatives by them,
and readings are the measured values. A `Level` holds a solve's settings, such as its relative error `target`. A `Point`
is a batch of states with their times, not a place.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.newton import simplified_newton
from pdsl.numerics.polynomials import subdivided
from pdsl.solvers.base import Stalled
from pdsl.solvers.batches.check import MarchCheck, RunCheck
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.parameter_derivatives import Values, as_parameters, flattened
from pdsl.solvers.inverse.forward_model import Unsolvable
from pdsl.solvers.inverse.observation import ObservationOperator, Sensor
from pdsl.solvers.inverse.tangent_adjoint import LinearisedSteps, linearised
from pdsl.solvers.transient.condensed_steps import is_condensed
from pdsl.solvers.transient.error_control import truncation_errors
from pdsl.solvers.transient.given_steps import RadauSteps

# Memory, in bytes, so that a fit stays below about 2 GB.
_WINDOW_BYTES = 1.5e8  # for the factors and the tangents of the steps that are solved at once
_ADJOINT_BYTES = 1.5e8  # for the adjoints that are solved at once
_TANGENT_BYTES = 1.2e9  # for the sensitivities of a whole path
_KEPT_WINDOWS = 3  # whose factors wait for an adjoint solve
# For each unknown of each stage. A bare 8 in the code is the bytes of a float.
_BYTES_OF_A_TANGENT = 32
_BYTES_OF_A_JACOBIAN = 3000
_LONGEST_FACTOR_ROW = 1500  # entries, to which sparse factors fill in
_CHECKED_VALUES = 100_000  # at once, which bounds the memory of their enclosures

# Relative accuracies of linear solves.
_SENSITIVITY_ACCURACY = 1e-6
_NEWTON_ACCURACY = 1e-4
_FINAL_ACCURACY = 1e-8  # of the only Newton step of a linear problem
_NEWTON_AIM = 0.03  # of the allowed error
_TRANSIENT_STEPS = 2  # after these, the corrections must shrink
_NEWTON_STEPS = 9  # an iteration that needs more is not converging quadratically, and may end on a spurious path

# In tangent columns: the cost of an adjoint one, and of the further Newton step that a path needs without tangents.
_ADJOINT_COST = 1.2
_ADJOINT_OVERHEAD = 16
_MOST_ADJOINTS = 5000  # beyond these, adjoints are too slow even where tangents do not fit

_SAMPLED_STATES = (8, 32)  # the least and the most, by which a mesh is judged over all of time

Factors = dict[int, LinearisedSteps]  # by the first step of their windows


class DiscretisationError(NamedTuple):
    """Indicators of a path's discretisation error, in units of the allowed error."""

    by_step: Floats
    worst: float  # of any step of an ODE, or else of the steps or any family of cells as a whole


class FrozenDiscretisation:
    """One mesh with its steps, on which the unknowns of a fit may take any values."""

    def __init__(self, level: Level, system: Discretisation, steps: RadauSteps, sensors: Sequence[Sensor]) -> None:
        """`system` is the equations on the mesh, and `sensors` are the observed expressions with their readings'
        places. `observation` takes a path to the predicted readings.
        """
        self.level = level
        self.system = system
        self.steps = steps
        self.observation = ObservationOperator(system, steps, sensors)
        self.constant_jacobian: Floats | None = None  # of the readings, once known, where they are linear
        self.checks_peaks = True  # off where that check is stricter than the adaptive pass that chose these steps

    def prefers_adjoints(self, count: int) -> bool:
        """Whether an adjoint solve for each reading costs less than a tangent one for each of that many unknowns.

        Adjoints are also taken where the tangents would not fit in memory. A condensed system is so small that all its
        steps are solved at once. In any other, a reading's adjoint costs only the steps before its own time.
        """
        steps, readings = self.steps, self.observation.count
        if 8.0 * len(steps) * (steps.stages + steps.depth) * self.system.size * count > _TANGENT_BYTES:
            return readings <= _MOST_ADJOINTS
        if count <= _ADJOINT_OVERHEAD:
            return False
        adjoints = readings if is_condensed(self.system, steps) else self.observation.whole_adjoints
        return bool(_ADJOINT_COST * adjoints + _ADJOINT_OVERHEAD < count)

    def solve(self, guess: Floats, values: Values, tangents: bool, one_step: bool = False) -> tuple[Floats, Factors]:
        """The path at these values by Newton's method, or after only `one_step` of it. Raises Unsolvable.

        A last axis holds the path, and then its `tangents` if they are asked for. If not, some of the factors are
        returned for `gradients` to use.
        """
        steps = self.steps
        count = len(flattened(values)) if tangents else 0
        if 8.0 * guess.size * count > _TANGENT_BYTES:
            raise Stalled(f"The sensitivities of {guess.size:,} values to {count} unknowns do not fit in memory.")
        solved = np.empty((*guess.shape, 1 + count))
        factors: Factors = {}
        path = guess.copy()
        start = self._initial(values, count)
        for window in self._windows(count):
            self._tick()
            with _singular_as_unsolvable():
                linear_steps = self._newton(path, window, start[..., 0], values, one_step)
                if tangents:
                    # The tangents of a single step belong to the path that it was taken from.
                    point = steps.point((guess if one_step else path)[window], window, as_parameters(values))
                    forcing = self.system.parameter_jacobian.of_residual(point, values)
                    forcing = forcing.reshape(-1, steps.stages, self.system.size, count)
                    solved[window, ..., 1:] = linear_steps.tangent(forcing, start[..., 1:], _SENSITIVITY_ACCURACY)
                elif len(factors) < _KEPT_WINDOWS:
                    factors[window.start] = linear_steps
            solved[window, ..., 0] = path[window]
            start = np.tensordot(steps.end_weights[window][-1], solved[window][-1], 1)
        if not np.isfinite(solved).all():
            raise Unsolvable("its solution is not finite")
        return solved, factors

    def _newton(self, path: Floats, window: slice, start: Floats, values: Values, one_step: bool) -> LinearisedSteps:
        """Solves one window of the path in place, from that start. Returns the last linearisation."""
        steps, system = self.steps, self.system
        parameters = as_parameters(values)
        accuracy = _FINAL_ACCURACY if system.linear else _NEWTON_ACCURACY
        latest: list[LinearisedSteps] = []
        allowed: list[Floats] = []
        sizes: list[float] = []

        def correction(part: Floats) -> Floats:
            """The Newton correction to subtract from this part of the path, which also closes its gap to `start`."""
            path[window] = part
            point = steps.point(part, window, parameters)
            latest[:] = [linearised(self.level, system, steps, window, point)]
            residual = system.residual(point).reshape(-1, steps.stages, system.size, 1)
            gap = start - part[0, steps.stages :]
            return -latest[0].tangent(residual, gap[..., None], accuracy)[..., 0]

        def size(change: Floats, part: Floats) -> float:
            """The largest norm of a correction over the allowed error, or infinity once the corrections grow."""
            if len(allowed) < 2:  # a guess may be far smaller than the solution, so the first iterate counts too
                allowed.append(self._allowed(path))
            moved = steps.stage_values(change).reshape(-1, system.size)
            sizes.append(float(np.max(system.norms(moved) / np.maximum(allowed[0], allowed[-1]))))
            if len(sizes) > _TRANSIENT_STEPS and sizes[-1] > sizes[-2]:
                return np.inf
            # A correction beyond the field's own size counts as that, lest the next look like quick convergence.
            return min(sizes[-1], 1 / self.level.target) if np.isfinite(sizes[-1]) else np.inf

        if system.linear or one_step:
            path[window] -= correction(path[window])
            return latest[0]
        # A relative correction of the root of the target leaves about the target, as convergence is quadratic.
        rate = self.level.target**0.5
        found = simplified_newton(
            correction, path[window], size, _NEWTON_AIM, rate, iterations=_NEWTON_STEPS, patient=True
        )
        if not found.converged:
            raise Unsolvable("Newton's method did not converge")
        path[window] = found.values
        return latest[0]

    def gradients(self, path: Floats, values: Values, weights: Floats, factors: Factors) -> Floats:
        """By adjoints, the derivatives of weighted sums of the readings, as (columns of `weights`, unknowns)."""
        most = max(1, int(_ADJOINT_BYTES / 8 / path.size))
        parts = [weights[:, first : first + most] for first in range(0, weights.shape[1], most)]
        with _singular_as_unsolvable():
            return np.concatenate([self._adjoint(path, values, part, factors) for part in parts])

    def _adjoint(self, path: Floats, values: Values, weights: Floats, factors: Factors) -> Floats:
        """What `gradients` returns for some columns of weights, by one backward sweep through the windows.

        A name such as `on_path` holds the derivatives of the weighted sums by that quantity.
        """
        steps, system = self.steps, self.system
        columns = weights.shape[1]
        on_path, total = self.observation.transposed(path, values, weights)
        on_start = np.zeros((steps.depth, system.size, columns))
        for window in reversed(self._windows(0)):
            self._tick()
            point = steps.point(path[window], window, as_parameters(values))
            linear_steps = factors.get(window.start) or linearised(self.level, system, steps, window, point)
            on_path[window][-1] += np.tensordot(steps.end_weights[window][-1].T, on_start, 1)
            on_forcing, on_start = linear_steps.adjoint(on_path[window], _SENSITIVITY_ACCURACY)
            total += system.parameter_jacobian.transposed(point, values, on_forcing.reshape(-1, system.size, columns))
        if steps.depth:
            total += np.tensordot(
                on_start, system.parameter_jacobian.of_initial(steps.edges[:1], values), ((0, 1),) * 2
            )
        return total

    def _initial(self, values: Values, count: int) -> Floats:
        """The initial state and its derivatives by so many unknowns, as (depth, unknowns, 1 + count)."""
        start = np.zeros((self.steps.depth, self.system.size, 1 + count))
        if self.steps.depth:
            time = self.steps.edges[:1]
            start[..., 0] = np.concatenate(self.system.initial(time, as_parameters(values)))
            if count:
                start[..., 1:] = self.system.parameter_jacobian.of_initial(time, values)
        return start

    def _windows(self, count: int) -> list[slice]:
        """Runs of steps whose factors, and whose tangents by so many unknowns, can be held at once."""
        size = self.system.size
        each = _BYTES_OF_A_TANGENT * count + 8 * min(size, _LONGEST_FACTOR_ROW)
        if not self.system.has_constant_jacobian:
            each += _BYTES_OF_A_JACOBIAN
        length = max(1, int(_WINDOW_BYTES / (self.steps.stages * size * each)))
        return [slice(first, first + length) for first in range(0, len(self.steps), length)]

    def _tick(self) -> None:
        self.level.task.tick(f"fitting on {self.system.size:,} unknowns")

    def _allowed(self, path: Floats) -> Floats:
        """The error to allow in each field."""
        states = self.steps.stage_values(path).reshape(-1, self.system.size)
        means = self.system.means(states)
        return self.level.allowed(self.system.norms(states - self.system.uniform(means)), np.abs(means))

    def error(self, path: Floats) -> DiscretisationError:
        """The error indicators of this path, which tell whether the mesh and the steps still serve.

        A step's is the size of the highest terms of its polynomial in time. The mesh's are taken at sampled times.
        """
        system, steps = self.system, self.steps
        allowed = self._allowed(path)
        nodes = self.observation.at_nodes(path)
        by_step = truncation_errors(system, steps.method, nodes, allowed).max(axis=1) if steps.depth else np.zeros(1)
        if not system.plan.grid:
            return DiscretisationError(by_step, float(by_step.max()))
        by_cell = system.indicators(nodes[self._sampled_steps, -1], allowed)
        squares = [np.average(np.square(by_step), weights=np.abs(steps.widths)), *map(np.sum, by_cell.values())]
        return DiscretisationError(by_step, float(max(squares)) ** 0.5)

    @cached_property
    def _sampled_steps(self) -> np.ndarray:
        """The steps at evenly spaced times, so that a mean over them is one over time."""
        steps = self.steps
        count = int(np.clip(len(steps), *_SAMPLED_STATES)) if len(steps) > 1 else 1
        return steps.locate(steps.edges[0] + steps.widths.sum() * (np.arange(count) + 0.5) / count)

    def passes_a_peak(self, check: RunCheck, path: Floats, values: Values) -> bool:
        """Whether `check` finds that a term of the equations has a narrow peak or a pole between the path's nodes."""
        steps = self.steps
        parameters = as_parameters(values)
        if not steps.depth:
            return bool(check.of_states(self.system, steps.point(path, slice(None), parameters)).any())
        start = Point(list(path[0, steps.stages :, None]), steps.edges[:1], parameters)
        along_march = MarchCheck(check, self.system, start, steps.edges[0])
        length = max(1, _CHECKED_VALUES // path[0].size)
        for first in range(0, len(steps), length):
            window = slice(first, first + length)
            point = steps.point(path[window], window, parameters)
            along_march.add(point, point.time)
        return bool(along_march.flagged().any())

    def with_steps_cut(self, path: Floats, parts: Floats, level: Level) -> tuple["FrozenDiscretisation", Floats]:
        """The same mesh with each step cut into so many parts, at another level, and the path on those steps."""
        old = self.steps
        new = RadauSteps(subdivided(old.edges, parts), level.stages, old.depth)
        sources = np.repeat(np.arange(len(old)), parts.astype(int))
        stage_values = old.interpolation(sources[:, None], new.times) @ self.observation.at_nodes(path)[sources]
        finer = FrozenDiscretisation(level, self.system, new, self.observation.sensors)
        return finer, new.path_through(path[0, old.stages :], stage_values)


@contextmanager
def _singular_as_unsolvable() -> Iterator[None]:
    """Turns a singular matrix into Unsolvable, which the search takes as a failed trial."""
    try:
        yield
    except np.linalg.LinAlgError:
        raise Unsolvable("its equations are singular") from None
