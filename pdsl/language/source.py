"""Brings the keys of a file or of `Problem(...)` into one shape, in which all mathematics is text.

That shape is called the source. Its texts are located: each is a `Text`, a string that knows its file and line.
`blaming` gives such a place to any error that is raised inside it. Most private functions here check the value of
the key that they are named after, and return it in that shape.
"""

import math
import numbers
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import sympy
from sympy.core.function import AppliedUndef, UndefinedFunction

from pdsl.language import limits
from pdsl.language.calculus import Fields
from pdsl.language.errors import Origin, ProblemError, blaming, suggestion
from pdsl.language.mesh_file import MeshRecord, read_mesh
from pdsl.language.source_files import check_one_start, data_of, tables_of
from pdsl.language.sympy_input import input_to_text
from pdsl.language.syntax import EVENT_FORM, KEYWORDS, NAME, parse_line
from pdsl.language.text import Text, origin_of, tidy

_SYSTEMS = ("cartesian", "cylindrical", "spherical")
# Keys that no file holds: the number at which an infinite interval is cut off, and a mode's complex eigenvalue.
_SET_BY_SOLVERS = ("extent", "mode")
# Advice on keys that people expect.
_OTHER_KEYS = {
    **dict.fromkeys(("modes", "mode", "count", "near"), " That is said when solving: --modes 6 --near 10."),
    **dict.fromkeys(("history", "past"), " A history is a condition, as in 'u = 1 where t <= 0'."),
    **dict.fromkeys(("delay", "delays", "lags"), " A delay is written in the equation, as in u(t - tau)."),
}


def normalise(keys: Mapping[str, Any], folder: Path | None = None) -> dict[str, Any]:
    """The canonical source, with each text still located. Tables are read from `folder`, and inlined."""
    if not isinstance(keys, Mapping):
        raise ProblemError("a problem is a mapping with the keys 'domain', 'fields' and 'equations'.")
    source: dict[str, Any] = {}

    def with_fields(value: Any) -> Text:
        return as_text(value, source.get("fields"))

    readers: dict[str, Callable[[Any], Any]] = {
        "name": _free_text,
        "description": _free_text,
        "units": lambda value: _named(value, _unit, "x: mm"),
        "mesh": lambda value: read_mesh(value, folder),
        "domain": lambda value: _named(value, _interval, "x: [0, 1]"),
        "family": _names,
        "periodic": _names,
        "coordinates": _system,
        "region": lambda value: _named(value, as_text, "rim: x^2 + y^2 < 1"),
        "fields": lambda value: _fields(value, _coordinates(source)),
        "complex": _names,
        "eigenvalue": _eigenvalue,
        "parameters": lambda value: _named(value, _parameter, "k: 1"),
        "unknowns": _unknowns,
        "define": lambda value: _named(value, lambda item: _quantity(item, source.get("fields")), "f: sin(x)"),
        "tables": lambda value: tables_of(
            _named(value, lambda table: table, "q: flux.csv"), source, _coordinates(source), folder
        ),
        "equations": lambda value: _lines(_by_entries(value, source), with_fields),
        "conditions": lambda value: _lines(_by_entries(_as_equalities(value, with_fields), source), with_fields),
        "events": lambda value: _lines(_plain_events(value), with_fields),
        "guess": lambda value: _per_field(value, source),
        "exact": lambda value: _per_field(value, source),
        "noise": lambda value: _named(value, as_text, "T: 0.1") if _is_named(value) else as_text(value),
        "data": lambda value: data_of(value, source, _coordinates(source), folder),
        "extent": _solvers_number,
        "mode": lambda value: list(map(_solvers_number, _interval(value))),
    }
    for key in keys:
        if key not in readers or (key in _SET_BY_SOLVERS and isinstance(key, Text)):
            listed = [name for name in readers if name not in _SET_BY_SOLVERS]
            hint = _OTHER_KEYS.get(str(key)) or suggestion(str(key), listed) or f" The keys are {', '.join(listed)}."
            raise ProblemError(f"unknown key '{key}'.{hint}", origin_of(key))
    places = {key: origin_of(key) for key in keys}
    for key, reader in readers.items():
        if keys.get(key) is not None:
            with blaming(places[key]):
                if value := reader(keys[key]):
                    source[key] = value
    for key, example in (("domain", "{x: [0, 1]}"), ("fields", "u")):
        if key not in source and not (key == "domain" and "mesh" in source):
            file = next((place.file for place in places.values()), None)
            raise ProblemError(f"'{key}' is missing. Add a line such as '{key}: {example}'.", Origin("", file))
    check_one_start(source)
    return source


