"""Runs Netgen's advancing-front mesher on a statement's shape, with other settings if the first fail.

See Schöberl, "NETGEN: An advancing front 2D/3D-mesh generator based on abstract rules", Computing and Visualization in
Science 1 (1997).

`layout` has the walls: the curves or surfaces on which the domain ends, a coefficient jumps or a condition changes.
They cut the box into cells, which are merged where they are alike. The regions are the inequalities that define the
domain. Points and sizes are scaled to a box of unit size, and `sizes` or `features` pair points with the element size
that is wanted at each. An element is folded if curving it inverts it. `mass` is Open CASCADE's length, area or volume.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from netgen import meshing, occ

from pdsl.compiler.domain import domain_of
from pdsl.compiler.levelsets import Indices
from pdsl.compiler.meshing.arrangement import Arrangement
from pdsl.compiler.meshing.coarse import CoarseMesh
from pdsl.compiler.meshing.frame import FINEST
from pdsl.compiler.meshing.implicit import implicit_mesh
from pdsl.compiler.meshing.imported import imported_mesh
from pdsl.compiler.meshing.labels import LabelledMesh
from pdsl.compiler.meshing.layout import WallLayout, codimension
from pdsl.compiler.meshing.mending import mend, poor_cells
from pdsl.compiler.meshing.primitives import Topology, as_array, box, seams_turned
from pdsl.compiler.meshing.sizing import feature_sizes, refine_small_faces, sizes_on_bends
from pdsl.compiler.meshing.surfaces import wall_recipes
from pdsl.fields.base import Floats
from pdsl.geometry.cad import step_cells
from pdsl.geometry.isolation import MeshingFailure, isolated_mesh
from pdsl.geometry.simplices import cell_centres
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.numerics.mesh.cusps import near_cusps
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import CurvedMesh
from pdsl.numerics.mesh.quadrature import cell_rule


@dataclass(frozen=True)
class _Settings:
    """One attempt at meshing. `shrink` multiplies the largest element size.

    `curvature` is in elements per radius, and `closeness` in elements across a gap between two edges.
    """

    merged: bool
    curvature: float
    closeness: float | None
    shrink: float = 1.0
    turn: float = 0.0  # radians, of the seams of circles and spheres
    seconds: float = math.inf  # of processor time, if fewer than any run of the mesher may take


# Elements of high order need few to follow a curve. A thin curved wall needs more, or its two sides cross. The last
# attempt makes elements as small as the gaps are, and leaves the cells unmerged.
_ATTEMPTS = (
    _Settings(merged=True, curvature=1.5, closeness=None),
    _Settings(merged=True, curvature=4.0, closeness=None, shrink=0.9, turn=0.7),
    _Settings(merged=True, curvature=10.0, closeness=None, shrink=0.8, turn=1.9),
    _Settings(merged=False, curvature=3.0, closeness=0.5, shrink=0.6),
)
_FIRST_TURN = 1.1
_PATIENCE = 4.0  # seconds: with those for each wall, some ten times what a first attempt takes
_PATIENCE_EACH = 0.5
_FEATURES_AS_A_WALL = 20
_VOLUME_TOLERANCE = 1e-3  # ten times the error of either
_VOLUME_POINTS = 100_000
_MANY_BOXES = 10_000  # of the quick rule, as along the curves where surfaces cross: a high order would take minutes
_FEW_POINTS = 30  # which asks for three along each axis of such a box
_WIDESPREAD = 0.05  # of the elements: if more fold, the settings are at fault and not a few places
_CLOSENESS_IN_A_PLANE = 0.15  # elements across a gap
_SHRINK = 0.25  # of the diagonal of an element that folds: the size that is asked for there next
# Of its mean in an element, for each round of meshing. The first leaves a margin for curving to other orders. Where two
# edges of the shape touch, an element of any size is flat at that corner, which later rounds accept.
_LEAST_DETERMINANTS = (0.1, *[-0.05] * 4)
_NEGLIGIBLE = 1e-6  # of the volume
_STUB = (0.083, 0.047, 0.029)  # an edge about as long as a fine element, along no wall that anybody would write
_GRADING = 0.5  # how fast sizes may change between neighbours; refinement adds what a solution needs


def labelled_mesh(statement: Statement, size: float = 0.3, tick: Callable[[], None] = lambda: None) -> LabelledMesh:
    """A coarse mesh whose elements are at most `size` of the domain. `tick` may end the work by raising."""
    layout = WallLayout(statement)
    if layout.frame.dimension == 1:
        return LabelledMesh(layout, CoarseMesh.of(_on_a_line(layout, size)))
    if statement.mesh is not None and statement.mesh.cad is None:
        try:
            return LabelledMesh(layout, imported_mesh(layout))
        except MeshingFailure as failure:
            raise ProblemError(f"the file's mesh cannot be cut along the problem's planes: {failure}.") from None
    sizes = feature_sizes(layout)
    reasons = []
    attempts = [partial(_unfolded, settings=settings) for settings in _settings_for(layout, len(sizes[1]))]
    for attempt in [_from_levels] if layout.is_implicit else attempts:
        try:
            return LabelledMesh(layout, attempt(layout, size, sizes, tick))
        except MeshingFailure as failure:
            reasons.append(str(failure))
    raise ProblemError(f"this shape cannot be meshed: {reasons[0]}.")


def _settings_for(layout: WallLayout, features: int) -> Sequence[_Settings]:
    """The attempts in turn. `features` counts the points at which a size is asked for.

    Netgen may hang where curved surfaces touch on a seam. So the first attempt at such walls gets little time, and is
    repeated with the seams elsewhere.
    """
    if layout.frame.dimension < 3 or layout.is_straight or layout.statement.mesh is not None:
        return _ATTEMPTS
    first, *others = _ATTEMPTS
    seconds = _PATIENCE + _PATIENCE_EACH * (len(layout.recipes) + features / _FEATURES_AS_A_WALL)
    return [replace(first, seconds=seconds), replace(first, turn=_FIRST_TURN), *others]


def _from_levels(layout: WallLayout, size: float, sizes: tuple[Floats, Floats], tick: Callable[[], None]) -> CoarseMesh:
    """A mesh that is cut from one of the whole box, and curved onto the walls' functions."""

    def box_mesh(on_walls: tuple[Floats, Floats]) -> Any:
        planes = [recipe() for plane in layout.planes for recipe in wall_recipes(layout.frame, plane)]
        shape = occ.Compound(list(dict.fromkeys(occ.Glue([box(np.zeros(3), layout.frame.sides), *planes]).solids)))
        parameters = meshing.MeshingParameters(maxh=size, grading=_GRADING, parallel_meshing=False)
        for point, local in (*zip(*sizes), *zip(*on_walls)):
            parameters.RestrictH(*point, local)
        return occ.OCCGeometry(_with_periods(layout, shape)).GenerateMesh(parameters)

    coarse, cells = implicit_mesh(layout, box_mesh, size, tick)
    _check_volume(layout, cells)
    return coarse


