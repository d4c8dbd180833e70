"""Prepares the point sources of the equations, and the point loads of the conditions, for the weak form.

A relation is an equation or a condition. A load stays in its condition, as a plain symbol in place of its impulses, so
that the condition can be solved for the fluxes as any other is. A source is taken out of its equation.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import numpy as np
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.point_sources import PointSource, split_point_sources
from pdsl.compiler.weak.algebra import jets_in
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import expand_derivatives, symbol

_BESIDE = 1e-7  # of the domain: the distance at which a source's surroundings are tried
_ALONG_A_LINE = np.array([0.137, 0.384, 0.619, 0.871])  # shares of its length, uneven so as to miss any faces


class PointTermCollector:
    """Takes the point terms out of relations. `loads` has the place of each load's symbol."""

    def __init__(self, statement: Statement) -> None:
        self._statement = statement
        self.sources: dict[object, list[PointSource]] = {}  # by the `key` of each equation
        self.loads: dict[Expr, Mapping[str, float]] = {}

    @staticmethod
    def key(relation: Relation) -> object:
        return relation.origin, relation.component

    def without_impulses(self, relation: Relation, is_equation: bool) -> Relation:
        """Returns the relation without its point terms. Raises Unsupported for one that has no meaning."""
        statement = self._statement
        written, sources = split_point_sources(statement, relation)
        if not sources:
            return relation
        cited = relation.origin.cite()
        for source in sources:
            for jet in jets_in(source.strength):
                if set(statement.fields[jet.field]) - {TIME}:
                    raise Unsupported(f"{cited} reads {jet.field} at a point source, where a field is infinite")
            if statement.mesh and len(source.place) < len(statement.space):
                raise Unsupported(f"{cited} has a point load or a line source, which a mesh file does not follow")
            if is_equation and self._is_on_the_boundary(source.place):
                raise Unsupported(
                    f"{cited} has a source on the boundary, so it does not say how much of that is inside. "
                    "Put the impulse into the condition there"
                )
            if not is_equation:
                written += self._load(source.place) * source.strength
        if is_equation:
            self.sources[self.key(relation)] = sources
        return replace(relation, written=written, residual=expand_derivatives(written, statement.fields))

    def _load(self, place: Mapping[str, float]) -> Expr:
        """The symbol that stands for the impulses at this place."""
        atom = symbol("load#" + "#".join(f"{name}={at!r}" for name, at in sorted(place.items())))
        self.loads[atom] = place
        return atom

    def _is_on_the_boundary(self, place: Mapping[str, float]) -> bool:
        """Whether some points just beside a source are in the domain, and some are not."""
        statement = self._statement
        shifts = dict(zip(place, np.array(list(product((-_BESIDE, _BESIDE), repeat=len(place)))).T))
        points = {
            name: lower + (upper - lower) * _ALONG_A_LINE[:, None] for name, (lower, upper) in statement.domain.items()
        }
        points |= {name: at + shifts[name] * statement.length(name) for name, at in place.items()}
        is_inside = np.atleast_2d(domain_of(statement).contains(points))
        return bool((is_inside.any(axis=1) & ~is_inside.all(axis=1)).any())
