"""The passes of a `FullyDiscreteScheme`, each of which shrinks all cells and steps by one ratio.

The ratio is chosen from the observed order, so that as few passes as possible reach tol.

A pass is one march over the whole span on one grid. Its refinement is how many times finer it is than the first.
"""

import math
from functools import partial

from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import TIME
from pdsl.results.work import Work
from pdsl.solvers.base import Candidate, Stalled, Task
from pdsl.solvers.discretisation.fully_discrete import FullyDiscreteScheme, SchemeResult
from pdsl.solvers.discretisation.observed_order import ObservedOrder
from pdsl.solvers.refinement.loop import Refinement

# From one pass to the next, by the number of axes: the least and the most.
RATIOS = {1: (2.0, 4.0), 2: (1.6, 3.0), 3: (1.5, 2.0)}
_AIM = 0.85  # of tol, for the pass that should be the last
_LEAST_PLANNED_ORDER = 0.6  # coarse grids often show less than fine ones have
_MOST_ENDINGS = 4
_CHANGES_TO_FORESEE = 4  # after which the order is trusted to tell the cost of reaching tol
_MOST_UPDATES = 1e13  # of cells in one pass, which would take days


class UniformRefinement(Refinement[SchemeResult, Candidate]):
    """`scheme` is that of the pass in hand."""

    most_passes = 16

    def __init__(self, scheme: FullyDiscreteScheme, task: Task) -> None:
        """Starts from the first grid, or takes up the passes of a checkpoint."""
        statement = scheme.statement
        super().__init__(statement.domain[TIME][0])
        self.task = task
        self.axes = len(statement.space)
        self.estimator = ObservedOrder(statement, scheme.highest_order)
        if saved := task.memo.saved:
            self.scheme = scheme.restored(saved["scheme"])
            self.estimator.restore(saved["estimator"])
            self.tighten()
        else:
            self.scheme = scheme.piloted(task)

    def solve(self) -> SchemeResult:
        try:
            return self.scheme.march(self.task)
        except Stalled as stall:
            raise Stalled(f"{stall}{self.advice}") from None

    def proposal(self, result: SchemeResult) -> Candidate | None:
        """The pass as a candidate, from the third on. It is also offered to the checkpoint."""
        comparison = self.estimator.compare(result.fields, self.scheme.refinement, self.scheme.model_error)
        state: Work = {"scheme": self.scheme.saved(), "estimator": self.estimator.saved()}
        self.task.memo.keep(partial(dict, state))
        if comparison is None:
            return None
        details = {**self.scheme.details, "steps": result.steps, "order": self.estimator.order, **result.details}
        return Candidate(result.fields, lambda: comparison, details, result.notes, audit=result.audit)

    def build_on(self, result: SchemeResult) -> None:
        """Raises Stalled if a pass that is already fine shows that tol is out of reach."""
        if len(self.estimator.changes) >= _CHANGES_TO_FORESEE and self.task.tol < self.estimate < math.inf:
            order = 2.0 if self.estimator.order == 1 else 1.0  # at best
            growth = (self.estimate / self.task.tol) ** ((self.axes + 1) / order)
            if self.scheme.size * result.steps * growth > _MOST_UPDATES:
                raise Stalled(f"A grid that is fine enough would take days.{self.advice}")

    def judge_endings(self) -> None:
        """Also raises once too many passes in a row have broken down."""
        super().judge_endings()
        if len(self.endings) == _MOST_ENDINGS:
            raise ConvergenceError(str(self.endings[-1])) from None
        self.estimator.forget()

    def tighten(self) -> None:
        """Refines by the first of as few equal ratios as should reach tol. A failed audit asks for the least."""
        ratio, most = RATIOS[self.axes]
        estimator = self.estimator
        may_be_last = bool(estimator.changes)
        if self.task.tol < estimator.estimate < math.inf:
            needed = (estimator.estimate / (_AIM * self.task.tol)) ** (1 / max(estimator.order, _LEAST_PLANNED_ORDER))
            may_be_last = needed <= most
            ratio = max(needed ** (1 / math.ceil(math.log(needed) / math.log(most))), ratio)
        self.scheme = self.scheme.refined_by(ratio, self.estimator.scales).for_pass(may_be_last)

    def until_estimated(self) -> Candidate:
        """The first candidate whose estimate is within tol, with no driver and no audit. `scheme` is then its own."""
        candidates = self.proposals()
        candidate = next(candidates)
        while self.estimator.estimate > self.task.tol:
            candidate = candidates.send(self.estimator.estimate)
        return candidate
