"""Which networks are tried, and in what order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pdsl.compiler.residuals.kinks import with_flux_fields
from pdsl.language.statement import Statement
from pdsl.solvers.base import Candidates, Stalled, Task
from pdsl.solvers.memo import Memo
from pdsl.solvers.neural.formulation import Formulation, turned_down
from pdsl.solvers.neural.marching import RoundingLimit, UnresolvedPeak, WindowMarch
from pdsl.solvers.neural.methods import Pinn
from pdsl.solvers.neural.refinement import refined
from pdsl.solvers.neural.stability import UnstableState
from pdsl.solvers.neural.training import trained

_MANY_COORDINATES = 4
_RAMP = (0.004, 0.016, 0.06, 0.15, 0.3, 0.5, 0.75)


def candidates(
    statement: Statement, formulate: Callable[[Statement], Formulation], options: Pinn, task: Task
) -> Candidates:
    """Gaussian units are quickest. Where windows are no remedy for a stall, continuation and a dense net follow."""
    if replace(options, reference=True) != type(options)():
        yield from trained(formulate(statement), options, replace(task, memo=task.memo.part("dense", dict)))
        return
    mixed = with_flux_fields(statement)
    formulation = replace(formulate(mixed), helpers=frozenset(mixed.fields.keys() - statement.fields.keys()))

    def grown(memo: Memo, impatient: bool = False, shares: Sequence[float] = ()) -> Candidates:
        ramp = [(share, formulate(turned_down(mixed, share)).statement) for share in shares]
        return refined(WindowMarch(formulation, task, None, impatient, ramp), formulation, replace(task, memo=memo))

    def dense(memo: Memo) -> Candidates:
        return trained(formulation, options, replace(task, memo=memo))

    # A linear fit has no local minima, so another start would find nothing new.
    restart = not formulation.along and not formulation.linear
    stages: list[Callable[[Memo], Candidates]] = [grown, dense] if restart else [grown]
    if restart and not statement.guess:  # a guess may ask for another branch than the one that weak data lead to
        stages.insert(1, partial(grown, shares=_RAMP))
    if len(formulation.statement.domain) >= _MANY_COORDINATES:
        # In many dimensions a dense network can find directions that spare it thousands of units.
        stages = [partial(grown, impatient=True), dense, grown]
    stalls = []
    for number in range(task.memo.saved.get("number", 0), len(stages)):
        try:
            yield from stages[number](task.memo.part("stage", partial(dict, number=number)))
        except (RoundingLimit, UnstableState, UnresolvedPeak):
            raise
        except Stalled as stall:
            stalls.append(stall)
    raise stalls[0]
