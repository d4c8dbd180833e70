"""A fit from end to end: search, check the forward error at the estimate, tighten, and diagnose."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pdsl import defaults
from pdsl.fields.base import Floats
from pdsl.language.errors import ConvergenceError, IdentifiabilityError, ProblemError
from pdsl.language.experiments import Experiment, at_values, experiments
from pdsl.language.statement import Statement
from pdsl.numerics.cosines import Expansion
from pdsl.results.fit import FitResult
from pdsl.results.measure import quadrature
from pdsl.results.solution import Solution
from pdsl.solvers.base import OutOfTime, Progress, Solver, Stalled, Task
from pdsl.solvers.discretisation.parameter_derivatives import Values
from pdsl.solvers.inverse.black_box import BlackBoxModel, Fields, check_inside, readings_of
from pdsl.solvers.inverse.correlation import with_correlation
from pdsl.solvers.inverse.diagnostics import diagnose, faults_of, needs_more_terms
from pdsl.solvers.inverse.empirical_bayes import EmpiricalBayes
from pdsl.solvers.inverse.forward_model import ForwardModel, JointModel, Unsolvable
from pdsl.solvers.inverse.identifiability import check_determined
from pdsl.solvers.inverse.likelihood import Likelihood
from pdsl.solvers.inverse.multistart import Multistart
from pdsl.solvers.inverse.outliers import without_outliers
from pdsl.solvers.inverse.parameter_space import ParameterSpace, expansion_for, with_more_terms
from pdsl.solvers.inverse.scoring import InverseProblem, Iterate, fisher_scoring
from pdsl.solvers.inverse.structure import at_generic_values, moves_a_place
from pdsl.solvers.methods import choose
from pdsl.solvers.settings import make_task
from pdsl.solvers.solving import solve


class _Effort(NamedTuple):
    """How far beyond tol a fit pushes its method."""

    noise_floor: float  # the least noise that is estimated, in units of tol times the readings' spread
    cheap_share: float  # of tol, to which a black box may go before it is shown to need to
    margin: float  # times the excess of the forward error, by which that is tightened,
    least_tightening: float  # within these limits
    most_tightening: float


_WHERE_CHEAP = _Effort(noise_floor=0.02, cheap_share=0.01, margin=5, least_tightening=10, most_tightening=300)
_WHERE_COSTLY = _Effort(noise_floor=0.5, cheap_share=1, margin=2, least_tightening=3, most_tightening=10)

# How small the forward error must be at the readings.
_SHIFT = 0.1  # standard errors, by which it may move the estimates
_BESIDE_NOISE = 0.2  # of the noise, which it then inflates by 2%
_BESIDE_FLOOR = 2.0  # of the noise floor, where the readings have no noise of their own
_ROUNDS = 6  # of tightening
_LEAST_TOL = 1e-11
_TO_BLAME = 1 / 3  # of a disagreement: a checked solve whose own estimate is larger must be tightened too
_RIVALS = 2  # other minima that are followed up when the model of the noise changes
_LEAST_SECONDS = 1e-3  # for a solve that starts at the deadline, and so ends at once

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
    # Equal guesses for two materials would hide the jump between them from the choice of a method.
    run = _FitRun(statement, choose(at_generic_values(statement), method), task, progress)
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
    assert solution.fit
    if solution.fit.faults:
        raise ConvergenceError(_bad_fit_message(solution.fit), solution)
    return solution


def _bad_fit_message(result: FitResult) -> str:
    values = ", ".join(f"{name} = {estimate.value:.4g}" for name, estimate in result.parameters.items())
    where = f", at {values}," if values else ""
    faults = "".join(f"\n    {fault}" for fault in result.faults)
    return f"the best fit found{where} is not a good one:{faults}"


class _ForwardError(NamedTuple):
    """How the fitted values differ from checked solves at the same values of the unknowns."""

    shift: float  # standard errors, by which the difference would move the estimates
    excess: float  # over what can be tolerated
    relative: float  # its RMS over the readings' spread


class _FitRun:
    """One fit's way to a checked answer."""

    def __init__(
        self, statement: Statement, solver: Solver, task: Task, progress: Callable[[Progress], None] | None
    ) -> None:
        self.statement = statement
        self.solver = solver
        self.progress = progress
        self.task = replace(task, report=self._show)
        self.experiments = experiments(statement)
        self.effort = _WHERE_CHEAP if solver.beats_tol_cheaply(statement) else _WHERE_COSTLY
        self.likelihood = Likelihood(self.experiments, self.effort.noise_floor * task.tol)
        self.search: Multistart | None = None

    def until_checked(self) -> Solution:
        self._check_readings()
        search = self._best_search()
        best = search.best
        assert best
        accurate = best.problem.model.with_accurate_jacobian(best.prediction)
        if accurate is not best.prediction:
            best = fisher_scoring(best.problem, best.position, accurate, dof=best.dof)
        check_determined(best)
        space = best.problem.space
        starts = [{u.name: space.values(start)[u.name] for u in space.constants} for start in search.starts]
        return self._checked(
            _under_a_better_noise_model(best, search.others), {"starts": starts, "experiments": len(self.experiments)}
        )

    def best_so_far(self) -> str:
        """A sentence, after a space, on the best constants so far. Empty if there are none."""
        found = ", ".join(f"{name} = {value:.6g}" for name, value in self._best_constants().items())
        return found and f" Its best values so far, unchecked: {found}."

    def _best_constants(self) -> dict[str, float]:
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
        seconds = max(task.deadline - time.monotonic(), _LEAST_SECONDS)
        try:
            return solve(
                statement,
                self.solver,
                tol=tol,
                seed=task.seed,
                max_seconds=seconds,
                device=task.device,
                progress=self.progress,
            )
        except ConvergenceError:
            task.tick("solving")  # if it ran out of time, so has the fit
            raise

    def _trial_fields(self, statement: Statement, tol: float, checked: bool) -> Fields:
        """The solution at some trial values, which need not be checked where the method can do without."""
        fields = None if checked else self.solver.unchecked_fields(statement, replace(self.task, tol=tol))
        return fields or self._solve(statement, tol).fields

    def _model_of(self, some: Sequence[Experiment]) -> ForwardModel:
        """For each experiment the method's own model, or else a black box."""
        models = []
        for experiment in some:
            own = None if moves_a_place(experiment.statement) else self.solver.forward_model(experiment, self.task)
            tol = self.task.tol
            models.append(own or BlackBoxModel(experiment, self._trial_fields, tol, self.effort.cheap_share * tol))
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
        space = ParameterSpace(self.statement, expansions)
        model = self._model_of(self.experiments)
        problem = InverseProblem(model, space, self.likelihood, EmpiricalBayes(space), self.task)
        self.search = Multistart(problem, self._model_of)
        return self.search.run()

    def _expansions(self, values: Values) -> dict[str, Expansion]:
        """Series over what the fields cover at these values, or none if those of the values do that already."""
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

    def _checked(self, minima: Sequence[Iterate], details: dict[str, Any]) -> Solution:
        """Tightens the model until it agrees with checked solves, and returns one of those with the fit.

        The first of the `minima` is the best.
        """
        best, *others = minima
        problem, effort = best.problem, self.effort
        diagnose(best, others, details)  # refuses early
        tol = self.task.tol
        for attempt in range(_ROUNDS):
            values = best.prediction.values
            # Solved afresh and audited, so that they share nothing with the discretisation that the search froze.
            solutions = [self._solve(at_values(each.statement, values), tol) for each in self.experiments]
            readings = [
                readings_of(e, s.statement, s.fields) for e, s in zip(problem.likelihood.experiments, solutions)
            ]
            error = _forward_error(best, np.concatenate(readings))
            if error.excess <= 1 or attempt == _ROUNDS - 1:
                break
            factor = float(np.clip(effort.margin * error.excess, effort.least_tightening, effort.most_tightening))
            if attempt or max(solution.error_estimate for solution in solutions) > _TO_BLAME * error.relative:
                tol = max(tol / factor, _LEAST_TOL)
            problem.model.tighten(factor)
            # Refining the old discretisation does not find a feature that the unknowns have moved off it.
            afresh = attempt and effort is _WHERE_CHEAP
            start = problem.model.predict(values) if afresh else problem.model.adapted(best.prediction)
            best = fisher_scoring(problem, best.position, start, dof=best.dof)

        priors = {name: vars(prior) for name, prior in problem.priors.chosen.items()}
        details = details | {"forward_shift": error.shift, "smoothing": priors}
        widening = float(np.hypot(1, error.shift)) if error.shift > _SHIFT else 1.0
        result = diagnose(best, others, details, widening, final=True)
        # Where the data set a parameter, the fields to return are those at the file's own value of it.
        own = self._solve(at_values(self.statement, values), tol) if self.experiments[0].settings else solutions[0]
        audit = own.report.audit
        if len(solutions) > 1:
            audit += f", as in each of the {len(solutions)} experiments"
        if error.excess <= 1:
            audit += "; the fitted values agree with that at the readings"
        else:
            fault = f"the forward error is not small beside the noise: it could move the estimates by {error.shift:.2g}"
            result = replace(result, faults=(*result.faults, f"{fault} errors."))
        return replace(own, fit=result, report=replace(own.report, audit=audit))


