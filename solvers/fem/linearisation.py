"""Galerkin's equations linearised, with the matrices left as NGSolve has assembled them.

A `Point` is not a place: `states[k]` holds the k-th time derivative of a batch of states, as (batch, unknowns),
beside their `time` and `parameters`. The rates are those derivatives. The global numbers are the values and time
derivatives of the fields that do not depend on space, and the functionals, which are integrals or point values of
fields. A `Derivatives` gives the Jacobian by rate k as the sparse matrix of `entries[k]`, plus `by_globals @
globals_by[k]`, which passes through the global numbers.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.solvers.discretisation.linearisation import Linearisation, SparseLinearisation
from pdsl.solvers.fem.assembly import Derivatives

if TYPE_CHECKING:
    from pdsl.solvers.fem.discretisation import Galerkin


class GalerkinLinearisation(SparseLinearisation):
    """`members` has the derivatives at each member of the batch.

    They are assembled only if asked for, as are scipy's matrices. The checks of a march read only the `coefficients`.
    """

    system: "Galerkin"

    def __init__(self, system: "Galerkin", point: Point, members: Sequence[Derivatives] | None = None) -> None:
        """Holds the point, and any derivatives that replace its own. `depth` counts the state and its rates."""
        self.system = system
        self.point = point._replace(states=[state.copy() for state in point.states])
        self.depth = len(point.states)
        self.batch = len(point.states[0])
        if members is not None:
            self.members = members

    @cached_property
    def members(self) -> Sequence[Derivatives]:
        return [self.system.derivatives(self.point.member(number)) for number in range(self.batch)]

    def product(self, changes: Sequence[Floats]) -> Floats:
        """Returns the Jacobian of the batch's first member, applied to changes of the state and of its rates."""
        return apply_derivatives(self.system, self.members[0], changes)

    def with_inertia(self, factors: Floats) -> Linearisation:
        """Returns a copy with the mass matrix, times each field's factor, added, as a step in pseudo-time needs."""
        system = self.system
        by_row = system.spread(factors)
        inertia = system.mass_entries * system.space.by_entry(by_row)
        # The column of a uniform field's own value is the one global number whose gradient is that unit vector.
        own_values = self.members[0].globals_by[0].T * system.is_uniform[:, None] * system.is_own_value
        members = [
            replace(
                own,
                entries=[own.entries[0] + inertia, *own.entries[1:]],
                by_globals=own.by_globals + by_row[:, None] * own_values,
            )
            for own in self.members
        ]
        return GalerkinLinearisation(system, self.point, members)

    @cached_property
    def _matrices(self) -> list[list[sparse.csc_array]]:  # type: ignore[override]
        """The Jacobians as scipy's matrices, by member and by rate.

        They leave out what passes from an integral into the equations of space, which would fill them.
        """
        kept = ~self.system.is_spread_integral

        def matrix(own: Derivatives, rate: int) -> Any:
            """Returns one member's sparse part for one rate, plus what passes through the global numbers that are
            kept.
            """
            local = self.system.space.scipy_matrix(own.entries[rate]).tocoo()
            through = (sparse.csr_array(own.by_globals[:, kept]) @ sparse.csr_array(own.globals_by[rate][kept])).tocoo()
            places = np.concatenate([local.row, through.row]), np.concatenate([local.col, through.col])
            return sparse.csc_array((np.concatenate([local.data, through.data]), places), shape=local.shape)

        return [[matrix(own, rate) for rate in range(self.depth)] for own in self.members]


def apply_derivatives(system: "Galerkin", derivatives: Derivatives, changes: Sequence[Floats]) -> Floats:
    """The change of the rows for changes of the state and of its rates, each as (count, unknowns)."""
    total = np.zeros(changes[0].shape)
    for entries, globals_by, change in zip(derivatives.entries, derivatives.globals_by, changes):
        total += (system.space.scipy_matrix(entries) @ change.T).T
        if len(globals_by):
            total += (change @ globals_by.T) @ derivatives.by_globals.T
    return total
