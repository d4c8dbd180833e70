"""Weighted nodes of a relation's place that visit every cell of given edges, at a cost that stays bounded.

A slanting ridge has thousands of cells along each axis, and their tensor product would fill the memory. Then the nodes
are stratified by the cells of each axis, as in a Latin hypercube.

A relation is an equation or a condition. Its place is where it holds: at its `fixed` coordinates, over its `free` ones.
Edges are sorted places that cut a coordinate's interval into cells, which are narrow where the data are steep.
"""

import math
from collections.abc import Mapping

import numpy as np

from pdsl.compiler.domain import domain_of
from pdsl.language.statement import Relation, Statement
from pdsl.numerics.point_sets import kronecker_points
from pdsl.numerics.polynomials import Floats

_MOST_TENSOR_CELLS = 4000  # each has a few dozen Gauss nodes
_LEAST_NODES = 50_000  # in place of those. Along each axis a feature has a fair share of the cells, and so is met.
_NODES_PER_CELL = 8  # along the axis that has most


def nodes_in_every_cell(
    statement: Statement, relation: Relation, edges: Mapping[str, Floats], count: int
) -> tuple[Floats, Floats]:
    """About `count` points or more, with a column for each coordinate, and weights in proportion to their measure."""
    domain = domain_of(statement)
    place = domain.place(relation)
    edges = {name: np.union1d(statement.domain[name], edges.get(name, ())) for name in relation.free}
    cells = [len(part) - 1 for part in edges.values()]
    if len(cells) == 1 or math.prod(cells) <= _MOST_TENSOR_CELLS:
        rule = place.quadrature(count, edges)
        return rule.points, rule.weights
    count = max(count, _LEAST_NODES, _NODES_PER_CELL * max(cells))
    if relation.surface is None:
        points, weights = _stratified(statement, relation, edges, count)
        is_inside = domain.contains({name: domain.named(points)[name] for name in (*relation.free, *relation.fixed)})
        if is_inside.any():
            return points[is_inside], weights[is_inside]
    # Half of the points go equally to the boxes that cover the place, so that its small parts get some too.
    rule = place.scatter(count, np.random.default_rng(0), graded=0.5)
    return rule.points, rule.weights


def _stratified(
    statement: Statement, relation: Relation, edges: Mapping[str, Floats], count: int
) -> tuple[Floats, Floats]:
    """Quasi-random points of the box as (points, coordinates), and weights in proportion to their cells' volumes.

    Each cell of an axis gets an equal share of the points, however narrow it is.
    """
    middle = [relation.fixed.get(name, sum(ends) / 2) for name, ends in statement.domain.items()]
    points = np.tile(middle, (count, 1))
    weights = np.ones(count)
    for (name, part), shares in zip(edges.items(), kronecker_points(count, len(edges)).T):
        ranks = shares * (len(part) - 1)
        points[:, statement.coordinates.index(name)] = np.interp(ranks, np.arange(len(part)), part)
        weights *= np.diff(part)[ranks.astype(int)]
    return points, weights
