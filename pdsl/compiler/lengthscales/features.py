"""Narrow features of the data, such as a thin pulse or a small source, which a coarse grid could miss altogether.

Each relation is split into formulas of the coordinates alone. `steepness.py` finds by interval bisection the cells on
which those are too steep, and the cells become edges for grids and boxes for scattered points.

Data are the parts of a problem that hold no unknown field. A formula is a part of them that is searched as a whole. A
break is a value of one coordinate at which the data jump or kink. Edges are sorted places that cut a coordinate's
interval into cells. A relation is an equation or a condition. Its place is where it holds: at its `fixed` coordinates,
over its `free` ones. `If(level, a, b)` is a where its level is positive, and b elsewhere.
"""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.branch_points import singular_places
from pdsl.compiler.discontinuities.breaks import breaks, merged_edges, nudge
from pdsl.compiler.enclosure.subterms import OPAQUE, is_low_degree
from pdsl.compiler.lengthscales.steepness import SteepCells, TooSteep, steep_cells
from pdsl.fields.base import Floats
from pdsl.language.calculus import bound_coordinates
from pdsl.language.context import cached_by_context
from pdsl.language.errors import ProblemError, blaming
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import (
    Convolve,
    Diff,
    If,
    Indicator,
    Integral,
    atoms_in,
    jet_variables,
    nonlocal_terms,
    symbol,
    symbols_in,
)
from pdsl.numerics.bisection import Boxes

_SMALL = 0.01  # of the domain: scattered points meet anything larger
_MOST_PIECES = 250_000  # between the breaks of several coordinates; beyond that, a formula's parts are taken singly

Edges = Mapping[str, Floats]
Features = list[tuple[list[str], SteepCells]]  # the variables of each formula, and its cells in those


def feature_edges(statement: Statement) -> dict[str, Floats]:
    """For each coordinate, its bounds, breaks and branch points, and enough more edges to notice every feature."""
    return _features(statement)[0]


def feature_boxes(statement: Statement) -> Floats:
    """The small boxes that scattered points must visit, smallest first, as (boxes, coordinates, 2 ends).

    They are the steep cells, and the slabs between breaks, that fill less than `_SMALL` of the domain.

    A slab is the part of the domain between two neighbouring breaks of one coordinate.
    """
    spans = [{name: pair} for name, edges in _break_edges(statement).items() for pair in pairwise(edges)]
    for names, cells in _features(statement)[1]:
        halves = cells.boxes.cut(cells.axes)
        spans += [dict(zip(names, zip(lower, upper))) for lower, upper in zip(halves.lower, halves.upper)]
    boxes = np.array([[span.get(name, ends) for name, ends in statement.domain.items()] for span in spans], float)
    shares = (np.ptp(boxes, axis=2) / [statement.length(name) for name in statement.domain]).prod(1)
    is_small = shares < _SMALL
    if not is_small.any():
        return boxes[:0]
    boxes, firsts = np.unique(boxes[is_small], axis=0, return_index=True)
    return np.asarray(boxes[np.argsort(shares[is_small][firsts], kind="stable")])


def edges_for(statement: Statement, expression: Expr, edges: Edges) -> dict[str, Floats]:
    """The `edges` of some variables, breaks included, with more around the features of the expression's data."""
    return _with_cuts(edges, features_of(statement, expression, edges))


def features_of(statement: Statement, expression: Expr, edges: Edges) -> Features:
    """The steep cells of each largest part of the expression that depends on these variables alone."""
    variables = frozenset(map(symbol, edges))
    if is_low_degree(expression, variables) and not nonlocal_terms(expression):
        return []
    known = variables | set(map(symbol, statement.parameters))
    found: Features = []
    for formula in dict.fromkeys(_formulas(expression, known, variables)):
        found += _searched(statement, formula, edges)
    return found


def at_its_place(relation: Relation, expression: Expr) -> Expr:
    """The expression with numbers for the coordinates that the relation fixes.

    On a surface the terms with derivatives are left out. They hold the normal, which is no part of the data, and is
    steep only away from the surface.
    """
    if relation.surface:
        expression = expression.xreplace(
            {jet.symbol: sympy.S.Zero for jet in jet_variables(expression) if jet.derivative}
        )
    present = [name for name in relation.fixed if symbol(name) in symbols_in(expression)]
    return expression.xreplace({symbol(name): sympy.Float(relation.fixed[name]) for name in present})


@lru_cache(maxsize=8)
def _features(statement: Statement) -> tuple[dict[str, Floats], Features]:
    """The edges of `feature_edges`, and the steep cells of every formula in the statement."""
    edges = _break_edges(statement)
    found: Features = []
    for relation in statement.relations:
        with blaming(relation.origin):
            for part in (relation.residual, relation.where):
                found += features_of(statement, at_its_place(relation, part), edges)
    if statement.is_box:  # whose grid is then graded toward these
        edges = {name: merged_edges(edges[name], np.array([*own])) for name, own in singular_places(statement).items()}
    return _with_cuts(edges, found), found


