"""The error of a pass on a uniformly refined grid, from the order at which the differences of three passes fall.

At a shock the mean absolute error falls like the cells' width, and at a contact more slowly, whatever the scheme's own
order. The estimate is Roache's grid convergence index (Verification and Validation in Computational Science and
Engineering, Hermosa, 1998, chapter 5).

A pass is one solve on one grid. Its refinement is how many times finer it is than the first. A change is the relative
difference between the fields of two successive passes.
"""

import math
from collections.abc import Mapping, Sequence

from pdsl.fields.base import Field
from pdsl.language.statement import Statement
from pdsl.results.measure import differences
from pdsl.results.work import Work
from pdsl.solvers.base import Comparison

_SAFETY = 1.25  # Roache's factor for an order that is observed
_LOWEST_ORDER = 0.25  # changes that fall more slowly are noise
_NOISE = 1e-9  # changes below it are rounding, and show no order
_SAVED = ("refinements", "changes", "previous", "scales", "order", "estimate")


def observed_order(refinements: Sequence[float], changes: Sequence[float], highest: float) -> float:
    """The order p, up to `highest`, if errors are C / refinement^p on three grids with these two changes."""
    from scipy.optimize import brentq  # slow to import

    def excess(order: float) -> float:
        first, second, third = (refinement**-order for refinement in refinements)
        return (second - third) * changes[0] - (first - second) * changes[1]

    if changes[1] < _NOISE or excess(highest) >= 0:
        return highest
    return _LOWEST_ORDER if excess(_LOWEST_ORDER) <= 0 else float(brentq(excess, _LOWEST_ORDER, highest))


def grid_convergence_factor(ratio: float, order: float) -> float:
    """What to multiply the change between two grids by, for the error of the one that is `ratio` times finer."""
    return float(_SAFETY / (ratio**order - 1))


class ObservedOrder:
    """Follows the changes from pass to pass. `order`, `estimate` and `scales` are those of the last."""

    def __init__(self, statement: Statement, highest_order: float) -> None:
        self._statement = statement
        self._highest_order = highest_order
        self.refinements: list[float] = []
        self.changes: list[dict[str, float]] = []
        self.previous: Mapping[str, Field] | None = None
        self.scales: dict[str, float] = {}
        self.order = highest_order
        self.estimate = math.inf

    def forget(self) -> None:
        """Starts again from the next pass."""
        self.refinements = []
        self.changes = []
        self.previous = None
        self.estimate = math.inf

    def compare(self, fields: Mapping[str, Field], refinement: float, margin: float) -> Comparison | None:
        """Takes note of a pass, and says how to estimate its error. None before the third.

        `margin` is a relative error of this pass that does not fall with the cells' width.
        """
        earlier, self.previous = self.previous, fields
        self.refinements = [*self.refinements, refinement]
        last, self.scales = differences(self._statement, fields, earlier or fields)
        if earlier:
            self.changes = [*self.changes, last]
        if earlier is None or len(self.changes) < 2:
            return None
        before = self.changes[-2]
        three = self.refinements[-3:]
        orders = {name: observed_order(three, (before[name], last[name]), self._highest_order) for name in last}
        ratio = three[2] / three[1]
        # Two passes may agree by chance, so a change is never believed to have fallen faster than at second order.
        believed = {name: max(last[name], before[name] / max(ratio, three[1] / three[0]) ** 2) for name in last}
        errors = {name: grid_convergence_factor(ratio, orders[name]) * believed[name] for name in last}
        worst = max(errors, key=lambda name: errors[name])
        self.order = orders[worst]
        factor = grid_convergence_factor(ratio, self.order)
        margin += max(errors[worst] - factor * max(last.values()), 0.0)
        self.estimate = factor * max(last.values()) + margin
        how = f"solutions on two coarser grids, whose differences fall at order {self.order:.2g}"
        return Comparison(earlier, how, factor, margin)

    def saved(self) -> Work:
        """All that it has noted, as plain data that later passes do not change."""
        return {name: getattr(self, name) for name in _SAVED}

    def restore(self, saved: Work) -> None:
        for name in _SAVED:
            setattr(self, name, saved[name])
