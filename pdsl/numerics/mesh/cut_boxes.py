"""Gauss rules in boxes that level functions cut, within the unit cubes of a mesh's cells or facets.

Each axis in turn is split at the levels' roots, so the rules keep their high order (R. I. Saye, SIAM J. Sci. Comput.
37, 2015). The same roots give a rule over the zero set of a level.

A level is a function of position whose zero set is where an integrand may jump. Each element (a cell or a facet) is the
image of a unit cube, and `Elements.at` maps points of that cube into the mesh. A box is an axis-aligned part of such a
cube, and is cut if a level changes sign in it. A zero set is a graph along an axis if it is nowhere near parallel to
it, so that lines along the axis cross it cleanly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pdsl.numerics.bisection import Boxes
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.quadrature import CellRule, Elements
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats, gauss

Levels = Callable[[CellRule], Floats]  # for each level, a row of its values at the rule's points

_SAMPLES = 5  # of the levels along each axis of a box
_INSET = 1e-10  # of a box: a level that runs along its side is sampled just off it
_ROOT_TOLERANCE = 1e-12  # of a cell
_DIFFERENCE_STEP = 1e-5  # of a cell, at which a central difference is good to ten digits
_TRANSVERSE = 0.2  # the least cosine between an axis and a level's gradient at which the level is a graph over it
_TINY = np.finfo(float).tiny


class CubeRule(NamedTuple):
    """Points of the unit cube, with the box and the weight of each."""

    boxes: Indices
    points: Floats
    weights: Floats


class Cuts(NamedTuple):
    """What samples of the levels show, with an entry for each box."""

    is_cut: Mask
    axes: Indices  # in the sequence in which to integrate, so ending with the one that is most across the levels
    is_graph: Mask  # whether the levels are nowhere near parallel to that last axis
    unseen: Floats  # the share that may lie across a level, though no sample does

    def of(self, chosen: Mask | slice) -> "Cuts":
        """The entries of the chosen boxes only."""
        return Cuts(self.is_cut[chosen], self.axes[chosen], self.is_graph[chosen], self.unseen[chosen])


@dataclass(frozen=True)
class CutBoxes:
    """Makes quadrature rules in boxes, each of whose `owner` is an index into `elements`.

    With `on_level`, the rules integrate against Dirac's delta of the first level, and so lie on its zero set.
    """

    elements: Elements
    levels: Levels | None
    on_level: bool

    def examine(self, boxes: Boxes) -> Cuts:
        """Samples the levels in each box, to find whether it is cut and in which order to integrate along its axes.

        A level that keeps its sign may still dip through zero between samples, if it comes nearer to zero than it
        departs from a linear function. That departure, over the level's range in the box, is reported as `unseen`.
        """
        count, dimension = boxes.lower.shape
        if not self.levels:
            no = np.zeros(count, bool)
            return Cuts(no, np.tile(np.arange(dimension), (count, 1)), no, np.zeros(count))
        lattice = np.array(list(product(np.linspace(_INSET, 1 - _INSET, _SAMPLES), repeat=dimension)))
        places = boxes.lower[:, None] + boxes.widths[:, None] * lattice
        rule = self.elements.at(np.repeat(boxes.owner, len(lattice)), places.reshape(-1, dimension))
        samples = np.nan_to_num(self.levels(rule)).reshape(-1, count, len(lattice))[: 1 if self.on_level else None]
        changes_sign = (samples > 0).any(axis=2) & (samples <= 0).any(axis=2)
        is_cut = np.asarray(changes_sign.any(axis=0))
        cosines = np.ones((count, dimension))
        cosines[is_cut] = _least_cosines(
            samples[:, is_cut].reshape(len(samples), int(is_cut.sum()), *[_SAMPLES] * dimension)
        )
        bending = _distance_from_linear(samples, rule.points.positions.reshape(count, len(lattice), -1))
        may_dip = ~changes_sign & (np.abs(samples).min(axis=2) < bending)
        unseen = (may_dip * bending / (np.ptp(samples, axis=2) + _TINY)).max(axis=0)
        return Cuts(is_cut, cosines.argsort(axis=1), cosines.max(axis=1) >= _TRANSVERSE, unseen)

    def rule(self, boxes: Boxes, cuts: Cuts, count: int) -> CubeRule:
        """A rule over the boxes, or over the zero set in them, with `count` Gauss points between each pair of roots.

        A zero set that is no graph is sought along every axis in turn.

        `cuts` is what `examine` found for these boxes. The weights measure the unit cube, not yet the element.
        """
        dimension = boxes.lower.shape[1]
        if not self.on_level:
            return self._split_rule(boxes, cuts.axes, count, dimension)
        rules = []
        for turn in range(dimension):
            chosen = np.flatnonzero(cuts.is_cut & (~cuts.is_graph | (turn == 0)))
            axes = np.roll(cuts.axes[chosen], turn, axis=1)
            lines = self._split_rule(boxes[chosen], axes, count, dimension - 1)
            lines_of_all = lines._replace(boxes=chosen[lines.boxes])
            rules.append(self._on_level(boxes, cuts, lines_of_all, axes[lines.boxes, -1]))
        return CubeRule(*map(np.concatenate, zip(*rules)))

    def _split_rule(self, boxes: Boxes, axes: Indices, count: int, turns: int) -> CubeRule:
        """A product of Gauss rules along the first `turns` of each box's `axes`, each split at the levels' roots.

        The other coordinates stay at the box's lower corner, so that each point starts a line along the next axis.
        """
        nodes, shares = gauss(count)
        rule = CubeRule(np.arange(len(boxes)), boxes.lower, np.ones(len(boxes)))
        for turn in range(turns):
            axis = axes[rule.boxes, turn]
            line, left, right = self._intervals(boxes[rule.boxes], rule.points, axis, axes[rule.boxes, turn + 1 :])
            half = (right - left)[:, None] / 2
            line = np.repeat(line, count)
            points = _moved(rule.points[line], axis[line], (left[:, None] + half * (nodes + 1)).ravel())
            rule = CubeRule(rule.boxes[line], points, rule.weights[line] * (half * shares).ravel())
        return rule

    def _intervals(self, boxes: Boxes, starts: Floats, axis: Indices, later: Indices) -> tuple[Indices, Floats, Floats]:
        """Splits each box's extent along its `axis` at the levels' roots. Returns each interval's box and two ends.

        The roots are sought on the box's edges in the `later` axes, which are still to be integrated. `starts`, as
        (boxes, axes), fixes the coordinates along the earlier ones.
        """
        each = np.arange(len(boxes))
        owners = np.tile(each, 2)
        places = np.concatenate([boxes.lower[each, axis], boxes.upper[each, axis]])
        if self.levels:
            edges = []
            for corner in product((_INSET, 1 - _INSET), repeat=later.shape[1]):
                edge = starts
                for other, share in zip(later.T, corner):
                    edge = _moved(edge, other, boxes.lower[each, other] + share * boxes.widths[each, other])
                edges.append(edge)
            box = np.tile(each, len(edges))
            line, roots = self._roots(self.levels, boxes[box], np.concatenate(edges), axis[box])
            owners = np.concatenate([owners, box[line]])
            places = np.concatenate([places, roots])
        order = np.lexsort((places, owners))
        owners = owners[order]
        places = places[order]
        is_interval = (owners[1:] == owners[:-1]) & (np.diff(places) > _ROOT_TOLERANCE)
        return owners[1:][is_interval], places[:-1][is_interval], places[1:][is_interval]

    def _on_level(self, boxes: Boxes, cuts: Cuts, lines: CubeRule, axis: Indices) -> CubeRule:
        """A rule for the delta of the first level, from its roots on the `lines`, each of which runs along its `axis`.

        A line's weight is divided by the level's slope along it. Where the zero set is no graph, all axes are used, and
        each is weighted by its fraction of the squared gradient.
        """

        def first(rule: CellRule) -> Floats:
            assert self.levels
            return self.levels(rule)[:1]

        line, roots = self._roots(first, boxes[lines.boxes], lines.points, axis)
        box = lines.boxes[line]
        points = _moved(lines.points[line], axis[line], roots)

        def slope(step: Floats) -> Floats:
            ahead, behind = (first(self.elements.at(boxes.owner[box], points + sign * step))[0] for sign in (1, -1))
            return (ahead - behind) / (2 * _DIFFERENCE_STEP)

        slopes = np.array([slope(step) for step in _DIFFERENCE_STEP * np.eye(points.shape[1])])
        own = np.abs(slopes[axis[line], np.arange(len(line))])
        squared = np.where(cuts.is_graph[box], own**2, np.square(slopes).sum(axis=0))
        return CubeRule(box, points, lines.weights[line] * own / (squared + _TINY))

    def _roots(self, levels: Levels, boxes: Boxes, starts: Floats, axis: Indices) -> tuple[Indices, Floats]:
        """Finds where any level changes sign on the line through each of `starts`, along its `axis` and within its box.

        Returns the index of each root's line, and its coordinate along that axis.
        """
        from scipy.optimize.elementwise import find_root

        def along(lines: Indices, places: Floats) -> Floats:
            """The levels at these coordinates on these lines, as (levels, points)."""
            points = _moved(starts[lines], axis[lines], places)
            return np.nan_to_num(levels(self.elements.at(boxes.owner[lines], points)))

        def one_level(places: Floats, lines: Floats, rows: Floats) -> Floats:
            """At each point, the value of the level numbered `rows`, whose root is sought there."""
            return along(lines.astype(np.intp), places)[rows.astype(np.intp), np.arange(len(lines))]

        lower, widths = (np.take_along_axis(part, axis[:, None], 1) for part in (boxes.lower, boxes.widths))
        places = lower + widths * np.linspace(_INSET, 1 - _INSET, _SAMPLES)
        samples = along(np.repeat(np.arange(len(places)), _SAMPLES), places.ravel())
        signs = samples.reshape(len(samples), *places.shape) > 0
        rows, lines, steps = np.nonzero(signs[..., 1:] != signs[..., :-1])
        if not lines.size:
            return lines, np.empty(0)
        bracket = (places[lines, steps], places[lines, steps + 1])
        found = find_root(one_level, bracket, args=(lines, rows), tolerances={"xatol": _ROOT_TOLERANCE})
        return lines, np.where(np.isnan(found.x), bracket[0], found.x)


def _least_cosines(samples: Floats) -> Floats:
    """For each box and axis, the least cosine between that axis and the gradient of a level, next to its zero set.

    `samples` is indexed by level, by box, and then by position along each axis.
    """
    axes = tuple(range(2, samples.ndim))
    corners = sliding_window_view(samples, (2,) * len(axes), axes)
    within = tuple(range(samples.ndim, corners.ndim))
    is_cut = (corners > 0).any(axis=within) & (corners <= 0).any(axis=within)
    slopes = np.abs([np.diff(corners, axis=axis).sum(axis=within) for axis in within])
    cosines = np.where(is_cut, slopes / (np.linalg.norm(slopes, axis=0) + _TINY), 1.0)
    return cosines.min(axis=(1, *range(3, cosines.ndim))).T


def _moved(points: Floats, axis: Indices, places: Floats) -> Floats:
    """Each point moved along its axis to its place."""
    return np.where(np.arange(points.shape[1]) == axis[:, None], places[:, None], points)


def _distance_from_linear(samples: Floats, positions: Floats) -> Floats:
    """The largest misfit of a linear function of position to `samples[level, box, point]`, for each level and box.

    `positions` is (boxes, points, coordinates).
    """
    centred = positions - positions.mean(axis=1, keepdims=True)
    deviations = np.moveaxis(samples - samples.mean(axis=2, keepdims=True), 0, 2)
    directions = np.linalg.qr(centred)[0]
    return np.abs(deviations - directions @ (directions.swapaxes(1, 2) @ deviations)).max(axis=1).T
