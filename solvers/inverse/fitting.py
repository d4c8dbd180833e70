"""A fit from end to end: search, check the forward error at the estimate, tighten, and judge."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pdsl import defaults
from pdsl.language.errors import ConvergenceError, IdentifiabilityError, ProblemError
from pdsl.language.experiments import Experiment, at_values, experiments
from pdsl.language.statement import Statement
from pdsl.numerics.cosines import Expansion
from pdsl.results.measure import quadrature
from pdsl.results.solution import Solution
from pdsl.solvers.base import OutOfTime, Progress, Solver, Stalled, Task
from pdsl.solvers.collocation import FiniteDifferences
from pdsl.solvers.driver import make_task, solve
from pdsl.solvers.inverse.black_box import BlackBoxModel, readings_of
from pdsl.solvers.inverse.diagnostics import diagnose, is_cramped
from pdsl.solvers.inverse.discrete_model import DiscreteModel
from pdsl.solvers.inverse.empirical_bayes import EmpiricalBayes
from pdsl.solvers.inverse.forward_model import ForwardModel, JointModel, Unsolvable, Values
from pdsl.solvers.inverse.identifiability import check_determined
from pdsl.solvers.inverse.likelihood import Likelihood
from pdsl.solvers.inverse.multistart import Multistart
from pdsl.solvers.inverse.parameter_space import ParameterSpace, expansion_for, finer
from pdsl.solvers.inverse.scoring import InverseProblem, Iterate, fisher_scoring
from pdsl.solvers.inverse.structure import moves_a_place, suits_a_grid
from pdsl.solvers.methods import choose
from pdsl.solvers.neural import Pinn

_ROUNDS = 6
# The least noise that is estimated, in units of tol times the readings' spread. A grid beats tol at little cost.
_GRID_FLOOR, _FLOOR = 0.02, 0.5
_SHIFT = 0.1  # standard errors, by which the forward error may move the estimate
_BESIDE_NOISE = 0.2
_LEAST_TOL = 1e-11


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
    began, task = time.monotonic(), make_task(tol, seed, max_seconds, device)
    if statement.data is None:
        raise ProblemError(
            f"there are no data to identify {', '.join(statement.unknowns)} from. Add a line such as "
            "'data: readings.csv', or give values with --set or problem.replace."
        )
    run = _Fitting(statement, choose(statement, method), task, progress)
    try:
        with np.errstate(all="ignore"):
            solution = run.until_checked()
    except OutOfTime:
        message = f"the fit ran out of its {max_seconds:g} s. Allow a larger max_seconds.{run.reached()}"
        raise ConvergenceError(message) from None
    except ConvergenceError as error:
        raise ConvergenceError(f"the fit could not be checked: {error}{run.reached()}") from None
    except KeyboardInterrupt as interrupt:
        interrupt.solution = None  # type: ignore[attr-defined]  # a solve at trial values is no attempt at the fit
        raise
    except Stalled as stall:
        raise ConvergenceError(f"the fit failed. {stall}") from None
    except Unsolvable as failure:
        advice = "Give a guess at which it can be."
        raise ConvergenceError(
            f"the problem could not be solved where the fit needed it: {failure}. {advice}"
        ) from None
    solution = replace(solution, report=replace(solution.report, tol=task.tol, seconds=time.monotonic() - began))
    assert solution.fit
    if solution.fit.faults:
        reached = ", ".join(f"{name} = {estimate.value:.4g}" for name, estimate in solution.fit.parameters.items())
        faults = "".join(f"\n    {fault}" for fault in solution.fit.faults)
        raise ConvergenceError(
            f"the best fit found{reached and f', at {reached},'} is not a good one:{faults}", solution
        )
    return solution


class _Fitting:
    def __init__(
        self, statement: Statement, solver: Solver, task: Task, progress: Callable[[Progress], None] | None
    ) -> None:
        self.statement, self.solver, self.progress = statement, solver, progress
        self.task = replace(task, report=self._show)
        self.experiments = experiments(statement)
        self.on_grid = isinstance(solver, FiniteDifferences)
        self.likelihood = Likelihood(self.experiments, (_GRID_FLOOR if self.on_grid else _FLOOR) * task.tol)
        self.search: Multistart | None = None

    def _show(self, activity: str) -> None:
        if self.progress:
            self.progress(Progress(self.solver.name, activity, None, self._constants()))

    def _constants(self) -> dict[str, float]:
        best = self.search and self.search.best
        return {name: value for name, value in best.prediction.values.items() if not callable(value)} if best else {}

    def reached(self) -> str:
        """A sentence, after a space, on the best constants so far."""
        found = ", ".join(f"{name} = {value:.6g}" for name, value in self._constants().items())
        return found and f" Its best values so far, unchecked: {found}."

    def forward(self, statement: Statement, tol: float) -> Solution:
        task = self.task
        task.tick("solving")
        seconds = max(task.deadline - time.monotonic(), 1e-3)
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
            task.tick("solving")
            raise

    def build(self, some: Sequence[Experiment]) -> ForwardModel:
        models = [self._model(experiment) for experiment in some]
        return models[0] if len(models) == 1 else JointModel(models)

    def _model(self, experiment: Experiment) -> ForwardModel:
        if not moves_a_place(experiment.statement):
            if isinstance(self.solver, FiniteDifferences) and suits_a_grid(experiment):
                return DiscreteModel(experiment, self.solver, self.task)
            if isinstance(self.solver, Pinn):
                from pdsl.solvers.inverse.network_model import NetworkModel

                return NetworkModel(experiment, self.solver, self.task)
        return BlackBoxModel(experiment, self.forward, min(self.task.tol, 1e-6) if self.on_grid else self.task.tol)

    def until_checked(self) -> Solution:
        constants = len(self.statement.unknowns) - len(self.statement.functions)
        if len(self.likelihood.readings) < constants + self.likelihood.estimated.any():
            noise = " and the noise" if self.likelihood.estimated.any() else ""
            raise IdentifiabilityError(
                f"there are too few readings to determine {', '.join(self.statement.unknowns)}{noise}."
            )
        search = self._search(self._expansions({}))
        best = search.run()
        if wider := self._expansions(best.prediction.values):
            search = self._search(wider)
            best = search.run()
        while is_cramped(best):
            larger = {name: finer(expansion) for name, expansion in best.objective.space.expansions.items()}
            if not any(larger.values()):
                break
            search = self._search({name: larger[name] or old for name, old in best.objective.space.expansions.items()})
            best = search.run()
        if (sharper := best.objective.model.sharpened(best.prediction)) is not best.prediction:
            best = fisher_scoring(best.objective, best.place, sharper, spent=best.spent)
        check_determined(best)
        space = best.objective.space
        starts = [dict(zip(space.columns, space.natural(start)[: space.count].tolist())) for start in search.starts]
        details: dict[str, Any] = {"starts": starts, "experiments": len(self.experiments)}
        return self._checked(best, search.others, details)

    def _search(self, expansions: dict[str, Expansion]) -> Multistart:
        space = ParameterSpace(self.statement, expansions)
        model = self.build(self.experiments)
        self.search = Multistart(
            InverseProblem(model, space, self.likelihood, EmpiricalBayes(space), self.task), self.build
        )
        return self.search

    def _expansions(self, values: Values) -> dict[str, Expansion]:
        """Bases over what the fields cover at these values, or none if those of the values do that already."""
        statement, reached = self.statement, dict[str, tuple[float, float]]()
        fields = [name for name in statement.fields if any(name in u.of for u in statement.unknowns.values())]
        solutions = [self.forward(at_values(e.statement, values), 1e-2) for e in self.experiments if fields]
        for name in fields:
            parts = [quadrature(s.statement, [s.fields[name]]).values(s.fields[name]).ravel() for s in solutions]
            parts += [observed.values for observed, _ in self.likelihood.blocks if observed.name == name and not values]
            lower, upper = float(min(map(np.min, parts))), float(max(map(np.max, parts)))
            reached[name] = lower, upper if upper > lower else lower + (abs(lower) or 1.0)
        made = {name: expansion_for(statement, name, reached) for name in statement.functions}
        if values and all(_covers(values[name], expansion) for name, expansion in made.items()):
            return {}
        return made

    def _checked(self, best: Iterate, others: Sequence[Iterate], details: dict[str, Any]) -> Solution:
        objective, tol = best.objective, self.task.tol
        likelihood, model = objective.likelihood, objective.model
        diagnose(best, others, details)  # refuses early
        for attempt in range(_ROUNDS):
            values = best.prediction.values
            # Solved afresh and audited, so that they share nothing with the discretisation that the search froze.
            solutions = [self.forward(at_values(e.statement, values), tol) for e in self.experiments]
            gaps = np.concatenate([*map(readings_of, self.experiments, solutions)]) - best.prediction.fitted
            shift, beside = _influence(best, gaps * best.weights)
            noiseless = likelihood.is_exact(best.prediction.fitted, best.spent)
            excess = beside / 2 if noiseless else max(shift / _SHIFT, beside / _BESIDE_NOISE)
            if excess <= 1 or attempt == _ROUNDS - 1:
                break
            factor = float(np.clip(5 * excess, 10, 300) if self.on_grid else np.clip(2 * excess, 3, 10))
            apart = np.sqrt(np.mean(np.square(gaps / likelihood.spreads[likelihood.column])))
            if attempt or max(solution.error_estimate for solution in solutions) > apart / 3:
                tol = max(tol / factor, _LEAST_TOL)
            model.tighten(factor)
            # Cutting the frozen steps does not find a feature that the unknowns have moved off them.
            start = model.predict(values) if attempt and self.on_grid else model.adapted(best.prediction)
            best = fisher_scoring(objective, best.place, start, spent=best.spent)
        details |= {"forward_shift": shift, "smoothing": {n: vars(p) for n, p in objective.smoothing.priors.items()}}
        found = diagnose(best, others, details, float(np.hypot(1, shift)) if shift > _SHIFT else 1.0, profiling=True)
        if not excess <= 1:
            fault = (
                f"the forward error is not small beside the noise: it could move the estimates by {shift:.2g} errors."
            )
            found = replace(found, faults=(*found.faults, fault))
        if isinstance(self.solver, Pinn) and replace(self.solver, reference=True) != type(self.solver)():
            note = "the unknowns were trained with the default network. The options shaped only the final solution."
            found = replace(found, notes=(*found.notes, note))
        own = self.forward(at_values(self.statement, values), tol) if self.experiments[0].settings else solutions[0]
        audit = own.report.audit + (f", as in each of the {len(solutions)} experiments" if len(solutions) > 1 else "")
        audit += "; the fitted values agree with that at the readings" if excess <= 1 else ""
        return replace(own, fit=found, report=replace(own.report, audit=audit))


def _influence(local: Iterate, gaps: np.ndarray) -> tuple[float, float]:
    """By how many standard errors weighted errors of the readings move the estimate, and their own RMS."""
    root, parts = local.compressed(gaps)
    explained = np.linalg.qr(local.system[0])[0][: len(root)].T @ parts
    shift = np.linalg.norm(explained) / (max(local.spent, 1.0) ** 0.5 if local.stiffness.any() else 1.0)
    return float(shift), float(np.sqrt(np.mean(np.square(gaps))))


def _covers(old: Expansion, new: Expansion) -> bool:
    for before, now in zip(old.spans, new.spans):
        length = before.upper - before.lower
        beyond = max(before.lower - now.lower, now.upper - before.upper)
        if beyond > 0.15 * length or now.upper - now.lower < 0.4 * length:
            return False
    return True
