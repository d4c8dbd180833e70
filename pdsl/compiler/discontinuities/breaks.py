"""Where the statement's data jump or kink.

A switch is an `If`, a `Floor` or a table's `Lookup`, and its level is the operand that decides its branch. A break is a
value of one coordinate at which a switch changes branch. Breaks are found by interval bisection, so none is missed.

`If(level, a, b)` is a where its level is positive, and b elsewhere. A kink is a switch whose branches meet, as in abs,
min and max. A jet variable is a field or one of its derivatives, taken as a plain symbol. A relation is an equation or
a condition. Its place is where it holds: at its `fixed` coordinates, over its `free` ones. Edges are sorted places that
cut a coordinate's interval into cells.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosure.zeros import MOST_CROSSINGS, TooManyCrossings, coordinate_box, crossings, sign_over
from pdsl.fields.base import Floats
from pdsl.kernel.interval_forms import kink
from pdsl.language.context import cached_by_context
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import (
    Convolve,
    Diff,
    Floor,
    If,
    Indicator,
    JetVariable,
    Lookup,
    atoms_in,
    jet_variables,
    symbol,
    symbols_in,
)
from pdsl.numerics.bisection import Boxes

_ROUNDING = 1e-12  # of numbers that were worked out in two ways
_NUDGE = 16  # spacings of floating-point numbers: more than the rounding of a level moves its zero
_EARLY = 4  # such spacings, by which two ways to write one time may differ; well within a nudge
_SLIVER = 8  # nudges: two breaks this close are one, which was found in two ways


@dataclass(frozen=True)
class Switch:
    """A term that is not smooth where its `level` passes certain values."""

    term: Expr
    level: Expr
    depends_on: frozenset[str]  # coordinates and bound variables, and fields by their jet variables' names

    def along(self, statement: Statement) -> str | None:
        """The coordinate at fixed values of which it switches, if it depends on nothing else."""
        (name,) = self.depends_on if len(self.depends_on) == 1 else (None,)
        return name if name in statement.domain else None


def switches(statement: Statement, expression: Expr, relation: Relation | None = None) -> list[Switch]:
    """The switches of an expression, inner ones first, as they are at the relation's place."""
    if not expression.has(If, Floor, Lookup):
        return []
    place = {symbol(name): sympy.Float(value) for name, value in (relation.fixed if relation else {}).items()}
    for jet in jet_variables(expression):  # the variable of an integral runs along the coordinate that it stands in for
        place |= {symbol(bound): symbol(name) for name, bound in jet.at if isinstance(bound, str)}
    found = []
    for term in dict.fromkeys(_switching_terms(expression)):
        level = term.args[-1 if isinstance(term, Lookup) else 0].xreplace(place)
        if names := frozenset(atom.name for atom in symbols_in(level) if atom.name not in statement.parameters):
            found.append(Switch(term, level, names))
    return found


def _switching_terms(expression: Expr) -> Iterator[Expr]:
    """Each `If`, `Floor` and `Lookup`, inner ones first. A convolution's kernel is a function of another variable."""
    for part in expression.args[1:] if expression.func == Convolve else expression.args:
        yield from _switching_terms(part)
    if isinstance(expression, If | Floor | Lookup):
        yield expression


def all_switches(statement: Statement) -> list[Switch]:
    """The switches of every equation and condition, and of the inequalities that say where they hold."""
    return [
        switch
        for relation in statement.relations
        for part in (relation.written, relation.where)
        for switch in switches(statement, part, relation)
    ]


@cached_by_context(maxsize=256)
def is_jump(statement: Statement, term: Expr) -> bool:
    """False only if a switching term is provably continuous on the domain, as abs, min, max and tables are.

    `kink` is nonzero for an `If` that has the form of abs, min or max. `Lookup(index, order, argument)` is a table's
    interpolant, or its derivative of that order. An `If` whose level keeps one sign never switches. An `Indicator` is
    the level of a mesh file's volume, whose sign cannot be proved.
    """
    if not isinstance(term, If):
        return not isinstance(term, Lookup) or term.args[1] != 0  # a table is continuous, and its slope is not
    if kink(term):
        return False
    level, above, below = (part.xreplace(statement.parameter_values) for part in term.args)
    if not level.has(Indicator) and sign_over(statement, level, coordinate_box(statement)) is not None:
        return False
    return not _meet(level, above, below)


def _meet(level: Expr, above: Expr, below: Expr) -> bool:
    """Whether two branches provably agree wherever the level is zero. With a kink in it, both sides are tried."""
    if any(_agree(above, below, *solution) for solution in _solutions(level)):
        return True
    kinks = [term for term in atoms_in(level, If) if kink(term)]
    if len(kinks) != 1:
        return False
    sides = [{kinks[0]: branch} for branch in kinks[0].args[1:]]
    return all(_meet(*(part.xreplace(side) for part in (level, above, below))) for side in sides)


