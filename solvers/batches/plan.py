"""What a batch can take, and how it refuses. This needs no torch, which ODEs never load."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from pdsl.compiler.discontinuities.breaks import all_switches
from pdsl.compiler.grid.plan import Plan, make_plan
from pdsl.compiler.orders import Unsupported
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.statement import Statement
from pdsl.language.symbols import symbol
from pdsl.solvers.base import OutOfTime, Stalled
from pdsl.solvers.transient.breakdown import Breakdown


def batch_plan(statement: Statement, members: Sequence[Statement], varying: tuple[str, ...]) -> Plan:
    places = [[dict(s.domain), [(dict(r.fixed), r.residual) for r in s.relations]] for s in (statement, *members)]
    moving = [s for s in all_switches(statement) if s.along(statement) and s.level.has(*map(symbol, varying))]
    if moving or statement.placing or any(place != places[0] for place in places):
        raise Unsupported("its runs share one grid, so they cannot move a boundary, a condition or a switch")
    return make_plan(statement, varying)


@contextmanager
def explained() -> Iterator[None]:
    """The setting in which batches run, with their failures as the user's errors."""
    try:
        with np.errstate(all="ignore"):
            yield
    except Unsupported as reason:
        raise ProblemError(f"a batch cannot take this problem: {reason}.") from None
    except (Stalled, Breakdown) as stall:
        raise ConvergenceError(f"The batch reached no checked answer. {stall}") from None
    except OutOfTime:
        raise ConvergenceError(
            "The batch ran out of time. Allow a larger max_seconds, or ask for fewer runs."
        ) from None
