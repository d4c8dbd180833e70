"""The exact derivatives of the collocation equations by the unknowns of a fit.

The unknowns of a fit, p, are constants and the coefficients of unknown functions, each a `Series`. A `Form` is a list
of compiled expressions, and a `Block` evaluates one on a mesh. Its sites are the points at which it does so, and its
`gathers` read the fields there. A `Point` is not a place: it holds a batch of states and their time derivatives, each
as (batch, unknowns), with their times and parameters. Data that jump inside cells are `Projected`: they enter by their
L2 projection.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.grid.blocks import Block
from pdsl.compiler.grid.forms import Form, initial_forms
from pdsl.compiler.grid.projection import Projected
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.symbols import Series, partial
from pdsl.solvers.discretisation.parameter_derivatives import (
    ParameterJacobian,
    SymbolicDerivatives,
    Values,
    as_parameters,
    flattened,
)

if TYPE_CHECKING:
    from pdsl.solvers.collocation.discretisation import SplineCollocation


def parameter_jacobian(system: SplineCollocation) -> ParameterJacobian:
    """What differentiates these equations by the unknowns of a fit: symbolically if it can, or else by differences.

    It cannot where an unknown function lies in projected data, whose terms are not pointwise.
    """
    forms = [form for form, _ in system.layout.forms] + [form for *_, form in initial_forms(system.plan)]
    if any(term.func == Projected and term.has(Series) for form in forms for term in form.terms):
        return ParameterJacobian(system)
    return ExactParameterJacobian(system)


class ExactParameterJacobian(ParameterJacobian):
    """Evaluates the symbolic derivatives of each block's expressions at that block's sites."""

    precision = 1e-7
    system: SplineCollocation

    def __init__(self, system: SplineCollocation) -> None:
        super().__init__(system)
        self._derived_blocks: dict[Block, Block] = {}

    def of_residual(self, point: Point, values: Values) -> Floats:
        """∂F/∂p at the point's states and times, as (batch, rows, unknowns of the fit)."""
        jacobian = np.zeros((len(point.states[0]), self.system.size, len(flattened(values))))
        for derivatives, views, results in self._by_block(jacobian, point):
            derivatives.add_into(views, results, values)
        return jacobian

    def transposed(self, point: Point, values: Values, weights: Floats) -> Floats:
        """Contracts ∂F/∂p with weights given as (batch, rows, columns), without forming it."""
        total = np.zeros((weights.shape[-1], len(flattened(values))))
        for derivatives, views, results in self._by_block(weights, point):
            total += derivatives.contract(views, results, values)
        return total

    def of_initial(self, time: Floats, values: Values) -> Floats:
        """The derivatives of the initial states, as (order in time, unknowns, unknowns of the fit)."""
        system = self.system
        assert system.plan.march
        count = len(flattened(values))
        jacobian = np.zeros((system.plan.march.depth + 1, system.size, count))
        point = Point(list(np.zeros((len(jacobian), 1, system.size))), time, as_parameters(values))
        for name, order, block in self._initial_blocks:
            derivatives, results = self._evaluated(block, point)
            own = np.zeros((1, *block.shape, count))
            derivatives.add_into([own], results, values)
            if block.gathers:  # the value is given in terms of earlier ones, whose derivatives it carries on
                carried = block.linearise(point).apply(list(jacobian.swapaxes(1, 2)))[0]
                own[0] += np.moveaxis(np.broadcast_to(carried, (count, *block.shape)), 0, -1)
            jacobian[order, system.columns[name]] = own.reshape(-1, count)
            if self._starts_are_chained:
                point.states[order][:, system.columns[name]].reshape(1, *block.shape)[...] = block.values(point)[0]
        return jacobian[:-1]

    @cached_property
    def _initial_blocks(self) -> list[tuple[str, int, Block]]:
        """Each field and order in time, with the block that gives its initial value."""
        system = self.system
        forms = initial_forms(system.plan)
        return [(name, order, Block(form, system.mesh, system.columns)) for name, order, form in forms]

    @cached_property
    def _starts_are_chained(self) -> bool:
        """Whether some initial value is given in terms of another field's."""
        return any(block.gathers for *_, block in self._initial_blocks)

    def _by_block(self, rows: Floats, point: Point) -> Iterator[tuple[SymbolicDerivatives, list[Floats], list[Any]]]:
        """For each block that has unknowns: its derivatives, its views of (batch, rows, columns), and their values.

        `rows` is the array of (batch, rows, columns). Each view is one equation's or condition's part of it, as (batch,
        *sites, columns), and writes through to it.
        """
        for block, groups in self.system.blocks:
            derivatives, results = self._evaluated(block, point)
            if results:
                views = [rows[:, self.system.rows[group]].reshape(len(rows), *block.shape, -1) for group in groups]
                yield derivatives, views, results

    def _evaluated(self, block: Block, point: Point) -> tuple[SymbolicDerivatives, list[Any]]:
        """The derivatives of a block's expressions, and their values at the point."""
        derivatives, form = _derived(block.form)
        if not derivatives.expressions:
            return derivatives, []
        if block not in self._derived_blocks:
            self._derived_blocks[block] = Block(form, self.system.mesh, self.system.columns)
        return derivatives, self._derived_blocks[block].values(point)


@lru_cache(maxsize=256)
def _derived(form: Form) -> tuple[SymbolicDerivatives, Form]:
    """A form's derivatives by the unknowns, compiled once for all meshes."""
    derivatives = SymbolicDerivatives(form.plan.statement, form.expressions, _by_constant)
    return derivatives, Form(form.plan, derivatives.expressions, form.sites)


def _by_constant(expression: Expr, constant: Expr) -> Expr:
    """The expression's derivative by a constant. A projected term is differentiated inside its projection."""
    parts = []
    for term in sympy.Add.make_args(expression):
        if term.has(constant):
            is_projected = term.func == Projected
            parts.append(Projected(partial(term.args[0], constant)) if is_projected else partial(term, constant))
    return sympy.Add(*parts)
