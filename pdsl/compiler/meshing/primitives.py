"""The shapes of Open CASCADE that walls are made of. These calls may crash, so only the mesher's process makes them.

A wall is a curve or surface that the mesh must follow. A sheet is a plane in space, and a place is a point in its two
coordinates. All lengths are scaled so that the domain's box has unit size.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from netgen import occ

from pdsl.compiler.meshing.tracing import ACCURACY, is_loop
from pdsl.fields.base import Floats

Topology = Any  # a shape of Open CASCADE
Recipe = Callable[[], Topology]

REACH = 2.0  # from the middle of a box of unit size, this is well outside it
_SECTORS = 3  # of a revolved surface: Netgen cannot mesh the tip of a cone that is all one face
SKEW = np.array([0.83, 0.47, 0.29])  # a direction that lies along no wall that anybody would write
_TURN = ContextVar("turn", default=0.0)


@contextmanager
def seams_turned(angle: float) -> Iterator[None]:
    """Meanwhile circles and spheres are made turned by so many radians, which moves only their seams and poles.

    Those otherwise lie along the axes, just where other walls tend to touch or cross.
    """
    token = _TURN.set(angle)
    try:
        yield
    finally:
        _TURN.reset(token)


@dataclass(frozen=True)
class WorkingPlane:
    """A plane in space, with the orthonormal rows of `axes` along it."""

    origin: Floats
    axes: Floats

    def point(self, place: Floats) -> Any:
        return occ.Pnt(*(self.origin + place @ self.axes))

    def workplane(self, place: Floats, first: Floats) -> Any:
        """Centred on a place, with its first axis along a direction of this plane."""
        normal = occ.Dir(*np.cross(*self.axes))
        return occ.WorkPlane(occ.Axes(self.point(place), n=normal, h=occ.Dir(*first @ self.axes)))

    def rectangle(self, lower: Floats, upper: Floats) -> Topology:
        return self.workplane(lower, np.array([1.0, 0.0])).Rectangle(*(upper - lower)).Face()


XY = WorkingPlane(np.zeros(3), np.eye(3)[:2])


def as_array(point: Any) -> Floats:
    return np.array([point.x, point.y, point.z])


def across(direction: Floats) -> Floats:
    """Two orthonormal rows that make a right-handed frame with a unit direction, along coordinates if they can be."""
    first = np.eye(3)[np.argmin(np.round(np.abs(direction), 6))]
    first = first - (first @ direction) * direction
    first /= np.linalg.norm(first)
    return np.array([first, np.cross(direction, first)])


def box(lower: Floats, upper: Floats) -> Topology:
    """A rectangle or a cuboid."""
    return XY.rectangle(lower, upper) if len(lower) == 2 else occ.Box(tuple(lower), tuple(upper))


def line(sheet: WorkingPlane, point: Floats, normal: Floats) -> Topology:
    """A long segment of a plane, through a point and across a unit normal."""
    along = REACH * normal[::-1] * [1, -1]
    return occ.Segment(sheet.point(point - along), sheet.point(point + along))


def plane(point: Floats, normal: Floats) -> Topology:
    """A large square through a point, across a unit normal."""
    return WorkingPlane(point, across(normal)).rectangle(np.full(2, -REACH), np.full(2, REACH))


def ellipse(sheet: WorkingPlane, centre: Floats, axes: Floats, radii: Floats) -> Topology:
    """An ellipse or a circle, whose axes are the rows of `axes`."""
    if np.ptp(radii) < ACCURACY:
        return (
            sheet.workplane(centre, np.array([np.cos(_TURN.get()), np.sin(_TURN.get())]))
            .Circle(radii[0])
            .Wire()
            .edges[0]
        )
    return sheet.workplane(centre, axes[0]).Ellipse(*radii).Wire().edges[0]


def ellipsoid(centre: Floats, axes: Floats, radii: Floats) -> Topology:
    """The surface of an ellipsoid or a sphere, whose axes are the rows of `axes`."""
    if np.ptp(radii) < ACCURACY:
        sphere = occ.Sphere(occ.Pnt(*centre), radii[0])
        if angle := _TURN.get():
            sphere = sphere.Rotate(occ.Axis(occ.Pnt(*centre), occ.Dir(*SKEW)), np.degrees(angle))
        return occ.Compound(list(sphere.faces))
    frame = occ.Axes(occ.Pnt(*centre), n=occ.Dir(*axes[0]), h=occ.Dir(*axes[1]))
    return occ.Compound(list(occ.Ellipsoid(frame, *radii).faces))


def curve_through(sheet: WorkingPlane, points: Floats) -> Topology:
    """A segment, a circle or an arc if the points lie on one, and otherwise a spline."""
    offsets = points - points.mean(axis=0)
    if np.abs(offsets @ np.linalg.svd(offsets, full_matrices=False)[2][1]).max() < ACCURACY:
        return occ.Segment(sheet.point(points[0]), sheet.point(points[-1]))
    # A circle is fitted by linear least squares: |p|² = 2 p·centre + constant.
    design = np.column_stack([2 * offsets, np.ones(len(points))])
    centre = points.mean(axis=0) + np.linalg.lstsq(design, np.square(offsets).sum(axis=1))[0][:2]
    radii = np.linalg.norm(points - centre, axis=1)
    if np.ptp(radii) < ACCURACY and is_loop(points):
        return ellipse(sheet, centre, np.eye(2), radii[:2])
    if np.ptp(radii) < ACCURACY:
        return occ.ArcOfCircle(*(sheet.point(points[index]) for index in (0, len(points) // 2, -1)))
    knots = points[:-1] if is_loop(points) else points
    return occ.SplineInterpolation([sheet.point(point) for point in knots], periodic=is_loop(points), tol=ACCURACY)


def bezier_surface(patches: list[Floats]) -> Topology:
    """The surface that is made of Bézier patches with these nets of control points."""
    faces = [occ.BezierSurface(np.ascontiguousarray(net)) for net in patches]
    return occ.Sew(faces) if len(faces) > 1 else faces[0]


def extruded(curve: Recipe, direction: Floats) -> Topology:
    """The surface that a curve sweeps along a direction, right through the box."""
    return curve().Extrude(occ.Vec(*(2 * REACH * direction)))


def revolved(curve: Recipe, sheet: WorkingPlane, lower: Floats, upper: Floats) -> Topology:
    """The part of a curve that is in a rectangle of a sheet, turned about the sheet's second axis.

    `lower` and `upper` are the rectangle's corners. The surface is made of several sectors, with angles in degrees.
    """
    axis = occ.Axis(occ.Pnt(*sheet.origin), occ.Dir(*sheet.axes[1]))
    angle = 360 / _SECTORS
    edges = (curve() * sheet.rectangle(lower, upper)).edges
    return occ.Compound([edge.Rotate(axis, k * angle).Revolve(axis, angle) for edge in edges for k in range(_SECTORS)])


def clipped(recipe: Recipe, lower: Floats, upper: Floats) -> Topology:
    """The part of an edge or a surface that is in a box."""
    shape = recipe()
    first, last = (as_array(corner)[: len(lower)] for corner in shape.bounding_box)
    return shape if (lower < first).all() and (last < upper).all() else shape * box(lower, upper)
