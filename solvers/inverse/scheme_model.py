"""A forward model for a scheme that brings its own steps: differences of its passes on one grid.

On one grid the error changes smoothly with the unknowns, and so cancels in their differences. The search needs only a
coarse grid, whose smeared fronts and wide differences lead it past the steps that a true shock puts into the cost.
`scheme_fit.py` takes over from there.

A pass is one march over the whole span. A reading is a measured value, which the model predicts from the `values` of
the unknowns.
"""

from dataclasses import replace

from pdsl.compiler.orders import Unsupported
from pdsl.language.errors import PdslError
from pdsl.language.experiments import Experiment, at_values
from pdsl.language.statement import Statement
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.classical import FullyDiscreteSolver
from pdsl.solvers.discretisation.fully_discrete import FullyDiscreteScheme
from pdsl.solvers.discretisation.parameter_derivatives import Values
from pdsl.solvers.inverse.black_box import BlackBoxModel, Solved, check_inside
from pdsl.solvers.inverse.forward_model import Unsolvable
from pdsl.solvers.memo import Memo
from pdsl.solvers.refinement.uniform import UniformRefinement
from pdsl.solvers.transient.breakdown import Breakdown

_SEARCH_TOL = (2e-2, 6e-2)  # along one axis, and along more: a pass then takes a fraction of a second
_FAILURES = (Breakdown, PdslError, Stalled, Unsupported)


class SchemeModel(BlackBoxModel):
    """Predicts one experiment's readings on the coarse grid that suits the first values which it is given."""

    precision = 1e-2  # a front that moves from cell to cell leaves ripples in the differences

    def __init__(self, experiment: Experiment, solver: FullyDiscreteSolver, task: Task) -> None:
        tol = max(task.tol, _SEARCH_TOL[len(experiment.statement.space) > 1])
        super().__init__(experiment, self._trial, tol, tol)
        self._solver = solver
        self._task = replace(task, memo=Memo())
        self._coarse: FullyDiscreteScheme | None = None

    def _trial(self, statement: Statement, tol: float, checked: bool) -> list[Solved]:
        if self._coarse is None:
            self._coarse = self.refined_to(statement, tol).scheme
        return [self._marched(self._coarse, statement)]

    def refined_to(self, statement: Statement, tol: float) -> UniformRefinement:
        """The passes of a solve, up to the first whose estimate is within `tol`. Raises Unsolvable."""
        try:
            passes = self._solver.refinement(statement, replace(self._task, tol=tol))
            passes.until_estimated()
        except _FAILURES as failure:
            raise Unsolvable(str(failure).rstrip(".")) from None
        return passes

    def solved_on(self, scheme: FullyDiscreteScheme, values: Values) -> Solved:
        """One pass on that scheme's grid, at these values. Raises Unsolvable."""
        try:
            statement = at_values(self.experiment.statement, values)
            check_inside(self.experiment, statement)
        except PdslError as failure:
            raise Unsolvable(str(failure).rstrip(".")) from None
        return self._marched(scheme, statement)

    def _marched(self, scheme: FullyDiscreteScheme, statement: Statement) -> Solved:
        try:
            return Solved(statement, scheme.at_values(statement).march(self._task).fields)
        except _FAILURES as failure:
            raise Unsolvable(str(failure).rstrip(".")) from None
