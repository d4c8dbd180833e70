"""Trial functions: expressions of a network N that meet the conditions whatever N is.

Lagaris, Likas and Fotiadis, Artificial neural networks for solving ordinary and partial differential equations, IEEE
Trans. Neural Networks 9 (1998). The data of the faces are blended as in Gordon and Hall's transfinite interpolation,
Numerische Mathematik 21 (1973).

A jet variable is the symbol of a field or of one of its derivatives. In a trial function the field's own jet variables
stand for N. A `BoundaryFunctional` is a linear condition on a face, and a group is those along one coordinate. A wall
is a face in space. A region's level is a function that vanishes on its boundary. A joint is a place where the domain is
cut between two networks. A `Scale` has a typical level, `offset`, and variation, `size`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations
from math import prod

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import switches
from pdsl.compiler.domain import domain_of
from pdsl.compiler.enclosure.zeros import coordinate_box, largest_magnitude, sign_over
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.residuals.boundary_functionals import (
    BoundaryFunctional,
    NoTrialFunction,
    functionals,
    surface_values,
)
from pdsl.compiler.residuals.pieces import placed
from pdsl.compiler.residuals.resolving_points import largest, points_for, resolving_points
from pdsl.compiler.residuals.singular_lifting import (
    AGREEMENT,
    has_a_layer,
    magnitude,
    without_disagreements,
    without_steps,
)
from pdsl.compiler.scales import Scale, field_scales
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import Floor, If, JetVariable, differentiate, exp, jet_variables, symbol

_MOST_BLENDED = 3  # coordinates; each one triples the size of the trial function
_INDEPENDENT = 1e-7  # the least singular value of conditions that do not repeat one another
_TEST_RATE = 0.7  # per length of the domain: a test function this steep has no derivative that vanishes
_LARGEST_WHOLE = 1e6  # a larger float is seldom meant as a whole number
# Shares of the size of what is compared, above which a difference is more than rounding:
_UNMET = 100 * AGREEMENT  # in a condition, in which several agreements may add up
_UNMET_IN_A_CORNER = 1e-8  # in an equation
_SEAM = 1e-10  # across the ends of a periodic coordinate
_STEP = 1e-5  # between an end and a point `_BESIDE` it, which allows for a square root there
_BESIDE = 1e-13  # of the interval


@dataclass(frozen=True)
class TrialFunction:
    """`expression` reads the network through the field's own jet variables. `scale` is the network's.

    `leverage` is how much the network must vary for the field to vary by 1.
    """

    expression: Expr
    scale: Scale
    leverage: float


TrialFunctions = Mapping[str, TrialFunction]


@lru_cache(maxsize=8)
def trial_functions(statement: Statement) -> TrialFunctions:
    """The trial function of each field. Raises NoTrialFunction where the conditions cannot all be built in."""
    if statement.mesh:
        raise NoTrialFunction("the boundary of a mesh has no formula to build a trial function from")
    scales = field_scales(statement)
    with np.errstate(all="ignore"):
        trials = {name: _trial(statement, name, scales, statement.coordinates) for name in statement.fields}
        if not statement.regions and (has_a_layer(statement, scales) or _rough_at_a_corner(statement, trials)):
            # N = (u - A)/B would be rougher still. Subtracting N's own boundary values leaves it as smooth as u.
            trials = {name: _trial(statement, name, scales, (TIME,)) for name in statement.fields}
        for relation in statement.conditions:
            _verify(statement, relation, trials, scales)
    return trials


def substituted(statement: Statement, trials: TrialFunctions, relations: Sequence[Relation]) -> tuple[Relation, ...]:
    """The relations with each field replaced by its trial function, so that they are relations for the networks."""
    derivatives = {JetVariable(name): trial.expression for name, trial in trials.items()}

    def derivative(jet: JetVariable) -> Expr:
        """The derivative of a field's trial function that this jet variable stands for."""
        if jet not in derivatives:
            lower = derivative(replace(jet, derivative=jet.derivative[1:]))
            derivatives[jet] = differentiate(lower, jet.derivative[0], statement.fields)
        return derivatives[jet]

    def rewritten(relation: Relation) -> Relation:
        """One relation in terms of the networks."""
        read = jet_variables(relation.residual)
        residual = relation.residual.xreplace(
            {jet.symbol: placed(statement, derivative(replace(jet, at=())), dict(jet.at)) for jet in read}
        )
        return replace(relation, residual=residual, written=residual)

    return tuple(map(rewritten, relations))


