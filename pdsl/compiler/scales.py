"""The likely level and variation of each field, by scale analysis (dominant balance) of the statement alone.

See Lin and Segel, Mathematics Applied to Deterministic Problems in the Natural Sciences (SIAM, 1988), chapter 6. These
are means over the real domain, by a rule that has points in every narrow feature that enclosures find in the data.

A field's level, or `offset`, is its likely mean, and its `size` is its likely variation about that. A relation is an
equation or a condition. Its place is where it holds: at its `fixed` coordinates, over its `free` ones. Its forcing is
the residual that constant fields leave, and a field's gain is how much a unit variation of it changes that residual. A
relation leads the fields that have its highest derivative. A jet variable is a field or one of its derivatives, taken
as a plain symbol.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.compiler.frozen_coefficients import frozen, localised, with_typical_geometry
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.lengthscales.grading import grading_of
from pdsl.compiler.lengthscales.layers import boxed_features, data_layers
from pdsl.compiler.lengthscales.stratified import nodes_in_every_cell
from pdsl.compiler.residuals.sampling import Sampler, SamplingBoxes
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables, partial, symbol

_SAMPLES = 256  # of each relation's place, which meet any part that is a hundredth of it
_PER_FEATURE = 24  # further points, for each part that is smaller
_MOST_FEATURES = 100  # for more, as in a train of pulses, a rule on all their cells is the cheaper
_GRADED = 0.3  # the share of the points that goes to the small parts of a shape, whatever their measure
_DECADES = 20  # by which a nonlinear term may lower a size at most
_ROUNDING = 1e-13  # of a field's level: a smaller variation is none
_STARTS = (0.0, 1.0, 1e3)  # of Newton's method: T^4 and log(c) have no slope or no value at zero
_NEWTON_STEPS = 60  # a fourth power loses only a quarter of its excess in a step
_CONVERGED = 1e-9  # the relative step at which the iteration stops,
_ACCEPTED = 1e-6  # and that at which a value still counts
_WAVENUMBER = 3.0  # of a typical variation, per length of the domain


@dataclass(frozen=True)
class Scale:
    """A field's likely mean, and its likely RMS variation about that, which is always positive."""

    offset: float
    size: float


@lru_cache(maxsize=8)
def field_scales(statement: Statement) -> Mapping[str, Scale]:
    """The `Scale` of each field.

    Levels come from the values that conditions and guesses name. Sizes come from their spread and from the forcing.
    """
    with np.errstate(all="ignore"):
        balances = [_Balance(statement, relation) for relation in statement.relations]
        offsets: dict[str, float] = {}
        sizes: dict[str, float] = {}
        of_relation = {id(relation): balance for relation, balance in zip(statement.relations, balances)}
        for name in statement.fields:
            own = [of_relation[id(condition)] for condition in statement.conditions_of[name]]
            offsets[name], spread = _named_values(statement, name, own)
            sizes[name] = spread if spread > _ROUNDING * abs(offsets[name]) else 0.0
        responses = [balance.response(offsets) for balance in balances]
    # A field must vary enough to answer the forcing of each relation that it leads.
    for balance, (forcing, gains) in zip(balances, responses):
        for name in balance.leading:
            if gains[name] > 0 and forcing / gains[name] > _ROUNDING * abs(offsets[name]):
                sizes[name] = max(sizes[name], balance.limited(name, offsets, forcing / gains[name]))
    sizes = _with_induced(sizes, [gains for _, gains in responses])
    # The parts of a complex field turn into each other, and either may be zero.
    for parts in statement.complex_fields.values():
        sizes |= dict.fromkeys(parts, max(sizes[part] for part in parts))
    fallback = max(sizes.values()) or 1.0
    return {name: Scale(offsets[name], size or abs(offsets[name]) or fallback) for name, size in sizes.items()}


def _with_induced(sizes: Mapping[str, float], responses: list[dict[str, float]]) -> dict[str, float]:
    """The sizes, in which a field that nothing forces gets the size that the others induce.

    `responses` has the fields' gains in each relation. Each round passes sizes one link down a chain of couplings.
    """
    coupling: dict[str, list[dict[str, float]]] = {name: [] for name in sizes}
    moves = {name: set[str]() for name in sizes}  # the fields that each may move
    for gains in responses:
        for name in (name for name, gain in gains.items() if gain > 0):
            coupling[name].append(gains)
            for other in gains:
                moves[other].add(name)
    found = dict(sizes)
    waiting = set(sizes)
    while waiting:
        induced = {name: _induced(name, found, coupling[name]) for name in waiting if not found[name]}
        found |= induced
        waiting = set().union(*(moves[name] for name, size in induced.items() if size))
    return found


