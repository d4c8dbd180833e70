"""Walls as Open CASCADE edges in a plane, or as faces in space.

What a wall is follows from its values, and not from how it was written. Lines, circles, ellipses, planes and
ellipsoids are exact, and any other curve is traced. Any other surface is a curve that is extruded or revolved, if the
function's gradients show that symmetry (Pottmann and Randrup, "Rotational and helical surface approximation for reverse
engineering", Computing 60, 1998).
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from netgen import occ
from sympy import Expr

from pdsl.compiler.meshing.frame import FINEST, TOLERANCE, MeshFrame, substituted
from pdsl.compiler.meshing.tracing import ACCURACY, is_loop, traced
from pdsl.compiler.meshing.walls import Plane, Wall, degree
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.errors import ProblemError
from pdsl.language.symbols import partial
from pdsl.numerics.point_sets import kronecker_points

Topology = Any  # a shape of Open CASCADE

_ROUNDING = 1e-10  # of coefficients and singular values, against the largest
_REACH = 2.0  # from the middle of a box of unit size, this is well outside it
_GRADIENTS = 64  # that are sampled in search of a symmetry


@dataclass(frozen=True)
class _Sheet:
    """A plane in space, with the orthonormal rows of `axes` along it."""

    origin: Floats
    axes: Floats

    def point(self, place: Floats) -> Any:
        return occ.Pnt(*(self.origin + place @ self.axes))

    def workplane(self, place: Floats, first: Floats) -> Any:
        """Centred on a place, with its first axis along a direction of this plane."""
        return occ.WorkPlane(
            occ.Axes(self.point(place), n=occ.Dir(*np.cross(*self.axes)), h=occ.Dir(*first @ self.axes))
        )

    def rectangle(self, lower: Floats, upper: Floats) -> Topology:
        return self.workplane(lower, np.array([1.0, 0.0])).Rectangle(*(upper - lower)).Face()


_XY = _Sheet(np.zeros(3), np.eye(3)[:2])


@dataclass(frozen=True)
class _Quadric:
    """value + gradient.(x - middle) + (x - middle).hessian.(x - middle)/2"""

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
        if not abs(self.value) < _REACH * slope:
            return None
        return self.middle - self.value * self.gradient / slope**2, self.gradient / slope


def box(lower: Floats, upper: Floats) -> Topology:
    """A rectangle or a cuboid."""
    return _XY.rectangle(lower, upper) if len(lower) == 2 else occ.Box(tuple(lower), tuple(upper))


def flat_wall(frame: MeshFrame, wall: Wall) -> tuple[Floats, Floats] | None:
    """A scaled point of a wall and its unit normal, unless it is curved."""
    if isinstance(wall, Plane):
        point = frame.sides / 2
        point[wall.axis] = (wall.value - frame.origin[wall.axis]) / frame.scale[wall.axis]
        return point, np.eye(frame.dimension)[wall.axis]
    if degree(wall.level, frozenset(frame.symbols)) > 1:
        return None
    return _quadric(Kernel(frame.statement, [frame.rescaled(wall.level)], frame.symbols), frame.sides / 2).flat()


def wall_shapes(frame: MeshFrame, wall: Wall) -> list[Topology]:
    """The edges or faces of a wall, in scaled coordinates. They may reach beyond the domain's box."""
    if isinstance(wall, Plane):
        flat = flat_wall(frame, wall)
        assert flat is not None
        return [_line(_XY, *flat) if frame.dimension == 2 else _plane(*flat)]
    lower, upper = frame.scaled(np.array(wall.extent).T)
    level = frame.rescaled(wall.level)
    shapes = _curves(frame, level, _XY, lower, upper) if frame.dimension == 2 else _surfaces(frame, level, lower, upper)
    if np.allclose(upper - lower, frame.sides):
        return shapes
    return _clipped(shapes, box(lower, upper), lower, upper)


