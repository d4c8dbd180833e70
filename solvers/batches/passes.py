"""Ever finer passes that the runs of a batch share, and each run's error from the changes between them.

The estimate is that of a single solve, in `discretisation.estimator`, with one entry for each run.

A run is the solution for one set of parameter values. A pass solves the runs together on one mesh, with the same steps.
A pilot is an adaptive solve of one extreme run, and the pilots choose the mesh and the steps that all runs share. A
field's deviation is its RMS about its mean. A problem is rough if a jump or a kink may lie inside cells. A relay is a
jump that the solution sets off. `axes` holds the points to report at, by coordinate.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np
import sympy

from pdsl.compiler.enclosure.subterms import is_low_degree
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve, jet_variables, nonlocal_terms
from pdsl.results.measure import equation_scale
from pdsl.solvers.base import Task
from pdsl.solvers.batches.check import RunCheck
from pdsl.solvers.batches.marching import march_runs
from pdsl.solvers.batches.parameters import RunParameters, run_count, select_runs
from pdsl.solvers.batches.pilots import Pilots, states_on
from pdsl.solvers.batches.points import Axes, OutputPoints, RunValues
from pdsl.solvers.batches.shared_pass import PassValues, SharedPass
from pdsl.solvers.batches.steady import natural_states, solve_steady_runs
from pdsl.solvers.classical import ClassicalSolver
from pdsl.solvers.discretisation.estimator import SLOW_RATIO, remainder_factor
from pdsl.solvers.discretisation.interface import Discretisation

MOST_PASSES = 5  # the last costs about sixteen times the first, and more than a solve of a run's own

_TARGET_SHARE = 1 / 3  # of tol, as in the first pass of a single solve
_MOST_ENLARGEMENT = 4  # of the shared mesh, for the waves that grow in some runs. Beyond it they are solved alone.
_ROUNDING = 1e-10  # of a field's size: a smaller deviation is no scale for its error


class SharedPasses:
    """Solves any runs of a statement by the pass of a given number. `first` is the method's first discretisation."""

    def __init__(
        self,
        statement: Statement,
        varying: Collection[str],
        solver: ClassicalSolver,
        first: Discretisation,
        task: Task,
        compiled: bool | None = None,
    ) -> None:
        """Starts with no pilots. `varying` names the parameters in which the runs differ.

        `compiled` says whether torch compiles explicit steps, and None leaves that to the amount of work. The
        attribute `level` holds a pass's settings, such as the error that it aims at. `check` flags the runs that
        pass a narrow peak or a pole between the shared nodes, or that need a table beyond its span.
        """
        self.statement = statement
        self.first = first
        self.plan = first.plan
        self.level = solver.level(first, task, _TARGET_SHARE * task.tol)
        self.pilots = Pilots(statement, solver, first, self.level)
        self.check = RunCheck(first.plan, varying, task.tol)
        self.is_rough = bool(first.unfitted_switches())
        self._compiled = compiled
        self._systems: list[Discretisation] = []  # by the number of the pass

    @property
    def _has_branches(self) -> bool:
        """Whether a run may have several solutions."""
        return not (self.plan.march or self.first.linear)

    @cached_property
    def _has_unshareable_terms(self) -> bool:
        """Whether some term rules out shared passes.

        A relay needs steps that end where it switches, and no check looks between the nodes of an integral.

        So an integral's operand must be a polynomial of low degree in the fields and their derivatives (the jet
        variables). `plan.ramps` are the steep linear stand-ins for relays.
        """
        whole = sympy.Tuple(*(relation.residual for relation in self.statement.relations))
        terms = [term for term in nonlocal_terms(whole) if jet_variables(term)]
        operands = [term.args[1 if isinstance(term, Convolve) else 0] for term in terms]
        if not all(is_low_degree(part, frozenset(jet.symbol for jet in jet_variables(part))) for part in operands):
            return True
        if self._has_branches and operands:
            return True
        return bool(self.first.for_pass(self.level, None).plan.ramps) or self.check.is_blind(self.first)

    @property
    def are_possible(self) -> bool:
        """False if each run needs a solve of its own, by its terms, or because a pilot has met other steady states."""
        has_met_others = self._has_branches and any(pilot.result.notes for pilot in self.pilots.solved)
        return not (self._has_unshareable_terms or has_met_others)

    @property
    def runs_may_differ(self) -> bool:
        """Whether a run may need what the runs around it do not, so that no sample can speak for all.

        A `self_seeding` field is one whose rate vanishes with it, so that it may grow back from a tiny value.
        """
        return any([self.check, self.is_rough, self._has_branches, self.plan.self_seeding])

    def solve(self, number: int, parameters: RunParameters, axes: Axes) -> PassValues:
        """The runs by the pass of that number, from zero. All pilots must have been added.

        A march is repeated once on `found.finer` if the first pass finds growing waves that need that mesh.
        """
        shared = self._pass(number, axes)
        if not self.plan.march:
            return self._solve_steady(shared, parameters)
        found = march_runs(shared, parameters, 2**number, self._compiled)
        if number == 0 and found.finer and found.finer.size <= _MOST_ENLARGEMENT * self.pilots.system.size:
            self._systems = [found.finer]
            found = march_runs(self._pass(0, axes), parameters, 1, self._compiled)
        return found

    def _pass(self, number: int, axes: Axes) -> SharedPass:
        """The mesh and the settings of the pass of that number: the pilots' mesh, made finer so many times."""
        self._systems = self._systems or [self.pilots.system]
        while len(self._systems) <= number:
            self._systems.append(self._systems[-1].finer(smooth=self.level.adaptive))
        system = self._systems[number]
        level = replace(self.level, stages=system.stages[min(number, 1)])
        return SharedPass(level, level.admit(system), self.pilots, self.check, axes)

    def _solve_steady(self, shared: SharedPass, parameters: RunParameters) -> PassValues:
        """One pass over steady runs.

        A linear run starts from its nearest pilot. A nonlinear one may have several states, so it starts from the one
        that is chosen for it on the first mesh.
        """
        system = shared.system
        if not self._has_branches:
            states = np.concatenate([states_on(system, pilot.result) for pilot in self.pilots.solved])
            nearest = self.pilots.nearest(parameters)
            return solve_steady_runs(shared, parameters, lambda runs: states[nearest[runs]])
        coarsest = self._pass(0, shared.axes)
        chosen = natural_states(coarsest, parameters)

        def starts(runs: slice) -> Floats:
            """The chosen states of these runs on this pass's mesh, with NaN where the choice is in doubt."""
            if system is coarsest.system:
                return chosen[runs]
            in_doubt = np.isnan(chosen[runs, :1])
            return np.where(in_doubt, np.nan, system.transfer(np.nan_to_num(chosen[runs]), coarsest.system))

        return solve_steady_runs(shared, parameters, starts)


