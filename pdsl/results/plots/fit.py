"""The pictures of a fit: each observed quantity above its residuals, each function, and the likelihood's profiles.

Readings are the measured data, and a column is one observed quantity. An experiment is the rows that share their
settings of the parameters. A band is a 95% interval at each point: for the true value, or for a new reading.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from pdsl.fields.base import Floats
from pdsl.language.derived_units import with_unit
from pdsl.language.errors import ProblemError
from pdsl.language.experiments import Observed, experiments
from pdsl.language.statement import TIME
from pdsl.numerics.cosines import Expansion
from pdsl.results.data import SolutionData
from pdsl.results.files import FilePath
from pdsl.results.fit import Profile, quantile
from pdsl.results.plots.figure import PanelGroup, Picture, assemble
from pdsl.results.readings.bands import confidence_band, prediction_band, prediction_limits
from pdsl.results.readings.expression import SolvedExpression

_MOST_POINTS = 4000  # more would only cover each other
_MOST_CURVES = 10  # matplotlib has so many colours
_MOST_COLUMNS = 9  # three rows of panels
_CURVE_POINTS = 400
_SMALL_GAP = 0.04  # of the axis: a band through readings so close looks smooth
_LEVEL = 0.95
_CONFIDENCE_ALPHA = 0.35
_PREDICTION_ALPHA = 0.12
_DECADES = 20  # the ratio of the ends of an axis from which it is logarithmic
_HIGHEST_DROP = 2.0  # times the critical one

Curve = tuple[str, np.ndarray, dict[str, float] | None]  # a label, its rows, and its place if the solution holds it


class FunctionWithBand(Protocol):
    """What is drawn of an identified function."""

    @property
    def solution(self) -> SolutionData: ...

    @property
    def text(self) -> str: ...

    @property
    def arguments(self) -> tuple[str, ...]: ...

    @property
    def expansion(self) -> Expansion: ...

    def __call__(self, /, **at: ArrayLike) -> Floats: ...

    def band(self, /, **at: ArrayLike) -> tuple[Floats, Floats]: ...

    def stderr(self, /, **at: ArrayLike) -> Floats: ...


def picture_of_fit(solution: SolutionData, functions: Sequence[FunctionWithBand], path: FilePath | None) -> Picture:
    """A panel for each observed quantity and each identified function, under the estimates of the constants."""
    assert solution.fit
    blocks = [PanelGroup(1.0, partial(_column, solution, name)) for name in list(solution.fit.columns)[:_MOST_COLUMNS]]
    blocks += [_function_block(function) for function in functions]
    estimates = ", ".join(f"{name} = {estimate}" for name, estimate in solution.fit.parameters.items())
    return _finished(solution, blocks, [solution.statement.name, estimates], path)


def picture_of_function(function: FunctionWithBand, path: FilePath | None) -> Picture:
    return _finished(function.solution, [_function_block(function)], [], path)


def picture_of_profiles(solution: SolutionData, names: Sequence[str], path: FilePath | None) -> Picture:
    """A panel for each of these constants, or for all, with its profile and the level that gives its interval."""
    if not (solution.fit and solution.fit.parameters):
        raise ProblemError("profiles are those of the constants of a fit, and this solution has none.")
    blocks = [PanelGroup(1.0, partial(_profile, solution, *item)) for item in solution.fit.profiles(*names).items()]
    return _finished(solution, blocks, [solution.statement.name], path)


def _profile(solution: SolutionData, name: str, profile: Profile, figure: SubFigure) -> None:
    """One constant's profile, with its interval shaded."""
    estimate = solution.parameters[name]
    axes = figure.subplots()
    axes.plot(profile.values, profile.drops, "o-", markersize=3, label="profile")
    axes.axhline(profile.critical, color="0.4", linestyle="--", linewidth=1)
    shown = np.clip(estimate.interval(), profile.values[0], profile.values[-1])
    axes.axvspan(*shown, color="0.92", zorder=0, label="95% interval")
    if 0 < _DECADES * profile.values[0] < profile.values[-1]:
        axes.set_xscale("log")
    else:
        axes.locator_params(axis="x", nbins=5)
    axes.set(xlabel=with_unit(solution.statement, name), ylabel="drop of the log-likelihood")
    axes.set_ylim(min(profile.drops.min(), 0) - 0.05 * profile.critical, _HIGHEST_DROP * profile.critical)
    axes.set_title(f"{name} = {estimate}", fontsize="medium")
    axes.legend(fontsize="small", loc="upper center")


