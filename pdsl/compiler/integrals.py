"""Rewrites convolutions and holes, so that all that is left to integrate is plain integrals over intervals.

A hole is a part of the domain's box that lies outside its regions or its mesh. A region's level is a function that is
positive inside it. `Integral(integrand, bound, lower, upper)` is a plain integral over the bound variable, and a
`SpaceIntegral` is one over all of space or over a surface. A jet variable is a field or one of its derivatives, taken
as a plain symbol. Its `at` takes some coordinates at a number or at a bound variable. `If(level, a, b)` is a where its
level is positive, and b elsewhere.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import sympy
from sympy import Expr, Symbol

from pdsl.language.calculus import bound_coordinates, moved
from pdsl.language.frame import ANGLES
from pdsl.language.measure import iterated
from pdsl.language.statement import Statement
from pdsl.language.symbols import (
    Convolve,
    Floor,
    If,
    Integral,
    JetVariable,
    SpaceIntegral,
    jet_variables,
    nonlocal_terms,
    normal,
    symbol,
)


@lru_cache(maxsize=256)
def as_plain_integrals(statement: Statement, expression: Expr) -> Expr:
    """The same expression without `Convolve`, and with integrands that are zero in the holes of regions."""
    return _without_holes(statement, _without_convolutions(statement, expression), {})


@lru_cache(maxsize=256)
def along_coordinates(statement: Statement, term: SpaceIntegral) -> Expr | None:
    """The same integral as plain ones along the coordinates. None over a mesh file, or any surface but a box's."""
    if statement.mesh is not None or (term.surface and (statement.regions or statement.is_interface(term.surface))):
        return None
    return as_plain_integrals(statement, iterated(replace(statement, regions={}), term))


def mean_over(statement: Statement, expression: Expr, coordinates: Sequence[str]) -> Expr:
    """The mean over whole intervals, weighted by volume. Holes count neither in the sum nor in the volume."""
    power = statement.radial_power if "r" in coordinates else 0
    volume = symbol("r") ** power
    total = expression * volume
    for name in sorted(coordinates, key=lambda name: name not in statement.moving):  # a moving limit needs its time
        bound = f"{name}#mean"
        total, volume = (
            Integral(
                moved(part, {name: bound}, statement.fields),
                symbol(bound),
                *statement.moving.get(name, statement.domain[name]),
            )
            for part in (total, volume)
        )
    return total / volume


def with_true_normals(statement: Statement, weighted: Expr) -> Expr:
    """A surface's integrand, corrected for a rule whose areas and normals treat an angle as if it were a length.

    Each angular component of the normal is divided by r. The normal is then made a unit vector again, and its length
    multiplies the integrand, as the ratio of the areas.
    """
    angles = [name for name in statement.space if name in ANGLES and statement.system != "cartesian"]
    if not angles:
        return weighted
    components = {normal(name): normal(name) / (symbol("r") if name in angles else 1) for name in statement.space}
    length = sympy.sqrt(sympy.Add(*(component**2 for component in components.values())))
    return weighted.xreplace({name: component / length for name, component in components.items()}) * length


def nesting(expression: Expr) -> int:
    """How many integrals deep an expression goes."""
    return max((1 + nesting(term.args[0]) for term in nonlocal_terms(expression)), default=0)


@lru_cache(maxsize=1024)
def variables_of(statement: Statement, expression: Expr) -> frozenset[str]:
    """The coordinates and bound variables that must be given to evaluate an expression."""
    if expression.func == Integral:
        integrand, _, lower, upper = (variables_of(statement, part) for part in expression.args)
        return integrand - {expression.args[1].name} | lower | upper
    if isinstance(expression, SpaceIntegral):
        bound = {*statement.space, *(normal(name).name for name in statement.space)}
        return (variables_of(statement, expression.integrand) | variables_of(statement, expression.where)) - bound
    if not expression.is_Symbol:
        return frozenset().union(*(variables_of(statement, part) for part in expression.args))
    if jet := JetVariable.of(expression):
        places = [dict(jet.at).get(name, name) for name in statement.fields[jet.field]]
        return frozenset(place for place in places if isinstance(place, str))
    return frozenset(() if expression.name in statement.parameters else [expression.name])


@lru_cache(maxsize=1024)
def inputs_of(statement: Statement, expression: Expr) -> list[Expr]:
    """What a kernel for the expression is to be given: its integrals, and its other symbols but for parameters."""
    terms = nonlocal_terms(expression)
    atoms = expression.xreplace({term: sympy.Dummy() for term in terms}).free_symbols
    return terms + sorted((a for a in atoms if not a.is_Dummy and a.name not in statement.parameters), key=str)


def local_jet_variables(expression: Expr) -> list[JetVariable]:
    """The jet variables that are under no integral."""
    return jet_variables(expression.xreplace({term: sympy.Dummy() for term in nonlocal_terms(expression)}))


def regions_at(statement: Statement, at: Mapping[str, float | str]) -> list[Expr]:
    """The levels of the regions, with some coordinates taken at numbers or at bound variables."""
    return [moved(level, at, statement.fields) for level in statement.regions.values()]


def moving_levels(statement: Statement, expression: Expr) -> list[Expr]:
    """The functions that are negative where the expression reads a field beyond a bound that moves."""
    levels = []
    for jet in local_jet_variables(expression):
        at = dict(jet.at)
        for name in statement.moving.keys() & statement.fields[jet.field]:
            if at.get(name) not in (-math.inf, math.inf):  # which stand for the bounds themselves
                lower, upper = statement.moving[name]
                sides = zip((symbol(name) - lower, upper - symbol(name)), statement.infinite.get(name, (False, False)))
                levels += [moved(level, at, statement.fields) for level, is_cut in sides if not is_cut]
    return list(dict.fromkeys(levels))


