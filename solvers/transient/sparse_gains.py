"""The gains of `sensitivity.py` for large systems of ODEs, from a few random adjoint solutions and sparse factors.

This is small-sample statistical condition estimation (Kenney and Laub, SIAM J. Sci. Comput. 15, 1994), as Cao and
Petzold apply it to ODEs (SIAM J. Sci. Comput. 26, 2004). Each probe is an adjoint solution that is driven by random
signs, so that its mean square is the diagonal of the observability Gramian.

A gain is the relative error of the whole answer per unit error made at one time. A probe has an entry for each unknown
and each of its lower rates. `matrices[stage][order]` is the Jacobian by the time derivative of that order.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from pdsl.fields.base import Floats
from pdsl.numerics.radau import Radau, radau

Matrices = Sequence[Sequence[sparse.csc_array]]
AdjointStep = Callable[[Floats], Floats]  # from probes at a step's end to those at its start, as (entries, probes)

_PROBES = 16  # which give each gain to about a fifth
_LARGEST = 1e140  # a probe is cut off here, so that its square is finite
_RATIO = 4  # of the lengths of trial steps. Two stages amplify an exponent from 1 to 4 by more than 2.
_SHORTEST = 1e-9  # of a step: a mode that grows faster than this shows in the solution by rounding alone
_ITERATIONS = 10  # of the power method, in which a mode that doubles stands out from a random start
_GROWTH = 1.5  # in one trial step, from which a mode counts as growing
_STILL = 0.5  # a trial step that changes a random state by less than this resolves all modes


class RandomProbes:
    """Follows the probes backwards through the steps."""

    def __init__(self, method: Radau, scales: Floats, depth: int, tick: Callable[[], None]) -> None:
        """Errors are relative to the `scales`, and `depth` is the highest derivative in time."""
        self._method = method
        self._scales = scales
        self._tick = tick
        self._random = np.random.default_rng(0)
        self._probes = np.zeros((depth * len(scales), _PROBES))

    def gains(self, matrices: Matrices, step: float, share: float, carried: np.ndarray) -> Floats:
        """The gains at the start of the step before the last one passed, which is this share of the whole span.

        `carried` says which errors at the step's end follow from those at its start.
        """
        size = len(self._scales)
        self._probes[:size] += self._random.choice([-1.0, 1.0], (size, _PROBES)) * share**0.5 / self._scales[:, None]
        self._probes *= carried[:, None]
        if carried.any():
            self._probes = self._carried(matrices, step)
        return np.asarray(np.sqrt(np.square(self._probes).mean(axis=1)))

    def _carried(self, matrices: Matrices, step: float) -> Floats:
        """The probes at a step's start. It is taken in parts if it would damp a mode that grows."""
        stages = self._method.stages
        middle = matrices[stages // 2]
        count = self._parts_for_growth(middle, step)
        back = adjoint_step(self._method, matrices if count == 1 else [middle] * stages, step / count)
        probes = self._probes
        for _ in range(count):
            self._tick()
            probes = np.nan_to_num(back(probes)).clip(-_LARGEST, _LARGEST)
            if np.abs(probes).max() == _LARGEST:
                break
        return probes

    def _parts_for_growth(self, jacobians: Sequence[sparse.csc_array], step: float) -> int:
        """Into how many parts a step must be cut to resolve its growing modes, by the power method on shorter ones."""
        depth = len(jacobians) - 1
        sizes = np.where(np.isfinite(self._scales), self._scales, 1.0)
        needed = 1
        count = _RATIO
        while count * _SHORTEST < 1:
            self._tick()
            back = adjoint_step(radau(2), [jacobians] * 2, step / count)
            units = np.concatenate([sizes * abs(count / step) ** order for order in range(depth)])[:, None]
            iterates = [self._random.choice([-1.0, 1.0], units.shape)]
            for _ in range(_ITERATIONS):
                iterates.append(back(iterates[-1] / units) * units)
            if np.abs(iterates[-1]).max() > _GROWTH * np.abs(iterates[-2]).max():
                needed = count
            if np.abs(iterates[1] - iterates[0])[: len(sizes)].max() < _STILL:
                break
            count *= _RATIO
        return needed


def adjoint_step(method: Radau, matrices: Matrices, step: float) -> AdjointStep:
    """The transpose of the derivative of a Radau step's end by its start. It gives zero if that is singular."""
    stages = method.stages
    depth = len(matrices[0]) - 1
    size = matrices[0][0].shape[0]
    # The stages' derivatives of each order, by the increments and then by the start's derivatives.
    units = np.eye(stages + depth)
    weights = method.states(list(units[stages:]), units[:stages], step)
    identity = sparse.eye_array(size)
    by_order = [sparse.block_diag([own[order] for own in matrices]) for order in range(depth + 1)]
    whole = sparse.csc_array(sum(part @ sparse.kron(weight, identity) for part, weight in zip(by_order, weights)))
    whole = sparse.diags_array(1 / (abs(whole).max(axis=1).toarray().ravel() + np.finfo(float).tiny)) @ whole
    end = sparse.kron(np.array([weight[-1] for weight in weights[:depth]]), identity, format="csc").T
    by_start = whole[:, stages * size :].T
    try:
        factors = splu(sparse.csc_array(whole[:, : stages * size]))
    except RuntimeError:
        return np.zeros_like

    def back(probes: Floats) -> Floats:
        on_increments, on_start = np.split(end @ probes, [stages * size])
        return np.asarray(on_start - by_start @ factors.solve(on_increments, "T"))

    return back
