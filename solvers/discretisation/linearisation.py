"""The derivatives of discrete equations F(t, y, y′, …) by y, y′, …, as the solvers use them.

A change that grows as exp(s t) changes F by the matrix polynomial J0 + s J1 + s² J2 + …, where s is called the shift.
A steady problem has J0 alone, and an implicit step solves with a few complex shifts.

A `Point` is not a place: it holds a batch of states and their time derivatives, each as (batch, unknowns), with their
times and parameters. A member is one state of that batch. A jet variable is a field or one of its derivatives, taken as
a symbol. Sites are points inside the domain at which the coefficients are sampled, and a site's share is the fraction
of the domain that it stands for. A march is an integration in time, or along the coordinate that plays its part.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sympy import Expr

from pdsl.compiler.plan import Plan
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms, partial
from pdsl.numerics.linear import Direct, factor_sparse

if TYPE_CHECKING:
    from pdsl.solvers.discretisation.interface import Discretisation

Index = NDArray[np.intp]


@dataclass(frozen=True)
class Coefficient:
    """One term of the linearised equations as they are written: `values` times a jet variable."""

    field: str  # whose equation or condition it is in
    jet: JetVariable
    rate: int  # how often the jet variable is differentiated along the march
    values: Floats  # as (batch, *sites)
    condition: int | None = None  # None in the equation, and otherwise a number that the terms of one condition share
    normal: str | None = None  # the coordinate that is fixed in that condition


class SiteLine(NamedTuple):
    """How one coordinate varies along an axis of a coefficient's values."""

    axis: int
    points: Floats
    shares: Floats


class Linearisation(ABC):
    """The matrices J0, J1, … at each member of a point's batch. They all have one pattern of entries."""

    system: Discretisation
    depth: int  # the number of matrices in the polynomial
    batch: int

    @property
    @abstractmethod
    def places(self) -> tuple[Index, Index]:
        """The rows and the columns of the entries, sorted by column and then by row."""

    @property
    @abstractmethod
    def entries(self) -> Any:
        """The matrices' values at `places`, as (batch, depth, entries)."""

    @property
    @abstractmethod
    def coefficients(self) -> list[Coefficient]:
        """The terms of the equations, and of any conditions, at the discretisation's sites. Integrals are left out."""

    @abstractmethod
    def with_inertia(self, factors: Floats) -> Linearisation:
        """A copy with each field's value, times its factor, added to its equation, as a step in pseudo-time needs."""

    def reweighted(self, leading: float, others: float) -> Linearisation | None:
        """A copy with the factor `leading` on the equations' highest derivatives, and `others` on all other terms.

        None if this discretisation cannot tell them apart.
        """
        return None

    def site_shares(self, shape: tuple[int, ...]) -> Floats:
        """The share of the domain that each value of a coefficient of this shape stands for."""
        return np.broadcast_to(self.system.sites.shares, shape)

    def site_lines(self) -> list[SiteLine]:
        """The sites' positions along each coordinate. Scattered sites have one array axis, along which all vary."""
        sites = self.system.sites
        return [SiteLine(1, sites.points[name], sites.shares) for name in self.system.plan.grid]

    def matrices(self, member: int = 0) -> list[sparse.csc_array]:
        """J0, J1, … of one member of the batch."""
        return [self.matrix(values) for values in self.entries[member]]

    def matrix(self, values: Floats) -> sparse.csc_array:
        """The matrix that has these values at `places`."""
        size = self.system.size
        rows, columns = self.places
        return sparse.csc_array((values, rows, columns.searchsorted(np.arange(size + 1))), (size, size), copy=True)

    def product(self, changes: Sequence[Floats]) -> Floats:
        """The change of F for real changes of y, y′, …, each as (count, unknowns). The batch must be one."""
        return np.asarray(sum(matrix @ change.T for matrix, change in zip(self._first_matrices, changes))).T

    @cached_property
    def _first_matrices(self) -> list[sparse.csc_array]:
        """Those of the batch's first member, kept for repeated products."""
        return self.matrices()

    def apply(self, changes: Any, shifts: Any) -> Any:
        """The product of the polynomial at each shift with a change, as (shifts, unknowns). Both may be complex."""
        states = [changes, *(changes * shifts[:, None] ** order for order in range(1, self.depth))]
        if not np.iscomplexobj(states[-1]):
            return self.product(states)
        halves = self.product([np.concatenate([state.real, state.imag]) for state in states])
        return halves[: len(changes)] + 1j * halves[len(changes) :]

    def factor(self, values: Any) -> Direct:
        """Inverts the matrices that have these entries, given as (matrices, entries). Raises LinAlgError."""
        return factor_sparse(*self.places, values, self.system.size, np.arange(self.system.size))

    def dense(self) -> Floats:
        """The matrices as a dense array of (batch, depth, rows, columns)."""
        matrices = np.zeros((self.batch, self.depth, self.system.size, self.system.size))
        matrices[:, :, *self.places] = self.entries
        return matrices

    @cached_property
    def reactions(self) -> Floats:
        """The mean coefficients of the terms with no derivative in space, as (depth, equations, fields).

        They say how the equations answer a uniform change. They are those of the last member of the batch.
        """
        names = list(self.system.columns)
        matrices = np.zeros((self.depth, len(names), len(names)))
        for term in self.coefficients:
            if term.condition is None and len(term.jet.derivative) == term.rate and not term.jet.at:
                last = term.values[-1]
                matrices[term.rate, names.index(term.field), names.index(term.jet.field)] += last.sum() / last.size
        return matrices


