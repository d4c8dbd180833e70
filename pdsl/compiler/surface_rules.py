"""Quadrature rules with normals over the surfaces of a domain, for fields that bring no mesh of their own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from sympy import Expr, S

from pdsl.compiler.domain import DomainSubset, domain_of
from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.statement import BOUNDARY, BOX, Relation, Statement
from pdsl.language.symbols import SpaceIntegral, partial, symbol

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
    for place, level in _places(statement, term.surface, where):
        rule = place.quadrature(max(1, _POINTS.get(place.dimensions, _POINTS[3]) // (3 if coarse else 1)), edges)
        positions = rule.points[:, columns]
        rules.append((positions, rule.weights, _normals(statement, level, positions)))
    empty = (np.empty((0, len(columns))), np.empty(0), np.empty((0, len(columns))))
    return SpaceRule(*map(np.concatenate, zip(empty, *rules)))


def _places(statement: Statement, surface: str | None, where: Expr) -> Iterator[tuple[DomainSubset, Expr]]:
    """The pieces of a surface, each with a level that is positive behind it. A volume is one piece, with level 0."""
    domain = domain_of(statement)
    volume = Relation(S.Zero, S.Zero, statement.space, {}, where, None, statement.equations[0].origin)
    if surface is None:
        yield domain.place(volume), S.Zero
    elif statement.is_interface(surface):
        yield domain.level_set(volume, statement.parts[surface]), statement.parts[surface]
    for name, level in statement.regions.items():
        if surface in (name, BOUNDARY):
            yield domain.place(replace(volume, surface=name)), level
    for name in statement.space if surface in (BOUNDARY, BOX) else ():
        others = tuple(other for other in statement.space if other != name)
        for end, inward in zip(statement.domain[name], (1, -1)) if name not in statement.periodic else ():
            yield domain.place(replace(volume, free=others, fixed={name: end})), inward * symbol(name)


def _normals(statement: Statement, level: Expr, positions: Floats) -> Floats:
    coordinates = [symbol(name) for name in statement.space]
    with np.errstate(all="ignore"):
        slopes = Kernel(statement, [partial(level, name) for name in coordinates], coordinates)(*positions.T)
        gradients = np.column_stack([np.broadcast_to(slope, len(positions)) for slope in slopes])
        return np.nan_to_num(-gradients / np.linalg.norm(gradients, axis=1, keepdims=True))
