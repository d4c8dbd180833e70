"""The exact Jacobian of the collocation equations: as a list of terms, as a product, and as a sparse matrix.

Each term is a coefficient times a Kronecker product of one-dimensional stencils.

A row is one discrete equation, and a group is the rows of one equation or constraint. Its sites are the places where
those rows are evaluated. A gather is the linear map from the unknowns to one derivative of one field at the sites. The
march is the stepping along one coordinate, usually time. A `Point` is not a place: it holds the time, the parameters,
and a batch of states with their time derivatives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdsl.compiler.grid.blocks import Gather
from pdsl.compiler.grid.system import GridEquations
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import broadcast, join, like, sum_into
from pdsl.numerics.banded import Band
from pdsl.numerics.linear import DENSE_SIZE, Direct, factor_sparse
from pdsl.numerics.stencils import Stencil

Index = NDArray[np.intp]
_HIGHEST_BAND = 100  # beyond this a general sparse solver does better
_SHARED_UNKNOWNS = 1000  # up to which a pattern is kept for other solves. It then takes a few megabytes at most.
_COLUMNS_AT_ONCE = 64  # of a dense matrix that is found by products, which bounds the memory of their integrals


@dataclass(frozen=True)
class JacobianTerm:
    """One group of rows changes by `coefficient`, which is (batch, *sites), times what `gather` takes."""

    group: int
    gather: Gather
    coefficient: Floats


class _TermLayout(NamedTuple):
    """All that decides where a term's entries lie, and their weights."""

    first_row: int
    sites: tuple[int, ...]  # their shape
    first_column: int
    order: int  # along the march
    stencils: tuple[Stencil | None, ...]  # along each axis of the grid


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where the terms' entries go among the stored values of a matrix in compressed columns."""

    rows: Index  # of each stored value
    columns: Index
    sites: Index  # which of all the terms' coefficients multiplies each entry
    weights: Floats  # of each entry, from the stencils
    places: Index  # the stored value that each entry adds to, with those of each order along the march end to end
    _bands: dict[bytes, Band] = field(default_factory=dict, repr=False)

    def band(self, partners: Index) -> Band:
        """The banded ordering, given each row's likely pivot."""
        if (key := partners.tobytes()) not in self._bands:
            self._bands[key] = Band(self.rows, self.columns, len(partners), partners)
        return self._bands[key]


class GridJacobian:
    """The derivatives of the residual by the state and by each of its derivatives along the march, at a point.

    `depth` is the number of those derivatives. `inertia`, if set, adds a multiple of each field to its own equation.

    It has a factor for each field, and serves pseudo-time steps toward a steady state.
    """

    def __init__(self, system: GridEquations, point: Point) -> None:
        """Linearises the collocation equations `system` at the point's states.

        `parts` has the derivative of each of its blocks, which are the expressions that share their sites.
        """
        self.system = system
        self.depth = len(point.states)
        self.batch = len(point.states[0])
        self.inertia: Floats | None = None
        self._state = point.states[0]
        self.parts = [block.linearise(point) for block, _ in system.blocks]

    def product(self, states: Sequence[Floats]) -> Floats:
        """The change of the residual for real changes of the state and of its derivatives along the march."""
        result = self.system.collect([part.apply(states) for part in self.parts], states[0])
        return result if self.inertia is None else result + self.system.weighted(self.inertia, states[0])

    @cached_property
    def terms(self) -> list[JacobianTerm]:
        """The local terms: all but those that pass through an integral or a convolution."""
        terms = [
            JacobianTerm(
                groups[row], block.gathers[unknown], broadcast(coefficient, (self.batch, *block.shape), self._state)
            )
            for part, (block, groups) in zip(self.parts, self.system.blocks)
            for (row, unknown), coefficient in part.coefficients.items()
            if unknown < len(block.gathers)
        ]
        if self.inertia is not None:
            for (group, gather), factor in zip(self.system.own_values, self.inertia):
                terms.append(JacobianTerm(group, gather, np.full((self.batch, *self.system.row_shapes[group]), factor)))
        return terms

    @cached_property
    def pattern(self) -> Pattern:
        """The sparsity pattern of the local terms. It depends on no state, so it is kept with the mesh."""
        system = self.system

        def find() -> Pattern:
            layouts = tuple(_layout(system, term.group, term.gather) for term in self.terms)
            return (_shared_pattern if system.size <= _SHARED_UNKNOWNS else _pattern)(layouts, system.size)

        return system.mesh.remember(("pattern", system.plan, self.inertia is None), find)

    def factor(self, values: Any) -> Direct:
        """Factorises the matrices with these stored values, given as (matrices, entries). Raises LinAlgError.

        A large problem in one dimension gets a banded solver if its band is narrow.

        `system.partners` gives each row's likely pivot, the unknown at its place, by which the rows are ordered.
        """
        system = self.system
        pattern = self.pattern
        where = (pattern.rows, pattern.columns)
        band = None
        if len(system.plan.grid) == 1 and not system.mesh.equispaced and system.size > DENSE_SIZE:
            band = pattern.band(system.partners)
        narrow = band if band and band.height <= _HIGHEST_BAND else None
        return factor_sparse(*where, values, system.size, system.partners, narrow)

    @cached_property
    def entries(self) -> Any:
        """The stored values, as (batch, order along the march, entries)."""
        pattern = self.pattern
        coefficients = join([term.coefficient.reshape(self.batch, -1) for term in self.terms], 1)
        count = len(pattern.rows)
        products = coefficients[:, pattern.sites] * like(pattern.weights, coefficients)
        return sum_into(pattern.places, products, self.depth * count).reshape(self.batch, self.depth, count)

    def dense_with_nonlocal(self) -> Floats:
        """All terms, as (order along the march, rows, columns), from the products with unit vectors."""
        size = self.system.size
        matrices = np.empty((self.depth, size, size))
        for order in range(self.depth):
            for start in range(0, size, _COLUMNS_AT_ONCE):
                units = np.eye(min(_COLUMNS_AT_ONCE, size - start), size, start)
                changes = [units * (other == order) for other in range(self.depth)]
                matrices[order, :, start : start + _COLUMNS_AT_ONCE] = self.product(changes).T
        return matrices


