"""The breakpoints of an integral: cuts, so that no jump, kink, singularity or narrow feature lies unseen between nodes.

An adaptive rule must be told of these, as QUADPACK's QAGP is: Piessens, de Doncker-Kapenga, Überhuber and Kahaner,
QUADPACK (Springer, 1983). Here interval bisection finds them, so the spelling of the integrand does not matter.

Many integrals are served at once, one for each outer point. An array of cuts has the shape of those points, and a last
axis of places.

A switch is a jump, a kink or a singularity of the integrand, which lies where an expression, its level, passes a given
value. A feature is a smooth but narrow peak or step. A row is one of the integrals, and a box's `owner` is its row.
`ranges` are the intervals of the variables of nested integrals. A survey holds interval bounds on expressions over some
boxes, with their rounding `noise`. `bisect` cuts boxes along the axes that `examine` flags. It returns those that are
`settled`, the `narrowest`, which are too small to cut, and those `abandoned` at its limit.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosure.local_bounds import LocalBounds, Points, Sampler, has_branches, watched
from pdsl.compiler.enclosure.subterms import Subterm, denominator, is_opaque, signed
from pdsl.compiler.integrals import inputs_of, variables_of
from pdsl.fields.base import Floats
from pdsl.kernel.interval_forms import kink
from pdsl.language.errors import ProblemError
from pdsl.language.precise import may_overflow
from pdsl.language.statement import Statement
from pdsl.language.symbols import Floor, If, Integral, Lookup, nonlocal_terms
from pdsl.numerics.bisection import MOST_BOXES, NARROWEST, Boxes, Flags, bisect, extremes
from pdsl.numerics.intervals import Interval
from pdsl.numerics.roots import bracketed_roots

Ranges = Mapping[str, tuple[float, float]]
Edges = Callable[[Sequence[Expr], str], Floats]

_PARTS = 4  # into which a box is cut at once: half as many generations as by halving, for twice the boxes
_COINCIDENT = 1e-12  # of the interval: cuts this close differ by rounding
_SHARED_CUTS = 256  # so many may be given to all the integrals, which then still share their nodes
_EXTENDED = 1024  # cuts of one size in an outer integral: a feature that needs more is a ridge, which all nodes meet
_SLIGHT = 1e4  # times its rounding: where a level varies less, its kinks are left to adaptive quadrature
_TURNING = 1e-10  # of the interval, to which a turning point is located; adaptive quadrature does the rest
_MEETING_BOXES = 4000  # in search of the corners where two switches meet, which only quicken that quadrature


@dataclass(frozen=True)
class _IntegrandSwitch:
    """The integrand is not smooth where `level` passes one of the `values`. None stands for all whole numbers."""

    level: Expr
    values: tuple[float, ...] | None
    jumps: bool

    def passed(self, level: Floats) -> Floats:
        """How many of the values lie below the level. It changes exactly where the integrand switches."""
        return np.floor(level) if self.values is None else np.searchsorted(self.values, level).astype(float)


@dataclass(frozen=True)
class _Rows:
    """The integrals in a flat list, a row for each. `fixed` has their outer variables, `shape` their layout."""

    shape: tuple[int, ...]
    fixed: Points
    lower: Floats
    upper: Floats

    def padded(self, owners: np.ndarray, places: Floats, coincident: float = _COINCIDENT) -> Floats:
        """An array of cuts, from a flat list of `places` and the row that owns each.

        Cuts that all but coincide count once. Rows with fewer cuts are filled with their upper limit.
        """
        order = np.lexsort((places, owners))
        owners, places = owners[order], places[order]
        near = coincident * (self.upper - self.lower)[owners]
        is_new = (np.diff(owners, prepend=-1) > 0) | (np.diff(places, prepend=-np.inf) > near)
        kept = is_new & (places > self.lower[owners] + near) & (places < self.upper[owners] - near)
        owners, places = owners[kept], places[kept]
        ranks = np.arange(len(owners)) - np.searchsorted(owners, owners)
        cuts = np.repeat(self.upper[:, None], ranks.max(initial=-1) + 1, axis=1)
        cuts[owners, ranks] = places
        return cuts.reshape(*self.shape, cuts.shape[1])


class BreakpointFinder:
    """Finds the cuts of integrals over `name` from `lower` up to `upper`, one for each of the `outer` points. These
    arrays all end in an axis of length one.

    `edges` gives the breaks, along a variable, of the fields in some expressions.

    `sample` evaluates an expression at given points. A break of a field is an edge of its cells.
    """

    def __init__(
        self,
        statement: Statement,
        name: str,
        lower: Floats,
        upper: Floats,
        outer: Points,
        sample: Sampler,
        edges: Edges,
    ) -> None:
        """Keeps the description of the integrals. Nothing is searched until `cuts` is given an integrand."""
        self._statement = statement
        self._name = name
        self._lower = lower
        self._upper = upper
        self._outer = outer
        self._sample = sample
        self._edges = edges

    def cuts(self, integrand: Expr) -> tuple[list[Floats], list[Floats]]:
        """Two lists of arrays of cuts: where the integrand may be singular, and where it only has narrow features."""
        exact = []
        others = []
        for expression, ranges in self._parts(integrand, {}):
            switches = _switches(self._statement, expression)
            nested = [switch for switch in switches if self._inner([switch.level], ranges)]
            own = [switch for switch in switches if switch not in nested and self._varies(switch.level)]
            exact += [self._crossings(switch) for switch in own]
            if any(self._varies(switch.level) for switch in nested):
                exact.append(self._turning_points(nested, ranges))
            operations = [found for found in watched(self._statement, [expression]) if self._varies(found.term)]
            for inner in dict.fromkeys(self._inner([found.term, found.use], ranges) for found in operations):
                alike = [found for found in operations if self._inner([found.term, found.use], ranges) == inner]
                others.append(self._features(alike, {name: ranges[name] for name in inner}))
        return [part for part in exact if part.size], [part for part in others if part.size]

    def is_smooth(self, integrand: Expr) -> bool:
        """Whether it has no switch or singularity, but for any at the breaks of its fields."""
        return not any(_switches(self._statement, part) for part in _nested(integrand))

    def _parts(self, expression: Expr, ranges: Ranges) -> Iterator[tuple[Expr, Ranges]]:
        """The integrand, and the limits and integrands within it, each with the ranges of its further variables."""
        yield expression, ranges
        for term in nonlocal_terms(expression):
            if term.func == Integral and self._varies(term):
                integrand, bound, *limits = term.args
                for limit in limits:
                    yield from self._parts(limit, ranges)
                ends = np.array([self._range(limit, ranges) for limit in limits])
                if np.isfinite(ends).any():
                    yield from self._parts(integrand, {**ranges, bound.name: (np.nanmin(ends), np.nanmax(ends))})

    def _range(self, limit: Expr, ranges: Ranges) -> tuple[float, float]:
        """The least and the greatest value of an inner integral's limit, which bound the search along its variable."""
        if limit.is_number:
            return float(limit), float(limit)
        ranges = {name: ranges[name] for name in self._inner([limit], ranges)}
        rows = self._rows([limit])
        local = self._local([limit], rows, ranges)
        cells = self._cells([limit], rows, ranges)

        def survey(boxes: Boxes) -> tuple[Interval, Floats]:
            found = local.survey(boxes)
            return found.bounds[0], found.samples[0]

        # A limit is mostly monotone, and then these corners spare the search.
        points = {name: np.tile(values[cells.owner], 2) for name, values in rows.fixed.items()}
        points |= zip([self._name, *ranges], np.concatenate([cells.lower, cells.upper]).T)
        return extremes(cells, survey, self._sample(limit, points)).bounds

    def _varies(self, expression: Expr) -> bool:
        """Whether the expression depends on the variable of integration."""
        return self._name in variables_of(self._statement, expression)

    def _inner(self, expressions: Sequence[Expr], ranges: Ranges) -> tuple[str, ...]:
        """The variables of inner integrals, among those with `ranges`, on which the expressions depend."""
        return tuple(name for name in ranges if any(name in variables_of(self._statement, e) for e in expressions))

    def _rows(self, expressions: Sequence[Expr]) -> _Rows:
        """The integrals for which these expressions differ: outer variables that they lack add no rows."""
        needed = frozenset().union(*(variables_of(self._statement, part) for part in expressions))
        outer = {name: values for name, values in self._outer.items() if name in needed and name != self._name}
        lower, upper, *fixed = np.broadcast_arrays(self._lower, self._upper, *outer.values())
        flat = {name: values.ravel() for name, values in zip(outer, fixed)}
        return _Rows(lower.shape[:-1], flat, lower.ravel(), upper.ravel())

    def _cells(self, expressions: Sequence[Expr], rows: _Rows, ranges: Ranges) -> Boxes:
        """For each row, boxes that cross no break of the fields in these expressions."""
        inputs = [item for part in expressions for item in inputs_of(self._statement, part)]
        lines = []
        for name, (first, last) in {self._name: (np.nanmin(rows.lower), np.nanmax(rows.upper)), **ranges}.items():
            lines.append(np.unique(np.clip(np.concatenate([[first, last], self._edges(inputs, name)]), first, last)))
        grid = Boxes.between(lines)
        is_met = (grid.lower[:, 0] < rows.upper[:, None]) & (grid.upper[:, 0] > rows.lower[:, None])
        owners, cells = np.nonzero(is_met & (rows.upper > rows.lower)[:, None])
        lower, upper = grid.lower[cells], grid.upper[cells]
        lower[:, 0] = np.maximum(lower[:, 0], rows.lower[owners])
        upper[:, 0] = np.minimum(upper[:, 0], rows.upper[owners])
        return Boxes(lower, upper, owners)

    def _local(
        self, expressions: Sequence[Expr], rows: _Rows, ranges: Ranges, **more: Sequence[Subterm]
    ) -> LocalBounds:
        """What bounds the expressions on boxes of the variable of integration and the inner ones, row by row."""
        names = [self._name, *ranges]
        # The nameless entry tells `LocalBounds` how many rows there are, even without outer variables.
        fixed = {"": rows.lower, **rows.fixed}
        return LocalBounds(self._statement, expressions, names, fixed, self._sample, **more)

    def _crossings(self, switch: _IntegrandSwitch) -> Floats:
        """The cuts where a switch's level passes or touches one of its values."""
        rows = self._rows([switch.level])
        local = self._local([switch.level], rows, {})

        def examine(boxes: Boxes) -> Flags:
            """Flags the boxes in which the level, beyond its rounding, may pass a value other than once and
            monotonically.
            """
            survey = local.survey(boxes)
            (bounds,) = survey.bounds
            (noise,) = survey.noise
            count = np.abs(switch.passed(bounds.upper) - switch.passed(bounds.lower))
            is_simple = (count == 0) | ((count == 1) & bounds.monotone[0])
            return np.asarray(~is_simple & (bounds.width > noise * (1 if switch.jumps else _SLIGHT)))

        def passed(places: Floats, owners: np.ndarray) -> Floats:
            points = {name: values[owners] for name, values in rows.fixed.items()} | {self._name: places}
            return switch.passed(np.broadcast_to(self._sample(switch.level, points), places.shape))

        cells = self._cells([switch.level], rows, {})
        leaves = bisect(cells, examine, parts=_PARTS, most=MOST_BOXES + _PARTS * len(cells))
        if len(leaves.abandoned) and switch.jumps:
            raise self._too_intricate()
        boxes = Boxes.joined([leaves.settled, leaves.narrowest])
        before = passed(boxes.lower[:, 0], boxes.owner)
        changes = before != passed(boxes.upper[:, 0], boxes.owner)
        touching = boxes[(np.arange(len(boxes)) >= len(leaves.settled)) & ~changes]
        boxes, before = boxes[changes], before[changes]
        roots = bracketed_roots(lambda s: passed(s, boxes.owner) == before, boxes.lower[:, 0], boxes.upper[:, 0])
        return rows.padded(
            np.concatenate([boxes.owner, touching.owner]), np.concatenate([roots, touching.middles[:, 0]])
        )

    def _turning_points(self, switches: Sequence[_IntegrandSwitch], ranges: Ranges) -> Floats:
        """The cuts where a surface on which an inner integrand switches begins or ends, as a small hole does."""
        switches = [_IntegrandSwitch(part, s.values, s.jumps) for s in switches for part in _smooth_parts(s.level)]
        switches = [switch for switch in switches if self._varies(switch.level) or self._inner([switch.level], ranges)]
        rows = self._rows([switch.level for switch in switches])
        found = [self._turns(switch, rows, ranges) for switch in switches if self._varies(switch.level)]
        if len(ranges) == 1 and any(switch.jumps for switch in switches):
            found.append(self._corners(switches, rows, ranges))
        ends = [_ends_of_clusters(part) for part in found]
        owners, places = map(np.concatenate, zip(*ends))
        return rows.padded(owners, places, _PARTS * _TURNING)

    def _turns(self, switch: _IntegrandSwitch, rows: _Rows, ranges: Ranges) -> Boxes:
        """Short intervals of the variable of integration in which the switch's surface is tangent to the inner axes."""
        ranges = {name: ranges[name] for name in self._inner([switch.level], ranges)}
        local = self._local([switch.level], rows, ranges)
        smallest = self._resolution(rows, ranges)

        def examine(boxes: Boxes) -> Flags:
            """As (boxes, axes): where to cut the boxes that the surface may meet, unless it is monotone along an inner
            axis.
            """
            survey = local.survey(boxes)
            (bounds,) = survey.bounds
            (noise,) = survey.noise
            assert bounds.slopes is not None
            noise = noise * (1 if switch.jumps else _SLIGHT)
            is_met = (switch.passed(bounds.lower) != switch.passed(bounds.upper)) & (bounds.width > noise)
            change = bounds.slopes.magnitude
            # A surface that runs along an inner axis is not cut along it, and one that is found is not cut again.
            axes = (change >= change.max(axis=0) / 2 / _PARTS) | ~bounds.regular
            axes &= (boxes.widths[:, 0] > smallest[0]) | (np.arange(len(axes)) == 0)[:, None]
            return np.asarray((axes & is_met & ~bounds.monotone[1:].any(axis=0)).T)

        cells = self._cells([switch.level], rows, ranges)
        # A tenth of the usual limit, since a search in several variables may never settle.
        most = MOST_BOXES // 10 + _MEETING_BOXES * len(rows.lower) + _PARTS * len(cells)
        leaves = bisect(cells, examine, smallest=smallest, parts=_PARTS, most=most)
        if len(leaves.abandoned) and switch.jumps and len(ranges) == 1:
            raise self._too_intricate()
        return _projected(Boxes.joined([leaves.narrowest, leaves.abandoned]))

    def _corners(self, switches: Sequence[_IntegrandSwitch], rows: _Rows, ranges: Ranges) -> Boxes:
        """Short intervals in which two curves of switches meet, or one meets a limit of the inner integral."""
        levels = [switch.level for switch in switches]
        local = self._local(levels, rows, ranges)
        ((first, last),) = ranges.values()

        def examine(boxes: Boxes) -> Flags:
            """Flags the boxes that may hold two switches, or one and a limit of the inner integral."""
            bounds = local.survey(boxes).bounds
            met = sum(switch.passed(part.lower) != switch.passed(part.upper) for switch, part in zip(switches, bounds))
            is_at_a_limit = (boxes.lower[:, 1] <= first) | (boxes.upper[:, 1] >= last)
            return np.asarray(met + is_at_a_limit > 1)

        cells = self._cells(levels, rows, ranges)
        most = _MEETING_BOXES * len(switches) + _PARTS * len(cells)
        leaves = bisect(cells, examine, smallest=self._resolution(rows, ranges), parts=_PARTS, most=most)
        return _projected(Boxes.joined([leaves.narrowest, leaves.abandoned]))

    def _resolution(self, rows: _Rows, ranges: Ranges) -> Floats:
        """For each axis, the width of box at which a turning point counts as located."""
        ends = np.array([(np.nanmin(rows.lower), np.nanmax(rows.upper)), *ranges.values()])
        return np.asarray(np.maximum(_TURNING * np.ptp(ends, axis=1), NARROWEST * np.spacing(np.abs(ends).max(axis=1))))

    def _features(self, operations: Sequence[Subterm], ranges: Ranges) -> Floats:
        """The cuts that bring nodes to where one of the operations is too steep for a box's samples to show it."""
        expressions = [part for found in operations for part in (found.term, found.use)]
        rows = self._rows(expressions)
        local = self._local([], rows, ranges, operations=operations)
        may_hide = any(may_overflow(found.term) or has_branches(found.term) for found in operations)
        narrowest = _TURNING if not ranges else _EXTENDED ** (-1 / len(ranges))
        steep = [Boxes.of(np.empty((0, 1)), np.empty((0, 1)))]

        def examine(boxes: Boxes) -> Flags:
            """As (boxes, axes): where to cut next. It records in `steep` the boxes too steep along the first axis."""
            survey = local.survey(boxes)
            wanted = survey.steep
            if ranges and len(np.unique(boxes.lower[wanted[0], 0])) * _PARTS > _EXTENDED:
                wanted = wanted & survey.unseen
            steep.append(_projected(boxes[wanted[0]]))
            # A jump or an overflow hides the slope, so it is boxed in. That adds no cuts by itself.
            is_wide = boxes.widths[:, 0] > narrowest * (rows.upper - rows.lower)[boxes.owner]
            return np.asarray((wanted | (survey.rough & is_wide & may_hide)).T)

        cells = self._cells(expressions, rows, ranges)
        if len(bisect(cells, examine, parts=_PARTS, most=MOST_BOXES + _PARTS * len(cells)).abandoned):
            raise self._too_intricate()
        boxes = Boxes.joined(steep)
        places = boxes.lower + boxes.widths * np.linspace(0, 1, _PARTS + 1)
        if self._lower.size == self._upper.size == 1 and len(shared := np.unique(places)) <= _SHARED_CUTS:
            return np.clip(shared, self._lower, self._upper)
        return rows.padded(np.repeat(boxes.owner, _PARTS + 1), places.ravel())

    def _too_intricate(self) -> ProblemError:
        name = self._name.partition("#")[0]
        return ProblemError(f"The integral over {name} cannot be resolved: its integrand jumps or turns too often.")