def _unfolded(
    layout: WallLayout, size: float, sizes: tuple[Floats, Floats], tick: Callable[[], None], settings: _Settings
) -> CoarseMesh:
    """A mesh whose curved elements are proved valid. It is mended, and made again with smaller ones where that fails.

    `size` is the largest element's, and `tick` is called while the mesher works, so that it can be stopped.
    """
    most = math.inf  # folded cells after the last round
    for least in _LEAST_DETERMINANTS:
        mesh = isolated_mesh(partial(_generate, layout, size, sizes, settings), tick, settings.seconds)
        if layout.is_straight:
            coarse = CoarseMesh.of(mesh)
            _check_volume(layout, coarse.cells)
            return coarse
        cells = mend(mesh, tick)
        centres, volumes = cell_centres(cells)
        if not len(folded := _faulty_cells(cells, least)):
            _check_volume(layout, cells)
            return CoarseMesh.of(mesh)
        if len(folded) > min(_WIDESPREAD * len(volumes), most):  # smaller elements would not help
            break
        most = 2 * len(folded)
        corners = mesh.Coordinates()[cells.blocks[0].vertices[folded]]
        places = np.concatenate([centres[folded, None], (corners + centres[folded, None]) / 2], axis=1)
        smaller = np.repeat(_SHRINK * cells.sizes[folded], places.shape[1])
        sizes = np.vstack([sizes[0], *places]), np.append(sizes[1], smaller)
    raise MeshingFailure(f"its elements fold over near {layout.frame.describe(centres[folded[0]])}")


def _faulty_cells(cells: CurvedMesh, least: float) -> Indices:
    """The cells whose Jacobian determinant may fall to `least` times its mean, but for those that cannot be helped.

    Where two surfaces touch, cells of any size fold. They are accepted once the folds are a negligible volume.
    """
    poor = poor_cells(cells, least)
    is_at_cusp = near_cusps(cells, poor)
    (block,) = cells.blocks
    points, weights = block.shape.rule(2 * block.order)
    folds = np.maximum(-CellPoints(block, poor[is_at_cusp], points[None]).determinants, 0.0) @ weights
    allowed = _NEGLIGIBLE * cell_centres(cells)[1].sum() * weights.sum()
    is_at_cusp[is_at_cusp] = (folds.sum() <= allowed) | (folds * len(folds) <= allowed)
    return poor[~is_at_cusp]


