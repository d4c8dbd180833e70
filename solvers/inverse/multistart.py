"""The global search, by multistart: a few starts always, and many while the best fit does not look like noise.

Starts form a Latin hypercube, as advised by Raue et al., Lessons learned from quantitative dynamical modeling in
systems biology, PLoS ONE 8 (2013).

A start is a position in the search coordinates, and a descent is Fisher scoring (Gauss-Newton) from it. An `Iterate` is
a position with its prediction and its cost, the negative log posterior. A twin is a distinct minimum that fits as well
as the best. A horizon is the problem cut off at an earlier time. A reading is a measured value, and a column is all
those of one quantity. A column's spread is the standard deviation of its readings, and its scatter that of its
residuals. A deviation is the standard deviation of the noise.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.inverse.forward_model import Prediction, Unsolvable
from pdsl.solvers.inverse.likelihood import Likelihood
from pdsl.solvers.inverse.scoring import InverseProblem, Iterate, fisher_scoring
from pdsl.solvers.inverse.starts import (
    ModelBuilder,
    growing_horizons,
    linear_constants,
    multiple_shooting,
    with_linear_constants_solved,
    with_noise_fitted,
)

Approach = Literal["shooting", "direct", "horizons"]  # how a start is prepared for scoring

_FIRST_STARTS = 3  # beside the guess, to notice a twin of the best fit
_MORE_STARTS = 18  # which, on a cheap model, take a few seconds
_MORE_COSTLY_STARTS = 3
_FAR_DECADES = 3  # from its guess, for the further starts of a constant that has no range

# Steps of scoring. A later start gets fewer, since one that crawls seldom beats the best.
_FIRST_STEPS = 100
_LATER_STEPS = 40
_FINAL_STEPS = 60  # under the stated noise, after those under a rough one
_TWIN_STEPS = 20
_HORIZON_STEPS = 8

# What a fit must be like to end the search.
_NEARLY_EXACT = 1e-3  # of the readings' spread: a pattern this faint may be the solver's own
_PLAUSIBLE_CHANCE = 1e-3  # of its misfit, under the stated noise
_EXPLAINED = 0.7  # of a column's spread: a smaller scatter explains at least half of its variance
_NO_PATTERN = 2.5  # standard errors of the correlation of neighbouring residuals
_AGREEING_STARTS = 6  # so that at least one has come from far away, beside the guess twice
_CLOSE = 0.05  # of a column's spread
_FAR_OFF = 0.3  # of the readings' spread: a function's fit that misses by more gets a second start

# When a descent is not worth finishing.
_SAME_MINIMUM = 3.0  # standard errors from the best fit
_SAME_BASIN = 0.3  # the relative error with which the best fit's Jacobian still predicts the readings
_CLEARLY_BETTER = 1.0  # a difference of cost that no rounding or change of mesh explains
_RIVAL_COST = 10.0  # within this of the best, a minimum may be worth reporting
_OPTIMISM = 100.0  # a descent may still gain so many times what it predicts


@dataclass
class Multistart:
    """One search, with what it has found so far.

    `problem` has the forward model, the likelihood, and the `space` of coordinates, whose `expansions` are the series
    of any unknown functions. `build` makes the forward model of a horizon.
    """

    problem: InverseProblem
    build: ModelBuilder
    best: Iterate | None = None
    others: list[Iterate] = field(default_factory=list)  # the ends of the other descents
    starts: list[Floats] = field(default_factory=list)
    failure: str = ""  # why the first start that failed did so

    def run(self) -> Iterate:
        """The best fit found. Raises Unsolvable if no start can be solved."""
        space, likelihood = self.problem.space, self.problem.likelihood
        self._try(space.guess, "shooting")
        if self.best and self.best.converged and self.problem.model.affine and not likelihood.varies:
            return self.best  # linear least squares have one minimum
        if space.constant_count and not (space.expansions and self.best):
            self._try_scattered_starts()
        elif self.best is None or likelihood.closeness(self.best.prediction.fitted) > _FAR_OFF:
            self._try(space.guess, "horizons")
        if self.best is None:
            raise Unsolvable(self.failure)
        if not (self.best.converged or space.expansions):  # it may be a later start, whose few steps ran out
            self.best = fisher_scoring(self.problem, self.best.position, self.best.prediction, _FIRST_STEPS)
        return self.best

    def _try_scattered_starts(self) -> None:
        """Tries a few random starts if the model is cheap, then further ones until the residuals look like noise."""
        space = self.problem.space
        generator = np.random.default_rng(self.problem.task.seed)
        cheap = self.best is None or self.problem.model.is_cheap(self.best.prediction)
        if cheap:
            for start in space.latin_hypercube(generator, _FIRST_STARTS):
                self._try(start, "shooting")
        more = space.latin_hypercube(generator, _MORE_STARTS if cheap else _MORE_COSTLY_STARTS, _FAR_DECADES)
        for number, start in enumerate([space.guess, *more]):
            if self._looks_like_noise() or self._has_one_minimum():
                break
            self._try(start, "direct" if number % 2 else "horizons")

    def _looks_like_noise(self) -> bool:
        """Whether the best fit leaves residuals that no better one could explain."""
        if self.best is None or not self.best.converged:
            return False
        likelihood, fitted, dof = self.best.likelihood, self.best.prediction.fitted, self.best.dof
        scatter = likelihood.scatter(fitted, dof) / likelihood.spreads
        if (scatter < _NEARLY_EXACT).all():
            return True
        if not likelihood.adjustable.any():
            return likelihood.misfit(fitted, dof).chance > _PLAUSIBLE_CHANCE
        explained = bool((scatter < _EXPLAINED).any())
        return explained and likelihood.autocorrelation(fitted, dof).significance < _NO_PATTERN

    def _has_one_minimum(self) -> bool:
        """Whether many starts have led to one close fit and none to a rival, so that its pattern is not the search's.

        A start that strands where the fit explains hardly anything is no rival.
        """
        if self.best is None or self.failure or len(self.starts) - len(self.others) < _AGREEING_STARTS:
            return False
        likelihood = self.best.likelihood
        scatter = likelihood.scatter(self.best.prediction.fitted, self.best.dof)
        are_stranded = (likelihood.closeness(other.prediction.fitted) > _EXPLAINED for other in self.others)
        return bool((scatter < _CLOSE * likelihood.spreads).all()) and all(are_stranded)

    def _try(self, start: Floats, approach: Approach) -> None:
        """Descends from a start, and ranks where it ends."""
        start = start.copy()
        for name in self.problem.likelihood.own_unknowns:  # which are fitted anew at the end of each rough descent
            columns = self.problem.space.columns[name]
            start[columns] = (self.best.position if self.best else self.problem.space.guess)[columns]
        self.starts.append(start)
        try:
            position, prediction = self._prepared(start, approach)
            if self._is_at_best(position):
                return
            end = self._descent(position, prediction)
        except Unsolvable as failure:
            self.failure = self.failure or str(failure)
            return
        if self._is_bound_for_best(end):
            return
        if self.best is not None and self.best.cost < end.cost:
            self.others.append(end)
        else:
            self.others += [self.best] if self.best else []
            self.best = end

    def _prepared(self, start: Floats, approach: Approach) -> tuple[Floats, Prediction]:
        """The position from which to score, with its prediction.

        "shooting" moves the start by multiple shooting, where the model can. "direct" solves for the constants that
        enter linearly, and "horizons" then also fits ever longer parts of the record.
        """
        if approach == "shooting":
            if shot := multiple_shooting(self._rough, start, self._is_at_best):
                return shot
        else:
            start = with_linear_constants_solved(self.problem, start, self._linear_constants)
        for early in self._horizons if approach == "horizons" else ():
            prediction = early.model.predict(early.space.values(start))
            start = fisher_scoring(early, start, prediction, _HORIZON_STEPS).position
        return self._toward_a_twin(start) or (start, self.problem.model.predict(self.problem.space.values(start)))

    def _descent(self, position: Floats, prediction: Prediction) -> Iterate:
        """The end of Fisher scoring from here: on the `_rough` problem, and then under the stated noise if that
        differs.
        """
        steps = _FIRST_STEPS if self.best is None else _LATER_STEPS
        end = fisher_scoring(self._rough, position, prediction, steps, self._is_hopeless)
        if self._rough is self.problem or self._is_bound_for_best(end):
            return end
        if self.best is None:
            self.problem.likelihood.at(end.prediction.values).check_noise(end.prediction.fitted)
        position, prediction = with_noise_fitted(self.problem, end.position, end.prediction)
        return fisher_scoring(self.problem, position, prediction, _FINAL_STEPS, self._is_hopeless, end.dof)

    def _toward_a_twin(self, start: Floats) -> tuple[Floats, Prediction] | None:
        """Where a start leads on the best fit's mesh, which is cheap and will do to look for a twin of a good fit.

        None while the best fit does not look like noise, or if that mesh fails.
        """
        if self.best is None or not self._looks_like_noise():
            return None
        model = self.problem.model
        try:
            prediction = model.predict(self.problem.space.values(start), self.best.prediction)
            end = fisher_scoring(self._rough, start, prediction, _TWIN_STEPS, self._is_no_twin, adapting=False)
            if self._is_no_twin(end):
                return self.best.position, self.best.prediction
            return end.position, model.adapted(end.prediction)
        except Unsolvable:
            return None

    @cached_property
    def _rough(self) -> InverseProblem:
        """The problem with one estimated deviation for each column, where the stated noise would mislead.

        Far from the answer, a noise that follows the fitted value or holds unknowns does. A small one makes a function
        wiggle.
        """
        likelihood = self.problem.likelihood
        if not likelihood.is_least_squares or (self.problem.space.expansions and not likelihood.estimated.all()):
            rough = Likelihood(likelihood.experiments, likelihood.floor, estimating=True)
            return replace(self.problem, likelihood=rough)
        return self.problem

    @cached_property
    def _linear_constants(self) -> list[int]:
        return linear_constants(self.problem)

    @cached_property
    def _horizons(self) -> list[InverseProblem]:
        return growing_horizons(self.problem, self.build)

    def _is_at_best(self, position: Floats) -> bool:
        """Whether the position is within a few standard errors of a best fit that has converged."""
        return self.best is not None and self.best.converged and self.best.distance(position) < _SAME_MINIMUM

    def _is_bound_for_best(self, iterate: Iterate) -> bool:
        """Whether the iterate is at the best fit, or its next undamped step is, without being clearly better."""
        best = self.best
        if best and iterate.problem is best.problem and iterate.cost < best.cost - _CLEARLY_BETTER:
            return False
        return self._is_at_best(iterate.position) or self._is_at_best(iterate.step(np.inf)[0])

    def _is_hopeless(self, iterate: Iterate) -> bool:
        """Whether a descent at this iterate will only find the best fit again, or is settling at a far higher cost."""
        if self._is_bound_for_best(iterate):
            return True
        if self.best is None or iterate.problem is not self.best.problem:
            return False
        return _OPTIMISM * iterate.greatest_decrease < iterate.cost - self.best.cost - _RIVAL_COST

    def _is_no_twin(self, iterate: Iterate) -> bool:
        """Whether a descent at this iterate cannot end at a twin.

        It cannot if it is hopeless, or if the best fit's Jacobian predicts its readings, so that it lies in that basin.
        """
        assert self.best
        best = self.best
        linear = best.linear_change((iterate.position - best.position) * self.problem.space.slopes(best.position))
        error = np.linalg.norm(best.true_change(iterate.prediction) - linear)
        return bool(error < _SAME_BASIN * np.linalg.norm(linear)) or self._is_hopeless(iterate)
