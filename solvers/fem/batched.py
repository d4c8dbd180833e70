"""Integrals over cells for a whole batch of states at once, such as the stages of a step.

NGSolve takes one state and one cell at a time. Here the fields go to the points of quadrature, and the terms back to
the test functions, by dense products over many cells and all states, which is several times quicker.

A `Point` is not a place: `states[k]` holds the k-th time derivative of a batch of states, as (batch, unknowns), beside
their `time` and `parameters`. A jet variable is the symbol for a field or one of its derivatives, and also names that
derivative of a test function. A block holds the cells of one shape, and a chunk is some cells of one block. Values in
a chunk are arrays of (batch, cells, points).
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from sympy import Expr

from pdsl.compiler.point import Point
from pdsl.compiler.weak.divergence import in_space
from pdsl.compiler.weak.form import Integrand
from pdsl.compiler.weak.stabilisation import DEGREE, reference_gradient
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable, symbol, symbols_in
from pdsl.numerics.mesh.mapping import CellBlock, CellPoints
from pdsl.numerics.mesh.reference import Indices
from pdsl.solvers.fem.integrals import rule_degree
from pdsl.solvers.fem.quadrature import lagrange_table, reference_rule
from pdsl.solvers.fem.space import ProductSpace
from pdsl.solvers.fem.to_field import element_type

_POINTS_AT_ONCE = 4096  # so that a chunk's values stay in the processor's cache

ByBlock = Mapping[CellBlock, Floats]  # a number for each Lagrange node, as (batch, cells, nodes)


def can_be_batched(space: ProductSpace, integrand: Integrand) -> bool:
    """Whether it is over cells, and reads no integral or uniform field."""
    statement = space.form.plan.statement
    if integrand.sign is not None:
        return False
    known = {*map(symbol, (*statement.coordinates, *statement.parameters)), *_mesh_symbols(statement.space), DEGREE}
    others = frozenset().union(*map(symbols_in, integrand.terms.values())) - known
    return all(jet and jet.field in space.bases and not jet.at for jet in map(JetVariable.of, others))


def _mesh_symbols(space: Sequence[str]) -> dict[Expr, tuple[int, int]]:
    """The gradients of a cell's reference coordinates, with the place of each in the inverse of its map's Jacobian."""
    return {reference_gradient(i, name): (i, j) for i in range(len(space)) for j, name in enumerate(space)}


class BatchedIntegrals:
    """The sum of some integrals over cells, for each test function."""

    def __init__(self, space: ProductSpace, integrands: Sequence[Integrand]) -> None:
        """Compiles the integrands, and cuts the cells that have the same ones into chunks."""
        self._space = space
        by_place: dict[tuple[tuple[str, ...], int], list[_Terms]] = {}
        for integrand in integrands:
            by_place.setdefault((integrand.regions, integrand.density), []).append(_Terms(space, integrand))
        self._work = [(chunk, terms) for place, terms in by_place.items() for chunk in _chunks(space, *place)]

    def vectors(self, point: Point) -> Floats:
        """Returns the integrals for each member of the batch, laid out as states."""
        space = self._space
        batch = len(point.states[0])
        nodal = {
            (name, rate): basis.by_block(states[:, space.columns[name]])
            for name, basis in space.bases.items()
            for rate, states in enumerate(point.states)
        }
        moments = {name: {block: np.zeros_like(own) for block, own in nodal[name, 0].items()} for name in space.bases}
        with np.errstate(all="ignore"):
            for chunk, all_terms in self._work:
                values = _ChunkValues(chunk, point, nodal)
                for terms in all_terms:
                    terms.add(values, moments)
        rows = np.zeros((batch, space.size))
        for name, basis in space.bases.items():
            rows[:, space.columns[name]] = basis.from_moments(moments[name])
        return rows


class _Chunk:
    """The points of quadrature in some `cells` of a block. Its own arrays are (cells, points)."""

    def __init__(self, space: ProductSpace, block: CellBlock, cells: Indices, degree: int) -> None:
        self.space = space
        self.block = block
        self.cells = cells
        self.degree = degree
        reference, weights = reference_rule(element_type(block), block.shape, degree)
        points = CellPoints(block, cells, reference[None])
        self.weights = np.abs(points.determinants) * weights
        self.positions = np.ascontiguousarray(np.moveaxis(points.positions, 2, 0))
        self.inverse = np.ascontiguousarray(np.moveaxis(points.inverse_jacobians, (2, 3), (0, 1)))

    def table(self, name: str) -> Floats:
        """The Lagrange basis of a field's degree and its reference slopes, as (1 + axes, points, nodes)."""
        return lagrange_table(element_type(self.block), self.block.shape, self.space.bases[name].order, self.degree)

    def points(self, chosen: Indices | slice) -> CellPoints:
        reference = reference_rule(element_type(self.block), self.block.shape, self.degree)[0]
        return CellPoints(self.block, self.cells[chosen], reference[None])


