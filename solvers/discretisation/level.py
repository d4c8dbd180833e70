"""One pass over the problem: how accurate it aims to be, and what it may spend.

A pass is one solve of the whole problem, and each is finer than the last. A march is an integration in time, or along
the coordinate that plays its part. A field's deviation is its RMS about its mean. A multiplier is an unknown uniform
source, added to an equation so that one more condition can be imposed. The `memo` keeps what a checkpoint needs to
resume the pass.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from pdsl.compiler.plan import Plan
from pdsl.fields.base import Floats
from pdsl.numerics.memory import available_bytes
from pdsl.results.measure import equation_scale
from pdsl.results.vectors import pressures_of, vector_groups
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.discretisation.cost_model import CostModel, need_time
from pdsl.solvers.memo import Memo

_ROUNDING = 4e-15  # of a value, after the arithmetic of a solve
_SMALLEST = 1e-120  # the least absolute error to ask for, so that its square does not underflow
_NOTHING = 3.0  # times the error allowed in a vector's largest component: a smaller one may be that error alone
_WORK_VECTORS = 45  # copies of the state that an iteration holds
_HISTORY_COPIES = 3  # of a march's steps: as they were taken, gathered on one mesh, and as fields
_SECONDS_PER_UNKNOWN = 1e-7  # the least that one linear solve takes, on a fast machine


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


Admitted = TypeVar("Admitted", bound=_Sized)


@dataclass(frozen=True)
class Level:
    """The settings of one pass, which is one solve of the whole problem at one level of refinement."""

    plan: Plan
    task: Task
    target: float  # the relative error to allow in the cells and the steps, as a fraction of each field's deviation
    stages: int  # of a Radau step
    adaptive: bool  # whether the pass refines its own mesh
    memory_gb: float
    deviations: Floats | None = None  # of each field, from the pass before
    memo: Memo = field(default_factory=Memo)  # of this pass alone
    costs: CostModel = field(default_factory=CostModel)  # shared by all passes
    sizes: set[int] = field(default_factory=set)  # of the meshes that all passes have asked for
    keeps_states: bool = False  # whether a march returns its unknowns beside its fields
    is_compared: bool = False  # whether a finer pass will check this one, so that a step of lower order is safe

    def allowed(self, deviations: Floats, sizes: Floats) -> Floats:
        """The absolute RMS error to allow in each field: the target times its deviation, plus room for rounding.

        `deviations` and `sizes` hold each field's deviation and magnitude so far. The pass before caps the deviations.
        """
        if self.deviations is not None:
            deviations = np.fmin(deviations, self.deviations)
        for members in self._vectors:
            # A component that is zero by symmetry holds only the others' errors, which it would chase for ever.
            largest = deviations[members].max()
            is_nothing = members & (deviations < _NOTHING * self.target * largest)
            deviations = np.where(is_nothing, largest, deviations)
        deviations = np.where(deviations < _NOTHING * self.target * self._stresses, self._stresses, deviations)
        return self.target * deviations + _ROUNDING * sizes + self._floor

    @cached_property
    def _vectors(self) -> list[NDArray[np.bool_]]:
        """For each vector, which fields are its components."""
        return [np.isin(list(self.plan.fields), group) for group in vector_groups(self.plan.statement)]

    @cached_property
    def _stresses(self) -> Floats:
        """For a flow's pressure, which may likewise be zero, the size of the stresses. Zero for other fields."""
        statement = self.plan.statement
        pressures = pressures_of(statement)
        return np.array([equation_scale(statement, name) if name in pressures else 0.0 for name in self.plan.fields])

    @cached_property
    def _floor(self) -> Floats:
        """The least error to ask for. A field that should be zero picks up the rounding of the others."""
        statement = self.plan.lowered
        coupled = len(statement.fields) > 1
        floors = [
            _SMALLEST + _ROUNDING * equation_scale(statement, name) if coupled else _SMALLEST
            for name in statement.fields
        ]
        # A multiplier, or a solid's pressure, follows from the other fields, and needs no tolerance of its own.
        return np.array(floors + [np.inf] * (len(self.plan.fields) - len(floors)))

    def admit(self, system: Admitted, stored_steps: int = 0) -> Admitted:
        """Returns the discretisation, unless it would not fit in memory or in time."""
        self.sizes.add(system.size)
        self.afford(system.size, stored_steps)
        need_time(self.task, _SECONDS_PER_UNKNOWN * system.size, f"solving for {system.size:,} unknowns")
        return system

    def afford(self, unknowns: int, stored_steps: int) -> None:
        """Raises Stalled unless an iteration's vectors fit in memory, beside the steps that are kept."""
        vectors = _WORK_VECTORS * (self.stages if self.plan.march else 1) + _HISTORY_COPIES * stored_steps * (
            self.stages + 1
        )
        steps = f" at {stored_steps:,} times" if stored_steps else ""
        self.reserve(8.0 * unknowns * vectors, f"a grid of {unknowns:,} unknowns" + steps, stored_steps > 0)

    @property
    def refined(self) -> bool:
        """Whether a looser tol could have done with a smaller mesh. Any tol needs a first one and a finer one."""
        return len(self.sizes) > (1 if self.deviations is None else 2)

    def fits(self, size: float) -> bool:
        """Whether that many bytes are within the limit."""
        return size <= self.memory_gb * 1e9

    def reserve(self, size: float, what: str, stepped: bool = False) -> None:
        """Refuses to take that many bytes if they pass the limit. `stepped` says that they grow with the steps.

        It raises Stalled, with a message that names `what` needs them. Nothing is allocated.
        """
        if self.fits(size):
            return
        message = (
            f"It would need {what}, which takes about {size / 1e9:.2g} GB, and its limit is {self.memory_gb:g} GB."
        )
        if size <= (available := available_bytes()):
            message += " Raise it with --memory-gb, or with the memory_gb of the method's class in pdsl.solvers."
        else:
            message += f" A larger memory_gb would not do: {available / 1e9:.2g} GB are free on this machine."
        if stepped or self.refined:
            message += " A looser tol needs less."
        raise Stalled(message)
