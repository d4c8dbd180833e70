"""Where the statement's data jump or kink."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Convolve, Floor, If, Lookup, Slot, partial, slots, symbol

_SAMPLES = 2049
_MOST_BREAKS = 200_000


@dataclass(frozen=True)
class Switch:
    """A term that is not smooth where its `level` passes certain values."""

    term: Expr
    level: Expr
    depends_on: frozenset[str]  # coordinates and bound variables, and fields by their slots' names

    def along(self, statement: Statement) -> str | None:
        """The coordinate at fixed values of which it switches, if it depends on nothing else."""
        (name,) = self.depends_on if len(self.depends_on) == 1 else (None,)
        return name if name in statement.domain else None


def switches(statement: Statement, expression: Expr, relation: Relation | None = None) -> list[Switch]:
    """The switches of an expression, inner ones first, as they are at the relation's place."""
    place = {symbol(name): sympy.Float(value) for name, value in (relation.fixed if relation else {}).items()}
    for slot in slots(expression):  # the variable of an integral runs along the coordinate that it stands in for
        place |= {symbol(bound): symbol(name) for name, bound in slot.at if isinstance(bound, str)}
    found = []
    for term in dict.fromkeys(_switching_terms(expression)):
        level = term.args[-1 if isinstance(term, Lookup) else 0].xreplace(place)
        if names := frozenset(atom.name for atom in level.free_symbols) - set(statement.parameters):
            found.append(Switch(term, level, names))
    return found


def _switching_terms(expression: Expr) -> Iterator[Expr]:
    for part in expression.args[1:] if expression.func == Convolve else expression.args:
        yield from _switching_terms(part)
    if isinstance(expression, If | Floor | Lookup):
        yield expression


def all_switches(statement: Statement) -> list[Switch]:
    return [
        switch
        for relation in statement.relations
        for part in (relation.written, relation.where)
        for switch in switches(statement, part, relation)
    ]


def is_jump(statement: Statement, term: Expr) -> bool:
    """False if a switching term is provably continuous, as abs, min, max and tables are."""
    if not isinstance(term, If):
        return not isinstance(term, Lookup) or term.args[1] != 0
    values = {symbol(name): sympy.Float(value) for name, value in statement.parameters.items()}
    level, gap = term.args[0].xreplace(values), (term.args[1] - term.args[2]).xreplace(values)
    if any(sympy.expand(gap - multiple * level) == 0 for multiple in (1, -1, 2)):
        return False
    atoms = sorted(level.free_symbols | gap.free_symbols, key=str)
    for index, atom in enumerate(atoms):
        if (slope := partial(level, atom)).is_Number and slope != 0:
            kernel = Kernel(statement, [level, term.args[1], term.args[2]], atoms)
            point = np.random.default_rng(0).uniform(0.5, 1.5, (len(atoms), 4))
            with np.errstate(all="ignore"):
                point[index] -= kernel(*point)[0] / float(slope)
                _, above, below = kernel(*point)
                return not np.allclose(above, below, rtol=1e-10, atol=0)
    return True


def depends_on_a_field(switch: Switch) -> bool:
    return any(Slot.of(symbol(name)) for name in switch.depends_on)


@lru_cache(maxsize=8)
def breaks(statement: Statement) -> dict[str, tuple[float, ...]]:
    """For each coordinate, the places strictly inside its interval where something switches."""
    found = {name: np.empty(0) for name in statement.domain}
    for switch in dict.fromkeys(all_switches(statement)):
        if name := switch.along(statement):
            with np.errstate(all="ignore"):
                places = _crossings(statement, switch, name, found[name])
            lower, upper = statement.domain[name]
            gap = 8 * nudge(lower, upper)
            places = np.sort(np.concatenate([found[name], places[(places > lower + gap) & (places < upper - gap)]]))
            found[name] = places[np.diff(places, prepend=-np.inf) > gap]
    return {name: tuple(places.tolist()) for name, places in found.items()}


def nudge(lower: float, upper: float) -> float:
    """A distance that is lost in rounding, yet enough to tell the two sides of a break apart."""
    return 16 * float(np.spacing(max(abs(lower), abs(upper), upper - lower)))


def _crossings(statement: Statement, switch: Switch, name: str, known: Floats) -> Floats:
    kernel = Kernel(statement, [switch.level], [symbol(name)])
    lower, upper = statement.domain[name]
    step = nudge(lower, upper)
    x = np.sort(np.concatenate([np.linspace(lower, upper, _SAMPLES), known - step, known + step]))
    level = kernel(x)[0]
    if isinstance(switch.term, If):
        # A window narrower than the samples shows only as a turning point of its level.
        turns = np.flatnonzero(np.diff(np.sign(np.diff(level)))) + 1
        x = np.sort(np.concatenate([x, np.linspace(x[turns[:64] - 1], x[turns[:64] + 1], _SAMPLES).ravel()]))
        level, values = kernel(x)[0], np.zeros(1)
    elif isinstance(switch.term, Lookup):
        values = np.array(statement.tables[int(switch.term.args[0])].points)
    else:
        finite = (
            np.append(level[np.isfinite(level)], level[np.isfinite(level)][:1]) if np.isfinite(level).any() else [0]
        )
        values = np.floor(np.min(finite)) + np.arange(min(np.ptp(finite) + 2, 2 * _MOST_BREAKS))
    passed = np.asarray(np.searchsorted(values, level))
    counts = np.abs(np.diff(passed))
    if counts.sum() > _MOST_BREAKS:
        raise ProblemError(f"the data switch more than {_MOST_BREAKS:,} times along {name}, which is the limit.")
    interval = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(interval)) - (np.cumsum(counts) - counts)[interval]
    value = values[np.minimum(passed[:-1], passed[1:])[interval] + within]
    left, right, starts_above = x[interval], x[interval + 1], level[interval] > value
    for _ in range(48):
        middle = (left + right) / 2
        same = (kernel(middle)[0] > value) == starts_above
        left, right = np.where(same, middle, left), np.where(same, right, middle)
    return (left + right) / 2
