"""`convolve` by a separated representation of its kernel: a short sum of products of one-dimensional functions.

See Beylkin and Mohlenkamp, Numerical operator calculus in higher dimensions (PNAS 99, 2002). The products come from
singular value decompositions. Each factor is applied by FFT along an equispaced axis, and as a matrix along any other.

In convolve(K, u), K is the kernel, a function of the displacement between two points, and u is the operand. (The class
`Kernel` is something else: compiled expressions.) Sites are the places along an axis at which the result is wanted. A
stencil is a linear map along one axis. An axis's `shares` are weights of its nodes that sum to one.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import with_breaks
from pdsl.compiler.grid.axis_mesh import AxisSites, cell_nodes
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.plan import GridPlan
from pdsl.compiler.lengthscales.features import edges_for
from pdsl.compiler.orders import Unsupported
from pdsl.fields.axes import CellAxis, FourierAxis
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Array, Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve, atoms_in, symbol
from pdsl.numerics.polynomials import composite_gauss, gauss
from pdsl.numerics.stencils import Circulant, Stencil

_DEGREE = 14  # nodes in each cell of the kernel's own mesh: more than any mesh of the solution has
_AIM = 1e-11  # the kernel's relative error, which is then below any tol that a solve can reach
_NEGLIGIBLE = _AIM / 10  # the error of one cell, or of one product that is dropped, so that several meet the aim
_MOST_SAMPLES = 3_000_000  # of the kernel: their singular value decomposition takes about a second
_MOST_ROUNDS = 90  # of halving the worst cells, which a singular kernel never stops needing
_MARKED = 0.01  # of the worst cell's error: a cell with less waits for a later round
_FIRST_EDGES = 3.0 ** np.arange(-5, 1)  # shares of the reach, graded toward zero, where kernels peak
_NODES_A_PANEL = 4  # equispaced ones, which are two waves of the highest Fourier mode
_EXTRA_POINTS = 4  # of a Gauss rule in such a panel beyond `_DEGREE`, for those two waves


def convolution(
    plan: GridPlan, mesh: Mesh, kernel: Expr, sites: Mapping[str, AxisSites], parameters: Mapping[str, Array] | None
) -> Callable[[Array], Array]:
    """The map from an operand at the Gauss points of space to its convolution at the sites."""
    if any(kernel.has(symbol(name)) for name in parameters or ()):
        raise Unsupported("the kernel of a convolution must be the same for the whole batch")
    key = ("convolution", kernel, tuple(sorted(sites.items())))
    products = mesh.remember(key, lambda: _products(plan.statement, mesh, kernel, sites))
    axes = [1 + plan.grid.index(name) for name in plan.statement.space]

    def apply(values: Array) -> Array:
        """Sums, over the kernel's products, the operand with each factor's map applied along its own axis."""
        total = 0.0
        for stencils in products:
            term = values
            for axis, stencil in zip(axes, stencils):
                term = stencil.apply(term, axis)
            total = total + term
        return total

    return apply


def kernel_error(statement: Statement) -> float:
    """The relative error with which the worst kernel is represented. Refining the mesh does not lower it."""
    terms = {term for relation in statement.relations for term in atoms_in(relation.residual, Convolve)}
    with np.errstate(all="ignore"):
        return max((separated(statement, term.args[0])[2] for term in terms), default=0.0)


def _products(
    statement: Statement, mesh: Mesh, kernel: Expr, sites: Mapping[str, AxisSites]
) -> list[tuple[Stencil, ...]]:
    """For each product in the kernel's separated form, its operator along each axis of space."""
    axes, factors, _ = separated(statement, kernel)
    along = [_operators(mesh, name, sites[name], axis, f) for name, axis, f in zip(statement.space, axes, factors)]
    return list(zip(*along))


@lru_cache(maxsize=8)
def separated(statement: Statement, kernel: Expr) -> tuple[list[CellAxis], list[Floats], float]:
    """The kernel as a sum of products, sampled on an adaptive mesh of displacements.

    Returns that mesh's axes, the factors along each as (products, nodes), and the relative error of the sampling.
    """
    if any(kernel.has(symbol(name)) for name in statement.family):
        raise Unsupported("the kernel of a convolution depends on a family's coordinate")
    evaluate = Kernel(statement, [kernel], [symbol(name) for name in statement.space])
    unit = np.concatenate([-_FIRST_EDGES[::-1], [0], _FIRST_EDGES])
    # Two points of a periodic axis are at most half its length apart.
    reach = {name: unit * statement.length(name) / (2 if name in statement.periodic else 1) for name in statement.space}
    edges = list(edges_for(statement, kernel, with_breaks(statement, kernel, reach)).values())
    for _ in range(_MOST_ROUNDS):
        axes = [CellAxis(part, cell_nodes(_DEGREE, 0)) for part in edges]
        values = np.broadcast_to(evaluate(*np.ix_(*(axis.points for axis in axes)))[0], [axis.size for axis in axes])
        errors = [_cell_errors(axes, values, i) for i in range(len(axes))]
        error = max(part.sum() for part in errors)
        edges = [_worst_cells_halved(axis, part) for axis, part in zip(axes, errors)]
        if not error > _AIM or np.prod([_DEGREE * len(part) for part in edges]) > _MOST_SAMPLES:
            break
    if not np.isfinite(error):
        raise Unsupported("the kernel of a convolution is not finite")
    return axes, [np.array(part) for part in zip(*_rank_one_terms(values, axes))], float(error)