def plain(value: Any) -> Any:
    """A copy of a normalised source as plain JSON."""
    if isinstance(value, MeshRecord):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], float):  # a table's numbers
        return list(value)
    if isinstance(value, list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, str) else value


def as_text(value: Any, fields: Fields | None = None) -> Text:
    """Text, a number or sympy, as pdsl's text."""
    if isinstance(value, str):
        return tidy(value)
    if isinstance(value, sympy.Basic | UndefinedFunction | sympy.MatrixBase | sympy.NDimArray):
        return tidy(input_to_text(value, fields or {}))
    if hasattr(value, "magnitude") and hasattr(value, "units"):  # a quantity of pint's
        return tidy(f"{as_text(value.magnitude)} {value.units:~C}")
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if not abs(value) <= sys.float_info.max:  # type: ignore[operator]
            raise ProblemError("a constant must be a finite real number.")
        return Text(str(value) if isinstance(value, numbers.Rational) else repr(float(value)))
    if isinstance(value, numbers.Complex) and not isinstance(value, bool):
        number = complex(value)
        return Text(f"({as_text(number.real)} {'-' if number.imag < 0 else '+'} {as_text(abs(number.imag))}j)")
    if isinstance(value, bool):
        raise ProblemError(f"expected mathematics, not {value}. In Python, write sympy.Eq(a, b) rather than a == b.")
    if isinstance(value, Mapping) and value:
        raise ProblemError("expected an expression, but a ':' makes this a mapping.", _origin(next(iter(value))))
    found = "nothing" if value is None else f"a {type(value).__name__}"
    raise ProblemError(f"expected a number or an expression, but found {found}.")


def _quantity(value: Any, fields: Fields | None = None, depth: int = 0) -> Text:
    """Like `as_text`, but a list is a vector, and a list of lists a tensor."""
    if not _is_list(value):
        return as_text(value, fields)
    if not len(value) or depth >= limits.RANK:
        raise ProblemError("a vector is a list of its components, as in [u, v], and a tensor is a list of rows.")
    items = [_quantity(item, fields, depth + 1) for item in value]
    return Text(f"[{', '.join(items)}]", items[0].file, items[0].line)


def _parameter(value: Any) -> Text:
    if _is_list(value):
        raise ProblemError("a parameter is one number. A vector, such as [0, -g], belongs under 'define'.")
    return _bound(value)


def _unit(value: Any) -> Text:
    """The text of a unit, which may also be one of pint's own."""
    return as_text(f"{value:~C}" if hasattr(value, "dimensionality") else value)


def _coordinates(source: Mapping[str, Any]) -> list[str]:
    """The names of all coordinates, a mesh's first."""
    of_mesh = source["mesh"].coordinates if "mesh" in source else ()
    return [*of_mesh, *(str(name) for name in source.get("domain", ()) if name not in of_mesh)]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | sympy.Tuple) or bool(getattr(value, "ndim", False))


def _origin(value: Any) -> Origin | None:
    return origin_of(value) if isinstance(value, Text) and value.line else None


def _items(value: Any) -> list[Any]:
    """A list's items, or a lone value as a list of one."""
    return list(value) if _is_list(value) or isinstance(value, sympy.MatrixBase) else [value]


def _lines(value: Any, reader: Callable[[Any], Text]) -> list[Text]:
    """The texts of a list of equations or conditions, each made by `reader`. Empty items are dropped."""
    if len(_items(value)) > limits.LINES:
        raise ProblemError(f"this list is past the limit of {limits.LINES} lines.")
    return [reader(item) for item in _items(value) if item is not None]


def _plain_events(value: Any) -> Any:
    """The events, of which each must be a line and not a mapping."""
    if any(isinstance(item, Mapping) for item in _items(value)):
        raise ProblemError(f"{EVENT_FORM}. It is one line of text, with no ':'.")
    return value


