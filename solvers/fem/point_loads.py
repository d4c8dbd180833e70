"""The terms of Galerkin's equations that read the test functions at single points: point sources and point loads.

A source along a line is a sum of such points, by Gauss's rule on the edges that the mesh has there. A load in a
condition acts at each vertex of its boundary that lies at its place. The global numbers are the uniform fields and the
functionals, which are integrals or point values of fields.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from sympy import Expr

from pdsl.compiler.orders import Unsupported
from pdsl.compiler.weak.form import PointLoad
from pdsl.compiler.weak.functionals import stretches
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME
from pdsl.language.symbols import normal, partial, symbol
from pdsl.numerics.mesh.mesh import MeshPoints
from pdsl.numerics.mesh.quadrature import Elements, FacetRule
from pdsl.numerics.mesh.reference import SHAPES
from pdsl.solvers.fem.mesh import NARROWEST, RefinedMesh
from pdsl.solvers.fem.space import ProductSpace

_AT_THE_PLACE = NARROWEST / 10  # of the domain: nearer than any other vertex can be


class _Rule(NamedTuple):
    """The points at which a load acts, with the weight and the normal at each."""

    points: MeshPoints
    weights: Floats
    normals: Floats


class PointLoads:
    """Evaluates all the point loads of a weak form on one mesh."""

    def __init__(self, space: ProductSpace, numbers: Sequence[Expr]) -> None:
        """Finds the points, and compiles each strength with its derivatives by the global `numbers`."""
        statement = space.form.plan.statement
        inputs = [*map(symbol, statement.space), *map(normal, statement.space), symbol(TIME), *numbers]
        self._space = space
        self._numbers = list(numbers)
        self._parts = []
        for load in space.form.point_loads:
            rules = _on_boundary(space.mesh, load) if load.pieces else [_in_the_volume(space.mesh, load.place)]
            for rule, terms in zip(rules, load.terms):
                for test, term in terms.items():
                    kernel = Kernel(statement, [term, *(partial(term, atom) for atom in numbers)], inputs)
                    self._parts.append((test.field, space.bases[test.field].observe(rule.points).T, rule, kernel))

    def vector(self, values: Mapping[str, Any], parameters: Mapping[str, Any], by: Expr | None) -> Floats:
        """The loads on each test function, or their derivative by a global number. `values` has those and the time."""
        total = np.zeros(self._space.size)
        numbers = [values[name] for name in (TIME, *(atom.name for atom in self._numbers))]
        for name, spread, rule, kernel in self._parts:
            strengths = kernel(*rule.points.positions.T, *rule.normals.T, *numbers, parameters=parameters)
            strength = strengths[0 if by is None else 1 + self._numbers.index(by)]
            total[self._space.columns[name]] += spread @ (rule.weights * np.ravel(strength))
        return total


def _is_at(mesh: RefinedMesh, positions: Floats, place: Mapping[str, float]) -> Any:
    """Which rows of positions have these coordinates."""
    statement = mesh.labelled.statement
    offsets = [(positions[:, statement.space.index(name)] - at) / statement.length(name) for name, at in place.items()]
    return np.abs(offsets).max(axis=0) < _AT_THE_PLACE


def _in_the_volume(mesh: RefinedMesh, place: Mapping[str, float]) -> _Rule:
    """The one point of a point source, or the Gauss points of a line source. Any outside the domain are left out."""
    space = mesh.labelled.statement.space
    along = np.zeros(1)
    weights = np.ones(1)
    if len(place) < len(space):
        vertices = mesh.cells.nodes(1).positions
        axis = next(axis for axis, name in enumerate(space) if name not in place)
        ends = np.unique(vertices[_is_at(mesh, vertices, place), axis])
        if len(ends) < 2:
            raise Unsupported("its mesh has no edges along a line source")
        fractions, shares = SHAPES["segment"].rule(2 * mesh.recipe.order)
        along = (ends[:-1, None] + np.outer(np.diff(ends), fractions)).ravel()
        weights = np.outer(np.diff(ends), shares).ravel()
    positions = np.column_stack([np.full(len(along), place[name]) if name in place else along for name in space])
    located = mesh.cells.locate(positions)
    is_inside = located.cells >= 0
    points = mesh.cells.points_in(located.cells[is_inside], located.reference[is_inside])
    return _Rule(points, weights[is_inside], 0 * positions[is_inside])


def _on_boundary(mesh: RefinedMesh, load: PointLoad) -> list[_Rule]:
    """For each of a load's pieces, the corners of its facets at the load's place. Those at one vertex share it."""
    statement = mesh.labelled.statement
    if any(stretch != 1 for stretch in stretches(statement)):
        raise Unsupported("it takes no point load where a coordinate is an angle")
    corners = [_corners_at(mesh, piece, load.place) for piece in load.pieces]
    positions = np.concatenate([rule.points.positions for rule in corners])
    centres = mesh.centres.positions[np.concatenate([rule.points.cells for rule in corners])]
    axes = [statement.space.index(name) for name in load.place]
    (across,) = set(range(mesh.dimension)) - set(axes)
    distances = np.abs(positions[:, None, across] - positions[:, across]) / mesh.labelled.scale[across]
    is_same = distances < _AT_THE_PLACE
    beyond = (centres - positions)[:, axes]
    is_surrounded = (is_same @ (beyond > 0)) & (is_same @ (beyond < 0))
    if not (len(positions) and is_surrounded.all()):
        where = ", ".join(f"{name} = {at:g}" for name, at in load.place.items())
        raise Unsupported(f"the point load at {where} is not inside the boundary that its condition holds on")
    shares = np.split(1 / is_same.sum(axis=1), np.cumsum([len(rule.weights) for rule in corners])[:-1])
    # On a slanting boundary the impulse is spread over more of it.
    return [
        _Rule(own.points, share / np.abs(own.normals[:, across]), own.normals) for own, share in zip(corners, shares)
    ]


def _corners_at(mesh: RefinedMesh, piece: str, place: Mapping[str, float]) -> FacetRule:
    """The corners of a piece's facets that lie at these coordinates, each with its facet's normal."""
    facets = Elements(mesh.cells, np.sort(mesh.facets_on([piece])), are_facets=True)
    cube = np.array(list(product((0.0, 1.0), repeat=facets.dimension)))
    owners = np.repeat(np.arange(len(facets)), len(cube))
    cubes = np.tile(cube, (len(facets), 1))
    chosen = _is_at(mesh, facets.at(owners, cubes).points.positions, place)
    rule = facets.at(owners[chosen], cubes[chosen])
    assert isinstance(rule, FacetRule)
    return rule
