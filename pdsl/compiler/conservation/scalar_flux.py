"""Where the flux of a single conservation law has its extremes and its inflections.

Godunov's flux is the least or greatest flux between two states, and so needs the extremes (S. Osher, Riemann solvers,
the entropy condition, and difference approximations, SIAM J. Numer. Anal. 21, 1984). The fastest wave between two
states is at one of them or at an inflection.
"""

from dataclasses import dataclass

import numpy as np
from sympy import Expr

from pdsl.compiler.conservation.ends import box_sides, exterior_state
from pdsl.compiler.conservation.initial import evaluated
from pdsl.compiler.conservation.terms import varies_along
from pdsl.compiler.conservation.waves import HyperbolicSystem
from pdsl.compiler.products import multiplied_out
from pdsl.fields.base import Floats
from pdsl.language.symbols import Lookup, partial, symbol
from pdsl.numerics.point_sets import kronecker_points

_PLACES = 12  # at which the data of a flux are frozen, to see whether its extremes move with them
_NOISE = 1e-7  # of its size nearby: a smaller change of a function is rounding, or the error of a table
_ZOOMS = 3
_ZOOM_POINTS = 33  # so that three zooms place an extreme 4,000 times more closely than the first points do
_SAME = 1e-4  # of the unknown's span: two extremes that are closer are one
_MOST = 12  # extremes or inflections, each of which costs an evaluation of the flux at every face


@dataclass(frozen=True)
class FluxShape:
    """The values of the unknown at which a flux has its extremes, and its speed has. Either is None if they move with
    the place or the time, or are too many to list."""

    extremes: tuple[float, ...] | None
    inflections: tuple[float, ...] | None


def stays_in_range(system: HyperbolicSystem) -> bool:
    """Whether the solution provably keeps within the range of its data, since every constant solves the equation."""
    form = system.form
    statement = form.statement
    if len(system.rows) > 1 or varies_along(system.contents[0], statement.coordinates):
        return False
    if any(exterior_state(system, side, case).fluxes for side in box_sides(form) for case in side.cases):
        return False
    terms = zip(statement.space, system.fluxes, system.sources)
    return bool(multiplied_out(sum(partial(flux, symbol(name)) + source for name, (flux,), (source,) in terms)) == 0)


def flux_shape(system: HyperbolicSystem, axis: int) -> FluxShape:
    """The shape of the flux along an axis, over all values that the solution may take."""
    if system.is_linear:
        return FluxShape((), ())
    return FluxShape(_extremes(system, system.fluxes[axis][0]), _extremes(system, system.matrices[axis][0][0]))


def _extremes(system: HyperbolicSystem, function: Expr) -> tuple[float, ...] | None:
    """The values of the unknown at which a function turns, if they are few and the same at all places."""
    form = system.form
    tabulator = form.tabulator
    statement = tabulator.statement
    (name,) = form.unknowns
    close = _SAME * tabulator.spans[name]
    points = tabulator.points(function, name)
    if stays_in_range(system):
        lower, upper = tabulator.ranges[name]
        reach = tabulator.spans[name] / 100  # since the range is that of samples
        points = points[(points >= lower - reach) & (points <= upper + reach)]
    is_varying = varies_along(function, statement.coordinates)
    found: list[float] = []
    for shares in kronecker_points(_PLACES if is_varying else 1, len(statement.domain)):
        place = {
            symbol(key): np.array(np.interp(s, (0, 1), ends))
            for s, (key, ends) in zip(shares, statement.domain.items())
        }

        def at(values: Floats, place: dict[Expr, Floats] = place) -> Floats:
            return evaluated(statement, [function], {**place, system.primitives[0]: values})[0]

        values = at(points)
        changes = np.diff(values)
        # The slope of a table is a staircase, whose treads are no turns.
        noise = _NOISE * (np.abs(values[1:]) + np.abs(values[:-1])) * (100 if function.has(Lookup) else 1)
        clear = np.flatnonzero(np.abs(changes) > noise)
        signs = np.sign(changes[clear])
        for turn in np.flatnonzero(signs[:-1] != signs[1:])[: _MOST + 1]:
            ends = points[[clear[turn], clear[turn + 1] + 1]]
            for _ in range(_ZOOMS):
                line = np.linspace(ends[0], ends[1], _ZOOM_POINTS)
                best = int(np.argmax(np.nan_to_num(signs[turn] * at(line), nan=-np.inf)))
                ends = line[[max(best - 1, 0), min(best + 1, len(line) - 1)]]
            if all(abs(line[best] - other) > close for other in found):
                found.append(float(line[best]))
        if len(found) >= (_PLACES // 2 if is_varying else _MOST):
            return None
    return tuple(sorted(found))
