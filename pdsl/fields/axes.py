"""One coordinate of a grid: its nodes, and how to interpolate between them.

By piecewise polynomials or by trigonometric ones (L. N. Trefethen, Spectral Methods in MATLAB, 2000).

`CellAxis` and `FourierAxis` offer the same methods. An `order` is that of a derivative. A `Stencil` is a linear map
that can be applied along one axis of an array. The tails are the highest terms of the interpolant, whose size estimates
its error and so guides refinement.
"""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np
import scipy  # which loads scipy.fft, slow to import, when it is first used
from numpy.typing import NDArray

from pdsl.numerics.polynomials import Floats, Nodes, basis, to_legendre
from pdsl.numerics.stencils import Stencil, along

Cells = NDArray[np.intp]

_NEXT_HIGHEST = 0.1  # the weight of a cell's second-highest term, since symmetry can cancel the highest
_HIGH_MODES = 0.42  # times the count of nodes: the top sixth of the wavenumbers stands for those beyond
_KEPT_ENTRIES = 50_000  # of a stencil as a dense matrix, so that all those that are kept take under 30 MB


@cache
def highest_terms(nodes: Nodes) -> Floats:
    """The matrix, as (2, nodes), from a cell's nodal values to about the RMS of their two highest Legendre terms.

    The next-highest counts only a tenth, in case symmetry has cancelled the highest.
    """
    return to_legendre(nodes)[-2:] * np.array([[_NEXT_HIGHEST], [1.0]]) / np.sqrt(2 * len(nodes) - 1)


@dataclass(frozen=True, eq=False)
class CellAxis:
    """Cells between `edges`, each with a polynomial through its own copy of `nodes`, which are given on [-1, 1]."""

    edges: Floats
    nodes: Nodes

    @cached_property
    def cells(self) -> int:
        return len(self.edges) - 1

    @cached_property
    def size(self) -> int:
        return self.cells * len(self.nodes)

    @cached_property
    def widths(self) -> Floats:
        return np.diff(self.edges)

    @cached_property
    def points(self) -> Floats:
        """The coordinates of all the nodes, one cell after another."""
        return (self.edges[:-1, None] + self.widths[:, None] * (np.array(self.nodes) + 1) / 2).ravel()

    @cached_property
    def shares(self) -> Floats:
        """Positive weights of the nodes that sum to one, for norms."""
        nodes = np.array(self.nodes)
        within = np.diff(np.concatenate([[-1], (nodes[1:] + nodes[:-1]) / 2, [1]])) / 2
        return np.outer(self.widths / self.widths.sum(), within).ravel()

    @cached_property
    def quadrature(self) -> Floats:
        """The weights of the nodes in the integral over the whole axis."""
        return np.outer(self.widths, to_legendre(self.nodes)[0]).ravel()

    def weights(self, points: Floats, order: int) -> tuple[Cells, Floats]:
        """The cell of each point, and the weights, as (points, nodes), of that cell's nodes in a derivative there.

        An `order` of -1 gives the integral from the cell's left edge.
        """
        cells = np.searchsorted(self.edges[1:-1], points, side="right")
        half = self.widths[cells] / 2
        return cells, basis(self.nodes, (points - self.edges[cells]) / half - 1, order) / half[:, None] ** order

    def stencil(self, points: Floats, order: int = 0) -> Stencil:
        """The matrix from the nodes' values to a derivative at the points."""
        cells, weights = self.weights(points, order)
        return Stencil(cells[:, None] * len(self.nodes) + np.arange(len(self.nodes)), weights, self.size)

    def antiderivative(self, points: Floats) -> Floats:
        """The weights of all nodes in the integral from the first edge to each point."""
        cells, partial = self.weights(points, -1)
        whole = self.quadrature.reshape(self.cells, -1)
        result = whole * (np.arange(self.cells) < cells[:, None])[:, :, None]
        result[np.arange(len(points)), cells] = partial
        return result.reshape(len(points), self.size)

    def tails(self, values: Floats, axis: int) -> Floats:
        """Each cell's part in the mean square of the highest terms along `axis`, as an indicator of its error.

        The result has the shape of `values`, with the cells in place of the nodes along that axis.
        """
        count = len(self.nodes)
        shape = (*values.shape[:axis], self.cells, count, *values.shape[axis + 1 :])
        energy = np.square(along(highest_terms(self.nodes), values.reshape(shape), axis + 1)).sum(axis + 1)
        return energy * (self.widths / (self.edges[-1] - self.edges[0])).reshape(-1, *[1] * (values.ndim - 1 - axis))