def has_holes(statement: Statement) -> bool:
    """Whether the domain may be less than its box."""
    return bool(statement.regions) or statement.mesh is not None


def in_regions(statement: Statement, jet: JetVariable) -> bool:
    """Whether the jet variable's field lives on the regions, unlike one of time alone."""
    shaping = {atom.name for level in statement.regions.values() for atom in level.free_symbols}
    return bool(statement.regions) and shaping & set(statement.domain) <= set(statement.fields[jet.field])


def coordinate_of(statement: Statement, term: Expr) -> str | None:
    """The coordinate that an integral runs along: that of its fields, or else the one its variable is named after."""
    along = bound_coordinates(term) or {term.args[1].name.partition("#")[0]} & set(statement.domain)
    return min(along, default=None)


def _without_holes(statement: Statement, expression: Expr, enclosing: Mapping[str, str]) -> Expr:
    """Makes each integrand zero outside the regions. `enclosing` has the bound variable of each outer coordinate."""
    if not has_holes(statement) and not statement.moving:
        return expression
    rewritten = {}
    for term in nonlocal_terms(expression):
        if isinstance(term, SpaceIntegral):  # whoever integrates it keeps to the domain
            continue
        integrand, bound, lower, upper = term.args
        along = coordinate_of(statement, term)
        moving = {**enclosing, along: bound.name} if along else enclosing
        places = [dict(jet.at) for jet in local_jet_variables(integrand) if in_regions(statement, jet)]
        masked = _without_holes(statement, integrand, moving)
        if not places and not nonlocal_terms(integrand):
            places = [dict(moving)]
            masked *= _in_mesh_file(statement, masked, moving)
        for level in dict.fromkeys(level for place in places for level in regions_at(statement, place)):
            if any(level.has(symbol(name)) for name in moving.values()):
                masked = If(-level, 0, masked)
        is_whole = along in statement.moving and all(map(_is_same_bound, (lower, upper), statement.moving[str(along)]))
        for level in () if is_whole else moving_levels(statement, integrand):
            masked = If(-level, 0, masked)
        rewritten[term] = Integral(masked, bound, lower, upper)
    return expression.xreplace(rewritten)


def _is_same_bound(limit: Expr, bound: Expr) -> bool:
    """Whether an integral's limit is a bound that moves, as it is written under no integral over time."""
    return bool((limit - bound).is_zero)


def _in_mesh_file(statement: Statement, integrand: Expr, moving: Mapping[str, str]) -> Expr:
    """A factor of 1 that has a value only within a mesh file's shape, for an integrand that reads no field there.

    Such a shape has no level to mask it by. The evaluator leaves out the points at which a field has no value.
    """
    space = set(statement.space)
    names = [name for name, coordinates in statement.fields.items() if space <= set(coordinates)]
    reads_one = any(jet.field in names for jet in jet_variables(integrand))
    if statement.mesh is None or reads_one or not names or space.isdisjoint(moving):
        return sympy.S.One
    start = tuple((name, statement.domain[name][0]) for name in statement.fields[names[0]] if name not in space)
    field = moved(JetVariable(names[0], at=start).symbol, moving, statement.fields)
    return If(field**2 + 1, 1, 0)


def _without_convolutions(statement: Statement, expression: Expr) -> Expr:
    """The expression with nested plain integrals in place of each convolution."""
    if not expression.has(Convolve):
        return expression
    parts = [_without_convolutions(statement, part) for part in expression.args]
    return _convolution(statement, *parts) if expression.func == Convolve else expression.func(*parts)


def _convolution(statement: Statement, kernel: Expr, operand: Expr) -> Expr:
    """An integral along each coordinate of space, of the operand at the source times the kernel of the displacement."""
    sources = {name: symbol(f"{name}#source{nesting(operand)}") for name in statement.space}
    displacements = {symbol(name): _displacement(statement, name, source) for name, source in sources.items()}
    # A factor of one coordinate stays outside the integrals over the others, so a Gaussian costs little on a grid.
    factors = sympy.Mul.make_args(sympy.expand(kernel, multinomial=False, power_base=False, log=False))
    total = moved(operand, {name: source.name for name, source in sources.items()}, statement.fields)
    for name, source in sources.items():
        here = [factor for factor in factors if factor.has(symbol(name))]
        factors = [factor for factor in factors if factor not in here]
        integrand = sympy.Mul(*here).xreplace(displacements) * total
        total = Integral(integrand, source, *map(sympy.Float, statement.domain[name]))
    return sympy.Mul(*factors) * total


def _displacement(statement: Statement, name: str, source: Symbol) -> Expr:
    """From the source to the point along one coordinate: the shortest way round, if that is periodic."""
    gap = symbol(name) - source
    period = statement.length(name)
    if name not in statement.periodic:
        return gap
    if len(statement.space) == 1:
        return gap - period * Floor(gap / period + sympy.S.Half)
    # The same sawtooth, in a form whose jump is not cut at: that would give every point its own nodes.
    angle = 2 * sympy.pi * gap / period
    return period / (2 * sympy.pi) * sympy.atan2(sympy.sin(angle), sympy.cos(angle), evaluate=False)
