"""Goodness of fit: the faults that make a fit a bad one, and the notes that only warn.

The residuals get a chi-squared test and one of their autocorrelation: Bates and Watts, Nonlinear Regression Analysis
and Its Applications (Wiley, 1988), chapter 3.

A reading is one measured value, and a column is all the readings of one quantity. A column's scatter is the standard
deviation of its noise as its residuals estimate it, and its spread is that of the readings themselves. The misfit is
the RMS residual over the stated noise. An `Iterate` is a position of the search with its fitted values and `dof`, the
degrees of freedom that the unknowns use up. An unknown function is a cosine series, or expansion, over a span of each
argument. Its band is its pointwise confidence interval.
"""

from collections.abc import Iterator, Mapping
from math import prod

import numpy as np

from pdsl.results.fit import ParameterEstimate
from pdsl.results.points import listing
from pdsl.solvers.inverse.identifiability import (
    open_constants,
)
from pdsl.solvers.inverse.pattern import is_patterned
from pdsl.solvers.inverse.scoring import Iterate, is_on_a_plateau

# Chances of a misfit under the stated noise. A good fit is seldom noted, and hardly ever refused.
_SUSPICIOUS = 1e-2
_UNLIKELY = 1e-3
_IMPLAUSIBLE = 1e-4
_LARGE_MISFIT = 1.5  # a smaller one only warns, since a noise is seldom known better

# Standard errors of the residuals' autocorrelation, for about the same chances.
_HINTED = 3.0
_CERTAIN = 4.0
# The autocorrelation itself. It has limits too, since with many readings even a harmless one is significant.
_MODERATE = 0.4
_STRONG = 0.6
# The scatter of the residuals, over the spread of the readings.
_POOR = 0.3
_UNEXPLAINED = 0.7  # half of the variance. A search that has missed a frequency leaves as much, so it is refused.

# Unknown functions.
_SATURATED = 2.6  # a series at which its function is within about 1% of a bound
_SOME_OF_THE_SPAN = 0.02
_ALL_OF_THE_SPAN = 0.95
_SPAN_SAMPLES = 33
_ALL_TERMS_USED = 1.2  # degrees of freedom for each half wave that the series resolves
_MANY_TERMS_USED = 0.6

_VAGUE = 0.5  # a relative error at which even the logarithm's interval is rough


def needs_more_terms(best: Iterate) -> bool:
    """Whether the readings ask for more detail than the functions' series can give.

    They do if the fit uses nearly all the degrees of freedom that the series offer, or uses many and is still poor.
    """
    space, likelihood, fitted = best.problem.space, best.likelihood, best.prediction.fitted
    if not space.expansions or likelihood.is_exact(fitted, best.dof):
        return False
    half_waves = sum(prod(span.detail for span in expansion.spans) for expansion in space.expansions.values())
    used = (best.dof - space.constant_count) / half_waves
    patterned = likelihood.autocorrelation(fitted, best.dof).significance > _HINTED
    poor = patterned or likelihood.misfit(fitted, best.dof).chance < _UNLIKELY
    return used > _ALL_TERMS_USED or (used > _MANY_TERMS_USED and poor)


def faults_of(best: Iterate) -> Iterator[str]:
    """Yields a sentence for each reason why this is not a good fit."""
    space, likelihood, fitted = best.problem.space, best.likelihood, best.prediction.fitted
    left_open = open_constants(best)
    nothing_determined = left_open.leaves_nothing and not space.expansions
    for unknown, edge, at_edge in zip(space.constants, space.natural(best.position), left_open.at_edge):
        if at_edge and nothing_determined:
            yield (
                f"{unknown.name} is at the edge of its range, at {edge:g}, and the data would take it further. "
                "Widen the range, or make it a parameter."
            )
    misfit = likelihood.misfit(fitted, best.dof)
    correlation = likelihood.autocorrelation(fitted, best.dof)
    patterned = correlation.significance > _CERTAIN
    # A flux that is switched off rests on a bound of zero, and fits well.
    allowed_share = _SOME_OF_THE_SPAN if patterned or misfit.chance < _IMPLAUSIBLE else _ALL_OF_THE_SPAN
    for name in space.expansions:
        if (share := _share_at_edge(best, name)) > allowed_share:
            yield f"{name} is held at the edge of its range over {share:.0%} of its span. Widen the range."
    unexplained = _unexplained(best)
    causes = "The equations may not describe the data, or a better fit may lie far from the guess."
    if misfit.ratio > _LARGE_MISFIT and misfit.chance < _IMPLAUSIBLE:
        yield f"the misfit is {misfit.ratio:.3g} times the stated noise. {causes} Or else the noise is understated."
    elif patterned and correlation.value > _STRONG and unexplained > _UNEXPLAINED:
        yield f"it misses the readings by {unexplained:.0%} of their spread, in a pattern. {causes}"
    elif patterned and correlation.value > _MODERATE and needs_more_terms(best):
        yield f"{listing(space.expansions)} would need finer detail than can be resolved. {causes}"
    elif not (best.converged or (left_open.vague.any() and is_on_a_plateau(best))):
        yield "the search for the best fit did not settle. Give a better guess or a narrower range."