def _layout(system: GridEquations, group: int, gather: Gather) -> _TermLayout:
    sites = system.row_shapes[group]
    stencils = tuple(gather.stencils.get(axis) for axis in range(1, 1 + len(sites)))
    return _TermLayout(system.rows[group].start, sites, gather.columns.start, gather.order, stencils)


def _pattern(terms: tuple[_TermLayout, ...], size: int) -> Pattern:
    """Lists every entry of every term, and finds the distinct places that they take in a matrix of this size."""
    parts = []
    offset = 0
    for term in terms:
        sites, columns, weights = _kronecker_entries(term)
        orders = np.full(len(sites), term.order)
        parts.append((sites + term.first_row, columns + term.first_column, orders, sites + offset, weights))
        offset += prod(term.sites)
    rows, columns, orders, sites, weights = map(np.concatenate, zip(*parts))
    keys, places = np.unique(columns * size + rows, return_inverse=True)
    return Pattern(keys % size, keys // size, sites, weights, places + len(keys) * orders)


_shared_pattern = lru_cache(maxsize=16)(_pattern)


def gather_entries(system: GridEquations, group: int, gather: Gather) -> tuple[Index, Index, Floats]:
    """The rows, columns and weights of a gather to the sites of a group of rows."""
    term = _layout(system, group, gather)
    sites, columns, weights = _kronecker_entries(term)
    return sites + term.first_row, columns + term.first_column, weights


def _kronecker_entries(term: _TermLayout) -> tuple[Index, Index, Floats]:
    """The rows, columns and weights of the Kronecker product of a term's stencils."""
    rows = np.zeros(1, np.intp)
    columns = np.zeros(1, np.intp)
    weights = np.ones(1)
    for stencil, count in zip(term.stencils, term.sites):
        row, column, weight = stencil.entries if stencil else (np.zeros(1, np.intp), np.zeros(1, np.intp), np.ones(1))
        if (stencil.rows if stencil else 1) < count:  # the same value serves every site along this axis
            row = np.repeat(np.arange(count), len(row))
            column = np.tile(column, count)
            weight = np.tile(weight, count)
        rows = np.add.outer(rows * count, row).ravel()
        columns = np.add.outer(columns * (stencil.size if stencil else 1), column).ravel()
        weights = np.multiply.outer(weights, weight).ravel()
    return rows, columns, weights