def draw_band(axes: Axes, quantity: SolvedExpression, at: Mapping[str, ArrayLike], along: str, colour: Any) -> None:
    """After a fit, shades the confidence band of a curve along one coordinate. Otherwise it does nothing."""
    if quantity.solution.fit:
        shade = {"color": colour, "alpha": _CONFIDENCE_ALPHA, "linewidth": 0}
        axes.fill_between(at[along], *confidence_band(quantity, _LEVEL, at), **shade)


def _finished(solution: SolutionData, blocks: list[PanelGroup], title: list[str], path: FilePath | None) -> Picture:
    return assemble(blocks, "\n".join(filter(None, [*title, solution.verdict()])), path, solution.statement.inputs)


def _spelled(solution: SolutionData, column: str, value: float) -> str:
    """A value of a column of the data, which may stand for a word such as a subject's name."""
    assert solution.statement.data
    words = solution.statement.data.labels.get(column)
    return words[int(value)].replace("$", r"\$") if words else f"{value:.4g}"


def _curves(solution: SolutionData, name: str) -> tuple[str, list[Curve]] | None:
    """The coordinate along which the readings make a few curves, and those curves. None if they are scattered."""
    found: list[tuple[dict[str, float], Observed]] = [
        (dict(e.settings), observed)
        for e in experiments(solution.statement)
        for observed in e.observed
        if observed.name == name
    ]
    counts = {c: len(np.unique(values)) for c, values in found[0][1].points.items()}
    if not counts:
        return None
    along = max(counts, key=lambda c: (counts[c], c == TIME))
    curves = list[Curve]()
    others = [c for c in counts if c != along]
    for settings, observed in found:
        table = np.column_stack([np.zeros(len(observed.rows)), *(observed.points[c] for c in others)])
        places, which = np.unique(table, axis=0, return_inverse=True)
        if len(curves) + len(places) > _MOST_CURVES:
            return None
        for index, row in enumerate(places):
            place = dict(zip(others, row[1:].tolist()))
            label = ", ".join(f"{key} = {_spelled(solution, key, value)}" for key, value in (settings | place).items())
            curves.append((label, observed.rows[which.ravel() == index], None if settings else place))
    return along, curves


