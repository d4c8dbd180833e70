"""The unit in which any expression of a problem comes out, for readings, axes and files.

It follows by dimensional analysis from the units of the names, in the problem's coherent system. A `Node` is part of
the syntax tree, and a term `is_certain` if no bare number in it could stand for a quantity of another dimension.
"""

from contextlib import suppress
from functools import lru_cache

from pdsl.language.dimensions import LineAnalysis, TermUnits, product_of
from pdsl.language.errors import ProblemError
from pdsl.language.scope import Scope
from pdsl.language.statement import Statement
from pdsl.language.syntax import Node, parse_value
from pdsl.language.units import TEMPERATURE, Dimension, UnitSystem, is_same_dimension, read_unit

# Tried in this order before a product of base units, so that a heat flux is in W/m^2 and not in kg/s^3.
_FAMILIAR = (
    *("N", "Pa", "kPa", "MPa", "J", "W", "V", "ohm", "C", "F"),
    *("N/m", "W/m", "W/m^2", "W/m^3", "J/m", "J/kg", "V/m", "J/K", "W/K", "W/(m*K)", "W/(m^2*K)", "Pa*s"),
)


@lru_cache(maxsize=64)
def unit_label(statement: Statement, text: str) -> str:
    """The unit of an expression, such as 'W/m^2'. Empty for a pure number, and where its names do not settle it."""
    if text in statement.units or not statement.units:
        return statement.units.get(text, "")
    scope = Scope(statement.source)
    assert scope.quantities
    system = scope.quantities.system
    with suppress(ProblemError):  # the text may be only a caption, such as |U|
        term = _ReadingAnalysis(scope, text, {}).of(parse_value(text))
        if term.dimension is None or not term.is_certain or term.is_pure:
            return ""
        if term.temperatures and is_same_dimension(term.dimension, TEMPERATURE):
            levels = [unit.text for unit in system.declared.values() if unit.is_absolute]
            return levels[0] if term.temperatures == 1 else ""
        return _name_of(system, term.dimension)
    return ""


def with_unit(statement: Statement, text: str) -> str:
    """An expression as an axis or an array is headed, such as '-k*T_x (W/m^2)'."""
    unit = unit_label(statement, text)
    return f"{text} ({unit})" if unit else text


def _name_of(system: UnitSystem, dimension: Dimension) -> str:
    """The system's unit of this dimension: as it was declared, by a familiar name, or else spelled out."""
    for unit in (*system.declared.values(), *map(read_unit, _FAMILIAR)):
        if is_same_dimension(unit.dimension, dimension) and not unit.is_absolute and system.counts_in(unit):
            return unit.text
    return system.spelled(dimension)


class _ReadingAnalysis(LineAnalysis):
    """Also follows integrals over space and over surfaces, which the check of the equations passes over."""

    def _of_built_in(self, call: Node) -> TermUnits:
        if call.words[0] != "integral" or len(call.parts) > 1:
            return super()._of_built_in(call)
        (argument,) = call.parts
        is_restricted = argument.kind == "restricted"
        is_on_a_surface = is_restricted and bool(argument.words)
        space, angles = self._scope.names.space, self._scope.frame.angles
        # Angles that are left out make the full turn, and each turn is a length.
        turns = {"cylindrical": 1, "spherical": 2}.get(str(self._scope.source.get("coordinates")), 0)
        lengths = [self.of_name(name) for name in space if name not in angles]
        if len({length.dimension for length in lengths}) != 1:
            return TermUnits(None)
        measure = lengths[0].raised(len(lengths) + turns - is_on_a_surface)
        return product_of([self.of(argument.parts[0] if is_restricted else argument), measure])
