"""The audit of one relation at points: its only one, or scattered ones where cells would cost too much.

A relation is an equation or a condition, and its place is where it holds. The companion is a second approximation,
whose difference from the answer shows the discretisation error. The data are the terms that hold no unknown field.
"""

import numpy as np

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.balances import RelationBalances
from pdsl.compiler.audit.defect import Defect, out_of_balance
from pdsl.compiler.audit.integrals import CutCells
from pdsl.compiler.audit.ranges import RangeCheck
from pdsl.compiler.domain import DomainSubset, domain_of
from pdsl.compiler.lengthscales.features import at_its_place, features_of
from pdsl.compiler.line_rules import QuadratureRule
from pdsl.fields.base import Floats
from pdsl.language.statement import Relation, Statement

_PER_FEATURE = 32  # points in each cell on which the data are steep
# Between its nodes a solution's residual is far larger than its error, and a mean over points has no cancellation.
_POINTWISE_SLACK = 10


def audit_points(answer: Answer, balances: RelationBalances, place: DomainSubset, count: int) -> Defect | None:
    """The relation's defect, if its mean absolute residual at about `count` points is more than can be explained.

    It may be as large as tol and the companion's difference allow.
    """
    relation = balances.relation
    statement = answer.statement
    random = np.random.default_rng(0)
    rule = place.scatter(count, random)
    points = rule.points
    weights = rule.weights
    if relation.free and not relation.surface:
        points, weights = _with_features(statement, relation, points, weights, random)
    if not len(weights):
        return None  # the place is empty, which Domain tells for certain
    integrals = CutCells(balances, answer, QuadratureRule(points, weights, np.arange(len(weights))), len(weights))
    ranges = RangeCheck(answer, relation, balances.inputs)
    ranges.at_points(integrals.points, integrals.values)
    if defect := ranges.defect():
        return defect
    sums = integrals.sums((), np.ones(len(weights)))
    allowed = sums.allowed[0] * (_POINTWISE_SLACK if relation.free else 1)
    excess = np.fmax(np.abs(sums.defect[0]) - allowed, 0)
    if excess.any():
        excess = np.fmax(excess - integrals.uncertainties((), np.zeros(len(weights), bool)).inside[0], 0)
    limit = allowed.sum(where=np.isfinite(allowed))
    if not excess.sum() > limit:
        return None
    worst = points[np.argsort(-excess)[: np.count_nonzero(excess)]]
    cells = {name: np.repeat(worst[:, [statement.coordinates.index(name)]], 2, axis=1) for name in relation.free}
    return out_of_balance(relation, answer.tol * excess.sum() / limit, cells)


def _with_features(
    statement: Statement, relation: Relation, points: Floats, weights: Floats, random: np.random.Generator
) -> tuple[Floats, Floats]:
    """The points and weights, with more in each box on which the data are steep, which scattered points could miss."""
    all_points = [points]
    all_weights = [weights]
    bounds = {name: np.array(statement.domain[name]) for name in relation.free}
    for names, steep in (
        features_of(statement, at_its_place(relation, relation.residual), bounds) if len(points) else ()
    ):
        cells = steep.boxes[np.repeat(np.arange(len(steep.boxes)), _PER_FEATURE)]
        moved = points[random.integers(len(points), size=len(cells))]
        moved[:, [statement.coordinates.index(name) for name in names]] = cells.lower + cells.widths * random.random(
            cells.lower.shape
        )
        shares = (cells.widths / [*map(statement.length, names)]).prod(axis=1) / _PER_FEATURE
        kept = domain_of(statement).contains(domain_of(statement).named(moved))
        all_points.append(moved[kept])
        all_weights.append(shares[kept] * weights.sum())
    return np.concatenate(all_points), np.concatenate(all_weights)
