"""The value of any expression of solved fields, at any points.

A jet variable is a field or one of its derivatives, taken as a plain symbol. A hole is a part of the domain's box that
lies outside its regions or its mesh. A region's level is a function that is positive inside it. Plain integrals run
over intervals, with integrands that are zero in holes. A field's breaks are the edges of its cells. The effort says how
many nodes and panels a quadrature may spend; it is `complete` if that is enough for any reasonable integrand.
"""

import math
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Literal

import numpy as np
import sympy
from numpy.typing import ArrayLike, NDArray
from sympy import Expr

from pdsl.compiler import quadrature
from pdsl.compiler.domain import domain_of
from pdsl.compiler.enclosure.quadrature_breakpoints import BreakpointFinder
from pdsl.compiler.field_values import breaks_of, jet_values, smooth_between
from pdsl.compiler.integrals import (
    along_coordinates,
    as_plain_integrals,
    coordinate_of,
    has_holes,
    in_regions,
    inputs_of,
    local_jet_variables,
    moving_levels,
    nesting,
    regions_at,
    variables_of,
)
from pdsl.compiler.integrand_impulses import impulses_under
from pdsl.compiler.on_meshes.integrals import Corrections, integrate_on_mesh, lowered_integrals
from pdsl.compiler.on_meshes.values import MeshEvaluator, finest_field
from pdsl.compiler.point_arrays import MOST_VALUES, Points, compacted, in_chunks, shape_of
from pdsl.compiler.removable import LimitFinder, ZeroTest
from pdsl.compiler.surface_rules import integrate_by_rule, space_rule
from pdsl.compiler.volumes import Volume, as_volume
from pdsl.fields.base import Field, Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.kernel.multiprecision import recovered
from pdsl.kernel.running_error import FIELD_ROUNDING, may_cancel, rounded
from pdsl.language.errors import ProblemError
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import (
    Integral,
    JetVariable,
    Series,
    SpaceIntegral,
    jet_variables,
    nonlocal_terms,
)
from pdsl.numerics.point_sets import kronecker_points
from pdsl.numerics.threads import one_blas_thread

_USUAL_PANELS = 256  # more than most integrals need, by which to plan memory
_FLOOR_SHARES = kronecker_points(5, 1)[:, 0]  # of an interval, at which an integrand's noise is gauged
_VOLUME_ACCURACY = 1e-7  # of the coarse rule, at which the usual one is good to about 1e-10
_NETWORK_ACCURACY = 1e-3  # the same for networks, on which adaptive quadrature is dear; it shows in the error


@one_blas_thread()
def evaluate(
    statement: Statement,
    expression: Expr,
    fields: Mapping[str, Field],
    points: Mapping[str, ArrayLike],
    coarse: bool = False,
    careful: bool = False,
    corrections: Corrections | None = None,
    may_be_zero: ZeroTest | None = None,
) -> Floats:
    """The values of an expanded expression, in the shape to which all of `points` broadcast.

    Only the coordinates that it depends on need be given. Holes are not masked, except under integrals.
    `coarse` integrates less accurately, so that the difference shows the error of quadrature.
    `careful` recovers the digits that are lost by cancellation, as is always done in integrands.
    `corrections` apply to integrals over a mesh.
    `may_be_zero` judges the numerator of a 0/0 by its estimated error, before a limit is taken.
    """
    shape, compact = compacted(points)
    if 0 in shape:
        return np.empty(shape)
    expression = as_plain_integrals(statement, sympy.S(expression))
    with np.errstate(all="ignore"):
        evaluator = Evaluator.of(statement, expression, fields, coarse, corrections)
        first_values = partial(evaluator.values, recover="each" if careful else None)
        values = LimitFinder(statement, evaluator.values, first_values, may_be_zero).with_limits(expression, compact)
    return np.array(np.broadcast_to(values, shape), dtype=np.float64)


