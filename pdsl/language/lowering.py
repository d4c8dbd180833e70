"""Gives a syntax tree its meaning: a number-valued expression, a vector or tensor, or a truth.

A `Node` of the syntax tree has a `kind`, its tokens as `words`, its children as `parts`, and its `span` in the text.
A `Truth` is a tree of comparisons. The `scope` holds the problem's declared names and works out their values. A jet
variable is the symbol for a field or one of its derivatives, such as u or u_xx. `bound` names the variables of the
enclosing integrals. An expression as written keeps its derivatives as unevaluated `Diff` nodes, and an expanded one
has them carried out. A `Lookup` interpolates a table of one argument, and a `Multilinear` one of several.

`uses` records how the text meets each coordinate, which tells where a condition holds. In u(0, t), x is used at the
number 0 and t as its `OWN` argument. In a plain u, both are `BARE`.
"""

import sympy
from sympy import Expr, S

from pdsl.language import limits
from pdsl.language.alignment import aligned
from pdsl.language.arithmetic import FUNCTIONS, number, power, product, refolded, within_limits
from pdsl.language.bounds import infinite_sign
from pdsl.language.calculus import check_order, dependence
from pdsl.language.delays import delay_name, delayed, is_function_of_time
from pdsl.language.environment import BARE, OWN, Environment, Use, Value
from pdsl.language.errors import ProblemError, blaming
from pdsl.language.hints import CONSTANTS, hint_for
from pdsl.language.logic import Truth
from pdsl.language.one_sided import from_inside
from pdsl.language.operands import Operands, arguments
from pdsl.language.operators import OPERATORS
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable, Lookup, Multilinear, jet_variables, symbol
from pdsl.language.syntax import Node, parse_value
from pdsl.language.tensors import Quantity, Tensor, assemble, componentwise, identity, rank_of, scaled, shape_name
from pdsl.language.text import origin_of
from pdsl.language.unknowns import function_of

_NODES_PER_LEVEL = 3  # a bracket, a sum and a product make one level of nesting
# Advice on an argument that holds its coordinate but is not that alone, by whether the coordinate is time.
_SHIFTED = {
    False: "Only time, which is named t, may be shifted, as in the delay u(t - 1).",
    True: "A delay may vary with t alone. In an integral, write integral(f(t - s)*u(s), s, 0, t).",
}


