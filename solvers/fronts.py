"""When `auto` leaves the method that it prefers for finite volumes.

It does so at once if a jump of the data travels. Otherwise the preferred method goes first, and is watched: after so
many steps, or when it fails, a few coarse passes of finite volumes show whether the solution has a front. The decision
depends on counts of steps, and never on the clock.

A front is a jump or a kink of the solution that moves with it. A jet variable is a field or one of its derivatives.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from sympy import Expr

from pdsl import defaults
from pdsl.compiler.discontinuities.breaks import all_switches, depends_on_a_field, is_jump, switches
from pdsl.compiler.orders import Unsupported
from pdsl.language.errors import ConvergenceError, PdslError, ProblemError
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import jet_variables, partial
from pdsl.results.solution import Solution
from pdsl.solvers.base import OutOfTime, Progress, Solver, Task, Watcher
from pdsl.solvers.driver import drive
from pdsl.solvers.finite_volumes import FiniteVolumes
from pdsl.solvers.memo import Memo

if TYPE_CHECKING:
    from pdsl.solvers.finite_volumes.detection import Roughness


# Steps of the preferred method, along one axis and along more. A smooth problem seldom takes the first number.
_STEPS_TO_A_JUMP = (120, 60)
_STEPS_TO_A_KINK = (250, 120)
_STEPS_TO_A_STEEP_PROFILE = (1500, 600)  # that looks like a kink, although nothing in the statement makes one
_STEPS_TO_A_LAYER = (10_000, 2000)  # that is too thin for it, although diffusion keeps the solution smooth
_VANISHING = 1e-8  # of a coefficient's largest value
_TIGHTEST_TOL = (1e-5, 1e-3)  # beyond it, finite volumes are no quicker way past a kink


class FrontFound(Exception):
    """The preferred method has met a front, and is to give way."""


class FrontWatch:
    """What is known of one problem's fronts. Nothing is worked out until it is needed."""

    def __init__(self, statement: Statement, task: Task) -> None:
        self.statement = statement
        self.task = replace(task, memo=Memo())
        self.solver = FiniteVolumes()
        self._steps = 0
        self._is_wide = len(statement.space) > 1
        self._is_marched = (
            TIME in statement.domain and bool(statement.space) and statement.is_box and not statement.kinds
        )

    @cached_property
    def _orders(self) -> tuple[int, int]:
        """The highest order of a derivative in the equations: in time, and in space."""
        jets = [jet for equation in self.statement.equations for jet in jet_variables(equation.residual)]
        in_time = max((jet.order(TIME) for jet in jets), default=0)
        return in_time, max((len(jet.derivative) - jet.order(TIME) for jet in jets), default=0)

    @property
    def is_of_first_order(self) -> bool:
        return self._is_marched and self._orders == (1, 1)

    @cached_property
    def may_form_fronts(self) -> bool:
        """Whether a leading coefficient depends on the solution, or waves carry data that are not smooth."""
        from pdsl.compiler.conservation.initial import agrees_at_corners

        statement = self.statement
        if not self._is_marched or not 0 < self._orders[1] <= 2:
            return False
        is_quasilinear = bool(self._leading_coefficients)
        if is_quasilinear or self._orders[0] < self._orders[1]:
            return is_quasilinear
        return bool(all_switches(statement)) or not agrees_at_corners(statement)

    @cached_property
    def has_cause(self) -> bool:
        """Whether the statement holds something that sets off a kink. To coarse grids any steep profile is one.

        Waves carry any switch of the data along. Diffusion smooths those, unless they jump, or it switches or vanishes
        with the solution.
        """
        switching = all_switches(self.statement)
        if self._orders[0] >= self._orders[1]:
            return bool(switching) or self._data_jump() or (self.is_of_first_order and self._starts_degenerate())
        return any(map(depends_on_a_field, switching)) or self._data_jump() or self._starts_degenerate()

    def _starts_degenerate(self) -> bool:
        """Whether a capacity, a diffusivity or a wave speed all but vanishes somewhere in the initial state."""
        from pdsl.compiler.conservation.form import conservation_form
        from pdsl.compiler.conservation.initial import evaluated, sample_points

        statement = self.statement
        if self.refusal:
            return False
        known = conservation_form(statement).initial.known(sample_points(statement, statement.space))
        given = [own for own in self._leading_coefficients if all(jet.symbol in known for jet in jet_variables(own))]
        sizes = (np.abs(values) for values in evaluated(statement, given, known)) if given else ()
        return len(given) < len(self._leading_coefficients) or any(own.min() <= _VANISHING * own.max() for own in sizes)

    @cached_property
    def _leading_coefficients(self) -> list[Expr]:
        """Those factors of the rates, and of the highest derivatives in space, that depend on the solution."""
        factors = (
            partial(equation.residual, jet.symbol)
            for equation in self.statement.equations
            for jet in jet_variables(equation.residual)
            if jet.order(TIME) or len(jet.derivative) >= self._orders[1]
        )
        return [factor for factor in factors if jet_variables(factor)]

    @cached_property
    def refusal(self) -> str | None:
        return self.solver.refusal(self.statement)

    @cached_property
    def roughness(self) -> "Roughness":
        """What coarse passes show of the solution. It counts as smooth if finite volumes cannot take the problem."""
        from pdsl.solvers.finite_volumes.detection import Roughness, roughness

        if not self._is_marched or self.refusal:
            return Roughness.SMOOTH
        try:
            with np.errstate(all="ignore"):
                return roughness(self.solver.discretise(self.statement, self.task.tol), self.task)
        except OutOfTime:  # which the method that runs next finds, and explains
            return Roughness.SMOOTH

    @property
    def has_jump(self) -> bool:
        return self.roughness.name == "JUMP"

    @property
    def may_have_failed_at_a_front(self) -> bool:
        """Whether finite volumes are worth a try once the preferred method has failed."""
        if not self.may_form_fronts:
            return self.has_jump
        return not self.refusal and (self.has_cause or bool(self.roughness))

    def starts_with_a_jump(self) -> bool:
        """Whether a jump of the data travels. Raises ProblemError if the equations do not say how."""
        if not self.is_of_first_order or not self._data_jump():
            return False
        if reason := self.unconserved():
            raise ProblemError(f"its data jump, but {reason}.")
        return self.has_jump

    def _data_jump(self) -> bool:
        """Whether the data of a field that is carried may jump, or a side's differ from the initial state."""
        from pdsl.compiler.conservation.initial import agrees_at_corners

        statement = self.statement
        jets = [jet for equation in statement.equations for jet in jet_variables(equation.residual)]
        carried = {jet.field for jet in jets if set(jet.derivative) - {TIME}}

        def data_of(condition: Relation) -> Expr:
            """The edge of a condition's `where` can be a jump only if another piece lies beyond it."""
            pieces = [own for own in statement.conditions if own.fixed == condition.fixed]
            return condition.residual + (condition.where if len(pieces) > 1 else 0)

        return not agrees_at_corners(statement) or any(
            is_jump(statement, switch.term)
            for condition in statement.conditions
            if carried & {jet.field for jet in jet_variables(condition.residual)}
            for switch in switches(statement, data_of(condition), condition)
        )

    def unconserved(self) -> str | None:
        """Why a system of first order does not say how fast a shock travels, if that is so."""
        from pdsl.compiler.conservation.form import conservation_form
        from pdsl.compiler.conservation.laws import NotConservative

        try:
            if self.is_of_first_order:
                conservation_form(self.statement)
        except Unsupported as reason:
            return str(reason) if isinstance(reason, NotConservative) else None
        return None

    def is_needed_at_once(self, preferred: Solver) -> bool:
        """Whether finite volumes should go first. They do before a network if the solution has any front."""
        if isinstance(preferred, FiniteVolumes):
            return True
        return self.starts_with_a_jump() or (preferred.checked_by_reference and bool(self.roughness))

    @property
    def has_seen_enough(self) -> bool:
        """Whether the preferred method has taken the steps after which it would have given way at a kink."""
        return self._steps > _STEPS_TO_A_KINK[self._is_wide]

    def count_step(self, step: Progress) -> None:
        """Counts a step of the preferred method. Raises FrontFound if it is to give way."""
        self._steps += 1
        wide = self._is_wide
        if self._steps == _STEPS_TO_A_JUMP[wide] and self.is_of_first_order and self.may_form_fronts and self.has_jump:
            raise FrontFound
        if self.task.is_tol_given and self.task.tol < _TIGHTEST_TOL[wide]:
            return
        if self._steps == _STEPS_TO_A_KINK[wide] and self.may_form_fronts and self.has_cause and self.roughness:
            raise FrontFound
        if self._steps == _STEPS_TO_A_STEEP_PROFILE[wide] and self.may_form_fronts and self.roughness:
            raise FrontFound
        if self._steps == _STEPS_TO_A_LAYER[wide] and self.has_jump:
            raise FrontFound


