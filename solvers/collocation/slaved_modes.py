"""Chooses the modes that exponential substeps need not follow, since diffusion slaves them to the others.

A mode that is damped much faster than the reactions can drive it only follows its forcing. So it is found afterwards,
once for each stage, as in the postprocessed Galerkin method (García-Archilla, Novo and Titi, SIAM J. Numer. Anal. 35,
1998). The other modes are active. If a mode that was slaved grows at another time, the march is repeated with all.

Arrays of modes are (fields, *modes along each axis), with the slowest first.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from pdsl.fields.base import Floats

_DAMPED = 2.0  # times the spectral radius of the reactions: then each correction leaves less than half of the last
_STILL_DAMPED = 1.3  # the same, later in a step: they still cannot grow, and the step need not be redone
_GRAIN = 4  # modes, so that successive steps can share a basis
_WORTHWHILE = 0.6  # of all modes: with more active, to complete each stage costs what the substeps save


def needed_counts(changes: Sequence[Floats], allowed: Floats) -> list[int]:
    """Along each axis, the number of modes beyond which no change has more than each field's `allowed` norm."""
    squares = np.square(changes).max(axis=0)
    axes = range(1, squares.ndim)
    counts = []
    for axis in axes:
        along = squares.sum(axis=tuple(other for other in axes if other != axis))
        tails = along[:, ::-1].cumsum(axis=1)
        counts.append(int((tails > allowed[:, None] ** 2 / len(axes)).any(axis=0).sum()))
    return counts


def active_shape(eigenvalues: Floats, radius: float, counts: Sequence[int]) -> tuple[int, ...]:
    """The numbers of active modes along each axis: at least `counts`, and all that are not damped enough.

    The `eigenvalues` are negative where they damp, and `radius` is the spectral radius of the reactions.
    """
    whole = eigenvalues.shape[1:]
    free = np.nonzero(~(eigenvalues < -_DAMPED * radius))[1:]
    least = [max(count, int(places.max(initial=0)) + 1) for count, places in zip(counts, free)]
    shape = tuple(min(count + -count % _GRAIN, size) for count, size in zip(least, whole))
    return shape if prod(shape) < _WORTHWHILE * prod(whole) else whole


def stay_slaved(eigenvalues: Floats, radius: float, shape: Sequence[int]) -> bool:
    """Whether all modes beyond the active `shape` are still damped, now that the reactions have this radius."""
    is_damped = eigenvalues < -_STILL_DAMPED * radius
    is_damped[:, *map(slice, shape)] = True
    return bool(is_damped.all())
