"""Adaptive quadrature over cells or facets, of integrands that may jump where some level functions change sign.

Each cell or facet is the image of a unit cube, and the boxes within these cubes on which two Gauss rules disagree most
are halved, as in globally adaptive cubature (J. Berntsen, T. O. Espelid and A. Genz, ACM Trans. Math. Softw. 17, 1991).

An element is a cell or a facet. A level is a function of position whose zero set is where the integrand may jump. A box
lies in the unit cube of the element that is its `owner`, and is cut if a level changes sign in it. `CutBoxes` finds
those, and makes rules that follow the zero sets. A `CellRule` holds points of the mesh and their weights.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pdsl.numerics.bisection import Boxes
from pdsl.numerics.mesh.cut_boxes import CutBoxes, Cuts, Levels
from pdsl.numerics.mesh.quadrature import CellRule, Elements
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats

Integrand = Callable[[CellRule], Floats]  # a value for each of the rule's points

_ACCURACY = 1e-8  # of the integral of the absolute value: finite elements seldom do better
_POINTS_AT_ONCE = 200_000
_KEPT_POINTS = 1_000_000  # of rules that are worth their memory, since each instant asks for them again
_NODES = {0: 2, 1: 8, 2: 6, 3: 4}  # along each axis of a box, by its dimension; the second rule has one fewer
_SAFETY = 4  # on the difference of two rules in a box, which may hold a kink where two levels cross
_DEEPEST = 30  # halvings, after which a box is a billionth of its cell
_SPLIT_SHARE = 0.01  # of the largest error: boxes with less can wait for a later round
_COST_OF_A_CUT = 4  # times that of a whole box, for the further intervals and the search for roots
_COST_OF_A_ROUND = 10_000  # points that take as long as a round's calls do


class IntegralEstimate(NamedTuple):
    value: float
    error: float


class _Parts(NamedTuple):
    """The integral and its error estimate, with an entry for each box."""

    values: Floats
    errors: Floats
    sizes: Floats  # the integral of the absolute value
    unseen: Floats  # the share that may lie across a level, though no sample does


class AdaptiveIntegrator:
    """Integrates over some cells or facets, starting from rules that are exact for `degree`."""

    def __init__(self, elements: Elements, degree: int) -> None:
        self._elements = elements
        self._degree = degree
        self._kept: dict[tuple[int, int], CellRule] = {}

    def integrate(self, integrand: Integrand, levels: Levels | None, on_level: bool, budget: int) -> IntegralEstimate:
        """The integral over all the elements, and an estimate of its error.

        With `on_level`, the integrand is multiplied by Dirac's delta of the first level.

        `budget` is about how many points may be spent on refinement. The error includes that of curved cells' shapes.

        `levels` gives the level functions' values at a rule's points, and is None for an integrand without jumps.
        """
        if not len(self._elements):
            return IntegralEstimate(0.0, 0.0)
        dimension = self._elements.dimension
        cutter = CutBoxes(self._elements, levels if dimension else None, on_level)
        count = len(self._elements)
        boxes = Boxes(np.zeros((count, dimension)), np.ones((count, dimension)), np.arange(count))
        parts = self._first_estimate(integrand, cutter, boxes)
        # The points that it takes to refine one box: two rules on each of its 2^dimension parts.
        cost = 2 * (2 * _NODES[dimension]) ** dimension * (_COST_OF_A_CUT if levels else 1)
        while budget >= cost and (worst := self._worst(boxes, parts)[: budget // cost]).size:
            budget -= cost * len(worst) + _COST_OF_A_ROUND
            halves = boxes[worst].cut(np.ones((len(worst), dimension), bool))
            refined = self._on_boxes(integrand, cutter, halves, cutter.examine(halves))
            others = np.setdiff1d(np.arange(len(boxes)), worst)
            boxes = Boxes.joined([boxes[others], halves])
            parts = _Parts(*(np.concatenate([old[others], new]) for old, new in zip(parts, refined)))
        of_shape = parts.sizes @ self._elements.mesh.shape_errors[self._elements.cells[boxes.owner]]
        return IntegralEstimate(float(parts.values.sum()), float(self._errors(boxes, parts).sum() + of_shape))

    def _first_estimate(self, integrand: Integrand, cutter: CutBoxes, boxes: Boxes) -> _Parts:
        """The integral over each element: by the ordinary rules, or by a cut box's where a level changes sign.

        `boxes` are the elements' whole unit cubes. An uncut element adds nothing to an integral over a zero set.
        """
        parts = _Parts(*np.zeros((4, len(boxes)))) if cutter.on_level else self._on_whole_elements(integrand)
        cuts = cutter.examine(boxes)
        for whole, cut in zip(parts, self._on_boxes(integrand, cutter, boxes[cuts.is_cut], cuts.of(cuts.is_cut))):
            whole[cuts.is_cut] = cut
        return parts._replace(unseen=cuts.unseen)

    def _errors(self, boxes: Boxes, parts: _Parts) -> Floats:
        """Each box's error: that of its rules, plus an allowance for what may lie across a level between the samples.

        That part is taken to hold the largest mean of |integrand| of any box, or a tiny one if all are zero.
        """
        measures = self._measures[boxes.owner] * boxes.widths.prod(axis=1)
        density = max((parts.sizes / measures).max(), np.sqrt(np.finfo(float).tiny))
        return parts.errors + parts.unseen * measures * density

    def _worst(self, boxes: Boxes, parts: _Parts) -> Indices:
        """The boxes to halve next, worst first. There are none once the integral is accurate, or is not finite."""
        errors = self._errors(boxes, parts)
        errors[boxes.widths.prod(axis=1) <= 0.5 ** (_DEEPEST * self._elements.dimension)] = 0.0
        if not errors.sum() > _ACCURACY * parts.sizes.sum():
            return np.empty(0, np.intp)
        return np.argsort(-errors)[: np.count_nonzero(errors >= _SPLIT_SHARE * errors.max())]

    @cached_property
    def _measures(self) -> Floats:
        """The volume or area of each element."""
        rule = self._elements.rule(0)
        return np.asarray(np.bincount(self._elements.owners(rule), rule.weights, len(self._elements)), float)

    def _on_whole_elements(self, integrand: Integrand) -> _Parts:
        """The integral over each element, with the difference between rules of two degrees as its error.

        All elements share these rules' reference points, which makes them many times quicker than those of boxes.
        """
        count = len(self._elements)
        rough, values, sizes = np.zeros((3, count))
        for rule in self._rules(self._degree):
            rough += np.bincount(self._elements.owners(rule), integrand(rule) * rule.weights, count)
        for rule in self._rules(self._degree + 2):
            terms = integrand(rule) * rule.weights
            owners = self._elements.owners(rule)
            values += np.bincount(owners, terms, count)
            sizes += np.bincount(owners, np.abs(terms), count)
        return _Parts(values, np.abs(values - rough), sizes, np.zeros(count))

    def _rules(self, degree: int) -> Iterator[CellRule]:
        """Yields the rule of this degree for one chunk of the elements after another. Small rules are cached."""
        per_element = (degree // 2 + 1) ** self._elements.dimension
        step = _POINTS_AT_ONCE // per_element + 1
        for start in range(0, len(self._elements), step):
            rule = self._kept.get((degree, start)) or self._elements[start : start + step].rule(degree)
            if per_element * len(self._elements) <= _KEPT_POINTS:
                self._kept[degree, start] = rule
            yield rule

    def _on_boxes(self, integrand: Integrand, cutter: CutBoxes, boxes: Boxes, cuts: Cuts) -> _Parts:
        """The integral over each box by Gauss rules that follow the levels, with an error from a coarser rule.

        `cuts` is what `cutter.examine` found in the boxes, such as the order in which to integrate along the axes.
        """
        count = _NODES[self._elements.dimension]
        rough, values, sizes = np.zeros((3, len(boxes)))
        step = _POINTS_AT_ONCE // (2 * count) ** self._elements.dimension
        for start in range(0, len(boxes), step):
            chunk = slice(start, start + step)
            own = boxes[chunk]
            for nodes, totals in ((count - 1, rough), (count, values)):
                cube = cutter.rule(own, cuts.of(chunk), nodes)
                rule = self._elements.at(own.owner[cube.boxes], cube.points, cube.weights)
                terms = integrand(rule) * rule.weights
                totals[chunk] = np.bincount(cube.boxes, terms, len(own))
                sizes[chunk] = np.bincount(cube.boxes, np.abs(terms), len(own))
        return _Parts(values, _SAFETY * np.abs(values - rough), sizes, cuts.unseen)
