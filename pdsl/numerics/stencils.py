"""Linear maps along one axis of an array, over numpy or torch: general, block-diagonal and circulant matrices.

Applying them axis by axis is sum factorisation: Orszag, Journal of Computational Physics 37 (1980).
"""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import scipy  # which loads scipy.fft, slow to import, when it is first used
from numpy.typing import NDArray
from scipy import sparse

from pdsl.numerics import arrays
from pdsl.numerics.polynomials import Floats
from pdsl.numerics.slabs import in_slabs

Array = Any
_DENSE_ENTRIES = 60_000  # up to here a dense product beats a sparse one
_DENSE_PERIOD = 128  # and up to here it beats a pair of FFTs
_SPARSE_COST = 8  # of an entry in a sparse product, against one in a dense product
_LONG_AXIS = 5000  # entries, from which a product for each slab costs less than to transpose the array


@in_slabs
def along(matrix: Array, array: Array, axis: int) -> Array:
    """The product of a dense matrix with one axis of an array."""
    shape = array.shape
    after = shape[axis + 1 :]
    inner = prod(after)
    size = shape[axis]
    result = array.reshape(-1, size) @ matrix.T if inner == 1 else matrix @ array.reshape(-1, size, inner)
    return result.reshape(shape[:axis] + matrix.shape[:1] + after)


class Stencil:
    """A linear map along one axis, stored by rows. `index` and `weights` are (rows, entries of a row).

    Row i of the result is the sum of `weights[i]` times the entries `index[i]` of an axis of length `size`.
    """

    is_identity = False

    def __init__(self, index: NDArray[np.intp], weights: Floats, size: int) -> None:
        self.index = index
        self.weights = weights
        self.size = size
        self.rows = len(weights)

    @classmethod
    def of(cls, matrix: Floats) -> "Stencil":
        """The stencil of a dense matrix."""
        stencil = cls(np.broadcast_to(np.arange(matrix.shape[1]), matrix.shape), matrix, matrix.shape[1])
        stencil.dense = matrix
        return stencil

    @cached_property
    def entries(self) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
        """Rows, columns and values of the entries that are not zero."""
        rows, within = np.nonzero(self.weights)
        return rows, self.index[rows, within], self.weights[rows, within]

    @cached_property
    def dense(self) -> Floats:
        """As a matrix."""
        places = self.index + self.size * np.arange(self.rows)[:, None]
        flat = np.bincount(places.ravel(), self.weights.ravel(), self.rows * self.size)
        return flat.astype(float, copy=False).reshape(self.rows, self.size)

    @cached_property
    def _sparse(self) -> Any:
        rows, columns, values = self.entries
        return sparse.csr_array((values, (rows, columns)), shape=(self.rows, self.size))

    @cached_property
    def _tensors(self) -> dict[Any, Array]:
        """The cache of `_tensor`, by device, type and number of axes."""
        return {}

    def _tensor(self, values: Array, like: Array) -> Array:
        """The stencil's own array `values` as the same kind of array as `like`, copied to each device only once."""
        if isinstance(like, np.ndarray):
            return values
        if (key := (like.device, like.dtype, values.ndim)) not in self._tensors:
            self._tensors[key] = arrays.like(values, like)
        return self._tensors[key]

    def apply(self, array: Array, axis: int) -> Array:
        """The map applied along one axis of the array."""
        if not isinstance(array, np.ndarray):
            return along(self._tensor(self.dense, array), array, axis)
        if self.rows * self.size <= _DENSE_ENTRIES or self.weights.shape[1] * _SPARSE_COST > self.size:
            return along(self.dense, array, axis)
        if array.ndim == 1:  # to build a sparse matrix would cost more than this product
            return np.vecdot(self.weights, array[self.index])
        axis %= array.ndim
        if self.size > _LONG_AXIS and axis and array.size:
            slabs = array.reshape(-1, self.size, prod(array.shape[axis + 1 :]))
            products = np.array([self._sparse @ slab for slab in slabs])
            return products.reshape(*array.shape[:axis], self.rows, *array.shape[axis + 1 :])
        moved = array.swapaxes(0, axis)
        return (self._sparse @ moved.reshape(self.size, -1)).reshape(-1, *moved.shape[1:]).swapaxes(0, axis)


