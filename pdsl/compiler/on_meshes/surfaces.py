"""The facets of a mesh that make up each surface that a statement names.

A facet is a side of a cell. Facet k of cell c has the number c*FACETS_PER_CELL + k, and `opposite` gives its number as
seen from the other side, or -1 on the boundary. A region is a shape within the domain's box, given by a level: a
function that is positive inside it. A part is a named piece within the domain, also given by a level, and its boundary
is an interface. A condition's `where` is 1 on the piece of a surface where it holds.
"""

from collections.abc import Iterator

import numpy as np
from sympy import Expr, S

from pdsl.compiler.on_meshes.materials import Materials, in_space
from pdsl.fields.base import Floats
from pdsl.language.statement import BOUNDARY, BOX, NEARNESS, Statement
from pdsl.language.symbols import If
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh
from pdsl.numerics.mesh.quadrature import Elements, FacetRule

_ON_LEVEL = 1e-2  # of a cell: no curved facet strays further from the surface that it stands for
_NOISE = 4  # times its variation over a facet, within which a level cannot be told from zero there
_STEPS = np.geomspace(1e-7, 0.3, 10)  # of a facet's size: from rounding to the error of a coarse curved facet


def facets_of(materials: Materials, surface: str) -> Elements | None:
    """The facets of a named surface, each seen from the side that the normal points away from.

    None for a part whose boundary the mesh does not follow. A facet of the boundary goes to the nearest region.
    """
    statement = materials.statement
    mesh = materials.mesh
    if statement.is_interface(surface):
        inside = materials.values(If(statement.parts[surface], 1, 0))
        if len(inside) < len(materials.labels):
            return None
        cells = np.isin(mesh.subdomains, [label for label, value in inside.items() if value])
        return Elements(mesh, np.sort(mesh.interface(cells)), are_facets=True)
    if statement.mesh is not None and surface not in (BOUNDARY, BOX):
        return _one_sided(Elements(mesh, np.unique(mesh.surfaces[surface]), are_facets=True))
    boundary = boundary_of(mesh)
    boundary = boundary[~on_faces(materials, boundary, statement.periodic)]
    if surface == BOUNDARY:
        return boundary
    on_box = on_faces(materials, boundary, statement.space)
    if surface == BOX:
        return boundary[on_box]
    steps = {name: _steps_to_region(materials, boundary, name) for name in statement.regions}
    nearest = np.where(on_box, _STEPS[0], np.min([*steps.values()], axis=0))
    return boundary[np.isfinite(nearest) & (steps[surface] == nearest)]


def boundary_of(mesh: CurvedMesh) -> Elements:
    """All the facets on the mesh's outer boundary, in order."""
    return Elements(mesh, np.sort(mesh.boundary), are_facets=True)


def on_faces(materials: Materials, facets: Elements, coordinates: tuple[str, ...]) -> Mask:
    """Which facets lie in a face of the box across one of these coordinates."""
    statement = materials.statement
    found = np.zeros(len(facets), bool)
    for name in set(coordinates) & set(statement.space):
        for end in statement.domain[name]:
            found |= in_plane(statement, facets, name, end)
    return found


def in_plane(statement: Statement, facets: Elements, coordinate: str, place: float) -> Mask:
    """Which facets lie where a coordinate has this value."""
    ends = np.array([bounds[facets.numbers, statement.space.index(coordinate)] for bounds in facets.mesh.facet_bounds])
    return np.asarray((np.abs(ends - place) <= NEARNESS * statement.length(coordinate)).all(axis=0))


def centres_of(facets: Elements) -> FacetRule:
    """One point well within each facet, whose weight is about the facet's area."""
    # 0.4 along each axis of the facet's unit cube lies clear of all its edges.
    rule = facets.at(np.arange(len(facets)), np.full((len(facets), facets.dimension), 0.4))
    assert isinstance(rule, FacetRule)
    return rule


def _steps_to_region(materials: Materials, facets: Elements, region: str) -> Floats:
    """For each facet, the least of `_STEPS` along its normal that crosses the region's boundary, or inf.

    Only signs are used, since a level need be neither a distance nor continuous.
    """
    centres = centres_of(facets)
    sizes = facets.mesh.sizes[centres.points.cells]
    level = materials.statement.regions[region]
    shifts = np.multiply.outer([-_STEPS, _STEPS], sizes[:, None] * centres.normals)
    places = (centres.points.positions + shifts).reshape(-1, facets.mesh.dimension)
    behind, ahead = in_space(materials.statement, level, places).reshape(shifts.shape[:-1])
    return np.asarray(np.where((behind > 0) & (ahead <= 0), _STEPS[:, None], np.inf).min(axis=0))


def _one_sided(facets: Elements) -> Elements:
    """The facets, with only one of the two sides of each that lies inside the mesh.

    That is the side in the subdomain with the lower label, or else the one whose normal mainly points up an axis.
    """
    mesh = facets.mesh
    opposite = mesh.opposite[facets.numbers]
    ours = mesh.subdomains[facets.numbers // FACETS_PER_CELL]
    theirs = mesh.subdomains[opposite // FACETS_PER_CELL]
    normals = centres_of(facets).normals
    faces_forward = normals[np.arange(len(normals)), np.abs(normals).argmax(axis=1)] > 0
    return facets[(opposite < 0) | (ours < theirs) | ((ours == theirs) & faces_forward)]


def by_side_of_levels(materials: Materials, facets: Elements, where: Expr) -> Iterator[tuple[Elements, Expr]]:
    """Groups of facets, each with what is left of `where` once the levels that they lie on are taken as zero.

    A curved facet weaves about the surface that it stands for, so the sign of such a level at its points means nothing.
    """
    nodes = sorted(filter(materials.is_switch, where.atoms(If)), key=str)
    levels = list(dict.fromkeys(node.args[0] for node in nodes))
    if not levels or not len(facets):
        yield facets, where
        return
    flags = np.array([lie_on(materials, facets, level) for level in levels])
    patterns, pattern_of = np.unique(flags, axis=1, return_inverse=True)
    for number, pattern in enumerate(patterns.T):
        zeros = {level: S.Zero for level, is_zero in zip(levels, pattern) if is_zero}
        yield facets[pattern_of.ravel() == number], _with_levels(where, zeros)


def _with_levels(where: Expr, values: dict[Expr, Expr]) -> Expr:
    """The nested `If`s of `where`, with those levels that are in `values` replaced."""
    if not isinstance(where, If):
        return where
    level, above, below = where.args
    return If(values.get(level, level), _with_levels(above, values), _with_levels(below, values))


def lie_on(materials: Materials, facets: Elements, level: Expr) -> Mask:
    """Which facets stand for a surface on which the level is zero.

    The level must change sign close to every point of the facet, and be no larger there than its variation explains.
    """
    rule = facets.rule(6)  # enough points to show how the level varies over a curved facet
    assert isinstance(rule, FacetRule)
    owners = facets.owners(rule)
    shift = _ON_LEVEL * facets.mesh.sizes[rule.points.cells, None] * rule.normals
    behind, here, ahead = (in_space(materials.statement, level, rule.points.positions + k * shift) for k in (-1, 0, 1))
    is_near = np.bincount(owners, behind * ahead >= 0, len(facets)) == 0
    least = np.full(len(facets), np.inf)
    most = np.full(len(facets), -np.inf)
    np.minimum.at(least, owners, here)
    np.maximum.at(most, owners, here)
    return is_near & (least <= _NOISE * (most - least))
