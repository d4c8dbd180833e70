"""The fields' networks, and their derivatives on a tensor-product quadrature grid.

A field's ansatz is known + factor * network, where the two formulas build in its boundary values. A jet variable is the
symbol of a field or of one of its derivatives, and a reading is one compiled on a slice, as a `FieldDerivative`. A
slice, or place, is the whole grid or the part of it where some coordinates are fixed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from math import prod

import numpy as np
import torch
from sympy import Expr
from torch import Tensor

from pdsl.compiler.evolution.ansatz import Ansatz
from pdsl.compiler.evolution.form import EvolutionForm
from pdsl.compiler.evolution.quadrature import PanelRule, convolution
from pdsl.fields.base import Floats
from pdsl.fields.formula import Order
from pdsl.fields.network import leibniz, order_of
from pdsl.fields.perceptron import Perceptron
from pdsl.fields.tensor_product import TensorProductNetwork
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable, differentiate, symbol
from pdsl.numerics import kronecker
from pdsl.numerics.kronecker import Factors

GridSlice = tuple[float | None, ...]  # for each axis a fixed value, or None for all the points of its rule


class NetworkSpace:
    """A network for each field, inside its ansatz, with a quadrature rule for each axis.

    All weights form one vector, in which each field has its `columns`. Values have an axis for the batch, and then one
    for each coordinate, of length 1 if they do not vary along it.
    """

    def __init__(
        self,
        form: EvolutionForm,
        trials: Mapping[str, Ansatz],
        networks: Mapping[str, TensorProductNetwork | Perceptron],
        rules: Sequence[PanelRule],
    ) -> None:
        """Lays the weights of all the networks out in one vector, whose starting value is `first_weights`.

        `form` is the problem, whose `axes` are all coordinates but time. `trials` has each field's ansatz, and `rules`
        the Gauss rule of each axis.
        """
        self.form = form
        self.trials = trials
        self.networks = networks
        self.rules = tuple(rules)
        self.first_weights = torch.cat([network.weights for network in networks.values()])
        ends = accumulate((len(network.weights) for network in networks.values()), initial=0)
        self.columns = {name: slice(*pair) for name, pair in zip(networks, pairwise(ends))}
        self._readings: dict[tuple[JetVariable, GridSlice], FieldDerivative] = {}
        self._convolutions: dict[tuple[Expr, GridSlice], list[list[Tensor]]] = {}

    def tensor(self, values: Floats | Sequence[float]) -> Tensor:
        """The values as a tensor on the networks' device."""
        return self.first_weights.new_tensor(values)

    def points(self, place: GridSlice) -> list[Floats]:
        """The points of a slice along each axis."""
        return [rule.points if value is None else np.array([value]) for rule, value in zip(self.rules, place)]

    def coordinates(self, place: GridSlice) -> list[Tensor]:
        """The same points as tensors that broadcast against each other and against a batch."""
        return [self.tensor(points)[None] for points in np.ix_(*self.points(place))]

    def everywhere(self, field: str) -> GridSlice:
        """The slice that covers a field's domain. An axis that the field lacks is held at its lower end."""
        statement = self.form.statement
        return tuple(None if name in statement.fields[field] else statement.domain[name][0] for name in self.form.axes)

    def volumes(self, place: GridSlice) -> Tensor:
        """The quadrature weights, with the volume element of the coordinate system."""
        power = {"cylindrical": 1, "spherical": 2}.get(self.form.statement.system, 0)
        weights = [
            rule.weights * rule.points ** (power * (name == "r")) if value is None else np.ones(1)
            for name, rule, value in zip(self.form.axes, self.rules, place)
        ]
        return self.tensor(reduce(np.multiply.outer, weights))[None]

    def shares(self, place: GridSlice) -> Tensor:
        """The quadrature weights of a slice, scaled to sum to one."""
        volumes = self.volumes(place)
        return volumes / volumes.sum()

    def reading(self, jet: JetVariable, place: GridSlice | None = None) -> "FieldDerivative":
        """The jet variable on a slice, by default the whole of its field. Each is compiled once."""
        whole = self.everywhere(jet.field)
        pinned = dict(jet.at)
        wanted = [pinned.get(name, value) for name, value in zip(self.form.axes, place or whole)]
        # An integral's variable runs along its whole axis, and an axis that the field lacks stays as it is.
        fixed = [None if isinstance(value, str) else value for value in wanted]
        place = tuple(value if absent is None else absent for absent, value in zip(whole, fixed))
        key = replace(jet, at=()), place
        if key not in self._readings:
            self._readings[key] = FieldDerivative(self, *key)
        return self._readings[key]

    def convolution(self, kernel: Expr, place: GridSlice) -> list[list[Tensor]]:
        """A kernel's convolution from the whole grid to a slice, as terms with a matrix for each axis."""
        if (kernel, place) not in self._convolutions:
            terms = convolution(self.form.statement, kernel, list(self.rules), self.points(place))
            self._convolutions[kernel, place] = [list(map(self.tensor, term)) for term in terms]
        return self._convolutions[kernel, place]


