"""The audit of one relation over the parts of its place, by adaptive quadrature.

A part is out of balance by what is left of its integral after three allowances: what an error within tol could make
of it, what the answer's difference from its companion explains, and the error of the quadrature itself. A cell is cut
while that last one leaves the verdict open, or while enclosures show that its nodes miss something.

A relation is an equation or a condition, and its place is where it holds. The parts are the first boxes that cover the
place; cells come from bisecting them, and `owner` is a cell's part. A balance is an integral form of the relation, and
its defect is the value of that integral, which should be zero. The companion is a second approximation to the solution.
An enclosure is a bound by interval arithmetic, and a hidden peak is one that enclosures find between the quadrature's
nodes. Arrays of defects, allowances and excesses (defect less allowance) are (balances, cells), and flags for cuts are
(cells, axes).
"""

from collections.abc import Iterator
from math import prod

import numpy as np
from numpy.typing import NDArray

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.balances import RelationBalances
from pdsl.compiler.audit.defect import Defect, out_of_balance, too_narrow_a_peak
from pdsl.compiler.audit.integrals import CellIntegrals, CutCells, Uncertainties, WholeCells
from pdsl.compiler.audit.nodes import GaussNodes
from pdsl.compiler.audit.parts import Partition
from pdsl.compiler.audit.patch_sums import PatchSums
from pdsl.compiler.audit.ranges import RangeCheck
from pdsl.compiler.discontinuities.breaks import depends_on_a_field, is_jump, switches
from pdsl.compiler.domain import DomainSubset
from pdsl.compiler.enclosure.subterms import balanced_parts
from pdsl.compiler.enclosure.under_resolution import ResolutionCheck
from pdsl.fields.base import Floats
from pdsl.language.statement import Relation, Statement
from pdsl.numerics.bisection import Boxes, Flags, bisect

_POINTS_AT_ONCE = 400_000  # which bounds the memory of the values
_QUADRATURE_MARGIN = 2.0  # on an estimate of its error
_HALVINGS = 12  # of a part, for the sake of quadrature; toward a singular point more would gain little
_CELLS_FOR_PEAKS = 40  # times those for quadrature
_NARROW = 0.1  # of its part, or of a usual part if its own is small: a cell that may have closed in on a peak
_SHARE_IN_NARROW_CELLS = 1e-4  # of tol, so that an input which stands still is allowed more than rounding
_USUAL_PART = 1 / 64  # of the domain
_EVERY_THIRD = slice(None, None, 3)
_COMPARABLE = 0.25  # of the largest among the axes: a cell is cut along those that matter about as much
_ROUNDING = 1e-12  # of an allowance, which a defect may equal exactly
_WHOLE = 1 - 1e-9  # of its volume