def taken_as_limits(
    statement: Statement, expression: Expr, fields: Mapping[str, Field], points: Mapping[str, ArrayLike]
) -> NDArray[np.bool_]:
    """Where `evaluate` can give a finite value only as a limit."""
    shape, compact = compacted(points)
    expression = as_plain_integrals(statement, expression)
    with np.errstate(all="ignore"):
        values = Evaluator.of(statement, expression, fields).values(expression, compact, "each")
    return np.broadcast_to(~np.isfinite(values), shape)


def mesh_evaluator(statement: Statement, fields: Mapping[str, Field], fixed: Points) -> MeshEvaluator:
    """An evaluator at points of the fields' mesh whose cells are known. `fixed` has the other coordinates."""
    return Evaluator(statement, fields, quadrature.QuadratureEffort.for_nesting(1, coarse=False)).on_mesh(fixed)


def coordinates_of(statement: Statement, expression: Expr) -> tuple[str, ...]:
    """The coordinates that an expression depends on, in the domain's order."""
    names = variables_of(statement, as_plain_integrals(statement, expression))
    return tuple(name for name in statement.domain if name in names)


def inside(statement: Statement, points: Mapping[str, ArrayLike]) -> NDArray[np.bool_]:
    """Which points lie in the domain, its boundary included."""
    shape, compact = compacted(points)
    return np.array(np.broadcast_to(domain_of(statement).contains(compact), shape))


def defined(statement: Statement, expression: Expr, points: Mapping[str, ArrayLike]) -> NDArray[np.bool_]:
    """At which points the expression reads nothing from a hole."""
    shape, compact = compacted(points)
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
    return list(dict.fromkeys([*levels, *moving_levels(statement, expression)]))


@lru_cache(maxsize=1024)
def _lowered(statement: Statement, expression: Expr) -> tuple[Kernel, list[Expr]]:
    """The expression compiled to a function, and the symbols and integrals that it takes."""
    inputs = inputs_of(statement, expression)
    return Kernel(statement, [expression], inputs), inputs