def _unexplained(best: Iterate) -> float:
    """The mean of the scatter over the spread, for the readings whose noise the fit has adjusted. Zero if none."""
    likelihood = best.likelihood
    shares = likelihood.scatter(best.prediction.fitted, best.dof) / likelihood.spreads
    counts = likelihood.counts * likelihood.adjustable
    return float(shares @ counts / max(counts.sum(), 1))


def _share_at_edge(best: Iterate, name: str) -> float:
    """The fraction of a function's span over which it rests on a bound of its range.

    A bounded function is a saturating map of its series, so it is at a bound where the series is large.
    """
    unknown = best.problem.space.unknowns[name]
    if not unknown.bounded:
        return 0.0
    expansion = best.prediction.values[name]
    grid = np.ix_(*(np.linspace(span.lower, span.upper, _SPAN_SAMPLES) for span in expansion.spans))
    series = unknown.offset + expansion([0] * len(grid), *grid)
    return float(np.mean(np.abs(series) > _SATURATED))


def notes_on_errors(best: Iterate, estimates: Mapping[str, ParameterEstimate]) -> Iterator[str]:
    """Reasons to doubt the standard errors, which are not grave enough to be faults."""
    likelihood, fitted = best.likelihood, best.prediction.fitted
    yield from likelihood.notes
    ratio, chance = likelihood.misfit(fitted, best.dof)
    if (_IMPLAUSIBLE <= chance < _SUSPICIOUS) if ratio > _LARGE_MISFIT else (chance < _UNLIKELY):
        yield f"the misfit is {ratio:.3g} times the stated noise, so the errors are understated about as much."
    correlation = likelihood.autocorrelation(fitted, best.dof)
    if is_patterned(correlation):
        widening = likelihood.widening
        outcome = f"widened {widening:.2g} times for that" if widening > 1 else "then too small"
        yield (
            f"neighbouring residuals are correlated ({correlation.value:.2f}): the equations miss something, or the "
            f"noise is not independent. The errors are {outcome}."
        )
    if (is_patterned(correlation) or likelihood.is_correlated) and _POOR < _unexplained(best) <= _UNEXPLAINED:
        yield (
            f"the fit misses the readings by {_unexplained(best):.0%} of their spread, in a pattern. Unless that is "
            "the noise, the equations do not describe the data, and no error can make the estimates mean much."
        )
    logarithmic = {name: found for name, found in estimates.items() if found.logarithmic and found.determined}
    vague = [name for name, found in logarithmic.items() if found.stderr * max(found.sides) > _VAGUE * found.value]
    if vague:
        yield f"the data say little about {listing(vague)}, and intervals so wide are only rough."


def notes_on_functions(best: Iterate) -> Iterator[str]:
    """Yields a warning for each unknown function that is under-resolved, or partly held at a bound."""
    for name, prior in best.problem.priors.chosen.items():
        if prior.finest or needs_more_terms(best):
            yield f"{name} seems to have finer detail than is resolved, which its band does not show."
        if (share := _share_at_edge(best, name)) > _SOME_OF_THE_SPAN:
            yield f"{name} is at the edge of its range over {share:.0%} of its span, where its band means little."
