"""The facets of a mesh that make up each surface that a statement names."""

import numpy as np

from pdsl.compiler.on_meshes.materials import Materials, in_space
from pdsl.fields.base import Floats
from pdsl.language.statement import BOUNDARY, BOX, NEARNESS, Statement
from pdsl.language.symbols import If
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.mesh.quadrature import Elements, FacetRule

_STEPS = np.geomspace(1e-7, 0.3, 10)  # of a facet's size: from rounding to the error of a coarse curved facet


def facets_of(materials: Materials, surface: str) -> Elements | None:
    """Each is seen from the side that the normal points away from. None for a part that the mesh does not follow."""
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
    boundary = Elements(mesh, np.sort(mesh.boundary), are_facets=True)
    boundary = boundary[~on_faces(materials, boundary, tuple(set(statement.periodic) & set(statement.space)))]
    if surface == BOUNDARY:
        return boundary
    on_box = on_faces(materials, boundary, statement.space)
    if surface == BOX:
        return boundary[on_box]
    steps = {name: _steps_to_region(materials, boundary, name) for name in statement.regions}
    nearest = np.where(on_box, _STEPS[0], np.min([*steps.values()], axis=0))
    return boundary[np.isfinite(nearest) & (steps[surface] == nearest)]


def on_faces(materials: Materials, facets: Elements, coordinates: tuple[str, ...]) -> Mask:
    """Which facets lie in a face of the box across one of these coordinates."""
    statement = materials.statement
    found = np.zeros(len(facets), bool)
    for name in coordinates:
        for end in statement.domain[name]:
            found |= in_plane(statement, facets, name, end)
    return found


def in_plane(statement: Statement, facets: Elements, coordinate: str, place: float) -> Mask:
    """Which facets lie where a coordinate has this value."""
    rule = facets.rule(2)
    distances = np.abs(rule.points.positions[:, statement.space.index(coordinate)] - place)
    return np.bincount(facets.owners(rule), distances > NEARNESS * statement.length(coordinate), len(facets)) == 0


def centres_of(facets: Elements) -> FacetRule:
    """One point well within each facet, whose weight is about the facet's area."""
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
    least = np.full(len(facets), np.inf)
    for step in _STEPS[::-1]:
        shift = step * sizes[:, None] * centres.normals
        behind = in_space(materials.statement, level, centres.points.positions - shift)
        ahead = in_space(materials.statement, level, centres.points.positions + shift)
        least[(behind > 0) & (ahead <= 0)] = step
    return least


def _one_sided(facets: Elements) -> Elements:
    """A surface inside a mesh is seen from the subdomain with the lower label, or else faces along the axes."""
    mesh = facets.mesh
    opposite = mesh.opposite[facets.numbers]
    ours = mesh.subdomains[facets.numbers // FACETS_PER_CELL]
    theirs = mesh.subdomains[opposite // FACETS_PER_CELL]
    normals = centres_of(facets).normals
    faces_forward = normals[np.arange(len(normals)), np.abs(normals).argmax(axis=1)] > 0
    return facets[(opposite < 0) | (ours < theirs) | ((ours == theirs) & faces_forward)]
