"""Prints the expressions of a Statement as pdsl's text.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. Its `at` lists the coordinates
at which it is pinned, as in u(0, t). `If(level, a, b)` is a where the expression `level` is positive, and b
elsewhere. A `Lookup` interpolates a table of one argument, and a `Multilinear` one of several. An `Indicator` is 1
in a named volume of a mesh, and -1 elsewhere. A `Series` is the expansion of a function that is to be fitted. A name
that holds '#' is internal: a component of the normal, or a variable of integration.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
from sympy import Expr, S
from sympy.core.function import AppliedUndef, UndefinedFunction

from pdsl.language import limits
from pdsl.language.arithmetic import EXACT, FUNCTIONS, NOT_FINITE
from pdsl.language.calculus import Fields
from pdsl.language.complex_parts import IMAGINARY
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import (
    Convolve,
    Diff,
    If,
    Indicator,
    Integral,
    JetVariable,
    Lookup,
    Multilinear,
    Series,
    SpaceIntegral,
    jet_variables,
    symbol,
)
from pdsl.language.syntax import NAME

# How tightly a text binds, from the loosest. It decides where brackets are needed.
LOGIC, SUM, PRODUCT, POWER, ATOM = range(5)
_RENAMED = {
    "Abs": "abs",
    "Min": "min",
    "Minimum": "min",
    "Max": "max",
    "Mod": "mod",
    "Floor": "floor",
    "Diff": "diff",
    "conjugate": "conj",
}
Printed = tuple[str, int]  # the text, and how tightly it binds


def to_text(expression: Any, statement: Statement | None = None, fixed: Mapping[str, float] | None = None) -> str:
    """Text that parses to the expression. With its statement, jet variables show their place: `u_xx(0, t)`.

    `fixed` is a relation's place, to be shown in its jet variables.
    """
    return printed(TextPrinter(statement.fields if statement else {}, statement, fixed or {}), expression)


def where_text(where: Expr, statement: Statement) -> str:
    """A relation's `where` as an inequality."""
    return TextPrinter(statement.fields, statement).inequality(where)


def printed(printer: TextPrinter, expression: Any) -> str:
    """Returns the expression's text. Raises ProblemError if it is nested too deeply to print."""
    try:
        return printer.text(expression)
    except RecursionError:
        raise ProblemError(f"this expression is nested past the limit of {limits.NESTING} levels.") from None


def number_text(value: float) -> str:
    """The shortest text that gives the number again."""
    return repr(float(value) + 0.0).removesuffix(".0")


def place_text(point: Mapping[str, float], statement: Statement | None = None) -> str:
    """Names a place, as in `x = 1, t = 0`. With its statement, a bound that moves or is infinite shows as written."""
    return ", ".join(f"{name} = {bound_text(statement, name, at) or f'{at + 0.0:.7g}'}" for name, at in point.items())


def bound_text(statement: Statement | None, coordinate: str, value: float) -> str | None:
    """How a bound that moves or is infinite was written, if this number stands for one."""
    if statement is None or (coordinate not in statement.moving and coordinate not in statement.infinite):
        return None
    for side, end in enumerate(statement.domain[coordinate]):
        if value == end and (math.isinf(end) or statement.infinite.get(coordinate, (False, False))[side]):
            return str(statement.source["domain"][coordinate][side])
    return None


def mesh_summary(statement: Statement) -> list[tuple[str, str]]:
    """A mesh's extent and names, as labelled lines. Without a mesh there are none."""
    mesh = statement.mesh
    if mesh is None:
        return []
    extent = [f"{name} from {lower:.7g} to {upper:.7g}" for name, (lower, upper) in zip(statement.space, mesh.extent)]
    return [
        ("extent", ", ".join(extent)),
        ("volumes", ", ".join(mesh.volumes) or "none is named"),
        ("surfaces", ", ".join(mesh.surfaces) or "none is named; pick one with 'on boundary where ...'"),
    ]


