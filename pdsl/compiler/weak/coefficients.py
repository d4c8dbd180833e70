"""Turns sympy expressions into NGSolve's coefficient functions, in the physical coordinates of a scaled mesh.

A scaled mesh has the coordinates X for which a physical point is `origin + scale * X`. A piece is a named patch of
its boundary or of an interface, with one subdomain behind it and any other ahead. A uniform field does not depend on
space. A functional is a number that depends on a whole field: an integral, or a value at a point. An `Expansion` is
the cosine series of a function that is being fitted, with a span of waves for each argument, and a `Series` stands
for it in expressions. A `Lookup` interpolates a table of one argument, and a `Multilinear` one of several.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import ngsolve
import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.meshing import LabelledMesh
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.weak.functionals import stretches
from pdsl.fields.base import Floats
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import RECIPROCALS, If, Lookup, Multilinear, Series, normal, symbol
from pdsl.numerics.cosines import Expansion

Function = Any  # an ngsolve.CoefficientFunction

_MOST_PRODUCTS = 8  # a higher whole power is quicker by `pow`
_SAMPLES = 8  # points on a piece, which need only be enough for one of them to be in general position
_SAMPLING_ORDER = 2  # of the curved mesh on which they lie


def _magnitude(x: Function) -> Function:
    return ngsolve.IfPos(x, x, -x)


def _tanh(x: Function) -> Function:
    """Returns tanh(x), in a form that cannot overflow."""
    decay = ngsolve.exp(-2 * _magnitude(x))
    return ngsolve.IfPos(x, 1, -1) * (1 - decay) / (1 + decay)


_FUNCTIONS: dict[str, Callable[..., Function]] = {
    **{name: getattr(ngsolve, name) for name in ("exp", "log", "sin", "cos", "tan", "sinh", "cosh", "erf")},
    **{name: getattr(ngsolve.fem, name) for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh")},
    "tanh": _tanh,
    "atanh": lambda x: ngsolve.log((1 + x) / (1 - x)) / 2,
    "erfc": lambda x: 1 - ngsolve.erf(x),
    "Abs": _magnitude,
    "sign": lambda x: ngsolve.IfPos(x, 1, ngsolve.IfPos(-x, -1, 0)),
    "Floor": ngsolve.floor,
    "Minimum": lambda a, b: ngsolve.IfPos(a - b, b, a),
}


class RunTimeValues:
    """The numbers that forms read afresh at each assembly: parameters, time, uniform fields and functionals."""

    def __init__(self, statement: Statement) -> None:
        """Starts empty. Each number becomes an NGSolve parameter when it is first asked for or set."""
        self._statement = statement
        self._numbers: dict[str, Function] = {}
        self._expansions: dict[str, Expansion] = {}
        self._coefficients: dict[str, list[Function]] = {}

    def number(self, name: str) -> Function:
        if name not in self._numbers:
            self._numbers[name] = ngsolve.Parameter(0.0)
        return self._numbers[name]

    def set(self, values: Mapping[str, Any]) -> bool:
        """Takes numbers, and the expansions of unknown functions. True if one of those has changed its terms."""
        has_new_terms = False
        for name, value in values.items():
            if not isinstance(value, Expansion):
                self.number(name).Set(float(np.ravel(value)[0]))
                continue
            if name not in self._expansions or self._expansions[name].spans != value.spans:
                self._coefficients[name] = [ngsolve.Parameter(0.0) for _ in range(value.size)]
                has_new_terms = True
            self._expansions[name] = value
            for parameter, coefficient in zip(self._coefficients[name], np.ravel(value.coefficients).tolist()):
                parameter.Set(coefficient)
        return has_new_terms

    def series(self, term: Series, arguments: list[Function]) -> Function:
        """A derivative of an unknown function's sum of cosines. It is zero until the function has an expansion.

        `term` has the function's number and the orders of the derivative, and `arguments` are its arguments,
        translated. A span's `waves` are the frequencies and the phases of its cosines. The sum is taken one argument at
        a time.
        """
        name = self._statement.functions[int(term.args[0])]
        if name not in self._expansions:
            return ngsolve.CF(0.0)
        sums = self._coefficients[name]
        for span, order, argument in reversed(list(zip(self._expansions[name].spans, term.orders, arguments))):
            rates = (span.waves[0] / (span.upper - span.lower)).tolist()
            phases = (span.waves[1] + order * math.pi / 2).tolist()
            waves = [r**order * ngsolve.cos(r * (argument - span.lower) + phase) for r, phase in zip(rates, phases)]
            vector = ngsolve.CF(tuple(waves))
            rows = [sums[start : start + span.count] for start in range(0, len(sums), span.count)]
            sums = [ngsolve.InnerProduct(ngsolve.CF(tuple(row)), vector) for row in rows]
        return sums[0]


class Translator:
    """Translates expressions, each shared subexpression once. `leaf` gives the function of a symbol."""

    def __init__(self, statement: Statement, leaf: Callable[[Expr], Function], values: RunTimeValues) -> None:
        """Takes the statement for its tables, and `values` for the expansions of unknown functions."""
        self._tables = statement.tables
        self._leaf = leaf
        self._values = values
        self._done: dict[Expr, Function] = {}

    def __call__(self, node: Expr) -> Function:
        if node not in self._done:
            self._done[node] = self._translate(node)
        return self._done[node]

    def _translate(self, node: Expr) -> Function:
        """Returns the coefficient function of one node. Raises Unsupported for a function that NGSolve lacks."""
        if node.is_Symbol:
            return self._leaf(node)
        if not node.args:
            return ngsolve.CF(float(node) if node.is_real else math.nan)
        if isinstance(node, Lookup):
            return self._lookup(node)
        if isinstance(node, Multilinear):
            return self(node.by_corners())
        if isinstance(node, Series):
            return self._values.series(node, [self(argument) for argument in node.arguments])
        if node.is_Pow:
            return self._power(node)
        parts = [self(part) for part in node.args]
        if node.is_Add:
            return reduce(operator.add, parts)
        if node.is_Mul:
            return self._product(node, parts)
        if isinstance(node, If):
            return ngsolve.IfPos(*parts)
        name = node.func.__name__
        if name in RECIPROCALS:
            return 1 / _FUNCTIONS[RECIPROCALS[name]](*parts)
        if name not in _FUNCTIONS:
            raise Unsupported(f"it cannot evaluate {name}")
        return _FUNCTIONS[name](*parts)

    def _product(self, node: Expr, parts: list[Function]) -> Function:
        """Returns a product, which is zero wherever a switch makes a factor so, even if another is infinite there.

        The slope of sqrt(max(u, 0)) is such a product.
        """
        product = reduce(operator.mul, parts)
        for factor in node.args:
            if isinstance(factor, If) and 0 in factor.args[1:]:
                product = ngsolve.IfPos(self(factor.args[0]), *(product if own != 0 else 0 for own in factor.args[1:]))
        return product

    def _power(self, node: Expr) -> Function:
        """Returns a power, with its real value also for a zero base, and for a negative one under a whole exponent."""
        base = self(node.base)
        if node.exp.is_Integer and abs(node.exp) <= _MOST_PRODUCTS:
            product = reduce(operator.mul, [base] * abs(int(node.exp)))
            return product if node.exp > 0 else 1 / product
        if node.exp == sympy.S.Half:
            return ngsolve.sqrt(base)
        # NGSolve's power is exp(b log a), which has no value for a base that is negative or zero.
        exponent = self(node.exp)
        size = ngsolve.exp(exponent * ngsolve.log(_magnitude(base)))
        sign = ngsolve.IfPos(_magnitude(exponent - ngsolve.floor(exponent)), math.nan, ngsolve.cos(math.pi * exponent))
        at_zero = ngsolve.IfPos(exponent, 0, ngsolve.IfPos(-exponent, math.inf, 1))
        return ngsolve.IfPos(_magnitude(base), ngsolve.IfPos(base, size, sign * size), at_zero)

    def _lookup(self, node: Expr) -> Function:
        """Returns a table's linear interpolant, or its slope, at the node's argument.

        Beyond its span a table is held constant, so that an iteration may stray there and come back.
        """
        table = self._tables[int(node.args[0])]
        first, last = table.points[0], table.points[-1]
        beyond = last - first
        knots = [first - beyond, *table.points, last + beyond]
        spline = ngsolve.BSpline(2, [knots[0], *knots, knots[-1]], [table.values[0], *table.values, table.values[-1]])
        argument = self(node.args[2])
        lower, upper = first - beyond / 2, last + beyond / 2
        clipped = ngsolve.IfPos(argument - lower, ngsolve.IfPos(upper - argument, argument, upper), lower)
        return (spline.Differentiate() if node.args[1] else spline)(clipped)


def coordinates(mesh: LabelledMesh) -> dict[Expr, Function]:
    """The physical coordinates of space, by their symbols."""
    scaled = (ngsolve.x, ngsolve.y, ngsolve.z)
    return {
        symbol(name): float(origin) + float(scale) * own
        for name, origin, scale, own in zip(mesh.statement.space, mesh.origin, mesh.scale, scaled)
    }


def surface_geometry(mesh: LabelledMesh, sign: int) -> tuple[dict[Expr, Function], Function]:
    """The components of the true unit normal, by their symbols, and the area of a unit of the mesh's surface.

    That area is measured in coordinates, as volumes are, so it lacks the weight of the coordinate system.

    The normal is NGSolve's, times `sign`. A stretch is the length of a unit step along a coordinate: r for an angle.
    """
    statement = mesh.statement
    translate = Translator(statement, coordinates(mesh).__getitem__, RunTimeValues(statement))
    scaled_normal = ngsolve.specialcf.normal(len(statement.space))
    lengths = [float(scale) * translate(stretch) for scale, stretch in zip(mesh.scale, stretches(statement))]
    components = [sign * scaled_normal[axis] / length for axis, length in enumerate(lengths)]
    size = ngsolve.sqrt(sum(component * component for component in components))
    normals = {normal(name): component / size for name, component in zip(statement.space, components)}
    return normals, float(np.prod(mesh.scale)) * size


def sample_pieces(mesh: LabelledMesh) -> dict[str, tuple[Floats, Floats]]:
    """For each piece, by name, a few physical points on it and the normals there, toward what is ahead.

    Both are arrays of (points, coordinates). They include the points where the normal is most extreme.

    The ranks and zeros of the matrices of a piece's conditions are judged at them.
    """
    built = mesh.build(_SAMPLING_ORDER)
    dimension = len(mesh.statement.space)
    middle = ngsolve.IntegrationRule([(1 / (dimension + 1),) * 3], [1.0])
    places = built.MapToAllElements(middle, ngsolve.BND)
    points = ngsolve.CF(tuple(coordinates(mesh).values()))(places).reshape(-1, dimension)
    normals = ngsolve.CF(tuple(surface_geometry(mesh, 1)[0].values()))(places).reshape(-1, dimension)
    for column, name in zip(points.T, mesh.statement.space):  # so that a weight is exactly zero on an axis
        for end in mesh.statement.domain[name]:
            column[np.abs(column - end) < NEARNESS * mesh.statement.length(name)] = end
    names = np.array([element.mat for element in built.Elements(ngsolve.BND)])
    samples = {}
    for piece in mesh.pieces:
        own = np.flatnonzero(names == piece.name)
        extremes = np.concatenate([normals[own].argmin(axis=0), normals[own].argmax(axis=0)])
        spread = np.linspace(0, len(own) - 1, _SAMPLES).astype(int)
        chosen = own[np.union1d(extremes, spread)]
        samples[piece.name] = points[chosen], piece.sign * normals[chosen]
    return samples
