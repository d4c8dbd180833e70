"""Says what holds in each subdomain of a coarse mesh, and on each piece of its boundary and its interfaces.

Every label comes from evaluating the statement's own expressions at points of the mesh, and every element must agree
with its subdomain or its piece. So a shape that was built wrongly is rejected here.

A subdomain is one of Netgen's material regions, and a piece one of its boundary regions. A relation is an equation or a
condition, whose `where` is 1 at the places where it holds. A level is a function that is positive inside a region or a
named part. A switch is a piecewise term; to settle it is to replace it by the branch, or form, that it takes at a
point. A probe is a point at which that is done. A ridge is a vertex in a plane, or an edge in space.

The `layout` lists the switches that the mesh follows, and its `frame` maps physical points to scaled ones, in a box of
unit size. An `Indicator` is the level of a volume that a mesh file names. A facet is numbered by its cell and its place
in that cell, and `opposite` has the same facet as the neighbour sees it, or a negative number on the boundary.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

import ngsolve
import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.meshing.coarse import CoarseMesh
from pdsl.compiler.meshing.corners import singular_ridges
from pdsl.compiler.meshing.frame import FINEST, TOLERANCE
from pdsl.compiler.meshing.grading import marked_for_layers
from pdsl.compiler.meshing.layout import WallLayout, codimension
from pdsl.compiler.meshing.switches import evaluate, settled_at
from pdsl.fields.base import Floats
from pdsl.geometry.isolation import MeshingFailure
from pdsl.geometry.simplices import cell_centres, facet_vertices, netgen_elements, on_facets, row_numbers
from pdsl.language.errors import ProblemError, blaming
from pdsl.language.statement import BOUNDARY, Relation
from pdsl.language.symbols import If, Indicator, symbol
from pdsl.numerics.mesh.jacobian_bounds import distorted_cells
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL

_AGREEMENT = 0.9  # of the points of a piece: the others may lie where a level only touches it


@dataclass(frozen=True)
class MeshRegion:
    """A material region of the mesh, by its `name` there, with a physical `point` well inside it."""

    name: str
    point: Mapping[str, float] = field(compare=False)


@dataclass(frozen=True)
class Piece:
    """A boundary region of the mesh. On the outer boundary nothing is `ahead`.

    NGSolve's normal, times `sign`, points from `behind` to `ahead`.
    """

    name: str
    behind: MeshRegion
    ahead: MeshRegion | None
    sign: int
    point: Mapping[str, float] = field(compare=False)


@dataclass(frozen=True)
class Side:
    """A piece on which a relation holds, at the times when `where` is 1. Its normal is NGSolve's, times `sign`."""

    piece: Piece
    inside: MeshRegion
    outside: MeshRegion | None
    sign: int
    where: Expr
    _mesh: "LabelledMesh" = field(repr=False, compare=False)
    _probe: Floats = field(repr=False, compare=False)  # a scaled point, a hair inside

    def settled(self, expression: Expr) -> Expr:
        """A condition, with the branch that each of its switches in space takes on this piece, seen from inside."""
        return self._mesh.settled(expression, self.inside, self._probe)


