"""A fit from end to end: search, check the forward error at the estimate, tighten, and diagnose.

A reading is a measured value, and an experiment is the readings taken at one setting of the parameters. The forward
model predicts them, and the forward error is its discretisation error. A checked solve is one whose error is estimated
and audited. An `Iterate` is a position of the search with its prediction and cost. An unknown function is a cosine
series, or expansion, over a span of each argument. A fault is a reason to refuse the fit.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pdsl import defaults
from pdsl.language.errors import ConvergenceError, IdentifiabilityError, ProblemError
from pdsl.language.experiments import Experiment, at_values, experiments
from pdsl.language.kinds import ProblemKind, refuse_undeclared
from pdsl.language.statement import Statement
from pdsl.numerics.cosines import Expansion
from pdsl.results.fit import FitResult
from pdsl.results.measure import quadrature
from pdsl.results.solution import Solution
from pdsl.solvers import reformulation
from pdsl.solvers.base import OutOfTime, Progress, Solver, Stalled, Task
from pdsl.solvers.classical import FullyDiscreteSolver
from pdsl.solvers.discretisation.parameter_derivatives import Values
from pdsl.solvers.inverse.aliasing import find_aliases
from pdsl.solvers.inverse.black_box import BlackBoxModel, Solved, check_inside
from pdsl.solvers.inverse.correlation import with_correlation
from pdsl.solvers.inverse.diagnostics import diagnose
from pdsl.solvers.inverse.empirical_bayes import EmpiricalBayes
from pdsl.solvers.inverse.forward_error import WHERE_CHEAP, WHERE_COSTLY, ForwardCheck, check_forward_error
from pdsl.solvers.inverse.forward_model import ForwardModel, JointModel, Unsolvable
from pdsl.solvers.inverse.goodness import faults_of, needs_more_terms
from pdsl.solvers.inverse.identifiability import check_determined
from pdsl.solvers.inverse.jumping_model import JumpingModel, has_moving_jumps
from pdsl.solvers.inverse.likelihood import Likelihood
from pdsl.solvers.inverse.multistart import Multistart
from pdsl.solvers.inverse.outliers import with_robust_weights
from pdsl.solvers.inverse.parameter_space import ParameterSpace, expansion_for, with_more_terms
from pdsl.solvers.inverse.pattern import with_pattern_allowed
from pdsl.solvers.inverse.perturbation import with_perturbations
from pdsl.solvers.inverse.sandwich import without_estimated_weights
from pdsl.solvers.inverse.scheme_fit import SchemeFit, settled_minima
from pdsl.solvers.inverse.scheme_model import SchemeModel
from pdsl.solvers.inverse.scoring import InverseProblem, Iterate, fisher_scoring
from pdsl.solvers.inverse.stated_noise import unsigned_unknowns
from pdsl.solvers.inverse.structure import at_generic_values, moves_a_place
from pdsl.solvers.methods import choose
from pdsl.solvers.settings import make_task
from pdsl.solvers.solving import solve

# These are fitted by differences of whole solves, which need nothing of them but that they can be solved.
_KINDS = (
    ProblemKind.EIGENVALUE,
    ProblemKind.EVENTS,
    ProblemKind.DELAY,
    ProblemKind.MOVING_BOUND,
    ProblemKind.POINT_SOURCE,
)
_RIVALS = 2  # other minima that are followed up when the model of the noise changes

# The span of a function of a field is what that field covers in a rough solve.
_ROUGH_TOL = 1e-2
_BEYOND_THE_SPAN = 0.15  # by which the field may leave it, as far as the series can be read
_USED_OF_THE_SPAN = 0.4  # if the field covers less, too many terms are wasted


def fit(
    statement: Statement,
    method: str | Solver = defaults.METHOD,
    *,
    tol: float = defaults.TOL,
    seed: int = defaults.SEED,
    max_seconds: float = defaults.MAX_SECONDS,
    device: str = defaults.DEVICE,
    progress: Callable[[Progress], None] | None = None,
) -> Solution:
    """The checked solution at the best estimates, which it carries as `fit`, or an error that says why not."""
    began = time.monotonic()
    task = make_task(tol, seed, max_seconds, device)
    if statement.data is None:
        raise ProblemError(
            f"there are no data to identify {', '.join(statement.unknowns)} from. Add a line such as "
            "'data: readings.csv', or give values with --set or problem.replace."
        )
    refuse_undeclared(statement.kinds, _KINDS, "a fit")
    # Equal guesses for two materials would hide the jump between them from the choice of a method.
    solver = choose(at_generic_values(statement), method)
    task = task.for_method(solver, statement)
    run = FitRun(statement, solver, task, progress)
    try:
        with np.errstate(all="ignore"):
            solution = run.until_checked()
    except OutOfTime:
        message = f"the fit ran out of its {max_seconds:g} s. Allow a larger max_seconds.{run.best_so_far()}"
        raise ConvergenceError(message) from None
    except ConvergenceError as error:
        raise ConvergenceError(f"the fit could not be checked: {error}{run.best_so_far()}") from None
    except KeyboardInterrupt as interrupt:
        interrupt.solution = None  # type: ignore[attr-defined]  # a solve at trial values is no attempt at the fit
        raise
    except Stalled as stall:
        raise ConvergenceError(f"the fit failed. {stall}") from None
    except Unsolvable as failure:
        message = f"the problem could not be solved where the fit needed it: {failure}."
        raise ConvergenceError(f"{message} Give a guess at which it can be.") from None
    solution = replace(solution, report=replace(solution.report, tol=task.tol, seconds=time.monotonic() - began))
    solution = with_perturbations(solution)
    assert solution.fit
    if solution.fit.faults:
        raise ConvergenceError(_bad_fit_message(solution.fit), solution)
    return solution


def _bad_fit_message(result: FitResult) -> str:
    """The error message for a fit with faults: its constants, and then each fault on a line."""
    values = ", ".join(f"{name} = {estimate.value:.4g}" for name, estimate in result.parameters.items())
    where = f", at {values}," if values else ""
    faults = "".join(f"\n    {fault}" for fault in result.faults)
    return f"the best fit found{where} is not a good one:{faults}"


class FitRun:
    """The state of one fit, from the search to the checked solution at its estimates."""

    def __init__(
        self, statement: Statement, solver: Solver, task: Task, progress: Callable[[Progress], None] | None
    ) -> None:
        self.statement = statement
        self.solver = solver
        self.progress = progress
        self.task = replace(task, report=self._show)
        self.experiments = experiments(statement)
        self.effort = WHERE_CHEAP if solver.beats_tol_cheaply(statement) else WHERE_COSTLY
        self.likelihood = Likelihood(self.experiments, self.effort.noise_floor * task.tol)
        self.search: Multistart | None = None
        self._scheme_fit: SchemeFit | None = None  # where the method brings its own steps

    def until_checked(self) -> Solution:
        """Searches for the best fit, makes sure that the data determine it, and returns the checked solution there."""
        self._check_readings()
        search = self._best_search()
        best = search.best
        assert best
        best, *others = self._accurate(best, search.others)
        check_determined(best)
        space = best.problem.space
        starts = [{u.name: space.values(start)[u.name] for u in space.constants} for start in search.starts]
        return self._checked(best, others, {"starts": starts, "experiments": len(self.experiments)})

    def _accurate(self, best: Iterate, others: Sequence[Iterate]) -> list[Iterate]:
        """The search's best fit with a Jacobian that is good enough for standard errors, and then its other minima."""
        if isinstance(self.solver, FullyDiscreteSolver) and not self.statement.kinds:
            fits = settled_minima(best, others)
            self._scheme_fit = fits[0]
            return [fit.best for fit in fits]
        accurate = best.problem.model.with_accurate_jacobian(best.prediction)
        if accurate is not best.prediction:
            best = fisher_scoring(best.problem, best.position, accurate, dof=best.dof)
        return [best, *others]

    def _forward_check(self, best: Iterate, tol: float) -> ForwardCheck:
        if self._scheme_fit:
            return self._scheme_fit.check(best, self._solve_all, tol)
        return check_forward_error(best, self._solve_all, tol, self.effort)

    def best_so_far(self) -> str:
        """A sentence, after a space, on the best constants so far. Empty if there are none."""
        found = ", ".join(f"{name} = {value:.6g}" for name, value in self._best_constants().items())
        return found and f" Its best values so far, unchecked: {found}."

    def _best_constants(self) -> dict[str, float]:
        """The constants of the best fit so far, by name. Empty before there is one."""
        best = self.search and self.search.best
        return {name: value for name, value in best.prediction.values.items() if not callable(value)} if best else {}

    def _show(self, activity: str) -> None:
        if self.progress:
            self.progress(Progress(self.solver.name, activity, None, self._best_constants()))

    def _check_readings(self) -> None:
        """Refuses readings that are too few, or that lie outside a domain which no unknown can move."""
        statement = self.statement
        estimates_noise = bool(self.likelihood.estimated.any())
        if len(self.likelihood.readings) < len(statement.unknowns) - len(statement.functions) + estimates_noise:
            noise = " and the noise" if estimates_noise else ""
            raise IdentifiabilityError(
                f"there are too few readings to determine {', '.join(statement.unknowns)}{noise}."
            )
        if not (statement.placing or statement.is_box):
            for experiment in self.experiments:
                check_inside(experiment, experiment.statement)

    def _solve(self, statement: Statement, tol: float) -> Solution:
        """A checked and audited solve, within the fit's own deadline."""
        task = self.task
        task.tick("solving")
        try:
            return solve(
                statement,
                self.solver,
                tol=tol,
                seed=task.seed,
                max_seconds=task.seconds_left,
                device=task.device,
                progress=self.progress,
            )
        except ConvergenceError:
            task.tick("solving")  # if it ran out of time, so has the fit
            raise

    def _solve_all(self, statement: Statement, tol: float) -> list[Solution]:
        """The checked solution, or for an eigenproblem the checked modes up to the highest that was measured."""
        if not statement.eigenvalue:
            return [self._solve(statement, tol)]
        count = max(int(observed.modes.max()) for observed, _ in self.likelihood.blocks)
        try:
            return reformulation.modes(statement, count, 0, self.solver, replace(self.task, tol=tol))
        except ConvergenceError:
            self.task.tick("solving")  # if it ran out of time, so has the fit
            raise

    def _trial(self, statement: Statement, tol: float, checked: bool) -> list[Solved]:
        """What is solved at trial values, for a black box. Unless `checked`, the method may skip the check."""
        if not checked and (fields := self.solver.unchecked_fields(statement, replace(self.task, tol=tol))):
            return [Solved(statement, fields)]
        return [Solved(solution.statement, solution.fields) for solution in self._solve_all(statement, tol)]

    def _model_of(self, some: Sequence[Experiment]) -> ForwardModel:
        """The forward model of these experiments: for each the method's own, or else differences of whole solves."""
        models: list[ForwardModel] = []
        for experiment in some:
            if isinstance(self.solver, FullyDiscreteSolver) and not experiment.statement.kinds:
                models.append(SchemeModel(experiment, self.solver, self.task))
                continue
            needs_whole_solves = experiment.statement.kinds or moves_a_place(experiment.statement)
            own = None if needs_whole_solves else self.solver.forward_model(experiment, self.task)
            tol = self.task.tol
            by_solves = JumpingModel if has_moving_jumps(experiment.statement) else BlackBoxModel
            models.append(own or by_solves(experiment, self._trial, tol, self.effort.cheap_share * tol))
        return models[0] if len(models) == 1 else JointModel(models)

    def _best_search(self) -> Multistart:
        """Searches, and again while the unknown functions turn out to need another span or more terms."""
        best = self._search(self._expansions({}))
        if moved := self._expansions(best.prediction.values):
            best = self._search(moved)
        while needs_more_terms(best):
            expansions = best.problem.space.expansions
            larger = {name: with_more_terms(expansion) for name, expansion in expansions.items()}
            if not any(larger.values()):
                break
            best = self._search({name: larger[name] or expansions[name] for name in expansions})
        assert self.search
        return self.search

    def _search(self, expansions: dict[str, Expansion]) -> Iterate:
        """The best fit of a new multistart search, with these series for the unknown functions."""
        self.search = Multistart(self._problem(expansions), self._model_of)
        return self.search.run()

    def _problem(self, expansions: dict[str, Expansion]) -> InverseProblem:
        space = ParameterSpace(self.statement, expansions, unsigned_unknowns(self.experiments))
        model = self._model_of(self.experiments)
        return InverseProblem(model, space, self.likelihood, EmpiricalBayes(space), self.task)

    def _expansions(self, values: Values) -> dict[str, Expansion]:
        """New series for the unknown functions, over the intervals that their arguments cover at these values.

        Empty if the series in `values` already suit those intervals. Empty `values` stand for the guess.
        """
        reached = self._ranges_of_arguments(values)
        made = {name: expansion_for(self.statement, name, reached) for name in self.statement.functions}
        if values and all(_covers(values[name], expansion) for name, expansion in made.items()):
            return {}
        return made

    def _ranges_of_arguments(self, values: Values) -> dict[str, tuple[float, float]]:
        """The interval of each field that an unknown function depends on. At the guess, its readings count too."""
        arguments = {argument for unknown in self.statement.unknowns.values() for argument in unknown.of}
        fields = [name for name in self.statement.fields if name in arguments]
        if not fields:
            return {}
        solutions = [self._solve(at_values(each.statement, values), _ROUGH_TOL) for each in self.experiments]
        reached = {}
        for name in fields:
            parts = [quadrature(s.statement, [s.fields[name]]).values(s.fields[name]).ravel() for s in solutions]
            if not values:
                parts += [observed.values for observed, _ in self.likelihood.blocks if observed.name == name]
            lower = float(min(map(np.min, parts)))
            upper = float(max(map(np.max, parts)))
            reached[name] = lower, upper if upper > lower else lower + (abs(lower) or 1.0)
        return reached

    def fitted_again(self, values: Values) -> Iterate:
        """The fit at constants that are known to be the best, with its model of the noise, and with no search."""
        problem = self._problem({})
        position = problem.space.position_of(np.array(list(values.values())))
        best = fisher_scoring(problem, position, problem.model.predict(problem.space.values(position)))
        if isinstance(self.solver, FullyDiscreteSolver):
            (best,) = self._accurate(best, [])
        return self._settled(best, [])[0].best

    def _settled(self, best: Iterate, others: Sequence[Iterate]) -> tuple[ForwardCheck, Sequence[Iterate]]:
        """The fit once its forward error is small and its noise is modelled, with the other minima under that model."""
        # The solver's own error must be out of the residuals before they are read for outliers or for correlation.
        check = self._forward_check(best, self.task.tol)
        for refit in (with_robust_weights, _with_dependent_errors):
            refitted = refit(check.best)
            if refitted is not check.best:
                best, *others = _minima_under(refitted, others)
                check = self._forward_check(best, check.tol)
        return check, others

    def _checked(self, best: Iterate, others: Sequence[Iterate], details: dict[str, Any]) -> Solution:
        """Settles the forward error and the model of the noise, and returns a checked solution with the fit."""
        robust = with_robust_weights(best)
        diagnose(robust, others if robust is best else [], details)  # refuses early
        check, others = self._settled(best, others)
        priors = {name: vars(prior) for name, prior in check.best.problem.priors.chosen.items()}
        details = details | {"forward_shift": check.error.shift, "smoothing": priors}
        aliases = find_aliases(check.best, check.solutions)
        result = diagnose(check.best, [*others, *aliases.rivals], details, check.widening, final=True)
        result = replace(result, notes=(*result.notes, *aliases.notes))
        own = check.solutions[0]
        if self.experiments[0].settings:  # the fields to return are those at the file's own values of the parameters
            own = self._solve(at_values(self.statement, check.best.prediction.values), check.tol)
        audit = own.report.audit
        if len(check.solutions) > 1:
            audit += f", as in each of the {len(check.solutions)} experiments"
        if check.error.excess <= 1:
            audit += "; the fitted values agree with that at the readings"
        else:
            fault = "the forward error is not small beside the noise: it could move the estimates by"
            result = replace(result, faults=(*result.faults, f"{fault} {check.error.shift:.2g} errors."))
        return replace(own, fit=result, report=replace(own.report, audit=audit))


def _with_dependent_errors(best: Iterate) -> Iterate:
    """The fit repeated under any correlation or other pattern that its residuals show.

    A fit with faults is spared that, since its residuals are no noise.
    """
    if any(faults_of(best)):
        return best
    return without_estimated_weights(with_pattern_allowed(with_correlation(best)))


def _minima_under(refitted: Iterate, others: Sequence[Iterate]) -> list[Iterate]:
    """A fit under a new likelihood, and the best of the other minima found again under it, in order of cost."""
    problem = refitted.problem
    minima = [refitted]
    for other in sorted((other for other in others if other.converged), key=lambda other: other.cost)[:_RIVALS]:
        with suppress(Unsolvable):
            minima.append(fisher_scoring(problem, other.position, problem.model.predict(other.prediction.values)))
    return sorted(minima, key=lambda minimum: minimum.cost)


def _covers(old: Expansion, new: Expansion) -> bool:
    """Whether the spans of the old series will do for those of the new."""
    for before, now in zip(old.spans, new.spans):
        length = before.upper - before.lower
        beyond = max(before.lower - now.lower, now.upper - before.upper)
        if beyond > _BEYOND_THE_SPAN * length or now.upper - now.lower < _USED_OF_THE_SPAN * length:
            return False
    return True
