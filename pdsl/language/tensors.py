"""Vectors and tensors of expressions, and their algebra in an orthonormal basis."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

import sympy
from sympy import Expr, S

from pdsl.language import limits
from pdsl.language.arithmetic import power
from pdsl.language.errors import ProblemError

Index = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    """Components by index. A vector has rank 1, and each of the `rank` indices runs over `size` directions."""

    size: int
    rank: int
    entries: Mapping[Index, Expr]

    @staticmethod
    def build(size: int, rank: int, entry: Callable[[Index], Expr]) -> Tensor:
        """The tensor whose component at each index is `entry(index)`."""
        if size**rank > limits.COMPONENTS or rank > limits.RANK:
            raise ProblemError(f"this is past the limit of {limits.RANK} indices, or {limits.COMPONENTS} components.")
        return Tensor(size, rank, {index: entry(index) for index in product(range(size), repeat=rank)})

    def __getitem__(self, index: int | Index) -> Expr:
        return self.entries[index if isinstance(index, tuple) else (index,)]


Quantity: TypeAlias = Expr | Tensor


def rank_of(quantity: Quantity) -> int:
    return quantity.rank if isinstance(quantity, Tensor) else 0


def shape_name(rank: int) -> str:
    """What messages call a quantity of this rank."""
    return {0: "a number", 1: "a vector", 2: "a tensor"}.get(rank, f"a tensor of {rank} indices")


def entries_of(quantity: Quantity) -> Mapping[Index, Expr]:
    """The components by index. A number has one, at the empty index."""
    return quantity.entries if isinstance(quantity, Tensor) else {(): quantity}


def assemble(size: int, rank: int, entry: Callable[[Index], Expr]) -> Quantity:
    """Like `Tensor.build`, but rank 0 gives a number."""
    return Tensor.build(size, rank, entry) if rank else entry(())


def componentwise(function: Callable[..., Expr], *quantities: Quantity) -> Quantity:
    """Applies a function of numbers to the corresponding components of quantities of one shape."""
    first = quantities[0]
    if not isinstance(first, Tensor):
        return function(*quantities)
    return Tensor.build(first.size, first.rank, lambda index: function(*(each[index] for each in quantities)))


def scaled(quantity: Quantity, factor: Expr) -> Quantity:
    return componentwise(lambda entry: factor * entry, quantity)


def identity(size: int) -> Tensor:
    return Tensor.build(size, 2, lambda index: S.One if index[0] == index[1] else S.Zero)


def dot(left: Tensor, right: Tensor) -> Quantity:
    """Contracts the last index of the left with the first of the right."""
    kept = left.rank - 1

    def entry(index: Index) -> Expr:
        return sympy.Add(*(left[(*index[:kept], k)] * right[(k, *index[kept:])] for k in range(left.size)))

    return assemble(left.size, left.rank + right.rank - 2, entry)


def inner(left: Quantity, right: Quantity) -> Expr:
    """Contracts all indices of two quantities of one shape."""
    others = entries_of(right)
    return sympy.Add(*(entry * others[index] for index, entry in entries_of(left).items()))


def outer(left: Tensor, right: Tensor) -> Tensor:
    cut = left.rank
    return Tensor.build(left.size, left.rank + right.rank, lambda index: left[index[:cut]] * right[index[cut:]])


def transpose(matrix: Tensor) -> Tensor:
    return Tensor.build(matrix.size, 2, lambda index: matrix[index[::-1]])


def symmetric_part(matrix: Tensor) -> Tensor:
    return Tensor.build(matrix.size, 2, lambda index: (matrix[index] + matrix[index[::-1]]) / 2)


def trace(matrix: Tensor) -> Expr:
    return sympy.Add(*(matrix[k, k] for k in range(matrix.size)))


def determinant(matrix: Tensor) -> Expr:
    everything = tuple(range(matrix.size))
    return _minor(matrix, everything, everything)


def inverse(matrix: Tensor) -> Tensor:
    """Returns the inverse of a matrix by Cramer's rule, which divides by nothing but the determinant."""
    denominator = determinant(matrix)
    if denominator.is_Number and denominator.is_zero:
        raise ProblemError("this tensor has no inverse: its determinant is zero.")
    reciprocal = power(denominator, S.NegativeOne)

    def without(omitted: int) -> Index:
        return tuple(k for k in range(matrix.size) if k != omitted)

    def entry(index: Index) -> Expr:
        row, column = index
        return (-1) ** (row + column) * _minor(matrix, without(column), without(row)) * reciprocal

    return Tensor.build(matrix.size, 2, entry)


def _minor(matrix: Tensor, rows: Index, columns: Index) -> Expr:
    """The determinant of some rows and columns, by expansion along the first of the rows."""
    if matrix.size > limits.DETERMINANT_SIZE:
        raise ProblemError(f"det and inv take tensors up to the limit of {limits.DETERMINANT_SIZE} rows.")
    if not rows:
        return S.One
    terms = []
    for position, column in enumerate(columns):
        others = columns[:position] + columns[position + 1 :]
        terms.append((-1) ** position * matrix[rows[0], column] * _minor(matrix, rows[1:], others))
    return sympy.Add(*terms)


def axial(size: int, entry: Callable[[int, int], Expr]) -> Quantity:
    """The sum over j and k of ε_ijk entry(j, k): a vector in three dimensions, and a number in two."""
    if size == 2:
        return entry(0, 1) - entry(1, 0)

    def component(index: Index) -> Expr:
        j = (index[0] + 1) % 3
        k = (index[0] + 2) % 3
        return entry(j, k) - entry(k, j)

    return Tensor.build(3, 1, component)
