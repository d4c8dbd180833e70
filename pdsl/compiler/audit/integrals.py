"""The balances of a relation, integrated over cells: whole ones with their faces, and those that a boundary cuts.

A relation is an equation or a condition, and its place is where it holds. A balance is an integral form of it, whose
value, the defect, should be zero. Each flux of a balance is a term `factor` * d(`quantity`)/dx, and `change` is that
derivative between jumps. The inputs are the coordinates, field derivatives and integrals in these expressions. The
companion is a second approximation to the solution, whose difference shows the discretisation error.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from sympy import Expr

from pdsl.compiler.audit.answer import EXPLAINED, LEAST_IN_CONDITIONS, LEAST_IN_EQUATIONS, Answer
from pdsl.compiler.audit.balances import IntegralBalance, RelationBalances
from pdsl.compiler.audit.nodes import GaussNodes
from pdsl.compiler.line_rules import QuadratureRule
from pdsl.fields.base import Floats
from pdsl.numerics.bisection import Flags

# A peak narrower than tol could be anywhere, but it cannot be missing. So what it depends on may be off by only this
# share of its range over a cell, and a cell that shows the peak is a few times as wide as the peak.
_SHARE_OF_SPAN = 0.001
_WORST_RULE = 0.25  # of an integrand's spread about its mean: no Gauss rule is off by as much


@dataclass(frozen=True)
class CellIntegrals:
    """As (balances, cells): the integral that should vanish, and what an answer within tol could make of it.

    `flow` is (balances, axes, cells): the same allowance for the fluxes along each axis, integrated over the cell.
    """

    defect: Floats
    allowed: Floats
    flow: Floats

    @staticmethod
    def zeros(balances: int, axes: int, cells: int) -> "CellIntegrals":
        return CellIntegrals(
            np.zeros((balances, cells)), np.zeros((balances, cells)), np.zeros((balances, axes, cells))
        )


@dataclass(frozen=True)
class Uncertainties:
    """What else may account for a defect. The first axis is that of the balances, and the last that of the cells."""

    inside: Floats  # explained by the difference from the companion within the cell,
    on_faces: Floats  # and on its lower and upper face along each axis: (balances, axes, 2, cells)
    change: Floats  # the same differences, summed with their signs
    rounding: Floats  # of the faces' places
    errors: Floats  # of the quadrature along each axis: (balances, axes, cells)

    @staticmethod
    def zeros(balances: int, axes: int, cells: int) -> "Uncertainties":
        shapes = [(), (axes, 2), (), (), (axes,)]
        return Uncertainties(*(np.zeros((balances, *shape, cells)) for shape in shapes))

    @property
    def explained(self) -> Floats:
        """All of a defect that these account for, as (balances, cells)."""
        return self.inside + self.on_faces.sum(axis=(1, 2)) + self.rounding

    def of(self, cells: Flags) -> "Uncertainties":
        """Those of some cells only."""
        return Uncertainties(*(part[..., cells] for part in vars(self).values()))


class WholeCells:
    """Integrals over cells that lie wholly in the relation's place."""

    def __init__(self, balances: RelationBalances, nodes: GaussNodes) -> None:
        self._balances = balances
        self.nodes = nodes
        self._volumes = nodes.cells.widths.prod(axis=1)

    def sums(self, peaked: Sequence[Expr], shares: Floats) -> CellIntegrals:
        """Each balance's defect over each cell, with what an answer within tol could make of it.

        `peaked` are the inputs in which a term may have a narrow peak. They may be off by only a small part of their
        range over the cell, but by at least that cell's fraction `shares` of the usual margin.
        """
        nodes = self.nodes
        balances = self._balances.balances
        defect = np.empty((len(balances), len(nodes.cells)))
        factors = []
        inputs = [nodes.values(item) for item in self._balances.inputs]
        for row, (residual, fluxes) in enumerate(self._evaluated(inputs)):
            defect[row] = nodes.mean(nodes.interior(residual))
            weights = nodes.line_weights
            for axis, factor, quantity, change in fluxes:
                # The last axis takes this one's place. All the axes of a face have the same weights.
                ends = nodes.interior(quantity, but=axis).swapaxes(axis + 1, -1)
                rise = (ends[..., -1] - ends[..., 0]) / nodes.per_cell(nodes.cells.widths[:, axis], ends.ndim - 1)
                smooth_rise = nodes.interior(change).swapaxes(axis + 1, -1) @ weights
                on_face = nodes.interior(factor).swapaxes(axis + 1, -1)[..., 0]
                defect[row] += nodes.mean(on_face * (rise - smooth_rise))
                factors.append((row, axis, factor))
        # The allowances need no accuracy, so a few of the nodes serve.
        values = [nodes.few(part) for part in inputs]
        spans = {
            item: np.ptp(nodes.interior(nodes.values(item)).reshape(len(nodes.cells), -1), axis=1) for item in peaked
        }
        spans = {item: nodes.per_cell(span, len(nodes.shape)) for item, span in spans.items()}
        widths = _widths(nodes.answer, self._balances, values, spans, nodes.per_cell(shares, len(nodes.shape)))
        allowed = np.array([nodes.average(width) for width in widths[: len(balances)]])
        flow = np.zeros((len(balances), len(nodes.names), len(nodes.cells)))
        for (row, axis, factor), width in zip(factors, widths[len(balances) :]):
            flow[row, axis] += nodes.average(np.abs(nodes.few(factor)) * width)
        return CellIntegrals(defect * self._volumes, allowed * self._volumes, flow * self._volumes)

    def uncertainties(self, peaked: Sequence[Expr], strict: Flags) -> Uncertainties:
        """How much of each cell's defect the companion's difference, quadrature and rounding may account for.

        A companion with a peak a little to one side would excuse all of it. So in `strict` cells the `peaked` inputs
        keep the answer's own values.
        """
        nodes = self.nodes
        axes = range(len(nodes.names))
        uncertainties = Uncertainties.zeros(len(self._balances.balances), len(axes), len(nodes.cells))
        own = [nodes.values(item) for item in self._balances.inputs]
        others = [nodes.values(item, companion=True) for item in self._balances.inputs]
        others = _kept(self._balances.inputs, own, others, peaked, nodes.per_cell(strict, len(nodes.shape)))
        for row, (ours, theirs) in enumerate(zip(self._integrands(own), self._integrands(others))):
            for (across, side), values in ours.items():
                measure = self._volumes if across is None else self._volumes / nodes.cells.widths[:, across]
                difference = _inner(values - theirs[across, side])
                explained = uncertainties.inside[row] if across is None else uncertainties.on_faces[row, across, side]
                explained += EXPLAINED * measure * nodes.mean(np.abs(difference))
                uncertainties.change[row] += EXPLAINED * measure * nodes.mean(difference) * (1 if side else -1)
                for position, axis in enumerate(axis for axis in axes if axis != across):
                    lines = _inner(values, but=position)
                    uncertainties.errors[row, axis] += measure * nodes.mean_error(lines, position)
                    if across is None:
                        uncertainties.rounding[row] += measure * nodes.mean_on_slivers(lines, axis)
        # A flux, too, is taken a rounding error from its face, which shows beside a very short pulse.
        for row, (_, fluxes) in enumerate(self._evaluated(own)):
            for axis, factor, _, change in fluxes:
                lines = nodes.interior(np.nan_to_num(factor * change, posinf=0.0, neginf=0.0), but=axis)
                uncertainties.rounding[row] += self._volumes * nodes.mean_on_slivers(lines, axis)
        return uncertainties

    def _integrands(self, inputs: Sequence[Floats]) -> Iterator[dict[tuple[int | None, int], Floats]]:
        """For each balance, what is integrated over the cell, and over each face by the axis across it and its side."""
        shape = self.nodes.shape
        for residual, fluxes in self._evaluated(inputs):
            rest = np.array(np.broadcast_to(residual, shape))
            crossing: dict[int, Floats] = {}
            for axis, factor, quantity, change in fluxes:
                rest -= factor * change
                crossing[axis] = crossing.get(axis, np.zeros(shape)) + factor * quantity
            integrands: dict[tuple[int | None, int], Floats] = {(None, 1): rest}
            for (axis, flux), side in product(crossing.items(), (0, 1)):
                integrands[axis, side] = np.asarray(flux.take(-side, axis + 1))
            yield integrands

    def _evaluated(self, inputs: Sequence[Floats]) -> Iterator[tuple[Floats, list[tuple[int, Floats, Floats, Floats]]]]:
        """Each balance's residual and fluxes: the axis, the factor beside the upper face, the quantity, its change."""
        nodes = self.nodes
        balances = self._balances.balances
        results = self._balances.pointwise(*inputs)
        rest = iter(results[len(balances) :])

        def fluxes(balance: IntegralBalance) -> Iterator[tuple[int, Floats, Floats, Floats]]:
            """Yields this balance's fluxes, each of which takes the next three outputs of the kernel."""
            for flux, factor, quantity, change in zip(balance.fluxes, rest, rest, rest):
                axis = nodes.names.index(flux.coordinate)
                if np.ndim(factor) and factor.shape[axis + 1] > 1:
                    # The last node lies on the face, where an impulse acts. -2 is the Gauss point nearest to it.
                    factor = factor.take([-1 if balance.has_impulse else -2], axis + 1)
                yield axis, np.where(np.isfinite(factor), factor, 0.0), quantity, change

        return ((residual, list(fluxes(balance))) for residual, balance in zip(results, balances))


