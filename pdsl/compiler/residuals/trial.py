"""Lagaris's trial functions: expressions of a network N that meet the conditions whatever N is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.residuals.boundary_functionals import (
    BoundaryFunctional,
    NoTrialFunction,
    functionals,
    surface_values,
)
from pdsl.compiler.residuals.pieces import placed
from pdsl.compiler.residuals.sampling import Sampler
from pdsl.compiler.residuals.singular_lifting import (
    AGREEMENT,
    has_a_layer,
    largest,
    magnitude,
    without_disagreements,
    without_steps,
)
from pdsl.compiler.scales import Scale, field_scales
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, differentiate, exp, jet_variables, symbol

_MOST_BLENDED = 3  # coordinates; each one triples the size of the trial function


@dataclass(frozen=True)
class TrialFunction:
    """`expression` reads the network through the field's own jet variables. `scale` is the network's.

    `leverage` is how much the network must vary for the field to vary by 1.
    """

    expression: Expr
    scale: Scale
    leverage: float


@lru_cache(maxsize=8)
def trial_functions(statement: Statement) -> Mapping[str, TrialFunction]:
    """Raises NoTrialFunction, with the reason, where the conditions cannot all be built in."""
    scales = field_scales(statement)
    with np.errstate(all="ignore"):
        trials = {name: _trial(statement, name, scales, statement.coordinates) for name in statement.fields}
        if not statement.regions and (has_a_layer(statement, scales) or _rough_at_a_corner(statement, trials)):
            # N = (u - A)/B would be rougher still. Subtracting N's own boundary values leaves it as smooth as u.
            trials = {name: _trial(statement, name, scales, (TIME,)) for name in statement.fields}
        for relation in statement.conditions:
            _verify(statement, relation, trials, scales)
    return trials


def substituted(
    statement: Statement, trials: Mapping[str, TrialFunction], relations: Sequence[Relation]
) -> tuple[Relation, ...]:
    """The relations as ones for the networks."""
    derivatives = {JetVariable(name): trial.expression for name, trial in trials.items()}

    def derivative(jet: JetVariable) -> Expr:
        if jet not in derivatives:
            lower = derivative(replace(jet, derivative=jet.derivative[1:]))
            derivatives[jet] = differentiate(lower, jet.derivative[0], statement.fields)
        return derivatives[jet]

    def rewritten(relation: Relation) -> Relation:
        read = jet_variables(relation.residual)
        residual = relation.residual.xreplace(
            {jet.symbol: placed(statement, derivative(replace(jet, at=())), dict(jet.at)) for jet in read}
        )
        return replace(relation, residual=residual, written=residual)

    return tuple(map(rewritten, relations))


def _trial(statement: Statement, name: str, scales: Mapping[str, Scale], factored: Sequence[str]) -> TrialFunction:
    """A + B*N, corrected along each coordinate in turn by polynomials that restore its conditions.

    B serves the `factored` coordinates, as far as it can.
    """
    along = functionals(statement, name)
    blended = [c for c, group in along.items() if c != TIME and any(item.value != 0 or item.order for item in group)]
    if len(blended) > _MOST_BLENDED:
        raise NoTrialFunction(
            f"{name} has conditions other than a value of zero along {len(blended)} coordinates, "
            f"and the most that can be built in is {_MOST_BLENDED}"
        )
    steps, along = without_steps(statement, name, along, scales)
    singular, along = without_disagreements(statement, name, along, scales)
    singular += steps
    factored = (TIME,) if singular != 0 and not statement.regions else factored
    # Where the conditions give a value and its first few derivatives, a factor that vanishes as fast does for them.
    vanishing = [item for group in along.values() for item in group if item.vanishes(group)]
    vanishing = [item for item in vanishing if item.coordinate in factored]
    factor = sympy.Mul(*(symbol(item.coordinate) - item.place for item in vanishing))
    surfaces = surface_values(statement, name)
    spatial = [group for coordinate, group in along.items() if coordinate != TIME]
    if surfaces and any(item not in vanishing or item.order for group in spatial for item in group):
        raise NoTrialFunction(f"beside conditions on a region, those for {name} on the box must give its value")
    fitted, blend = sympy.S.Zero, sympy.Mul(*(item.depth(statement) for group in spatial for item in group))
    for group in spatial:
        fitted = _corrected(statement, fitted, group)
    for index, (level, value) in enumerate(surfaces):
        level /= largest(statement, level)
        fitted = fitted + blend * (value - fitted) / (blend + level) if spatial or index else value
        factor, blend = factor * level, blend * level
    fitted = _corrected(statement, fitted, along.get(TIME, []))
    free = factor * JetVariable(name).symbol
    for group in along.values():
        homogeneous = [replace(item, value=sympy.S.Zero) for item in group]
        free = _corrected(statement, free, homogeneous, met=[item in vanishing for item in group])
    offset = 0.0 if along or surfaces else scales[name].offset
    leverage = 1 / largest(statement, factor)
    return TrialFunction(_tidied(singular + fitted + free), Scale(offset, leverage * scales[name].size), leverage)


def _rough_at_a_corner(statement: Statement, trials: Mapping[str, TrialFunction]) -> bool:
    """Whether an equation fails where two faces with given values meet, so that no smooth N could mend it."""
    walls = [item for name in trials for group in functionals(statement, name).values() for item in group]
    walls = [item for item in walls if item.order == 0]
    meetings = [(a, b) for a, b in combinations(walls, 2) if a.coordinate != b.coordinate]
    inner = {name: lower + 0.37 * (upper - lower) for name, (lower, upper) in statement.domain.items()}
    for equation in substituted(statement, trials, statement.equations) if meetings else ():
        known = equation.residual.xreplace({jet.symbol: sympy.S.Zero for jet in jet_variables(equation.residual)})
        places = [inner | {a.coordinate: a.place, b.coordinate: b.place} for a, b in meetings]
        there = evaluate(statement, known, {}, {name: [place[name] for place in places] for name in inner})
        if not (np.abs(there) <= 1e-8 * largest(statement, known)).all():
            return True
    return False


def _corrected(
    statement: Statement, function: Expr, group: Sequence[BoundaryFunctional], met: Sequence[bool] = ()
) -> Expr:
    """The function plus what makes it meet one coordinate's conditions, of which some are known to be `met`."""
    gaps = {i: item.value - item.of(statement, function) for i, item in enumerate(group) if not (met and met[i])}
    if all(gap == 0 for gap in gaps.values()):
        return function
    polynomials = _cardinal(statement, group)
    return function + sum(polynomials[i] * gap for i, gap in gaps.items())


