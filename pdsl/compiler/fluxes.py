"""What stays continuous where a coefficient jumps."""

from dataclasses import replace

import sympy
from sympy import Expr

from pdsl.compiler.breaks import Switch, depends_on_a_field, is_jump, switches
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Convolve, Diff, Integral, Slot, expand_derivatives, partial, slots, symbol


def continuous_quantities(
    statement: Statement, equation: Relation, field: str, coordinate: str, order: int | None = None
) -> list[Expr]:
    """One quantity per order of the equation in this field and coordinate, the field itself first.

    They are the field's derivatives, unless a coefficient jumps inside a `diff`: then its flux takes their place.
    """
    if order is None:
        order = max((s.order(coordinate) for s in slots(equation.residual) if s.field == field), default=0)
    quantities, current = [], equation.written
    for lower in reversed(range(order)):
        plain = Slot(field, (coordinate,) * lower)
        current = _flux(statement, current, plain, coordinate)
        quantities.append(expand_derivatives(current, statement.fields))
    return quantities[::-1]


def _flux(statement: Statement, expression: Expr, plain: Slot, coordinate: str) -> Expr:
    """The quantity whose derivative makes up the most singular part of the expression."""
    written = _outermost(expression)
    inner = {term: expand_derivatives(term.args[0], statement.fields) for term in written}
    along = [term for term in written if term.args[1].name == coordinate]
    jumping = [term for term in along if _jumps(statement, inner[term], coordinate)]
    if not jumping:
        return plain.symbol
    hidden = {term: sympy.Dummy(real=True) for term in written}
    outer = expression.xreplace(hidden)
    order = plain.order(coordinate)
    leading = [term for term in along if any(slot.order(coordinate) >= order for slot in slots(inner[term]))]
    parts = [(partial(outer, hidden[term]), term.args[0]) for term in dict.fromkeys(leading + jumping)]
    for slot in slots(outer):
        if slot.order(coordinate) > order and not slot.at:
            rest = list(slot.derivative)
            rest.remove(coordinate)
            parts.append((partial(outer, slot.symbol), replace(slot, derivative=tuple(rest)).symbol))
    # A factor outside the derivative, such as 1/(rho*c), is no part of the flux.
    flux = sympy.Add(*(factor / parts[0][0] * quantity for factor, quantity in parts))
    return flux.xreplace({dummy: term for term, dummy in hidden.items()})


def _outermost(expression: Expr) -> list[Expr]:
    if expression.func == Diff:
        return [expression]
    return list(dict.fromkeys(term for part in expression.args for term in _outermost(part)))


def _jumps(statement: Statement, expression: Expr, coordinate: str) -> list[Switch]:
    return [
        switch
        for switch in switches(statement, expression)
        if (coordinate in switch.depends_on or depends_on_a_field(switch)) and is_jump(statement, switch.term)
    ]


def differentiated_jumps(statement: Statement, equation: Relation, coordinate: str) -> list[Switch]:
    """The jumps that the equation differentiates along a coordinate."""
    return [
        switch
        for term in equation.written.atoms(Diff)
        if term.args[1] == symbol(coordinate)
        for switch in _jumps(statement, expand_derivatives(term.args[0], statement.fields), coordinate)
    ]


def kinked_fluxes(statement: Statement, equation: Relation) -> list[Expr]:
    """The derivatives, as written, of fluxes that kink with the solution, as those of a tabulated conductivity do."""
    outer = equation.written.atoms(Diff, Integral, Convolve)
    kinked = [
        term
        for term in sorted(equation.written.atoms(Diff), key=str)
        if not term.args[0].has(Diff, Integral, Convolve)
        if any(map(depends_on_a_field, switches(statement, term.args[0])))
    ]
    return [] if any(term.args[0].has(*kinked) for term in outer) else kinked


def unaligned_jump(statement: Statement) -> str | None:
    """Describes a differentiated jump whose place is not a fixed value of one coordinate, if there is one."""
    for equation in statement.equations:
        for coordinate in statement.coordinates:
            for switch in differentiated_jumps(statement, equation, coordinate):
                if switch.along(statement) is None:
                    place = "that depends on the solution" if depends_on_a_field(switch) else "that curves or moves"
                    return (
                        f"{equation.origin.cite()} differentiates a coefficient that jumps at a place {place}; "
                        "a steep tanh in place of the jump would do"
                    )
    return None
