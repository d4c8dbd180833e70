"""Words the error for a missing condition, with a line that would supply it.

A gap is a point of the boundary with too few conditions. A jet variable is the symbol for a field or one of its
derivatives, such as u or u_xx. A `CoupledFields` is a group of fields that share their coordinates, with their
equations. A `ConditionCount` tells how many conditions they need along one coordinate, and its `orders` are each
field's highest derivative along it. A condition's `where` is 1 on the part of its face or surface on which it holds.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pdsl.language.checks.counts import whole_file
from pdsl.language.checks.needs import ConditionCount, CoupledFields
from pdsl.language.errors import ProblemError
from pdsl.language.numeric import Point
from pdsl.language.printing import mesh_note, number_text, place_text, to_text
from pdsl.language.statement import BOUNDARY, TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables
from pdsl.language.ties import tied


@dataclass(frozen=True)
class Gap:
    """A point of a face or a surface at which too few conditions hold."""

    fields: list[str]  # a field's name for each condition that is needed
    fixed: Mapping[str, float]
    surface: str | None
    serving: list[Relation]  # the conditions of that place
    held: list[Relation]  # those of them that hold at the point
    point: Point


def missing_condition(system: CoupledFields, needs: ConditionCount, coordinate: str, gap: Gap) -> ProblemError:
    """The error for a gap that was found along a coordinate.

    It suggests a traction if the field has a stress tensor, a zero slope where a flow may leave, and otherwise a zero
    value of the likeliest derivative.
    """
    statement = system.statement
    field, order = _likeliest(needs, coordinate, gap)
    whole = statement.whole_field(field)
    if gap.surface:
        message = f"a condition on {whole} is missing on {gap.surface}"
    else:
        quantity = to_text(JetVariable(whole, (coordinate,) * order).symbol)
        message = f"a condition on {quantity} is missing at {place_text(gap.fixed, statement)}"
    narrowed = [condition for condition in gap.serving if condition not in gap.held and condition.where != 1]
    is_part_of_place = bool(narrowed) or gap.surface == BOUNDARY
    if is_part_of_place:
        rest = {name: gap.point[name] for name in statement.fields[field] if name not in gap.fixed}
        message += f", near {place_text(rest)}"
    if narrowed:
        lines = " and ".join(dict.fromkeys(condition.origin.cite() for condition in narrowed))
        message += f", which 'where' leaves out in {lines}"

    def line(derivatives: int) -> str:
        """Returns the text of a homogeneous condition at the gap, on the field's derivative of this order."""
        clause = " where ..." if is_part_of_place else ""
        if gap.surface:
            return f"{f'dn({whole})' if derivatives else whole} = 0 on {gap.surface}{clause}"
        jet = JetVariable(whole, (coordinate,) * derivatives)
        return f"{to_text(jet.symbol, statement, gap.fixed)} = 0{clause}"

    stress = _stress_of(system, field) if coordinate in statement.space else None
    if any(tied(statement, condition, coordinate) for condition in gap.serving):
        advice = f"If the fields repeat along {coordinate}, add 'periodic: {coordinate}'. Otherwise add: {line(order)}"
    elif stress:
        traction = f"dot({stress}, normal)"
        place = gap.surface or _face_text(statement, gap.fixed)
        place += " where ..." if gap.surface and is_part_of_place else ""
        advice = "Each direction needs its value or its traction. "
        if gap.held:
            advice += f"For no traction along the surface, add a line such as: cross(normal, {traction}) = 0 on {place}"
        else:
            advice += f"On a free surface or at an outlet, add a line such as: {traction} = 0 on {place}"
    elif not order and needs.may_flow_out(field, {**gap.point, **gap.fixed}, bool(gap.surface)):
        advice = f"At a wall or an inlet, give its value. At an outlet, add a line such as: {line(1)}"
    else:
        advice = f"Add a line such as: {line(order)}"
        is_bare = not any(set(condition.fixed) - {TIME} for condition in statement.conditions)
        if all(statement.infinite.get(coordinate, [False])) and is_bare and not order:
            advice += f". For all sides at once, write: {whole} = 0 on boundary"
    return ProblemError(f"{message}. {advice}{mesh_note(statement)}", whole_file(statement))


def _likeliest(needs: ConditionCount, coordinate: str, gap: Gap) -> tuple[str, int]:
    """The field, and the order of its derivative, on which the conditions at the gap say least."""
    here = [c for c in gap.held if all(c.fixed.get(name, at) == at for name, at in gap.fixed.items())]
    taken = [jet for condition in here for jet in jet_variables(condition.residual)]

    def precedence(candidate: tuple[str, int]) -> tuple[bool, bool, int]:
        """Ranks a field and an order: those not yet given come first, and then the lowest order."""
        field, order = candidate
        own = [jet for jet in taken if jet.field == field]
        is_given = any(jet.order(coordinate) == order for jet in own)
        return is_given, len(own) > order, order

    return min(((field, order) for field in gap.fields for order in range(needs.orders[field])), key=precedence)


def _stress_of(system: CoupledFields, field: str) -> str | None:
    """The defined tensor, of this field's derivatives, whose divergence an equation names."""
    texts = " ".join(equation.origin.text for equation in system.equations)
    for name in re.findall(r"\bdiv\( ?(\w+) ?\)", texts):
        rows = system.statement.tensors.get(name, ())
        entries = [entry for row in rows if isinstance(row, tuple) for entry in row]
        if any(jet.field == field and jet.derivative for entry in entries for jet in jet_variables(entry)):
            return str(name)
    return None


def _face_text(statement: Statement, fixed: Mapping[str, float]) -> str:
    """What follows `on` to pick one face of the box."""
    ((name, end),) = fixed.items()
    return f"box where {name} {'<=' if end == statement.domain[name][0] else '>='} {number_text(end)}"
