"""The audit of one relation over the parts of its place, by adaptive quadrature.

A part is out of balance by what is left of its integral after three allowances: what an error within tol could make
of it, what the answer's difference from its companion explains, and the error of the quadrature itself. A cell is cut
while that last one leaves the verdict open, or while enclosures show that its nodes miss something.
"""

from dataclasses import dataclass

import numpy as np

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.balances import Balances
from pdsl.compiler.audit.defect import Defect, out_of_balance
from pdsl.compiler.audit.integrals import CutCells, Sums, WholeCells
from pdsl.compiler.audit.nodes import Nodes
from pdsl.compiler.audit.ranges import Ranges
from pdsl.compiler.cut_cells import Rule
from pdsl.compiler.domain import Place
from pdsl.compiler.resolution import ResolutionCheck
from pdsl.fields.base import Floats
from pdsl.numerics.bisection import Boxes, Flags, bisect

_POINTS_AT_ONCE = 400_000
_QUADRATURE_MARGIN = 2.0  # on an estimate of its error
_HALVINGS = 12  # of a part, for the sake of quadrature; toward a singular point more would gain little
_CELLS_FOR_PEAKS = 40  # times those for quadrature
# A peak narrower than tol could be anywhere, but it cannot be missing. So tol shrinks with the cells that close in on
# one, after this many times, which leaves a relay that slides along its threshold its allowance.
_FULL_TOL_SHARE = 1 / 8
_WHOLE = 1 - 1e-9  # of its volume


@dataclass(frozen=True)
class _Measured:
    """What is known of some cells. Rows are balances."""

    sums: Sums
    hidden: Flags  # (cells, axes): the nodes miss something along this axis


