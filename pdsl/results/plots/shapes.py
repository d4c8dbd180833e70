"""Drawings of a real shape in true proportions: colours over it or over its surface, its mesh, and vectors on it.

`grid` is a tessellation: triangles that follow the domain, or its surface, over the coordinates in its `names`. Its
`cartesian` positions are those at which its nodes are drawn.
"""

from itertools import product
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.tri import Triangulation
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

from pdsl.fields.base import Floats
from pdsl.language.derived_units import with_unit
from pdsl.numerics.mesh.mesh import CurvedMesh
from pdsl.numerics.mesh.quadrature import Elements
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.mesh.simplices import sides_of
from pdsl.results.plots.labels import AS_TEXT, label_axes
from pdsl.results.tessellation import Tessellation

_CREASE = np.cos(np.radians(35))  # two triangles that meet at more of an angle lie on either side of an edge
_LIGHT = np.array([0.35, -0.55, 0.76])  # from above the viewer's shoulder
_DARKEST = 0.72  # of a colour, on a face that the light grazes: enough to show form, too little to misread the scale
_VIEWER = np.array([0.43, -0.75, 0.5])  # the direction of matplotlib's default view
_LIFT = 0.02  # of the shape's size, by which lines come towards the viewer, so that their own faces do not hide them
_EDGE_POINTS = 7  # along each edge of a cell
_ARROWS = 350  # over the shape's box, which leaves room for each to show its direction
_CLEAR = 0.1  # of an axis: a label nearer to its start would cover the last one of another
_SLENDER_PAD = 18  # points: matplotlib puts the label of a slender solid among its ticks
_TICKS = 4  # intervals along the longest axis of a solid


def draw_colours(plot: Axes, grid: Tessellation, positions: Floats, values: Floats, colours: ScalarMappable) -> None:
    """Colours a plane shape, or the surface of a solid one, whose nodes are drawn at `positions`."""
    simplices = grid.simplices[np.isfinite(values)[grid.simplices].all(axis=1)]
    if len(grid.names) == 3:
        shades = colours.to_rgba(values[simplices].mean(axis=1))
        _draw_solid(plot, positions[simplices], shades, positions[_creases(grid)])
        return
    if len(simplices):
        shown = np.clip(np.nan_to_num(values), *colours.get_clim())
        triangles = Triangulation(positions[:, 0], positions[:, 1], simplices)
        scale: dict[str, Any] = {"cmap": colours.cmap, "norm": colours.norm}
        plot.tripcolor(triangles, shown, shading="gouraud", rasterized=True, **scale)
    draw_outline(plot, grid, positions, colors="black", linewidths=0.8)


def draw_outline(plot: Axes, grid: Tessellation, positions: Floats, **look: Any) -> None:
    """The boundary of a plane shape, and the borders between its materials."""
    sides, _, is_outer = sides_of(grid.simplices)
    plot.add_collection(LineCollection(list(positions[sides[is_outer]]), snap=False, capstyle="round", **look))


def draw_mesh(plot: Axes, grid: Tessellation, mesh: CurvedMesh) -> None:
    """The edges of the cells, curved as they are, over a tint for each material. A solid shows those on its surface."""
    assert grid.points is not None and grid.nodes is not None
    is_solid = mesh.dimension == 3
    elements = Elements(mesh, np.sort(mesh.boundary), True) if is_solid else Elements(mesh, np.arange(len(mesh)))
    # On a solid, a piece of an edge that is longer than the triangles beside it would be partly hidden by them.
    count = max(_EDGE_POINTS, 2 * int(np.sqrt(len(grid.simplices) / len(elements)))) if is_solid else _EDGE_POINTS
    along = np.linspace(0, 1, count)
    square = np.array([np.roll([along, along * 0 + end], turn, axis=0).T for turn, end in product((0, 1), repeat=2)])
    owners = np.repeat(np.arange(len(elements)), square[..., 0].size)
    points = elements.at(owners, np.tile(square.reshape(-1, 2), (len(elements), 1))).points.positions
    lines = grid.drawn(points).reshape(-1, count, mesh.dimension)
    labels = np.empty(len(grid.positions), int)
    labels[grid.nodes] = mesh.subdomains[grid.points.cells]
    tints = colormaps["Pastel2"]
    shades = tints(labels[grid.simplices[:, 0]] % tints.N)
    if is_solid:
        segments = np.stack([lines[:, :-1], lines[:, 1:]], axis=2).reshape(-1, 2, 3)
        _draw_solid(plot, grid.cartesian[grid.simplices], shades, segments)
        return
    plot.add_collection(PolyCollection(list(grid.cartesian[grid.simplices]), color=shades, rasterized=True))
    plot.add_collection(LineCollection(list(lines), colors="black", linewidths=0.3))


