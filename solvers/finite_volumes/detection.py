"""Whether a problem's solution has a jump or a kink, by how its differences shrink on a few coarse grids.

On cells a quarter as wide, the largest difference between neighbours falls to a quarter where a solution is smooth, and
hardly at all at a jump. The largest second difference falls to a sixteenth, and at a kink only to about a quarter.
"""

from collections.abc import Iterator, Mapping
from enum import IntEnum

import numpy as np

from pdsl.compiler.conservation.cells import material_edges
from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.fields.base import Field, Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.finite_volumes.discretisation import CellAverages
from pdsl.solvers.finite_volumes.march import MarchFailure

# By the number of axes. A steep profile that the last grid does not resolve counts as a jump.
_REFINEMENTS = {1: (1.0, 4.0, 16.0), 2: (1.5, 6.0), 3: (1.0, 4.0)}
_AT_A_JUMP = 0.45  # a contact spreads over more cells on a finer grid, so its differences fall to 0.6
_AT_A_KINK = 0.12
_NEGLIGIBLE = 1e-7  # of a field's range
_TIMES = np.arange(1, 17) / 16.5
_EARLY_TIMES = np.geomspace(1e-3, 0.04, 4)  # a wave may soon have left, while diffusion smooths a start at once
_BESIDE = 3  # cells on either side of a fixed break


class Roughness(IntEnum):
    SMOOTH = 0
    KINK = 1
    JUMP = 2


def roughness(first: CellAverages, task: Task) -> Roughness:
    """A jump if every pair of grids shows one, or a kink if the finest does: on coarser ones curvature may hide that.

    A problem whose passes fail counts as smooth, as nothing is known.
    """
    always_jumps = True
    kinks = False
    before = None
    for refinement in _REFINEMENTS[len(first.counts)]:
        scheme = first.refined_by(refinement, {})
        try:
            now = np.array(list(_largest_differences(scheme, scheme.march(task).fields)))
        except (MarchFailure, Stalled, ProblemError, MemoryError):
            return Roughness.SMOOTH
        if before is not None:
            jumps, kinks = (now > np.maximum(np.array([_AT_A_JUMP, _AT_A_KINK]) * before, _NEGLIGIBLE)).any(axis=0)
            always_jumps &= jumps
            kinks |= jumps
        before = now
    return Roughness.JUMP if always_jumps else Roughness.KINK if kinks else Roughness.SMOOTH


def _largest_differences(scheme: CellAverages, fields: Mapping[str, Field]) -> Iterator[Floats]:
    """For each field and axis, the largest first and second differences over the field's range.

    What stays at a break of the data is left out, since other methods follow it too.
    """
    statement, grid = scheme.statement, scheme.grid
    shares = _TIMES if scheme.form.has_diffusion else np.concatenate([_EARLY_TIMES, _TIMES])
    lines = {name: grid.nodes(axis)[1:-1] for axis, name in enumerate(statement.space)}
    lines[TIME] = np.interp(shares, (0, 1), statement.domain[TIME])
    is_linear = scheme.has_linear_waves
    for field in fields.values():
        values = field.on_grid([lines[name] for name in statement.coordinates])
        for axis, name in enumerate(statement.space):
            along = np.moveaxis(values, statement.coordinates.index(name), 0) / (np.ptp(values) or 1.0)
            fixed = lines[name].searchsorted(
                breaks(statement)[name] if is_linear else material_edges(statement)[axis][1:-1]
            )
            along[np.clip(fixed[:, None] + np.arange(-_BESIDE, _BESIDE), 0, len(along) - 1)] = np.nan
            yield np.array([np.nan_to_num(np.abs(np.diff(along, order, axis=0))).max() for order in (1, 2)])
