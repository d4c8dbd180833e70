"""Multifrontal Cholesky factorisation of a sum of element matrices, which are made one at a time as they are needed.

See J. W. H. Liu, The multifrontal method for sparse matrix solution, SIAM Review 34 (1992).

Each unknown has a stage, and is eliminated in the order of those. Here the unknowns are numbered in that order, and
only lower triangles are read. A front is a dense matrix over its `pivots`, which are eliminated together, and the
`rest`, which are the later unknowns that those touch. Its panel is the columns of the pivots, which become those of the
factor. Its update is the Schur complement on the rest, which goes to its parent.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import blas, lapack

from pdsl.numerics.polynomials import Floats
from pdsl.numerics.supernodal import front_cost, front_multiplications, index_ranges
from pdsl.numerics.threads import threads_of_a_call

Index = NDArray[np.intp]

_ROWS_AT_ONCE = 48  # of a triangle, which is added in strips: so their indices stay in the cache, and little is wasted
_WHOLE = 96  # rows, up to which one strip is quicker


@dataclass(eq=False)
class _Front:
    """A node of the assembly tree. It takes the matrices of some `elements`, and the updates of its `children`."""

    pivots: Index
    rest: Index
    elements: list[int]
    children: list["_Front"] = field(default_factory=list)
    start: int = 0  # of its update, in the workspace

    def adopt(self, child: "_Front") -> None:
        """Takes a front as a child, or absorbs it if one larger front costs less than the two."""
        rest = len(self.rest)
        apart = front_cost(len(child.pivots), len(child.rest)) + front_cost(len(self.pivots), rest)
        if front_cost(len(child.pivots) + len(self.pivots), rest) > apart:
            self.children.append(child)
            return
        self.pivots = np.sort(np.concatenate([child.pivots, self.pivots]))
        self.elements += child.elements
        self.children += child.children


class ElementCholesky:
    """The symbolic factorisation, which tells the cost before `factor` does the work."""

    def __init__(self, elements: Sequence[Index], remainder: sparse.csr_array, stages: Index) -> None:
        """Builds the fronts. `elements` has each one's unknowns, and `remainder` is a sparse matrix to add to theirs.

        An unknown whose stage is negative is left out.
        """
        self._order = np.argsort(stages, kind="stable")[np.count_nonzero(stages < 0) :]
        numbers = np.full(len(stages), -1)
        numbers[self._order] = np.arange(len(self._order))
        self._elements = [_ascending(numbers[unknowns]) for unknowns in elements]
        self._remainder = sparse.csr_array(sparse.triu(remainder[self._order][:, self._order]))
        self._fronts, self._workspace = _laid_out(self._roots(stages[self._order]))
        self._pivots, self._rest = np.array([(len(own.pivots), len(own.rest)) for own in self._fronts], float).T

    def _roots(self, stages: Index) -> list[_Front]:
        """Makes a front for each stage in turn, and returns those that have no parent."""
        elements = defaultdict(list)
        for number, (unknowns, _) in enumerate(self._elements):
            if len(unknowns):
                elements[int(stages[unknowns[0]])].append(number)
        waiting: dict[int, list[_Front]] = defaultdict(list)
        remainder = self._remainder
        distinct, starts = (part.tolist() for part in np.unique(stages, return_index=True))
        for stage, start, stop in zip(distinct, starts, [*starts[1:], len(stages)]):
            children = waiting.pop(stage, [])
            touched = [remainder.indices[remainder.indptr[start] : remainder.indptr[stop]].astype(np.intp)]
            touched += [self._elements[number][0] for number in elements[stage]]
            unknowns = np.sort(np.concatenate([*touched, *(child.rest for child in children), [stop - 1]]))
            is_later = (unknowns[1:] >= stop) & (unknowns[1:] != unknowns[:-1])
            front = _Front(np.arange(start, stop), unknowns[1:][is_later], elements[stage])
            for child in sorted(children, key=lambda child: -len(child.rest)):
                front.adopt(child)
            waiting[int(stages[front.rest[0]]) if len(front.rest) else -1].append(front)
        return waiting[-1]

    @property
    def entries(self) -> float:
        """The numbers that a factorisation holds."""
        return float(self._pivots @ (self._pivots + self._rest) + self._workspace)

    @property
    def multiplications(self) -> float:
        return float(front_multiplications(self._pivots, self._rest).sum() / 2)

    def factor(self, matrix_of: Callable[[int], Floats], tick: Callable[[], None]) -> Callable[[Floats], Floats]:
        """Returns the solver for columns of right-hand sides. The unknowns that are left out come out zero.

        `matrix_of` gives an element's matrix by its number. `tick` is called for each front, and may raise to stop the
        work. Raises LinAlgError unless the sum is positive definite.
        """
        sizes = (self._pivots * (self._pivots + self._rest)).astype(np.intp)
        panels = np.split(np.zeros(sizes.sum()), np.cumsum(sizes)[:-1])  # in one piece, which can have large pages
        workspace = np.zeros(self._workspace)
        slots = np.zeros(len(self._order), np.intp)  # of each unknown, in the present front
        factors = []
        for front, flat in zip(self._fronts, panels):
            tick()
            count = len(front.pivots)
            slots[front.pivots] = np.arange(count)
            slots[front.rest] = count + np.arange(len(front.rest))
            panel = flat.reshape(-1, count)
            if self._remainder.nnz:
                rows, columns, values = self._remainder_in(front)
                panel[slots[rows], columns] = values
            parts = [(slots[unknowns], block) for unknowns, block in self._parts(front, matrix_of, workspace)]
            threads = threads_of_a_call(front_multiplications(count, len(front.rest)) / 2)
            with threads, np.errstate(all="ignore"):  # the upper triangles hold what earlier fronts have left
                _eliminate(panel, _update_of(front, workspace), parts)
            factors.append((front.pivots, front.rest, panel[:count].T, panel[count:]))
        order = self._order

        def solve(right: Floats) -> Floats:
            result = np.zeros(right.shape)
            result[order] = _substituted(factors, right[order])
            return result

        return solve

    def _remainder_in(self, front: _Front) -> tuple[Index, Index, Floats]:
        """The remainder's entries in a front's panel: their unknowns, their columns there, and their values."""
        starts = self._remainder.indptr[front.pivots]
        counts = self._remainder.indptr[front.pivots + 1] - starts
        positions = index_ranges(starts, counts)
        return (
            self._remainder.indices[positions],
            np.repeat(np.arange(len(counts)), counts),
            self._remainder.data[positions],
        )

    def _parts(
        self, front: _Front, matrix_of: Callable[[int], Floats], workspace: Floats
    ) -> Iterator[tuple[Index, Floats]]:
        """The matrices that add up to a front, each with its unknowns in ascending order."""
        for number in front.elements:
            unknowns, places = self._elements[number]
            yield unknowns, matrix_of(number).take(places, axis=0).take(places, axis=1)
        for child in front.children:
            yield child.rest, _update_of(child, workspace)


def _ascending(unknowns: Index) -> tuple[Index, Index]:
    """Those of an element's unknowns that are not negative, in order, and the place of each among all."""
    places = unknowns.argsort()
    places = places[unknowns[places] >= 0]
    return unknowns[places], places


