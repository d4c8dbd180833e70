"""Thin layers that follow a curve or a surface, such as the skin of a round bar. No box of coordinates holds one.

Networks take each layer's level function as a further input, like the stretched coordinate of boundary-layer theory,
and draw more points there. Enclosures find the layers, and samples only gauge their typical slope.

A level is a smooth function of space whose zero set is the layer's middle. A profile is a term of the data that depends
on space only through one such inner function. A wall is the surface of a region, which is a shape cut from the domain's
box. A unit is one basis function of a network, and the audit is the final test of an answer against the equations.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.compiler.enclosure.subterms import is_low_degree, subterms
from pdsl.compiler.enclosure.zeros import coordinate_box, value_range
from pdsl.compiler.lengthscales.features import feature_boxes, feature_edges
from pdsl.compiler.lengthscales.grading import SMALL
from pdsl.compiler.levelsets import smooth_pieces
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Floor, If, exp, partial, symbol
from pdsl.numerics.polynomials import composite_gauss

_THIN = 1 / 40  # of a layer's own extent: units that follow the coordinates serve for a thicker one
_PER_CELL = 4  # widths of a feature, at least, in the narrowest cell that `feature_edges` gives it
_APART = 10  # widths, within which two features are one layer
_FAINT = 1e-4  # of a term's steepest slope
_MOST_LAYERS = 6  # the steepest; all share the function as an input, so units can still be grown at any others
_SMOOTH = (sympy.Add, sympy.Mul, sympy.Pow, sympy.sin, sympy.cos, sympy.tanh, exp)
_POINTS = 500  # by which a level's slope is gauged
_INSIDE = 1e-3  # of a level's range: a step off a wall into the domain, where the wall's parallel can be sampled
_CORRELATED = 0.999  # two levels that vary this much alike are parallel
_LEVEL = "level#"  # a coordinate of its own


@dataclass(frozen=True)
class Layer:
    """A thin layer, which lies where abs(level) is below about `width`. The level varies by one over the domain."""

    level: Expr
    width: float


@lru_cache(maxsize=8)
def data_layers(statement: Statement) -> tuple[Layer, ...]:
    """The layers at narrow features of the data, such as that of exp(-(r - a)^2/w^2) at r = a, with r a radius."""
    if len(statement.space) < 2:
        return ()
    found: list[Layer] = []
    seen: list[tuple[Expr, float]] = []  # the inner function of each, and its value there
    for inner, terms in _profiles(statement).items():
        least, most = _span(statement, inner)
        if not least < most:
            continue
        for middle, width in (peak for term in terms for peak in _steepest(statement, inner, term, (least, most))):
            layer = Layer((inner - middle) / (most - least), width / (most - least))
            is_new = not any(old == inner and abs(middle - at) < _APART * width for old, at in seen)
            if is_new and layer.width < _THIN and len(seen) < _MOST_LAYERS:
                seen.append((inner, middle))
                slope, extent = _slope_and_extent(statement, layer.level)
                if layer.width < _THIN / _PER_CELL * slope * extent:
                    found.append(layer)
    return tuple(found)


@lru_cache(maxsize=8)
def boxed_features(statement: Statement) -> Floats:
    """The small boxes around narrow features, as (boxes, coordinates, 2 ends), without those on a curved layer."""
    boxes = feature_boxes(statement)
    for layer in data_layers(statement):
        middles = _values(statement, [layer.level], boxes.mean(2))[0]
        slopes = _values(statement, [partial(layer.level, symbol(name)) for name in statement.domain], boxes.mean(2))
        boxes = boxes[np.abs(middles) > _APART * layer.width + (np.abs(slopes.T) * np.ptp(boxes, axis=2)).sum(1)]
    return boxes


def wall_layers(statement: Statement, thickness: float) -> tuple[Layer, ...]:
    """A layer on each curved or slanting wall, if that thickness or the region's own is small beside the wall."""
    if not statement.regions or len(statement.space) < 2:
        return ()
    domain = domain_of(statement)
    area = sum(domain.boundary(name).cover()[2].sum() for name in statement.regions)
    # Twice the volume over the surface's area is the thickness of a thin shell.
    thickness = min(thickness, 2 * domain.over(statement.space).cover()[2].sum() / area) if area else np.inf
    found: list[Layer] = []
    for piece in (piece for level in statement.regions.values() for piece in smooth_pieces(level)):
        if thickness < _THIN * max(map(statement.length, statement.space)) and _is_level(statement, piece):
            least, most = _span(statement, piece)
            level = piece / (most - least)
            slope, extent = _slope_and_extent(statement, level + _INSIDE * (1 if abs(least) > abs(most) else -1))
            if thickness < _THIN * extent and not any(_are_alike(statement, level, old.level) for old in found):
                found.append(Layer(level, thickness * slope))
    return tuple(found)


