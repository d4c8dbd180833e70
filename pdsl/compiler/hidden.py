"""Narrow peaks in terms that depend on the solution of an ODE, which may pass between the nodes of a cell or step."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pdsl.compiler.features import narrow_terms
from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import Lookup, Slot, nonlocal_terms, slots, symbol
from pdsl.numerics.polynomials import Nodes, basis

_ZOOM = np.linspace(-1, 1, 33)
_ZOOMS = 5
_SLIGHT = 1e-3  # of a term's value


class HiddenPeaks:
    """`slots` are those that the suspect terms read. There are none in most problems."""

    def __init__(self, statement: Statement) -> None:
        residuals = [item.residual for item in statement.equations if not nonlocal_terms(item.residual)]
        pairs = [pair for residual in residuals for pair in narrow_terms(residual)]
        pairs += [(term, term.args[2]) for residual in residuals for term in sorted(residual.atoms(Lookup), key=str)]
        pairs = [pair for pair in dict.fromkeys(pairs) if slots(pair[0]) and not any(s.at for s in slots(pair[0]))]
        pairs = [(term, other) for term, other in pairs if not isinstance(term, Lookup) or term.args[1] == 0]
        self.slots = list(dict.fromkeys(slot for term, _ in pairs for slot in slots(term)))
        inputs = [*map(symbol, statement.domain), *(slot.symbol for slot in self.slots)]
        self._terms = [
            (
                Kernel(statement, pair, inputs),
                statement.tables[int(pair[0].args[0])] if isinstance(pair[0], Lookup) else None,
            )
            for pair in pairs
        ]

    def cells(self, nodes: Nodes, places: Floats, values: Mapping[Slot, Floats]) -> NDArray[np.bool_]:
        """Those in which a term goes far beyond what their nodes see of it. Arrays are (cells, nodes)."""
        inputs = np.array([places, *(values[slot] for slot in self.slots)])
        found = np.zeros(len(places), bool)
        for kernel, table in self._terms:
            seen, other = kernel(*inputs)
            if table:
                points, heights = np.array(table.points), np.array(table.values)
                passed = (other.min(1)[:, None] < points) & (points < other.max(1)[:, None])
                peaks = np.where(passed, heights, seen[:, :1])
            else:
                peaks = _at_the_nearest(kernel, nodes, inputs)
            low, high = seen.min(1)[:, None], seen.max(1)[:, None]
            found |= (np.maximum(peaks - high, low - peaks) > high - low + _SLIGHT * np.abs(peaks)).any(1)
        return found


@lru_cache(maxsize=8)
def hidden_peaks(statement: Statement) -> HiddenPeaks | None:
    peaks = HiddenPeaks(statement) if len(statement.domain) == 1 else None
    return peaks if peaks and peaks.slots else None


def _at_the_nearest(kernel: Kernel, nodes: Nodes, inputs: Floats) -> Floats:
    """The kernel's first output where its second is least in each cell, as a column."""
    best, rows = np.zeros((inputs.shape[1], 1)), np.arange(inputs.shape[1])[:, None]
    for reach in 16.0 ** -np.arange(_ZOOMS):
        within = np.clip(best + reach * _ZOOM, -1, 1)
        term, distance = kernel(*np.einsum("cpn,icn->icp", basis(nodes, within), inputs))
        nearest = np.nan_to_num(distance, nan=np.inf).argmin(1)[:, None]
        best = within[rows, nearest]
        if (np.abs(best) == 1).all() and reach < 1:
            break
    return term[rows, nearest]