def check_smoothness(statement: Statement, name: str, trial: Expr) -> None:
    """Raises NoTrialFunction for a kink or a jump in a field's trial function that no joint can cover.

    No collocation point would see it, and the answer would be wrong.
    """
    if any(switch.along(statement) is None for switch in switches(statement, trial)):
        raise NoTrialFunction(
            f"the boundary or the conditions of {name} have a corner or a kink that follows no coordinate"
        )
    known = _with_network(trial, sympy.S.Zero)
    for coordinate, ends in statement.domain.items() if known.has(If, Floor) else ():
        points = points_for(statement, known, leaving_out=coordinate)
        for end, other in (ends, ends[::-1]):
            on = evaluate(statement, known, {}, points | {coordinate: end})
            beside = evaluate(statement, known, {}, points | {coordinate: end + _BESIDE * (other - end)})
            if (np.abs(on - beside) > _STEP * largest(statement, known)).any():
                raise NoTrialFunction(f"the conditions of {name} switch right at {coordinate} = {end:g}")
    for coordinate in statement.periodic:
        factor = _with_network(trial, sympy.S.One) - known
        if not all(_is_periodic(statement, part, coordinate) for part in (known, factor)):
            raise NoTrialFunction(f"the conditions of {name} are not smooth across the ends of {coordinate}")


def _is_periodic(statement: Statement, expression: Expr, coordinate: str) -> bool:
    """Whether the expression, and each derivative of it below the equations' order, is the same at both ends."""
    highest = max(jet.order(coordinate) for item in statement.equations for jet in jet_variables(item.residual))
    for _ in range(highest if expression.has(symbol(coordinate)) else 0):
        points = points_for(statement, expression, leaving_out=coordinate)
        ends = statement.domain[coordinate]
        first, last = (evaluate(statement, expression, {}, points | {coordinate: end}) for end in ends)
        if np.abs(first - last).max() > _SEAM * largest(statement, expression):
            return False
        expression = differentiate(expression, coordinate, statement.fields)
    return True


def _with_network(expression: Expr, value: Expr) -> Expr:
    """The expression with one number in place of each of its jet variables."""
    return expression.xreplace({jet.symbol: value for jet in jet_variables(expression)})


