"""Solves a problem on the box that its domain is mapped to, and returns the answer in the user's coordinates.

An interval that starts as a point is solved as if it started with a short length, the gap. That changes the answer by
no more than the gap's share of the interval's greatest length, which counts toward the error.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from pdsl.compiler.mapped_field import bound_positions, in_user_coordinates, with_swept_domain
from pdsl.fields.base import Field
from pdsl.language.coordinate_maps import CoordinateMap
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import jet_variables
from pdsl.results.solution import Solution
from pdsl.solvers.eigen.solutions import eigenvalue_of, statement_at
from pdsl.solvers.open_ends.dominant_balance import farthest_change

# Takes a map and a tol, and returns checked solutions of the map's `boxed` statement: one, or one for each mode.
BoxSolver = Callable[[CoordinateMap, float], list[Solution]]

_GAP_SHARE = 0.3  # of tol, which the gap may take
_OVERESTIMATE = 10  # the factor by which a bound that is to be found may fall short of the length of diffusion


def solve_on_box(statement: Statement, stretches: Mapping[str, float], solver: BoxSolver, tol: float) -> list[Solution]:
    """Solutions within tol, whose fields take the user's coordinates. An infinite interval stays as it is cut."""
    mapping = CoordinateMap(statement, stretches)
    for name, bounds in statement.moving.items():
        if not any(map(jet_variables, bounds)):
            _greatest_length(mapping, {}, name)
    if not mapping.starting_as_points:
        return _mapped_back(mapping, solver, tol)
    length = min(_likely_length(mapping, name) for name in mapping.starting_as_points)
    while True:
        mapping = replace(mapping, gap=_GAP_SHARE * tol * length)
        (solution,) = _mapped_back(mapping, solver, (1 - _GAP_SHARE) * tol)
        found = min(solution.statement.length(name) for name in mapping.starting_as_points)
        if found >= length:
            return [_with_margin(solution, mapping.gap / found, tol)]
        first = mapping.starting_as_points[0]
        has_opened = found > mapping.gap * _OVERESTIMATE
        if not has_opened and length < tol * _likely_length(mapping, first):
            raise ConvergenceError(f"the interval of {first} starts as a point, and never opens.")
        length = max(found, mapping.gap) / 2


def _with_margin(solution: Solution, margin: float, tol: float) -> Solution:
    """The solution with a relative error added to that of each field, and so to that of each reading."""
    report = solution.report
    errors = {name: error + margin for name, error in report.errors.items()}
    return replace(solution, report=replace(report, tol=tol, errors=errors, margin=report.margin + margin))


def _likely_length(mapping: CoordinateMap, name: str) -> float:
    """A length that an interval which starts as a point is likely to pass."""
    if not any(map(jet_variables, mapping.stated.moving[name])):
        return _greatest_length(mapping, {}, name)
    return (farthest_change(mapping.stated, name, 0.0, 1) or 1.0) / _OVERESTIMATE


def _greatest_length(mapping: CoordinateMap, solved: Mapping[str, Field], name: str) -> float:
    """That of an interval whose bounds move. Raises ProblemError if they ever meet after the start."""
    times, lower, upper = bound_positions(mapping, solved, name)
    lengths = upper - lower
    is_closed = ~(lengths > (-mapping.gap if solved else 0.0))
    is_closed[0] &= name not in mapping.starting_as_points
    if is_closed.any():
        when = f" near {TIME} = {times[is_closed.argmax()]:.4g}. End {TIME} before that" if len(times) > 1 else ""
        raise ProblemError(f"the bounds of {name} meet, or have no value{when}.")
    return float(lengths.max())


def _mapped_back(mapping: CoordinateMap, solver: BoxSolver, tol: float) -> list[Solution]:
    """The solver's answers, or its failure, in the user's coordinates."""
    try:
        solutions = solver(mapping, tol)
    except ConvergenceError as error:
        attempt = error.solution and _in_user_terms(mapping, error.solution)
        raise type(error)(f"{error}{_on_the_map(mapping)}", attempt) from None
    except KeyboardInterrupt as interrupt:
        interrupt.solution = None  # type: ignore[attr-defined]  # an attempt on the box is none at the problem
        raise
    for name in mapping.stated.moving:
        _greatest_length(mapping, solutions[0].fields, name)
    return [_in_user_terms(mapping, solution) for solution in solutions]


def _in_user_terms(mapping: CoordinateMap, solution: Solution) -> Solution:
    """A solution on the box, as one of the stated problem. It keeps no work, since that could not be resumed."""
    if mapping.stated.eigenvalue:  # each mode has a statement of its own
        mapping = replace(mapping, stated=statement_at(mapping.stated, eigenvalue_of(solution.statement)))
    statement = with_swept_domain(mapping, solution.fields)
    cuts = {name: statement.domain[name] for name in statement.infinite}
    kept = {"cuts": cuts, "stretches": dict(mapping.stretches), "gap": mapping.gap}
    return Solution(
        statement,
        in_user_coordinates(mapping, solution.fields),
        solution.companion and in_user_coordinates(mapping, solution.companion),
        replace(solution.report, open_ends=kept),
    )


def _on_the_map(mapping: CoordinateMap) -> str:
    """Sentences, after a space, on how to read the places in a solver's message."""
    sentences = [
        f" Places along {name} are shares of its interval, and a bound that meets the other ends the solution."
        for name in mapping.stated.moving
    ]
    for name, scale in mapping.stretches.items():
        sentences.append(f" Places along {name} are values of asinh(({name} - {mapping.centre(name):g})/{scale:.3g}).")
    return "".join(sentences).replace(" - 0)", ")")
