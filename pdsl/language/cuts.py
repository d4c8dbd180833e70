"""Moves the places at which infinite intervals are cut off.

The parser cuts every infinite end at one distance, the source's `extent`. A solver gives each end a cut of its own. A
jet variable is a field or one of its derivatives, taken as a plain symbol, and its `at` may take it at a cut.
"""

from collections.abc import Mapping
from dataclasses import replace

import sympy
from sympy import Expr

from pdsl.language.calculus import bound_coordinates
from pdsl.language.statement import Frozen, Relation, Statement
from pdsl.language.symbols import Integral, jet_variables

Intervals = Mapping[str, tuple[float, float]]
Moves = Mapping[tuple[str, float | str], float]  # the new place, by the coordinate and the old one


def moves_between(statement: Statement, old: Intervals, new: Intervals) -> Moves:
    """Where each infinite end goes, from the `old` intervals to the `new`."""
    return {
        (name, before): after
        for name, sides in statement.infinite.items()
        for before, after, is_cut in zip(old[name], new[name], sides)
        if is_cut and before != after
    }


def with_moved_cuts(expression: Expr, moves: Moves) -> Expr:
    """The expression with the new place wherever it takes a field at a cut, or has an integral end at one."""
    if not moves:
        return expression

    def with_limits(*parts: Expr) -> Expr:
        along = bound_coordinates(Integral(*parts)) or {name for name, _ in moves}
        limits = {sympy.Float(old): sympy.Float(new) for (name, old), new in moves.items() if name in along}
        return Integral(*parts[:2], *(limits.get(limit, limit) for limit in parts[2:]))

    jets = {
        jet.symbol: replace(jet, at=tuple((name, moves.get((name, at), at)) for name, at in jet.at)).symbol
        for jet in jet_variables(expression)
    }
    return expression.xreplace(jets).replace(Integral, with_limits)


def with_cuts(statement: Statement, intervals: Intervals) -> Statement:
    """The statement with each infinite end cut off where `intervals` has it."""
    moves = moves_between(statement, statement.domain, intervals)
    if not moves:
        return statement

    def moved(relation: Relation) -> Relation:
        return replace(
            relation,
            residual=with_moved_cuts(relation.residual, moves),
            written=with_moved_cuts(relation.written, moves),
            fixed={name: moves.get((name, at), at) for name, at in relation.fixed.items()},
        )

    def bound(name: str, side: int) -> Expr:
        is_moved = (name, statement.domain[name][side]) in moves
        return sympy.Float(intervals[name][side]) if is_moved else statement.moving[name][side]

    domain = {
        name: (moves.get((name, lower), lower), moves.get((name, upper), upper))
        for name, (lower, upper) in statement.domain.items()
    }
    return replace(
        statement,
        domain=Frozen(domain),
        moving=Frozen({name: (bound(name, 0), bound(name, 1)) for name in statement.moving}),
        equations=tuple(map(moved, statement.equations)),
        conditions=tuple(map(moved, statement.conditions)),
    )


def at_own_cuts(statement: Statement, parsed: Expr) -> Expr:
    """An expression that has just been parsed, with the statement's own cuts in place of inf."""
    if not statement.infinite or "extent" not in statement.source:
        return parsed
    extent = float(statement.source["extent"])
    as_parsed = dict.fromkeys(statement.infinite, (-extent, extent))
    return with_moved_cuts(parsed, moves_between(statement, as_parsed, statement.domain))
