"""Gives a syntax tree its meaning: a number-valued expression, a vector, or a truth."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

import sympy
from sympy import Expr, S

from pdsl.language import limits
from pdsl.language.alignment import aligned
from pdsl.language.arithmetic import FUNCTIONS, number, power, product, refolded, within_limits
from pdsl.language.calculus import Vector, dependence
from pdsl.language.errors import ProblemError
from pdsl.language.hints import hint_for
from pdsl.language.logic import Truth
from pdsl.language.operators import OPERATORS, arguments
from pdsl.language.sides import from_inside
from pdsl.language.symbols import JetVariable, Lookup, jet_variables, symbol
from pdsl.language.syntax import Node, parse_value
from pdsl.language.text import origin_of
from pdsl.language.unknowns import function_of

if TYPE_CHECKING:
    from pdsl.language.scope import Scope

Value: TypeAlias = Expr | Vector | Truth
Use = tuple[str, float | str]
"""A coordinate with how a line meets it: fixed at a number in a call, `OWN` in a call, or `BARE`."""
OWN, BARE = "own", "bare"


class Lowering:
    """Lowers the nodes of one text. `bound` names the variables of enclosing integrals that are not coordinates."""

    def __init__(self, scope: Scope, text: str, bound: frozenset[str] = frozenset()) -> None:
        self.scope: Scope = scope
        self.text, self.bound = text, bound
        self.uses: set[Use] = set()
        self._depth = 0

    def fault(self, message: str, node: Node) -> ProblemError:
        return ProblemError(message, origin_of(self.text), node.span)

    def value(self, node: Node) -> Value:
        self._depth += 1
        try:
            if self._depth > 3 * limits.NESTING:
                raise RecursionError
            lower = getattr(self, "_" + node.kind)
            result = lower(node)
            if node.kind in ("sum", "call") and isinstance(result, Expr):
                result = refolded(result, lambda: lower(node))
            if isinstance(result, tuple):
                return tuple(map(within_limits, result))
            return result if isinstance(result, Truth) else within_limits(result)
        except RecursionError:
            raise self.fault(f"this is nested past the limit of {limits.NESTING} levels.", node) from None
        except ProblemError as error:
            raise error if error.origin else self.fault(error.reason, node) from None
        finally:
            self._depth -= 1

    def scalar(self, node: Node) -> Expr:
        if isinstance(value := self._quantity(node), tuple):
            raise self.fault("this is a vector, but a number is needed here. Use div, dot or dn.", node)
        return value

    def vector(self, node: Node) -> Vector:
        if not isinstance(value := self._quantity(node), tuple):
            raise self.fault("a vector is needed here, such as grad(u) or [u, v].", node)
        return value

    def truth(self, node: Node) -> Truth:
        if not isinstance(value := self.value(node), Truth):
            raise self.fault("an inequality is needed here, such as x < 0.5.", node)
        return value

    def apart(self, node: Node, bound: frozenset[str] = frozenset()) -> tuple[Expr, set[Use]]:
        """A part with its own uses of coordinates, which are not counted as the line's."""
        outer = self.uses, self.bound
        self.uses, self.bound = set(), self.bound | bound
        try:
            return self.scalar(node), self.uses
        finally:
            self.uses, self.bound = outer

    def _quantity(self, node: Node) -> Expr | Vector:
        if isinstance(value := self.value(node), Truth):
            raise self.fault("a comparison is not a number. Write if(comparison, 1, 0).", node)
        return value

    def _number(self, node: Node) -> Expr:
        return number(node.words[0])

    def _group(self, node: Node) -> Value:
        return self.value(node.parts[0])

    def _vector(self, node: Node) -> Vector:
        space = self.scope.names.space
        if len(node.parts) != len(space):
            raise ProblemError(f"square brackets make a vector, with one component for each of ({', '.join(space)}).")
        return tuple(map(self.scalar, node.parts))

    def _signed(self, node: Node) -> Value:
        return _scaled(self._quantity(node.parts[0]), S.NegativeOne if node.words[0] == "-" else S.One)

    def _sum(self, node: Node) -> Value:
        terms = [self._quantity(part) for part in node.parts]
        terms = [_scaled(term, S.NegativeOne) if sign == "-" else term for sign, term in zip(("+", *node.words), terms)]
        if not any(isinstance(term, tuple) for term in terms):
            return sympy.Add(*terms)
        if not all(isinstance(term, tuple) for term in terms):
            raise ProblemError("a vector and a number cannot be added.")
        return tuple(sympy.Add(*components) for components in zip(*terms))

    def _product(self, node: Node) -> Value:
        factors = []
        for operator, part in zip(("*", *node.words), node.parts):
            factors.append(self._quantity(part) if operator == "*" else power(self.scalar(part), S.NegativeOne))
        vectors = [factor for factor in factors if isinstance(factor, tuple)]
        scale = product([factor for factor in factors if not isinstance(factor, tuple)])
        if len(vectors) > 1:
            raise ProblemError("to multiply two vectors, write dot(a, b).")
        return _scaled(vectors[0], scale) if vectors else scale

    def _power(self, node: Node) -> Expr:
        return power(*map(self.scalar, node.parts))

    def _comparison(self, node: Node) -> Truth:
        sides = [self.scalar(part) for part in node.parts]
        return Truth.combine("all", list(map(Truth.compare, sides, node.words, sides[1:])))

    def _negation(self, node: Node) -> Truth:
        return Truth.combine("not", [self.truth(node.parts[0])])

    def _all(self, node: Node) -> Truth:
        return Truth.combine(node.kind, [self.truth(part) for part in node.parts])

    _any = _all

    def _name(self, node: Node) -> Value:
        name = node.words[0]
        if function := self._function(node):
            self.uses |= function[1]
            return function[0]
        kind = self.scope.names.kinds.get(name)
        if kind == "coordinate":
            self.uses.add((name, BARE))
        if name in self.bound or kind in ("coordinate", "parameter", "constant to identify"):
            self.scope.used.add(name)
            return symbol(name) if name in self.bound or kind == "coordinate" else self.scope.constant(name)
        if kind == "table" or name in FUNCTIONS or name in OPERATORS:
            raise ProblemError(f"'{name}' needs its argument in brackets: {name}(...).")
        if name in ("pi", "π"):
            return S.Pi
        raise self._unknown(name, node)

    def _call(self, node: Node) -> Value:
        name = node.words[0]
        if name in self.scope.names.functions and set(of := self.scope.unknown(name).of) & set(self.scope.names.fields):
            if node.words[1:]:
                raise ProblemError(f"{name} is a function of a field, and takes no prime. Write diff(expr, x).")
            self.scope.used.add(name)
            return function_of(self.scope, name, [self.scalar(part) for part in arguments(node, len(of))])
        if function := self._function(node):
            return self._placed(*function, node)
        kind = self.scope.names.kinds.get(name)
        if kind == "table":
            return self._table(name, len("".join(node.words[1:])), self.scalar(*arguments(node, 1)))
        if kind or name in self.bound or name in ("pi", "π"):
            raise ProblemError(f"'{name}' is not a function. A product needs its '*': {name}*(...).")
        if name in OPERATORS:
            return OPERATORS[name](self, node)
        if name not in FUNCTIONS:
            raise self._unknown(name, node)
        apply, count = FUNCTIONS[name]
        result = apply(*map(self.scalar, arguments(node, count)))
        return aligned(result, self.scope.names.coordinates) if name == "sign" else result

    def _table(self, name: str, order: int, argument: Expr) -> Expr:
        """From the second on, a table's derivatives are impulses at its points, and so are kept as a `Diff`."""
        self.scope.used.add(name)
        index, calculus = [table.name for table in self.scope.tables].index(name), self.scope.calculus
        value = Lookup(index, min(order, 1), argument)
        if order < 2:
            return value
        if order > limits.DERIVATIVE_ORDER:
            raise ProblemError(f"this derivative is past the limit of order {limits.DERIVATIVE_ORDER}.")
        along = dependence(argument, (*sorted(self.bound), *self.scope.names.coordinates), self.scope.names.fields)
        if not along or jet_variables(argument):
            raise ProblemError(
                f"a table is interpolated linearly, so {name}'' is an impulse at each of its points. That has a "
                "meaning only along a coordinate. Give the derivative a table of its own."
            )
        for _ in range(order - 1):
            value = calculus.derivative(value, along[0]) / calculus.derivative(argument, along[0])
        return value

    def _function(self, node: Node) -> tuple[Value, set[Use]] | None:
        """A field or a defined name, with the derivatives that its suffix and primes spell."""
        names, name, primes = self.scope.names, node.words[0], len("".join(node.words[1:]))
        base, derivative = names.split(name)
        kind = None if name in self.bound else names.kinds.get(base)
        uses: set[Use]
        if kind == "field":
            own = names.fields[base]
            value, uses = JetVariable(base).symbol, {(coordinate, BARE) for coordinate in own}
            if absent := [coordinate for coordinate in derivative if coordinate not in own]:
                raise ProblemError(f"{base} does not depend on {absent[0]}, so it has no such derivative.")
        elif kind == "defined name":
            self.scope.used.add(base)
            value, uses = self.scope.definition(base, self.bound)
        elif kind == "function to identify":
            self.scope.used.add(base)
            inner = Lowering(self.scope, self.text)
            own_arguments = [inner.scalar(parse_value(argument)) for argument in self.scope.unknown(base).of]
            value, uses = function_of(self.scope, base, own_arguments), inner.uses
        elif primes and kind != "table" and (kind or name in {*FUNCTIONS, *OPERATORS, *self.bound, "pi", "π"}):
            raise ProblemError("only a field, a defined name or a table takes a prime. Write diff(expr, x).")
        else:
            return None
        if primes:
            own = self._coordinates_of(uses) or names.coordinates
            if len(own) != 1:
                hint = f"{base}_{own[0] * primes}"
                raise ProblemError(f"a prime needs a function of one coordinate. Name the coordinate, as in {hint}.")
            derivative += own * primes
        if len(derivative) > limits.DERIVATIVE_ORDER:
            raise ProblemError(f"this derivative is past the limit of order {limits.DERIVATIVE_ORDER}.")
        for coordinate in derivative:
            if not isinstance(value, Expr):
                raise ProblemError(f"{base} is not a number, so '{name}' has no meaning.")
            value = self.scope.calculus.derivative(value, coordinate)
        return value, set(uses)

    def _coordinates_of(self, uses: set[Use]) -> tuple[str, ...]:
        return tuple(name for name in self.scope.names.coordinates if {(name, BARE), (name, OWN)} & uses)

    def _placed(self, value: Value, uses: set[Use], node: Node) -> Expr:
        """A field or a defined name, called with its coordinates."""
        names, name, own = self.scope.names, "".join(node.words), self._coordinates_of(uses)
        # A defined name may be given all coordinates, unless that reads as a constant times a bracket.
        is_defined = names.kinds[names.split(node.words[0])[0]] == "defined name"
        if is_defined and len(node.parts) == len(names.coordinates) and (own or len(node.parts) > 1):
            own = names.coordinates
        if not isinstance(value, Expr) or not own:
            raise ProblemError(f"'{name}' takes no arguments. A product needs its '*': {name}*(...).")
        form = f"{name}({', '.join(own)})"
        if len(node.parts) != len(own):
            raise ProblemError(f"{name} is called as {form}. If this is a product, it needs its '*'.")
        places = {coordinate: self._argument(coordinate, part, form) for coordinate, part in zip(own, node.parts)}
        written, value = value, self.scope.calculus.expand(value)
        varying = dependence(written, own, names.fields)
        for coordinate, place in places.items():
            if jet_variables(value) and not isinstance(place, str):
                self.uses.add((coordinate, OWN if place is None else place))
            elif place is None and coordinate in varying:
                self.uses.add((coordinate, BARE))
        self.uses |= {use for use in uses if isinstance(use[1], float)}
        if self.scope.statement:
            numbers = [coordinate for coordinate, place in places.items() if isinstance(place, float)]
            written = written if (inner := from_inside(self.scope.statement, value, numbers)) == value else inner
        return self.scope.calculus.placed(written, {key: place for key, place in places.items() if place is not None})

    def _argument(self, coordinate: str, node: Node, form: str) -> float | str | None:
        """A number, the name of a bound variable, or None for the coordinate itself."""
        argument = self.scope.calculus.expand(self.apart(node)[0])
        if argument == symbol(coordinate):
            return None
        if argument.is_Symbol and argument.name in self.bound:
            return argument.name
        if (value := self.scope.value(argument)) is None:
            shifted = argument.has(symbol(coordinate)) and not jet_variables(argument)
            hint = "Delays and shifted arguments are not supported yet." if shifted else f"The order is {form}."
            hint += " If this is a product, it needs its '*'." if form.count(",") == 0 else ""
            raise self.fault(f"this argument must be {coordinate} itself or a constant. {hint}", node)
        try:
            value = self.scope.place(coordinate, value)
        except ProblemError as error:
            raise self.fault(error.reason, node) from None
        self.scope.note_placing(argument)
        self.scope.spelled[coordinate, value] = sympy.Float(value) if argument.is_Number else argument
        return value

    def _unknown(self, name: str, node: Node) -> ProblemError:
        hint = hint_for(name, self.scope.names, self.text)
        start = node.span[0]
        return ProblemError(f"unknown name '{name}'.{hint}", origin_of(self.text), (start, start + len(name)))


def _scaled(value: Expr | Vector, factor: Expr) -> Expr | Vector:
    return tuple(factor * component for component in value) if isinstance(value, tuple) else factor * value
