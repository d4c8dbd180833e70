"""The rows of a grid that the waves have reached, to which an explicit march can keep.

Where nothing depends on time, a cell that a step has left exactly as it was stays so until a neighbour changes. A row
is all the cells that have one index along the first axis.
"""

import numpy as np
import sympy

from pdsl.compiler.conservation.cells import CellGrid
from pdsl.compiler.conservation.form import ConservationForm
from pdsl.compiler.conservation.terms import varies_along
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME
from pdsl.language.symbols import Diff
from pdsl.numerics.loops import LoopArrays

STEPS_A_LOOK = 8
_REACH = 2 * STEPS_A_LOOK + 4  # rows that a change can spread over between looks: two a step, and a stencil more
_LEAST_ROWS = 8 * _REACH  # of a grid on which looking pays


def is_worth_a_window(form: ConservationForm, grid: CellGrid) -> bool:
    """Whether the grid is large, and its unchanged rows are sure to stay unchanged."""
    terms = [part for own in form.boundary for part in (own.residual, own.relation.where)]
    terms += [*(law.written for law in form.laws), *form.fields.values()]
    # A derivative in time names t too, which does not count.
    bare = [term.replace(Diff, lambda operand, _: sympy.Function("Derived")(operand)) for term in map(sympy.S, terms)]
    is_autonomous = not any(varies_along(term, [TIME]) for term in bare)
    return is_autonomous and not grid.is_periodic(0) and grid.counts[0] >= _LEAST_ROWS


class ActiveWindow:
    """`rows` holds every row that has changed since the start, with a margin. `first` has the totals at the start."""

    def __init__(self, grid: CellGrid, arrays: LoopArrays, first: list[Floats]) -> None:
        self.grid = grid
        self.arrays = arrays
        self.first = [own.reshape(grid.shape[0], -1) for own in first]
        self.rows = range(1, grid.counts[0] + 1)
        self._inside = (grid.volumes > 0).reshape(grid.shape[0], -1)
        self._has_looked = False

    def _changed(self, rows: range) -> list[int]:
        """Those of the rows in which some total is not what it was at the start."""
        part = slice(rows.start, rows.stop)
        is_changed = np.zeros(len(rows), bool)
        for index, first in enumerate(self.first):
            now = self.arrays.on_host(self.arrays[f"total {index}"].reshape(len(first), -1)[part])
            is_changed |= ((now != first[part]) & self._inside[part]).any(axis=1)
        return (rows.start + np.flatnonzero(is_changed)).tolist()

    def look(self) -> bool:
        """Moves the window's ends well clear of the changed rows. Returns whether they have moved."""
        last = self.grid.counts[0] + 1
        old = self.rows
        margin = max(2 * _REACH, last // 32)
        if not self._has_looked:
            self._has_looked = True
            changed = self._changed(old) or [1]
            self.rows = range(max(changed[0] - margin, 1), min(changed[-1] + margin, last))
        else:
            start = old.start - margin * bool(old.start > 1 and self._changed(old[:_REACH]))
            stop = old.stop + margin * bool(old.stop < last and self._changed(old[-_REACH:]))
            self.rows = range(max(start, 1), min(stop, last))
        return self.rows != old