class Lowering(Operands):
    """Lowers the nodes of one text. Each kind of node has the method of its name, with an underscore before it."""

    def __init__(self, scope: Environment, text: str, bound: frozenset[str] = frozenset()) -> None:
        super().__init__(scope, text, bound)
        self._depth = 0

    def value(self, node: Node) -> Value:
        """The meaning of a node. Any error gets the place of the innermost node at fault.

        `refolded` works a constant out again in many digits, in case it has lost some by cancellation.
        """
        self._depth += 1
        try:
            if self._depth > _NODES_PER_LEVEL * limits.NESTING:
                raise RecursionError
            lower = getattr(self, "_" + node.kind)
            result = lower(node)
            if node.kind in ("sum", "call") and isinstance(result, Expr):
                result = refolded(result, lambda: lower(node))
            if isinstance(result, Tensor):
                return componentwise(within_limits, result)
            return result if isinstance(result, Truth) else within_limits(result)
        except RecursionError:
            raise self.fault(f"this is nested past the limit of {limits.NESTING} levels.", node) from None
        except ProblemError as error:
            raise error if error.origin else self.fault(error.reason, node) from None
        finally:
            self._depth -= 1

    def _number(self, node: Node) -> Expr:
        digits = node.words[0]
        return number(digits[:-1]) * self.scope.splitter.imaginary_unit() if digits[-1] == "j" else number(digits)

    def _group(self, node: Node) -> Value:
        return self.value(node.parts[0])

    def _vector(self, node: Node) -> Tensor:
        return self.scope.frame.stacked([self.quantity(part) for part in node.parts])

    def _component(self, node: Node) -> Quantity:
        """`S[x, y]`. With fewer indices than the tensor has, it is a row."""
        operand, *indices = node.parts
        frame = self.scope.frame
        quantity = self.quantity(operand)
        if rank_of(quantity) < len(indices):
            if (reshaped := frame.reshaped(quantity, len(indices))) is None:
                hint = " A field is called with round brackets." if not rank_of(quantity) else ""
                raise ProblemError(f"this is {shape_name(rank_of(quantity))}, so it has no such component.{hint}")
            quantity = reshaped
        chosen = []
        for index in indices:
            if index.kind != "name" or (position := frame.position("".join(index.words))) is None:
                raise self.fault(f"a component is named by its direction: {', '.join(frame.directions)}.", index)
            chosen.append(position)
        return assemble(frame.size, rank_of(quantity) - len(chosen), lambda rest: quantity[(*chosen, *rest)])

    def _restricted(self, node: Node) -> Value:
        raise ProblemError("inside brackets, 'on' and 'where' belong only in integral(expr on ... where ...).")

    def _signed(self, node: Node) -> Quantity:
        return scaled(self.quantity(node.parts[0]), S.NegativeOne if node.words[0] == "-" else S.One)

    def _sum(self, node: Node) -> Quantity:
        """Returns the sum or difference of terms that have one shape."""
        terms = []
        for sign, part in zip(("+", *node.words), node.parts):
            term = self.quantity(part)
            terms.append(scaled(term, S.NegativeOne) if sign == "-" else term)
        return componentwise(sympy.Add, *self.scope.frame.alike(terms, "be added"))

    def _product(self, node: Node) -> Quantity:
        """Numbers multiply, and scale at most one vector or tensor."""
        numbers: list[Expr] = []
        tensors: list[Tensor] = []
        for operator, part in zip(("*", *node.words), node.parts):
            factor = self.quantity(part) if operator == "*" else power(self.scalar(part), S.NegativeOne)
            if isinstance(factor, Tensor):
                tensors.append(factor)
            else:
                numbers.append(factor)
        if len(tensors) > 1:
            as_numbers = [self.scope.frame.reshaped(tensor, 0) for tensor in tensors]
            if None in as_numbers:
                raise ProblemError("to multiply two vectors or tensors, write dot(a, b), inner(a, b) or outer(a, b).")
            return product([*numbers, *as_numbers])
        return scaled(tensors[0], product(numbers)) if tensors else product(numbers)

    def _power(self, node: Node) -> Expr:
        return self.scope.splitter.power(*map(self.scalar, node.parts))

    def _comparison(self, node: Node) -> Truth:
        """The truth of a chain such as a < b <= c, all of whose comparisons must hold."""
        sides = [self.real(part, "what is compared") for part in node.parts]
        return Truth.combine("all", list(map(Truth.compare, sides, node.words, sides[1:])))

    def _negation(self, node: Node) -> Truth:
        return Truth.combine("not", [self.truth(node.parts[0])])

    def _all(self, node: Node) -> Truth:
        return Truth.combine(node.kind, [self.truth(part) for part in node.parts])

    _any = _all

    def _name(self, node: Node) -> Value:
        """A bare name. The problem's own come first, and so hide the built-in ones."""
        name = node.words[0]
        if function := self._function(node):
            self.uses |= function[1]
            return function[0]
        kind = self.scope.names.kinds.get(name)
        if kind == "coordinate":
            self.uses.add((name, BARE))
        if name in self.scope.names.infinities and name not in self.bound:
            raise ProblemError("an infinity stands alone, as a bound, an argument or a limit: [0, inf], u(inf) = 0.")
        if kind == "constant to solve for":
            is_complex = self.scope.source.get("mode", (0, 0))[1]
            return symbol(name) + (self.scope.splitter.imaginary_unit() * symbol(f"im({name})") if is_complex else 0)
        if name in self.bound or kind in ("coordinate", "parameter", "constant to identify"):
            self.scope.used.add(name)
            return symbol(name) if name in self.bound or kind == "coordinate" else self.scope.constant(name)
        if name in self.scope.names.volumes:
            self.uses |= {(coordinate, BARE) for coordinate in self.scope.names.space}
            return Truth("positive", (self.scope.names.volume_level(name),))
        if kind == "table" or name in FUNCTIONS or name in OPERATORS:
            raise ProblemError(f"'{name}' needs its argument in brackets: {name}(...).")
        if name in ("pi", "π"):
            return S.Pi
        if name == "normal":
            return self.scope.frame.normal()
        if name == "identity" and self.scope.frame.space:
            return identity(self.scope.frame.size)
        raise self._unknown(name, node)

    def _call(self, node: Node) -> Value:
        """A name with arguments: an unknown function, a field at a place, a table, or a built-in."""
        name = node.words[0]
        of = self.scope.unknown(name).of if name in self.scope.names.functions else ()
        if not set(of).isdisjoint(self.scope.names.fields):
            if node.words[1:]:
                raise ProblemError(f"{name} is a function of a field, and takes no prime. Write diff(expr, x).")
            self.scope.used.add(name)
            return function_of(self.scope, name, [self.scalar(part) for part in arguments(node, len(of))])
        if function := self._function(node):
            return self._placed(*function, node)
        kind = self.scope.names.kinds.get(name)
        if kind == "table" and sum(table.name == name for table in self.scope.tables) > 1:
            return self._table_on_a_grid(name, node)
        if kind == "table":
            return self._table(name, len("".join(node.words[1:])), self.scalar(*arguments(node, 1)))
        if kind or name in self.bound or name in (*CONSTANTS, "π"):
            hidden = f" To call the built-in {name}, rename yours." * (name in {*OPERATORS, *FUNCTIONS})
            raise ProblemError(f"'{name}' is not a function. A product needs its '*': {name}*(...).{hidden}")
        if name in OPERATORS:
            return OPERATORS[name](self, node)
        if name not in FUNCTIONS:
            raise self._unknown(name, node)
        result = self.scope.splitter.applied(name, [self.scalar(part) for part in arguments(node, FUNCTIONS[name][1])])
        return aligned(result, self.scope.names.coordinates) if name == "sign" else result

    def _table_on_a_grid(self, name: str, call: Node) -> Expr:
        """A table of two or three arguments.

        It is stored as several tables of one name: first its values, and then for each argument one that maps the
        argument to its position among the points.
        """
        self.scope.used.add(name)
        index, *axes = (index for index, table in enumerate(self.scope.tables) if table.name == name)
        if call.words[1:]:
            raise ProblemError(f"{name} has several arguments, and takes no prime. Write diff({name}(...), x).")
        parts = arguments(call, len(axes))
        titles = self.scope.source["tables"][name].get("arguments", ())
        for title, part in zip(titles, parts):
            if part.kind == "name" and part.words[0] != title and part.words[0] in titles:
                raise self.fault(f"the table's arguments are in this order: {name}({', '.join(titles)}).", part)
        sizes = [len(self.scope.tables[axis].points) for axis in axes]
        positions = [Lookup(axis, 0, self.scalar(part)) for axis, part in zip(axes, parts)]
        return Multilinear(index, *sizes, *[0] * len(axes), *positions)

    def _table(self, name: str, order: int, argument: Expr) -> Expr:
        """Returns a table of one argument, or its derivative of this order, at the argument.

        From the second on, a table's derivatives are impulses at its points, and so are kept as a `Diff`.
        """
        self.scope.used.add(name)
        index = [table.name for table in self.scope.tables].index(name)
        calculus = self.scope.calculus
        value = Lookup(index, min(order, 1), argument)
        if order < 2:
            return value
        check_order(order)
        along = dependence(argument, (*sorted(self.bound), *self.scope.names.coordinates), self.scope.names.fields)
        if not along or jet_variables(argument):
            raise ProblemError(
                f"a table is interpolated linearly, so {name}'' is an impulse at each of its points. That has a "
                "meaning only along a coordinate. Give the derivative a table of its own."
            )
        for _ in range(order - 1):
            value = calculus.derivative(value, along[0]) / calculus.derivative(argument, along[0])
        return value

    def _undifferentiated(self, name: str) -> tuple[Value, set[Use]] | None:
        """A field, a defined name or an unknown function, with its uses of coordinates. Other names give None."""
        kind = self.scope.names.kinds.get(name)
        if kind == "field":
            return JetVariable(name).symbol, {(coordinate, BARE) for coordinate in self.scope.names.fields[name]}
        if kind not in ("defined name", "function to identify"):
            return None
        self.scope.used.add(name)
        if kind == "defined name":
            return self.scope.definition(name, self.bound)
        inner = Lowering(self.scope, self.text)
        own_arguments = [inner.scalar(parse_value(argument)) for argument in self.scope.unknown(name).of]
        return function_of(self.scope, name, own_arguments), inner.uses

    def _function(self, node: Node) -> tuple[Value, set[Use]] | None:
        """What `_undifferentiated` gives, with the derivatives that the name's suffix and primes spell."""
        names = self.scope.names
        name = node.words[0]
        primes = len("".join(node.words[1:]))
        base, derivative = names.split(name)
        found = None if name in self.bound else self._undifferentiated(base)
        if found is None:
            known = (names.kinds, FUNCTIONS, OPERATORS, self.bound, CONSTANTS, ["π"])
            if (
                primes
                and any(name in group for group in known)
                and names.kinds.get(name, name) not in ("table", "delta", "δ")
            ):
                raise ProblemError("only a field, a defined name or a table takes a prime. Write diff(expr, x).")
            return None
        value, uses = found
        for coordinate in derivative if base in names.fields else ():
            if coordinate not in names.fields[base]:
                raise ProblemError(f"{base} does not depend on {coordinate}, so it has no such derivative.")
        if primes:
            own = self._coordinates_of(uses) or names.coordinates
            if len(own) != 1:
                hint = f"{base}_{own[0] * primes}"
                raise ProblemError(f"a prime needs a function of one coordinate. Name the coordinate, as in {hint}.")
            derivative += own * primes
        check_order(len(derivative))
        for coordinate in derivative:
            if isinstance(value, Truth):
                raise ProblemError(f"{base} is not a number, so '{name}' has no meaning.")
            value = self.scope.vectors.derivative(value, coordinate)
        return value, set(uses)

    def _coordinates_of(self, uses: set[Use]) -> tuple[str, ...]:
        """The coordinates that these uses leave free, in the domain's order."""
        return tuple(name for name in self.scope.names.coordinates if {(name, BARE), (name, OWN)} & uses)

    def _placed(self, value: Value, uses: set[Use], node: Node) -> Quantity:
        """A field or a defined name, called with its coordinates.

        Returns its `value` at the arguments of the call `node`. `uses` are those of the name's own definition.
        """
        names = self.scope.names
        name = "".join(node.words)
        own = self._coordinates_of(uses)
        # A defined name may be given all coordinates, unless that reads as a constant times a bracket.
        is_defined = names.kinds[names.split(node.words[0])[0]] == "defined name"
        if is_defined and len(node.parts) == len(names.coordinates) and (own or len(node.parts) > 1):
            own = names.coordinates
        if isinstance(value, Truth) or not own:
            raise ProblemError(f"'{name}' takes no arguments. A product needs its '*': {name}*(...).")
        form = f"{name}({', '.join(own)})"
        if len(node.parts) != len(own):
            hint = "If this is a product, it needs its '*'."
            if not is_defined and [part.words for part in node.parts] == [(TIME,)]:
                hint = f"If it depends on t alone, declare it under 'fields' as '{names.split(node.words[0])[0]}: [t]'."
            raise ProblemError(f"{name} is called as {form}. {hint}")
        places = {coordinate: self._argument(coordinate, part, form) for coordinate, part in zip(own, node.parts)}
        self.uses |= {use for use in uses if isinstance(use[1], float)}
        return componentwise(lambda entry: self._taken_at(entry, places), value)

    def _taken_at(self, written: Expr, places: dict[str, float | str | None]) -> Expr:
        """An expression at the arguments of a call, as `_argument` gives them.

        `from_inside` takes a coefficient that jumps exactly at an end of the domain at its inner value.
        """
        time = places.get(TIME)
        if isinstance(time, str) and time in self.scope.calculus.delays:
            return self._taken_at(delayed(self.scope, written, time), {**places, TIME: None})
        value = self.scope.calculus.expand(written)
        varying = dependence(written, tuple(places), self.scope.names.fields)
        if bounds := {symbol(key[0]): at for key, at in self.scope.calculus.moving.items() if key in places.items()}:
            written = value = value.xreplace(bounds)
        for coordinate, place in places.items():
            if jet_variables(value) and not isinstance(place, str):
                self.uses.add((coordinate, OWN if place is None else place))
            elif place is None and coordinate in varying:
                self.uses.add((coordinate, BARE))
        if self.scope.statement:
            numbers = [coordinate for coordinate, place in places.items() if isinstance(place, float)]
            if (inner := from_inside(self.scope.statement, value, numbers)) != value:
                written = inner
        return self.scope.calculus.placed(written, {key: place for key, place in places.items() if place is not None})

    def _argument(self, coordinate: str, node: Node, form: str) -> float | str | None:
        """A number, the name of a bound variable or of a delay, or None for the coordinate itself.

        This is the meaning of one argument of a call. `form` shows the right call, such as u(x, t), in errors. A number
        is recorded with its spelling, and with any unknowns that it depends on.
        """
        if node.words == (coordinate,) and node.kind == "name":
            return None
        if sign := infinite_sign(self.scope.names, node):
            if not self.scope.infinite.get(coordinate, (False, False))[sign > 0]:
                raise self.fault(f"{coordinate} does not run this far. Write inf as its bound under 'domain'.", node)
            return sign * self.scope.extent()
        if node.kind == "comparison":
            raise self.fault("an inequality follows 'where', as in 'u = 1 where t <= 0'.", node)
        with self.apart():
            argument = self.scope.calculus.expand(self.real(node, "an argument"))
        if argument == symbol(coordinate):
            return None
        if argument.is_Symbol and argument.name in self.bound:
            return argument.name
        if (value := self.scope.value(argument)) is None:
            for bound, end in zip(self.scope.moving_bounds(coordinate) or (), self.scope.interval(coordinate)):
                if argument == bound:
                    return end
            # Without a t in it, y(1 - y) is far likelier to be a product.
            is_time = coordinate == TIME and (argument.has(symbol(TIME)) or _mentions(node, TIME))
            if is_time and is_function_of_time(self.scope, argument):
                with blaming(origin_of(self.text), node.span):
                    return delay_name(self.scope, argument)
            shifted = argument.has(symbol(coordinate)) and not jet_variables(argument)
            hint = _SHIFTED[coordinate == TIME] if shifted else f"The order is {form}."
            if coordinate in self.scope.names.space and is_function_of_time(self.scope, argument):
                hint = f"A place may move only as a bound of the domain does, as in '{coordinate}: [0, s(t)]'. {hint}"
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
        """Returns the error for an undeclared name, with a hint at what was meant."""
        hint = hint_for(name, self.scope.names, self.text)
        start = node.span[0]
        return ProblemError(f"unknown name '{name}'.{hint}", origin_of(self.text), (start, start + len(name)))


def _mentions(node: Node, name: str) -> bool:
    return node.words[:1] == (name,) or any(_mentions(part, name) for part in node.parts)