def _by_entries(value: Any, source: Mapping[str, Any]) -> list[Any]:
    """The lines, with sympy's equations between matrices taken apart. One between vectors of space stays whole."""
    space = [name for name in _coordinates(source) if name != "t" and name not in source.get("family", ())]
    lines = []
    for line in _items(value):
        sides = [side.doit(deep=False) for side in line.args] if isinstance(line, sympy.Equality) else []
        if not sides or not all(getattr(side, "is_Matrix", False) for side in sides):
            lines.append(line)
            continue
        left, right = (sympy.Matrix(side) for side in sides)
        if left.shape != right.shape:
            raise ProblemError(f"the sides of this equation have the shapes {left.shape} and {right.shape}.")
        if set(left.shape) - {1} == {len(space)}:
            lines.append(sympy.Eq(left, right, evaluate=False))
        else:
            lines += [sympy.Eq(*pair, evaluate=False) for pair in zip(left, right)]
    return lines


def _as_equalities(value: Any, reader: Callable[[Any], Text]) -> Any:
    """From Python, conditions may be a dict of their two sides, as sympy's `dsolve` takes them."""
    if not isinstance(value, Mapping) or all(isinstance(key, Text) for key in value):
        return value
    lines = []
    for key, item in value.items():
        if getattr(key, "is_Matrix", False):
            lines.append(sympy.Eq(key, sympy.Matrix(item), evaluate=False))
            continue
        text = reader(key)
        end = parse_line(text).left.span[1]  # any 'on' or 'where' follows the right side
        lines.append(f"{text[:end]} = {reader(item)}{text[end:]}")
    return lines


def _name(value: Any) -> Text:
    """Text or a sympy symbol as a name. What is not one gets a hint at the likely slip."""
    name = as_text(value.func if isinstance(value, AppliedUndef) else value)
    if name in KEYWORDS:
        raise ProblemError(f"'{name}' is a word of the language, and cannot be a name.", _origin(name))
    if not re.fullmatch(NAME, name):
        hint = "A name starts with a letter, and holds letters, digits and '_'."
        if ":" in name or "=" in name:
            hint = "Write 'name: value', with a colon and a space."
        elif "," in name:
            hint = f"Write a list in brackets: [{name}]."
        elif name[:1].isdigit():
            hint = "If it is part of a number, write a decimal point and no commas."
        elif "(" in name:
            hint = "Leave out the arguments."
        raise ProblemError(f"'{name}' is not a name. {hint}", _origin(name))
    return name


def _names(value: Any) -> list[Text]:
    """One name or a list of them, none twice."""
    names: dict[Text, None] = {}
    for name in map(_name, _items(value)):
        if name in names:
            raise ProblemError(f"'{name}' is given twice.", _origin(name))
        names[name] = None
    return list(names)


def _named(value: Any, reader: Callable[[Any], Any], example: str) -> dict[Text, Any]:
    """A mapping, or a list of mappings, with each value put through `reader`."""
    parts = [part for part in _items(value) if part is not None]
    if not all(isinstance(part, Mapping) for part in parts):
        raise ProblemError(f"expected names with their values, as in {{{example}}}.", _origin(parts[0]))
    pairs = [pair for part in parts for pair in part.items()]
    result = {}
    for name, (_, item) in zip(_names([key for key, _ in pairs]), pairs):
        with blaming(origin_of(name)):
            result[name] = reader(item)
    return result


def _interval(value: Any) -> list[Text]:
    """Returns the two bounds of an interval as texts."""
    if len(bounds := _items(value)) != 2:
        hint = " Write decimals with a point." if len(bounds) > 2 else ""
        raise ProblemError(f"an interval is two bounds in square brackets, as in [0, 1].{hint}")
    return [_bound(bound) for bound in bounds]


def _bound(value: Any) -> Text:
    """A bound or a parameter as text. Python's infinity, and YAML's `.inf`, read as the language's."""
    if isinstance(value, float) and abs(value) == math.inf:
        return Text(str(float(value)))
    text = as_text(value)
    return Text(text.lower().replace(".", ""), text.file, text.line) if re.fullmatch(r"[-+]?\.(?i:inf)", text) else text


def _solvers_number(value: Any) -> float:
    try:
        return float(as_text(value))
    except ValueError:
        raise ProblemError(f"expected a number, but found '{value}'.") from None


def _free_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ProblemError("expected text. Put it in quotes if it holds ': ' or starts with a bracket.")
    return value.strip()


def _system(value: Any) -> Text:
    if (system := as_text(value)).lower() not in _SYSTEMS:
        raise ProblemError(f"'coordinates' is one of {', '.join(_SYSTEMS)}.{suggestion(system, _SYSTEMS)}")
    return Text(system.lower(), system.file, system.line)