def _solutions(level: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Each term of the level, and what it equals wherever the level is zero."""
    for part in sympy.Add.make_args(level):
        factor, term = part.as_coeff_Mul()
        if not term.is_number and not (rest := level - part).has(term):
            yield term, -rest / factor


def _agree(first: Expr, second: Expr, term: Expr, value: Expr) -> bool:
    """Whether two expressions are equal once the term has that value, coefficient by coefficient of their expansions.

    They may differ by the rounding of their own numbers, and by what the rounding of the value changes.
    """

    def coefficients(expression: Expr, value: Expr) -> dict[Expr, Expr]:
        return sympy.expand(expression.xreplace({term: value})).evalf().as_coefficients_dict()

    ours, theirs = coefficients(first, value), coefficients(second, value)
    beside = coefficients(first - second, value * (1 + _ROUNDING))
    for key in {*ours, *theirs}:
        if not all(sympy.S(side[key]).is_finite for side in (ours, theirs, beside)):
            return False
        gap = float(ours[key] - theirs[key])
        allowed = _ROUNDING * abs(float(ours[key])) + abs(float(beside[key]) - gap)
        if not abs(gap) <= allowed < np.inf:
            return False
    return True


def depends_on_a_field(switch: Switch) -> bool:
    """Whether the place of the switch moves with the solution."""
    return any(JetVariable.of(symbol(name)) for name in switch.depends_on)


@lru_cache(maxsize=8)
def breaks(statement: Statement) -> dict[str, tuple[float, ...]]:
    """For each coordinate, the places strictly inside its interval where something switches."""
    found = {name: np.array(ends) for name, ends in statement.domain.items()}
    for switch in dict.fromkeys(all_switches(statement)):
        if name := switch.along(statement):
            found[name] = switching_places(statement, switch.term, switch.level, name, found[name])
    rates = (term for equation in statement.equations for term in atoms_in(equation.written, Diff))
    if any(term.args[1].name == TIME and term.has(If, Floor) for term in rates):
        found[TIME] = np.append(found[TIME][0], slightly_early(found[TIME][1:]))
    return {name: tuple(edges[1:-1].tolist()) for name, edges in found.items()}


def slightly_early(times: Floats) -> Floats:
    """The times of jumps less a little rounding, so that a reading at 0.3 comes after the jump at 3*0.1."""
    return times - _EARLY * np.spacing(np.abs(times))


def merged_edges(edges: Floats, more: Floats) -> Floats:
    """The edges, and those of `more` that would not leave a sliver of a cell, with no room for nodes."""
    if not np.size(more):
        return np.unique(edges).astype(float, copy=False)
    gap = _SLIVER * nudge(edges[0], edges[-1])
    more = np.sort(more, axis=None)
    after = 1 + np.searchsorted(edges[1:-1], more)
    distances = np.minimum(np.abs(more - edges[after - 1]), np.abs(edges[after] - more))
    more = more[distances > gap]
    return np.unique(np.concatenate([edges, more[:1], more[1:][more[1:] - more[:-1] > gap]]))


@lru_cache(maxsize=256)
def nudge(lower: float, upper: float) -> float:
    """A distance that is lost in rounding, yet enough to tell the two sides of a break apart."""
    return _NUDGE * float(np.spacing(max(abs(lower), abs(upper), upper - lower)))


def with_breaks(
    statement: Statement, expression: Expr, edges: Mapping[str, Floats], relation: Relation | None = None
) -> dict[str, Floats]:
    """The `edges` of some coordinates, and the places between them where the expression switches."""
    found = dict(edges)
    for switch in switches(statement, expression, relation):
        if (name := switch.along(statement)) in found:
            found[name] = switching_places(statement, switch.term, switch.level, name, found[name])
    return found


def pieces(edges: Floats) -> Boxes:
    """The intervals between breaks, each kept clear of the breaks at its ends."""
    step = nudge(edges[0], edges[-1])
    return Boxes.of(edges[:-1, None] + step, edges[1:, None] - step)


def switching_places(statement: Statement, term: Expr, level: Expr, name: str, edges: Floats) -> Floats:
    """The `edges` of an interval of one variable, and the places between them where a term of that level switches."""
    values: Floats | None
    if isinstance(term, Lookup):
        values = np.array(statement.tables[int(term.args[0])].points)
    else:
        values = np.zeros(1) if isinstance(term, If) else None
    try:
        places = crossings(statement, level, name, pieces(edges), values)
    except TooManyCrossings:
        raise ProblemError(
            f"the data switch more than {MOST_CROSSINGS:,} times along {name}, which is the limit."
        ) from None
    gap = _SLIVER * nudge(edges[0], edges[-1])
    places = np.sort(np.concatenate([edges[:-1], places[places < edges[-1] - gap]]))
    return np.append(places[np.diff(places, prepend=-np.inf) > gap], edges[-1])
