"""Keeps a step from jumping a pole of the equations, beyond which they may look as they did before it.

The rate c/(K + c) is about one on both sides of a narrow range in which it stops c from falling. So wherever a
denominator changes sign between two nodes, its zero is approached by bisection, and the quotient is watched on the way.

A step's nodes are its start and its stages, and a `Point` holds the states at those as one batch. Sites are the points
in space at which the equations are sampled. A quotient's `use` is positive where the branch of an `If` that holds it is
taken. A variable called `level` is a denominator's value.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosure.subterms import denominator, is_opaque, signed, subterms, uses_of_parts
from pdsl.compiler.plan import Plan
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.symbols import If, jet_variables, nonlocal_terms
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.sampling import kernel_inputs

_NEAR = 7  # bisections, after which a smooth quotient changes by a few percent at most
_RELIABLE = 45  # bisections at most, before a removable singularity such as x/(1 - exp(-x)) shows its rounding
_STRAIGHT = 1e-4  # of a denominator's change across a bracket, in its departure from a line
_DEEPEST = 120  # bisections. Only growth beyond all rounding counts there.
# Changes of a quotient on the way, relative to its size at the nodes, that show a pole:
_ABRUPT = 0.3  # far more than a smooth one makes,
_UNBOUNDED = 1e3  # and more than rounding can


class PoleCrossings:
    """Finds where a step would cross a pole. It is false if the equations divide by nothing that holds a field."""

    def __init__(self, system: Discretisation) -> None:
        """Compiles the quotients of each group of residuals that share their sites, with a sampler of their inputs.
        Linear equations have none.
        """
        self._parts = [
            (quotients, group.sampler(quotients.inputs))
            for group in ([] if system.linear else system.site_groups)
            if (quotients := _quotients(system.plan, group.residuals))
        ]

    def __bool__(self) -> bool:
        return bool(self._parts)

    def share(self, nodes: Point, places: Floats) -> float:
        """The fraction of a step at which it first meets a pole, or one. `places` are the nodes' fractions of it."""
        share = 1.0
        for quotients, values in self._inputs(nodes):
            for kernel, rows in quotients.kernels:
                inputs = values[rows]
                level, _, use = (np.broadcast_to(part, inputs.shape[1:]) for part in kernel(*inputs))
                crossing = (np.sign(level[:-1]) * np.sign(level[1:]) < 0) & (use[:-1] > 0) & (use[1:] > 0)
                if crossing.any():
                    gaps, sites = np.nonzero(crossing)
                    within = level[gaps, sites] / (level[gaps, sites] - level[gaps + 1, sites])
                    blocked = is_barrier(kernel, inputs[:, gaps, sites], inputs[:, gaps + 1, sites])
                    share = min(share, (places[gaps] + within * np.diff(places)[gaps])[blocked].min(initial=1.0))
        return float(share)

    def moved(self, before: Point, after: Point) -> float:
        """The largest relative change of a denominator between two points, by which a step's iteration is judged."""
        largest = 0.0
        for (quotients, old), (_, new) in zip(self._inputs(before), self._inputs(after)):
            for kernel, rows in quotients.kernels:
                level, _, use = kernel(*new[rows])
                changes = np.abs(kernel(*old[rows])[0] / level - 1) * use
                largest = max(largest, float(np.max(changes, initial=0.0, where=np.isfinite(changes))))
        return largest

    def _inputs(self, point: Point) -> Iterator[tuple["_Quotients", Floats]]:
        """Each group's quotients with their inputs, as (inputs, batch, sites)."""
        count = len(point.states[0])
        for quotients, sampler in self._parts:
            values = [np.broadcast_to(part, (count, *sampler.shape)) for part in sampler.values(point)]
            yield quotients, np.reshape(values, (len(values), count, -1))