def _clipped(shapes: list[Topology], container: Topology, lower: Floats, upper: Floats) -> list[Topology]:
    """The parts of edges or faces within a box, which is given both as a shape and by its corners."""
    kept = []
    for shape in shapes:
        first, last = (np.array([corner.x, corner.y, corner.z])[: len(lower)] for corner in shape.bounding_box)
        common = shape if (lower < first).all() and (last < upper).all() else shape * container
        kept += list(common.faces if len(lower) == 3 else common.edges)
    return kept


def _curves(frame: MeshFrame, level: Expr, sheet: _Sheet, lower: Floats, upper: Floats) -> list[Topology]:
    """The zeros of a function of the first two symbols, in a box of a sheet at least."""
    kernel = Kernel(frame.statement, [level], frame.symbols[:2])
    if degree(level, frozenset(frame.symbols)) <= 2:
        conic = _quadric(kernel, (lower + upper) / 2)
        if conic.is_flat:
            return [_line(sheet, *line)] if (line := conic.flat()) else []
        if (ellipses := _ellipsoids(kernel, conic)) is not None:
            return [_ellipse(sheet, *ellipse) for ellipse in ellipses]
        if lines := _line_pair(conic):
            return [_line(sheet, *line) for line in lines]
    return [_curve_through(sheet, points) for points in traced(kernel, lower, upper)]


