"""The value of any expression of solved fields, at any points.

Arrays keep length 1 along every axis in which they do not vary, so a tensor product of points stays recognisable.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Literal

import numpy as np
import sympy
from numpy.typing import ArrayLike, NDArray
from sympy import Expr

from pdsl.compiler import quadrature
from pdsl.compiler.domain import domain_of
from pdsl.compiler.enclosure.quadrature_breakpoints import BreakpointFinder
from pdsl.compiler.integrals import (
    along_coordinates,
    as_plain_integrals,
    coordinate_of,
    has_holes,
    in_regions,
    inputs_of,
    local_jet_variables,
    nesting,
    regions_at,
    variables_of,
    with_true_normals,
)
from pdsl.compiler.kernel import Kernel
from pdsl.compiler.on_meshes.integrals import integrate_on_mesh, lowered_integrals
from pdsl.compiler.on_meshes.values import MeshEvaluator, finest_field, sample_mesh_field
from pdsl.compiler.roundoff.multiprecision import recovered
from pdsl.compiler.roundoff.running_error import FIELD_ROUNDING, may_cancel, rounded
from pdsl.compiler.surface_rules import space_rule
from pdsl.compiler.volumes import Volume, as_volume
from pdsl.fields.base import Field, Floats
from pdsl.fields.mesh import MeshField
from pdsl.language.errors import ProblemError
from pdsl.language.limits import DERIVATIVE_ORDER
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import (
    Integral,
    JetVariable,
    Series,
    SpaceIntegral,
    differentiate,
    jet_variables,
    nonlocal_terms,
    normal,
    symbol,
)
from pdsl.numerics.point_sets import kronecker_points
from pdsl.numerics.threads import one_blas_thread

_MOST_VALUES = 2_000_000
_MOST_SCATTERED = 50_000
_NETWORK_CELLS = 32  # along each coordinate: a network has few breaks, if any
_FLOOR_SHARES = kronecker_points(5, 1)[:, 0]  # of an interval, at which an integrand's noise is gauged
_VOLUME_ACCURACY = 1e-7  # of the coarse rule, at which the usual one is good to about 1e-10
_NETWORK_ACCURACY = 1e-3  # the same for networks, on which adaptive quadrature is dear; it shows in the error
_HAIR = 1e-10  # of the domain's size: beyond the rounding of a surface's points, and too little to change a value
_VANISHING = 1e-2  # of its usual size: a solved numerator is zero only to the solution's accuracy
_VANISHING_DATA = 1e-13  # and any other to rounding

Points = Mapping[str, Floats]


@one_blas_thread()
def evaluate(
    statement: Statement,
    expression: Expr,
    fields: Mapping[str, Field],
    points: Mapping[str, ArrayLike],
    coarse: bool = False,
    careful: bool = False,
) -> Floats:
    """The values of an expanded expression, in the shape to which all of `points` broadcast.

    Only the coordinates that it depends on need be given. Holes are not masked, except under integrals.
    `coarse` integrates less accurately, so that the difference shows the error of quadrature.
    `careful` recovers the digits that are lost by cancellation, as is always done in integrands.
    """
    shape, compact = _compact(points)
    if 0 in shape:
        return np.empty(shape)
    expression = as_plain_integrals(statement, sympy.S(expression))
    with np.errstate(all="ignore"):
        values = Evaluator.of(statement, expression, fields, coarse, careful).with_limits(expression, compact)
    return np.array(np.broadcast_to(values, shape), dtype=np.float64)


def taken_as_limits(
    statement: Statement, expression: Expr, fields: Mapping[str, Field], points: Mapping[str, ArrayLike]
) -> NDArray[np.bool_]:
    """Where `evaluate` can give a finite value only as a limit."""
    shape, compact = _compact(points)
    expression = as_plain_integrals(statement, expression)
    with np.errstate(all="ignore"):
        values = Evaluator.of(statement, expression, fields).values(expression, compact, "each")
    return np.broadcast_to(~np.isfinite(values), shape)


def mesh_evaluator(statement: Statement, fields: Mapping[str, Field], fixed: Points) -> MeshEvaluator:
    """For known points of the fields' mesh. `fixed` has the coordinates other than space."""
    return Evaluator(statement, fields, quadrature.Effort.for_nesting(1, coarse=False), careful=False).on_mesh(fixed)


def coordinates_of(statement: Statement, expression: Expr) -> tuple[str, ...]:
    """The coordinates that an expression depends on, in the domain's order."""
    names = variables_of(statement, as_plain_integrals(statement, expression))
    return tuple(name for name in statement.domain if name in names)


