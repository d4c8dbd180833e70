"""Domain decomposition along curved interfaces: each material gets a network, and conditions join them.

Across an interface, a field of second order is continuous unless a condition gives its `jump`, and the normal flux of
each equation is continuous: the Rankine-Hugoniot condition of a surface at rest. For networks, see Jagtap and
Karniadakis, Extended physics-informed neural networks, Commun. Comput. Phys. 28 (2020).

A level is a function of space whose zero set is an interface, and a part is a named subset of the domain, given by its
level. A jet variable is the symbol of a field or of one of its derivatives, and an `outer` one is read on the far side
of the interface. A relation's `written` form keeps its outer derivatives, as `Diff`s, unexpanded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import is_jump
from pdsl.compiler.discontinuities.fluxes import curved_jumps, differentiated_jumps
from pdsl.compiler.domain import domain_of
from pdsl.compiler.enclosure.identities import are_identical
from pdsl.compiler.enclosure.zeros import coordinate_box, sign_over
from pdsl.compiler.residuals.sampling import Sampler
from pdsl.compiler.residuals.surfaces import across, on_both_sides, outer
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import (
    Diff,
    If,
    JetVariable,
    expand_derivatives,
    jet_variables,
    nonlocal_terms,
    normal,
    partial,
    symbol,
)
from pdsl.numerics.polynomials import Floats

_PREFIX = "interface'"  # of the names of the parts that are added, which no user's name can have
_POINTS = 500  # in the domain and on each interface, by which the materials and their extents are found
_PADDING = 0.05  # of a material's extent, which those points fall short of


class NoInterfaceConditions(Exception):
    """The materials of a statement cannot be joined. The message says why, as a clause."""


@dataclass(frozen=True)
class Material:
    """A part of the domain that no interface crosses. `indicator` is 1 in it and 0 elsewhere.

    `extent` is about the interval that it takes up along each coordinate of space that is not periodic.
    """

    indicator: Expr
    extent: dict[str, tuple[float, float]]


@lru_cache(maxsize=8)
def interface_levels(statement: Statement) -> tuple[Expr, ...]:
    """The functions of space that change sign across the interfaces. There are none where boxes serve as the pieces.

    Once one interface is needed, every fixed jump in the equations is one, since they may meet or coincide.
    """
    named = [
        statement.parts[item.surface or ""] for item in statement.conditions if _is_on_an_interface(statement, item)
    ]
    if not (named or statement.mesh or curved_jumps(statement)):
        return ()
    levels = named + [level for equation in statement.equations for level in _jump_levels(statement, equation.written)]
    return distinct_levels(levels)


def distinct_levels(levels: Sequence[Expr], known: Sequence[Expr] = ()) -> tuple[Expr, ...]:
    """The levels, without those that repeat an earlier or a `known` one with either sign."""
    return tuple(level for index, level in enumerate(levels) if not {level, -level} & {*known, *levels[:index]})


def _is_on_an_interface(statement: Statement, relation: Relation) -> bool:
    return statement.is_interface(relation.surface)


def _jump_levels(statement: Statement, expression: Expr) -> Iterator[Expr]:
    """Yields the level of each `If` that jumps across a fixed surface. The switches inside a level only shape it."""
    parts = () if nonlocal_terms(expression) == [expression] else expression.args
    if isinstance(expression, If):
        level, *parts = expression.args
        names = {atom.name for atom in level.free_symbols} - set(statement.parameters)
        if names and names <= set(statement.space) and is_jump(statement, expression):
            yield level
    for part in parts:
        yield from _jump_levels(statement, part)


def with_interfaces(statement: Statement) -> Statement:
    """The statement with a part for each interface, and the conditions that join the materials across it.

    Raises NoInterfaceConditions where those do not follow from the equations.
    """
    levels = interface_levels(statement)
    if not levels:
        return statement
    _check(statement, levels)
    fluxes = [(equation, _flux_jump(statement, equation, levels)) for equation in statement.equations]
    parts = dict(statement.parts)
    added = []
    for number, level in enumerate(levels):
        surface = f"{_PREFIX}{number}"
        parts[surface] = level
        for equation, gap in [*_value_jumps(statement, level), *fluxes]:
            if gap != 0:
                added.append(replace(equation, residual=gap, written=gap, surface=surface))
    return replace(statement, parts=parts, conditions=(*statement.conditions, *added))


def _check(statement: Statement, levels: Sequence[Expr]) -> None:
    """Raises NoInterfaceConditions for a statement that the conditions of this module would turn into another one."""
    space = set(statement.space)
    for name, own in statement.fields.items():
        if space & set(own) and not space <= set(own):
            raise NoInterfaceConditions(f"it has several materials, and {name} depends on only a part of space")
        if _order(statement, name) > 2:
            raise NoInterfaceConditions(f"it has several materials, and is above the second order in {name}")
    if any(level.has(*map(symbol, statement.unknowns)) for level in levels):
        raise NoInterfaceConditions("an unknown moves an interface between materials")
    for equation in statement.equations:
        jumps = [jump for name in statement.space for jump in differentiated_jumps(statement, equation, name)]
        if not all(isinstance(jump.term, If) and {jump.level, -jump.level} & set(levels) for jump in jumps):
            raise NoInterfaceConditions(
                f"{equation.origin.cite()} has a jump beside its interfaces that is no plain 'if'"
            )
    for name in statement.periodic:
        if not all(_is_the_same_at_both_ends(statement, level, name) for level in levels):
            raise NoInterfaceConditions(f"two materials may meet across the ends of {name}")
    stated = [item for item in statement.conditions if _is_on_an_interface(statement, item)]
    for condition in stated:
        together = [item for item in stated if (item.surface, item.where) == (condition.surface, condition.where)]
        jumping = {jet for item in together for jet in jet_variables(item.residual) if jet.outer}
        is_plain = all(not jet.derivative and _order(statement, jet.field) == 2 for jet in jumping)
        if not (is_plain and len(jumping) == len(together) and all(map(_jumping_fields, together))):
            raise NoInterfaceConditions(
                f"{condition.origin.cite()} holds inside the domain, where networks take only one condition for "
                "the jump of each field"
            )


def _jumping_fields(relation: Relation) -> set[str]:
    """The fields that a condition reads on the outer side of its interface."""
    return {jet.field for jet in jet_variables(relation.residual) if jet.outer}


def _is_the_same_at_both_ends(statement: Statement, level: Expr, name: str) -> bool:
    """Whether a level provably has the same sign at both ends of a coordinate."""
    first, last = (level.xreplace({symbol(name): sympy.Float(end)}) for end in statement.domain[name])
    box = coordinate_box(statement)
    sign = sign_over(statement, first, box)
    return (bool(sign) and sign == sign_over(statement, last, box)) or are_identical(statement, first, last, box)


def _space_derivative(statement: Statement, jet: JetVariable) -> list[str]:
    """The coordinates of space among a jet variable's differentiations."""
    return [name for name in jet.derivative if name in statement.space]


