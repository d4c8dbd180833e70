"""How far a step of Newton's method may go before it meets a pole, or leaves the range of a root or a logarithm.

Along a step, every input of an expression changes linearly at each site. So each denominator and each argument is
enclosed as a function of the share of the step, and bisection finds where it can vanish. The step then stops short of
it by the fraction-to-the-boundary rule (Nocedal and Wright, Numerical Optimization, Springer, 2006, section 19.2).

Such a place is a barrier. A level is an expression whose zero may be one, and a guard holds the compiled levels of some
residuals. Sites are the points at which the equations are sampled, and a share is a fraction of the step. To enclose is
to bound by interval arithmetic. A jet variable is a field or one of its derivatives, taken as a symbol. States and
changes are (1, unknowns).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import TypeVar

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosure.subterms import denominator, is_opaque
from pdsl.compiler.plan import FieldEquation, Plan
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve, If, Integral, JetVariable, jet_variables, partial
from pdsl.numerics.bisection import Boxes, Flags, bisect
from pdsl.numerics.intervals import Interval
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.sampling import kernel_inputs

_APPROACH = 0.9  # of the way to a barrier, as interior-point methods go
_PINNING = 3.0  # steps; one that leaves a pole of order n is 1/n of the distance from it
_PARTS = 32  # into which each round of bisection cuts an interval, so that six rounds reach _LOCATED
_LOCATED = 1e-9  # of the step: the width to which a zero is located
# Distances from a zero, at which a pole is told from a removable or an integrable singularity
_NEAR = 1e-7
_FAR = 1e-5
_POLE_GROWTH = 0.7 * _FAR / _NEAR  # a simple pole grows by the whole ratio
_BOXES_A_SITE = 40 * _PARTS  # enough to locate several zeros
_UNDERSHOOT = 0.03  # of a radicand's largest value: what a coarse grid may dip by where the solution reaches zero


AnyPlan = TypeVar("AnyPlan", bound=Plan)


class _Kind(Enum):
    """The kinds of level: an expression of the fields whose zero may be a barrier to a step."""

    DENOMINATOR = auto()  # may have either sign, and is a barrier where the expression has a pole
    RADICAND = auto()  # may touch zero, and is a barrier where the expression has no value beyond
    DEPLETED = auto()  # a radicand that may be zero over a part of the domain, and dip slightly below on a grid
    DIFFUSIVITY = auto()  # of one sign everywhere, which it must keep


@lru_cache(maxsize=8)
def with_dead_zones(plan: AnyPlan) -> AnyPlan:
    """The plan in which each fractional power of a field is zero where that field is negative.

    A reaction of fractional order can use up its field, and no polynomial meets zero so without dipping below. An
    iterate may then dip only as far as a mesh accounts for.
    """
    fields = {
        name: replace(field, residual=field.residual.xreplace({root: If(root.base, root, 0) for root in roots}))
        for name, field in plan.fields.items()
        if (roots := _depleting_roots(plan.statement, field.residual))
    }
    return replace(plan, fields={**plan.fields, **fields}) if fields else plan


class StepLimiter:
    """The barriers of a system, for `newton`. It is false if there are none."""

    def __init__(self, system: Discretisation) -> None:
        """Compiles a guard for each group of residuals that share their sites, with a sampler of its inputs. Linear
        equations have none.
        """
        self._guards = [
            (guard, group.sampler(guard.inputs))
            for group in ([] if system.linear else system.site_groups)
            if (guard := _guard(system.plan, group.residuals, group.fields))
        ]

    def __bool__(self) -> bool:
        return bool(self._guards)

    def reach(self, x: Floats, change: Floats) -> float:
        """The share of the change, up to 1, that stays clear of every barrier."""
        first = min((step.first_barrier(set(_Kind)) for step in self._steps(x, x + change)), default=np.inf)
        return 1.0 if first > 1 else _APPROACH * first

    def pins(self, x: Floats, change: Floats) -> bool:
        """Whether the change is small only because a pole is near, where the residual is steep.

        Newton's method must then not take the small change from the state `x` for convergence.
        """
        steps = self._steps(x - _PINNING * change, x + _PINNING * change)
        return any(step.first_barrier({_Kind.DENOMINATOR}) <= 1 for step in steps)

    def _steps(self, start: Floats, end: Floats) -> Iterator["_Step"]:
        """For each group of residuals, how its inputs change at every site between these two states."""
        for guard, sampler in self._guards:
            values = sampler.values(Point([np.concatenate([start, end])]))
            inputs = np.array([np.broadcast_to(part, (2, *sampler.shape)).reshape(2, -1) for part in values])
            yield _Step(guard, inputs[:, 0], inputs[:, 1] - inputs[:, 0])


@dataclass(frozen=True)
class _Guard:
    """What must not vanish in one group of residuals. All the kernels take the values of `inputs`."""

    inputs: tuple[Expr, ...]
    expressions: Kernel
    levels: list[tuple[_Kind, Kernel]]


@dataclass(frozen=True)
class _Step:
    """A straight path of a guard's inputs. `start` and `change` are (inputs, sites)."""

    guard: _Guard
    start: Floats
    change: Floats

    def first_barrier(self, kinds: set[_Kind]) -> float:
        """The share of the step at which it first meets a barrier of these kinds, or infinity."""
        found = (self._barrier(kind, level) for kind, level in self.guard.levels if kind in kinds)
        return min(found, default=np.inf)

    def _barrier(self, kind: _Kind, level: Kernel) -> float:
        """The share of the step at which this level first blocks it, by bisection at each site where it may vanish.

        The result is infinite if it never does. An interval that bisection had to abandon counts as a barrier.
        """
        end = self.start + self.change
        dip = _UNDERSHOOT * np.max(level(*self.start)[0], initial=0.0) if kind == _Kind.DEPLETED else 0.0
        whole = level.enclose(*map(Interval, np.minimum(self.start, end), np.maximum(self.start, end)))[0] + dip
        sites = np.flatnonzero(np.broadcast_to(_may_vanish(kind, whole), end.shape[1]))
        if not len(sites):
            return np.inf
        if kind == _Kind.DIFFUSIVITY and abs(np.mean(np.sign(level(*self.start)[0]))) < 1:  # it has no one sign to keep
            return np.inf

        def undecided(boxes: Boxes) -> Flags:
            """Whether the level may vanish in each box, which is an interval of the step at one site."""
            share = boxes.variables()[0]
            own = sites[boxes.owner]
            inputs = [share * change + start for start, change in zip(self.start[:, own], self.change[:, own])]
            return np.broadcast_to(_may_vanish(kind, level.enclose(*inputs)[0] + dip), len(boxes))

        steps = Boxes.of(np.zeros((len(sites), 1)), np.ones((len(sites), 1)))
        leaves = bisect(steps, undecided, smallest=_LOCATED, parts=_PARTS, most=_BOXES_A_SITE * len(sites))
        zeros = leaves.narrowest
        blocking = self._blocks(kind, level, sites[zeros.owner], zeros.middles[:, 0])
        return float(min(zeros.lower[blocking].min(initial=np.inf), leaves.abandoned.lower.min(initial=np.inf)))

    def _blocks(self, kind: _Kind, level: Kernel, sites: np.ndarray, shares: Floats) -> Flags:
        """Which zeros are barriers. That of x/(exp(x) - 1) is none, nor is one in a branch that is not taken.

        The level's zeros are given by their `sites` and their `shares` of the step, and the result has a flag for each.
        """
        # Toward a pole, the expression changes far more between two near places than between two far ones.
        offsets = np.array([-_NEAR, _NEAR, -2 * _NEAR, -_FAR, -2 * _FAR])[:, None]
        inputs = self.start[:, None, sites] + self.change[:, None, sites] * (shares + offsets)
        if kind in (_Kind.DIFFUSIVITY, _Kind.DEPLETED):
            before, after = np.broadcast_to(level(*inputs)[0], inputs.shape[1:])[:2]
            return np.asarray(after < before if kind == _Kind.DEPLETED else np.sign(before) != np.sign(after))
        blocking = np.zeros(len(sites), bool)
        for values in self.guard.expressions(*inputs):
            near, beyond, less_near, far, farther = np.broadcast_to(values, inputs.shape[1:])
            blocking |= ~np.isfinite(beyond) | ~np.isfinite(near)
            blocking |= np.abs(near - less_near) > _POLE_GROWTH * np.abs(far - farther)
        return blocking


