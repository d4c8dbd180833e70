"""Quadrature rules with normals over the surfaces of a domain, for fields that bring no mesh of their own.

A `SpaceIntegral` runs over all of space or over its `surface`, and counts only where its `where` is 1. Its outer points
are the values of the variables that it leaves free, such as time. An `outer` jet variable is a field, or a derivative
of one, that is taken on the far side of an interface. A hair is a tiny step along the normal.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from sympy import Expr, S

from pdsl.compiler.domain import DomainSubset, domain_of
from pdsl.compiler.integrals import with_true_normals
from pdsl.compiler.point_arrays import MOST_VALUES, Points, in_chunks, shape_of
from pdsl.fields.base import Floats
from pdsl.language.statement import BOUNDARY, BOX, Relation, Statement
from pdsl.language.symbols import SpaceIntegral, jet_variables, normal, symbol

_HAIR = 1e-10  # of the domain's size: beyond the rounding of a surface's points, and too little to change a value
_POINTS = {0: 1, 1: 600, 2: 5000, 3: 30_000}  # by the dimension of the place; the coarse rule has a third as many


@dataclass(frozen=True)
class SpaceRule:
    """Points of space in rows, with Cartesian weights, and outward unit normals, which are zero in a volume."""

    positions: Floats
    weights: Floats
    normals: Floats


def space_rule(statement: Statement, term: SpaceIntegral, edges: Mapping[str, Floats], coarse: bool) -> SpaceRule:
    """A rule over the place of an integral. None of its cells crosses the `edges`, or a level of space in `where`."""
    names = {atom.name for atom in term.where.free_symbols}
    where = term.where if names <= {*statement.space, *statement.parameters} else S.One
    columns = [statement.coordinates.index(name) for name in statement.space]
    rules = []
    for place, facing in _places(statement, term.surface, where):
        rule = place.quadrature(max(1, _POINTS.get(place.dimensions, _POINTS[3]) // (3 if coarse else 1)), edges)
        positions = rule.points[:, columns]
        rules.append((positions, rule.weights, _normals(statement, facing, positions)))
    empty = (np.empty((0, len(columns))), np.empty(0), np.empty((0, len(columns))))
    return SpaceRule(*map(np.concatenate, zip(empty, *rules)))


def integrate_by_rule(
    statement: Statement, values: Callable[[Expr, Points], Floats], term: SpaceIntegral, rule: SpaceRule, points: Points
) -> Floats:
    """The integral at each outer point. Fields and coefficients are taken a hair inside the surface, or outside."""
    weighted = with_true_normals(statement, term.integrand * statement.volume_element)
    hair = _HAIR * max(map(statement.length, statement.space)) * rule.normals
    outer_jets = [jet for jet in jet_variables(weighted) if jet.outer]
    stand_ins = {jet.symbol: symbol(f"outer#{number}") for number, jet in enumerate(outer_jets)}

    def summed(some: Points) -> Floats:
        """The weighted sum over the rule's points, for some of the outer points."""

        def at(positions: Floats) -> dict[str, Floats]:
            """The outer points, with these positions and the rule's normals along a new last axis."""
            columns = [*positions.T, *rule.normals.T]
            names = [*statement.space, *(normal(name).name for name in statement.space)]
            own = {name: np.array(column, ndmin=len(shape_of(some)) + 1) for name, column in zip(names, columns)}
            return {name: array[..., None] for name, array in some.items()} | own

        behind = at(rule.positions - hair)
        for jet in outer_jets:
            plain = replace(jet, outer=False).symbol
            behind[stand_ins[jet.symbol].name] = values(plain, at(rule.positions + hair))
        terms = values(weighted.xreplace(stand_ins), behind) * values(term.where, at(rule.positions))
        return np.asarray((terms * rule.weights).sum(-1))

    return in_chunks(summed, points, MOST_VALUES // max(len(rule.weights), 1))


def _places(statement: Statement, surface: str | None, where: Expr) -> Iterator[tuple[DomainSubset, str | Floats]]:
    """The pieces of a surface, each with its one normal, or else the name by which the domain knows its normals."""
    domain = domain_of(statement)
    axes = np.eye(len(statement.space))
    volume = Relation(S.Zero, S.Zero, statement.space, {}, where, None, statement.equations[0].origin)
    if surface is None:
        yield domain.place(volume), 0 * axes[0]
        return
    has_faces = surface == BOX or (surface == BOUNDARY and statement.mesh is None)
    named = [surface] if not has_faces else statement.regions if surface == BOUNDARY else []
    for name in named:
        yield domain.place(replace(volume, surface=name)), name
    for name, axis in zip(statement.space, axes):
        others = tuple(other for other in statement.space if other != name)
        if has_faces and name not in statement.periodic:
            for end, outward in zip(statement.domain[name], (-axis, axis)):
                yield domain.place(replace(volume, free=others, fixed={name: end})), outward


def _normals(statement: Statement, facing: str | Floats, positions: Floats) -> Floats:
    """The normals as (points, axes). `facing` is a surface's name, or the one normal of a flat face."""
    if isinstance(facing, str):
        return domain_of(statement).normals(facing, dict(zip(statement.space, positions.T)))
    return np.broadcast_to(facing, positions.shape)
