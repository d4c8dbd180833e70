"""From the keys of a problem to a checked Statement.

A source is the mapping of an equation file's keys to their values. The `scope` holds the problem's declared names
and works out their values. To lower a text is to turn it into sympy expressions. A level is a level-set function: a
comparison holds where its level is positive. A region is an inequality that cuts the domain out of its bounding box.
A part is a named subdomain, such as one material. A reading is an expression that the user asks to have evaluated on
a solution. `from_inside` takes a coefficient that jumps exactly on the boundary at its inner value.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sympy
from sympy import Expr

from pdsl.language import relations
from pdsl.language.bounds import EXTENT_FACTOR, check_open_domain
from pdsl.language.checks import check
from pdsl.language.coordinate_maps import CoordinateMap
from pdsl.language.dimensions import check_dimensions, check_kelvins
from pdsl.language.each import with_members
from pdsl.language.eigenvalues import STAND_IN
from pdsl.language.errors import ProblemError, blaming, suggestion
from pdsl.language.events import with_events
from pdsl.language.frame import is_undefined
from pdsl.language.history import HistoryCondition
from pdsl.language.impulse_limits import with_impulses_resolved
from pdsl.language.lowering import Lowering
from pdsl.language.noise import read_noise
from pdsl.language.one_sided import from_inside
from pdsl.language.prescribed_fields import with_prescribed_steps
from pdsl.language.scope import Scope
from pdsl.language.source import as_text, normalise, plain
from pdsl.language.statement import TIME, Frozen, Relation, Statement
from pdsl.language.surfaces import holds_jumps, holds_normals, refuse_jumps, refuse_normals
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms, symbol
from pdsl.language.syntax import parse_value
from pdsl.language.tensors import Tensor, componentwise, entries_of
from pdsl.language.text import origin_of
from pdsl.language.ties import with_ties_as_periodic
from pdsl.language.unknowns import check_unknowns_enter


def build_statement(source: Mapping[str, Any]) -> Statement:
    """Returns the checked Statement for the keys of an equation file, or for a `Statement.source`.

    Faults in the lines that are given are reported before any line is found missing.
    """
    scope = Scope(with_members(normalise(source)))
    statement = lower_statement(scope)
    if scope.farthest:
        return build_statement({**source, "extent": EXTENT_FACTOR * scope.farthest})
    if periodic := with_ties_as_periodic(statement, scope.written):
        return build_statement(periodic)
    check_unknowns_enter(statement, scope.used)
    if scope.quantities:
        check_dimensions(scope)
        check_kelvins(scope, statement)
    if statement.moving:
        # Marked as open, the ends of the mapped interval are cited as they were written.
        open_ends = Frozen({**statement.infinite, **dict.fromkeys(statement.moving, (True, True))})
        check(replace(CoordinateMap(statement, {}).boxed, infinite=open_ends))
    else:
        check(statement)
    return statement


def lower_statement(scope: Scope) -> Statement:
    """Returns the Statement with each line parsed and checked, but without the checks of the problem as a whole.

    `observed` names the columns of the data that measure a field, a defined name or the eigenvalue. `placing` names
    the unknowns that set a bound or a place.
    """
    source = scope.source
    names = scope.names
    unknowns = {str(name): scope.unknown(name) for name in source.get("unknowns", ())}
    values = _constants(scope)
    labels = scope.quantities.labels() if scope.quantities else {}
    labels |= {part: labels[name] for name, parts in names.complex_fields.items() if name in labels for part in parts}
    data = source.get("data")
    observable = ("field", "defined name", "constant to solve for")
    observed = tuple(name for name in data.columns if names.kinds.get(name) in observable) if data else ()
    statement = Statement(
        parameters=Frozen(values),
        domain=Frozen({name: scope.interval(name) for name in names.coordinates}),
        family=names.family,
        periodic=names.periodic,
        system=str(source.get("coordinates", "cartesian")),
        regions=Frozen({str(name): _region(scope, text) for name, text in source.get("region", {}).items()}),
        fields=Frozen(names.real_fields),
        tables=scope.tables,
        mesh=names.mesh,
        equations=(),
        conditions=(),
        guess=Frozen(),
        exact=Frozen(),
        name=str(source.get("name", "")),
        description=str(source.get("description", "")),
        source=plain({key: value for key, value in scope.written.items() if key != "data"}),
        unknowns=Frozen(unknowns),
        data=data,
        observed=observed,
        units=Frozen(labels),
        eigenvalue=names.eigenvalue,
        moving=Frozen({name: bounds for name in names.coordinates if (bounds := scope.moving_bounds(name))}),
        infinite=Frozen(scope.infinite),
        complex_fields=Frozen(names.complex_fields),
    )
    check_open_domain(statement)
    equations = [part for text in source.get("equations", ()) for part in relations.equations(scope, statement, text)]
    statement = replace(
        statement,
        equations=tuple(equations),
        guess=field_expressions(scope, "guess"),
        exact=field_expressions(scope, "exact"),
        noise=Frozen(read_noise(scope, observed)),
        parts=_parts(scope),
    )
    statement = with_prescribed_steps(statement, scope.calculus)
    history = HistoryCondition(scope, statement)
    lines = [text for text in source.get("conditions", ()) if not history.takes(text)]
    conditions = [part for text in lines for part in relations.conditions(scope, statement, text)]
    conditions += history.initial_conditions(conditions)
    statement = with_events(scope, replace(statement, conditions=_distinct(conditions)))
    statement = history.completed(statement)
    if scope.calculus.has_differentiated_a_step():
        statement = with_impulses_resolved(statement)
    for name in source.get("define", ()):
        if name not in scope.used:
            scope.definition(name)  # so that a fault in it is reported
    return replace(statement, placing=tuple(sorted(scope.placing)), tensors=_tensors(scope))


def _constants(scope: Scope) -> dict[str, float]:
    """The values of the parameters, of the unknown constants and of the eigenvalue.

    A parameter that is complex, or whose formula holds an unknown or the eigenvalue, is substituted and not listed.
    """
    names = scope.names
    values = {}
    for name in (*scope.source.get("parameters", ()), *scope.source.get("unknowns", ())):
        if name in names.functions or name in names.infinities:
            continue
        constant = scope.constant(name)
        if constant == symbol(name):
            values[str(name)] = scope.parameter(name)
        elif not scope.lacks_value(constant):
            scope.parameter(name)  # so that a fault in it is reported
    if names.eigenvalue:
        values[names.eigenvalue], imaginary_part = scope.source.get("mode", (STAND_IN, 0))
        values |= {f"im({names.eigenvalue})": imaginary_part} if imaginary_part else {}
    return values


def parse_expression(statement: Statement, expression: Any) -> Expr:
    """Text or sympy in the statement's names, with defined names substituted and derivatives carried out."""
    scope, text = _reading_scope(statement, expression)
    return _as_reading(statement, scope.expression(text), text)


