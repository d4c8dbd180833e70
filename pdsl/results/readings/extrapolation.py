"""The further error of a reading at a singularity of the solution, where two approximations are no guide.

Both miss much the same part of a singular value, and both are finite where the truth is not. So the point is approached
by halving the distance to it, for as long as they agree on each change. A power of the distance makes those changes a
geometric series, whose sum is the true value, if it has one: this is Aitken's extrapolation (A. C. Aitken,
Proc. Roy. Soc. Edinburgh 46, 1926).

A reading is the value of an expression at a point. The two approximations are the solution's fields (`ours`) and its
companion (`theirs`). A jet variable is a field or one of its derivatives, and its `at` pins some coordinates. Breaks
are the edges of the fields' cells. A plain integral is a one-dimensional one with explicit limits. A law is a run of
`_RUN` changes of one sign on which both approximations agree, and their discord is the size of their difference.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from sympy import Expr

from pdsl.compiler.evaluation import Evaluator, inside
from pdsl.compiler.field_values import breaks_of
from pdsl.compiler.integrals import as_plain_integrals, in_regions, local_jet_variables, nesting, variables_of
from pdsl.compiler.on_meshes.regularity import assured_powers
from pdsl.compiler.on_meshes.values import finest_field
from pdsl.compiler.point_arrays import Points
from pdsl.compiler.quadrature import QuadratureEffort
from pdsl.fields.base import Floats
from pdsl.fields.mesh import MeshField
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import JetVariable, SpaceIntegral, jet_variables, nonlocal_terms
from pdsl.numerics.bisection import Flags
from pdsl.numerics.point_sets import kronecker_points
from pdsl.numerics.polynomials import gauss
from pdsl.results.sampling import Fields, breaks_along, cell_widths

_HALVINGS = 40  # of a distance or of a panel, down to about the finest cell that floating point allows
_AGREEMENT = 0.12  # of a change, within which both approximations must agree on it
_SETTLED = 0.1  # of the changes after a law: at a singularity, the approximations end about twice as far apart
_CHANCE = 1e-4  # of a law's last change: if they differ by less in all that follows, it held by chance
_RUN = 3  # changes in a row that show a law
_SMOOTH = 0.56  # the ratio of changes is a half for a smooth function, or less
_DIVERGENT = 0.88  # from this ratio on, a series cannot be told from one that diverges
_SAFETY = 2.0  # on the distance from the extrapolated value
_SUSPECT = 2e-3  # of a quantity's change over a cell: the approximations differ by more at any singularity
_STEEP = 0.3  # of its change over half a cell: a smooth quantity makes a tenth of that so close by
_BESIDE = 0.02  # of a cell: on a wall, a condition may make both agree at the point itself
_ROUNDING = 1e-9  # of its size: a smaller difference is no sign of anything
_CANDIDATES = 3  # places in an integral that are examined, worst first
_SHARES = kronecker_points(3, 1)[:, 0]  # of an enclosing integral's interval; none is special
_SHELL_NODES = 8  # Gauss points, which integrate a power of the distance over one halving to ten digits
_JUST_WITHIN = 1e-6  # of a cell, so that its own polynomial is read and not its neighbour's
_SAME_PLACE = 0.02  # of an interval: candidates closer than this see one singularity


def singular_errors(
    statement: Statement, fields: Fields, companion: Fields, expression: Expr, points: Points
) -> Iterator[tuple[Expr, Floats]]:
    """Yields each jet variable or integral in the expression that has such an error, with that error at the points.

    The errors are absolute, and infinite where the true value seems to be.
    """
    expression = as_plain_integrals(statement, expression)
    # Inner integrals need few digits here, and where a region's chord vanishes they are all rounding.
    effort = replace(
        QuadratureEffort.for_nesting(max(nesting(expression), 1), coarse=False), halvings=_HALVINGS, complete=False
    )
    pair = _Extrapolation(statement, *(Evaluator(statement, side, effort) for side in (fields, companion)))
    dimensions = max(map(np.ndim, points.values()), default=0)
    with np.errstate(all="ignore"):
        found = list(pair.errors(expression, {name: np.array(v, ndmin=dimensions) for name, v in points.items()}))
    return ((item, errors) for item, errors in found if errors.any())


@dataclass(frozen=True)
class _Extrapolation:
    """The two approximations, between which each change is confirmed."""

    statement: Statement
    ours: Evaluator
    theirs: Evaluator

    def errors(self, expression: Expr, points: Points) -> Iterator[tuple[Expr, Floats]]:
        """Each jet variable and each integral of the expression, with its further error at the points."""
        for jet in local_jet_variables(expression):
            yield jet.symbol, self._at_points(jet, points)
        for term in filter(jet_variables, nonlocal_terms(expression)):
            if isinstance(term, SpaceIntegral) or finest_field(self.ours.fields):
                continue
            integrand, bound, *limits = term.args
            start, stop = (self.ours.values(limit, points) for limit in limits)
            own = {name: points[name] for name in variables_of(self.statement, term)}
            yield term, self._in_integral(term, own, np.minimum(start, stop), np.maximum(start, stop))
            # What is singular all along the interval is so at most of a few places on it.
            dimensions = max(map(np.ndim, points.values()), default=0)
            inner = {name: values[..., None] for name, values in points.items()}
            inner[bound.name] = np.array(start[..., None] + (stop - start)[..., None] * _SHARES, ndmin=dimensions + 1)
            for item, errors in self.errors(integrand, inner):
                yield item, np.median(np.atleast_1d(errors), axis=-1)

    def _both(self, expression: Expr, points: Points) -> Floats:
        """The values from both approximations, along a new first axis."""
        shape = np.broadcast_shapes(*(values.shape for values in points.values()))
        return np.array([np.broadcast_to(side.values(expression, points), shape) for side in (self.ours, self.theirs)])

    def _at_points(self, jet: JetVariable, points: Points) -> Floats:
        """The error that shows on rays along each coordinate, from both ends of its interval towards the points."""
        statement = self.statement
        plain = JetVariable(jet.field, jet.derivative).symbol
        at = {name: dict(jet.at).get(name, name) for name in statement.fields[jet.field]}
        dimensions = max(map(np.ndim, points.values()), default=0)
        place = {name: points[v] if isinstance(v, str) else np.array(v, ndmin=dimensions) for name, v in at.items()}
        errors = np.zeros(np.broadcast_shapes(*(values.shape for values in place.values())))
        for name in place:
            suspect = np.array(np.broadcast_to(self._is_suspect(plain, place, name), errors.shape))
            most = np.full(errors.shape, np.inf)
            if name in statement.space and suspect.any():
                most[suspect] = self._greatest_ratios(
                    jet, {k: np.broadcast_to(v, most.shape)[suspect] for k, v in place.items()}
                )
                suspect &= most > _SMOOTH
            if not suspect.any():
                continue
            some = {key: np.broadcast_to(values, suspect.shape)[suspect][:, None] for key, values in place.items()}
            for end in statement.domain[name]:
                ray = some | {name: some[name] + (end - some[name]) * _distances()}
                values = self._both(plain, ray)
                if in_regions(statement, jet):
                    values = np.where(inside(statement, ray), values, np.nan)
                ours, theirs = np.diff(values)
                # On a mesh, the singular corners are known from the shape as well.
                may_level_off = finest_field(self.ours.fields) is not None
                remainder = _remainder(ours, theirs, may_level_off, most[suspect][:, None])
                errors[suspect] = np.maximum(errors[suspect], remainder)
        return errors

    def _greatest_ratios(self, jet: JetVariable, place: Points) -> Floats:
        """The greatest ratio of changes that theory allows toward each point. Any steeper law is of something nearby.

        It is infinite where theory says nothing, as for all fields but those on a mesh. `place` has flat arrays.
        """
        statement = self.statement
        field = self.ours.fields[jet.field]
        ratios = np.full(len(next(iter(place.values()))), np.inf)
        times = np.unique(place.get(TIME, 0.0))
        if not isinstance(field, MeshField) or len(times) > 1:
            return ratios
        evaluator = self.ours.on_mesh({TIME: np.array(times[0])} if TIME in place else {})
        cells = evaluator.materials.locate(np.column_stack([place[name] for name in statement.space])).cells
        if (is_inside := cells >= 0).any():
            distinct, positions = np.unique(cells[is_inside], return_inverse=True)
            powers = assured_powers(evaluator, jet, distinct)[positions]
            ratios[is_inside] = np.where(powers > 0, 0.5**powers, np.inf)
        return ratios

    def _is_suspect(self, expression: Expr, place: Points, name: str) -> Flags:
        """Where the approximations are steep along this coordinate, or differ markedly at or just beside the point."""
        breaks = breaks_along(self.statement, self.ours.fields, name)
        width = cell_widths(self.statement, self.ours.fields, name, place)
        steps = [
            np.clip(place[name] + share * width, breaks[0], breaks[-1]) for share in (0, -_BESIDE, _BESIDE, -0.5, 0.5)
        ]
        close = np.array([self._both(expression, {**place, name: step}) for step in steps[:3]])
        # One side may end at another singularity, or at the point itself.
        sides = [np.abs(self.ours.values(expression, {**place, name: step}) - close[0, 0]) for step in steps[3:]]
        change = np.nan_to_num(np.fmin(*(np.where(side > 0, side, np.nan) for side in sides)))
        gap = np.abs(close[:, 0] - close[:, 1]).max(axis=0)
        noise = _ROUNDING * np.abs(close[0, 0])
        is_steep = np.ptp(close[:, 0], axis=0) > _STEEP * change + noise
        return np.asarray(is_steep | (gap > _SUSPECT * change + noise))

    def _in_integral(self, term: Expr, points: Points, lower: Floats, upper: Floats) -> Floats:
        """An integral's further error, from the few cell ends at which the integrand's approximations differ most."""
        integrand = term.args[0]
        name = term.args[1].name
        dimensions = max(map(np.ndim, (lower, upper, *points.values())))
        lower, upper = (np.array(limit, ndmin=dimensions)[..., None] for limit in (lower, upper))
        outer = {key: values[..., None] for key, values in points.items()}
        # A solver puts a break at a singularity. Each cell is looked at from just within its ends.
        breaks = np.concatenate([breaks_of(self.ours.fields, [integrand], name), [np.nanmin(lower), np.nanmax(upper)]])
        edges = np.clip(np.unique(breaks), lower, upper)
        ends = np.stack([edges[..., :-1], edges[..., 1:]], -1).reshape(*edges.shape[:-1], -1)
        others = np.stack([edges[..., 1:], edges[..., :-1]], -1).reshape(ends.shape)
        if not ends.size:
            return np.zeros(())
        ours, theirs = self._both(integrand, {**outer, name: ends + _JUST_WITHIN * (others - ends)})
        change = np.abs(ours - ours.reshape(*ours.shape[:-1], -1, 2)[..., ::-1].reshape(ours.shape))
        gaps = np.nan_to_num(np.abs(ours - theirs))
        gaps = np.where((gaps > _SUSPECT * change + _ROUNDING * np.abs(ours)) & (ends != others), gaps, 0.0)
        errors = np.zeros(gaps.shape[:-1])
        for _ in range(_CANDIDATES):
            if not (suspect := np.asarray(gaps.any(axis=-1))).any():
                break
            end = np.take_along_axis(np.broadcast_to(ends, gaps.shape), gaps.argmax(axis=-1)[..., None], -1)
            some = {key: np.broadcast_to(values, end.shape)[suspect] for key, values in outer.items()}
            for limit in (lower, upper):
                far = np.broadcast_to(limit, end.shape)[suspect]
                errors[suspect] += _remainder(*self._shells(integrand, name, some, end[suspect], far))
            gaps = np.where(np.abs(ends - end) > _SAME_PLACE * (upper - lower), gaps, 0.0)
        return errors

    def _shells(self, integrand: Expr, name: str, outer: Points, end: Floats, far: Floats) -> Floats:
        """The integrals over intervals that halve towards `end`, as (approximations, rows, intervals)."""
        nodes, weights = gauss(_SHELL_NODES)
        distances = (far - end) * _distances()[:-1]
        places = end[..., None] + distances[..., None] * (nodes + 3) / 4
        values = self._both(integrand, {**outer, name: places.reshape(len(end), -1)})
        return np.asarray(values.reshape(2, *places.shape) @ weights * np.abs(distances) / 4)


def _distances() -> Floats:
    """Shares of the way that halve again and again, and at last zero."""
    return np.append(0.5 ** np.arange(_HALVINGS), 0.0)


def _remainder(changes: Floats, others: Floats, may_level_off: bool = False, most: Floats | float = np.inf) -> Floats:
    """The error in the sum of each row of `changes`, of which `others` is a second approximation.

    A few changes in a row, of one sign, on which both agree are a law. The rest of the row is compared with the
    geometric series that continues it. With `may_level_off`, a law is ignored if both agree on all that follows it.
    Where the ratio of changes is known to end at `most` or less, which is then below one, the series converges.
    """
    is_sure = np.abs(changes - others) < _AGREEMENT * np.abs(changes)
    is_sure &= np.abs(changes) > _ROUNDING * np.nanmax(np.abs(changes), axis=-1, keepdims=True, initial=0.0)
    runs = np.lib.stride_tricks.sliding_window_view(np.where(is_sure, changes, np.nan), _RUN, axis=-1)
    is_law = np.asarray((runs > 0).all(axis=-1) | (runs < 0).all(axis=-1))
    ratio = np.minimum((runs[..., -1] / runs[..., 0]) ** (1 / (_RUN - 1)), most)
    may_diverge = (ratio >= _DIVERGENT) & np.isinf(most)
    rest, discord = (_beyond(np.nan_to_num(part)) for part in (changes, np.abs(changes - others)))
    diverges = may_diverge & (discord > _AGREEMENT * np.abs(runs[..., -1]))
    geometric_rest = runs[..., -1] * ratio / (1 - ratio)
    errors = np.where(may_diverge, 0.0, _SAFETY * np.abs(geometric_rest - rest))
    # The last law counts, and so does one that ends in more discord than its own changes.
    later_laws: Floats = np.cumsum(is_law[:, ::-1], axis=-1)[:, ::-1] - is_law
    ends = is_law & ~np.roll(is_law, -1, axis=-1)
    counts = ends & ((later_laws == 0) | (discord > np.abs(runs[..., -1]))) & (ratio > _SMOOTH)
    # Toward a singularity the approximations part, unless the law lasts to the end.
    counts[:, :-2] &= (discord > _CHANCE * np.abs(runs[..., -1]))[:, :-2]
    if may_level_off:
        counts &= ~_is_settled(changes, others)
    worst = np.where(counts, np.where(diverges, np.inf, errors), 0.0).max(axis=-1)
    return np.where(_never_shrinks(changes), np.inf, worst)


def _is_settled(changes: Floats, others: Floats) -> Flags:
    """For each run, whether both approximations agree closely on all that follows it.

    The far field of a small cavity grows by a law, as if toward a singularity, and then levels off.
    """
    later = _beyond(np.abs(np.nan_to_num(changes)))
    gaps = np.nan_to_num(changes - others)
    ends_alike = np.abs(gaps.sum(axis=-1, keepdims=True)) < _SETTLED * later
    return np.asarray(ends_alike & (_beyond(np.abs(gaps)) < 2 * _AGREEMENT * later))


def _never_shrinks(changes: Floats) -> Flags:
    """Which rows still have large changes of one sign at the very end, as a network with a singular function has."""
    early = np.abs(np.nan_to_num(changes[:, : _HALVINGS // 4])).max(axis=-1, keepdims=True)
    is_endless = (np.abs(changes[:, -_RUN - 1 : -1]) > _AGREEMENT * early).all(axis=-1) & (early[:, 0] > 0)
    is_endless &= np.abs(np.sign(changes[:, -_RUN - 1 : -1]).sum(axis=-1)) == _RUN
    is_endless &= np.abs(changes[:, -2]) >= _DIVERGENT**_RUN * np.abs(changes[:, -_RUN - 2])
    return np.asarray(is_endless)


def _beyond(terms: Floats) -> Floats:
    """For each run, the sum of the terms after it."""
    sums = np.cumsum(terms[:, ::-1], axis=-1)[:, ::-1]
    return np.concatenate([sums[:, _RUN:], np.zeros((len(terms), 1))], axis=-1)
