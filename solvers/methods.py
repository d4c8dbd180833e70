"""The methods by name, and the choice among them."""

from difflib import get_close_matches

from pdsl.compiler.discontinuities.breaks import depends_on_a_field, is_jump, switches
from pdsl.language.errors import ProblemError
from pdsl.language.impulse_limits import check_initial_steps
from pdsl.language.statement import TIME, Statement
from pdsl.solvers.base import Solver, Task
from pdsl.solvers.collocation import FiniteDifferences
from pdsl.solvers.evolution import Ednn, EdnnSav
from pdsl.solvers.fem import FiniteElements
from pdsl.solvers.finite_volumes import FiniteVolumes
from pdsl.solvers.fronts import settled_by_trial
from pdsl.solvers.neural import Lagaris, Pinn

METHODS: dict[str, type[Solver]] = {
    method.name: method for method in (FiniteDifferences, FiniteElements, FiniteVolumes, Pinn, Lagaris, Ednn, EdnnSav)
}
# A network takes nearly any problem, but slowly. Finite volumes alone take some, and `fronts.py` may put them first.
_LAST_RESORTS = (Pinn, FiniteVolumes)


def objections(statement: Statement) -> dict[str, str | None]:
    """For each method, why it cannot take the problem, or None if it can."""
    from pdsl.solvers import reformulation  # which comes back here with plain statements

    if reformulation.is_needed(statement):
        return reformulation.objections(statement)
    return {name: method().refusal(statement) for name, method in METHODS.items()}


def choose(statement: Statement, method: str | Solver) -> Solver:
    """The one solver for many solves of a problem, as in a fit or a batch, or an error that says why there is none.

    Where fronts may form, `auto` makes a trial solve to see whether it would turn to finite volumes.
    """
    from pdsl.solvers import reformulation

    solver = first_choice(statement, method)
    # A reformulated problem has no box to try until it is solved, and each of its solves then chooses for itself.
    is_tried = method == "auto" and not reformulation.is_needed(statement)
    return settled_by_trial(statement, solver) if is_tried else solver


def with_default_tol(statement: Statement, method: str | Solver, task: Task) -> Task:
    """The task of a fit or a batch, with the chosen method's own tol if the user has given none."""
    return task if task.is_tol_given else task.for_method(choose(statement, method), statement)


def first_choice(statement: Statement, method: str | Solver) -> Solver:
    """The solver to start with, or an error that says why there is none."""
    from pdsl.solvers import reformulation

    check_initial_steps(statement)  # here and not on reading, so that a saved solution of such a problem opens
    if reformulation.is_needed(statement):
        return reformulation.choose(statement, method)
    if method == "auto":
        for solver in [*_preferred(statement), *(last() for last in _LAST_RESORTS)]:
            if solver.refusal(statement) is None:
                return solver
        raise refusal_by_all(statement)
    solver = as_solver(method)
    if why := solver.refusal(statement):
        raise refusal_by(solver, why, statement)
    return solver


def second_choice(statement: Statement, failed: Solver) -> Solver | None:
    """The method for `auto` to try after one has failed, if there is reason to expect more of another.

    That is so for a steady problem in which the solution sets off a jump, as in a dead zone: the methods approach its
    free boundary in different ways. Other failures are the problem's, and a second try would only delay the message.
    """
    found = [switch for equation in statement.equations for switch in switches(statement, equation.residual)]
    has_free_boundary = any(depends_on_a_field(switch) and is_jump(statement, switch.term) for switch in found)
    if TIME in statement.domain or not has_free_boundary:
        return None
    others = (solver for solver in _preferred(statement) if solver.name != failed.name)
    return next((solver for solver in others if solver.refusal(statement) is None), None)


def refusal_by_all(statement: Statement) -> ProblemError:
    """The error for a problem that no method can take, with each one's objection."""
    reasons = "".join(f"\n    {name}: {why}" for name, why in objections(statement).items())
    return ProblemError(f"no method can take this problem.{reasons}")


def refusal_by(solver: Solver, why: str, statement: Statement) -> ProblemError:
    """The error for a problem that the user's own choice of method cannot take, which names those that can."""
    able = [f"'{name}'" for name, reason in objections(statement).items() if reason is None]
    advice = f"Use method {' or '.join(able)}." if able else "No other method can either."
    return ProblemError(f"{solver.name} cannot take this problem: {why}. {advice}")


def reference_for(statement: Statement) -> Solver | None:
    """The method whose checked answer judges a network's on this problem, if any can take it."""
    references = (solver.as_reference() for solver in _preferred(statement))
    return next((solver for solver in references if solver and solver.refusal(statement) is None), None)


def _preferred(statement: Statement) -> list[Solver]:
    """The methods that state a preference for this problem, the highest first."""
    solvers = [method() for method in METHODS.values() if method.kinds.issuperset(statement.kinds)]
    stated = [(preference, solver) for solver in solvers if (preference := solver.preference(statement)) is not None]
    return [solver for _, solver in sorted(stated, key=lambda pair: -pair[0])]


def as_solver(method: object) -> Solver:
    """The solver itself, or the one of that name with its default options. Raises ProblemError if there is none."""
    if isinstance(method, Solver):
        return method
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]()
    known = ["auto", *METHODS]
    hint = "".join(f" Did you mean '{match}'?" for match in get_close_matches(str(method).lower(), known, 1))
    raise ProblemError(f"unknown method {method!r}.{hint} The methods are {', '.join(known)}.")
