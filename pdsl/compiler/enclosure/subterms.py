"""The parts of an expression whose shape and range need watching, and where each is in use.

`If(level, a, b)` is a where its level is positive, and b elsewhere. So a branch is in use only on its own side. To
watch a term is to test, by interval arithmetic, whether it has a pole or a peak between the nodes at which it is
sampled.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import sympy
from sympy import Expr

from pdsl.kernel.interval_forms import kink
from pdsl.language.symbols import Convolve, Diff, If, Integral, Series, SpaceIntegral

_LOW_DEGREE = 6  # a polynomial up to this degree is fixed by its values at the nodes of any cell or step
OPAQUE = (Integral, SpaceIntegral, Convolve, Diff, Series)
# For each function that has poles, what vanishes at them, as a function of its argument.
_POLES = {
    sympy.tan: sympy.cos,
    sympy.sec: sympy.cos,
    sympy.cot: sympy.sin,
    sympy.csc: sympy.sin,
    sympy.coth: sympy.Id,
    sympy.csch: sympy.Id,
    sympy.log: sympy.Id,
    sympy.atanh: lambda x: 1 - x**2,
}


@dataclass(frozen=True)
class Subterm:
    """An operation within an expression. `use` is an `If` of ones and zeros: one where its value is used."""

    term: Expr
    use: Expr


def is_opaque(node: Expr) -> bool:
    """Whether it is an integral, a convolution, an unexpanded derivative or a series: one input to an analysis."""
    return node.is_Function and isinstance(node, OPAQUE)


@lru_cache(maxsize=1024)
def subterms(expression: Expr, use: Expr = sympy.S.One) -> tuple[Subterm, ...]:
    """Every operation, outer ones first. Integrals and the like are given, but not entered."""
    return tuple(_subterms(expression, use))


def _subterms(expression: Expr, use: Expr) -> Iterator[Subterm]:
    if not expression.args or expression.is_number:
        return
    yield Subterm(expression, use)
    if not is_opaque(expression):
        for part, own in zip(expression.args, uses_of_parts(expression, use)):
            yield from _subterms(part, own)


def uses_of_parts(node: Expr, use: Expr) -> list[Expr]:
    """Where each argument is in use, given where the node is."""
    if isinstance(node, If):
        return [use, If(node.args[0], use, 0), If(node.args[0], 0, use)]
    return [use] * len(node.args)


def balanced_parts(residual: Expr) -> list[Expr]:
    """A residual's factors and branches, to be watched in its place.

    The whole residual is zero at every node, so any value between nodes would look like a hidden peak.
    """
    if residual.is_Mul:
        return [part for factor in residual.args for part in balanced_parts(factor)]
    if isinstance(residual, If):
        return [part for argument in residual.args for part in balanced_parts(argument)]
    return [residual]


def is_low_degree(node: Expr, varying: frozenset[Expr]) -> bool:
    """Whether it is a polynomial of low degree in what is `varying`, and so can hide nothing between nodes."""
    return _degree(node, varying) <= _LOW_DEGREE


@lru_cache(maxsize=4096)
def _degree(node: Expr, varying: frozenset[Expr]) -> float:
    """The node's degree as a polynomial in the `varying` terms. Infinite if it is none."""
    if node in varying:
        return 1
    degrees = [_degree(part, varying) for part in node.args]
    if not any(degrees):
        return 0
    if node.is_Add:
        return max(degrees)
    if node.is_Mul:
        return sum(degrees)
    if node.is_Pow and node.exp.is_Integer and node.exp > 0:
        return degrees[0] * int(node.exp)
    return float("inf")


def denominator(node: Expr) -> Expr | None:
    """What makes this operation infinite by vanishing, if anything may. A power's exponent may be of either sign."""
    if node.is_Pow and not node.exp.is_nonnegative:
        return node.base
    return _POLES[node.func](node.args[0]) if node.func in _POLES else None


def signed(expression: Expr) -> Expr:
    """An expression with the same zeros that is likelier to change sign at them: without abs and outer powers."""
    if isinstance(expression, If) and abs(kink(expression)) == 2:  # branches that differ by twice the level, as in abs
        return signed(expression.args[0])
    if expression.is_Pow and expression.exp.is_positive:
        return signed(expression.base)
    return expression