def draw_arrows(plot: Axes, grid: Tessellation, vectors: Floats) -> None:
    """Draws arrows at evenly spread nodes of a plane shape. The longest 5% are cut, lest a singularity shrink all."""
    spacing = np.sqrt(np.ptp(grid.cartesian, axis=0).prod() / _ARROWS)
    cells = (grid.cartesian - grid.cartesian.min(axis=0)) / spacing
    off_centre = np.linalg.norm(cells % 1 - 0.5, axis=1)
    nearest_first = np.argsort(off_centre)
    chosen = nearest_first[np.unique(cells[nearest_first].astype(int), axis=0, return_index=True)[1]]
    lengths = np.linalg.norm(vectors[chosen], axis=1)
    longest = np.nanquantile(lengths, 0.95)
    if longest > 0:
        arrows = vectors[chosen] * (spacing / np.maximum(lengths, longest))[:, None]
        look: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1.1, "pivot": "middle", "color": "white"}
        plot.quiver(
            *grid.cartesian[chosen].T, *arrows.T, units="inches", width=0.014, edgecolor="0.25", linewidth=0.3, **look
        )


def frame(plot: Any, grid: Tessellation, extent: Floats) -> None:
    """Sets the limits to `extent`, whose rows are the least and the greatest position, with one scale for all axes."""
    labels = [with_unit(grid.statement, name) for name in grid.names]
    if grid.angle:
        first, second = sorted(grid.names.index(name) for name in ("r", grid.angle))
        labels[first] = f"r cos {grid.angle}"
        labels[second] = f"r sin {grid.angle}"
    lower, upper = extent
    if len(labels) == 2:
        margin = 0.01 * (upper - lower).max()
        plot.set(xlim=(lower[0] - margin, upper[0] + margin), ylim=(lower[1] - margin, upper[1] + margin))
        plot.set_aspect("equal")
        label_axes(plot, *labels)
        return
    plot.set(xlim=extent[:, 0], ylim=extent[:, 1], zlim=extent[:, 2])
    plot.set_proj_type("ortho")
    plot.set_box_aspect(upper - lower, zoom=0.9)
    plot.grid(False)
    plot.xaxis.labelpad += _SLENDER_PAD * (1 - np.delete(upper - lower, 0).max() / (upper - lower).max())
    plot.tick_params(labelsize="small", pad=0)
    for axis, label, ends in zip((plot.xaxis, plot.yaxis, plot.zaxis), labels, extent.T):
        axis.set_label_text(label, **AS_TEXT)
        intervals = int(_TICKS * np.ptp(ends) / (upper - lower).max())
        axis.get_major_locator().set_params(nbins=max(1, intervals))
        if intervals < 2:  # two labels on so short an axis would cover each other
            axis.set_ticks([ends[1]], [f"{ends[1]:.3g}"])
        elif axis is plot.yaxis:  # which begins where the first axis ends
            ticks = axis.get_majorticklocs()
            axis.set_ticks(ticks[(ends[0] + _CLEAR * np.ptp(ends) < ticks) & (ticks <= ends[1] + 1e-9 * np.ptp(ends))])
        axis.pane.set_visible(False)


def _draw_solid(plot: Any, triangles: Floats, colours: Floats, lines: Floats) -> None:
    """Draws shaded triangles, as (triangles, 3, 3), and black segments, as (segments, 2, 3).

    Each segment is drawn as a flat triangle, so that sorting by depth hides those behind.
    """
    normals = np.nan_to_num(_unit_normals(triangles))
    lit = colours.copy()
    lit[:, :3] *= _DARKEST + (1 - _DARKEST) * np.abs(normals @ _LIGHT)[:, None]
    lifted = lines[:, [0, 1, 1]] + _LIFT * np.ptp(triangles, axis=(0, 1)).max() * _VIEWER
    shades = np.concatenate([lit, np.tile([0.0, 0.0, 0.0, 1.0], (len(lines), 1))])
    polygons = np.concatenate([triangles, lifted])
    plot.add_collection3d(
        Poly3DCollection(polygons, facecolors=shades, edgecolors=shades, linewidths=0.45, rasterized=True)
    )


def _unit_normals(triangles: Floats) -> Floats:
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    with np.errstate(invalid="ignore"):
        return normals / np.linalg.norm(normals, axis=1, keepdims=True)


def _creases(grid: Tessellation) -> Indices:
    """The edges of a surface at which it folds, or passes to another material."""
    sides, triangles, is_outer = sides_of(grid.simplices)
    normals = _unit_normals(grid.cartesian[grid.simplices])[triangles]
    is_shared = (sides[1:] == sides[:-1]).all(axis=1)
    folds = is_shared & (np.abs((normals[1:] * normals[:-1]).sum(axis=1)) < _CREASE)
    return np.concatenate([sides[is_outer], sides[1:][folds]])