def _may_vanish(kind: _Kind, level: Interval) -> Flags:
    """Where the level's enclosure allows a barrier. A denominator need only touch zero, and others must cross it."""
    if kind == _Kind.DENOMINATOR:
        return np.asarray(level.contains(0.0))
    return np.asarray((level.lower < 0) & (level.upper > 0))


@lru_cache(maxsize=64)
def _guard(plan: Plan, residuals: tuple[Expr, ...], equations: tuple[str, ...]) -> _Guard | None:
    """The compiled levels of these residuals, or None if they have none. `equations` names those of fields."""
    statement = plan.statement
    pointwise = sympy.Tuple(*residuals)
    levels = [*_levels(statement, pointwise)]
    for name in equations:
        field = plan.fields[name]
        levels += [(_Kind.DIFFUSIVITY, part) for part in _diffusivities(name, field)]
        levels += [(_Kind.DEPLETED, root.base) for root in _depleting_roots(statement, field.relation.residual)]
    if not levels:
        return None
    whole = sympy.Tuple(pointwise, *(level for _, level in levels))
    inputs = kernel_inputs(statement, whole, _outer_terms(whole))
    return _Guard(
        inputs=inputs,
        expressions=Kernel(statement, pointwise, inputs),
        levels=[(kind, Kernel(statement, [level], inputs)) for kind, level in dict.fromkeys(levels)],
    )


