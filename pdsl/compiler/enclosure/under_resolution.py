"""Under-resolution of terms that depend on the solution: is there anything between these nodes?

Between neighbouring nodes the inputs are interpolated, and every operation of the expression is enclosed there. A gap
is cleared once each enclosure stays in its room: near the values that the nodes around it show. Interval bisection
tightens the enclosures until that holds, or a point is found that lies outside. A gap that stays undecided counts as
hiding something. See Moore, Kearfott and Cloud, Introduction to Interval Analysis (SIAM, 2009).

A gap is the interval, or the box, between neighbouring nodes. An enclosure is a bound by interval arithmetic that holds
all over a box. A term's room is the range that it may take on a gap without hiding anything. Its `use` is 1 where the
enclosing `If`s select it. The leaves of an expression are its inputs and integrals, which are not looked into; the
`shaping` ones are those whose effect is checked. A bulge is how far an input lies below its chord in the middle of a
gap. `bisect` cuts boxes along the axes that `examine` flags. It returns those that are `settled`, the `narrowest`,
which are too small to cut, and those `abandoned` at its limit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosure.quotients import without_exponential_numerators
from pdsl.compiler.enclosure.subterms import denominator, is_low_degree, is_opaque, signed, subterms
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Array, Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable
from pdsl.numerics.bisection import Boxes, Flags, bisect
from pdsl.numerics.intervals import Interval

# A term may leave the range of its four nearest nodes by that range again, as a smooth crest between nodes can,
_ROOM = 1.0
# and by this share of its operands' size. A lower peak is still seen, in the operand that it comes from.
_FLOOR = 0.01
_NARROWEST = 1e-11  # of a gap: a term that is still unbounded on so little has a pole there
_VANISHED = 1e-6  # of a denominator's size on a gap: what is left of it a hair inside the end where it is zero
_BOXES_PER_GAP = 300  # enough to follow a few points of a line down to _NARROWEST
_BOXES = 20_000  # more, for all the gaps together, so that a few hard ones can be settled
_PARTS = {1: 8, 2: 4}  # into which a box is cut, by the number of axes: fewer generations save more than boxes cost


class ResolutionCheck:
    """Finds the gaps between nodes in which a term leaves the range that the nodes show.

    `inputs` are as a Kernel's. Terms without a field are left to `features.py`, unless `with_data`, and a check with
    nothing to watch is false. A pole is not reported: no finer nodes would show it.
    """

    def __init__(
        self, statement: Statement, expressions: Sequence[Expr], inputs: Sequence[Expr], with_data: bool = False
    ) -> None:
        """Chooses the terms to watch, and compiles them for values at nodes and for enclosures between those."""
        found = dict.fromkeys(subterm for expression in expressions for subterm in subterms(expression))
        opaque = [subterm.term for subterm in found if is_opaque(subterm.term)]
        leaves = list(dict.fromkeys([*inputs, *opaque]))
        solved = [leaf for leaf in leaves if not leaf.is_Symbol or JetVariable.of(leaf)]
        varying = frozenset(leaves)
        shaping = varying if with_data else frozenset(solved)
        self._watched = [
            replace(part, term=term)
            for part in found
            if part.term not in varying and (term := _what_may_hide(part.term, shaping)) is not None
        ]
        self.reads: list[Expr] = []  # the inputs that the watched terms depend on
        if not self._watched:
            return
        terms = [subterm.term for subterm in self._watched]
        uses = [subterm.use for subterm in self._watched]
        needed = set().union(*(_leaves_in(part, varying) for part in (*terms, *uses)))
        leaves = self.reads = [leaf for leaf in leaves if leaf in needed]
        self._parameters = {atom.name for part in terms + uses for atom in part.free_symbols}
        summands = [(row, part) for row, term in enumerate(terms) if term.is_Add for part in term.args]
        self._sums = np.array([row for row, _ in summands], int)  # for each summand, the number of its term
        self._at_nodes = Kernel(statement, [*leaves, *terms, *(part for _, part in summands)], inputs)
        # A pole makes its term and all that hold it unbounded. Overflow does so too, but in no denominator.
        own = [{signed(part) for s in subterms(term) if (part := denominator(s.term)) is not None} for term in terms]
        divisors = sorted(set().union(*own), key=sympy.default_sort_key)
        # The numbers of each term and each divisor at whose zeros it is infinite.
        numbers = {divisor: number for number, divisor in enumerate(divisors)}
        pairs = [(row, numbers[part]) for row, held in enumerate(own) for part in held]
        self._divides = np.array(pairs, int).reshape(-1, 2).T
        # Which divisors hold no shaping leaf, and so are known beforehand.
        self._is_given = np.array([not _leaves_in(divisor, shaping) for divisor in divisors], bool)
        tight = [without_exponential_numerators(term, varying) for term in terms]
        self._between = Kernel(statement, [*tight, *uses], leaves)
        self._divisors = Kernel(statement, divisors, leaves)
        self._leaf_count = len(leaves)

    def __bool__(self) -> bool:
        return bool(self._watched)

    def hidden(
        self,
        values: Sequence[Array],
        positions: Mapping[int, Array],
        parameters: Mapping[str, Array] | None = None,
        most_boxes: int | None = None,
    ) -> Flags:
        """Flags the gaps that hide something.

        `values` are the inputs at the nodes, as numpy arrays that broadcast, as `parameters` do. `positions` gives
        the nodes' places, in order, along each array axis to look along; other axes hold independent cases, such as
        cells or runs. The result has one entry less along those axes. With several, a gap is a box between nodes.
        `most_boxes` replaces the usual limit on the search, after which what is still in doubt is flagged.
        """
        with np.errstate(all="ignore"):
            computed = self._at_nodes(*values, parameters=parameters)
            shape = list(np.broadcast_shapes(*map(np.shape, values), *map(np.shape, computed)))
            shape = [len(positions[axis]) if axis in positions else size for axis, size in enumerate(shape)]
            stacked = np.empty((len(computed), *shape))
            for row, part in zip(stacked, computed):
                row[...] = part
            axes = [axis + 1 for axis in positions]
            inputs = stacked[: self._leaf_count]
            terms, summands = np.split(stacked[self._leaf_count :], [len(self._watched)])
            room = _room(terms, summands, self._sums, axes)
            bulges = [_bulge(inputs, axis + 1, np.asarray(places), axes) for axis, places in positions.items()]
            varied = {name: value for name, value in (parameters or {}).items() if name in self._parameters}
            reach = sum(map(np.abs, bulges))
            hulls = zip(_on_gaps(np.minimum, inputs, axes) - reach, _on_gaps(np.maximum, inputs, axes) + reach)
            bounds = self._between.enclose(
                *(Interval(*ends) for ends in hulls), parameters=_corner(varied, shape, axes)
            )
            doubtful = np.asarray(self._beyond(bounds, room.lower, room.upper).any(axis=0))
            if doubtful.any():
                gaps = _Gaps.chosen(np.nonzero(doubtful), inputs, bulges, axes, room, _corner(varied, shape, axes))
                doubtful[doubtful] = self._search(gaps, most_boxes)
        return doubtful

    def _beyond(self, bounds: Sequence[Interval], least: Floats, most: Floats) -> Flags:
        """As (terms, boxes): where each term may be in use and outside its room, from `least` to `most`.

        `bounds` has the enclosures of the terms, and then those of their uses.
        """
        terms, uses = bounds[: len(least)], bounds[len(least) :]
        rows = zip(terms, uses, least, most)
        return np.array([((t.lower < low) | (t.upper > high)) & (use.upper > 0) for t, use, low, high in rows])

    def _of_divisors(self, flags: Flags) -> Flags:
        """From flags as (divisors, gaps), those as (terms, gaps) that some divisor of the term has."""
        found = np.zeros((len(self._watched), flags.shape[1]), bool)
        np.logical_or.at(found, self._divides[0], flags[self._divides[1]])
        return found

    def _search(self, gaps: "_Gaps", most_boxes: int | None) -> Flags:
        """Bisects the gaps that one enclosure did not clear. Flags those with a finite peak, or still in doubt."""
        count = gaps.room.lower.shape[1]
        dimensions = len(gaps.bulges)
        outside = np.zeros(gaps.room.lower.shape, bool)  # a point was found at which this term leaves its room

        # The range of each denominator over the points met so far, starting with the corners.
        at_corners = self._divisors(*np.moveaxis(gaps.corners, -2, 0), parameters=gaps.parameters)
        corners = np.array([np.broadcast_to(part, gaps.corners[..., 0, :].shape) for part in at_corners])
        corners = corners.reshape(len(at_corners), 2**dimensions, count)
        lowest, highest = corners.min(axis=1), corners.max(axis=1)
        # One of the coordinates alone may vanish at a corner, as in u_r/r, where it magnifies any error of u_r.
        vanished = np.abs(corners).min(axis=1) < _VANISHED * np.abs(corners).max(axis=1)
        poles = self._of_divisors(vanished & self._is_given[:, None])

        def enclosed(boxes: Boxes) -> tuple[list[Interval], Flags]:
            """The enclosures of the terms and their uses, and where a term with a denominator is unbounded.

            It also widens the range that each denominator is known to take.
            """
            parameters = {name: value[boxes.owner] for name, value in gaps.parameters.items()}
            inputs = gaps.inputs(boxes)
            bounds = self._between.enclose(*inputs, parameters=parameters)
            for row, values in enumerate(self._divisors(*(part.centre for part in inputs), parameters=parameters)):
                np.fmin.at(lowest[row], boxes.owner, values)
                np.fmax.at(highest[row], boxes.owner, values)
            unbounded = [np.broadcast_to(~term.bounded, len(boxes)) for term in bounds[: len(outside)]]
            return bounds, np.array(unbounded) & self._of_divisors(np.ones((len(lowest), 1), bool))

        def examine(boxes: Boxes) -> Flags:
            """Flags the boxes to cut further, and records the terms that are seen to leave their room or to have a
            pole.
            """
            bounds, unbounded = enclosed(boxes)
            least, most = gaps.room.lower[:, boxes.owner], gaps.room.upper[:, boxes.owner]
            middles = [Interval.of(part.centre) for part in bounds]
            np.logical_or.at(outside.T, boxes.owner, self._beyond(middles, least, most).T)
            vanishing = self._of_divisors((lowest <= 0) & (highest >= 0))[:, boxes.owner]
            np.logical_or.at(poles.T, boxes.owner, (unbounded & vanishing).T)
            # Once a point outside is found, only unbounded boxes are followed, to tell a pole from a peak.
            followed = self._beyond(bounds, least, most) & (unbounded | ~outside[:, boxes.owner])
            return np.asarray((followed & ~poles[:, boxes.owner]).any(axis=0))

        whole = Boxes.of(-np.ones((count, dimensions)), np.ones((count, dimensions)))
        parts = _PARTS.get(dimensions, 2)
        most = most_boxes or _BOXES + _BOXES_PER_GAP * count
        leaves = bisect(whole, examine, smallest=_NARROWEST, parts=parts, most=most)
        if len(left := Boxes.joined([leaves.narrowest, leaves.abandoned])):
            bounds, unbounded = enclosed(left)
            np.logical_or.at(poles.T, left.owner, unbounded.T)
            is_abandoned = np.arange(len(left)) >= len(leaves.narrowest)
            beyond = self._beyond(bounds, gaps.room.lower[:, left.owner], gaps.room.upper[:, left.owner])
            np.logical_or.at(outside.T, left.owner, (beyond & is_abandoned).T)
        return np.asarray((outside & ~poles).any(axis=0))


@dataclass(frozen=True)
class _Gaps:
    """Gaps that need a closer look. Each is the box from -1 to 1 along every axis, and is the last array axis."""

    corners: Floats  # (2, ..., 2, inputs, gaps)
    bulges: Sequence[Floats]  # for each axis, (inputs, gaps)
    room: Interval  # (terms, gaps)
    parameters: Mapping[str, Floats]

    @staticmethod
    def chosen(
        index: tuple[Array, ...],
        inputs: Floats,
        bulges: Sequence[Floats],
        axes: Sequence[int],
        room: Interval,
        parameters: Mapping[str, Floats],
    ) -> "_Gaps":
        """The gaps at `index`, picked from the arrays of `ResolutionCheck.hidden`."""
        corners = []
        for shifts in product((0, 1), repeat=len(axes)):
            moved = [part + dict(zip(axes, shifts)).get(axis, 0) for axis, part in enumerate(index, 1)]
            corners.append(inputs[:, *moved])
        return _Gaps(
            np.reshape(corners, (2,) * len(axes) + corners[0].shape),
            [bulge[:, *index] for bulge in bulges],
            Interval(room.lower[:, *index], room.upper[:, *index]),
            {name: value[index] for name, value in parameters.items()},
        )

    def inputs(self, boxes: Boxes) -> list[Interval]:
        """The inputs' enclosures on parts of the gaps. Each is multilinear plus a parabola along each axis."""
        places = boxes.variables()

        def multilinear(corners: Floats, axis: int) -> Interval | Floats:
            """The enclosure of the multilinear interpolant of the corners, along this axis and the later ones."""
            if axis == len(places):
                return corners
            mean = (corners[1] + corners[0]) / 2
            rise = (corners[1] - corners[0]) / 2
            return places[axis] * multilinear(rise, axis + 1) + multilinear(mean, axis + 1)

        parabolas = [place**2 - 1 for place in places]
        found = []
        for row in range(self.corners.shape[-2]):
            bends = [parabola * bulge[row, boxes.owner] for parabola, bulge in zip(parabolas, self.bulges)]
            found.append(sum(bends, multilinear(self.corners[..., row, boxes.owner], 0)))
        return [Interval.of(part) for part in found]