class CellAudit:
    """Checks one relation, by bisecting its parts until each is known to be in balance or not.

    `first` has the nodes of the parts, which relations with the same parts share. `spare_cells` is the budget of
    further cells for the sake of quadrature.
    """

    def __init__(
        self,
        answer: Answer,
        balances: RelationBalances,
        place: DomainSubset,
        parts: Partition,
        first: GaussNodes,
        spare_cells: int,
    ) -> None:
        """Sets up the checks for hidden peaks and for roots and denominators, and empty sums for each balance.

        `balances` has the relation's integral forms, `place` is where it holds, and `parts` are the boxes that cover
        that.
        """
        relation = balances.relation
        self._answer = answer
        self._balances = balances
        self._place = place
        self._first = first
        self._parts = first.cells
        self._columns = [answer.statement.coordinates.index(name) for name in relation.free]
        self._peaks = ResolutionCheck(answer.statement, balanced_parts(relation.residual), balances.inputs)
        self._ranges = RangeCheck(answer, relation, balances.inputs)
        self._spare_cells = spare_cells
        self._lengths = np.array([answer.statement.length(name) for name in relation.free])
        self._had_hidden_peak = np.zeros(len(self._parts), bool)
        # A relay may slide along its threshold through a part of any size, on whichever side tol allows.
        self._peaks_are_smooth = bool(self._peaks) and not _has_relay(answer.statement, relation)
        usual = _USUAL_PART * self._lengths if self._peaks_are_smooth else 0.0
        self._narrow_widths = _NARROW * np.maximum(self._parts.widths, usual)
        rows = len(balances.balances)
        self._patch_sums = PatchSums(parts, rows)
        self._limit = np.zeros(rows)  # for all that is left over, in all parts together
        self._write_off_budget = np.zeros(rows)
        self._unsettled = np.zeros(rows)
        self._worst: list[tuple[Boxes, Floats]] = []

    def run(self) -> tuple[Defect | None, float]:
        """The defect, if there is one, and the smallest that would have been noticed, in the sense of tol."""
        most = len(self._parts) + _CELLS_FOR_PEAKS * self._spare_cells
        leaves = bisect(self._parts, self._examine, most=most)
        relation = self._balances.relation
        tol = self._answer.tol
        if defect := self._ranges.defect():
            return defect, tol
        if len(leaves.abandoned):
            return too_narrow_a_peak(relation, self._places(leaves.abandoned)), np.inf
        if (size := tol * np.fmax.reduce(self._patch_sums.left_over() / self._limit, initial=0.0)) > tol:
            return out_of_balance(relation, size, self._places(self._unbalanced_cells())), tol
        return None, tol * np.fmax.reduce(self._unsettled / self._limit, initial=1.0)

    def _unbalanced_cells(self) -> Boxes:
        """The smallest cells that are out of balance by themselves, or failing those the parts, the worst first."""
        if not self._worst:
            return self._patch_sums.worst(self._limit)
        cells = Boxes.joined([cells for cells, _ in self._worst])
        return cells[np.argsort(-np.concatenate([excess for _, excess in self._worst]), kind="stable")]

    def _places(self, cells: Boxes) -> dict[str, Floats]:
        """The ends of cells along each free coordinate, as `Defect.cells` has them."""
        ends = np.stack([cells.lower, cells.upper], axis=-1)
        return {name: ends[:, axis] for axis, name in enumerate(self._balances.relation.free)}

    def _examine(self, cells: Boxes) -> Flags:
        """Adds the cells that are settled to the sums, and returns the axes along which to cut the others."""
        sums, cuts = self._measure(cells)
        defect = sums.defect
        allowed = sums.allowed
        is_part = (cells.widths == self._parts.widths[cells.owner]).all(axis=1)
        self._set_limit(allowed[:, is_part], sums.flow[:, :, is_part])
        # Where a term has no finite value, `RangeCheck` has the last word.
        unknown = ~np.isfinite(defect) | np.isnan(allowed)
        defect[unknown] = allowed[unknown] = 0
        seen = ~cuts.any(axis=1)
        allowed += self._written_off((np.abs(defect) - allowed) * seen)
        doubtful = np.asarray((np.abs(defect) > allowed * (1 + _ROUNDING)).any(axis=0) & seen)
        if doubtful.any():
            cuts[doubtful], more = self._reexamine(cells[doubtful], (np.abs(defect) - allowed)[:, doubtful])
            allowed[:, doubtful] += more
        settled = ~cuts.any(axis=1)
        self._patch_sums.add(cells[settled], defect[:, settled], allowed[:, settled])
        return cuts

    def _reexamine(self, cells: Boxes, excess: Floats) -> tuple[Flags, Floats]:
        """The axes along which to cut cells whose defect is more than tol allows, and what more to allow them."""
        uncertainties = self._uncertainties(cells)
        written_off = self._written_off(excess - uncertainties.explained)
        excess = np.fmax(excess - uncertainties.explained - written_off, 0)
        error = _QUADRATURE_MARGIN * uncertainties.errors.sum(axis=1)
        # The quadrature's error could put such a cell on either side of the verdict.
        undecided = (excess > 0) & (excess < 2 * error)
        roughest = uncertainties.errors >= uncertainties.errors.max(axis=1, keepdims=True) * _COMPARABLE
        cuts = (undecided[:, None] & roughest).any(axis=0).T
        cuts &= bool(self._peaks) | (cells.widths > 0.5**_HALVINGS * self._parts.widths[cells.owner])
        urgency = np.nan_to_num(excess / self._limit[:, None]).max(axis=0)
        # Around a peak nothing is left undecided. If the cells run out there, the relation fails.
        by_a_peak = self._had_hidden_peak[cells.owner] & self._peaks_are_smooth
        cuts &= (by_a_peak | self._affordable(cuts & ~by_a_peak[:, None], urgency))[:, None]
        settled = np.asarray(~cuts.any(axis=1))
        self._patch_sums.allow_for(cells[settled], uncertainties.of(settled))
        self._unsettled += np.minimum(excess, error).sum(axis=1, where=undecided & settled)
        if (unbalanced := (excess > error).any(axis=0) & settled).any():
            self._worst.append((cells[unbalanced], urgency[unbalanced]))
        return cuts, written_off + error

    def _set_limit(self, allowed: Floats, flow: Floats) -> None:
        """Adds some parts' contribution to the limit on each balance's total defect, and half of it to the write-offs.

        A defect in one place may be as large as tol allows the flux through a whole cross-section to be off. `flow` is
        that allowance integrated over each part, as (balances, axes, parts). Without fluxes, the limit is the sum of
        `allowed`.
        """
        sections = flow.sum(axis=2, where=np.isfinite(flow)) / self._lengths
        least = sections.min(axis=1, where=sections > 0, initial=np.inf)
        more = np.where(least < np.inf, least, allowed.sum(axis=1, where=np.isfinite(allowed)))
        self._limit += more
        self._write_off_budget += more / 2

    def _written_off(self, excess: Floats) -> Floats:
        """The smallest excesses, up to half of the budget that is left, which are let pass without a closer look."""
        written_off = np.fmax(excess, 0)
        if not written_off.any():
            return written_off
        order = np.argsort(written_off, axis=1)
        ranked = np.take_along_axis(written_off, order, axis=1)
        np.put_along_axis(
            written_off,
            order,
            np.where(ranked.cumsum(axis=1) <= self._write_off_budget[:, None] / 2, ranked, 0),
            axis=1,
        )
        self._write_off_budget -= written_off.sum(axis=1)
        return written_off

    def _affordable(self, axes: Flags, urgency: Floats) -> Flags:
        """Which cuts the spare cells suffice for, the most urgent first."""
        order = np.argsort(-urgency)
        costs = np.where(axes.any(axis=1), 2 ** axes.sum(axis=1), 0)
        chosen = np.empty(len(order), bool)
        chosen[order] = costs[order].cumsum() <= self._spare_cells
        self._spare_cells -= costs[chosen].sum()
        return chosen

    def _nodes(self, cells: Boxes) -> GaussNodes:
        """The Gauss nodes of some cells. Those of the first parts are shared, with the values already read there."""
        if len(cells) == len(self._parts) and np.array_equal(cells.upper, self._parts.upper):
            return self._first
        return GaussNodes(self._answer, self._balances.relation.free, self._balances.relation.fixed, cells)

    def _integrals(self, cells: Boxes) -> Iterator[tuple[NDArray[np.intp], WholeCells | CutCells]]:
        """A chunk at a time, the numbers of cells that lie wholly in the place, or partly, with their integrals."""
        step = max(1, _POINTS_AT_ONCE // prod(self._first.shape[1:]))
        for start in range(0, len(cells), step):
            rows = np.arange(start, min(start + step, len(cells)))
            self._answer.tick()
            if self._place.is_box:
                yield rows, WholeCells(self._balances, self._nodes(cells[rows]))
                continue
            lower, upper = np.zeros((2, len(rows), len(self._answer.statement.domain)))
            lower[:, self._columns] = cells.lower[rows]
            upper[:, self._columns] = cells.upper[rows]
            rule = self._place.rule(lower, upper)
            measures = np.bincount(rule.cell, rule.weights, len(rows))
            whole = (measures >= _WHOLE * cells.widths[rows].prod(axis=1)) & (
                self._place.dimensions == len(self._columns)
            )
            if whole.any():
                yield rows[whole], WholeCells(self._balances, self._nodes(cells[rows[whole]]))
            if (cut := (measures > 0) & ~whole).any():
                own = rule[cut[rule.cell]].within(np.cumsum(cut) - 1)
                yield rows[cut], CutCells(self._balances, self._answer, own, int(cut.sum()))

    def _measure(self, cells: Boxes) -> tuple[CellIntegrals, Flags]:
        """The integrals over cells, and the axes along which each cell's nodes miss a peak.

        A cell that is narrow beside its part may have closed in on a peak. `shares` is the fraction of their usual
        margin that the inputs of peaked terms keep in each cell, which is less in narrow ones.
        """
        is_narrow = np.asarray((cells.widths < self._narrow_widths[cells.owner]).any(axis=1))
        shares = np.where(is_narrow, np.where(self._had_hidden_peak[cells.owner], 0.0, _SHARE_IN_NARROW_CELLS), 1.0)
        sums = CellIntegrals.zeros(len(self._limit), len(self._columns), len(cells))
        hidden = np.zeros(cells.lower.shape, bool)
        for rows, integrals in self._integrals(cells):
            _fill(sums, rows, integrals.sums(self._peaks.reads, shares[rows]))
            if isinstance(integrals, WholeCells):
                nodes = integrals.nodes
                self._ranges.on_nodes(nodes)
            else:
                nodes = self._nodes(cells[rows])
                self._ranges.at_points(integrals.points, integrals.values)
            if self._peaks:
                hidden[rows] = self._hidden(nodes, slice(None))
                # Once a peak is found, it must show on every third node too, or the quadrature could still miss it.
                if (found := self._had_hidden_peak[cells.owner[rows]]).any():
                    hidden[rows] |= self._hidden(nodes, _EVERY_THIRD) & found[:, None]
        self._had_hidden_peak[cells.owner[hidden.any(axis=1)]] = True
        return sums, hidden

    def _uncertainties(self, cells: Boxes) -> Uncertainties:
        """What the companion's difference and the error of quadrature may account for in each cell."""
        uncertainties = Uncertainties.zeros(len(self._limit), len(self._columns), len(cells))
        for rows, integrals in self._integrals(cells):
            _fill(
                uncertainties,
                rows,
                integrals.uncertainties(self._peaks.reads, self._had_hidden_peak[cells.owner[rows]]),
            )
        # Where the companion or a face has no value, nothing is known.
        return Uncertainties(*(np.where(np.isnan(part), np.inf, part) for part in vars(uncertainties).values()))

    def _hidden(self, nodes: GaussNodes, kept: slice) -> Flags:
        """The axes along which to cut each cell whose `kept` nodes miss a peak, as (cells, axes).

        A peak on a sheet crosses the lines of nodes along some axes, and is cut across those. One at a spot crosses
        none, and is cut along all.
        """
        chosen = np.union1d(np.arange(len(nodes.standard))[kept], len(nodes.standard) - 1)
        index = np.ix_(np.arange(len(nodes.cells)), *[chosen] * len(nodes.names))
        values = [np.broadcast_to(nodes.values(item), nodes.shape)[index] for item in self._balances.inputs]
        positions = dict.fromkeys(range(1, len(nodes.shape)), nodes.standard[chosen])
        flagged = np.asarray(self._peaks.hidden(values, positions).reshape(len(nodes.cells), -1).any(axis=1))
        axes = np.repeat(flagged[:, None], len(positions), axis=1)
        if flagged.any() and len(positions) > 1:
            some = [part[flagged] for part in values]
            lines = [self._peaks.hidden(some, {axis: positions[axis]}) for axis in positions]
            crossed = np.stack([gaps.reshape(len(gaps), -1).sum(axis=1) for gaps in lines], axis=1)
            axes[flagged] = crossed >= crossed.max(axis=1, keepdims=True) * _COMPARABLE
        return axes


def _fill(whole: CellIntegrals | Uncertainties, cells: NDArray[np.intp], some: CellIntegrals | Uncertainties) -> None:
    """Copies the arrays of some cells into their places among all."""
    for key, values in vars(some).items():
        getattr(whole, key)[..., cells] = values


def _has_relay(statement: Statement, relation: Relation) -> bool:
    """Whether the relation jumps at a value of the solution, as a thermostat does.

    A switch is a term that chooses between branches, such as an `if`.
    """
    found = switches(statement, relation.residual)
    return any(depends_on_a_field(switch) and is_jump(statement, switch.term) for switch in found)
