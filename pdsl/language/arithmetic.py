"""Numbers, powers and the built-in functions, with every constant tried in float64 before sympy sees it.

To fold a constant is to replace it by its numerical value. `If(level, a, b)` is a where the expression `level` is
positive, and b elsewhere. It spells abs, sign, min and max too. `precise` evaluates an expression in 200 digits.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple

import sympy
from sympy import Expr, S

from pdsl.language import limits
from pdsl.language.errors import ProblemError
from pdsl.language.numeric import evaluator
from pdsl.language.precise import Precise, decimal, is_finite, precise
from pdsl.language.symbols import Floor, If, Lookup, exp

NOT_FINITE = "this is not a finite real number."
_UNROUNDED = ContextVar("unrounded", default=False)
_DIGITS = 200  # as many as `precise.py` works in
SOUND = 1e-13  # a constant that float64 gets more wrong has lost digits by cancellation
_LARGEST_ORDER = 709  # the logarithm of the largest float64
_EXTENDED_ORDER = 1e15  # beyond it, float64 could not hold the logarithm to a unit
EXACT = 2**53  # float64 holds every whole number below it
_EXACT_EXPONENT = 64  # sympy raises a number to a larger power, or takes a deeper root, too slowly
_EXACT_ROOT = 4
_SIMPLE_DENOMINATOR = 12  # an exponent such as 1/3 or 5/12 stays a fraction
_SAME_RATIO = 1e-15  # a few roundings
_EXACT_DENOMINATOR = 10_000  # sums of fractions with larger ones grow without bound


@contextmanager
def unrounded() -> Iterator[None]:
    """Numbers that are read meanwhile keep many digits, so that sympy folds sqrt(1 + 1e-18) - 1 without loss."""
    token = _UNROUNDED.set(True)
    try:
        yield
    finally:
        _UNROUNDED.reset(token)


def refolded(constant: Expr, lower_again: Callable[[], Expr]) -> Expr:
    """Returns the constant, or a more accurate value if float64 has lost digits in it by cancellation.

    `lower_again` reads the constant's text once more, which is done here in many digits.
    """
    if _UNROUNDED.get() or not constant.is_Number:
        return constant
    with unrounded():
        exact = precise(lower_again(), {})
    is_lost = is_finite(exact) and not math.isclose(constant, exact, rel_tol=SOUND)
    return sympy.Float(float(exact)) if is_lost else constant


def _float(value: float | Precise) -> Expr:
    """The value as sympy's Float: in many digits inside `unrounded`, and otherwise in float64."""
    return sympy.Float(decimal(value), _DIGITS) if _UNROUNDED.get() else sympy.Float(float(value))


def number(digits: str) -> Expr:
    """A numeral's value: exact if it is a whole number that float64 holds."""
    if not math.isfinite(value := float(digits)):
        raise ProblemError(NOT_FINITE)
    return sympy.Integer(int(value)) if digits.isdigit() and value < EXACT else _float(value)


def _finite(constant: Expr) -> float:
    """The constant's value in float64. Raises ProblemError if it has none."""
    if not math.isfinite(value := evaluator(constant)({})):
        raise ProblemError(NOT_FINITE)
    return value


def _folded(constant: Expr) -> Expr:
    """A function of numbers as a number, or beyond the range of float64 as a number times an exponential."""
    if not _UNROUNDED.get() and sys.float_info.min < abs(quick := evaluator(constant)({})) < math.inf:
        return sympy.Float(quick)
    if not is_finite(value := precise(constant, {})):
        raise ProblemError(NOT_FINITE)
    if value == 0 or abs(order := value.context.log(abs(value))) < _LARGEST_ORDER:
        return _float(value)
    if order < -_EXTENDED_ORDER:
        return S.Zero
    if order > _EXTENDED_ORDER:
        raise ProblemError(NOT_FINITE)
    return _float(value / value.context.exp(int(order))) * exp(int(order))


def _is_literal(expression: Expr) -> bool:
    """Whether it is made of numbers and smooth functions alone, so that it can be folded."""
    return expression.is_number and not expression.has(If, Floor) and _measure(expression).is_self_contained


def _tame(exponent: Expr) -> Expr:
    """An exponent with its large fractions as floats, so that sympy never raises a number to them exactly."""
    large = [
        part for part in exponent.atoms(sympy.Rational) if abs(part.p) > _EXACT_EXPONENT or part.q > _SIMPLE_DENOMINATOR
    ]
    return exponent.xreplace({part: sympy.Float(part) for part in large})


def _exp(x: Expr) -> Expr:
    """The exponential. A constant is folded, and anything else becomes pdsl's own `exp`, which sympy does not split."""
    return _smooth("exp")(_tame(x) if x.has(sympy.log) else x) if _is_literal(x) else exp(x)


