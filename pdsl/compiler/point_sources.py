"""Takes the point sources out of a relation: the terms that are products of impulses along several coordinates.

An impulse is the unexpanded derivative of a step, `Diff(If(x - a, 1, 0), x)`. In an equation a source has two or three.
In three dimensions two make a source along a line. In a condition it has one for each coordinate of the face, and is a
point load. A relation is an equation or a condition, whose `written` form keeps its impulses.
"""

from collections.abc import Mapping
from typing import NamedTuple

import sympy
from sympy import Expr, S

from pdsl.compiler.orders import Unsupported
from pdsl.language.impulses import holds_point_source
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Diff, If, jet_variables, outer_derivatives, partial


class PointSource(NamedTuple):
    """The term `strength` times an impulse at each coordinate of `place`."""

    place: Mapping[str, float]
    strength: Expr


def split_point_sources(statement: Statement, relation: Relation) -> tuple[Expr, list[PointSource]]:
    """Returns the written form without its point sources, and those. Raises Unsupported for one that is not plain."""
    is_equation = any(relation.origin is equation.origin for equation in statement.equations)
    least = 2 if is_equation else len(statement.space) - 1
    places = {term: found for term in outer_derivatives(relation.written) if (found := _impulse(statement, term))}
    rest = relation.written
    sources = []
    if least > 0 and len({name for name, _, _ in places.values()}) >= least:
        marks = {term: sympy.Dummy(real=True) for term in sorted(places, key=sympy.default_sort_key)}
        marked = rest.xreplace(marks)
        rest = S.Zero
        for chosen, factor in _monomials(marked, marks, len(statement.space)):
            place = {places[term][0]: places[term][1] for term in chosen}
            if len(place) < len(chosen):
                raise Unsupported(f"{relation.origin.cite()} multiplies two impulses along one coordinate")
            if len(place) < least:
                rest += factor * sympy.Mul(*chosen)
            else:
                sources.append(PointSource(place, factor * sympy.Mul(*(places[term][2] for term in chosen))))
    if holds_point_source(rest + sympy.Add(*(source.strength for source in sources)), statement.space):
        raise Unsupported(f"{relation.origin.cite()} has a point source that moves, repeats or is differentiated")
    return (rest, sources) if sources else (relation.written, [])


def _impulse(statement: Statement, term: Expr) -> tuple[str, float, Expr] | None:
    """The coordinate, the place and the size of an impulse at a fixed value of one coordinate of space, or None."""
    step, coordinate = term.args
    if term.func != Diff or coordinate.name not in statement.space or not isinstance(step, If) or jet_variables(step):
        return None
    level = step.args[0].xreplace(statement.parameter_values)
    slope = partial(level, coordinate)
    rise = step.args[1] - step.args[2]
    if not (level.free_symbols == {coordinate} and slope.is_number and slope and rise.is_number):
        return None
    return coordinate.name, float(-level.xreplace({coordinate: S.Zero}) / slope), rise if slope > 0 else -rise


def _monomials(expression: Expr, marks: Mapping[Expr, Expr], most: int) -> list[tuple[tuple[Expr, ...], Expr]]:
    """Each product of up to so many marked terms that occurs in the expression, with its factor."""
    absent = dict.fromkeys(marks.values(), S.Zero)
    terms = list(marks)
    found = []
    pending: list[tuple[tuple[Expr, ...], Expr]] = [((), expression)]
    while pending:
        chosen, derivative = pending.pop()
        if (factor := derivative.xreplace(absent)) != 0:
            found.append((chosen, factor))
        later = terms[terms.index(chosen[-1]) :] if chosen else terms
        if len(chosen) <= most:
            pending += [
                ((*chosen, term), partial(derivative, marks[term])) for term in later if derivative.has(marks[term])
            ]
    return found
