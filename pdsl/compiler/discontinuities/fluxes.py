"""Interface conditions: what stays continuous where a coefficient jumps, and which jumps a method can take.

Where k jumps inside div(k grad(u)), the field and its flux are continuous and its gradient is not. See LeVeque and Li,
SIAM Journal on Numerical Analysis 31 (1994).

A switch is an `If`, a `Floor` or a table's `Lookup`, and its level is the operand that decides its branch. It is a jump
unless its branches provably meet, and then it is a kink. A jump is differentiated if it lies inside a derivative, which
makes an impulse (a Dirac delta) of it. It is aligned if it lies at fixed values of one coordinate. A relation's
`written` is its residual with derivatives such as diff(k*u_x, x) left unexpanded, as `Diff`s.
"""

from collections.abc import Iterator

from sympy import Expr

from pdsl.compiler.discontinuities.breaks import Switch, depends_on_a_field, is_jump, switches
from pdsl.compiler.discontinuities.jump_conditions import jump_conditions
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import (
    Convolve,
    Diff,
    Indicator,
    Integral,
    JetVariable,
    atoms_in,
    differentiate,
    expand_derivatives,
    jet_variables,
    partial,
    symbol,
)


def continuous_quantities(
    statement: Statement, equation: Relation, field: str, coordinate: str, order: int | None = None
) -> list[Expr]:
    """The quantities that stay continuous along a coordinate: one for each order of the equation, the field first.

    They are the field's derivatives, unless something jumps inside a `diff`: then its flux takes their place.

    `order` is the number of quantities wanted, by default the field's order in the equation. Jump conditions that have
    a `fault`, an impulse which nothing accounts for, are not used.
    """
    found = []
    if (conditions := jump_conditions(statement, coordinate)) and not conditions.fault:
        found = [expand_derivatives(part, statement.fields) for part in conditions.quantities(field)]
    if order is None:
        order = max((s.order(coordinate) for s in jet_variables(equation.residual) if s.field == field), default=0)
    while len(found) < order:
        found.append(differentiate(found[-1], coordinate, statement.fields) if found else JetVariable(field).symbol)
    return found[:order]


def _jumps(statement: Statement, expression: Expr, coordinate: str, relation: Relation) -> list[Switch]:
    """The switches of an expression at which it may be discontinuous along the coordinate."""
    return [
        switch
        for switch in switches(statement, expression, relation)
        if (coordinate in switch.depends_on or depends_on_a_field(switch)) and is_jump(statement, switch.term)
    ]


def differentiated_jumps(statement: Statement, equation: Relation, coordinate: str) -> list[Switch]:
    """The jumps that the equation differentiates along a coordinate."""
    return [
        switch
        for term in atoms_in(equation.written, Diff)
        if term.args[1] == symbol(coordinate)
        for switch in _jumps(statement, expand_derivatives(term.args[0], statement.fields), coordinate, equation)
    ]


def kinked_fluxes(statement: Statement, equation: Relation) -> list[Expr]:
    """The derivatives, as written, of fluxes that kink with the solution, as those of a tabulated conductivity do.

    There are none if one of them lies inside a further derivative or an integral.
    """
    outer = atoms_in(equation.written, Diff, Integral, Convolve)
    kinked = [
        term
        for term in sorted(atoms_in(equation.written, Diff), key=str)
        if not term.args[0].has(Diff, Integral, Convolve)
        if any(map(depends_on_a_field, switches(statement, term.args[0])))
    ]
    return [] if any(term.args[0].has(*kinked) for term in outer) else kinked


def curved_jumps(statement: Statement) -> list[Switch]:
    """The differentiated jumps along fixed curves or surfaces that follow no coordinate, as around an inclusion.

    The flux across each is continuous. Its `level` is a function of space, or the `Indicator` of a mesh's volume.
    """
    found = [switch for _, switch in _unaligned_jumps(statement) if switch.depends_on <= set(statement.space)]
    return list(dict.fromkeys(found))


def unaligned_jump(statement: Statement, may_curve: bool = False) -> str | None:
    """Describes a differentiated jump that a method cannot take, if there is one.

    Its place must be a fixed value of one coordinate, or any fixed surface for a method whose interfaces `may_curve`.
    Some continuous quantity must account for its impulse.
    """
    for relation, switch in _unaligned_jumps(statement):
        if depends_on_a_field(switch):
            place = "that depends on the solution"
        elif not switch.depends_on <= set(statement.space):
            place = "that moves"
        elif not may_curve:
            place = "that curves or slants"
        else:
            continue
        if any(term.args[0] == switch.term for term in atoms_in(relation.written, Diff)):
            return (
                f"{relation.origin.cite()} has an impulse at a place {place}; a narrow Gaussian of the same area, "
                "such as exp(-(z/w)^2)/(w*sqrt(pi)) for delta(z), or a steep tanh in place of a step, would do"
            )
        return (
            f"{relation.origin.cite()} differentiates a coefficient that jumps at a place {place}; "
            "a steep tanh in place of the jump would do"
        )
    for coordinate in statement.coordinates:
        if (conditions := jump_conditions(statement, coordinate)) and conditions.fault:
            return conditions.fault
    return None


def _unaligned_jumps(statement: Statement) -> Iterator[tuple[Relation, Switch]]:
    """Each differentiated jump whose place is not a fixed value of one coordinate, with the relation that holds it."""
    for relation in statement.relations:
        for coordinate in relation.free:
            for switch in differentiated_jumps(statement, relation, coordinate):
                if not _is_aligned(statement, switch):
                    yield relation, switch


def _is_aligned(statement: Statement, switch: Switch) -> bool:
    """Whether the switch lies only at fixed values of single coordinates.

    A level that is piecewise constant, as floor(x) + floor(y) is, switches only where its own parts do.
    """
    if switch.along(statement):
        return True
    if switch.level.has(Indicator):
        return False
    return all(partial(switch.level, symbol(name)) == 0 for name in switch.depends_on)