def _outer_terms(node: Expr) -> list[Expr]:
    """The outermost terms of an expression that are not functions of the values at one site, such as integrals."""
    if is_opaque(node):
        return [node]
    return list(dict.fromkeys(term for part in node.args for term in _outer_terms(part)))


def _levels(statement: Statement, node: Expr) -> Iterator[tuple[_Kind, Expr]]:
    """Every expression of the solution at whose zeros a primitive is singular."""
    if is_opaque(node) or not node.args or not jet_variables(node):
        return
    for part in node.args:
        is_clipped = isinstance(node, If) and part is node.args[1] and part.is_Pow and part.base == node.args[0]
        yield from _levels(statement, part.base if is_clipped and _is_root(statement, part) else part)
    argument = node.args[0]
    name = node.func.__name__
    if not jet_variables(argument):
        return
    if node.is_Pow and _is_root(statement, node):
        yield _Kind.RADICAND, argument
    elif (divisor := denominator(node)) is not None:
        if not (node.is_Pow and _exponent(statement, node) >= 0):
            yield _Kind.DENOMINATOR, divisor
    elif name in ("asin", "acos"):
        yield _Kind.RADICAND, 1 - argument**2
    elif name == "acosh":
        yield _Kind.RADICAND, argument - 1


def _exponent(statement: Statement, power: Expr) -> float:
    """The power's exponent as a number, or NaN if it varies."""
    exponent = power.exp.xreplace(statement.parameter_values)
    return float(exponent) if exponent.is_number else np.nan


def _is_root(statement: Statement, power: Expr) -> bool:
    """Whether the power's exponent is a positive fraction, so that it has no value at a negative base."""
    exponent = _exponent(statement, power)
    return exponent > 0 and not exponent.is_integer()


def _depleting_roots(statement: Statement, node: Expr) -> list[Expr]:
    """The roots of the fields' values, without those that the statement already puts under a switch."""
    if node.func in (If, Integral, Convolve) or not jet_variables(node):
        return []
    if node.is_Pow and _is_root(statement, node):
        is_plain = not node.base.has(If, Integral, Convolve) and not any(jet.derivative for jet in jet_variables(node))
        return [node] if is_plain else []
    return [root for part in node.args for root in _depleting_roots(statement, part)]


def _diffusivities(name: str, field: FieldEquation) -> Iterator[Expr]:
    """The leading coefficients of a field's equation that vary with the fields' values, and so may vanish."""
    for coordinate, order in field.orders.items():
        if order > 1:
            coefficient = partial(field.residual, JetVariable(name, (coordinate,) * order).symbol)
            if jet_variables(coefficient) and not any(jet.derivative for jet in jet_variables(coefficient)):
                yield coefficient
