"""A whole statement as balance laws, each with its own unknown, and with the initial state and the sides' conditions.

`reduction.py` chooses the unknowns, and `laws.py` reads each equation. Data are expressions that hold no field. All
derivatives here are `Diff`s, as `terms.py` explains.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from sympy import Expr, S

from pdsl.compiler.conservation.initial import InitialState, data_ranges, evaluated, initial_state, sample_points
from pdsl.compiler.conservation.laws import BalanceLaw, LawReader
from pdsl.compiler.conservation.reduction import FirstOrderSystem, Restated, first_order_system
from pdsl.compiler.conservation.tabulation import Tabulator
from pdsl.compiler.conservation.terms import (
    fields_in,
    value_of,
    varies_along,
    with_slopes_of_data,
)
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.scales import field_scales
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import Series, partial, symbol
from pdsl.numerics.assignment import assign

_SERIES_POINTS = 4097  # of the table that stands for an unknown function of time
_UNIFORM = 1e-9  # of their size: data that span less give no scale


@dataclass(frozen=True, eq=False)
class ConservationForm:
    """A statement as balance laws. `fields` gives its fields in the laws' unknowns.

    `readings` has a sentence on each term that has been read as the derivative of its antiderivative.
    """

    statement: Statement
    laws: tuple[BalanceLaw, ...]
    fields: Mapping[str, Expr]
    initial: InitialState
    boundary: tuple[Restated, ...]
    tabulator: Tabulator
    readings: tuple[str, ...]
    broken: tuple[tuple[str, str], ...]  # each wave that starts with a jump, and the unknown that is its slope

    @cached_property
    def unknowns(self) -> tuple[str, ...]:
        return tuple(law.unknown for law in self.laws)

    @cached_property
    def has_diffusion(self) -> bool:
        return any(flux != 0 for law in self.laws for flux in law.diffusive)


@lru_cache(maxsize=8)
def conservation_form(statement: Statement) -> ConservationForm:
    """The statement's balance laws. Raises Unsupported, with the reason, if it is not made of such."""
    system = first_order_system(statement)
    if len(system.equations) != len(system.unknowns):
        raise Unsupported("each field needs one equation")
    initial = initial_state(statement, system)
    ranges = data_ranges(initial, system)
    tabulator = Tabulator(statement, ranges, {name: _span(statement, name, *own) for name, own in ranges.items()})
    system = _with_tabulated_series(system, tabulator)
    reader = LawReader(tabulator, system)
    laws = _with_own_unknowns([reader.law(equation) for equation in system.equations], system, initial, tabulator)
    if system.broken and any(flux != 0 for law in laws for flux in law.diffusive):
        raise Unsupported("a wave may start with a jump only where there is no diffusion")
    boundary = tuple(
        replace(condition, residual=with_slopes_of_data(statement, condition.residual))
        for condition in system.conditions
        if TIME not in condition.relation.fixed
    )
    return ConservationForm(
        statement, laws, system.fields, initial, boundary, tabulator, tuple(reader.readings), system.broken
    )


def remarks_on_fronts(statement: Statement) -> tuple[str, ...]:
    """For `pdsl check`, a sentence or two on each term whose conservation form has been inferred."""
    try:
        return () if statement.kinds else conservation_form(statement).readings
    except Unsupported:
        return ()


def _span(statement: Statement, name: str, lower: float, upper: float) -> float:
    """How much an unknown may be expected to vary: as its data do, or by their size, or as the equations say."""
    if upper - lower > _UNIFORM * max(abs(lower), abs(upper)):
        return upper - lower
    return abs(upper) or (field_scales(statement)[name].size if name in statement.fields else 0.0) or 1.0


def _with_tabulated_series(system: FirstOrderSystem, tabulator: Tabulator) -> FirstOrderSystem:
    """The system with a table for each unknown function of time or of a field, since loops cannot sum a series."""
    statement = tabulator.statement
    tables: dict[Expr, Expr] = {}
    for relation in (*system.equations, *system.conditions):
        for term in relation.residual.atoms(Series) - set(tables):
            names = fields_in(term)
            if not names and not varies_along(term, [TIME]):
                continue
            if len(names) + sum(varies_along(term, [name]) for name in statement.coordinates) > 1:
                raise Unsupported("an unknown function must depend on space alone, on time alone or on one field")
            variable = value_of(names[0]) if names else symbol(TIME)
            points = (
                tabulator.points(S.Zero, names[0]) if names else np.linspace(*statement.domain[TIME], _SERIES_POINTS)
            )
            tables[term] = tabulator.table(points, evaluated(statement, [term], {variable: points})[0], variable)
    return system.mapped(tables) if tables else system


def _with_own_unknowns(
    laws: Sequence[BalanceLaw], system: FirstOrderSystem, initial: InitialState, tabulator: Tabulator
) -> tuple[BalanceLaw, ...]:
    """The laws, each paired with an unknown of its density, and signed so that the density increases with it."""
    statement = tabulator.statement
    costs = np.array([[0.0 if law.density.has(value_of(name)) else np.inf for name in system.unknowns] for law in laws])
    costs -= [[any(flux.has(value_of(name)) for flux in law.diffusive) for name in system.unknowns] for law in laws]
    pairs = assign(costs)
    if len(pairs) < len(laws):
        raise Unsupported("every field needs a derivative in time")
    known = initial.known(sample_points(initial.statement, statement.space))
    signed = []
    for row, column in sorted(pairs):
        name = system.unknowns[column]
        law = replace(laws[row], unknown=name)
        # The density may be flat at the initial state, as that of a saturated soil is.
        states = [known[value_of(name)] + share * tabulator.spans[name] for share in (0.0, -0.5, 0.5)]
        slope = partial(law.density, value_of(name))
        totals = (np.nansum(evaluated(statement, [slope], known | {value_of(name): own})[0]) for own in states)
        signed.append(law.negated() if next((total for total in totals if total), 0.0) < 0 else law)
    return tuple(signed)
