"""Turns the conditions on one piece of a surface into terms of the weak form, whatever way they are written.

Integration by parts leaves each equation's normal flux q on the boundary. A condition c = 0 with normal derivatives
is a combination m.q of the fluxes, plus a rest. So the flux that meets it is q + dq with m.dq = -c, and there the
normal derivatives cancel. This is the numerical flux of Arnold, Brezzi, Cockburn and Marini, SIAM J. Numer. Anal. 39
(2002).

Conditions on values that decide whole fields are imposed by projection onto the boundary. Those that only tie fields
together, as a sliding wall does, become a stiff Robin condition, by the method of J. Nitsche, Abh. Math. Sem. Univ.
Hamburg 36 (1971).

A piece is a named patch of the boundary or of an interface. A jet variable is the symbol for a field or one of its
derivatives, such as u or u_xx. An `outer` one is taken on the far side of an interface. A diffusing field has second
derivatives in its equation, and so a flux. An advected one has only first derivatives, and a pressure enforces a
constraint such as div(U) = 0. A line is a condition as the user wrote it, which may have several components. A
surplus condition is not imposed, but is checked against the solution afterwards. `surface.values` evaluates a
symbolic matrix at sample points of the piece, from which ranks and zeros are judged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

import sympy
from sympy import Expr, S

from pdsl.compiler.orders import Unsupported
from pdsl.compiler.weak.algebra import Matrix, blocks, dot, jets_in, solve, transposed, with_exact_numbers
from pdsl.compiler.weak.axis import vanishing_on_axis
from pdsl.compiler.weak.divergence import DivergenceForm, in_space
from pdsl.compiler.weak.functionals import stretches
from pdsl.compiler.weak.plan import Role, WeakPlan
from pdsl.compiler.weak.surfaces import SurfaceSample, rank
from pdsl.language.errors import Origin, ProblemError
from pdsl.language.symbols import If, JetVariable, partial, symbol

PENALTY = symbol("penalty#")  # a multiple of the degree squared over the height of the cell at the surface

# Across an interface Nitsche's consistency terms cannot be assembled, so a tie is a plain penalty. With this further
# factor, the jump that it leaves and the digits that it loses are both about 1e-8 of the field's variation.
_TIE = 10**4

Terms = dict[JetVariable, Expr]  # what multiplies each derivative of each test function


@dataclass(frozen=True)
class LocalCondition:
    """`residual` is zero on the piece, at the times when `where` is 1. Those of one `origin` are one line's."""

    residual: Expr
    where: Expr = S.One
    origin: Origin | None = None
    number: int | None = None  # in the statement; None for a continuity that is implied


@dataclass
class SurfaceTerms:
    """What one piece adds to the weak form, with the numbers of the conditions that it could not impose."""

    natural: Terms = field(default_factory=dict)  # added to the equations
    essential: Terms = field(default_factory=dict)  # in place of the equations, for test functions on the piece
    surplus: list[int] = field(default_factory=list)  # the conditions that the others leave no room for


@dataclass(frozen=True)
class _FluxRow:
    """One equation for the change of the fluxes: weights.dq = -defect. With `is_value` the defect is penalised."""

    weights: list[Expr]
    defect: Expr
    condition: LocalCondition
    is_value: bool = False


