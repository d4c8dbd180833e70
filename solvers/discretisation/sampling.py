"""Expressions of the fields at points inside the domain, for the checks that read the equations as they are written.

Those points are called sites. A `Point` is not a place: it holds a batch of states and their time derivatives, each as
(batch, unknowns), with their times and parameters. A jet variable is a field or one of its derivatives, taken as a
symbol. A march is an integration in time, or along the coordinate that plays its part.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import sympy
from scipy import sparse
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.plan import Plan
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms, symbol

Points = Mapping[str, Floats]  # flat arrays of one length, by coordinate

_SITES = 512  # enough to find a coefficient's range and mean, and few beside the unknowns of a mesh


class SiteSampler(Protocol):
    """Evaluates some expressions at fixed sites."""

    shape: tuple[int, ...]  # of the sites

    def values(self, point: Point) -> list[Any]:
        """For each expression, a number or an array that broadcasts to (batch, *shape)."""


class Observable(Protocol):
    """What `PointSampler` needs of a discretisation."""

    plan: Plan

    def observe(self, jet: JetVariable, points: Points) -> sparse.csr_array: ...


@dataclass(frozen=True)
class Sites:
    """Points inside the domain, each with the share of it that it stands for."""

    points: Points
    shares: Floats


@dataclass(frozen=True)
class SiteGroup:
    """Residuals that hold at the same sites."""

    residuals: tuple[Expr, ...]
    fields: tuple[str, ...]  # whose equations are among the residuals. The others are conditions.
    sampler: Callable[[tuple[Expr, ...]], SiteSampler]  # of any expressions at these sites


@lru_cache(maxsize=8)
def default_sites(plan: Plan) -> Sites:
    """The sites of a discretisation that has none of its own, with their fractions of the domain.

    They are the points of a quadrature rule that follows the domain's shape and the features of the data.
    """
    statement = plan.statement
    place = domain_of(statement).over(plan.grid)
    rule = place.quadrature(_SITES, feature_edges(statement))
    points = domain_of(statement).named(rule.points)
    return Sites({name: points[name] for name in plan.grid}, rule.weights / rule.weights.sum())


def kernel_inputs(statement: Statement, expression: Expr, terms: Sequence[Expr]) -> tuple[Expr, ...]:
    """What to sample for a kernel of the expression, where `terms` such as integrals are sampled whole.

    That is the coordinates and the jet variables that occur outside those terms, and then the terms themselves.
    """
    local = expression.xreplace({term: sympy.Dummy() for term in terms})
    coordinates = [symbol(name) for name in statement.domain if local.has(symbol(name))]
    return (*coordinates, *(jet.symbol for jet in jet_variables(local)), *terms)


class PointSampler:
    """A `SiteSampler` at scattered points, from the matrices that `observe` gives."""

    def __init__(self, system: Observable, expressions: Sequence[Expr], points: Points) -> None:
        """Compiles the expressions, and builds a matrix from a state to each jet variable in them at the `points`.
        With no points they are evaluated once. Raises Unsupported if they hold an integral of the solution.
        """
        whole = sympy.Tuple(*expressions)
        if nonlocal_terms(whole):
            raise Unsupported("it cannot follow an integral of the solution there")
        march = system.plan.march
        self._points = points
        self._along = [march.coordinate] if march else []
        self.shape: tuple[int, ...] = (max(map(len, points.values()), default=1),)
        self._jets = jet_variables(whole)
        self._matrices = [self._matrix(system, jet) for jet in self._jets]
        inputs = [symbol(name) for name in (*points, *self._along)] + [jet.symbol for jet in self._jets]
        self._kernel = Kernel(system.plan.statement, expressions, inputs)

    def _matrix(self, system: Observable, jet: JetVariable) -> sparse.csr_array:
        """Takes a state to the jet variable's derivative in space, at the points or at its own place.

        Its own place is a fixed argument, as in u(0, t).
        """
        places = {**self._points, **{name: np.full(self.shape, place) for name, place in jet.at}}
        in_space = tuple(name for name in jet.derivative if name not in self._along)
        return system.observe(JetVariable(jet.field, in_space), places)

    def values(self, point: Point) -> list[Any]:
        """For each expression, a number or an array that broadcasts to (batch, points)."""
        inputs = [*self._points.values(), *(_column(point.time) for _ in self._along)]
        for jet, matrix in zip(self._jets, self._matrices):
            order = sum(jet.order(name) for name in self._along)
            inputs.append((matrix @ point.states[order].T).T)
        parameters = point.parameters and {
            name: value if callable(value) else _column(value) for name, value in point.parameters.items()
        }
        return self._kernel(*inputs, parameters=parameters)


def _column(values: Any) -> Floats:
    """One value for each member of the batch, in a shape that broadcasts along the sites."""
    return np.reshape(values, (-1, 1))