def _laid_out(roots: list[_Front]) -> tuple[list[_Front], int]:
    """The fronts in an order in which each follows its descendants, and the size of a workspace for their updates.

    It sets the `start` of each. Fronts at even and at odd depths have a stack each, so that an update is built beside
    those of its children, and never moved.
    """
    pending = [(root, 0) for root in roots]
    visits = []
    while pending:
        visits.append(pending.pop())
        front, parity = visits[-1]
        pending += [(child, 1 - parity) for child in front.children]
    visits.reverse()
    heights = [0, 0]
    size = 0
    for front, parity in visits:
        front.start = heights[parity]
        heights[parity] += len(front.rest) ** 2
        size = max(size, sum(heights))
        heights[1 - parity] -= sum(len(child.rest) ** 2 for child in front.children)
    for front, parity in visits:
        if parity:  # this stack grows down from the end
            front.start = size - front.start - len(front.rest) ** 2
    return [front for front, _ in visits], size


def _update_of(front: _Front, workspace: Floats) -> Floats:
    size = len(front.rest)
    return workspace[front.start : front.start + size * size].reshape(size, size)


def _eliminate(panel: Floats, update: Floats, parts: Sequence[tuple[Index, Floats]]) -> None:
    """Adds up a front from its parts, each with its places there, and writes the factor's columns and the update.

    LAPACK is given transposes, which it can overwrite in place.
    """
    count = panel.shape[1]
    splits = [int(places.searchsorted(count)) for places, _ in parts]
    for (places, block), split in zip(parts, splits):
        _add_lower(panel, places, block[:, :split])
    pivots = panel[:count].T
    if lapack.dpotrf(pivots, overwrite_a=True, clean=False)[1] or not np.isfinite(pivots[-1, -1]):
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    if len(update):
        blas.dtrsm(1.0, pivots, panel[count:].T, trans_a=True, overwrite_b=True)
        blas.dsyrk(-1.0, panel[count:].T, c=update.T, trans=True, overwrite_c=True)
        for (places, block), split in zip(parts, splits):
            _add_lower(update, places[split:] - count, block[split:, split:])


def _add_lower(target: Floats, places: Index, block: Floats) -> None:
    """Adds the lower triangle of a block, which may lack its last columns, at these places of rows and columns."""
    flat = target.ravel()
    offsets = places[:, None] * target.shape[1]
    height = _ROWS_AT_ONCE if block.shape[1] > _WHOLE else max(len(places), 1)
    for top in range(0, len(places), height):
        strip = block[top : top + height, : top + height]
        np.add.at(flat, (offsets[top : top + height] + places[: strip.shape[1]]).ravel(), strip.ravel())


def _substituted(factors: Sequence[tuple[Index, Index, Floats, Floats]], values: Floats) -> Floats:
    """Forward and back substitution, which overwrites the right-hand sides with the solutions.

    Each front has its pivots, its rest, the transposed triangle of its panel, and the rows below that.
    """
    for pivots, rest, triangle, below in factors:
        values[pivots] = solved = lapack.dtrtrs(triangle, values[pivots], trans=1)[0]
        values[rest] -= below @ solved
    for pivots, rest, triangle, below in reversed(factors):
        values[pivots] = lapack.dtrtrs(triangle, values[pivots] - below.T @ values[rest])[0]
    return values
