"""The error measure: RMS difference over the whole domain, divided by the field's RMS deviation from its mean.

Finite volumes have jumps, at which a mean square converges too slowly to be of use. Their measure is the mean absolute
difference, divided by the mean absolute deviation.

A field's breaks are the edges of its cells along a coordinate. Its kind is "grid" for a piecewise polynomial on a
tensor-product grid; other fields are on meshes, or are neural networks. A region is an inequality that cuts holes from
the domain's box, and its level is the function that is positive inside.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import hypot, prod

import numpy as np

from pdsl.compiler.domain import domain_of
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.integrals import has_holes
from pdsl.compiler.line_rules import QuadratureRule
from pdsl.fields.base import Field, Floats
from pdsl.fields.divergent import divergent_cells
from pdsl.fields.mesh import MeshField
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import symbol
from pdsl.numerics.mesh.mesh import MeshPoints
from pdsl.numerics.mesh.quadrature import CellRule, thinned_rule
from pdsl.numerics.point_sets import kronecker_points, sobol_points
from pdsl.numerics.polynomials import composite_gauss
from pdsl.results.displaced_jumps import sliver_factors
from pdsl.results.vectors import pressures_of, vector_groups

# Each count of points costs a few hundredths of a second, and gives an RMS to a few per cent or better.
_GRID_POINTS = 120_000
_NETWORK_POINTS = 12_000
_GRID_SHARE = 0.1  # of a large grid's own points, if that is more: a few along each axis would miss or overrate a layer
_MOST_GRID_POINTS = 4_000_000
_MESH_POINTS = 16_000
_MESH_TIMES = 32
_FEWER_IN_TIME = 4  # times as few points of space, since each is taken at every time
_LEAST_IN_A_CELL = 3  # the error gathers in a few cells, so none may be left out
_INDISTINCT = 1.0  # a field that changes by more than its own size from one answer to the other
_SLIVERS = 1e-3  # of the volume: two meshes that differ by more are not of one shape
_MOST_TENSOR_AXES = 3  # beyond these, a product rule leaves too few points along each
_GRADED = 0.2  # share of the points in a region that favours its small parts
_POINTS_PER_CELL = 10  # along each axis: as many as a grid's cell has nodes
_NETWORK_AXIS = 2000  # points at least, if the budget allows, since a network's breaks say little
_SOBOL_POINTS = 2**14  # about as many as a network gets otherwise
_FRONT_TIMES = 32
_FRONT_PLACES = 200  # at least
_FRONT_POINTS = 100  # for each cell along an axis, so that a front which is three cells wide gets some hundreds
_MOST_FRONT_POINTS = 200_000
_ROUNDING = 1e-12  # of a field's size: a smaller deviation is no variation


@dataclass(frozen=True)
class Quadrature:
    """Points, as the axes of a tensor product or scattered, with weights that sum to one."""

    coordinates: tuple[str, ...]
    points: Sequence[Floats]
    weights: Floats
    tensor: bool
    is_absolute: bool = dataclasses.field(default=False, kw_only=True)  # whether its norm is the mean absolute value

    @property
    def places(self) -> dict[str, Floats]:
        return dict(zip(self.coordinates, np.ix_(*self.points) if self.tensor else self.points))

    def values(self, field: Field) -> Floats:
        return field.on_grid(self.points) if self.tensor else field.at(self.points)

    def mean(self, values: Floats) -> float:
        return float(np.vdot(self.weights, values))

    def norm(self, values: Floats) -> float:
        return self.mean(np.abs(values)) if self.is_absolute else self.rms(values)

    def rms(self, values: Floats) -> float:
        largest = abs(max(float(np.max(values)), -float(np.min(values))))
        if not 0 < largest < np.inf:
            return largest
        scaled = values / largest  # since squares of values in extreme units would overflow
        scaled *= scaled
        return largest * self.mean(scaled) ** 0.5


@dataclass(frozen=True)
class _MeshQuadrature(Quadrature):
    """Points of a mesh along the last axis, and for fields of time, the `times` along the first."""

    located: MeshPoints
    times: Floats

    def values(self, field: Field) -> Floats:
        """The field at the rule's points, as (times, points)."""
        if not isinstance(field, MeshField):
            return field.at([part.ravel() for part in np.broadcast_arrays(*self.points)]).reshape(self.weights.shape)
        if field.mesh is self.located.mesh:
            return field.history(self.located, (), self.times)
        return field.history(field.mesh.locate(self.located.positions), (), self.times)


