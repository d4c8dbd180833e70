"""Solves at all the complex shifts of an implicit step by one real factorisation, which later steps use too.

With P the inverse of J0 + σ J1 at a real σ, the system (J0 + s J1) x = b becomes x + (s - σ) P J1 x = P b. For a
problem of diffusion, its eigenvalues lie on the segment from 1 to s/σ, whatever the mesh. Chebyshev's iteration for
that segment gains a digit in two steps, and converges for every mode that decays, if more slowly for one that turns
(T. A. Manteuffel, Numer. Math. 28, 1977). Unlike GMRES it treats a faint mode as well as a strong one. One real
factorisation takes a twelfth of the arithmetic of three complex ones, and a sixth of their memory.

J0 and J1 are the derivatives of the equations by the state and by its rate. A field's shares are the weights of its
unknowns in its mean square.
"""

from typing import Any

import numpy as np
from scipy import sparse

from pdsl.fields.base import Floats
from pdsl.numerics.linear import KrylovFailure, Solve
from pdsl.solvers.fem.linearisation import GalerkinLinearisation

_REACH = 3.0  # the ratio of shifts, either way, up to which further iterations cost less than a new factorisation
_REDUCTION = 1e-3  # of the error in one solve. Newton's method goes on until its corrections are small.
_LEAST_REDUCTION = 0.2  # of any correction's error
_LOOSEST_FORCING = 0.15  # since Newton's next residual costs several iterations
_MENDING = 0.01  # of the correction before: a smaller one belongs to the same step
# By dimension: beyond these, as in a quick flow, a factorisation for each shift is cheaper. Diffusion takes about 8.
_MOST_ITERATIONS = {2: 14, 3: 40}


class ForcingTerm:
    """By how much to reduce the error of each of Newton's corrections.

    With one Jacobian for all stages they shrink only by some factor, and to solve far more accurately than that is
    wasted (S. C. Eisenstat and H. F. Walker, SIAM J. Sci. Comput. 17, 1996).
    """

    def __init__(self) -> None:
        self._last_size = 0.0
        self._contraction = 0.0  # from one correction to the next, as last seen

    def restart(self) -> None:
        """Notes that the next correction is the first of a step."""
        self._last_size = 0.0

    def reduction(self, size: float, is_linear: bool) -> float:
        """The factor for the next correction, whose `size` is in units of the tolerance.

        One that is far smaller than the last only mends that, and need not be right to far less than the tolerance.
        """
        is_mending = size < _MENDING * self._last_size
        if size < self._last_size and not is_linear:
            self._contraction = size / self._last_size
        self._last_size = size
        usual = _REDUCTION / max(min(size, 1.0), _REDUCTION / _LEAST_REDUCTION) if is_mending else _REDUCTION
        return max(usual, min(self._contraction / 2, _LOOSEST_FORCING))


class RealShiftInverse:
    """`inverse` solves with the Jacobian at the real `shift`, for columns of right-hand sides."""

    def __init__(self, jacobian: GalerkinLinearisation, shift: float, inverse: Solve, forcing: ForcingTerm) -> None:
        self._system = jacobian.system
        self._derivatives = jacobian.members[0]
        self._shift = shift
        self._inverse = inverse
        self._by_rate = sparse.csr_array(self._system.space.scipy_matrix(self._derivatives.entries[1]), copy=True)
        self._by_rate.eliminate_zeros()
        self._forcing = forcing
        self.iterations = 0

    def serves(self, jacobian: GalerkinLinearisation, shift: float) -> bool:
        """Whether it is that Jacobian's, and near enough to that shift."""
        return jacobian.members[0] is self._derivatives and 1 / _REACH < shift / self._shift < _REACH

    def solve(self, shifts: Any, right: Any, allowed: Floats) -> Any:
        """The solution at each shift, as (shifts, unknowns). Raises KrylovFailure.

        Each field's error is reduced relative to its own size, or to what is `allowed` if that is larger.
        """
        system = self._system
        residual = self._inverse(right.T)
        sizes = np.sqrt(np.add.reduceat(system.shares[:, None] * np.abs(residual) ** 2, system.starts).max(axis=1))
        reduction = self._forcing.reduction(float(np.max(sizes / allowed)), system.has_constant_jacobian)
        weights = system.shares / system.spread(np.maximum(sizes, _REDUCTION * allowed)) ** 2
        centres = (shifts / self._shift + 1) / 2
        radii = centres - 1
        ratios = radii / centres  # of successive Chebyshev polynomials, at the origin
        bounds = np.abs(ratios)  # on what is left of a mode on the segment
        change = residual / centres
        solution = change.copy()
        for _ in range(_MOST_ITERATIONS[system.mesh.dimension]):
            residual = residual - change - (shifts - self._shift) * self._by_rate_inverted(change)
            before = ratios
            ratios = radii / (2 * centres - radii * before)
            change = ratios * (before * change + 2 / radii * residual)
            solution += change
            bounds *= np.abs(ratios)
            left = np.sqrt(weights @ np.abs(residual) ** 2).max() * np.abs(ratios).max()
            if not max(left, bounds.max()) > reduction:
                return solution.T
        raise KrylovFailure

    def _by_rate_inverted(self, states: Any) -> Any:
        """P J1 times complex columns, whose real and imaginary parts are taken as columns side by side."""
        self.iterations += 1
        derivatives = self._derivatives
        parts = np.ascontiguousarray(states).view(float)
        rows = self._by_rate @ parts + derivatives.by_globals @ (derivatives.globals_by[1] @ parts)
        return self._inverse(rows.view(complex))
