"""Which networks are tried, and in what order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pdsl.compiler.residuals.lowering import Residuals
from pdsl.solvers.base import Candidates, Stalled, Task
from pdsl.solvers.memo import Memo
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.marching import March, Rounding
from pdsl.solvers.neural.methods import Pinn
from pdsl.solvers.neural.refinement import refined
from pdsl.solvers.neural.training import trained

_MANY_COORDINATES = 4


def candidates(formulation: Formulation, options: Pinn, task: Task) -> Candidates:
    """Gaussian units are quickest. Where they stall and windows are no remedy, a dense network starts afresh."""
    if replace(options, reference=True) != type(options)():
        yield from trained(formulation, options, replace(task, memo=task.memo.part("dense", dict)))
        return

    def grown(memo: Memo, impatient: bool = False) -> Candidates:
        return refined(March(formulation, task, impatient=impatient), formulation, replace(task, memo=memo))

    def dense(memo: Memo) -> Candidates:
        return trained(formulation, options, replace(task, memo=memo))

    # A linear fit has no local minima, so another start would find nothing new.
    restart = not formulation.along and not Residuals(formulation.statement, formulation.scales).linear
    stages: list[Callable[[Memo], Candidates]] = [grown, dense] if restart else [grown]
    if len(formulation.statement.domain) >= _MANY_COORDINATES:
        # In many dimensions a dense network can find directions that spare it thousands of units.
        stages = [partial(grown, impatient=True), dense, grown]
    stalls = []
    for number in range(task.memo.saved.get("number", 0), len(stages)):
        try:
            yield from stages[number](task.memo.part("stage", partial(dict, number=number)))
        except Rounding:
            raise
        except Stalled as stall:
            stalls.append(stall)
    raise stalls[0]
