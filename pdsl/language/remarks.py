"""Things that are allowed but probably not meant, for `pdsl check` to point out.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. An equation as `written` keeps
the derivatives of its fluxes as `Diff` nodes. `switches` yields each surface on which an expression changes branch,
as its level-set function and a close point on either side.
"""

from collections.abc import Iterator

from sympy import S

from pdsl.language.build import lower_statement
from pdsl.language.coefficients import in_some_state
from pdsl.language.printing import place_text, to_text
from pdsl.language.probing import domain_points, switches
from pdsl.language.scope import Scope
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Diff, Indicator, jet_variables, partial, symbol
from pdsl.language.tables import notes_on_tables

_SAMPLES = 8  # points that give a coefficient's size
_JUMP = 1e-6  # of that size: the two sides of a kink, sampled close together, differ by far less


def remarks(statement: Statement) -> list[str]:
    """Returns a sentence or two on each jumping coefficient, unused name and unconverted table."""
    jumps = [remark for equation in statement.equations for remark in _jumping_coefficient(statement, equation)]
    return [*jumps, *_unused(statement), *(note[0].upper() + note[1:] for note in notes_on_tables(statement.source))]


def _jumping_coefficient(statement: Statement, equation: Relation) -> Iterator[str]:
    """A remark if a second derivative is multiplied, outside any flux, by a coefficient that jumps along it."""
    outside_fluxes = equation.written.xreplace(dict.fromkeys(equation.written.atoms(Diff), S.Zero))
    for jet in jet_variables(outside_fluxes):
        name = next((name for name in statement.space if jet.order(name) >= 2), None)
        if name is None:
            continue
        factor = partial(outside_fluxes, jet.symbol)
        value = in_some_state(statement, factor)
        size = None
        for level, a, b in switches(statement, factor):
            size = size or max(abs(value(point)) for point in (a, b, *domain_points(statement, {}, _SAMPLES)))
            if level.has(symbol(name)) and abs(value(a) - value(b)) > _JUMP * size:
                place = place_text({key: a[key] for key in statement.coordinates if level.has(symbol(key))})
                place = "a border of the mesh's volumes" if level.has(Indicator) else place
                yield (
                    f"In {equation.origin.cite()}, the coefficient of {to_text(jet.symbol, statement)} jumps at "
                    f"{place}. As written, the slope is continuous there and the flux is not. For a continuous flux, "
                    f"put the coefficient inside: diff(k*{jet.field}_{name}, {name}) or div(k*grad({jet.field}))."
                )
                return


def _unused(statement: Statement) -> Iterator[str]:
    """A remark for each parameter or table that no text mentions."""
    scope = Scope(statement.source)
    lower_statement(scope)
    for name, kind in scope.names.kinds.items():
        if kind in ("parameter", "table") and name not in scope.used:
            yield f"The {kind} '{name}' is never used."
