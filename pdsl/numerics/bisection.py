"""Adaptive bisection of boxes, which are cut until the caller's question is settled on each.

This is the branching of interval branch and bound (Moore, Kearfott and Cloud, Introduction to Interval Analysis,
chapter 11). The caller does the bounding. What is not settled is handed back, never dropped.

A generation is all the boxes that have been cut equally often, and is examined at once. An enclosure is an `Interval`
that bounds an expression on each box. Its slopes bound the derivatives, times half the box's widths, and are valid
where it is `regular`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pdsl.numerics.groups import enumerated
from pdsl.numerics.intervals import Interval, variables

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

MOST_BOXES = 1_000_000  # examined in all: a second or two
_CHUNK = 20_000  # boxes examined at once, which bounds the memory of their enclosures
_TIGHTNESS = 0.005  # of a function's range: how far a bound on it may lie beyond a value that was met
_EXTREME_BOXES = 4000  # a few milliseconds, after which the enclosures stand for the extremes
NARROWEST = 64  # spacings of floating-point numbers: the ends of a narrower box are too uncertain to cut it

_WATCH: ContextVar[Callable[[], None]] = ContextVar("watch", default=lambda: None)


@contextmanager
def watched_by(watch: Callable[[], None]) -> Iterator[None]:
    """Meanwhile every bisection calls `watch` as it goes, which may end it by raising, as past a deadline."""
    token = _WATCH.set(watch)
    try:
        yield
    finally:
        _WATCH.reset(token)


def current_watch() -> Callable[[], None]:
    """The callback that `watched_by` has set, so that other long computations can also be stopped by it."""
    return _WATCH.get()


@dataclass(frozen=True)
class Boxes:
    """A list of axis-aligned boxes, whose corners `lower` and `upper` are (boxes, axes).

    A box's `owner` is a number that its parts inherit, by which they can be traced back to it.
    """

    lower: Floats
    upper: Floats
    owner: NDArray[np.intp]

    @staticmethod
    def of(lower: ArrayLike, upper: ArrayLike) -> Boxes:
        """Boxes that are numbered in order. Flat arrays are the corners of one box."""
        lower, upper = np.atleast_2d(np.asarray(lower, float)), np.atleast_2d(np.asarray(upper, float))
        return Boxes(lower, upper, np.arange(len(lower)))

    @staticmethod
    def between(edges: Sequence[ArrayLike]) -> Boxes:
        """The cells of a tensor-product grid, given its edges along each axis."""
        lines = [np.asarray(part, float) for part in edges]
        cells = np.indices([len(line) - 1 for line in lines]).reshape(len(lines), -1)
        lower = np.array([line[cell] for line, cell in zip(lines, cells)])
        upper = np.array([line[cell + 1] for line, cell in zip(lines, cells)])
        return Boxes.of(lower.T, upper.T)

    @staticmethod
    def joined(parts: Sequence[Boxes]) -> Boxes:
        """All the boxes of the parts, in order and with their owners."""
        if len(parts) == 1:
            return parts[0]
        return Boxes(*(np.concatenate([getattr(part, key) for part in parts]) for key in ("lower", "upper", "owner")))

    def __len__(self) -> int:
        return len(self.lower)

    def __getitem__(self, chosen: Any) -> Boxes:
        return Boxes(self.lower[chosen], self.upper[chosen], self.owner[chosen])

    @property
    def widths(self) -> Floats:
        return self.upper - self.lower

    @property
    def middles(self) -> Floats:
        return self.lower + self.widths / 2

    def variables(self) -> list[Interval]:
        """The coordinates, as intervals with slopes.

        There is one for each axis. An expression that is evaluated on them gives its enclosure on every box.
        """
        return variables(self.lower, self.upper)

    def cut(self, axes: Flags, parts: int = 2) -> Boxes:
        """Splits each box into `parts` equal pieces along every axis that its row of `axes`, (boxes, axes), marks."""
        boxes = self
        for axis in np.flatnonzero(axes.any(axis=0)):
            counts = np.where(axes[:, axis], parts, 1)
            parent, index = enumerated(counts)
            boxes, axes = boxes[parent], axes[parent]
            start = boxes.lower[:, axis].copy()
            step = boxes.widths[:, axis] / parts
            is_last = index == counts[parent] - 1
            boxes.lower[:, axis] = start + index * step
            boxes.upper[:, axis] = np.where(is_last, boxes.upper[:, axis], start + (index + 1) * step)
        return boxes


@dataclass(frozen=True)
class Leaves:
    """The boxes that a bisection ends with. Together they cover those that it was given."""

    settled: Boxes
    narrowest: Boxes  # not settled, and too narrow to cut: they hold a jump, a pole or a touching point
    abandoned: Boxes  # not settled when the limit was reached


def bisect(
    boxes: Boxes,
    examine: Callable[[Boxes], Flags],
    *,
    smallest: ArrayLike | None = None,
    parts: int = 2,
    most: int = MOST_BOXES,
) -> Leaves:
    """Cuts boxes until `examine` asks for no more cuts, or `most` boxes have been examined in all.

    `examine` marks the axes along which to cut, as (boxes, axes), or as (boxes,) for all axes. It keeps for itself
    whatever else it learns. No box is cut that is `smallest` wide, by default where rounding sets in. More `parts`
    to a cut reach a point in fewer generations.
    """
    if smallest is None:
        reach = np.maximum(np.abs(boxes.lower), np.abs(boxes.upper)).max(axis=0, initial=0.0)
        smallest = NARROWEST * np.spacing(reach)
    settled = [boxes[:0]]
    narrowest = [boxes[:0]]

    def wanted_cuts(chunk: Boxes) -> Flags:
        _WATCH.get()()
        with np.errstate(all="ignore"):
            return np.reshape(examine(chunk), (len(chunk), -1))

    while 0 < len(boxes) <= most:
        most -= len(boxes)
        wanted = np.concatenate([wanted_cuts(boxes[start : start + _CHUNK]) for start in range(0, len(boxes), _CHUNK)])
        if not wanted.any():
            return Leaves(Boxes.joined([*settled, boxes]), Boxes.joined(narrowest), boxes[:0])
        possible = wanted & (boxes.widths > np.asarray(smallest))
        is_wanted, is_possible = wanted.any(axis=1), possible.any(axis=1)
        settled.append(boxes[~is_wanted])
        narrowest.append(boxes[is_wanted & ~is_possible])
        boxes, possible = boxes[is_possible], possible[is_possible]
        if np.sum(float(parts) ** possible.sum(axis=1)) > most:
            break
        boxes = boxes.cut(possible, parts)
    return Leaves(Boxes.joined(settled), Boxes.joined(narrowest), boxes)


@dataclass(frozen=True)
class Extremes:
    """A function's least and greatest value, from outside and from inside. They are NaN if it has no finite value."""

    bounds: tuple[float, float]
    met: tuple[float, float]