@lru_cache(maxsize=1024)
def _switches(statement: Statement, node: Expr) -> list[_IntegrandSwitch]:
    """Each jump, kink and zero of a denominator or a root in an integrand, but for those in further integrals.

    `kink` is nonzero for an `If` that is continuous, as max, min and abs are. `Lookup(index, order, argument)` is a
    table's interpolant, or its derivative of that order, which jumps at the table's points. `signed` strips abs and
    outer powers, so that a zero shows as a change of sign.
    """
    if is_opaque(node) or not node.args or node.is_number:
        return []
    found = []
    parts = node.args
    if isinstance(node, If):
        found = [_IntegrandSwitch(node.args[0], (0.0,), not kink(node))]
        parts = node.args[1:]
    elif isinstance(node, Floor):
        found = [_IntegrandSwitch(node.args[0], None, True)]
    elif isinstance(node, Lookup):
        found = [_IntegrandSwitch(node.args[2], statement.tables[int(node.args[0])].points, bool(node.args[1]))]
    # An atan2 of a sine is the periodic displacement of a convolution, whose jump is not cut at.
    elif node.func == sympy.atan2 and not node.args[0].has(sympy.sin):
        found = [_IntegrandSwitch(node.args[0], (0.0,), True)]
    elif (base := node.base if node.is_Pow and not node.exp.is_Integer else denominator(node)) is not None:
        found = [_IntegrandSwitch(signed(factor), (0.0,), False) for factor in sympy.Mul.make_args(signed(base))]
    return list(dict.fromkeys([*found, *(switch for part in parts for switch in _switches(statement, part))]))