def _chunks(space: ProductSpace, regions: tuple[str, ...], density: int) -> Iterator[_Chunk]:
    """The cells of these subdomains, under a rule with so many times the usual points along each axis."""
    mesh = space.mesh.cells
    degree = rule_degree(space.mesh, density)
    inside = np.sort(np.concatenate([mesh.parts[name] for name in regions]))
    for block, start in zip(mesh.blocks, mesh.starts):
        cells = inside[(start <= inside) & (inside < start + len(block))] - start
        count = max(_POINTS_AT_ONCE // len(reference_rule(element_type(block), block.shape, degree)[1]), 1)
        for first in range(0, len(cells), count):
            yield _Chunk(space, block, cells[first : first + count], degree)


class _ChunkValues:
    """The value of each symbol in a chunk, for one batch. Each is found once."""

    def __init__(self, chunk: _Chunk, point: Point, nodal: Mapping[tuple[str, int], ByBlock]) -> None:
        """`nodal` has the values of each field's k-th time derivative, by its name and k."""
        self.chunk = chunk
        self.parameters = {name: _by_member(value) for name, value in (point.parameters or {}).items()}
        self._nodal = nodal
        self._grid = chunk.space.form.plan.grid
        self._known: dict[Expr, Any] = {symbol(TIME): _by_member(point.time), DEGREE: chunk.space.mesh.recipe.order}
        self._known |= dict(zip(map(symbol, self._grid), chunk.positions))
        self._known |= {atom: chunk.inverse[place] for atom, place in _mesh_symbols(self._grid).items()}

    def of(self, atom: Expr, chosen: Indices | slice) -> Any:
        """A symbol's values in the chosen cells. Second derivatives, which are dear, are found in those alone."""
        if atom not in self._known:
            jet = JetVariable.of(atom)
            assert jet
            if (jet.field, jet.order(TIME)) not in self._nodal:  # the point has no such rate
                return 0.0
            nodal = self._nodal[jet.field, jet.order(TIME)][self.chunk.block][:, self.chunk.cells]
            axes = tuple(map(self._grid.index, in_space(jet)))
            if len(axes) > 1:
                order = self.chunk.space.bases[jet.field].order
                found = self.chunk.points(chosen).derivative(np.moveaxis(nodal[:, chosen], 0, 2), order, axes)
                return np.moveaxis(found, 2, 0)
            if axes:
                self._known |= self._gradient(jet, nodal)
            else:
                self._known[atom] = _times(nodal, self.chunk.table(jet.field)[0].T)
        value = self._known[atom]
        return value[..., chosen, :] if np.ndim(value) > 1 and value.shape[-2] > 1 else value

    def _gradient(self, jet: JetVariable, nodal: Floats) -> dict[Expr, Floats]:
        """The first derivatives in space, of which `jet` is one, by their symbols."""
        slopes = [_times(nodal, table.T) for table in self.chunk.table(jet.field)[1:]]
        in_time = JetVariable(jet.field, (TIME,) * jet.order(TIME))
        return {
            in_time.differentiated(name).symbol: _dot(slopes, self.chunk.inverse[:, axis])
            for axis, name in enumerate(self._grid)
        }


class _Terms:
    """One integrand, compiled."""

    def __init__(self, space: ProductSpace, integrand: Integrand) -> None:
        self._statement = space.form.plan.statement
        self._grid = space.form.plan.grid
        self._integrand = integrand

    def add(self, values: _ChunkValues, moments: Mapping[str, ByBlock]) -> None:
        """Adds a chunk's integrals against the Lagrange polynomials to each field's `moments`."""
        chunk = values.chunk
        chosen = self._active_cells(values)
        weights = chunk.weights[chosen]
        if not weights.size:
            return
        kernel, inputs = self._terms
        found = kernel(*(values.of(atom, chosen) for atom in inputs), parameters=values.parameters)
        by_test = dict(zip(self._integrand.terms, found))
        inverse = chunk.inverse[:, :, chosen]
        for name in dict.fromkeys(test.field for test in by_test):
            total = moments[name][chunk.block]
            fluxes = [by_test.get(JetVariable(name, (coordinate,))) for coordinate in self._grid]
            factors = [by_test.get(JetVariable(name)), *(_dot(fluxes, row) for row in inverse)]
            shape = (len(total), *weights.shape)
            total[:, chunk.cells[chosen]] += sum(
                _times(np.broadcast_to(factor * weights, shape), table)
                for factor, table in zip(factors, chunk.table(name))
                if factor is not None
            )

    def _active_cells(self, values: _ChunkValues) -> Indices | slice:
        """The chunk's cells in which the terms are not zero for all of the batch."""
        if self._integrand.active is None:
            return slice(None)
        kernel, inputs = self._level
        (level,) = kernel(*(values.of(atom, slice(None)) for atom in inputs), parameters=values.parameters)
        is_active = np.zeros((1, *values.chunk.weights.shape), bool) | (level > 0)
        return np.flatnonzero(is_active.any(axis=(0, 2)))

    @cached_property
    def _terms(self) -> tuple[Kernel, list[Expr]]:
        return self._compiled(list(self._integrand.terms.values()))

    @cached_property
    def _level(self) -> tuple[Kernel, list[Expr]]:
        return self._compiled([self._integrand.active])

    def _compiled(self, expressions: Sequence[Expr]) -> tuple[Kernel, list[Expr]]:
        """The code of the expressions, and the symbols that it takes."""
        atoms = frozenset().union(*map(symbols_in, expressions))
        inputs = sorted((atom for atom in atoms if atom.name not in self._statement.parameters), key=str)
        return Kernel(self._statement, expressions, inputs), inputs


def _by_member(value: Any) -> Floats:
    """A number, or one for each member of the batch, shaped to broadcast against a chunk's values."""
    return np.reshape(value, (-1, 1, 1))


def _times(values: Floats, matrix: Floats) -> Floats:
    """The product along the last axis, as one call of BLAS."""
    return np.asarray(values.reshape(-1, len(matrix)) @ matrix).reshape(*values.shape[:-1], -1)


def _dot(values: Sequence[Any], factors: Floats) -> Any:
    """The sum of the products, over the values that are not None. It is None if all are."""
    products = [value * factor for value, factor in zip(values, factors) if value is not None]
    return sum(products[1:], products[0]) if products else None
