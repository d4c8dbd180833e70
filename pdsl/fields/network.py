"""A field as a sum of networks, each of which may carry a known factor and be confined to a part of the domain.

A jet is a function's derivatives of given orders at given points, with a row for each order.

An `Order` names a derivative by its count of differentiations in each coordinate, and `points` are (points,
coordinates). A `Formula` is a closed expression of the coordinates. A `Cell` is a box, given by its ends along some
axes, so the empty one is the whole domain. A unit is one basis function, or neuron, of a network.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from itertools import product
from math import comb, isfinite, prod
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pdsl.fields.base import Field, Floats, Record
from pdsl.fields.formula import Formula, Order, raised
from pdsl.language.statement import NEARNESS

Cell = tuple[tuple[int, float, float], ...]  # axis, lower and upper end; the upper end lies outside
# A network at fixed points. It maps weights to its jet, and to a map from coefficients to their `Network.jacobian`.
Sampled = Callable[[Tensor], tuple[Tensor, Callable[[Tensor], Tensor]]]

_NETWORKS = {
    "gaussians": ("pdsl.fields.gaussians", "Gaussians"),
    "lattice": ("pdsl.fields.lattice", "GaussianLattice"),
    "lifted gaussians": ("pdsl.fields.lifted", "LiftedGaussians"),
    "module": ("pdsl.fields.module", "ModuleNetwork"),
    "perceptron": ("pdsl.fields.perceptron", "Perceptron"),
}
_POINTS_AT_ONCE = 8192  # bounds the memory of an evaluation
_INWARD = 2 * NEARNESS  # of the domain: more than a point that counts as inside can lie outside


class Network(ABC):
    """An immutable scalar function with a flat vector of weights. Points have one row each, in the user's units."""

    kind: ClassVar[str]
    weights: Tensor

    @abstractmethod
    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The derivatives of these orders at the points, as (orders, points)."""

    @abstractmethod
    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        """The derivative of `(coefficients * jet).sum(0)` by the weights, as (points, weights).

        With a residual's derivatives by the jet as `coefficients`, this is that residual's Jacobian.
        """

    @abstractmethod
    def with_weights(self, weights: Tensor) -> Self:
        """The same architecture with other weights."""

    def sampled(self, points: Tensor, orders: Sequence[Order]) -> Sampled:
        """This architecture at points that many steps of training will share."""

        def evaluate(weights: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            network = self.with_weights(weights)
            return network.jet(points, orders), partial(network.jacobian, points, orders)

        return evaluate

    def moved(self, device: str) -> Self:
        """The same network with its arrays on that torch device."""
        settings, arrays = self.saved()
        return self.restored(settings, [array.to(device) for array in arrays])

    @abstractmethod
    def saved(self) -> tuple[dict[str, Any], list[Tensor]]:
        """JSON settings and arrays, from which `restored` builds the network again."""

    @classmethod
    @abstractmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        """The network that `saved` took apart."""


def order_of(derivative: Sequence[str], coordinates: Sequence[str]) -> Order:
    """A derivative that is named by its coordinates, such as (x, x, t), as a count for each of `coordinates`."""
    return tuple(derivative.count(name) for name in coordinates)


@cache
def closure(orders: tuple[Order, ...]) -> tuple[Order, ...]:
    """The derivatives and all that lie below them, lowest first."""
    below = {part for order in orders for part in product(*(range(count + 1) for count in order))}
    return tuple(sorted(below, key=lambda order: (sum(order), order)))


@cache
def leibniz(order: Order) -> tuple[tuple[int, Order, Order], ...]:
    """The terms of the product rule for a derivative: a multiplicity, and the derivative of each of two factors."""
    return tuple(
        (prod(map(comb, order, part)), part, tuple(n - k for n, k in zip(order, part))) for part in closure((order,))
    )


@dataclass(frozen=True, eq=False)
class Subdomain:
    """One material of a domain with curved interfaces. `indicator` is 1 inside it and 0 elsewhere.

    `hull` is roughly the box around it. It tells where to put units, and does not confine them. `wall` is positive in
    the domain and vanishes on its curved boundary, if it has one.
    """

    indicator: Formula
    hull: Cell
    wall: Formula | None = None

    def contains(self, points: Tensor) -> Tensor:
        """Which points lie in it. One on the domain's boundary belongs to the material just inside."""
        value = (0,) * points.shape[1]
        domain = self.indicator.statement.domain
        lower, upper = points.new_tensor([domain[name] for name in self.indicator.coordinates]).T
        step = _INWARD * (upper - lower)
        # Points on or just beyond the curved boundary are first moved inward, along the gradient of `wall`.
        if self.wall:
            gradient = [raised(value, axis) for axis in range(len(value))]
            for _ in range(2):  # in a corner, the second step leaves the second wall
                level, slopes = self.wall.jet(points, [value, *gradient]).T.split([1, len(value)], 1)
                rise = (slopes * step).norm(dim=1, keepdim=True)  # of the level, over one step
                points = torch.where(level < rise, points + step**2 * (slopes / rise).nan_to_num(), points)
        return self.indicator.jet(points.clamp(lower + step, upper - step), [value])[0] > 0

    def saved(self) -> dict[str, Any]:
        """The subdomain as JSON, from which `restored` builds it again."""
        wall = self.wall and self.wall.saved()
        return {"indicator": self.indicator.saved(), "hull": _saved_cell(self.hull), "wall": wall}

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Self:
        wall = saved["wall"] and Formula.restored(saved["wall"])
        return cls(Formula.restored(saved["indicator"]), _restored_cell(saved["hull"]), wall)