def _column(solution: SolutionData, name: str, figure: SubFigure) -> None:
    """One observed quantity: its readings and the fitted curves, over its residuals in units of the noise."""
    assert solution.fit and solution.statement.data
    column = solution.fit.columns[name]
    data = solution.statement.data.columns
    top, bottom = figure.subplots(2, 1, sharex=True, height_ratios=[3, 1])
    along, curves = _curves(solution, name) or (None, [("", np.flatnonzero(np.isfinite(column.readings)), None)])
    across: Floats = column.fitted if along is None else data[along]
    for index, (label, rows, place) in enumerate(curves):
        rows = rows[np.argsort(across[rows])][:: 1 + len(rows) * len(curves) // _MOST_POINTS]
        dots = {"color": f"C{index}", "markersize": 4 if len(rows) < 200 else 2, "alpha": 0.6}
        top.plot(across[rows], column.readings[rows], "o", **dots)
        bottom.plot(across[rows], column.residuals[rows] / column.deviations[rows], "o", **dots)
        colour = f"C{index}" if len(curves) > 1 else "black"
        if along is not None and place is not None:
            _draw_curve(top, SolvedExpression.of(solution, name), along, place, rows, colour, label)
        else:
            top.plot(across[rows], column.fitted[rows], color=colour, linewidth=1.2, label=label)
            _draw_bands_at_readings(top, solution, name, across[rows], rows, colour)
    labelled = partial(with_unit, solution.statement)
    # Two standard deviations, within which about 95% of the residuals should lie.
    bottom.axhspan(-2, 2, color="0.9", zorder=0)
    bottom.set(xlabel=labelled(along) if along else f"fitted {labelled(name)}", ylabel="residual / noise")
    top.set_ylabel(labelled(name))
    alphas = {"95% for the curve": _CONFIDENCE_ALPHA, "95% for a reading": _PREDICTION_ALPHA}
    keys = [Patch(color="black", alpha=alpha, linewidth=0, label=label) for label, alpha in alphas.items()]
    handles = [*top.get_legend_handles_labels()[0], *(keys if column.errors is not None else ())]
    if handles:
        top.legend(handles=handles, fontsize="small" if len(handles) < 6 else "x-small", ncols=1 + len(handles) // 7)


def _draw_curve(
    axes: Axes,
    quantity: SolvedExpression,
    along: str,
    place: Mapping[str, float],
    rows: np.ndarray,
    colour: str,
    label: str,
) -> None:
    """The solution along one coordinate, with its bands. Many readings carry those, and few need further solves."""
    solution = quantity.solution
    assert solution.statement.data
    dense = np.linspace(*solution.statement.domain[along], _CURVE_POINTS)
    at: dict[str, ArrayLike] = {**place, along: dense}
    axes.plot(dense, quantity(**at), color=colour, linewidth=1.2, label=label)
    measured = solution.statement.data.columns[along][rows]
    widest_gap = np.diff([dense[0], *measured, dense[-1]]).max() / np.ptp(dense)
    if solution.statement.functions or widest_gap < _SMALL_GAP:
        _draw_bands_at_readings(axes, solution, quantity.text, measured, rows, colour)
    else:
        draw_band(axes, quantity, at, along, colour)
        band = prediction_band(quantity, _LEVEL, at)
        axes.fill_between(dense, *band, color=colour, alpha=_PREDICTION_ALPHA, linewidth=0)


def _draw_bands_at_readings(
    axes: Axes, solution: SolutionData, name: str, across: Floats, rows: np.ndarray, colour: str
) -> None:
    """Both bands through these rows of the data, from the errors that the fit has kept."""
    assert solution.fit
    column = solution.fit.columns[name]
    if column.errors is None:
        return
    kept = np.isfinite(column.fitted[rows])
    fitted, errors, deviations = (part[rows[kept]] for part in (column.fitted, column.errors, column.deviations))
    reach = quantile(_LEVEL, solution.fit.freedom) * errors
    bands = {
        _CONFIDENCE_ALPHA: (fitted - reach, fitted + reach),
        _PREDICTION_ALPHA: prediction_limits(solution, name, _LEVEL, fitted, errors, deviations),
    }
    for alpha, band in bands.items():
        axes.fill_between(across[kept], *band, color=colour, alpha=alpha, linewidth=0)


def _function_block(function: FunctionWithBand) -> PanelGroup:
    return PanelGroup(1.0 if len(function.arguments) == 1 else 2.0, partial(_function, function))


def _function(function: FunctionWithBand, figure: SubFigure) -> None:
    """A curve with its band, or for two arguments a map of the function beside one of its standard error."""
    names = function.arguments
    spans = function.expansion.spans
    lines = [np.linspace(span.lower, span.upper, 300 if len(names) == 1 else 60) for span in spans[:2]]
    at = dict(zip(names, np.ix_(*lines))) | {n: np.array((s.lower + s.upper) / 2) for n, s in zip(names[2:], spans[2:])}
    if len(names) == 1:
        axes = figure.subplots()
        axes.fill_between(lines[0], *function.band(**at), alpha=0.3, linewidth=0, label="95% band")
        axes.plot(lines[0], function(**at))
        axes.set(xlabel=names[0], ylabel=function.text)
        axes.legend(fontsize="small")
        return
    where = "".join(f" at {name} = {at[name]:.4g}" for name in names[2:])
    views = {function.text + where: function(**at), "its standard error": function.stderr(**at)}
    for axes, (title, values) in zip(figure.subplots(1, 2), views.items()):
        figure.colorbar(axes.pcolormesh(*lines, values.T), ax=axes)
        axes.set(xlabel=names[0], ylabel=names[1], title=title)
