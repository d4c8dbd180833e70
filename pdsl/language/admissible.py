"""Whether expressions can be a problem's solution once sources are added: no source mends a jump or a seam.

This guards the method of manufactured solutions, in which `exact` gives a formula for each field. A seam is a
mismatch between the two ends of a periodic coordinate. A jet variable is the symbol for a field or one of its
derivatives, such as u or u_xx. `in_some_state` evaluates an expression at a point, with generic made-up values for
the fields. `switches` yields each surface on which an expression changes branch, as its level-set function and a
close point on either side.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import sympy
from sympy import Expr, S

from pdsl.language.calculus import substituted
from pdsl.language.coefficients import in_some_state
from pdsl.language.enclosures import exceeds
from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text, to_text
from pdsl.language.probing import domain_points, switches
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import (
    Diff,
    Indicator,
    JetVariable,
    expand_derivatives,
    jet_variables,
    nonlocal_terms,
    partial,
    symbol,
)

Flux = list[tuple[Expr, Expr, str]]  # terms `factor*diff(operand, coordinate)` whose jumps must cancel
_TOLERANCE = 1e-7  # of a quantity's size: the two sides of a smooth one, sampled close together, differ by far less
_SAMPLES = 8  # points at which a size is taken


def check_admissible(statement: Statement, exact: Mapping[str, Expr]) -> None:
    """Raises ProblemError if an expression is not finite, is not periodic where it must be, or makes a flux jump."""
    for field, expression in exact.items():
        value = in_some_state(statement, expression)
        for point in domain_points(statement, {}, 2 * _SAMPLES):
            if not math.isfinite(value(point)) and not nonlocal_terms(expression):
                place = place_text({name: point[name] for name in statement.fields[field]})
                raise ProblemError(f"the expression for {field} has no finite real value at {place}.")
    for name in statement.periodic:
        _check_periodic(statement, exact, name)
    for equation in statement.equations:
        for flux in _fluxes(equation):
            _check_continuous(statement, exact, equation, flux)


def _check_periodic(statement: Statement, exact: Mapping[str, Expr], name: str) -> None:
    """Raises ProblemError if a derivative below the equations' order differs between the ends of a periodic axis."""
    used = [jet for equation in statement.equations for jet in jet_variables(equation.residual)]
    for field in statement.fields:
        for order in range(max([1, *(jet.order(name) for jet in used if jet.field == field)])):
            jet = JetVariable(field, (name,) * order)
            expression = substituted(jet.symbol, exact, statement.fields)
            value = in_some_state(statement, expression)
            points = domain_points(statement, {}, _SAMPLES)
            size = max((abs(value(point)) for point in points), default=0)
            for point in points:
                first, last = (value({**point, name: end}) for end in statement.domain[name])
                if _is_significant(statement, first - last, size, [expression]):
                    raise ProblemError(
                        f"the expression for {field} is not periodic in {name}: {to_text(jet.symbol)} is "
                        f"{first:.6g} at one end and {last:.6g} at the other."
                    )


def _is_significant(statement: Statement, jump: float, size: float, terms: Sequence[Expr]) -> bool:
    """Whether a jump is more than rounding, beside the terms' sampled size and beside any peak that samples miss.

    `exceeds` searches the domain, by interval arithmetic, for a place where a term is larger than a given size.
    """
    least = abs(jump) / _TOLERANCE
    return least > size and not any(exceeds(statement, term, least, {}) for term in terms)


def _fluxes(equation: Relation) -> Iterator[Flux]:
    """Yields each quantity that the equation differentiates, and that must therefore be continuous.

    The outermost derivatives form one flux together, since only its normal component need be continuous.

    `equation.written` is its residual with derivatives of expressions kept as `Diff(operand, coordinate)`. Each is
    hidden behind a symbol to read off its factor, which is zero for one that lies inside another.
    """
    for jet in jet_variables(equation.written):
        for order in range(0 if jet.at else len(jet.derivative)):
            for taken in dict.fromkeys(combinations(jet.derivative, order + 1)):
                yield [(S.One, JetVariable(jet.field, taken[:-1]).symbol, taken[-1])]
    derivatives = sorted(equation.written.atoms(Diff), key=sympy.default_sort_key)
    hidden = {term: symbol(f"flux#{index}") for index, term in enumerate(derivatives)}
    outer = equation.written.xreplace(hidden)
    shown = {name: term for term, name in hidden.items()}
    terms = [(partial(outer, name).xreplace(shown), term.args[0], term.args[1].name) for term, name in hidden.items()]
    yield from ([(S.One, operand, name)] for factor, operand, name in terms if factor == 0)
    yield [term for term in terms if term[0] != 0]


def _check_continuous(statement: Statement, exact: Mapping[str, Expr], equation: Relation, flux: Flux) -> None:
    """Compares the flux's part along the normal on the two sides of each place where it changes branch.

    Raises ProblemError if they differ. An `Indicator` marks a volume of a mesh, and gives no normal to compare along.
    """

    def solved(expression: Expr) -> Expr:
        return substituted(expand_derivatives(expression, statement.fields), exact, statement.fields)

    operands = [solved(operand) for _, operand, _ in flux]
    if any(operand.has(Indicator) for operand in operands):
        raise ProblemError(
            f"manufacture cannot tell whether the flux of {equation.origin.cite()} is continuous between the mesh's "
            "volumes. Name the materials by inequalities."
        )
    for level, a, b in switches(statement, sympy.Tuple(*operands)):
        jump = size = 0.0
        terms = []
        for (factor, _, name), operand in zip(flux, operands):
            weight = in_some_state(statement, solved(factor) * partial(level, symbol(name)))(a)
            value = in_some_state(statement, operand)
            terms.append(weight * operand)
            jump += weight * (value(a) - value(b))
            size += abs(weight) * max(abs(value(point)) for point in (a, b, *domain_points(statement, {}, _SAMPLES)))
        if _is_significant(statement, jump, size, terms):
            operand = flux[0][1]
            what = to_text(operand, statement) if operand.is_Symbol else "the flux"
            place = place_text({name: a[name] for name in statement.coordinates if level.has(symbol(name))})
            raise ProblemError(
                f"this cannot be a solution: {what} would jump at {place}, and {equation.origin.cite()} "
                "needs it to be continuous."
            )
