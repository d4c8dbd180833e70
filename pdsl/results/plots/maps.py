"""Colour maps of views: over a grid of two coordinates, over a plane shape, or over the surface of a solid.

A `View` is a quantity with some coordinates fixed; the rest are free. It is on a shape if it is drawn on a
tessellation: triangles that follow the domain. A sheet is one `ColourMap`. `fineness` multiplies the number of points
that are drawn.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import SubFigure
from scipy.spatial import KDTree

from pdsl.compiler.evaluation import evaluate, levels_bounding
from pdsl.fields.base import Floats
from pdsl.language.derived_units import with_unit
from pdsl.language.statement import TIME
from pdsl.results.plots import shapes
from pdsl.results.plots.labels import AS_TEXT, beside_an_axis, label_axes
from pdsl.results.plots.streamlines import draw_streamlines
from pdsl.results.plots.views import View
from pdsl.results.readings.singular import singular_corners
from pdsl.results.sampling import mesh_of, open_mesh, polar_angle
from pdsl.results.tessellation import Tessellation, tessellate

_MOST_ELONGATED = 4  # a box beyond this is stretched, since true proportions would leave a sliver

_SHADES = 96  # too many for the eye to see bands
_DECADES = 5
_CONSTANT = 1e-11  # of its size: a field that varies by less shows only its rounding
_TWO_SIDED = 0.25  # of its size: a field that goes so far both ways is coloured about zero
_SPIKE = 0.01  # of the shape's size: a few pixels around a singular corner, which the colour scale leaves out
_TRIANGLES = 50_000  # about one for every few pixels
_SURFACE_TRIANGLES = 25_000  # fewer, since they are sorted and drawn one by one
_CLIPPED_SIMPLICES = 600_000  # of a grid in three dimensions, whose surface then has about as many
_VISIBLE_MOTION = 0.08  # of the shape's size: the largest displacement is drawn so long


class ColourMap(Protocol):
    """A view's values, ready to be drawn."""

    values: Floats

    @property
    def limits(self) -> Floats:
        """The values that the colours must span."""

    def draw(self, plot: Axes, colours: ScalarMappable) -> None: ...


def maps(part: SubFigure, views: Mapping[str, View], stacked: bool = False) -> None:
    """Colour maps over the same coordinates, by title, with one colour scale."""
    first = next(iter(views.values()))
    sheets, note = colour_maps(list(views.values()))
    colours = colour_scale(sheets, first)
    plots = subplots(part, first, len(views), stacked)
    for plot, title, sheet in zip(plots, views, sheets):
        sheet.draw(plot, colours)
        plot.set_title(", ".join(filter(None, [title, note])), fontsize="medium", **AS_TEXT)
        plot.label_outer()
    colour_bar(part, plots, colours, sheets, first.label)


def subplots(part: SubFigure, view: View, count: int = 1, stacked: bool = False) -> list[Axes]:
    """A row or a stack of axes, with as many dimensions as the view has free."""
    if len(view.free) == 3:
        return list(part.subplots(1, count, squeeze=False, subplot_kw={"projection": "3d"})[0])
    if stacked:
        return list(part.subplots(count, 1, squeeze=False, sharex=True)[:, 0])
    return list(part.subplots(1, count, squeeze=False, sharey=True)[0])


def colour_maps(views: Sequence[View], fineness: int = 2) -> tuple[Sequence[ColourMap], str]:
    """Maps of views that differ only in what they fix, and a note for their titles."""
    if not views[0].is_on_shape:
        axes = views[0].axes(fineness)
        return [_GridMap(view, axes) for view in views], ""
    grids: dict[tuple[float, ...], Tessellation] = {}
    sheets = []
    for view in views:
        held = tuple(value for name, value in view.fixed.items() if name != TIME)
        if held not in grids:
            grids[held] = tessellation_of(view, fineness / 2)
        sheets.append(_ShapeMap(view, grids[held]))
    factor = _magnification(sheets) if views[0].displacement else 0.0
    moved = [sheet.grid.cartesian + factor * sheet.motion for sheet in sheets]
    everywhere = np.concatenate([*moved, *(grid.cartesian for grid in grids.values())])
    for sheet, positions in zip(sheets, moved):
        sheet.positions = positions
        sheet.extent = np.array([np.nanmin(everywhere, axis=0), np.nanmax(everywhere, axis=0)])
    return sheets, f"displacements × {factor:g}" if views[0].displacement else ""


