"""Surfaces that are known only as the zeros of functions: points on them, and elements that are curved onto them.

Points are projected by Newton's method with steps of least length. A face of an element is curved by interpolating the
projection of its edges and then of its inside, in NGSolve's hierarchical basis, which blends that into the element
(S. Dey, M. S. Shephard and J. E. Flaherty, Comput. Methods Appl. Mech. Eng. 150, 1997).

A level is such a function. Coordinates are scaled so that the domain's box has unit size. `lies_on` is a mask of
(points, surfaces).
"""

from collections.abc import Sequence
from typing import Any

import ngsolve
import numpy as np

from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.meshing.frame import TOLERANCE, MeshFrame
from pdsl.compiler.meshing.walls import Plane, SmoothWall
from pdsl.fields.base import Floats
from pdsl.geometry.isolation import MeshingFailure
from pdsl.geometry.simplices import TRIANGLE_EDGES, netgen_elements, row_numbers, simplex
from pdsl.kernel.evaluator import Kernel
from pdsl.language.symbols import partial
from pdsl.numerics.bisection import Boxes, bisect

_NEWTON_STEPS = 20
_CONVERGED = 1e-13  # the length of a step
_PARALLEL = 1e-7  # radians: surfaces that meet at less are one, as where a pattern's pieces continue each other
_WIDEST_BOX = 0.07  # around each sample of a surface
_NARROWEST_BOX = 1e-3
_MOST_BOXES = 400_000
_DIFFERENCE = 1e-5  # the step by which the normal is differentiated


class LevelSurfaces:
    """The faces of the box, then the other planes across an axis, and from `first_curved` on all other walls."""

    def __init__(self, frame: MeshFrame, planes: Sequence[Plane], walls: Sequence[SmoothWall]) -> None:
        """`planes` gets the axis and the scaled place of each plane."""
        self._frame = frame
        self.planes = [(axis, end) for axis, side in enumerate(frame.sides.tolist()) for end in (0.0, side)]
        self.planes += [(p.axis, float((p.value - frame.origin[p.axis]) / frame.scale[p.axis])) for p in planes]
        self.first_curved = len(self.planes)
        levels = [frame.symbols[axis] - place for axis, place in self.planes]
        levels += [frame.rescaled(wall.level) for wall in walls]
        self._levels = [Kernel(frame.statement, [level], frame.symbols) for level in levels]
        self._slopes = [
            Kernel(frame.statement, [partial(level, name) for name in frame.symbols], frame.symbols) for level in levels
        ]
        self._extents = [frame.scaled(np.array(wall.extent).T) for wall in walls]

    def __len__(self) -> int:
        return len(self._levels)

    def level(self, surface: int, points: Floats) -> Floats:
        """A surface's level at the points. It is NaN outside the extent to which a wall is confined."""
        lower, upper = self._extents[surface - self.first_curved]
        is_within = ((lower - TOLERANCE < points) & (points < upper + TOLERANCE)).all(axis=1)
        return np.where(is_within, _columns(self._levels[surface], points)[:, 0], np.nan)

    def projected(self, points: Floats, lies_on: Mask) -> Floats:
        """The points, each moved onto all the surfaces that it `lies_on`. One that finds no such place is NaN."""
        result = points.copy()
        patterns, pattern_of = np.unique(np.packbits(lies_on, axis=1), axis=0, return_inverse=True)
        for number in range(len(patterns)):
            rows = np.flatnonzero(pattern_of.ravel() == number)
            if surfaces := np.flatnonzero(lies_on[rows[0]]).tolist():
                result[rows] = self._onto(points[rows], surfaces)
        return result

    def _onto(self, points: Floats, surfaces: Sequence[int]) -> Floats:
        """The points, all moved onto the same surfaces, or NaN."""
        with np.errstate(all="ignore"):
            for _ in range(_NEWTON_STEPS):
                slopes = np.stack([_columns(self._slopes[own], points) for own in surfaces], axis=1)
                lengths = np.linalg.norm(slopes, axis=2, keepdims=True)
                distances = np.stack([_columns(self._levels[own], points) for own in surfaces], axis=1) / lengths
                normals = np.nan_to_num(slopes / lengths, posinf=0.0, neginf=0.0)
                inverse = normals.swapaxes(1, 2) if len(surfaces) == 1 else np.linalg.pinv(normals, _PARALLEL)
                points = points - (inverse @ distances)[..., 0]
                if not (np.abs(distances) > _CONVERGED).any():
                    break
        return np.where((np.abs(distances) < TOLERANCE / 10).all(axis=1), points, np.nan)

    def samples(self, surface: int) -> tuple[Floats, Floats, Floats]:
        """Points on every part of a wall, with the unit normal at each and the least radius of curvature there.

        There is one from each box in which enclosures prove the level monotone, so that no small part is missed.
        """
        kernel = self._levels[surface]

        def is_unclear(boxes: Boxes) -> Mask:
            (bounds,) = kernel.enclose(*boxes.variables())
            is_simple = np.broadcast_to(bounds.monotone, (3, len(boxes))).any(axis=0)
            return np.asarray(bounds.contains(0.0) & (~is_simple | (boxes.widths.max(axis=1) > _WIDEST_BOX)))

        lower, upper = self._extents[surface - self.first_curved]
        leaves = bisect(Boxes.of(lower, upper), is_unclear, smallest=_NARROWEST_BOX, most=_MOST_BOXES)
        if len(leaves.narrowest) or len(leaves.abandoned):
            place = self._frame.describe(Boxes.joined([leaves.narrowest, leaves.abandoned]).middles[0])
            raise MeshingFailure(f"a surface crosses itself, comes to a point or is too intricate near {place}")
        with np.errstate(all="ignore"):
            boxes = leaves.settled[kernel.enclose(*leaves.settled.variables())[0].contains(0.0)]
        points = self._onto(boxes.middles, [surface])
        points = points[((np.abs(points - boxes.middles) < boxes.widths) & (lower < points) & (points < upper)).all(1)]
        normals = self._normals(surface, points)
        turns = np.stack([self._normals(surface, points + step) - normals for step in _DIFFERENCE * np.eye(3)], axis=1)
        tangential = turns - normals[:, :, None] * (normals[:, None] @ turns)
        curvatures = np.linalg.norm(tangential, ord=2, axis=(1, 2)) / _DIFFERENCE
        return points, normals, 1 / np.maximum(curvatures, TOLERANCE)

    def _normals(self, surface: int, points: Floats) -> Floats:
        slopes = _columns(self._slopes[surface], points)
        return np.asarray(slopes / np.linalg.norm(slopes, axis=1, keepdims=True))


