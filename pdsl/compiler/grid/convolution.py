"""`convolve` by a separated representation of its kernel: a short sum of products of one-dimensional functions.

See Beylkin and Mohlenkamp, Numerical operator calculus in higher dimensions (PNAS 99, 2002). The products come from
singular value decompositions. Each factor is applied by FFT along an equispaced axis, and as a matrix along any other.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import with_breaks
from pdsl.compiler.grid.mesh import AxisSites, Mesh, cell_nodes
from pdsl.compiler.grid.plan import GridPlan
from pdsl.compiler.lengthscales.features import edges_for
from pdsl.compiler.orders import Unsupported
from pdsl.fields.axes import CellAxis, FourierAxis
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Array, Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve, symbol
from pdsl.numerics.polynomials import composite_gauss, gauss
from pdsl.numerics.stencils import Circulant, Stencil

_DEGREE = 14
_AIM = 1e-11
_MOST_SAMPLES = 3_000_000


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
    terms = {term for relation in statement.relations for term in relation.residual.atoms(Convolve)}
    with np.errstate(all="ignore"):
        return max((separated(statement, term.args[0])[2] for term in terms), default=0.0)


def _products(
    statement: Statement, mesh: Mesh, kernel: Expr, sites: Mapping[str, AxisSites]
) -> list[tuple[Stencil, ...]]:
    axes, factors, _ = separated(statement, kernel)
    along = [_operators(mesh, name, sites[name], axis, f) for name, axis, f in zip(statement.space, axes, factors)]
    return list(zip(*along))


@lru_cache(maxsize=8)
def separated(statement: Statement, kernel: Expr) -> tuple[list[CellAxis], list[Floats], float]:
    """Axes of displacement, the factors along each as (terms, nodes), and what they leave out."""
    if any(kernel.has(symbol(name)) for name in statement.family):
        raise Unsupported("the kernel of a convolution depends on a family's coordinate")
    evaluate = Kernel(statement, [kernel], [symbol(name) for name in statement.space])
    outward = 3.0 ** np.arange(-5, 1)
    unit = np.concatenate([-outward[::-1], [0], outward])
    reach = {name: unit * statement.length(name) / (1 + (name in statement.periodic)) for name in statement.space}
    edges = list(edges_for(statement, kernel, with_breaks(statement, kernel, reach)).values())
    for _ in range(90):
        axes = [CellAxis(part, cell_nodes(_DEGREE, 0)) for part in edges]
        values = np.broadcast_to(evaluate(*np.ix_(*(axis.points for axis in axes)))[0], [axis.size for axis in axes])
        errors = [_cell_errors(axes, values, i) for i in range(len(axes))]
        error = max(part.sum() for part in errors)
        edges = [
            np.union1d(axis.edges, (axis.edges[:-1] + axis.widths / 2)[part > max(_AIM / 10, 0.01 * part.max())])
            for axis, part in zip(axes, errors)
        ]
        if not error > _AIM or np.prod([_DEGREE * len(part) for part in edges]) > _MOST_SAMPLES:
            break
    if not np.isfinite(error):
        raise Unsupported("the kernel of a convolution is not finite")
    return axes, [np.array(part) for part in zip(*_rank_one_terms(values, axes))], float(error)


def _cell_errors(axes: Sequence[CellAxis], values: Floats, along: int) -> Floats:
    """Each cell's share of the integral of the kernel's error, beside the integral of its magnitude."""
    errors, size = np.sqrt(axes[along].tails(values, along)), np.abs(values)
    for i in reversed(range(len(axes))):
        size = np.tensordot(size, axes[i].shares, (i, 0))
        errors = errors if i == along else np.tensordot(errors, axes[i].shares, (i, 0))
    return errors * np.sqrt(axes[along].widths / axes[along].widths.sum()) / (size or 1.0)


def _rank_one_terms(values: Floats, axes: Sequence[CellAxis], floor: float | None = None) -> list[list[Floats]]:
    if values.ndim == 1:
        return [[values]]
    roots = np.sqrt(axes[0].shares)
    left, strengths, right = np.linalg.svd(values.reshape(len(values), -1) * roots[:, None], full_matrices=False)
    floor = _AIM / 10 * strengths[0] if floor is None else floor
    return [
        [left[:, i] / roots, *rest]
        for i in range(max(1, int(np.sum(strengths > floor))))
        for rest in _rank_one_terms(strengths[i] * right[i].reshape(values.shape[1:]), axes[1:], floor)
    ]


def _operators(mesh: Mesh, name: str, sites: AxisSites, displacement: CellAxis, factors: Floats) -> list[Stencil]:
    axis = mesh.axis(name, 0)
    if isinstance(axis, FourierAxis):
        waves = np.linspace(displacement.edges[0], displacement.edges[-1], axis.size // 4 + 2)
        points, weights = composite_gauss(np.union1d(displacement.edges, waves), _DEGREE + 4)
        weighted = displacement.stencil(points).apply(factors, 1) * weights
        circulants = [
            Circulant(part, axis.size) for part in weighted @ np.exp(-1j * np.outer(points, axis.wavenumbers))
        ]
        if sites.kind == "point":
            return [Stencil.of(mesh.stencil(name, 0, sites, 0).dense @ part.dense) for part in circulants]
        return list(circulants)
    # Each target gets its own panels, which end wherever the kernel's or the operand's pieces do.
    targets, lower, length = mesh.points(name, sites)[:, None], axis.edges[0], np.ptp(axis.edges)
    moved = targets - displacement.edges
    moved = (moved - lower) % length + lower if name in mesh.periodic else moved.clip(lower, lower + length)
    edges = np.sort(np.hstack([moved, np.broadcast_to(axis.edges, (len(targets), len(axis.edges)))]), axis=1)
    row, panel = np.nonzero(np.diff(edges) > 0)
    half, (nodes, shares) = np.diff(edges)[row, panel, None] / 2, gauss((_DEGREE + mesh.degree) // 2 + 1)
    sources = edges[row, panel, None] + half * (nodes + 1)
    gaps = targets[row] - sources
    gaps = (gaps + length / 2) % length - length / 2 if name in mesh.periodic else gaps
    weighted = displacement.stencil(gaps.ravel()).apply(factors, 1) * (half * shares).ravel()
    operand = axis.stencil(sources.ravel())
    entries = (np.repeat(row, len(nodes))[:, None] * axis.size + operand.index).ravel()
    sums = (
        np.bincount(entries, (part[:, None] * operand.weights).ravel(), len(targets) * axis.size) for part in weighted
    )
    return [Stencil.of(np.asarray(part, float).reshape(len(targets), axis.size)) for part in sums]
