"""The `fem` method and its options.

A pass is one solve of the whole problem at one accuracy. A candidate is the answer of one pass, which the driver
accepts or not. `varying` names the parameters that a fit or a batch will change.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from pdsl.compiler.discontinuities.fluxes import curved_jumps, differentiated_jumps
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.weak.divergence import in_space
from pdsl.compiler.weak.incompressibility import may_be_a_solid, nearly_incompressible
from pdsl.compiler.weak.plan import Role, weak_plan
from pdsl.fields.base import Field
from pdsl.fields.divergent import NEAR, divergent_cells
from pdsl.fields.mesh import MeshField
from pdsl.language.errors import ProblemError
from pdsl.language.experiments import Experiment
from pdsl.language.kinds import ProblemKind
from pdsl.language.statement import Statement
from pdsl.language.symbols import jet_variables
from pdsl.solvers.base import Candidates, Solver, Task
from pdsl.solvers.classical import ClassicalSolver
from pdsl.solvers.discretisation.interface import Discretisation

if TYPE_CHECKING:
    from pdsl.solvers.inverse.forward_model import ForwardModel

# Beside the 1 of finite differences.
_PREFERRED = 2.0
_IN_RESERVE = 0.5

_REFERENCE_GB = 1.0  # for the check of a network. A first mesh in three dimensions needs a good part of it.


@dataclass(frozen=True)
class FiniteElements(ClassicalSolver):
    """Finite elements of high order, on NGSolve. With no options it chooses its mesh, degree and steps by itself.

    order: the degree of the first pass.
    size: the largest element of the first mesh, as a share of the domain's longest side.
    memory_gb: the most memory to plan for; by default half of what is available.
    """

    name: ClassVar[str] = "fem"
    description: ClassVar[str] = "finite-element"
    kinds: ClassVar[frozenset[ProblemKind]] = frozenset(
        {ProblemKind.EVENTS, ProblemKind.DELAY, ProblemKind.POINT_SOURCE}
    )
    order: int | None = None
    size: float = 0.3
    memory_gb: float | None = None

    def __post_init__(self) -> None:
        """Raises ProblemError for an option that is out of range."""
        if self.order is not None and not (isinstance(self.order, int) and 2 <= self.order <= 10):
            raise ProblemError(f"order must be a whole number from 2 to 10, not {self.order!r}.")
        if not (isinstance(self.size, int | float) and 0 < self.size <= 1):
            raise ProblemError(f"size is a share of the domain, above 0 and up to 1, not {self.size!r}.")
        if self.memory_gb is not None and not (isinstance(self.memory_gb, int | float) and self.memory_gb > 0):
            raise ProblemError(f"memory_gb must be a positive number, not {self.memory_gb!r}.")

    def objection(self, statement: Statement) -> str | None:
        """Returns why this method cannot take the problem, or None if it can."""
        if find_spec("ngsolve") is None:
            return "it needs NGSolve, which is not installed, and which has no build for Linux on Arm"
        try:
            weak_plan(statement)
        except Unsupported as reason:
            return str(reason)
        return None

    def preference(self, statement: Statement) -> float:
        """Returns the rank by which `auto` chooses among methods, where finite differences have 1.

        Those are quicker on a box, unless it holds a flow, rubber, a curved jump, or materials in three dimensions.
        """
        if not statement.is_box or curved_jumps(statement):
            return _PREFERRED
        space = statement.space
        if len(space) == 3 and any(
            differentiated_jumps(statement, e, name) for e in statement.equations for name in space
        ):
            return _PREFERRED
        if self._needs_a_pressure(statement):
            return _PREFERRED
        is_flow = 1 < len(space) < len(statement.fields) and not self.objection(statement)
        return _PREFERRED if is_flow and weak_plan(statement).having(Role.PRESSURE) else _IN_RESERVE

    def _needs_a_pressure(self, statement: Statement) -> bool:
        """Whether the problem is of a nearly incompressible solid."""
        is_solid = may_be_a_solid(statement) and not self.objection(statement)
        return is_solid and bool(nearly_incompressible(weak_plan(statement)))

    def forward_model(self, experiment: Experiment, task: Task) -> "ForwardModel | None":
        """None for measured stresses of rubber, which no matrix reads from its displacement alone."""
        has_slopes = any(in_space(jet) for item in experiment.observed for jet in jet_variables(item.expression))
        if has_slopes and self._needs_a_pressure(experiment.statement):
            return None
        return super().forward_model(experiment, task)

    def discretise(self, statement: Statement, tol: float, varying: tuple[str, ...] = ()) -> Discretisation:
        """Returns the equations on the first mesh. NGSolve is imported here."""
        from pdsl.solvers.fem.first_mesh import first_discretisation, first_form

        return first_discretisation(first_form(statement, self.size, varying), tol, self.order)

    def discretise_again(
        self, earlier: Discretisation, statement: Statement, tol: float, varying: tuple[str, ...]
    ) -> Discretisation:
        """Like `discretise`, but reuses an earlier weak form and coarse mesh if the new parameters allow that."""
        from pdsl.solvers.fem.discretisation import Galerkin
        from pdsl.solvers.fem.first_mesh import first_discretisation

        form = earlier.form.at_values(statement) if isinstance(earlier, Galerkin) else None
        return first_discretisation(form, tol, self.order) if form else self.discretise(statement, tol, varying)

    def as_reference(self) -> Solver:
        """Returns this method with the small memory budget that it gets when it checks a network's answer."""
        return replace(self, memory_gb=_REFERENCE_GB)

    def candidates(self, statement: Statement, task: Task) -> Candidates:
        """Yields the answer of each pass, with a note on any field that is too singular for its error to be
        measured.
        """
        with closing(super().candidates(statement, task)) as passes:
            candidate = next(passes)
            while True:
                estimate = yield replace(candidate, notes=(*candidate.notes, *_divergence_notes(candidate.fields)))
                candidate = passes.send(estimate)


def _divergence_notes(fields: Mapping[str, Field]) -> Iterator[str]:
    """Says where the error of a field is not measured, because the field is too singular to have one."""
    for name, field in fields.items():
        if isinstance(field, MeshField) and (cells := np.flatnonzero(divergent_cells(field))).size:
            corner = field.mesh.cell_bounds[0][cells[field.mesh.sizes[cells].argmin()]]
            place = ", ".join(f"{own} = {round(value, 9) + 0:.4g}" for own, value in zip(field.space, corner.tolist()))
            yield (
                f"{name} is infinite, and has no finite mean square, at points such as {place}. Its error is measured "
                f"farther from them than {NEAR:g} of the domain's size."
            )
