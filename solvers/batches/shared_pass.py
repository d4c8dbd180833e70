"""What the steady and the marching solvers of a batch have in common: one mesh, and one Newton iteration.

A run is the solution for one set of parameter values. A pass solves the runs together on a shared mesh, and each is
finer than the last. `level` holds a pass's settings, and its `target` is the relative error that it aims at. A pilot is
an adaptive solve of one extreme run, and the pilots choose the mesh and the steps that all runs share. A field's
deviation is its RMS about its mean. A `Point` holds the states and the parameters at which the equations are evaluated.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.arrays import Array, like
from pdsl.numerics.bisection import Flags
from pdsl.numerics.newton import simplified_newton
from pdsl.solvers.batches.check import RunCheck
from pdsl.solvers.batches.parameters import RunParameters, map_arrays, one_run, run_count, select_runs
from pdsl.solvers.batches.pilots import Pilots
from pdsl.solvers.batches.points import Axes
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level

_ITERATIONS = 30  # twice a single solve's, since no shorter step can be tried
_NEWTON_UNIT = 0.1  # of the target: an iteration that stalls below it is at rounding
_NEWTON_AIM = 0.01  # of that unit, so that the error of the iteration is lost in the difference between passes


@dataclass
class PassValues:
    """What one pass finds. A run that has failed is NaN."""

    values: dict[str, Floats]  # each field as (runs, *points), and zero outside the domain
    suspect: Flags  # the runs that went wrong on the shared mesh or steps, and may well have a solution
    amplifying: Flags  # the runs in which a small error may grow
    deviations: Floats  # as (runs, fields): over the whole domain where that is known, and otherwise zero
    finer: Discretisation | None = None  # a mesh that would resolve the waves that grow in some suspect runs

    @classmethod
    def failed(cls, runs: int, shapes: dict[str, tuple[int, ...]]) -> "PassValues":
        """Values that are all NaN, to be filled in, for so many runs and for fields of these shapes."""
        values = {name: np.full((runs, *shape), np.nan) for name, shape in shapes.items()}
        return cls(values, np.zeros(runs, bool), np.zeros(runs, bool), np.zeros((runs, len(shapes))))


class SharedPass:
    """A discretisation on which all runs are solved, and the points at which they are read."""

    def __init__(self, level: Level, system: Discretisation, pilots: Pilots, check: RunCheck, axes: Axes) -> None:
        """Prepares `equations`, which evaluates and factors the discretisation `system` for many runs at once.
        `check` flags the runs that pass a peak or a pole between nodes, and `axes` holds the points to report at, by
        coordinate. `allowed` is the absolute error that each field may have.
        """
        self.level = level
        self.system = system
        self.pilots = pilots
        self.check = check
        self.axes = axes
        self.equations = system.batched(level)
        self.allowed = level.allowed(pilots.least_deviations, np.abs(pilots.solved[0].result.means))

    @cached_property
    def readers(self) -> dict[str, Callable[[Array], Array]]:
        """For each field, what takes states to its values at the points of space."""
        return {name: self.equations.reader(name, self.axes) for name in self.system.plan.statement.fields}

    def shapes(self, *leading: int) -> dict[str, tuple[int, ...]]:
        """The shape of each field's values at the points of space, after some `leading` axes."""
        plan = self.system.plan
        return {
            name: (*leading, *(len(self.axes[coordinate]) for coordinate in plan.fields[name].coordinates))
            for name in plan.statement.fields
        }

    def chunks(self, parameters: RunParameters, size: int) -> Iterator[tuple[slice, RunParameters]]:
        """Yields up to `size` runs at a time, with their parameters as a `Point` takes them."""
        total = run_count(parameters)
        for first in range(0, total, size):
            runs = slice(first, min(first + size, total))
            own = one_run(parameters, first) if runs.stop == first + 1 else select_runs(parameters, runs)
            yield runs, map_arrays(own, self.equations.array)

    def iterate(self, correct: Callable[[Array], Array], guess: Array, base: Array) -> Array:
        """Iterates Newton's method from `guess`, as (stages, runs, unknowns). A run that fails comes back as NaN.

        `correct` gives the correction to subtract. The iterates are added to `base` to give the states that set the
        tolerance.
        """

        def sizes(correction: Array, values: Array) -> Floats:
            return self.equations.correction_sizes(correction, base + values) / _NEWTON_UNIT

        found = simplified_newton(correct, guess, sizes, _NEWTON_AIM, iterations=_ITERATIONS, patient=True)
        if not found.converged.all():
            found.values[:, like(~found.converged, guess)] = np.nan
        return found.values