def mesh_note(statement: Statement) -> str:
    """Lines that end an error about a place, since a mesh's names and units cannot be seen in the equation file."""
    return "".join(f"\n    The mesh's {label}: {text}" for label, text in mesh_summary(statement))


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise ProblemError(f"'{name}' is not a name. A name starts with a letter, and holds letters, digits and '_'.")
    return name


@dataclass(frozen=True)
class TextPrinter:
    """Prints each kind of node by the method `_print_<its class>`, which gives the text and how tightly it binds."""

    fields: Fields
    statement: Statement | None = None
    fixed: Mapping[str, float] = field(default_factory=dict)
    substituted: Mapping[Expr, Printed] = field(default_factory=dict)  # the points of the enclosing `Subs`

    def text(self, node: Any, at_least: int = LOGIC) -> str:
        """The node's text, in brackets if it binds less tightly than its place needs."""
        text, binding = self._print(node)
        if len(text) > limits.LINE_CHARACTERS:
            raise ProblemError(f"as text, this expression passes the limit of {limits.LINE_CHARACTERS} characters.")
        return text if binding >= at_least else f"({text})"

    def inequality(self, where: Expr) -> str:
        """The inequality that nested `If`s of 1 and 0 spell."""
        if not isinstance(where, If):
            return f"{self.text(where)} > 0"
        level, above, below = where.args
        if isinstance(level, Indicator):
            holds, fails = self._volume(level), f"not {self._volume(level)}"
        else:
            holds, fails = f"{self.text(level)} > 0", f"{self.text(level)} <= 0"
        cases = [
            test if branch == 1 else f"{test} and ({self.inequality(branch)})"
            for test, branch in ((holds, above), (fails, below))
            if branch != 0
        ]
        return " or ".join(cases)

    def _call(self, name: str, *arguments: Any) -> Printed:
        return f"{name}({', '.join(a if isinstance(a, str) else self.text(a) for a in arguments)})", ATOM

    def _print(self, node: Any) -> Printed:
        """Prints a node by the method for its class, or for the nearest base class that has one."""
        if isinstance(node, UndefinedFunction):
            return checked_name(node.name), ATOM
        for kind in type(node).__mro__:
            if method := getattr(self, f"_print_{kind.__name__}", None):
                return method(node)
        raise ProblemError(f"sympy's {type(node).__name__} has no counterpart in pdsl.")

    def _print_Symbol(self, node: Expr) -> Printed:
        """A name, a jet variable, a component of the normal, or the variable of an integral."""
        if node in self.substituted:
            return self.substituted[node]
        if re.fullmatch(r"[\w()]+\[.*\|.*\]", node.name) and (jet := JetVariable.of(node)):
            return self._jet(jet)
        if self.statement and node.name == f"im({self.statement.eigenvalue})":
            return node.name, ATOM
        if node == IMAGINARY:
            return "1j", ATOM
        role, _, detail = node.name.partition("#")
        if role == "normal" and detail and not self._declared("normal"):
            return f"normal[{detail}]", ATOM
        if role == "normal" and detail:
            polar = self.statement and self.statement.system == "cylindrical" and detail not in ("r", "z")
            return (f"r*dn({detail})", PRODUCT) if polar else self._call("dn", detail)
        return self._bound(node.name) if detail.isdigit() else checked_name(node.name), ATOM

    def _declared(self, name: str) -> bool:
        """Whether the problem declares this name, which then hides the built-in one."""
        source = self.statement.source if self.statement else {}
        keys = ("domain", "fields", "parameters", "unknowns", "define", "tables")
        return any(name in source.get(key, ()) for key in keys)

    def _integral(self, integrand: Expr, bound: Expr, lower: Expr, upper: Expr) -> Printed:
        """Prints pdsl's integral along one variable.

        The variable keeps the name that it was written with, unless the integrand has another use for that name.
        """
        written = bound.name.partition("#")[0]
        inner = {term.args[1] for term in integrand.atoms(Integral)}
        others = {atom.name.partition("#")[0] for atom in integrand.free_symbols - inner - {bound}}
        for jet in jet_variables(integrand):
            at = dict(jet.at)
            others |= {jet.field, *(name for name in self.fields.get(jet.field, ()) if name not in at)}
            outer = [place for place in at.values() if isinstance(place, str) and symbol(place) not in {bound, *inner}]
            others |= {place.partition("#")[0] for place in outer}
        name = self._bound(bound.name) if written in others else written
        body = replace(self, substituted={**self.substituted, bound: (name, ATOM)}).text(integrand)
        return self._call("integral", body, name, lower, upper)

    def _bound(self, name: str) -> str:
        """A name for an integral's variable that the problem does not use."""
        if symbol(name) in self.substituted:
            return self.substituted[symbol(name)][0]
        name = name.replace("#", "")
        while self._declared(name):
            name = "s" + name
        return name

    def _jet(self, jet: JetVariable) -> Printed:
        """As `u_x`, or with its arguments if a coordinate is fixed.

        An `outer` jet variable is taken just outside a subdomain, and is written as the inner value plus the jump.
        """
        if jet.outer:
            inside, _ = self._jet(replace(jet, outer=False))
            return f"({inside} + jump({inside}))", ATOM
        if part := re.fullmatch(r"(re|im)\((.*)\)", jet.field):
            return self._call(part[1], self._jet(replace(jet, field=part[2]))[0])
        own = self.fields.get(jet.field) or self.fields.get(f"re({jet.field})", tuple(dict(jet.at)))
        name = "_".join(filter(None, [jet.field, "".join(jet.derivative)]))
        places: dict[str, float | str] = {**self.fixed, **dict(jet.at)}
        if places.keys().isdisjoint(own):
            return name, ATOM
        shown = {
            name: self._bound(at) if isinstance(at, str) else bound_text(self.statement, name, at) or number_text(at)
            for name, at in places.items()
        }
        if jet.delay and self.statement:
            shown[TIME] = self.text(self.statement.delays[jet.delay])
        return self._call(name, *(shown.get(coordinate, coordinate) for coordinate in own))

    def _print_Number(self, node: Expr) -> Printed:
        """Prints an integer or a fraction exactly if float64 holds its parts, and any other number as a float."""
        if not math.isfinite(value := float(node)):
            raise ProblemError(NOT_FINITE)
        if node.is_Rational and max(abs(node.p), node.q) < EXACT:
            return str(node), SUM if value < 0 else ATOM if node.is_Integer else PRODUCT
        return repr(value), SUM if value < 0 else ATOM

    def _print_NumberSymbol(self, node: Expr) -> Printed:
        if node is S.Pi and not self._declared("pi"):
            return "pi", ATOM
        return "exp(1)" if node is S.Exp1 else repr(float(node)), ATOM

    def _print_Add(self, node: Expr) -> Printed:
        """Prints a sum, with its negative terms last and as subtractions."""
        first, *others = sorted(node.args, key=lambda term: (_is_negative(term), term.is_Number))
        signed = [f" - {self.text(-t, PRODUCT)}" if _is_negative(t) else f" + {self.text(t, SUM)}" for t in others]
        return self.text(first, SUM) + "".join(signed), SUM

    def _print_Mul(self, node: Expr) -> Printed:
        """Factors with negative powers are written as divisors."""
        factor, rest = node.as_coeff_Mul()
        exact = factor.is_Rational and max(abs(factor.p), factor.q) < EXACT
        top, bottom = (abs(S(factor.p)), S(factor.q)) if exact else (abs(factor), S.One)
        parts = sympy.Mul.make_args(rest)
        divisors = [part for part in parts if part.is_Pow and part.exp.is_Number and part.exp < 0]
        above = [part for part in parts if part not in divisors]
        # A sign alone before a bracket would be multiplied into it.
        if top is not S.One or not above or (factor < 0 and above[0].is_Add):
            above.insert(0, top)
        below = [] if bottom is S.One else [bottom]
        below += [sympy.Pow(part.base, -part.exp) for part in divisors]
        text = "*".join(self.text(part, POWER) for part in above) + "".join("/" + self.text(p, POWER) for p in below)
        return ("-" + text, SUM) if factor < 0 else (text, PRODUCT)

    def _print_Pow(self, node: Expr) -> Printed:
        """Prints a power as a square root, as a reciprocal, or with '^'."""
        if node.exp is S.Half and not self._declared("sqrt"):
            return self._call("sqrt", node.base)
        if node.exp is S.NegativeOne:
            return f"1/{self.text(node.base, POWER)}", PRODUCT
        return f"{self.text(node.base, ATOM)}^{self.text(node.exp, ATOM)}", POWER

    def _print_MatrixBase(self, node: Any) -> Printed:
        """A single row or column is a vector."""
        return self._list(list(node) if 1 in node.shape else node.tolist()), ATOM

    def _print_NDimArray(self, node: Any) -> Printed:
        return self._list(node.tolist()), ATOM

    def _print_Tuple(self, node: Any) -> Printed:
        return self._list(list(node)), ATOM

    def _list(self, items: list[Any]) -> str:
        return f"[{', '.join(self._list(item) if isinstance(item, list) else self.text(item) for item in items)}]"

    def _print_Indicator(self, node: Expr) -> Printed:
        return self._call("if", self._volume(node), "1", "-1")

    def _volume(self, indicator: Expr) -> str:
        """The name of the mesh's volume that an `Indicator` refers to."""
        index = int(indicator.args[0])
        return list(self.statement.mesh.volumes)[index] if self.statement and self.statement.mesh else f"volume{index}"

    def _print_SpaceIntegral(self, node: SpaceIntegral) -> Printed:
        """Prints `integral(expr on surface where inequality)`, without the clauses that do not apply."""
        unbound = {name: at for name, at in self.fixed.items() if not node.binds(name)}
        inner = replace(self, fixed=unbound)
        on = f" on {node.surface}" if node.surface else ""
        where = "" if node.where == 1 else f" where {inner.inequality(node.where)}"
        return f"integral({inner.text(node.integrand)}{on}{where})", ATOM

    def _print_Application(self, node: Expr) -> Printed:
        """One of pdsl's primitives, a built-in function, or a call of one of the user's names."""
        if isinstance(node, If):
            level, above, below = node.args
            if above == level and below == -level and not self._declared("abs"):
                return self._call("abs", level)
            test = self._volume(level) if isinstance(level, Indicator) else f"{self.text(level)} > 0"
            return self._call("if", test, above, below)
        if isinstance(node, Lookup):
            index, order, argument = node.args
            table = self.statement.tables[index].name if self.statement else f"table{index}"
            return self._call(table + "'" * int(order), argument)
        if isinstance(node, Multilinear):
            table = self.statement.tables[node.args[0]].name if self.statement else f"table{node.args[0]}"
            places = [part.args[2] if isinstance(part, Lookup) else part for part in node.positions]
            steps = "".join(f"_step{axis + 1}" for axis, order in enumerate(node.orders) if order)
            return self._call(table + steps, *places)
        if isinstance(node, Series):
            if not self.statement:
                return self._call(f"function{node.args[0]}" + "'" * sum(node.orders), *node.arguments)
            unknown = self.statement.unknowns[self.statement.functions[int(node.args[0])]]
            suffix = "".join(argument * order for argument, order in zip(unknown.of, node.orders))
            function = f"series_{unknown.name}" if unknown.bounded or unknown.guess else unknown.name
            return self._call(f"{function}_{suffix}" if suffix else function, *node.arguments)
        name = node.func.__name__
        if node.func == Integral:
            return self._integral(*node.args)
        if node.func == Convolve:
            return self._call("convolve", *node.args)
        if node.func == Diff or not isinstance(node, AppliedUndef):
            name = _RENAMED.get(name, name)
            if name not in FUNCTIONS and name not in ("diff", "re", "im", "conj", "arg"):
                raise ProblemError(f"sympy's {name} has no counterpart in pdsl.")
        return self._call(checked_name(name), *node.args)


def _is_negative(term: Expr) -> bool:
    return float(term.as_coeff_Mul()[0]) < 0