class CutCells:
    """Integrals by a rule whose points are labelled by cell. Only the relation's own residual enters, with no faces."""

    def __init__(self, balances: RelationBalances, answer: Answer, rule: QuadratureRule, count: int) -> None:
        """Evaluates the inputs and the residual at the points of a rule that covers `count` cells."""
        self._balances = balances
        self._answer = answer
        self._rule = rule
        self._count = count
        self.points = dict(zip(answer.statement.coordinates, rule.points.T))
        self.values = answer.values_on(balances.relation, balances.inputs, self.points, companion=False)
        self._residual = balances.pointwise(*self.values)[0] + np.zeros(len(rule.weights))

    def sums(self, peaked: Sequence[Expr], shares: Floats) -> CellIntegrals:
        """Each cell's defect and what tol allows it, as `WholeCells.sums` gives them, but with no fluxes."""
        spans = {
            item: self._spans(values) for item, values in zip(self._balances.inputs, self.values) if item in peaked
        }
        width = _widths(self._answer, self._balances, self.values, spans, shares[self._rule.cell])[0]
        flow = np.zeros((len(self._balances.balances), len(self._balances.relation.free), self._count))
        return CellIntegrals(self._integral(self._residual), self._integral(width), flow)

    def uncertainties(self, peaked: Sequence[Expr], strict: Flags) -> Uncertainties:
        """As `WholeCells.uncertainties`. The quadrature's error is bounded by the residual's spread in each cell."""
        values = self._answer.values_on(self._balances.relation, self._balances.inputs, self.points, companion=True)
        values = _kept(self._balances.inputs, self.values, values, peaked, strict[self._rule.cell])
        difference = self._residual - self._balances.pointwise(*values)[0]
        means = self._integral(self._residual)[0] / self._integral(1.0)[0]
        spread = self._integral(np.abs(self._residual - means[self._rule.cell])) * _WORST_RULE
        uncertainties = Uncertainties.zeros(len(spread), len(self._balances.relation.free), self._count)
        uncertainties.inside[:] = EXPLAINED * self._integral(np.abs(difference))
        uncertainties.change[:] = EXPLAINED * self._integral(difference)
        uncertainties.errors[:] = spread[:, None] / max(uncertainties.errors.shape[1], 1)
        return uncertainties

    def _spans(self, values: Floats) -> Floats:
        """For each point, the range of the values in its cell."""
        least, most = np.full(self._count, np.inf), np.full(self._count, -np.inf)
        np.minimum.at(least, self._rule.cell, values)
        np.maximum.at(most, self._rule.cell, values)
        return (most - least)[self._rule.cell]

    def _integral(self, values: Floats | float) -> Floats:
        """The integral over each cell, in the first row of (balances, cells). The other rows need faces,
        and stay zero.
        """
        sums = np.zeros((len(self._balances.balances), self._count))
        sums[0] = np.bincount(self._rule.cell, self._rule.weights * values, self._count)
        return sums


