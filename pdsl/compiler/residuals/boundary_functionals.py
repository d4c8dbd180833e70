"""Conditions in the form that trial functions are built from: a linear combination of derivatives equals a value.

A trial function is an expression of a network that meets the conditions whatever the network is. A face is where one
coordinate is fixed, and a group is a field's conditions along one coordinate. A region's level is a function that
vanishes on its boundary.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
from sympy import Expr

from pdsl.compiler.enclosure.zeros import coordinate_box, sign_over
from pdsl.compiler.residuals.pieces import placed
from pdsl.language.errors import Origin
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, differentiate, jet_variables, nonlocal_terms, partial, symbol


class NoTrialFunction(Exception):
    """The conditions cannot all be built into a trial function. The message says why, as a clause."""


@dataclass(frozen=True)
class BoundaryFunctional:
    """A linear condition on a field u: where `coordinate` is `place`, the sum of coefficients[n] u⁽ⁿ⁾ is `value`.

    The derivatives are along that coordinate, and the last coefficient is 1.
    """

    coordinate: str
    place: float
    coefficients: tuple[Expr, ...]
    value: Expr
    origin: Origin

    @property
    def order(self) -> int:
        """That of the highest derivative in the condition."""
        return len(self.coefficients) - 1

    def of(self, statement: Statement, function: Expr) -> Expr:
        """The condition's left side, with a function in place of the field."""
        place = {self.coordinate: self.place}
        total = sympy.S.Zero
        for order, coefficient in enumerate(self.coefficients):
            function = differentiate(function, self.coordinate, statement.fields) if order else function
            total += coefficient * placed(statement, function, place) if coefficient != 0 else 0
        return total

    def vanishes(self, group: Sequence["BoundaryFunctional"]) -> bool:
        """Whether a factor that vanishes at its place can serve for it.

        It can if this condition and others of its group give the value and each derivative up to its own, one by one.
        """
        plain = {item.order for item in group if item.place == self.place and not any(item.coefficients[:-1])}
        return not any(self.coefficients[:-1]) and plain >= set(range(self.order))

    def side(self, statement: Statement) -> int:
        """1 at the lower end of the interval, -1 at the upper end, and 0 between them."""
        lower, upper = statement.domain[self.coordinate]
        return (self.place == lower) - (self.place == upper)

    def depth(self, statement: Statement) -> Expr:
        """The distance from its place, as a share of the interval."""
        return (self.side(statement) or 1) * (symbol(self.coordinate) - self.place) / statement.length(self.coordinate)

    def steepness(self, statement: Statement) -> Expr:
        """About how large the left side is for a function that varies by 1 over the interval."""
        length = statement.length(self.coordinate)
        return sympy.sqrt(sum((c / length**order) ** 2 for order, c in enumerate(self.coefficients)))


def functionals(statement: Statement, field: str) -> dict[str, list[BoundaryFunctional]]:
    """The field's conditions on faces, by coordinate. Those that give only values come first, and time comes last."""
    along: dict[str, list[BoundaryFunctional]] = {}
    for relation in _conditions_on(statement, field):
        if relation.surface:
            continue
        fixed = [name for name in relation.fixed if name in statement.fields[field]]
        if len(fixed) != 1:
            raise NoTrialFunction(f"{relation.origin.cite()} does not hold on a whole face")
        if fixed[0] in statement.periodic:
            raise NoTrialFunction(f"{relation.origin.cite()} fixes a periodic coordinate")
        coefficients, value = _linear(statement, relation, field, fixed[0])
        item = BoundaryFunctional(fixed[0], relation.fixed[fixed[0]], coefficients, value, relation.origin)
        along.setdefault(item.coordinate, []).append(item)
    return dict(sorted(along.items(), key=lambda pair: (pair[0] == TIME, max(item.order for item in pair[1]))))


def surface_values(statement: Statement, field: str) -> list[tuple[Expr, Expr]]:
    """The level of each region on whose boundary the field is given, and its value there."""
    return [
        (statement.regions[relation.surface], _linear(statement, relation, field, None)[1])
        for relation in _conditions_on(statement, field)
        if relation.surface
    ]


def _conditions_on(statement: Statement, field: str) -> list[Relation]:
    """The conditions that hold this field. Raises NoTrialFunction for one that cannot be built in."""
    own = [item for item in statement.conditions if any(jet.field == field for jet in jet_variables(item.residual))]
    for relation in own:
        if relation.where != 1:
            raise NoTrialFunction(f"{relation.origin.cite()} holds on only a part of its boundary")
        if nonlocal_terms(relation.residual) or any(s.at or s.field != field for s in jet_variables(relation.residual)):
            raise NoTrialFunction(f"{relation.origin.cite()} ties different fields or places together")
    return own


def _linear(statement: Statement, relation: Relation, field: str, name: str | None) -> tuple[tuple[Expr, ...], Expr]:
    """A condition as coefficients of the field's derivatives along a coordinate, the last of them 1, and a value.

    Without a coordinate, only the field itself may appear.
    """
    cited = relation.origin.cite()
    read = jet_variables(relation.residual)
    if any(other != name for jet in read for other in jet.derivative):
        kind = "along its face" if name else "on a region's boundary, where only values can be built in"
        raise NoTrialFunction(f"{cited} takes a derivative {kind}")
    numbers = {symbol(key): sympy.Float(value) for key, value in {**statement.parameters, **relation.fixed}.items()}
    residual = relation.residual.xreplace(numbers)
    derivatives = [JetVariable(field, (name or "",) * n) for n in range(max(len(jet.derivative) for jet in read) + 1)]
    coefficients = [partial(residual, jet.symbol) for jet in derivatives]
    if any(map(jet_variables, coefficients)):
        raise NoTrialFunction(f"{cited} is not linear")
    while len(coefficients) > 1 and coefficients[-1] == 0:
        coefficients.pop()
    leading = coefficients[-1]
    if not sign_over(statement, leading, coordinate_box(statement)):
        raise NoTrialFunction(f"the coefficient of the highest derivative in {cited} may vanish")
    value = -residual.xreplace({jet.symbol: sympy.S.Zero for jet in read}) / leading
    return (*(lower / leading for lower in coefficients[:-1]), sympy.S.One), value
