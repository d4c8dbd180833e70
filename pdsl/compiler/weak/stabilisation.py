"""Streamline upwind Petrov-Galerkin terms, which keep a flow from ringing on cells that do not resolve it.

They multiply the equation's whole residual, so they vanish for the true solution and cost no accuracy. See A. N. Brooks
and T. J. R. Hughes, Comput. Methods Appl. Mech. Eng. 32 (1982).

A jet variable names a field's derivative, and here also the same derivative of its test function. `If(level, a, b)`
is a where the expression `level` is positive, and b elsewhere.
"""

from collections.abc import Sequence

import sympy
from sympy import Expr

from pdsl.compiler.weak.algebra import dot
from pdsl.language.statement import TIME
from pdsl.language.symbols import If, JetVariable, partial, symbol

DEGREE = symbol("degree#")  # of the polynomials

# Galerkin's method rings where the Peclet number between two nodes is well above 1. Below this one the ringing is
# slight and local, and the terms would only take time.
_LEAST_PECLET = 4


def reference_gradient(axis: int, coordinate: str) -> Expr:
    """The derivative of a cell's reference coordinate along a coordinate of space."""
    return symbol(f"reference#{axis}#{coordinate}")


def streamline_terms(space: Sequence[str], field: str, strong: Expr) -> tuple[dict[JetVariable, Expr], Expr]:
    """What multiplies each derivative of the test function, and a level that is positive where that is not zero.

    The first is empty if the equation, whose residual is `strong`, does not carry the field.
    """
    slopes = [JetVariable(field, (name,)) for name in space]
    velocity = [partial(strong, jet.symbol) for jet in slopes]
    diffusivity = [partial(strong, JetVariable(field, (name, name)).symbol) for name in space]
    gradients = [[reference_gradient(axis, name) for name in space] for axis in range(len(space))]
    # The rates at which the flow and diffusion cross the distance between two nodes.
    crossing_squared = DEGREE**2 * sympy.Add(*(dot(row, velocity) ** 2 for row in gradients))
    diffusing = DEGREE**2 * sympy.Add(*(dot([entry**2 for entry in row], diffusivity) for row in gradients))
    threshold_squared = (2 * _LEAST_PECLET * diffusing / len(space)) ** 2
    level = crossing_squared - threshold_squared
    # The SUPG parameter tau: half the time to pass between two nodes, fading to zero at the least Peclet number.
    delay = If(level, (1 - threshold_squared / crossing_squared) / (2 * sympy.sqrt(crossing_squared)), 0)
    # The velocity has the sign with which the equation is written. That sign belongs to the residual alone.
    rate = partial(strong, JetVariable(field, (TIME,)).symbol)
    orientation = -sympy.Add(*diffusivity) if any(diffusivity) else rate
    sign = If(orientation, 1, -1)
    return {jet: sign * delay * speed * strong for jet, speed in zip(slopes, velocity) if speed != 0}, level
