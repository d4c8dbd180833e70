"""Makes the dense networks of a model: perceptrons, or copies of the user's own module.

A model is a fixed `base` plus terms, each a network times an optional singular factor. A window is a stretch of time
that is fitted by itself, or the whole of a steady problem. Each network's inputs are scaled to the box that it fills.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pdsl.compiler.residuals.batch import CollocationBatch
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.fields.module import ModuleNetwork, own_copy
from pdsl.fields.network import Network, NetworkField, Term
from pdsl.fields.perceptron import Inputs, Perceptron
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.numerics.levenberg import Levenberg
from pdsl.solvers.base import Task
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.methods import Pinn
from pdsl.solvers.neural.model import Model, place_of
from pdsl.solvers.neural.objective import Objective
from pdsl.solvers.neural.placement import UnitPlacement

_FIRST_LAYERS = (14, 14)  # about 270 weights, for which a Levenberg-Marquardt step takes milliseconds
_SINGULAR_LAYERS = (6,)  # for the smooth function that multiplies a singular factor
_WIDENING = 1.45  # which doubles the weights
_GUESS_POINTS = 500  # with which a new network is fitted to the guess,
_GUESS_STEPS = 20  # in this many steps


@dataclass(frozen=True)
class DenseModels:
    """The models that the `options` ask for, over `statement`, which is the formulation's or a window of it."""

    formulation: Formulation
    options: Pinn
    statement: Statement
    random: np.random.Generator
    task: Task

    def fresh(self, base: Mapping[str, NetworkField]) -> Model:
        """New networks with random weights, fitted to the guess if there is one."""
        formulation = self.formulation
        terms = []
        modules: dict[object, ModuleNetwork] = {}  # with an output for each field, by their part of the domain
        for name, cell, subdomain in formulation.supports:
            placement = UnitPlacement(self.statement, name, cell, subdomain, self.task.device)
            term = Term(self._network(placement, modules.get(place_of(cell, subdomain))), None, cell, subdomain)
            if isinstance(term.network, ModuleNetwork) and term.network.output is not None:
                modules[place_of(cell, subdomain)] = term.network
            terms.append((name, term))
        model = Model(base, tuple(terms))
        if not formulation.start:
            return model
        guess = Residuals(
            replace(formulation.start, domain=self.statement.domain), formulation.scales, self.task.device
        )
        return self._fitted(model, guess.sample(_GUESS_POINTS, self.random))

    def singular(self, placement: UnitPlacement) -> Network:
        """A small network that is zero so far, to multiply a singular factor."""
        return self._perceptron(placement, _SINGULAR_LAYERS).silenced()

    def after(self, before: Model, base: Mapping[str, NetworkField]) -> Model:
        """The networks of the window before, without their singular terms, shifted in time to this window.

        That is a better start than their extrapolation, in which more units saturate with every window.
        """
        plain = Model(base, tuple((name, term) for name, term in before.terms if term.factor is None))
        return self._moved(plain, lambda network, inputs: replace(network, inputs=inputs))

    def rescaled(self, model: Model) -> Model:
        """The same functions, with each perceptron's inputs scaled to this window."""
        return self._moved(
            model, lambda network, inputs: network.on(inputs) if isinstance(network, Perceptron) else network
        )

    def _moved(self, model: Model, move: Callable[[Perceptron | ModuleNetwork, Inputs], Network]) -> Model:
        """The model with each dense network replaced by what `move` makes of it and of its inputs in this window."""
        terms = []
        for name, term in model.terms:
            if isinstance(term.network, Perceptron | ModuleNetwork):
                inputs = self._inputs(UnitPlacement.of(self.statement, name, term, self.task.device))
                term = replace(term, network=move(term.network, inputs))
            terms.append((name, term))
        return model.with_terms(terms)

    def widened(self, model: Model) -> Model:
        """The same functions, with wider layers in each perceptron that is no singular term."""
        terms = []
        for name, term in model.terms:
            if isinstance(term.network, Perceptron) and term.factor is None:
                widths = [int(_WIDENING * width) for width in term.network.hidden]
                term = replace(term, network=term.network.widened(widths, self.random))
            terms.append((name, term))
        return model.with_terms(terms)

    def _fitted(self, model: Model, batch: CollocationBatch) -> Model:
        """The model after a few steps on these rows, which is as near as a start needs to be."""
        objective = Objective(model, batch)
        levenberg = Levenberg()
        weights = model.weights
        for _ in range(_GUESS_STEPS):
            self.task.check_deadline()
            weights, _ = levenberg.step(objective, weights)
        return model.with_weights(weights)

    def _network(self, placement: UnitPlacement, shared: ModuleNetwork | None) -> Network:
        """A new network for a field, of the kind that the options ask for. It may be another output of a module."""
        options = self.options
        if not placement.axes:  # a field of no coordinates is one number
            return placement.constant()
        if options.network is None:
            drawn = self._perceptron(placement, options.layers or _FIRST_LAYERS)
            return drawn if options.is_recipe else drawn.mild()
        inputs = self._inputs(placement)
        module = shared.module if shared else own_copy(options.network, inputs, self.random).to(self.task.device)
        fields = self.formulation.statement.fields
        size = self.formulation.scales[placement.field].size
        network = ModuleNetwork.around(inputs, module, size, [*fields].index(placement.field), len(fields))
        if network.output is not None and len(set(fields.values())) > 1:
            raise ProblemError(
                "One network for all fields needs them to have the same coordinates. Give one with a single output."
            )
        return network

    def _perceptron(self, placement: UnitPlacement, layers: Sequence[int]) -> Perceptron:
        size = self.formulation.scales[placement.field].size
        inputs = self._inputs(placement)
        return Perceptron.drawn(inputs, layers, self.options.activation, size, self.random, self.task.device)

    def _inputs(self, placement: UnitPlacement) -> Inputs:
        """The scaling to a term's box. A periodic coordinate keeps its whole period."""
        statement = self.statement
        own = statement.fields[placement.field]
        periodic = tuple(name in statement.periodic for name in own)
        bounds = (statement.domain[name] if wraps else ends for name, wraps, ends in zip(own, periodic, placement.box))
        return Inputs(tuple(bounds), periodic)
