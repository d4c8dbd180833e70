"""Meshes a solid that has surfaces which Open CASCADE cannot build, such as a gyroid, from their functions alone.

Netgen meshes the whole box, with elements that suit the surfaces' curvature. That mesh is cut along each surface. The
cells in the domain are kept, curved and mended. Where one still folds, the box's mesh is refined, and is cut again.

`layout` has the walls: the surfaces on which the domain ends, a coefficient jumps or a condition changes. They cut the
box into chambers. A form is the branches that piecewise terms take at a point. Coordinates are scaled to a unit box.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import ngsolve
import numpy as np
from netgen import meshing
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.meshing.coarse import CoarseMesh
from pdsl.compiler.meshing.frame import FINEST
from pdsl.compiler.meshing.imported import coarse_mesh_of, identify_periods, netgen_oriented, numbered
from pdsl.compiler.meshing.layout import WallLayout
from pdsl.compiler.meshing.level_cutting import cut_by_levels, halved_around
from pdsl.compiler.meshing.level_surfaces import LevelGeometry, LevelSurfaces
from pdsl.compiler.meshing.mending import curved_cells, mend, poor_cells
from pdsl.fields.base import Floats
from pdsl.geometry import Shape
from pdsl.geometry.isolation import MeshingFailure, isolated_mesh
from pdsl.geometry.simplices import cell_centres, edges_of, facet_vertices, netgen_elements, on_facets, region_names
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh

Sizes = tuple[Floats, Floats]  # points, and the size that elements should have at each

_SIZE = 0.6  # of the least radius of curvature: cubic elements then lie about 1e-4 from a surface
_LEAST_DETERMINANT = 0.05  # of its mean in an element, which leaves a margin for curving to other orders
_ROUNDS = 8  # of cutting, each with smaller elements where the last failed
_MOST_CELLS = 300_000  # in the whole box: with more, the solve would not fit in memory


def implicit_mesh(
    layout: WallLayout, box_mesh: Callable[[Sizes], Any], size: float, tick: Callable[[], None]
) -> tuple[CoarseMesh, CurvedMesh]:
    """A coarse mesh that is proved valid, and its curved cells.

    `box_mesh` makes Netgen's mesh of the whole box and its planes, with elements of at most `size`.
    """
    surfaces = LevelSurfaces(layout.frame, layout.planes, layout.smooth_walls)
    samples = {own: _samples(layout, surfaces, own, size) for own in range(surfaces.first_curved, len(surfaces))}
    points, sizes = (np.concatenate(parts) for parts in zip(*samples.values()))
    box = isolated_mesh(partial(box_mesh, (points, sizes)), tick)
    if box.ne > _MOST_CELLS:
        raise MeshingFailure(f"its surfaces would need {box.ne:,} elements, and the limit is {_MOST_CELLS:,}")
    uncut = Shape(np.array(box.Coordinates()), netgen_elements(box, 3)[0], np.empty((0, 2), np.intp), np.empty((0, 3)))
    periods = layout.frame.sides * np.isin(layout.statement.space, layout.statement.periodic)
    for _ in range(_ROUNDS):
        tick()
        netgen = _within_domain(layout, cut_by_levels(uncut, surfaces, periods))
        surface_of = np.array([int(name) for name in region_names(netgen, 2)])
        geometry = LevelGeometry(surfaces, surface_of)
        cells = mend(netgen, tick, geometry)
        quadratic = curved_cells(ngsolve.Mesh(netgen), 2, geometry)  # on which the labels are worked out
        folded = np.union1d(poor_cells(cells, _LEAST_DETERMINANT), poor_cells(quadratic, 0.0))
        faults = [cell_centres(cells)[0][folded]]
        faults += [_missed(netgen, surface_of == number, *own) for number, own in samples.items()]
        if not len(places := np.concatenate(faults)):
            return _coarse(layout, netgen, geometry, surfaces, surface_of), cells
        uncut = halved_around(uncut, places, periods)
    raise MeshingFailure(f"its elements cannot follow its surfaces near {layout.frame.describe(places[0])}")


def _samples(layout: WallLayout, surfaces: LevelSurfaces, surface: int, size: float) -> Sizes:
    """Points of a wall where it parts the domain from the outside or one material from another, with their sizes."""
    points, normals, radii = surfaces.samples(surface)
    sides = [points + sign * FINEST * normals for sign in (1, -1)]
    kept = [layout.contains(side) for side in sides]
    first, second = (layout.forms(layout.volume_terms, side) for side in sides)
    differs = np.array([one != other for one, other in zip(first, second)], bool)
    matters = (kept[0] != kept[1]) | (kept[0] & differs)
    return points[matters], np.minimum(_SIZE * radii[matters], size)


def _missed(netgen: Any, regions: Mask, points: Floats, sizes: Floats) -> Floats:
    """Those samples of a surface that have no vertex of its boundary regions within twice their size."""
    corners, own = netgen_elements(netgen, 2)
    distances = KDTree(netgen.Coordinates()[np.unique(corners[regions[own]])]).query(points)[0]
    return points[distances > 2 * sizes]


def _within_domain(layout: WallLayout, shape: Shape) -> Any:
    """Netgen's straight mesh of the cut cells that are in the domain. Boundary regions are named by their surfaces."""
    bodies, corners, keys = _bounding_facets(layout, shape)
    used = np.unique(shape.cells[bodies > 0])
    mesh = meshing.Mesh(dim=3)
    mesh.AddPoints(np.ascontiguousarray(shape.points[used]))
    for key in np.unique(keys, axis=0):
        index = mesh.AddRegion(str(key[0]), 2)
        mesh.FaceDescriptor(index).domin, mesh.FaceDescriptor(index).domout = key[1:3].tolist()
        mesh.AddElements(2, index, used.searchsorted(corners[(keys == key).all(axis=1)]).astype(np.int32))
    for body in range(1, bodies.max() + 1):
        mesh.AddElements(
            3,
            mesh.AddRegion("", 3),
            netgen_oriented(mesh.Coordinates(), used.searchsorted(shape.cells[bodies == body])),
        )
    identify_periods(layout, mesh, shape.points[used], used.searchsorted(corners))
    return mesh


