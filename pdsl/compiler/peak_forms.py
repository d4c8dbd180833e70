"""Narrow features of the data, such as a thin pulse or a small source, which a coarse grid could miss altogether."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.kernel import Kernel
from pdsl.compiler.probes import probe, scattered
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import Convolve, Floor, If, exp, symbol
from pdsl.numerics.polynomials import basis, gauss

_LINES = 12
_ZOOM = np.linspace(-1, 1, 33)
_NODES = gauss(8)[0]
_CHECKS = np.linspace(-0.999, 0.999, 23)
_LEVELS = 24
_MOST_CELLS = 2000
_MOST_PANELS = 20_000
_DIP_SAMPLES = 16_400
_SMALL = 0.01  # of the domain
_PEAKED = (sympy.cosh, sympy.tanh, sympy.erf, sympy.erfc, sympy.atan, sympy.sech)

Function = Callable[[list[Floats]], Floats]


@lru_cache(maxsize=64)
def integral_cuts(statement: Statement, term: Expr) -> tuple[Floats, int]:
    """What a Gauss rule needs to notice an integrand's peaks: cuts around those that stay, and cells for the others."""
    integrand, bound, *limits = term.args
    cuts, cells, known = np.empty(0), 1, {symbol(name) for name in (*statement.domain, *statement.parameters)}
    if not all(limit.free_symbols <= known for limit in limits):
        return cuts, cells
    ends = probe(statement, limits, {})
    span = np.array([ends.min(), ends.max()]) + (ends.std(1).max() * np.array([-0.01, 0.01]))
    place = {symbol(name): sympy.Float(values[0]) for name, values in scattered(statement).items()}
    for shape, distance in narrow_terms(with_plain_powers(statement, integrand)):
        moving, peaked = shape.has(*place), not (isinstance(shape, If) or shape.is_Pow)
        if not shape.has(bound) or not shape.free_symbols <= known | {bound} or (moving and not peaked):
            continue
        value, away = (_function(statement, part.xreplace(place), [bound.name]) for part in (shape, distance))
        with np.errstate(all="ignore"):
            (centres,) = _dips(away, [(span[0], span[1])])
            if not 0 < (peak := np.max(np.abs(value([centres])))) < np.inf or not span[0] < span[1]:
                continue
            edges = _bisected(lambda x, value=value: value([x]), centres, span, peak)  # type: ignore[misc]
        if not moving:
            cuts = np.union1d(cuts, edges[1:-1])
        elif (cells := max(cells, round(np.ptp(span) / np.diff(edges).min()))) > _MOST_PANELS:
            raise ProblemError("an integral has a moving peak that is too narrow to follow.")
    return cuts, cells


def with_plain_powers(statement: Statement, expression: Expr) -> Expr:
    """With a number for each exponent of parameters, and exp for each power whose exponent varies."""
    values = {symbol(name): sympy.Float(value) for name, value in statement.parameters.items()}

    def plain(power: Expr) -> Expr:
        if power.exp.free_symbols <= values.keys() and (exponent := power.exp.xreplace(values).evalf()).is_Number:
            return sympy.Pow(power.base, exponent, evaluate=False)
        return exp(power.exp * sympy.log(power.base, evaluate=False))

    return expression.replace(lambda node: node.is_Pow and not node.exp.is_Number, plain)