def _leaves_in(expression: Expr, leaves: frozenset[Expr]) -> set[Expr]:
    """Those of the `leaves` that the expression holds, other than inside one another."""
    if expression in leaves:
        return {expression}
    return set().union(*(_leaves_in(part, leaves) for part in expression.args))


def _what_may_hide(node: Expr, shaping: frozenset[Expr]) -> Expr | None:
    """The part of an operation that could hide what none of its operands does. Polynomials show all that they do.

    It is None if there is no such part. `is_low_degree` tests for a polynomial in the `shaping` leaves that its values
    at the nodes determine.
    """
    if is_low_degree(node, shaping):
        return None
    curved = [part for part in node.args if not is_low_degree(part, shaping)]
    if node.is_Add:
        return sympy.Add(*curved) if len(curved) > 1 else None
    if node.is_Mul and len(curved) == 1:
        own = _leaves_in(curved[0], shaping)
        factors = [part for part in node.args if own & _leaves_in(part, shaping)]
        return sympy.Mul(*factors) if len(factors) > 1 else None
    return node


def _on_gaps(combine: np.ufunc, values: Floats, axes: Sequence[int]) -> Floats:
    """Combines the values at the corners of each gap."""
    for axis in axes:
        before = (slice(None),) * axis
        values = combine(values[*before, :-1], values[*before, 1:])
    return values