def _order(statement: Statement, field: str, equations: Sequence[Relation] = ()) -> int:
    """The highest derivative in space of a field that some equations take, by default all."""
    read = [jet for item in equations or statement.equations for jet in jet_variables(item.residual)]
    return max((len(_space_derivative(statement, jet)) for jet in read if jet.field == field), default=0)


def _value_jumps(statement: Statement, level: Expr) -> Iterator[tuple[Relation, Expr]]:
    """Yields, for each field of second order, its equation and what must vanish for it to be continuous.

    That is zero wherever a condition gives the jump instead, which may be on a part that shares only a stretch of
    this interface.
    """
    on_the_surface = {symbol(name): (symbol(name) + outer(name)) / 2 for name in statement.space}
    for field in (name for name in statement.fields if _order(statement, name) == 2):
        gap = JetVariable(field, outer=True).symbol - JetVariable(field).symbol
        for condition in (item for item in statement.conditions if field in _jumping_fields(item)):
            own = statement.parts[condition.surface or ""]
            beyond = across(statement, own)
            crosses = 1 if own in (level, -level) else If(own, If(beyond, 0, 1), If(beyond, 1, 0))
            gap *= 1 - crosses * condition.where.xreplace(on_the_surface)
        yield next(item for item in statement.equations if _order(statement, field, [item]) == 2), gap


def _flux_jump(statement: Statement, equation: Relation, levels: Sequence[Expr]) -> Expr:
    """The jump of an equation's normal flux across an interface: the strength of the impulse it would hold there."""
    terms = _divergence_terms(statement, equation)
    total = sympy.S.Zero
    for multiplier, flux, coordinate in terms:
        # A factor of the whole divergence may jump, as a heat capacity does. One of a single term has no meaning.
        ratio = multiplier / terms[0][0]
        nested = [level for inner in flux.atoms(Diff) for level in _jump_levels(statement, inner)]
        if nested or any(_jump_levels(statement, ratio)):
            raise NoInterfaceConditions(f"{equation.origin.cite()} has no single flux to carry across an interface")
        flux = expand_derivatives(flux, statement.fields)
        total += ratio * normal(coordinate) * (across(statement, flux) - flux)
    return total


