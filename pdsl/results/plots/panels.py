"""The kinds of panel: curves, profiles, maps and convergence."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import SubFigure

from pdsl.compiler.evaluation import evaluate, levels_bounding
from pdsl.fields.base import Floats
from pdsl.language.printing import place_text
from pdsl.language.statement import TIME
from pdsl.results.plots.views import View, logarithmic_times
from pdsl.results.report import Report
from pdsl.results.sampling import open_mesh, polar_angle

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_PROFILES = 6
_SHADES = 96
_DECADES = 5
_MOST_ELONGATED = 4  # beyond this, true proportions would leave a sliver


def curves(part: SubFigure, views: Sequence[View], axis: Floats, logarithmic: bool) -> None:
    """Several quantities of one and the same coordinate."""
    plot, (name,) = part.add_subplot(), views[0].free
    lines = [plot.plot(axis, view.values({name: axis}))[0] for view in views]
    if len(views) > 1:
        plot.legend(lines, [view.label for view in views], ncols=1 + len(views) // 8)
    label_curves(plot, name, views[0].label if len(views) == 1 else "")
    if logarithmic:
        plot.set_xscale("log")


def curve_axis(views: Sequence[View]) -> tuple[Floats, bool]:
    """The points at which to draw curves that share a coordinate, and whether they want a logarithmic axis."""
    if views[0].free == (TIME,) and (times := logarithmic_times(views)) is not None:
        return times, True
    return views[0].axes()[views[0].free[0]], False


def profiles(part: SubFigure, view: View) -> None:
    """Curves along the first of two coordinates, at several values of the second."""
    plot, (along, across) = part.add_subplot(), view.free
    stations = view.stations(across, _PROFILES)
    for station, colour in zip(stations, colormaps["plasma"](np.linspace(0, 0.85, len(stations)))):
        cut = view.at({across: station})
        axes = cut.axes()
        plot.plot(axes[along], cut.values(axes), color=colour, label=place_text({across: station}))
    plot.legend(fontsize="small")
    label_curves(plot, along, view.label)


def maps(part: SubFigure, views: Mapping[str, View]) -> None:
    """Colour maps over the same two coordinates, by title, with one colour scale."""
    first = next(iter(views.values()))
    axes = first.axes()
    sheets = [view.values(axes) for view in views.values()]
    colours = colour_scale(np.array(sheets), first.in_decades)
    plots = part.subplots(1, len(views), squeeze=False, sharey=True)[0]
    for plot, (title, view), values in zip(plots, views.items(), sheets):
        draw_map(plot, view, axes, values, colours)
        plot.set_title(title, fontsize="medium", **AS_TEXT)
        plot.label_outer()
    colour_bar(part, list(plots), colours, first.label)


def colour_bar(part: SubFigure, plots: list[Axes], colours: ScalarMappable, label: str) -> None:
    bar = part.colorbar(colours, ax=plots, shrink=0.85, pad=0.03 / len(plots))
    bar.set_label(label, **_beside_an_axis(label))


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


def _beside_an_axis(label: str) -> dict[str, Any]:
    """A short name stays upright: on its side, u reads as n."""
    return AS_TEXT | ({"rotation": 0, "va": "center", "labelpad": 6 + 3 * len(label)} if len(label) <= 3 else {})


def _label(plot: Axes, horizontal: str, vertical: str) -> None:
    plot.set_xlabel(horizontal, **AS_TEXT)
    plot.set_ylabel(vertical, **_beside_an_axis(vertical))
    plot.locator_params(nbins=5)


def label_curves(plot: Axes, horizontal: str, vertical: str) -> None:
    _label(plot, horizontal, vertical)
    plot.margins(x=0)
    plot.grid(alpha=0.3)


def colour_scale(values: Floats, in_decades: bool = False) -> ScalarMappable:
    known = values[np.isfinite(values)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    size = max(-low, high)
    if in_decades and high > 0:
        return ScalarMappable(LogNorm(np.clip(low, high / 10**_DECADES, high / 10), high), "magma")
    if high - low <= 1e-11 * size:  # a constant, whose rounding errors are no picture
        return ScalarMappable(Normalize(low - (0.1 * size or 1), high + (0.13 * size or 1.3)), "viridis")
    if min(-low, high) > 0.25 * size:
        return ScalarMappable(Normalize(-size, size), "RdBu_r")
    return ScalarMappable(Normalize(low, high), "viridis")


def draw_map(plot: Axes, view: View, axes: Mapping[str, Floats], values: Floats, colours: ScalarMappable) -> None:
    statement, names = view.statement, list(axes)
    mesh = dict(zip(names, np.meshgrid(*axes.values(), indexing="ij")))
    spatial = set(names) <= set(statement.space)
    angle = polar_angle(statement)
    if angle and set(names) == {"r", angle}:
        labels = [f"r cos {angle}", f"r sin {angle}"]
        horizontal, vertical = mesh["r"] * np.cos(mesh[angle]), mesh["r"] * np.sin(mesh[angle])
    else:
        labels = [TIME, names[0]] if names[1] == TIME else names
        horizontal, vertical = (mesh[name] for name in labels)
        spatial &= angle not in names
    levels = (np.geomspace if isinstance(colours.norm, LogNorm) else np.linspace)(*colours.get_clim(), _SHADES)
    values = np.maximum(values, levels[0])  # a zero has no logarithm, and would look like a hole
    shading = plot.contourf(horizontal, vertical, values, levels, cmap=colours.cmap, norm=colours.norm, extend="both")
    shading.set_rasterized(True)
    for level in levels_bounding(statement, view.quantity.expression):
        heights = evaluate(statement, level, {}, {**view.fixed, **open_mesh(axes)})
        if heights.min() < 0 < heights.max():
            plot.contour(horizontal, vertical, heights, [0], colors="black", linewidths=1.2)
    if spatial and 1 / _MOST_ELONGATED <= np.ptp(horizontal) / np.ptp(vertical) <= _MOST_ELONGATED:
        plot.set_aspect("equal")
    _label(plot, *labels)
