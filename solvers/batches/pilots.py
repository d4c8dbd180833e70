"""Pilot runs: adaptive solves of a few extreme runs, which choose the mesh and the steps that all runs then share.

A run is the solution for one set of parameter values. An extreme one has the least or the greatest of some parameter. A
pass is one solve of the whole problem at one accuracy, and `level` holds its settings. A march is an integration in
time, or along the coordinate that plays its part. A field's deviation is its RMS about its mean. A `Point` holds the
states and the parameters at which discrete equations are evaluated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import Statement
from pdsl.solvers.batches.parameters import RunParameters, at_run, one_run, run_count
from pdsl.solvers.classical import ClassicalSolver
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.discretisation.sampling import Points
from pdsl.solvers.refinement.adaptive import solve_pass
from pdsl.solvers.steady.solvability import SolvabilityCheck

_SNAPSHOTS = 8  # of a march, evenly spread as the error measure is, that a common mesh must resolve
_MERGING_SLACK = 2.0  # times the target, or a mesh would be refined for a state that another of its quality shows
_MERGING_ROUNDS = 10  # what still needs more is left to the comparison of passes
_WHOLE = 1e-6  # of a step: a count of steps that exceeds a whole number by less is that number


class Pilot(NamedTuple):
    values: RunParameters  # as a `Point` takes them
    statement: Statement
    result: PassResult


class Pilots:
    """The pilots so far, and in `system` a mesh that serves all of them."""

    def __init__(self, statement: Statement, solver: ClassicalSolver, first: Discretisation, level: Level) -> None:
        """Starts with no pilots, on `first`, the coarsest discretisation that the `solver` makes of the statement."""
        self._statement = statement
        self._solver = solver
        self._first = first
        self._level = level
        self.system = first
        self.solved: list[Pilot] = []

    def add(self, parameters: RunParameters, run: int) -> None:
        """Solves a run adaptively. If it can start from the mesh so far, the mesh that it ends with serves all."""
        statement = at_run(self._statement, parameters, run)
        carried = self.system.at_values(at_run(self._first.plan.statement, parameters, run))
        start = carried or self._solver.discretise(statement, self._level.task.tol, tuple(parameters))
        result = self._solve(start)
        self.solved.append(Pilot(one_run(parameters, run), statement, result))
        if carried or len(self.solved) == 1:
            self.system = self._first.with_mesh_of(result.system)
        else:
            self.system = self._merged_mesh()

    def _solve(self, system: Discretisation) -> PassResult:
        """A pilot's result, from one adaptive pass.

        Further passes only confirm that the conditions which were not solved for hold, or else raise ProblemError.

        Those are the plan's `surplus` conditions, and the compatibility conditions that its `multipliers` relax.
        """
        system = system.for_pass(self._level, None)
        level = replace(self._level, plan=system.plan)
        result = checked = solve_pass(level, system)
        solvability = SolvabilityCheck(system.plan, level.task.tol)
        while (system.plan.multipliers or system.plan.surplus) and not solvability.passes(checked):
            checked = solve_pass(level, checked.system.finer(), checked)
        return result

    def _merged_mesh(self) -> Discretisation:
        """The finest pilot's mesh, refined where the other pilots' solutions need that."""
        finest = max((pilot.result for pilot in self.solved), key=lambda result: result.system.size)
        system = self._first.with_mesh_of(finest.system)
        march = system.plan.march
        times = np.linspace(march.start, march.end, _SNAPSHOTS + 1)[1:] if march else np.zeros(1)
        for result in (pilot.result for pilot in self.solved if pilot.result is not finest and self._level.adaptive):
            allowed = _MERGING_SLACK * self._level.allowed(result.deviations, np.abs(result.means))
            for _ in range(_MERGING_ROUNDS):
                self._level.task.tick(f"finding a mesh for all runs, with {system.size:,} unknowns")
                finer = system.refined(system.indicators(_interpolated(system, result.fields, times), allowed))
                if finer is None:
                    break
                system = self._level.admit(finer)
        return system

    @property
    def least_deviations(self) -> Floats:
        """Each field's deviation, in the pilot that has the least."""
        return np.min([pilot.result.deviations for pilot in self.solved], axis=0)

    def nearest(self, parameters: RunParameters) -> np.ndarray:
        """For each run, the number of the pilot whose constants are nearest, each relative to its range."""
        distances = np.zeros((run_count(parameters), len(self.solved)))
        for name, values in parameters.items():
            if not callable(values):
                theirs = np.concatenate([pilot.values[name] for pilot in self.solved])
                distances += np.square(np.subtract.outer(values, theirs) / (np.ptp(values) or 1))
        return np.asarray(distances.argmin(axis=1))

    def common_steps(self) -> Floats:
        """The increasing ends of steps that are everywhere as short as any pilot's, and stop at the data's features."""
        plan = self.system.plan
        assert plan.march
        taken = [pilot.result.steps.edges for pilot in self.solved if pilot.result.steps]
        places = np.unique(np.concatenate(taken))
        shortest = np.min([np.diff(edges)[np.searchsorted(edges, places[1:]) - 1] for edges in taken], axis=0)
        # Equidistribution: `count` is how many of the shortest steps it takes to reach each place.
        count = np.append(0, np.cumsum(np.diff(places) / shortest))
        stops = feature_edges(plan.statement)[plan.march.coordinate]
        marks = np.interp(stops, places, count)
        inner = [np.linspace(low, high, ceil(high - low - _WHOLE) + 1)[1:-1] for low, high in pairwise(marks)]
        return np.union1d(stops, np.interp(np.concatenate(inner), count, places))


def states_on(system: Discretisation, result: PassResult, times: Sequence[float] | Floats = ()) -> Floats:
    """A pilot's solution on another mesh, as good as a guess needs: its steady state, or its states at these times."""
    if not system.plan.march:
        return system.transfer(result.state, result.system)
    states = system.states_in(result.fields, np.asarray(times))
    return _interpolated(system, result.fields, times) if states is None else states


def _interpolated(system: Discretisation, fields: Mapping[str, Field], times: Sequence[float] | Floats) -> Floats:
    """The states that represent the fields at each of the times, which steady fields ignore."""
    along = [system.plan.march.coordinate] if system.plan.march else []

    def values(field: Field, time: float, points: Points) -> Floats:
        count = max(map(len, points.values()), default=1)
        at = {**points, **{name: np.full(count, time) for name in along}}
        return field.at([at[name] for name in field.coordinates])

    return np.vstack([system.state_of({n: partial(values, fields[n], time) for n in fields}) for time in times])