class PassSequence:
    """Takes some runs through one pass after another, from the pass numbered `first`, and keeps their last values."""

    def __init__(self, passes: SharedPasses, parameters: RunParameters, points: OutputPoints, first: int = 0) -> None:
        """Starts with all runs unsolved. `result` will hold their values at the `points`, and their errors."""
        total = run_count(parameters)
        self._passes = passes
        self._parameters = parameters
        self._points = points
        self.number = first - 1  # of the last pass
        self.result = RunValues.unsolved(points, total)
        self.failed = np.zeros(total, bool)  # the runs that the last pass gave no values for
        self.suspect = np.zeros(total, bool)  # those of them that a check has flagged
        # The runs in which a small error may grow, and each run's relative change in its last pass.
        self.amplifying = np.zeros(total, bool)
        self._changes = np.full(total, np.inf)

    def advance(self, runs: np.ndarray | None = None, confirm_rough: bool = True) -> None:
        """Takes these runs, or all, through the next pass.

        Where something switches inside cells or steps, two passes can agree by chance. With `confirm_rough`, the change
        before the last then counts too, so that it takes three.
        """
        runs = np.arange(len(self.failed)) if runs is None else runs
        self.number += 1
        found = self._passes.solve(self.number, select_runs(self._parameters, runs), self._points.axes)
        failed = found.suspect.copy()
        for values in found.values.values():
            failed |= ~np.isfinite(values).reshape(len(runs), -1).all(axis=1)
        changes = np.zeros(len(runs))
        for index, (name, values) in enumerate(found.values.items()):
            values[failed] = np.nan
            judged = self._points.judged[name]
            if judged.any():
                now = values[:, judged]
                before = self.result.values[name][runs][:, judged]
                scales = self._scales(index, now, found.deviations[:, index])
                changes = np.maximum(changes, np.sqrt(np.mean(np.square((now - before) / scales[:, None]), axis=1)))
            self.result.values[name][runs] = np.where(self._points.inside[name], values, np.nan)
        changes = np.where(np.isnan(changes) | failed, np.inf, changes)
        # The mesh was adapted to other runs, so no more than slow convergence is assumed.
        errors = remainder_factor(changes, self._changes[runs], SLOW_RATIO) * changes + self._passes.first.model_error
        if confirm_rough and self._passes.is_rough:
            errors += self._changes[runs] / 2
        self.result.errors[runs] = errors
        self._changes[runs] = changes
        self.failed[runs] = failed
        self.suspect[runs] = found.suspect
        self.amplifying[runs] = found.amplifying

    def _scales(self, field: int, values: Floats, whole_deviations: Floats) -> Floats:
        """What each run's error in a field is relative to: its deviation, at the points or over the whole domain.

        Where those show none, it is the pilots' deviation, or else the field's scale in the equations.
        """
        statement = self._passes.statement
        natural = equation_scale(statement, list(statement.fields)[field])
        rounding = _ROUNDING * np.maximum(np.abs(values).max(axis=1), natural if len(statement.fields) > 1 else 0.0)
        typical = self._passes.pilots.least_deviations[field]
        fallback = np.where(typical > rounding, typical, np.maximum(np.abs(values).max(axis=1), natural))
        deviations = np.maximum(values.std(axis=1), whole_deviations)
        return np.where(deviations > rounding, deviations, fallback)
