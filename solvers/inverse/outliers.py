"""Finds the readings that lie far beyond the scatter of the rest, such as a logger's dropouts, and fits without them.

Suspects stand out against the median residual around them, which they cannot inflate: Hampel's identifier, as in Davies
and Gather, The identification of multiple outliers, Journal of the American Statistical Association 88 (1993). Each is
then tested by its deletion residual: Cook and Weisberg, Residuals and Influence in Regression (Chapman and Hall, 1982).
Unless it is stated, the way in which the noise varies in size is estimated in the same rounds: a noisy reading would
otherwise pass for an outlier, and an outlier for noise.

A reading is one measured value, and a column is all those of one quantity. A deviation is the standard deviation of a
reading's noise, and a standardised residual is divided by it. The spread is the standard deviation of a column's
readings, and the floor is the least noise that may be estimated, relative to it. An `Iterate` is a fit with its
prediction, and `dof` are the degrees of freedom that its unknowns use up.
"""

from dataclasses import replace

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.experiments import Experiment
from pdsl.numerics.gauss_newton import Flags
from pdsl.solvers.discretisation.parameter_derivatives import Values
from pdsl.solvers.inverse.forward_model import ForwardModel, Prediction
from pdsl.solvers.inverse.likelihood import Likelihood, RelativeDeviations
from pdsl.solvers.inverse.scoring import Iterate, fisher_scoring
from pdsl.solvers.inverse.variance_function import relative_deviations

_BEYOND = 5.0  # deviations, which Gaussian noise passes once in two million readings
_SUSPECT = 4.0  # lower, since an outlier draws the first fit toward itself
_MEDIAN_TO_DEVIATION = 1.4826  # for the magnitudes of Gaussian noise
_NEIGHBOURS = 21  # on each side. A stretch of poor readings that fills half of them may be a flaw of the model.
_MOST_SHARE = 0.1  # of a column, rounded up: any more are no exceptions
_ABOVE_THE_FLOOR = 100.0  # times the least noise that is estimated: a smaller residual may be the solver's own
_LEAST_FREEDOM = 3  # that a column must keep, to judge by
_ALIKE = 0.1  # a relative change of a deviation that hardly changes an error
_ROUNDS = 6  # of testing and fitting again. Two are usual.


class KeptReadings(ForwardModel):
    """A model with some of its readings left out. A prediction's state is that of them all."""

    def __init__(self, whole: ForwardModel, kept: Flags) -> None:
        """`whole` predicts all readings, and `kept` flags those to keep. The methods pass each call on to `whole`."""
        self.whole = whole
        self.kept = kept
        self.precision = whole.precision
        self.affine = whole.affine
        self.notes = whole.notes

    def selected(self, whole: Prediction) -> Prediction:
        """The prediction of the kept readings, from one of them all."""
        return Prediction(whole.values, whole.fitted[self.kept], lambda: whole.jacobian[self.kept], whole)

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        return self.selected(self.whole.predict(values, near and near.state))

    def tighten(self, factor: float) -> None:
        self.whole.tighten(factor)

    def adapted(self, prediction: Prediction) -> Prediction:
        return self.selected(self.whole.adapted(prediction.state))

    def keep_error_below(self, misfit: float) -> None:
        self.whole.keep_error_below(misfit)


def with_robust_weights(best: Iterate) -> Iterate:
    """The fit of all readings but the outliers, weighted by the size of their noise. It may be `best` itself."""
    experiments, floor = best.likelihood.experiments, best.likelihood.floor
    current, whole = best, best.prediction
    excluded = np.zeros(len(whole.fitted), bool)
    suspected = _outliers(best.likelihood.at(whole.values), whole, best)
    used = None
    for _ in range(_ROUNDS):
        # A function could follow the readings that were given more weight, and so seem to bear that out.
        has_functions = bool(best.problem.space.expansions)
        relative = None if has_functions else relative_deviations(best.likelihood, whole, ~excluded, ~suspected)
        likelihood = Likelihood(experiments, floor, relative=relative) if relative else best.likelihood
        is_known = current is best and not relative
        found = suspected if is_known else _outliers(likelihood.at(whole.values), whole, current)
        if np.array_equal(found, excluded) and _are_alike(relative, used):
            break
        excluded = suspected = found
        used = relative
        if not (excluded.any() or relative):
            return best
        model = KeptReadings(best.problem.model, ~excluded)
        of_kept = relative._replace(factors=relative.factors[~excluded]) if relative else None
        rest = Likelihood(_keeping(likelihood, ~excluded), floor, relative=of_kept)
        problem = replace(best.problem, model=model, likelihood=rest)
        current = fisher_scoring(problem, current.position, model.selected(whole), dof=current.dof)
        whole = current.prediction.state
    return current


