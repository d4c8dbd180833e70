"""Which networks are tried, and in what order.

A grown network is a layer of Gaussian units that are added as needed, and a dense one is a perceptron with all its
weights trained. A candidate is an answer offered to the driver, and a stall is the error that ends a strategy. Windows
are stretches of time that are fitted in turn. The `memo` keeps what a checkpoint needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pdsl.compiler.residuals.integral_fields import with_integral_fields
from pdsl.compiler.residuals.kinks import with_flux_fields
from pdsl.language.statement import Statement
from pdsl.solvers.base import Candidates, OutOfTime, Stalled, Task
from pdsl.solvers.memo import Memo
from pdsl.solvers.neural.dense import DenseMarch
from pdsl.solvers.neural.formulation import Formulation, turned_down
from pdsl.solvers.neural.lattice import LatticeMarch, UncrowdedMarch, has_lattice
from pdsl.solvers.neural.marching import WindowMarch
from pdsl.solvers.neural.methods import Pinn
from pdsl.solvers.neural.refinement import refined
from pdsl.solvers.neural.stalls import FinalStall, TooRough, WrongLayout
from pdsl.solvers.neural.training import trained

_MANY_COORDINATES = 4  # from here, a dense network can find directions that spare it thousands of units
_RAMP = (0.004, 0.016, 0.06, 0.15, 0.3, 0.5, 0.75)  # shares of the data: geometric while they are weak, and then even


def candidates(
    statement: Statement, formulate: Callable[[Statement], Formulation], options: Pinn, task: Task
) -> Candidates:
    """Yields the candidates of one strategy after another, and raises the first one's stall if none succeeds.

    Options ask for a dense network, and a recipe for its training too. Otherwise Gaussian units are quickest. Where
    they may have had a poor start, and windows are no remedy for that, continuation and a dense network follow.
    On a ring, the units move onto a lattice once they crowd a window, and off it again if that does not serve.
    """
    if options.is_recipe:
        yield from trained(formulate(statement), options, replace(task, memo=task.memo.part("dense", dict)))
        return
    # The outputs of a user's module may be the stated fields, so those get no others beside them.
    mixed = with_integral_fields(with_flux_fields(statement)) if options.network is None else statement
    formulation = replace(formulate(mixed), helpers=frozenset(mixed.fields.keys() - statement.fields.keys()))

    def grown(memo: Memo, impatient: bool = False, shares: Sequence[float] = ()) -> Candidates:
        """The candidates of a grown network, after continuation through these `shares` of the data.

        An `impatient` one gives up if it becomes costly before it is roughly right.
        """
        ramp = [(share, formulate(turned_down(mixed, share)).statement) for share in shares]
        return refined(WindowMarch(formulation, task, None, impatient, ramp), formulation, replace(task, memo=memo))

    def dense(memo: Memo) -> Candidates:
        return refined(DenseMarch(formulation, options, task), formulation, replace(task, memo=memo))

    def marched(kind: type[WindowMarch], memo: Memo) -> Candidates:
        return refined(kind(formulation, task), formulation, replace(task, memo=memo))

    stages: list[Callable[[Memo], Candidates]]
    is_wide = len(formulation.statement.domain) >= _MANY_COORDINATES
    if options.has_options:
        stages = [dense]
    elif is_wide:
        stages = [partial(grown, impatient=True), dense, grown]
    elif has_lattice(formulation):
        stages = [partial(marched, UncrowdedMarch), partial(marched, LatticeMarch), grown]
    elif formulation.along or formulation.linear:  # a linear fit has no local minima for another start to avoid
        stages = [grown]
    elif statement.guess:  # it may ask for another branch than the one that weak data lead to
        stages = [grown, dense]
    else:
        stages = [grown, partial(grown, shares=_RAMP), dense]
    stalls: list[Stalled] = []
    for number in range(task.memo.saved.get("number", 0), len(stages)):
        try:
            yield from stages[number](task.memo.part("stage", partial(dict, number=number)))
        except WrongLayout:
            continue
        except Stalled as stall:
            if isinstance(stall, FinalStall) or ((isinstance(stall, TooRough) or formulation.along) and not is_wide):
                raise
            stalls.append(stall)
        except OutOfTime:
            if is_wide or not stalls:  # it was still the best hope
                raise
            raise Stalled(f"{stalls[0]} The time ran out while it tried another start.") from None
    raise stalls[0]