def narrow_terms(expression: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Terms that can be narrow, each with a smooth expression that is least at the feature."""
    for part in expression.args[1:] if expression.func == Convolve else expression.args:
        yield from narrow_terms(part)
    if isinstance(expression, exp):
        yield expression, -expression.args[0]
    elif isinstance(expression, _PEAKED):
        yield (1 / expression if isinstance(expression, sympy.cosh) else expression), expression.args[0] ** 2
    elif isinstance(expression, If):
        yield from ((If(sign * expression.args[0], 1, 0), -sign * expression.args[0]) for sign in (1, -1))
    elif expression.is_Pow and expression.exp.is_Number and not 0 <= expression.exp <= 8:
        yield expression, expression.base**2 * (1 if expression.exp < 0 else -1)


def _function(statement: Statement, expression: Expr, names: list[str]) -> Function:
    kernel = Kernel(statement, [expression], [symbol(name) for name in names])
    return lambda points: kernel(*points)[0] + 0 * sum(points)


def _resolve(
    statement: Statement, shape: Expr, distance: Expr, names: list[str], edges: dict[str, Floats]
) -> list[Floats]:
    """Adds to the edges, and returns points at the heart of the feature."""
    value, away = _function(statement, shape, names), _function(statement, distance, names)
    points = [scattered(statement, 256)[name] for name in names]
    typical = np.nanmax(np.abs(value(points)))
    if len(names) == 1 or (len(names) <= 3 and _repeats(distance, names)):
        centres = _dips(away, [statement.domain[name] for name in names])
    else:
        centres = [part[np.argsort(away(points))[:_LINES]] for part in points]
        for axis in [*range(len(names))] * 2:
            centres[axis] = _least(away, centres, axis, statement.domain[names[axis]], 1.0)
    peak = np.max(np.abs(value(centres)))
    if not np.isfinite(peak) or (
        shape.is_Pow and shape.exp < 0 and peak > 1e12 * typical and _is_pole(away, centres, points)
    ):
        return []
    for axis, name in enumerate(names):
        lines = [part[:, None, None] for part in centres]

        def on_lines(x: Floats, axis: int = axis, lines: list[Floats] = lines) -> Floats:
            return value([*lines[:axis], x, *lines[axis + 1 :]])

        if isinstance(shape, If):
            edges[name] = _around(on_lines, centres[axis], edges[name])
        else:
            edges[name] = _bisected(on_lines, centres[axis], edges[name], max(peak, typical))
    return centres


def _repeats(distance: Expr, names: list[str]) -> bool:
    """Whether it is periodic in a coordinate of space, and not merely on a path that turns in time."""
    space = [symbol(name) for name in names if name != TIME]
    return any(term.has(*space) for term in distance.atoms(Floor, sympy.sin, sympy.cos))


def _is_pole(away: Function, centres: list[Floats], points: list[Floats]) -> bool:
    return bool(np.min(away(centres)) < 1e-24 * np.max(away(points)))


def _dips(away: Function, bounds: list[tuple[float, float]]) -> list[Floats]:
    """The local minima, of which a train of pulses or an array of spots has many."""
    count = int(_DIP_SAMPLES ** (1 / len(bounds))) | 1
    points = np.meshgrid(*(np.linspace(*ends, count) for ends in bounds), indexing="ij")
    values = np.nan_to_num(away([*points]), nan=np.inf)
    dips = np.ones(values.shape, bool)
    for axis in range(len(bounds)):
        rises = np.diff(values, axis=axis, prepend=np.inf, append=np.inf)
        dips &= (np.delete(rises, -1, axis) < 0) & (np.delete(rises, 0, axis) >= 0)
    dips.flat[values.argmin()] = True
    best = np.argsort(values[dips], kind="stable")[: _MOST_CELLS // len(bounds) ** 3]
    centres = [part[dips][best] for part in points]
    for axis in [*range(len(bounds))] * min(len(bounds), 2):
        centres[axis] = _least(away, centres, axis, bounds[axis], 1 / (count - 1))
    return centres


def _least(away: Function, centres: list[Floats], axis: int, bounds: tuple[float, float], share: float) -> Floats:
    """Looks within that share of the interval."""
    lines, best, reach = [part[:, None] for part in centres], centres[axis], share * (bounds[1] - bounds[0])
    for _ in range(7):
        lines[axis] = np.clip(best[:, None] + reach * _ZOOM, *bounds)
        best = lines[axis][np.arange(len(best)), np.argmin(np.nan_to_num(away(lines), nan=np.inf), axis=1)]
        reach /= 16
    return best


def _bisected(on_lines: Callable[[Floats], Floats], centres: Floats, edges: Floats, size: float) -> Floats:
    """Halves cells until a polynomial follows the feature to a few percent, at its centre too."""
    nodes = tuple(_NODES)
    for _ in range(_LEVELS):
        middles, halves = (edges[1:] + edges[:-1])[:, None] / 2, np.diff(edges)[:, None] / 2
        values = on_lines((middles + halves * _NODES)[None])
        gaps = np.abs(on_lines((middles + halves * _CHECKS)[None]) - values @ basis(nodes, _CHECKS).T).max(axis=(0, 2))
        cells = np.clip(np.searchsorted(edges, centres) - 1, 0, len(halves) - 1)
        within = np.clip((centres - middles[cells, 0]) / halves[cells, 0], -1 + 1e-9, 1 - 1e-9)
        there = on_lines((middles[cells, 0] + halves[cells, 0] * within)[:, None, None]).ravel()
        fitted = np.sum(values[np.arange(len(cells)) % len(values), cells] * basis(nodes, within), axis=1)
        np.maximum.at(gaps, cells, np.abs(there - fitted))
        if not (coarse := gaps > 0.03 * size).any() or len(edges) > _MOST_CELLS + _LEVELS * len(centres):
            break
        edges = np.union1d(edges, middles[coarse, 0])
    return edges


def _around(on_lines: Callable[[Floats], Floats], centres: Floats, edges: Floats) -> Floats:
    """Adds edges near both ends of a patch, if it is small."""
    reaches = (edges[-1] - edges[0]) * 0.5 ** np.arange(3, 30, 0.25)
    places = np.clip(centres[:, None, None] + np.array([[-1], [1]]) * reaches, edges[0], edges[-1])
    inside = on_lines(places) > 0
    inside |= (places == edges[0]) | (places == edges[-1])
    for line in np.flatnonzero(~inside[:, :, 0].all(axis=1) & inside[:, :, -1].all(axis=1)):
        ends = places[line, [0, 1], np.maximum(inside[line].argmax(axis=1) - 1, 0)]
        if not inside[line, :, 0].any() or np.isin(ends, edges[[0, -1]]).any():
            edges = np.union1d(edges, [end for end in ends if np.abs(edges - end).min() > (ends[1] - ends[0]) / 4])
    return edges
