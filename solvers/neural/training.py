"""Trains all the weights of a dense network, or of the user's own module, in rounds of optimiser steps.

A model is the networks of all fields, and its residual is weighted to be about a relative error. After each round it is
tested on a survey, a large set of fresh points. A recipe is the training that the user's options prescribe. A remedy is
a restart or a widening after a stall, and enrichment adds singular terms at corners. A candidate is an answer offered
to the driver, which sends back its error. The `memo` keeps what a checkpoint needs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf, isfinite

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.residuals.batch import CollocationBatch
from pdsl.compiler.residuals.lowering import Residuals, points_for_a_condition
from pdsl.fields.module import ModuleNetwork, own_copy
from pdsl.fields.network import Network, NetworkField, Term
from pdsl.fields.perceptron import Inputs, Perceptron
from pdsl.language.statement import TIME
from pdsl.numerics.gradient_descent import GradientOptimiser
from pdsl.numerics.levenberg import Levenberg
from pdsl.results.work import Work
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import Candidate, Candidates, Stalled, Task
from pdsl.solvers.neural.collocation import AdaptiveCollocation, worst_relation
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.methods import Pinn
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import UnitPlacement
from pdsl.solvers.neural.refinement import compared
from pdsl.solvers.neural.stability import MARKED, GrowingMode, instability, may_be_unstable

_JACOBIAN_AT_ONCE = 2**23  # entries, which is 64 MB
_LEAST_ROWS_AT_ONCE = 256  # fewer would waste the speed of matrix products
_STEPS_IN_A_ROUND = {"lm": 10, "lbfgs": 200, "adam": 200, "gd": 200}  # so that a survey costs little beside them
_PATIENCE = {"lm": 8, "lbfgs": 15, "adam": 40, "gd": 40}  # rounds in which the residual must fall by `_PROGRESS`
_PROGRESS = 1.5
_POINTS_PER_WEIGHT = 2  # where a recipe leaves their number open
_PEAKS = 64  # places that are drawn by the residual in each round, since a dense network has no units to follow
_FIRST_LAYERS = (14, 14)  # about 270 weights, for which a Levenberg-Marquardt step takes milliseconds
_WIDENING = 1.45  # which doubles the weights
_REMEDIES = 3  # widenings or restarts
_ROUNDS_BEFORE_ENRICHMENT = 3  # in these, a residual gathers anywhere
_SETTLED = 1e-2  # a residual below this is that of one steady state
_HOPELESS = 0.05  # a residual that stalls above this calls for a restart
_DEEPEST_CUT = 0.03  # of the residual, from one candidate to the next, so that a wrong estimate cannot delay them long
_BLIND_CUT = 0.5  # where there is no estimate
_GUESS_POINTS = 500  # with which a new network is fitted to the guess,
_GUESS_STEPS = 20  # in this many steps


@dataclass(frozen=True)
class Objective:
    """A model's residual on a batch, as a function of its weights."""

    model: Model
    batch: CollocationBatch

    def residual(self, weights: Tensor) -> Tensor:
        fields = self.model.with_weights(weights).fields
        return torch.cat([part.linearise(fields).residual for part in self._parts()])

    def chunks(self, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields consecutive rows of the residual and of its Jacobian, for `Levenberg`."""
        model = self.model.with_weights(weights)
        for part in self._parts():
            linear = part.linearise(model.fields)
            yield linear.residual, linear.columns(model.terms)

    def loss(self, weights: Tensor) -> Tensor:
        """The squared norm of the residual, which autograd can differentiate."""
        return self.batch.residual(self.model.with_weights(weights).fields).square().sum()

    def _parts(self) -> Iterator[CollocationBatch]:
        """The batch in pieces whose Jacobians take a bounded memory."""
        return self.batch.chunks(max(_LEAST_ROWS_AT_ONCE, _JACOBIAN_AT_ONCE // len(self.model.weights)))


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
        compare = partial(compared, formulation, task, model, residual, [*earlier])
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
        f"Its residual stays at {residual:.1e}, most of it in {training.worst}. It may need another network, "
        f"optimiser or rate; with no options set the method chooses its own.{looser_tol(least)}"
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
        self._statement = statement = formulation.statement
        # The 2 gives a stream apart from those of the grown networks, which use 0 and 1.
        self._random = np.random.default_rng([task.seed, 2])
        # Singular terms and remedies are for the default's way of training: a stated recipe is followed exactly.
        self._is_free = options.optimiser == "lm" and options.sampling == "adaptive" and options.steps is None
        watching = Residuals(statement, formulation.scales, task.device, layers=formulation.layers)
        self._points = AdaptiveCollocation.of(formulation, watching, self._random)
        self._residuals = Residuals(statement, formulation.scales, task.device, options.weighted)
        self._layers = options.layers or _FIRST_LAYERS
        self._remedies = 0
        self._levenberg = Levenberg()
        self.steps = 0
        self.worst = ""  # cites the relation with most of the last residual
        self.best = self.last = inf, self._fresh()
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
        state = {"steps": self.steps, "layers": self._layers, "remedies": self._remedies, "worst": self.worst}
        state["damping"] = self._levenberg.damping
        state["random"] = self._random.bit_generator.state
        fits = [self.best, self.last, *self.earlier]
        self._task.memo.keep(lambda: state | {"fits": [(residual, model.saved()) for residual, model in fits]})

    def _restore(self, saved: Work) -> None:
        """Takes up the state that `_keep` saved."""
        self.steps = saved["steps"]
        self.worst = saved["worst"]
        self._layers = tuple(saved["layers"])
        self._remedies = saved["remedies"]
        self._random.bit_generator.state = saved["random"]
        self._levenberg.damping = saved["damping"]
        base = self.last[1].base
        fits = [(residual, Model.restored(model, base, self._task.device)) for residual, model in saved["fits"]]
        self.best, self.last, *self.earlier = fits

    def improvements(self) -> Iterator[tuple[float, Model]]:
        """Yields the residual on fresh points and the model, after each round that betters all before it.

        Where the options leave it free to, it answers a stall by a restart or by wider layers.
        """
        model = self.last[1]
        while self._remedies <= _REMEDIES:
            yield from self._run(model)
            self._remedies += 1
            self._levenberg = Levenberg()
            residual, model = self.last
            if not self._is_free or self._options.network:
                return
            if not residual < _HOPELESS:
                model = self._fresh()
            elif self._options.layers is None:
                self._layers = tuple(int(_WIDENING * width) for width in self._layers)
                model = model.with_terms((name, self._widened(term)) for name, term in model.terms)
            else:
                return

    def _run(self, model: Model) -> Iterator[tuple[float, Model]]:
        """Trains a model round by round until it stalls or the steps are done, and yields each new `best`."""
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
            self._points.adapt(test, linear, trained, _PEAKS)
            if self._is_free and len(history) > _ROUNDS_BEFORE_ENRICHMENT and history[-1] > history[-2] / 2:
                model = self._points.enriched(model, test, linear, partial(UnitPlacement.initial, random=self._random))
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
        options = self._options
        stated = options.points or options.boundary_points or options.initial_points
        if options.sampling == "adaptive" and options.weighted and not stated:
            return self._points.probe(model)[0]
        inner = options.points or _POINTS_PER_WEIGHT * len(model.weights)
        initial = [TIME in relation.fixed for relation in self._statement.conditions]
        usual = points_for_a_condition(inner)
        on_faces = ceil((options.boundary_points or 0) / max(1, initial.count(False))) or usual
        counts = [inner] * len(self._statement.equations)
        counts += [(options.initial_points or usual) if at_start else on_faces for at_start in initial]
        boxes = self._points.peaks if options.sampling == "adaptive" else None
        return self._residuals.sample(counts, self._random, boxes, options.sampling)

    def _fresh(self) -> Model:
        """New networks with random weights, fitted to the guess if there is one."""
        formulation = self._formulation
        scales = formulation.scales
        base = {name: NetworkField(own, scales[name].offset, ()) for name, own in self._statement.fields.items()}
        terms = [(name, Term(self._network(name), None, cell, part)) for name, cell, part in formulation.supports]
        model = Model(base, tuple(terms))
        if not formulation.start:
            return model
        guess = Residuals(formulation.start, scales, self._task.device)
        objective = Objective(model, guess.sample(_GUESS_POINTS, self._random))
        levenberg = Levenberg()
        weights = model.weights
        for _ in range(_GUESS_STEPS):
            weights, _ = levenberg.step(objective, weights)
        return model.with_weights(weights)

    def _network(self, name: str) -> Network:
        """A new network for a field, of the kind that the options ask for."""
        statement = self._statement
        options = self._options
        device = self._task.device
        own = statement.fields[name]
        size = self._formulation.scales[name].size
        inputs = Inputs(tuple(statement.domain[c] for c in own), tuple(c in statement.periodic for c in own))
        if options.network is None:
            return Perceptron.drawn(inputs, self._layers, options.activation, size, self._random, device)
        return ModuleNetwork.around(inputs, own_copy(options.network, inputs, self._random).to(device), size)

    def _widened(self, term: Term) -> Term:
        """The term with the present widths of layers, if it is a dense network and no singular term."""
        if not isinstance(term.network, Perceptron):
            return term
        return replace(term, network=term.network.widened(self._layers, self._random))
