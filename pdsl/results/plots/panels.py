"""Panels of lines: curves, profiles and convergence.

A `View` is a quantity with some coordinates fixed; the rest are free. A candidate is one of a solver's successive
answers.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import SubFigure

from pdsl.fields.base import Floats
from pdsl.language.derived_units import with_unit
from pdsl.language.printing import place_text
from pdsl.language.statement import TIME
from pdsl.results.plots.fit import draw_band
from pdsl.results.plots.labels import label_curves
from pdsl.results.plots.views import View, logarithmic_times
from pdsl.results.report import Report

_PROFILES = 6  # more curves than this cannot be told apart by colour


def curves(part: SubFigure, views: Sequence[View], axis: Floats, logarithmic: bool) -> None:
    """Several quantities of one and the same coordinate."""
    plot = part.add_subplot()
    (name,) = views[0].free
    lines = [plot.plot(axis, _curve(view, {name: axis}))[0] for view in views]
    for view, line in zip(views, lines):
        if type(view) is View:  # an error has no band
            draw_band(plot, view.quantity, {**view.fixed, name: axis}, name, line.get_color())
    if len(views) > 1:
        plot.legend(lines, [view.label for view in views], ncols=1 + len(views) // 8)
    label_curves(plot, with_unit(views[0].statement, name), views[0].label if len(views) == 1 else "")
    if logarithmic:
        plot.set_xscale("log")


def _curve(view: View, axes: Mapping[str, Floats]) -> Floats:
    """The values to draw along one axis. A phase has a gap where it goes round, in place of a vertical line."""
    values = view.values(axes)
    return np.where(np.abs(np.diff(values, prepend=values[0])) > np.pi, np.nan, values) if view.is_phase else values


def curve_axis(views: Sequence[View]) -> tuple[Floats, bool]:
    """The points at which to draw curves that share a coordinate, and whether they want a logarithmic axis."""
    if views[0].free == (TIME,) and (times := logarithmic_times(views)) is not None:
        return times, True
    return views[0].axes()[views[0].free[0]], False


def profiles(part: SubFigure, view: View) -> None:
    """Curves along the first of two coordinates, at several values of the second."""
    plot = part.add_subplot()
    along, across = view.free
    stations = view.stations(across, _PROFILES)
    for station, colour in zip(stations, colormaps["plasma"](np.linspace(0, 0.85, len(stations)))):
        cut = view.at({across: station})
        axes = cut.axes()
        plot.plot(axes[along], _curve(cut, axes), color=colour, label=place_text({across: station}))
    plot.legend(fontsize="small")
    label_curves(plot, with_unit(view.statement, along), view.label)


def convergence(part: SubFigure, reports: Sequence[Report]) -> None:
    """The error estimate of each method's candidates against the time taken."""
    plot = part.add_subplot()
    for report in reports:
        steps = np.array([step for step in report.history if step[1] < np.inf]).reshape(-1, 2)
        plot.plot(steps[:, 0], np.maximum(steps[:, 1], np.finfo(float).eps), "o-", label=report.method)
    plot.axhline(reports[0].tol, color="grey", linestyle="--", label="tol")
    plot.legend()
    label_curves(plot, "seconds", "estimated error")
    longest, shortest = (extreme(report.seconds for report in reports) for extreme in (max, min))
    plot.set(xscale="log" if longest > 3 * shortest else "linear", yscale="log")
    plot.margins(x=0.08)
    if plot.get_xscale() == "linear":
        plot.set_xlim(0, 1.1 * longest)
