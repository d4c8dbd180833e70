"""Splits complex expressions into their real and imaginary parts, so that every method solves a real system.

While a line is lowered, the imaginary unit is the plain symbol `IMAGINARY`, and a complex field h is one jet variable.
Sums, products, derivatives and integrals treat both like any other symbol. All other functions split their argument
at once, and so does the finished line. The parts of h are the real fields named re(h) and im(h).
Roots and logarithms take their principal values.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import sympy
from sympy import Expr, S

from pdsl.language.arithmetic import FUNCTIONS, absolute, branch, power, within_limits
from pdsl.language.calculus import Calculus
from pdsl.language.errors import ProblemError
from pdsl.language.symbols import RECIPROCALS, Convolve, Diff, If, Integral, JetVariable, SpaceIntegral, symbol

IMAGINARY = symbol("imaginary#")
UNSOLVED_PARTS = (symbol("unsolved#re"), symbol("unsolved#im"))  # of an eigenvalue that is yet to be found
TAKE_A_PART = "Take re(...), im(...) or abs(...) of it, or list only the fields that are complex under 'complex'."


class Parts(NamedTuple):
    """A complex value as two real expressions."""

    re: Expr
    im: Expr

    def whole(self) -> Expr:
        return self.re + IMAGINARY * self.im

    def times(self, other: "Parts") -> "Parts":
        """The complex product."""
        real = within_limits(self.re * other.re - self.im * other.im)
        return Parts(real, within_limits(self.re * other.im + self.im * other.re))

    def reciprocal(self) -> "Parts":
        """1/z."""
        if self.re == 0:
            return Parts(S.Zero, -power(self.im, S.NegativeOne))
        scale = power(self.re**2 + self.im**2, S.NegativeOne)
        return Parts(self.re * scale, -self.im * scale)

    def raised(self, count: int) -> "Parts":
        """A whole power, by repeated squaring."""
        if count < 0:
            return self.raised(-count).reciprocal()
        if count < 2:
            return self if count else Parts(S.One, S.Zero)
        half = self.raised(count // 2)
        return half.times(half).times(self.raised(count % 2))

    def magnitude(self) -> Expr:
        return absolute(self.re + self.im) if 0 in self else power(self.re**2 + self.im**2, S.Half)

    def phase(self) -> Expr:
        """The argument, above -pi and up to pi. On the axes it is spelled by branches, since sympy rewrites atan2."""
        if self.im == 0:
            return branch(-self.re, S.Pi, S.Zero)
        if self.re == 0:
            return S.Pi / 2 * _real("sign", self.im)
        return _real("atan2", self.im, self.re)


def _real(name: str, *arguments: Expr) -> Expr:
    """A built-in function of real arguments."""
    return FUNCTIONS[name][0](*arguments)


def _polar(magnitude: Expr, phase: Expr) -> Parts:
    return Parts(magnitude * _real("cos", phase), magnitude * _real("sin", phase))


def _log(z: Parts) -> Parts:
    return Parts(_real("log", z.magnitude()), z.phase())


def _cosh(z: Parts) -> Parts:
    return Parts(_real("cosh", z.re) * _real("cos", z.im), _real("sinh", z.re) * _real("sin", z.im))


def _sinh(z: Parts) -> Parts:
    return Parts(_real("sinh", z.re) * _real("cos", z.im), _real("cosh", z.re) * _real("sin", z.im))


def _tanh(z: Parts) -> Parts:
    """sinh(z)/cosh(z), with both divided by the cosh of the real part, which may overflow."""
    slope, cosine, sine = _real("tanh", z.re), _real("cos", z.im), _real("sin", z.im)
    return Parts(slope * cosine, sine).times(Parts(cosine, slope * sine).reciprocal())


def _turned(z: Parts, sign: int = 1) -> Parts:
    """The value times the imaginary unit, or with a sign of -1, divided by it."""
    return Parts(-sign * z.im, sign * z.re)


def _power(base: Parts, exponent: Parts) -> Parts:
    """The principal value of a power."""
    if exponent.im == 0:
        return _polar(power(base.magnitude(), exponent.re), exponent.re * base.phase())
    return _ANALYTIC["exp"](exponent.times(_log(base)))


_ANALYTIC: dict[str, Callable[[Parts], Parts]] = {
    "exp": lambda z: _polar(_real("exp", z.re), z.im),
    "log": _log,
    "ln": _log,
    "log10": lambda z: _log(z).times(Parts(1 / sympy.log(10), S.Zero)),
    "sqrt": lambda z: _power(z, Parts(S.Half, S.Zero)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _turned(_sinh(_turned(z)), -1),
    "cos": lambda z: _cosh(_turned(z)),
    "tan": lambda z: _turned(_tanh(_turned(z)), -1),
}


class ComplexSplitter:
    """Splits the expressions of one problem. `fields` gives the two parts of each complex field."""

    def __init__(self, calculus: Calculus, fields: Mapping[str, tuple[str, str]]) -> None:
        self._calculus = calculus
        self._fields = fields
        self._is_needed = bool(fields)  # a real problem pays nothing
        self._found: dict[Expr, Parts] = {}

    def imaginary_unit(self) -> Expr:
        """The symbol of 1j. From now on, expressions may be complex."""
        self._is_needed = True
        return IMAGINARY

    def is_complex(self, expression: Expr) -> bool:
        """Whether the expression holds the imaginary unit or a complex field, outside re, im, abs and arg."""
        return self._is_needed and self.split(expression) != (expression, 0)

    def real(self, expression: Expr, what: str = "this") -> Expr:
        """The expression in real terms. Raises ProblemError if it has an imaginary part."""
        real, imaginary = self.split(expression)
        if imaginary != 0:
            raise ProblemError(f"{what} must be real, but is complex. {TAKE_A_PART}")
        return real

    def by_field(self, field: str, value: Expr) -> dict[str, Expr]:
        """The value of a field, by the real fields that hold it."""
        if field in self._fields:
            return dict(zip(self._fields[field], self.split(value)))
        real, imaginary = self.split(value)
        if imaginary != 0:
            raise ProblemError(f"this is complex, but {field} is real. Take re(...) of it, or add 'complex: {field}'.")
        return {field: real}

    def power(self, base: Expr, exponent: Expr) -> Expr:
        """`base**exponent`, of which either may be complex."""
        if exponent.is_Integer or not (self.is_complex(base) or self.is_complex(exponent)):
            return power(base, exponent)
        if exponent.is_Number and float(exponent).is_integer():
            return power(base, sympy.Integer(int(exponent)))
        return _power(self.split(base), self.split(exponent)).whole()

    def applied(self, name: str, arguments: list[Expr]) -> Expr:
        """The built-in function of this name, of arguments that may be complex."""
        if not any(map(self.is_complex, arguments)):
            return _real(name, *arguments)
        z = self.split(arguments[0])
        if name == "abs":
            return z.magnitude()
        if name in _ANALYTIC:
            return _ANALYTIC[name](z).whole()
        if name in RECIPROCALS:
            return _ANALYTIC[RECIPROCALS[name]](z).reciprocal().whole()
        return _real(name, *(self.real(argument, f"the argument of {name}") for argument in arguments))

    def split(self, expression: Expr) -> Parts:
        """The real and the imaginary part of an expression. Derivatives that are left as written stay so."""
        if not self._is_needed:
            return Parts(expression, S.Zero)
        if expression not in self._found:
            self._found[expression] = self._split(expression)
        return self._found[expression]

    def _split(self, node: Expr) -> Parts:
        """Applies the rule of a node's own operation to the parts of its arguments."""
        if node == IMAGINARY:
            return Parts(S.Zero, S.One)
        if node.is_Symbol and (jet := JetVariable.of(node)) and jet.field in self._fields:
            return Parts(*(replace(jet, field=part).symbol for part in self._fields[jet.field]))
        if not any(map(self.is_complex, node.args)):
            return Parts(node, S.Zero)
        arguments = [self.split(argument) for argument in node.args]
        if node.is_Add:
            return Parts(*(sympy.Add(*terms) for terms in zip(*arguments)))
        if node.is_Mul:
            return reduce(Parts.times, sorted(arguments, key=lambda z: 0 in z))
        if node.is_Pow and node.exp.is_Integer:
            return arguments[0].raised(int(node.exp))
        if isinstance(node, If):
            return Parts(*(If(self.real(node.args[0]), *branches) for branches in zip(*arguments[1:])))
        if node.func == Diff:
            return Parts(*(self._calculus.derivative(part, node.args[1].name, is_flux=True) for part in arguments[0]))
        if node.func == Convolve:
            (a, b), (c, d) = arguments
            return Parts(_convolved(a, c) - _convolved(b, d), _convolved(a, d) + _convolved(b, c))
        if node.func in (Integral, SpaceIntegral):
            rest = [self.real(argument, "the limit of an integral") for argument in node.args[1:]]
            return Parts(*(node.func(part, *rest) if part != 0 else S.Zero for part in arguments[0]))
        return Parts(node.func(*(self.real(argument, "a function's argument") for argument in node.args)), S.Zero)


def _convolved(kernel: Expr, operand: Expr) -> Expr:
    return Convolve(kernel, operand) if kernel != 0 and operand != 0 else S.Zero