def power(base: Expr, exponent: Expr) -> Expr:
    """`base**exponent`. sympy would work out 9^9^9 exactly, so constants are folded here, and exponents are limited."""
    if exponent is S.NegativeOne and base.is_Integer and 0 < abs(base.p) < sys.maxsize:  # as in x/2: nothing to fold
        return sympy.Rational(1, base.p)
    if _is_literal(base) and _is_literal(exponent):
        if base.is_negative and exponent is S.Half:
            raise ProblemError(f"{NOT_FINITE} The imaginary unit is written 1j.")
        value = _folded(sympy.Pow(base, exponent, evaluate=False))
        # Exact arithmetic is kept only where it is certain to be cheap.
        is_simple = exponent.is_Rational and abs(exponent.p) <= _EXACT_EXPONENT and exponent.q <= _EXACT_ROOT
        if not (is_simple and base.is_Atom) or value.args:
            return value
    elif exponent.is_Number and abs(exponent) > limits.EXPONENT:
        raise ProblemError(f"this exponent is past the limit of {limits.EXPONENT}.")
    elif not exponent.is_Integer:
        exponent = _tame(exponent)
    result = base**exponent
    # sympy turns the root of a square into its own Abs.
    return result if exponent.is_Integer else result.replace(sympy.Abs, absolute)


def branch(level: Expr, above: Expr, below: Expr) -> Expr:
    """`If`, decided at once if the level is a plain number."""
    if _is_literal(level):
        return above if _finite(level) > 0 else below
    return If(level, above, below)


def absolute(x: Expr) -> Expr:
    return branch(x, x, -x)


def product(factors: Sequence[Expr]) -> Expr:
    """Returns the product of the factors, with any x/abs(x) in it rewritten as the step `If(x, 1, -1)`.

    As a quotient it would pass for continuous, and be 0/0 at the jump.
    """
    result = sympy.Mul(*factors)
    parts = sympy.Mul.make_args(result) if result.has(If) else ()
    for size, order in (part.as_base_exp() for part in parts):
        if isinstance(size, If) and order in (1, -1) and size.args[1] == size.args[0] == -size.args[2]:
            level = size.args[0]
            for other in (level, *(part**-order for part in parts)):
                rest = result / (size / other) ** order
                cancels = all(part.is_Number or part in parts for part in sympy.Mul.make_args(rest))
                if cancels and (multiple := _multiple(other, level)):
                    return product([rest, multiple**-order]) * If(level, 1, -1)
    return result


def _multiple(expression: Expr, other: Expr) -> Expr | None:
    """The number by which the other must be multiplied to give the expression, if there is one."""
    ours = expression.as_coefficients_dict()
    theirs = other.as_coefficients_dict()
    ratios = [sympy.S(ours[term]) / weight for term, weight in theirs.items()] if ours.keys() == theirs.keys() else []
    return (
        ratios[0] if ratios and all(math.isclose(ratio, ratios[0], rel_tol=_SAME_RATIO) for ratio in ratios) else None
    )


def maximum(*values: Expr) -> Expr:
    """The greatest, as nested `If`s. Each holds its operands twice, so only a balanced tree of them stays small."""
    if len(values) == 1:
        return values[0]
    middle = (len(values) + 1) // 2
    first, second = maximum(*values[:middle]), maximum(*values[middle:])
    return within_limits(branch(first - second, first, second))


def minimum(*values: Expr) -> Expr:
    """The least, as a balanced tree of `If`s."""
    if len(values) == 1:
        return values[0]
    middle = (len(values) + 1) // 2
    first, second = minimum(*values[:middle]), minimum(*values[middle:])
    return within_limits(branch(first - second, second, first))


def _floor(x: Expr) -> Expr:
    """The floor: a whole number for a constant, and otherwise the unevaluated `Floor`."""
    return within_limits(sympy.Integer(math.floor(_finite(x)))) if _is_literal(x) else Floor(x)


def _multiplied_out(expression: Expr) -> int:
    """Estimates how many terms sympy would make in splitting the expression into real and imaginary parts.

    The count is capped just past the limit on terms.
    """
    counts = [_multiplied_out(part) for part in expression.args]
    if expression.is_Pow and expression.exp.is_Integer:
        count = math.comb(counts[0] + abs(expression.exp.p) - 1, counts[0] - 1)
    elif expression.is_Mul or not counts:
        count = math.prod(counts)
    else:
        # A function of a complex argument splits into about four real functions, as sin(a + ib) does.
        count = sum(counts) * (1 if expression.is_Add else 4)
    return min(count, limits.TERMS + 1)