class ConditionLowering:
    """Makes the terms for one piece. `forms` are the equations, with the coefficients of the subdomain just inside
    it.
    """

    def __init__(self, plan: WeakPlan, forms: Mapping[str, DivergenceForm], surface: SurfaceSample) -> None:
        """Finds the normal flux of each diffusing field's equation on the piece.

        `plan` has each field's role, and as `grid` the coordinates of space. Each form is div(flux) + source = 0.
        `surface` has the piece's outward normal and its sample points.
        """
        self._plan = plan
        self._forms = forms = {name: form.mapped(with_exact_numbers) for name, form in forms.items()}
        self._surface = surface
        self._simplify = surface.simplify
        self._diffusing = plan.having(Role.DIFFUSING)
        self._pressures = plan.having(Role.PRESSURE)
        # A unit step along the normal, in coordinates, has these partial derivatives.
        self._direction = [n * stretch for n, stretch in zip(surface.normal, stretches(plan.statement))]
        self._fluxes = [dot(forms[name].flux, self._direction) for name in self._diffusing]

    def on_boundary(self, conditions: Sequence[LocalCondition]) -> SurfaceTerms:
        """The terms on a piece of the outer boundary. Raises ProblemError if it lacks a condition.

        Conditions on values that decide whole fields become essential terms. The others give rows for the change dq of
        the fluxes, and q + dq is the natural term. If a condition on a flux holds for only part of the time, nothing is
        projected, and values are imposed by Nitsche's method.
        """
        terms = SurfaceTerms()
        on_values, on_fluxes = self._sorted(conditions, terms.surplus)
        rows = [self._flux_row(condition) for condition in on_fluxes]
        switches_kind = any(condition.where != 1 for condition in on_fluxes)
        projected, tying = ({}, on_values) if switches_kind else self._projections(on_values)
        ties = [self._value_row(condition) for condition in tying]
        replaced = self._replaced_equations(list(projected), [*ties, *rows])
        terms.essential = {JetVariable(replaced[name]): projected[name] for name in projected}
        fixed = [self._unchanged(name) for name in replaced.values() if name in self._diffusing]
        rows = self._independent([*fixed, *ties, *rows], terms.surplus)
        if not self._surface.values([[self._plan.weight]]).any():
            for name in vanishing_on_axis({name: self._forms[name] for name in self._diffusing}, self._surface):
                terms.essential.setdefault(JetVariable(name), JetVariable(name).symbol)
            return terms  # an axis has no area, so nothing flows through it
        rows += self._without_flux(rows)
        changes = self._solved(rows, [-row.defect * (PENALTY if row.is_value else 1) for row in rows])
        for name, flux, change in zip(self._diffusing, self._fluxes, changes):
            if name not in replaced.values():
                terms.natural[JetVariable(name)] = self._cancelled(flux + change)
        if ties:
            terms.natural = _added(terms.natural, self._symmetrising(rows))
        return terms

    def on_interface(self, conditions: Sequence[LocalCondition]) -> SurfaceTerms:
        """The terms between two subdomains. The flux is the same on both sides, and the conditions decide it."""
        for condition in conditions:
            if condition.where != 1 and condition.origin:
                raise Unsupported(f"{condition.origin.cite()} holds on an interface for only a part of the time")
        terms = SurfaceTerms()
        on_values, on_fluxes = self._sorted(conditions, terms.surplus)
        rows = self._independent([*map(self._flux_row, on_fluxes), *map(self._value_row, on_values)], terms.surplus)
        jumping = {jet.field for row in rows for jet in jets_in(row.defect) if jet.outer}
        continuous = [self._unchanged(name) for name in self._diffusing if name not in jumping]
        rows += continuous
        if self._rank(rows) < len(self._diffusing):
            raise self._missing(rows, "interface")
        changes = self._solved(rows, [S.Zero if row.is_value else -row.defect for row in rows])
        penalties = self._solved(rows, [-_TIE * PENALTY * row.defect if row.is_value else S.Zero for row in rows])
        for name, flux, change, penalty in zip(self._diffusing, self._fluxes, changes, penalties):
            if name in jumping:
                through = self._cancelled(flux + change)
                if any(row.is_value for row in rows):  # beside the penalty, what is left of the flux does not matter
                    through = through.xreplace({jet.symbol: S.Zero for jet in jets_in(through) if in_space(jet)})
                if any(map(in_space, jets_in(through + penalty))):
                    cited = next(row.condition.origin for row in rows if row.condition.origin)
                    raise Unsupported(f"{cited.cite()} holds derivatives on an interface that are not its flux")
                terms.natural[JetVariable(name)] = through + penalty
                terms.natural[JetVariable(name, outer=True)] = -through - penalty
        return terms

    # The kinds of condition

    def _sorted(
        self, conditions: Sequence[LocalCondition], surplus: list[int]
    ) -> tuple[list[LocalCondition], list[LocalCondition]]:
        """The conditions on values, and those on fluxes. Any other is added to `surplus`."""
        on_values = []
        on_fluxes = []
        for condition in conditions:
            residual = self._surface.with_normal(with_exact_numbers(condition.residual))
            condition = replace(condition, residual=residual)
            gradients = [jet for jet in jets_in(residual) if in_space(jet)]
            if self._surface.values([self._normal_partials(residual)]).any():
                on_fluxes.append(condition)
            elif gradients and self._surface.values([[partial(residual, jet.symbol) for jet in gradients]]).any():
                surplus.append(condition.number or 0)
            elif any(partial(residual, JetVariable(name).symbol) != 0 for name in self._prescribable):
                flat = residual.xreplace({jet.symbol: S.Zero for jet in gradients})  # their factors are zero
                on_values.append(replace(condition, residual=flat))
            elif self._simplify(residual) != 0:
                surplus.append(condition.number or 0)
        return on_values, on_fluxes

    @cached_property
    def _prescribable(self) -> list[str]:
        """The fields whose values a condition can set."""
        return self._plan.having(Role.DIFFUSING, Role.ADVECTED)

    def _normal_partials(self, expression: Expr) -> list[Expr]:
        """The derivatives by what a surface's own values leave open: each normal derivative, and each pressure."""
        slopes = [dot(self._gradient_partials(expression, name), self._direction) for name in self._diffusing]
        pressures = [partial(expression, JetVariable(name).symbol) for name in self._pressures]
        return [self._simplify(part) for part in (*slopes, *pressures)]

    def _gradient_partials(self, expression: Expr, name: str) -> list[Expr]:
        return [partial(expression, JetVariable(name, (coordinate,)).symbol) for coordinate in self._plan.grid]

    @cached_property
    def _normal_matrix(self) -> Matrix:
        """The `_normal_partials` of the fluxes, and then of the constraints that go with the pressures."""
        constraints = [self._forms[name].source for name in self._pressures]
        return [self._normal_partials(part) for part in (*self._fluxes, *constraints)]

    @cached_property
    def _stiffness(self) -> Matrix:
        """The derivatives of the fluxes by the normal derivatives."""
        count = len(self._diffusing)
        return [row[:count] for row in self._normal_matrix[:count]]

    # Rows for the change of the fluxes

    def _flux_row(self, condition: LocalCondition) -> _FluxRow:
        """Returns the row m.dq = -c for a condition on normal derivatives or on pressures.

        The weights m express the condition by the fluxes. Any multiple of a pressure's constraint that this takes is
        subtracted from c.
        """
        count = len(self._diffusing)
        partials = self._normal_partials(condition.residual)
        weights = self._combination(self._normal_matrix, partials)
        constraints = [self._forms[name].source for name in self._pressures]
        defect = condition.residual - dot(weights[count:], constraints)
        if any(0 in term.args[1:] for weight in weights for term in weight.atoms(If)):
            # At times it is a condition on values, as on a contact. Then Nitsche's row must stand in.
            as_value = self._value_row(condition).weights
            weights = [weight + other / PENALTY for weight, other in zip(weights, as_value)]
        return _FluxRow(weights[:count], defect, condition)

    def _value_row(self, condition: LocalCondition) -> _FluxRow:
        """Returns Nitsche's row for a condition on values.

        It treats each field's value in the condition as if it were that field's normal derivative.
        """
        partials = [partial(condition.residual, JetVariable(name).symbol) for name in self._diffusing]
        return _FluxRow(self._combination(self._stiffness, partials), condition.residual, condition, is_value=True)

    def _combination(self, matrix: Matrix, partials: Sequence[Expr]) -> list[Expr]:
        """The weights with which the rows of the matrix add up to these partial derivatives."""
        try:
            return [self._simplify(weight) for weight in solve(transposed(matrix), partials)]
        except ZeroDivisionError:
            raise Unsupported(f"its equations have no flux across the surface near {self._surface.place}") from None

    def _unchanged(self, name: str) -> _FluxRow:
        """The row that leaves one equation's flux as it is."""
        return _FluxRow([S(int(name == other)) for other in self._diffusing], S.Zero, LocalCondition(S.Zero))

    def _rank(self, rows: Sequence[_FluxRow]) -> int:
        """Returns how many of the rows are independent, as judged at the sample points."""
        return rank(self._surface.values([row.weights for row in rows])) if rows and self._diffusing else 0

    def _independent(self, rows: Sequence[_FluxRow], surplus: list[int]) -> list[_FluxRow]:
        """Without the rows that say nothing new of the fluxes. Their conditions are added to `surplus`.

        A line stays whole if all of it is new, though it has more components than it needs: on a curved wall, which of
        them is redundant varies from point to point.

        Rows whose conditions hold only at some times are kept too, since they may take turns.
        """
        kept: list[_FluxRow] = []
        for _, group in groupby(rows, lambda row: row.condition.origin):
            line = list(group)
            is_vacuous = [not any(row.weights) for row in line]
            is_new = self._rank([*kept, *line]) == self._rank(kept) + self._rank(line)
            for row, vacuous in zip(line, is_vacuous):
                takes_turns = any(own.condition.where != 1 for own in (row, *kept))
                if not vacuous and (is_new or takes_turns or self._rank([*kept, row]) > self._rank(kept)):
                    kept.append(row)
                elif row.condition.number is not None:
                    surplus.append(row.condition.number)
        return kept

    def _without_flux(self, rows: Sequence[_FluxRow]) -> list[_FluxRow]:
        """Rows for the equations that need no condition, since their diffusivity vanishes here."""
        missing: list[_FluxRow] = []
        for name, stiffness in zip(self._diffusing, self._stiffness):
            if self._rank([*rows, *missing, self._unchanged(name)]) > self._rank([*rows, *missing]):
                if self._surface.values([stiffness]).any():
                    raise self._missing(rows, "boundary")
                missing.append(self._unchanged(name))
        return missing

    def _missing(self, rows: Sequence[_FluxRow], place: str) -> Exception:
        """Returns the error for rows that leave some flux undetermined. `place` is 'boundary' or 'interface'."""
        if len(self._plan.grid) == 1:  # where the statement's own checks have counted the conditions
            return Unsupported(f"it needs conditions at each end, and {self._surface.place} has too few of its own")
        lacking = [name for name in self._diffusing if self._rank([*rows, self._unchanged(name)]) > self._rank(rows)]
        message = f"the {place} near {self._surface.place} lacks a condition on {' or '.join(lacking)}."
        if self._pressures:
            message += f" Where a fluid may pass, give the traction or {self._pressures[0]} too."
        return ProblemError(message)

    def _solved(self, rows: Sequence[_FluxRow], right: Sequence[Expr]) -> list[Expr]:
        """The change of the fluxes. More rows than fluxes are consistent, and are solved by least squares."""
        changes = [S.Zero] * len(self._diffusing)
        for numbers, columns in blocks([row.weights for row in rows]):
            matrix = [[rows[number].weights[column] for column in columns] for number in numbers]
            own_right = [right[number] for number in numbers]
            if len(numbers) > len(columns):
                conditions = [rows[number].condition for number in numbers]
                matrix, own_right = self._normal_equations(matrix, own_right, conditions)
            for column, change in zip(columns, solve(matrix, own_right)):
                changes[column] = change
        return changes

    def _normal_equations(
        self, matrix: Matrix, right: Sequence[Expr], conditions: Sequence[LocalCondition]
    ) -> tuple[Matrix, list[Expr]]:
        """Returns the matrix and the right side of the weighted least-squares normal equations.

        The rows of each line are scaled together to unit length, and count only at the times when it holds.
        """
        weighted = []
        for row, condition in zip(matrix, conditions):
            line = [own for own, other in zip(matrix, conditions) if other.origin == condition.origin]
            size = self._simplify(sympy.Add(*(dot(own, own) for own in line)))
            weighted.append([condition.where * entry / size for entry in row])
        columns = transposed(weighted)
        product = [[self._simplify(dot(column, other)) for other in transposed(matrix)] for column in columns]
        return product, [dot(column, right) for column in columns]

    def _cancelled(self, flux: Expr) -> Expr:
        """A flux without the gradients and the pressures that cancel in it."""
        flux = self._simplify.without(flux, [jet.symbol for jet in jets_in(flux) if in_space(jet)])
        for jet in jets_in(flux):
            flux = self._simplify.without(flux, [jet.symbol])
        return self._simplify(flux)

    def _symmetrising(self, rows: Sequence[_FluxRow]) -> Terms:
        """Nitsche's term in the test function's gradient, which keeps a symmetric problem so.

        It is what the equations would gain if each field stepped, right at the surface, to its proper value.
        """
        fluxes = self._solved(rows, [row.defect if row.is_value else S.Zero for row in rows])
        excess = [self._simplify(part) for part in solve(self._stiffness, fluxes)]

        def response(expression: Expr) -> Expr:
            """Returns the change of an expression when the normal derivatives change by `excess`."""
            return dot(self._normal_partials(expression), excess)

        terms = {JetVariable(name): -response(self._forms[name].source) for name in self._pressures}
        for name in self._diffusing:
            for coordinate, flux in zip(self._plan.grid, self._forms[name].flux):
                terms[JetVariable(name, (coordinate,))] = response(flux)
        return terms

    # Values that decide whole fields

    def _projections(self, conditions: Sequence[LocalCondition]) -> tuple[dict[str, Expr], list[LocalCondition]]:
        """For each field that the conditions decide, how far it is from its value. And the conditions that are left."""
        names = self._prescribable
        matrix = [[partial(c.residual, JetVariable(name).symbol) for name in names] for c in conditions]
        projected: dict[str, Expr] = {}
        tying = []
        for numbers, columns in blocks(matrix):
            own = [conditions[number] for number in numbers]
            block = [[matrix[number][column] for column in columns] for number in numbers]
            if not numbers or rank(self._surface.values(block)) < len(columns):
                tying += own
                continue
            residuals = [condition.residual for condition in own]
            if len(numbers) > len(columns):
                block, residuals = self._normal_equations(block, residuals, own)
            projected |= dict(zip([names[column] for column in columns], solve(block, residuals)))
        return projected, tying

    def _replaced_equations(self, projected: Sequence[str], rows: Sequence[_FluxRow]) -> dict[str, str]:
        """For each field whose value is given, the field whose equation gives way to that.

        It is its own, unless the conditions give that equation's flux too, and not another's. So a plate that is
        written as two equations can be clamped.
        """
        replaced = {name: name for name in projected}
        if self._rank([*rows, *map(self._unchanged, projected)]) == len(self._diffusing):
            return replaced
        known = list(rows)
        for name in [name for name in projected if name in self._diffusing]:
            for other in [name, *(other for other in self._diffusing if other not in replaced.values())]:
                if self._rank([*known, self._unchanged(other)]) > self._rank(known):
                    replaced[name] = other
                    break
            known.append(self._unchanged(replaced[name]))
        return replaced


def _added(first: Terms, second: Terms) -> Terms:
    return {jet: first.get(jet, S.Zero) + second.get(jet, S.Zero) for jet in first | second}
