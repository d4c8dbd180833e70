"""Tells from two passes that a problem has no solution or many, which is the Fredholm alternative.

A singular problem's response to a source grows without bound as the mesh is refined. An inconsistent one leaves a
Lagrange multiplier, or the residual of a condition that was not solved for, that does not fall.

A pass is one solve of the whole problem, each finer than the last. A pass's gain is the dimensionless size of its
response to a test source. A multiplier is an unknown uniform source, added to an equation so that one more condition
can be imposed. It must come out zero. A surplus condition is one that is checked but not solved for. A violation is the
relative size of a multiplier or of such a residual. A field's deviation is its RMS about its mean.
"""

from collections.abc import Mapping

import numpy as np
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.plan import Plan
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Relation
from pdsl.language.symbols import Convolve, If, jet_variables, nonlocal_terms, partial
from pdsl.results.measure import equation_scale
from pdsl.solvers.discretisation.result import PassResult

_POINTS = 512  # for an RMS that need only be right within a few percent
_LEAST_VIOLATION = 1e-9  # relative: less is rounding, however tight tol is
_VIOLATION_SLACK = 3.0  # times tol: what a right answer within tol may leave of a condition
_SETTLED = 0.05  # a violation that changes by less between passes is the problem's, and not the mesh's
_RESPONSE = 0.1  # the relative change of a field per unit violation: about 1/pi^2, as for the slowest mode of diffusion
_GAIN_GROWTH = 10.0  # between passes: a regular problem's gain hardly changes
_HUGE_GAIN = 1e9  # from here on rounding may decide the gain,
_GAIN_NOISE = 0.01  # which shows as a relative change of more than this between passes
_FLAT = 1e-6  # of its likely size: what stands in for the deviation of a uniform field


def singular_problem() -> ProblemError:
    """The error for a linear problem whose homogeneous part has a solution other than zero."""
    return ProblemError(
        "the problem has either no solution or infinitely many: without its sources it has a solution other than zero, "
        "as at a resonance. Change a parameter or a condition. To find such values of a parameter, name it under "
        "'eigenvalue'."
    )


