"""Grades a mesh by Netgen's patterns of layers, once it is prepared so that each cell has a pattern.

Netgen has patterns for only some of the ways in which a cell can meet what is marked. For any other it leaves gaps in
the mesh, or crashes. So where a solid has layers along walls, edges are split until the walls are a full subcomplex:
whatever has all its vertices on them lies in them (C. P. Rourke and B. J. Sanderson, Introduction to Piecewise-Linear
Topology, Springer, 1972). Each cell then meets them in one vertex, one edge or one face.

A piece is one of Netgen's boundary regions, and a wall a piece along which the mesh gets layers. A ridge is a vertex in
a plane, or an edge in space. A segment is one of Netgen's elements on an edge of a solid, and a curve is a region of
those. Netgen counts from one, and the arrays from zero.
"""

from itertools import combinations
from typing import Any

import ngsolve
import numpy as np
from netgen import meshing

from pdsl.compiler.levelsets import Indices
from pdsl.compiler.meshing.coarse import CoarseMesh
from pdsl.compiler.meshing.corners import gradable_edges
from pdsl.compiler.meshing.mending import OWN_GEOMETRY, halve_edges
from pdsl.geometry.simplices import distinct_rows, edges_of, facet_vertices, netgen_elements, row_numbers

_ROUNDS = 8  # of splitting edges, of which the corner of a thin plate takes about four


def marked_for_layers(
    coarse: CoarseMesh, mesh: ngsolve.Mesh, ridges: Indices, walls: list[int], points: Indices
) -> tuple[ngsolve.Mesh, CoarseMesh]:
    """Makes a copy of the coarse mesh, which may be refined, ready for `RefineHP` to grade it.

    The layers will shrink toward the `walls`, the `ridges`, which are rows of vertices, and the single `points`. If no
    splitting suits a solid to its walls, those are left to bisection. The second result is what must curve the first.
    """
    if mesh.dim == 2:
        _mark(mesh.ngmesh, np.concatenate([points, ridges.ravel(), _joints(coarse, walls)]), np.array(walls, np.intp))
        return mesh, coarse
    curves = _curves_along(coarse, gradable_edges(coarse.cells, ridges))
    if walls and (prepared := _with_full_walls(coarse, mesh, walls)):
        mesh = prepared
        curves = np.setdiff1d(curves, _curves_at(coarse, walls))  # whose patterns have cells of seven corners
        coarse = _mark_walls(coarse, mesh, walls)
    _split_between_curves(mesh.ngmesh, curves)
    _mark(mesh.ngmesh, points, curves)
    return mesh, coarse


def _mark(netgen: Any, vertices: Indices, curves: Indices) -> None:
    """Marks vertices and regions of segments, which in a plane are pieces."""
    for vertex in np.unique(vertices).tolist():
        netgen.AddSingularity(vertex + 1, 1.0)
    for curve in curves.tolist():
        edge = netgen.EdgeDescriptor(curve + 1)
        edge.singedge_left = edge.singedge_right = 1.0


def _mark_walls(coarse: CoarseMesh, mesh: ngsolve.Mesh, walls: list[int]) -> CoarseMesh:
    """Marks the walls of a solid as one surface, since Netgen has no pattern for the edge between two.

    It can then no longer tell which surface each lies on, so the coarse mesh that is returned curves without it.
    """
    if len(walls) > 1:
        coarse = coarse.without_geometry(mesh)
    faces = [mesh.ngmesh.FaceDescriptor(wall + 1) for wall in walls]
    for face in faces:
        face.domin_singular = face.domout_singular = 1.0
        face.surfnr = faces[0].surfnr
    return coarse


def _joints(coarse: CoarseMesh, walls: list[int]) -> Indices:
    """The vertices at which two walls meet in a plane. Unmarked, a cell there is cut and its sides are not."""
    ends = [np.unique(facet_vertices(coarse.cells, coarse.facets[coarse.pieces == wall])) for wall in walls]
    return np.flatnonzero(np.bincount(np.concatenate([np.empty(0, np.intp), *ends])) > 1)


