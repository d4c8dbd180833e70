"""Dimensional analysis of a problem's lines, as they were written.

A name without a unit has an unknown dimension, and so has every term that holds it. A bare number is counted in the
problem's system, so it may stand for a quantity: in `T - 20`, in `100*sin(t/tau)` and in `0.01*u_xx`. Beside a constant
that has a unit, as in `2*k*T_xx`, it is taken for a pure number.

A `Node` of the syntax tree has a `kind`, its tokens as `words`, its children as `parts`, and its `span` in the text.
The `scope` holds the problem's declared names and works out their values. A `Dimension` holds the exponent of each
base unit, and a pure term is dimensionless. A level of temperature is a point on the scale, as opposed to a
difference.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

from pdsl.language.errors import ProblemError
from pdsl.language.scope import Scope
from pdsl.language.statement import Statement
from pdsl.language.symbols import jet_variables, partial, symbol
from pdsl.language.syntax import Node, parse_line, parse_value, pieces_of_event
from pdsl.language.text import origin_of
from pdsl.language.units import DIMENSIONLESS, Dimension, is_same_dimension

# Calls with their argument's dimension.
_KEEPING = ("abs", "norm", "sym", "transpose", "trace", "jump", "re", "im", "conj")
_CHOOSING = ("min", "max", "mod")  # calls whose arguments must agree
_MULTIPLYING = ("dot", "inner", "outer", "cross")
_SPACE_DERIVATIVES = {"grad": 1, "div": 1, "curl": 1, "dn": 1, "laplace": 2}
_LOGARITHMS = ("log", "ln", "log10")  # of any dimension, since log(r) - log(R) is sound
_NOT_FOLLOWED = ("integral", "convolve", "det", "inv", "sign", "floor", "atan2", "arg")


@dataclass(frozen=True)
class TermUnits:
    """What is known of the units of one term. `dimension` is None if that is unknown."""

    dimension: Dimension | None
    has_number: bool = False  # among its factors
    has_constant: bool = False  # with a unit, among its factors
    # The temperatures in degC or degF that it adds, less those that it subtracts. If not 0, it depends on their zero.
    temperatures: int = 0

    @property
    def is_certain(self) -> bool:
        """Whether no bare number can account for another dimension."""
        if self.dimension is None:
            return False
        return not self.has_number or (self.has_constant and not self.is_pure)

    @property
    def is_pure(self) -> bool:
        return self.dimension is not None and is_same_dimension(self.dimension, DIMENSIONLESS)

    def raised(self, exponent: float) -> "TermUnits":
        """The units of this term to a constant power."""
        dimension = self.dimension and tuple(exponent * part for part in self.dimension)
        return replace(self, dimension=dimension, temperatures=0)


_UNKNOWN = TermUnits(None)
_NUMBER = TermUnits(DIMENSIONLESS, has_number=True)


def product_of(factors: Sequence[TermUnits]) -> TermUnits:
    """Returns the units of a product. Its dimension is unknown if that of any factor is."""
    known = [factor.dimension for factor in factors if factor.dimension is not None]
    return TermUnits(
        tuple(map(sum, zip(*known))) if len(known) == len(factors) else None,
        any(factor.has_number for factor in factors),
        any(factor.has_constant for factor in factors),
        next((factor.temperatures for factor in factors if factor.temperatures), 0),
    )


def _impulse_units(argument: TermUnits, order: int) -> TermUnits:
    """The units of delta, for order 1, or of its derivatives. A number in the argument only gives the place."""
    return replace(argument.raised(-order), has_constant=False) if argument.is_certain else _UNKNOWN


def check_dimensions(scope: Scope) -> None:
    """Raises ProblemError at the first line whose units disagree. The lines must have been lowered without fault."""
    source = scope.source
    named: dict[str, TermUnits] = {}
    for name in (*source.get("parameters", ()), *source.get("define", ())):
        LineAnalysis(scope, name, named).of_name(name)
    for text in (*source.get("region", {}).values(), *source.get("equations", ()), *source.get("conditions", ())):
        line = parse_line(text)
        analysis = LineAnalysis(scope, text, named)
        analysis.agreeing([side for side in (line.left, line.right) if side])
        if line.where:
            analysis.of(line.where)
    for text in source.get("events", ()):
        for line in pieces_of_event(text):
            LineAnalysis(scope, text, named).agreeing([side for side in (line.left, line.right) if side])
    for name, text in _values_of_names(source):
        LineAnalysis(scope, text, named).check_is_value_of(name, parse_value(text))


def check_kelvins(scope: Scope, statement: Statement) -> None:
    """Beside fields in degC or degF, refuses a parameter in K that a line does not use as a level of temperature.

    Its conversion takes 273.15 off it. That is right if the line stays the same when all temperatures are shifted
    alike, as h*(T - air) does. It is wrong for an amplitude, and in rho*R*T0.

    A unit `is_absolute` if it measures a level of temperature, and its `zero` is in kelvins. `jet_variables` are the
    symbols of fields and their derivatives.
    """
    assert scope.quantities
    system = scope.quantities.system
    absolute = {name: unit for name, unit in scope.quantities.units.items() if unit.is_absolute and system.zero}
    in_kelvins = [name for name, unit in absolute.items() if unit.zero == 0]
    for relation in statement.relations if in_kelvins else ():
        residual = relation.residual
        levels = [jet.symbol for jet in jet_variables(residual) if jet.field in absolute and not jet.derivative]
        levels += [symbol(name) for name in absolute if residual.has(symbol(name))]
        change = sympy.Add(*(partial(residual, level) for level in levels))
        for name in (name for name in in_kelvins if symbol(name) in levels):
            with_it = sympy.expand_mul(change)
            without_it = sympy.expand_mul(change - partial(residual, symbol(name)))
            # A bare number may be a level too, and then accounts for a change that is a number.
            if with_it != 0 and (without_it == 0 or (without_it.is_Number and not with_it.is_Number)):
                raise ProblemError(
                    f"in these units {name} is {statement.parameters[name]:g} {statement.units[name]}, since a lone "
                    "temperature is absolute, but this line does not use it as a level. If it is a difference, give "
                    "it in delta_degC. If the line needs kelvins, count all temperatures in K.",
                    relation.origin,
                )


def _values_of_names(source: Any) -> Iterator[tuple[str, str]]:
    """The texts that must have the dimension of a name, each with that name."""
    for name, bounds in source.get("domain", {}).items():
        yield from ((name, bound) for bound in bounds)
    for key in ("guess", "exact"):
        yield from source.get(key, {}).items()


class LineAnalysis:
    """Finds the units of the nodes of one text. `named` keeps those of the names, for all texts."""

    def __init__(self, scope: Scope, text: str, named: dict[str, TermUnits]) -> None:
        """Takes the text to analyse, in a problem that has the key `units`."""
        assert scope.quantities
        self._scope = scope
        self._units = scope.quantities.units
        self._system = scope.quantities.system
        self._text = text
        self._named = named

    def of(self, node: Node) -> TermUnits:
        """The units of a node, once those within it are known to agree."""
        if node.kind == "number":  # 1j only turns the phase, and hides no unit
            return TermUnits(DIMENSIONLESS) if node.words == ("1j",) else _NUMBER
        if node.kind in ("name", "call"):
            return self._of_use(node)
        if node.kind in ("group", "component"):
            return self.of(node.parts[0])
        if node.kind == "signed":
            inner = self.of(node.parts[0])
            return replace(inner, temperatures=-inner.temperatures) if node.words[0] == "-" else inner
        if node.kind in ("sum", "comparison"):
            return self.agreeing(node.parts, ("+", *node.words))
        if node.kind == "product":
            operations = zip(("*", *node.words), node.parts)
            return product_of([self.of(part) if sign == "*" else self._raised(part, -1) for sign, part in operations])
        if node.kind == "power":
            self._check_is_pure(node.parts[1])
            return self._raised(node.parts[0], self._exponent(node.parts[1]))
        terms = [self.of(part) for part in node.parts]
        certain = [term for term in terms if term.is_certain]
        is_uniform = node.kind == "vector" and len({term.dimension for term in certain}) == 1
        return certain[0] if is_uniform else _UNKNOWN

    def agreeing(self, nodes: Sequence[Node], signs: Sequence[str] = ()) -> TermUnits:
        """The units that all these terms must have. With `signs`, the terms are added."""
        terms = [self.of(node) for node in nodes]
        certain = [(node, term) for node, term in zip(nodes, terms) if term.is_certain]
        for node, term in certain[1:]:
            self._check_agree(self._quoted(certain[0][0]), certain[0][1], node, term)
        if not signs:
            temperatures = max(term.temperatures for term in terms)
        elif all(term.is_certain or term.temperatures for term in terms):
            temperatures = sum(-t.temperatures if sign == "-" else t.temperatures for sign, t in zip(signs, terms))
        else:
            temperatures = 0  # a bare number sets the zero, as in T + 273.15 and T - 20
        if certain:
            has_constant = all(term.has_constant for _, term in certain)
            has_number = certain[0][1].is_pure and len(certain) < len(terms)  # 1 - x/L may have any amplitude
            return TermUnits(certain[0][1].dimension, has_number, has_constant, temperatures)
        return replace(_NUMBER if all(term.is_pure for term in terms) else _UNKNOWN, temperatures=temperatures)

    def of_name(self, name: str) -> TermUnits:
        """The units of a declared name: those that it was given, or else those of its formula."""
        if name not in self._named:
            source = self._scope.source
            unit = self._units.get(name)
            found = _UNKNOWN
            if unit:
                is_constant = self._scope.names.kinds[name] not in ("coordinate", "field")
                is_shifted = unit.is_absolute and self._system.zero != 0
                found = TermUnits(unit.dimension, has_constant=is_constant, temperatures=int(is_shifted))
            self._named[name] = found
            if text := source.get("parameters", {}).get(name) or source.get("define", {}).get(name):
                formula = LineAnalysis(self._scope, text, self._named).check_is_value_of(name, parse_value(text))
                if not unit:
                    self._named[name] = formula if formula.is_certain else replace(formula, dimension=None)
        return self._named[name]

    def check_is_value_of(self, name: str, node: Node) -> TermUnits:
        """The units of a node, which must agree with those of the name."""
        term = self.of(node)
        if term.is_certain and (own := self.of_name(name)).is_certain:
            self._check_agree(name, own, node, term)
        return term

    def _of_use(self, node: Node) -> TermUnits:
        """A name, with any derivatives that it spells and any arguments."""
        names = self._scope.names
        base, derivative = names.split(node.words[0])
        if base not in names.kinds:
            if node.kind == "call":
                return self._of_built_in(node)
            return _NUMBER if base in ("pi", "π", "normal", "identity") else _UNKNOWN
        places = names.fields.get(base, ())
        for index, part in enumerate(node.parts):
            if places:
                self.check_is_value_of(places[index], part)
            else:
                self.of(part)
        primes = len("".join(node.words[1:]))
        along = places or names.coordinates
        if primes and (len(along) > 1 or names.kinds[base] == "table"):
            return _UNKNOWN
        return self._differentiated(self.of_name(base), [*derivative, *along * primes])

    def _differentiated(self, term: TermUnits, coordinates: Sequence[str]) -> TermUnits:
        """The units of the term's derivative by each of these coordinates in turn."""
        if not coordinates:
            return term
        return product_of([replace(term, temperatures=0), *(self.of_name(name).raised(-1) for name in coordinates)])

    def _of_built_in(self, call: Node) -> TermUnits:
        """A call of one of the language's own functions."""
        name = call.words[0]
        first, *others = call.parts
        if name in _KEEPING:
            return self.of(first)
        if name in _CHOOSING:
            return self.agreeing(call.parts)
        if name == "if":
            self.of(first)
            return self.agreeing(others)
        if name in ("delta", "δ"):
            primes = len("".join(call.words[1:]))
            return product_of([_impulse_units(self.of(part), 1 + primes) for part in call.parts])
        if name == "sqrt":
            return self._raised(first, 0.5)
        if name in _MULTIPLYING:
            return product_of([self.of(part) for part in call.parts])
        if name in _SPACE_DERIVATIVES:
            lengths = [axis for axis in self._scope.names.space if axis not in self._scope.frame.angles]
            is_uniform = len({self.of_name(axis).dimension for axis in lengths}) == 1
            term = self._differentiated(self.of(first), lengths[:1] * _SPACE_DERIVATIVES[name])
            return term if is_uniform else _UNKNOWN
        if name == "diff":
            order = self._exponent(others[1]) if others[1:] else 1
            term = self._differentiated(self.of(first), [others[0].words[0]] * int(order or 1))
            return term if order else _UNKNOWN
        if name == "integral" and others:
            return product_of([self.of(first), self.of(others[0])])
        for part in call.parts:
            if name in _LOGARITHMS:
                self._check_has_no_zero(part, self.of(part))
            elif name in _NOT_FOLLOWED:
                self.of(part)
            else:
                self._check_is_pure(part)
        return _UNKNOWN if name in _NOT_FOLLOWED else _NUMBER

    def _exponent(self, node: Node) -> float | None:
        """The value of a node that is a known constant."""
        try:
            return self._scope.known(self._text[slice(*node.span)])
        except ProblemError:
            return None

    def _raised(self, base: Node, exponent: float | None) -> TermUnits:
        """Returns the units of a power. `exponent` is None if it is not a known constant."""
        term = self.of(base)
        if exponent == 1:
            return term
        self._check_has_no_zero(base, term)
        if exponent is None:
            return term if term.is_pure else _UNKNOWN
        return term.raised(exponent)

    def _check_is_pure(self, node: Node) -> None:
        """Raises ProblemError if an exponent, or the argument of a function, certainly has a dimension.

        A bare coordinate passes, since sin(x) may hold an unwritten factor of 1 with a unit.
        """
        term = self.of(node)
        self._check_has_no_zero(node, term)
        if term.dimension and term.is_certain and term.has_constant and not term.is_pure:
            spelled = self._system.spelled(term.dimension)
            raise self._fault(f"{self._quoted(node)} must be a pure number, but its units are {spelled}.", node)

    def _check_has_no_zero(self, node: Node, term: TermUnits) -> None:
        """Raises ProblemError if the term depends on the arbitrary zero of degC or degF."""
        if term.temperatures:
            scale = next(unit.text for unit in self._system.declared.values() if unit.is_absolute)
            raise self._fault(
                f"{self._quoted(node)} holds a temperature in {scale}, whose zero is arbitrary, so it cannot divide or "
                "stand under a power or a function. Count temperatures in K under 'units'; parameters may stay in "
                f"{scale}. A difference of temperatures is in delta_degC or delta_degF.",
                node,
            )

    def _check_agree(self, first_text: str, first: TermUnits, node: Node, term: TermUnits) -> None:
        """Raises ProblemError, at the node, if the two terms differ in dimension."""
        assert first.dimension and term.dimension
        if not is_same_dimension(first.dimension, term.dimension):
            hint = " If a number here has a unit, make it a parameter." * (first.has_number or term.has_number)
            raise self._fault(
                f"the units do not agree: {first_text} is in {self._system.spelled(first.dimension)}, but "
                f"{self._quoted(node)} is in {self._system.spelled(term.dimension)}.{hint}",
                node,
            )

    def _quoted(self, node: Node) -> str:
        return f"'{self._text[slice(*node.span)]}'"

    def _fault(self, message: str, node: Node) -> ProblemError:
        return ProblemError(message, origin_of(self._text), node.span)
