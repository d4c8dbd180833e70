"""The real domain of a statement, be it a box, regions or a mesh, and the places in it where relations hold.

A relation is an equation or a condition. Its place is where it holds: at its `fixed` coordinates, over its `free` ones.
A region is a shape within the domain's box, given by a level: a function that is positive inside it. A part is a named
piece within the domain, also given by a level, and its boundary is an interface. A relation's `where` is 1 on the piece
of its place that counts. Points in rows are (points, coordinates).
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import sympy
from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.compiler.levelsets import Mask
from pdsl.compiler.mesh_subsets import MeshSubset, facet_normals, named_facets, plane_facets
from pdsl.compiler.subsets import DomainSubset, ImplicitSubset, bounding_levels
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import NEARNESS, Relation, Statement
from pdsl.language.symbols import Indicator, partial, symbol
from pdsl.numerics.mesh.quadrature import Elements

__all__ = ["Domain", "DomainSubset", "Points", "domain_of"]

Points = dict[str, Floats]

_CLEARANCE = 100 * NEARNESS  # of the domain's size: an interface is further than this from the outer boundary


class Domain:
    """A box less what the statement's regions cut from it, or the shape in its mesh file."""

    def __init__(self, statement: Statement) -> None:
        self._statement = statement
        self._places: dict[object, DomainSubset] = {}

    def contains(self, points: Mapping[str, ArrayLike]) -> Mask:
        """Which points lie in the domain or on its boundary. A region is tested if all its coordinates are given."""
        statement = self._statement
        given = {name: np.asarray(points[name], dtype=np.float64) for name in statement.domain if name in points}
        result = np.ones(np.broadcast_shapes(*(np.shape(values) for values in points.values())), dtype=bool)
        for name, values in given.items():
            (lower, upper) = statement.domain[name]
            slack = NEARNESS * statement.length(name)
            if name not in statement.periodic and not (statement.mesh is not None and name in statement.space):
                result &= (lower - slack <= values) & (values <= upper + slack)
        for level in statement.regions.values():
            names = [name for name in statement.domain if level.has(symbol(name))]
            if given.keys() >= set(names):
                result &= self._is_near(level, {name: given[name] for name in names})
        if statement.mesh is not None and given.keys() >= set(statement.space):
            positions = np.stack(np.broadcast_arrays(*(given[name] for name in statement.space)), axis=-1)
            result &= statement.mesh.contains(positions.reshape(-1, len(statement.space))).reshape(positions.shape[:-1])
        return result

    def sample(self, count: int, random: np.random.Generator, relation: Relation | None = None) -> Points:
        """`count` points spread evenly over the domain, or over a relation's place. There are none if that is empty."""
        return self.named(self.place(relation).sample(count, random))

    def quadrature(
        self, relation: Relation | None = None, count: int = 4096, edges: Mapping[str, Floats] | None = None
    ) -> tuple[Points, Floats]:
        """Points, and weights that sum to the measure of the domain or of a relation's place. See `DomainSubset`."""
        rule = self.place(relation).quadrature(count, edges)
        return self.named(rule.points), rule.weights

    def place(self, relation: Relation | None = None) -> DomainSubset:
        """Where a relation holds, or with none the whole domain."""
        if relation is None:
            return self.over(self._statement.coordinates)
        return self._place(relation.free, tuple(relation.fixed.items()), relation.where, relation.surface)

    def boundary(self, surface: str) -> DomainSubset:
        """A surface in space, by its name as in `Relation.surface`."""
        return self._place(self._statement.space, (), sympy.S.One, surface)

    def normals(self, surface: str, points: Mapping[str, Floats]) -> Floats:
        """The unit normals, in rows, at points of a named surface. They leave the domain, or the part."""
        statement = self._statement
        positions = np.column_stack([points[name] for name in statement.space])
        if (facets := named_facets(statement, surface)) is not None:
            return facet_normals(facets, positions)
        coordinates = [*map(symbol, statement.space)]
        slopes = Kernel(statement, [partial(statement.level(surface), name) for name in coordinates], coordinates)
        with np.errstate(all="ignore"):
            gradients = np.column_stack([np.broadcast_to(slope, len(positions)) for slope in slopes(*positions.T)])
            return np.asarray(-gradients / np.linalg.norm(gradients, axis=1, keepdims=True))

    def level_set(self, relation: Relation, level: Expr) -> DomainSubset:
        """Where a function of space vanishes in the place of a relation, which must not be a region's surface."""
        return self._place(relation.free, tuple(relation.fixed.items()), relation.where, level)

    def over(self, coordinates: Sequence[str]) -> DomainSubset:
        """The domain of a field of these coordinates."""
        return self._place(tuple(coordinates), (), sympy.S.One, None)

    def levels(self, relation: Relation) -> list[Expr]:
        """The functions that are positive in a relation's place, its `where` apart."""
        statement = self._statement
        return bounding_levels(statement, relation.free, relation.fixed, statement.regions.get(relation.surface or ""))

    def named(self, points: Floats) -> Points:
        """Points that are given in rows, as an array for each coordinate."""
        return dict(zip(self._statement.coordinates, points.T))

    def _place(
        self, free: tuple[str, ...], fixed: tuple[tuple[str, float], ...], where: Expr, surface: Expr | str | None
    ) -> DomainSubset:
        """The subset with these free and fixed coordinates, made once. A surface is given by its name or its level."""
        if (key := (free, fixed, where, surface)) not in self._places:
            self._places[key] = self._new_place(free, dict(fixed), where, surface)
        return self._places[key]

    def _new_place(
        self, free: tuple[str, ...], fixed: Mapping[str, float], where: Expr, surface: Expr | str | None
    ) -> DomainSubset:
        """Elements of the file's mesh if they make up the place, and otherwise a box that levels cut.

        `surface` is the name or the level of a surface that the place lies on, or None. `keeps` is a further test of
        points: it drops those of an interface that lie on the outer boundary, or those outside a mesh file's shape.
        """
        statement = self._statement
        is_interface = isinstance(surface, str) and statement.is_interface(surface)
        level = statement.level(surface) if isinstance(surface, str) else surface
        keeps = self.is_interior if is_interface else None
        if statement.mesh is not None and {*free, *fixed} >= set(statement.space):
            if (elements := self._elements(fixed, surface)) is not None:
                return MeshSubset(statement, elements, free, fixed, where)
            keeps = keeps or (lambda points: self.contains(self.named(points)))
        return ImplicitSubset(statement, free, fixed, where, level, keeps)

    def _elements(self, fixed: Mapping[str, float], surface: Expr | str | None) -> Elements | None:
        """The cells or facets of the file's mesh that make up a place, or None if it passes through the cells."""
        statement = self._statement
        assert statement.mesh is not None
        mesh = statement.mesh.mesh
        if isinstance(surface, Indicator):
            surface = next(name for name, level in statement.parts.items() if level == surface)
        if surface is not None:
            return named_facets(statement, surface) if isinstance(surface, str) else None
        planes = [name for name in statement.space if name in fixed]
        if len(planes) == 1 and fixed[planes[0]] in statement.domain[planes[0]]:
            return plane_facets(statement, planes[0], fixed[planes[0]])
        return None if planes else Elements(mesh, np.arange(len(mesh)))

    def is_interior(self, points: Floats) -> Mask:
        """Which points have the domain all around them. A part's boundary may also run along the outer one."""
        statement = self._statement
        result = np.ones(len(points), dtype=bool)
        for name in statement.space:
            step = _CLEARANCE * statement.length(name) * (np.array(statement.coordinates) == name)
            result &= self.contains(self.named(points + step)) & self.contains(self.named(points - step))
        return result

    def _is_near(self, level: Expr, points: Points) -> Mask:
        """Which points have a positive level, or are within `NEARNESS` of one."""
        kernel = Kernel(self._statement, [level], [*map(symbol, points)])
        with np.errstate(all="ignore"):
            here = kernel(*points.values())[0]
            slack = np.zeros(())
            for name, values in points.items():
                nudged = points | {name: values + NEARNESS * self._statement.length(name)}
                slack = np.hypot(slack, np.nan_to_num(kernel(*nudged.values())[0] - here))
        return np.asarray(here + slack >= 0)


@lru_cache(maxsize=32)
def domain_of(statement: Statement) -> Domain:
    """The statement's one Domain, which remembers its places."""
    return Domain(statement)
