"""Units, read by pint, and the one coherent system that the key `units` fixes.

In a coherent system every unit is a product of powers of the base units, with no factor. An equation between
quantities then holds for their numbers too, so nothing after the language needs to know of units.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from pdsl.language.errors import ProblemError, blaming
from pdsl.language.text import origin_of, tidy

# In the order in which SI completes a system. Mass is last, so that mm with MPa keeps the second and gives the tonne.
_SI = {
    "[time]": "s",
    "[length]": "m",
    "[temperature]": "K",
    "[current]": "A",
    "[substance]": "mol",
    "[luminosity]": "cd",
    "[mass]": "kg",
}
_SAME = 1e-9  # relative: factors that differ by less differ only by rounding
_DIGITS = 15  # of a factor; those beyond are the rounding of logarithms and of pint's own chains of factors
_POWER = r"\^(?:[-+]?\d\d?(?:\.\d+)?|\([-+]?\d\d?(?:[./]\d+)?\))(?![\d^.])"
_UNIT_TEXT = re.compile(rf"(?:(?:[^\W\d]|[°%])\w*+|1(?= ?/|$)|{_POWER}|[*/() ]){{1,60}}")

Dimension = tuple[float, ...]  # the exponent of each base unit
DIMENSIONLESS: Dimension = (0.0,) * len(_SI)
TEMPERATURE: Dimension = tuple(float(base == "[temperature]") for base in _SI)
DURATION: Dimension = tuple(float(base == "[time]") for base in _SI)


@dataclass(frozen=True)
class Unit:
    """A value v in this unit is `factor*v + zero` in SI. Only a lone temperature is absolute, and can have a zero."""

    text: str
    dimension: Dimension
    factor: float
    zero: float
    is_absolute: bool


@cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()


@lru_cache(maxsize=1024)
def read_unit(text: str) -> Unit:
    """The unit that a text names, in pint's words or as in `W m-2 K-1` and `deg C`."""
    spelled = tidy(text.replace("º", "°")).replace("**", "^")
    spelled = re.sub(r"(?i:°|\bdeg(?:rees?)?\.?)[ _]?([CF])(?:elsius|ahrenheit)?\b", r"deg\1", spelled)
    spelled = re.sub(r"(?<=[^\W\d_])(-?\d)(?!\w)", r"^\1", spelled)
    spelled = re.sub(r"^/", "1/", spelled)
    if re.search(r"/ ?[^\s*/()]+[ *]+[^\s*/)]", spelled):
        raise ProblemError(f"in the units '{text}' it is unclear what divides. Use brackets, as in W/(m*K).")
    unknown = ProblemError(f"'{text}' is not among the known units. Write them as in mm, degC or W/(m^2*K).")
    if not _UNIT_TEXT.fullmatch(spelled):
        raise unknown
    registry = _registry()
    try:
        unit = registry.parse_units(spelled)
        zero, one, two = (float(registry.Quantity(value, unit).to_base_units().magnitude) for value in (0.0, 1.0, 2.0))
        factor = float(registry.get_base_units(unit, check_nonmult=False)[0])
    except Exception:  # pint's parser passes on whatever its tokeniser and its arithmetic raise
        raise unknown from None
    if not set(unit.dimensionality) <= set(_SI) or not 0 < factor < math.inf:
        raise unknown
    if not math.isclose(two - one, one - zero, rel_tol=_SAME):
        raise ProblemError(f"'{text}' is logarithmic, and such units cannot be converted by a factor.")
    dimension = tuple(float(unit.dimensionality.get(base, 0)) for base in _SI)
    is_absolute = dimension == TEMPERATURE and str(unit).isidentifier() and "delta_" not in str(unit)
    return Unit(str(text), dimension, factor, zero, is_absolute)


def is_unit(text: str) -> bool:
    """Whether the text names a unit that can be converted."""
    try:
        return bool(read_unit(text))
    except ProblemError:
        return False


def is_same_dimension(first: Dimension, second: Dimension) -> bool:
    return all(abs(a - b) < _SAME for a, b in zip(first, second))


