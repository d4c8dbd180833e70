"""Bounds that are infinite, and bounds that move.

An infinite interval is held cut off at the source's `extent`, which the solver lengthens until the answer stops
changing. A bound that moves is held as an infinity, while `Statement.moving` has its expression.
"""

import math
from dataclasses import replace

from sympy import Expr

from pdsl.language.calculus import dependence
from pdsl.language.errors import ProblemError
from pdsl.language.names import Names
from pdsl.language.statement import TIME, Frozen, Statement
from pdsl.language.symbols import jet_variables, nonlocal_terms
from pdsl.language.syntax import Node

EXTENT_FACTOR = 10  # a first cut lies this many times as far out as any finite bound or place


def infinite_sign(names: Names, node: Node) -> int:
    """1 if the node spells inf, -1 if it spells -inf, and otherwise 0. A declared name hides the built-in one."""
    if node.kind in ("signed", "group"):
        return infinite_sign(names, node.parts[0]) * (-1 if node.words == ("-",) else 1)
    return names.infinities.get("".join(node.words), 0) if node.kind == "name" else 0


def check_may_move(names: Names, coordinate: str, bound: Expr) -> None:
    """Raises ProblemError unless a bound that is no constant is one of space that varies with t alone."""
    if any(atom.name == names.eigenvalue for atom in bound.free_symbols):
        raise ProblemError(f"a bound cannot hold the eigenvalue. Scale {coordinate} so that the equations hold it.")
    variables = jet_variables(bound)
    if any(set(names.fields[jet.field]) - {TIME} for jet in variables):
        name = variables[0].field
        raise ProblemError(f"a bound may hold only fields of t alone. Declare such a field as '{name}: [t]'.")
    if set(dependence(bound, names.coordinates, names.fields)) - {TIME}:
        raise ProblemError("a bound may vary with t alone. To give the domain a shape, use 'region'.")
    if coordinate == TIME and variables:
        raise ProblemError(
            "the end of t must be a constant. To find when something happens, solve over a longer time and read a "
            "`crossing`. Or give t another name, since only a bound of space can be unknown."
        )
    if coordinate not in names.space or coordinate in names.periodic:
        raise ProblemError("only a bound of space that is not periodic can move. This must be a constant.")
    if nonlocal_terms(bound) or any(jet.at or jet.derivative for jet in variables):
        raise ProblemError("a bound that moves is an expression of t and of the present values of fields.")


def check_open_domain(statement: Statement) -> None:
    """Raises ProblemError if a bound that moves or is infinite meets what needs a fixed and finite one."""
    for name in statement.infinite:
        if name in statement.periodic or name in statement.family:
            raise ProblemError(f"{name} is periodic or indexes a family, so its bounds must be finite.")
    if statement.moving and statement.regions:
        raise ProblemError("a domain with a 'region' cannot have a bound that moves.")


def finite_interval(lower: float, upper: float) -> tuple[float, float]:
    """An interval of length 1 in place of one whose bounds move, which keeps any bound that does not."""
    if math.isinf(lower):
        lower = upper - 1 if math.isfinite(upper) else 0.0
    return lower, upper if math.isfinite(upper) else lower + 1


def with_finite_bounds(statement: Statement) -> Statement:
    """The statement with finite intervals in place of those that move, so that points can be drawn from them."""
    if not statement.moving:
        return statement
    return replace(statement, domain=Frozen({name: finite_interval(*ends) for name, ends in statement.domain.items()}))