def _named_values(statement: Statement, name: str, conditions: "list[_Balance]") -> tuple[float, float]:
    """The mean and the deviation of the values that the conditions and the guess give a field."""
    levels = [np.empty((2, 0)), *(condition.level(name) for condition in conditions)]
    if name in statement.guess:
        levels.append(_weighted_values(statement, statement.guess[name]))
    values, weights = np.concatenate(levels, axis=1)
    return _mean_and_deviation(values, weights)


def _weighted_values(statement: Statement, expression: Expr) -> Floats:
    """Two rows: an expression's values all over the domain, with numbers near 1 for its fields, and their weights."""
    everywhere = Relation.over(statement.coordinates, expression, statement.equations[0].origin)
    points, weights = _points(statement, everywhere)
    with np.errstate(all="ignore"):
        (values,) = Kernel(statement, [frozen(expression)], [*map(symbol, statement.coordinates)])(*points.T)
    return np.array([np.broadcast_to(values, len(weights)), weights])


def typical_value(statement: Statement, expression: Expr) -> float:
    """An expression's mean over the domain, with arbitrary numbers near 1 for its fields. It is a size and a sign."""
    return _mean_and_deviation(*_weighted_values(statement, expression))[0]


def layer_thickness(statement: Statement) -> float:
    """The least distance over which an equation's highest derivatives in space can balance its lower ones."""
    with np.errstate(all="ignore"):
        return min(_Balance(statement, equation).thickness(field_scales(statement)) for equation in statement.equations)


def _induced(name: str, sizes: Mapping[str, float], responses: list[dict[str, float]]) -> float:
    """The size at which a field balances the others in the relations that couple them.

    `responses` has the fields' gains in each such relation. The least size that is not zero is taken.
    """
    balanced = [sum(gain * sizes[other] for other, gain in gains.items()) / gains[name] for gains in responses]
    return min(filter(None, balanced), default=0.0)


