"""The subsets of a mesh file's shape on which relations hold: its cells, and the facets of its surfaces.

A relation is an equation or a condition. It holds at its `fixed` coordinates and over its `free` ones, wherever its
`where` is positive. A facet is a side of a cell, and elements are cells or facets. A rule has points as (points,
coordinates), their weights, and a label for each. A trial is a random point, which `where` may reject.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from sympy import Expr

from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.line_rules import QuadratureRule, gauss_points
from pdsl.compiler.subsets import ENOUGH, DomainSubset, more_trials
from pdsl.fields.base import Floats
from pdsl.geometry.simplices import cell_centres, facet_vertices, on_facets
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import BOUNDARY, NEARNESS, Statement
from pdsl.language.symbols import Indicator, symbol
from pdsl.numerics.groups import enumerated
from pdsl.numerics.mesh.boxes import BoxTree
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.mesh.quadrature import CellRule, Elements
from pdsl.numerics.point_sets import kronecker_points

_MOST_TRIALS = 2**18  # in search of a `where` that keeps little
_MOST_DEGREE = 11  # of a rule in one element
_ORDER_IN_TIME = 4  # Gauss points in each interval of a coordinate that is not one of space


class MeshSubset(DomainSubset):
    """Elements of a mesh, times the intervals of the other free coordinates, less the points that `where` rejects."""

    def __init__(
        self, statement: Statement, elements: Elements, free: Sequence[str], fixed: Mapping[str, float], where: Expr
    ) -> None:
        """Keeps the elements, less any facets on which a `where` of space alone holds at no sample point.

        `elements` are the cells or facets of the statement's mesh on which the relation holds. `_lower` and `_upper`
        are the corners of the domain's box, which is flat along each coordinate that is not free.
        """
        names = statement.coordinates
        self.free = np.isin(names, free)
        self._names = names
        self._space = np.isin(names, statement.space)
        self._others = np.flatnonzero(self.free & ~self._space)
        self.dimensions = elements.dimension + len(self._others)
        spans = [
            ends if name in free else [fixed.get(name, sum(ends) / 2)] * 2 for name, ends in statement.domain.items()
        ]
        self._lower, self._upper = np.array(spans, dtype=np.float64).T
        self._where = Kernel(statement, [where], [*map(symbol, names)])
        self._elements = elements
        if elements.are_facets and {atom.name for atom in where.free_symbols}.isdisjoint(
            set(names) - {*statement.space}
        ):
            # Most conditions hold on a few facets, and no trial need be spent on the rest.
            rule = self._embedded(elements, elements.rule(4))  # a few points on each facet
            self._elements = elements[np.unique(self._kept(rule).cell)]

    @property
    def is_box(self) -> bool:
        """Always false: a mesh's elements are not taken to fill the box of their coordinates."""
        return False

    def cover(self) -> tuple[Floats, Floats, Floats]:
        """The lower and upper corners of a box around each element, and the element's measure."""
        return self._cover

    @cached_property
    def _cover(self) -> tuple[Floats, Floats, Floats]:
        """A box around each element, and the element's measure.

        The result is the boxes' lower and upper corners, each as (elements, coordinates), and the measures, which
        include the extent in time. `scatter` draws elements by these measures, and samplers of collocation points read
        from the boxes where the subset lies. The parts that `where` rejects are still counted.
        """
        elements = self._elements
        corners = []
        for own, bounds in zip((self._lower, self._upper), elements.mesh.cell_bounds):
            corner = np.tile(own, (len(elements), 1))
            corner[:, self._space] = bounds[elements.cells]
            corners.append(np.where(self.free, corner, own))
        rule = elements.rule(0)
        measures = np.bincount(elements.owners(rule), rule.weights, len(elements)).astype(np.float64)
        return corners[0], corners[1], measures * self._depth

    @property
    def _depth(self) -> float:
        """The measure along the free coordinates that are not of space."""
        return float((self._upper - self._lower)[self._others].prod())

    def rule(self, lower: Floats, upper: Floats, order: int = 2) -> QuadratureRule:
        """The points of the elements' own rules that fall in each box, so it is exact only for whole elements."""
        rule = self.quadrature(len(self._elements) * max(order, 2) ** self.dimensions)
        if not len(lower):
            return rule[:0]
        rows, boxes = BoxTree(lower[:, self.free], upper[:, self.free]).containing(rule.points[:, self.free])
        return QuadratureRule(rule.points[rows], rule.weights[rows], boxes)

    def quadrature(self, count: int, edges: Mapping[str, Floats] | None = None) -> QuadratureRule:
        """A Gauss rule of about `count` points or more. It follows `edges` only outside space, as no element is cut."""
        elements = self._elements
        each = count / max(1, len(elements)) / _ORDER_IN_TIME ** len(self._others)
        # A Gauss rule of n points along each axis has the degree 2n - 1.
        degree = int(np.clip(2 * each ** (1 / elements.dimension) - 1, 2, _MOST_DEGREE))
        rule = self._embedded(elements, elements.rule(degree))
        for axis in self._others.tolist():
            first, last = self._lower[axis], self._upper[axis]
            cuts = np.union1d([first, last], np.clip((edges or {}).get(self._names[axis], ()), first, last))
            row, interval = enumerated(np.full(len(rule.weights), len(cuts) - 1))
            rule = rule[row]
            rule.points[:, axis] = cuts[interval]
            rule = gauss_points(rule, np.diff(cuts)[interval], axis, _ORDER_IN_TIME)
        return self._kept(rule).within(np.zeros(len(elements), np.intp))

    def scatter(self, count: int, random: np.random.Generator, graded: float = 0.0) -> QuadratureRule:
        """About `count` quasi-random points, labelled by element, whose weights give an unbiased integral.

        The share `graded` goes equally to all elements, and the rest by their measure.
        """
        lower, _, measures = self._cover
        if not len(measures):
            return QuadratureRule(lower, measures, np.arange(0))
        odds = (1 - graded) * measures / measures.sum() + graded / len(measures)
        trials = count
        while True:
            rule = self._kept(self._trials(trials, odds, random))
            if len(rule.weights) >= ENOUGH * count or trials >= _MOST_TRIALS:
                return rule
            trials = min(_MOST_TRIALS, more_trials(trials, len(rule.weights), count))

    def _trials(self, count: int, odds: Floats, random: np.random.Generator) -> QuadratureRule:
        """`count` weighted points, in elements that are drawn with these odds.

        Within a simplex they are uniform: the gaps between sorted uniform numbers serve as barycentric coordinates.
        """
        dimension = self._elements.dimension
        owners = np.searchsorted(np.cumsum(odds)[:-1], (random.random() + np.arange(count)) / count)
        shares = kronecker_points(count, self.dimensions, random)
        gaps = np.diff(np.sort(shares[:, :dimension], axis=1), axis=1, prepend=0.0, append=1.0)
        if self._elements.are_facets:
            positions = on_facets(self._elements.mesh, self._elements.numbers[owners], gaps)[0]
        else:
            positions = self._elements.mesh.points_in(self._elements.numbers[owners], gaps[:, 1:]).positions
        points = np.tile(self._lower, (count, 1))
        points[:, self._space & self.free] = positions[:, self.free[self._space]]
        points[:, self._others] += shares[:, dimension:] * (self._upper - self._lower)[self._others]
        return QuadratureRule(points, self._cover[2][owners] / (count * odds[owners]), owners)

    def _embedded(self, elements: Elements, rule: CellRule) -> QuadratureRule:
        """A rule of the mesh, with a column for each of the statement's coordinates."""
        points = np.tile(self._lower, (len(rule.weights), 1))
        points[:, self._space & self.free] = rule.points.positions[:, self.free[self._space]]
        return QuadratureRule(points, rule.weights, elements.owners(rule))

    def _kept(self, rule: QuadratureRule) -> QuadratureRule:
        """The points at which `where` holds."""
        with np.errstate(all="ignore"):
            return rule[np.broadcast_to(self._where(*rule.points.T)[0] > 0, len(rule.weights))]


