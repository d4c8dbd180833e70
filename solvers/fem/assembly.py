"""The residual of Galerkin's equations, and its derivatives.

A derivative is a sparse matrix plus one of low rank. The latter passes through the global numbers: the uniform fields,
and the functionals.

A state is the vector of all unknowns. A `Point` is not a place: `states[k]` holds the k-th time derivative of a
batch of states, as (batch, unknowns), beside their `time` and `parameters`. The k-th rate is that k-th derivative. A
uniform field does not depend on space, and has one unknown. A functional is a number that depends on a whole field:
an integral, or a value at a point. A constraint is a row that holds a Dirichlet condition in place of an equation. A
jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. The context holds the state and
the numbers that NGSolve's forms read. All sparse matrices share one pattern, so each is just an array of entries.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ngsolve
import numpy as np
from scipy import sparse
from sympy import Expr

from pdsl.compiler.levelsets import Mask
from pdsl.compiler.point import Point
from pdsl.compiler.weak.divergence import in_space
from pdsl.compiler.weak.form import NO_TEST, Integrand
from pdsl.compiler.weak.plan import Role
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable, partial, symbol
from pdsl.numerics.element_matrix import ElementGroup, ElementMatrix
from pdsl.solvers.fem.batched import BatchedIntegrals, can_be_batched
from pdsl.solvers.fem.element_groups import element_groups, has_first_derivatives_only
from pdsl.solvers.fem.integrals import FormContext, Integral
from pdsl.solvers.fem.point_loads import PointLoads
from pdsl.solvers.fem.space import ProductSpace

_SMALL = 100_000  # unknowns, up to which a form keeps its matrix even if only other parameters would need it again


@dataclass(frozen=True)
class Derivatives:
    """By the k-th rate of the state it is the matrix of `entries[k]`, plus `by_globals` times `globals_by[k]`."""

    entries: Sequence[Floats]
    by_globals: Floats  # as (rows, global numbers)
    globals_by: Floats  # as (rates, global numbers, unknowns)


class IntegralSum:
    """Some integrals, assembled together. They read the state that the context holds."""

    def __init__(self, context: FormContext, integrands: Sequence[Integrand]) -> None:
        """Prepares an integral for each integrand. NGSolve's forms are made when first needed, and kept."""
        self._context = context
        self._space = context.space
        self.integrals = [Integral(context, integrand) for integrand in integrands]
        self._linear_forms: dict[object, Any] = {}
        self._bilinear_forms: dict[tuple[object, ...], Any] = {}

    def vector(self, by: Expr | None = None) -> Floats:
        """The sum, or its derivative by a global number, for each test function."""
        total = np.zeros(self._space.size)
        for integral in self._active():
            terms = integral.integrand.terms if by is None else integral.integrand.partials.get(by)
            if terms:
                total += self._assembled(integral, by, terms)
        return total

    def _assembled(self, integral: Integral, key: object, terms: Mapping[JetVariable, Expr]) -> Floats:
        """Returns the integral of the terms against each test function, laid out as a state. `key` names the kept
        form.
        """
        space = self._space
        if (integral, key) not in self._linear_forms:
            form = self._linear_forms[integral, key] = ngsolve.LinearForm(space.product)
            for part in integral.linear(dict(terms)):
                form += part
        vector = np.zeros(space.size)
        vector[space.spatial] = self._linear_forms[integral, key].Assemble().vec.FV().NumPy()
        return vector

    def matrix(self, rate: int, empty_form: Callable[[], Any]) -> Any:
        """NGSolve's matrix of the derivative by this rate of the fields of space. A later call may overwrite it.

        `empty_form` makes the bilinear form that the integrals are added to, and so decides the matrix's pattern.
        """
        active = self._active()
        form = self._bilinear_forms.get((rate, *active))
        if form is None:
            form = empty_form()
            for integral in active:
                for part in integral.bilinear(self._partials(integral, rate)):
                    form += part
            if not self._space.form.has_constant_matrices or self._space.size < _SMALL:
                self._bilinear_forms[rate, *active] = form
        return form.Assemble().mat

    @cached_property
    def by_place(self) -> tuple["IntegralSum", "IntegralSum"]:
        """The sum of the integrals over cells, and that of those over surfaces."""
        integrands = [integral.integrand for integral in self.integrals]
        in_cells = IntegralSum(self._context, [own for own in integrands if own.sign is None])
        return in_cells, IntegralSum(self._context, [own for own in integrands if own.sign is not None])

    def element_groups(self) -> list[ElementGroup] | None:
        """The derivative by the fields of space of integrals over cells, unassembled. None if it has no such form."""
        partials = {integral: self._partials(integral, 0) for integral in self._active()}
        if any(own.integrand.active is not None or not has_first_derivatives_only(partials[own]) for own in partials):
            return None
        return [group for own in partials if partials[own] for group in element_groups(self._space, own, partials[own])]

    def on_surfaces(self, rate: int) -> sparse.csr_array:
        """The derivative by this rate of integrals over surfaces, as scipy's matrix in the numbering of a state."""
        space = self._space
        if not any(self._partials(integral, rate) for integral in self.integrals):
            return sparse.csr_array((space.size, space.size))
        # A form of the boundary alone has a smaller pattern, and is much quicker to make.
        found = self.matrix(rate, lambda: ngsolve.BilinearForm(space.product, check_unused=False))
        values, columns, starts = map(np.array, found.CSR())
        counts = np.zeros(space.size + 1, np.intp)
        counts[1 + space.spatial] = np.diff(starts)
        return sparse.csr_array((values, space.spatial[columns], counts.cumsum()), (space.size, space.size))

    def total(self, by: Expr | None = None) -> float:
        """The value of a functional, or its derivative by a global number.

        A functional's integrand has no test function, so its one term has the key `NO_TEST`.
        """
        terms = [own.integrand.terms if by is None else own.integrand.partials.get(by) for own in self.integrals]
        return sum(integral.total(own[NO_TEST]) for integral, own in zip(self.integrals, terms) if own)

    def gradient(self, rate: int) -> Floats:
        """The derivative of a functional by this rate of the fields of space."""
        total = np.zeros(self._space.size)
        for integral in self.integrals:
            if partials := self._partials(integral, rate):
                total += self._assembled(integral, rate, {jet: terms[NO_TEST] for jet, terms in partials.items()})
        return total

    def _partials(self, integral: Integral, rate: int) -> dict[JetVariable, dict[JetVariable, Expr]]:
        """Returns the integrand's nonzero derivatives by those jet variables of fields of space that have this rate."""
        jets = {JetVariable.of(atom): terms for atom, terms in integral.integrand.partials.items() if terms}
        bases = self._space.bases
        return {jet: terms for jet, terms in jets.items() if jet and jet.field in bases and jet.order(TIME) == rate}

    def _active(self) -> list[Integral]:
        """Returns the integrals that are not zero in every cell at the present state, as stabilisation may be."""
        return [integral for integral in self.integrals if integral.update_active_cells()]


