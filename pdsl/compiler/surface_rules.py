"""Quadrature rules with normals over the surfaces of a domain, for fields that bring no mesh of their own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from sympy import Expr, S

from pdsl.compiler.domain import DomainSubset, domain_of
from pdsl.fields.base import Floats
from pdsl.language.statement import BOUNDARY, BOX, Relation, Statement
from pdsl.language.symbols import SpaceIntegral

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
            for end, normal in zip(statement.domain[name], (-axis, axis)):
                yield domain.place(replace(volume, free=others, fixed={name: end})), normal


def _normals(statement: Statement, facing: str | Floats, positions: Floats) -> Floats:
    if isinstance(facing, str):
        return domain_of(statement).normals(facing, dict(zip(statement.space, positions.T)))
    return np.broadcast_to(facing, positions.shape)