def quadrature(statement: Statement, fields: Sequence[Field]) -> Quadrature:
    """A rule over the fields' coordinates that crowds its points where their breaks or their cells do."""
    if any(isinstance(field, MeshField) for field in fields):
        return _on_mesh(fields)
    coordinates = fields[0].coordinates
    edges = [np.unique(np.concatenate([statement.domain[c], *(f.breaks(c) for f in fields)])) for c in coordinates]
    if is_in_absolute_norm(fields[0]):
        return _across_fronts(coordinates, [fields[0].breaks(name) for name in coordinates])
    on_grids = all(field.kind == "grid" for field in fields)
    in_region = has_holes(statement) and set(statement.space) <= set(coordinates)
    if in_region:
        return _in_region(statement, coordinates, edges)
    if len(coordinates) > _MOST_TENSOR_AXES and not on_grids:
        uniform = sobol_points(_SOBOL_POINTS, len(coordinates))

        points, factors = zip(*(_spread(part, column) for part, column in zip(edges, uniform.T)))
        weights = np.prod(factors, axis=0)
        return Quadrature(coordinates, points, weights / weights.sum(), tensor=False)
    counts = [max(_POINTS_PER_CELL * (len(part) - 1), 0 if on_grids else _NETWORK_AXIS) for part in edges]
    budget = int(np.clip(_GRID_SHARE * prod(counts), _GRID_POINTS, _MOST_GRID_POINTS)) if on_grids else _NETWORK_POINTS
    for rank, axis in enumerate(np.argsort(counts)):  # short axes leave their share to the long ones
        counts[axis] = min(counts[axis], int(budget ** (1 / (len(counts) - rank))))
        budget //= counts[axis]
    rules = [_rule(part, count) for part, count in zip(edges, counts)]
    weights = np.ones(())
    for _, factor in rules:
        weights = np.multiply.outer(weights, factor / factor.sum())
    return Quadrature(coordinates, [points for points, _ in rules], weights, tensor=True)


def is_in_absolute_norm(field: Field) -> bool:
    """Whether the field's error is a mean absolute value, and not an RMS."""
    return field.kind == "volumes"


def _across_fronts(coordinates: tuple[str, ...], edges: Sequence[Floats]) -> Quadrature:
    """A rule for an error that lies in a few moving cells. With one axis of space it has a point for each cell."""
    counts = [_FRONT_TIMES if name == TIME else max(len(own), _FRONT_PLACES) for name, own in zip(coordinates, edges)]
    if len(coordinates) == 2:
        rules = [_spread(own, (np.arange(n) + kronecker_points(n, 1)[:, 0]) / n) for own, n in zip(edges, counts)]
        weights = np.outer(rules[0][1], rules[1][1])
        return Quadrature(coordinates, [own for own, _ in rules], weights / weights.sum(), True, is_absolute=True)
    count = min(_FRONT_POINTS * max(map(len, edges)), _MOST_FRONT_POINTS)
    uniform = kronecker_points(count, len(coordinates))
    uniform = uniform[np.argsort(uniform[:, 0])]  # so that the fields are read in the order in which they are stored
    points, factors = zip(*(_spread(own, column) for own, column in zip(edges, uniform.T)))
    weights = np.prod(factors, axis=0)
    return Quadrature(coordinates, points, weights / weights.sum(), False, is_absolute=True)


