"""Tells the creases of a mesh from the corners of the shape that it stands for.

Curved facets follow a smooth surface only nearly, and so meet at a slight angle. A level is a function whose zeros are
such a surface: the wall of a region, or an interface between materials. Facets are given by their numbers.
"""

import numpy as np
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import all_switches
from pdsl.compiler.levelsets import smooth_pieces
from pdsl.compiler.on_meshes.materials import Materials, in_space
from pdsl.compiler.on_meshes.surfaces import centres_of, lie_on
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.quadrature import Elements
from pdsl.numerics.mesh.reference import Indices

STRAIGHT = np.radians(2)  # a smaller kink changes no exponent by enough to count
_BESIDE = 0.01  # of the way to a facet's centre: so near, a surface that the mesh resolves turns by less than that
_DIFFERENCE = 0.01  # of that distance: the step for a gradient, which so stays on its own side of a kink


def are_creases(materials: Materials, pairs: Indices, places: Floats) -> Mask:
    """For rows of two facets that meet at the `places`, whether the true surface runs straight on there.

    It does if both lie on one level's zeros, and that level has the same normal on either side.
    """
    statement = materials.statement
    numbers, owners = np.unique(pairs, return_inverse=True)
    owners = owners.reshape(pairs.shape)
    facets = Elements(materials.mesh, numbers, are_facets=True)
    offsets = _BESIDE * (centres_of(facets).points.positions[owners] - places[:, None])
    steps = _DIFFERENCE * np.linalg.norm(offsets, axis=2)
    found = np.zeros(len(pairs), bool)
    for level in _levels(statement):
        first, second = (_normals(statement, level, places + offsets[:, side], steps[:, side]) for side in (0, 1))
        is_straight = (first * second).sum(axis=1) > np.cos(STRAIGHT)
        found |= is_straight & lie_on(materials, facets, level)[owners].all(axis=1)
    return found


def _levels(statement: Statement) -> set[Expr]:
    """The levels of all single walls and interfaces that the statement gives by formulas."""
    switches = [switch.level for switch in all_switches(statement) if switch.depends_on <= set(statement.space)]
    whole = [*statement.regions.values(), *statement.parts.values(), *switches]
    return {piece for level in whole for piece in smooth_pieces(level)}


def _normals(statement: Statement, level: Expr, places: Floats, steps: Floats) -> Floats:
    """The direction of the level's gradient at each place, by central differences. It is NaN where there is none."""
    shifts = np.eye(places.shape[1])[:, None] * steps[:, None]
    with np.errstate(all="ignore"):
        rises = [in_space(statement, level, places + own) - in_space(statement, level, places - own) for own in shifts]
        return np.asarray(np.transpose(rises / np.linalg.norm(rises, axis=0)))
