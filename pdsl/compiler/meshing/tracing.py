"""Follows the zeros of a smooth function in a plane, closely enough for cubic splines through the points.

Marching squares finds the curves and their order, on a grid that interval enclosures make fine enough to miss no loop
(Plantinga and Vegter, "Isotopic approximation of implicit curves and surfaces", Symposium on Geometry Processing,
2004). Each point is then moved onto its curve, and more are put wherever the spline strays from it.

Points are (points, 2), in order along a curve. `FINEST` is the smallest detail that can be meshed in a box of unit
size.
"""

from collections.abc import Callable

import numpy as np
from contourpy import contour_generator
from scipy.interpolate import CubicSpline

from pdsl.compiler.levelsets import Mask
from pdsl.compiler.meshing.frame import FINEST
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.errors import ProblemError
from pdsl.numerics.bisection import Boxes, bisect
from pdsl.numerics.roots import bracketed_roots

Function = Callable[[Floats], Floats]

ACCURACY = 1e-9  # of a spline, in a box of unit size
_CELLS = 128  # of the even grid, along each axis
_MOST_LINES = 1000  # of the grid, along each axis
_MOST_BOXES = 30_000
_MOST_POINTS = 20_000  # on one curve
_CROWDED = 0.2  # of the gaps beside it: a point that is closer to its neighbour would only bend the spline


def traced(kernel: Kernel, lower: Floats, upper: Floats) -> list[Floats]:
    """The points of each curve on which a function of two variables vanishes in a box. A loop ends where it starts."""

    def function(points: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return kernel(*np.moveaxis(points.clip(lower, upper), -1, 0))[0] + np.zeros(points.shape[:-1])

    across, along = _grid_lines(kernel, lower, upper)
    values = function(np.stack(np.meshgrid(across, along), axis=-1))
    curves = []
    for line in contour_generator(across, along, np.ma.masked_invalid(values), line_type="Separate").lines(0.0):
        points = _thinned(np.asarray(line))
        if len(points) > 1 and np.ptp(points, axis=0).max() > FINEST:
            points = _refined(function, _thinned(_on_curve(function, points, lower, upper)))
            curves.append(points.clip(lower, upper))
    return curves


def is_loop(points: Floats) -> bool:
    """Whether a curve ends where it starts."""
    return bool((points[0] == points[-1]).all())


def _grid_lines(kernel: Kernel, lower: Floats, upper: Floats) -> list[Floats]:
    """Lines that part the box into cells, in each of which the function has one sign or is monotone.

    They are the grid for marching squares: an array of positions for each axis. `kernel.enclose` bounds the function
    and its slopes on boxes, which are bisected until that is certain.
    """

    def is_unclear(boxes: Boxes) -> Mask:
        (bounds,) = kernel.enclose(*boxes.variables())
        return np.asarray(bounds.contains(0.0) & ~np.broadcast_to(bounds.monotone, (2, len(boxes))).any(axis=0))

    # Along the branch cut of an angle, enclosures never settle. The search then stops at coarser cells.
    for smallest in (FINEST, (upper - lower) / _MOST_LINES * 4):
        leaves = bisect(Boxes.of(lower, upper), is_unclear, smallest=smallest, most=_MOST_BOXES)
        cells = Boxes.joined([leaves.settled, leaves.narrowest, leaves.abandoned])
        shares = (np.vstack([cells.lower, cells.middles]) - lower) / (upper - lower)
        shares = np.round(shares * 2**30) / 2**30  # halvings, less their rounding
        lines = [np.union1d(np.linspace(0, 1, _CELLS + 1), column) for column in shares.T]
        if max(map(len, lines)) <= _MOST_LINES:
            break
    return [start + line * length for line, start, length in zip(lines, lower, upper - lower)]


def _thinned(points: Floats) -> Floats:
    """The points without those that crowd, as two do where the curve passes near a node of the grid."""
    while len(points) > 2:
        gaps = np.linalg.norm(np.diff(points, axis=0), axis=1)
        beside = np.maximum(np.append(gaps[1:], 0), np.append(0, gaps[:-1]))
        crowded = np.flatnonzero(gaps <= np.maximum(_CROWDED * beside, FINEST))
        if not len(crowded):
            break
        crowded = crowded[np.diff(crowded, prepend=-2) > 1]
        points = np.delete(points, np.maximum(crowded, 1), axis=0)
    return points


def _on_curve(function: Function, points: Floats, lower: Floats, upper: Floats) -> Floats:
    """The points, each moved across the curve onto it. An end moves along the side of the box."""
    tangents = np.gradient(points, axis=0)
    steps = tangents[:, ::-1] * [1, -1]
    closed = is_loop(points)
    for end in () if closed else (0, -1):
        is_on_side = np.minimum(points[end] - lower, upper - points[end]) < FINEST
        steps[end] = np.where(is_on_side, 0.0, np.linalg.norm(steps[end]))
    moved, found = _projected(function, points, steps)
    if closed:
        moved = moved[:-1][found[:-1]]
        return np.vstack([moved, moved[:1]])
    found[[0, -1]] = True
    return moved[found]


def _projected(function: Function, points: Floats, steps: Floats) -> tuple[Floats, Mask]:
    """The nearest change of sign within a step either way from each point, and whether there is one."""
    reach = np.full(len(points), np.nan)
    # The shortest of these brackets that holds a change of sign is kept, down to 2e-7 of a step.
    for share in 4.0 ** -np.arange(12):
        differs = (function(points - share * steps) > 0) != (function(points + share * steps) > 0)
        reach[differs] = share
    found = np.isfinite(reach)
    steps = steps * np.nan_to_num(reach)[:, None]
    first = function(points - steps) > 0
    ones = np.ones(len(points))
    shares = bracketed_roots(lambda share: (function(points + share[:, None] * steps) > 0) == first, -ones, ones)
    return points + shares[:, None] * steps, found


def _refined(function: Function, points: Floats) -> Floats:
    """The points, with more between them until the spline through them all lies on the curve."""
    while len(points) < _MOST_POINTS:
        chords = np.diff(points, axis=0)
        lengths = np.linalg.norm(chords, axis=1)
        knots = np.append(0, np.cumsum(lengths))
        spline = CubicSpline(knots, points, bc_type="periodic" if is_loop(points) else "not-a-knot")
        guesses = spline(knots[:-1] + lengths / 2)
        middles, found = _projected(function, guesses, chords[:, ::-1] * [1, -1])
        strays = found & (np.linalg.norm(middles - guesses, axis=1) > ACCURACY) & (lengths > 4 * FINEST)
        if not strays.any():
            return points
        points = np.insert(points, np.flatnonzero(strays) + 1, middles[strays], axis=0)
    raise ProblemError("this boundary is too intricate to be followed.")
