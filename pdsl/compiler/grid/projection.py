"""Data that jump inside cells, such as a round heater, enter by their moments, not by their values at a few points."""

from collections.abc import Sequence

import sympy
from sympy import Expr

from pdsl.compiler.breaks import is_jump, switches
from pdsl.language.statement import Statement
from pdsl.language.symbols import nonlocal_terms, slots

Projected = sympy.Function("Projected")
"""`Projected(e)`: in each cell, the polynomial nearest to `e` in the mean square."""


def project_jumps(statement: Statement, grid: Sequence[str], expression: Expr) -> Expr:
    """Wraps the terms of a sum that hold no field and jump across the grid's lines."""
    jumping = [
        term
        for term in sympy.Add.make_args(expression)
        if not slots(term) and not nonlocal_terms(term)
        if any(
            len(switch.depends_on) > 1 and switch.depends_on & set(grid) and is_jump(statement, switch.term)
            for switch in switches(statement, term)
        )
    ]
    if not jumping:
        return expression
    return sympy.Add(Projected(sympy.Add(*jumping)), *(t for t in sympy.Add.make_args(expression) if t not in jumping))