def _surfaces(frame: MeshFrame, level: Expr, lower: Floats, upper: Floats) -> list[Topology]:
    """The zeros of a function of three coordinates, in a box at least."""
    kernel, ellipsoids = Kernel(frame.statement, [level], frame.symbols), None
    if degree(level, frozenset(frame.symbols)) <= 2:
        quadric = _quadric(kernel, (lower + upper) / 2)
        if quadric.is_flat:
            return [_plane(*plane)] if (plane := quadric.flat()) else []
        ellipsoids = _ellipsoids(kernel, quadric)
        if ellipsoids is not None and all(np.ptp(radii) < ACCURACY for _, _, radii in ellipsoids):
            return [face for centre, _, radii in ellipsoids for face in _sphere(centre, radii[0]).faces]
    points = lower + (upper - lower) * kronecker_points(_GRADIENTS, 3, np.random.default_rng(0))
    normals = _normals(frame, level, points)
    corners = np.array(list(product(*zip(lower, upper))))
    if (direction := _null_vector(normals)) is not None:
        return _extruded(frame, level, direction, corners)
    motion = _null_vector(np.hstack([np.cross(points, normals), normals]))
    if motion is not None and abs(motion[:3] @ motion[3:]) < _ROUNDING**0.5:  # a rotation, and no screw
        spin, drift = motion.reshape(2, 3) / np.linalg.norm(motion[:3])
        return _revolved(frame, level, np.cross(spin, drift), spin, corners)
    if ellipsoids is not None:
        return [face for ellipsoid in ellipsoids for face in _ellipsoid(*ellipsoid).faces]
    raise ProblemError(
        "in three dimensions, finite elements need each surface to be a plane, an ellipsoid, or a curve that is "
        "extruded or revolved, and this one is not. Give the shape as a STEP or mesh file."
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
    """The ellipse or ellipsoid, if any, of a definite quadric: centre, axes as rows, and radii, longest first."""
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


def _line(sheet: _Sheet, point: Floats, normal: Floats) -> Topology:
    along = _REACH * normal[::-1] * [1, -1]
    return occ.Segment(sheet.point(point - along), sheet.point(point + along))


def _plane(point: Floats, normal: Floats) -> Topology:
    return _Sheet(point, _across(normal)).rectangle(np.full(2, -_REACH), np.full(2, _REACH))


def _across(direction: Floats) -> Floats:
    """Two orthonormal rows that make a right-handed frame with a unit direction, along coordinates if they can be."""
    first = np.eye(3)[np.argmin(np.round(np.abs(direction), 6))]
    first = first - (first @ direction) * direction
    first /= np.linalg.norm(first)
    return np.array([first, np.cross(direction, first)])


def _ellipse(sheet: _Sheet, centre: Floats, axes: Floats, radii: Floats) -> Topology:
    if np.ptp(radii) < ACCURACY:
        return sheet.workplane(centre, np.array([1.0, 0.0])).Circle(radii[0]).Wire().edges[0]
    return sheet.workplane(centre, axes[0]).Ellipse(*radii).Wire().edges[0]


def _sphere(centre: Floats, radius: float) -> Topology:
    return occ.Sphere(occ.Pnt(*centre), radius)


def _ellipsoid(centre: Floats, axes: Floats, radii: Floats) -> Topology:
    return occ.Ellipsoid(occ.Axes(occ.Pnt(*centre), n=occ.Dir(*axes[0]), h=occ.Dir(*axes[1])), *radii)


def _curve_through(sheet: _Sheet, points: Floats) -> Topology:
    """A segment, a circle or an arc if the points lie on one, and otherwise a spline."""
    offsets = points - points.mean(axis=0)
    if np.abs(offsets @ np.linalg.svd(offsets, full_matrices=False)[2][1]).max() < ACCURACY:
        return occ.Segment(sheet.point(points[0]), sheet.point(points[-1]))
    design = np.column_stack([2 * offsets, np.ones(len(points))])
    centre = points.mean(axis=0) + np.linalg.lstsq(design, np.square(offsets).sum(axis=1))[0][:2]
    radii = np.linalg.norm(points - centre, axis=1)
    if np.ptp(radii) < ACCURACY and is_loop(points):
        return _ellipse(sheet, centre, np.eye(2), radii[:2])
    if np.ptp(radii) < ACCURACY:
        return occ.ArcOfCircle(*(sheet.point(points[index]) for index in (0, len(points) // 2, -1)))
    knots = points[:-1] if is_loop(points) else points
    return occ.SplineInterpolation([sheet.point(point) for point in knots], periodic=is_loop(points), tol=ACCURACY)


def _normals(frame: MeshFrame, level: Expr, points: Floats) -> Floats:
    """The directions of the gradient, and zeros where it has none."""
    kernel = Kernel(frame.statement, [partial(level, name) for name in frame.symbols], frame.symbols)
    with np.errstate(all="ignore"):
        slopes = np.column_stack([np.broadcast_to(slope, len(points)) for slope in kernel(*points.T)])
        return np.nan_to_num(slopes / np.linalg.norm(slopes, axis=1, keepdims=True))


def _null_vector(matrix: Floats) -> Floats | None:
    _, sizes, rows = np.linalg.svd(matrix, full_matrices=False)
    return np.where(np.abs(rows[-1]) < _ROUNDING, 0.0, rows[-1]) if sizes[-1] < _ROUNDING * sizes[0] else None


def _extruded(frame: MeshFrame, level: Expr, direction: Floats, corners: Floats) -> list[Topology]:
    sheet = _Sheet(corners.mean(axis=0) - _REACH * direction, _across(direction))
    shadow = (corners - sheet.origin) @ sheet.axes.T
    section = substituted(level, frame.symbols, corners.mean(axis=0), sheet.axes)
    edges = _curves(frame, section, sheet, shadow.min(axis=0), shadow.max(axis=0))
    return [face for edge in edges for face in edge.Extrude(occ.Vec(*(2 * _REACH * direction))).faces]


def _revolved(frame: MeshFrame, level: Expr, point: Floats, direction: Floats, corners: Floats) -> list[Topology]:
    """The surface about the axis through a point. Its section has the radius and the height as coordinates."""
    sheet = _Sheet(point, np.array([_across(direction)[0], direction]))
    heights = (corners - point) @ direction
    radii = np.linalg.norm(corners - point - np.outer(heights, direction), axis=1)
    lower, upper = np.array([0.0, heights.min()]), np.array([radii.max(), heights.max()])
    edges = _curves(frame, substituted(level, frame.symbols, point, sheet.axes), sheet, lower, upper)
    half = sheet.rectangle(lower, upper)
    axis = occ.Axis(occ.Pnt(*point), occ.Dir(*direction))
    # Netgen cannot mesh the tip of a cone that is all one face.
    sections = [part.Rotate(axis, start) for edge in edges for part in (edge * half).edges for start in (0, 120, 240)]
    return [face for section in sections for face in section.Revolve(axis, 120).faces]
