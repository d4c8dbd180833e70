"""Bounds on expressions of solved fields, over boxes that each lie within one cell of those fields.

A field, or an integral, enters by the Chebyshev series of its values in the box: no Chebyshev polynomial exceeds 1, and
no slope of one exceeds its degree squared (Markov's inequality). See Trefethen, Approximation Theory and Approximation
Practice (SIAM, 2013). The operations on them are enclosed by intervals.

An enclosure is a bound by interval arithmetic that holds all over a box. Its slopes bound each derivative times half
the box's width, and it is `regular` where it cannot jump or be infinitely steep. An operation is a `Subterm`: a node of
an expression, with a `use` that is 1 where the enclosing `If`s select it. Its samples are its values at a box's
Chebyshev points. A jet variable is a field or one of its derivatives, taken as a plain symbol. A `Kernel` is a list of
expressions compiled to a function.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce

import numpy as np
import sympy
from numpy.polynomial import chebyshev
from sympy import Expr

from pdsl.compiler.enclosure.subterms import Subterm, is_low_degree, is_opaque, subterms
from pdsl.compiler.integrals import inputs_of, variables_of
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.kernel.interval_forms import kink
from pdsl.kernel.running_error import FIELD_ROUNDING
from pdsl.language.statement import Statement
from pdsl.language.symbols import Floor, If, Indicator, Lookup, Multilinear, jet_variables, symbol
from pdsl.numerics.bisection import Boxes, Flags
from pdsl.numerics.intervals import Array, Interval

Points = Mapping[str, Floats]
Sampler = Callable[[Expr, Points], Floats]

# The number of Chebyshev points at which expressions are sampled:
_NODES = {1: 9, 2: 5, 3: 4}  # along each axis of a box, by the number of axes; 3 for more
_STEEP = 4.0  # times the range of its samples, by which a resolved term may change over half a box
_FLAT = 1e-3  # of its own size: a term that can change by no more hides nothing, whatever its samples show
_NEGLIGIBLE = 1e-14  # of the most that a term reaches anywhere
_MOST_SAMPLES = 8_000_000  # of a tensor-product grid that serves all the boxes at once: 64 MB
_GRID_ADVANTAGE = 8  # so many points of such a grid cost less than one scattered point


@dataclass(frozen=True)
class BoxBounds:
    """What is known of some boxes. Arrays end in an axis of boxes."""

    bounds: list[Interval]  # of each expression, with slopes
    samples: list[Floats]  # of each expression, as (boxes, nodes, ..., nodes)
    smooth: Flags  # no switch, pole or narrow feature lies in the box, so its samples resolve it
    noise: list[Floats]  # the rounding of each expression
    void: list[Flags]  # whether it has no value at any sample, nor any narrow feature that might give it one
    steep: Flags  # as (axes, boxes): a smooth operation may do there what the box's samples do not show
    rough: Flags  # an operation has no bound on its slope: it jumps, is singular, or overflows
    unseen: Flags  # an operation may far exceed all that any sample has shown so far

    def combination(self, weights: Sequence[Floats]) -> Interval:
        """Bounds on a sum of the expressions, with a weight for each in each box."""
        bounds = sum((part * weight for part, weight in zip(self.bounds[1:], weights[1:])), self.bounds[0] * weights[0])
        samples = sum((part.T * weight).T for part, weight in zip(self.samples, weights))
        return _tightened(bounds, np.asarray(samples), self.smooth)


def watched(statement: Statement, expressions: Sequence[Expr]) -> list[Subterm]:
    """The operations that can make a narrow feature of operands that have none, such as exp or a quotient."""
    return list(dict.fromkeys(term for part in expressions for term in _watched(statement, part)))


@lru_cache(maxsize=1024)
def _watched(statement: Statement, expression: Expr) -> list[Subterm]:
    """`watched` for one expression. It passes over sums, products, switches, tables, integrals and low powers."""

    def is_watched(node: Expr) -> bool:
        """Whether the node itself, apart from its operands, is a smooth function that is no polynomial
        of low degree.
        """
        if node.is_Add or node.is_Mul or isinstance(node, If | Floor | Lookup | Multilinear | Indicator):
            return False
        if is_opaque(node):
            return False
        operands = node.args[:1] if node.is_Pow and node.exp.is_Integer else ()  # a low power is only a product
        # A polynomial of low degree is fixed by its samples.
        return not is_low_degree(node, frozenset([*operands, *inputs_of(statement, node)]))

    return [found for found in subterms(expression) if is_watched(found.term)]


@lru_cache(maxsize=1024)
def has_branches(expression: Expr) -> bool:
    """Whether some operation in it can jump or kink."""
    return bool(expression.has(If, Floor, Lookup, sympy.atan2))


def _absolute_differences(expression: Expr) -> list[Expr]:
    """The terms abs(a + b + ...) whose argument holds a field and has no jump or kink, as abs(u - exact) does.

    abs(d) is stored as `If(d, d, -d)`. `kink` is the m for which an `If`'s first branch minus its second is m times its
    level, so it is 2 for abs. `LocalBounds` bounds each such argument first, since its terms may nearly cancel.
    """
    choices = [found.term for found in subterms(expression) if isinstance(found.term, If)]
    absolutes = [node for node in choices if kink(node) == 2 and node.args[0] == node.args[1]]
    return [
        node for node in absolutes if node.args[0].is_Add and jet_variables(node) and not has_branches(node.args[0])
    ]


class LocalBounds:
    """Encloses expressions of solved fields on boxes.

    `names` are the axes of the boxes. `fixed` has the other variables, with a value for each `owner` of a box. `sample`
    evaluates a jet variable or an integral. The `operations` to watch are by default those in the expressions.
    """

    def __init__(
        self,
        statement: Statement,
        expressions: Sequence[Expr],
        names: Sequence[str],
        fixed: Points,
        sample: Sampler,
        operations: Sequence[Subterm] | None = None,
    ) -> None:
        """Compiles the expressions. The argument of each abs of a smooth sum gets a `LocalBounds` of its own."""
        self._statement = statement
        self._names = tuple(names)
        self._fixed = fixed
        self._sample = sample
        # Bounds on abs(u - exact) can only be tight if those on the smooth difference are found first.
        differences = list(dict.fromkeys(found for part in expressions for found in _absolute_differences(part)))
        stand_ins = {found: symbol(f"difference#{index}") for index, found in enumerate(differences)}
        self._differences = {
            stand_in: LocalBounds(statement, [found.args[0]], names, fixed, sample)
            for found, stand_in in stand_ins.items()
        }
        expressions = [part.xreplace({found: If(d, d, -d) for found, d in stand_ins.items()}) for part in expressions]
        self._operations = tuple(watched(statement, expressions) if operations is None else operations)
        self._count = len(expressions)
        self._inputs, self._values, self._bounds = _kernels(statement, tuple(expressions), self._operations)
        # Intervals alone are enough for a polynomial in the variables.
        is_affine = not self._operations and all(
            item.is_Symbol and item.name in (*names, *fixed) for item in self._inputs
        )
        self._nodes = _chebyshev(1 if is_affine else _NODES.get(len(names), 3))[0]
        # As (operations, owners): the largest magnitude that each operation has shown in any sample so far.
        self._largest = np.zeros((len(self._operations), max(map(len, fixed.values()), default=1)))

    def survey(self, boxes: Boxes) -> BoxBounds:
        """Samples the expressions at Chebyshev points of each box, and encloses what the samples may miss."""
        shape = (len(boxes), *[len(self._nodes)] * len(self._names))
        inner = {item: local.survey(boxes) for item, local in self._differences.items()}
        samples = [inner[item].samples[0] if item in inner else self._sampled(item, boxes) for item in self._inputs]
        variables = dict(zip(self._names, boxes.variables()))
        intervals = [
            inner[item].bounds[0] if item in inner else self._interval(item, values, variables)
            for item, values in zip(self._inputs, samples)
        ]
        values = [np.broadcast_to(part, shape) for part in self._values(*samples)]
        bounds = [_full(part, boxes) for part in self._bounds.enclose(*intervals)]
        count = self._count
        terms = len(self._operations)
        steep, rough, unseen = self._features(boxes, values[2 * count :], bounds[count : count + 2 * terms])
        # Where all is smooth and resolved, the samples give bounds that are not misled by terms that cancel.
        smooth = ~steep.any(axis=0) & ~rough
        for survey in inner.values():
            smooth &= survey.smooth
        for level in bounds[count + 2 * terms :]:
            smooth &= ~level.contains(0.0)
        tightened = [_tightened(*pair, smooth) for pair in zip(bounds[:count], values)]
        noise = [
            FIELD_ROUNDING * np.nan_to_num(_flat(size), posinf=0.0).min(axis=1) for size in values[count : 2 * count]
        ]
        noise = [sum((survey.noise[0] for survey in inner.values()), part) for part in noise]
        void = [np.asarray(np.isnan(_flat(part)).all(axis=1) & ~steep.any(axis=0)) for part in values[:count]]
        return BoxBounds(tightened, values[:count], smooth, noise, void, steep, rough, unseen)

    def _features(self, boxes: Boxes, values: Sequence[Floats], bounds: Sequence[Interval]) -> tuple[Flags, ...]:
        """The flags `steep`, `rough` and `unseen` of `BoxBounds`, from each operation's samples and enclosure.

        `bounds` has the enclosures of the operations, and then those of where each is in use.
        """
        steep = np.zeros((len(self._names), len(boxes)), bool)
        rough, unseen = np.zeros((2, len(boxes)), bool)
        uses = bounds[len(values) :]
        for operation, samples, term, use, largest in zip(self._operations, values, bounds, uses, self._largest):
            assert term.slopes is not None
            least, most = np.fmin.reduce(_flat(samples), axis=1), np.fmax.reduce(_flat(samples), axis=1)
            size = np.maximum(np.abs(least), np.abs(most))
            in_use = (use.upper > 0) & ~(np.isinf(least) & (least == most)) & ~np.isnan(size)
            np.maximum.at(largest, boxes.owner, np.where(np.isfinite(size) & (use.lower > 0), size, 0.0))
            flat = _FLAT * size + _NEGLIGIBLE * largest[boxes.owner] + np.finfo(float).tiny
            room = _STEEP * (most - least) + flat
            steep |= in_use & term.regular & (term.slopes.magnitude > room)
            if not has_branches(operation.term):
                beyond = term.bounded & ((term.lower < least - room) | (term.upper > most + room))
                steep |= in_use & ~term.regular & beyond
            if operation.term.func != sympy.atan2:  # whose jump is all that it has
                rough |= in_use & ~term.regular & ~(term.width < flat)
            # Twice that leaves room for the enclosure's overestimate.
            unseen |= in_use & term.bounded & (term.magnitude > 2 * largest[boxes.owner])
        return steep, rough, unseen

    def _sampled(self, item: Expr, boxes: Boxes) -> Floats:
        """One input's values at the Chebyshev points of each box, as (boxes, nodes, ..., nodes).

        It has one node along the axes that the input does not depend on.
        """
        needed = variables_of(self._statement, item)
        axes = [axis for axis, name in enumerate(self._names) if name in needed]
        dimensions = len(self._names)
        points = {
            name: (values[boxes.owner] if len(values) > 1 else values).reshape(-1, *[1] * dimensions)
            for name, values in self._fixed.items()
            if name in needed
        }
        is_shared = all(len(values) == 1 for values in points.values())
        if is_shared and len(axes) > 1 and (values := self._on_grid(item, boxes, axes, points)) is not None:
            return values
        for axis in axes:
            places = boxes.lower[:, axis, None] + boxes.widths[:, axis, None] * self._nodes
            points[self._names[axis]] = places.reshape(len(boxes), *_along(axis, dimensions))
        values = np.array(self._sample(item, points), ndmin=dimensions + 1)
        return np.broadcast_to(values, (len(boxes), *values.shape[1:]))

    def _on_grid(self, item: Expr, boxes: Boxes, axes: Sequence[int], fixed: Points) -> Floats | None:
        """What `_sampled` gives, many times quicker, if the boxes fill much of a tensor-product grid. Else None."""
        # A complex number holds both ends of a side, so that `unique` finds the distinct sides along each axis.
        sides = [np.unique(boxes.lower[:, a] + 1j * boxes.upper[:, a], return_inverse=True) for a in axes]
        cells = np.prod([float(len(side)) for side, _ in sides])
        if cells > _GRID_ADVANTAGE * len(boxes) or cells * len(self._nodes) ** len(axes) > _MOST_SAMPLES:
            return None
        lines = [(side.real[:, None] + (side.imag - side.real)[:, None] * self._nodes).ravel() for side, _ in sides]
        points = {name: values.reshape([1] * len(axes)) for name, values in fixed.items()}
        points |= dict(zip((self._names[axis] for axis in axes), np.ix_(*lines)))
        values = np.broadcast_to(self._sample(item, points), [len(line) for line in lines])
        values = values.reshape([count for side, _ in sides for count in (len(side), len(self._nodes))])
        values = values.transpose(*range(0, values.ndim, 2), *range(1, values.ndim, 2))
        shape = [len(self._nodes) if axis in axes else 1 for axis in range(len(self._names))]
        return values[tuple(index for _, index in sides)].reshape(len(boxes), *shape)

    def _interval(self, item: Expr, samples: Floats, variables: Mapping[str, Interval]) -> Interval | Floats:
        """An input on each box: a variable's interval, a constant's value, or the bounds of a Chebyshev series."""
        if item.is_Symbol and item.name in variables:
            return variables[item.name]
        return samples.reshape(-1) if samples[0].size == 1 else series_bounds(samples)


def series_bounds(samples: Floats) -> Interval:
    """Bounds, with slopes, on smooth functions given as (boxes, nodes, ..., nodes) at Chebyshev points."""
    offset = _flat(samples)[:, 0]
    series = samples - offset.reshape(-1, *[1] * (samples.ndim - 1))  # so that its rounding is not amplified
    for axis in range(1, samples.ndim):
        series = np.moveaxis(np.tensordot(series, _chebyshev(samples.shape[axis])[1], (axis, 1)), -1, axis)
    series = _flat(series)
    at_centre, reach, linear, steepness = _weights(samples.shape[1:])
    sizes = np.abs(series)
    mean = offset + series[:, 0]
    radius = sizes @ reach
    slope = linear @ series.T
    spread = steepness @ sizes.T
    slopes = Interval(np.fmax(slope - spread, -np.inf), np.fmin(slope + spread, np.inf))
    lower, upper = np.fmax(mean - radius, -np.inf), np.fmin(mean + radius, np.inf)
    return Interval(lower, upper, offset + series @ at_centre, slopes, np.isfinite(radius))


@cache
def _chebyshev(count: int) -> tuple[Floats, Floats]:
    """Points within [0, 1], and the map from values there to coefficients."""
    points = chebyshev.chebpts1(count)
    return (points + 1) / 2, np.asarray(np.linalg.inv(chebyshev.chebvander(points, count - 1)), float)


@cache
def _weights(shape: tuple[int, ...]) -> tuple[Floats, Floats, Floats, Floats]:
    """What each term of a tensor-product Chebyshev series on [-1, 1] adds to its bounds, per unit coefficient.

    The four arrays are its value at the centre and its reach (a bound on its departure from the series' mean), each as
    (terms,); then its slope if it is linear, and a bound on its slope if it is not, each as (axes, terms). The two
    highest terms along each axis count thrice, for the terms that the series leaves out.
    """
    degrees = np.indices(shape).reshape(len(shape), -1)
    highest = (degrees >= np.maximum(np.array(shape)[:, None] - 2, 2)).any(axis=0)
    reach = np.where(highest, 3.0, 1.0) * (degrees.sum(axis=0) > 0)
    linear = (degrees == 1) & (degrees.sum(axis=0) == 1)
    return np.cos(degrees * np.pi / 2).round().prod(axis=0), reach, linear * 1.0, degrees**2 * reach * ~linear


def _tightened(bounds: Interval, samples: Floats, smooth: Flags) -> Interval:
    """The enclosure, replaced by the bounds of the samples' series on `smooth` boxes where those are much closer."""
    if samples[0].size == 1:
        return bounds
    series = series_bounds(samples)
    assert bounds.slopes is not None and series.slopes is not None
    better = smooth & bounds.regular & series.regular & (series.width < bounds.width / 2)

    def chosen(ours: Interval, theirs: Interval) -> tuple[Array, Array]:
        return np.where(better, ours.lower, theirs.lower), np.where(better, ours.upper, theirs.upper)

    slopes = Interval(*chosen(series.slopes, bounds.slopes))
    return Interval(*chosen(series, bounds), np.where(better, series.centre, bounds.centre), slopes, bounds.regular)


def _full(bounds: Interval, boxes: Boxes) -> Interval:
    """The interval with slopes and an entry for each box, which that of a constant lacks."""
    zeros = np.zeros(boxes.lower.T.shape)
    if bounds.slopes is None:
        bounds = Interval(bounds.lower, bounds.upper, bounds.lower, Interval(0.0, 0.0))
    assert bounds.slopes is not None
    slopes = Interval(bounds.slopes.lower + zeros, bounds.slopes.upper + zeros)
    regular = bounds.regular & (zeros[0] == 0)
    return Interval(bounds.lower + zeros[0], bounds.upper + zeros[0], bounds.centre + zeros[0], slopes, regular)


@lru_cache(maxsize=256)
def _kernels(
    statement: Statement, expressions: tuple[Expr, ...], operations: tuple[Subterm, ...]
) -> tuple[list[Expr], Kernel, Kernel]:
    """The inputs, a kernel for samples and a kernel for enclosures.

    The first gives the expressions, the summed sizes of their terms, and the operations. The second gives the
    expressions, the operations, where those are in use, and the level of each switch.
    """
    terms, uses = [found.term for found in operations], [found.use for found in operations]
    sizes = [reduce(sympy.Add, (If(t, t, -t) for t in sympy.Add.make_args(part))) for part in expressions]
    kinks = [found.term for part in expressions for found in subterms(part) if isinstance(found.term, If | Lookup)]
    levels = [node.args[0] if isinstance(node, If) else sympy.S.Zero for node in kinks]
    inputs = list(dict.fromkeys(item for part in (*expressions, *terms, *uses) for item in inputs_of(statement, part)))
    values = Kernel(statement, [*expressions, *sizes, *terms], inputs)
    return inputs, values, Kernel(statement, [*expressions, *terms, *uses, *levels], inputs)


def _flat(samples: Floats) -> Floats:
    """As (boxes, all the nodes of a box)."""
    return samples.reshape(len(samples), -1)


def _along(axis: int, dimensions: int) -> list[int]:
    """The shape that lays a flat array along one of several axes."""
    return [-1 if other == axis else 1 for other in range(dimensions)]