def is_barrier(kernel: Kernel, near: Floats, far: Floats) -> np.ndarray:
    """For each case, whether the quotient changes abruptly on the way to its denominator's zero, as at a pole.

    `near` and `far` are the kernel's inputs on either side of the zero, as (inputs, cases). The inputs themselves are
    bisected, which keeps their relative precision close to zero.
    """
    # The denominator and the quotient on either side.
    levels, ends = np.swapaxes([kernel(*inputs)[:2] for inputs in (near, far)], 0, 1)
    side = np.sign(levels[0])
    size = np.abs(ends).max(axis=0)
    settled = ends
    blocked, was_straight, is_rounding = np.zeros((3, near.shape[1]), bool)
    for count in range(_DEEPEST):
        middle = (near + far) / 2
        level, quotient, _ = kernel(*middle)
        # A smooth denominator gets ever straighter, until its rounding shows.
        is_straight = np.abs(level - levels.mean(axis=0)) < _STRAIGHT * np.ptp(levels, axis=0)
        is_rounding |= (was_straight & ~is_straight) | (count >= _RELIABLE)
        was_straight |= is_straight
        is_near = np.sign(level) == side
        near = np.where(is_near, middle, near)
        far = np.where(is_near, far, middle)
        levels = np.where([is_near, ~is_near], level, levels)
        ends = np.where([is_near, np.sign(level) == -side], quotient, ends)
        if count <= _NEAR:
            settled = ends
        blocked |= (np.abs(ends - settled) > np.where(is_rounding, _UNBOUNDED, _ABRUPT) * size).any(axis=0)
        if blocked.all():
            break
    return blocked


@dataclass(frozen=True)
class _Quotients:
    """Each kernel takes the `inputs` of these numbers to a denominator, its quotient, and whether it is in use."""

    inputs: tuple[Expr, ...]
    kernels: list[tuple[Kernel, list[int]]]


@lru_cache(maxsize=64)
def _quotients(plan: Plan, residuals: tuple[Expr, ...]) -> _Quotients | None:
    """The compiled quotients of these residuals, or None if they divide by nothing that depends on the solution."""
    statement = plan.statement
    opaque = nonlocal_terms(sympy.Tuple(*residuals))
    found = dict.fromkeys(part for whole in residuals for part in divisions(whole, sympy.S.One, opaque))
    if not found:
        return None
    whole = sympy.Tuple(*(part for parts in found for part in parts))
    inputs = kernel_inputs(statement, whole, [term for term in opaque if whole.has(term)])
    numbers = {item: number for number, item in enumerate(inputs)}
    kernels = []
    for parts in found:
        rows = sorted({numbers[node] for part in parts for node in sympy.preorder_traversal(part) if node in numbers})
        kernels.append((Kernel(statement, parts, [inputs[row] for row in rows]), rows))
    return _Quotients(inputs, kernels)


def divisions(node: Expr, use: Expr, opaque: list[Expr]) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Each denominator that depends on the solution, with the outermost quotient that it is part of, and its use.

    The terms in `opaque`, such as integrals, are not looked into.
    """
    if not node.args or node in opaque or is_opaque(node):
        return
    factors = sympy.Mul.make_args(node)
    encloses = node.is_Function and not node.has(If)  # as atan(y/x) does, which stays finite
    if not encloses and not any(_divisor(factor) is not None for factor in factors):
        branches = slice(1 if isinstance(node, If) else 0, None)  # of a level, only the sign counts
        for part, own in zip(node.args[branches], uses_of_parts(node, use)[branches]):
            yield from divisions(part, own, opaque)
        return
    for subterm in subterms(node, use):
        if (divisor := _divisor(subterm.term)) is not None:
            yield divisor, node, If(subterm.use, 1, 0)


def _divisor(node: Expr) -> Expr | None:
    """What this operation divides by, if that depends on the solution and may change sign.

    A `jet_variables` result lists the fields and derivatives in an expression, so it is empty for mere data.
    """
    found = denominator(node)
    if found is None or not jet_variables(found) or found.is_positive:
        return None
    if any(jet_variables(power.base) and power.exp.is_negative for power in found.atoms(sympy.Pow)):
        found = found.as_numer_denom()[0]  # 1 + K/c changes sign twice, and would seem not to
    return signed(found)
