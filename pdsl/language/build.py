"""From the keys of a problem to a checked Statement."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sympy import Expr

from pdsl.language import relations
from pdsl.language.checks import check
from pdsl.language.errors import ProblemError, blaming, suggestion
from pdsl.language.lowering import Lowering
from pdsl.language.scope import Scope
from pdsl.language.sides import from_inside
from pdsl.language.source import as_text, normalise, plain
from pdsl.language.statement import TIME, Frozen, Relation, Statement
from pdsl.language.symbols import jet_variables, nonlocal_terms, symbol
from pdsl.language.syntax import parse_value
from pdsl.language.text import origin_of
from pdsl.language.unknowns import check_unknowns_enter, read_noise


def build_statement(source: Mapping[str, Any]) -> Statement:
    """Takes the keys of an equation file, or a `Statement.source`. Every line is read before any is found missing."""
    statement = lower_statement(scope := Scope(normalise(source)))
    check_unknowns_enter(statement, scope.used)
    check(statement)
    return statement


def lower_statement(scope: Scope) -> Statement:
    """The statement with each line checked, but not yet the whole."""
    source, names = scope.source, scope.names
    unknowns = {str(name): scope.unknown(name) for name in source.get("unknowns", ())}
    constants = [*source.get("parameters", ()), *(name for name in unknowns if name not in names.functions)]
    values = {str(name): scope.parameter(name) for name in constants}
    data = source.get("data")
    observed = tuple(name for name in data.columns if names.kinds[name] in ("field", "defined name")) if data else ()
    statement = Statement(
        parameters=Frozen({name: value for name, value in values.items() if scope.constant(name) == symbol(name)}),
        domain=Frozen({name: scope.interval(name) for name in names.coordinates}),
        family=names.family,
        periodic=names.periodic,
        system=str(source.get("coordinates", "cartesian")),
        regions=Frozen({str(name): _region(scope, text) for name, text in source.get("region", {}).items()}),
        fields=Frozen(names.fields),
        tables=scope.tables,
        equations=tuple(relations.equation(scope, text) for text in source.get("equations", ())),
        conditions=(),
        guess=field_expressions(scope, "guess"),
        exact=field_expressions(scope, "exact"),
        name=str(source.get("name", "")),
        description=str(source.get("description", "")),
        source=plain({key: value for key, value in source.items() if key != "data"}),
        unknowns=Frozen(unknowns),
        data=data,
        observed=observed,
        noise=Frozen(read_noise(scope, observed)),
    )
    conditions = [
        part for text in source.get("conditions", ()) for part in relations.conditions(scope, statement, text)
    ]
    for name in source.get("define", ()):
        if name not in scope.used:
            scope.definition(name)
    return replace(statement, conditions=_distinct(conditions), placing=tuple(sorted(scope.placing)))


def parse_expression(statement: Statement, expression: Any) -> Expr:
    """Text or sympy in the statement's names, with defined names substituted and derivatives carried out."""
    scope, text = Scope(statement.source), as_text(expression, statement.fields)
    scope.statement = statement
    result = scope.expression(text)
    with blaming(origin_of(text)):
        relations.refuse_normal(scope, result)
    return from_inside(statement, result, statement.space)


def _distinct(conditions: list[Relation]) -> tuple[Relation, ...]:
    """A condition that is given twice counts once."""
    first: dict[object, Relation] = {}
    for c in conditions:
        first.setdefault((frozenset([c.residual, -c.residual]), *c.fixed.items(), c.where, c.surface), c)
    return tuple(first.values())


def _region(scope: Scope, text: str) -> Expr:
    with blaming(origin_of(text)):
        level = scope.checked(scope.calculus.expand(Lowering(scope, text).truth(parse_value(text)).level()))
        scope.note_placing(level)
        names = {atom.name for atom in level.free_symbols}
        if jet_variables(level) or TIME in names:
            raise ProblemError("a region that moves, with t or with a field, is not supported yet.")
        if names.isdisjoint(scope.names.space) or nonlocal_terms(level):
            raise ProblemError("a region is an inequality in the coordinates of space, such as x^2 + y^2 < 1.")
    return level


def field_expressions(scope: Scope, key: str) -> Frozen[Expr]:
    """The formulas under `guess` or `exact`."""
    fields, result = scope.names.fields, {}
    for name, text in scope.source.get(key, {}).items():
        if name not in fields:
            raise ProblemError(f"'{name}' in '{key}' is not a field.{suggestion(name, fields)}", origin_of(name))
        result[str(name)] = expression = scope.expression(text)
        foreign = {atom.name for atom in expression.free_symbols} & set(scope.names.coordinates) - set(fields[name])
        if jet_variables(expression) or foreign:
            allowed = ", ".join([*fields[name], "parameters"])
            raise ProblemError(f"'{key}' for {name} may depend only on: {allowed}.", origin_of(text))
    return Frozen(result)
