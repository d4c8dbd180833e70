"""Multifrontal LU of a matrix with a symmetric pattern, in which many unknowns share their neighbours.

See I. S. Duff and J. K. Reid, ACM Trans. Math. Softw. 9 (1983). The matrices of elements of high order are such, and
nearly all the work is then in dense products. Eliminating the interior of each element first is static condensation.

A supervariable is a set of unknowns whose rows have the same pattern. A front is a dense matrix over some `pivots`,
which are eliminated together, and the `rest`, which are the later unknowns that those touch. Its Schur complement on
the rest goes to its parent. A front whose pivots are unstable goes to its parent whole, which delays them.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from pdsl.numerics.threads import threads_of_a_call

Array = Any
Index = NDArray[np.intp]

# The cost of a front, in multiplications within a dense product, as measured:
_CALL_COST = 1.5e6  # of the calls that it takes, however small it is,
_ENTRY_COST = 60  # of moving one entry of its Schur complement,
_FACTOR_COST = 400  # and of reading one entry of its factors in some solves.
_MOST_GROWTH = 1e6  # of a Schur complement's diagonal, from a scaled one of 1: one refinement mends the digits lost
_ADDED_AT_ONCE = 2**16  # entries of a Schur complement, whose indices then stay in the cache
_ROWS_AT_ONCE = 1024  # whose patterns are summed, for the same reason


class _Node(NamedTuple):
    """A front of the assembly tree. Its pivots are the positions from `start` to `stop` in the order of elimination."""

    start: int
    stop: int
    rest: Index
    children: int  # how many fronts hand it their Schur complements. They are the last ones that are still waiting.


class _Entries(NamedTuple):
    """The entries that a front takes from some rows: their `positions` in the matrix, and flat `places` in the rows."""

    positions: Index
    places: Index


class _Eliminated(NamedTuple):
    """The factors of a front [[A, B], [C, D]]: what applies the `inverse` of A, `beside` = A⁻¹B, and `below` = C."""

    pivots: Index | slice
    rest: Index
    inverse: Callable[[Array], Array]
    beside: Array
    below: Array | None  # None if the matrix is symmetric


class AssemblyTree:
    """The symbolic factorisation of some rows and columns of a pattern. It serves every matrix with that pattern."""

    def __init__(self, pattern: sparse.csr_array, unknowns: Index) -> None:
        """Orders the `unknowns` by minimum degree, and groups them into fronts. The diagonal must be stored."""
        self._pattern = pattern.indices, pattern.indptr
        groups, graph = _supervariables(pattern, unknowns)
        ranks, filled = minimum_degree(graph)
        groups = ranks[groups]
        sizes = np.bincount(groups)
        tops, parents = _amalgamated(filled, sizes)
        fronts = _postorder(parents)
        place = np.zeros(len(sizes), np.intp)
        place[fronts] = np.arange(len(fronts))
        sequence = np.lexsort((groups, place[tops[groups]]))
        self.order = unknowns[sequence]  # of elimination
        firsts = np.empty(len(sizes), np.intp)
        firsts[groups[sequence][::-1]] = np.arange(len(sequence))[::-1]
        ends = np.cumsum(np.bincount(place[tops], sizes)).astype(int).tolist()
        counts = np.bincount([parent + 1 for parent in parents.values()], minlength=len(sizes) + 1)[1:]
        self._nodes = []
        for front, start, stop in zip(fronts, [0, *ends], ends):
            later = filled.indices[filled.indptr[front] + 1 : filled.indptr[front + 1]]
            self._nodes.append(_Node(start, stop, index_ranges(firsts[later], sizes[later]), int(counts[front])))
        shapes = np.array([(node.stop - node.start, len(node.rest)) for node in self._nodes], float)
        self._pivots, self._rest = shapes.T

    def entries(self, is_symmetric: bool) -> float:
        """The most numbers that a factorisation holds: its factors, and the largest front with its complement."""
        factors = self._pivots @ (self._pivots + self._rest * (1 if is_symmetric else 2))
        return float(factors + 3 * np.max(self._pivots + self._rest) ** 2)

    @property
    def multiplications(self) -> float:
        return float(front_multiplications(self._pivots, self._rest).sum())

    def factor(
        self, matrix: sparse.csr_array, units: Array, is_symmetric: bool, tick: Callable[[], None], rough: bool = False
    ) -> Callable[[Array], Array]:
        """Returns the solver for one right-hand side, or for columns of them. Other unknowns come out zero.

        Dividing the rows and the columns by `units` must make the pivots about one. `tick` is called for each front,
        and may raise to stop the work. A `rough` solver multiplies by the inverses of the pivots' blocks, which is
        quicker and may keep fewer digits. Raises LinAlgError if the matrix is singular.
        """
        scales = 1 / units[self.order]
        elimination = _Elimination(matrix.data, scales, rough)
        in_columns = [None] * len(self._nodes) if is_symmetric else self._in_columns
        for node, rows, columns in zip(self._nodes, self._in_rows, in_columns):
            tick()
            with threads_of_a_call(front_multiplications(node.stop - node.start, len(node.rest))):
                elimination.advance(node, rows, columns)
        fronts = elimination.fronts
        order = self.order
        dtype = matrix.dtype

        def solve(right: Array) -> Array:
            """Scales and reorders, substitutes, and undoes both."""
            by_row = scales.reshape(-1, *[1] * (right.ndim - 1))
            result = np.zeros(right.shape, dtype)
            result[order] = by_row * _substituted(fronts, (right.take(order, 0) * by_row).astype(dtype, copy=False))
            return result

        return solve

    @cached_property
    def _in_rows(self) -> list[_Entries]:
        """For each front, the entries in the rows of its pivots."""
        return self._entries_of(self._positions())

    @cached_property
    def _in_columns(self) -> list[_Entries]:
        """The same for their columns, as the rows of the transpose."""
        return self._entries_of(sparse.csr_array(self._positions().T))

    def _positions(self) -> sparse.csr_array:
        """The pattern, with the position of each entry as its value."""
        indices, starts = self._pattern
        return sparse.csr_array((np.arange(len(indices), dtype=starts.dtype), indices, starts), (len(starts) - 1,) * 2)

    def _entries_of(self, positions: sparse.csr_array) -> list[_Entries]:
        """For each front, the entries that lie in the rows of its pivots and in any of its columns."""
        rows = positions[self.order]
        slots = np.full(rows.shape[1], -1, rows.indptr.dtype)  # each unknown's place in the present front
        found = []
        for node in self._nodes:
            unknowns = np.concatenate([self.order[node.start : node.stop], self.order[node.rest]])
            slots[unknowns] = np.arange(len(unknowns))
            starts = rows.indptr[node.start : node.stop + 1]
            places = slots.take(rows.indices[starts[0] : starts[-1]])
            is_inside = places >= 0
            places += np.repeat(np.arange(len(starts) - 1, dtype=places.dtype) * len(unknowns), np.diff(starts))
            found.append(_Entries(rows.data[starts[0] : starts[-1]][is_inside], places[is_inside]))
            slots[unknowns] = -1
        return found


class _Elimination:
    """Assembles and eliminates one front after another, and collects their factors in `fronts`."""

    def __init__(self, entries: Array, scales: Array, rough: bool) -> None:
        """Takes the matrix's entries, and the `scales` of the unknowns in the order of elimination."""
        self._entries = entries
        self._scales = scales
        self._rough = rough
        self._slots = np.zeros(len(scales), np.intp)  # each unknown's place in the present front
        self._waiting: list[tuple[Index, int, Array]] = []  # unknowns, how many of them are delayed, and their matrix
        self._getrf, self._getrs, self._getri = linalg.get_lapack_funcs(("getrf", "getrs", "getri"), (entries,))
        self.fronts: list[_Eliminated] = []

    def advance(self, node: _Node, rows: _Entries, columns: _Entries | None) -> None:
        """Eliminates the pivots of the next front, with any that its children have delayed, or delays them all.

        A symmetric matrix has no `columns` of its own.
        """
        children = [self._waiting.pop() for _ in range(node.children)]
        delayed = [unknowns[:count] for unknowns, count, _ in children if count]
        unknowns = np.concatenate([*delayed, np.arange(node.start, node.stop), node.rest])
        count = len(unknowns) - len(node.rest)
        front = self._own_entries(node, unknowns, rows, columns)
        self._add_children(front, unknowns, children)
        inverse = self._inverse(front[:count, :count])
        pivots = unknowns[:count] if delayed else slice(node.start, node.stop)
        if not len(node.rest):
            if inverse is None:
                raise np.linalg.LinAlgError("singular matrix")
            self.fronts.append(_Eliminated(pivots, node.rest, inverse, front[:count, count:].copy(), None))
            return
        if inverse:
            with np.errstate(all="ignore"):
                beside = inverse(front[:count, count:])
                update = front[count:, :count] @ beside
        if not (inverse and np.abs(update.diagonal()).max() < _MOST_GROWTH):
            self._waiting.append((unknowns, count, front))
            return
        below = None if columns is None else front[count:, :count].copy()
        self.fronts.append(_Eliminated(pivots, node.rest, inverse, beside, below))
        self._waiting.append((node.rest, 0, np.subtract(front[count:, count:], update, out=update)))

    def _inverse(self, block: Array) -> Callable[[Array], Array] | None:
        """What solves with a block of pivots, or None if that is singular."""
        lu, swaps, singular = self._getrf(block)
        if singular:
            return None
        if self._rough:
            return partial(np.matmul, self._getri(lu, swaps, overwrite_lu=True)[0])
        getrs = self._getrs
        return lambda right: getrs(lu, swaps, right)[0]

    def _own_entries(self, node: _Node, unknowns: Index, rows: _Entries, columns: _Entries | None) -> Array:
        """The front over these unknowns, with the matrix's scaled entries in the rows and columns of a node's pivots.

        Delayed unknowns come first, and have brought their entries with them.
        """
        own = node.stop - node.start
        first = len(unknowns) - own - len(node.rest)
        scales = self._scales[node.start : node.stop, None] * self._scales[unknowns[first:]]

        def dense(entries: _Entries) -> Array:
            block = np.zeros(scales.shape, self._entries.dtype)
            block.ravel()[entries.places] = self._entries.take(entries.positions)
            return np.multiply(block, scales, out=block)

        front = np.zeros((len(unknowns),) * 2, self._entries.dtype)
        front[first : first + own, first:] = top = dense(rows)
        front[first + own :, first : first + own] = (top if columns is None else dense(columns))[:, own:].T
        return front

    def _add_children(self, front: Array, unknowns: Index, children: list[tuple[Index, int, Array]]) -> None:
        """Adds the matrices that the children have left to the front over these unknowns."""
        self._slots[unknowns] = np.arange(len(unknowns))
        for child_unknowns, _, block in children:
            places = self._slots[child_unknowns]
            height = max(_ADDED_AT_ONCE // len(places), 1)
            for top in range(0, len(places), height):
                flat = places[top : top + height, None] * len(unknowns) + places
                np.add.at(front.ravel(), flat.ravel(), block[top : top + height].ravel())


def _substituted(fronts: list[_Eliminated], values: Array) -> Array:
    """Forward and back substitution, which overwrites the right-hand sides with the solutions."""
    for pivots, rest, inverse, beside, below in fronts:
        right = values[pivots]
        solved = inverse(right)
        values[rest] = values.take(rest, 0) - (beside.T @ right if below is None else below @ solved)
        values[pivots] = solved
    for front in reversed(fronts):
        values[front.pivots] -= front.beside @ values.take(front.rest, 0)
    return values


def _supervariables(pattern: sparse.csr_array, unknowns: Index) -> tuple[Index, sparse.csc_array]:
    """The number of each unknown's supervariable, and the graph of those. Rows are told apart by random sums."""
    tags = np.random.default_rng(0).integers(2**63, size=pattern.shape[1], dtype=np.uint64)
    parts = (pattern[unknowns[start : start + _ROWS_AT_ONCE]] for start in range(0, len(unknowns), _ROWS_AT_ONCE))
    sums = np.concatenate([np.add.reduceat(tags.take(part.indices), part.indptr[:-1]) for part in parts])
    _, firsts, groups = np.unique(sums, return_index=True, return_inverse=True)
    graph = sparse.csc_array(pattern[unknowns[firsts]][:, unknowns[firsts]])
    return groups, sparse.csc_array((np.ones(graph.nnz), graph.indices, graph.indptr), graph.shape)


def minimum_degree(graph: sparse.csc_array) -> tuple[Index, sparse.csc_array]:
    """Each node's rank in the order of elimination, and the pattern of the Cholesky factor in that order.

    Both come from SuperLU's factors of the graph's Laplacian. It is an M-matrix, so no entry of them cancels.
    """
    laplacian = sparse.csc_array(sparse.diags_array(np.diff(graph.indptr) + 1e-6) - graph)
    options = {"SymmetricMode": True}
    factors = splu(laplacian, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0, relax=1, options=options)
    filled = factors.L
    filled.sort_indices()
    return factors.perm_c.astype(np.intp), filled


def front_multiplications(pivots: Array, rest: Array) -> Array:
    """In the elimination of a front with so many pivots and other unknowns."""
    return pivots * (pivots * (pivots / 3 + rest) + rest * rest)


def front_cost(pivots: int, rest: int) -> float:
    """All the work that such a front takes, in multiplications. It decides whether two are joined."""
    factors = pivots * (pivots + rest)
    return float(_CALL_COST + front_multiplications(pivots, rest) + _ENTRY_COST * rest * rest + _FACTOR_COST * factors)


def _amalgamated(filled: sparse.csc_array, sizes: Index) -> tuple[Index, dict[int, int]]:
    """For each supervariable the last one of its front, which names it, and each front's parent, or -1 at a root.

    A front joins its parent if one larger front costs less than the two.
    """
    starts = filled.indptr[:-1]
    rests = (np.add.reduceat(sizes[filled.indices], starts) - sizes).tolist()
    above = np.where(np.diff(filled.indptr) > 1, filled.indices.take(starts + 1, mode="clip"), -1).tolist()
    pivots = sizes.tolist()
    tops = list(range(len(sizes)))
    for node, parent in enumerate(above):
        if parent >= 0:
            apart = front_cost(pivots[node], rests[node]) + front_cost(pivots[parent], rests[parent])
            if front_cost(pivots[node] + pivots[parent], rests[parent]) <= apart:
                pivots[parent] += pivots[node]
                tops[node] = parent
    for node in reversed(range(len(tops))):
        tops[node] = tops[tops[node]]
    parents = {node: -1 if above[node] < 0 else tops[above[node]] for node, top in enumerate(tops) if top == node}
    return np.array(tops), parents


def _postorder(parents: dict[int, int]) -> list[int]:
    """The fronts in an order in which each directly follows its descendants."""
    children: dict[int, list[int]] = {}
    for node, parent in parents.items():
        children.setdefault(parent, []).append(node)
    pending = children[-1]
    order = []
    while pending:
        order.append(pending.pop())
        pending += children.get(order[-1], [])
    return order[::-1]


def index_ranges(starts: Index, lengths: Index) -> Index:
    """The runs of whole numbers with these starts and lengths, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
