"""NGSolve's rules of quadrature in pdsl's reference cells, for the integrals over cells that numpy takes.

With one rule for all, a residual and its Jacobian agree whichever library has made each.
"""

from functools import lru_cache

import ngsolve
import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.mesh.reference import ReferenceCell


@lru_cache(maxsize=64)
def reference_rule(kind: str, cell: ReferenceCell, degree: int) -> tuple[Floats, Floats]:
    """The points and weights of this degree. `kind` is NGSolve's name for the type of element."""
    rule = ngsolve.IntegrationRule(getattr(ngsolve, kind), degree)
    points = np.array([point.point for point in rule])[:, : cell.dimension]
    weights = np.array(rule.weights)
    if kind == "PYRAMID":  # ours is a cube with its top collapsed
        points[:, :2] /= 1 - points[:, 2:]
        weights /= (1 - points[:, 2]) ** 2
    return points, weights


@lru_cache(maxsize=16)
def lagrange_table(kind: str, cell: ReferenceCell, order: int, degree: int) -> Floats:
    """The Lagrange basis and its derivative along each reference axis, as (1 + axes, the rule's points, nodes)."""
    derivatives = [(), *((axis,) for axis in range(cell.dimension))]
    return np.array(cell.basis(order, reference_rule(kind, cell, degree)[0], derivatives))
