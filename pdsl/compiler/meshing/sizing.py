"""Small elements at sharp bends and small faces of a shape, and at narrow features of the data, as a laser's spot is.

The data are the terms of the equations and conditions that hold no unknown field. Scaled coordinates are those of
`layout.frame`, in which the domain's box has unit size.
"""

from collections.abc import Iterator

import numpy as np

from pdsl.compiler.lengthscales.features import at_its_place, features_of
from pdsl.compiler.meshing.frame import FINEST
from pdsl.compiler.meshing.layout import WallLayout
from pdsl.compiler.meshing.primitives import Topology, as_array
from pdsl.compiler.meshing.switches import settled_at
from pdsl.fields.base import Floats
from pdsl.language.errors import blaming
from pdsl.language.symbols import expand_derivatives
from pdsl.numerics.bisection import Boxes

_MOST_POINTS = 2000  # at which a size is asked for; finer detail is left to adaptive refinement
_FEW_SAMPLES = 8  # along an edge, which tell whether it is a line or a circle
_MANY_SAMPLES = 400  # along any other
_SMALL_RADIUS = 0.05  # of the domain: around a smaller cavity lies too little volume to show in the measure of error
_PER_SMALL_RADIUS = 4.0  # elements, with which those of degree 4 have the peak stress at a cavity to about 1%
_SPARE_TRIANGLES = 500  # on all small faces together: a whole ball's. Each costs about a hundred unknowns of a solid.
_TRIANGLE_AREA = 3**0.5 / 4  # of an equilateral one of unit side


def sizes_on_bends(shape: Topology, per_radius: float) -> Iterator[tuple[Floats, float]]:
    """Points of edges whose curvature varies, with the size of elements there. Netgen's samples miss sharp bends.

    `per_radius` is the number of elements to a radius of curvature.
    """
    for edge in dict.fromkeys(shape.edges):
        if edge.mass > FINEST and np.ptp(_curvatures(edge, _FEW_SAMPLES)[1]) > FINEST:
            points, curvatures = _curvatures(edge, _MANY_SAMPLES)
            middles = (points[:-1] + points[1:]) / 2
            yield from zip(middles, 1 / (per_radius * np.maximum(curvatures, FINEST)))


def refine_small_faces(shape: Topology) -> None:
    """Asks for finer elements on the tightly curved faces of a solid, the smallest first, as far as that is cheap.

    Stresses peak there, yet adaptive refinement, which follows a mean square over the domain, would not notice them.
    A face's radius is the least of its edges' mean radii.
    """
    wanted = []
    for face in dict.fromkeys(shape.faces):
        edges = [edge for edge in face.edges if edge.mass > FINEST]
        curvature = max((_curvatures(edge, _FEW_SAMPLES)[1].mean() for edge in edges), default=0.0)
        if curvature * _SMALL_RADIUS > 1:
            size = 1 / (_PER_SMALL_RADIUS * curvature)
            wanted.append((face.mass / (_TRIANGLE_AREA * size**2), size, face))
    room = float(_SPARE_TRIANGLES)
    for triangles, size, face in sorted(wanted, key=lambda item: item[0]):
        if (room := room - triangles) >= 0:
            face.maxh = size


def _curvatures(edge: Topology, count: int) -> tuple[Floats, Floats]:
    """So many points along an edge, and the curvature between each and the next."""
    first, last = edge.parameter_interval
    places = np.linspace(first, last, count)
    points = np.array([as_array(edge.Value(place)) for place in places])
    tangents = np.array([as_array(edge.Tangent(place)) for place in places])
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
    turns = np.linalg.norm(np.diff(tangents, axis=0), axis=1)
    return points, turns / np.linalg.norm(np.diff(points, axis=0), axis=1)


def feature_sizes(layout: WallLayout) -> tuple[Floats, Floats]:
    """Scaled points, and the size that elements should have at each.

    The mesher takes them as local limits. Each steep box is filled with a lattice, the coarsest first, until
    `_MOST_POINTS` would be passed.
    """
    boxes = sorted(_steep_boxes(layout), key=lambda box: -box[2])
    points = [np.empty((0, layout.frame.dimension))]
    sizes = [np.empty(0)]
    room = _MOST_POINTS
    for lower, upper, size in boxes:
        counts = np.maximum(np.ceil((upper - lower) / size - 0.5), 1)
        room -= counts.prod()
        if room < 0:
            break
        lattice = Boxes.between([np.linspace(a, b, int(count) + 1) for a, b, count in zip(lower, upper, counts)])
        points.append(lattice.middles)
        sizes.append(np.full(len(lattice), size))
    return np.concatenate(points), np.concatenate(sizes)


def _steep_boxes(layout: WallLayout) -> list[tuple[Floats, Floats, float]]:
    """The scaled corners of each box in which some data are steep, and half its width across them.

    `features_of` gives the coordinates on which a term depends, and boxes in those, each with the `axes` along which
    the term is steep. Along the other coordinates a box spans the relation's whole place.
    """
    statement = layout.statement
    frame = layout.frame
    edges = {name: np.array(ends) for name, ends in statement.domain.items()}
    found = {}
    for relation in statement.relations:
        data = expand_derivatives(relation.written, statement.fields) if relation.surface else relation.residual
        # The mesh already follows the jumps, so each branch is searched as if it held everywhere.
        for (form,), _ in settled_at(statement, [data], frame.physical(layout.samples), layout.unfollowed):
            with blaming(relation.origin):
                features = features_of(statement, at_its_place(relation, form), edges)
            for names, cells in features:
                for low, high, axes in zip(cells.boxes.lower, cells.boxes.upper, cells.axes):
                    spans = {name: (value, value) for name, value in relation.fixed.items()}
                    spans = {**statement.domain, **spans, **dict(zip(names, zip(low, high)))}
                    lower, upper = frame.scaled(np.array([spans[name] for name in statement.space]).T)
                    is_cut = np.isin(statement.space, np.array(names)[axes])
                    if is_cut.any():
                        found[*lower, *upper] = (lower, upper, float((upper - lower)[is_cut].min() / 2))
    return list(found.values())
