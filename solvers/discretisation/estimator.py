"""The error of a pass, by Richardson's argument from the observed rate of convergence.

If each pass leaves a ratio r of the error before it, what is left is r / (1 - r) times the last change. See Roache,
Verification and Validation in Computational Science and Engineering (Hermosa, 1998), chapter 5.

A pass is one solve of the whole problem, each finer than the last. A change is the relative difference between the
answers of two successive passes. A switch is a jump or a kink in the equations, and it is unfitted if it may lie inside
a cell. The driver turns a `Comparison` into the estimate: its factor times the change, plus its margin.
"""

from typing import Any

import numpy as np

from pdsl.compiler.discontinuities.breaks import is_jump
from pdsl.fields.base import Field
from pdsl.language.statement import TIME
from pdsl.results.measure import differences
from pdsl.solvers.base import Comparison, Stalled
from pdsl.solvers.discretisation.interface import Discretisation

# Ratios of successive errors. These are the least that are assumed, whatever is observed:
SMOOTH_RATIO = 0.5  # for a pass that is finer everywhere,
HALVING_RATIO = 0.6  # for a scheme of first order whose steps are halved,
SLOW_RATIO = 0.75  # and at a singularity.
_WORST_RATIO = 0.9  # changes that fall more slowly are noise,
_WORST_SLOW_RATIO = 0.97  # unless a corner is singular
_ROUNDING_LEVEL = 1e-8  # changes that stall below it are taken for rounding errors
_PATIENCE = 5  # passes without progress, after which refinement is given up
_PATIENCE_AT_ROUNDING = 3  # the same, once the changes are as small as rounding errors
_PROGRESS = 0.7  # by which the changes must fall within a few passes


def remainder_factor(
    change: Any, change_before: Any = np.nan, least_ratio: float = SMOOTH_RATIO, worst_ratio: float = _WORST_RATIO
) -> Any:
    """What to multiply the last change between passes by, for the error of the finer. Arrays hold one entry a run.

    It sums the geometric series of the changes that are still to come, at the observed ratio within those limits.
    """
    with np.errstate(all="ignore"):
        observed = np.where((change_before > 0) & (change_before < 1), np.divide(change, change_before), 0.0)
    ratio = np.clip(np.nan_to_num(observed, nan=worst_ratio), least_ratio, worst_ratio)
    return (ratio / (1 - ratio))[()]


class ErrorEstimator:
    """Follows the changes from pass to pass. With `halving`, the passes converge at a low, fixed order."""

    def __init__(self, system: Discretisation, halving: bool) -> None:
        """Notes the singular data and the unfitted switches, which make it assume slower convergence.

        `system` is the discrete equations on the first mesh. Its `model_error`, which no refinement reduces, is the
        margin of every estimate.
        """
        statement = system.plan.statement
        self.statement = statement
        self.halving = halving
        unfitted = system.unfitted_switches()
        # Raising the degree gains little on singular data, which an earlier pass's smooth error can hide.
        self.singular = system.has_singular_data or bool(unfitted)
        self.rough = bool(unfitted)  # whether the error is erratic from pass to pass
        self.has_jumps = any(
            is_jump(statement, switch.term) and switch.depends_on <= set(statement.domain) for switch in unfitted
        )
        self.margin = system.model_error
        self.recent: list[dict[str, Field]] = []  # the fields of the last two passes
        self.changes: list[float] = []

    def compare(self, system: Discretisation, fields: dict[str, Field], trusted: bool) -> Comparison | None:
        """Takes note of a pass, and says how to estimate its error. None if that cannot be done yet.

        That takes two passes, or three with unfitted switches. `trusted` is false while the problem's solvability is in
        doubt.
        """
        self.recent = [*self.recent[-1:], fields]
        if len(self.recent) < 2:
            return None
        margin = self.margin
        if self.changes:
            self._measure()
            if self.rough:  # a switch inside a cell makes errors erratic, and two passes can agree by chance
                margin += self.changes[-2] / 2
        elif self.rough:
            return None
        # A corner that is rough only at the start of a march is doubted until three passes have shown a rate.
        factor = self._remainder_factor(system.has_singular_corners(fields, lasting=len(self.changes) > 1))
        return Comparison(self.recent[0], "a solution on a coarser grid", factor, margin) if trusted else None

    def _remainder_factor(self, singular_corners: bool) -> float:
        """The factor for the last changes, with the slowest convergence that is assumed for this kind of problem."""
        least = SLOW_RATIO if self.singular or singular_corners else SMOOTH_RATIO
        if self.halving:
            least = HALVING_RATIO
        earliest, before, last = [np.nan, np.nan, np.nan, *self.changes][-3:]
        if not singular_corners:
            return float(remainder_factor(last, before, least))
        # At a singular corner, one change can be small because errors of two kinds cancel.
        return float(
            max(remainder_factor(last, before, least, _WORST_SLOW_RATIO), remainder_factor(before, earliest, least))
        )

    def _measure(self) -> None:
        """Notes the relative change between the last two passes, in the field that changed most."""
        self.changes.append(max(differences(self.statement, self.recent[1], self.recent[0])[0].values()))

    def check_progress(self, advice: str) -> None:
        """Raises Stalled, ending in `advice`, if the changes have stopped falling. It follows a rejected pass."""
        if len(self.recent) == 2 and not self.changes:
            self._measure()
        changes = self.changes
        patience = _PATIENCE_AT_ROUNDING if changes and min(changes) < _ROUNDING_LEVEL else _PATIENCE
        if len(changes) > patience and min(changes[-patience:]) > _PROGRESS * min(changes[:-patience]):
            raise self.stall(advice)

    def stall(self, advice: str) -> Stalled:
        """The error for passes that do not converge, with the likely cause."""
        if min(self.changes, default=0.0) < _ROUNDING_LEVEL:
            return Stalled(f"Rounding errors keep it from doing better.{advice}")
        causes = "singular, or the problem ill-posed."
        if TIME in self.statement.domain:
            causes = f"{causes} Or it is chaotic over so long a span, and the domain must end earlier."
        return Stalled(f"Its answers do not settle as the grid is refined. The solution may be {causes}{advice}")
