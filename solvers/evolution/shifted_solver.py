"""Solves (shift * mass + rest) x = b for a few shifts at once: by LU factors, or for large lattices by iteration."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from pdsl.compiler.evolution.operators import GalerkinOperator
from pdsl.fields.tensor_product import TensorProductNetwork
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable
from pdsl.numerics import kronecker
from pdsl.numerics.krylov import minimal_residuals

_FEWEST_TO_ITERATE = 500  # weights
_MOST_TO_FACTOR = 4000  # the matrices of a step then take about 1 GB
_MOST_ITERATIONS = 30


class ShiftedSolver:
    """`damping` is added to the diagonal before factoring. An iteration stops at the relative `accuracy`."""

    def __init__(
        self, mass: GalerkinOperator, rest: GalerkinOperator, shifts: Sequence[complex], damping: float, accuracy: float
    ) -> None:
        self._mass, self._rest, self._damping, self._accuracy = mass, rest, damping, accuracy
        self._shifts, space = shifts, mass.space
        self._count = len(space.first_weights)
        lattices = all(isinstance(network, TensorProductNetwork) for network in space.networks.values())
        self._iterating = lattices and len(space.rules) > 1 and self._count >= _FEWEST_TO_ITERATE

    def solve(self, right: Tensor) -> Tensor:
        """There is a row for each shift. It is NaN if the matrix is too hard to iterate on and too large to factor."""
        if self._iterating and (found := self._iterated(right.to(torch.complex128))) is not None:
            return found if right.is_complex() else found.real
        if self._iterating and self._count > _MOST_TO_FACTOR:
            return right * torch.nan
        self._iterating = False
        return torch.stack([torch.linalg.lu_solve(*lu, row[:, None])[:, 0] for lu, row in zip(self._factors, right)])

    @cached_property
    def _factors(self) -> list[tuple[Tensor, Tensor]]:
        mass, rest = self._mass.dense(), self._rest.dense(self._damping)
        return [torch.linalg.lu_factor_ex((shift * mass).add_(rest))[:2] for shift in self._shifts]

    @cached_property
    def _separables(self) -> list["_FastDiagonalisation"]:
        return [_FastDiagonalisation(name, self._mass, self._rest) for name in self._mass.space.networks]

    def _iterated(self, right: Tensor) -> Tensor | None:
        shifts = right.new_tensor(self._shifts)[:, None]

        def precondition(vectors: Tensor) -> Tensor:
            return torch.cat([part.solve(shifts, vectors) for part in self._separables], 1)

        def apply(vectors: Tensor) -> Tensor:
            stacked = torch.cat([vectors.real, vectors.imag])
            mass, rest = (torch.complex(*part.times(stacked).chunk(2)) for part in (self._mass, self._rest))
            return precondition(shifts * mass + rest)

        try:
            return minimal_residuals(apply, precondition(right), self._accuracy, _MOST_ITERATIONS)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            return None


class _FastDiagonalisation:
    """One field's block as a sum of operators along single axes, which their eigenvectors make diagonal.

    It is exact for constant coefficients without mixed derivatives. Others are averaged over the other axes.
    """

    def __init__(self, name: str, mass: GalerkinOperator, rest: GalerkinOperator) -> None:
        space = mass.space
        self._columns, axes = space.columns[name], space.form.axes
        factor, _, outputs = space.reading(JetVariable(name)).terms[0]
        density = space.shares(space.everywhere(name)) * factor.square()
        bases = outputs.jacobian(space.first_weights, density.shape[1:])
        grams = [b.T @ (kronecker.sums_along(density / density.sum(), i)[:, None] * b) for i, b in enumerate(bases)]
        along, level = [0 * gram for gram in grams], density.new_zeros(())
        self._mass = density.new_zeros(())
        for _, test, part in mass.pairs():
            if test.jet.field == part.jet.field == name and set(part.jet.derivative) <= {TIME}:
                self._mass += (test.coefficients * part.coefficients).sum()
        for rows, test, part in rest.pairs():
            coefficients, place = test.coefficients * part.coefficients, rows.residual.place
            named = {*test.jet.derivative, *part.jet.derivative, *dict(part.jet.at)}
            special = [i for i, axis in enumerate(axes) if axis in named or place[i] != space.everywhere(name)[i]]
            if test.jet.field == part.jet.field == name and part.local and len(special) <= 1:
                for i in special or range(len(axes)):
                    marginal = kronecker.sums_along(coefficients, i)
                    along[i] += kronecker.sandwich([test.factors[i]], marginal, [part.factors[i]])
                level -= 0 if special else (len(axes) - 1) * coefficients.sum()
        self._spectrum, self._from_modes, self._to_modes = level.to(torch.complex128), [], []
        for gram, matrix in zip(grams, along):
            values, vectors = torch.linalg.eig(torch.linalg.solve(gram, matrix).nan_to_num())
            self._spectrum = self._spectrum[..., None] + values
            self._from_modes.append(vectors)
            self._to_modes.append(torch.linalg.inv(gram.to(vectors.dtype) @ vectors))

    def solve(self, shifts: Tensor, vectors: Tensor) -> Tensor:
        modes = kronecker.times(self._to_modes, vectors[:, self._columns]).flatten(1)
        return kronecker.times(self._from_modes, modes / (shifts * self._mass + self._spectrum.ravel())).flatten(1)
