"""The built-in calls whose arguments are more than numbers: `if`, derivatives, vector operators and integrals."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import sympy
from sympy import Expr

from pdsl.language import limits
from pdsl.language.alignment import aligned
from pdsl.language.calculus import Vector, bound_coordinates
from pdsl.language.errors import ProblemError
from pdsl.language.symbols import normal
from pdsl.language.syntax import Node

if TYPE_CHECKING:
    from pdsl.language.lowering import Lowering


def arguments(call: Node, count: int | None) -> tuple[Node, ...]:
    """The arguments of a call, which must number `count`, or two or more if that is None."""
    if len(call.parts) != count and (count is not None or len(call.parts) < 2):
        wanted = {None: "two or more arguments", 1: "one argument"}.get(count, f"{count} arguments")
        raise ProblemError(f"{call.words[0]} takes {wanted}, not {len(call.parts)}.")
    return call.parts


def _dot(left: Vector, right: Vector) -> Expr:
    return sympy.Add(*(a * b for a, b in zip(left, right)))


def _if(lowering: Lowering, call: Node) -> Expr:
    test, yes, no = arguments(call, 3)
    chosen = lowering.truth(test).choose(lowering.scalar(yes), lowering.scalar(no))
    return aligned(chosen, lowering.scope.names.coordinates)


def _diff(lowering: Lowering, call: Node) -> Expr:
    if len(call.parts) not in (2, 3):
        raise ProblemError("write diff(expr, x), or diff(expr, x, 2) for a higher order.")
    operand, variable, *rest = call.parts
    coordinates = lowering.scope.names.coordinates
    if variable.kind != "name" or "".join(variable.words) not in coordinates:
        raise lowering.fault(f"diff needs one of the coordinates here: {', '.join(coordinates)}.", variable)
    order = lowering.scope.value(lowering.scalar(rest[0])) if rest else 1
    if order not in range(1, limits.DERIVATIVE_ORDER + 1):
        message = f"the order must be a whole number from 1 to the limit of {limits.DERIVATIVE_ORDER}."
        raise lowering.fault(message, rest[0])
    result = lowering.scalar(operand)
    for _ in range(int(order or 0)):
        result = lowering.scope.calculus.derivative(result, variable.words[0])
    return result


def _grad(lowering: Lowering, call: Node) -> Vector:
    return lowering.scope.calculus.gradient(lowering.scalar(*arguments(call, 1)))


def _integral(lowering: Lowering, call: Node) -> Expr:
    integrand, variable, *ends = arguments(call, 4)
    scope, name = lowering.scope, "".join(variable.words)
    kind = scope.names.kinds.get(name)
    if variable.kind != "name" or "'" in name or kind not in (None, "coordinate"):
        raise lowering.fault("the variable of an integral is a coordinate, or a name that is not in use.", variable)
    body, uses = lowering.apart(integrand, frozenset() if kind else frozenset([name]))
    lowering.uses |= {use for use in uses if use[0] != name or isinstance(use[1], float)}
    integral = scope.calculus.integral(body, name, *map(lowering.scalar, ends))
    for coordinate in sorted(bound_coordinates(integral)):
        for limit in integral.args[2:]:
            if (value := scope.value(limit)) is not None:
                scope.place(coordinate, value)
    return integral


def _convolve(lowering: Lowering, call: Node) -> Expr:
    kernel, operand = arguments(call, 2)
    return lowering.scope.calculus.convolution(lowering.apart(kernel)[0], lowering.scalar(operand))


OPERATORS: dict[str, Callable[[Lowering, Node], Expr | Vector]] = {
    "if": _if,
    "diff": _diff,
    "grad": _grad,
    "div": lambda lowering, call: lowering.scope.calculus.divergence(lowering.vector(*arguments(call, 1))),
    "laplace": lambda lowering, call: lowering.scope.calculus.divergence(_grad(lowering, call)),
    "dot": lambda lowering, call: _dot(*map(lowering.vector, arguments(call, 2))),
    "dn": lambda lowering, call: _dot(tuple(map(normal, lowering.scope.names.space)), _grad(lowering, call)),
    "integral": _integral,
    "convolve": _convolve,
}
