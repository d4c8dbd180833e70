"""Harmonic functions that are singular at a corner of a plane domain, or in a hole.

Grisvard, Elliptic Problems in Nonsmooth Domains (Pitman, 1985). A `Corner` has its fixed coordinates as `place`. A
`ratio` is the D in u_xx + D u_yy = 0. Units are the network's Gaussians.
"""

from dataclasses import replace

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.residuals.corners import Corner
from pdsl.language.statement import Statement
from pdsl.language.symbols import symbol

_POLES = 6  # orders of them in a hole; the units take higher ones, which fade quickly
_FAINT = 1e-5  # of a field: a weaker pole is left to the units


def wedge_forms(corner: Corner, x: Expr, y: Expr, diffuses: bool) -> list[Expr]:
    """Harmonic functions that are singular at the corner. A field like a pressure is one order rougher.

    `x` and `y` are coordinates about the corner, from `isotropic_coordinates`. A field `diffuses` if an equation has
    its second derivatives along both. A hole gets a logarithm and poles. A re-entrant corner, whose `opening` is the
    angle that the domain fills, gets powers of the distance that are multiples of pi over that angle.
    """
    ahead, across, angle, logarithm = polar_parts(corner, x, y)
    square = ahead**2 + across**2 if corner.depth else x**2 + y**2

    def powers(*exponents: float) -> list[Expr]:
        return [square ** (p / 2) * wave(p * angle) for p in exponents for wave in (sympy.cos, sympy.sin)]

    if corner.is_hole:
        # The far field reaches a small hole's pole of order n with the nth power of its size.
        orders = min(_POLES, int(np.ceil(np.log(_FAINT) / np.log(corner.size)))) if corner.size else _POLES
        return [logarithm, *powers(*range(-1, -1 - orders, -1))]
    if not diffuses:
        return [angle, logarithm]
    if corner.opening:
        return powers(*(multiple * np.pi / corner.opening for multiple in (0.5, 1, 2)))
    forms = [angle, ahead * logarithm - across * angle, across * logarithm + ahead * angle]
    return forms if all(corner.sides) else forms + powers(0.5)


def shorter_side(statement: Statement, corner: Corner, ratio: float) -> float:
    """The shorter side of the box in the corner's plane, once the second coordinate is scaled for that diffusivity."""
    (first, _), (second, _) = corner.place
    return min(statement.length(first), statement.length(second) / ratio**0.5)


def isotropic_coordinates(statement: Statement, corner: Corner, ratio: float) -> tuple[Expr, Expr]:
    """Coordinates about the corner in which the field spreads alike in both directions."""
    (first, a), (second, b) = corner.place
    size = shorter_side(statement, corner, ratio)
    return (symbol(first) - a) / size, (symbol(second) - b) / (size * ratio**0.5)


def isotropic_corner(statement: Statement, corner: Corner, ratio: float) -> Corner:
    """The corner with its direction and depth in the coordinates of `isotropic_coordinates`."""
    direction = np.cos(corner.facing) + 1j * np.sin(corner.facing) / ratio**0.5
    depth = corner.depth * abs(direction) / shorter_side(statement, corner, ratio)
    return replace(corner, facing=float(np.angle(direction)), depth=float(depth))


def polar_parts(corner: Corner, x: Expr, y: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """The real and imaginary parts of z = x + iy, its angle, and log |z|.

    z is turned so that the angle's cut points out of the domain.

    The corner's `facing` is the direction of the middle of its opening. Its `depth` is half the way to where the domain
    begins again behind it, or zero if it does not.
    """
    s, r = corner.sides if corner.opening is None else (np.cos(corner.facing), np.sin(corner.facing))
    ahead, across = s * x + r * y, s * y - r * x
    square = x**2 + y**2
    if corner.depth:
        # A cut that came back into the domain would be a jump that no point sees. That of z/(1 + z/depth) ends in time.
        scale = (1 + ahead / corner.depth) ** 2 + (across / corner.depth) ** 2
        angle = sympy.atan2(across, ahead + square / corner.depth, evaluate=False)
        return (ahead + square / corner.depth) / scale, across / scale, angle, sympy.log(square / scale) / 2
    return ahead, across, sympy.atan2(across, ahead, evaluate=False), sympy.log(square) / 2
