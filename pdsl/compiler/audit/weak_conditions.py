"""The audit of the conditions of an answer that has jumps: does it meet them in the mean?

A weak solution takes its initial and boundary values only as limits from inside. Without diffusion it need not take
them at all where waves leave (Bardos, le Roux and Nédélec, Comm. Partial Differential Equations 4, 1979), so the caller
says where they bind.

The companion is the solution on a coarser grid. A field's breaks along an axis are its two ends and the centres of its
cells. A jet variable is a field or one of its derivatives.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.audit.answer import EXPLAINED, Answer, Points
from pdsl.compiler.audit.defect import Defect, out_of_balance
from pdsl.compiler.audit.lattice_terms import LatticeTerms
from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.evaluation import evaluate
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import jet_variables, partial, symbol
from pdsl.numerics.point_sets import kronecker_points

# Takes the answer's fields or the companion's, and an expression. Returns its values over a condition's place.
Sampler = Callable[[Mapping[str, Field], Expr], Floats]

_STARTS = {1: 160, 2: 1024, 3: 1728}  # points at the first time, by the number of axes of space
_MOST_NODES = {1: 80, 2: 60, 3: 24}  # along each coordinate of a side
_LEAST_DEFECT = 0.005  # of the size of a condition's terms, as for an equation


def wrong_starts(answer: Answer) -> Iterator[Defect]:
    """The initial values that are missed."""
    statement = answer.statement
    shares = kronecker_points(_STARTS[len(statement.space)], len(statement.space)).T
    points = {name: np.interp(own, (0, 1), statement.domain[name]) for name, own in zip(statement.space, shares)}
    points[TIME] = np.array(statement.domain[TIME][0])
    for condition in statement.conditions:
        has_rate = any(jet.derivative for jet in jet_variables(condition.residual))
        if TIME in condition.fixed and not has_rate:  # a first step shows a rate too roughly
            yield from _missed(answer, condition, functools.partial(_at_points, statement, points))


def wrong_inflows(answer: Answer, binding: Mapping[tuple[str, float], Points]) -> Iterator[Defect]:
    """The conditions of laws without diffusion that are missed.

    `binding` has, by the coordinate and the place of a side, the points at which its conditions have to hold.
    """
    statement = answer.statement
    for condition in statement.conditions:
        (side,) = condition.fixed.items()
        if side in binding:
            sample = functools.partial(_beside_the_side, statement, condition, binding[side])
            yield from _missed(answer, condition, sample)


def wrong_sides(answer: Answer) -> Iterator[Defect]:
    """The conditions on the sides that are missed, where diffusion makes them all bind."""
    for condition in answer.statement.conditions:
        if TIME not in condition.fixed:
            yield from _missed(answer, condition, _SideLattice(answer, condition))


def _missed(answer: Answer, condition: Relation, sample: Sampler) -> Iterator[Defect]:
    """The condition's defect, if its mean residual is more than tol and the companion explain."""
    answer.tick()
    statement, fields = answer.statement, answer.fields
    holds = sample(fields, condition.where)
    reach = np.zeros(())  # by how much the residual changes if the fields do by their own scales
    for jet in jet_variables(condition.residual):
        change = answer.scales[jet.field] / math.prod(map(statement.length, jet.derivative))
        steepness = np.abs(sample(fields, jet.symbol)) if jet.derivative else 0.0
        reach = reach + np.abs(sample(fields, partial(condition.residual, jet.symbol))) * (change + steepness)
    size = np.mean(holds * reach)
    allowed = max(EXPLAINED * answer.tol, _LEAST_DEFECT) * size
    ours = sample(fields, condition.residual)
    if np.mean(holds * np.abs(ours)) > allowed:
        theirs = sample(answer.companion, condition.residual)
        excess = np.mean(holds * (np.abs(ours) - EXPLAINED * np.abs(ours - theirs)))
        if excess > allowed:
            yield out_of_balance(condition, float(excess / size), {})


def _at_points(statement: Statement, points: Points, fields: Mapping[str, Field], expression: Expr) -> Floats:
    """The expression at points. It counts as zero where it has no value, as a velocity on a dry bed."""
    return np.nan_to_num(evaluate(statement, expression, fields, points), posinf=0.0, neginf=0.0)


def _beside_the_side(
    statement: Statement, condition: Relation, points: Points, fields: Mapping[str, Field], expression: Expr
) -> Floats:
    """The expression between the first two cells. The values on the side itself are only those that were imposed."""
    (name,) = condition.fixed
    inside = _breaks_from_the_side(statement, condition, fields)[1:3].mean()
    on_the_side = expression.xreplace({symbol(name): sympy.Float(condition.fixed[name])})
    return _at_points(statement, {**points, name: inside}, fields, on_the_side)


def _breaks_from_the_side(statement: Statement, condition: Relation, fields: Mapping[str, Field]) -> Floats:
    """The fields' breaks along the normal of a condition's side, beginning with that side."""
    ((name, place),) = condition.fixed.items()
    return next(iter(fields.values())).breaks(name)[:: 1 if place == statement.domain[name][0] else -1]


class _SideLattice:
    """A `Sampler` on a side, whose normal derivatives are differences between it and the cells beside it.

    Along the side and in time it takes some of the answer's own nodes, since a conductivity or a flux may change by
    any factor between two.
    """

    def __init__(self, answer: Answer, condition: Relation) -> None:
        self._statement = statement = answer.statement
        self._condition = condition
        self._lattices: dict[int, LatticeTerms] = {}  # by the identity of the fields
        self._lines = {}
        for name in condition.free:
            nodes = next(iter(answer.fields.values())).breaks(name)[1:-1]
            # A derivative along the side needs every node, or its differences would not shrink with the cells.
            is_oblique = any(jet.order(name) for jet in jet_variables(condition.residual))
            self._lines[name] = nodes[:: 1 if is_oblique else len(nodes) // _MOST_NODES[len(statement.space)] + 1]

    def __call__(self, fields: Mapping[str, Field], expression: Expr) -> Floats:
        statement = self._statement
        (name,) = self._condition.fixed
        side, centre = _breaks_from_the_side(statement, self._condition, fields)[:2]
        if id(fields) not in self._lattices:
            step = math.copysign(nudge(*statement.domain[name]), centre - side)
            lines = {**self._lines, name: np.sort([side + step, centre])}
            self._lattices[id(fields)] = LatticeTerms(statement, fields, [lines[own] for own in statement.coordinates])
        values = self._lattices[id(fields)].values(expression)
        return values.take([int(side > centre)], statement.coordinates.index(name))
