"""What must add up on any part of the domain, read off a relation as it was written.

The integral of a term c dF/dx over a cell is taken as c F on its faces, plus the integral of (c - c on the face) dF/dx.
So a jump in F counts, as the impulse that it is, whether or not anything expected one there. For a `div` this is the
divergence theorem. What F differentiates in turn, such as a beam's moment or the field itself, must not jump either,
which makes one more balance for each depth.

A relation is an equation or a condition. `written` is its left side minus its right with outer derivatives (`Diff`)
kept, and `residual` is that with them carried out. Its `free` coordinates are those that it does not fix. A jet
variable is a symbol for a field or one of its derivatives. An allowance is how far an integral may be from zero for an
answer within the tolerance.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import sympy
from sympy import Expr

from pdsl.compiler.enclosure.subterms import is_opaque
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import (
    Diff,
    Floor,
    If,
    JetVariable,
    expand_derivatives,
    jet_variables,
    outer_derivatives,
    partial,
)


@dataclass(frozen=True)
class FluxTerm:
    """The term `factor` times the derivative of `quantity` along a coordinate. `change` is that, between jumps."""

    coordinate: str
    factor: Expr
    quantity: Expr
    change: Expr


@dataclass(frozen=True)
class IntegralBalance:
    """One integral identity that the true solution satisfies on any cell.

    `residual` integrates to zero once the `fluxes` are taken to the faces. Its allowance is that of `terms`.
    """

    residual: Expr
    fluxes: tuple[FluxTerm, ...]
    terms: Expr

    @cached_property
    def has_impulse(self) -> bool:
        """Whether one of its fluxes is a step in the data."""
        return any(flux.quantity.has(If, Floor) and not jet_variables(flux.quantity) for flux in self.fluxes)


class RelationBalances:
    """A relation's balances, of which the first is the relation itself, with the kernels that evaluate them."""

    def __init__(self, statement: Statement, relation: Relation, with_faces: bool) -> None:
        """Compiles two kernels of `inputs`. Fluxes are taken to the faces only for an equation, and `with_faces`.

        `pointwise` gives each balance's residual, then each flux's factor, quantity and change. `allowed` gives each
        balance's terms, then each flux's quantity, whose enclosures are the allowances.
        """
        self.relation = relation
        self.is_equation = id(relation) in _equation_ids(statement)
        self.balances = [IntegralBalance(relation.residual, (), relation.residual)]
        if with_faces and self.is_equation:
            used = {jet.field for jet in jet_variables(relation.written) + jet_variables(relation.residual)}
            fields = tuple((name, statement.fields[name]) for name in sorted(used))
            self.balances = _with_faces(relation.written, relation.residual, relation.free, fields)
            self.balances = [
                _between_events(statement, _across_contacts(statement, balance)) for balance in self.balances
            ]
        fluxes = [flux for balance in self.balances for flux in balance.fluxes]
        pointwise = [balance.residual for balance in self.balances]
        pointwise += [part for flux in fluxes for part in (flux.factor, flux.quantity, flux.change)]
        self.inputs = inputs_of(statement, [*pointwise, *(balance.terms for balance in self.balances)])
        self.pointwise = Kernel(statement, pointwise, self.inputs)
        allowed = [*(balance.terms for balance in self.balances), *(flux.quantity for flux in fluxes)]
        self.allowed = Kernel(statement, allowed, self.inputs)


@lru_cache(maxsize=2)
def _equation_ids(statement: Statement) -> frozenset[int]:
    return frozenset(map(id, statement.equations))


@lru_cache(maxsize=2)
def _jumping_values(statement: Statement) -> frozenset[Expr]:
    """The symbols of the fields whose jump some condition gives."""
    jets = (jet for condition in statement.conditions for jet in jet_variables(condition.written))
    return frozenset(JetVariable(jet.field).symbol for jet in jets if jet.outer)


def _across_contacts(statement: Statement, balance: IntegralBalance) -> IntegralBalance:
    """The balance without its demand that a field be continuous, if a condition gives that field's jump."""
    values = _jumping_values(statement)
    return replace(balance, fluxes=tuple(flux for flux in balance.fluxes if flux.quantity not in values))


def _between_events(statement: Statement, balance: IntegralBalance) -> IntegralBalance:
    """The balance without its fluxes in time, if events make one of them jump. `events.py` checks those jumps."""
    names = {jet.field for event in statement.events for jet, _ in event.assignments}
    rates = [flux for flux in balance.fluxes if flux.coordinate == TIME]
    if not any(jet.field in names for flux in rates for jet in jet_variables(flux.quantity)):
        return balance
    return replace(balance, fluxes=tuple(flux for flux in balance.fluxes if flux.coordinate != TIME))


def inputs_of(statement: Statement, expressions: list[Expr]) -> list[Expr]:
    """The coordinates, jet variables and integrals that the expressions are made of."""
    found = dict.fromkeys(leaf for expression in expressions for leaf in _leaves(expression))
    return [leaf for leaf in found if not (leaf.is_Symbol and leaf.name in statement.parameters)]


def _leaves(node: Expr) -> Iterator[Expr]:
    """The symbols of an expression, and its integrals as wholes."""
    if node.is_Symbol or is_opaque(node):
        yield node
    else:
        for part in node.args:
            yield from _leaves(part)


Fields = tuple[tuple[str, tuple[str, ...]], ...]


@lru_cache(maxsize=256)
def _with_faces(written: Expr, residual: Expr, free: tuple[str, ...], fields: Fields) -> list[IntegralBalance]:
    """The relation's own balance, and for each depth of derivative along a coordinate one that forbids a jump."""

    def expanded(factor: Expr, term: Expr, quantity: Expr, coordinate: str) -> FluxTerm:
        return FluxTerm(coordinate, *(expand_derivatives(part, dict(fields)) for part in (factor, quantity, term)))

    outer = list(derivative_terms(written, free))
    balances = [IntegralBalance(residual, tuple(expanded(*found) for found in outer), residual)]
    for coordinate in free:
        current = [found for found in outer if found[3] == coordinate]
        while current := [
            (factor * inner, term, operand, coordinate)
            for factor, _, quantity, _ in current
            for inner, term, operand, _ in derivative_terms(quantity, (coordinate,))
        ]:
            fluxes = tuple(expanded(*found) for found in current)
            balances.append(
                IntegralBalance(sympy.S.Zero, fluxes, sympy.Add(*(flux.factor * flux.change for flux in fluxes)))
            )
    return balances


def derivative_terms(expression: Expr, along: tuple[str, ...]) -> Iterator[tuple[Expr, Expr, Expr, str]]:
    """For each outermost derivative along these coordinates: its factor, itself, its operand and its coordinate."""
    hidden = {term: sympy.Dummy(real=True) for term in outer_derivatives(expression)}
    shown = {name: term for term, name in hidden.items()}
    outer = expression.xreplace(hidden)
    for leaf in dict.fromkeys(_leaves(outer)):
        term = shown.get(leaf, leaf)
        if term.func == Diff:
            operand = term.args[0]
            coordinate = term.args[1].name
        elif term.is_Symbol and (jet := JetVariable.of(term)) and jet.derivative and not jet.at:
            coordinate = jet.derivative[-1]
            operand = replace(jet, derivative=jet.derivative[:-1]).symbol
        else:
            continue
        if coordinate in along:
            yield partial(outer, leaf).xreplace(shown), term, operand, coordinate
