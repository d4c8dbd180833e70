"""Weights for integrals of a field against a kernel that may be singular, narrow, oscillatory or discontinuous.

Only the operand is interpolated at the grid's nodes. The kernel is integrated against each cell's polynomials to
rounding, so that the rule converges as quickly as the grid does. This is product integration: see Atkinson, The
Numerical Solution of Integral Equations of the Second Kind (Cambridge, 1997), section 4.2.

The kernel is the known factor of the integrand, and the operand is the factor that holds the fields. (The class
`Kernel` is something else: compiled expressions.) A row is one integral, for one pair of limits. A panel is the part of
a cell that a row integrates over. A moment is the kernel's integral against one of the cell's Legendre polynomials. A
nudge is a distance of a few rounding errors.
"""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.enclosure.subterms import is_low_degree
from pdsl.compiler.enclosure.under_resolution import ResolutionCheck
from pdsl.compiler.grid.axis_mesh import cell_nodes
from pdsl.compiler.grid.integrals import Points, integrated
from pdsl.fields.axes import Axis, CellAxis, FourierAxis
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.errors import Origin
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, Integral, Series, jet_variables, nonlocal_terms, symbol
from pdsl.numerics.bisection import Flags
from pdsl.numerics.polynomials import exact_basis, gauss, to_legendre

_POINTS = 24  # Gauss points in a cell where the kernel is smooth: twice the highest degree of a mesh
_SMOOTH = 1e-11  # a cell's share of the integral of the kernel's magnitude that those points may leave out
_FOURIER_DEGREE = 12  # follows the highest Fourier mode over two of its nodes to 1e-9
_PANELS_AT_ONCE = 20_000  # bounds the memory of their enclosures
# Symbols for the ends of a panel, and for the middle and the half-width of the cell that it lies in.
_START, _END, _MIDDLE, _HALF = (symbol(f"panel#{name}") for name in ("start", "end", "middle", "half"))


def split_kernels(integrand: Expr, bound: Expr, known: Collection[Expr]) -> dict[Expr, Expr]:
    """The integrand as a sum of kernels times operands, given as the operand of each kernel.

    A kernel holds only the variable `bound` and the `known` symbols, and may be 1.
    """

    def is_kernel(part: Expr) -> bool:
        """Whether it is known data that vary with the integral's variable."""
        data = part.free_symbols <= {bound, *known} and not (nonlocal_terms(part) or part.has(Series))
        return data and part.has(bound)

    def products(node: Expr) -> list[tuple[Expr, Expr]]:
        """The node as a sum of (kernel, operand). A polynomial of low degree is left to the grid, as an operand."""
        if is_kernel(node):
            return [(sympy.S.One, node) if is_low_degree(node, frozenset([bound])) else (node, sympy.S.One)]
        if node.is_Add:
            return [product for part in node.args for product in products(part)]
        if isinstance(node, If) and is_kernel(level := node.args[0]):
            sides = zip((If(level, 1, 0), If(level, 0, 1)), node.args[1:])
            return [(side * kernel, operand) for side, branch in sides for kernel, operand in products(branch)]
        if not node.is_Mul:
            return [(sympy.S.One, node)]
        found = [(sympy.S.One, sympy.S.One)]
        for part in node.args:
            own = products(part)
            if all(kernel == 1 for kernel, _ in own):
                own = [(sympy.S.One, part)]
            found = [(kernel * other, operand * rest) for kernel, operand in found for other, rest in own]
        return found

    operands: dict[Expr, Expr] = {}
    for kernel, operand in products(integrand):
        if operand != 0:
            operands[kernel] = operands.get(kernel, sympy.S.Zero) + operand
    return operands if any(map(jet_variables, operands.values())) else {sympy.S.One: integrand}


