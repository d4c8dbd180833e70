"""The Jacobian of the collocation equations, as a `Linearisation`.

A term is a coefficient times a jet variable, which is a field or one of its derivatives. Coefficients are given at the
sites, the Gauss points, as (batch, *sites). A group is the rows of one equation, or, if it has an `axis`, of conditions
across that axis. A block evaluates the groups that share their sites, and `parts` holds each block's derivatives.
"""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pdsl.compiler.grid.jacobian import GridJacobian
from pdsl.fields.base import Floats
from pdsl.language.symbols import JetVariable
from pdsl.solvers.discretisation.linearisation import Coefficient, Index, Linearisation, SiteLine

if TYPE_CHECKING:
    from pdsl.solvers.collocation.discretisation import SplineCollocation


class CollocationJacobian(GridJacobian, Linearisation):
    """Products are taken stencil by stencil, and a matrix is assembled only if it is asked for."""

    system: SplineCollocation

    @property
    def places(self) -> tuple[Index, Index]:
        """The rows and the columns of the entries, sorted by column."""
        return self.pattern.rows, self.pattern.columns

    def dense(self) -> Floats:
        """The matrices as (batch, depth, rows, columns). Without a grid, each coefficient is an entry as it stands."""
        system = self.system
        if system.plan.grid or self.inertia is not None:
            return super().dense()
        matrices = np.zeros((self.batch, self.depth, system.size, system.size))
        for part, (block, groups) in zip(self.parts, system.blocks):
            for (row, unknown), coefficient in part.coefficients.items():
                if unknown < len(block.gathers):
                    gather = block.gathers[unknown]
                    matrices[:, gather.order, system.rows[groups[row]].start, gather.columns.start] += coefficient
        return matrices

    @cached_property
    def coefficients(self) -> list[Coefficient]:
        """The local terms, each with the field and the condition that it belongs to."""
        found = []
        for term in self.terms:
            group = self.system.layout.groups[term.group]
            condition = term.group if group.axis else None
            found.append(
                Coefficient(group.field, term.gather.jet, term.gather.order, term.coefficient, condition, group.axis)
            )
        return found

    def site_shares(self, shape: tuple[int, ...]) -> Floats:
        """The share of the domain that each value of a coefficient of this shape stands for."""
        grid = self.system.plan.grid
        shares = np.ones(shape)
        for position, name in enumerate(grid, 1):
            along = self.system.mesh.axis(name, 0).shares
            if len(along) == shape[position]:  # else the field does not vary along this axis
                shares *= along.reshape(-1, *[1] * (len(grid) - position))
        return shares

    def site_lines(self) -> list[SiteLine]:
        """For each coordinate, its array axis, its Gauss points and the fraction of its length that each stands for."""
        axes = [self.system.mesh.axis(name, 0) for name in self.system.plan.grid]
        return [SiteLine(position, axis.points, axis.shares) for position, axis in enumerate(axes, 1)]

    def with_inertia(self, factors: Floats) -> CollocationJacobian:
        """A copy with each field's value, times its factor, added to its equation."""
        other = self._without_caches()
        other.inertia = factors
        return other

    def reweighted(self, leading: float, others: float) -> CollocationJacobian:
        """A copy with one factor on the equations' highest derivatives, and another on all other terms."""
        other = self._without_caches()
        other.parts = []
        for part, (block, groups) in zip(self.parts, self.system.blocks):
            coefficients = {}
            for (row, column), value in part.coefficients.items():
                is_leading = column < len(block.gathers) and self._is_highest(groups[row], block.gathers[column].jet)
                coefficients[row, column] = value * (leading if is_leading else others)
            other.parts.append(replace(part, coefficients=coefficients))
        return other

    def _without_caches(self) -> CollocationJacobian:
        """A shallow copy that will work out its terms and its matrix anew."""
        other = copy(self)
        for name in ("terms", "pattern", "entries", "coefficients", "reactions"):
            vars(other).pop(name, None)
        return other

    def _is_highest(self, group: int, jet: JetVariable) -> bool:
        """Whether the jet variable is a leading derivative in that group's equation.

        Beside equations of higher order, one of the first does not count: it only defines an integral, such as a stream
        function.
        """
        fields = self.system.plan.fields
        least = 2 if max(field.order for field in fields.values()) > 1 else 1
        is_equation = self.system.layout.groups[group].axis is None
        return is_equation and not jet.at and len(jet.derivative) == fields[jet.field].order >= least
