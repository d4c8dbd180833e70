"""Narrow peaks in terms that depend on the solution, which may pass between the nodes of a cell or of a step."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.features import narrow_terms
from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME, Statement, Table
from pdsl.language.symbols import If, Lookup, Slot, nonlocal_terms, slots, symbol
from pdsl.numerics.polynomials import Nodes, basis

_ZOOM = np.linspace(-1, 1, 33)
_ZOOMS = 5
_SLIGHT = 1e-3  # of a term's value
_APART = 1e-6  # of the gap between two nodes
_STEPS = (If, sympy.tanh, sympy.erf, sympy.erfc, sympy.atan)


class HiddenPeaks:
    """Looks along the one coordinate of an ODE, or else along time. `slots` are those that the suspect terms read."""

    def __init__(self, statement: Statement) -> None:
        self._alone = len(statement.domain) == 1
        along = statement.coordinates[0] if self._alone else TIME
        others = [symbol(name) for name in statement.domain if name != along]

        def suspect(term: Expr) -> bool:
            read = slots(term)
            plain = self._alone or (len(read) == 1 and not read[0].derivative and not term.has(*others))
            return bool(read) and plain and not any(slot.at for slot in read)

        residuals = sympy.Tuple(*(item.residual for item in statement.equations if not nonlocal_terms(item.residual)))
        shapes = [pair for pair in dict.fromkeys(narrow_terms(residuals)) if suspect(pair[0])]
        tables = [term for term in sorted(residuals.atoms(Lookup), key=str) if suspect(term) and term.args[1] == 0]
        levels = [term.args[0] for term in sorted(residuals.atoms(*_STEPS), key=str) if self._alone]
        levels = [*filter(suspect, dict.fromkeys(levels))]
        self.slots = slots(sympy.Tuple(*(term for term, _ in shapes), *tables, *levels))
        inputs = [symbol(along), *(slot.symbol for slot in self.slots)]
        self._shapes = [Kernel(statement, pair, inputs) for pair in shapes]
        self._tables = [(Kernel(statement, [t, t.args[2]], inputs), statement.tables[int(t.args[0])]) for t in tables]
        self._levels = Kernel(statement, levels, inputs) if len(levels) > 1 else None

    def rows(self, nodes: Nodes, places: Floats, values: Mapping[Slot, Floats]) -> NDArray[np.bool_]:
        """Those in which a term goes far beyond what the nodes see of it.

        Arrays are (rows, nodes). A row is a cell of an ODE, or else a site in space, and then all sites look together.
        """
        inputs = np.array(np.broadcast_arrays(places, *(values[slot] for slot in self.slots)))
        found = _two_in_a_gap(self._levels, nodes, inputs) if self._levels else np.zeros(inputs.shape[1], bool)
        looks = [(kernel(*inputs)[0], _at_the_nearest(kernel, nodes, inputs)) for kernel in self._shapes]
        looks += [_at_the_knots(table, *kernel(*inputs)) for kernel, table in self._tables]
        for seen, peaks in looks:
            low, high = (end(seen, axis=1 if self._alone else None, keepdims=True) for end in (np.min, np.max))
            found |= (np.maximum(peaks - high, low - peaks) > high - low + _SLIGHT * np.abs(peaks)).any(1)
        return found


@lru_cache(maxsize=8)
def hidden_peaks(statement: Statement) -> HiddenPeaks | None:
    """None if no term is suspect, as in most problems."""
    peaks = HiddenPeaks(statement)
    return peaks if peaks.slots else None


def _between(nodes: Nodes, inputs: Floats, within: Floats) -> Floats:
    return np.einsum("cpn,icn->icp", basis(nodes, within), inputs)


def _at_the_nearest(kernel: Kernel, nodes: Nodes, inputs: Floats) -> Floats:
    """The kernel's first output where its second is least in each row, as a column."""
    best, rows = np.zeros((inputs.shape[1], 1)), np.arange(inputs.shape[1])[:, None]
    for reach in 16.0 ** -np.arange(_ZOOMS):
        within = np.clip(best + reach * _ZOOM, -1, 1)
        term, distance = kernel(*_between(nodes, inputs, within))
        nearest = np.nan_to_num(distance, nan=np.inf).argmin(1)[:, None]
        best = within[rows, nearest]
        if (np.abs(best) == 1).all() and reach < 1:
            break
    return term[rows, nearest]


def _at_the_knots(table: Table, seen: Floats, arguments: Floats) -> tuple[Floats, Floats]:
    """A table's values at the nodes, and at the knots that its argument passes."""
    passed = (arguments.min(1)[:, None] < np.array(table.points)) & (np.array(table.points) < arguments.max(1)[:, None])
    return seen, np.where(passed, table.values, seen[:, :1])


def _two_in_a_gap(levels: Kernel, nodes: Nodes, inputs: Floats) -> NDArray[np.bool_]:
    """Two steps in a term, one after the other between the same two nodes, may be the sides of a peak."""
    within = np.tile(np.union1d(nodes, (-1, 1)), (inputs.shape[1], 1))
    values = np.array(levels(*_between(nodes, inputs, within)))
    before, after = values[..., :-1], values[..., 1:]
    crossed, places = before * after < 0, before / (before - after)
    return (np.where(crossed, places, 0).max(0) - np.where(crossed, places, 1).min(0) > _APART).any(1)
