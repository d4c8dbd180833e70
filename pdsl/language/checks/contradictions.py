"""Two conditions must not give the same quantity different values over the same place."""

from collections import defaultdict
from itertools import combinations

from pdsl.language.errors import ProblemError
from pdsl.language.numeric import Evaluator, Point
from pdsl.language.printing import place_text
from pdsl.language.probing import box_points, coefficient, factor_of, in_some_state, place_points
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Slot, nonlocal_terms, slots

_RELATIVE, _ABSOLUTE = 1e-9, 1e-14  # sin(pi) is not quite zero


def check_contradictions(statement: Statement) -> None:
    alike: dict[tuple[Slot, ...], list[Relation]] = defaultdict(list)
    for condition in statement.conditions:
        alike[tuple(slots(condition.residual))].append(condition)
    for used, conditions in alike.items():
        for earlier, later in combinations(conditions, 2):
            if point := _disagreement(statement, earlier, later, used):
                place = {name: point[name] for name in statement.coordinates if name in (*earlier.fixed, *later.fixed)}
                narrowed = earlier.where != 1 or later.where != 1 or later.surface
                place |= {name: point[name] for name in later.free if narrowed}
                raise ProblemError(
                    f"this contradicts {earlier.origin.cite()}{' at ' * bool(place)}{place_text(place)}. "
                    "No condition overrides another: remove one, or keep them apart with 'where'.",
                    later.origin,
                )


def _disagreement(statement: Statement, one: Relation, other: Relation, used: tuple[Slot, ...]) -> Point | None:
    """Places that only meet at a corner may disagree, so one place must lie within the other."""
    wide, narrow = sorted((one, other), key=lambda condition: len(condition.fixed))
    if one.surface != other.surface or not wide.fixed.items() <= narrow.fixed.items():
        return None
    if any(nonlocal_terms(c.residual) or any(slots(factor_of(c, slot)) for slot in used) for c in (one, other)):
        return None
    rows = [_row(statement, condition, used) for condition in (one, other)]
    holds = [in_some_state(statement, condition.where) for condition in (one, other)]
    elsewhere = box_points(statement, {}, 3)
    for point in place_points(statement, narrow.fixed, narrow.surface, [one.where, other.where]):
        (*first, a), (*second, b) = ([entry(point) for entry in row] for row in rows)
        pivot = max(range(len(used)), key=lambda index: abs(first[index]))
        if not (first[pivot] and second[pivot] and all(where(point) for where in holds)):
            continue
        ratios = [(x / first[pivot], y / second[pivot]) for x, y in zip(first, second)]
        if not all(abs(x - y) <= _RELATIVE * abs(x) for x, y in ratios):
            continue
        sizes = [abs(row[-1](p) / lead[pivot]) for row, lead in zip(rows, (first, second)) for p in (point, *elsewhere)]
        if abs(a / first[pivot] - b / second[pivot]) > _RELATIVE * max(sizes) + _ABSOLUTE:
            return point
    return None


def _row(statement: Statement, condition: Relation, used: tuple[Slot, ...]) -> list[Evaluator]:
    """The coefficients of a linear condition, and last its data."""
    residual, zero = in_some_state(statement, condition.residual), {slot.symbol.name: 0.0 for slot in used}
    return [*(coefficient(statement, condition, slot) for slot in used), lambda point: residual({**point, **zero})]