def _curves_along(coarse: CoarseMesh, edges: Indices) -> Indices:
    segments, curves = netgen_elements(coarse.netgen, 1)
    return np.unique(curves[row_numbers(edges, segments) >= 0])


def _curves_at(coarse: CoarseMesh, walls: list[int]) -> Indices:
    """The curves that touch a wall."""
    segments, curves = netgen_elements(coarse.netgen, 1)
    on_walls = facet_vertices(coarse.cells, coarse.facets[np.isin(coarse.pieces, walls)])
    return np.unique(curves[np.isin(segments, on_walls).any(axis=1)])


def _with_full_walls(coarse: CoarseMesh, mesh: ngsolve.Mesh, walls: list[int]) -> ngsolve.Mesh | None:
    """The mesh with edges split until the walls are a full subcomplex of it. None if that does not succeed."""
    for _ in range(_ROUNDS):
        if not len(edges := _edges_to_split(mesh.ngmesh, walls)):
            coarse.untangle(mesh)
            return mesh
        netgen = mesh.ngmesh.Copy()
        is_segment = row_numbers(netgen_elements(netgen, 1)[0], edges) >= 0
        if is_segment.any():  # only Netgen's own bisection keeps track of a place on a curve
            is_around = row_numbers(edges[is_segment], _parts(netgen_elements(netgen, 3)[0], 2)) >= 0
            mesh = ngsolve.Mesh(netgen)
            mesh.SetRefinementFlags(is_around.reshape(mesh.ne, -1).any(axis=1).tolist())
            mesh.Refine()
        else:
            chords = netgen.Coordinates()[edges]
            halve_edges(netgen, edges, OWN_GEOMETRY.middles(netgen, edges) if coarse.has_geometry else chords.mean(1))
            mesh = ngsolve.Mesh(netgen)
    return None


def _edges_to_split(netgen: Any, walls: list[int]) -> Indices:
    """The edges that span the walls, and one edge of each face that spans them and has no such edge."""
    cells = netgen_elements(netgen, 3)[0]
    facets, pieces = netgen_elements(netgen, 2)
    edges, faces = (_spanning(cells, facets[np.isin(pieces, walls)], count) for count in (2, 3))
    sides = _parts(faces, 2)
    is_split, is_segment = (
        (row_numbers(own, sides) >= 0).reshape(-1, 3) for own in (edges, netgen_elements(netgen, 1)[0])
    )
    chosen = sides.reshape(-1, 3, 2)[np.arange(len(faces)), is_segment.argmin(axis=1)]
    return distinct_rows(np.vstack([edges, chosen[~is_split.any(axis=1)]]))[0]


def _spanning(cells: Indices, facets: Indices, count: int) -> Indices:
    """The cells' edges or faces, by `count` of vertices, that have all those on these facets and lie in none."""
    touching = _parts(cells, count)
    touching = touching[np.isin(touching, facets).all(axis=1)]
    return distinct_rows(touching[row_numbers(_parts(facets, count), touching) < 0])[0]


def _parts(simplices: Indices, count: int) -> Indices:
    """The parts with so many vertices of each simplex in turn."""
    return simplices[:, list(combinations(range(simplices.shape[1]), count))].reshape(-1, count)


def _split_between_curves(netgen: Any, curves: Indices) -> None:
    """Splits at its centroid each tetrahedron that has all its corners on these curves, and no edge.

    Netgen's pattern of layers for such a cell holds a flat one.
    """
    segments, numbers = netgen_elements(netgen, 1)
    segments = segments[np.isin(numbers, curves)]
    cells, subdomains = netgen_elements(netgen, 3)
    for number in np.flatnonzero(np.isin(cells, segments).all(axis=1)).tolist():
        if (row_numbers(segments, cells[number, edges_of(3)]) < 0).all():
            centroid = netgen.Add(meshing.MeshPoint(meshing.Pnt(*netgen.Coordinates()[cells[number]].mean(axis=0))))
            rows = np.where(np.eye(4, dtype=bool), centroid.nr, cells[number] + 1).tolist()
            first, *others = (meshing.Element3D(int(subdomains[number]) + 1, row) for row in rows)
            netgen.Elements3D()[meshing.ElementId3D(number)] = first
            for other in others:
                netgen.Add(other)