class SolvabilityCheck:
    """Follows, from pass to pass, the conditions that were not solved for and the problem's response to a source."""

    def __init__(self, plan: Plan, tol: float) -> None:
        """Starts with no passes seen. The `plan` lists the multipliers and the surplus conditions, and `limit` is
        the largest violation that an answer within `tol` may show.
        """
        self.plan = plan
        self.limit = max(_VIOLATION_SLACK * tol, _LEAST_VIOLATION)
        self.violations: Floats | None = None
        self.mismatch = 0.0  # the largest violation that is the problem's own, although it is within the limit
        self.gain: float | None = None
        self.doubts = 0  # passes in a row whose gain was suspicious
        self._rules: dict[int, tuple[Mapping[str, Floats], Floats]] = {}

    def passes(self, outcome: PassResult) -> bool:
        """Takes note of a pass's outcome, and returns whether the problem seems to have exactly one solution.

        False means that there is still doubt. Raises ProblemError once a finer pass has confirmed a fault.
        """
        return all([self._conditions_hold(outcome), self._is_regular(outcome.gain)])

    @property
    def margin(self) -> float:
        """The relative doubt in the fields, if the data contradict each other by too little to be refused."""
        return _RESPONSE * self.mismatch

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.mismatch:
            return ()
        return (
            f"The sources and the conditions contradict each other by {self.mismatch:.0e} of their terms, as rounded "
            "data can. This is the answer to a problem that is changed by so much.",
        )

    def _is_regular(self, gain: float | None) -> bool:
        """False if the response to a source has grown suspiciously. Raises if it does so twice in a row."""
        before = self.gain
        self.gain = gain
        if gain is None or before is None or not before > 0:
            return True
        # A regular problem's gain converges like its solution. A singular one's grows, or is decided by rounding.
        doubtful = gain > _GAIN_GROWTH * before or (gain > _HUGE_GAIN and abs(gain / before - 1) > _GAIN_NOISE)
        self.doubts = self.doubts + 1 if doubtful else 0
        if self.doubts > 1:
            raise singular_problem()
        return not doubtful

    def _conditions_hold(self, outcome: PassResult) -> bool:
        """Whether the multipliers and the surplus conditions' residuals are small, or falling. Raises if one lasts."""
        multipliers = self.plan.multipliers
        before = self.violations
        found = [self._multiplier_size(outcome, multiplier.name, multiplier.field) for multiplier in multipliers]
        found += [self._violation(outcome, condition) for condition in self.plan.surplus]
        self.violations = np.array(found)
        if before is None:
            return False
        settled = np.abs(self.violations - before) < _SETTLED * before
        self.mismatch = float(self.violations.max(initial=0.0, where=settled & (before > _LEAST_VIOLATION)))
        lasting = settled & (self.violations > self.limit)
        for multiplier, unbalanced in zip(multipliers, lasting):
            if unbalanced or multiplier.condition is None:
                raise self._multiplier_error(multiplier.field, multiplier.condition, bool(unbalanced))
        for condition, broken in zip(self.plan.surplus, lasting[len(multipliers) :]):
            if broken:
                advice = " To hold a body inside the domain at a value, cut it out with `region`."
                raise ProblemError(
                    "the problem has no solution: the equations and the other conditions already decide the answer, "
                    "and it contradicts this condition. Remove one." + advice * (len(self.plan.statement.space) > 1),
                    condition.origin,
                )
        return bool(np.all((self.violations <= self.limit) | (self.violations < before / 2)))

    def _multiplier_error(self, field: str, condition: Relation | None, unbalanced: bool) -> ProblemError:
        """The error for a field that its equation fixes only up to a constant.

        Either its sources are `unbalanced`, so that there is no solution, or it only lacks a condition on its value.
        """
        statement = self.plan.statement
        if not unbalanced:
            place = ", ".join(
                f"{statement.domain[c][0]:g}" if c in statement.space else c for c in statement.fields[field]
            )
            return ProblemError(
                f"{field} is fixed only up to a constant, since only its derivatives are prescribed. "
                f"Add a condition on its value, such as {field}({place}) = 0."
            )
        cited = [c for c in statement.conditions if any(jet.field == field for jet in jet_variables(c.residual))]
        lines = ", ".join(dict.fromkeys(c.origin.cite() for c in cited))
        return ProblemError(
            f"the problem has no solution: the sources of {field} do not balance what its conditions let through the "
            f"boundary{f' ({lines})' if lines else ''}. Make them balance, or "
            + ("remove a condition." if condition else f"prescribe the value of {field} on a part of the boundary."),
            self.plan.fields[field].relation.origin,
        )

    def _multiplier_size(self, outcome: PassResult, name: str, field: str) -> float:
        """A multiplier's RMS, relative to the terms of its field's equation."""
        index = list(outcome.fields).index(name)
        size = float(np.hypot(outcome.means[index], outcome.deviations[index]))
        return size / self._size(outcome, self.plan.fields[field].relation)

    def _violation(self, outcome: PassResult, condition: Relation) -> float:
        """A condition's RMS residual, relative to its terms."""
        violation = self._rms(outcome, condition, condition.residual)
        return violation and violation / self._size(outcome, condition)

    def _size(self, outcome: PassResult, relation: Relation) -> float:
        """The size of the relation's terms when each field varies by its deviation across the domain."""
        statement = self.plan.statement
        deviations = dict(zip(outcome.fields, outcome.deviations))
        total = 0.0
        for jet in jet_variables(relation.residual):
            size = np.fmax(deviations[jet.field], _FLAT * equation_scale(statement, jet.field))
            lengths = np.prod([statement.length(name) for name in jet.derivative])
            total += self._rms(outcome, relation, partial(relation.residual, jet.symbol)) * size / lengths
        return total + sum(self._rms(outcome, relation, _magnitude(term)) for term in nonlocal_terms(relation.residual))

    def _rms(self, outcome: PassResult, relation: Relation, expression: Expr) -> float:
        """An expression's RMS over the relation's place, however small, by a rule that follows the data's features."""
        statement = self.plan.statement
        if id(relation) not in self._rules:
            self._rules[id(relation)] = domain_of(statement).quadrature(relation, _POINTS, feature_edges(statement))
        points, weights = self._rules[id(relation)]
        if not weights.size:
            return 0.0
        return float(
            np.sqrt(np.average(np.square(evaluate(statement, expression, outcome.fields, points)), weights=weights))
        )


def _magnitude(term: Expr) -> Expr:
    """The same integral or convolution, of its operand's absolute value."""
    position = 1 if term.func == Convolve else 0  # a convolution's kernel comes first
    operand = term.args[position]
    return term.func(*term.args[:position], If(operand, operand, -operand), *term.args[position + 1 :])
