"""The error of a pass, from the observed order of convergence."""

from pdsl.compiler.breaks import all_switches, is_jump
from pdsl.compiler.grid.convolution import kernel_error
from pdsl.compiler.smoothness import singular_places
from pdsl.fields.base import Field
from pdsl.language.statement import Statement
from pdsl.results.measure import differences
from pdsl.solvers.base import Comparison, Stalled

_SLOW_RATIO = 0.75  # of successive errors, at a strong singularity
_WORST_RATIO = 0.9
_ROUNDING_LEVEL = 1e-8


class Estimator:
    """If each pass leaves a ratio r of the error before it, what is left is r / (1 - r) times the last change."""

    def __init__(self, statement: Statement, halving: bool) -> None:
        self.statement = statement
        # Raising the degree gains little on singular data, which an earlier pass's smooth error can hide.
        singular = any(singular_places(statement).values()) or any(
            s.along(statement) is None for s in all_switches(statement)
        )
        self.least_ratio = 0.6 if halving else _SLOW_RATIO if singular else 0.5
        loose = [switch for switch in all_switches(statement) if switch.along(statement) is None]
        self.rough = bool(loose)
        self.jumps = any(
            is_jump(statement, switch.term) and switch.depends_on <= set(statement.domain) for switch in loose
        )
        self.margin = kernel_error(statement)
        self.recent: list[dict[str, Field]] = []
        self.changes: list[float] = []

    def compare(self, fields: dict[str, Field], trusted: bool) -> Comparison | None:
        self.recent = [*self.recent[-1:], fields]
        if len(self.recent) < 2:
            return None
        ratio, margin = self.least_ratio, self.margin
        if self.changes:
            self._measure()
            if 0 < self.changes[-2] < 1:
                ratio = min(max(self.changes[-1] / self.changes[-2], self.least_ratio), _WORST_RATIO)
            if self.rough:  # a switch inside a cell makes errors erratic, and two passes can agree by chance
                margin += self.changes[-2] / 2
        elif self.rough:
            return None
        factor = ratio / (1 - ratio)
        return Comparison(self.recent[0], "a solution on a coarser grid", factor, margin) if trusted else None

    def _measure(self) -> None:
        self.changes.append(max(differences(self.statement, self.recent[1], self.recent[0])[0].values()))

    def check_progress(self) -> None:
        """Called when a candidate was not good enough."""
        if len(self.recent) == 2 and not self.changes:
            self._measure()
        changes = self.changes
        patience = 3 if changes and min(changes) < _ROUNDING_LEVEL else 5
        if len(changes) > patience and min(changes[-patience:]) > 0.7 * min(changes[:-patience]):
            raise self.stall()

    def stall(self) -> Stalled:
        if min(self.changes) < _ROUNDING_LEVEL:
            return Stalled("Rounding errors keep it from doing better. Allow a looser tol.")
        return Stalled(
            "Its answers do not settle as the grid is refined. The solution may be chaotic over so long a span, "
            "or singular, or the problem ill-posed. Shorten the domain or allow a looser tol."
        )