def tessellation_of(view: View, fineness: float = 1.0) -> Tessellation:
    """Triangles over the view's plane, or over the surface of its solid."""
    fields = view.quantity.solution.fields
    if len(view.free) == 2:
        return tessellate(view.statement, fields, view.fixed, int(_TRIANGLES * fineness))
    budget = _CLIPPED_SIMPLICES if mesh_of(view.statement, fields) is None else _SURFACE_TRIANGLES
    return tessellate(view.statement, fields, view.fixed, int(budget * fineness), surface=True)


def colour_scale(sheets: Sequence[ColourMap], view: View) -> ScalarMappable:
    """One scale for all the maps: by decades, about zero if they go far both ways, or else from least to greatest.

    `view` is one of those that they show. A phase has a scale that goes round.
    """
    if view.is_phase:
        return ScalarMappable(Normalize(-np.pi, np.pi), "twilight")
    values = np.concatenate([sheet.limits.ravel() for sheet in sheets])
    known = values[np.isfinite(values)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    size = max(-low, high)
    if view.in_decades and high > 0:
        return ScalarMappable(LogNorm(np.clip(low, high / 10**_DECADES, high / 10), high), "magma")
    if high - low <= _CONSTANT * size:  # off the middle of the scale, where rounding would flicker between two shades
        return ScalarMappable(Normalize(low - (0.1 * size or 1), high + (0.13 * size or 1.3)), "viridis")
    if min(-low, high) > _TWO_SIDED * size:
        return ScalarMappable(Normalize(-size, size), "RdBu_r")
    return ScalarMappable(Normalize(low, high), "viridis")


def colour_bar(
    part: SubFigure, plots: list[Axes], colours: ScalarMappable, sheets: Sequence[ColourMap], label: str
) -> None:
    """Adds a colour bar for these plots, which ends in a point where the values go beyond it."""
    low, high = colours.get_clim()
    is_cut_below = any((sheet.values < low).any() for sheet in sheets) and not isinstance(colours.norm, LogNorm)
    is_cut_above = any((sheet.values > high).any() for sheet in sheets)
    extend = ("neither", "max", "min", "both")[2 * is_cut_below + is_cut_above]
    pad = (0.1 if plots[0].name == "3d" else 0.03) / len(plots)
    bar = part.colorbar(colours, ax=plots, shrink=0.85, pad=pad, extend=extend)
    bar.set_label(label, **beside_an_axis(label))


class _GridMap:
    """A colour map over a tensor-product grid of two coordinates."""

    def __init__(self, view: View, axes: Mapping[str, Floats]) -> None:
        self._view = view
        self._axes = axes
        self.values = view.values(axes)

    @property
    def limits(self) -> Floats:
        return self.values

    def draw(self, plot: Axes, colours: ScalarMappable) -> None:
        """Draws filled contours, and the outlines of any holes in the domain."""
        view = self._view
        labels, horizontal, vertical, is_space = self._plane()
        levels = (np.geomspace if isinstance(colours.norm, LogNorm) else np.linspace)(*colours.get_clim(), _SHADES)
        values = np.maximum(self.values, levels[0])  # a zero has no logarithm, and would look like a hole
        style: dict[str, Any] = {"cmap": colours.cmap, "norm": colours.norm}
        if view.is_phase:  # contours would pass through every colour where it goes round
            shading: Artist = plot.pcolormesh(horizontal, vertical, values, shading="gouraud", **style)
        else:
            shading = plot.contourf(horizontal, vertical, values, levels, extend="both", **style)
        shading.set_zorder(-1)  # before matplotlib 3.11, contours can be rasterised only by their depth
        plot.set_rasterization_zorder(0)
        for level in levels_bounding(view.statement, view.quantity.expression):
            heights = evaluate(
                view.statement, level, view.quantity.solution.fields, {**view.fixed, **open_mesh(self._axes)}
            )
            if heights.min() < 0 < heights.max():
                plot.contour(horizontal, vertical, heights, [0], colors="black", linewidths=1.2)
        if is_space and 1 / _MOST_ELONGATED <= np.ptp(horizontal) / np.ptp(vertical) <= _MOST_ELONGATED:
            plot.set_aspect("equal")
        label_axes(plot, *labels)

    def _plane(self) -> tuple[list[str], Floats, Floats, bool]:
        """The labels, the horizontal and the vertical position of each value, and whether both are lengths."""
        statement = self._view.statement
        names = list(self._axes)
        mesh = dict(zip(names, np.meshgrid(*self._axes.values(), indexing="ij")))
        angle = polar_angle(statement)
        if angle and set(names) == {"r", angle}:
            labels = [f"r cos {angle}", f"r sin {angle}"]
            return labels, mesh["r"] * np.cos(mesh[angle]), mesh["r"] * np.sin(mesh[angle]), True
        labels = [TIME, names[0]] if names[1] == TIME else names
        is_space = set(names) <= set(statement.space) and angle not in names
        return [with_unit(statement, label) for label in labels], mesh[labels[0]], mesh[labels[1]], is_space


class _ShapeMap:
    """A colour map on a tessellation, which a displacement may move by its `motion`.

    `positions` and `extent` are where it is drawn, which depends on the maps that share its scale.
    """

    def __init__(self, view: View, grid: Tessellation) -> None:
        self.view = view
        self.grid = grid
        self.values = view.values_on(grid)
        self.motion = view.vectors_on(grid, view.displacement) if view.displacement else np.zeros(grid.positions.shape)
        self.positions = grid.cartesian
        self.extent = np.zeros((2, len(grid.names)))

    @property
    def limits(self) -> Floats:
        """The values that the colours must span: all but those at singular corners, which depend only on the mesh."""
        view = self.view
        corners = singular_corners(view.quantity.solution, view.quantity.expression, view.fixed)
        if corners is None or view.in_decades:
            return self.values
        places = self.grid.coordinates(view.fixed)
        positions = np.column_stack(np.broadcast_arrays(*(places[name] for name in view.statement.space)))
        reach = _SPIKE * np.ptp(positions, axis=0).max()
        distances, _ = KDTree(np.concatenate(list(corners.polygons))).query(positions, distance_upper_bound=reach)
        return self.values[distances > reach]

    def draw(self, plot: Axes, colours: ScalarMappable) -> None:
        """Draws the colours, with the undeformed outline, streamlines or arrows if the view has them."""
        view = self.view
        grid = self.grid
        shapes.draw_colours(plot, grid, self.positions, self.values, colours)
        if view.displacement and len(grid.names) == 2:
            shapes.draw_outline(plot, grid, grid.cartesian, colors="0.55", linewidths=0.8, zorder=0)
        if view.vector and view.as_streamlines:
            draw_streamlines(plot, grid, view.vectors_on(grid, view.vector), view.vector, view.fixed)
        elif view.vector:
            shapes.draw_arrows(plot, grid, view.vectors_on(grid, view.vector))
        shapes.frame(plot, grid, self.extent)


def _magnification(sheets: Sequence[_ShapeMap]) -> float:
    """The user's factor on displacements, or else a round one that makes them plain. Large ones are drawn true."""
    if (chosen := sheets[0].view.magnification) is not None:
        return chosen
    largest = max(np.nanmax(np.linalg.norm(sheet.motion, axis=1), initial=0.0) for sheet in sheets)
    wanted = _VISIBLE_MOTION * np.ptp(sheets[0].grid.cartesian, axis=0).max() / largest if largest > 0 else 1.0
    return max(1.0, float(f"{wanted:.0e}"))