def _check_volume(layout: WallLayout, cells: CurvedMesh) -> None:
    """Raises MeshingFailure unless the cells have the volume that quadrature over the regions' inequalities gives.

    `cover` is a quick rule over the domain.
    """
    statement = layout.statement
    if not statement.regions:
        return
    built = cell_rule(cells, 0).weights.sum() * layout.frame.scale.prod()
    true = domain_of(statement).over(statement.space).cover()[2].sum()
    if abs(built - true) > _VOLUME_TOLERANCE * true:  # that quick rule may be at fault, as at the tip of a cone
        true = _careful_volume(statement)
    if not abs(built - true) <= _VOLUME_TOLERANCE * true:
        raise MeshingFailure(f"the mesh's volume is {built / true:.4g} times the true one")


@lru_cache(maxsize=1)
def _careful_volume(statement: Statement) -> float:
    """The domain's volume by a rule of higher order, which all attempts at a mesh share."""
    place = domain_of(statement).over(statement.space)
    is_fine = len(place.cover()[2]) > _MANY_BOXES
    return float(place.quadrature(_FEW_POINTS if is_fine else _VOLUME_POINTS).weights.sum())


def _generate(layout: WallLayout, size: float, features: tuple[Floats, Floats], settings: _Settings) -> Any:
    """Netgen's mesh of the layout, with the local sizes of `features`. This runs in the child process."""
    with seams_turned(settings.turn):
        cells = Arrangement(layout, _cad_cells(layout), roomy=settings.merged).cells(settings.merged)
    shape = _with_periods(layout, _with_places(layout, cells))
    if layout.frame.dimension == 3 and not layout.is_straight:
        refine_small_faces(shape)
    bends = [] if layout.is_straight else sizes_on_bends(shape, settings.curvature)
    parameters = meshing.MeshingParameters(
        maxh=size * settings.shrink, grading=_GRADING, curvaturesafety=settings.curvature, parallel_meshing=False
    )
    for point, local in (*zip(*features), *bends):
        parameters.RestrictH(*np.pad(point, (0, 3 - len(point))), local)
    geometry = occ.OCCGeometry(shape, dim=layout.frame.dimension)
    # In a plane, elements as small as a gap are affordable at the second attempt already.
    closeness = _CLOSENESS_IN_A_PLANE if layout.frame.dimension == 2 and settings.shrink < 1 else None
    return geometry.GenerateMesh(parameters, closeedgefac=settings.closeness or closeness, minedgelen=FINEST / 2)


def _cad_cells(layout: WallLayout) -> list[Topology] | None:
    """The solids of the statement's STEP file, if it has one, in scaled coordinates."""
    if layout.statement.mesh is None or layout.statement.mesh.cad is None:
        return None
    origin = np.pad(layout.frame.origin, (0, 3 - layout.frame.dimension))
    shape = occ.Compound(step_cells(layout.statement.mesh.cad)).Move(occ.Vec(*-origin))
    shape = shape.Scale(occ.Pnt(0, 0, 0), 1 / layout.frame.scale[0])
    return list(dict.fromkeys(shape.solids if layout.frame.dimension == 3 else shape.faces))


def _with_places(layout: WallLayout, cells: Sequence[Topology]) -> Topology:
    """The cells as one shape, with a vertex or an edge wherever a condition or a source is at a point or along a line.

    A condition's `fixed` has the coordinates that it sets, and its codimension counts them. Marking the place puts
    nodes of the mesh on it.
    """
    statement = layout.statement
    frame = layout.frame
    shape = occ.Compound(list(cells))
    places = {
        tuple(relation.fixed.get(name) for name in statement.space)
        for relation in statement.conditions
        if codimension(statement, relation) > 1
    }
    places |= {tuple(place.get(name) for name in statement.space) for place in layout.source_places}
    marks = []
    for place in sorted(places, key=str):
        scaled = frame.scaled(np.array(place, dtype=float))
        first, last = (np.where(np.isnan(scaled), end, scaled) for end in (0.0, frame.sides))
        first, last = (occ.Pnt(*np.pad(end, (0, 3 - len(end)))) for end in (first, last))
        if None in place:
            marks += list((occ.Segment(first, last) * shape).edges)
        elif any(cell.Distance(occ.Vertex(first)) < FINEST for cell in cells):
            is_on_a_face = frame.dimension == 2 or occ.Compound(list(shape.faces)).Distance(occ.Vertex(first)) < FINEST
            # Netgen ignores a lone vertex inside a solid, but not the end of an edge.
            stub = occ.Segment(first, first + occ.Vec(*_STUB))
            marks += [occ.Vertex(first)] if is_on_a_face else list((stub * shape).edges)
    return occ.Glue([*cells, *marks]) if marks else shape


