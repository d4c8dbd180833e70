"""A stated noise: the formula of a Gaussian deviation, which may hold unknowns, or Poisson's law for counts.

Counts are fitted by their deviance: McCullagh and Nelder, Generalized Linear Models (Chapman and Hall, 2nd edition,
1989), chapter 2. A reading is one measured value, `fitted` holds the model's value for each, and a deviation is the
standard deviation of a reading's noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sympy import Expr

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.experiments import Experiment, Observed
from pdsl.language.statement import Statement
from pdsl.language.symbols import partial, symbol
from pdsl.solvers.discretisation.parameter_derivatives import Values


class Deviations(NamedTuple):
    """The deviations of some readings, and the derivatives of their logarithms."""

    values: Floats
    by_fitted: Floats
    by_unknown: dict[str, Floats]


class DeviationFormula:
    """The stated deviation of one column in one experiment, compiled. `unknowns` are those that it holds."""

    def __init__(self, statement: Statement, observed: Observed) -> None:
        formula = statement.noise[observed.name]
        self.observed = observed
        self.unknowns = [name for name in statement.unknowns if formula.has(symbol(name))]
        slopes = [partial(formula, symbol(name)) for name in (observed.name, *self.unknowns)]
        inputs = [symbol(name) for name in (observed.name, *observed.points, *observed.given)]
        self._kernel = Kernel(statement, [formula, *slopes], inputs)

    def __call__(self, fitted: Floats, values: Values) -> Deviations:
        """The deviations at these fitted values, with these values of the unknowns."""
        observed = self.observed
        deviation, *slopes = self._kernel(
            fitted, *observed.points.values(), *observed.given.values(), parameters=values
        )
        by_fitted, *by_unknowns = (slope / deviation for slope in slopes)
        return Deviations(np.abs(deviation), by_fitted, dict(zip(self.unknowns, by_unknowns)))


def unknowns_of_noise_alone(experiments: Sequence[Experiment]) -> list[str]:
    """The unknowns that a deviation holds, and that change no fitted value."""
    statement = experiments[0].statement
    formulas = _formulas(experiments)
    in_noise = [name for name in statement.unknowns if any(formula.has(symbol(name)) for formula in formulas)]
    model = [relation.residual for experiment in experiments for relation in experiment.statement.relations]
    model += [observed.expression for experiment in experiments for observed in experiment.observed]
    if statement.kinds:  # events and delays hold unknowns outside the relations
        model += _outside_relations(experiments)
    return [name for name in in_noise if name not in statement.placing and not any(e.has(symbol(name)) for e in model)]


def _outside_relations(experiments: Sequence[Experiment]) -> list[Expr]:
    """The expressions of the experiments' events, delays, histories and moving bounds."""
    found: list[Expr] = []
    for statement in (experiment.statement for experiment in experiments):
        found += [*statement.delays.values(), *statement.history.values()]
        found += [bound for bounds in statement.moving.values() for bound in bounds]
        for event in statement.events:
            found += [event.level, *(value for _, value in event.assignments)]
    return found


def unsigned_unknowns(experiments: Sequence[Experiment]) -> list[str]:
    """The unknowns of the noise whose sign changes nothing, as those in sqrt(a^2 + (b*T)^2). They are kept positive."""
    formulas = _formulas(experiments)
    return [
        name
        for name in unknowns_of_noise_alone(experiments)
        if all(formula.subs(symbol(name), -symbol(name)) in (formula, -formula) for formula in formulas)
    ]


def _formulas(experiments: Sequence[Experiment]) -> set[Expr]:
    return {formula for experiment in experiments for formula in experiment.statement.noise.values()}


def half_deviances(counts: Floats, means: Floats, least_mean: float) -> Floats:
    """By how much each count's Poisson log-likelihood falls short of that at a mean equal to the count.

    Below `least_mean` the variance is held at that, so that a mean of zero or less has a large but finite cost.
    """
    from scipy.special import xlogy

    held = np.maximum(means, least_mean)
    below = (np.square(means - counts) - np.square(held - counts)) / (2 * least_mean)
    return np.asarray(np.maximum(held - counts + xlogy(counts, counts / held) + below, 0.0))


def saturated_log_likelihood(counts: Floats) -> float:
    """The Poisson log-likelihood of counts whose means are equal to them."""
    from scipy.special import gammaln, xlogy

    return float(np.sum(xlogy(counts, counts) - counts - gammaln(counts + 1)))
