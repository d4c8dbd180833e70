"""Finds the small places where a term peaks with the solution, which scattered points would pass by.

Cells are bisected for as long as interval enclosures show that a term may exceed what their nodes see of it.

A relation is an equation or a condition, and a term is one summand of its residual. A term peaks with the solution if
it is large only over a narrow range of a field's values, as exp(-(u/0.001)²) is. Nodes are the evenly spaced points at
which a cell is sampled. A survey is the large set of scattered points by which a fit is tested.
"""

from collections.abc import Callable, Mapping

import numpy as np
from sympy import Add

from pdsl.compiler.domain import domain_of
from pdsl.compiler.enclosure.under_resolution import ResolutionCheck
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.residuals.surfaces import has_sides
from pdsl.fields.base import Field, Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import jet_variables, nonlocal_terms, symbol
from pdsl.numerics.bisection import Boxes, Flags, bisect

_NODES = {1: 17, 2: 7, 3: 5}  # along each axis of a cell, by the number of axes
_FIRST_CELLS = {1: 32, 2: 4, 3: 2}  # along each axis; any survey has more points than these have nodes
_SPIKE = 30.0  # times the usual residual: a node with more, and with more than the usual terms, has met a peak
_MOST_CELLS = 600  # a sheet has no end of them, and the audit follows it instead


class PeakSearch:
    """The search in one relation. It is false if that has no term which could hide a peak."""

    def __init__(self, statement: Statement, relation: Relation) -> None:
        """Compiles the relation's terms, and the check by interval arithmetic for what they hide between nodes.
        Their inputs are the coordinates, and the fields and derivatives that the relation reads.
        """
        self._relation = relation
        self._inputs = [*map(symbol, statement.domain), *(jet.symbol for jet in jet_variables(relation.residual))]
        # The audit alone watches integrals, and surfaces whose rows need more than their coordinates.
        is_local = len(relation.free) in _NODES and not nonlocal_terms(relation.residual)
        is_local &= not has_sides(statement, relation.surface)
        self._check = ResolutionCheck(statement, [relation.residual] * is_local, self._inputs)
        self._terms = Kernel(statement, Add.make_args(relation.residual) if self._check else (), self._inputs)

    def __bool__(self) -> bool:
        return bool(self._check)

    def boxes(self, statement: Statement, fields: Mapping[str, Field], tick: Callable[[], None]) -> Floats:
        """Cells of a window that hold a peak, as (cells, coordinates, ends).

        They are the smallest in which the nodes still missed one, and those around the nodes that met one.

        `statement` is the problem over one stretch of time, and `fields` its present fit. `tick` checks the
        deadline. The cells are then given collocation points of their own.
        """
        free = self._relation.free
        place = domain_of(statement).place(self._relation)
        steps = np.linspace(0, 1, _NODES[len(free)])
        found: list[Floats] = []
        spike = None  # a residual above this has met a peak; it is set by the first cells, which cover everything

        def note(lower: Floats, upper: Floats) -> Flags:
            """Adds those of some cells that meet the relation's place to what is found, and says which they are."""
            boxes = np.tile(np.array([*statement.domain.values()], dtype=float), (len(lower), 1, 1))
            boxes[:, [*map(statement.coordinates.index, free)]] = np.stack([lower, upper], 2)
            meets = np.ones(len(boxes), dtype=bool)
            if len(boxes) and not place.is_box:
                meets = np.isin(np.arange(len(boxes)), place.rule(boxes[..., 0], boxes[..., 1], 1).cell)
            found.append(boxes[meets])
            return meets

        def examine(cells: Boxes) -> Flags:
            """Notes the peaks that the cells' nodes meet or may miss, and says which cells to cut for the latter."""
            nonlocal spike
            tick()
            nodes = self._nodes(statement, cells, steps)
            values = [evaluate(statement, item, fields, nodes) for item in self._inputs]
            shape = (len(cells), *[len(steps)] * len(free))
            terms = np.array([np.broadcast_to(term, shape).reshape(len(cells), -1) for term in self._terms(*values)])
            residual = np.nan_to_num(np.abs(terms.sum(0)), posinf=0.0)
            if spike is None:
                spike = max(_SPIKE * np.median(residual), np.nanmedian(np.abs(terms).sum(0)))
            spiked = residual.max(1) > spike
            worst = steps[np.transpose(np.unravel_index(residual.argmax(1), shape[1:]))]
            lower, upper = (cells.lower + cells.widths * (worst + side * steps[1]) for side in (-1, 1))
            note(lower[spiked], upper[spiked])
            gaps = self._check.hidden(values, dict.fromkeys(range(1, len(shape)), steps))
            hides = np.asarray(gaps.reshape(len(cells), -1).any(axis=1))
            hides[hides] = note(cells.lower[hides], cells.upper[hides])
            return hides

        edges = [np.linspace(*statement.domain[name], _FIRST_CELLS[len(free)] + 1) for name in free]
        bisect(Boxes.between(edges), examine, most=_MOST_CELLS)
        return _innermost(np.unique(np.concatenate(found), axis=0))

    def _nodes(self, statement: Statement, cells: Boxes, steps: Floats) -> dict[str, Floats]:
        """The points at those shares of each cell, with a first axis for the cells and one for each free coordinate."""
        relation = self._relation
        points = {name: np.array(relation.fixed.get(name, sum(ends) / 2)) for name, ends in statement.domain.items()}
        for axis, shares in enumerate(np.ix_(*[steps] * len(relation.free))):
            lower, width = (part[:, axis].reshape(-1, *[1] * shares.ndim) for part in (cells.lower, cells.widths))
            points[relation.free[axis]] = lower + width * shares
        return points


def _innermost(boxes: Floats) -> Floats:
    """Those of the boxes that hold no other."""
    holds = ((boxes[:, None, :, 0] <= boxes[:, :, 0]) & (boxes[:, None, :, 1] >= boxes[:, :, 1])).all(2)
    return boxes[holds.sum(1) == 1]
