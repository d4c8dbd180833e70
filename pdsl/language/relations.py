"""Turns `left = right` lines into relations, and works out where each holds."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import sympy
from sympy import Expr, S

from pdsl.language.bounds import rounding, search
from pdsl.language.calculus import dependence
from pdsl.language.errors import ProblemError, blaming, suggestion
from pdsl.language.lowering import BARE, OWN, Lowering, Use
from pdsl.language.numeric import evaluator
from pdsl.language.probing import box_points, inside, is_axis
from pdsl.language.scope import Scope
from pdsl.language.sides import from_inside
from pdsl.language.statement import Frozen, Relation, Statement
from pdsl.language.symbols import Floor, If, jet_variables, normal, partial, symbol
from pdsl.language.syntax import Line, parse_line
from pdsl.language.text import origin_of

Place = tuple[dict[str, float], str | None]  # fixed coordinates, and a region's name


def refuse_normal(scope: Scope, expression: Expr) -> None:
    if not expression.free_symbols.isdisjoint(map(normal, scope.names.space)):
        raise ProblemError("dn has a meaning only in a condition on the boundary, as in 'dn(u) = 0 on boundary'.")


def equation(scope: Scope, text: str) -> Relation:
    line, lowering = parse_line(text), Lowering(scope, text)
    if clause := line.on or line.where:
        message = "'on' and 'where' belong in conditions. To vary an equation by place, use if(...)."
        raise lowering.fault(message, clause)
    with blaming(origin_of(text)):
        written, residual = residual_of(lowering, line)
        refuse_normal(scope, residual)
    free = dependence(residual, scope.names.coordinates, scope.names.fields)
    return Relation(residual, written, free, Frozen(), S.One, None, origin_of(text))


def conditions(scope: Scope, statement: Statement, text: str) -> list[Relation]:
    """The relations of one line. Of the statement, only the geometry and the equations are read."""
    scope.statement = statement
    line, lowering = parse_line(text), Lowering(scope, text)
    with blaming(origin_of(text)):
        written, residual = residual_of(lowering, line)
        where = S.One
        if line.where:
            where = scope.checked(scope.calculus.expand(lowering.truth(line.where).choose(S.One, S.Zero)))
            refuse_normal(scope, where)
            scope.note_placing(where)
            if jet_variables(where):
                raise lowering.fault("'where' cannot depend on a field. Use if(...) in the condition.", line.where)
        fixed = _agreed_place(lowering.uses, statement)
        common = Relation(residual, written, (), Frozen(fixed), where, None, origin_of(text))
        if not line.on and not any(jet.at for jet in jet_variables(residual)) and dependence_of(statement, residual):
            field = next(jet.field for jet in jet_variables(residual))
            raise ProblemError(
                "this condition does not say where it holds. Add 'on boundary', or fix a coordinate of "
                f"{field}({', '.join(statement.fields[field])}) at a number."
            )
        places = list(_boundary(lowering, statement, line, residual)) if line.on else [({}, None)]
        placed = [_placed(scope, statement, common, *place) for place in places]
        if not (kept := [relation for relation in placed if relation.where != 0]):
            raise ProblemError("this condition holds nowhere in the domain.")
    return kept


def dependence_of(statement: Statement, expression: Expr) -> tuple[str, ...]:
    return dependence(expression, statement.coordinates, statement.fields)


def residual_of(lowering: Lowering, line: Line) -> tuple[Expr, Expr]:
    """`left - right`, as written and expanded, before any place is taken out of its jet variables."""
    left = lowering.scalar(line.left)
    if line.right is None:
        raise ProblemError("this line needs an '=', as in 'left = right'.")
    written = left - lowering.scalar(line.right)
    residual = lowering.scope.checked(lowering.scope.calculus.expand(written))
    if not jet_variables(residual):
        raise ProblemError("this line says nothing about the fields: none appears in it, or they cancel.")
    return written, residual


def _agreed_place(uses: set[Use], statement: Statement) -> dict[str, float]:
    fixed = {}
    for name in statement.coordinates:
        places = {place for coordinate, place in uses if coordinate == name}
        called = places - {BARE}
        if len(called) > 1 and BARE in places:
            raise ProblemError(
                f"the calls in this condition differ in {name}, so a bare {name}, or a field without its arguments, "
                "could mean either place. Write the value, or give the field its arguments."
            )
        if len(called) == 1 and OWN not in called:
            fixed[name] = float(called.pop())
    return fixed


def _boundary(lowering: Lowering, statement: Statement, line: Line, residual: Expr) -> Iterator[Place]:
    assert line.on is not None
    name, known = line.on.words[0], ["boundary", "box", *statement.regions]
    if name not in known:
        hint = suggestion(name, known) or f" After 'on' comes one of: {', '.join(known)}."
        raise lowering.fault(f"unknown boundary '{name}'.{hint}", line.on)
    if any(coordinate in statement.space and isinstance(place, float) for coordinate, place in lowering.uses):
        raise lowering.fault(f"'on {name}' gives the place, so no call here may fix a coordinate of space.", line.on)
    fields = {jet.field for jet in jet_variables(residual)}
    own = [c for c in statement.space if any(c in statement.fields[field] for field in fields)]
    if not own:
        raise lowering.fault("the fields of this condition do not depend on space, so have no boundary.", line.on)
    places: list[Place] = [({}, region) for region in statement.regions if name in (region, "boundary")]
    if name in ("boundary", "box"):
        faces = [(c, end) for c in own if c not in statement.periodic for end in statement.domain[c]]
        faces = [face for face in faces if not any(is_axis(statement, field, *face) for field in fields)]
        places = [*(({coordinate: end}, None) for coordinate, end in faces), *places]
    if not places:
        raise lowering.fault("there is no such boundary: every face is periodic or an axis.", line.on)
    yield from places


def _placed(
    scope: Scope, statement: Statement, common: Relation, face: Mapping[str, float], surface: str | None
) -> Relation:
    fixed = {name: {**common.fixed, **face}[name] for name in statement.coordinates if name in (*common.fixed, *face)}
    changes = {
        jet.symbol: replace(jet, at=tuple(item for item in jet.at if fixed.get(item[0]) != item[1])).symbol
        for jet in jet_variables(common.residual + common.written)
    }
    if not common.residual.free_symbols.isdisjoint(map(normal, statement.space)):
        changes |= _normal(scope, statement, fixed, surface)
    residual = common.residual.xreplace(changes)
    if not jet_variables(residual):
        raise ProblemError("this line says nothing about the fields: at its place they cancel.")
    written = residual if common.written == common.residual else common.written.xreplace(changes)
    if (inner := from_inside(statement, residual, fixed)) != residual:
        written = residual = inner
    where = _settled(common.where, statement, fixed)
    if face and statement.regions:
        where = _within_regions(where, statement, face)
    entering = {
        *dependence_of(statement, residual),
        *dependence_of(statement, where),
        *(statement.space if surface else ()),
    }
    free = tuple(name for name in statement.coordinates if name in entering and name not in fixed)
    return Relation(residual, written, free, Frozen(fixed), where, surface, common.origin)


def _normal(scope: Scope, statement: Statement, fixed: Mapping[str, float], surface: str | None) -> dict[Expr, Expr]:
    if surface:
        slope = [scope.calculus.expand(part) for part in scope.calculus.gradient(statement.regions[surface])]
        length = sympy.Pow(sympy.Add(*(part**2 for part in slope)), S.Half)
        return {normal(name): -part / length for name, part in zip(statement.space, slope)}
    faces = [name for name in statement.space if name in fixed]
    if len(faces) != 1 or fixed[faces[0]] not in statement.domain[faces[0]]:
        raise ProblemError("dn needs one face of the boundary. Add 'on boundary', or write a derivative such as u_x.")
    outward = S.One if fixed[faces[0]] == statement.domain[faces[0]][1] else S.NegativeOne
    return {normal(name): outward if name in faces else S.Zero for name in statement.space}


def _within_regions(where: Expr, statement: Statement, face: Mapping[str, float]) -> Expr:
    """Narrows a face to the part that the regions keep. Only a proof drops the face, or leaves a region out."""
    if _is_cut_away(statement, face):
        return S.Zero
    for level in statement.regions.values():
        if not search(statement, [If(level, S.Zero, S.One)], face).is_negligible:
            where = If(level, where, S.Zero)
    return where


def _is_cut_away(statement: Statement, face: Mapping[str, float]) -> bool:
    if inside(statement, box_points(statement, face, 16)):
        return False
    levels = list(statement.regions.values())
    finding = search(statement, levels, face)
    if finding.is_empty or finding.example:
        return finding.is_empty
    # A disc that fills its box touches each face, and may pass it by rounding. Just beyond, nothing is left.
    ((name, end),) = face.items()
    outward = 1 if end == statement.domain[name][1] else -1
    return search(statement, levels, {name: end + outward * rounding(statement, name)}).is_empty


def _settled(where: Expr, statement: Statement, fixed: Mapping[str, float]) -> Expr:
    """Drops the comparisons that have one outcome all over the place, such as x < 0.5 on the face x = 0."""
    if not isinstance(where, If):
        return where
    level, above, below = where.args[0], *(_settled(part, statement, fixed) for part in where.args[1:])
    free = [name for name in dependence_of(statement, level) if name not in fixed]
    slopes = [partial(level, symbol(name)) for name in free]
    if free and (level.has(If, Floor) or any(set(dependence_of(statement, slope)) - set(fixed) for slope in slopes)):
        return If(level, above, below)
    corner = {**statement.parameters, **fixed, **{name: statement.domain[name][0] for name in free}}
    start = evaluator(level, statement.tables)(corner)
    rises = [evaluator(slope, statement.tables)(corner) * statement.length(name) for name, slope in zip(free, slopes)]
    least, most = start + sum(min(rise, 0) for rise in rises), start + sum(max(rise, 0) for rise in rises)
    return below if most <= 0 else above if least >= 0 else If(level, above, below)
