"""The picture of a fit: each observed quantity above its residuals, and each function with its band.

Readings are the measured data, and a column is one observed quantity. An experiment is the rows that share their
settings of the parameters. An identified function's band is its 95% confidence interval at each point.
"""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
from matplotlib.figure import SubFigure
from numpy.typing import ArrayLike

from pdsl.fields.base import Floats
from pdsl.language.experiments import Observed, experiments
from pdsl.language.statement import TIME
from pdsl.numerics.cosines import Expansion
from pdsl.results.data import SolutionData
from pdsl.results.files import FilePath
from pdsl.results.plots.figure import PanelGroup, Picture, assemble
from pdsl.results.readings.expression import SolvedExpression

_MOST_POINTS = 4000  # more would only cover each other
_MOST_CURVES = 10  # matplotlib has so many colours
_MOST_COLUMNS = 9  # three rows of panels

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
        line = across[rows], column.fitted[rows]
        if along is not None and place is not None:
            dense = np.linspace(*solution.statement.domain[along], 400)
            line = dense, SolvedExpression.of(solution, name)(**place, **{along: dense})
        top.plot(*line, color=f"C{index}" if len(curves) > 1 else "black", linewidth=1.2, label=label)
    with_unit = solution.statement.with_unit
    # Two standard deviations, within which about 95% of the residuals should lie.
    bottom.axhspan(-2, 2, color="0.9", zorder=0)
    bottom.set(xlabel=with_unit(along) if along else f"fitted {with_unit(name)}", ylabel="residual / noise")
    top.set_ylabel(with_unit(name))
    if curves[0][0]:
        top.legend(fontsize="small")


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
