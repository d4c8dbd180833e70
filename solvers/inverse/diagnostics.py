"""Fit diagnostics: from the best iterate to estimates with their errors, and to what must be said about them.

The covariance is the inverse of Fisher's information: Bates and Watts, Nonlinear Regression Analysis and Its
Applications (Wiley, 1988), chapter 2. A fault makes the fit a bad one, and a note only warns.

A reading is one measured value, and a column is all the readings of one quantity. A reading's deviation is the standard
deviation of its noise, as stated or else estimated. A column's scatter is that standard deviation as its residuals
estimate it. An `Iterate` is a position of the search with its fitted values, its cost (the negative log posterior) and
`dof`, the degrees of freedom that the unknowns use up.

`open_constants` flags those that the readings do not pin down: one is `at_edge` if it ends on a bound, `unseen` if it
takes part in a change that changes no reading, and `vague` if it is unseen or its error is as wide as its range.
`flagged` is any of these. An estimate's `sides` multiply its error below and above, for an interval that is not
symmetric.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.errors import IdentifiabilityError
from pdsl.numerics.gauss_newton import Flags
from pdsl.results.fit import FitResult, FittedColumn, ParameterEstimate
from pdsl.results.points import listing
from pdsl.solvers.inverse.goodness import faults_of, notes_on_errors, notes_on_functions
from pdsl.solvers.inverse.identifiability import (
    OpenConstants,
    check_narrowed,
    check_noise_determined,
    covariance_root,
    open_constants,
    steadied_root,
    what_is_unseen,
)
from pdsl.solvers.inverse.observability import with_unobserved_bumps
from pdsl.solvers.inverse.profile_likelihood import (
    is_loose,
    nonlinear_intervals,
    profile_interval,
    with_observed_curvature,
)
from pdsl.solvers.inverse.sandwich import sandwich_factor
from pdsl.solvers.inverse.scoring import Iterate

# Other minima.
_AS_GOOD = 2.0  # a difference of cost that the noise explains
_NEARLY_AS_GOOD = 8.0  # four standard errors
_DISTINCT = 5.0  # standard errors

_LINES_SHOWN = 5


def diagnose(
    best: Iterate, others: Sequence[Iterate], details: Mapping[str, Any], widening: float = 1.0, final: bool = False
) -> FitResult:
    """The result of a fit whose other starts ended at `others`, with all its errors times `widening`.

    Raises IdentifiabilityError where the estimates would mean nothing. Only the `final` one pays for profiles.

    `best` is the best fit. A profile is the least cost as a function of one constant, and checks its interval.
    """
    left_open = open_constants(best)
    usual_root = covariance_root(best, left_open.vague)
    root = widening * usual_root
    estimates = _estimates(best, root, left_open.flagged)
    faults = list(faults_of(best))
    notes = [*notes_on_functions(best), *_notes_on_data(best)]
    if not faults:
        check_narrowed(best, left_open)
        check_noise_determined(best, root)
        notes += _notes_on_rivals(best, others, estimates)
    if final and not faults:
        if left_open.flagged.any():
            estimates = _with_profiles(best, estimates, left_open)
            notes += _notes_on_open_constants(best, estimates, left_open)
        else:
            for name, profile in nonlinear_intervals(best, estimates, root).items():
                # The interval of a deviation is always lopsided, which is no news.
                if profile.departs_from(estimates[name]) and name not in best.likelihood.own_unknowns:
                    notes.append(profile.note(name))
                estimates[name] = replace(estimates[name], sides=profile.sides)
        estimates, root, narrowed = with_observed_curvature(estimates, root)
        if narrowed:
            notes.append(
                f"the sensitivities alone would overstate the errors of {listing(narrowed)} several times, so those "
                "follow the curvature of the likelihood."
            )
    if (factor := sandwich_factor(best, usual_root)) is not None:
        root = root @ factor
        errors = dict(zip(estimates, np.linalg.norm(root, axis=1).tolist()))
        estimates = {name: _with_error(estimate, errors[name]) for name, estimate in estimates.items()}
    root = with_unobserved_bumps(best, root) if final else root
    log_likelihood = float(best.likelihood.log_likelihood(best.prediction.fitted))
    misfit = best.likelihood.misfit(best.prediction.fitted, best.dof).ratio
    return FitResult(
        parameters=estimates,
        root=root,
        columns=_columns(best, root if final else None),
        spent=best.dof,
        misfit=None if np.isnan(misfit) else misfit,
        faults=tuple(faults),
        notes=(*notes_on_errors(best, estimates), *notes, *best.problem.model.notes),
        details={
            **details,
            "outliers": _outlying_lines(best),
            "open": [name for name in estimates if not estimates[name].determined],
            "log_likelihood": log_likelihood,
            "aic": 2 * (best.dof + best.likelihood.parameter_count - log_likelihood),
        },
    )


def _estimates(best: Iterate, root: Floats, flagged: Flags) -> dict[str, ParameterEstimate]:
    """Each unknown constant's value and standard error, by name. `root` is that of `covariance_root`.

    Times its transpose, it is the covariance. The `flagged` constants are marked as not determined.
    """
    space, likelihood = best.problem.space, best.likelihood
    freedom = likelihood.freedom(best.dof)
    understatement = likelihood.understatement(best.dof)
    return {
        unknown.name: ParameterEstimate(
            float(value),
            float(np.linalg.norm(row)),
            freedom,
            unknown.lower,
            unknown.upper,
            unknown.logarithmic,
            sides=(understatement, understatement),
            determined=not flag,
        )
        for unknown, value, row, flag in zip(space.constants, space.natural(best.position), root, flagged)
    }


def _with_error(estimate: ParameterEstimate, error: float) -> ParameterEstimate:
    """The estimate with another standard error, which its interval follows unless the constant is not determined."""
    share = 1.0 if estimate.determined else estimate.stderr / error
    return replace(estimate, stderr=error, sides=(share * estimate.sides[0], share * estimate.sides[1]))


def _with_profiles(
    best: Iterate, estimates: Mapping[str, ParameterEstimate], left_open: OpenConstants
) -> dict[str, ParameterEstimate]:
    """The estimates with intervals from their profiles, which hold beside a bound or an open constant too.

    One that no reading sees keeps its whole range. So does a vague one beside a function, which has no profiles.
    """
    has_functions = bool(best.problem.space.expansions)
    whole_range = left_open.vague if has_functions else left_open.unseen
    found = dict(estimates)
    steadied = steadied_root(best, left_open.vague)
    for index, (name, estimate) in enumerate(estimates.items()):
        if whole_range[index]:
            found[name] = replace(estimate, sides=(np.inf, np.inf))
        elif not has_functions:
            found[name] = replace(estimate, sides=profile_interval(best, index, estimate, steadied).sides)
    return found


def _notes_on_open_constants(
    best: Iterate, estimates: Mapping[str, ParameterEstimate], left_open: OpenConstants
) -> Iterator[str]:
    """What the readings do say of each constant that is not determined."""
    if left_open.unseen.any():
        yield what_is_unseen(best)
    for index, (name, estimate) in enumerate(estimates.items()):
        if estimate.determined or left_open.unseen[index]:
            continue
        if left_open.at_edge[index]:
            yield (
                f"{name} is at the edge of its range, at {estimate.value:g}, and the data would take it further. "
                "The other estimates hold only if that range is right."
            )
        else:
            yield f"the data leave {name} open. Go by its interval, and not by its value."


def _columns(best: Iterate, root: Floats | None) -> dict[str, FittedColumn]:
    """For each observed column, its readings, their fitted values and the standard deviations of their noise.

    Each array has an entry for every row of the data. The last two are NaN where there is no reading, or an outlier was
    left out. The likelihood holds all readings in one vector, and its `blocks` say which came from which rows. Where no
    noise was stated, the column's scatter is reported as its estimated noise. With the `root` of the covariance, the
    fitted values get their standard errors too.
    """
    likelihood, fitted = best.likelihood, best.prediction.fitted
    data = likelihood.experiments[0].statement.data
    assert data
    deviations = likelihood.actual_deviations(fitted, best.dof)
    errors = np.full(len(fitted), np.nan) if root is None else np.linalg.norm(best.prediction.jacobian @ root, axis=1)
    columns = {}
    for name, estimated, scatter in zip(likelihood.names, likelihood.estimated, likelihood.scatter(fitted, best.dof)):
        own_fitted, own_deviations, own_errors = np.full((3, len(data.lines)), np.nan)
        for observed, rows in likelihood.blocks:
            if observed.name == name:
                own_fitted[observed.rows] = fitted[rows]
                own_deviations[observed.rows] = deviations[rows]
                own_errors[observed.rows] = errors[rows]
        noise = float(scatter) if estimated else None
        columns[name] = FittedColumn(data.columns[name], own_fitted, own_deviations, noise, own_errors)
    return columns


def _outlying_lines(best: Iterate) -> dict[str, list[int]]:
    """By column, the lines of the data whose readings the fit has left out."""
    likelihood = best.likelihood
    data = likelihood.experiments[0].statement.data
    assert data
    left_out = {name: ~np.isnan(data.columns[name]) for name in likelihood.names}
    for observed, _ in likelihood.blocks:
        left_out[observed.name][observed.rows] = False
    return {name: data.lines[flags].tolist() for name, flags in left_out.items() if flags.any()}


def _notes_on_data(best: Iterate) -> Iterator[str]:
    """Yields notes on the columns, rows and readings that the fit did not use."""
    likelihood = best.likelihood
    data = likelihood.experiments[0].statement.data
    assert data

    def counted(lines: Sequence[int]) -> str:
        """The number of lines, followed by the first few of them, as in "2 (line 4, 9)"."""
        shown = ", ".join(map(str, lines[:_LINES_SHOWN])) + (", ..." if len(lines) > _LINES_SHOWN else "")
        return f"{len(lines):,} ({'line' if data.file else 'row'} {shown})"

    for name, lines in _outlying_lines(best).items():
        yield f"outliers of {name}, which are left out: {counted(lines)}."
    yield from data.notes
    if data.unused:
        yield f"unused columns: {', '.join(data.unused)}."
    empty = np.all([np.isnan(data.columns[name]) for name in likelihood.names], axis=0)
    if empty.any():
        yield f"rows without a reading: {counted(data.lines[empty].tolist())}."


def _notes_on_rivals(best: Iterate, others: Sequence[Iterate], estimates: Mapping[str, ParameterEstimate]) -> list[str]:
    """A note on another minimum that is nearly as good. Raises IdentifiabilityError if it is just as good.

    `others` are the ends of the other starts, and `distance` is in standard errors. An estimate is loose if its error
    is a good part of its value or its range.
    """
    distinct = [other for other in others if other.converged and best.distance(other.position) > _DISTINCT]
    if any(map(is_loose, estimates.values())):  # its profile follows a long valley, which is one fit
        distinct = [other for other in distinct if other.distance(best.position) > _DISTINCT]
    if not all(estimate.determined for estimate in estimates.values()):  # fits that differ only in those are one
        distinct = [other for other in distinct if _differs_where_determined(other, estimates)]
    rival = min(distinct, key=lambda other: other.cost, default=None)
    if rival is None or rival.cost > best.cost + _NEARLY_AS_GOOD:
        return []
    if rival.cost <= best.cost + _AS_GOOD:
        raise IdentifiabilityError(
            f"the data cannot tell {_constants_of(best)} from {_constants_of(rival)}: both fit as well. "
            "Give ranges that hold only one of them."
        )
    return [f"a second fit is nearly as good: {_constants_of(rival)}."]


def _differs_where_determined(other: Iterate, estimates: Mapping[str, ParameterEstimate]) -> bool:
    """Whether another minimum has a distinct value for some constant that counts as determined."""
    values = other.prediction.values
    determined = {name: estimate for name, estimate in estimates.items() if estimate.determined}
    return any(abs(values[name] - found.value) > _DISTINCT * found.stderr for name, found in determined.items())


def _constants_of(iterate: Iterate) -> str:
    """The values of the unknown constants as text, as in "k = 2, m = 0.5"."""
    values = iterate.prediction.values
    return ", ".join(f"{unknown.name} = {values[unknown.name]:.4g}" for unknown in iterate.problem.space.constants)
