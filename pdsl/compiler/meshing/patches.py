"""Fits Bézier patches to a surface that has no symmetry, such as a wavy face, a corrugated tube or a rounded cube.

The surface must be a graph over a plane, about an axis or about a point: each of a family of rays crosses it once. That
is proved by interval enclosures. The crossings are then interpolated at Chebyshev's points, on tiles that are halved
until the polynomials lie on the surface. Neighbours share the points of their common side, and so meet exactly.

A level is the function whose zeros are the surface. Coordinates are scaled so that the domain's box has unit size.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import sympy
from numpy.polynomial.chebyshev import chebpts2
from sympy import Expr

from pdsl.compiler.levelsets import Mask
from pdsl.compiler.meshing.frame import TOLERANCE, MeshFrame
from pdsl.compiler.meshing.primitives import REACH
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.symbols import partial
from pdsl.numerics.bisection import Boxes, bisect
from pdsl.numerics.mesh.jacobian_bounds import bernstein_basis
from pdsl.numerics.point_sets import kronecker_points
from pdsl.numerics.roots import bracketed_roots

_DEGREE = 14  # of a patch: it follows one wave to the accuracy below, and its control points stay near it
_ACCURACY = TOLERANCE / 10
_TILINGS = (1, 2, 3, 5, 8)  # tiles along each side, in turn. Open CASCADE takes too long to intersect more.
_MARGIN = 0.02  # by which patches reach beyond the box, so that they cut it cleanly
_SAMPLES = 4096  # in the box, from which the middle of what the surface encloses is found
_STEPS = 48  # along a ray, at which the crossing is bracketed
_MOST_BOXES = 30_000
_NARROWEST = 1e-3  # of a box that is halved in the proof
_TURN = 0.31  # radians about an axis: so the sides of patches lie in no plane that anybody would write


@dataclass(frozen=True)
class _Rays:
    """The rays of one patch. That at (u, v) in [-1, 1]² starts at (1, u, v) @ `starts`, along (1, u, v) @ `slopes`."""

    starts: Floats
    slopes: Floats

    def points(self, places: Floats, distances: Floats) -> Floats:
        """The points so far along the rays at these places, which are (..., 2)."""
        terms = np.insert(places, 0, 1.0, axis=-1)
        return np.asarray(terms @ self.starts + distances[..., None] * (terms @ self.slopes))


def bezier_patches(frame: MeshFrame, level: Expr, lower: Floats, upper: Floats) -> list[Floats] | None:
    """The control points of patches that hold the level's zeros in a box, or None if no family of rays serves."""
    kernel = Kernel(frame.statement, [level], frame.symbols)
    with np.errstate(all="ignore"):
        for direction, family in _families(frame, kernel, lower, upper):
            slope = sympy.Add(*(part * partial(level, name) for part, name in zip(direction, frame.symbols)))
            if _is_transversal(Kernel(frame.statement, [level, slope], frame.symbols), lower, upper):
                for count in _TILINGS:
                    if (patches := _fitted(kernel, family, count)) is not None:
                        return patches
    return None


