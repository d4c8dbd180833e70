"""Windows of time that together cover a run, over each of which the audit of a mesh integrates the relations.

A window is a few consecutive intervals, between the ends of the answer's steps and of the data's pieces. Each interval
has its own Gauss rule. An input in which an expression is linear needs no such rule, since its mean gives the
expression's. So a linear problem costs one evaluation for each window, however many steps that has.

An input is a leaf of an expression: a coordinate, a field or one of its derivatives, or an integral.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from sympy import Expr

from pdsl.compiler.enclosure.subterms import is_low_degree
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.fields.base import Floats
from pdsl.language.statement import NEARNESS, TIME, Statement
from pdsl.language.symbols import If, jet_variables
from pdsl.numerics.polynomials import composite_gauss, subdivided

# In each interval. The residual of a step of Radau collocation is nearly a polynomial of degree 6 whose integral is
# zero, and so many points find that.
GAUSS_POINTS = 4
_LEAST_INTERVALS = 64  # where a term may switch or peak with the solution: a few hundred times in all
_AT_THE_END = 0.5  # of a window's weight goes to its last instant, since a defect that oscillates has no mean


@dataclass(frozen=True, eq=False)
class AuditWindow:
    """The `times` and `weights`, which sum to one, of a mean from `start` to the last time.

    It stands for this `share` of the whole run. A steady problem has one window, whose one time is NaN.
    """

    start: float
    times: Floats
    weights: Floats
    share: float = 1.0

    @staticmethod
    def at(time: float) -> "AuditWindow":
        return AuditWindow(time, np.array([time]), np.ones(1))

    @property
    def end(self) -> float:
        return float(self.times[-1])

    def mean(self, values: Floats) -> Floats:
        """The mean of (times, points), with zero for what is not finite. Values for points alone are their own mean."""
        return self.weights @ np.where(np.isfinite(values), values, 0.0) if np.ndim(values) == 2 else values

    def thinned(self, count: int) -> "AuditWindow":
        """The same window with at most so many of its times, each with the weights of those just before it."""
        last = np.unique(np.linspace(len(self.times) - 1, 0, count, endpoint=False).round().astype(int))
        return AuditWindow(self.start, self.times[last], np.diff(np.cumsum(self.weights)[last], prepend=0), self.share)


def time_windows(statement: Statement, steps: Floats, count: int) -> list[AuditWindow]:
    """At most `count` windows, with about as many intervals in each. `steps` are the ends of the answer's steps."""
    edges = np.union1d(steps, feature_edges(statement)[TIME])
    if not all(_is_polynomial(relation.residual) for relation in statement.relations):
        # A solver that has missed a term of the solution may have stepped over all the time in which it acts.
        edges = subdivided(edges, np.ceil(_LEAST_INTERVALS * np.diff(edges) / np.ptp(edges)))
    windows = []
    for chosen in np.array_split(np.arange(len(edges) - 1), min(count, len(edges) - 1)):
        own = edges[chosen[0] : chosen[-1] + 2]
        times, weights = composite_gauss(own, GAUSS_POINTS)
        # The last instant is moved just before its time, so that it belongs to the step that ends there.
        end = min(own[-1] - NEARNESS * (own[-1] - own[-2]), np.nextafter(own[-1], -np.inf))
        weights = np.append((1 - _AT_THE_END) * weights / weights.sum(), _AT_THE_END)
        windows.append(AuditWindow(own[0], np.append(times, end), weights, np.ptp(own) / np.ptp(edges)))
    return windows


def _is_polynomial(residual: Expr) -> bool:
    """Whether it is one of low degree in the fields and their derivatives, and so as smooth in time as they are."""
    return is_low_degree(residual, frozenset(jet.symbol for jet in jet_variables(residual)))


def nonlinear_inputs(expressions: Sequence[Expr], varying: Collection[Expr]) -> frozenset[Expr]:
    """Those of the inputs that vary in time whose means do not give the expressions' means."""

    @cache
    def held(node: Expr) -> frozenset[Expr]:
        return frozenset([node]) if node in varying else frozenset().union(*map(held, node.args))

    @cache
    def nonlinear(node: Expr) -> frozenset[Expr]:
        parts = [part for part in node.args if held(part)]
        if node in varying or not parts:
            return frozenset()
        is_linear = node.is_Add or (node.is_Mul and len(parts) == 1) or (node.func == If and not held(node.args[0]))
        return frozenset().union(*map(nonlinear, parts)) if is_linear else held(node)

    return frozenset().union(*map(nonlinear, expressions))
