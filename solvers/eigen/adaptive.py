"""One pass over an eigenproblem: solve, estimate, mark and refine, until one mesh resolves all the wanted modes.

A pass is one solve of the whole problem at one accuracy, and `level` holds its settings. `system` is the discrete
equations on one mesh. A root is the eigenvalue, or its square. The guards are the modes just beyond the wanted ones.
A coarse mesh may put a root much too far away, so the nearer guards are resolved roughly too.
"""

from typing import Any

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.solvers.base import Stalled
from pdsl.solvers.discretisation.interface import Discretisation, Indicators, with_unresolved
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.eigen.pencil import MatrixPolynomial, extra_degree
from pdsl.solvers.eigen.spectrum import ShiftInvert, Spectrum

_MOST_ROUNDS = 40  # of refinement: enough to halve a cell until rounding cannot tell its ends apart
_GUARD_REACH = 1.3  # times the distance of the last wanted mode, within which a guard is resolved
_GUARD_TARGET = 0.01  # the relative error to allow in it, at which its root is good to better than that
_LEAST_SCALE = 0.01  # of the size that a field could have in a mode: one that is constant, or absent, has this scale


class TooFewModes(Stalled):
    """Finer meshes have no more eigenvalues than `count`."""

    def __init__(self, count: int) -> None:
        self.count = count


class AdaptiveModes:
    """Solves the passes of one problem."""

    def __init__(self, search: ShiftInvert, first: Discretisation, level: Level) -> None:
        self.search = search
        self._extra_degree = extra_degree(search.problem, first, level)

    def solve(self, level: Level, system: Discretisation) -> Spectrum:
        """The spectrum on the first refinement of `system` that meets the level's target."""
        search = self.search
        found_before = -1
        for _ in range(_MOST_ROUNDS):
            system = level.admit(system)
            spectrum = search.solve(MatrixPolynomial(search.problem, system, level, search.size, self._extra_degree))
            if len(spectrum.roots) < search.count:
                if len(spectrum.roots) == found_before:
                    raise TooFewModes(found_before)
                found_before = len(spectrum.roots)
                system = system.finer(smooth=False)
            elif finer := system.refined(self._indicators(level, spectrum)):
                system = finer
            else:
                return spectrum
        raise Stalled(f"Its modes still needed more cells after {_MOST_ROUNDS} refinements.")

    def _indicators(self, level: Level, spectrum: Spectrum) -> Indicators:
        """The sum of the modes' error indicators, raised where a coefficient peaks between the nodes."""
        system = spectrum.system
        search = self.search
        distances = np.abs(search.problem.eigenvalues(spectrum.roots) - search.near)
        modes = spectrum.modes[distances <= _GUARD_REACH * distances[search.count - 1]]
        targets = np.where(np.arange(len(modes)) < search.count, level.target, max(_GUARD_TARGET, level.target))
        scaled = np.array(
            [mode / system.spread(target * scales_of(spectrum, mode)) for mode, target in zip(modes, targets)]
        )
        states = np.vstack([scaled.real, scaled.imag]) if scaled.imag.any() else scaled.real
        # Indicators are means over the states.
        errors = system.indicators(states, np.full(len(system.columns), len(states) ** -0.5)) if level.adaptive else {}
        blend = np.sum([mode.real / np.abs(mode).max() for mode in modes], axis=0)
        return with_unresolved(errors, system.unresolved(Point([blend[None]])))


def scales_of(spectrum: Spectrum, mode: Any) -> Floats:
    """What each field's error in a mode is relative to: its deviation from its mean, unless that is negligible."""
    system = spectrum.system
    parts = [part[None] for part in (mode.real, mode.imag) if part.any()]
    deviations = np.sqrt(sum(system.deviations(part) ** 2 for part in parts))
    sizes = np.sqrt(sum(system.norms(part) ** 2 for part in parts))
    own = len(system.plan.statement.fields)  # the others are multipliers, which follow from these
    amplitude = np.nanmax((sizes / spectrum.typical)[:own])
    scales = np.maximum(deviations, _LEAST_SCALE * amplitude * spectrum.typical)
    return np.where((np.arange(len(scales)) < own) & (scales > 0), scales, np.inf)
