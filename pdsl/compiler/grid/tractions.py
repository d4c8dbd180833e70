"""Conservation between cells, where a condition holds derivatives along its face, as a traction does.

Such a condition leaves the fields slightly discontinuous where a joint between cells meets the face. If only their
slopes were matched across the joint, that gap would act as a point force, which a slender body magnifies many times.
Matching the flux instead balances every cell exactly. The flux is read from the equation and the condition together,
so it does not matter whether the equation is written as a divergence.

A face is a side of the domain's box, and a joint is the boundary between two cells. A field's `continuous` lists, for
each axis, the quantities that are made equal on both sides of a joint.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import sympy
from sympy import Expr

from pdsl.compiler.enclosure.identities import are_identical
from pdsl.compiler.grid.plan import GridPlan
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms, partial, symbol


@lru_cache(maxsize=8)
def with_matched_tractions(plan: GridPlan) -> GridPlan:
    """The plan with fluxes matched between cells in place of slopes.

    It is the plan itself unless a condition has derivatives both across its face and along it.
    """
    fields = dict(plan.fields)
    for name, field in plan.fields.items():
        for position, axis in enumerate(field.coordinates):
            slope = JetVariable(name, (axis,)).symbol
            if field.continuous[axis] != [JetVariable(name).symbol, slope]:
                continue
            # Conditions along later axes hold only at Gauss points of this one, and leave no gaps.
            tangential = [_tangential(plan, name, earlier, axis) for earlier in field.coordinates[:position]]
            if not any(part is not None for part in tangential):
                continue
            normal = _coefficients(plan, field.residual, axis, axis)
            flux = sympy.Add(*(part for part in tangential if part is not None), *_terms(normal, axis))
            if not any(map(_varies_with_the_solution, normal.values())):
                continuous = {**fields[name].continuous, axis: [JetVariable(name).symbol, flux / normal[name]]}
                fields[name] = replace(fields[name], continuous=continuous)
    return plan if fields == dict(plan.fields) else replace(plan, fields=fields)


def _tangential(plan: GridPlan, name: str, across: str, along: str) -> Expr | None:
    """The part that mixed derivatives add to the flux `along` a face. None unless a condition gives the flux `across`.

    A mixed derivative could belong to either flux. The condition shows how much of it belongs to the one across the
    face, if its normal derivatives are proportional to those of the equation.

    `name` is the field, and `across` and `along` are the coordinates normal and tangential to the face.
    """
    residual = plan.fields[name].residual
    mixed = _coefficients(plan, residual, across, along)
    normal = _coefficients(plan, residual, across, across)
    for condition in plan.statement.conditions if any(mixed.values()) else ():
        if across not in condition.fixed:
            continue
        outward = _coefficients(plan, condition.residual, across)
        sideways = _coefficients(plan, condition.residual, along)
        every = [part for parts in (mixed, normal, outward, sideways) for part in parts.values()]
        if outward[name] == 0 or not any(sideways.values()) or any(map(_varies_with_the_solution, every)):
            continue
        factor = normal[name] / outward[name]
        box = {symbol(coordinate): ends for coordinate, ends in plan.statement.domain.items()}
        if all(
            are_identical(plan.statement, normal[field] * outward[name], normal[name] * outward[field], box)
            for field in normal
        ):
            return sympy.Add(*_terms({field: mixed[field] - factor * sideways[field] for field in mixed}, across))
    return None


def _coefficients(plan: GridPlan, expression: Expr, *derivative: str) -> dict[str, Expr]:
    """For each field, the coefficient of that derivative of it in the expression."""
    return {name: partial(expression, JetVariable(name, derivative).symbol) for name in plan.fields}


def _terms(coefficients: dict[str, Expr], axis: str) -> Iterator[Expr]:
    """Each coefficient times its field's first derivative along the axis."""
    return (coefficient * JetVariable(name, (axis,)).symbol for name, coefficient in coefficients.items())


def _varies_with_the_solution(coefficient: Expr) -> bool:
    """Whether it holds a field or an integral."""
    return bool(jet_variables(coefficient) or nonlocal_terms(coefficient))