def _divergence_terms(statement: Statement, equation: Relation) -> list[tuple[Expr, Expr, str]]:
    """The equation's derivatives in space, each as a multiplier, what is differentiated, and the coordinate.

    A first derivative of a field of second order is left out: it holds no impulse, or is taken piece by piece.
    """
    rest = equation.written.xreplace({term: sympy.Dummy() for term in nonlocal_terms(equation.written)})
    fluxes: dict[Expr, tuple[Expr, str]] = {}  # by the symbol that stands for their derivative
    for term in _outermost_derivatives(rest):
        flux, coordinate = term.args
        expanded = expand_derivatives(term, statement.fields)
        if coordinate.name in statement.space:
            expanded = sympy.Dummy()
            fluxes[expanded] = flux, coordinate.name
        elif any(inner.args[1].name in statement.space for inner in flux.atoms(Diff)):
            raise NoInterfaceConditions(f"{equation.origin.cite()} takes the rate of a divergence across an interface")
        rest = rest.xreplace({term: expanded})
    for jet in jet_variables(rest):
        names = _space_derivative(statement, jet)
        if names and len(names) == _order(statement, jet.field) and not jet.at:
            lower = list(jet.derivative)
            lower.remove(names[0])
            fluxes[jet.symbol] = replace(jet, derivative=tuple(lower)).symbol, names[0]
    terms = [(partial(rest, atom), flux, coordinate) for atom, (flux, coordinate) in fluxes.items()]
    if any(multiplier.has(*fluxes) for multiplier, _, _ in terms):
        raise NoInterfaceConditions(f"{equation.origin.cite()} is not linear in its highest derivatives")
    return [term for term in terms if term[0] != 0]


def _outermost_derivatives(expression: Expr) -> list[Expr]:
    """The `Diff`s of an expression that lie in no other, each once."""
    if expression.func == Diff:
        return [expression]
    return list(dict.fromkeys(term for part in expression.args for term in _outermost_derivatives(part)))


def without_idle_interfaces(joined: Statement) -> Statement:
    """A statement from `with_interfaces`, without those that do not cross the domain, as one along its boundary."""
    domain = domain_of(joined)
    idle = {name for name in _interfaces(joined) if not len(domain.boundary(name).quadrature(1).weights)}
    if not idle:
        return joined
    parts = {name: level for name, level in joined.parts.items() if name not in idle}
    return replace(
        joined, parts=parts, conditions=tuple(item for item in joined.conditions if item.surface not in idle)
    )


def _interfaces(joined: Statement) -> list[str]:
    """The names of the parts that `with_interfaces` has added."""
    return [name for name in joined.parts if name.startswith(_PREFIX)]


def materials(joined: Statement) -> list[Material]:
    """The parts of the domain in which each interface's level keeps its sign. There are none without interfaces.

    Each borders on an interface, so points on both sides of those find them. The largest takes in any that are missed.
    """
    levels = [joined.parts[name] for name in _interfaces(joined)]
    if not levels:
        return []
    points = _survey(joined)
    values = Kernel(joined, levels, [*map(symbol, joined.coordinates)])(*points.T)
    patterns, owners, counts = np.unique(np.transpose(values) > 0, axis=0, return_inverse=True, return_counts=True)
    indicators = [_indicator(levels, pattern) for pattern in patterns]
    largest = counts.argmax()
    indicators[largest] = 1 - sympy.Add(*indicators[:largest], *indicators[largest + 1 :])
    return [Material(indicator, _extent(joined, points[owners == index])) for index, indicator in enumerate(indicators)]


def _survey(joined: Statement) -> Floats:
    """Points all over the domain, and on both sides of each interface."""

    random = np.random.default_rng(0)
    space = [joined.coordinates.index(name) for name in joined.space]
    found = [domain_of(joined).over(joined.space).scatter(_POINTS, random).points]
    for surface in _interfaces(joined):
        whole = replace(joined.equations[0], free=joined.space, where=sympy.S.One, surface=surface)
        inner, sides = on_both_sides(joined, surface, Sampler(joined, whole).draw(_POINTS, random)[0])
        beyond = inner.copy()
        beyond[:, space] = sides[:, len(space) :]
        found += [inner, beyond]
    return np.concatenate(found)


def _indicator(levels: Sequence[Expr], signs: Sequence[bool]) -> Expr:
    """1 where each level is positive or not as `signs` says, and 0 elsewhere."""
    return sympy.Mul(*(If(level, int(sign), int(not sign)) for level, sign in zip(levels, signs)))


def _extent(statement: Statement, points: Floats) -> dict[str, tuple[float, float]]:
    """The padded interval that some points take up along each coordinate of space, unless it is periodic or flat."""
    extent = {}
    for name, places in zip(statement.coordinates, points.T):
        padding = _PADDING * np.ptp(places)
        if name in statement.space and name not in statement.periodic and padding:
            extent[name] = float(places.min() - padding), float(places.max() + padding)
    return extent


def wall_level(statement: Statement) -> Expr | None:
    """The least of the regions' levels, which vanishes on the nearest of their boundaries. None without regions."""
    levels = list(statement.regions.values())
    while len(levels) > 1:  # in pairs, since each `If` repeats its operands
        pairs = [levels[index : index + 2] for index in range(0, len(levels), 2)]
        levels = [reduce(lambda a, b: If(a - b, b, a), pair) for pair in pairs]
    return levels[0] if levels else None