@dataclass(frozen=True, eq=False)
class FourierAxis:
    """`size` evenly spaced nodes over one period, which `edges` spans, interpolated by sines and cosines."""

    edges: Floats
    size: int
    cells = 1

    @cached_property
    def points(self) -> Floats:
        return np.linspace(self.edges[0], self.edges[1], self.size, endpoint=False)

    @cached_property
    def shares(self) -> Floats:
        """Equal weights of the nodes that sum to one, for norms."""
        return np.full(self.size, 1 / self.size)

    @cached_property
    def quadrature(self) -> Floats:
        """The weights of the nodes in the integral over one period."""
        return self.shares * (self.edges[1] - self.edges[0])

    @cached_property
    def wavenumbers(self) -> Floats:
        return 2 * np.pi / (self.edges[1] - self.edges[0]) * np.arange(self.size // 2 + 1)

    def weights(self, points: Floats, order: int) -> tuple[Cells, Floats]:
        """The cell of each point, which is 0, and the weights of the nodes in a derivative, as (points, nodes)."""
        return np.zeros(len(points), np.intp), self._synthesis(points, (-1j * self.wavenumbers) ** order)

    def _synthesis(self, points: Floats, factors: NDArray[np.complex128]) -> Floats:
        """The weights of all nodes at each point, in the interpolant with each mode multiplied by its factor."""
        phases = np.ones((len(points), len(factors)), complex)
        phases[:, 1:] = np.exp(-1j * self.wavenumbers[1] * (points - self.edges[0]))[:, None]
        return scipy.fft.irfft(np.cumprod(phases, axis=1) * factors, self.size)

    def stencil(self, points: Floats, order: int = 0) -> Stencil:
        """The matrix from the nodes' values to a derivative at the points."""
        return Stencil.of(self.weights(points, order)[1])

    def antiderivative(self, points: Floats) -> Floats:
        """The weights, as (points, nodes), in an antiderivative at the points. Its constant is not fixed at an edge."""
        factors = np.concatenate([[0], 1j / self.wavenumbers[1:]])
        return self._synthesis(points, factors) + (points - self.edges[0])[:, None] / self.size

    def tails(self, values: Floats, axis: int) -> Floats:
        """Along one axis, the energy of the highest modes: a measure of what the nodes leave out."""
        top = np.arange(min(int(_HIGH_MODES * self.size), self.size // 2 - 2), self.size // 2 + 1)
        modes = scipy.fft.rfft(values, axis=axis, norm="forward").take(top, axis)
        return 2 * (np.square(modes.real) + np.square(modes.imag)).sum(axis, keepdims=True)


Axis = CellAxis | FourierAxis


def stencil_to(axis: Axis, points: Floats, order: int = 0) -> Stencil:
    """The axis's stencil for a derivative at points. Small ones are kept, since the same points often come again."""
    if len(points) * axis.size > _KEPT_ENTRIES:
        return axis.stencil(points, order)
    return _kept_stencil(axis, np.asarray(points, float).tobytes(), order)


@lru_cache(maxsize=64)
def _kept_stencil(axis: Axis, points: bytes, order: int) -> Stencil:
    return axis.stencil(np.frombuffer(points), order)