class Repeated(Stencil):
    """A block-diagonal map, which applies `pattern`, as (rows, nodes of a cell), in some `cells` out of `count`.

    With `factors`, one for each of those cells, it is a derivative, and they scale it to the cells' widths. One of each
    cell's own values is then subtracted first, so that rounding goes with the variation inside the cell and not with
    the size of the values.
    """

    def __init__(self, pattern: Floats, cells: NDArray[np.intp], count: int, factors: Floats | None = None) -> None:
        """Takes `cells` in increasing order. If they are consecutive, they are read as a slice, without a copy."""
        self.pattern = pattern
        self.cells = cells
        self.count = count
        self.rows = len(cells) * len(pattern)
        self.size = count * pattern.shape[1]
        self.factors = None if factors is None else factors[:, None, None]
        in_a_row = len(cells) and cells[-1] - cells[0] == len(cells) - 1
        self._taken = slice(cells[0], cells[-1] + 1) if in_a_row else cells
        self._picked = None  # the entry of the axis that each row is, where the sites are among the nodes
        if factors is None and np.count_nonzero(pattern) == np.count_nonzero(pattern == 1) == len(pattern):
            self._picked = np.add.outer(cells * pattern.shape[1], pattern.argmax(axis=1)).ravel()
            self.is_identity = self.rows == self.size and bool((self._picked == np.arange(self.size)).all())

    @cached_property
    def index(self) -> NDArray[np.intp]:  # type: ignore[override]
        """The entries of the axis that each row reads: all the nodes of its cell."""
        nodes = self.pattern.shape[1]
        return np.add.outer(np.repeat(self.cells, len(self.pattern)) * nodes, np.arange(nodes))

    @cached_property
    def weights(self) -> Floats:  # type: ignore[override]
        """The pattern's rows for one cell after another, times the cell's factor."""
        factors = np.ones((len(self.cells), 1, 1)) if self.factors is None else self.factors
        return np.reshape(self.pattern * factors, self.index.shape)

    @in_slabs
    def apply(self, array: Array, axis: int) -> Array:
        """The map applied along one axis of the array, as one product of the pattern with all the cells."""
        on_numpy = isinstance(array, np.ndarray)
        if on_numpy and self._picked is not None:
            return array.take(self._picked, axis)
        shape = array.shape
        after = shape[axis + 1 :]
        rows, nodes = self.pattern.shape
        inner = prod(after)
        pattern = self.pattern if on_numpy else self._tensor(self.pattern, array)
        cells = array.reshape(-1, self.count, nodes, inner)[:, self._taken]
        if self.factors is not None:
            cells = cells - cells[:, :, 1:2]
        if inner == 1:
            result = (cells.reshape(-1, nodes) @ pattern.T).reshape(*cells.shape[:2], rows, 1)
        else:
            result = pattern @ cells
        if self.factors is not None:
            result *= self.factors if on_numpy else self._tensor(self.factors, array)
        return result.reshape(*shape[:axis], self.rows, *after)


class Circulant(Stencil):
    """The same stencil at every node of a periodic axis: it multiplies the modes of a real FFT by `symbol`.

    `taps` gives the weight of each offset where there are only a few.
    """

    def __init__(self, symbol: NDArray[np.complex128], size: int, taps: Sequence[tuple[int, float]] = ()) -> None:
        """Takes the eigenvalue of each mode of a real FFT of `size` nodes, and perhaps the (offset, weight) pairs."""
        self.symbol = symbol
        self.size = self.rows = size
        self.taps = tuple(taps)
        self.is_identity = self.taps == ((0, 1.0),)

    @cached_property
    def _all_taps(self) -> Sequence[tuple[int, float]]:
        """The offset and weight of every tap, from the symbol if they were not given."""
        return self.taps or list(zip(-np.arange(self.size), scipy.fft.irfft(self.symbol, self.size)))

    @cached_property
    def index(self) -> NDArray[np.intp]:  # type: ignore[override]
        """The nodes that each row reads: its own plus each tap's offset, around the period."""
        offsets = np.array([offset for offset, _ in self._all_taps], np.intp)
        return np.add.outer(np.arange(self.size), offsets) % self.size

    @cached_property
    def weights(self) -> Floats:  # type: ignore[override]
        """The taps' weights, which are the same in every row."""
        return np.broadcast_to([weight for _, weight in self._all_taps], self.index.shape)

    def apply(self, array: Array, axis: int) -> Array:
        """The map applied along one axis of the array: by shifts, a dense product or FFTs, whichever is quickest."""
        if self.is_identity:
            return array
        on_numpy = isinstance(array, np.ndarray)
        if self.taps and not (on_numpy and self.size <= _DENSE_PERIOD):
            roll = np.roll if on_numpy else type(array).roll
            return sum(weight * roll(array, -offset, axis) for offset, weight in self.taps)
        if self.size <= _DENSE_PERIOD:
            return super().apply(array, axis)
        shape = (-1, *[1] * (array.ndim - 1 - axis))
        if on_numpy:
            return scipy.fft.irfft(scipy.fft.rfft(array, axis=axis) * self.symbol.reshape(shape), self.size, axis=axis)
        import torch

        spectrum = torch.fft.rfft(array, dim=axis) * self._tensor(self.symbol, array).reshape(shape)
        return torch.fft.irfft(spectrum, self.size, dim=axis).to(array.dtype)
