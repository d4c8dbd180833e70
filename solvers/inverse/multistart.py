"""The search for the best fit: a few starts always, and many while the best does not look like noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.experiments import Experiment
from pdsl.language.statement import TIME, Frozen
from pdsl.solvers.inverse.forward_model import ForwardModel, Prediction, Unsolvable
from pdsl.solvers.inverse.likelihood import Likelihood
from pdsl.solvers.inverse.scoring import InverseProblem, Iterate, fisher_scoring, multiple_shooting
from pdsl.solvers.inverse.structure import is_affine

_FIRST_STARTS = 3  # beside the guess
_MORE_STARTS = 18
_COSTLY_STARTS = 3
_FAR = 0.3  # of the readings' spread
_SAME = 3.0  # standard errors, within which a descent is bound for the best place so far
_BASIN = 0.3  # of the change in the readings
_WIDENING = (1.6, 4.0)  # of a series of an ODE, which may be chaotic, and of one that costs a grid
_NEARLY_EXACT = 1e-3  # of the readings' spread: a pattern this faint may be the solver's own

Build = Callable[[Sequence[Experiment]], ForwardModel]


@dataclass
class Multistart:
    objective: InverseProblem
    build: Build
    best: Iterate | None = None
    others: list[Iterate] = field(default_factory=list)  # the ends of the other descents
    starts: list[Floats] = field(default_factory=list)
    failure: str = ""

    def run(self) -> Iterate:
        """Raises Unsolvable if no start can be solved."""
        space, model = self.objective.space, self.objective.model
        generator = np.random.default_rng(self.objective.task.seed)
        self._try(space.guess, "shooting")
        if self.best and self.best.converged and model.affine and not self.objective.likelihood.varies:
            return self.best  # linear least squares have one minimum
        if space.count and not (space.expansions and self.best):
            cheap = self.best is None or model.is_cheap(self.best.prediction)
            for start in space.scattered(generator, _FIRST_STARTS) if cheap else ():
                self._try(start, "shooting")
            more = [space.guess, *space.scattered(generator, _MORE_STARTS if cheap else _COSTLY_STARTS, decades=3)]
            for number, start in enumerate(more):
                if self._is_convincing():
                    break
                self._try(start, "plain" if number % 2 else "widening")
        elif self.best is None or self.objective.likelihood.closeness(self.best.prediction.fitted) > _FAR:
            self._try(space.guess, "widening")
        if self.best is None:
            raise Unsolvable(self.failure)
        return self.best

    def _is_convincing(self) -> bool:
        if self.best is None or not self.best.converged:
            return False
        likelihood, fitted, spent = self.objective.likelihood, self.best.prediction.fitted, self.best.spent
        if (likelihood.scatter(fitted, spent) < _NEARLY_EXACT * likelihood.spreads).all():
            return True
        if not likelihood.estimated.any():
            return likelihood.misfit(fitted, spent)[1] > 1e-3
        explained = (likelihood.scatter(fitted, spent) < 0.7 * likelihood.spreads).any()
        return bool(explained) and likelihood.pattern(fitted, spent)[1] < 2.5

    @cached_property
    def _rough(self) -> InverseProblem:
        """Far from the answer, a noise that follows the fitted value misleads, and so does a function's detail."""
        objective, likelihood = self.objective, self.objective.likelihood
        if likelihood.varies or (objective.space.expansions and not likelihood.estimated.all()):
            return replace(objective, likelihood=Likelihood(likelihood.experiments, likelihood.floor, estimating=True))
        return objective

    def _arrived(self, place: Floats) -> bool:
        return self.best is not None and self.best.converged and self.best.distance(place) < _SAME

    def _hopeless(self, local: Iterate) -> bool:
        if self._bound_for_best(local):
            return True
        alike = self.best is not None and local.objective is self.best.objective
        return alike and self.best is not None and local.promise < 0.01 * (local.cost - self.best.cost - 10)

    def _no_twin(self, local: Iterate) -> bool:
        """Also where the best fit's own linear model gives the readings, since from there every step leads to it."""
        assert self.best
        best, moved = self.best, local.place - self.best.place
        linear = best.prediction.jacobian @ (moved * self.objective.space.slopes(best.place)) * best.weights
        true = (local.prediction.fitted - best.prediction.fitted) * best.weights
        return bool(np.linalg.norm(true - linear) < _BASIN * np.linalg.norm(linear)) or self._hopeless(local)

    def _try(self, start: Floats, how: str) -> None:
        self.starts.append(start)
        space, model = self.objective.space, self.objective.model
        try:
            begun = multiple_shooting(self._rough, start, self._arrived) if how == "shooting" else None
            start = start if how == "shooting" else self._scaled(start)
            start = self._widened(start) if how == "widening" else start
            place, prediction = begun or self._scouted(start) or (start, model.predict(space.values(start)))
            if self._arrived(place):
                return
            local = fisher_scoring(self._rough, place, prediction, 100 if self.best is None else 40, self._hopeless)
            if self._rough is not self.objective and not self._bound_for_best(local):
                if self.best is None:
                    self.objective.likelihood.check_noise(local.prediction.fitted)
                local = fisher_scoring(self.objective, local.place, local.prediction, 60, self._hopeless, local.spent)
        except Unsolvable as failure:
            self.failure = self.failure or str(failure)
            return
        if not self._bound_for_best(local):
            ranked = sorted([local, *filter(None, [self.best])], key=lambda other: other.cost)
            self.best, self.others = ranked[0], self.others + ranked[1:]

    def _scouted(self, start: Floats) -> tuple[Floats, Prediction] | None:
        """Once the best fit looks like noise, a start only looks for its twin, and the best's grid will do for that."""
        if self.best is None or not self._is_convincing():
            return None
        space, model = self.objective.space, self.objective.model
        try:
            prediction = model.predict(space.values(start), self.best.prediction)
            local = fisher_scoring(self._rough, start, prediction, 20, self._no_twin, adapting=False)
            if self._no_twin(local):
                return self.best.place, self.best.prediction
            return local.place, model.adapted(local.prediction)
        except Unsolvable:
            return None

    def _bound_for_best(self, local: Iterate) -> bool:
        if self.best and local.objective is self.best.objective and local.cost < self.best.cost - 1:
            return False
        return self._arrived(local.place) or self._arrived(local.step(np.inf)[0])

    @cached_property
    def _linear(self) -> list[int]:
        """Constants in which the readings are linear all together, such as amplitudes."""
        names, experiments = list[str](), self.objective.likelihood.experiments
        for unknown in () if experiments[0].statement.placing else self.objective.space.constants:
            if all(is_affine(experiment, [*names, unknown.name]) for experiment in experiments):
                names.append(unknown.name)
        return [self.objective.space.columns[name].start for name in names]

    def _scaled(self, place: Floats) -> Floats:
        """Solves for those first. With an amplitude far too large, a descent would flee to where nothing is felt."""
        space, likelihood = self.objective.space, self.objective.likelihood
        if not self._linear:
            return place
        prediction, spreads = self.objective.model.predict(space.values(place)), likelihood.spreads[likelihood.column]
        columns = prediction.jacobian[:, self._linear] / spreads[:, None]
        norms = np.linalg.norm(columns, axis=0) + 1e-300
        constants = space.natural(place)[: space.count]
        misses = (likelihood.readings - prediction.fitted) / spreads
        constants[self._linear] += np.linalg.lstsq(np.nan_to_num(columns / norms), misses, rcond=1e-6)[0] / norms
        found = np.append(space.place_of(constants)[: space.count], place[space.count :])
        return found if ((space.lower <= found) & (found <= space.upper)).all() else place

    def _widened(self, place: Floats) -> Floats:
        """Fits ever more of a series from its beginning, so that the fit never loses its phase."""
        for objective in self._beginnings:
            place = fisher_scoring(objective, place, objective.model.predict(objective.space.values(place)), 8).place
        return place

    @cached_property
    def _beginnings(self) -> list[InverseProblem]:
        likelihood, found = self.objective.likelihood, list[InverseProblem]()
        statement = likelihood.experiments[0].statement
        if statement.placing or any(TIME not in observed.points for observed, _ in likelihood.blocks):
            return []
        lower = statement.domain[TIME][0]
        if any(condition.fixed.get(TIME, lower) != lower for condition in statement.conditions):
            return []
        times = np.sort(np.concatenate([observed.points[TIME] for observed, _ in likelihood.blocks]))
        space = self.objective.space
        count = max(3.0 * space.count + 20 * len(space.expansions) + 2 * len(likelihood.blocks), len(times) / 50)
        while count < 0.8 * len(times):
            early = [part for part in (_until(e, times[int(count)]) for e in likelihood.experiments) if part.observed]
            if times[int(count)] > lower:
                rough = Likelihood(early, likelihood.floor, estimating=True)
                found.append(replace(self.objective, model=self.build(early), likelihood=rough))
            count *= _WIDENING[bool(statement.space)]
        return found


def _until(experiment: Experiment, end: float) -> Experiment:
    statement, observed = experiment.statement, []
    for whole in experiment.observed:
        if (kept := whole.points[TIME] <= end).any():
            points = {name: values[kept] for name, values in whole.points.items()}
            observed.append(replace(whole, rows=whole.rows[kept], points=points, values=whole.values[kept]))
    lower, upper = statement.domain[TIME]
    domain = Frozen({**statement.domain, TIME: (lower, min(end, upper))})
    return Experiment(experiment.settings, replace(statement, domain=domain), tuple(observed))