class Evaluator:
    """Evaluates expressions whose integrals are plain, at points that all have as many axes. Callers silence numpy."""

    def __init__(
        self,
        statement: Statement,
        fields: Mapping[str, Field],
        effort: quadrature.QuadratureEffort,
        corrections: Corrections | None = None,
    ) -> None:
        """Keeps the solved `fields` by name, and the `effort` that each integral may spend.

        `corrections` apply to integrals over a mesh. `_finest` is the finest field on a mesh, or None if there is none.
        """
        self.statement = statement
        self.fields = fields
        self.effort = effort
        self._corrections = corrections
        self._finest = finest_field(fields)

    @staticmethod
    def of(
        statement: Statement,
        expression: Expr,
        fields: Mapping[str, Field],
        coarse: bool = False,
        corrections: Corrections | None = None,
    ) -> "Evaluator":
        """An evaluator for this expression and its parts, whose effort suits the depth of its nested integrals."""
        return Evaluator(
            statement, fields, quadrature.QuadratureEffort.for_nesting(max(nesting(expression), 1), coarse), corrections
        )

    def values(self, expression: Expr, points: Points, recover: Literal["each", "sum"] | None = None) -> Floats:
        """The expression's values, in a shape that broadcasts with the points.

        Digits lost by cancellation are recovered for `each` value, or as far as their `sum` needs, or not at all.
        """
        kernel, inputs = _lowered(self.statement, expression)

        def whole(some: Points) -> Floats:
            given = {item: self._input(item, some) for item in inputs}
            values = np.asarray(kernel(*given.values())[0], dtype=np.float64)
            return recovered(self.statement, expression, given, values, recover == "each") if recover else values

        return in_chunks(whole, self._needed(expression, points), MOST_VALUES)

    def _needed(self, expression: Expr, points: Points) -> Points:
        """Only the variables that the expression depends on, so that it is not evaluated along the others."""
        names = variables_of(self.statement, expression)
        if missing := sorted(names - set(points)):
            raise ProblemError(f"A value of {' and '.join(missing)} is needed.")
        return {name: points[name] for name in names}

    def _input(self, item: Expr, points: Points) -> Floats:
        """The values of one of a kernel's inputs: an integral, a jet variable or a plain variable."""
        if self._finest and item.args and (total := self._on_mesh(item, self._needed(item, points))) is not None:
            return total
        if isinstance(item, SpaceIntegral):
            return self._space_integral(item, self._needed(item, points))
        if item.func == Integral:
            volume = as_volume(self.statement, item) if self.statement.regions else None
            if volume and (total := self._volume(volume, self._needed(item, points))) is not None:
                return total
            most = MOST_VALUES // (self.effort.nodes * min(self.effort.panels, _USUAL_PANELS))
            return in_chunks(lambda some: self._integral(item, some), self._needed(item, points), most)
        if not (jet := JetVariable.of(item)):
            return points[item.name]
        return jet_values(self.statement, self.fields, jet, points)

    def on_mesh(self, fixed: Points) -> MeshEvaluator:
        """An evaluator at points of the fields' mesh whose cells are known. `fixed` has the other coordinates."""
        assert self._finest
        return MeshEvaluator(self.statement, self.fields, self._finest.mesh, fixed, self.values)

    def _on_mesh(self, term: Expr, points: Points) -> Floats | None:
        """An integral by the mesh's own rules, or None if it is not one that they can take.

        At the coarse effort its error is added, so that the difference of the two efforts shows that error.
        """
        evaluator = self.on_mesh(points)

        def estimate() -> Floats | None:
            """The integral's values and errors, stacked on a first axis, or None."""
            assert self._finest
            if (parts := lowered_integrals(evaluator.materials, term)) is None:
                return None
            if term.func == Integral:
                self._check_nest(term)
            order = self._finest.order
            return np.sum(
                [integrate_on_mesh(evaluator, part, order, points, self._corrections) for part in parts], axis=0
            )

        if (found := evaluator.remembered((term, self._corrections), estimate)) is None:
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
        """An integral over all of space or over a surface, for fields without a mesh.

        It is done adaptively along the coordinates if it can be, and otherwise by a fixed rule of the domain.
        """
        if (nested := along_coordinates(self.statement, term)) is not None:
            return Evaluator.of(self.statement, nested, self.fields, self.effort.coarse).values(nested, points)
        edges = {name: breaks_of(self.fields, [term.integrand], name) for name in self.statement.space}
        rule = space_rule(self.statement, term, edges, self.effort.coarse)
        return integrate_by_rule(self.statement, self.values, term, rule, points)

    def _integral(self, term: Expr, points: Points) -> Floats:
        """A one-dimensional integral at each of the points, by adaptive quadrature along a new last axis.

        It is cut at the integrand's jumps and at the fields' breaks. Raises ProblemError if it does not converge.
        """
        integrand, bound, *limits = term.args
        depth = len(shape_of(points))
        start, stop = (np.array(self.values(limit, points), ndmin=depth)[..., None] for limit in limits)
        lower = np.minimum(start, stop)
        upper = np.maximum(start, stop)
        outer = {name: array[..., None] for name, array in points.items()}

        for jet in jet_variables(integrand):
            for name in (name for name, place in jet.at if place == bound.name):
                self._check_limits(name, lower, upper)
        cutter = BreakpointFinder(
            self.statement,
            bound.name,
            lower,
            upper,
            outer,
            self.values,
            partial(smooth_between, self.statement, self.fields),
        )
        exact, others = cutter.cuts(integrand)
        even = quadrature.initial_cuts(lower, upper, breaks_of(self.fields, [integrand], bound.name), self.effort)
        cuts = quadrature.joined(quadrature.merged(lower, upper, *exact), quadrature.merged(even, *others))

        def along(places: Floats) -> Floats:
            """The integrand at these values of its variable, and zero outside a mesh file's shape."""
            here = {**outer, bound.name: places}
            values = self.values(integrand, here, "sum")
            if self.statement.mesh is None or nonlocal_terms(integrand):  # a region's holes are masked in the integrand
                return values
            return np.where(defined(self.statement, integrand, here), values, 0.0)

        floor = self._floor(integrand, bound.name, outer, lower, upper)
        is_exact = not nonlocal_terms(integrand) and not jet_variables(integrand)
        estimate = quadrature.integrate(along, cuts, self.effort, is_exact, cutter.is_smooth(integrand), floor)
        if estimate.unfinished.any() and self.effort.complete and (count := math.prod(shape_of(points))) > 1:
            # Fewer integrals at once may each have more panels.
            return in_chunks(lambda some: self._integral(term, some), points, count // 8)
        name = bound.name.partition("#")[0]
        if estimate.divergent.any():
            raise ProblemError(f"The integral over {name} diverges: its integrand grows too fast towards some point.")
        if estimate.unfinished.any() and self.effort.complete:
            raise ProblemError(f"The integral over {name} does not converge: its integrand varies too rapidly.")
        impulses = impulses_under(self.fields, self.values, term, outer, (lower, upper))
        total = np.sign(stop - start)[..., 0] * (estimate.value + impulses)
        if self.effort.coarse and self.effort.complete:
            total = total + estimate.error
        return total if depth else total.reshape(())

    def _floor(self, integrand: Expr, name: str, outer: Points, lower: Floats, upper: Floats) -> Floats:
        """The noise floor of an integrand such as (u - exact)^2: how much the fields' rounding typically changes it.

        It has an entry for each outer point, and a last axis of one. Quadrature resolves nothing below it.
        """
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
        """An integral over a region by a fixed rule. None if that is so coarse that adaptive quadrature is needed."""
        for name, limits in volume.limits.items():
            self._check_limits(name, *np.sort(limits))

        def total(coarse: bool) -> Floats:
            """The integral by the coarse rule or the usual one. It adds the integral of the magnitude to `sizes`."""
            nodes, weights = volume.rule(self.statement, partial(breaks_of, self.fields, [volume.integrand]), coarse)

            def summed(some: Points) -> Floats:
                """The weighted sum over the rule's nodes, for some of the outer points."""
                outer = {name: array[..., None] for name, array in some.items()}
                inner = {name: np.array(array, ndmin=len(shape_of(some)) + 1) for name, array in nodes.items()}
                terms = self.values(volume.integrand, outer | inner, "sum") * weights
                sizes.append(np.abs(terms).sum(-1).max())
                return np.asarray(terms.sum(-1))

            return in_chunks(summed, points, MOST_VALUES // max(len(weights), 1))

        sizes: list[float] = []
        if not self.effort.complete:
            return total(self.effort.coarse)
        fine = total(False)
        coarse = total(True)
        on_grids = all(self.fields[jet.field].kind == "grid" for jet in jet_variables(volume.integrand))
        if np.abs(fine - coarse).max() > (_VOLUME_ACCURACY if on_grids else _NETWORK_ACCURACY) * max(sizes):
            return None
        return coarse if self.effort.coarse else fine

    def _check_limits(self, coordinate: str, lower: Floats, upper: Floats) -> None:
        """Raises ProblemError if an integral takes the coordinate beyond its interval."""
        if coordinate in self.statement.moving:  # beyond such a bound an integrand is zero
            return
        first, last = self.statement.domain[coordinate]
        slack = NEARNESS * (last - first)
        if lower.min() < first - slack or upper.max() > last + slack:
            raise ProblemError(
                f"An integral takes {coordinate} from {lower.min():g} to {upper.max():g}, "
                f"beyond the domain, where it runs from {first:g} to {last:g}."
            )