def _with_neighbours(combine: np.ufunc, values: Floats, axes: Sequence[int]) -> Floats:
    """Combines the values at the corners of each gap and of the gaps beside it."""
    values = _on_gaps(combine, values, axes)
    for axis in axes:
        before = (slice(None),) * axis
        own = values.copy()
        combine(values[*before, 1:], own[*before, :-1], out=values[*before, 1:])
        combine(values[*before, :-1], own[*before, 1:], out=values[*before, :-1])
    return values


def _room(terms: Floats, summands: Floats, sums: Array, axes: Sequence[int]) -> Interval:
    """The range that each term may take on each gap without hiding anything: that of the nodes around, and a margin.

    `sums` gives the term of each summand. Nothing is outside the room of a term that is not finite at a node.
    """
    least, most = _with_neighbours(np.fmin, terms, axes), _with_neighbours(np.fmax, terms, axes)
    margin = _ROOM * (most - least) + _FLOOR * np.maximum(-least, most) + np.finfo(float).tiny
    if len(sums):
        # Summands that cancel are enclosed loosely. What they change beside the gap shows them smooth, unlike steps.
        low, high = _on_gaps(np.minimum, summands, axes), _on_gaps(np.maximum, summands, axes)
        beside = _with_neighbours(np.fmax, summands, axes) - high + low - _with_neighbours(np.fmin, summands, axes)
        for row, more in zip(sums, _ROOM * beside + _FLOOR * np.maximum(-low, high)):
            margin[row] += more
    return Interval(least - margin, most + margin)