class Assembler:
    """Evaluates Galerkin's equations at one point after another, each a batch of one."""

    def __init__(self, space: ProductSpace) -> None:
        """Prepares the integrals, and lists in `globals` the symbols of the global numbers.

        `space` has the weak form, each field's basis (`bases`) and slice of the state (`columns`), and as `spatial` the
        positions in a state of the unknowns that NGSolve holds.
        """
        self._space = space
        self._form = space.form
        self._plan = space.form.plan
        self._context = FormContext(space)
        self._numbers: dict[str, Any] = {}  # what the context was last given
        self._make_integrals()
        rates = range(len(self._context.states))
        uniform = [JetVariable(name, (TIME,) * rate) for name in self._plan.having(Role.UNIFORM) for rate in rates]
        self.globals: list[Expr] = [*(jet.symbol for jet in uniform), *self._plan.functionals]

    def _make_integrals(self) -> None:
        """Makes the sums for the equations, the constraints and each functional, dropping any forms that were kept."""
        context = self._context
        self._equations = IntegralSum(context, self._form.equations)
        self._constraints = IntegralSum(context, self._form.constraints)
        self._functionals = {atom: IntegralSum(context, parts) for atom, parts in self._form.functionals.items()}

    def residual(self, point: Point) -> Floats:
        """Returns the residual of every row at the point, as (unknowns,)."""
        return self._residual(point, self._equations)

    def residuals(self, point: Point) -> Floats:
        """Returns the same for a batch, as (batch, unknowns). Most integrals over cells are taken for all at once.

        Where that gives no number NGSolve tries, since it takes a product with a switch that is off to be zero.
        """
        members = [point.member(number) for number in range(len(point.states[0]))]
        batched, others = self._batched
        in_cells = batched.vectors(point) * ~self._space.is_constraint
        if not np.isfinite(in_cells).all():
            return np.array([self.residual(member) for member in members])
        return in_cells + np.array([self._residual(member, others) for member in members])

    @cached_property
    def _batched(self) -> tuple[BatchedIntegrals, IntegralSum]:
        """The integrals of the equations that can be taken for a whole batch, and the others."""
        chosen = [part for part in self._form.equations if can_be_batched(self._space, part)]
        others = [part for part in self._form.equations if part not in chosen]
        return BatchedIntegrals(self._space, chosen), IntegralSum(self._context, others)

    def _residual(self, point: Point, equations: IntegralSum) -> Floats:
        """Returns the residual of every row, with only these integrals of the equations."""
        with self._space.threads():
            self._move_to(point)
            rows = self._rows(equations)
        rows[self._uniform_positions] = self._uniform_values()[0]
        return rows

    def surface_residual(self, point: Point) -> Floats:
        """Returns the part of the equations' residual that their natural conditions on the boundary make."""
        self._move_to(point)
        on_boundary = [part for part in self._form.equations if part.sign is not None and part.outside is None]
        return IntegralSum(self._context, on_boundary).vector()

    def derivatives(self, point: Point) -> Derivatives:
        """Returns the derivatives of the residual by the state and by each of its rates, at the point."""
        rates = range(len(point.states))
        with self._space.threads():
            self._move_to(point)
            return self._with_globals([self._entries(rate) for rate in rates], rates)

    def unassembled_derivatives(self, point: Point) -> tuple[Derivatives, ElementMatrix] | None:
        """Returns the derivatives by a steady state without their `entries`, and the matrix that stands for those.

        It is None if the equations have no such matrix, as where they are stabilised.
        """
        self._move_to(point)
        in_cells, natural = self._equations.by_place
        if not (groups := in_cells.element_groups()):
            return None
        is_equation = ~self._space.is_constraint
        remainder = _in_rows(natural.on_surfaces(0), is_equation)
        remainder = remainder + _in_rows(self._constraints.on_surfaces(0), ~is_equation)
        matrix = ElementMatrix(groups, remainder, is_equation, np.ones(self._space.size, bool))
        return self._with_globals([], range(1)), matrix

    def _with_globals(self, entries: Sequence[Floats], rates: range) -> Derivatives:
        """Returns the derivatives that have these sparse parts, with what passes through the global numbers."""
        by_globals = np.reshape([self._rows(self._equations, atom) for atom in self.globals], (-1, self._space.size)).T
        globals_by = [[self._gradient(atom, rate) for atom in self.globals] for rate in rates]
        by_globals[self._uniform_positions] = self._uniform_values()[1:].T
        return Derivatives(entries, by_globals, np.reshape(globals_by, (len(rates), -1, self._space.size)))

    def mass_entries(self, point: Point) -> Floats:
        """Returns the entries of the mass matrix, with the rows of the constraints left empty."""
        with self._space.threads():
            self._move_to(point)
            return self._equation_entries(IntegralSum(self._context, self._form.masses), 0)

    def mass_product(self, point: Point) -> Floats:
        """Returns the integrals of the point's fields of space against each test function."""
        with self._space.threads():
            self._move_to(point)
            return IntegralSum(self._context, self._form.masses).vector()

    def _rows(self, integrals: IntegralSum, by: Expr | None = None) -> Floats:
        """Returns the residual, or its derivative by the global number `by`. The rows of uniform fields are zero."""
        equations = integrals.vector(by)
        if self._form.point_loads:
            equations += self._point_loads.vector(self._numbers, self._parameters, by)
        return np.where(self._space.is_constraint, self._constraints.vector(by), equations)

    @cached_property
    def _point_loads(self) -> PointLoads:
        return PointLoads(self._space, self.globals)

    @property
    def _parameters(self) -> dict[str, Any]:
        """The parameters and the unknown functions that the context was last given."""
        names = (*self._plan.statement.parameters, *self._plan.statement.functions)
        return {name: self._numbers[name] for name in names if name in self._numbers}

    def _equation_entries(self, integrals: IntegralSum, rate: int) -> Floats:
        """Returns the entries of the integrals' derivative by this rate, with the rows of the constraints left
        empty.
        """
        matrix = integrals.matrix(rate, self._space.empty_form)
        self._space.adopt_pattern(matrix)
        entries = np.array(matrix.AsVector().FV().NumPy())
        entries[self._space.constraint_entries[0]] = 0.0
        return entries

    def _entries(self, rate: int) -> Floats:
        """Returns the entries of the derivative by this rate, for the rows of equations and of constraints alike."""
        space = self._space
        entries = self._equation_entries(self._equations, rate)
        constraints = self._constraints.on_surfaces(rate)
        if constraints.nnz:
            positions, rows, columns = space.constraint_entries
            entries[positions] = constraints[rows, columns]
        return entries

    # Global numbers

    def _move_to(self, point: Point) -> None:
        """Gives the forms the point's state, time and parameters, and the global numbers that follow from those."""
        space = self._space
        statement = self._plan.statement
        numbers = {**statement.parameters, **statement.expansions, **(point.parameters or {})}
        numbers[TIME] = point.time
        states = [state[0] for state in point.states]
        states += [np.zeros(space.size)] * (len(self._context.states) - len(states))
        for rate, (function, state) in enumerate(zip(self._context.states, states)):
            function.vec.FV().NumPy()[:] = state[space.spatial]
            for name in self._plan.having(Role.UNIFORM):
                numbers[JetVariable(name, (TIME,) * rate).symbol.name] = state[space.columns[name].start]
        # True if an unknown function's series has other terms than the forms were made for.
        if self._context.values.set(numbers):
            self._make_integrals()
        functionals = {atom.name: integrals.total() for atom, integrals in self._functionals.items()}
        for atom, (rate, row) in self._point_rows.items():
            functionals[atom.name] = row @ states[rate]
        self._context.values.set(functionals)
        self._numbers = numbers | functionals

    def functional_values(self, point: Point) -> dict[Expr, Floats]:
        """Returns each functional's value for each member of a batch."""
        values = []
        for number in range(len(point.states[0])):
            self._move_to(point.member(number))
            values.append([self._numbers[atom.name] for atom in self._plan.functionals])
        return dict(zip(self._plan.functionals, np.array(values, float).T))

    @cached_property
    def _point_rows(self) -> dict[Expr, tuple[int, Floats]]:
        """For each value at a point, the rate of the state that it reads, and its weights."""
        space = self._space
        rows = {}
        for atom, jet in self._plan.functionals.items():
            if isinstance(jet, JetVariable):
                place = space.mesh.cells.locate(np.array([[dict(jet.at)[name] for name in self._plan.grid]], float))
                row = np.zeros(space.size)
                axes = tuple(map(self._plan.grid.index, in_space(jet)))
                row[space.columns[jet.field]] = space.bases[jet.field].observe(place, axes).toarray()[0]
                rows[atom] = jet.order(TIME), row
        return rows

    def _gradient(self, atom: Expr, rate: int) -> Floats:
        """The derivative of a global number by this rate of the state."""
        space = self._space
        row = np.zeros(space.size)
        if atom in self._functionals:
            row = self._functionals[atom].gradient(rate)
            for name in self._plan.having(Role.UNIFORM):
                row[space.columns[name]] = self._functionals[atom].total(JetVariable(name, (TIME,) * rate).symbol)
        elif atom in self._point_rows:
            own_rate, weights = self._point_rows[atom]
            row = weights * (own_rate == rate)
        elif (jet := JetVariable.of(atom)) and jet.order(TIME) == rate:
            row[space.columns[jet.field]] = 1.0
        return row

    @cached_property
    def _uniform_positions(self) -> list[int]:
        return [self._space.columns[name].start for name in self._plan.uniform_rows]

    @cached_property
    def _uniform_kernel(self) -> Kernel:
        """The compiled rows of the uniform fields and their derivatives, as functions of time and the
        global numbers.
        """
        rows = list(self._plan.uniform_rows.values())
        partials = [partial(row, atom) for atom in self.globals for row in rows]
        return Kernel(self._plan.statement, [*rows, *partials], [symbol(TIME), *self.globals])

    def _uniform_values(self) -> Floats:
        """The rows of the uniform fields, and below them their derivatives by each global number."""
        if not self._plan.uniform_rows:
            return np.empty((1 + len(self.globals), 0))
        inputs = [self._numbers[name] for name in (TIME, *(atom.name for atom in self.globals))]
        values = self._uniform_kernel(*inputs, parameters=self._parameters)
        return np.array([np.ravel(value)[0] for value in values], float).reshape(1 + len(self.globals), -1)


def _in_rows(matrix: sparse.csr_array, rows: Mask) -> sparse.csr_array:
    """The matrix with zeros in all other rows."""
    return sparse.csr_array(sparse.diags_array(1.0 * rows) @ matrix)
