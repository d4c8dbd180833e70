"""Manufactured solutions: adds to each line the source that makes given expressions solve it.

A line is the text of an equation or a condition. In the code, `source` is the mapping of an equation file's keys to
their values, while the source term is called the excess: the line's residual at the given expressions.
"""

from collections.abc import Mapping
from typing import Any

from sympy import Expr

from pdsl.language.admissible import check_admissible
from pdsl.language.build import field_expressions
from pdsl.language.calculus import substituted
from pdsl.language.complex_parts import Parts
from pdsl.language.errors import ProblemError, blaming
from pdsl.language.kinds import undeclared
from pdsl.language.lowering import Lowering
from pdsl.language.printing import to_text
from pdsl.language.relations import difference
from pdsl.language.scope import Scope
from pdsl.language.source import normalise
from pdsl.language.statement import Statement
from pdsl.language.surfaces import holds_jumps
from pdsl.language.syntax import parse_line
from pdsl.language.tensors import Quantity, componentwise, entries_of
from pdsl.language.text import origin_of


def manufactured_source(statement: Statement, expressions: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of the problem that has these expressions, one for each field, as its exact solution."""
    if statement.functions:
        raise ProblemError(f"manufacture needs {statement.functions[0]} as a formula. Move it to 'define'.")
    if why := undeclared(statement.kinds, ()) or ("it has an infinite bound" if statement.infinite else None):
        raise ProblemError(f"manufacture cannot take this problem: {why}.")
    source = normalise({**statement.source, "exact": dict(expressions)})
    scope = Scope(source)
    exact = field_expressions(scope, "exact")
    if absent := [field for field in statement.fields if field not in exact]:
        raise ProblemError(f"manufacture needs an expression for every field, and has none for {', '.join(absent)}.")
    check_admissible(statement, exact)
    for key in source.keys() & {"equations", "conditions"}:
        source[key] = [_adjusted(scope, statement, text, exact) for text in source[key]]
    return source


def _adjusted(scope: Scope, statement: Statement, text: str, exact: Mapping[str, Expr]) -> str:
    """Returns the line's text with its residual at the exact solution added to the right side.

    The line keeps its own words, so that its fluxes, its place and its parameters stay as they were.
    """
    line = parse_line(text)
    with blaming(origin_of(text)):
        residual = componentwise(scope.calculus.expand, difference(Lowering(scope, text), line))
        if any(map(holds_jumps, entries_of(residual).values())):
            raise ProblemError("manufacture cannot take a jump: the expressions have no two sides on a surface.")

        def at_exact(entry: Expr) -> Expr:
            parts = scope.splitter.split(entry)
            return Parts(*(substituted(part, exact, statement.fields, scope.spelled) for part in parts)).whole()

        excess = componentwise(at_exact, residual)
        if line.right is None or all(entry == 0 for entry in entries_of(excess).values()):
            return text
        end = line.right.span[1]
        return f"{text[:end]} + ({_text(scope, statement, excess)}){text[end:]}"


def _text(scope: Scope, statement: Statement, quantity: Quantity) -> str:
    """A number, or a list of components or of rows."""

    def listed(item: Any) -> str:
        return f"[{', '.join(map(listed, item))}]" if isinstance(item, tuple) else to_text(item, statement)

    frame = scope.frame
    return listed(frame.nested(quantity, frame.directions if frame.system == "cylindrical" else frame.space))