@dataclass(frozen=True)
class Term:
    """`factor * network` inside `cell` and `subdomain`, and zero outside. It offers `jet` and `jacobian` likewise."""

    network: Network
    factor: Formula | None = None
    cell: Cell = ()
    subdomain: Subdomain | None = None

    def covers(self, points: Tensor) -> Tensor:
        """Which of the points lie where the term is not zero."""
        inside = torch.ones(len(points), dtype=torch.bool, device=points.device)
        for axis, lower, upper in self.cell:
            inside &= (points[:, axis] >= lower) & (points[:, axis] < upper)
        if self.subdomain:
            inside &= self.subdomain.contains(points)
        return inside

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The term's derivatives, one to a row. Those of a product with `factor` follow the product rule."""
        if self.factor is None:
            values = self.network.jet(points, orders)
        else:
            values = (self._product_rule(points, orders) * self.network.jet(points, closure(tuple(orders)))).sum(1)
        return values * self.covers(points) if self.cell or self.subdomain else values

    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        """The derivative of `(coefficients * jet).sum(0)` by the network's weights, with a row for each point."""
        if self.cell or self.subdomain:
            coefficients = coefficients * self.covers(points)
        if self.factor is None:
            return self.network.jacobian(points, orders, coefficients)
        shifted = (self._product_rule(points, orders) * coefficients[:, None]).sum(0)
        return self.network.jacobian(points, closure(tuple(orders)), shifted)

    def sampled(self, points: Tensor, orders: Sequence[Order]) -> Sampled:
        """The term as `Network.sampled` gives a network, at points that it `covers`."""
        if self.factor is None:
            return self.network.sampled(points, orders)
        rule = self._product_rule(points, orders)
        network = self.network.sampled(points, closure(tuple(orders)))

        def evaluate(weights: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            jet, jacobian = network(weights)
            return (rule * jet).sum(1), lambda coefficients: jacobian((rule * coefficients[:, None]).sum(0))

        return evaluate

    def _product_rule(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """What each derivative of the network adds to each of the term's, as (orders, their closure, points)."""
        assert self.factor
        below = closure(tuple(orders))
        known = dict(zip(below, self.factor.jet(points, below)))
        rule = points.new_zeros(len(orders), len(below), len(points))
        for row, order in enumerate(orders):
            for count, first, second in leibniz(order):
                torch.mul(known[first], count, out=rule[row, below.index(second)])
        return rule

    def with_weights(self, weights: Tensor) -> Self:
        return replace(self, network=self.network.with_weights(weights))


@dataclass(frozen=True, eq=False)
class NetworkField(Field):
    """`offset` plus the sum of `terms`."""

    kind: ClassVar[str] = "network"
    coordinates: tuple[str, ...]
    offset: float
    terms: tuple[Term, ...]

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The field's derivatives as torch tensors, one to a row, which residuals are computed from."""
        levels = points.new_zeros(len(orders), 1)
        if (value := (0,) * points.shape[1]) in orders:  # filled in place, since a device would wait for an upload
            levels[orders.index(value)].fill_(self.offset)
        return sum((term.jet(points, orders) for term in self.terms), levels.expand(-1, points.shape[0]))

    def at(self, points: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """A derivative at scattered points, given as one flat array for each coordinate."""
        columns = np.stack(points, 1) if len(points) else np.empty((1, 0))
        places = torch.as_tensor(columns, dtype=torch.float64, device=self.terms[0].network.weights.device)
        values = places.new_zeros(len(places))
        orders = [order_of(derivative, self.coordinates)]
        with torch.no_grad():
            for term in self.terms:
                for rows in term.covers(places).nonzero()[:, 0].split(_POINTS_AT_ONCE):
                    values[rows] += term.jet(places[rows], orders)[0]
        return values.cpu().numpy() + (0.0 if derivative else self.offset)

    def breaks(self, coordinate: str) -> Floats:
        """The ends of the terms' cells along a coordinate.

        The field may jump there, so quadrature and sampling cut their intervals at them.
        """
        axis = self.coordinates.index(coordinate)
        ends = {end for term in self.terms for along, *pair in term.cell if along == axis for end in pair}
        return np.array(sorted(filter(isfinite, ends)))

    def saved(self) -> Record:
        """The field as plain data, with the arrays of all its networks packed into one.

        Subdomains are listed once and referred to by number, since each may hold a whole mesh.
        """
        subdomains = list(dict.fromkeys(term.subdomain for term in self.terms if term.subdomain))
        terms = []
        tensors = []
        for term in self.terms:
            settings, arrays = term.network.saved()
            tensors += arrays
            saved = described(term.network.kind, settings, arrays)
            saved["factor"] = term.factor and term.factor.saved()
            saved["cell"] = _saved_cell(term.cell)
            if term.subdomain:
                saved["subdomain"] = subdomains.index(term.subdomain)
            terms.append(saved)
        settings = {"coordinates": list(self.coordinates), "offset": self.offset, "terms": terms}
        if subdomains:
            settings["subdomains"] = [part.saved() for part in subdomains]
        return Record(self.kind, settings, {"numbers": packed(tensors)})

    @classmethod
    def restored(cls, record: Record) -> Self:
        """The field that `saved` gave this record of."""
        saved = record.settings
        subdomains = [*map(Subdomain.restored, saved.get("subdomains", ()))]
        arrays = unpacked(record.arrays["numbers"], saved["terms"])
        terms = (_restored_term(term, own, subdomains) for term, own in zip(saved["terms"], arrays))
        return cls(tuple(saved["coordinates"]), saved["offset"], tuple(terms))


def described(kind: str, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> dict[str, Any]:
    """What a file says of a network, whose numbers are `packed` with those of others."""
    return {"kind": kind, "settings": settings, "shapes": [list(array.shape) for array in arrays]}


def packed(arrays: Sequence[Tensor]) -> Floats:
    """All the arrays as one flat one, since a file stores a few large arrays far better than many small ones."""
    return np.concatenate([array.detach().cpu().numpy().ravel() for array in arrays])


def unpacked(numbers: Floats, networks: Sequence[Mapping[str, Any]]) -> list[list[Tensor]]:
    """Undoes `packed`: the arrays of each network, by the shapes that `described` noted."""
    counts = [prod(shape) for network in networks for shape in network["shapes"]]
    pieces = iter(torch.tensor(numbers, dtype=torch.float64).split(counts))
    return [[next(pieces).reshape(shape).clone() for shape in network["shapes"]] for network in networks]


def _restored_term(saved: Mapping[str, Any], arrays: Sequence[Tensor], subdomains: Sequence[Subdomain]) -> Term:
    """One term, from its saved description and arrays. Its network's class is imported only now."""
    module, name = _NETWORKS[saved["kind"]]
    network = getattr(import_module(module), name).restored(saved["settings"], arrays)
    factor = saved["factor"] and Formula.restored(saved["factor"])
    subdomain = subdomains[saved["subdomain"]] if "subdomain" in saved else None
    return Term(network, factor, _restored_cell(saved["cell"]), subdomain)


def _saved_cell(cell: Cell) -> list[list[Any]]:
    """The cell as JSON. Its ends are saved as text, since JSON has no infinity."""
    return [[axis, repr(float(lower)), repr(float(upper))] for axis, lower, upper in cell]


def _restored_cell(saved: Sequence[Sequence[Any]]) -> Cell:
    return tuple((axis, float(lower), float(upper)) for axis, lower, upper in saved)