def _fields(value: Any, coordinates: list[str]) -> dict[Text, list[Text]]:
    """Each field with its coordinates, which are all of them unless given."""

    def with_coordinates(item: Any) -> Any:
        if isinstance(item, Mapping):
            return item
        if isinstance(item, str) and (call := re.fullmatch(rf"({NAME}) ?\(([\w, ]*)\)", item)):  # as in s(t)
            origin = origin_of(item)
            return {Text(call[1], origin.file, origin.line): re.findall(r"\w+", call[2])}
        return {_name(item): item.args if isinstance(item, AppliedUndef) else coordinates}

    return _named([with_coordinates(item) for item in _items(value)], _names, "T: [x, t]")


def _per_field(value: Any, source: Mapping[str, Any]) -> dict[Text, Text]:
    """Formulas by field. With one field, the formula may stand alone."""
    if not isinstance(value, Mapping | list | tuple) and len(source.get("fields", ())) == 1:
        return dict.fromkeys(source["fields"], as_text(value))
    return _named(value, _quantity, "u: sin(x)")


def _is_named(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def _eigenvalue(value: Any) -> Text | None:
    """The name of the eigenvalue, alone or in a list of one."""
    items = _items(value)
    if len(items) > 1 or isinstance(value, Mapping) or not all(re.fullmatch(NAME, as_text(item)) for item in items):
        raise ProblemError(
            "'eigenvalue' takes the name of one constant, as in 'eigenvalue: omega'. The equations may hold its "
            "powers. Where to look, and for how many, is said when solving: --modes 6 --near 10."
        )
    return _name(items[0]) if items else None


def _unknowns(value: Any) -> dict[Text, Any]:
    """The entries of the unknowns. A bare name may be meant as an eigenvalue."""
    for name in (item for item in _items(value) if isinstance(item, str | sympy.Symbol)):
        raise ProblemError(
            f"expected names with their values, as in {{{name}: {{guess: 1}}}}, to fit it to data. "
            f"If it is an eigenvalue, write 'eigenvalue: {name}' instead."
        )
    return _named(value, _unknown, "k: {guess: 1}")


def _unknown(value: Any) -> dict[str, Any]:
    """The entry of one unknown, with its keys checked.

    `of` lists a function's arguments, and `length` is the correlation length of its random draws. `each` names the
    column of the data that separates experiments, each of which gets its own value. `member` marks one such value.
    """
    readers: dict[str, Callable[[Any], Any]] = {
        "guess": as_text,
        "range": _interval,
        "of": _names,
        "length": as_text,
        "each": _name,
        "prior": _prior,
        "member": _member,
    }
    example = "as in {guess: 1, range: [0.01, 10]}"
    if not isinstance(value, Mapping):
        raise ProblemError(f"an unknown needs a guess, a range or both, {example}. For modes, use 'eigenvalue'.")
    for key in value:
        if key not in readers:
            hint = suggestion(str(key), readers) or f" The keys are {', '.join(list(readers)[:-1])}."
            raise ProblemError(f"an unknown has no key '{key}'.{hint}", _origin(key))
    entry = {key: reader(value[key]) for key, reader in readers.items() if value.get(key) is not None}
    if entry.keys().isdisjoint({"guess", "range"}):
        raise ProblemError(f"an unknown needs a guess, a range or both, {example}.")
    if "of" in entry and not 1 <= len(entry["of"]) <= limits.FUNCTION_ARGUMENTS:
        raise ProblemError(f"an unknown function has from 1 to {limits.FUNCTION_ARGUMENTS} arguments.")
    if "length" in entry and "of" not in entry:
        raise ProblemError("'length' belongs to an unknown function. Add 'of', as in 'of: [x]'.")
    if "of" in entry and not entry.keys().isdisjoint({"each", "prior"}):
        raise ProblemError("'each' and 'prior' belong to an unknown constant, and not to a function.")
    return entry


def _prior(value: Any) -> dict[str, Text]:
    if not isinstance(value, Mapping) or set(value) != {"mean", "sd"}:
        raise ProblemError("a prior is a mean and a standard deviation, as in {mean: 1, sd: 0.1}.")
    return {key: as_text(value[key]) for key in ("mean", "sd")}


def _member(value: Any) -> dict[str, Any]:
    """The mark of an unknown that `each` has written out. Only a canonical source holds one."""
    if not isinstance(value, Mapping) or set(value) != {"of", "column", "label"} or isinstance(value["label"], Text):
        raise ProblemError("for one value in each experiment, name their column, as in 'each: Subject'.")
    return dict(value)