def parse_complex(statement: Statement, expression: Any) -> tuple[Expr, Expr]:
    """Like `parse_expression`, but gives the real and the imaginary part. That of a real value is zero."""
    scope, text = _reading_scope(statement, expression)
    formula = scope.formula(text)
    with blaming(origin_of(text)):
        real, imaginary = (_as_reading(statement, part, text) for part in scope.splitter.split(formula))
    return real, imaginary


def parse_components(statement: Statement, expression: Any) -> Any:
    """Like `parse_expression`, but a vector or a tensor gives a tuple of components or of rows, along `space`."""
    scope, text = _reading_scope(statement, expression)
    with blaming(origin_of(text)):
        real = componentwise(scope.splitter.real, scope.quantity(text))
    quantity = componentwise(lambda entry: _as_reading(statement, entry, text), real)
    return scope.frame.nested(quantity, statement.space)


def _reading_scope(statement: Statement, expression: Any) -> tuple[Scope, str]:
    """The statement's scope, built again, and the expression as text to be lowered in it."""
    scope = Scope(statement.source)
    scope.statement = statement
    return scope, as_text(expression, scope.names.fields)


def _as_reading(statement: Statement, expression: Expr, text: str) -> Expr:
    """The expression as it is read anywhere in the domain, where there is no normal."""
    with blaming(origin_of(text)):
        refuse_normals(expression, statement.space)
        refuse_jumps(expression)
        if any(jet.delay for jet in jet_variables(expression)):
            raise ProblemError("a reading cannot hold a delay. Read the field at the earlier time instead.")
    return from_inside(statement, expression, statement.space)