class _Balance:
    """One relation, sampled where it holds, with each field constant."""

    def __init__(self, statement: Statement, relation: Relation) -> None:
        """Draws points of the relation's place, and compiles its residual with the derivative by each jet variable."""
        self._statement = statement
        residual = with_typical_geometry(statement, localised(relation.residual))
        self._jet_variables = jet_variables(residual)
        self._points, self._weights = _points(statement, relation)
        self._count = len(self._weights)
        # A flux through a small surface moves the field by as little as that surface's own size allows.
        self._stretch = grading_of(statement).stretch(self._points) if relation.surface else np.ones(self._points.shape)
        unknowns = [jet.symbol for jet in self._jet_variables]
        outputs = [residual, *(partial(residual, unknown) for unknown in unknowns)]
        self._kernel = Kernel(statement, outputs, [*map(symbol, statement.coordinates), *unknowns])

    @property
    def leading(self) -> set[str]:
        """The fields that the relation mainly moves: those with its highest derivative, time first."""
        ranks = [(jet.order(TIME), len(jet.derivative)) for jet in self._jet_variables]
        return {jet.field for jet, rank in zip(self._jet_variables, ranks) if rank == max(ranks)}

    def level(self, name: str) -> Floats:
        """Two rows: the constant value of a field that meets the relation at each point, and that point's weight.

        They are found by Newton's method. There are none if the relation involves another field.
        """
        if {jet.field for jet in self._jet_variables} != {name}:
            return np.empty((2, 0))
        for start in _STARTS:
            value = np.full(self._count, start)
            for _ in range(_NEWTON_STEPS):
                residual, partials = self._evaluate({name: value})
                by_value = [part for jet, part in zip(self._jet_variables, partials) if not jet.derivative]
                step = residual / sum(by_value, np.zeros(self._count))
                value = value - step
                if not (np.abs(step) > _CONVERGED * np.abs(value)).any():
                    break
            if (found := (np.abs(step) <= _ACCEPTED * np.abs(value)) & np.isfinite(value)).any():
                return np.array([value, self._weights])[:, found]
        return np.empty((2, 0))

    def response(self, offsets: Mapping[str, float]) -> tuple[float, dict[str, float]]:
        """The residual that the constant fields leave, and how much a unit variation of each field changes it."""
        residual, partials = self._evaluate(self._at_rest(offsets))
        gains = {jet.field: 0.0 for jet in self._jet_variables}
        for jet, values in zip(self._jet_variables, partials):
            gains[jet.field] += self._typical(values * self._steepness(jet))
        return self._typical(residual), gains

    def limited(self, name: str, offsets: Mapping[str, float], size: float) -> float:
        """`size`, divided by ten until a tenth of it changes the residual by no more than the forcing.

        A size that comes from the linearised relation is far too large where a nonlinear term, such as T^4, takes over.
        """
        rest = self._at_rest(offsets)
        with np.errstate(all="ignore"):
            forcing = self._evaluate(rest)[0]
            for _ in range(_DECADES):
                moved = [self._evaluate(rest | {name: rest[name] + size * share})[0] for share in (0.1, -0.1)]
                if not min(self._typical(residual - forcing) for residual in moved) > self._typical(forcing):
                    break
                size /= 10
        return size

    def thickness(self, scales: Mapping[str, Scale]) -> float:
        """The least length at which the highest derivatives in space are as large as those of some lower order."""
        offsets = {jet.field: scales[jet.field].offset for jet in self._jet_variables}
        _, partials = self._evaluate(self._at_rest(offsets))
        sizes: dict[int, float] = {}
        for jet, values in zip(self._jet_variables, partials):
            if set(jet.derivative) <= set(self._statement.space) and (size := self._typical(values)):
                sizes[len(jet.derivative)] = max(sizes.get(len(jet.derivative), 0.0), size * scales[jet.field].size)
        top = max(sizes, default=0)
        lengths = [
            (sizes[top] / size) ** (1 / (top - order)) for order, size in sizes.items() if order < top and top > 1
        ]
        return min(lengths, default=np.inf)

    def _at_rest(self, offsets: Mapping[str, float]) -> dict[str, Floats]:
        """The values at the points of the relation's own fields, each constant at its level."""
        return {jet.field: np.full(self._count, offsets[jet.field]) for jet in self._jet_variables}

    def _steepness(self, jet: JetVariable) -> Floats | float:
        """The size of that derivative of a typical variation of size one.

        `_stretch` says how many times faster than elsewhere a field may vary at each point, as it may near a small
        surface.
        """
        stretch = dict(zip(self._statement.coordinates, self._stretch.T))
        return prod(_WAVENUMBER * stretch[name] / self._statement.length(name) for name in jet.derivative)

    def _evaluate(self, values: Mapping[str, Floats]) -> tuple[Floats, list[Floats]]:
        """The residual and its derivative by each jet variable, for fields with these values and no slopes."""
        state = [np.zeros(self._count) if jet.derivative else values[jet.field] for jet in self._jet_variables]
        residual, *partials = (part + np.zeros(self._count) for part in self._kernel(*self._points.T, *state))
        return residual, partials

    def _typical(self, values: Floats) -> float:
        """The mean magnitude, which a singular coefficient sways less than the RMS."""
        weights = np.where(np.isfinite(values), self._weights, 0.0)
        return float(weights @ np.where(weights > 0, np.abs(values), 0.0) / weights.sum()) if weights.any() else 0.0


def _points(statement: Statement, relation: Relation) -> tuple[Floats, Floats]:
    """Points of the relation's place, with more where the data are narrow, and their weights, which sum to one.

    Points are (points, coordinates). `features` are boxes around narrow peaks or steps of the data, and `layers` are
    thin sheets across which the data change.
    """
    features = boxed_features(statement)
    layers = data_layers(statement)
    random = np.random.default_rng(0)
    if not (len(features) or layers):
        rule = domain_of(statement).place(relation).scatter(_SAMPLES, random, graded=_GRADED)
        return rule.points, rule.weights / rule.weights.sum()
    if statement.mesh is not None or statement.is_interface(relation.surface) or len(features) > _MOST_FEATURES:
        points, weights = nodes_in_every_cell(statement, relation, feature_edges(statement), _SAMPLES)
        return points, weights / weights.sum()
    count = _SAMPLES + _PER_FEATURE * len(features)
    return Sampler(statement, relation).draw(
        count, random, SamplingBoxes(*np.moveaxis(features, 2, 0)), "random", layers
    )


def _mean_and_deviation(values: Floats, weights: Floats) -> tuple[float, float]:
    """The weighted mean and standard deviation of the values that are finite. Zeros if none is."""
    finite = np.isfinite(values)
    if not finite.any():
        return 0.0, 0.0
    first = values[finite][0]
    shifts = values[finite] - first  # so that a constant comes back exactly
    mean = np.average(shifts, weights=weights[finite])
    return float(first + mean), float(np.average((shifts - mean) ** 2, weights=weights[finite]) ** 0.5)