def named_facets(statement: Statement, surface: str) -> Elements | None:
    """The facets of a surface of the statement's mesh, seen from inside. None if a level gives it, and not the mesh."""
    shape = statement.mesh
    if shape is None:
        return None
    if not statement.is_interface(surface):
        return Elements(shape.mesh, np.sort(shape.facets(None if surface == BOUNDARY else surface)), are_facets=True)
    level = statement.parts[surface]
    if not level.has(Indicator):
        return None
    with np.errstate(all="ignore"):
        kernel = Kernel(statement, [level], [*map(symbol, statement.space)])
        inside: Mask = kernel(*cell_centres(shape.mesh)[0].T)[0] > 0
    return Elements(shape.mesh, np.sort(shape.mesh.interface(inside)), are_facets=True)


def plane_facets(statement: Statement, coordinate: str, value: float) -> Elements:
    """The facets of the mesh's boundary on which a coordinate has this value."""
    shape = statement.mesh
    assert shape is not None
    facets: Indices = np.sort(shape.mesh.boundary)
    places = shape.points[facet_vertices(shape.mesh, facets), statement.space.index(coordinate)]
    size = math.hypot(*map(statement.length, statement.space))
    return Elements(shape.mesh, facets[(np.abs(places - value) <= NEARNESS * size).all(axis=1)], are_facets=True)


def facet_normals(facets: Elements, positions: Floats) -> Floats:
    """The unit normals, as (points, axes), at positions that lie on some of these facets of a simplex mesh."""
    mesh = facets.mesh
    (block,) = mesh.blocks
    located = mesh.locate(positions, np.isin(np.arange(len(mesh)), facets.cells))
    shares = block.shape.barycentric(located.reference)
    own = located.cells[:, None] * FACETS_PER_CELL + np.arange(mesh.dimension + 1)
    sides = np.where(np.isin(own, facets.numbers), np.abs(shares), np.inf).argmin(axis=1)
    on_side = np.take_along_axis(shares, np.array(block.shape.facet_corners)[sides], axis=1)
    return on_facets(mesh, located.cells * FACETS_PER_CELL + sides, on_side)[1]
