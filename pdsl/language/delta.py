"""The built-in `delta`, which is written as the derivative of a step so that it is an impulse like any other.

If a is affine in x, then delta(a) = diff(H(a), x)/a_x for the unit step H. If a = T*(q - floor(q)) - b, as `mod` makes
it, then the step is a staircase such as -floor(b/T - q), which rises once in each period.
"""

import math

import sympy
from sympy import Expr, S

from pdsl.language.calculus import dependence
from pdsl.language.environment import Environment
from pdsl.language.errors import ProblemError
from pdsl.language.operands import Operands
from pdsl.language.statement import TIME
from pdsl.language.symbols import Floor, If, jet_variables, nonlocal_terms, partial, symbol
from pdsl.language.syntax import Node

_FORM = "delta takes a coordinate less a constant, as in delta(x - a), or repeats that, as in delta(mod(t, 8) - 2)."
_SAME_SLOPE = 1e-12  # slopes that agree this well differ by rounding


def delta(operands: Operands, call: Node) -> Expr:
    """`delta(x - a)`, with a prime for each derivative. Several arguments stand for the product of their impulses."""
    order = len("".join(call.words[1:]))
    if order and len(call.parts) > 1:
        raise ProblemError("a prime needs a function of one argument. Write diff(delta(...), x).")
    scope = operands.scope
    return sympy.Mul(*(_impulse(scope, scope.calculus.expand(operands.scalar(part)), order) for part in call.parts))


def _impulse(scope: Environment, argument: Expr, order: int) -> Expr:
    """The impulse at the zeros of the argument, or its derivative of this order by the argument."""
    if jet_variables(argument):
        raise ProblemError("an impulse cannot depend on a field. Write its effect under 'events', with 'when'.")
    names = scope.names
    variables = sorted(atom.name for atom in argument.free_symbols if scope.value(atom) is None)
    bound = [name for name in variables if name not in names.kinds]  # the variables of enclosing integrals
    along = [*bound, *dependence(argument, (*names.space, TIME), names.fields)]
    if not along or nonlocal_terms(argument):
        raise ProblemError(_FORM)
    if len(along) > 1 and set(along) <= set(names.space) and not order:
        return _on_a_surface(scope, argument, along)
    coordinate = symbol(along[0])
    slope = partial(argument, coordinate)
    if slope == 0 or slope.has(*map(symbol, along)):
        raise ProblemError(_FORM)
    floors = [term for term in argument.atoms(Floor) if term.has(coordinate)]
    if len(floors) > 1 or any(term.has(coordinate) for term in argument.atoms(If)):
        raise ProblemError(_FORM)
    # The step rises with the coordinate, so that an impulse right at the start is seen.
    sign = -1 if (scope.value(slope) or 0) < 0 else 1
    step = sign * _staircase(scope, argument, floors[0], coordinate) if floors else If(sign * argument, S.One, S.Zero)
    mean = S.Zero
    if coordinate.name in scope.source.get("periodic", ()):  # the step must not fall back where the ends join
        lower, upper = scope.interval(coordinate.name)
        first, last = (step.xreplace({coordinate: sympy.Float(end)}) for end in (lower, upper))
        mean = (last - first) / (upper - lower)
    impulse = scope.calculus.derivative(step - mean * coordinate, coordinate.name) + mean
    for _ in range(order):
        impulse = scope.calculus.derivative(impulse, coordinate.name)
    return impulse / (sign * slope ** (order + 1))


def _on_a_surface(scope: Environment, level: Expr, coordinates: list[str]) -> Expr:
    """The impulse on the surface where a function of space is zero: grad(H).grad(level)/|grad(level)|^2."""
    step = If(level, S.One, S.Zero)
    slopes = {name: partial(level, symbol(name)) for name in coordinates}
    weights = {
        name: slope / symbol("r") ** 2 if name in scope.frame.angles else slope for name, slope in slopes.items()
    }
    steepness = sympy.Add(*(weights[name] * slopes[name] for name in coordinates))
    return sympy.Add(*(scope.calculus.derivative(step, name) * weights[name] / steepness for name in coordinates))


def _staircase(scope: Environment, argument: Expr, floor: Expr, coordinate: Expr) -> Expr:
    """The function that rises by 1 wherever an argument made by `mod` rises through zero."""
    count = sympy.Dummy(real=True)
    cycles = floor.args[0]
    period = -partial(argument.xreplace({floor: count}), count)
    phase = -argument.xreplace({floor: cycles}).xreplace({coordinate: S.Zero}) / period
    ratio = scope.value(period * partial(cycles, coordinate) / partial(argument, coordinate))
    length, fraction = scope.value(period), scope.value(phase)
    if ratio is None or length is None or fraction is None or not math.isclose(ratio, 1, rel_tol=_SAME_SLOPE):
        raise ProblemError(_FORM)
    if not 0 <= fraction < 1:
        raise ProblemError("this argument is never zero, since mod(t, T) lies from 0 to below T.")
    rises = partial(cycles, coordinate)
    # The step is taken just after its place, as that of `If` is, so that an impulse at the start is seen.
    direction = 1 if (scope.value(rises) or 0) > 0 else -1
    return (-1 if length > 0 else 1) * direction * Floor(-direction * (cycles - phase))
