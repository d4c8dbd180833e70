"""Solves (shift * mass + rest) x = b for a few shifts at once: by LU factors, or for large bases by iteration.

The iteration is preconditioned by the fast diagonalisation of Lynch, Rice and Thomas, Direct solution of partial
difference equations by tensor product methods, Numerische Mathematik 6 (1964).

The unknowns are the networks' weights. `mass` multiplies their derivatives in time, and `rest` is the remainder of the
Jacobian. Each is a sum over `pairs` of a test block and a Jacobian block, both Kronecker products over the axes. A
field is known + factor * network: `space.reading(...).terms[0]` has that factor and the network's outputs.
"""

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

ROUNDING_DAMPING = 1e-14  # of a matrix's largest entry: it keeps the factors finite, and changes nothing but rounding

_FEWEST_TO_ITERATE = 500  # weights; fewer are quicker to factor
_MOST_TO_FACTOR = 4000  # the matrices of a step then take about 1 GB
_MOST_ITERATIONS = 30  # a preconditioner that needs more is too far from the matrix


class ShiftedSolver:
    """The systems of one pair of matrices.

    `damping` is added to the diagonal before factoring, and an iteration stops at the relative `accuracy`.
    """

    def __init__(
        self, mass: GalerkinOperator, rest: GalerkinOperator, shifts: Sequence[complex], damping: float, accuracy: float
    ) -> None:
        """Chooses iteration for large tensor-product networks in several dimensions. Nothing is factored yet."""
        self._mass = mass
        self._rest = rest
        self._shifts = shifts
        self._damping = damping
        self._accuracy = accuracy
        space = mass.space
        self._count = len(space.first_weights)
        separable = all(isinstance(network, TensorProductNetwork) for network in space.networks.values())
        self._iterating = separable and len(space.rules) > 1 and self._count >= _FEWEST_TO_ITERATE

    def solve(self, right: Tensor) -> Tensor:
        """The solutions, with a row for each shift.

        They are NaN if the matrix is too hard to iterate on and too large to factor.
        """
        if self._iterating and (found := self._iterated(right.to(torch.complex128))) is not None:
            return found if right.is_complex() else found.real
        if self._iterating and self._count > _MOST_TO_FACTOR:
            return right * torch.nan
        self._iterating = False
        return torch.stack([torch.linalg.lu_solve(*lu, row[:, None])[:, 0] for lu, row in zip(self._factors, right)])

    @cached_property
    def _factors(self) -> list[tuple[Tensor, Tensor]]:
        """The LU factors and pivots for each shift."""
        mass = self._mass.dense()
        rest = self._rest.dense(self._damping)
        return [torch.linalg.lu_factor_ex((shift * mass).add_(rest))[:2] for shift in self._shifts]

    @cached_property
    def _separables(self) -> list["_FastDiagonalisation"]:
        return [_FastDiagonalisation(name, self._mass, self._rest) for name in self._mass.space.networks]

    def _iterated(self, right: Tensor) -> Tensor | None:
        """The solutions by a preconditioned Krylov iteration, or None if it does not converge."""
        shifts = right.new_tensor(self._shifts)[:, None]

        def precondition(vectors: Tensor) -> Tensor:
            return torch.cat([part.solve(shifts, vectors) for part in self._separables], 1)

        def apply(vectors: Tensor) -> Tensor:
            """The preconditioned matrix of each shift, times that shift's row of complex `vectors`."""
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
        """Solves the generalised eigenvalue problem along each axis, for the field `name`. `_spectrum` has the sums
        of those eigenvalues, and `_to_modes` and `_from_modes` change to the eigenvectors and back.
        """
        space = mass.space
        self._columns = space.columns[name]
        factor, _, outputs = space.reading(JetVariable(name)).terms[0]
        density = space.shares(space.everywhere(name)) * factor.square()
        bases = outputs.jacobian(space.first_weights, density.shape[1:])
        grams = [b.T @ (kronecker.sums_along(density / density.sum(), i)[:, None] * b) for i, b in enumerate(bases)]
        self._mass = density.new_zeros(())  # the mean coefficient of the field's rate
        for _, test, part in mass.pairs():
            if test.jet.field == part.jet.field == name and set(part.jet.derivative) <= {TIME}:
                self._mass += (test.coefficients * part.coefficients).sum()
        along, level = _split_by_axis(name, rest, grams)
        self._spectrum = level.to(torch.complex128)
        self._from_modes = []
        self._to_modes = []
        for gram, matrix in zip(grams, along):
            values, vectors = torch.linalg.eig(torch.linalg.solve(gram, matrix).nan_to_num())
            self._spectrum = self._spectrum[..., None] + values
            self._from_modes.append(vectors)
            self._to_modes.append(torch.linalg.inv(gram.to(vectors.dtype) @ vectors))

    def solve(self, shifts: Tensor, vectors: Tensor) -> Tensor:
        """The field's part of the approximate solution, for each shift and its row of `vectors`."""
        modes = kronecker.times(self._to_modes, vectors[:, self._columns]).flatten(1)
        return kronecker.times(self._from_modes, modes / (shifts * self._mass + self._spectrum.ravel())).flatten(1)


def _split_by_axis(name: str, operator: GalerkinOperator, grams: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """One field's block as a matrix along each axis, plus a multiple of the identity. Mixed terms are left out.

    `grams` are the Gram matrices of the basis along each axis, and give the shapes.
    """
    space = operator.space
    axes = space.form.axes
    along = [0 * gram for gram in grams]
    level = space.first_weights.new_zeros(())
    for rows, test, part in operator.pairs():
        named = {*test.jet.derivative, *part.jet.derivative, *dict(part.jet.at)}
        place = rows.residual.place
        # The axes along which the term differentiates, or holds only on a face.
        special = [i for i, axis in enumerate(axes) if axis in named or place[i] != space.everywhere(name)[i]]
        if not (test.jet.field == part.jet.field == name and part.local and len(special) <= 1):
            continue
        coefficients = test.coefficients * part.coefficients
        for i in special or range(len(axes)):
            marginal = kronecker.sums_along(coefficients, i)
            along[i] += kronecker.sandwich([test.factors[i]], marginal, [part.factors[i]])
        if not special:  # its mean has been counted once for each axis
            level -= (len(axes) - 1) * coefficients.sum()
    return along, level
