"""A field of finite volumes: linear between the cells' centres, and in time between the values that each has kept.

The nodes along an axis are the centres and the two ends. Each node has its own times, a subset of `times`, since a
front changes only the cells that it passes. A key numbers a kept value: its node times the count of times, plus its
time.
"""

from collections.abc import Sequence
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pdsl.fields.base import Field, Floats, Record
from pdsl.numerics.cores import map_on_cores

_TIME = "t"
_CHUNK = 16_000  # points at once, so that the temporary arrays stay in the cache
_MOST_TIMES = 512  # breaks: readings sample each interval several times, and so still meet every step or two
_ROUGH_INTERVALS = 3  # beside a rough side. The error of their slopes falls about thirty times from each to the next.
_REACH_IN_TIME = 0.01  # of the span, over which a second derivative in time is differenced


class VolumeField(Field):
    """`nodes` has an array for each coordinate, which for time holds all that any node has kept.

    With `has_rough_sides`, the scheme is of the first order beside the sides. The slopes there are then wrong however
    fine the grid is, so those a few cells further in stand in for them.
    """

    kind = "volumes"

    def __init__(
        self,
        coordinates: Sequence[str],
        nodes: Sequence[Floats],
        keys: NDArray[np.int64],
        values: Floats,
        has_rough_sides: bool,
    ) -> None:
        self.coordinates = tuple(coordinates)
        self.nodes = tuple(nodes)
        self.keys = keys
        self.values = values
        self.has_rough_sides = has_rough_sides
        self._time = self.coordinates.index(_TIME)

    def at(self, points: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """A derivative at scattered points. Those beyond the first along a coordinate are difference quotients."""
        repeated = next((name for name in derivative if derivative.count(name) > 1), None)
        if repeated is not None:
            return self._differenced(points, derivative, repeated)
        result = np.empty(len(points[0]))

        def fill(start: int) -> None:
            part = slice(start, start + _CHUNK)
            result[part] = self._interpolated([np.asarray(own[part], float) for own in points], derivative)

        map_on_cores(fill, range(0, len(result), _CHUNK))
        return result

    def on_grid(self, axes: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """Values on a tensor product. Each node's history is looked up once for all the points beside it."""
        if len(set(derivative)) < len(derivative) or not all(map(len, axes)):
            return super().on_grid(axes, derivative)
        space = [axis for axis in range(len(axes)) if axis != self._time]
        located = [self._located(axis, np.asarray(axes[axis], float), derivative) for axis in space]
        used = [np.union1d(index, index + 1) for index, _ in located]
        nodes = np.ravel_multi_index(np.ix_(*used), [len(self.nodes[axis]) for axis in space])
        values = self._in_time(nodes[..., None], np.asarray(axes[self._time], float), _TIME in derivative)
        for position, ((index, weights), own) in enumerate(zip(located, used)):
            shape = [-1 if other == position else 1 for other in range(values.ndim)]
            lower, upper = (values.take(own.searchsorted(index) + step, position) for step in (0, 1))
            values = (weights[0] + weights[1]).reshape(shape) * lower + weights[1].reshape(shape) * (upper - lower)
        return np.moveaxis(values, -1, self._time)

    def _located(
        self, axis: int, places: Floats, derivative: tuple[str, ...]
    ) -> tuple[NDArray[np.intp], tuple[Floats, Floats]]:
        """The node before each place along an axis, and the weights of that node and the next."""
        nodes = self.nodes[axis]
        index = nodes[1:-1].searchsorted(places, side="right")
        if self.coordinates[axis] in derivative:
            index = index.clip(*self._sloped(axis))
            inverse = 1 / (nodes[index + 1] - nodes[index])
            return index, (-inverse, inverse)
        share = (places - nodes[index]) * (1 / (nodes[index + 1] - nodes[index]))
        return index, (1 - share, share)

    def _sloped(self, axis: int) -> tuple[int, int]:
        """The first and the last interval of an axis whose slopes mean something."""
        last = len(self.nodes[axis]) - 2
        skipped = min(_ROUGH_INTERVALS, last // 3) if self.has_rough_sides and axis != self._time else 0
        return skipped, last - skipped

    def _interpolated(self, points: Sequence[Floats], derivative: tuple[str, ...]) -> Floats:
        """A derivative of at most the first order along each coordinate."""
        space = [axis for axis in range(len(points)) if axis != self._time]
        located = [self._located(axis, points[axis], derivative) for axis in space]
        shape = [len(self.nodes[axis]) for axis in space]
        corners = np.array(list(product((0, 1), repeat=len(space))))
        first = np.ravel_multi_index(tuple(index for index, _ in located), shape)
        nodes = first + np.ravel_multi_index(tuple(corners.T), shape)[:, None]
        values = self._in_time(nodes, points[self._time], _TIME in derivative).reshape(*[2] * len(space), -1)
        for _, weights in located:  # in this form, a constant is returned exactly
            values = (weights[0] + weights[1]) * values[0] + weights[1] * (values[1] - values[0])
        return values

    def _in_time(self, nodes: NDArray[np.intp], times: Floats, is_rate: bool) -> Floats:
        """The histories of nodes, or their rates, at times that broadcast against them."""
        known = self.nodes[self._time]
        starts = nodes * len(known)
        after = self.keys.searchsorted(starts + known[1:-1].searchsorted(times, side="right"), side="right")
        begins, ends = known[self.keys[after - 1] - starts], known[self.keys[after] - starts]
        change = self.values[after] - self.values[after - 1]
        return (
            change / (ends - begins)
            if is_rate
            else self.values[after - 1] + change * ((times - begins) / (ends - begins))
        )

    def _differenced(self, points: Sequence[Floats], derivative: tuple[str, ...], name: str) -> Floats:
        """A derivative as the difference quotient of a lower one, between the intervals on either side."""
        axis = self.coordinates.index(name)
        nodes = self.nodes[axis]
        reach = _REACH_IN_TIME * np.ptp(nodes) if name == _TIME else 0.0
        middles = (nodes[1:] + nodes[:-1]) / 2
        ends = self._sloped(axis)
        lower, upper = (
            middles[np.clip(nodes[1:-1].searchsorted(points[axis] + sign * reach).clip(*ends) + sign, *ends)]
            for sign in (-1, 1)
        )
        fewer = list(derivative)
        fewer.remove(name)
        slopes = [self.at([*points[:axis], place, *points[axis + 1 :]], tuple(fewer)) for place in (lower, upper)]
        return (slopes[1] - slopes[0]) / (upper - lower)

    def breaks(self, coordinate: str) -> Floats:
        """The nodes, between which the field is linear. Of many times, only every few are given."""
        if coordinate not in self.coordinates:
            return np.empty(0)
        nodes = self.nodes[self.coordinates.index(coordinate)]
        return np.union1d(nodes[:: len(nodes) // _MOST_TIMES + 1], nodes[-1]) if coordinate == _TIME else nodes

    def saved(self) -> Record:
        """The field as plain data. The keys are far below 2^53, so floats hold them exactly."""
        nodes = {f"nodes{axis}": own for axis, own in enumerate(self.nodes)}
        arrays = {"keys": self.keys.astype(float), "values": self.values, **nodes}
        return Record(self.kind, {"coordinates": list(self.coordinates), "rough_sides": self.has_rough_sides}, arrays)

    @classmethod
    def restored(cls, record: Record) -> Self:
        """The field that `saved` gave this record of."""
        coordinates = record.settings["coordinates"]
        nodes = [record.arrays[f"nodes{axis}"] for axis in range(len(coordinates))]
        keys = record.arrays["keys"].astype(np.int64)
        return cls(coordinates, nodes, keys, record.arrays["values"], record.settings.get("rough_sides", False))
