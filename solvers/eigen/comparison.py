"""The change of each eigenvalue and each mode from one pass to the next.

A pass is one solve of the whole problem, each finer than the last. A root is the eigenvalue, or its square. A mode has
no sign or phase of its own, and those of a repeated root are any basis of their space. So each is compared with the
combination of the coarser pass's modes of the same root that fits it best. A cluster is a set of roots that are the
same within tol.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pdsl.fields.base import Field, Floats
from pdsl.results.measure import Quadrature, quadrature
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.eigen.adaptive import scales_of
from pdsl.solvers.eigen.spectrum import Spectrum

_ROUNDING = 1e-13  # of a root, after a factorisation and an iteration
_LATITUDE = 3.0  # times its change, within which a root cannot be told from another, or from zero
_ZERO = 1e-3  # of tol, times the size of the other roots: how near to zero a root must be shown to be, to count as that
_LEAST_ZERO = 1e-9  # the same share where tol is tight, since rounding allows no better
_DEPENDENT = 1e-3  # a mode that adds less to its cluster's span is the same mode again, as that of a defective root is


@dataclass(frozen=True)
class ComparedMode:
    """A mode, its counterpart on the coarser mesh, and how much they differ. Unknowns are complex."""

    root: complex
    root_change: float  # absolute
    root_scale: float  # what that is relative to: the root's size, or that of the others if it is zero
    unknowns: Any
    counterpart: Any
    changes: Floats  # of each field: its RMS change over its scale
    scales: Floats
    repeats: int  # the number of roots in its cluster

    @property
    def change(self) -> float:
        """The greatest relative change, of the root or of a field."""
        return max(self.root_change / self.root_scale, float(self.changes.max()))


def compared(
    fine: Spectrum, coarse: Spectrum, count: int, tol: float, usual_root: float, is_late: bool
) -> list[ComparedMode]:
    """The first `count` modes of the finer pass. `usual_root` is a size for roots, in case all that are found are 0.

    `is_late` says that passes have failed to settle. A root within tol of zero then counts as zero, since rounding
    splits a defective one by its square root.
    """
    pairs = _paired(fine.roots, coarse.roots)
    changes = np.array(
        [abs(root - coarse.roots[pairs[i]]) if i in pairs else np.inf for i, root in enumerate(fine.roots)]
    )
    changes = changes + _LATITUDE * fine.rounding + _ROUNDING * np.abs(fine.roots)
    roots, sizes = _with_zeros(fine.roots, changes, tol, usual_root, tol if is_late else _ZERO * tol)
    changes = np.maximum(changes, np.abs(fine.roots - roots))
    sampler = _Sampler(fine, coarse)
    modes = fine.modes.copy()
    samples = sampler.values(fine.system, modes)
    theirs = sampler.values(coarse.system, coarse.modes)
    found = []
    for index in range(count):
        gaps = np.abs(roots - roots[index])
        for earlier in np.flatnonzero(gaps[:index] <= _LATITUDE * changes[index]).tolist():
            _orthogonalise(modes, samples, index, earlier)
        cluster = np.flatnonzero(gaps <= tol * sizes[index]).tolist()
        partners = [pairs[member] for member in cluster if member in pairs]
        weights = np.linalg.lstsq(theirs[partners].T, samples[index])[0]
        scales = scales_of(fine, modes[index])[: len(sampler.parts)]
        left = samples[index] - weights @ theirs[partners]
        moved = np.array([np.linalg.norm(left[part]) for part in sampler.parts]) * sampler.units / scales
        counterpart = weights @ coarse.modes[partners]
        found.append(
            ComparedMode(
                roots[index], changes[index], sizes[index], modes[index], counterpart, moved, scales, len(cluster)
            )
        )
    return found


def _paired(roots: Any, others: Any) -> dict[int, int]:
    """For each root, the index of its own among the others. The nearest pairs are taken first."""
    gaps = np.abs(roots[:, None] - others)
    pairs = {}
    for _ in range(min(gaps.shape)):
        row, column = np.unravel_index(gaps.argmin(), gaps.shape)
        pairs[int(row)] = int(column)
        gaps[row] = gaps[:, column] = np.inf
    return pairs


def _with_zeros(roots: Any, changes: Floats, tol: float, usual: float, share: float) -> tuple[Any, Floats]:
    """The roots, with zero for those and for the parts that cannot be told from it, and the size of each.

    No error is small relative to zero, so there the size is that of the least root which is not zero. A root must be
    within `share` of that.
    """
    sizes = np.abs(roots)
    least = sizes[sizes > _LATITUDE * changes].min(initial=np.inf)
    others = float(max(usual, least) if least < np.inf else usual)
    negligible = max(share, _LEAST_ZERO) * others
    is_zero = sizes <= np.clip(_LATITUDE * changes, _ROUNDING * others, negligible)
    real, imaginary = (
        np.where(is_zero | (np.abs(part) <= changes) & (np.abs(part) < tol * sizes), 0.0, part)
        for part in (roots.real, roots.imag)
    )
    return real + 1j * imaginary, np.where(is_zero, others, sizes)


def _orthogonalise(modes: Any, samples: Any, index: int, earlier: int) -> None:
    """Takes from one mode its part along an earlier one of the same root, unless it is that one again."""
    share = np.vdot(samples[earlier], samples[index]) / np.vdot(samples[earlier], samples[earlier])
    left = samples[index] - share * samples[earlier]
    if np.linalg.norm(left) > _DEPENDENT * np.linalg.norm(samples[index]):
        samples[index] = left
        modes[index] -= share * modes[earlier]


class _Sampler:
    """Evaluates modes at the points of a quadrature rule, weighted so that the 2-norm of a field's part is its RMS.

    Each field is counted in `units`, its typical size, so that all are on a par.
    """

    def __init__(self, fine: Spectrum, coarse: Spectrum) -> None:
        statement = fine.system.plan.statement
        both = [spectrum.system.fields(spectrum.modes[:1].real) for spectrum in (fine, coarse)]
        self._rules = {name: quadrature(statement, [own[name] for own in both]) for name in statement.fields}
        typical = fine.typical[: len(self._rules)]
        self.units = np.where(typical > 0, typical, 1.0)
        ends = np.cumsum([rule.weights.size for rule in self._rules.values()])
        self.parts = [slice(start, end) for start, end in zip([0, *ends], ends)]

    def values(self, system: Discretisation, modes: Any) -> Any:
        """A row of weighted values for each mode."""

        def of_real(state: Floats) -> Floats:
            fields = system.fields(state[None])
            return np.concatenate(
                [_weighted(rule, fields[name]) / unit for (name, rule), unit in zip(self._rules.items(), self.units)]
            )

        return np.array([of_real(mode.real) + (1j * of_real(mode.imag) if mode.imag.any() else 0j) for mode in modes])


def _weighted(rule: Quadrature, field: Field) -> Floats:
    return np.ravel(rule.values(field) * np.sqrt(rule.weights))