class SparseLinearisation(Linearisation):
    """From scipy's matrices: for each member of the batch, J0, J1, …, as many as the point has states."""

    def __init__(self, system: Discretisation, point: Point, matrices: Sequence[Sequence[Any]]) -> None:
        """Keeps the matrices by columns. `point` is where they were taken, and where `coefficients` are sampled."""
        self.system = system
        self.point = point
        self.depth = len(point.states)
        self.batch = len(matrices)
        self._matrices = [[sparse.csc_array(matrix) for matrix in member] for member in matrices]

    def matrices(self, member: int = 0) -> list[sparse.csc_array]:
        return self._matrices[member]

    @cached_property
    def _keys(self) -> NDArray[np.int64]:
        """The sorted keys, column * size + row, of all places at which any of the matrices has an entry."""
        keys = np.sort(np.concatenate([_keys(matrix) for member in self._matrices for matrix in member]))
        return np.asarray(keys[np.diff(keys, prepend=-1) > 0])  # numpy's unique hashes, which is slower

    @cached_property
    def places(self) -> tuple[Index, Index]:
        """The rows and the columns at which any of the matrices has an entry, sorted by column and then by row."""
        return self._keys % self.system.size, self._keys // self.system.size

    @cached_property
    def entries(self) -> Floats:
        """Each matrix's values on the common pattern, as (batch, depth, entries)."""

        def on_the_pattern(matrix: sparse.csc_array) -> Floats:
            return np.bincount(np.searchsorted(self._keys, _keys(matrix)), matrix.data, len(self._keys)).astype(float)

        return np.array([[on_the_pattern(matrix) for matrix in member] for member in self._matrices])

    @cached_property
    def coefficients(self) -> list[Coefficient]:
        """The equations' symbolic derivatives by their jet variables, evaluated at the discretisation's sites."""
        march = self.system.plan.march
        partials = _partials(self.system.plan)
        sampler = self.system.cached_sampler(tuple(partials.values()))
        shape = (self.batch, *sampler.shape)
        return [
            Coefficient(field, jet, jet.order(march.coordinate) if march else 0, np.broadcast_to(values, shape))
            for (field, jet), values in zip(partials, sampler.values(self.point))
        ]

    def with_inertia(self, factors: Floats) -> Linearisation:
        """With the mass matrix, times each field's factor, added to J0."""
        inertia = self.system.mass @ sparse.diags_array(self.system.spread(factors))
        matrices = [[first + inertia, *others] for first, *others in self._matrices]
        return type(self)(self.system, self.point, matrices)


def _keys(matrix: sparse.csc_array) -> NDArray[np.int64]:
    """For each stored entry, its column times the size plus its row, which sorts by column."""
    columns = np.repeat(np.arange(matrix.shape[1], dtype=np.int64), np.diff(matrix.indptr))
    return np.asarray(columns * matrix.shape[0] + matrix.indices)


@lru_cache(maxsize=8)
def _partials(plan: Plan) -> dict[tuple[str, JetVariable], Expr]:
    """The derivative of each field's equation by each jet variable in it, unless it involves an integral."""
    found = {}
    for name, field in plan.fields.items():
        for jet in jet_variables(field.residual):
            is_bound = any(isinstance(place, str) for _, place in jet.at)  # to the variable of an integral
            derivative = 0 if is_bound else partial(field.residual, jet.symbol)
            if derivative != 0 and not nonlocal_terms(derivative):
                found[name, jet] = derivative
    return found