def inside(statement: Statement, points: Mapping[str, ArrayLike]) -> NDArray[np.bool_]:
    """Which points lie in the domain, its boundary included."""
    shape, compact = _compact(points)
    return np.array(np.broadcast_to(domain_of(statement).contains(compact), shape))


def defined(statement: Statement, expression: Expr, points: Mapping[str, ArrayLike]) -> NDArray[np.bool_]:
    """At which points the expression reads nothing from a hole."""
    shape, compact = _compact(points)
    result = np.ones(shape, dtype=bool)
    own = tuple((name, name) for name in coordinates_of(statement, expression))
    places = [
        tuple((name, dict(jet.at).get(name, name)) for name in statement.fields[jet.field])
        for jet in local_jet_variables(expression)
    ]
    for place in {own, *places} if has_holes(statement) else ():
        result &= domain_of(statement).contains(
            {name: compact[at] if isinstance(at, str) else at for name, at in place}
        )
    return result


def levels_bounding(statement: Statement, expression: Expr) -> list[Expr]:
    """The functions of the coordinates that are negative where the expression reads from a hole."""
    places = [dict(jet.at) for jet in local_jet_variables(expression) if in_regions(statement, jet)]
    levels = [level for place in places for level in regions_at(statement, place)]
    own = set(coordinates_of(statement, expression))
    levels += [level for level in statement.regions.values() if own >= set(coordinates_of(statement, level))]
    return list(dict.fromkeys(levels))


def _compact(points: Mapping[str, ArrayLike]) -> tuple[tuple[int, ...], Points]:
    """The common shape, and the points with that many axes but without their repeats."""
    arrays = {name: np.asarray(values, dtype=np.float64) for name, values in points.items()}
    shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    for name, array in arrays.items():
        array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
        for axis, size in enumerate(array.shape):
            if size > 1 and ((first := array.take([0], axis)) == array).all():
                array = first
        arrays[name] = array
    return shape, arrays


def _shape(points: Points) -> tuple[int, ...]:
    return np.broadcast_shapes(*(array.shape for array in points.values()))


def _in_chunks(function: Callable[[Points], Floats], points: Points, most: int) -> Floats:
    shape = _shape(points)
    if math.prod(shape) <= max(most, 1):
        return function(points)
    axis = int(np.argmax(shape))
    parts = []
    for half in np.array_split(np.arange(shape[axis]), 2):
        some = {name: a.take(half, axis) if a.ndim and a.shape[axis] > 1 else a for name, a in points.items()}
        parts.append(np.broadcast_to(_in_chunks(function, some, most), _shape(some)))
    return np.concatenate(parts, axis)


@lru_cache(maxsize=1024)
def _lowered(statement: Statement, expression: Expr) -> tuple[Kernel, list[Expr]]:
    inputs = inputs_of(statement, expression)
    return Kernel(statement, [expression], inputs), inputs


def breaks_of(fields: Mapping[str, Field], expressions: Sequence[Expr], variable: str) -> Floats:
    """The breaks of the fields in these expressions along a coordinate or a bound variable."""
    found = [
        fields[jet.field].breaks(name)
        for jet in dict.fromkeys(jet for part in expressions for jet in jet_variables(part))
        for name in _along(fields[jet.field], jet, variable)
    ]
    return np.unique(np.concatenate([np.empty(0), *found]))


def _along(field: Field, jet: JetVariable, variable: str) -> list[str]:
    """The coordinates of the jet variable's field that follow this variable."""
    return [name for name in field.coordinates if dict(jet.at).get(name, name) == variable]


def _sample(field: Field, derivative: tuple[str, ...], places: Points) -> Floats:
    arrays, shape = list(places.values()), _shape(places)
    spans = [axis for array in arrays for axis, size in enumerate(array.shape) if size > 1]
    if len(set(spans)) == len(spans):
        values = field.on_grid([array.ravel() for array in arrays], derivative)
        return values.reshape([shape[axis] for axis in spans]).transpose(np.argsort(spans)).reshape(shape)

    def one_by_one(some: Points) -> Floats:
        return field.at([a.ravel() for a in np.broadcast_arrays(*some.values())], derivative).reshape(_shape(some))

    return _in_chunks(one_by_one, places, _MOST_SCATTERED)


