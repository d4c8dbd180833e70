"""Trains all the weights of a dense network, or of the user's own module."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf, isfinite

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.lowering import CollocationBatch, Residuals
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
from pdsl.solvers.neural.saving import restored_model, saved_model
from pdsl.solvers.neural.stability import MARKED, GrowingMode, instability, may_be_unstable

_JACOBIAN_AT_ONCE = 2**23  # entries
_STEPS_IN_A_ROUND = {"lm": 10, "lbfgs": 200, "adam": 200, "gd": 200}
_PATIENCE = {"lm": 8, "lbfgs": 15, "adam": 40, "gd": 40}  # rounds in which the residual must fall by a third
_FIRST_LAYERS = (14, 14)
_REMEDIES = 3  # widenings or restarts
_SETTLED = 1e-2  # a residual below this is that of one steady state
_HOPELESS = 0.05  # a residual that stalls above this calls for a restart


@dataclass(frozen=True)
class Objective:
    """A model's residual on a batch, as a function of its weights."""

    model: Model
    batch: CollocationBatch

    def residual(self, weights: Tensor) -> Tensor:
        fields = self.model.with_weights(weights).fields
        return torch.cat([part.linearise(fields).residual for part in self._parts()])

    def chunks(self, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        model = self.model.with_weights(weights)
        for part in self._parts():
            linear = part.linearise(model.fields)
            yield linear.residual, linear.columns(model.terms)

    def loss(self, weights: Tensor) -> Tensor:
        return self.batch.residual(self.model.with_weights(weights).fields).square().sum()

    def _parts(self) -> Iterator[CollocationBatch]:
        return self.batch.chunks(max(256, _JACOBIAN_AT_ONCE // len(self.model.weights)))


def trained(formulation: Formulation, options: Pinn, task: Task) -> Candidates:
    """Yields a candidate whenever the residual has halved, or with `steps` set, only after exactly that many."""
    training = DenseTraining(formulation, options, task)
    earlier = training.earlier

    def candidate(residual: float, model: Model) -> Candidate:
        unstable = training.instability(model) if residual < _SETTLED else None
        if unstable and not formulation.start:
            raise unstable.refusal(formulation)
        details = {"weights": len(model.weights), "steps": training.steps, "residual": residual}
        compare = partial(compared, formulation, task, model, residual, [*earlier])
        return Candidate(
            formulation.present(model.fields), compare, details, (MARKED,) * bool(unstable), training.revisit
        )

    wanted, offered, least = inf, inf, inf
    for residual, model in training.improvements():
        if residual < (earlier[-1][0] / 2 if earlier else inf):
            if options.steps is None and residual <= wanted:
                error, offered = (yield candidate(residual, model)), residual
                wanted, least = residual * max(0.03, task.tol / error if isfinite(error) else 0.5), min(least, error)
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
    def __init__(self, formulation: Formulation, options: Pinn, task: Task) -> None:
        self._formulation, self._options, self._task = formulation, options, task
        statement = self._statement = formulation.statement
        self._random = np.random.default_rng([task.seed, 2])
        # Singular terms are for the default's way of training: a stated recipe gets exactly the network it asks for.
        self._free = options.optimiser == "lm" and options.sampling == "adaptive" and options.steps is None
        watching = Residuals(statement, formulation.scales, task.device, layers=formulation.layers)
        self._points = AdaptiveCollocation.of(formulation, watching, self._random)
        self._residuals = Residuals(statement, formulation.scales, task.device, options.weighted)
        self._layers = options.layers or _FIRST_LAYERS
        self.steps, self.worst = 0, ""
        self.best = self.last = inf, self._fresh()
        self.earlier: list[tuple[float, Model]] = []  # each with half the residual of the one before
        self._remedies, self._levenberg = 0, Levenberg()
        if task.memo.saved:
            self._restore(task.memo.saved)

    def revisit(self, defects: Sequence[Defect]) -> None:
        """Gives points to the places where the audit found defects. What was measured without them is forgotten."""
        self._formulation = self._formulation.revisiting(defects)
        self._points = AdaptiveCollocation.of(self._formulation, self._points.residuals, self._random)
        self.best = inf, self.best[1]
        self.earlier.clear()

    def instability(self, model: Model) -> GrowingMode | None:
        """It has random numbers of its own, so that a stated recipe is followed exactly."""
        if not may_be_unstable(self._formulation):
            return None
        points = AdaptiveCollocation.of(
            self._formulation, self._points.residuals, np.random.default_rng(self._task.seed)
        )
        return instability(self._formulation, points, model)

    def _keep(self) -> None:
        """The moments of Adam and the curvature of L-BFGS are left out: they are soon learnt again."""
        state = {"steps": self.steps, "layers": self._layers, "remedies": self._remedies, "worst": self.worst}
        state["damping"] = self._levenberg.damping
        state["random"], fits = self._random.bit_generator.state, [self.best, self.last, *self.earlier]
        self._task.memo.keep(lambda: state | {"fits": [(residual, saved_model(model)) for residual, model in fits]})

    def _restore(self, saved: Work) -> None:
        self.steps, self._layers, self._remedies = saved["steps"], tuple(saved["layers"]), saved["remedies"]
        self.worst, self._random.bit_generator.state = saved["worst"], saved["random"]
        self._levenberg.damping = saved["damping"]
        base, device = self.last[1].base, self._task.device
        self.best, self.last, *self.earlier = ((size, restored_model(own, base, device)) for size, own in saved["fits"])

    def improvements(self) -> Iterator[tuple[float, Model]]:
        """The residual on fresh points and the model, after each round that betters all before it."""
        model = self.last[1]
        while self._remedies <= _REMEDIES:
            yield from self._run(model)
            self._remedies, self._levenberg = self._remedies + 1, Levenberg()
            residual, model = self.last
            if not self._free or self._options.network:
                return
            if not residual < _HOPELESS:
                model = self._fresh()
            elif self._options.layers is None:
                self._layers = tuple(int(1.45 * width) for width in self._layers)
                model = model.with_terms((name, self._widened(term)) for name, term in model.terms)
            else:
                return

    def _run(self, model: Model) -> Iterator[tuple[float, Model]]:
        options, history, levenberg = self._options, [inf], self._levenberg
        descent = (
            None if options.optimiser == "lm" else GradientOptimiser(options.optimiser, model.weights, options.rate)
        )
        # L-BFGS learns the curvature of one loss, so it keeps its points.
        redraws = options.sampling == "adaptive" and options.optimiser != "lbfgs"
        batch, patience = self._draw(model), _PATIENCE[options.optimiser]
        while self.steps < (options.steps or inf):
            objective, weights, loss = Objective(model, batch), model.weights, torch.tensor(inf)
            for _ in range(min(_STEPS_IN_A_ROUND[options.optimiser], (options.steps or 2**62) - self.steps)):
                self._task.tick(f"step {self.steps}, residual {self.last[0]:.1e}")
                weights, loss = (descent.step(objective.loss), loss) if descent else levenberg.step(objective, weights)
                self.steps += 1
            model = model.with_weights(weights)
            test, linear = self._points.probe(model, least=self._points.survey)
            self.last, self.worst = (float(linear.residual.norm()), model), worst_relation(test, linear)
            if not isfinite(self.last[0]):
                return
            self.best = self.last if self.last[0] < self.best[0] else self.best
            self._keep()
            if self.best is self.last:
                yield self.best
            history.append(min(history[-1], self.last[0]))
            if options.steps is None and len(history) > patience and history[-1] > history[-1 - patience] / 1.5:
                return
            self._points.watch(test, linear, float(loss) ** 0.5, peaks=64)
            if self._free and len(history) > 3 and history[-1] > history[-2] / 2:
                model = self._points.enriched(model, test, linear, partial(UnitPlacement.initial, random=self._random))
            batch = self._draw(model) if redraws else batch

    def _draw(self, model: Model) -> CollocationBatch:
        options = self._options
        stated = options.points or options.boundary_points or options.initial_points
        if options.sampling == "adaptive" and options.weighted and not stated:
            return self._points.draw(model)
        inner = options.points or 2 * len(model.weights)
        initial = [TIME in relation.fixed for relation in self._statement.conditions]
        each = 16 + inner // 8
        on_faces = -(-(options.boundary_points or 0) // max(1, initial.count(False))) or each
        counts = [inner] * len(self._statement.equations)
        counts += [(options.initial_points or each) if at_start else on_faces for at_start in initial]
        boxes = self._points.peaks if options.sampling == "adaptive" else None
        return self._residuals.sample(counts, self._random, boxes, options.sampling)

    def _fresh(self) -> Model:
        formulation, fields = self._formulation, self._statement.fields
        base = {name: NetworkField(own, formulation.scales[name].offset, ()) for name, own in fields.items()}
        cells = [(name, cell) for name, own in fields.items() for cell in pieces.cells(formulation.joints, own)]
        model = Model(base, tuple((name, Term(self._network(name), None, cell)) for name, cell in cells))
        if formulation.start:
            start = Residuals(formulation.start, formulation.scales, self._task.device)
            objective, levenberg, weights = (
                Objective(model, start.sample(500, self._random)),
                Levenberg(),
                model.weights,
            )
            for _ in range(20):
                weights = levenberg.step(objective, weights)[0]
            model = model.with_weights(weights)
        return model

    def _network(self, name: str) -> Network:
        statement, options, device = self._statement, self._options, self._task.device
        own, size = statement.fields[name], self._formulation.scales[name].size
        inputs = Inputs(tuple(statement.domain[c] for c in own), tuple(c in statement.periodic for c in own))
        if options.network is None:
            return Perceptron.drawn(inputs, self._layers, options.activation, size, self._random, device)
        return ModuleNetwork.around(inputs, own_copy(options.network, inputs, self._random).to(device), size)

    def _widened(self, term: Term) -> Term:
        network = term.network
        return (
            replace(term, network=network.widened(self._layers, self._random))
            if isinstance(network, Perceptron)
            else term
        )