def _break_edges(statement: Statement) -> dict[str, Floats]:
    """For each coordinate, its bounds and its breaks."""
    return {
        name: np.array([lower, *breaks(statement)[name], upper]) for name, (lower, upper) in statement.domain.items()
    }


def _formulas(node: Expr, known: frozenset[Expr], variables: frozenset[Expr]) -> Iterator[Expr]:
    """The largest parts of an expression that hold only `known` symbols, and so no field.

    A part inside a branch of an `If` on data is wrapped in that `If`, so that it is zero where it is not used.
    """

    def is_data(part: Expr) -> bool:
        # A mesh's volumes need no search, since the mesh lists them.
        return symbols_in(part) <= known and not atoms_in(part, Indicator, *OPAQUE)

    if not node.args or isinstance(node, Indicator):
        return
    if node.func == Integral:
        parts = [_along_coordinates(node, variables), *node.args[2:]]
    elif node.func in (Convolve, Diff):
        parts = [node.args[node.func == Convolve]]
    elif node.is_Add or node.is_Mul:
        groups: dict[frozenset[Expr], list[Expr]] = {}  # terms of a sum in other variables are searched apart
        for part in filter(is_data, node.args):
            groups.setdefault(frozenset(symbols_in(part) & variables if node.is_Add else ()), []).append(part)
        yield from (node.func(*group) for group in groups.values())
        parts = [part for part in node.args if not is_data(part)]
    elif is_data(node):
        yield node
        return
    elif isinstance(node, If) and is_data(level := node.args[0]):
        yield If(level, 1, 0)
        yield from (If(level, formula, 0) for formula in _formulas(node.args[1], known, variables))
        yield from (If(level, 0, formula) for formula in _formulas(node.args[2], known, variables))
        return
    else:
        parts = list(node.args)
    for part in parts:
        yield from _formulas(part, known, variables)


def _along_coordinates(integral: Expr, variables: frozenset[Expr]) -> Expr:
    """The integrand, with the coordinate that the integral runs along in place of the bound variable.

    A factor that holds that coordinate already, as the kernel K(x - s) does, is left as it is.
    """
    integrand, bound = integral.args[:2]
    along = set(map(symbol, bound_coordinates(integral))) or symbols_in(integral) & variables
    if len(along) != 1:
        return integrand
    (coordinate,) = along

    def moved(part: Expr) -> Expr:
        """The part with the coordinate in place of the bound variable, in each factor or term that lacks the
        coordinate.
        """
        if not part.has(coordinate):
            return part.xreplace({bound: coordinate})
        return part.func(*map(moved, part.args)) if part.is_Add or part.is_Mul else part

    return moved(integrand)


def _searched(statement: Statement, formula: Expr, edges: Edges) -> Features:
    """The steep cells of one formula, with the names of its variables. Empty if it has none."""
    names = [name for name in edges if formula.has(symbol(name))]
    if is_low_degree(formula, frozenset(map(symbol, names))):
        return []
    if len(names) > 1 and math.prod(len(edges[name]) - 1 for name in names) > _MOST_PIECES:
        return [found for part in formula.args for found in _searched(statement, part, edges)]
    try:
        cells = _steep_cells(statement, formula, tuple(names), tuple(edges[name].tobytes() for name in names))
    except TooSteep:
        # A term that is steep along one coordinate, as a root is, would be followed all along the others.
        varying = [part for part in formula.args if part.has(*map(symbol, names))]
        if len(names) > 1 and (formula.is_Add or (formula.is_Mul and len(varying) == 1)):
            return [found for part in varying for found in _searched(statement, part, edges)]
        along = " and ".join(names)
        raise ProblemError(f"its data vary along {along} more finely than any grid could follow.") from None
    return [(names, cells)] if len(cells.boxes) else []


@cached_by_context(maxsize=64)
def _steep_cells(statement: Statement, formula: Expr, names: tuple[str, ...], packed: tuple[bytes, ...]) -> SteepCells:
    """`steep_cells` between these edges, which are `packed` as bytes so that the result can be cached."""
    edges = [np.frombuffer(part) for part in packed]
    cells = Boxes.between(edges)
    # A switch is decided only a little way from its break. The domain's own ends stay, so that a pole there is met.
    lower, upper = cells.lower.min(axis=0), cells.upper.max(axis=0)
    steps = np.array([nudge(part[0], part[-1]) for part in edges])
    cleared = Boxes.of(cells.lower + steps * (cells.lower > lower), cells.upper - steps * (cells.upper < upper))
    return steep_cells(statement, formula, names, cleared)


def _with_cuts(edges: Edges, features: Features) -> dict[str, Floats]:
    """The edges, with the ends and the middle of each steep cell along the axes that it must be cut on."""
    more = dict(edges)
    for names, cells in features:
        for axis, name in enumerate(names):
            boxes = cells.boxes[cells.axes[:, axis]]
            cuts = np.unique([boxes.lower[:, axis], boxes.middles[:, axis], boxes.upper[:, axis]])
            more[name] = merged_edges(more[name], cuts)
    return more