class CellAudit:
    """`first` has the nodes of the parts, which relations with the same parts share."""

    def __init__(self, answer: Answer, balances: Balances, place: Place, first: Nodes, spare_cells: int) -> None:
        relation = balances.relation
        self._answer, self._balances, self._place, self._first = answer, balances, place, first
        self._parts = first.cells
        self._columns = [answer.statement.coordinates.index(name) for name in relation.free]
        self._peaks = ResolutionCheck(answer.statement, [relation.residual], balances.inputs)
        self._ranges = Ranges(answer, balances)
        self._spare_cells = spare_cells
        rows = len(balances.balances)
        self._defects, self._allowed = np.zeros((2, rows, len(self._parts)))  # summed over each part's settled cells
        self._limit = np.zeros(rows)  # for all that is left over, in all parts together
        self._waivable = np.zeros(rows)
        self._unsettled = np.zeros(rows)
        self._worst: list[tuple[Boxes, Floats]] = []

    def run(self) -> tuple[Defect | None, float]:
        """The defect, if there is one, and the smallest that would have been noticed, in the sense of tol."""
        most = len(self._parts) + _CELLS_FOR_PEAKS * self._spare_cells
        leaves = bisect(self._parts, self._examine, most=most)
        relation, tol = self._balances.relation, self._answer.tol
        if defect := self._ranges.defect():
            return defect, tol
        if len(leaves.abandoned):
            what = "has a term that peaks over too narrow a range of the solution to be followed"
            return Defect(relation, np.inf, self._places(leaves.abandoned), what), np.inf
        left_over = np.fmax(np.abs(self._defects) - self._allowed, 0).sum(axis=1)
        size = tol * np.nanmax(left_over / self._limit, initial=0.0)
        if size > tol and self._worst:
            cells = Boxes.joined([cells for cells, _ in self._worst])
            order = np.argsort(-np.concatenate([excess for _, excess in self._worst]), kind="stable")
            return out_of_balance(relation, size, self._places(cells[order])), tol
        return None, tol * np.nanmax(self._unsettled / self._limit, initial=1.0)

    def _places(self, cells: Boxes) -> dict[str, Floats]:
        ends = np.stack([cells.lower, cells.upper], axis=-1)
        return {name: ends[:, axis] for axis, name in enumerate(self._balances.relation.free)}

    def _examine(self, cells: Boxes) -> Flags:
        self._answer.tick()
        shares = (cells.widths / self._parts.widths[cells.owner]).min(axis=1)
        chunks = self._chunks(len(cells))
        measured = [self._measure(cells[chunk], shares[chunk]) for chunk in chunks]
        defect, allowed, flow = (
            np.concatenate([getattr(m.sums, key) for m in measured], -1) for key in vars(measured[0].sums)
        )
        cuts = np.concatenate([m.hidden for m in measured])
        seen = np.asarray(~cuts.any(axis=1))
        self._set_limit(allowed[:, shares == 1], flow[:, :, shares == 1])
        # Where a term has no finite value, `Ranges` has the last word.
        unknown = ~np.isfinite(defect) | np.isnan(allowed)
        defect[unknown] = allowed[unknown] = 0
        self._waive(defect, allowed, seen)
        if len(open_cells := np.flatnonzero((np.abs(defect) > allowed).any(axis=0) & seen)):
            doubts = [self._doubts(cells[open_cells[chunk]]) for chunk in self._chunks(len(open_cells))]
            explained, errors = (np.nan_to_num(np.concatenate(part, -1), nan=np.inf) for part in zip(*doubts))
            allowed[:, open_cells] += explained
            self._waive(defect, allowed, seen)
            excess = np.fmax(np.abs(defect) - allowed, 0)[:, open_cells]
            error = _QUADRATURE_MARGIN * errors.sum(axis=1)
            undecided = (excess > 0) & (excess < 2 * error)
            axes = (undecided[:, None] & (errors >= errors.max(axis=1, keepdims=True) / 4)).any(axis=0).T
            axes &= shares[open_cells, None] > 0.5**_HALVINGS
            urgency = np.nan_to_num(excess / self._limit[:, None]).max(axis=0)
            axes &= self._affordable(axes, urgency)[:, None]
            cuts[open_cells] = axes
            allowed[:, open_cells] += error
            self._unsettled += np.minimum(excess, error).sum(axis=1, where=undecided & ~axes.any(axis=1))
            guilty = (excess > error).any(axis=0) & ~axes.any(axis=1)
            self._worst += [(cells[open_cells[guilty]], urgency[guilty])] if guilty.any() else []
        settled = ~cuts.any(axis=1)
        np.add.at(self._defects.T, cells.owner[settled], defect.T[settled])
        np.add.at(self._allowed.T, cells.owner[settled], allowed.T[settled])
        return cuts

    def _chunks(self, count: int) -> list[slice]:
        step = max(1, _POINTS_AT_ONCE // int(np.prod(self._first.shape[1:])))
        return [slice(start, start + step) for start in range(0, count, step)]

    def _set_limit(self, allowed: Floats, flow: Floats) -> None:
        """A defect in one place may be as large as tol allows the flux through a whole cross-section to be off."""
        lengths = [self._answer.statement.length(name) for name in self._balances.relation.free]
        sections = flow.sum(axis=2, where=np.isfinite(flow)) / lengths
        least = sections.min(axis=1, where=sections > 0, initial=np.inf)
        more = np.where(least < np.inf, least, allowed.sum(axis=1, where=np.isfinite(allowed)))
        self._limit += more
        self._waivable += more / 2

    def _waive(self, defect: Floats, allowed: Floats, candidates: Flags) -> None:
        """Allows the smallest excesses, up to half of what is left to waive, so that they need no closer look."""
        excess = np.fmax(np.abs(defect) - allowed, 0) * candidates
        order = np.argsort(excess, axis=1)
        ranked = np.take_along_axis(excess, order, axis=1)
        np.put_along_axis(excess, order, ranked * (ranked.cumsum(axis=1) <= self._waivable[:, None] / 2), axis=1)
        self._waivable -= excess.sum(axis=1)
        allowed[:] = np.where(excess > 0, np.abs(defect), allowed)

    def _affordable(self, axes: Flags, urgency: Floats) -> Flags:
        """Which cuts the spare cells suffice for, the most urgent first."""
        order = np.argsort(-urgency)
        costs = np.where(axes.any(axis=1), 2 ** axes.sum(axis=1), 0)
        chosen = np.empty(len(order), bool)
        chosen[order] = costs[order].cumsum() <= self._spare_cells
        self._spare_cells -= costs[chosen].sum()
        return chosen

    def _nodes(self, cells: Boxes) -> Nodes:
        if len(cells) == len(self._parts) and np.array_equal(cells.upper, self._parts.upper):
            return self._first
        return Nodes(self._answer, self._balances.relation.free, self._balances.relation.fixed, cells)

    def _groups(self, cells: Boxes) -> list[tuple[Flags, WholeCells | CutCells]]:
        """The cells that lie wholly in the place, and the others that meet it, each with their integrals."""
        if self._place.is_box:
            return [(np.ones(len(cells), bool), WholeCells(self._balances, self._nodes(cells)))]
        lower, upper = np.zeros((2, len(cells), len(self._answer.statement.domain)))
        lower[:, self._columns], upper[:, self._columns] = cells.lower, cells.upper
        rule = self._place.rule(lower, upper)
        measures = np.bincount(rule.cell, rule.weights, len(cells))
        whole = (measures >= _WHOLE * cells.widths.prod(axis=1)) & (self._place.dimensions == len(self._columns))
        cut = (measures > 0) & ~whole
        groups: list[tuple[Flags, WholeCells | CutCells]] = []
        if whole.any():
            groups.append((whole, WholeCells(self._balances, self._nodes(cells[whole]))))
        if cut.any():
            kept = cut[rule.cell]
            own = Rule(rule.points[kept], rule.weights[kept], (np.cumsum(cut) - 1)[rule.cell[kept]])
            groups.append((cut, CutCells(self._balances, self._answer, own, int(cut.sum()))))
        return groups

    def _measure(self, cells: Boxes, shares: Floats) -> _Measured:
        rows, axes = len(self._balances.balances), len(self._columns)
        sums = Sums(np.zeros((rows, len(cells))), np.zeros((rows, len(cells))), np.zeros((rows, axes, len(cells))))
        hidden = np.zeros((len(cells), axes), bool)
        for chosen, integrals in self._groups(cells):
            own = integrals.sums(np.minimum(shares[chosen] / _FULL_TOL_SHARE, 1))
            sums.defect[:, chosen], sums.allowed[:, chosen], sums.flow[:, :, chosen] = own.defect, own.allowed, own.flow
            if isinstance(integrals, WholeCells):
                nodes = integrals.nodes
                self._ranges.on_nodes(nodes)
            else:
                nodes = self._nodes(cells[chosen])
                self._ranges.at_points(integrals.points, integrals.values)
            if self._peaks:
                hidden[chosen] = self._hidden(nodes)
        return _Measured(sums, hidden)

    def _doubts(self, cells: Boxes) -> tuple[Floats, Floats]:
        rows, axes = len(self._balances.balances), len(self._columns)
        explained, errors = np.zeros((rows, len(cells))), np.zeros((rows, axes, len(cells)))
        for chosen, integrals in self._groups(cells):
            explained[:, chosen], errors[:, :, chosen] = integrals.doubts()
        return explained, errors

    def _hidden(self, nodes: Nodes) -> Flags:
        """A sheet crosses the lines of nodes along some axes, and is cut across those. A spot crosses none."""
        values = [np.broadcast_to(nodes.values(item), nodes.shape) for item in self._balances.inputs]
        positions = dict.fromkeys(range(1, len(nodes.shape)), nodes.standard)
        flagged = np.asarray(self._peaks.hidden(values, positions).reshape(len(nodes.cells), -1).any(axis=1))
        axes = np.repeat(flagged[:, None], len(positions), axis=1)
        if flagged.any() and len(positions) > 1:
            some = [part[flagged] for part in values]
            lines = [self._peaks.hidden(some, {axis: nodes.standard}) for axis in positions]
            crossed = np.stack([gaps.reshape(len(gaps), -1).sum(axis=1) for gaps in lines], axis=1)
            axes[flagged] = crossed >= crossed.max(axis=1, keepdims=True) / 4
        return axes
