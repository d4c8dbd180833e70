"""The domain must exist, and a family's coordinates may only label its solutions."""

from pdsl.language.enclosures import search
from pdsl.language.errors import ProblemError
from pdsl.language.probing import box_points, inside
from pdsl.language.statement import Statement
from pdsl.language.symbols import jet_variables

_SAMPLES = 16  # points that are tried before enclosures search for one


def check_geometry(statement: Statement) -> None:
    """Raises ProblemError for a negative radius, an empty region, or a family's coordinate that is misused."""
    if statement.system != "cartesian" and statement.domain["r"][0] < 0:
        raise ProblemError(f"in {statement.system} coordinates r is a distance, so its interval cannot start below 0.")
    levels = list(statement.regions.values())
    if levels and not inside(statement, box_points(statement, {}, _SAMPLES)) and search(statement, levels, {}).is_empty:
        raise ProblemError(
            f"'region' ({', '.join(statement.regions)}) leaves nothing of the box. "
            "The domain is where all its inequalities hold: check their directions, or shrink the box."
        )
    for relation in statement.relations if statement.family else ():
        touched = {name for jet in jet_variables(relation.residual) for name in (*jet.derivative, *dict(jet.at))}
        for name in statement.family:
            if name in touched or name in relation.fixed:
                raise ProblemError(
                    f"{name} only indexes a family of solutions, so a field cannot be differentiated, integrated "
                    f"or fixed in {name}. If that is meant, take {name} out of 'family'.",
                    relation.origin,
                )
