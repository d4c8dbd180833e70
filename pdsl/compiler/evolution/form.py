"""Sorts a statement into initial values, an equation for each field, and the conditions that hold at all times.

A relation is an equation or a condition, and a jet variable is the symbol of a field or of one of its derivatives. A
local one lies under no integral. A rate is a first derivative in time. A family is a range of parameter values that is
solved for at once, as a further coordinate.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import inf

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.fluxes import differentiated_jumps, unaligned_jump
from pdsl.compiler.integrals import local_jet_variables
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import Convolve, If, Integral, SpaceIntegral, jet_variables, nonlocal_terms, partial, symbol
from pdsl.numerics.assignment import assign

_MOST_AXES = 3  # a tensor-product basis in more has too many weights
# What an equation can give for a field. These are its costs when fields are matched to equations.
_RATE = 0.0
_VALUE = 1.0
_NOTHING = inf


class NoEvolution(Exception):
    """The statement cannot be solved by moving weights in time. The message is a clause that says why."""


@dataclass(frozen=True, eq=False)
class EvolutionForm:
    """A statement as an initial-value problem: each field's equation and initial value, and the boundary conditions.

    A field without an entry in `starts` is algebraic: it has no time derivative.
    """

    statement: Statement
    axes: tuple[str, ...]  # every coordinate but time
    equations: Mapping[str, Relation]
    conditions: tuple[Relation, ...]
    starts: Mapping[str, Expr]


@lru_cache(maxsize=8)
def evolution(statement: Statement) -> EvolutionForm:
    """The statement sorted for an evolutional network. Raises NoEvolution if it is not of that kind."""
    axes = tuple(name for name in statement.coordinates if name != TIME)
    if TIME in statement.periodic or not all(TIME in own for own in statement.fields.values()):
        raise NoEvolution("it is not the evolution of every field in time")
    if not 1 <= len(axes) <= _MOST_AXES:
        raise NoEvolution(f"it has {len(axes)} coordinates beside time, and must have 1 to {_MOST_AXES}")
    if statement.regions or statement.mesh:
        raise NoEvolution("its domain is not a box")
    if not statement.is_box:
        raise NoEvolution("it has a condition on the boundary of a part, which one smooth network cannot meet")
    conditions = tuple(item for item in statement.conditions if TIME not in item.fixed)
    for relation in statement.equations:
        _check(statement, relation, order=1)
    for relation in conditions:
        _check(statement, relation, order=0)
    for relation in statement.relations:
        if any(differentiated_jumps(statement, relation, name) for name in relation.free):
            cited = relation.origin.cite()
            raise NoEvolution(f"{cited} differentiates a coefficient that jumps, and a smooth network has no kinks")
    if reason := unaligned_jump(statement):
        raise NoEvolution(reason)
    equations = _paired(statement)
    moving = [name for name, equation in equations.items() if _role(statement, equation, name) == _RATE]
    starts = _starts(statement)
    if not moving or set(starts) != set(moving):
        raise NoEvolution("the fields with a time derivative, and no others, must have initial values")
    return EvolutionForm(statement, axes, equations, conditions, starts)


def solved_for_value(relation: Relation) -> tuple[str, Expr] | None:
    """The field and its value, if the relation does no more than give that."""
    read = jet_variables(relation.residual)
    if len(read) != 1 or read != local_jet_variables(relation.residual) or read[0].derivative or read[0].at:
        return None
    slope = partial(relation.residual, read[0].symbol)
    if jet_variables(slope) or any(map(jet_variables, nonlocal_terms(relation.residual))):
        return None
    return read[0].field, -relation.residual.xreplace({read[0].symbol: sympy.S.Zero}) / slope


def _check(statement: Statement, relation: Relation, order: int) -> None:
    """Raises NoEvolution if the relation has a term that is not lowered, or a time derivative above `order`."""
    cited = relation.origin.cite()
    read = jet_variables(relation.residual)
    if relation.residual.has(SpaceIntegral):
        raise NoEvolution(f"{cited} has an integral over a surface or a part")
    if any(jet.order(TIME) > order for jet in read):
        advice = "; a further field for the first one would do" if order else " in a condition"
        raise NoEvolution(f"{cited} takes a {'second ' * order}derivative in time{advice}")
    if any(TIME in dict(jet.at) for jet in read):
        raise NoEvolution(f"{cited} reads a field at another time")
    if not local_jet_variables(relation.residual):
        raise NoEvolution(f"{cited} has fields only under integrals")
    for term in relation.residual.atoms(Integral, Convolve):
        if any(jet.order(TIME) for jet in jet_variables(term)):
            raise NoEvolution(f"{cited} takes a derivative in time under an integral")
        if term.func == Integral and not any(term.args[1].name in dict(jet.at).values() for jet in jet_variables(term)):
            raise NoEvolution(f"{cited} has an integral that runs along no field")
        if term.func == Convolve and (statement.family or term.args[0].has(symbol(TIME))):
            raise NoEvolution(f"{cited} has a convolution that depends on time or on a family")
        if term.func == Integral and term.args[0].has(Convolve):
            raise NoEvolution(f"{cited} has a convolution under an integral")


def _role(statement: Statement, equation: Relation, field: str) -> float:
    """The cost of matching this equation to the field: `_RATE`, `_VALUE` or `_NOTHING`, by what it gives of it."""
    if set(equation.free) != set(statement.fields[field]):
        return _NOTHING
    own = [jet for jet in local_jet_variables(equation.residual) if jet.field == field and not jet.at]
    if any(jet.order(TIME) for jet in own):
        return _RATE
    is_algebraic = not any(jet.order(TIME) for jet in jet_variables(equation.residual))
    return _VALUE if own and is_algebraic else _NOTHING


def _paired(statement: Statement) -> dict[str, Relation]:
    """An equation for each field, such that as many fields as possible get one for their rate."""
    costs = [[_role(statement, equation, name) for equation in statement.equations] for name in statement.fields]
    pairs = assign(np.array(costs))
    if not len(pairs) == len(statement.equations) == len(statement.fields):
        raise NoEvolution("not every field has an equation for its rate or its value, as a pressure has none")
    return {name: statement.equations[column] for name, (_, column) in zip(statement.fields, pairs)}


def _starts(statement: Statement) -> dict[str, Expr]:
    """Each field's initial value. Conditions that hold on parts of the domain are joined into one expression."""
    starts: dict[str, Expr] = {}
    for relation in (item for item in statement.conditions if TIME in item.fixed):
        given = solved_for_value(relation)
        if not given or dict(relation.fixed) != {TIME: statement.domain[TIME][0]}:
            raise NoEvolution(f"{relation.origin.cite()} does not give one field's value at the first time")
        name, value = given
        # `where` is 1 where the condition holds and 0 elsewhere, and `If` tests for a positive number.
        starts[name] = If(relation.where - sympy.S.Half, value, starts.get(name, value))
    return starts
