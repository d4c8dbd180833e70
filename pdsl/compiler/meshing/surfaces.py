"""Tells what kind of curve or surface each wall is, and so how Open CASCADE can make it.

What a wall is follows from its values, and not from how it was written. Lines, circles, ellipses, planes and
ellipsoids are exact, and any other curve is traced. Any other surface is a curve that is extruded or revolved, if the
function's gradients show that symmetry (Pottmann and Randrup, "Rotational and helical surface approximation for reverse
engineering", Computing 60, 1998). One with neither is fitted by Bézier patches.

A wall is a curve or surface that the mesh must follow: the zeros of a function, its level. A recipe is a call that
makes its shape later, in the mesher's process. A sheet is a plane in space with two coordinates of its own. Scaled
coordinates are those of `frame`, in which the domain's box has unit size. To trace a curve is to find points along it.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from sympy import Expr

from pdsl.compiler.meshing import primitives
from pdsl.compiler.meshing.frame import FINEST, TOLERANCE, MeshFrame, substituted
from pdsl.compiler.meshing.patches import bezier_patches
from pdsl.compiler.meshing.primitives import REACH, XY, Recipe, WorkingPlane, across
from pdsl.compiler.meshing.tracing import ACCURACY, traced
from pdsl.compiler.meshing.walls import Plane, Wall, degree
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.errors import ProblemError
from pdsl.language.symbols import partial as derivative
from pdsl.numerics.point_sets import kronecker_points

_ROUNDING = 1e-10  # of coefficients and singular values, against the largest
_GRADIENTS = 64  # that are sampled in search of a symmetry


class FreeFormSurface(ProblemError):
    """A surface of which Open CASCADE can make no shape."""


@dataclass(frozen=True)
class _Quadric:
    """The polynomial value + gradient.(x - middle) + (x - middle).hessian.(x - middle)/2."""

    middle: Floats
    value: float
    gradient: Floats
    hessian: Floats

    @property
    def is_flat(self) -> bool:
        return bool(np.abs(self.hessian).max() <= _ROUNDING * np.abs(self.gradient).max())

    def flat(self) -> tuple[Floats, Floats] | None:
        """A point of a line or a plane and its unit normal, unless it is far away."""
        slope = np.linalg.norm(self.gradient)
        if not abs(self.value) < REACH * slope:
            return None
        return self.middle - self.value * self.gradient / slope**2, self.gradient / slope


def flat_wall(frame: MeshFrame, wall: Wall) -> tuple[Floats, Floats] | None:
    """A scaled point of a wall and its unit normal, unless it is curved."""
    if isinstance(wall, Plane):
        point = frame.sides / 2
        point[wall.axis] = (wall.value - frame.origin[wall.axis]) / frame.scale[wall.axis]
        return point, np.eye(frame.dimension)[wall.axis]
    if degree(wall.level, frozenset(frame.symbols)) > 1:
        return None
    return _quadric(Kernel(frame.statement, [frame.rescaled(wall.level)], frame.symbols), frame.sides / 2).flat()


def wall_recipes(frame: MeshFrame, wall: Wall) -> list[Recipe]:
    """How to make the edges or faces of a wall, in scaled coordinates. They may reach beyond the domain's box.

    A `Plane` is a value of one coordinate. Any other wall has a level, and an `extent`: the box to which it is clipped.
    """
    if isinstance(wall, Plane):
        flat = flat_wall(frame, wall)
        assert flat is not None
        return [partial(primitives.line, XY, *flat) if frame.dimension == 2 else partial(primitives.plane, *flat)]
    lower, upper = frame.scaled(np.array(wall.extent).T)
    level = frame.rescaled(wall.level)
    recipes = _curves(frame, level, XY, lower, upper) if frame.dimension == 2 else _surfaces(frame, level, lower, upper)
    if np.allclose(upper - lower, frame.sides):
        return recipes
    return [partial(primitives.clipped, recipe, lower, upper) for recipe in recipes]


def _curves(frame: MeshFrame, level: Expr, sheet: WorkingPlane, lower: Floats, upper: Floats) -> list[Recipe]:
    """Recipes for the curves on a sheet where a function of the first two symbols vanishes, within a box at least."""
    kernel = Kernel(frame.statement, [level], frame.symbols[:2])
    if degree(level, frozenset(frame.symbols)) <= 2:
        conic = _quadric(kernel, (lower + upper) / 2)
        if conic.is_flat:
            return [partial(primitives.line, sheet, *line)] if (line := conic.flat()) else []
        if (ellipses := _ellipsoids(kernel, conic)) is not None:
            return [partial(primitives.ellipse, sheet, *ellipse) for ellipse in ellipses]
        if lines := _line_pair(conic):
            return [partial(primitives.line, sheet, *line) for line in lines]
    return [partial(primitives.curve_through, sheet, points) for points in traced(kernel, lower, upper)]


def _surfaces(frame: MeshFrame, level: Expr, lower: Floats, upper: Floats) -> list[Recipe]:
    """Recipes for the surfaces where a function of three coordinates vanishes, within a box at least."""
    if degree(level, frozenset(frame.symbols)) <= 2:
        kernel = Kernel(frame.statement, [level], frame.symbols)
        quadric = _quadric(kernel, (lower + upper) / 2)
        if quadric.is_flat:
            return [partial(primitives.plane, *plane)] if (plane := quadric.flat()) else []
        if (ellipsoids := _ellipsoids(kernel, quadric)) is not None:
            return [partial(primitives.ellipsoid, *ellipsoid) for ellipsoid in ellipsoids]
    points = lower + (upper - lower) * kronecker_points(_GRADIENTS, 3)
    normals = _normals(frame, level, points)
    corners = np.array(list(product(*zip(lower, upper))))
    if (direction := _null_vector(normals)) is not None:
        return _extruded(frame, level, direction, corners)
    # A rigid motion with velocity spin × p + drift keeps the level if that is normal to every gradient.
    motion = _null_vector(np.hstack([np.cross(points, normals), normals]))
    if motion is not None and abs(motion[:3] @ motion[3:]) < _ROUNDING**0.5:  # a rotation, and no screw
        spin, drift = motion.reshape(2, 3) / np.linalg.norm(motion[:3])
        return _revolved(frame, level, np.cross(spin, drift), spin, corners)
    if (patches := bezier_patches(frame, level, lower, upper)) is not None:
        return [partial(primitives.bezier_surface, patches)]
    raise FreeFormSurface(
        "this surface is no extruded or revolved curve, and has no one height above a plane or distance from an axis "
        "or a point. Such a surface cannot be meshed together with a STEP file, or with a point or line source."
    )


def _quadric(kernel: Kernel, middle: Floats) -> _Quadric:
    """The coefficients of a polynomial of degree two, from differences, which are exact for it."""

    def at(offsets: Floats) -> Floats:
        return kernel(*np.moveaxis(middle + offsets, -1, 0))[0] + np.zeros(offsets.shape[:-1])

    steps = np.eye(len(middle))
    value = float(at(0 * middle))
    hessian = at(steps[:, None] + steps) - at(steps)[:, None] - at(steps) + value
    return _Quadric(middle, value, (at(steps) - at(-steps)) / 2, hessian)


def _ellipsoids(kernel: Kernel, quadric: _Quadric) -> list[tuple[Floats, Floats, Floats]] | None:
    """The ellipse or ellipsoid, if any, of a definite quadric: centre, axes as rows, and radii, longest first.

    The list is empty if the quadric has no zeros, or only a point. The result is None if it is not definite, so that
    the caller tries other kinds. `kernel` evaluates the same polynomial.
    """
    curvatures, axes = np.linalg.eigh(quadric.hessian * np.sign(np.trace(quadric.hessian)))
    if not curvatures[0] > _ROUNDING * curvatures[-1]:
        return None
    centre = quadric.middle - np.linalg.solve(quadric.hessian, quadric.gradient)
    depth = -float(kernel(*centre)[0]) * np.sign(np.trace(quadric.hessian))
    radii = np.sqrt(2 * max(depth, 0.0) / curvatures)
    if radii[0] < ACCURACY:
        return []
    if radii[-1] < FINEST:
        raise ProblemError(f"this has a detail below {FINEST:g} of the domain's size, which cannot be meshed.")
    return [(centre, axes.T, radii)]


def _line_pair(conic: _Quadric) -> list[tuple[Floats, Floats]]:
    """A point and the normal of each line, if a hyperbola is two lines that cross."""
    curvatures, axes = np.linalg.eigh(conic.hessian)
    if not curvatures[0] * curvatures[1] < -_ROUNDING * np.square(curvatures).max():
        return []
    offset = -np.linalg.solve(conic.hessian, conic.gradient)
    if abs(conic.value + conic.gradient @ offset / 2) > TOLERANCE**2 * np.abs(curvatures).max():
        return []
    normals = [axes @ (np.sqrt(np.abs(curvatures)) * [1, sign]) for sign in (1, -1)]
    normals = [normal / np.linalg.norm(normal) for normal in normals]
    return [(conic.middle + (offset @ normal) * normal, normal) for normal in normals]


def _normals(frame: MeshFrame, level: Expr, points: Floats) -> Floats:
    """The directions of the gradient, and zeros where it has none."""
    kernel = Kernel(frame.statement, [derivative(level, name) for name in frame.symbols], frame.symbols)
    with np.errstate(all="ignore"):
        slopes = np.column_stack([np.broadcast_to(slope, len(points)) for slope in kernel(*points.T)])
        return np.nan_to_num(slopes / np.linalg.norm(slopes, axis=1, keepdims=True))


def _null_vector(matrix: Floats) -> Floats | None:
    """The unit vector that the matrix takes to zero, but for rounding, if there is one."""
    _, sizes, rows = np.linalg.svd(matrix, full_matrices=False)
    return np.where(np.abs(rows[-1]) < _ROUNDING, 0.0, rows[-1]) if sizes[-1] < _ROUNDING * sizes[0] else None


def _extruded(frame: MeshFrame, level: Expr, direction: Floats, corners: Floats) -> list[Recipe]:
    """Recipes for the zeros of a level that is constant along a direction, within the box that has these corners."""
    sheet = WorkingPlane(corners.mean(axis=0) - REACH * direction, across(direction))
    shadow = (corners - sheet.origin) @ sheet.axes.T
    section = substituted(level, frame.symbols, corners.mean(axis=0), sheet.axes)
    curves = _curves(frame, section, sheet, shadow.min(axis=0), shadow.max(axis=0))
    return [partial(primitives.extruded, curve, direction) for curve in curves]


def _revolved(frame: MeshFrame, level: Expr, point: Floats, direction: Floats, corners: Floats) -> list[Recipe]:
    """Recipes for the zeros of a level that is symmetric about the axis through a point, in that direction.

    Its section has the radius and the height as coordinates.
    """
    sheet = WorkingPlane(point, np.array([across(direction)[0], direction]))
    heights = (corners - point) @ direction
    radii = np.linalg.norm(corners - point - np.outer(heights, direction), axis=1)
    lower, upper = np.array([0.0, heights.min()]), np.array([radii.max(), heights.max()])
    curves = _curves(frame, substituted(level, frame.symbols, point, sheet.axes), sheet, lower, upper)
    return [partial(primitives.revolved, curve, sheet, lower, upper) for curve in curves]
