"""The domain must exist, and a family's coordinates may only label its solutions.

The coordinates of a `family` only index independent solutions. The box is the product of the coordinates' intervals.
A region cuts the domain out of it, by a level-set function that is positive inside. Its `margin` is how much that
function changes over `NEARNESS` of the domain's size. `search` uses interval arithmetic to find an `example` of a
point where all given expressions are positive, or to prove that the set of them `is_empty`.
"""

from pdsl.language.enclosures import search
from pdsl.language.errors import ProblemError
from pdsl.language.nearness import Nearness
from pdsl.language.printing import place_text
from pdsl.language.probing import box_points, inside
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import jet_variables

_SLACK = 1e6  # times `NEARNESS`: a point of a curved edge that is typed to three digits may miss it by so much
_SAMPLES = 16  # points that are tried before enclosures search for one


def check_geometry(statement: Statement) -> None:
    """Raises ProblemError for a negative radius, an empty region, a point outside the shape, or a misused family."""
    if statement.system != "cartesian" and statement.domain["r"][0] < 0:
        raise ProblemError(f"in {statement.system} coordinates r is a distance, so its interval cannot start below 0.")
    levels = list(statement.regions.values())
    if levels and not inside(statement, box_points(statement, {}, _SAMPLES)) and search(statement, levels, {}).is_empty:
        raise ProblemError(
            f"'region' ({', '.join(statement.regions)}) leaves nothing of the box. "
            "The domain is where all its inequalities hold: check their directions, or shrink the box."
        )
    for condition in statement.conditions:
        _check_point_is_inside(statement, condition)
    for relation in statement.relations if statement.family else ():
        touched = {name for jet in jet_variables(relation.residual) for name in (*jet.derivative, *dict(jet.at))}
        for name in statement.family:
            if name in touched or name in relation.fixed:
                raise ProblemError(
                    f"{name} only indexes a family of solutions, so a field cannot be differentiated, integrated "
                    f"or fixed in {name}. If that is meant, take {name} out of 'family'.",
                    relation.origin,
                )


def _check_point_is_inside(statement: Statement, condition: Relation) -> None:
    """A condition at one point of the box must not lie in a hole, or beside the mesh."""
    if not statement.space or not set(statement.space) <= condition.fixed.keys():
        return
    point = {**statement.parameters, **{name: condition.fixed[name] for name in statement.space}}
    if statement.mesh is not None:
        is_outside = not inside(statement, [point])
    else:
        margin = Nearness(statement.domain, statement.space).margin
        depths = [-level - _SLACK * margin(level) for level in statement.regions.values()]
        is_outside = any(search(statement, [depth], point).example for depth in depths)
    if is_outside:
        place = place_text({name: point[name] for name in statement.space})
        raise ProblemError(f"{place} is outside the shape, so this condition holds nowhere.", condition.origin)