class Evaluator:
    """Evaluates expressions whose integrals are plain, at points that all have as many axes. Callers silence numpy."""

    def __init__(
        self, statement: Statement, fields: Mapping[str, Field], effort: quadrature.Effort, careful: bool
    ) -> None:
        self.statement = statement
        self.fields = fields
        self.effort = effort
        self.careful = careful
        self._finest = finest_field(fields)

    @staticmethod
    def of(
        statement: Statement, expression: Expr, fields: Mapping[str, Field], coarse: bool = False, careful: bool = False
    ) -> "Evaluator":
        """For this expression and its parts."""
        return Evaluator(statement, fields, quadrature.Effort.for_nesting(max(nesting(expression), 1), coarse), careful)

    def values(self, expression: Expr, points: Points, recover: Literal["each", "sum"] | None = None) -> Floats:
        """Digits lost by cancellation are recovered for `each` value, or as far as their `sum` needs, or not at all."""
        kernel, inputs = _lowered(self.statement, expression)

        def whole(some: Points) -> Floats:
            given = {item: self._input(item, some) for item in inputs}
            values = np.asarray(kernel(*given.values())[0], dtype=np.float64)
            return recovered(self.statement, expression, given, values, recover == "each") if recover else values

        return _in_chunks(whole, self._needed(expression, points), _MOST_VALUES)

    def _needed(self, expression: Expr, points: Points) -> Points:
        names = variables_of(self.statement, expression)
        if missing := sorted(names - set(points)):
            raise ProblemError(f"A value of {' and '.join(missing)} is needed.")
        return {name: points[name] for name in names}

    def _input(self, item: Expr, points: Points) -> Floats:
        if self._finest and item.args and (total := self._on_mesh(item, self._needed(item, points))) is not None:
            return total
        if isinstance(item, SpaceIntegral):
            return self._space_integral(item, self._needed(item, points))
        if item.func == Integral:
            volume = as_volume(self.statement, item) if self.statement.regions else None
            if volume and (total := self._volume(volume, self._needed(item, points))) is not None:
                return total
            most = _MOST_VALUES // (self.effort.nodes * min(self.effort.panels, 256))
            return _in_chunks(lambda some: self._integral(item, some), self._needed(item, points), most)
        if not (jet := JetVariable.of(item)):
            return points[item.name]
        field, at = self.fields[jet.field], dict(jet.at)
        places = {name: at.get(name, name) for name in field.coordinates}
        arrays = {name: points[v] if isinstance(v, str) else np.array(float(v)) for name, v in places.items()}
        if isinstance(field, MeshField):
            return sample_mesh_field(self.statement, field, jet.derivative, arrays)
        return _sample(field, jet.derivative, arrays)

    def on_mesh(self, fixed: Points) -> MeshEvaluator:
        """For known points of the fields' mesh. `fixed` has the coordinates other than space."""
        assert self._finest
        return MeshEvaluator(self.statement, self.fields, self._finest.mesh, fixed, self.values)

    def _on_mesh(self, term: Expr, points: Points) -> Floats | None:
        """An integral by the mesh's own rules, or None if it is not one that they can take."""
        evaluator = self.on_mesh(points)

        def estimate() -> Floats | None:
            assert self._finest
            if (parts := lowered_integrals(evaluator.materials, term)) is None:
                return None
            if term.func == Integral:
                self._check_nest(term)
            return np.sum([integrate_on_mesh(evaluator, part, self._finest.order, points) for part in parts], axis=0)

        if (found := evaluator.remembered(term, estimate)) is None:
            return None
        values, errors = found
        return np.asarray(values + errors if self.effort.coarse else values)

    def _check_nest(self, term: Expr) -> None:
        """Raises if constant limits of this integral, or of one within it, leave the domain."""
        integrand, _, *limits = term.args
        if not any(variables_of(self.statement, limit) for limit in limits):
            ends = np.sort([self.values(limit, {}) for limit in limits])
            self._check_limits(coordinate_of(self.statement, term) or "", *ends)
        for inner in nonlocal_terms(integrand):
            self._check_nest(inner)

    def _space_integral(self, term: SpaceIntegral, points: Points) -> Floats:
        if (nested := along_coordinates(self.statement, term)) is not None:
            return Evaluator.of(self.statement, nested, self.fields, self.effort.coarse).values(nested, points)
        return self._by_rule(term, points)

    def _by_rule(self, term: SpaceIntegral, points: Points) -> Floats:
        """By a fixed rule of the domain. Fields and coefficients are taken a hair inside the surface, or outside."""
        statement = self.statement
        edges = {name: breaks_of(self.fields, [term.integrand], name) for name in statement.space}
        rule = space_rule(statement, term, edges, self.effort.coarse)
        weighted = with_true_normals(statement, term.integrand * statement.volume_element)
        hair = _HAIR * max(map(statement.length, statement.space)) * rule.normals
        outer_jets = [jet for jet in jet_variables(weighted) if jet.outer]
        stand_ins = {jet.symbol: symbol(f"outer#{number}") for number, jet in enumerate(outer_jets)}

        def summed(some: Points) -> Floats:
            def at(positions: Floats) -> dict[str, Floats]:
                columns = [*positions.T, *rule.normals.T]
                names = [*statement.space, *(normal(name).name for name in statement.space)]
                own = {name: np.array(column, ndmin=len(_shape(some)) + 1) for name, column in zip(names, columns)}
                return {name: array[..., None] for name, array in some.items()} | own

            behind = at(rule.positions - hair)
            for jet in outer_jets:
                plain = replace(jet, outer=False).symbol
                behind[stand_ins[jet.symbol].name] = self.values(plain, at(rule.positions + hair))
            terms = self.values(weighted.xreplace(stand_ins), behind) * self.values(term.where, at(rule.positions))
            return np.asarray((terms * rule.weights).sum(-1))

        return _in_chunks(summed, points, _MOST_VALUES // max(len(rule.weights), 1))

    def _integral(self, term: Expr, points: Points) -> Floats:
        integrand, bound, *limits = term.args
        depth = len(_shape(points))
        start, stop = (np.array(self.values(limit, points), ndmin=depth)[..., None] for limit in limits)
        lower, upper = np.minimum(start, stop), np.maximum(start, stop)
        outer = {name: array[..., None] for name, array in points.items()}

        for jet in jet_variables(integrand):
            for name in (name for name, place in jet.at if place == bound.name):
                self._check_limits(name, lower, upper)
        cutter = BreakpointFinder(self.statement, bound.name, lower, upper, outer, self.values, self.edges)
        exact, others = cutter.cuts(integrand)
        even = quadrature.initial_cuts(lower, upper, breaks_of(self.fields, [integrand], bound.name), self.effort)
        cuts = quadrature.joined(quadrature.merged(lower, upper, *exact), quadrature.merged(even, *others))

        def along(places: Floats) -> Floats:
            here = {**outer, bound.name: places}
            values = self.values(integrand, here, "sum")
            if self.statement.mesh is None or nonlocal_terms(integrand):  # a region's holes are masked in the integrand
                return values
            return np.where(defined(self.statement, integrand, here), values, 0.0)

        floor = self._floor(integrand, bound.name, outer, lower, upper)
        is_exact = not nonlocal_terms(integrand) and not jet_variables(integrand)
        estimate = quadrature.integrate(along, cuts, self.effort, is_exact, cutter.is_smooth(integrand), floor)
        if estimate.unfinished.any() and self.effort.complete and (count := math.prod(_shape(points))) > 1:
            # Fewer integrals at once may each have more panels.
            return _in_chunks(lambda some: self._integral(term, some), points, count // 8)
        name = bound.name.partition("#")[0]
        if estimate.divergent.any():
            raise ProblemError(f"The integral over {name} diverges: its integrand grows too fast towards some point.")
        if estimate.unfinished.any() and self.effort.complete:
            raise ProblemError(f"The integral over {name} does not converge: its integrand varies too rapidly.")
        total = np.sign(stop - start)[..., 0] * estimate.value
        if self.effort.coarse and self.effort.complete:
            total = total + estimate.error
        return total if depth else total.reshape(())

    def _floor(self, integrand: Expr, name: str, outer: Points, lower: Floats, upper: Floats) -> Floats:
        """By how much the rounding of the fields typically changes an integrand such as (u - exact)^2."""
        if not may_cancel(integrand) or not jet_variables(integrand) or integrand.has(Series, SpaceIntegral):
            return np.zeros(1)
        points = {**outer, name: lower + (upper - lower) * _FLOOR_SHARES}
        given = {item: self._input(item, points) for item in inputs_of(self.statement, integrand)}
        steps = {
            item: FIELD_ROUNDING * values for item, values in given.items() if item.is_Symbol and JetVariable.of(item)
        }
        for term in nonlocal_terms(integrand):
            inner, bound, *limits = term.args
            start, stop = (np.array(self.values(limit, points), ndmin=lower.ndim)[..., None] for limit in limits)
            around = {key: values[..., None] for key, values in points.items()}
            steps[term] = ((stop - start) * self._floor(inner, bound.name, around, start, stop))[..., 0]
        change = np.atleast_1d(rounded(self.statement, integrand, given).change(steps))
        return np.nan_to_num(np.median(change, axis=-1, keepdims=True), posinf=0.0)

    def _volume(self, volume: Volume, points: Points) -> Floats | None:
        """None if its fixed rule is not accurate enough, and adaptive quadrature can do better."""
        for name, limits in volume.limits.items():
            self._check_limits(name, *np.sort(limits))

        def total(coarse: bool) -> Floats:
            nodes, weights = volume.rule(self.statement, partial(breaks_of, self.fields, [volume.integrand]), coarse)

            def summed(some: Points) -> Floats:
                outer = {name: array[..., None] for name, array in some.items()}
                inner = {name: np.array(array, ndmin=len(_shape(some)) + 1) for name, array in nodes.items()}
                terms = self.values(volume.integrand, outer | inner, "sum") * weights
                sizes.append(np.abs(terms).sum(-1).max())
                return np.asarray(terms.sum(-1))

            return _in_chunks(summed, points, _MOST_VALUES // max(len(weights), 1))

        sizes: list[float] = []
        if not self.effort.complete:
            return total(self.effort.coarse)
        fine, coarse = total(False), total(True)
        on_grids = all(self.fields[jet.field].kind == "grid" for jet in jet_variables(volume.integrand))
        if np.abs(fine - coarse).max() > (_VOLUME_ACCURACY if on_grids else _NETWORK_ACCURACY) * max(sizes):
            return None
        return coarse if self.effort.coarse else fine

    def _check_limits(self, coordinate: str, lower: Floats, upper: Floats) -> None:
        first, last = self.statement.domain[coordinate]
        slack = NEARNESS * (last - first)
        if lower.min() < first - slack or upper.max() > last + slack:
            raise ProblemError(
                f"An integral takes {coordinate} from {lower.min():g} to {upper.max():g}, "
                f"beyond the domain, where it runs from {first:g} to {last:g}."
            )

    def edges(self, expressions: Sequence[Expr], variable: str) -> Floats:
        """Places along a variable between which the fields in these expressions vary little."""
        found = [breaks_of(self.fields, expressions, variable)]
        for jet in (jet for part in expressions for jet in jet_variables(part)):
            for name in _along(self.fields[jet.field], jet, variable):
                count = 1 if self.fields[jet.field].kind == "grid" else _NETWORK_CELLS
                found.append(np.linspace(*self.statement.domain[name], count + 1))
        return np.unique(np.concatenate(found))

    def with_limits(self, expression: Expr, points: Points) -> Floats:
        """Values, with every removable 0/0 replaced by its limit."""
        values = self.values(expression, points, "each" if self.careful else None)
        if np.isfinite(values).all() or not expression.args or expression in nonlocal_terms(expression):
            return values
        needed = self._needed(expression, points)
        values = np.array(np.broadcast_to(values, _shape(needed)))
        bad = ~np.isfinite(values)
        there = {name: np.broadcast_to(array, bad.shape)[bad] for name, array in needed.items()}
        holes = [sympy.Dummy(real=True) for _ in expression.args]
        kept = [part if part.is_number else hole for part, hole in zip(expression.args, holes)]
        by_parts = Kernel(self.statement, [expression.func(*kept)], holes)
        limit = by_parts(*(self.with_limits(part, there) for part in expression.args))[0]
        if (expression.is_Mul or expression.is_Add) and not np.isfinite(limit).all():
            limit = np.where(np.isfinite(limit), limit, self._hopital(expression, there, values[bad]))
        values[bad] = limit
        return values

    def _hopital(self, expression: Expr, points: Points, otherwise: Floats) -> Floats:
        # Regular terms stay out of the fraction, where they would call for derivatives of needlessly high order.
        terms = sympy.Add.make_args(expression)
        regular = [term for term in terms if np.isfinite(self.values(term, points)).all()]
        fraction = sympy.Add(*(term for term in terms if term not in regular)).as_numer_denom()
        limit = np.full(otherwise.shape, np.nan)
        for name in coordinates_of(self.statement, fraction[1]):
            (top, bottom), pending = fraction, np.isnan(limit) & (self.values(fraction[1], points) == 0)
            for _ in range(DERIVATIVE_ORDER):  # a 0/0 of yet higher order stays NaN
                share = _VANISHING if jet_variables(top) else _VANISHING_DATA
                pending &= np.abs(self.values(top, points)) <= share * self._usual_size(top)
                if not pending.any():
                    break
                top, bottom = (differentiate(part, name, self.statement.fields) for part in (top, bottom))
                divisor = self.values(bottom, points)
                limit = np.where(pending & (divisor != 0), self.values(top, points) / divisor, limit)
                pending &= divisor == 0
        limit = reduce(np.add, (self.values(term, points) for term in regular), limit)
        return np.where(np.isnan(limit), otherwise, limit)

    def _usual_size(self, expression: Expr) -> float:
        points = domain_of(self.statement).sample(64, np.random.default_rng(0))
        return float(np.nan_to_num(np.abs(self.values(expression, points))).max())
