"""The matrices of the normal equations, kept as sums of Kronecker products of small factors until they must be formed.

Products with them are taken one axis at a time, which is the sum factorisation of Orszag, Spectral methods for
problems in complex geometries, J. Comput. Phys. 37 (1980).

The unknowns are the networks' weights, and their rates are their derivatives in time. A `JacobianBlock` is
`diag(coefficients)` times the Kronecker product of its `factors`. It takes the weights in its `columns` to values at
the quadrature points, and its `jet` names the field and the derivative that it stands for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from pdsl.compiler.evolution.sampled import JacobianBlock, SampledExpression
from pdsl.compiler.evolution.space import NetworkSpace
from pdsl.language.statement import TIME
from pdsl.numerics import kronecker


@dataclass(frozen=True)
class TestedResidual:
    """A residual at its points, with `tests`: the transposed Jacobian that it is multiplied by, weights included."""

    residual: SampledExpression
    tests: Sequence[JacobianBlock]

    def project(self, values: Tensor, count: int) -> Tensor:
        """The inner products of values at the points with the test functions, as (batch, `count` weights)."""
        total = values.new_zeros(len(values), count)
        for test in self.tests:
            total[:, test.columns] += kronecker.transposed_times(test.factors, test.coefficients * values)
        return total


@dataclass(frozen=True)
class GalerkinOperator:
    """A square matrix over the weights: the sum, over `blocks`, of test functions times a residual's Jacobian."""

    blocks: Sequence[tuple[TestedResidual, Sequence[JacobianBlock]]]
    space: NetworkSpace

    def __add__(self, other: "GalerkinOperator") -> "GalerkinOperator":
        return GalerkinOperator([*self.blocks, *other.blocks], self.space)

    @property
    def rows(self) -> list[TestedResidual]:
        """The tested residual of each block."""
        return [rows for rows, _ in self.blocks]

    def by_rates(self, wanted: bool) -> "GalerkinOperator":
        """The mass matrix, which multiplies the rates of the weights, or if that is not `wanted`, the rest."""
        kept = [[part for part in parts if (TIME in part.jet.derivative) == wanted] for _, parts in self.blocks]
        return GalerkinOperator(list(zip(self.rows, kept)), self.space)

    def pairs(self) -> Iterator[tuple[TestedResidual, JacobianBlock, JacobianBlock]]:
        """Yields each residual with each pair of a test and a Jacobian block, whose products sum to the matrix."""
        return ((rows, test, part) for rows, parts in self.blocks for test in rows.tests for part in parts)

    @cached_property
    def size(self) -> float:
        """The largest magnitude on the diagonal of any block that joins two fields of the same coordinates."""
        diagonals: dict[tuple[str, str], Tensor] = {}
        fields = self.space.form.statement.fields
        for _, test, part in self.pairs():
            if fields[test.jet.field] == fields[part.jet.field]:
                squares = [left * right for left, right in zip(test.factors, part.factors)]
                diagonal = kronecker.transposed_times(squares, test.coefficients * part.coefficients)
                key = test.jet.field, part.jet.field
                diagonals[key] = diagonals.get(key, 0.0) + diagonal
        return max((float(diagonal.abs().max()) for diagonal in diagonals.values()), default=0.0)

    def dense(self, damping: float = 0.0) -> Tensor:
        """The matrix written out, with `damping` added to its diagonal."""
        total = (damping + 0 * self.space.first_weights).diag()
        for _, test, part in self.pairs():
            block = kronecker.sandwich(test.factors, test.coefficients * part.coefficients, part.factors)
            total[test.columns, part.columns] += block
        return total

    def times(self, vectors: Tensor) -> Tensor:
        """The matrix times each row of `vectors`, without forming it. It needs tensor-product networks."""
        total = 0 * vectors
        for rows, parts in self.blocks:
            values = [part.coefficients * kronecker.times(part.factors, vectors[:, part.columns]) for part in parts]
            total += rows.project(sum(values[1:], values[0]), vectors.shape[1]) if values else 0.0
        return total
