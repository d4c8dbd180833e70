"""Composite Gauss quadrature along one coordinate, and integrals and convolutions of functions known at its points."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sympy import Expr

from pdsl.compiler.grid.convolution import separated
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.polynomials import basis, composite_gauss, gauss


@dataclass(frozen=True, eq=False)
class PanelRule:
    """A Gauss rule of `nodes` points between each pair of `edges`."""

    edges: Floats
    nodes: int

    @cached_property
    def points(self) -> Floats:
        return composite_gauss(self.edges, self.nodes)[0]

    @cached_property
    def weights(self) -> Floats:
        return composite_gauss(self.edges, self.nodes)[1]

    def up_to(self, limits: Floats) -> Floats:
        """The weights of the integral from the first edge to each limit, along a new last axis."""
        widths = np.diff(self.edges)
        within = np.clip(2 * (limits[..., None] - self.edges[:-1]) / widths - 1, -1, 1)
        return (self._basis(within, -1) * widths[:, None] / 2).reshape(*limits.shape, -1)

    def moments(self, places: Floats, weights: Floats) -> Floats:
        """Takes quadrature weights at other `places`, as (rows, places), to weights at this rule's points.

        Both give the same sum for a function that is a polynomial of degree below `nodes` on each panel.
        """
        panels = np.searchsorted(self.edges[1:-1], places)
        shares = self._basis(2 * (places - self.edges[panels]) / np.diff(self.edges)[panels] - 1, 0)
        columns = (panels[:, None] * self.nodes + np.arange(self.nodes)).ravel()
        return np.array([np.bincount(columns, (row[:, None] * shares).ravel(), len(self.points)) for row in weights])

    def _basis(self, within: Floats, order: int) -> Floats:
        """A derivative of a panel's Lagrange polynomials, or for order -1 their integral, at places in [-1, 1]."""
        return basis(tuple(gauss(self.nodes)[0]), within, order)


def convolution(
    statement: Statement, kernel: Expr, rules: list[PanelRule], targets: list[Floats]
) -> list[list[Floats]]:
    """Terms that sum to the convolution. Each has a matrix per axis, from the rule's points to the targets.

    The kernel is integrated on panels of its own, so it may be far narrower than the spacing of the points.

    `rules` and `targets` have an entry for each coordinate of space. `separated` writes the kernel as a sum of products
    of one-dimensional factors, each sampled on an axis of displacements.
    """
    displacements, factors, _ = separated(statement, kernel)
    along = []
    for name, rule, places, displacement, terms in zip(statement.space, rules, targets, displacements, factors):
        lower, upper = statement.domain[name]
        length = upper - lower
        periodic = name in statement.periodic
        rows = []
        for target in places:
            cuts = target - displacement.edges
            cuts = (cuts - lower) % length + lower if periodic else cuts.clip(lower, upper)
            # Two points more than the rule's own allow for the kernel's variation in a panel.
            sources, weights = composite_gauss(np.union1d(cuts, rule.edges), rule.nodes + 2)
            gaps = (target - sources + length / 2) % length - length / 2 if periodic else target - sources
            rows.append(rule.moments(sources, displacement.stencil(gaps).apply(terms, 1) * weights))
        along.append(np.stack(rows, 1))
    return [list(term) for term in zip(*along)]
