"""The values behind a problem's names. Each is worked out when first needed, so they may come in any order.

A source is the mapping of an equation file's keys to their values. To lower a text is to turn it into sympy
expressions. An unknown is a constant or a function that is to be fitted to data, and a `Series` is such a function's
expansion. An expanded expression has its derivatives carried out. A level is a level-set function: a comparison
holds where its level is positive. A `Use` records how a text meets a coordinate, such as fixed at a number.
`precise` evaluates in 200 digits.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from sympy import Expr, Float

from pdsl.language import limits
from pdsl.language.arithmetic import NOT_FINITE, SOUND, unrounded
from pdsl.language.bounds import EXTENT_FACTOR, check_may_move, finite_interval, infinite_sign
from pdsl.language.calculus import Calculus
from pdsl.language.complex_parts import IMAGINARY, ComplexSplitter
from pdsl.language.environment import Use, Value
from pdsl.language.errors import ProblemError, blaming, outside
from pdsl.language.frame import OrthonormalFrame, refuse_undefined
from pdsl.language.logic import Truth
from pdsl.language.lowering import Lowering
from pdsl.language.names import Names
from pdsl.language.nearness import Nearness
from pdsl.language.numeric import evaluator
from pdsl.language.precise import Precise, absorbs_overflow, is_finite, precise
from pdsl.language.quantities import Quantities
from pdsl.language.statement import NEARNESS, Statement, Table, Unknown
from pdsl.language.symbols import If, Series, nonlocal_terms, symbol, symbols_in
from pdsl.language.syntax import parse_value
from pdsl.language.tensors import Quantity, componentwise
from pdsl.language.text import origin_of
from pdsl.language.unknowns import read_unknown
from pdsl.language.vector_calculus import VectorCalculus

_PLAIN_NUMBER = re.compile(r"[0-9]+\.?[0-9]*([eE][-+]?[0-9]+)?")


def _as_curves(name: str, entry: Mapping[str, Any]) -> list[Table]:
    """A table of the source. One of several arguments becomes its values in a row, and then each argument's points.

    Each argument's `Table` maps its points to their positions 0, 1, 2, ..., between which the values are interpolated.
    """
    if not isinstance(entry["points"][0], list):
        return [Table(str(name), tuple(entry["points"]), tuple(entry["values"]))]

    def counting(items: Sized) -> tuple[float, ...]:
        return tuple(map(float, range(len(items))))

    values = entry["values"]
    while isinstance(values[0], list):
        values = [value for row in values for value in row]
    axes = [Table(str(name), tuple(points), counting(points)) for points in entry["points"]]
    return [Table(str(name), counting(values), tuple(values)), *axes]


class Scope:
    """Holds a normalised source, and is the `Environment` in which its texts are lowered."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        """Reads the declarations and converts any units. No value is worked out yet."""
        self.names: Names = Names(source)
        self.quantities = Quantities(source, self.names) if "units" in source else None
        self.written = source
        self.source: Mapping[str, Any] = self.quantities.bare if self.quantities else source  # with no unit in a text
        self.statement: Statement | None = None  # once its equations are read
        self.calculus = Calculus(self.names.fields, self.names.space)
        self.splitter = ComplexSplitter(self.calculus, self.names.complex_fields)
        self.frame = OrthonormalFrame(self.names.space, source.get("coordinates"))
        self.vectors = VectorCalculus(self.calculus, self.frame)
        self.tables = tuple(part for item in source.get("tables", {}).items() for part in _as_curves(*item))
        self.used: set[str] = set()  # the names that some text has mentioned
        self.spelled: dict[tuple[str, float], Expr] = {}  # how each place was last written, such as L for x = 0.1
        self.placing: set[str] = set()  # the unknowns whose guesses were used as numbers
        self.farthest = 0.0  # of the places beyond the first cut of an infinite interval, which must then be moved
        self._parameters: dict[str, float] = {}
        self._precise: dict[str, Precise] = {}  # by the text of a constant
        self._unknowns: dict[str, Unknown] = {}
        self._formulas: dict[str, Expr] = {}
        self._intervals: dict[str, tuple[float, float]] = {}
        self._definitions: dict[tuple[str, frozenset[str]], tuple[Value, set[Use]]] = {}
        self._may_substitute = "unknowns" in source or "eigenvalue" in source or bool(self.names.complex_fields)
        self._pending: list[str] = []

    def parameter(self, name: str) -> float:
        """The value of a parameter, or the guess of an unknown constant."""
        if self.names.kinds[name] != "parameter":
            return self.unknown(name).guess
        if name not in self._parameters:
            with self._resolving(name):
                self._parameters[name] = self._constant(self.source["parameters"][name])
        return self._parameters[name]

    def unknown(self, name: str) -> Unknown:
        """What the source declares about an unknown."""
        if name not in self._unknowns:
            with self._resolving(name):
                self._unknowns[name] = read_unknown(self, name)
        return self._unknowns[name]

    def constant(self, name: str) -> Expr:
        """A parameter's symbol, or its formula if it is complex, or must move with unknowns or the eigenvalue."""
        if not self._may_substitute or self.names.kinds[name] != "parameter":
            return symbol(name)
        if name not in self._formulas:
            with self._resolving(name):
                formula = self.formula(self.source["parameters"][name])
                if not self.lacks_value(real := self.splitter.split(formula).whole()):  # as in abs(1 + 1j)
                    formula = real
            self._formulas[name] = formula if self._unknowns_in(formula) or self.lacks_value(formula) else symbol(name)
        return self._formulas[name]

    def lacks_value(self, formula: Expr) -> bool:
        """Whether it is a constant that stands for no real number, since it is complex or holds the eigenvalue."""
        varying = {atom.name for atom in symbols_in(formula) if not self._is_constant(atom.name)}
        return bool(varying) and varying <= {IMAGINARY.name, self.names.eigenvalue, f"im({self.names.eigenvalue})"}

    def known(self, text: str) -> float:
        """The value of a constant that follows from no unknown."""
        if names := self._unknowns_in(self.expression(text)):
            raise ProblemError(f"this cannot depend on the unknown {min(names)}.", origin_of(text))
        return self._constant(text)

    def note_placing(self, expression: Expr) -> None:
        """Records that the expression's value decides where something holds."""
        if expression.has(Series):
            raise ProblemError("an unknown function cannot decide where something holds.")
        self.placing |= self._unknowns_in(expression)

    def _unknowns_in(self, expression: Expr) -> set[str]:
        """The names of the unknown constants that the expression holds."""
        return {atom.name for atom in symbols_in(expression)} & set(self.source.get("unknowns", ()))

    def interval(self, coordinate: str) -> tuple[float, float]:
        """The bounds of a coordinate, from the domain or from the mesh's extent."""
        if self.names.mesh is not None and coordinate in self.names.mesh_coordinates:
            lower, upper = self.names.mesh.extent[self.names.mesh_coordinates.index(coordinate)]
            return float(lower), float(upper)
        if coordinate not in self._intervals:
            texts = self.source["domain"][coordinate]
            with self._resolving(coordinate):
                lower, upper = (self._bound(coordinate, text, side) for text, side in zip(texts, (-1, 1)))
            if not lower < upper or (upper - lower == math.inf and math.isfinite(lower) and math.isfinite(upper)):
                message = f"{coordinate} must run from a lower to a higher bound, not from {lower:g} to {upper:g}."
                raise ProblemError(message, origin_of(texts[1]))
            self._intervals[coordinate] = lower, upper
        return self._intervals[coordinate]

    def _bound(self, coordinate: str, text: str, side: int) -> float:
        """The number for one bound. If that moves, it is the infinity of its side, and its expression is noted."""
        if sign := infinite_sign(self.names, parse_value(text)):
            return sign * self.extent()
        if (value := self._fixed_bound(text)) is not None:
            return value
        with blaming(origin_of(text)):
            check_may_move(self.names, coordinate, bound := self.expression(text))
        self.calculus.moving[coordinate, side * math.inf] = bound
        return side * math.inf

    def _fixed_bound(self, text: str) -> float | None:
        """The value of a bound that is finite and does not move."""
        if _PLAIN_NUMBER.fullmatch(text):
            return self._constant(text)
        if infinite_sign(self.names, parse_value(text)) or self.value(bound := self.expression(text)) is None:
            return None
        self.note_placing(bound)
        return self._constant(text)

    def moving_bounds(self, coordinate: str) -> tuple[Expr, Expr] | None:
        """The two bounds of a coordinate as expressions, if one of them moves."""
        ends = self.interval(coordinate)
        if all(map(math.isfinite, ends)):
            return None
        lower, upper = (self.calculus.moving.get((coordinate, end), Float(end)) for end in ends)
        return lower, upper

    @cached_property
    def infinite(self) -> dict[str, tuple[bool, bool]]:
        """Which of its bounds are written as inf, for each coordinate that has such a bound."""
        found = {}
        for name, texts in self.source.get("domain", {}).items():
            lower, upper = (bool(infinite_sign(self.names, parse_value(text))) for text in texts)
            if lower or upper:
                found[str(name)] = lower, upper
        return found

    def extent(self) -> float:
        """The number that inf stands for: the source's, or else a first cut well beyond the finite bounds."""
        if not self.infinite:
            raise ProblemError("inf belongs to an infinite interval, such as 'x: [0, inf]', and the domain has none.")
        if "extent" in self.source:
            return float(self.source["extent"])
        bounds = [self._fixed_bound(text) for name in self.infinite for text in self.source["domain"][name]]
        return EXTENT_FACTOR * max(1.0, *(abs(bound or 0) for bound in bounds))

    def nearness(self) -> Nearness:
        """The distances within which a face counts as lying on a level."""
        return Nearness({name: finite_interval(*self.interval(name)) for name in self.names.space}, self.names.space)

    def may_be_inequality(self, name: str) -> bool:
        """Whether a name's text has the form of one. This is much quicker than finding its value."""
        if name in self.names.volumes:
            return True
        text = self.source["define"][name]
        if not re.search(r"[<>]|\b(and|or|not)\b|^[\w() ]+$", text):
            return False
        node = parse_value(text)
        while node.kind == "group":
            node = node.parts[0]
        return node.kind in ("comparison", "negation", "all", "any", "name")

    def part(self, name: str) -> Expr | None:
        """The level, positive inside, of a mesh's volume or of a defined inequality of space. Other names give None."""
        if name in self.names.volumes:
            return self.names.volume_level(name)
        if self.names.kinds.get(name) != "defined name" or not isinstance(truth := self.definition(name)[0], Truth):
            return None
        level = self.calculus.expand(truth.level())
        names = {atom.name for atom in symbols_in(level)}
        others = [name for name in names - set(self.names.space) if not self._is_constant(name)]
        if others or names.isdisjoint(self.names.space) or nonlocal_terms(level) or level.has(Series):
            return None
        return level

    def standalone_definitions(self) -> dict[str, Value]:
        """The values of the defined names that have been read outside any integral."""
        read = {name: value for (name, bound), (value, _) in self._definitions.items() if not bound}
        return {str(name): read[name] for name in self.source.get("define", ()) if name in read}

    def _is_constant(self, name: str) -> bool:
        return self.names.kinds.get(name) in ("parameter", "constant to identify")

    def definition(self, name: str, bound: frozenset[str] = frozenset()) -> tuple[Value, set[Use]]:
        """A defined name, which may mention the variables of the integrals around it.

        Returns its value, and its uses of coordinates. `bound` names those variables.
        """
        if (name, bound) not in self._definitions:
            if len(self._definitions) >= limits.DEFINITIONS:
                raise ProblemError(f"this expands defined names past the limit of {limits.DEFINITIONS}.")
            with self._resolving(name):
                text = self.source["define"][name]
                lowering = Lowering(self, text, bound)
                self._definitions[name, bound] = lowering.value(parse_value(text)), lowering.uses
        return self._definitions[name, bound]

    def expression(self, text: str, bound: frozenset[str] = frozenset()) -> Expr:
        """A lone real expression, expanded."""
        with blaming(origin_of(text)):
            return self.splitter.real(self.formula(text, bound))

    def formula(self, text: str, bound: frozenset[str] = frozenset()) -> Expr:
        """A lone expression, expanded, which may be complex."""
        written = Lowering(self, text, bound).scalar(parse_value(text))
        with blaming(origin_of(text)):
            return self.checked(self.calculus.expand(written))

    def quantity(self, text: str) -> Quantity:
        """A lone number, vector or tensor, expanded."""
        written = Lowering(self, text).quantity(parse_value(text))
        with blaming(origin_of(text)):
            return componentwise(lambda entry: self.checked(self.calculus.expand(entry)), written)

    def value(self, expression: Expr) -> float | None:
        """The value of an expression of parameters, or None if it depends on anything else."""
        if expression.is_Number:
            return float(expression)
        names = [atom.name for atom in symbols_in(expression)]
        if not all(map(self._is_constant, names)) or expression.has(Series) or nonlocal_terms(expression):
            return None
        return evaluator(expression, self.tables)({name: self.parameter(name) for name in names})

    def reaches(self, coordinate: str, value: float) -> bool:
        """Whether a place lies beyond the first cut of an infinite interval. If so, it is noted in `farthest`."""
        is_cut_off = self.infinite.get(coordinate, (False, False))[value > 0]
        if is_beyond := is_cut_off and "extent" not in self.source and abs(value) >= self.extent():
            self.farthest = max(self.farthest, abs(value))
        return is_beyond

    def place(self, coordinate: str, value: float) -> float:
        """The value, which must lie within the coordinate's interval. One within rounding of a bound is that bound."""
        lower, upper = self.interval(coordinate)
        if self.reaches(coordinate, value):
            return value
        for bound in (lower, upper):
            if abs(value - bound) <= NEARNESS * (upper - lower if upper - lower < math.inf else abs(value)):
                return bound
        if not lower < value < upper:
            raise ProblemError(outside(coordinate, value, lower, upper))
        return value + 0.0

    def checked(self, expression: Expr) -> Expr:
        """The expression, once its constant parts are known to be finite at the parameters' values."""
        if self.frame.angles:
            refuse_undefined(expression)
        parts = [expression]
        while parts:
            part = parts.pop()
            if not part.args:
                continue
            if (value := self.value(part)) is not None:
                if not math.isfinite(value) and not self._is_harmless_overflow(part, expression):
                    raise ProblemError(self._not_finite(part))
            elif isinstance(part, If) and (level := self.value(part.args[0])) is not None:
                parts += [part.args[0], part.args[1 if level > 0 else 2]]
            else:
                parts += part.args
        return expression

    def _is_harmless_overflow(self, constant: Expr, whole: Expr) -> bool:
        """Whether only float64 fails to hold it, as cosh(m*L) in cosh(m*x)/cosh(m*L)."""
        return absorbs_overflow(whole) and is_finite(self._precise_value(constant))

    def _precise_value(self, constant: Expr) -> Precise:
        """An expression of parameters, evaluated in many digits."""
        return precise(constant, {a.name: self.precise_parameter(a.name) for a in symbols_in(constant)}, self.tables)

    def precise_parameter(self, name: str) -> Precise:
        """A parameter in many digits, from its formula."""
        value = self.parameter(name)
        if self.names.kinds[name] != "parameter":
            return value
        return self._precise.get(self.source["parameters"][name], value)

    def _not_finite(self, constant: Expr) -> str:
        """The message for a constant that has no finite value, with the parameters in it."""
        names = sorted(atom.name for atom in symbols_in(constant))
        values = ", ".join(f"{name} = {self.parameter(name):g}" for name in names)
        if not values:
            return NOT_FINITE
        return f"with {values}, part of this is not a finite real number."

    def _constant(self, text: str) -> float:
        """The value of a text of parameters, mended in many digits if float64 loses some by cancellation."""
        if _PLAIN_NUMBER.fullmatch(text) and math.isfinite(float(text)):  # most constants are, and need no parsing
            return float(text) + 0.0
        if (value := self.value(constant := self.expression(text))) is None:
            message = "this must be a number or an expression of parameters. What varies belongs under 'define'."
            raise ProblemError(message, origin_of(text))
        if parse_value(text).kind != "number":
            with unrounded():
                constant = Lowering(self, text).real(parse_value(text), "this")
            self._precise[text] = exact = self._precise_value(self.calculus.expand(constant))
            # Otherwise the value stays as it is, so that it equals the same formula written elsewhere.
            if is_finite(exact) and not math.isclose(value, exact, rel_tol=SOUND):
                value = float(exact)
        if not math.isfinite(value):
            raise ProblemError(self._not_finite(constant), origin_of(text))
        return value + 0.0

    @contextmanager
    def _resolving(self, name: str) -> Iterator[None]:
        """Marks a name as being worked out, so that a circle of definitions is found."""
        if name in self._pending:
            circle = " -> ".join([*self._pending[self._pending.index(name) :], name])
            raise ProblemError(f"'{name}' is defined in terms of itself: {circle}.")
        if len(self._pending) >= limits.NESTING:
            raise ProblemError(f"names refer to each other past the limit of {limits.NESTING} levels.")
        self._pending.append(name)
        try:
            yield
        finally:
            self._pending.pop()