def _nested(expression: Expr) -> list[Expr]:
    """The expression, and all integrands and limits within it."""
    return [
        expression,
        *(inner for term in nonlocal_terms(expression) for part in term.args for inner in _nested(part)),
    ]


def _smooth_parts(level: Expr) -> list[Expr]:
    """The functions of which a level is the least or the greatest."""
    rest = level.as_coeff_Mul()[1]
    if isinstance(rest, If) and kink(rest):
        return [part for branch in rest.args[1:] for part in _smooth_parts(branch)]
    return [level]


def _projected(boxes: Boxes) -> Boxes:
    """The boxes' extents along the first axis, which is the variable of integration."""
    return Boxes(boxes.lower[:, :1], boxes.upper[:, :1], boxes.owner)


def _ends_of_clusters(boxes: Boxes) -> tuple[np.ndarray, Floats]:
    """The owners and the places of the ends of each run of intervals that overlap or touch."""
    owners = np.tile(boxes.owner, 2)
    places = np.concatenate([boxes.lower[:, 0], boxes.upper[:, 0]])
    steps = np.repeat([1, -1], len(boxes))
    order = np.lexsort((-steps, places, owners))
    depth = np.cumsum(steps[order])  # how many intervals are open after each end
    is_end = (depth == 0) | ((depth == 1) & (steps[order] == 1))
    return owners[order][is_end], places[order][is_end]
