"""The one bisection: boxes are cut until a question is settled on each, all boxes of a generation at once.

This is the branching of interval branch and bound (Moore, Kearfott and Cloud, Introduction to Interval Analysis,
chapter 11). The caller does the bounding. What is not settled is handed back, never dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pdsl.numerics.intervals import Interval, variables

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

MOST_BOXES = 1_000_000  # examined in all: a second or two
_CHUNK = 20_000  # boxes examined at once, which bounds the memory of their enclosures
_NARROWEST = 64  # spacings of floating-point numbers: the ends of a narrower box are too uncertain to cut it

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
    """What `watched_by` has set, for other long work that is given no task."""
    return _WATCH.get()


@dataclass(frozen=True)
class Boxes:
    """`lower` and `upper` are (boxes, axes). A box's `owner` is a number that its parts inherit."""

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
        """The coordinates, as intervals with slopes."""
        return variables(self.lower, self.upper)

    def cut(self, axes: Flags, parts: int = 2) -> Boxes:
        """Each box in equal parts along the axes that its row of `axes` marks."""
        boxes = self
        for axis in np.flatnonzero(axes.any(axis=0)):
            counts = np.where(axes[:, axis], parts, 1)
            parent = np.repeat(np.arange(len(boxes)), counts)
            index = np.arange(len(parent)) - (np.cumsum(counts) - counts)[parent]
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
    """Cuts boxes until `examine` is content with each.

    `examine` marks the axes along which to cut, as (boxes, axes), or as (boxes,) for all axes. It keeps for itself
    whatever else it learns. No box is cut that is `smallest` wide, by default where rounding sets in. More `parts`
    to a cut reach a point in fewer generations.
    """
    if smallest is None:
        reach = np.maximum(np.abs(boxes.lower), np.abs(boxes.upper)).max(axis=0, initial=0.0)
        smallest = _NARROWEST * np.spacing(reach)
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


def steepest_axes(bounds: Interval, boxes: Boxes, whole: ArrayLike) -> Flags:
    """The axes along which a cut narrows an enclosure most. Failing slopes, the widest against `whole`."""
    assert bounds.slopes is not None
    change = np.broadcast_to(bounds.slopes.magnitude.T, boxes.lower.shape)
    telling = np.broadcast_to(bounds.regular, len(boxes)) & (change.max(axis=1) > 0)
    weight = np.where(telling[:, None], change, boxes.widths / np.asarray(whole))
    return np.asarray(weight >= weight.max(axis=1, keepdims=True) / 2)
