"""Streamlines of a flow over a plane shape.

They are contours of the stream function, which close around eddies and end only on the boundary. A flow that has no
such function, as in a slice of a solid or around a source, is traced by matplotlib instead.

`grid` is a tessellation: triangles that follow the domain, whose nodes are drawn at its `cartesian` positions.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.tri import Triangulation
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree

from pdsl.fields.base import Floats
from pdsl.numerics.mesh.simplices import sides_of
from pdsl.results.plots.shapes import draw_arrows
from pdsl.results.sampling import masked_values, open_mesh
from pdsl.results.tessellation import Tessellation
from pdsl.results.vectors import VectorField

_LINES = 16
_MISFIT = 0.03  # of the flow through all sides, in the root mean square: with more, there is no stream function
_ANCHOR = 1e-10  # on the diagonal, which fixes the function's level
_SHORTEST = 0.1  # of the shape's size: a shorter line gets no arrowhead
_STREAM_POINTS = 30_000  # of the grid through which streamlines are traced
_DENSITY = 1.1  # matplotlib's
_WIDTH = 0.6


def draw_streamlines(
    plot: Axes, grid: Tessellation, velocities: Floats, vector: VectorField, fixed: Mapping[str, float]
) -> None:
    """Draws the streamlines of a vector whose components along the drawing's axes are `velocities` at the nodes."""
    stream = _stream_function(grid, np.nan_to_num(velocities))
    if stream is not None:
        _draw_contours(plot, grid, stream, velocities)
    elif grid.angle:
        draw_arrows(plot, grid, velocities)
    else:
        _draw_traced(plot, grid, vector, fixed)


def _stream_function(grid: Tessellation, velocities: Floats) -> Floats | None:
    """The function at the nodes whose differences best match the flow through each side, if they do match it."""
    sides = sides_of(grid.simplices)[0]
    if "r" in grid.names and not grid.angle and grid.statement.system == "cylindrical":  # Stokes's, about an axis
        velocities = velocities * grid.positions[:, [grid.names.index("r")]]
    along = np.diff(grid.cartesian[sides], axis=1)[:, 0]
    means = velocities[sides].mean(axis=1)
    flows = means[:, 0] * along[:, 1] - means[:, 1] * along[:, 0]
    entries = np.tile([-1.0, 1.0], len(sides)), sides.ravel(), 2 * np.arange(len(sides) + 1)
    differences = sparse.csr_array(entries, (len(sides), len(velocities)))
    normal = differences.T @ differences + _ANCHOR * sparse.eye_array(len(velocities))
    stream = np.asarray(spsolve(normal.tocsc(), differences.T @ flows))
    return stream if np.linalg.norm(differences @ stream - flows) < _MISFIT * np.linalg.norm(flows) else None


def _draw_contours(plot: Axes, grid: Tessellation, stream: Floats, velocities: Floats) -> None:
    """Draws contours with an arrowhead on each. Equal areas lie between them, so that slow eddies show too."""
    corners = grid.cartesian[grid.simplices]
    areas = np.abs(np.linalg.det(corners[:, 1:] - corners[:, :1]))
    values = stream[grid.simplices].mean(axis=1)
    order = np.argsort(values)
    shares = np.arange(1, _LINES + 1) / (_LINES + 1)
    levels = np.unique(np.interp(shares * areas.sum(), np.cumsum(areas[order]), values[order]))
    triangles = Triangulation(grid.cartesian[:, 0], grid.cartesian[:, 1], grid.simplices)
    contours = plot.tricontour(triangles, stream, levels, colors="white", linewidths=_WIDTH, linestyles="solid")
    size = np.ptp(grid.cartesian, axis=0).max()
    nodes = KDTree(grid.cartesian)
    for line in (line for level in contours.allsegs for line in level):
        lengths = np.cumsum(np.linalg.norm(np.diff(line, axis=0), axis=1))
        if len(lengths) and lengths[-1] > _SHORTEST * size:
            middle = int(lengths.searchsorted(lengths[-1] / 2))
            tail, head = line[middle], line[middle + 1]
            if (head - tail) @ velocities[nodes.query(tail)[1]] < 0:
                tail, head = head, tail
            look = {"arrowstyle": "-|>", "color": "white", "linewidth": _WIDTH, "mutation_scale": 7}
            plot.annotate("", head, tail, arrowprops={**look, "shrinkA": 0, "shrinkB": 0})


def _draw_traced(plot: Axes, grid: Tessellation, vector: VectorField, fixed: Mapping[str, float]) -> None:
    """Traces the vector's components in the plane, whose coordinates must not be polar."""
    statement = grid.statement
    lengths = np.array([statement.length(name) for name in grid.names])
    counts = np.sqrt(_STREAM_POINTS * lengths / lengths[::-1]).astype(int) + 5
    axes = {name: np.linspace(*statement.domain[name], count)[1:-1] for name, count in zip(grid.names, counts)}
    points: dict[str, Any] = {**fixed, **open_mesh(axes)}
    in_plane = [vector.components[statement.space.index(name)] for name in grid.names]
    across, up = (np.ma.masked_invalid(masked_values(statement, part, grid.fields, points).T) for part in in_plane)
    density = np.maximum(_DENSITY * np.sqrt(lengths / lengths[::-1]), _DENSITY / 2)
    x, y = axes.values()
    plot.streamplot(x, y, across, up, density=tuple(density), color="white", linewidth=_WIDTH, arrowsize=0.7)