def _widths(
    answer: Answer, balances: RelationBalances, values: list[Floats], spans: Mapping[Expr, Floats], shares: Floats
) -> list[Floats]:
    """By how much each balance's terms, and then each flux's quantity, may vary for an answer within tol.

    `values` are the inputs at some points, and `spans` has the range over its cell of each input in which a term may
    peak. `shares` is the least fraction of their usual margin that those inputs keep.
    """
    least = LEAST_IN_EQUATIONS if balances.is_equation else LEAST_IN_CONDITIONS
    most = {item: _SHARE_OF_SPAN * span for item, span in spans.items()}
    return [
        bounds.width
        for bounds in balances.allowed.enclose(*answer.within_tol(balances.inputs, values, least, most, shares))
    ]


def _kept(
    inputs: Sequence[Expr], own: Sequence[Floats], others: Sequence[Floats], chosen: Sequence[Expr], where: Flags
) -> list[Floats]:
    """The `others`, but with the `own` values of the chosen inputs in some places."""
    return [
        np.where(where, ours, theirs) if item in chosen else theirs for item, ours, theirs in zip(inputs, own, others)
    ]


def _inner(values: Floats, but: int | None = None) -> Floats:
    """The values at Gauss points, without those on the faces, except along the axis `but`."""
    return values[:, *(slice(None) if axis == but else slice(1, -1) for axis in range(values.ndim - 1))]