def _worst_cells_halved(axis: CellAxis, errors: Floats) -> Floats:
    """The axis's edges, and the middles of the cells with the largest errors."""
    middles = axis.edges[:-1] + axis.widths / 2
    return np.union1d(axis.edges, middles[errors > max(_NEGLIGIBLE, _MARKED * errors.max())])


def _cell_errors(axes: Sequence[CellAxis], values: Floats, along: int) -> Floats:
    """For each cell of the axis `along`, its part of the integral of the kernel's error, over the integral of |kernel|.

    `values` are the kernel at the nodes of all the axes. The error is estimated by each cell's highest Legendre terms.
    """
    errors = np.sqrt(axes[along].tails(values, along))
    size = np.abs(values)
    for i in reversed(range(len(axes))):
        size = np.tensordot(size, axes[i].shares, (i, 0))
        errors = errors if i == along else np.tensordot(errors, axes[i].shares, (i, 0))
    return errors * np.sqrt(axes[along].widths / axes[along].widths.sum()) / (size or 1.0)


def _rank_one_terms(values: Floats, axes: Sequence[CellAxis], floor: float | None = None) -> list[list[Floats]]:
    """An array as a sum of outer products, each given by its vector along every axis.

    A singular value decomposition splits off the first axis, and the rest recurse. Singular values below `floor` are
    dropped.
    """
    if values.ndim == 1:
        return [[values]]
    roots = np.sqrt(axes[0].shares)
    left, strengths, right = np.linalg.svd(values.reshape(len(values), -1) * roots[:, None], full_matrices=False)
    floor = _NEGLIGIBLE * strengths[0] if floor is None else floor
    return [
        [left[:, i] / roots, *rest]
        for i in range(max(1, int(np.sum(strengths > floor))))
        for rest in _rank_one_terms(strengths[i] * right[i].reshape(values.shape[1:]), axes[1:], floor)
    ]


def _operators(mesh: Mesh, name: str, sites: AxisSites, displacement: CellAxis, factors: Floats) -> list[Stencil]:
    """For each factor of the kernel along one coordinate, the map from an operand to its convolution at the sites."""
    axis = mesh.axis(name, 0)
    if not isinstance(axis, FourierAxis):
        return _matrices(mesh, name, mesh.points(name, sites), displacement, factors)
    circulants = _circulants(axis, displacement, factors)
    if sites.kind == "point":
        return [Stencil.of(mesh.stencil(name, 0, sites, 0).dense @ part.dense) for part in circulants]
    return list(circulants)


def _circulants(axis: FourierAxis, displacement: CellAxis, factors: Floats) -> list[Circulant]:
    """Convolutions along an equispaced axis, which multiply each mode by the factor's Fourier transform."""
    panels = np.linspace(displacement.edges[0], displacement.edges[-1], axis.size // _NODES_A_PANEL + 2)
    points, weights = composite_gauss(np.union1d(displacement.edges, panels), _DEGREE + _EXTRA_POINTS)
    weighted = displacement.stencil(points).apply(factors, 1) * weights
    transforms = weighted @ np.exp(-1j * np.outer(points, axis.wavenumbers))
    return [Circulant(transform, axis.size) for transform in transforms]


def _matrices(mesh: Mesh, name: str, places: Floats, displacement: CellAxis, factors: Floats) -> list[Stencil]:
    """Convolutions along an axis of cells, at these places, by Gauss rules that are exact for both polynomials."""
    axis = mesh.axis(name, 0)
    targets = places[:, None]
    lower = axis.edges[0]
    length = np.ptp(axis.edges)
    # Each target gets its own panels, which end wherever the kernel's or the operand's pieces do.
    moved = targets - displacement.edges
    moved = (moved - lower) % length + lower if name in mesh.periodic else moved.clip(lower, lower + length)
    edges = np.sort(np.hstack([moved, np.broadcast_to(axis.edges, (len(targets), len(axis.edges)))]), axis=1)
    row, panel = np.nonzero(np.diff(edges) > 0)
    half = np.diff(edges)[row, panel, None] / 2
    nodes, shares = gauss((_DEGREE + mesh.degree) // 2 + 1)
    sources = edges[row, panel, None] + half * (nodes + 1)
    gaps = targets[row] - sources
    if name in mesh.periodic:
        gaps = (gaps + length / 2) % length - length / 2
    weighted = displacement.stencil(gaps.ravel()).apply(factors, 1) * (half * shares).ravel()
    operand = axis.stencil(sources.ravel())
    entries = (np.repeat(row, len(nodes))[:, None] * axis.size + operand.index).ravel()  # in the flattened matrix
    matrices = []
    for part in weighted:
        sums = np.bincount(entries, (part[:, None] * operand.weights).ravel(), len(targets) * axis.size)
        matrices.append(Stencil.of(np.asarray(sums, float).reshape(len(targets), axis.size)))
    return matrices
