"""Numbers that carry a unit, as in `k: 35 W/(m*K)`, and their conversion to the problem's system.

A source is the mapping of an equation file's keys to their values. The `system` is the coherent system of units in
which the problem counts all its numbers. A bare number has no unit, and is counted in that system. The noise is a
formula for the standard deviation of the measurements.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from pdsl.language.errors import ProblemError, blaming, suggestion
from pdsl.language.names import Names
from pdsl.language.syntax import KEYWORDS, NAME
from pdsl.language.text import Text, origin_of
from pdsl.language.units import Unit, UnitSystem, is_same_dimension, read_unit, unit_system

_NUMBER = r"(?>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_QUANTITY = re.compile(rf"({_NUMBER})( ?(?:[^\W\d]|[°%/]).*| 1 ?/.*)")


def split_quantity(text: str, declared: Collection[str]) -> tuple[str, str] | None:
    """The number and the unit of a text such as `35 W/(m*K)`, or None if it is an expression."""
    match = _QUANTITY.fullmatch(text)
    if not match or re.match(r"j\b", match[2]):  # 0.2j is an imaginary number
        return None
    unit = match[2].strip()
    words = re.findall(NAME, unit)
    is_division = unit.startswith("/") and (not words or any(word in declared or word == "pi" for word in words))
    if is_division or re.match(r"/.*\w\(", unit):  # as 2/L and 1/sqrt(3) are
        return None
    return match[1], unit


def names_poisson(text: str, declared: Collection[str]) -> bool:
    """Whether a noise is the word that stands for Poisson's law of counts, and not a formula."""
    return text.strip().lower() == "poisson" and text.strip() not in declared


def columns_in_noise(text: str, declared: Collection[str]) -> list[str]:
    """The names in a noise that the problem does not declare, and that are therefore columns of the data."""
    if split_quantity(text, declared) or names_poisson(text, declared):
        return []
    names = re.findall(rf"(?<![\w.])((?>{NAME}))(?! ?\()", text)
    return [name for name in dict.fromkeys(names) if name not in (*declared, *KEYWORDS, "pi", "π")]


class Quantities:
    """A source's `units`, applied. `bare` is the source with each number that carried a unit converted."""

    def __init__(self, source: Mapping[str, Any], names: Names) -> None:
        """Finds the system of units, and converts the bounds, the parameters, the unknowns and the noise to it."""
        self._names = names
        for name in source["units"]:
            if name not in names.kinds:
                hint = suggestion(name, names.kinds)
                raise ProblemError(f"'{name}' in 'units' is not a name of this problem.{hint}", origin_of(name))
        self.system: UnitSystem = unit_system(source["units"])
        self.units: dict[str, Unit] = dict(self.system.declared)  # and those that parameters and bounds were given in
        self.bare = dict(source)
        for key in ("domain", "parameters", "unknowns"):
            if key in source:
                self.bare[key] = {name: self._entry(name, entry) for name, entry in source[key].items()}
        if isinstance(noise := source.get("noise"), Mapping):
            self.bare["noise"] = {name: self._deviation(name, text) for name, text in noise.items()}
        elif noise is not None:
            columns = [name for name in source["fields"] if len(source["fields"]) == 1]
            self.bare["noise"] = self._deviation("".join(columns), noise)

    def labels(self) -> dict[str, str]:
        """What each name with a unit is counted in."""
        return {name: self.system.label(unit) for name, unit in self.units.items()}

    def _entry(self, name: str, entry: Any) -> Any:
        """A name's value, its bounds or the keys of an unknown, converted."""
        if isinstance(entry, Mapping):
            return {key: self._key_of_unknown(name, key, item) for key, item in entry.items()}
        if isinstance(entry, list):
            return [self._value(name, bound) for bound in entry]
        return self._value(name, entry)

    def _key_of_unknown(self, name: str, key: str, item: Any) -> Any:
        """Returns the item under one key of an unknown's entry, with its numbers converted."""
        if key in ("guess", "range"):
            return self._entry(name, item)
        if key == "prior":
            return {"mean": self._value(name, item["mean"]), "sd": self._deviation(name, item["sd"])}
        return self._deviation("", item) if key == "length" else item

    def _value(self, name: str, text: str) -> str:
        """A value of this name as a bare number. The first unit that a name is given sets its dimension."""
        if not (quantity := split_quantity(text, self._names.kinds)):
            return text
        with blaming(origin_of(text)):
            unit = read_unit(quantity[1])
            _check_same_dimension(name, self.units.setdefault(str(name), unit), unit)
            return _in_place_of(text, self.system.converted_for(name, float(quantity[0]), unit))

    def _deviation(self, name: str, text: str) -> str:
        """A spread of this name's values as a bare number. A temperature is then a difference."""
        if not (quantity := split_quantity(text, self._names.kinds)):
            return text
        with blaming(origin_of(text)):
            value = self.system.converted_for(name, float(quantity[0]), read_unit(quantity[1]), is_difference=True)
            return _in_place_of(text, value)


def _check_same_dimension(name: str, own: Unit, given: Unit) -> None:
    """Raises ProblemError if a value of this name is given in a unit of another dimension than its own."""
    if not is_same_dimension(own.dimension, given.dimension):
        raise ProblemError(f"the units differ in dimension: {name} is in {own.text}, not in {given.text}.")


def _in_place_of(text: str, value: float) -> Text:
    """Returns the value as text that cites the original's file and line. Raises ProblemError if it is infinite."""
    if abs(value) == float("inf"):
        raise ProblemError("a constant must be a finite real number.")
    origin = origin_of(text)
    return Text(repr(float(value)), origin.file, origin.line)


def refuse_bare_replacements(source: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Checks each number without a unit among new values of parameters."""
    for name, value in values.items():
        if re.fullmatch(_NUMBER, str(value).strip()):
            _check_may_be_bare(source, name, f"'{value} {{}}'")


def values_in_system(source: Mapping[str, Any], name: str, values: Any) -> Any:
    """An array of a parameter's values as bare numbers. It may be a quantity of pint's."""
    if not hasattr(values, "magnitude"):
        _check_may_be_bare(source, name, "pint.Quantity(values, '{}')")
        return values
    if "units" not in source:
        raise ProblemError(f"the values of {name} have a unit, but the problem has no key 'units'.")
    quantities = Quantities(source, Names(source))
    unit = read_unit(f"{values.units:~C}")
    _check_same_dimension(name, quantities.units.get(name, unit), unit)
    return quantities.system.converted_for(name, values.magnitude, unit)


def _check_may_be_bare(source: Mapping[str, Any], name: str, example: str) -> None:
    """A bare number for a parameter that is written in another unit than the system's could be meant in either."""
    text = source.get("parameters", {}).get(name, "")
    if "units" in source and (written := split_quantity(text, Names(source).kinds)):
        system = unit_system(source["units"])
        if not system.counts_in(unit := read_unit(written[1])):
            raise ProblemError(
                f"{name} is written in {unit.text}, while a bare number is in {system.label(unit)}. "
                f"Give its units, as in {example.format(unit.text)}."
            )