@dataclass(frozen=True)
class UnitSystem:
    """`declared` are the units under `units`, `bases` the base units' sizes in SI, and `zero` that of temperatures."""

    declared: Mapping[str, Unit]
    bases: tuple[float, ...]
    zero: float
    has_quantities: bool = False  # whether parameters carry units, so that all dimensions are in use

    def size(self, dimension: Dimension) -> float:
        """The system's unit of this dimension, in SI."""
        return math.prod(base**exponent for base, exponent in zip(self.bases, dimension))

    def converted(self, values: Any, unit: Unit, is_difference: bool = False) -> Any:
        """A number or an array in that unit, as counted in this system."""
        size = self.size(unit.dimension)
        shift = (unit.zero - self.zero) / size if unit.is_absolute and not is_difference else 0.0
        return values * _rounded(unit.factor / size) + _rounded(shift)

    def counts_in(self, unit: Unit) -> bool:
        """Whether numbers in that unit need no conversion."""
        return bool(self.converted(0.0, unit) == 0 and math.isclose(self.converted(1.0, unit), 1, rel_tol=_SAME))

    def converted_for(self, name: str, values: Any, unit: Unit, is_difference: bool = False) -> Any:
        """Like `converted`, for values of a name. If `units` lists that name, the dimensions must agree."""
        own = self.declared.get(name)
        if own and not is_same_dimension(own.dimension, unit.dimension):
            raise ProblemError(f"the units differ in dimension: {name} is counted in {own.text}, not in {unit.text}.")
        return self.converted(values, unit, is_difference or bool(own and not own.is_absolute))

    def label(self, unit: Unit) -> str:
        """The name of the system's unit for what was given in that unit."""
        alike = [own for own in self.declared.values() if own.dimension == unit.dimension]
        for candidate in (unit, *alike):
            if candidate.is_absolute == unit.is_absolute and self.counts_in(candidate):
                return candidate.text
        return self.spelled(unit.dimension)

    def spelled(self, dimension: Dimension) -> str:
        """The system's unit of this dimension as a product of base units, such as kg*mm/(min^3*K)."""
        powers = [(self._base_name(index), exponent) for index, exponent in enumerate(dimension)][::-1]
        above = [name + f"^{exponent:g}" * (exponent != 1) for name, exponent in powers if exponent > _SAME]
        below = [name + f"^{-exponent:g}" * (exponent != -1) for name, exponent in powers if exponent < -_SAME]
        divisor = f"/({'*'.join(below)})" if len(below) > 1 else "".join(f"/{name}" for name in below)
        return ("*".join(above) or "1") + divisor

    def _base_name(self, index: int) -> str:
        """SI's name of a base unit, or the declared one, or else its size in SI."""
        si_name = list(_SI.values())[index]
        if math.isclose(self.bases[index], 1, rel_tol=_SAME):
            return si_name
        dimension = read_unit(si_name).dimension
        declared = (unit.text for unit in self.declared.values() if unit.dimension == dimension)
        return next(declared, f"({self.bases[index]:g} {si_name})")


def _rounded(factor: float) -> float:
    return float(f"{factor:.{_DIGITS}g}")


def unit_system(texts: Mapping[str, str]) -> UnitSystem:
    """The coherent system in which each name has its unit. Raises ProblemError if there is none."""
    declared: dict[str, Unit] = {}
    for name, text in texts.items():
        with blaming(origin_of(text)):
            declared[str(name)] = read_unit(str(text))
            bases = _base_sizes(tuple(declared.items()))
            zero = _common_zero(declared)
    return UnitSystem(declared, bases, zero)


@lru_cache(maxsize=256)
def _base_sizes(declared: tuple[tuple[str, Unit], ...]) -> tuple[float, ...]:
    """The base units in SI. Each declared unit is one linear equation for their logarithms."""
    *earlier, (name, last) = declared
    candidates = [(unit.dimension, math.log(unit.factor)) for _, unit in declared]
    candidates += [(tuple(row), 0.0) for row in np.eye(len(_SI))]
    rows: list[Dimension] = []
    logarithms = []
    for dimension, logarithm in candidates:
        if np.linalg.matrix_rank(np.array([*rows, dimension])) > len(rows):
            rows.append(dimension)
            logarithms.append(logarithm)
    solved = np.linalg.solve(np.array(rows), logarithms)
    if abs(np.dot(last.dimension, solved) - math.log(last.factor)) > _SAME:
        if last.dimension == DIMENSIONLESS:
            raise ProblemError(f"in a system of units, {name} is a pure number or in rad, and not in {last.text}.")
        related = [item for item in earlier if np.dot(np.abs(item[1].dimension), np.abs(last.dimension))]
        others = ", ".join(f"{other} in {unit.text}" for other, unit in related)
        share = math.exp(np.dot(last.dimension, solved)) / last.factor
        raise ProblemError(
            f"these units fit no one system: with {others}, {name} would be counted in {share:.6g} {last.text}. "
            "Choose units that follow from each other without a factor."
        )
    # A base that is declared keeps its exact size, which its logarithm has rounded.
    exact = {unit.dimension: unit.factor for _, unit in declared}
    return tuple(exact.get(tuple(row), math.exp(value)) for row, value in zip(np.eye(len(_SI)), solved))


def _common_zero(declared: Mapping[str, Unit]) -> float:
    """The zero, in kelvin, that all absolute temperatures share."""
    absolute = {name: unit for name, unit in declared.items() if unit.is_absolute}
    zeros = {unit.zero for unit in absolute.values()}
    if len(zeros) > 1:
        listed = ", ".join(f"{name} in {unit.text}" for name, unit in absolute.items())
        raise ProblemError(
            f"these units fit no one system, since their zeros differ: {listed}. "
            "A difference of temperatures is in delta_degC or delta_degF."
        )
    return zeros.pop() if zeros else 0.0
