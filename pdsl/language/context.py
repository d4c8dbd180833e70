"""What an expression's value depends on, so that its analyses can be kept from one problem to the next.

After `Problem.replace` most formulas mean what they did before, since they hold none of the parameters that changed.
The context of an expression is a statement with the domain and that expression's parameters, and with nothing else.
An analysis is handed only the context that is its key. So it cannot read anything that would make its result stale.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

from sympy import Expr

from pdsl.language.statement import Frozen, Statement
from pdsl.language.symbols import Lookup, Multilinear, Series, symbols_in

Analysis = TypeVar("Analysis", bound=Callable[..., Any])


def cached_by_context(maxsize: int) -> Callable[[Analysis], Analysis]:
    """Like `lru_cache`, for a function of a statement and an expression. It is called with the context instead."""

    def decorate(analysis: Analysis) -> Analysis:
        cached = lru_cache(maxsize)(analysis)

        @wraps(analysis)
        def in_context(statement: Statement, expression: Expr, *more: Any) -> Any:
            return cached(context_of(statement, expression), expression, *more)

        return cast(Analysis, in_context)

    return decorate


def context_of(statement: Statement, expression: Expr) -> Statement:
    """A statement in which the expression has the same values. Equal contexts are one object.

    It is the statement itself where they depend on more: on a mesh, a table, a fitted function, or the formula of a
    parameter, from which that may be worked out in many digits.
    """
    parts = (expression, *statement.regions.values())
    names = sorted({atom.name for part in parts for atom in symbols_in(part) if atom.name in statement.parameters})
    written = statement.source.get("parameters", {})
    if statement.mesh is not None or not all(_is_number(written.get(name, 0)) for name in names):
        return statement
    if any(part.has(Lookup, Multilinear, Series) for part in parts):
        return statement
    return _context(
        tuple(statement.domain.items()),
        statement.family,
        statement.periodic,
        statement.system,
        tuple(statement.regions.items()),
        tuple((name, statement.parameters[name]) for name in names),
    )


def _is_number(text: Any) -> bool:
    try:
        float(text)
    except (TypeError, ValueError):
        return False
    return True


@lru_cache(maxsize=256)
def _context(
    domain: tuple[tuple[str, tuple[float, float]], ...],
    family: tuple[str, ...],
    periodic: tuple[str, ...],
    system: str,
    regions: tuple[tuple[str, Expr], ...],
    parameters: tuple[tuple[str, float], ...],
) -> Statement:
    return Statement(
        domain=Frozen(domain),
        family=family,
        periodic=periodic,
        system=system,
        regions=Frozen(regions),
        fields=Frozen(),
        parameters=Frozen(parameters),
        tables=(),
        equations=(),
        conditions=(),
        guess=Frozen(),
        exact=Frozen(),
        name="",
        description="",
        source=Frozen(),
    )