def _are_alike(new: RelativeDeviations | None, old: RelativeDeviations | None) -> bool:
    """Whether the two would give nearly the same fit."""
    if new is None or old is None:
        return new is old
    return bool(np.abs(np.log(new.factors / old.factors)).max() < _ALIKE)


def _outliers(likelihood: Likelihood, whole: Prediction, current: Iterate) -> Flags:
    """Flags the outliers among all readings, from the prediction of them all by the current fit."""
    residuals = likelihood.readings - whole.fitted
    deviations = likelihood.deviations(whole.fitted, current.dof)
    standardised = likelihood.deviance_residuals(whole.fitted, current.dof)
    suspects = np.abs(residuals) > _ABOVE_THE_FLOOR * likelihood.floor * likelihood.spreads[likelihood.column]
    suspects &= _stand_out(likelihood, standardised)
    if not suspects.any():
        return suspects
    # To first order, the fit without the suspects, and the variance with which it predicts each of them.
    jacobian = whole.jacobian * current.problem.space.slopes(current.position) / deviations[:, None]
    design = np.vstack([jacobian[~suspects], np.diag(current.prior_weights)])
    norms = np.linalg.norm(design, axis=0)
    norms[norms == 0] = 1.0
    inverse = np.linalg.pinv(design / norms) / norms[:, None]
    step = inverse @ np.append(standardised[~suspects], -current.prior_weights * current.position)
    deleted = standardised - jacobian @ step
    variances = np.ones(len(deleted))
    variances[suspects] += np.einsum("ij,jk,ik->i", jacobian[suspects], inverse @ inverse.T, jacobian[suspects])

    found = np.zeros_like(suspects)
    for index, is_estimated in enumerate(likelihood.adjustable):
        own = likelihood.column == index
        freedom = (own & ~suspects).sum() - current.dof * own.mean()
        limit = _limit(deleted[own & ~suspects], freedom, is_estimated)
        beyond = own & suspects & (np.abs(deleted) > limit * np.sqrt(variances))
        if beyond.sum() <= np.ceil(_MOST_SHARE * own.sum()):
            found |= beyond
    return found


def _stand_out(likelihood: Likelihood, standardised: Floats) -> Flags:
    """Flags the residuals that are large beside those of their column, and beside those of their neighbours."""
    sizes = np.abs(standardised)
    medians = np.array([np.median(sizes[likelihood.column == index]) for index in range(len(likelihood.names))])
    flags = sizes > _SUSPECT * _MEDIAN_TO_DEVIATION * medians[likelihood.column]
    for order in likelihood.in_order if flags.any() else ():
        width = min(_NEIGHBOURS, len(order))
        places = np.flatnonzero(flags[order])
        for firsts in (places - width + 1, places):  # the neighbours before, and those after
            windows = np.clip(firsts, 0, len(order) - width)[:, None] + np.arange(width)
            around = np.median(sizes[order[windows]], axis=1)
            flags[order[places]] &= sizes[order[places]] > _SUSPECT * _MEDIAN_TO_DEVIATION * around
    return flags


def _limit(others: Floats, freedom: float, is_estimated: bool) -> float:
    """The standardised residual beyond which a reading is an outlier, given those of the others in its column.

    `freedom` is the degrees of freedom that those others keep, and `is_estimated` says that their noise was not stated.
    """
    from scipy import special

    if freedom < _LEAST_FREEDOM:
        return np.inf
    scatter = float(np.sqrt(others @ others / freedom))
    if not is_estimated:
        return _BEYOND * max(scatter, 1.0)
    # A deviation from few readings may be too small, so Student's t gives the same chance.
    return -float(special.stdtrit(freedom, special.ndtr(-_BEYOND))) * scatter


def _keeping(likelihood: Likelihood, kept: Flags) -> list[Experiment]:
    """The experiments with only those readings, which are flagged in the likelihood's order."""
    blocks = iter(likelihood.blocks)
    return [
        replace(experiment, observed=tuple(own.only(kept[next(blocks)[1]]) for own in experiment.observed))
        for experiment in likelihood.experiments
    ]