def _bulge(inputs: Floats, axis: int, positions: Floats, axes: Sequence[int]) -> Floats:
    """How far the middle of each gap lies below its chord, by the gentler curvature at its ends, as minmod does.

    `inputs` is (inputs, *nodes), and the result (inputs, *gaps). The chord runs along the array axis `axis`, whose
    nodes lie at `positions`. Along the other `axes` the two sides of a gap are averaged.
    """
    steps = np.diff(positions)
    rates = np.diff(np.moveaxis(inputs, axis, -1)) / steps
    bulge = np.zeros(rates.shape)
    if len(steps) > 1:
        curvature = np.diff(rates) / (steps[1:] + steps[:-1])
        ends = np.concatenate([curvature[..., :1], curvature, curvature[..., -1:]], axis=-1)
        left, right = ends[..., :-1], ends[..., 1:]
        gentler = np.maximum(np.minimum(left, right), 0) + np.minimum(np.maximum(left, right), 0)
        bulge = np.where(np.isfinite(gentler), gentler, 0.0) * steps**2 / 4
    others = [other for other in axes if other != axis]
    return reduce(lambda part, other: _on_gaps(np.add, part, [other]) / 2, others, np.moveaxis(bulge, -1, axis))


def _corner(parameters: Mapping[str, Array], shape: Sequence[int], axes: Sequence[int]) -> dict[str, Floats]:
    """The parameters on each gap, taken at its first corner."""
    first = tuple(slice(0, -1) if axis in axes else slice(None) for axis in range(1, len(shape) + 1))
    return {name: np.broadcast_to(value, shape)[first] for name, value in parameters.items()}