def _cardinal(statement: Statement, group: Sequence[BoundaryFunctional]) -> list[Expr]:
    """For each condition, a polynomial of low degree that gives 1 in it and 0 in the others."""
    name = group[0].coordinate
    share = (symbol(name) - statement.domain[name][0]) / statement.length(name)
    middle = {other: sum(ends) / 2 for other, ends in statement.domain.items()}
    powers, columns, numbers = list[Expr](), list[list[Expr]](), np.empty((len(group), 0))
    for degree in range(2 * len(group) + max(item.order for item in group)):
        column = [item.of(statement, share**degree) for item in group]
        scaled = [
            evaluate(statement, entry / item.steepness(statement), {}, middle) for entry, item in zip(column, group)
        ]
        if np.linalg.matrix_rank(wider := np.column_stack([numbers, scaled]), 1e-7) > len(powers):
            powers, columns, numbers = [*powers, share**degree], [*columns, column], wider
    if len(powers) < len(group):
        raise NoTrialFunction(f"the conditions along {name} repeat one another")
    matrix = sympy.Matrix(columns)
    inverse = matrix.adjugate() / matrix.det() if matrix.free_symbols else np.linalg.inv(np.array(matrix, dtype=float))
    return list(sympy.Matrix(inverse) * sympy.Matrix(powers))


def _verify(
    statement: Statement, relation: Relation, trials: Mapping[str, TrialFunction], scales: Mapping[str, Scale]
) -> None:
    """Puts an arbitrary function in place of the network, and tries the condition."""
    residual = substituted(statement, trials, [relation])[0].residual
    if residual.xreplace({symbol(name): sympy.Float(place) for name, place in relation.fixed.items()}) == 0:
        return
    points = Sampler(statement, relation).draw(24, np.random.default_rng(0))[0]
    name = jet_variables(relation.residual)[0].field
    lower = {c: statement.domain[c][0] for c in statement.fields[name]}
    rates = {c: 0.7 / statement.length(c) for c in lower}
    arbitrary = trials[name].scale.size * exp(sum(rates[c] * (symbol(c) - lower[c]) for c in lower))
    values = {
        jet.symbol: placed(statement, arbitrary, dict(jet.at)) * np.prod([rates[c] for c in jet.derivative])
        for jet in jet_variables(residual)
    }
    there = dict(zip(statement.coordinates, points.T))
    sizes = {
        s.symbol: magnitude(scales[name]) * np.prod([rates[c] for c in s.derivative])
        for s in jet_variables(relation.residual)
    }
    usual = sum(
        np.abs(evaluate(statement, relation.residual.diff(atom) * size, {}, there)) for atom, size in sizes.items()
    )
    if not (np.abs(evaluate(statement, residual.xreplace(values), {}, there)) <= 100 * AGREEMENT * usual).all():
        raise NoTrialFunction(f"{relation.origin.cite()} cannot be built in together with the conditions that it meets")


def _tidied(expression: Expr) -> Expr:
    """With whole numbers as integers, so that factors of one and terms of zero drop out."""
    expression = expression.xreplace({sympy.pi: sympy.Float(np.pi)}) if expression.has(sympy.erfc) else expression
    whole = [number for number in expression.atoms(sympy.Float) if abs(number) < 1e6 and float(number).is_integer()]
    return expression.xreplace({number: sympy.Integer(number) for number in whole})