def _smooth(name: str) -> Callable[..., Expr]:
    """The built-in that applies sympy's function of this name. It folds constants, and simplifies nothing else."""
    function = getattr(sympy, name)

    def apply(*arguments: Expr) -> Expr:
        """Returns the function of the arguments: unevaluated if they vary, and else its exact or float value."""
        if not all(map(_is_literal, arguments)):
            # sympy multiplies out a hyperbolic function's argument to learn whether it is real.
            if name.endswith("h") and _multiplied_out(arguments[0]) > limits.TERMS and not arguments[0].is_real:
                raise ProblemError(f"multiplied out, this argument passes the limit of {limits.TERMS} terms.")
            return function(*arguments, evaluate=False)  # sympy's rewriting is slow, and asks about assumptions
        value = _folded(function(*arguments, evaluate=False))
        if value.args or any(argument.has(exp) for argument in arguments):
            return value
        # Exact values, as of sin(pi/2), are tried only for arguments so shallow that sympy is quick.
        exact = function(*arguments) if all(_measure(argument).depth <= 2 for argument in arguments) else None
        return exact if exact is not None and not exact.has(S.ComplexInfinity, S.NaN) else value

    return apply


def _of_reciprocal(name: str) -> Callable[[Expr], Expr]:
    """The built-in that applies this function to 1/x, as asec(x) is acos(1/x)."""
    return lambda x: _smooth(name)(power(x, S.NegativeOne))


_CIRCULAR = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_RECIPROCAL = ("csc", "sec", "cot", "csch", "sech", "coth")
_UNARY: dict[str, Callable[..., Expr]] = {
    **{name: _smooth(name) for name in ("log", "erf", "erfc", *_CIRCULAR, *_RECIPROCAL)},
    **{prefix + name: _smooth("a" + name) for name in _CIRCULAR for prefix in ("a", "arc")},
    **{prefix + name: _of_reciprocal("a" + of) for name, of in zip(_RECIPROCAL, _CIRCULAR) for prefix in ("a", "arc")},
    "exp": _exp,
    "ln": _smooth("log"),
    "log10": lambda x: _smooth("log")(x) / sympy.log(10),
    "sqrt": lambda x: power(x, S.Half),
    "abs": absolute,
    "sign": lambda x: branch(x, S.One, branch(-x, S.NegativeOne, S.Zero)),
    "floor": _floor,
}

FUNCTIONS: dict[str, tuple[Callable[..., Expr], int | None]] = {
    **{name: (function, 1) for name, function in _UNARY.items()},
    "atan2": (_smooth("atan2"), 2),
    "mod": (lambda a, b: a - b * _floor(a * power(b, S.NegativeOne)), 2),
    "min": (minimum, None),
    "max": (maximum, None),
}
"""Each function of numbers with its count of arguments; None stands for two or more."""


class _TreeSize(NamedTuple):
    terms: int
    depth: int
    is_self_contained: bool  # it can be evaluated with no table


@lru_cache(maxsize=20_000)
def _measure(expression: Expr) -> _TreeSize:
    """Returns the size and depth of an expression's tree, and whether it is free of tables.

    Raises ProblemError for a number that is not finite, and for a power or a product past its limit.
    """
    if not expression.args:
        if expression.is_number:
            _finite(expression)
        return _TreeSize(1, 1, True)
    if expression.is_Pow and expression.exp.is_Number and abs(expression.exp) > limits.EXPONENT:
        raise ProblemError(f"this gives an exponent past the limit of {limits.EXPONENT}.")
    if expression.is_Mul and len(expression.args) > limits.FACTORS:
        raise ProblemError(f"this product is past the limit of {limits.FACTORS} factors.")
    sizes, depths, plain = zip(*map(_measure, expression.args))
    return _TreeSize(1 + sum(sizes), 1 + max(depths), all(plain) and not isinstance(expression, Lookup))


def size(expression: Expr) -> int:
    """The count of numbers, names and operations, with shared parts counted each time."""
    return _measure(expression).terms


def within_limits(expression: Expr) -> Expr:
    """The expression, once it is known to be of a workable size and to hold only finite real numbers.

    A leading fraction with a very large numerator or denominator is turned into a float.
    """
    terms, depth, _ = _measure(expression)
    if terms > limits.TERMS:
        raise ProblemError(f"written out in full, this passes the limit of {limits.TERMS} terms.")
    if depth > limits.NESTING:
        raise ProblemError(f"written out in full, this is nested past the limit of {limits.NESTING} levels.")
    factor, rest = expression.as_coeff_Mul()
    if factor.is_Rational and (abs(factor.p) > EXACT or factor.q > _EXACT_DENOMINATOR):
        return (sympy.Float(factor, _DIGITS) if _UNROUNDED.get() else sympy.Float(float(factor))) * rest
    return expression