def _on_mesh(fields: Sequence[Field]) -> Quadrature:
    """A rule of Gauss points in every cell of the finest mesh. On a large one, all cells have the same few.

    For fields of time it is a product with a rule in time. Cells at which the field has no finite mean square get no
    weight.
    """
    on_meshes = [field for field in fields if isinstance(field, MeshField)]
    finest = max(on_meshes, key=lambda field: field.values.shape[1])
    mesh = finest.mesh
    budget = _MESH_POINTS if len(on_meshes) == len(fields) else _NETWORK_POINTS
    times = np.zeros(1)
    time_weights = np.ones(1)
    if finest.time:
        name, axis = finest.time
        edges = np.unique(np.concatenate([field.breaks(name) for field in fields]))
        times, time_weights = _rule(np.unique(np.clip(edges, axis.edges[0], axis.edges[-1])), _MESH_TIMES)
        budget //= _FEWER_IN_TIME
    rule = thinned_rule(mesh, 2 * finest.order + 2, max(_LEAST_IN_A_CELL, budget // len(mesh)))
    if (is_divergent := divergent_cells(finest)).any():  # no approximation has a finite error there
        rule = CellRule(rule.points, rule.weights * ~is_divergent[rule.points.cells])
    # A cell that is far thinner than the error of a curved boundary may lie outside the other mesh.
    is_shared = np.ones(len(rule.weights), bool)
    for other in {field.mesh for field in on_meshes} - {mesh}:
        is_shared &= other.locate(rule.points.positions).cells >= 0
    if not is_shared.all() and rule.weights[~is_shared].sum() <= _SLIVERS * rule.weights.sum():
        rule = CellRule(
            mesh.points_in(rule.points.cells[is_shared], rule.points.reference[is_shared]), rule.weights[is_shared]
        )
    columns = dict(zip(finest.space, rule.points.positions.T[:, None]))
    points = [columns.get(name, times[:, None]) for name in finest.coordinates]
    weights = np.outer(time_weights, rule.weights)
    return _MeshQuadrature(finest.coordinates, points, weights / weights.sum(), False, rule.points, times)


def _in_region(statement: Statement, coordinates: tuple[str, ...], edges: Sequence[Floats]) -> Quadrature:
    """Points of the real domain, however thin, with more near its small parts and where breaks in time crowd."""
    rule = _scattered(statement, coordinates)
    points = []
    weights = rule.weights
    for name, own in zip(coordinates, edges):
        places = rule.points[:, statement.coordinates.index(name)]
        in_mesh = statement.mesh is not None and name in statement.space
        if not in_mesh and not any(level.has(symbol(name)) for level in statement.regions.values()):
            places, factor = _spread(own, (places - own[0]) / (own[-1] - own[0]))
            weights = weights * factor
        points.append(places)
    return Quadrature(coordinates, points, weights / weights.sum(), tensor=False)


@lru_cache(maxsize=8)
def _scattered(statement: Statement, coordinates: tuple[str, ...]) -> QuadratureRule:
    """Quasi-random points of the domain, the same at every call."""
    return domain_of(statement).over(coordinates).scatter(_NETWORK_POINTS, np.random.default_rng(0), _GRADED)


def _rule(edges: Floats, count: int) -> tuple[Floats, Floats]:
    """Gauss points in every cell if `count` allows, and otherwise that many stratified ones; with their weights."""
    # Exactly ten Gauss points would sit on the zeros of a grid's leading error term, so use an odd number.
    if count == _POINTS_PER_CELL * (len(edges) - 1):
        return composite_gauss(edges, _POINTS_PER_CELL + 1)
    index = np.arange(count)
    return _spread(edges, (index + kronecker_points(count, 1)[:, 0]) / count)


def _spread(edges: Floats, uniform: Floats) -> tuple[Floats, Floats]:
    """Maps [0, 1] to the interval, half evenly and half by the count of cells. Returns points and their weights.

    `edges` are the cells' ends, and `uniform` the numbers to map. A weight is the map's slope, so that weighted means
    stay those over the interval.
    """
    share = ((edges - edges[0]) / (edges[-1] - edges[0]) + np.linspace(0, 1, len(edges))) / 2
    cells = np.clip(np.searchsorted(share, uniform) - 1, 0, len(edges) - 2)
    return np.interp(uniform, share, edges), (np.diff(edges) / np.diff(share))[cells]


def scale_of(statement: Statement, name: str, rule: Quadrature, *parts: Floats) -> float:
    """What a field's error is divided by: its deviation, or its scale in the equations if that is only rounding.

    `parts` are the field's values at the points of `rule`: two arrays if it is complex. A constant field takes the size
    of its mean, unless its scale in the equations applies and is larger.
    """
    means = [rule.mean(values) for values in parts]
    deviation = hypot(*(rule.norm(values - mean) for values, mean in zip(parts, means)))
    size = max(hypot(*means), equation_scale(statement, name) if len(statement.fields) > 1 or not deviation else 0.0)
    return deviation if deviation > _ROUNDING * size else size


def equation_scale(statement: Statement, name: str) -> float:
    """The size that the equations and conditions lead one to expect of a field."""
    from pdsl.compiler.scales import field_scales

    return field_scales(statement)[name].size


def differences(
    statement: Statement, fields: Mapping[str, Field], others: Mapping[str, Field], trust_others: bool = False
) -> tuple[dict[str, float], dict[str, float]]:
    """Two dicts by field: its RMS difference from its counterpart in `others` over its scale, and that scale.

    The scale is measured on `fields`, or on `others` if `trust_others`. A vector's component that the two cannot tell
    from zero takes the scale of the largest. Such a pressure takes the size of the stresses in the equations.
    """
    errors = {}
    scales = {}
    for name, field in fields.items():
        rule = quadrature(statement, [field, others[name]])
        ours = rule.values(field)
        theirs = rule.values(others[name])
        measured = others if trust_others else fields
        pair = statement.complex_fields.get(statement.whole_field(name), ())
        other_part = [rule.values(measured[part]) for part in pair if part != name and part in measured]
        scales[name] = scale_of(statement, name, rule, theirs if trust_others else ours, *other_part)
        gaps = ours - theirs
        if statement.events and TIME in field.coordinates:
            gaps = gaps * sliver_factors(field, others[name], rule.places[TIME])
        error = rule.norm(gaps) / scales[name]
        errors[name] = error if np.isfinite(error) else float("inf")
    wider = {name: equation_scale(statement, name) for name in pressures_of(statement)}
    for group in vector_groups(statement):
        wider |= dict.fromkeys(group, max(scales.get(name, 0.0) for name in group))
    for name in (name for name in wider if name in fields and errors[name] > _INDISTINCT):
        largest = max(wider[name], scales[name])
        errors[name] *= scales[name] / largest
        scales[name] = largest
    for pair in statement.complex_fields.values():  # the error of a complex field is that of both its parts
        if errors.keys() >= set(pair):
            errors |= dict.fromkeys(pair, hypot(*(errors[part] for part in pair)))
    return errors, scales


def true_errors(statement: Statement, fields: Mapping[str, Field], scales: Mapping[str, float]) -> dict[str, float]:
    """The RMS error over its scale of each field for which the problem gives an exact solution."""
    errors = {}
    for name, exact in statement.exact.items():
        rule = quadrature(statement, [fields[name]])
        truth = np.broadcast_to(evaluate(statement, exact, fields, rule.places), rule.weights.shape)
        scale = scales.get(name) or scale_of(statement, name, rule, truth)
        errors[name] = rule.norm(rule.values(fields[name]) - truth) / scale
    return errors
