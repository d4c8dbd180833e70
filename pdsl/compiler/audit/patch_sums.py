"""What is left of each balance, summed over the parts of a place and over groups of parts.

Parts tell where a defect lies. But their faces are the answer's own edges, and in tiny cells around a joint the flux
may be so uncertain that it would excuse any jump. A group reaches from the middle of one piece of the data to the
middle of the next, and what is uncertain about its inner faces cancels.

A balance is an integral form of an equation, whose value (the defect) should be zero. Parts are the boxes that cover
where it holds, cells come from bisecting them, and `owner` is a cell's part. A piece of the data lies between two of
their jumps or kinks, and a joint is where two pieces meet. The companion is a second approximation to the answer.
"""

from dataclasses import dataclass

import numpy as np

from pdsl.compiler.audit.integrals import Uncertainties
from pdsl.compiler.audit.parts import Partition
from pdsl.fields.base import Floats
from pdsl.numerics.bisection import Boxes


@dataclass(frozen=True)
class _Totals:
    """Running sums over parts or over groups, each as (parts or groups, balances)."""

    defect: Floats
    allowed: Floats
    change: Floats  # of the defect, from the companion's

    @staticmethod
    def zeros(sets: int, balances: int) -> "_Totals":
        return _Totals(*np.zeros((3, sets, balances)))

    def left_over(self) -> Floats:
        """How much of each defect is neither allowed nor explained by its change from the companion's."""
        return np.fmax(np.abs(self.defect) - self.allowed - np.abs(self.change), 0)


class PatchSums:
    """Adds up the cells' integrals by part and by group. Arrays that are passed in are (balances, cells)."""

    def __init__(self, parts: Partition, balances: int) -> None:
        self._parts = parts
        self._by_part = _Totals.zeros(len(parts.cells), balances)
        self._by_group = _Totals.zeros(len(parts.groups), balances)

    def add(self, cells: Boxes, defect: Floats, allowed: Floats) -> None:
        """Adds each cell's defect, and what tol allows it, to its part and to its group."""
        for sums, index in ((self._by_part, cells.owner), (self._by_group, self._parts.group_of[cells.owner])):
            np.add.at(sums.defect, index, defect.T)
            np.add.at(sums.allowed, index, allowed.T)

    def allow_for(self, cells: Boxes, uncertainties: Uncertainties) -> None:
        """Allows what the difference from the companion explains."""
        np.add.at(self._by_part.allowed, cells.owner, uncertainties.explained.T)
        index = self._parts.group_of[cells.owner]
        group = self._parts.groups[index]
        is_outer = np.stack([cells.lower == group.lower, cells.upper == group.upper]).transpose(2, 0, 1)
        on_outer_faces = uncertainties.on_faces.sum(axis=(1, 2), where=is_outer)
        np.add.at(self._by_group.allowed, index, (uncertainties.inside + uncertainties.rounding + on_outer_faces).T)
        np.add.at(self._by_group.change, index, uncertainties.change.T)

    def left_over(self) -> Floats:
        """For each balance, the unexplained defect of all parts, or of all groups if that is larger."""
        return np.maximum(self._by_part.left_over().sum(axis=0), self._by_group.left_over().sum(axis=0))

    def worst(self, limits: Floats) -> Boxes:
        """The parts that are out of balance, or else the groups, the worst first. `limits` has one for each balance."""
        for sums, boxes in ((self._by_part, self._parts.cells), (self._by_group, self._parts.groups)):
            shares = np.nan_to_num(sums.left_over() / limits).max(axis=1)
            if shares.sum() > 1:
                return boxes[np.argsort(-shares)[: np.count_nonzero(shares)]]
        return self._parts.cells[:0]
