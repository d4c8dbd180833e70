"""Small symbolic linear algebra, with identities decided by exact evaluation at random points.

A rational function that vanishes at random points is zero, but for a negligible chance (J. T. Schwartz, J. ACM 27,
1980). That takes one pass over an expression, where sympy's `simplify` can take minutes. Every other function counts
as an arbitrary one, so an identity that rests on its properties is missed, and none is invented.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. `If(level, a, b)` is a where
the expression `level` is positive, and b elsewhere.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from math import prod

import numpy as np
import sympy
from scipy.sparse.csgraph import connected_components
from sympy import Expr, S

from pdsl.language.symbols import If, JetVariable, partial, symbols_in

Matrix = list[list[Expr]]

_RANDOM_BYTES = 5  # a false identity then has a chance of about one in 1e12


def jets_in(*expressions: Expr) -> list[JetVariable]:
    """The jet variables of these expressions, in a fixed order."""
    atoms = sorted(frozenset().union(*map(symbols_in, expressions)), key=lambda atom: atom.name)
    return [jet for atom in atoms if (jet := JetVariable.of(atom))]


def substitute(expression: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """sympy's `xreplace` for symbols, but a shared subexpression is visited once."""

    @cache
    def visit(node: Expr) -> Expr:
        if symbols_in(node).isdisjoint(values):
            return node
        return values[node] if node.is_Symbol else node.func(*map(visit, node.args))

    return visit(expression)


@lru_cache(maxsize=8192)
def with_exact_numbers(expression: Expr) -> Expr:
    """The expression with fractions for the floats in its sums, products and whole powers.

    What should cancel then does so exactly. A residue of rounding would be a term to assemble, and a costly one.
    """
    if expression.is_Float and expression.is_finite:
        return sympy.Rational(repr(float(expression)))
    if expression.is_Add or expression.is_Mul or (expression.is_Pow and expression.exp.is_Integer):
        return expression.func(*map(with_exact_numbers, expression.args))
    return expression


def dot(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    return sympy.Add(*(a * b for a, b in zip(left, right)))


def transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix)]


def blocks(matrix: Matrix) -> list[tuple[list[int], list[int]]]:
    """The rows and the columns of each block that shares no entry with the others."""
    if not matrix:
        return []
    pattern = np.array([[entry != 0 for entry in row] for row in matrix])
    height, width = pattern.shape
    graph = np.block([[np.zeros((height, height)), pattern], [pattern.T, np.zeros((width, width))]])
    count, labels = connected_components(graph, directed=False)
    return [
        (np.flatnonzero(labels[:height] == label).tolist(), np.flatnonzero(labels[height:] == label).tolist())
        for label in range(count)
    ]


def solve(matrix: Matrix, right: Sequence[Expr]) -> list[Expr]:
    """Solves `matrix @ x = right` by Cramer's rule, block by block. Raises ZeroDivisionError if a block is not
    square.

    Unlike elimination, it has no pivot that could vanish at some point.
    """
    solution = [S.Zero] * len(right)
    for rows, columns in blocks(matrix):
        if len(rows) != len(columns):
            raise ZeroDivisionError("the matrix is singular")
        if all(right[row] == 0 for row in rows):
            continue
        block = [[matrix[row][column] for column in columns] for row in rows]
        divisor = _determinant(block)
        for position, column in enumerate(columns):
            replaced = [[*own[:position], right[row], *own[position + 1 :]] for row, own in zip(rows, block)]
            solution[column] = _determinant(replaced) / divisor
    return solution


def _determinant(matrix: Matrix) -> Expr:
    """Returns the determinant by Laplace's expansion along the rows."""

    @cache
    def minor(columns: tuple[int, ...]) -> Expr:
        """Returns the determinant of these columns in as many of the last rows."""
        if not columns:
            return S.One
        row = matrix[len(matrix) - len(columns)]
        terms = [
            (-1) ** position * row[column] * minor(columns[:position] + columns[position + 1 :])
            for position, column in enumerate(columns)
            if row[column] != 0
        ]
        return sympy.Add(*terms)

    return minor(tuple(range(len(matrix))))


