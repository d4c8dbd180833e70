"""Inflow boundaries: where the characteristics of a first-order transport enter the box, and so need a condition.

See LeVeque, Finite Volume Methods for Hyperbolic Problems (Cambridge, 2002), section 3.11.

The box is the product of the coordinates' intervals. A face is where one coordinate is at an `end` of its interval.
A `Point` maps the names of coordinates and parameters to numbers. `search` uses interval arithmetic to find an
`example` of a point where all given expressions are positive, or to prove that the set of them `is_empty`.
"""

from functools import lru_cache
from typing import TypeVar

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.language.enclosures import search
from pdsl.language.numeric import Point
from pdsl.language.probing import approach
from pdsl.language.statement import Statement
from pdsl.language.symbols import Floor, If, Lookup, symbol

# Two depths below a face, as shares of the box. The second is about as close as rounding allows.
_FAR = 1e-10
_CLOSE = 1e-14
# Between those depths, a square root falls to a hundredth. What keeps this share of its size does not vanish there.
VANISHING = 0.05
_CLEARLY = 1e-3  # of the largest speed: a slower flow through a face may be the mesh's error

Speed = TypeVar("Speed", Expr, NDArray[np.float64])  # a formula, or its values where it depends on the solution


def transport_speed(of_slope: Speed, of_rate: Speed, direction: float) -> Speed:
    """The speed b/a of a*u_t + b*u_x as the march proceeds. `direction` is negative for a march backwards in time."""
    return of_slope / of_rate * (1 if direction > 0 else -1)


def inward(statement: Statement, speed: Speed, coordinate: str, end: float) -> Speed:
    """A speed at a face, counted into the box."""
    return speed if end == statement.domain[coordinate][0] else -speed


def flows_only_out(statement: Statement, speeds: NDArray[np.float64], coordinate: str, end: float) -> bool:
    """Whether a solved transport clearly moves toward this face, all over it and all over the opposite one.

    `speeds` are samples on the mesh, whose first axis runs from one of these faces to the other.
    """
    return bool((inward(statement, speeds[[0, -1]], coordinate, end) < -_CLEARLY * np.abs(speeds).max()).all())


def flows_in(statement: Statement, speed: Expr, coordinate: str, end: float, given: Point | None = None) -> bool:
    """Whether a transport enters through some part of a face, however small, or through its `given` point.

    `speed` is positive toward higher values of the coordinate. One that tends to zero at the face, as sin(pi*x) does
    at x = 1, brings nothing in, whatever rounding leaves of it.
    """
    levels = _inflow_levels(statement, speed, coordinate, end)
    return search(statement, levels, given or {}).example is not None


@lru_cache(maxsize=64)
def _inflow_levels(statement: Statement, speed: Expr, coordinate: str, end: float) -> tuple[Expr, Expr]:
    """Two functions on the face that are both positive where the transport enters."""
    _, at_the_face = _below_a_face(statement, speed, coordinate, end)
    lasts = growth_toward(statement, speed, coordinate, end) ** 2 - VANISHING**2
    return inward(statement, at_the_face, coordinate, end), lasts


def growth_toward(statement: Statement, coefficient: Expr, coordinate: str, end: float) -> Expr:
    """The factor by which a coefficient changes as it comes 10,000 times closer to a face, as a function on that face.

    It is 1 for a coefficient with a limit other than zero, 1e-4 for a simple zero, and 1e4 for a simple pole.
    """
    far, close = _below_a_face(statement, coefficient, coordinate, end)
    if far.is_zero:
        return sympy.S.Zero
    # Factors that do not vary toward the face cancel, though one that switches may be zero over a part of it.
    switching = sympy.Mul(*(factor for factor in sympy.Mul.make_args(far) if factor.has(If, Floor, Lookup)))
    return If(switching**2, close / far, 0)


def _below_a_face(statement: Statement, expression: Expr, coordinate: str, end: float) -> tuple[Expr, Expr]:
    """The expression at the far depth and at the close one, with numbers for the parameters.

    `approach` gives the two points at those depths inside the face.
    """
    parameters = {symbol(name): sympy.Float(value) for name, value in statement.parameters.items()}
    far, close = (
        expression.xreplace({**parameters, symbol(coordinate): sympy.Float(point[coordinate])}).evalf()
        for point in approach(statement, {coordinate: end}, coordinate, _FAR, _CLOSE)
    )
    return far, close
