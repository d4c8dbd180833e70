"""A plan's expressions, compiled once and grouped by the sites where they are evaluated.

The plan says which equation and conditions govern each field. A site is a place where an expression is evaluated, such
as the Gauss points of the cells. A row is one discrete equation. The constraints are the rows that match a quantity
between cells or close an end of an axis. A jet variable is a field or one of its derivatives, taken as a plain symbol.
A `Kernel` is a list of expressions compiled to a function. The nonlocal terms are integrals, convolutions, and the
projections and differences of `projection.py`. The march is the stepping along one coordinate, usually time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import sympy
from sympy import Expr

from pdsl.compiler.enclosure.nonlinearities import Nonlinearities
from pdsl.compiler.enclosure.subterms import balanced_parts
from pdsl.compiler.grid.axis_mesh import GAUSS, WITH_ENDS, AxisSites
from pdsl.compiler.grid.integrals import PointwiseIntegral, is_pointwise, origin_of
from pdsl.compiler.grid.plan import GridPlan
from pdsl.compiler.grid.product_integration import ProductRule, split_kernels
from pdsl.compiler.grid.projection import Difference, InexactJacobian, Projected, difference_fluxes, project_jumps
from pdsl.kernel.evaluator import Kernel
from pdsl.language.calculus import bound_coordinates
from pdsl.language.symbols import (
    Floor,
    If,
    Integral,
    JetVariable,
    atoms_in,
    jet_variables,
    nonlocal_terms,
    partial,
    symbol,
    symbols_in,
)


class Form:
    """Expressions at the tensor product of `sites`, compiled for any mesh. A `Block` evaluates them on one.

    Their arrays have a batch axis, one axis for each coordinate of the grid, and one for each variable of the enclosing
    integrals, which `bound` lists with the coordinate that it runs along, if any.

    The kernels take the values of `inputs`: the coordinates, the jet variables, and the nonlocal `terms`. Each of those
    terms has an `inner` form for its operands.
    """

    def __init__(
        self,
        plan: GridPlan,
        expressions: Sequence[Expr],
        sites: Mapping[str, AxisSites],
        bound: Sequence[tuple[str, str | None]] = (),
        residuals: bool = False,
    ) -> None:
        """Compiles the expressions. `residuals` says that they vanish at a solution: see `balanced_parts`."""
        self._are_residuals = residuals
        self.plan = plan
        self.sites = sites
        self.bound = tuple(bound)
        # These are differentiated, and `_evaluated` are evaluated.
        # `InexactJacobian(e, model)` has the value of `e` and the derivative of `model`.
        self.expressions = [e.args[1] if e.func == InexactJacobian else e for e in expressions]
        self.dimensions = (*plan.grid, *dict(bound))
        whole = sympy.Tuple(*expressions)
        self.terms = [*nonlocal_terms(whole), *sorted(atoms_in(whole, Projected, Difference), key=str)]
        local = whole.xreplace({term: sympy.Dummy() for term in self.terms}) if self.terms else whole
        self.jet_variables = jet_variables(local)
        present = symbols_in(local)
        self.coordinates = [name for name in (*plan.statement.domain, *dict(bound)) if symbol(name) in present]
        self.unknowns = [*(jet.symbol for jet in self.jet_variables), *self.terms]
        self.inputs = [*map(symbol, self.coordinates), *self.unknowns]
        self._evaluated = [e.args[0] if e.func == InexactJacobian else e for e in expressions]
        self.kernel = Kernel(plan.statement, self._evaluated, self.inputs)
        self.pointwise = {term: PointwiseIntegral(plan.statement, term) for term in self.terms if is_pointwise(term)}
        self.rules: dict[Expr, list[ProductRule]] = {}  # of each integral along a field, one for each inner expression
        self.inner = [self._inner(term) for term in self.terms]
        self.places = (*plan.statement.domain, *dict(bound))  # on which the limits of an integral may depend
        self.limits = [Kernel(plan.statement, term.args[2:], [*map(symbol, self.places)]) for term in self.terms]

    def _inner(self, term: Expr) -> Form:
        """The form of a nonlocal term's operands, at the sites where the term needs them."""
        if term.func == Difference:
            return Form(self.plan, term.args[:1], {**self.sites, term.args[1].name: WITH_ENDS})
        if term.func == Projected:
            return Form(self.plan, term.args, dict.fromkeys(self.sites, GAUSS))
        if term.func != Integral:
            # A convolution reads its operand all over space.
            sites = {**self.sites, **dict.fromkeys(self.plan.statement.space, GAUSS)}
            return Form(self.plan, [term.args[1]], sites, self.bound)
        if term in self.pointwise:
            return Form(self.plan, [jet.symbol for jet in self.pointwise[term].jet_variables], self.sites, self.bound)
        statement = self.plan.statement
        integrand, bound = term.args[:2]
        along = min(bound_coordinates(term), default=None)
        operands = [integrand]
        if along:
            parts = split_kernels(integrand, bound, [*map(symbol, (*statement.domain, *statement.parameters))])
            origin = origin_of(statement, term)
            self.rules[term] = [ProductRule(statement, kernel, bound, along, origin) for kernel in parts]
            operands = list(parts.values())
        return Form(self.plan, operands, self.sites, [*self.bound, (bound.name, along)])

    @cached_property
    def unprojected(self) -> tuple[Expr, ...]:
        """The expressions as they were before the data that jump inside cells were projected.

        Such data enter the rows by their L2 projection, which has no value at a single site.
        """
        if not any(term.func == Projected for term in self.terms):
            return tuple(self.expressions)
        return tuple(sympy.Tuple(*self.expressions).replace(Projected, lambda operand: operand))

    @cached_property
    def partials(self) -> dict[tuple[int, int], Expr]:
        """The nonzero partial derivatives of the expressions by the `unknowns`, keyed by the numbers of both."""
        found = {}
        columns: dict[Expr, list[int]] = {}  # of the unknowns that hold each jet variable
        for column, unknown in enumerate(self.unknowns):
            for jet in jet_variables(unknown):
                columns.setdefault(jet.symbol, []).append(column)
        for row, expression in enumerate(self.expressions):
            for column in sorted({column for atom in symbols_in(expression) for column in columns.get(atom, ())}):
                if (change := partial(expression, self.unknowns[column])) != 0:
                    found[row, column] = change
        return found

    @cached_property
    def partial_kernel(self) -> Kernel:
        """Takes the values of `inputs` to those of `partials`."""
        return Kernel(self.plan.statement, list(self.partials.values()), self.inputs)

    @cached_property
    def nonlinear_jets(self) -> frozenset[JetVariable]:
        """The jet variables that the derivatives depend on."""
        return frozenset(jet for change in self.partials.values() for jet in jet_variables(change))

    @cached_property
    def linear(self) -> bool:
        """Whether the expressions are affine in the fields. A switch on a field has no slope, yet is not affine."""
        switched = any(jet_variables(term.args[0]) for e in self.expressions for term in atoms_in(e, If, Floor))
        inside = [form.linear for form in self.inner] + [integral.linear for integral in self.pointwise.values()]
        return not switched and not self.nonlinear_jets and all(inside)

    @cached_property
    def has_constant_slopes(self) -> bool:
        """Whether the derivatives by the fields depend on nothing but the place, as those of most constraints do."""
        march = self.plan.march
        return self.linear and not (self.terms or self.bound or (march and self.jacobian_has(march.coordinate)))

    @cached_property
    def nonlinearities(self) -> Nonlinearities:
        """The terms that may peak between nodes.

        Data count only under an integral. Elsewhere the first mesh and the ends of the steps resolve them.
        """
        parts = self._evaluated
        if self._are_residuals:
            parts = [part for residual in parts for part in balanced_parts(residual)]
        return Nonlinearities(self.plan.statement, parts, self.inputs, with_data=bool(self.bound))

    @cached_property
    def may_be_unresolved(self) -> bool:
        """Whether a term may peak between its nodes, or between those of one of its nonlocal terms."""
        return bool(self.nonlinearities) or any(form.may_be_unresolved for form in self.inner)

    def jacobian_has(self, name: str) -> bool:
        """Whether the derivative by the fields depends on this coordinate.

        A nonlocal term that holds a field counts if it has the coordinate anywhere.
        """
        return any(
            change.has(symbol(name))
            for change in (*self.partials.values(), *(t for t in self.terms if jet_variables(t)))
        )


