"""The initial state at any points, and the range of values that the initial and boundary data span.

A condition that is linear in an unknown is solved for it. Any other is solved by bisection, as when a temperature is
given and the unknown is an enthalpy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.conservation.cells import Points
from pdsl.compiler.conservation.reduction import FirstOrderSystem, Restated, first_order_system
from pdsl.compiler.conservation.terms import fields_in, solved_for, value_of
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import Diff, If, symbol

_SAMPLES = {1: 512, 2: 48, 3: 14, 4: 8}  # even intervals along each axis, beside those of the data's features
_MOST_SAMPLES = 200_000
_REACH = 60.0  # bisection runs over sinh(-_REACH) to sinh(_REACH), which is beyond 1e25,
_BISECTIONS = 64  # down to rounding
_ROUNDING = 1e-9  # of the data's range, within which two conditions agree


@dataclass(frozen=True)
class InitialState:
    """`steps` pairs each unknown with the residual that gives it, once those before it are known."""

    statement: Statement
    steps: tuple[tuple[str, Expr], ...]

    def known(self, points: Points) -> dict[Expr, Floats]:
        """The values of the coordinates' and the unknowns' symbols, at points of space that broadcast."""
        known = {symbol(name): values for name, values in points.items()}
        known[symbol(TIME)] = np.array(self.statement.domain[TIME][0])
        for name, residual in self.steps:
            known[value_of(name)] = root_of(self.statement, residual, name, known)
        return known

    def at(self, points: Points) -> dict[str, Floats]:
        """Each unknown at those points."""
        known = self.known(points)
        return {name: known[value_of(name)] for name, _ in self.steps}


def evaluated(statement: Statement, expressions: Sequence[Expr], known: Mapping[Expr, Floats]) -> list[Floats]:
    """The expressions at the values of these symbols, each in the shape that all of those broadcast to."""
    shape = np.broadcast_shapes(*map(np.shape, known.values()))
    with np.errstate(all="ignore"):
        results = Kernel(statement, expressions, list(known))(*known.values())
    return [np.broadcast_to(np.asarray(result, float), shape) for result in results]


def root_of(statement: Statement, residual: Expr, name: str, known: Mapping[Expr, Floats]) -> Floats:
    """The unknown's value at which the residual is zero. NaN where that is not monotone enough to have just one."""
    if (value := solved_for(residual, value_of(name))) is not None:
        return evaluated(statement, [value], known)[0]

    def at(places: Floats | float) -> Floats:
        return evaluated(statement, [residual], {**known, value_of(name): np.sinh(places)})[0]

    side = np.sign(at(_REACH))
    lower, upper = np.full((2, *side.shape), _REACH) * np.reshape([-1, 1], (2, *[1] * side.ndim))
    is_bracketed = ~(side * at(lower) > 0)
    for _ in range(_BISECTIONS):
        middle = (lower + upper) / 2
        is_beyond = side * at(middle) > 0
        lower, upper = np.where(is_beyond, lower, middle), np.where(is_beyond, middle, upper)
    # A residual that is zero over an interval, as a melting temperature is over the enthalpy, gives no one value.
    is_single = side * at(lower - 1e-6) < 0
    return np.where(is_bracketed & is_single, np.sinh(lower), np.nan)


def initial_state(statement: Statement, system: FirstOrderSystem) -> InitialState:
    """Orders the initial conditions so that each gives one more unknown. Raises Unsupported if they do not."""
    left = [own for own in system.conditions if TIME in own.relation.fixed]
    steps: dict[str, Expr] = {}
    while len(steps) < len(system.unknowns):
        groups: dict[str, list[Restated]] = {}
        for condition in left:
            new = set(fields_in(condition.residual)) - set(steps)
            if len(new) == 1 and not condition.residual.has(Diff):
                groups.setdefault(new.pop(), []).append(condition)
        if not groups:
            raise Unsupported("its initial conditions must give one field after another")
        name, group = next(iter(groups.items()))
        if any(condition.relation.where == 1 for condition in group):
            group = [next(condition for condition in group if condition.relation.where == 1)]
        values = [solved_for(condition.residual, value_of(name)) for condition in group]
        is_linear = all(value is not None for value in values)
        piecewise, *others = values if is_linear else [condition.residual for condition in group]
        for condition, other in zip(group[1:], others):
            piecewise = If(condition.relation.where, other, piecewise)
        steps[name] = value_of(name) - piecewise if is_linear else piecewise
        left = [condition for condition in left if all(condition is not used for used in group)]
    state = InitialState(statement, tuple(steps.items()))
    if not all(np.isfinite(values).all() for values in state.at(sample_points(statement, statement.space)).values()):
        raise Unsupported("its initial conditions must give each field one finite value everywhere")
    for condition in (*left, *system.integrated):
        if condition.residual.has(Diff) or not _holds_at_start(state, condition):
            raise Unsupported(f"{condition.relation.origin.cite()} does not agree with the initial state")
    return state


def _holds_at_start(state: InitialState, condition: Restated) -> bool:
    """Whether the initial state satisfies a condition at its place, to the rounding of its terms anywhere."""
    statement = state.statement
    parts = [condition.residual * condition.relation.where, *sympy.Add.make_args(condition.residual)]
    here, anywhere = (
        [np.abs(part).max() for part in evaluated(statement, parts, state.known(points))]
        for points in (sample_points(statement, statement.space, fixed) for fixed in (condition.relation.fixed, {}))
    )
    return bool(here[0] <= _ROUNDING * max(anywhere) + _ROUNDING**2)


def agrees_at_corners(statement: Statement) -> bool:
    """False if a side's condition gives another value at the start than the initial state has there."""
    try:
        system = first_order_system(statement)
        state = initial_state(statement, system)
    except Unsupported:
        return True
    sides = [own for own in system.conditions if TIME not in own.relation.fixed and not own.residual.has(Diff)]
    return all(_holds_at_start(state, condition) for condition in sides)


def sample_points(statement: Statement, names: Sequence[str], fixed: Mapping[str, float] | None = None) -> Points:
    """An open grid over these coordinates, with a point between any two breaks or features of the data."""
    fixed = fixed or {}
    free = [name for name in names if name not in fixed]
    axes = []
    for name in free:
        edges = np.union1d(
            feature_edges(statement)[name], np.linspace(*statement.domain[name], _SAMPLES[len(free)] + 1)
        )
        middles = (edges[1:] + edges[:-1]) / 2
        axes.append(middles[:: int(len(middles) // _MOST_SAMPLES ** (1 / len(free))) + 1])
    return dict(zip(free, np.ix_(*axes))) | {name: np.array(fixed[name]) for name in names if name in fixed}


def data_ranges(state: InitialState, system: FirstOrderSystem) -> dict[str, tuple[float, float]]:
    """The least and greatest value that each unknown is given, at the start or by a condition on it alone."""
    statement = state.statement
    found = {name: [values.ravel()] for name, values in state.at(sample_points(statement, statement.space)).items()}
    for condition in system.conditions:
        names = fields_in(condition.residual)
        if TIME not in condition.relation.fixed and len(names) == 1 and not condition.residual.has(Diff):
            points = sample_points(statement, statement.coordinates, condition.relation.fixed)
            known = {symbol(name): values for name, values in points.items()}
            holds = evaluated(statement, [condition.relation.where], known)[0] > 0
            found[names[0]].append(root_of(statement, condition.residual, names[0], known)[holds])
    values = {name: np.concatenate(parts) for name, parts in found.items()}
    return {name: (float(np.nanmin(own)), float(np.nanmax(own))) for name, own in values.items()}