def _bounding_facets(layout: WallLayout, shape: Shape) -> tuple[Indices, Indices, Indices]:
    """Each cell's body of one material, and the facets that bound those: their corners, turning outward, and keys.

    A key is the surface, the bodies behind and ahead (from one, with zero outside), and numbers for the conditions.
    """
    cells = shape.mesh
    surface = np.full(len(cells) * FACETS_PER_CELL, -1)
    for name, own in cells.surfaces.items():
        surface[own] = int(name)
    facets = cells.facets
    behind = facets // FACETS_PER_CELL
    ahead = np.where(cells.opposite[facets] < 0, len(cells), cells.opposite[facets] // FACETS_PER_CELL)

    def groups(is_open: Mask) -> Indices:
        """A number for each set of cells that open facets connect. The last entry is for what lies around the box."""
        links = sparse.coo_array((np.ones(is_open.sum()), (behind[is_open], ahead[is_open])), (len(cells) + 1,) * 2)
        return np.asarray(connected_components(links, directed=False)[1], np.intp)

    # A straight cell may lie beyond a curved wall, so the largest of each chamber stands for all.
    chambers = groups(surface[facets] < 0)
    centres, volumes = cell_centres(cells)
    largest = np.zeros(chambers.max() + 1, np.intp)
    largest[chambers[np.argsort(volumes)]] = np.argsort(volumes)
    points = centres[largest]
    is_kept = np.append(layout.contains(points)[chambers[:-1]], False)
    materials, regions, conditions = (
        numbered(layout.forms(terms, points))[chambers]
        for terms in (layout.volume_terms, layout.region_terms, layout.surface_terms)
    )
    bodies = groups(is_kept[behind] & is_kept[ahead] & (materials[behind] == materials[ahead]))
    bodies = np.unique(np.where(is_kept, bodies, -1), return_inverse=True)[1]
    if not (is_bounding := bodies[behind] > bodies[ahead]).any():
        raise MeshingFailure("the regions leave nothing of the domain")
    beyond = np.where(ahead < len(cells), regions[ahead], -1)
    keys = np.column_stack([surface[facets], bodies[behind], bodies[ahead], beyond, conditions[behind]])[is_bounding]
    corners = facet_vertices(cells, facets[is_bounding])
    spans = shape.points[corners[:, 1:]] - shape.points[corners[:, :1]]
    is_inward = np.einsum("fi,fi->f", np.cross(spans[:, 0], spans[:, 1]), on_facets(cells, facets[is_bounding])[1]) < 0
    corners[is_inward] = corners[is_inward, ::-1]
    return bodies[:-1], corners, keys


def _coarse(
    layout: WallLayout, netgen: Any, geometry: LevelGeometry, surfaces: LevelSurfaces, surface_of: Indices
) -> CoarseMesh:
    """The mended mesh with its pieces and singular edges, as a file's mesh has them, and its curving to any order."""
    points = np.array(netgen.Coordinates())
    cells, bodies = netgen_elements(netgen, 3)
    corners, regions = netgen_elements(netgen, 2)
    edges = np.unique(np.sort(corners[:, edges_of(2)].reshape(-1, 2), axis=1), axis=0)
    bulges = geometry.middles(netgen, edges) - points[edges].mean(axis=1)
    volumes = {str(body): np.flatnonzero(bodies == body) for body in np.unique(bodies)}
    named = {f"#{region}": corners[regions == region] for region in range(len(surface_of))}
    coarse = coarse_mesh_of(layout, Shape(points, cells, edges, bulges, volumes, named))
    of_piece = np.zeros(coarse.pieces.max() + 1, np.intp)
    for region, surface in enumerate(surface_of.tolist()):
        of_piece[coarse.surfaces[f"#{region}"]] = surface
    displacement = partial(LevelGeometry(surfaces, of_piece).displacement, ngsolve.Mesh(coarse.netgen.Copy()))
    return replace(coarse, surfaces={}, displacement=cache(displacement))
