"""The similarity solutions of the heat equation, which carry a front that spreads from a wall or from a jump.

They are the repeated integrals of erfc: Carslaw and Jaeger, Conduction of Heat in Solids (Oxford, 2nd edition, 1959),
appendix II. The `Corner` is where the wall, or a break in the initial state, meets the start of time, and `there` is a
point near it. A region's level is the function that is positive inside it.
"""

from collections.abc import Mapping

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.residuals.corners import Corner
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import If, exp, partial, symbol

Location = Mapping[str, float]

_NEWTON_STEPS = 6  # onto a surface, from a point near it
_FIRST_INSTANT = 1e-36  # of the run: the root of it is a length below rounding


def front_forms(statement: Statement, corner: Corner, diffusivity: Expr, there: Location) -> list[Expr]:
    """The forms of a front that spreads from a wall, or from a break in the initial state."""
    depth = wall_distance(statement, corner, there)
    elapsed = elapsed_time(statement, corner)
    step, kink, _ = forms = repeated_erfc(elapsed, depth, diffusivity, 3)
    name, place = corner.place[-1]
    if name in statement.periodic:
        return [(1 - step) * sympy.cos(np.pi * (symbol(name) - place) / statement.length(name)), depth - kink]
    if not corner.surface:
        return forms
    # A curved wall adds powers of the depth, which networks of the coordinates would be slow to learn.
    powers = [depth**power * form for form in (step, kink) for power in range(1, 4)]
    return [*forms, *powers, depth**4 * kink / elapsed]


def repeated_erfc(elapsed: Expr, depth: Expr, diffusivity: Expr, count: int) -> list[Expr]:
    """The first `count` similarity solutions of the heat equation, at a `depth` from a wall and a time `elapsed`.

    They are those for a unit step in the wall's value, in its slope, and so on.
    """
    length = 2 * sympy.sqrt(diffusivity) * plain_root(elapsed)
    step = sympy.erfc(depth / length)
    bump = length * exp(-((depth / length) ** 2)) / np.sqrt(np.pi)
    forms = [step, depth * step - bump]
    for n in range(2, count):
        forms.append((depth * forms[-1] + length**2 / 2 * forms[-2]) / n)
    return forms


def wall_distance(statement: Statement, corner: Corner, there: Location) -> Expr:
    """About the signed distance from the wall. In a periodic coordinate it has twice the period."""
    if corner.surface:
        # The level grows as a distance once it is divided by its slope on the surface, which Newton's method finds.
        level = statement.regions[corner.surface]
        slopes = {name: partial(level, symbol(name)) for name in statement.space}
        square = sum(slope**2 for slope in slopes.values())
        point = dict(there)
        for _ in range(_NEWTON_STEPS):
            steps = {name: evaluate(statement, level * slope / square, {}, point) for name, slope in slopes.items()}
            point |= {name: point[name] - float(step) for name, step in steps.items()}
        return level / np.nan_to_num(float(evaluate(statement, square, {}, point)) ** 0.5, nan=1.0)
    name, place = corner.place[1]
    if name in statement.periodic:
        return statement.length(name) / np.pi * sympy.sin(np.pi * (symbol(name) - place) / statement.length(name))
    return (corner.sides[1] or 1) * (symbol(name) - place)


def time_since(corner: Corner) -> Expr:
    """The time that has passed since the corner's moment."""
    return corner.sides[0] * (symbol(TIME) - corner.place[0][1])


def elapsed_time(statement: Statement, corner: Corner) -> Expr:
    """The time since the corner, kept above zero, so that at the start each form takes its limit from later times."""
    return If(time_since(corner), time_since(corner), _FIRST_INSTANT * statement.length(TIME))


def plain_root(square: Expr) -> Expr:
    """The square root as it stands: sympy's search for a simpler form would take longer than a small solve."""
    return sympy.Pow(square, sympy.S.Half, evaluate=False)
