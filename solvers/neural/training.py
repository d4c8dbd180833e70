"""Trains a dense network, or the user's own module, exactly as a recipe prescribes, in rounds of optimiser steps.

A recipe is options that choose the optimiser, the spacing of points or the number of steps. A model is the networks of
all fields, and its residual is weighted to be about a relative error. After each round it is tested on a survey, a
large set of fresh points. A candidate is an answer offered to the driver, which sends back its error. The `memo` keeps
what a checkpoint needs.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf, isfinite

import numpy as np

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.residuals.batch import CollocationBatch
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.fields.network import NetworkField
from pdsl.numerics.gradient_descent import GradientOptimiser
from pdsl.numerics.levenberg import Levenberg
from pdsl.results.work import Work
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import Candidate, Candidates, Stalled, Task
from pdsl.solvers.neural.collocation import AdaptiveCollocation, worst_relation
from pdsl.solvers.neural.dense_models import DenseModels
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.marching import FittedWindows
from pdsl.solvers.neural.methods import Pinn
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.objective import Objective
from pdsl.solvers.neural.recipe_points import DRAWN_PEAKS, stated_points
from pdsl.solvers.neural.refinement import compared
from pdsl.solvers.neural.stability import MARKED, GrowingMode, instability, may_be_unstable
from pdsl.solvers.neural.stalls import ANOTHER_NETWORK
from pdsl.solvers.neural.windows import TimeWindow

_STEPS_IN_A_ROUND = {"lm": 10, "lbfgs": 200, "adam": 200, "gd": 200}  # so that a survey costs little beside them
_PATIENCE = {"lm": 8, "lbfgs": 15, "adam": 40, "gd": 40}  # rounds in which the residual must fall by `_PROGRESS`
_PROGRESS = 1.5
_SETTLED = 1e-2  # a residual below this is that of one steady state
_DEEPEST_CUT = 0.03  # of the residual, from one candidate to the next, so that a wrong estimate cannot delay them long
_BLIND_CUT = 0.5  # where there is no estimate


def trained(formulation: Formulation, options: Pinn, task: Task) -> Candidates:
    """Yields a candidate whenever the residual has fallen enough, or with `steps` set, only after exactly that many."""
    training = DenseTraining(formulation, options, task)
    earlier = training.earlier

    def candidate(residual: float, model: Model) -> Candidate:
        """The model as a candidate. Raises a stall if it is an unstable steady state that no guess has chosen."""
        unstable = training.instability(model) if residual < _SETTLED else None
        if unstable and not formulation.start:
            raise unstable.refusal(formulation)
        details = {"weights": len(model.weights), "steps": training.steps, "residual": residual}
        stages = [(old_residual, formulation.present(old.fields)) for old_residual, old in earlier]
        fitted = FittedWindows((TimeWindow(0.0, 1.0, model),), model.fields)
        compare = partial(compared, formulation, task, fitted, residual, stages)
        notes = (MARKED,) if unstable else ()
        return Candidate(formulation.present(model.fields), compare, details, notes, training.revisit)

    wanted = inf  # the residual at which the next candidate is worth its check
    offered = inf  # that of the last one
    least = inf  # error so far
    for residual, model in training.improvements():
        if residual < (earlier[-1][0] / 2 if earlier else inf):
            if options.steps is None and residual <= wanted:
                error = yield candidate(residual, model)
                offered = residual
                wanted = residual * max(_DEEPEST_CUT, task.tol / error if isfinite(error) else _BLIND_CUT)
                least = min(least, error)
            earlier.append((residual, model))
    residual, model = training.last if options.steps else training.best
    if residual < offered:
        least = min(least, (yield candidate(residual, model)))
    if options.steps and training.steps >= options.steps:
        raise Stalled(f"Its {options.steps:,} steps are done. Allow more steps.{looser_tol(least)}")
    raise Stalled(
        f"Its residual stays at {residual:.1e}, most of it in {training.worst}. {ANOTHER_NETWORK}{looser_tol(least)}"
    )


class DenseTraining:
    """The state of a training run. `best` and `last` are each a residual on fresh points, and its model."""

    def __init__(self, formulation: Formulation, options: Pinn, task: Task) -> None:
        """Starts from random networks, or from the checkpoint in the task's memo. The `formulation` is the problem
        in terms of the networks, and `options` are the user's settings.
        """
        self._formulation = formulation
        self._options = options
        self._task = task
        statement = formulation.statement
        # The 2 gives a stream apart from those of the grown networks, which use 0 and 1.
        self._random = np.random.default_rng([task.seed, 2])
        residuals = Residuals(statement, formulation.scales, task.device, layers=formulation.layers)
        self._points = AdaptiveCollocation.of(formulation, residuals, self._random)
        self._levenberg = Levenberg()
        self.steps = 0
        self.worst = ""  # cites the relation with most of the last residual
        scales = formulation.scales
        base = {name: NetworkField(own, scales[name].offset, ()) for name, own in statement.fields.items()}
        self.best = self.last = inf, DenseModels(formulation, options, statement, self._random, task).fresh(base)
        self.earlier: list[tuple[float, Model]] = []  # each with half the residual of the one before
        if task.memo.saved:
            self._restore(task.memo.saved)

    def revisit(self, defects: Sequence[Defect]) -> None:
        """Gives points to the places where the audit found defects. What was measured without them is forgotten."""
        self._formulation = self._formulation.revisiting(defects)
        self._points = AdaptiveCollocation.of(self._formulation, self._points.residuals, self._random)
        self.best = inf, self.best[1]
        self.earlier.clear()

    def instability(self, model: Model) -> GrowingMode | None:
        """The disturbance that would grow from a model's steady state, or None.

        It has random numbers of its own, so that a stated recipe is followed exactly.
        """
        if not may_be_unstable(self._formulation):
            return None
        random = np.random.default_rng(self._task.seed)
        points = AdaptiveCollocation.of(self._formulation, self._points.residuals, random)
        return instability(self._formulation, points, model)

    def _keep(self) -> None:
        """Hands the memo the state. The moments of Adam and the curvature of L-BFGS are soon learnt again."""
        state = {"steps": self.steps, "worst": self.worst}
        state["damping"] = self._levenberg.damping
        state["random"] = self._random.bit_generator.state
        fits = [self.best, self.last, *self.earlier]
        self._task.memo.keep(lambda: state | {"fits": [(residual, model.saved()) for residual, model in fits]})

    def _restore(self, saved: Work) -> None:
        """Takes up the state that `_keep` saved."""
        self.steps = saved["steps"]
        self.worst = saved["worst"]
        self._random.bit_generator.state = saved["random"]
        self._levenberg.damping = saved["damping"]
        base = self.last[1].base
        fits = [(residual, Model.restored(model, base, self._task.device)) for residual, model in saved["fits"]]
        self.best, self.last, *self.earlier = fits

    def improvements(self) -> Iterator[tuple[float, Model]]:
        """Trains round by round until it stalls or the steps are done, and yields each new `best`."""
        model = self.last[1]
        options = self._options
        optimiser = None
        if options.optimiser != "lm":
            optimiser = GradientOptimiser(options.optimiser, model.weights, options.rate)
        # L-BFGS learns the curvature of one loss, so it keeps its points.
        redraws = options.sampling == "adaptive" and options.optimiser != "lbfgs"
        patience = _PATIENCE[options.optimiser]
        history = [inf]
        batch = self._draw(model)
        while self.steps < (options.steps or inf):
            model, trained = self._round(Objective(model, batch), optimiser)
            test, linear = self._points.probe(model, least=self._points.survey)
            self.last = linear.norm, model
            self.worst = worst_relation(test, linear)
            if not isfinite(linear.norm):
                return
            if linear.norm < self.best[0]:
                self.best = self.last
            self._keep()
            if self.best is self.last:
                yield self.best
            history.append(min(history[-1], linear.norm))
            if options.steps is None and len(history) > patience and history[-1] > history[-1 - patience] / _PROGRESS:
                return
            self._points.adapt(test, linear, trained, DRAWN_PEAKS)
            if redraws:
                batch = self._draw(model)

    def _round(self, objective: Objective, optimiser: GradientOptimiser | None) -> tuple[Model, float]:
        """The model after a round of steps, and its residual on their points, which only Levenberg-Marquardt tells."""
        weights = objective.model.weights
        loss = inf
        steps = _STEPS_IN_A_ROUND[self._options.optimiser]
        for _ in range(min(steps, self._options.steps - self.steps) if self._options.steps else steps):
            self._task.tick(f"step {self.steps}, residual {self.last[0]:.1e}")
            if optimiser:
                weights = optimiser.step(objective.loss)
            else:
                weights, loss = self._levenberg.step(objective, weights)
            self.steps += 1
        return objective.model.with_weights(weights), loss**0.5

    def _draw(self, model: Model) -> CollocationBatch:
        """Points for a round: those that the options state, or else adaptive ones."""
        if self._options.states_points:
            return stated_points(self._options, self._points, len(model.weights))
        return self._points.probe(model)[0]