def extremes(boxes: Boxes, survey: Callable[[Boxes], tuple[Interval, ArrayLike]], met: ArrayLike = ()) -> Extremes:
    """Brackets a function's extremes over the boxes, by the Moore-Skelboe algorithm.

    `survey` returns its enclosure on each of some boxes, and values that it takes in them. `met` are further values.
    A pole has no finite enclosure, and counts by the values that were met beside it.
    """
    least, most = _finite_hull(met)
    whole = np.ptp(np.concatenate([boxes.lower, boxes.upper]), axis=0) if len(boxes) else 1.0
    enclosures: list[Floats] = []  # the bounds of the boxes that are cut no further

    def examine(chunk: Boxes) -> Flags:
        """As (boxes, axes): where to cut the boxes whose enclosure reaches well beyond the values that were met."""
        nonlocal least, most
        bounds, values = survey(chunk)
        least, most = _finite_hull([least, most], values)
        slack = _TIGHTNESS * (most - least) + NARROWEST * np.spacing(max(abs(least), abs(most)))
        lower, upper = (np.broadcast_to(end, len(chunk)) for end in (bounds.lower, bounds.upper))
        beyond = (lower < least - slack) | (upper > most + slack)
        enclosures.extend([lower[~beyond], upper[~beyond]])
        return beyond if bounds.slopes is None else beyond[:, None] & steepest_axes(bounds, chunk, whole)

    leaves = bisect(boxes, examine, most=_EXTREME_BOXES + len(boxes))
    if len(unsettled := Boxes.joined([leaves.narrowest, leaves.abandoned])):
        with np.errstate(all="ignore"):
            bounds, _ = survey(unsettled)
        enclosures += [np.ravel(bounds.lower), np.ravel(bounds.upper)]
    lower, upper = _finite_hull([least, most], *enclosures)
    # An enclosure is rounded outward, which would push a bound such as 0 across a singularity.
    rounding = NARROWEST * np.spacing(max(abs(least), abs(most)))
    lower = least if least - lower < rounding else lower
    upper = most if upper - most < rounding else upper
    return Extremes((lower, upper), (least, most))


def _finite_hull(*arrays: ArrayLike) -> tuple[float, float]:
    """The least and the greatest of all the finite numbers in the arrays, or NaN twice."""
    values = np.concatenate([np.ravel(array) for array in arrays])
    values = values[np.isfinite(values)]
    return (float(values.min()), float(values.max())) if len(values) else (np.nan, np.nan)


def steepest_axes(bounds: Interval, boxes: Boxes, whole: ArrayLike) -> Flags:
    """Marks, as (boxes, axes), the axes along which a cut would narrow the enclosure `bounds` most.

    These are the axes whose slope is at least half the largest. Where the slopes are invalid or all zero, the box's
    widths are compared instead, as fractions of the widths `whole` of the region that is searched.
    """
    assert bounds.slopes is not None
    change = np.broadcast_to(bounds.slopes.magnitude.T, boxes.lower.shape)
    telling = np.broadcast_to(bounds.regular, len(boxes)) & (change.max(axis=1) > 0)
    weight = np.where(telling[:, None], change, boxes.widths / np.asarray(whole))
    return np.asarray(weight >= weight.max(axis=1, keepdims=True) / 2)
