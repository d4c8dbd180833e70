"""Small elements at narrow features of the data, such as a laser's spot, which a coarse mesh could miss altogether.

The data are the terms of the equations and conditions that hold no unknown field. Scaled coordinates are those of
`layout.frame`, in which the domain's box has unit size.
"""

import numpy as np

from pdsl.compiler.lengthscales.features import at_its_place, features_of
from pdsl.compiler.meshing.layout import WallLayout
from pdsl.compiler.meshing.switches import settled_at
from pdsl.fields.base import Floats
from pdsl.language.errors import blaming
from pdsl.language.symbols import expand_derivatives
from pdsl.numerics.bisection import Boxes

_MOST_POINTS = 2000  # at which a size is asked for; finer detail is left to adaptive refinement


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