def _profiles(statement: Statement) -> dict[Expr, list[Expr]]:
    """The terms of the equations that depend on space only through one smooth function, by that function."""
    space = frozenset(map(symbol, statement.space))
    known = space | set(map(symbol, statement.parameters))
    found: dict[Expr, list[Expr]] = {}
    for term in dict.fromkeys(s.term for equation in statement.equations for s in subterms(equation.residual)):
        if term.free_symbols <= known and len(term.free_symbols & space) > 1 and not is_low_degree(term, space):
            inner = [s.term for s in subterms(term) if not term.xreplace({s.term: symbol(_LEVEL)}).has(*space)]
            is_outermost = not any(outer.has(term) for outer in found.get(inner[-1], ()))
            if inner[-1] != term and is_outermost and _is_level(statement, inner[-1]):
                found.setdefault(inner[-1], []).append(term)
    return found


def _is_level(statement: Statement, expression: Expr) -> bool:
    """Whether it is smooth, as an input of a network must be, and follows no single coordinate."""
    names = {atom.name for atom in expression.free_symbols if atom.name not in statement.parameters}
    smooth = all(isinstance(subterm.term, _SMOOTH) for subterm in subterms(expression))
    return smooth and len(names) > 1 and names <= set(statement.space) - set(statement.periodic)


def _steepest(
    statement: Statement, inner: Expr, term: Expr, span: tuple[float, float]
) -> Iterator[tuple[float, float]]:
    """The value of the inner function at each narrow feature of the term, and the feature's width."""
    from scipy.ndimage import maximum_filter1d, minimum_filter1d

    profile = term.xreplace({inner: symbol(_LEVEL)})
    # A problem in the one coordinate `_LEVEL` lets `feature_edges` find the profile's features.
    equation = Relation.over((_LEVEL,), profile, statement.equations[0].origin)
    along = replace(statement, domain={_LEVEL: span}, equations=(equation,), conditions=(), regions={}, periodic=())
    edges = feature_edges(replace(along, fields={}, family=(), guess={}))[_LEVEL]
    places = composite_gauss(edges, _PER_CELL**3)[0]  # 64 points a cell, so that a feature gets a dozen or so
    values, slopes = np.nan_to_num(_values(along, [profile, partial(profile, symbol(_LEVEL))], places[:, None]))
    # Each cell with those beside it shows the whole height of a feature that lies in it.
    cells = values.reshape(len(edges) - 1, -1)
    heights = maximum_filter1d(cells.max(1), 3, mode="nearest") - minimum_filter1d(cells.min(1), 3, mode="nearest")
    steepness = np.abs(slopes)
    is_crest = (steepness == maximum_filter1d(steepness, 3, mode="nearest")) & (steepness > _FAINT * steepness.max())
    for index in sorted(np.flatnonzero(is_crest), key=lambda index: -steepness[index]):
        yield float(places[index]), float(heights[index // cells.shape[1]] / steepness[index])
    for cell in np.flatnonzero((heights > 0) & ~slopes.reshape(cells.shape).any(1) & profile.has(If, Floor)):  # a step
        yield float(edges[cell : cell + 2].mean()), float(edges[cell + 1] - edges[cell]) / _PER_CELL


def _values(statement: Statement, expressions: list[Expr], points: Floats) -> Floats:
    """The expressions at points with a column for each coordinate, as (expressions, points)."""
    with np.errstate(all="ignore"):
        values = Kernel(statement, expressions, [*map(symbol, statement.coordinates)])(*points.T)
    return np.array([np.broadcast_to(part, len(points)) for part in values])


def _span(statement: Statement, expression: Expr) -> tuple[float, float]:
    """The least and the greatest value that the expression takes in the domain. Zeros if it has no finite one."""
    domain = domain_of(statement)
    # A search by boxes only comes near a curved wall, where the extremes mostly lie.
    walls = [domain.boundary(name).scatter(_POINTS, np.random.default_rng(0)).points for name in statement.regions]
    met = [value for points in walls for value in _values(statement, [expression], points)[0]]
    found = value_range(statement, expression, coordinate_box(statement), list(statement.regions.values()), met)
    least, most = np.nan_to_num(found.met)
    return float(least), float(most)


def _slope_and_extent(statement: Statement, level: Expr) -> tuple[float, float]:
    """The median size of the level's gradient on its zero set, and the longest side of that set's bounding box.

    Both are 0 if the set is empty, or is small along every coordinate.
    """
    whole = replace(statement.equations[0], free=statement.space, fixed={}, where=sympy.S.One)
    points = domain_of(statement).level_set(whole, level).scatter(_POINTS, np.random.default_rng(0)).points
    lengths = np.array([statement.length(name) for name in statement.domain])
    if not len(points) or (np.ptp(points, axis=0) < SMALL * lengths).all():
        return 0.0, 0.0
    slopes = _values(statement, [partial(level, symbol(name)) for name in statement.space], points)
    return float(np.median(np.linalg.norm(slopes, axis=0))), float(np.ptp(points, axis=0).max())


def _are_alike(statement: Statement, first: Expr, second: Expr) -> bool:
    """Whether two levels are the two walls of one thin part, across which both vary alike."""
    points = domain_of(statement).over(statement.space).sample(_POINTS, np.random.default_rng(0))
    one, other = _values(statement, [first, second], points)
    slope, extent = _slope_and_extent(statement, first - float(one.mean()))
    return bool(abs(np.corrcoef(one, other)[0, 1]) > _CORRELATED and _THIN * slope * extent > 1)