class LabelledMesh:
    """A statement's coarse mesh, in the coordinates X for which a point of space is `origin + scale * X`."""

    def __init__(self, layout: WallLayout, coarse: CoarseMesh) -> None:
        """Names the subdomains and pieces in Netgen's mesh, and checks them against the statement.

        `coarse` holds Netgen's mesh, with its cells and boundary facets as arrays. Finding each condition's pieces here
        makes a `where` that the mesh does not follow fail early.
        """
        self.statement = layout.statement
        self.origin = layout.frame.origin
        self.scale = layout.frame.scale
        self._layout = layout
        self._frame = layout.frame
        self._coarse = coarse
        self._found: dict[Any, list[Side]] = {}
        self._subdomains = self._find_subdomains()
        self._probes = self._find_probes()
        self._pieces = self._find_pieces()
        self.subdomains = tuple(self._subdomains.values())
        self.pieces = tuple(self._pieces.values())
        for number, subdomain in self._subdomains.items():
            coarse.netgen.SetMaterial(number + 1, subdomain.name)
        for number, piece in self._pieces.items():
            coarse.netgen.SetBCName(number, piece.name)
        for relation in self._on_surfaces:
            self.pieces_of(relation)

    def build(
        self,
        order: int,
        layers: int = 0,
        factor: float = 0.25,
        refine: Callable[[ngsolve.Mesh], None] = lambda mesh: None,
        boundary_layers: Collection[str] = (),
        clamped: Collection[str] = (),
        finish: Callable[[ngsolve.Mesh], ngsolve.Mesh] = lambda mesh: mesh,
    ) -> ngsolve.Mesh:
        """A new mesh, which is refined, graded, and then curved to this order.

        So many `layers` of elements, each a `factor` of the last, shrink toward the singular places, and toward the
        pieces that `boundary_layers` names. The rims of the `clamped` pieces are singular places too.

        `refine` is called first, to refine the copy of the coarse mesh in place, and `finish` just before the
        curving. A clamped piece is one on which all components of a vector are given.
        """
        mesh = ngsolve.Mesh(self._coarse.copy())
        refine(mesh)
        self._coarse.untangle(mesh)
        walls = [number for number, piece in self._pieces.items() if piece.name in boundary_layers]
        ridges = self._ridges
        if layers > 0 and clamped and self._frame.dimension == 3:
            numbers = [number for number, piece in self._pieces.items() if piece.name in clamped]
            kinds = np.isin(self._coarse.pieces, numbers).astype(np.intp)
            ridges = np.vstack([ridges, singular_ridges(self._coarse.cells, self._coarse.facets, kinds, True)])
        coarse = self._coarse
        if layers > 0 and mesh.dim > 1 and (len(ridges) or walls or len(self._source_points)):
            mesh, coarse = marked_for_layers(coarse, mesh, ridges, walls, self._source_points)
            mesh.RefineHP(layers, factor)
        mesh = finish(mesh)
        coarse.curve(mesh, order)
        return mesh

    @property
    def singular_points(self) -> Floats:
        """The re-entrant corners, changes of condition and meetings of materials, in the mesh's coordinates."""
        return self._coarse.points[np.union1d(self._ridges, self._source_points)]

    @property
    def singular_edges(self) -> Floats:
        """The edges at which a solution in three dimensions is singular, as (edges, ends, coordinates)."""
        edges = self._ridges if self._frame.dimension == 3 else np.empty((0, 2), np.intp)
        return self._coarse.points[edges]

    @cached_property
    def seams(self) -> list[tuple[int, int]]:
        """The pairs of subdomains, by position, that meet where a periodic coordinate wraps around."""
        statement = self.statement
        cells = self._coarse.cells
        positions = {number: position for position, number in enumerate(self._subdomains)}
        pairs = set()
        for name in set(statement.periodic) & set(statement.space):
            axis = statement.space.index(name)
            shift = (self._frame.sides[axis] - TOLERANCE) * np.eye(self._frame.dimension)[axis]
            for number, _ in self._on(None, {name: statement.domain[name][0]}):
                here = self.subdomains.index(self._pieces[number].behind)
                beyond = cells.subdomains[cells.locate(self._probes[number][0] + shift).cells]
                pairs |= {(here, positions[own]) for own in beyond.tolist()}
        return sorted(pairs)

    def settled(self, expression: Expr, subdomain: MeshRegion, probe: Floats | None = None) -> Expr:
        """Part of the statement, with each switch that the mesh follows replaced by its branch in a subdomain.

        The branch is the one at the subdomain's own point, or at the scaled `probe` if that is given.
        """
        point = np.array([list(subdomain.point.values())])
        if self.statement.mesh is not None and (volumes := list(expression.atoms(Indicator))):
            signs = evaluate(self.statement, volumes, point)[0].astype(int).tolist()
            expression = expression.xreplace(dict(zip(volumes, map(sympy.Integer, signs))))
        point = point if probe is None else self._frame.physical(probe[None])
        return next(settled_at(self.statement, [expression], point, self._layout.unfollowed))[0][0]

    def pieces_of(self, relation: Relation) -> list[Side]:
        """The sides on which a condition on a surface holds.

        One line of the problem may give several relations. If their places share a piece, only the first has it.
        """
        taken: set[Piece] = set()
        for other in self._on_surfaces:
            if other is relation:
                break
            if (other.origin, other.component) == (relation.origin, relation.component):
                taken |= {side.piece for side in self.sides(other.surface, other.fixed, other.where)}
        with blaming(relation.origin):
            sides = self.sides(relation.surface, relation.fixed, relation.where)
        return [side for side in sides if side.piece not in taken]

    def sides(self, surface: str | None, fixed: Mapping[str, float], where: Expr = sympy.S.One) -> list[Side]:
        """The pieces of a named surface, or of the plane at a `fixed` coordinate, on which `where` may be 1."""
        key = (surface, tuple(fixed.items()), where)
        if key not in self._found:
            where = where.xreplace({symbol(name): sympy.Float(value) for name, value in fixed.items()})
            sides = [self._side(number, flipped, where) for number, flipped in self._on(surface, fixed)]
            self._found[key] = [side for side in sides if side.where != 0]
        return self._found[key]

    @cached_property
    def _on_surfaces(self) -> list[Relation]:
        """The conditions that hold on pieces."""
        return [relation for relation in self.statement.conditions if codimension(self.statement, relation) == 1]

    @cached_property
    def _ridges(self) -> Indices:
        """The vertices of each singular corner or edge."""
        if self._frame.dimension == 1:
            return np.empty((0, 0), np.intp)
        lines: dict[Piece, set[Any]] = {piece: set() for piece in self.pieces}
        for relation in self._on_surfaces:
            for side in self.pieces_of(relation):
                data = self._layout.forms(self._layout.surface_terms_of(relation), side._probe[None])[0]
                lines[side.piece].add((relation.origin, data))
        distinct = list({frozenset(found) for found in lines.values()})
        kinds = {number: distinct.index(frozenset(lines[piece])) for number, piece in self._pieces.items()}
        coarse = self._coarse
        ridges = singular_ridges(coarse.cells, coarse.facets, np.vectorize(kinds.get)(coarse.pieces))
        for name in set(self.statement.periodic) & set(self.statement.space):  # those faces are no boundary
            for end in self.statement.domain[name]:
                ridges = ridges[~self._is_at(coarse.points, {name: end})[ridges].all(axis=1)]
        for place in self._layout.source_places:
            if len(place) == 2:  # a line in space
                segments = netgen_elements(coarse.netgen, 1)[0]
                ridges = np.vstack([ridges, segments[self._is_at(coarse.points, place)[segments].all(axis=1)]])
        return ridges

    @cached_property
    def _source_points(self) -> Indices:
        """The vertices at which the mesh has been given a point source."""
        points = self._coarse.points
        marks = [self._is_at(points, place) for place in self._layout.source_places if len(place) == 3]
        return np.flatnonzero(np.any(marks, axis=0))

    def _find_subdomains(self) -> dict[int, MeshRegion]:
        """The subdomains by Netgen's number, once every element is seen to be in the domain and of its material."""
        cells = self._coarse.cells
        layout = self._layout
        centres, sizes = cell_centres(cells)
        is_sound = ~np.isin(np.arange(len(cells)), distorted_cells(cells))  # a folded cell's centre may be outside it
        overhang = np.abs(self._coarse.points - self._coarse.points.clip(0, self._frame.sides)).max()
        if overhang > FINEST and self.statement.mesh is None:
            raise MeshingFailure("the mesh leaves the domain's box")
        forms = layout.forms(layout.volume_terms, centres)
        inside = layout.contains(centres)
        subdomains = {}
        for number in np.unique(cells.subdomains).tolist():
            own = np.flatnonzero(cells.subdomains == number)
            largest = own[sizes[own].argmax()]
            for cell in own[is_sound[own]].tolist():
                if not inside[cell] or forms[cell] is not forms[largest]:
                    raise MeshingFailure(f"the mesh misses a boundary near {self._frame.describe(centres[cell])}")
            subdomains[number] = MeshRegion(f"d{number}", self._frame.named(centres[largest]))
        return subdomains

    def _find_probes(self) -> dict[int, tuple[Floats, Floats]]:
        """For each piece, points that lie exactly on it and clear of its rim, and the normals toward what is ahead.

        In space they are the midpoints of edges that two of its triangles share, since those nodes lie on the geometry.
        """
        coarse = self._coarse
        is_exact = coarse.has_geometry or self.statement.mesh is None
        probes = {}
        for number in np.unique(coarse.pieces).tolist():
            facets = self._from_behind(coarse.facets[coarse.pieces == number])
            shares = None
            if self._frame.dimension == 3 and is_exact:  # the middle of a curved triangle is only near the surface
                pairs = np.array(list(combinations(range(3), 2)))
                edges = facet_vertices(coarse.cells, facets)[:, pairs].reshape(-1, 2)
                shared = np.flatnonzero(row_numbers(edges, edges) != np.arange(len(edges)))
                if len(shared):
                    facets = facets[shared // 3]
                    shares = np.eye(3)[pairs].mean(axis=1)[shared % 3]
            probes[number] = on_facets(coarse.cells, facets, shares)
        return probes

    def _from_behind(self, facets: Indices) -> Indices:
        """The same facets, each as seen from the side to which NGSolve's normal does not point, if it has that side."""
        cells = self._coarse.cells
        coarse = self._coarse
        slots = np.searchsorted(coarse.facets, facets, sorter=(order := np.argsort(coarse.facets)))
        agrees = np.einsum("fi,fi->f", on_facets(cells, facets)[1], self._normals[order[slots]]) > 0
        return np.where(agrees | (cells.opposite[facets] < 0), facets, cells.opposite[facets])

    @cached_property
    def _normals(self) -> Floats:
        """NGSolve's normal on each boundary element."""
        mesh = ngsolve.Mesh(self._coarse.netgen.Copy())
        dimension = self._frame.dimension
        middle = ngsolve.IntegrationRule([(1 / dimension,) * 3], [1.0])
        return np.array(ngsolve.specialcf.normal(dimension)(mesh.MapToAllElements(middle, ngsolve.BND)))

    def _find_pieces(self) -> dict[int, Piece]:
        """The pieces by Netgen's number, with the subdomains on their two sides."""
        coarse = self._coarse
        cells = self._coarse.cells
        pieces = {}
        if (coarse.facets < 0).any() or not np.isin(cells.boundary, coarse.facets).all():
            raise MeshingFailure("the mesh has a gap")
        for number, (points, _) in self._probes.items():
            first = np.flatnonzero(coarse.pieces == number)[:1]
            facet = self._from_behind(coarse.facets[first])
            sign = 1 if on_facets(cells, facet)[1][0] @ self._normals[first[0]] > 0 else -1
            behind = self._subdomains[cells.subdomains[facet[0] // FACETS_PER_CELL]]
            other = cells.opposite[facet[0]]
            ahead = self._subdomains[cells.subdomains[other // FACETS_PER_CELL]] if other >= 0 else None
            pieces[number] = Piece(f"b{number}", behind, ahead, sign, self._frame.named(points[len(points) // 2]))
        return pieces

    def _on(self, surface: str | None, fixed: Mapping[str, float]) -> list[tuple[int, bool]]:
        """The numbers of the pieces in a place, each with whether the place's inside is ahead of it.

        The place is the plane at `fixed` if there is no `surface`. That names the boundary of a part, a surface of the
        mesh file, a region's boundary, the whole boundary, or else the faces of the box. The last two leave out
        periodic faces.
        """
        statement = self.statement
        pieces = self._pieces
        if surface is None:
            return [(number, False) for number in pieces if self._is_at(self._probes[number][0], fixed).all()]
        if statement.is_interface(surface):
            inside = {own: self._is_in(statement.parts[surface], own) for own in self.subdomains}
            shared = [(number, piece.behind, piece.ahead) for number, piece in pieces.items() if piece.ahead]
            return [(number, inside[ahead]) for number, behind, ahead in shared if inside[behind] != inside[ahead]]
        if surface in self._coarse.surfaces:
            return [(number, False) for number in self._coarse.surfaces[surface].tolist()]
        outer = [number for number, piece in pieces.items() if piece.ahead is None]
        if surface in statement.regions:
            return [(number, False) for number in outer if self._bounds(statement.regions[surface], number)]
        periodic = [number for number in outer if self._is_on_box(number, statement.periodic)]
        chosen = [number for number in outer if surface == BOUNDARY or self._is_on_box(number, statement.space)]
        return [(number, False) for number in chosen if number not in periodic]

    def _is_in(self, level: Expr, subdomain: MeshRegion) -> bool:
        """Whether a subdomain lies where a level is positive."""
        return bool(evaluate(self.statement, [level], np.array([list(subdomain.point.values())]))[0, 0] > 0)

    def _is_at(self, points: Floats, fixed: Mapping[str, float]) -> Mask:
        """Which scaled points have the fixed coordinates of space."""
        place = np.array([fixed.get(name, np.nan) for name in self.statement.space])
        return np.asarray(~(np.abs(points - self._frame.scaled(place)) > TOLERANCE).any(axis=1))

    def _is_on_box(self, number: int, names: Sequence[str]) -> bool:
        """Whether a piece lies in a face of the box across one of these coordinates."""
        faces = [{name: end} for name in names if name in self.statement.space for end in self.statement.domain[name]]
        return any(self._is_at(self._probes[number][0], face).all() for face in faces)

    def _bounds(self, level: Expr, number: int) -> bool:
        """Whether a piece of the outer boundary is where a region's level stops being positive."""
        points, normals = self._probes[number]

        def at(distance: float) -> Floats:
            return evaluate(self.statement, [level], self._frame.physical(points + distance * normals))[:, 0]

        # Beyond the box a level means nothing, and may jump as mod does. There it is continued from inside.
        beyond = 2 * at(-TOLERANCE) - at(-3 * TOLERANCE) if self._is_on_box(number, self.statement.space) else None
        is_outside = ~((at(TOLERANCE) if beyond is None else beyond) > 0)
        return bool(is_outside.mean() > 0.5)  # it may touch zero at a point of a piece that it does not bound

    def _tests_a_region(self, level: Expr) -> bool:
        """Whether it is a region's level on a face of the box, which every piece of the boundary satisfies."""
        statement = self.statement
        faces = [{symbol(name): sympy.Float(end)} for name in statement.space for end in statement.domain[name]]
        return any(level == own.xreplace(face) for own in statement.regions.values() for face in faces)

    def _side(self, number: int, flipped: bool, where: Expr) -> Side:
        """A piece as seen from behind, or from ahead if `flipped`, with what is left of `where` on it."""
        piece = self._pieces[number]
        (points, normals) = self._probes[number]
        inside, outside = (piece.ahead, piece.behind) if flipped else (piece.behind, piece.ahead)
        assert inside is not None
        turn = -1 if flipped else 1
        if where.has(Indicator):
            where = where.xreplace({term: self.settled(term, inside) for term in where.atoms(Indicator)})
        forms = list(settled_at(self.statement, [where], self._frame.physical(points)))
        (form,), rows = max(forms, key=lambda item: len(item[1]))
        if len(rows) < _AGREEMENT * (len(points) - 1):
            # Where a region's boundary runs along a face of the box, rounding decides its level's sign.
            if isinstance(where, If) and self._tests_a_region(where.args[0]):
                return self._side(number, flipped, where.args[1])
            raise ProblemError("the mesh does not follow the edge of this 'where'.")
        middle = rows[len(rows) // 2]
        probe = points[middle] - turn * TOLERANCE * normals[middle]
        return Side(piece, inside, outside, turn * piece.sign, form, self, probe)