def _under_a_better_noise_model(best: Iterate, others: Sequence[Iterate]) -> list[Iterate]:
    """The best minimum without outliers and with any correlation, and then those of the others that can rival it.

    The residuals of a bad fit are no noise, so they get no correlation.
    """
    refined = without_outliers(best)
    if not any(faults_of(refined)):
        refined = with_correlation(refined)
    if refined is best:
        return [best, *others]
    # Costs under two likelihoods cannot be compared, so the nearest other minima are found again under the new one.
    problem = refined.problem
    minima = [refined]
    for other in sorted((other for other in others if other.converged), key=lambda other: other.cost)[:_RIVALS]:
        with suppress(Unsolvable):
            minima.append(fisher_scoring(problem, other.position, problem.model.predict(other.prediction.values)))
    return sorted(minima, key=lambda minimum: minimum.cost)


def _forward_error(best: Iterate, checked_readings: Floats) -> _ForwardError:
    """Measures the fitted values against those of checked solves."""
    likelihood = best.problem.likelihood
    gaps = checked_readings - best.prediction.fitted
    weighted = gaps * best.weights
    reduced_jacobian, reduced_gaps = best.reduced(weighted)
    explained = np.linalg.qr(best.matrix)[0][: len(reduced_jacobian)].T @ reduced_gaps
    shift = float(np.linalg.norm(explained))
    if best.prior_weights.any():  # a function's band is read point by point, so the mean shift counts
        shift /= max(best.dof, 1.0) ** 0.5
    beside_noise = _rms(likelihood.decorrelated(weighted))
    if likelihood.is_exact(best.prediction.fitted, best.dof):
        excess = beside_noise / _BESIDE_FLOOR
    else:
        excess = max(shift / _SHIFT, beside_noise / _BESIDE_NOISE)
    return _ForwardError(shift, excess, _rms(gaps / likelihood.spreads[likelihood.column]))


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _covers(old: Expansion, new: Expansion) -> bool:
    """Whether the spans of the old series will do for those of the new."""
    for before, now in zip(old.spans, new.spans):
        length = before.upper - before.lower
        beyond = max(before.lower - now.lower, now.upper - before.upper)
        if beyond > _BEYOND_THE_SPAN * length or now.upper - now.lower < _USED_OF_THE_SPAN * length:
            return False
    return True
