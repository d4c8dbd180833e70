"""The audit's nodes in a set of cells: Gauss points along each axis, and the two faces.

The audit integrates equations over boxes (cells) at a computed answer. Its companion is a second approximation. An item
is a coordinate, an integral, or a jet variable: a field or one of its derivatives.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.fields.base import Floats
from pdsl.language.symbols import JetVariable
from pdsl.numerics.arrays import broadcast
from pdsl.numerics.bisection import Boxes
from pdsl.numerics.polynomials import basis, gauss, to_legendre

GAUSS_POINTS = {1: 10, 2: 8, 3: 6, 4: 4}  # along each axis of a cell, by the number of axes
_GRID_ADVANTAGE = 30  # a grid's value costs this many times less on a tensor product than at a scattered point


class GaussNodes:
    """Tensor-product nodes in each cell, with the answer's values there and quadrature over them.

    Arrays of values are (cells, nodes, ..., nodes), or have length one along what they do not depend on.
    """

    def __init__(self, answer: Answer, names: Sequence[str], fixed: Mapping[str, float], cells: Boxes) -> None:
        """`names` are the coordinates along the cells' axes, and `fixed` has the values of the others."""
        self.answer = answer
        self.names = tuple(names)
        self.cells = cells
        self.order = GAUSS_POINTS[len(names)]
        self.standard = np.concatenate([[-1.0], gauss(self.order)[0], [1.0]])
        self.line_weights = _product_weights(self.order, 1)
        self.shape = (len(cells), *[len(self.standard)] * len(names))
        self._fixed = {name: np.full((1,) * len(self.shape), value) for name, value in fixed.items()}
        self._known: dict[tuple[Expr, bool], Floats] = {}
        self._samplers: dict[object, Callable[[tuple[str, ...]], Floats]] = {}

    def values(self, item: Expr, companion: bool = False) -> Floats:
        """A coordinate, a jet variable or an integral at the nodes, for the answer or its companion."""
        if (key := (item, companion)) not in self._known:
            self._known[key] = self._sampled(item, companion)
        return self._known[key]

    @cached_property
    def points(self) -> dict[str, Floats]:
        """The coordinates of the nodes, by name."""
        spread = {
            name: self._along(axis, lines[which]) for axis, (name, (lines, which)) in enumerate(self._lines.items())
        }
        return spread | self._fixed

    @cached_property
    def _lines(self) -> dict[str, tuple[Floats, NDArray[np.intp]]]:
        """For each coordinate, the nodes of its distinct intervals, and which interval each cell has."""
        found = {}
        for axis, name in enumerate(self.names):
            # An interval is packed into a complex number, so that both of its ends are compared.
            intervals = self.cells.lower[:, axis] + 1j * self.cells.upper[:, axis]
            ends = np.sort(intervals)
            ends = np.concatenate([ends[:1], ends[1:][ends[1:] != ends[:-1]]])
            lines = ends.real[:, None] + (ends.imag - ends.real)[:, None] * (self.standard + 1) / 2
            # Neighbours share a face, just past their edge, so that a jump on the edge falls in exactly one of them.
            first, last = self.answer.statement.domain[name]
            step = nudge(first, last)
            lines[:, 0] = ends.real + step
            lines[:, -1] = np.minimum(ends.imag + step, last - step)
            found[name] = lines, ends.searchsorted(intervals)
        return found

    def _along(self, axis: int, lines: Floats) -> Floats:
        """The cells' nodes along one axis, shaped to broadcast against those along the others."""
        return lines.reshape(len(lines), *(-1 if other == axis else 1 for other in range(len(self.names))))

    def _sampled(self, item: Expr, companion: bool) -> Floats:
        """Evaluates an item: on the tensor product of the distinct intervals if that is cheaper, and else by point."""
        jet = JetVariable.of(item) if item.is_Symbol else None
        if not jet:
            return self.answer.values(item, self.points, companion)
        field = (self.answer.companion if companion else self.answer.fields)[jet.field]
        pinned = {name: np.ravel(place) for name, place in {**self._fixed, **dict(jet.at)}.items()}
        varying = [name for name in field.coordinates if name not in pinned]
        counts = [len(self._lines[name][0]) for name in varying]
        if not varying or math.prod(counts) > len(self.cells) * (_GRID_ADVANTAGE if field.kind == "grid" else 1):
            return self.answer.values(item, self.points, companion)
        axes = [pinned[name] if name in pinned else self._lines[name][0].ravel() for name in field.coordinates]
        sample = self._samplers.setdefault((jet.field, jet.at, companion), field.sampler(axes))
        values = sample(jet.derivative).reshape([n for count in counts for n in (count, self.shape[1])])
        values = values.transpose(*range(0, values.ndim, 2), *range(1, values.ndim, 2))
        by_cell = values[*(self._lines[name][1] for name in varying)]
        return by_cell.reshape(len(self.cells), *(self.shape[1] if name in varying else 1 for name in self.names))

    def interior(self, values: Floats, but: int | None = None) -> Floats:
        """The values without the nodes on the faces, except those across the axis `but`."""
        kept = (slice(None) if axis == but else slice(1, -1) for axis in range(len(self.names)))
        return broadcast(values, self.shape, self.standard)[:, *kept]

    def few(self, values: Floats) -> Floats:
        """The values at every third Gauss point along each axis, for estimates that need no accuracy."""
        return (
            values[:, *(slice(2, -1, 3) if size > 1 else slice(None) for size in values.shape[1:])]
            if np.ndim(values)
            else values
        )

    def average(self, values: Floats) -> Floats:
        """The plain mean over each cell."""
        rows = np.reshape(values, (len(values) if np.ndim(values) else 1, -1))
        return rows.sum(axis=1) / rows.shape[1] + np.zeros(len(self.cells))

    def per_cell(self, values: NDArray[Any], dimensions: int) -> NDArray[Any]:
        """One value for each cell, shaped to broadcast against arrays with so many axes."""
        return values.reshape(-1, *[1] * (dimensions - 1))

    def mean(self, values: Floats) -> Floats:
        """The Gauss mean over each cell, of values at the Gauss points of all its axes, or of one of its faces."""
        return values.reshape(len(values), -1) @ _product_weights(self.order, values.ndim - 1)

    def mean_error(self, values: Floats, axis: int) -> Floats:
        """How wrong `mean` may be along one axis, for values on the Gauss lines along it, their ends included.

        It is the size of the highest Legendre terms, and of what the first and the last gap would add.
        """
        lines = np.moveaxis(values, axis + 1, -1)
        return self.mean(np.abs(lines @ _error_functionals(self.order).T).sum(axis=-1))

    def mean_on_slivers(self, lines: Floats, axis: int) -> Floats:
        """What `mean` may be off by because the faces lie a rounding error from the edges, as in a thin layer.

        `lines` are values as for `mean_error`. `nudge` is the tiny distance by which a face's nodes are moved off the
        edge.
        """
        share = 2 * nudge(*self.answer.statement.domain[self.names[axis]]) / self.cells.widths[:, axis]
        return share * self.mean(np.abs(lines.take([0, -1], axis + 1)).sum(axis=axis + 1))


@cache
def _product_weights(order: int, dimensions: int) -> Floats:
    """The weights of a tensor-product Gauss rule, flattened, which sum to 1."""
    weights = gauss(order)[1] / gauss(order)[1].sum()
    return np.outer(weights, _product_weights(order, dimensions - 1)).ravel() if dimensions else np.ones(1)


@cache
def _error_functionals(order: int) -> Floats:
    """Rows that take values on a line to its two highest Legendre terms, and to the mismatch at each end."""
    nodes = gauss(order)[0]
    highest = np.pad(to_legendre(tuple(nodes))[-2:], ((0, 0), (1, 1)))
    mismatch = np.pad(-basis(tuple(nodes), np.array([-1.0, 1.0])), ((0, 0), (1, 1)))
    mismatch[0, 0] = mismatch[1, -1] = 1
    return np.concatenate([highest, mismatch * (1 + nodes[0]) / 2])
