"""The part of a place that `where` and the regions leave to a condition.

A place is where a condition holds: some fixed coordinates, and perhaps a surface. A face is where one coordinate is
at an end of its interval. A `where` is a nest of `If`s with the values 1 and 0. `If(level, a, b)` is a where the
expression `level` is positive, and b elsewhere. A region is an inequality that cuts the domain out of its bounding
box. A part is a named subdomain, such as one material. The level of either is positive inside, and an interface is a
part's boundary.

A level's `margin` is its change over the tiny distance that counts as lying on it, and `shifted` lowers each level
of a `where` by that. `search` uses interval arithmetic to find an `example` of a point where all given expressions
are positive, or to prove that the set of them `is_empty`.
"""

from collections.abc import Mapping

from sympy import Expr, S

from pdsl.language.calculus import dependence
from pdsl.language.enclosures import rounding, search
from pdsl.language.errors import ProblemError
from pdsl.language.nearness import Nearness
from pdsl.language.numeric import evaluator
from pdsl.language.places import ConditionPlace
from pdsl.language.probing import box_points, inside
from pdsl.language.statement import BOUNDARY, Statement
from pdsl.language.symbols import Floor, If, Indicator, Minimum, partial, symbol

_FACE_SAMPLES = 32  # enough that a level which vanishes on a tenth of a face is seen to


def restricted(statement: Statement, place: ConditionPlace, where: Expr) -> Expr:
    """A relation's `where` at this place. It is 1 if all of the place is left, and 0 if provably none is."""
    if statement.moving:  # it is narrowed once the domain is mapped to a fixed one
        return where
    if place.surface is None:
        where = _settled(statement, where, place.fixed)
        return _within_regions(statement, place, where) if place.face and statement.regions else where
    if statement.mesh is not None and statement.level(place.surface) is None:
        return _on_mesh(statement, place, where)
    return _on_level(statement, place, where)


def _nearness(statement: Statement) -> Nearness:
    return Nearness(statement.domain, statement.space)


def _on_mesh(statement: Statement, place: ConditionPlace, where: Expr) -> Expr:
    """Returns the `where` of a condition on a mesh's surface, or 0 if it provably leaves nothing.

    Periodic faces are no boundary, and are taken out of it.
    """
    for name in statement.periodic if place.surface == BOUNDARY else ():
        if name in statement.space:
            lower, upper = statement.domain[name]
            where = If(symbol(name) - lower, If(upper - symbol(name), where, S.Zero), S.Zero)
    where = _nearness(statement).shifted(where)
    is_nowhere = where != 1 and search(statement, [where], place.fixed).is_empty
    return S.Zero if is_nowhere else where


def _on_level(statement: Statement, place: ConditionPlace, where: Expr) -> Expr:
    """Returns the `where` of a condition on the boundary of a region or a part, or 0 if it provably leaves nothing."""
    assert place.surface is not None
    level = statement.level(place.surface)
    assert level is not None
    nearness = _nearness(statement)
    if statement.is_interface(place.surface):
        regions = list(statement.regions.values())
        if any(search(statement, [side, *regions], {}).is_empty for side in (level, -level)):
            raise ProblemError(f"this condition holds nowhere: the boundary of {place.surface} misses the domain.")
    if where == 1:
        return where
    faces = [{name: end} for name in statement.space for end in statement.domain[name]]
    if not any(_vanishes_on(statement, level, face) for face in faces):
        where = _settled(statement, where, place.fixed)  # by the open box, in which all of the surface lies
    where = nearness.shifted(where)
    if isinstance(where, If):
        # The surface misses a restriction that lies wholly on one side of it, and clear of it.
        clearance = nearness.margin(level)
        if search(statement, [where, clearance - level, clearance + level], place.fixed).is_empty:
            return S.Zero
    return where


def _within_regions(statement: Statement, place: ConditionPlace, where: Expr) -> Expr:
    """Narrows a face to the part that the regions keep. Only a proof drops the face, or leaves a region out."""
    assert place.face is not None
    face = {place.face: place.fixed[place.face]}
    if _is_cut_away(statement, face):
        return S.Zero
    for level in statement.regions.values():
        # Where a region's boundary runs along the face, rounding must not take that from the whole boundary.
        if place.named == BOUNDARY and _vanishes_on(statement, level, face):
            level = level + _nearness(statement).margin(level)
        if not search(statement, [If(level, S.Zero, S.One)], face).is_negligible:
            where = If(level, where, S.Zero)
    return where


def _is_cut_away(statement: Statement, face: Mapping[str, float]) -> bool:
    """Whether the regions provably keep nothing of a face."""
    if inside(statement, box_points(statement, face, _FACE_SAMPLES)):
        return False
    levels = list(statement.regions.values())
    finding = search(statement, levels, face)
    if finding.is_empty or finding.example:
        return finding.is_empty
    # A disc that fills its box touches each face, and may pass it by rounding. Just beyond, nothing is left.
    ((name, end),) = face.items()
    outward = 1 if end == statement.domain[name][1] else -1
    return search(statement, levels, {name: end + outward * rounding(statement, name)}).is_empty


def _vanishes_on(statement: Statement, level: Expr, fixed: Mapping[str, float]) -> bool:
    """Whether a whole piece of a face lies on the level. A level that only crosses it meets no two of its samples."""
    if not level.has(*map(symbol, fixed)) or level.has(Indicator):
        return False
    value = evaluator(level, statement.tables)
    margin = evaluator(_nearness(statement).margin(level), statement.tables)
    points = box_points(statement, fixed, _FACE_SAMPLES)
    return sum(abs(value(point)) <= margin(point) for point in points) >= min(2, len(points))


def _settled(statement: Statement, where: Expr, fixed: Mapping[str, float]) -> Expr:
    """Drops the comparisons that have one outcome all over the place, such as x < 0.5 on the face x = 0."""
    if not isinstance(where, If):
        return where
    level = where.args[0]
    above, below = (_settled(statement, branch, fixed) for branch in where.args[1:])
    if _vanishes_on(statement, level, {name: at for name, at in fixed.items() if name in statement.space}):
        level = level - _nearness(statement).margin(level)
    span = _range_if_linear(statement, level, fixed)
    if span is None:
        return If(level, above, below)
    least, most = span
    if most <= 0:
        return below
    return above if least >= 0 else If(level, above, below)


def _range_if_linear(statement: Statement, level: Expr, fixed: Mapping[str, float]) -> tuple[float, float] | None:
    """The least and the greatest value of a level over a place, or None unless it is linear there."""

    def varying(expression: Expr) -> list[str]:
        return [name for name in dependence(expression, statement.coordinates, statement.fields) if name not in fixed]

    slopes = {name: partial(level, symbol(name)) for name in varying(level)}
    if level.has(Indicator) or (slopes and (level.has(If, Floor, Minimum) or any(map(varying, slopes.values())))):
        return None
    corner = {**statement.parameters, **fixed, **{name: statement.domain[name][0] for name in slopes}}
    start = evaluator(level, statement.tables)(corner)
    rises = [evaluator(slope, statement.tables)(corner) * statement.length(name) for name, slope in slopes.items()]
    return start + sum(min(rise, 0) for rise in rises), start + sum(max(rise, 0) for rise in rises)
