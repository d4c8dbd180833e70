"""What a method must offer to the driver, and what it is given.

The driver asks a method for candidates, which are proposed answers, and checks each. The reference, or judge, is a
classical solver whose own checked answer measures a network's. The audit tests an answer against the equations as
stated, and a defect is a place where it fails. An experiment is a problem with measured data, and its readings are the
model's values at those measurements.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from pdsl import defaults
from pdsl.compiler.audit.defect import Defect
from pdsl.fields.base import Field
from pdsl.language.experiments import Experiment
from pdsl.language.kinds import ProblemKind, undeclared
from pdsl.language.statement import Statement
from pdsl.solvers.memo import Memo

if TYPE_CHECKING:
    from pdsl.compiler.audit import Answer, Findings
    from pdsl.solvers.inverse.forward_model import ForwardModel

_LEAST_SECONDS = 1e-3  # for a solve that starts at the deadline, since `max_seconds` must be positive


class OutOfTime(Exception):
    """`max_seconds` has passed. The driver turns this into a ConvergenceError."""


class Stalled(Exception):
    """The method can do no better, though the problem may have an answer. The message says why and what to try."""


@dataclass(frozen=True)
class Progress:
    """What is being done now, and the best checked error so far."""

    method: str
    activity: str
    error: float | None
    estimates: Mapping[str, float] = field(default_factory=dict)  # a fit's best constants so far


Watcher = Callable[[Progress], None] | None  # is told of every step


@dataclass(frozen=True)
class Task:
    """The settings of one solve."""

    tol: float
    seed: int = 0
    device: str = "cpu"
    deadline: float = float("inf")  # on the clock of time.monotonic
    report: Callable[[str], None] = lambda activity: None
    memo: Memo = field(default_factory=Memo)  # a solver that never uses it starts afresh when it is resumed
    began: float = field(default_factory=time.monotonic)
    is_tol_given: bool = True  # or else the user has left it to the method

    def for_method(self, solver: "Solver", statement: Statement) -> "Task":
        """The task with the method's own default for tol, unless the user has given one."""
        return self if self.is_tol_given else replace(self, tol=solver.default_tol(statement))

    @property
    def seconds_left(self) -> float:
        """The `max_seconds` for a further solve that must end by this task's deadline."""
        return max(self.deadline - time.monotonic(), _LEAST_SECONDS)

    def tick(self, activity: str) -> None:
        """Call at every step: shows progress, and aborts past the deadline. No other decision may read the clock."""
        self.report(activity)
        self.check_deadline()

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime


@dataclass(frozen=True)
class Comparison:
    """A second approximation to measure a candidate against.

    The error estimate is `factor` times the difference from `fields`, plus `margin` for the error of those.
    """

    fields: Mapping[str, Field]
    how: str
    factor: float = 1.0
    margin: float = 0.0


@dataclass(frozen=True)
class Candidate:
    """A proposed answer, which must not change once it is yielded.

    `compare` is the method's own check. The driver calls it only where the reference solver is not the judge.
    It may return None while there is nothing to compare with.
    """

    fields: Mapping[str, Field]
    compare: Callable[[], Comparison | None]
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON: sizes and counts, for the report
    notes: tuple[str, ...] = ()  # sentences for the summary, such as that a steady state is unstable
    revisit: Callable[[Sequence[Defect]], None] | None = None  # told what the audit found, before the next is asked for
    audit: "Callable[[Answer], Findings] | None" = None  # in place of the usual one, for fields that have jumps


Candidates = Generator[Candidate, float, None]


class Solver(ABC):
    """A method with its options. Subclasses are frozen dataclasses, whose plain fields are saved with a solution."""

    name: ClassVar[str]
    description: ClassVar[str] = "classical"  # as in "an independent classical solution", where it is the reference
    uses_device: ClassVar[bool] = False  # whether it computes on the task's device, and not always on the host
    kinds: ClassVar[frozenset[ProblemKind]] = frozenset()  # the special kinds of problem that it takes
    budgets: ClassVar[tuple[str, ...]] = ("reference",)  # the options that may differ when a solve is resumed

    @property
    def checked_by_reference(self) -> bool:
        """Whether the driver should judge candidates by the reference solver where that applies."""
        return True

    def preference(self, statement: Statement) -> float | None:
        """`auto` takes the method that states the highest, among those with no objection. With None it never does."""
        return None

    def default_tol(self, statement: Statement) -> float:
        """The tol of a solve for which the user has set none."""
        return float(defaults.TOL)

    def as_reference(self) -> "Solver | None":
        """This method with a budget that suits the check of a network's answer. None if it cannot serve as that."""
        return None

    def forward_model(self, experiment: Experiment, task: Task) -> "ForwardModel | None":
        """The readings of an experiment and their sensitivities, for a fit. With None, it differences whole solves."""
        return None

    def unchecked_fields(self, statement: Statement, task: Task) -> Mapping[str, Field] | None:
        """An answer that is likely to meet tol, for the trials of a fit. None if only a checked solve can give one."""
        return None

    def beats_tol_cheaply(self, statement: Statement) -> bool:
        """Whether an answer a hundred times more accurate costs only a few times as much, so that a fit may ask."""
        return False

    def refusal(self, statement: Statement) -> str | None:
        """Why the method cannot take the problem: a special kind that it has not declared, or else its objection."""
        return undeclared(statement.kinds, self.kinds) or self.objection(statement)

    @abstractmethod
    def objection(self, statement: Statement) -> str | None:
        """Why this method cannot take the problem, as a clause, or None if it can."""

    @abstractmethod
    def candidates(self, statement: Statement, task: Task) -> Candidates:
        """Yields ever better candidates, and is sent the error estimate of each (inf if there is none).

        Raises Stalled when it can do no better, and a PdslError when it finds that the problem has no answer.
        """
