"""Multifrontal LU by nested dissection, whose size is known beforehand and which can be stopped at any point.

The unknowns are split into a tree of parts. A front is a dense matrix with a row for each unknown of a part that is
still open, and a column for each equation that involves them. An equation whose unknowns all lie in the part is
eliminated there, with partial pivoting among those unknowns, so that pivoting never adds fill. This is the row merge
scheme of George and Ng (SIAM J. Sci. Stat. Comput. 8, 1987), applied to the transpose.

An equation or an unknown is open until it is eliminated. The border is the unknowns that lie in no part. A panel is a
block of equations that are eliminated together. To tick is to call the caller's `Tick`, which may raise to stop the
work, as at a deadline.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from pdsl.numerics.linear import reciprocals
from pdsl.numerics.threads import threads_of_a_call

Array = Any
Index = NDArray[np.intp]
Parts = Index | tuple["Parts", ...]  # the unknowns of a leaf, or smaller parts
Tick = Callable[[], None]  # called between pieces of work; it may raise

_PANEL = 128  # equations eliminated at once: enough for fast matrix products, and few enough to tick often
_FRONT_COPIES = 3  # that are alive during an elimination
_TICK_ENTRIES = 4e6  # of fronts, that are worked on between two ticks: some hundredths of a second
_SORTING = 5  # entries of a front that cost as much as sorting one index


@dataclass(frozen=True)
class _Front:
    """One node of the elimination tree: a dense matrix with `height` rows of unknowns and a column for each equation.

    The first `complete` of its `equations` are eliminated here.
    """

    equations: Index
    complete: int
    height: int
    unknowns: Index  # of a leaf
    entries: Index  # a leaf's stored values
    places: Index  # of those values in the flattened front
    children: tuple[tuple["_Front", Index], ...]  # each with the columns that its open equations take


class _Panel(NamedTuple):
    """Some eliminated equations. `factors` holds L and U of their pivots, with L going on `below` and U `beside`."""

    pivots: Index
    open_unknowns: Index
    equations: Index
    open_equations: Index
    factors: Array
    below: Array
    beside: Array


class _Meter:
    """Ticks at even amounts of work, however small the fronts are."""

    def __init__(self, tick: Tick) -> None:
        self._tick = tick
        self._entries = 0

    def count(self, entries: int) -> None:
        """Notes work on so many entries, and ticks if enough has been done since the last time."""
        self._entries += entries
        if self._entries > _TICK_ENTRIES:
            self._entries = 0
            self._tick()


class Dissection:
    """The symbolic factorisation of a square pattern that is sorted by column: its tree of fronts.

    `entries` is the most numbers that factoring holds. Unknowns in no part form a border: they may enter any equation.
    They are eliminated last, as are `last_equations`.
    """

    def __init__(self, rows: Index, columns: Index, size: int, parts: Parts, last_equations: Index, tick: Tick) -> None:
        """Builds the tree of fronts for the entries at `rows` and `columns` of a matrix of this `size`.

        `parts` is the nested dissection: nested tuples whose leaves are arrays of unknowns. `last_equations` are the
        rows to keep open until the root.
        """
        self._rows = rows
        self._columns = columns
        self._size = size
        self._meter = _Meter(tick)
        self._starts = np.searchsorted(columns, np.arange(size + 1))
        self._border = np.setdiff1d(np.arange(size), np.concatenate(list(_leaves(parts))), assume_unique=True)
        self._border_entries, self._border_rows = self._entries_of(self._border)
        self._counts = np.bincount(rows, minlength=size) - np.bincount(rows[self._border_entries], minlength=size)
        self._counts[last_equations] += 1  # so that no part ever holds all of their entries
        self._open = np.ones(size, bool)
        self._stored = self._largest = 0
        self._root, _ = self._front(parts, is_root=True)
        self.entries = self._stored + _FRONT_COPIES * self._largest + 2 * len(self._border) * size

    def _entries_of(self, unknowns: Index) -> tuple[Index, Index]:
        """The indices of the entries in these unknowns' columns, and for each its column's place in `unknowns`."""
        counts = self._starts[unknowns + 1] - self._starts[unknowns]
        positions = np.repeat(np.arange(len(unknowns)), counts)
        return np.arange(len(positions)) + (self._starts[unknowns + 1] - np.cumsum(counts))[positions], positions

    def _front(self, part: Parts, is_root: bool = False) -> tuple[_Front, Array]:
        """The front of a part, made after its children's, and how many entries of each open equation lie in the part.

        An equation is complete, and is eliminated here, once all of its entries lie in the part.
        """
        found = [self._front(child) for child in part] if isinstance(part, tuple) else []
        unknowns = np.empty(0, np.intp) if isinstance(part, tuple) else part
        entries, positions = self._entries_of(unknowns)
        listed = [self._rows[entries], *(child.equations[child.complete :] for child, _ in found)]
        self._meter.count(_SORTING * sum(map(len, listed)))
        equations = np.flatnonzero(self._open) if is_root else np.unique(np.concatenate(listed))
        sorted_columns = [np.searchsorted(equations, some) for some in listed]
        counts = np.bincount(sorted_columns[0], minlength=len(equations))
        for columns, (_, child_counts) in zip(sorted_columns[1:], found):
            counts[columns] += child_counts
        is_complete = (counts == self._counts[equations]) | is_root
        self._open[equations[is_complete]] = False
        order = np.argsort(~is_complete, kind="stable")
        ranks = np.argsort(order)
        complete = int(is_complete.sum())
        height = len(unknowns) + sum(child.height - child.complete for child, _ in found) + is_root * len(self._border)
        if height < complete:
            raise np.linalg.LinAlgError("some equations share fewer unknowns than they number")
        self._stored += complete * (height + len(equations) - complete)
        self._largest = max(self._largest, height * len(equations))
        places = positions * len(equations) + ranks[sorted_columns[0]]
        children = tuple((child, ranks[columns]) for (child, _), columns in zip(found, sorted_columns[1:]))
        return _Front(equations[order], complete, height, unknowns, entries, places, children), counts[~is_complete]

    def factor(self, values: Array, tick: Tick) -> Callable[[Array], Array]:
        """Factorises the matrix with these stored values, and returns a solver for one vector.

        Raises LinAlgError if the matrix is singular.
        """
        row_scales, column_scales = self._equilibration(np.abs(values))
        values = values * row_scales[self._rows] * column_scales[self._columns]
        border = np.zeros((len(self._border), self._size), values.dtype)
        border[self._border_rows, self._rows[self._border_entries]] = values[self._border_entries]
        factors = _Factors(values, self._root, self._border, border, tick)
        return lambda right: factors.solve(right * row_scales) * column_scales

    def _equilibration(self, sizes: Array) -> tuple[Array, Array]:
        """Scales that make the rows' sums one, and then the columns', so that pivots compare across units."""
        row_scales = reciprocals(np.bincount(self._rows, sizes, self._size))
        return row_scales, reciprocals(np.bincount(self._columns, sizes * row_scales[self._rows], self._size))


class _Factors:
    """The numerical factorisation of one matrix, as a list of panels in the order of their elimination."""

    def __init__(self, values: Array, root: _Front, border_unknowns: Index, border: Array, tick: Tick) -> None:
        """Factorises at once. `border` holds the matrix's columns for `border_unknowns`, as (border, equations).

        `values` are the matrix's stored entries, and `root` is the top of the tree of fronts.
        """
        self._values = values
        self._root = root
        self._meter = _Meter(tick)
        self._border_unknowns = border_unknowns
        self._border = border
        (self._getrf,) = linalg.get_lapack_funcs(("getrf",), (values,))
        self._trsm, self._trsv, self._gemm = linalg.get_blas_funcs(("trsm", "trsv", "gemm"), (values,))
        self._panels: list[_Panel] = []
        self._eliminate(root)
        del self._values, self._border

    def _eliminate(self, front: _Front) -> tuple[Array, Index]:
        """Eliminates a front's complete equations. Returns its Schur complement, and the unknowns of the rows left."""
        matrix, unknowns = self._assembled(front)
        for start in range(0, front.complete, _PANEL):
            self._meter.count(matrix.size)
            count = min(_PANEL, front.complete - start)
            equations = front.equations[start : start + count]
            others = front.equations[start + count :]
            lu, swaps, singular = self._getrf(matrix[:, :count])
            if singular:
                raise np.linalg.LinAlgError("singular matrix")
            order = linalg.lapack.dlaswp(np.arange(len(lu), dtype=float)[:, None], swaps)[:, 0].astype(np.intp)
            factors = np.array(lu[:count], order="F")
            below = np.array(lu[count:])
            beside = matrix[order[:count], count:]
            matrix = matrix[order[count:], count:]
            pivots = unknowns[order[:count]]
            unknowns = unknowns[order[count:]]
            if beside.size:
                beside = self._trsm(1, factors, beside, lower=True, diag=True)
            if matrix.size:
                with threads_of_a_call(matrix.size * count):
                    matrix = self._gemm(-1, beside.T, below.T, 1, matrix.T, overwrite_c=True).T
            panel = _Panel(pivots, unknowns, equations, others, factors, below, beside)
            self._panels.append(self._with_border(panel) if len(self._border) and front is not self._root else panel)
        return matrix, unknowns

    def _assembled(self, front: _Front) -> tuple[Array, Index]:
        """A front's matrix, from its own entries and its children's Schur complements, and the unknowns of its rows."""
        blocks = [(*self._eliminate(child), columns) for child, columns in front.children]
        if front is self._root:
            blocks.append((self._border[:, front.equations], self._border_unknowns, np.arange(len(front.equations))))
        matrix = np.zeros((front.height, len(front.equations)), self._values.dtype)
        matrix.ravel()[front.places] = self._values[front.entries]
        top = len(front.unknowns)
        for block, _, columns in blocks:
            matrix[top : top + len(block), columns] = block
            top += len(block)
        return matrix, np.concatenate([front.unknowns, *(unknowns for _, unknowns, _ in blocks)])

    def _with_border(self, panel: _Panel) -> _Panel:
        """The panel, extended to the border's rows. They are updated like the front's others, but offer no pivot."""
        below = self._trsm(1, panel.factors, self._border[:, panel.equations], side=1)
        self._border[:, panel.open_equations] -= below @ panel.beside
        unknowns = np.concatenate([panel.open_unknowns, self._border_unknowns])
        return panel._replace(open_unknowns=unknowns, below=np.vstack([panel.below, below]))

    def solve(self, right: Array) -> Array:
        """Forward and back substitution through the panels, for one right-hand side, which it overwrites."""
        result = np.empty_like(right)
        halfway = []
        for panel in self._panels:
            halfway.append(self._trsv(panel.factors, right[panel.equations], trans=1))
            right[panel.open_equations] -= halfway[-1] @ panel.beside
        for panel, part in zip(reversed(self._panels), reversed(halfway)):
            rest = part - result[panel.open_unknowns] @ panel.below
            result[panel.pivots] = self._trsv(panel.factors, rest, lower=True, trans=1, diag=True)
        return result


def _leaves(part: Parts) -> Iterator[Index]:
    """The unknowns of each leaf of the tree."""
    if isinstance(part, tuple):
        for child in part:
            yield from _leaves(child)
    else:
        yield part