def _with_periods(layout: WallLayout, shape: Topology) -> Topology:
    """The shape, with opposite periodic faces cut alike and identified.

    Where their facets differ, each face is glued onto the other, so that both get the cuts of both.
    """
    frame = layout.frame
    axes = [axis for axis, name in enumerate(layout.statement.space) if name in layout.statement.periodic]

    def facets(axis: int, place: float) -> list[Topology]:
        found = dict.fromkeys(shape.edges if frame.dimension == 2 else shape.faces)
        return [facet for facet in found if abs(as_array(facet.center)[axis] - place) < FINEST]

    def matched(axis: int) -> list[tuple[Topology, Topology]] | None:
        """The pairs of facets that are each other's images, or None if some facet has none."""
        first, last = facets(axis, 0.0), facets(axis, frame.sides[axis])
        shift = np.eye(3)[axis] * frame.sides[axis]
        pairs = [
            (one, other)
            for one in first
            for other in last
            if np.abs(as_array(other.center) - as_array(one.center) - shift).max() + abs(one.mass - other.mass) < FINEST
            and len(one.vertices) == len(other.vertices)
        ]
        return pairs if len(pairs) == len(first) == len(last) else None

    for axis in axes:
        if matched(axis) is None:
            shift = np.eye(3)[axis] * frame.sides[axis]
            first, last = (occ.Compound(facets(axis, place)) for place in (0.0, frame.sides[axis]))
            if abs(sum(f.mass for f in facets(axis, 0.0)) - sum(f.mass for f in facets(axis, shift[axis]))) < FINEST:
                shape = occ.Glue([shape, first.Move(occ.Vec(*shift)), last.Move(occ.Vec(*-shift))])
    for axis in axes:
        name = layout.statement.space[axis]
        if (pairs := matched(axis)) is None:
            raise MeshingFailure(f"{name} is periodic, but the regions leave different shapes at its two ends")
        move = occ.gp_Trsf.Translation(occ.Vec(*np.eye(3)[axis] * frame.sides[axis]))
        for one, other in pairs:
            one.Identify(other, name, occ.IdentificationType.PERIODIC, move)
    return shape


def _on_a_line(layout: WallLayout, size: float) -> Any:
    """Netgen's mesh of an interval, or of the parts of it that the regions keep.

    It has a vertex at each wall, elements of at most `size`, and vertices on both sides of each narrow feature of the
    data.
    """
    frame = layout.frame
    ends = np.array([0.0, *frame.scaled(np.array([plane.value for plane in layout.planes])), 1.0])
    middles = (ends[:-1, None] + ends[1:, None]) / 2
    features, sizes = feature_sizes(layout)
    fine = np.concatenate([features[:, 0] - sizes / 2, features[:, 0] + sizes / 2])
    mesh = meshing.Mesh(dim=1)
    vertices: dict[float, Any] = {}

    def vertex(place: float) -> Any:
        if place not in vertices:
            vertices[place] = mesh.Add(meshing.MeshPoint(meshing.Pnt(place, 0, 0)))
        return vertices[place]

    for (first, last), is_kept in zip(pairwise(ends.tolist()), layout.contains(middles)):
        if is_kept:
            index = mesh.AddRegion("", dim=1)
            places = np.linspace(first, last, int(np.ceil((last - first) / size)) + 1)
            for place in fine[(first < fine) & (fine < last)]:
                if np.abs(places - place).min() > sizes.min() / 2:
                    places = np.sort(np.append(places, place))
            for pair in pairwise(places.tolist()):
                mesh.Add(meshing.Element1D([*map(vertex, pair)], index=index))
    for place in ends.tolist():
        if place in vertices:
            mesh.Add(meshing.Element0D(vertices[place], index=mesh.AddRegion("", dim=0)))
    if layout.statement.space[0] in layout.statement.periodic:
        mesh.AddPointIdentification(vertex(0.0), vertex(1.0), 1, meshing.IdentificationType.PERIODIC)
    return mesh