def _trial(statement: Statement, name: str, scales: Mapping[str, Scale], factored: Sequence[str]) -> TrialFunction:
    """One field's trial function A + B*N, corrected along each coordinate by polynomials that restore its conditions.

    A meets the conditions. B vanishes on regions, and on the faces of the `factored` coordinates as far as it can.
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
    if singular != 0 and not statement.regions:
        factored = (TIME,)
    # Where the conditions give a value and its first few derivatives, a factor that vanishes as fast does for them.
    vanishing = [item for group in along.values() for item in group if item.vanishes(group)]
    vanishing = [item for item in vanishing if item.coordinate in factored]
    factor = sympy.Mul(*(symbol(item.coordinate) - item.place for item in vanishing))
    box = coordinate_box(statement)
    surfaces = surface_values(statement, name)
    surfaces = [(level / largest_magnitude(statement, level, box), value) for level, value in surfaces]
    walls = [group for coordinate, group in along.items() if coordinate != TIME]
    if surfaces and any(item not in vanishing or item.order for group in walls for item in group):
        raise NoTrialFunction(f"beside conditions on a region, those for {name} on the box must give its value")
    fitted = _corrected(statement, _blended(statement, walls, surfaces), along.get(TIME, []))
    factor = prod((level for level, _ in surfaces), start=factor)
    free = factor * JetVariable(name).symbol
    for group in along.values():
        homogeneous = [replace(item, value=sympy.S.Zero) for item in group]
        free = _corrected(statement, free, homogeneous, met=[item in vanishing for item in group])
    offset = 0.0 if along or surfaces else scales[name].offset
    leverage = 1 / largest_magnitude(statement, factor, box)
    return TrialFunction(_tidied(singular + fitted + free), Scale(offset, leverage * scales[name].size), leverage)


def _blended(
    statement: Statement, walls: Sequence[Sequence[BoundaryFunctional]], surfaces: Sequence[tuple[Expr, Expr]]
) -> Expr:
    """A function that meets the conditions on walls, by coordinate, and has each (level, value) of `surfaces`.

    Walls are met by polynomial corrections. Each surface's value is then blended in by inverse distance, with a weight
    that is 1 on that surface and 0 wherever a condition is already met.
    """
    fitted = sympy.S.Zero
    for group in walls:
        fitted = _corrected(statement, fitted, group)
    blend = sympy.Mul(*(item.depth(statement) for group in walls for item in group))  # zero where a condition is met
    for index, (level, value) in enumerate(surfaces):
        fitted = fitted + blend * (value - fitted) / (blend + level) if walls or index else value
        blend *= level
    return fitted


def _rough_at_a_corner(statement: Statement, trials: TrialFunctions) -> bool:
    """Whether an equation fails where two faces with given values meet, so that no smooth N could mend it."""
    walls = [item for name in trials for group in functionals(statement, name).values() for item in group]
    walls = [item for item in walls if item.order == 0]
    meetings = [(a, b) for a, b in combinations(walls, 2) if a.coordinate != b.coordinate]
    domain = domain_of(statement)
    for equation in substituted(statement, trials, statement.equations) if meetings else ():
        known = _with_network(equation.residual, sympy.S.Zero)
        allowed = _UNMET_IN_A_CORNER * largest(statement, known)
        for first, second in meetings:
            corner = {first.coordinate: first.place, second.coordinate: second.place}
            edge = resolving_points(statement, domain.over([name for name in statement.domain if name not in corner]))
            if not (np.abs(evaluate(statement, known, {}, edge | corner)) <= allowed).all():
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
    """For each condition, a polynomial of low degree that gives 1 in it and 0 in the others.

    They are made of the lowest powers that the conditions can tell apart in the middle of the domain.
    """
    name = group[0].coordinate
    share = (symbol(name) - statement.domain[name][0]) / statement.length(name)
    middle = {other: sum(ends) / 2 for other, ends in statement.domain.items()}
    powers: list[Expr] = []
    columns: list[list[Expr]] = []  # what each of those gives in each condition
    numbers = np.empty((len(group), 0))  # the same in the middle, scaled
    for degree in range(2 * len(group) + max(item.order for item in group)):
        column = [item.of(statement, share**degree) for item in group]
        scaled = [evaluate(statement, e / item.steepness(statement), {}, middle) for e, item in zip(column, group)]
        wider = np.column_stack([numbers, scaled])
        if np.linalg.matrix_rank(wider, _INDEPENDENT) > len(powers):
            powers.append(share**degree)
            columns.append(column)
            numbers = wider
    if len(powers) < len(group):
        raise NoTrialFunction(f"the conditions along {name} repeat one another")
    matrix = sympy.Matrix(columns)
    if not matrix.free_symbols:
        return list(sympy.Matrix(np.linalg.inv(np.array(matrix, dtype=float))) * sympy.Matrix(powers))
    if not sign_over(statement, matrix.det(), coordinate_box(statement)):  # the polynomials would have a pole there
        raise NoTrialFunction(f"the conditions along {name} may repeat one another in a part of the domain")
    return list(matrix.adjugate() / matrix.det() * sympy.Matrix(powers))


def _verify(statement: Statement, relation: Relation, trials: TrialFunctions, scales: Mapping[str, Scale]) -> None:
    """Raises NoTrialFunction unless the condition holds with an arbitrary function in place of the network."""
    residual = substituted(statement, trials, [relation])[0].residual
    if residual.xreplace({symbol(name): sympy.Float(place) for name, place in relation.fixed.items()}) == 0:
        return
    name = jet_variables(relation.residual)[0].field
    rates = {c: _TEST_RATE / statement.length(c) for c in statement.fields[name]}
    exponent = sum(rate * (symbol(c) - statement.domain[c][0]) for c, rate in rates.items())
    arbitrary = trials[name].scale.size * exp(exponent)
    values = {
        jet.symbol: placed(statement, arbitrary, dict(jet.at)) * prod(rates[c] for c in jet.derivative)
        for jet in jet_variables(residual)
    }
    points = resolving_points(statement, domain_of(statement).place(relation))
    usual = np.zeros(())  # the size of the condition's terms for a field that varies as fast
    for jet in jet_variables(relation.residual):
        size = magnitude(scales[name]) * prod(rates[c] for c in jet.derivative)
        usual = usual + np.abs(evaluate(statement, relation.residual.diff(jet.symbol) * size, {}, points))
    if not (np.abs(evaluate(statement, residual.xreplace(values), {}, points)) <= _UNMET * usual).all():
        raise NoTrialFunction(f"{relation.origin.cite()} cannot be built in together with the conditions that it meets")


def _tidied(expression: Expr) -> Expr:
    """The expression with whole numbers as integers, so that factors of one and terms of zero drop out."""
    if expression.has(sympy.erfc):  # whose derivative brings in pi, which must combine with the floats beside it
        expression = expression.xreplace({sympy.pi: sympy.Float(np.pi)})
    whole = [n for n in expression.atoms(sympy.Float) if abs(n) < _LARGEST_WHOLE and float(n).is_integer()]
    return expression.xreplace({number: sympy.Integer(number) for number in whole})
