"""What can be proved wrong with a statement before it is solved."""

from pdsl.language.checks.contradictions import check_contradictions
from pdsl.language.checks.counts import check_counts
from pdsl.language.checks.direction import check_direction
from pdsl.language.checks.eigenproblems import check_eigenproblem
from pdsl.language.checks.finite import check_finite
from pdsl.language.checks.geometry import check_geometry
from pdsl.language.checks.missing import check_missing
from pdsl.language.checks.null_space import check_levels, check_rigid_motions
from pdsl.language.checks.periodic import check_periodic_faces
from pdsl.language.statement import Statement


def check(statement: Statement) -> None:
    """Raises ProblemError for the first fault. Faulty lines come before missing ones."""
    check_geometry(statement)
    check_finite(statement)
    check_periodic_faces(statement)
    check_eigenproblem(statement)
    check_contradictions(statement)
    check_direction(statement)
    check_counts(statement)
    check_missing(statement)
    if statement.eigenvalue is None:  # in an eigenproblem, what is left open is a mode
        check_rigid_motions(statement)
        check_levels(statement)
