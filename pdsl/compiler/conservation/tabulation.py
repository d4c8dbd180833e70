"""Antiderivatives and inverses of functions of one unknown, in closed form for powers and otherwise as tables.

They turn a heat capacity into an enthalpy, a conductivity into Kirchhoff's potential, and a wave speed into a flux. A
table's points include every jump and kink of the function, and the cuts that enclosures find around its narrow peaks.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
import sympy
from sympy import Expr, S

from pdsl.compiler.conservation.cells import distances_from
from pdsl.compiler.conservation.initial import evaluated
from pdsl.compiler.conservation.terms import fields_in, value_of, varies_along
from pdsl.compiler.discontinuities.breaks import switches, switching_places
from pdsl.compiler.lengthscales.features import edges_for
from pdsl.compiler.products import summands
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement, Table
from pdsl.language.symbols import If, Lookup, symbol
from pdsl.numerics.polynomials import composite_gauss, subdivided

_STATE = symbol("state#")
_CORE_INTERVALS = 2048  # over the range of the data, so that a table errs by about 1e-8 of its own range there
_REACH = 1e9  # times that range, to which a table extends on either side,
_OUTER_INTERVALS = 1536  # in so many intervals, each 2% longer than the last
_REFINED = 1e3  # times that range, within which steep intervals are cut further
_STEADY = 0.01  # the share by which the integrand may change within an interval,
_NEGLIGIBLE = 1e-10  # unless that changes the integral by less than this share
_MOST_PARTS = 16  # that an interval is cut into in one round,
_ROUNDS = 5  # which reaches a millionth of it
_GAUSS_POINTS = 3
_MOST_BRANCHES = 64  # materials, each of which gets a table


class Tabulator:
    """Makes the tables of one problem. `statement` holds them after its own, and grows as they are made.

    `ranges` has the least and greatest value that the data give each unknown, and `spans` a positive size of each.
    """

    def __init__(
        self, statement: Statement, ranges: Mapping[str, tuple[float, float]], spans: Mapping[str, float]
    ) -> None:
        self.statement = statement
        self.ranges = ranges
        self.spans = spans
        self._antiderivatives: dict[tuple[Expr, str], Expr] = {}

    def antiderivatives(self, integrand: Expr, name: str) -> list[tuple[Expr, Expr]] | None:
        """Pairs of a factor and a function of one unknown, whose products add up to an antiderivative by it.

        None unless the integrand is a sum of functions of that unknown alone, each times a function of the coordinates.
        """
        pairs = self._separated(integrand, name) if set(fields_in(integrand)) <= {name} else None
        if pairs is None or len(pairs) > _MOST_BRANCHES:
            return None
        found = []
        for factor, function in pairs:
            constant, function = function.as_independent(value_of(name), as_Add=False)
            if (function, name) not in self._antiderivatives:
                closed = self._of_powers(function, name)
                self._antiderivatives[function, name] = self._integrated(function, name) if closed is None else closed
            found.append((factor * constant, self._antiderivatives[function, name]))
        return found

    def _separated(self, expression: Expr, name: str) -> list[tuple[Expr, Expr]] | None:
        """Pairs of a function of the coordinates and one of the unknown, whose products add up to the expression."""
        variable = value_of(name)
        if not expression.has(variable):
            return [(expression, S.One)]
        if not varies_along(expression, self.statement.coordinates):
            return [(S.One, expression)]
        if expression.is_Add or expression.is_Mul:
            parts = [self._separated(part, name) for part in expression.args]
            known = [part for part in parts if part is not None]
            if len(known) < len(parts):
                return None
            if expression.is_Add:
                return [pair for part in known for pair in part]
            return [tuple(sympy.Mul(*side) for side in zip(*choice)) for choice in product(*known)]
        # A coefficient inside a nonlinear function may still be constant in each of a few materials.
        choices = (term for term in sympy.preorder_traversal(expression) if isinstance(term, If))
        level = next((term.args[0] for term in choices if not term.args[0].has(variable)), None)
        if level is None:
            return None
        pairs = []
        for branch, indicator in ((1, If(level, 1, 0)), (2, If(level, 0, 1))):
            chosen = expression.replace(
                lambda t: isinstance(t, If) and t.args[0] == level, lambda t, k=branch: t.args[k]
            )
            if (inner := self._separated(chosen, name)) is None:
                return None
            pairs += [(indicator * factor, function) for factor, function in inner]
        return pairs

    def _of_powers(self, function: Expr, name: str) -> Expr | None:
        """The antiderivative of a sum of powers of the unknown, none of them its reciprocal. None for any other."""
        variable = value_of(name)
        total = S.Zero
        for term in summands(function):
            constant, rest = term.as_independent(variable, as_Add=False)
            base, exponent = (variable, S.Zero) if rest == 1 else sympy.powsimp(rest).as_base_exp()
            if base != variable or exponent.has(variable) or evaluated(self.statement, [exponent], {})[0] == -1:
                return None
            total += constant * variable ** (exponent + 1) / (exponent + 1)
        return total

    def _integrated(self, function: Expr, name: str) -> Expr:
        """The antiderivative as a table, by Gauss's rule on intervals in which the function hardly changes."""
        points = self.points(function, name)
        lower = self.ranges[name][0]
        for _ in range(_ROUNDS + 1):
            nodes, weights = composite_gauss(points, _GAUSS_POINTS)
            values = self.values(function, name, nodes).reshape(-1, _GAUSS_POINTS)
            pieces = (values * weights.reshape(values.shape)).sum(axis=1)
            origin = min(int(points.searchsorted(lower)), len(pieces))
            sizes = np.abs(_sums_from(origin, np.abs(pieces)))
            sizes = np.fmax(sizes[1:], sizes[points.searchsorted(lower + self.spans[name]) - 1])
            changes = np.ptp(values, axis=1)
            matters = changes * np.diff(points) > _NEGLIGIBLE * sizes
            matters &= np.abs(points[1:] - lower) < _REFINED * self.spans[name]
            with np.errstate(all="ignore"):
                parts = np.where(matters, np.ceil(changes / np.abs(values).max(axis=1) / _STEADY), 1)
            edges, points = points, np.unique(subdivided(points, np.nan_to_num(parts, nan=1).clip(1, _MOST_PARTS)))
            if len(points) == len(edges):
                break
        sums = _sums_from(origin, pieces)
        return self.table(edges[np.isfinite(sums)], sums[np.isfinite(sums)], value_of(name))

    def inverse(self, function: Expr, name: str, argument: Expr) -> Expr | None:
        """The unknown at which a function of it alone equals `argument`. None unless that increases over the data."""
        if fields_in(function) != [name] or varies_along(function, self.statement.coordinates):
            return None
        points = self.points(function, name)
        lower, upper = self.ranges[name]
        # Roots and powers are steep at zero, which is often the least value of the data.
        points = np.union1d(points, lower + self.spans[name] * np.geomspace(1e-14, 1e-2, _OUTER_INTERVALS))
        values = self.values(function, name, points)
        is_apart = np.append(True, np.diff(values) != 0)
        points, values = points[is_apart], values[is_apart]
        faults = np.flatnonzero(~(np.diff(values) > 0))
        first = max(faults[points[faults] < lower], default=-1) + 1
        last = min(faults[faults >= first], default=len(points) - 1)
        if last == first or points[last] < upper:
            return None
        return self.table(values[first : last + 1], points[first : last + 1], argument)

    def points(self, function: Expr, name: str) -> Floats:
        """Values of an unknown, far beyond those of the data, between which a function of it is smooth and resolved."""
        lower, upper = self.ranges[name]
        span = self.spans[name]
        outer = span * np.geomspace(1 / _CORE_INTERVALS, _REACH, _OUTER_INTERVALS)
        core = np.linspace(lower, lower + span, _CORE_INTERVALS + 1)
        points = np.concatenate([lower - outer, core, [upper, 0.0], core[-1] + outer])
        function = function.xreplace({value_of(name): _STATE})
        # The wide search alone would place a break near the data only to the rounding of its far ends.
        near, far = (self._breaks(function, lower + span * np.array([-own, own])) for own in (_REFINED, _REACH))
        edges = far[(far < near[0]) | (far > near[-1])]
        edges = np.union1d(edges, edges_for(self.statement, function, {_STATE.name: near})[_STATE.name])
        # Points that only rounding parts from a break would give a table slopes that are noise.
        points = np.unique(points[distances_from(edges, points) > _NEGLIGIBLE * span])
        return np.union1d(edges, points[np.append(True, np.diff(points) > _NEGLIGIBLE * span)])

    def _breaks(self, function: Expr, edges: Floats) -> Floats:
        """The two `edges`, and the values of the state between them at which a function of it jumps or kinks."""
        for switch in switches(self.statement, function):
            if switch.depends_on == {_STATE.name}:
                # A level may stay at zero, as a melting temperature does. Other levels then mark where it starts to.
                with suppress(ProblemError):
                    edges = switching_places(self.statement, switch.term, switch.level, _STATE.name, edges)
        return edges

    def values(self, function: Expr, name: str, points: Floats) -> Floats:
        return evaluated(self.statement, [function], {value_of(name): points})[0]

    def table(self, points: Floats, values: Floats, argument: Expr) -> Expr:
        """The linear interpolant of these values, at the argument."""
        tables = (*self.statement.tables, Table("", tuple(points.tolist()), tuple(values.tolist())))
        self.statement = replace(self.statement, tables=tables)
        return Lookup(len(tables) - 1, 0, argument)


def _sums_from(origin: int, pieces: Floats) -> Floats:
    """The integral from one edge to every other. It runs outward, so that nothing huge far away costs digits."""
    return np.concatenate([-np.cumsum(pieces[:origin][::-1])[::-1], [0.0], np.cumsum(pieces[origin:])])
