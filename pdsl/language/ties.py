"""Conditions that tie a field's two ends together, as u(0, t) = u(1, t) does. Enough of them mean `periodic`.

A jet variable is the symbol for a field or one of its derivatives. Its `at` lists the coordinates at which it is
pinned. A tie says that one jet variable is the same at both ends of a coordinate.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pdsl.language.coefficients import factor_of, in_some_state
from pdsl.language.probing import box_points
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms

_SAMPLES = 5  # points of a face at which the equations are compared with those on the opposite one
_AGREEMENT = 1e-9  # relative to a term's size in the domain, since sin(2*pi) is not quite zero


def tied(statement: Statement, condition: Relation, name: str) -> JetVariable | None:
    """The jet variable that the condition ties across the whole of the two faces of this coordinate, if it does."""
    jets = jet_variables(condition.residual)
    if len(jets) != 2 or {jet.at for jet in jets} != {((name, end),) for end in statement.domain[name]}:
        return None
    first, second = jets
    factor = factor_of(condition, first)
    is_whole = condition.where == 1 and set(condition.free) == set(statement.fields[first.field]) - {name}
    is_difference = factor.is_Number and condition.residual == factor * (first.symbol - second.symbol)
    plain = replace(first, at=())
    return plain if is_whole and is_difference and plain == replace(second, at=()) else None


def with_ties_as_periodic(statement: Statement, source: Mapping[str, Any]) -> dict[str, Any] | None:
    """The source with `periodic` in place of the lines that say as much. None if no lines do."""
    pinned = [c for c in statement.conditions if any(jet.at for jet in jet_variables(c.residual))]
    if not pinned or any(nonlocal_terms(equation.residual) for equation in statement.equations):
        return None
    for name in (name for name in statement.space if name not in (*statement.moving, *statement.infinite)):
        ties = {id(condition): jet for condition in pinned if (jet := tied(statement, condition, name))}
        lines = {condition.origin.text for condition in pinned if id(condition) in ties}
        if not ties or any(c.origin.text in lines and id(c) not in ties for c in statement.conditions):
            continue
        if name in statement.periodic or (_needed(statement, name) <= set(ties.values()) and _joins(statement, name)):
            periodic = [*dict.fromkeys([*source.get("periodic", ()), name])]
            conditions = [text for text in source["conditions"] if text not in lines]
            return {**source, "periodic": periodic, "conditions": conditions}
    return None


def _needed(statement: Statement, name: str) -> set[JetVariable]:
    """Each field's value and derivatives along the coordinate, below the highest that the equations hold."""
    jets = {jet for equation in statement.equations for jet in jet_variables(equation.residual)}
    return {JetVariable(jet.field, (name,) * order) for jet in jets for order in range(jet.order(name))}


def _joins(statement: Statement, name: str) -> bool:
    """Whether the ends can be joined: the equations agree there, and no other condition holds on them alone.

    Where a coefficient differs, equal slopes are not equal fluxes, and the ties stay conditions of their own.
    """
    lower, upper = statement.domain[name]
    if any(condition.fixed.get(name) in (lower, upper) for condition in statement.conditions):
        return False
    for equation in statement.equations:
        narrow = statement.with_parameters_of(equation.residual)
        for part in (equation.residual, *(factor_of(equation, jet) for jet in jet_variables(equation.residual))):
            value = in_some_state(narrow, part)
            size = max(abs(value(point)) for point in box_points(narrow, {}, _SAMPLES))
            for point in box_points(narrow, {name: lower}, _SAMPLES):
                if not math.isclose(value(point), value({**point, name: upper}), abs_tol=_AGREEMENT * size):
                    return False
    return True