@dataclass(frozen=True)
class RowGroup:
    """A block of one field's rows: its equation, or, if `axis` is set, constraints along that axis."""

    field: str
    axis: str | None


@dataclass(frozen=True)
class RowLayout:
    """Every form with the number of the group that each of its expressions adds to."""

    groups: list[RowGroup]
    forms: list[tuple[Form, list[int]]]


@lru_cache(maxsize=8)
def row_layout(plan: GridPlan, equispaced: frozenset[str]) -> RowLayout:
    """The rows of a plan, grouped into one form for each set of sites.

    Constraints along one axis hold at the Gauss points of the axes before it and at all nodes of those after it. That
    gives exactly one row for each node. The `equispaced` axes are periodic by construction, and need none.
    """
    groups: list[RowGroup] = []
    by_sites: dict[tuple[tuple[str, AxisSites], ...], list[tuple[Expr, int]]] = {}

    def add(group: RowGroup, *parts: tuple[Expr, Mapping[str, AxisSites]]) -> None:
        """Appends a group whose rows are the sum of these expressions, each at its own sites."""
        for expression, sites in parts:
            by_sites.setdefault(tuple(sorted(sites.items())), []).append((expression, len(groups)))
        groups.append(group)

    for name, field in plan.fields.items():
        residual = project_jumps(plan.statement, plan.grid, field.residual)
        if (correction := difference_fluxes(plan.lowered, field.coordinates, field.relation)) != 0:
            residual = InexactJacobian(residual + correction, residual)
        add(RowGroup(name, None), (residual, dict.fromkeys(field.coordinates, GAUSS)))
        for position, axis in enumerate(field.coordinates):
            if axis in equispaced:
                continue
            across = dict.fromkeys(field.coordinates[:position], GAUSS)
            across |= {later: AxisSites("nodes", field.orders[later]) for later in field.coordinates[position + 1 :]}
            for quantity in field.continuous[axis]:
                before = across | {axis: AxisSites("before")}
                after = across | {axis: AxisSites("after")}
                add(RowGroup(name, axis), (quantity, before), (-quantity, after))
            for end in field.ends[axis]:
                place = {} if end.place is None else {axis: AxisSites("point", end.place)}
                add(RowGroup(name, axis), (end.residual, across | place))
    forms = [
        (Form(plan, [e for e, _ in parts], dict(sites), residuals=True), [g for _, g in parts])
        for sites, parts in by_sites.items()
    ]
    return RowLayout(groups, forms)


@lru_cache(maxsize=8)
def initial_forms(plan: GridPlan) -> list[tuple[str, int, Form]]:
    """Each field's name, an order of derivative along the march, and the form of its starting values at the nodes.

    The guesses come first, so that an initial condition overwrites them.
    """
    values = [(name, 0, value) for name, value in plan.statement.guess.items()]
    values += [(start.field, start.order, start.value) for start in (plan.march.initial if plan.march else ())]
    forms = []
    for name, order, value in values:
        nodes = {axis: AxisSites("nodes", own) for axis, own in plan.fields[name].orders.items()}
        forms.append((name, order, Form(plan, [project_jumps(plan.statement, plan.grid, value)], nodes)))
    return forms