class ProductRule:
    """The quadrature weights for one kernel, whose variable `bound` runs along the coordinate `along`.

    `names` are the kernel's other symbols.
    """

    def __init__(self, statement: Statement, kernel: Expr, bound: Expr, along: str, origin: Origin) -> None:
        """Keeps the kernel, which is compiled at its first use. `origin` is the source line that errors cite."""
        self.statement = statement
        self.kernel = kernel
        self.bound = bound
        self.along = along
        self.origin = origin
        self.names = sorted(atom.name for atom in kernel.free_symbols - {bound})
        self._coordinates = [name for name in self.names if name not in statement.parameters]
        self._inputs = [bound, *map(symbol, self._coordinates)]

    @cached_property
    def _compiled(self) -> tuple[Kernel, ResolutionCheck]:
        """The kernel's evaluator, and the check for peaks between its samples."""
        arguments = self.statement, [self.kernel], self._inputs
        return Kernel(*arguments), ResolutionCheck(*arguments, with_data=True)

    def weights(self, axis: Axis, lower: Floats, upper: Floats, points: Points) -> Floats:
        """The weights of the axis's nodes, as a last array axis, in the integral between each pair of limits.

        `points` gives the values of `names`, which broadcast against the limits.
        """
        if self.kernel == 1:
            start, end = (axis.antiderivative(limit.ravel()).reshape(*limit.shape, -1) for limit in (lower, upper))
            return end - start
        if isinstance(axis, FourierAxis):
            cells = CellAxis(
                np.linspace(axis.edges[0], axis.edges[1], axis.size // 2 + 2), cell_nodes(_FOURIER_DEGREE, 0)
            )
            return np.asarray(self.weights(cells, lower, upper, points) @ axis.stencil(cells.points).dense)
        shape = np.broadcast_shapes(lower.shape, upper.shape, *map(np.shape, points.values()))
        rows = {name: np.broadcast_to(part, shape).ravel() for name, part in points.items()}
        lower, upper = (np.broadcast_to(limit, shape).ravel() for limit in (lower, upper))
        step = max(1, _PANELS_AT_ONCE // axis.cells)
        moments = [
            self._moments(axis, lower[some], upper[some], {name: part[some] for name, part in rows.items()})
            for some in (slice(start, start + step) for start in range(0, len(lower), step))
        ]
        return np.asarray(np.concatenate(moments) @ to_legendre(axis.nodes)).reshape(*shape, axis.size)

    def _moments(self, axis: CellAxis, lower: Floats, upper: Floats, rows: Points) -> Floats:
        """The kernel's integrals against each cell's Legendre polynomials, as (rows, cells, degrees)."""
        low = np.minimum(lower, upper)[:, None]
        high = np.maximum(lower, upper)[:, None]
        # Most kernels are at their worst where the variable meets its coordinate, so a panel ends there.
        meeting = np.clip(rows[self.along][:, None], low, high) if self.along in rows else low
        starts = np.stack([np.maximum(axis.edges[:-1], side) for side in (low, meeting)], -1)
        ends = np.stack([np.minimum(axis.edges[1:], side) for side in (meeting, high)], -1)
        row, cell, _ = chosen = np.nonzero(ends - starts > 2 * nudge(*self.statement.domain[self.along]))
        panels = {name: part[row] for name, part in rows.items()}
        panels |= {_START.name: starts[chosen], _END.name: ends[chosen], _HALF.name: axis.widths[cell] / 2}
        panels[_MIDDLE.name] = axis.edges[cell] + panels[_HALF.name]
        moments = np.zeros((len(lower), axis.cells, len(axis.nodes)))
        if len(row):
            with np.errstate(all="ignore"):
                found, rough = self._by_gauss(panels, row, len(axis.nodes))
            if rough.any():
                found[rough] = self._adaptively({name: part[rough] for name, part in panels.items()}, len(axis.nodes))
            np.add.at(moments, (row, cell), found)
        return np.asarray(moments * np.sign(upper - lower)[:, None, None])

    def _by_gauss(self, panels: Points, row: np.ndarray, count: int) -> tuple[Floats, Flags]:
        """Each panel's first `count` moments by a fixed Gauss rule, and on which panels that is not good enough.

        `row` gives the integral that each panel belongs to. The rule's error is judged by the two highest Legendre
        terms, and by how well the samples predict the values at the panel's ends.
        """
        kernel, check = self._compiled
        nodes, shares = gauss(_POINTS)
        start, end, middle, half = (panels[name.name][:, None] for name in (_START, _END, _MIDDLE, _HALF))
        unit = np.array([-1, *nodes, 1])
        inset = nudge(*self.statement.domain[self.along])
        places = start + (end - start) * (unit + 1) / 2
        places[:, 0] += inset
        places[:, -1] -= inset
        inputs = [places, *(panels[name][:, None] for name in self._coordinates)]
        varied = {name: panels[name][:, None] for name in self.statement.parameters if name in panels}
        values = kernel(*inputs, parameters=varied)[0]
        inner = values[:, 1:-1]
        widths = (end - start)[:, 0]
        tails = np.abs(inner @ to_legendre(tuple(nodes))[-2:].T).sum(1)
        tails += np.abs(inner @ exact_basis(tuple(nodes), (-1.0, 1.0), 0).T - values[:, [0, -1]]).sum(1) * shares[0]
        sizes = np.bincount(row, np.nan_to_num(np.abs(inner) @ shares * widths / 2, posinf=0.0))
        rough = ~(tails * widths <= _SMOOTH * sizes[row])
        if check:
            rough |= check.hidden(inputs, {1: unit}, varied).any(1)
        polynomials = np.polynomial.legendre.legvander((places[:, 1:-1] - middle) / half, count - 1)
        return np.einsum("pn,pnk->pk", inner * shares * (end - start) / 2, polynomials), rough

    def _adaptively(self, panels: Points, count: int) -> Floats:
        """Each panel's first `count` moments by adaptive quadrature, which copes with singularities and peaks.

        Floating point is finest about zero. So a panel that is nearer to the coordinate than to zero is measured from
        the coordinate: t - s then keeps its digits in the tiny cells that follow a step in the data.
        """
        here = panels.get(self.along, np.zeros_like(panels[_MIDDLE.name]))
        is_near = np.abs(panels[_MIDDLE.name] - here) < np.abs(panels[_MIDDLE.name])
        shifted = {**panels, **{name.name: panels[name.name] - here for name in (_START, _END, _MIDDLE)}}
        from_here = self.kernel.xreplace({self.bound: symbol(self.along) + self.bound})
        moments = np.empty((len(is_near), count))
        for chosen, kernel, own in ((is_near, from_here, shifted), (~is_near, self.kernel, panels)):
            if chosen.any():
                moments[chosen] = self._of_kernel(kernel, {name: part[chosen] for name, part in own.items()}, count)
        return moments

    def _of_kernel(self, kernel: Expr, panels: Points, count: int) -> Floats:
        within = (self.bound - _MIDDLE) / _HALF
        place = sympy.Dummy()
        integrands = [kernel * sympy.legendre(degree, place).xreplace({place: within}) for degree in range(count)]
        terms = [Integral(integrand, self.bound, _START, _END) for integrand in integrands]
        return np.stack([integrated(self.statement, term, panels, self.origin) for term in terms], -1)
