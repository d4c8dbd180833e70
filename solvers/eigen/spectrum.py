"""The eigenvalues on one mesh that are nearest to a target, with none left out.

Shift and inversion find all roots in a disc about the shift (Ericsson and Ruhe, Math. Comp. 35, 1980). A root is the
eigenvalue, or its square if only even powers occur. The shift is a little off the target, which may itself be a root,
as zero is for a body that is free to move. The search widens until that disc holds one about the target with the wanted
modes in it. The modes beyond the wanted ones are called guards.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pdsl.numerics.dominant_eigenpairs import dominant_eigenpairs
from pdsl.solvers.base import Stalled
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.eigen.lowering import Eigenproblem
from pdsl.solvers.eigen.pencil import MatrixPolynomial

_OFFSET = 0.0137  # of the roots' expected size or spread: the shift's distance from the target, at no special ratio
_CLOSEST = 1e-6  # of the disc's radius: a root that is nearer to the shift costs the others too many digits
_LEAST_GUARDS = 2
_GUARD_SHARE = 0.25  # of the wanted modes, since an iteration converges faster with room beyond them
_ACCURACY = 1e-4  # of the pass's target: that of the iteration, since an error in a root may be far above its residual
_ACCURACIES = 1e-14, 1e-8  # the least and the most
_RESIDUAL = 1e-5  # relative. A pair with more is what rounding makes of an infinite root, as each condition gives.
_INFINITE = 1e-12  # of the largest inverse: a smaller one is zero but for rounding
_SAME = 1e-7  # of the radius: distances that differ by less are a tie, and a smaller imaginary part is rounding
_SEARCHES = 12  # each of which moves the shift, or doubles the number of roots


@dataclass(frozen=True)
class Spectrum:
    """Roots by rising distance from the target, and a row of complex unknowns for the mode of each."""

    system: Discretisation
    roots: Any
    modes: Any
    rounding: Any  # about how far rounding and the iteration's own error have moved each root
    typical: Any  # the relative size of each field, in the response to a random source


class ShiftInvert:
    """Finds the `count` modes nearest to `near` on one mesh after another, and keeps a shift that has served."""

    def __init__(self, problem: Eigenproblem, count: int, near: complex) -> None:
        self.problem = problem
        self.count = count
        self.target = near**problem.step
        self.near = complex(problem.eigenvalues(np.array(self.target)))
        self.size = max(problem.scale, abs(self.target))  # of the largest root that is wanted, as far as is known
        self._offset = _OFFSET * min(problem.scale, abs(self.target) or problem.scale)
        self._sought = count + max(_LEAST_GUARDS, int(_GUARD_SHARE * count))

    def solve(self, polynomial: MatrixPolynomial) -> Spectrum:
        """The wanted modes and some guards. There are fewer than `count` only if the mesh has no more."""
        for _ in range(_SEARCHES):
            try:
                spectrum, radius = self._about_the_shift(polynomial)
            except np.linalg.LinAlgError:
                self._offset /= _OFFSET**0.5
                continue
            if not len(spectrum.roots):
                return spectrum
            distances = np.abs(spectrum.roots - self.target)
            from_shift = np.abs(spectrum.roots - self.target - self._offset)
            if from_shift.min() < _CLOSEST * from_shift.max():
                self._offset = _OFFSET**2 * from_shift.max()
            elif self._needed_radius(spectrum) + self._offset < radius or radius == np.inf:
                self.size = max(self.problem.scale, float(np.abs(spectrum.roots).max()))
                return spectrum
            elif _SAME * self._offset < distances.max() < self._offset / _OFFSET**0.5:
                self._offset = _OFFSET * distances.max()
            else:
                self._sought *= 2
        raise Stalled(
            f"It cannot tell which values of {self.problem.name} are the nearest. Either they crowd without end, as in "
            "a continuous spectrum, or every number is one, as where a condition or an equation says nothing new."
        )

    def _needed_radius(self, spectrum: Spectrum) -> float:
        """That of a disc about the target which holds the root of every eigenvalue as near as the last one wanted."""
        if len(spectrum.roots) < self.count:
            return np.inf
        distance = abs(self.problem.eigenvalues(spectrum.roots[self.count - 1]) - self.near)
        return float(distance if self.problem.step == 1 else distance * (distance + 2 * abs(self.near)))

    def _about_the_shift(self, polynomial: MatrixPolynomial) -> tuple[Spectrum, float]:
        """The roots nearest to the shift, and the radius about it within which there is no other."""
        system = polynomial.system
        shift = self.target + self._offset
        product = polynomial.shift_inverted(shift, self.size)
        length = polynomial.degree * system.size
        accuracy = float(np.clip(_ACCURACY * polynomial.level.target, *_ACCURACIES))
        inverses, vectors, bound = dominant_eigenpairs(product, length, product.dtype, self._sought, accuracy)
        # One more product removes what a vector holds of the infinite roots.
        images = np.array([product(vector) for vector in vectors]).reshape(-1, length)
        residuals = np.linalg.norm(images - inverses[:, None] * vectors, axis=1) / np.linalg.norm(images, axis=1)
        sizes = np.abs(inverses)
        is_finite = (residuals < _RESIDUAL) & (sizes > _INFINITE * sizes.max(initial=0.0))
        roots = shift + self.size / inverses[is_finite]
        modes = images[is_finite, : system.size] + 0j
        modes /= np.linalg.norm(modes, axis=1, keepdims=True)
        if not self.problem.is_complex:
            roots, modes = _real_where_possible(roots, modes, shift)
        order = self._order(roots)
        response = product(product(np.random.default_rng(0).standard_normal(length)))[: system.size]
        typical = system.norms(np.array([response.real, response.imag]))
        has_all = not is_finite.all() or bound <= _INFINITE * sizes.max(initial=0.0)
        rounding = (
            np.abs(roots - shift) * (product.rounding(modes) + residuals[is_finite]) if len(roots) else np.empty(0)
        )
        spectrum = Spectrum(system, roots[order], modes[order], rounding[order], typical)
        return spectrum, np.inf if has_all else self.size / bound

    def _order(self, roots: Any) -> Any:
        """Sorts by the eigenvalue's distance from `near`. In a tie, the greater real and imaginary parts come first."""
        away = self.problem.eigenvalues(roots) - self.near
        return np.argsort(np.abs(away) - _SAME * (away.real + away.imag / 2), kind="stable")


def _real_where_possible(roots: Any, modes: Any, shift: complex) -> tuple[Any, Any]:
    """The pairs of a real problem, with real modes for the roots that are real but for rounding.

    A repeated root may come as a conjugate pair, and a complex shift gives each mode some phase.
    """
    roots = np.where(np.abs(roots.imag) < _SAME * np.abs(roots - shift), roots.real + 0j, roots)
    modes = modes.copy()
    for index in np.flatnonzero(roots.imag == 0):
        same = np.flatnonzero(np.abs(roots - roots[index]) < _SAME * abs(roots[index] - shift))
        if modes[same].imag.any():
            parts = np.vstack([modes[same].real, modes[same].imag])
            real_basis = np.linalg.svd(parts, full_matrices=False).Vh
            modes[same] = real_basis[: len(same)]
    return roots, modes