def _parts(scope: Scope) -> Frozen[Expr]:
    """Returns the level of each part, by name. A name that also names a boundary is left out."""
    # Trying a definition here must not count as a use of the names in it.
    names = (*scope.names.volumes, *scope.source.get("define", ()))
    trial = Scope(scope.source) if names else scope
    parts = {}
    for name in names:
        # A faulty definition is reported where it is used. It may hold the variable of an integral there.
        with suppress(ProblemError):
            if name not in scope.names.boundaries and trial.may_be_inequality(name):
                parts[str(name)] = trial.part(name)
    return Frozen({name: level for name, level in parts.items() if level is not None})


def _tensors(scope: Scope) -> Frozen[tuple[Any, ...]]:
    """The defined vectors and tensors that have a value all over the domain."""
    found = {}
    for name, value in scope.standalone_definitions().items():
        if isinstance(value, Tensor):
            with suppress(ProblemError):  # one that is too long to write out is still of use by its components
                expanded = componentwise(scope.calculus.expand, value)
                whole = sympy.Tuple(*entries_of(expanded).values())
                is_complex = any(map(scope.splitter.is_complex, whole))
                if not holds_normals(whole, scope.names.space) and not holds_jumps(whole) and not is_complex:
                    components = scope.frame.nested(expanded, scope.names.space)
                    if not is_undefined(sympy.Tuple(*sympy.flatten(components))):
                        found[name] = components
    return Frozen(found)


def _distinct(conditions: list[Relation]) -> tuple[Relation, ...]:
    """A condition that is given twice counts once."""
    first: dict[object, Relation] = {}
    for condition in conditions:
        either_sign = frozenset([condition.residual, -condition.residual])
        place = (*condition.fixed.items(), condition.where, condition.surface)
        first.setdefault((either_sign, place), condition)
    return tuple(first.values())


def _region(scope: Scope, text: str) -> Expr:
    """The level of a region's inequality, positive in what it keeps."""
    with blaming(origin_of(text)):
        truth = Lowering(scope, text).truth(parse_value(text))
        try:
            level = scope.calculus.expand(truth.level())
        except ProblemError as error:
            if truth.comparisons == 1:
                raise
            raise ProblemError(f"{error.reason} Share its holes among several regions, or repeat one by mod.") from None
        scope.checked(level)
        scope.note_placing(level)
        names = {atom.name for atom in level.free_symbols}
        if jet_variables(level) or TIME in names:
            raise ProblemError("a region that moves, with t or with a field, is not supported yet.")
        if names.isdisjoint(scope.names.space) or nonlocal_terms(level):
            raise ProblemError("a region is an inequality in the coordinates of space, such as x^2 + y^2 < 1.")
    return level


def field_expressions(scope: Scope, key: str) -> Frozen[Expr]:
    """The formulas under `guess` or `exact`."""
    result = {}
    for name, text in scope.source.get(key, {}).items():
        with blaming(origin_of(text)):
            parts = [scope.splitter.by_field(*item) for item in _by_field(scope, key, name, text).items()]
        for field, expression in (item for part in parts for item in part.items()):
            own = scope.names.fields[field]
            if field in result:
                raise ProblemError(f"'{key}' gives {field} twice.", origin_of(text))
            foreign = {atom.name for atom in expression.free_symbols} & set(scope.names.coordinates) - set(own)
            if jet_variables(expression) or foreign or holds_normals(expression, scope.names.space):
                allowed = ", ".join([*own, "parameters"])
                raise ProblemError(f"'{key}' for {field} may depend only on: {allowed}.", origin_of(text))
            result[field] = expression
    return Frozen(result)


def _by_field(scope: Scope, key: str, name: str, text: str) -> dict[str, Expr]:
    """The formula for a field, or one for each field of a defined vector such as `U: [u, v]`."""
    fields = scope.names.fields
    if name in fields:
        return {str(name): scope.formula(text)}
    plain = {JetVariable(field).symbol: field for field in fields}
    vector = scope.definition(name)[0] if scope.names.kinds.get(name) == "defined name" else None
    if not isinstance(vector, Tensor) or not set(vector.entries.values()) <= {*plain, sympy.S.Zero}:
        raise ProblemError(f"'{name}' in '{key}' is not a field.{suggestion(name, fields)}", origin_of(name))
    with blaming(origin_of(text)):
        formulas = entries_of(scope.frame.alike([vector, scope.quantity(text)], "be equal")[1])
    if formulas.keys() != vector.entries.keys():
        raise ProblemError(f"'{key}' for {name} must have the shape of {name}.", origin_of(text))
    return {plain[entry]: formulas[index] for index, entry in vector.entries.items() if entry in plain}