class FieldDerivative:
    """One derivative of one field on one slice. Its derivative in time is taken at fixed weights.

    By the product rule it is a sum of `terms`: a derivative of the ansatz's factor, times one of the network.

    Each is a triple: the values of the first, and the order and the `NetworkOutputs` of the second. The field itself,
    with no derivative, has just one term.
    """

    def __init__(self, space: NetworkSpace, jet: JetVariable, place: GridSlice) -> None:
        """Compiles the derivative `jet` of the ansatz's known part, and expands that of factor * network into `terms`.

        `leibniz` gives each term of the product rule: its multiplicity, and the orders of the factor and of the
        network.
        """
        statement = space.form.statement
        axes = space.form.axes
        trial = space.trials[jet.field]
        self.columns = space.columns[jet.field]
        self._coordinates = space.coordinates(place)
        inputs = [symbol(TIME), *map(symbol, axes)]

        def derivative(expression: Expr, names: Sequence[str]) -> Expr:
            return reduce(lambda result, name: differentiate(result, name, statement.fields), names, expression)

        self._known = Kernel(statement, [derivative(trial.known, jet.derivative)], inputs)
        network = space.networks[jet.field]
        own = [name in statement.fields[jet.field] for name in axes]
        self.terms: list[tuple[Tensor, Order, NetworkOutputs]] = []
        for count, first, second in () if jet.order(TIME) else leibniz(order_of(jet.derivative, axes)):
            factor = count * derivative(trial.factor, [name for name, n in zip(axes, first) for _ in range(n)])
            if factor != 0:
                values = Kernel(statement, [factor], inputs[1:]).on_torch(*self._coordinates)[0]
                outputs = NetworkOutputs(network, own, [part.ravel() for part in self._coordinates], second)
                self.terms.append((values + space.tensor([0.0]), second, outputs))

    def known(self, times: Tensor) -> Tensor:
        """The part that comes from the ansatz's known term, at each of the times."""
        times = times.view(-1, *[1] * len(self._coordinates))
        return self._known.on_torch(times, *self._coordinates)[0] + 0 * times

    def learnt(self, weights: Tensor) -> Tensor:
        """The network's part, for each row of all the fields' weights."""
        parts = [factor * outputs.values(weights[:, self.columns]) for factor, _, outputs in self.terms]
        return sum(parts[1:], parts[0]) if parts else weights.new_zeros(())

    def values(self, times: Tensor, weights: Tensor) -> Tensor:
        """The derivative at the slice's points, for each time and its row of weights."""
        return self.known(times) + self.learnt(weights)


class NetworkOutputs:
    """A derivative of a bare network on a tensor product of points.

    `points` has those along each axis, and `own` flags the axes that the field depends on. `order` counts the
    differentiations along each.
    """

    def __init__(
        self, network: TensorProductNetwork | Perceptron, own: list[bool], points: list[Tensor], order: Order
    ) -> None:
        """Prepares the network for these points.

        A tensor-product network has a fixed branch of basis functions for each axis, whose values are kept as Kronecker
        factors. A perceptron needs the list of all the points.
        """
        self._network = network
        self._shape = [len(part) for part in points]
        self._order = order
        self._last: dict[str, tuple[Tensor, Tensor]] = {}
        if isinstance(network, TensorProductNetwork):
            branches = iter(network.branches)
            self._factors = [
                next(branches).outputs(x, count) if has else x.new_ones(1, 1)
                for has, x, count in zip(own, points, order)
            ]
        else:
            self._points = torch.cartesian_prod(*points).view(prod(self._shape), -1)

    def values(self, weights: Tensor) -> Tensor:
        """The derivative at the points, for each row of the network's own weights."""
        if isinstance(self._network, TensorProductNetwork):
            return kronecker.times(self._factors, weights)
        jets = partial(self._network.jets, self._points, [self._order], weights)
        return self._remembered("values", weights, jets).view(-1, *self._shape)

    def jacobian(self, weights: Tensor, shape: Sequence[int]) -> Factors:
        """The derivative by the network's own weights, as Kronecker factors, at the points of a grid of that shape."""
        if isinstance(self._network, TensorProductNetwork):
            return [factor.expand(size, -1) for factor, size in zip(self._factors, shape)]
        network = self._network.with_weights(weights)
        ones = self._points.new_ones(1, len(self._points))
        matrix = self._remembered("jacobian", weights, lambda: network.jacobian(self._points, [self._order], ones))
        return [matrix.view(*self._shape, -1).expand(*shape, -1).reshape(prod(shape), -1)]

    def _remembered(self, what: str, weights: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """The last result again if the weights are the same: a step asks many times, and a dense network is costly."""
        if what not in self._last or not torch.equal(self._last[what][0], weights):
            self._last[what] = weights.clone(), compute()
        return self._last[what][1]
