"""Refuses an answer that the rounding of the user's own formulas has spoilt.

A residual is a difference by design, so its rounding is measured against what an error of `tol` in the fields would do
to it. Both are integrated over the relation's real place, with nodes in every narrow feature of the data. A running
error bound (`pdsl.kernel.running_error`) says where digits may be lost, and an evaluation in many digits there decides.

A relation is an equation or a condition. Its place is where it holds: at its `fixed` coordinates, over its `free` ones.
A jet variable is a field or one of its derivatives, taken as a plain symbol. An input's step is the change in it that
amounts to a relative error of one in its field. The response is the change of the residual under those steps.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.delayed_fields import DelayViews
from pdsl.compiler.domain import domain_of
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.frozen_coefficients import with_typical_geometry
from pdsl.compiler.lengthscales.features import at_its_place, edges_for, feature_edges
from pdsl.compiler.lengthscales.stratified import nodes_in_every_cell
from pdsl.compiler.scales import Scale, field_scales
from pdsl.fields.base import Field, Floats
from pdsl.fields.mesh import MeshField
from pdsl.kernel.evaluator import Kernel
from pdsl.kernel.multiprecision import precise_values, unrecovered_sums
from pdsl.kernel.running_error import may_cancel, rounded
from pdsl.kernel.series import written_out
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Indicator, Integral, JetVariable, atoms_in, jet_variables, nonlocal_terms, symbol
from pdsl.numerics.point_sets import kronecker_points

_SHARE = 0.5  # of tol, that rounding may take
_NO_DIGITS = 0.1  # a relative error that leaves none
_NODES = 16  # at least, where neither the data nor the solution asks for more
_SCATTERED_NODES = 256  # on a shape whose data have no features, where a Gauss rule would need many more
_OWN_CELLS = 64  # of the solution's, in several coordinates together. Along a single coordinate all of them serve.
_BATCH = 20_000  # nodes whose bounds are held at once
_LOCATED_NODES = 1000  # at most, since finding a node in curved elements takes a tenth of a millisecond
_PRECISE_NODES = 16  # evaluated in many digits, at a millisecond each


def check_cancellation(
    statement: Statement, fields: Mapping[str, Field] | None, scales: Mapping[str, float] | None, tol: float
) -> None:
    """Raises a ProblemError, which cites the line, if rounding in a relation amounts to an error above half of `tol`.

    Without `fields`, they are taken to be of the size that the equations suggest.

    `scales` are what each field's error is divided by.
    """
    views = DelayViews(statement)
    statement, fields, scales = views.statement, fields and views.fields(fields), views.scales(scales or {})
    for relation in statement.relations:
        if not _may_lose_digits(relation.residual):
            continue
        with np.errstate(all="ignore"):
            error = _RoundingOfRelation(statement, relation, fields, scales).relative_error(_SHARE * tol)
        if error > _SHARE * tol:
            is_hopeless = error >= _NO_DIGITS
            loss = "all its digits" if is_hopeless else f"all but {-np.log10(error):.0f} of its digits"
            advice = "" if is_hopeless else f", or allow a tol of {10 ** np.ceil(np.log10(error / _SHARE)):.0e}"
            raise ProblemError(
                f"this loses {loss} by cancellation: it subtracts nearly equal numbers. Rewrite the difference so that "
                f"it is small by itself, as 2*sin(x/2)^2 is for 1 - cos(x), or by a few terms of its series{advice}.",
                relation.origin,
            )


@lru_cache(maxsize=1024)
def _may_lose_digits(residual: Expr) -> bool:
    """Whether a residual is worth checking. A sum of plain multiples of fields and one other term is not."""
    terms = sympy.Add.make_args(residual)
    linear = [term for term in terms if any(f.is_Symbol and JetVariable.of(f) for f in sympy.Mul.make_args(term))]
    return len(terms) - len(linear) > 1 or any(map(may_cancel, terms))


def _drawn(odds: Floats, count: int) -> NDArray[np.intp]:
    """So many indices, each as often as its odds say, by systematic sampling."""
    return np.searchsorted(np.cumsum(odds), (np.arange(count) + 0.5) / count * odds.sum())


def _longest_variation(statement: Statement, name: str) -> float:
    """The longest distance over which an error may vary. In an insulated rod that is its length, along any axis."""
    if statement.system == "cartesian" and name in statement.space:
        return max(map(statement.length, statement.space))
    return statement.length(name)


class _RoundingOfRelation:
    """The rounding of one relation's residual. Arrays of points have a column for each coordinate."""

    def __init__(
        self, statement: Statement, relation: Relation, fields: Mapping[str, Field] | None, scales: Mapping[str, float]
    ) -> None:
        """Prepares the residual for sampling, with series written out and typical values for normals.

        `fields` are the solved fields, or None before a solve. `scales` are what each field's error is divided by.
        """
        self._statement = statement
        self._relation = relation
        self._fields = fields
        self._scales = scales
        self._residual = with_typical_geometry(statement, written_out(statement, relation.residual))

    def relative_error(self, enough: float) -> float:
        """The relative error in the fields that would change the residual as much as its rounding does.

        It is zero if even the bound on the rounding amounts to no more than `enough`.
        """
        points, weights = self._quadrature()
        if not len(points):
            return 0.0
        if len(points) > _LOCATED_NODES and any(isinstance(f, MeshField) for f in (self._fields or {}).values()):
            points, weights = self._thinned(points, weights)
        bounds, responses = self._weighted_bounds(points, weights)
        if np.nansum(bounds) <= enough * responses.sum():
            return 0.0
        error = self._integrated_error(points, weights, np.nan_to_num(bounds, posinf=np.inf))
        return float(np.divide(error, responses.sum())) if error else 0.0

    def _weighted_bounds(self, points: Floats, weights: Floats) -> Floats:
        """What `_bounds` returns, times the weights."""
        batches = [self._bounds(batch) for batch in np.array_split(points, 1 + len(points) // _BATCH)]
        return np.asarray(np.concatenate(batches, axis=1) * weights)

    def _thinned(self, points: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Fewer nodes for the same integrals, by importance sampling.

        They are drawn by equal parts for their measure, their rounding and their response, with fields of the likely
        size. Those whose rounding has no bound get a part as well.
        """
        before_a_solve = _RoundingOfRelation(self._statement, self._relation, None, self._scales)
        bounds, responses = before_a_solve._weighted_bounds(points, weights)
        parts = [weights, np.nan_to_num(bounds, posinf=0.0), responses, np.isinf(bounds) * 1.0]
        odds = np.sum([part / part.sum() for part in parts if part.any()], axis=0)
        drawn = _drawn(odds, _LOCATED_NODES)
        return points[drawn], weights[drawn] * odds.sum() / odds[drawn] / _LOCATED_NODES

    def _quadrature(self) -> tuple[Floats, Floats]:
        """Weighted nodes of the relation's place, which follow the data's features and the solution's cells."""
        statement = self._statement
        place = domain_of(statement).place(self._relation)
        names = [name for name in self._relation.free if self._residual.has(symbol(name))]
        edges = {name: feature_edges(statement)[name] for name in names}
        if lossy := unrecovered_sums(statement, self._residual):
            # Such a sum may come out as zero, and so hide the features of what it multiplies.
            unmasked = self._residual.xreplace({term: sympy.Dummy() for term in lossy})
            edges = edges_for(statement, at_its_place(self._relation, unmasked), edges)
        if not place.is_box and all(len(part) == 2 for part in edges.values()):
            # Half of the nodes go equally to the boxes that cover the shape, so that its small parts get some too.
            rule = place.scatter(_SCATTERED_NODES, np.random.default_rng(0), graded=0.5)
            return rule.points, rule.weights
        for name in self._relation.free:
            edges[name] = np.union1d(edges.get(name, ()), self._edges_of_the_solution(name))
        return nodes_in_every_cell(statement, self._relation, edges, _NODES)

    def _edges_of_the_solution(self, name: str) -> Floats:
        """The edges of the solution's cells along a coordinate, which crowd where the fields change quickly.

        In several coordinates only every few are taken, to bound the number of cells.
        """
        own = [field.breaks(name) for field in (self._fields or {}).values() if name in field.coordinates]
        edges = max(own, key=len, default=np.empty(0))
        if len(self._relation.free) == 1:
            return edges
        return edges[:: 1 + int(len(edges) / _OWN_CELLS ** (1 / len(self._relation.free)))]

    def _bounds(self, points: Floats) -> Floats:
        """As (2, points): a bound on the avoidable rounding, and the residual's response."""
        inputs, steps = self._inputs_and_steps(points)
        result = rounded(self._statement, self._residual, inputs)
        bound = np.where(result.is_avoidable(inputs), result.error, 0.0)
        response = np.nan_to_num(result.change(steps), posinf=0.0)
        return np.array([np.broadcast_to(row, len(points)) for row in (bound, response)])

    def _integrated_error(self, points: Floats, weights: Floats, bounds: Floats) -> float:
        """The integral of the true rounding, from a few nodes that are drawn in proportion to the weighted `bounds`."""
        is_unbounded = np.isinf(bounds)
        error = 0.0
        for odds in (np.where(is_unbounded, 0.0, bounds), is_unbounded * 1.0):
            if odds.any():
                drawn = _drawn(odds, _PRECISE_NODES)
                error += odds.sum() * np.mean(self._true_errors(points[drawn]) * weights[drawn] / odds[drawn])
        return error

    def _true_errors(self, points: Floats) -> Floats:
        """The residual's actual rounding error at each point, by comparison with an evaluation in many digits.

        It is infinite where float64 gives no value although there is one, and zero where there is none.
        """
        inputs, _ = self._inputs_and_steps(points)
        (values,) = Kernel(self._statement, [self._residual], list(inputs))(*inputs.values())
        truth = precise_values(self._statement, self._residual, inputs)
        return np.where(np.isfinite(truth), np.nan_to_num(np.abs(values - truth), nan=np.inf, posinf=np.inf), 0.0)

    def _inputs_and_steps(self, points: Floats) -> tuple[dict[Expr, Floats], dict[Expr, Floats]]:
        """The residual's inputs at the points, and the change in them that is a relative error of one."""
        statement = self._statement
        named = dict(zip(statement.coordinates, points.T))
        terms = nonlocal_terms(self._residual)
        local = self._residual.xreplace({term: sympy.Dummy() for term in terms})
        inputs = {symbol(name): values for name, values in named.items()}
        volumes = sorted(atoms_in(local, Indicator), key=str)  # which arithmetic in many digits must be given
        inputs |= zip(volumes, Kernel(statement, volumes, list(inputs))(*inputs.values()) if volumes else ())
        steps = {}
        for jet in jet_variables(local):
            inputs[jet.symbol], steps[jet.symbol] = self._value_and_step(jet, named)
        for term in terms:
            inputs[term] = self._size_of_integral(term, named)
            steps[term] = np.abs(inputs[term]) * bool(jet_variables(term))
        return inputs, steps

    def _value_and_step(self, jet: JetVariable, points: Mapping[str, Floats]) -> tuple[Floats, Floats]:
        """A jet variable's values at the points, and its step. Before a solve, values of the likely size stand in."""
        statement = self._statement
        count = len(next(iter(points.values())))
        lengths = np.prod([_longest_variation(statement, name) for name in jet.derivative])
        if self._fields is None:
            solved = self._scales.get(jet.field)  # which spares a search of the whole shape
            scale = Scale(0.0, solved) if solved else field_scales(statement)[jet.field]
            variation = scale.size * kronecker_points(count, 1)[:, 0] / lengths
            return variation + (0.0 if jet.derivative else scale.offset), np.asarray(scale.size / lengths)
        field = self._fields[jet.field]
        at = dict(jet.at)
        places = [np.full(count, at[name]) if name in at else points[name] for name in field.coordinates]
        values = field.at(places, jet.derivative)
        # The scale of a field that came out as zero is a guess, and zero is what total cancellation gives.
        if jet.field not in self._scales or not (values.any() or self._is_nonzero(field)):
            return values, np.abs(values)
        step = np.asarray(self._scales[jet.field] / lengths)
        return values, np.maximum(step, np.abs(values)) if jet.derivative else step

    def _is_nonzero(self, field: Field) -> bool:
        """Whether the field is nonzero at a few sample points. If not, it is held to the stricter measure."""
        points = domain_of(self._statement).sample(_NODES, np.random.default_rng(0))
        return bool(field.at([points[name] for name in field.coordinates]).any())

    def _size_of_integral(self, term: Expr, points: Mapping[str, Floats]) -> Floats:
        """A typical value of an integral: that at one of the points, since it is costly, or 1 if it cannot be had.

        Its own rounding is dealt with where it is evaluated.
        """
        if term.func != Integral or (self._fields is None and jet_variables(term)):
            return np.ones(1)
        middle = {name: values[len(values) // 2, None] for name, values in points.items()}
        return evaluate(self._statement, term, self._fields or {}, middle)
