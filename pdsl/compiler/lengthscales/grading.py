"""Small parts of the boundary, such as a well in an aquifer, and the local length scale that they set.

Near one, fields vary over the distance from it, so points are spread as in a geometric mesh: see Schwab, p- and
hp-Finite Element Methods (Oxford, 1998).

A part is a connected piece of the surface of a region, which is a shape cut from the domain's box. It is small along a
coordinate if it spans less than `SMALL` of that box. A place's `cover` is a set of boxes that hold it, and `scatter`
draws points on it, each with the number of its box as its `cell`.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pdsl.compiler.domain import DomainSubset, domain_of
from pdsl.compiler.levelsets import Indices
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.groups import enumerated

SMALL = 0.04  # of the domain: points spread over all of it resolve a part that is wider
_CORE = 0.1  # of the domain: a small part sets the length scale within this distance
_RATIO = 2.0  # between the sizes of nested boxes
_FLATTEST = 0.1  # of its width: the thickness that a flat part is given
_LEAST_POINTS = 1000  # of a surface, whose hull they then give to a percent,
_POINTS_PER_BOX = 8  # and so many in each box that covers it, so that the least part has some
_SLACK = 1.001  # so that rounding does not part two boxes that touch


@dataclass(frozen=True)
class Grading:
    """The boxes around the small parts of the boundary. `middles` and `halves` (half sides) are (parts, coordinates).

    Along a coordinate in which a part is not small, its box fills the domain.
    """

    middles: Floats
    halves: Floats
    lengths: Floats  # of the domain

    def __len__(self) -> int:
        return len(self.middles)

    @property
    def parts(self) -> Floats:
        """The lower and upper ends of each part's box, as (parts, coordinates, 2)."""
        return np.stack([self.middles - self.halves, self.middles + self.halves], 2)

    def stretch(self, points: Floats) -> Floats:
        """How many times faster than elsewhere a field may vary at each point, along each coordinate.

        Near a small part the length scale is the distance from it, as in a geometric mesh.

        Both `points` and the result are (points, coordinates).
        """
        stretch = np.ones(points.shape)
        for middle, half in zip(self.middles, self.halves):
            small = 2 * half < SMALL * self.lengths
            distance = np.linalg.norm(((points - middle) / half)[:, small], axis=1, keepdims=True).clip(1.0)
            stretch = np.maximum(stretch, small * _CORE * self.lengths / (distance * half))
        return stretch

    def nested(self) -> tuple[Floats, Floats]:
        """The lower and upper corners, each as (boxes, coordinates), of ever larger boxes around each part.

        They grow by `_RATIO`, out to where the part no longer sets the length scale.
        """
        counts = np.log(_CORE * (self.lengths / self.halves).max(1, initial=1.0)) / np.log(_RATIO) + 1
        part, rank = enumerated(counts.astype(np.intp))
        reach = self.halves[part] * _RATIO ** (rank[:, None] + 0.5)
        return self.middles[part] - reach, self.middles[part] + reach


@lru_cache(maxsize=32)
def grading_of(statement: Statement) -> Grading:
    """The connected parts of the regions' surfaces that are small along two coordinates or more.

    What is thin along only one, such as a slit, has no field of its own that fades with the distance.
    """
    bounds = np.array(list(statement.domain.values()), dtype=np.float64)
    lengths = np.ptp(bounds, axis=1)
    hulls = [np.empty((0, *bounds.shape))]
    hulls += [_hulls(domain_of(statement).boundary(name), lengths) for name in statement.regions]
    hull = np.concatenate(hulls)
    small = (np.ptp(hull, axis=2) < SMALL * lengths) & np.isin(statement.coordinates, statement.space)
    hull = np.where(small[..., None], hull, bounds)[small.sum(1) >= 2]
    halves = np.ptp(hull, axis=2) / 2
    thickest = np.max(halves / lengths, 1, where=2 * halves < SMALL * lengths, initial=0.0, keepdims=True)
    return Grading(hull.mean(2), np.maximum(halves, _FLATTEST * thickest * lengths), lengths)


def _hulls(place: DomainSubset, lengths: Floats) -> Floats:
    """The least box around each connected part, as (parts, coordinates, ends).

    `place` is a region's surface, and `lengths` are the domain's sides. With `graded=1.0`, each box of the cover gets
    equally many points, however little of the surface it holds.
    """
    lower, upper, _ = place.cover()
    if not len(lower):
        return np.empty((0, len(lengths), 2))
    part = _components(lower / lengths, upper / lengths)
    rule = place.scatter(max(_LEAST_POINTS, _POINTS_PER_BOX * len(lower)), np.random.default_rng(0), graded=1.0)
    least, most = (np.full((part.max() + 1, len(lengths)), end) for end in (np.inf, -np.inf))
    np.minimum.at(least, part[rule.cell], rule.points)
    np.maximum.at(most, part[rule.cell], rule.points)
    return np.stack([least, most], 2)[(most > least).any(1)]


def _components(lower: Floats, upper: Floats) -> Indices:
    """For each box, the number of the set of touching boxes that it belongs to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    varies = np.ptp(lower, axis=0) > 0
    if not varies.any():
        return np.zeros(len(lower), dtype=np.intp)
    middles = (lower + upper)[:, varies] / 2
    halves = (upper - lower)[:, varies] / 2
    # Of two boxes that touch, the larger has the other's middle within twice its own half side.
    near = KDTree(middles).query_ball_point(middles, 2 * _SLACK * halves.max(1), p=np.inf)
    first = np.repeat(np.arange(len(near)), [*map(len, near)])
    second = np.concatenate(near).astype(np.intp)
    touch = (np.abs(middles[first] - middles[second]) <= _SLACK * (halves[first] + halves[second])).all(1)
    links = coo_array((np.ones(touch.sum()), (first[touch], second[touch])), shape=(len(near),) * 2)
    return np.asarray(connected_components(links, directed=False)[1], dtype=np.intp)
