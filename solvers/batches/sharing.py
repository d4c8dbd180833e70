"""Whether the runs of a batch can share a mesh, which bounds hold them all, and how a batch refuses.

A run is the solution for one set of parameter values. A switch is a jump or a kink in the equations, and a level is an
expression whose sign decides a switch or a region. `statement.placing` names the unknowns that move a bound or the
place of a condition.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, product

import numpy as np
import sympy

from pdsl.compiler.discontinuities.breaks import all_switches
from pdsl.compiler.orders import Unsupported
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.scope import Scope
from pdsl.language.source import normalise
from pdsl.language.statement import Frozen, Statement
from pdsl.language.symbols import SpaceIntegral, symbol
from pdsl.numerics.bisection import watched_by
from pdsl.solvers.base import OutOfTime, Solver, Stalled, Task
from pdsl.solvers.batches.parameters import source_with
from pdsl.solvers.classical import ClassicalSolver
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.transient.breakdown import Breakdown

_MOST_CORNERS = 256  # of the box of ranges: all of them for up to eight unknowns that move something


def moves_the_mesh(statement: Statement, varying: Collection[str], extremes: Sequence[Statement] = ()) -> bool:
    """Whether the varying values move a boundary, a condition, or a switch that a mesh or the steps must follow.

    Bounds and places are numbers in a statement. So for parameters the `extremes`, which have been built with other
    values, are compared with it, and for unknowns it says itself which have been used so.
    """

    def places(own: Statement) -> object:
        return dict(own.domain), [(dict(relation.fixed), relation.residual) for relation in own.relations]

    if set(statement.placing) & set(varying) or any(places(other) != places(statement) for other in extremes):
        return True
    integrals = sympy.Tuple(*(relation.residual for relation in statement.relations)).atoms(SpaceIntegral)
    levels = [*statement.regions.values(), *(term.where for term in integrals)]
    for relation in statement.relations:
        levels += [relation.where, statement.parts.get(relation.surface or "", sympy.S.Zero)]
    for switch in all_switches(statement):
        if switch.along(statement) or switch.depends_on <= set(statement.space):
            levels.append(switch.level)
    return bool(sympy.Tuple(*levels).has(*map(symbol, varying)))


def widest(statements: Sequence[Statement]) -> Statement:
    """The first statement, with bounds that hold those of all."""
    first = statements[0]
    bounds = {name: np.array([other.domain[name] for other in statements]) for name in first.domain}
    return replace(first, domain=Frozen({name: (float(own.min()), float(own.max())) for name, own in bounds.items()}))


def over_all_ranges(statement: Statement) -> Statement:
    """The statement with bounds that hold every run. Unknowns that move them are tried at their ranges' ends."""
    if not statement.placing:
        return statement
    ends = [(statement.unknowns[name].lower, statement.unknowns[name].upper) for name in statement.placing]
    corners = (dict(zip(statement.placing, corner)) for corner in product(*ends))
    scopes = [Scope(normalise(source_with(statement.source, corner))) for corner in islice(corners, _MOST_CORNERS)]
    bounded = statement.source.get("domain", ())
    moved = [{**statement.domain, **{name: scope.interval(name) for name in bounded}} for scope in scopes]
    return widest([statement, *(replace(statement, domain=domain) for domain in moved)])


def shared_discretisation(
    statement: Statement, varying: Collection[str], solver: Solver, tol: float
) -> Discretisation | None:
    """A first mesh for runs that do not move it. None if the method has no mesh, or takes steps of its own.

    None too for events and delays, since each run's steps must end at times of its own.
    """
    if not isinstance(solver, ClassicalSolver) or solver.pass_solver() or statement.events or statement.delays:
        return None
    try:
        return solver.discretise(statement, tol, tuple(varying))
    except Unsupported:  # for some values, that is. A run that has them will be refused by its own solve.
        return None


@contextmanager
def explained(task: Task) -> Iterator[None]:
    """A context for a batch, which enforces the deadline and turns internal failures into the user's errors."""
    try:
        with np.errstate(all="ignore"), watched_by(task.check_deadline):
            yield
    except Unsupported as reason:
        raise ProblemError(f"a batch cannot take this problem: {reason}.") from None
    except (Stalled, Breakdown) as stall:
        raise ConvergenceError(f"The batch reached no checked answer. {stall}") from None
    except OutOfTime:
        raise ConvergenceError(
            "The batch ran out of time. Allow a larger max_seconds, or ask for fewer runs."
        ) from None