def solve_past_fronts(
    watch: FrontWatch, preferred: Solver, run: Callable[[Solver, Watcher], Solution], progress: Watcher
) -> Solution:
    """The preferred method's solution, or that of finite volumes if it meets a front. `run` makes a checked solve."""

    def watcher(step: Progress) -> None:
        watch.count_step(step)
        if progress:
            progress(step)

    def has_time() -> bool:
        return time.monotonic() < watch.task.deadline

    if watch.is_needed_at_once(preferred):
        return run(watch.solver, progress)
    failure = None
    try:
        return run(preferred, watcher)
    except FrontFound:
        pass
    except ConvergenceError as error:
        if reason := watch.unconserved():
            raise type(error)(f"{error} If a shock forms: {reason}.", error.solution) from None
        if not has_time() or not watch.may_have_failed_at_a_front:
            raise
        failure = error
    try:
        return run(watch.solver, progress)
    except ConvergenceError:
        if not has_time() or (watch.has_jump and watch.may_form_fronts):
            raise
    if failure:
        raise failure
    return run(preferred, progress)  # a kink or a thin layer may yet yield to it


@lru_cache(maxsize=8)
def settled_by_trial(statement: Statement, preferred: Solver) -> Solver:
    """The method that `auto` would end with. The preferred one is tried only where fronts may form."""
    task = Task(float(defaults.TOL), is_tol_given=False)
    watch = FrontWatch(statement, task)
    if watch.is_needed_at_once(preferred):
        return watch.solver
    if watch.may_form_fronts and not preferred.checked_by_reference and not watch.refusal:

        def watcher(step: Progress) -> None:
            watch.count_step(step)
            if watch.has_seen_enough:
                raise OutOfTime

        with suppress(PdslError, FrontFound):
            drive(statement, preferred, None, task, progress=watcher)
            return preferred
        # With no cause for a kink, a steep profile is left to the preferred method unless that has failed.
        if watch.roughness and (watch.has_cause or watch.has_jump or not watch.has_seen_enough):
            return watch.solver
    return preferred
