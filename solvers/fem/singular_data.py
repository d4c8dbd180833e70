"""Whether the data are singular at a place toward which the mesh is not graded.

There a higher degree gains little, and the error estimate must allow for that. At a graded corner or edge each pass
adds layers, which reduce the error of any power of the distance.

Data are the parts of a problem that hold no unknown field. A branch point is a zero of the argument of a root or a
logarithm.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np

from pdsl.compiler.discontinuities.branch_points import branching_arguments, extents_of_zeros
from pdsl.language.symbols import expand_derivatives
from pdsl.solvers.fem.mesh import RefinedMesh

_SAME_PLACE = 1e-6  # of the domain, to which the zeros are boxed in


def has_ungraded_branch_points(mesh: RefinedMesh) -> bool:
    """Whether some datum has a branch point that is not at a corner, or along an edge, that has layers."""
    statement = mesh.labelled.statement
    for relation in statement.relations:
        if relation.surface:  # the mesh gives the normal, whose formula has a root
            relation = replace(relation, residual=expand_derivatives(relation.written, statement.fields))
        for argument, use in dict.fromkeys(branching_arguments(statement, relation)):
            zeros = defaultdict(list)
            for name, lower, upper in extents_of_zeros(statement, argument, use, relation.fixed):
                if name not in statement.space or upper - lower > _SAME_PLACE * statement.length(name):
                    return True
                zeros[name].append(lower)
            places = [{**relation.fixed, **dict(zip(zeros, point))} for point in product(*zeros.values())]
            if zeros and not all(_is_graded(mesh, place) for place in places):
                return True
    return False


def _is_graded(mesh: RefinedMesh, place: dict[str, float]) -> bool:
    """Whether a graded corner is at these coordinates, or a graded edge runs along them."""
    labelled = mesh.labelled
    space = labelled.statement.space
    axes = [axis for axis, name in enumerate(space) if name in place]
    if not mesh.can_grade or len(axes) < 2:
        return False
    is_edge = len(axes) < len(space)
    ends = labelled.singular_edges if is_edge else labelled.singular_points[:, None]
    scaled = (np.array([place[space[axis]] for axis in axes]) - labelled.origin[axes]) / labelled.scale[axes]
    return bool((np.abs(ends[:, :, axes] - scaled) < 2 * _SAME_PLACE).all(axis=(1, 2)).any())