class Simplifier:
    """Removes what cancels. `unit_vector` lists symbols whose squares are known to add up to one."""

    def __init__(self, unit_vector: Sequence[Expr] = ()) -> None:
        """Draws the two random points at which expressions are compared."""
        self._unit_vector = tuple(unit_vector)
        self._first = _RandomPoint(self._unit_vector, "first")
        self._second = _RandomPoint(self._unit_vector, "second")

    def __call__(self, expression: Expr) -> Expr:
        """The expression's value if that is the same everywhere, and otherwise the expression."""
        if not symbols_in(expression) or (value := self._first.value(expression)) != self._second.value(expression):
            return expression
        # A term without symbols, such as pi, has a random value too.
        is_rational = value == _RandomPoint(self._unit_vector, "first", functions="other").value(expression)
        return sympy.Rational(value.numerator, value.denominator) if is_rational else expression

    def without(self, expression: Expr, symbols: Collection[Expr]) -> Expr:
        """The expression with these symbols taken out if they all cancel, and otherwise as it is."""
        present = symbols_in(expression) & set(symbols)
        if not present:
            return expression
        moved = _RandomPoint(self._unit_vector, "first", redrawn=present)
        if moved.value(expression) != self._first.value(expression):
            return expression
        # Zero leaves the shortest formula, but a power law may have no value there.
        is_affine = all(symbols_in(partial(expression, atom)).isdisjoint(present) for atom in present)
        return self(substitute(expression, dict.fromkeys(present, S.Zero if is_affine else S.One)))


class _RandomPoint:
    """Exact values of expressions at one random point. The `redrawn` symbols differ from those of the same `seed`."""

    def __init__(
        self, unit_vector: Sequence[Expr], seed: str, redrawn: Collection[Expr] = (), functions: str = ""
    ) -> None:
        """Puts the symbols of `unit_vector` on the unit sphere. All other values are drawn when first needed.

        `seed` names the point. `functions` names the arbitrary functions that stand in for those that are not rational.
        """
        self._seed = seed
        self._redrawn = redrawn
        self._functions = functions  # another text makes other arbitrary functions
        self._values = dict(zip(unit_vector, _on_unit_sphere(len(unit_vector), seed)))

    def value(self, node: Expr) -> Fraction:
        if node not in self._values:
            self._values[node] = self._evaluate(node)
        return self._values[node]

    def _evaluate(self, node: Expr) -> Fraction:
        """Returns a node's exact value. A function that is not rational gives a hash of its name and arguments."""
        if node.is_Symbol:
            return _random(self._seed, node.name, node in self._redrawn)
        if node.is_Rational:
            return Fraction(node.p, node.q)
        if node.is_Float:
            return Fraction(float(node))
        parts = [self.value(part) for part in node.args]
        if node.is_Add:
            return sum(parts, Fraction())
        if node.is_Mul:
            return prod(parts, start=Fraction(1))
        if node.is_Pow and node.exp.is_Integer and parts[0]:
            return parts[0] ** int(node.exp)
        if isinstance(node, If):  # linear in its branches, so that a common factor can cancel
            share = _random(self._functions, _digits(parts[0]))
            return share * parts[1] + (1 - share) * parts[2]
        return _random(self._functions, node.func.__name__, *map(_digits, parts))


def _digits(value: Fraction) -> str:
    """In base 16, which Python prints at any length. Its `hash` would not do, being the same for -1 and -2."""
    return f"{value.numerator:x}/{value.denominator:x}"


def _random(*keys: object) -> Fraction:
    """A positive whole number that depends on the keys alone."""
    return Fraction(1 + int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=_RANDOM_BYTES).digest()))


def _on_unit_sphere(dimension: int, seed: str) -> list[Fraction]:
    """A random rational point, by stereographic projection. In one dimension it is -1 or 1, by the seed."""
    if dimension == 1:
        return [Fraction(1 if seed == "first" else -1)]
    plane = [_random(seed, axis) for axis in range(dimension - 1)]
    square = sum((part * part for part in plane), Fraction())
    return [*(2 * part / (square + 1) for part in plane), (square - 1) / (square + 1)]