class LevelGeometry:
    """Curves a mesh of Netgen's whose boundary region k lies on the surface numbered `surface_of[k]`."""

    def __init__(self, surfaces: LevelSurfaces, surface_of: Indices) -> None:
        self._surfaces = surfaces
        self._surface_of = surface_of

    def curve(self, mesh: ngsolve.Mesh, order: int) -> None:
        mesh.UnsetDeformation()
        mesh.SetDeformation(self.displacement(mesh, order))

    def middles(self, netgen: Any, edges: Indices) -> Floats:
        """The middle of each edge, on any surfaces that the edge lies on."""
        return self._surfaces.projected(netgen.Coordinates()[edges].mean(axis=1), self._under(netgen, edges))

    def displacement(self, mesh: ngsolve.Mesh, order: int) -> ngsolve.GridFunction:
        """What moves the straight elements onto the surfaces. It is zero at the vertices."""
        space = ngsolve.VectorH1(mesh, order=order)
        result = ngsolve.GridFunction(space)
        scalar = space.components[0]
        corners, regions = netgen_elements(mesh.ngmesh, 2)
        sides = self._under(mesh.ngmesh, corners[:, TRIANGLE_EDGES].reshape(-1, 2)).reshape(len(corners), 3, -1)
        curved = np.flatnonzero(sides[:, :, self._surfaces.first_curved :].any(axis=(1, 2)))
        if order < 2 or not len(curved):
            return result
        elements = [ngsolve.ElementId(ngsolve.BND, number) for number in curved.tolist()]
        unknowns = np.array([scalar.GetDofNrs(element) for element in elements])
        # The basis depends only on how a triangle's corners rank. Netgen's last corner is at the reference origin.
        nodes = simplex(2).nodes(order)
        shares = np.roll(simplex(2).barycentric(nodes), -1, axis=1)
        _, first, kinds = np.unique(corners[curved].argsort(axis=1), axis=0, return_index=True, return_inverse=True)
        bases = np.array(
            [[scalar.GetFE(elements[own]).CalcShape(*node).NumPy().copy() for node in nodes] for own in first]
        )
        bases = bases[kinds.ravel()]
        straight = shares @ mesh.ngmesh.Coordinates()[corners[curved]]
        is_across = np.abs(shares) < TOLERANCE  # from each corner: so a node is on the side of that number
        own = np.eye(len(self._surfaces), dtype=bool)[self._surface_of[regions[curved]]]
        lies_on = (is_across @ sides[curved]) | own[:, None]
        coefficients = np.zeros((*unknowns.shape, 3))
        for count, columns in ((1, slice(3, 3 * order)), (0, slice(3 * order, None))):  # the sides, then the inside
            rows = is_across.sum(axis=1) == count
            start = straight[:, rows] + bases[:, rows] @ coefficients
            end = self._surfaces.projected(start.reshape(-1, 3), lies_on[:, rows].reshape(-1, len(self._surfaces)))
            coefficients[:, columns] = np.linalg.solve(bases[:, rows, columns], end.reshape(start.shape) - start)
        if not np.isfinite(coefficients).all():
            raise MeshingFailure("its elements cannot be curved onto its surfaces")
        result.vec.FV().NumPy().reshape(3, -1).T[unknowns] = coefficients
        return result

    def _under(self, netgen: Any, edges: Indices) -> Mask:
        """For each edge, the surfaces of the boundary elements that have it."""
        corners, regions = netgen_elements(netgen, 2)
        sides = corners[:, TRIANGLE_EDGES].reshape(-1, 2)
        lies_on = np.zeros((len(sides) + 1, len(self._surfaces)), bool)  # the last row is for edges that none has
        lies_on[row_numbers(sides, sides), np.repeat(self._surface_of[regions], 3)] = True
        return lies_on[row_numbers(sides, edges)]


def _columns(kernel: Kernel, points: Floats) -> Floats:
    """The kernel's outputs, as (points, outputs)."""
    with np.errstate(all="ignore"):
        return np.column_stack([np.broadcast_to(output, len(points)) for output in kernel(*points.T)])