def _families(
    frame: MeshFrame, kernel: Kernel, lower: Floats, upper: Floats
) -> Iterator[tuple[list[Expr], list[_Rays]]]:
    """Families of rays that fill the box, each with their direction as a function of position.

    They are parallel to each axis, then fan out from a line along each axis, and then from a point.
    """
    axes = np.eye(3)
    middle = (lower + upper) / 2
    halves = np.diag((upper - lower) / 2 + _MARGIN)
    for axis in range(3):
        starts = np.array([middle - REACH * axes[axis], halves[axis - 2], halves[axis - 1]])
        yield list(map(sympy.Float, axes[axis])), [_Rays(starts, np.outer([2 * REACH, 0, 0], axes[axis]))]
    samples = lower + (upper - lower) * kronecker_points(_SAMPLES, 3)
    is_positive = kernel(*samples.T)[0] > 0
    # The side that is enclosed is the less spread.
    sides = [samples[side] for side in (is_positive, ~is_positive) if side.any()]
    centre = min(sides, key=lambda side: side.var(axis=0).sum()).mean(axis=0)
    outward = [name - float(place) for name, place in zip(frame.symbols, centre)]
    turn = np.array([[np.cos(_TURN), np.sin(_TURN)], [-np.sin(_TURN), np.cos(_TURN)]])
    for axis in range(3):
        across = REACH * turn @ axes[[axis - 2, axis - 1]]
        starts = np.array([np.where(axes[axis], middle, centre), np.zeros(3), halves[axis]])
        slopes = [np.array([sign * across[k], across[1 - k], np.zeros(3)]) for k, sign in product((0, 1), (1, -1))]
        yield [part * int(k != axis) for k, part in enumerate(outward)], [_Rays(starts, own) for own in slopes]
    starts = np.outer([1, 0, 0], centre)
    slopes = [REACH * np.roll(axes, k, axis=0) * [[sign], [1], [1]] for k, sign in product(range(3), (1, -1))]
    yield outward, [_Rays(starts, own) for own in slopes]


def _is_transversal(kernel: Kernel, lower: Floats, upper: Floats) -> bool:
    """Whether the kernel's second output, a slope along rays, keeps one sign wherever in the box its first vanishes."""

    def is_unclear(boxes: Boxes) -> Mask:
        level, slope = kernel.enclose(*boxes.variables())
        return np.broadcast_to(level.contains(0.0) & slope.contains(0.0), len(boxes))

    leaves = bisect(Boxes.of(lower, upper), is_unclear, smallest=_NARROWEST, most=_MOST_BOXES)
    if len(leaves.narrowest) or len(leaves.abandoned):
        return False
    level, slope = kernel.enclose(*leaves.settled.variables())
    is_met, rises, _ = np.broadcast_arrays(level.contains(0.0), slope.lower > 0, leaves.settled.owner)
    return bool(rises[is_met].all() or not rises[is_met].any())


def _fitted(kernel: Kernel, family: list[_Rays], count: int) -> list[Floats] | None:
    """The control points of `count` by `count` patches for each set of rays, or None if they stray from the surface."""
    nodes = (chebpts2(_DEGREE + 1) + 1) / 2
    between = (nodes[1:] + nodes[:-1]) / 2
    to_controls = np.linalg.inv(bernstein_basis(_DEGREE, nodes))
    to_between = bernstein_basis(_DEGREE, between)
    patches: list[Floats] = []
    for rays in family:
        points, true = (_crossings(kernel, rays, count, shares) for shares in (nodes, between))
        controls = np.einsum("ai,bj,tijx->tabx", to_controls, to_controls, points, optimize=True)
        fitted = np.einsum("ia,jb,tabx->tijx", to_between, to_between, controls, optimize=True)
        if not np.abs(fitted - true).max() < _ACCURACY:
            return None
        patches += list(controls)
    return patches


def _crossings(kernel: Kernel, rays: _Rays, count: int, shares: Floats) -> Floats:
    """Where the rays at these shares of each tile first cross the surface, as (tiles, shares, shares, 3), or NaN."""
    sides = 2 * (np.arange(count)[:, None] + shares) / count - 1
    places = np.stack(np.broadcast_arrays(sides[:, None, :, None], sides[None, :, None, :]), axis=-1).reshape(-1, 2)

    def is_positive(distances: Floats) -> Mask:
        return np.asarray(kernel(*np.moveaxis(rays.points(places, distances), -1, 0))[0] > 0)

    signs = is_positive(np.linspace(0, 1, _STEPS + 1)[:, None])
    after = (signs != signs[0]).argmax(axis=0)
    distances = bracketed_roots(lambda own: is_positive(own) == signs[0], (after - 1) / _STEPS, after / _STEPS)
    return rays.points(places, np.where(after > 0, distances, np.nan)).reshape(-1, len(shares), len(shares), 3)
