"""Quick looks at the size of expressions, before there is a solution to put in them."""

from collections.abc import Mapping, Sequence

import numpy as np
from sympy import Expr

from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import nonlocal_terms, slots, symbol

PROBES = 257


def scattered(statement: Statement, count: int = PROBES) -> dict[str, Floats]:
    """Points of the box, the same each time, that cover each coordinate evenly."""
    random = np.random.default_rng(0)
    strata = (np.arange(count) + 0.5) / count
    return {
        name: lower + (upper - lower) * random.permutation(strata) for name, (lower, upper) in statement.domain.items()
    }


def probe(
    statement: Statement, expressions: Sequence[Expr], fixed: Mapping[str, float | Floats], count: int = PROBES
) -> Floats:
    """Values as (expressions, points) at scattered points of a face, with every slot and integral set near one."""
    terms = [term for expression in expressions for term in nonlocal_terms(expression)]
    unknown = list(dict.fromkeys([*terms, *(slot.symbol for part in expressions for slot in slots(part))]))
    points = scattered(statement, count) | {name: np.full(count, value) for name, value in fixed.items()}
    kernel = Kernel(statement, expressions, [*map(symbol, points), *unknown])
    with np.errstate(all="ignore"):
        values = kernel(*points.values(), *(np.float64(1 + 0.1 * i**0.5) for i in range(len(unknown))))
    return np.array([np.broadcast_to(value, count) for value in values])
