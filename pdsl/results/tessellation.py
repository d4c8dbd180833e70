"""The domain, its surface or a slice of it as straight simplices, and a solution's values at their nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sympy import Expr

from pdsl.compiler.evaluation import evaluate, inside, mesh_evaluator
from pdsl.compiler.integrals import has_holes
from pdsl.compiler.on_meshes.values import finest_field
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mesh import MeshPoints
from pdsl.numerics.mesh.quadrature import Elements
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.mesh.simplices import clipped, sides_of, subdivided
from pdsl.results.sampling import Fields, mesh_of, open_mesh, polar_angle

_MOST_PARTS = 16  # of a cell's edge: enough to draw a polynomial of any order that is used


@dataclass(frozen=True, eq=False)
class Tessellation:
    """Simplices for drawing or exporting, and the means to evaluate the fields at their nodes.

    `positions` has a row for each node, and a column for each of `names`. The rest of space is `held`.

    If it comes from the fields' own mesh, `points` are those of each cell, and `nodes` says which node each of them is.
    If its nodes are a whole grid, that has these `lines`, and its cells may be cubes.
    """

    statement: Statement
    fields: Fields
    names: tuple[str, ...]
    held: Mapping[str, float]
    positions: Floats
    simplices: Indices
    points: MeshPoints | None = None
    nodes: Indices | None = None
    lines: Sequence[Floats] | None = None

    def coordinates(self, fixed: Mapping[str, float]) -> dict[str, Floats]:
        """Every coordinate of the nodes, given those other than space."""
        numbers = {name: np.asarray(value) for name, value in {**fixed, **self.held}.items()}
        return numbers | dict(zip(self.names, self.positions.T))

    def values(self, expressions: Sequence[Expr], fixed: Mapping[str, float]) -> Floats:
        """A row for each expression. Where cells of one material meet, it is the mean of theirs."""
        if self.lines:  # far quicker than the same points one by one
            on_grid = self.coordinates(fixed) | open_mesh(dict(zip(self.names, self.lines)))
            return self._by_coordinates(expressions, on_grid).reshape(len(expressions), -1)
        if self.points is None or self.nodes is None:
            return self._by_coordinates(expressions, self.coordinates(fixed))
        evaluator = mesh_evaluator(self.statement, self.fields, {name: np.asarray(at) for name, at in fixed.items()})
        rows = np.array([_means(self.nodes, row) for row in evaluator.values(tuple(expressions), self.points)])
        if (lacking := ~np.isfinite(rows).all(axis=0)).any():  # such as a hoop strain on the axis, which is a limit
            places = {name: at[lacking] if at.ndim else at for name, at in self.coordinates(fixed).items()}
            rows[:, lacking] = self._by_coordinates(expressions, places)
        return rows

    @cached_property
    def angle(self) -> str | None:
        """The name of the angle, if it is drawn around its radius."""
        angle = polar_angle(self.statement)
        return angle if {"r", angle} <= set(self.names) else None

    @cached_property
    def cartesian(self) -> Floats:
        """The positions as they are drawn."""
        return self.drawn(self.positions)

    def drawn(self, positions: Floats) -> Floats:
        """Where any points, given like `positions`, are drawn."""
        if not self.angle:
            return positions
        radii = np.where(np.array(self.names) == self.angle, 0.0, positions)
        return self._turned(radii, positions[:, self.names.index(self.angle)])

    def turned(self, vectors: Floats) -> Floats:
        """Vectors at the nodes, with components along `names` in their last axis, along the axes of the drawing."""
        return self._turned(vectors, self.positions[:, self.names.index(self.angle)]) if self.angle else vectors

    def _turned(self, vectors: Floats, angles: Floats) -> Floats:
        """Rotates the radial and angular components of vectors by these angles, into Cartesian ones."""
        radial = self.names.index("r")
        around = self.names.index(str(self.angle))
        complex_form = (vectors[..., radial] + 1j * vectors[..., around]) * np.exp(1j * angles)
        result = vectors.copy()
        result[..., min(radial, around)] = complex_form.real
        result[..., max(radial, around)] = complex_form.imag
        return result

    def _by_coordinates(self, expressions: Sequence[Expr], places: Mapping[str, Floats]) -> Floats:
        return np.array([evaluate(self.statement, part, self.fields, places) for part in expressions])


def is_shape(statement: Statement, fields: Fields) -> bool:
    """Whether a grid over the box would misrepresent the solution."""
    return has_holes(statement) or finest_field(fields) is not None


def tessellate(
    statement: Statement, fields: Fields, fixed: Mapping[str, float], budget: int, surface: bool = False
) -> Tessellation:
    """About `budget` simplices, over the coordinates of space that are not fixed, or only over their `surface`.

    They subdivide the cells of the mesh, each edge at least in two if some are curved. A slice, or a solution with no
    mesh, gets an even grid that is clipped to the domain.
    """
    names = tuple(name for name in statement.space if name not in fixed)
    held = {name: fixed[name] for name in statement.space if name in fixed}
    mesh = mesh_of(statement, fields)
    if mesh is None or held:
        positions, simplices = _clipped_grid(statement, names, fixed, budget)
        if surface:
            sides, _, is_outer = sides_of(simplices)
            used, simplices = np.unique(sides[is_outer], return_inverse=True)
            return Tessellation(statement, fields, names, held, positions[used], simplices.reshape(-1, len(names)))
        return Tessellation(statement, fields, names, held, positions, simplices)
    elements = Elements(mesh, np.sort(mesh.boundary), True) if surface else Elements(mesh, np.arange(len(mesh)))
    least = 1 if all(block.order == 1 for block in mesh.blocks) else 2
    parts = int(np.clip((budget / len(elements)) ** (1 / elements.dimension), least, _MOST_PARTS))
    points, nodes, simplices = subdivided(elements, parts)
    positions = np.empty((nodes.max() + 1, mesh.dimension))
    positions[nodes] = points.positions
    if finest_field(fields) is None:
        return Tessellation(statement, fields, names, held, positions, simplices)
    return Tessellation(statement, fields, names, held, positions, simplices, points, nodes)


def _clipped_grid(
    statement: Statement, names: tuple[str, ...], fixed: Mapping[str, float], budget: int
) -> tuple[Floats, Indices]:
    """The nodes and simplices of an even grid over `names`, about `budget` in all, clipped to the domain."""
    per_cube = int(np.prod(range(1, len(names) + 1)))
    count = int((budget / per_cube) ** (1 / len(names))) + 1

    def contains(points: Floats) -> Mask:
        return np.broadcast_to(inside(statement, {**fixed, **dict(zip(names, points.T))}), len(points))

    return clipped([np.linspace(*statement.domain[name], count) for name in names], contains)


def _means(nodes: Indices, values: Floats) -> Floats:
    """For each node, the mean of its finite values, or NaN."""
    is_finite = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.bincount(nodes, np.where(is_finite, values, 0.0)) / np.bincount(nodes, is_finite)
