"""The rates of change that a steady problem leaves out.

With an inertia M, the problem F(u) = 0 is the rest state of M u' = -F(u). That flow defines stability, and is followed
in pseudo-time (Kelley and Keyes, SIAM J. Numer. Anal. 35, 1998).

J is the Jacobian of F, `speed` is the reciprocal of a step in pseudo-time, and a state is (1, unknowns). A term of the
Jacobian is a coefficient times a jet variable, which is a field or one of its derivatives. Coefficients are sampled at
sites, which are points inside the domain.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable
from pdsl.numerics.newton import Map, NewtonFailure
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.linearisation import Coefficient, Linearisation
from pdsl.solvers.discretisation.sampling import Points

_BULK = 0.95  # of the domain, over which a coefficient is averaged


class Inertia(ABC):
    """The matrix M of the flow M u' = -F(u). Its unit of time is that in which a disturbance crosses the domain."""

    @abstractmethod
    def jacobian(self, system: Discretisation, state: Floats, speed: float) -> Linearisation:
        """J + speed * M."""

    @abstractmethod
    def product(self, system: Discretisation, state: Floats) -> Map:
        """Multiplies by M."""


@dataclass(frozen=True)
class Capacity(Inertia):
    """The inertia that gives each equation its own field's rate times a factor, as in diffusion and reaction."""

    factors: Floats

    def jacobian(self, system: Discretisation, state: Floats, speed: float) -> Linearisation:
        jacobian = system.linearise(Point([state]))
        return jacobian.with_inertia(speed * self.factors) if speed else jacobian

    def product(self, system: Discretisation, state: Floats) -> Map:
        return lambda change: system.weighted(self.factors, change)


class Stiffness(Inertia):
    """The rates of the highest derivatives, for equations of odd order, which do not diffuse.

    A mode then grows exactly if the linearised problem is singular at some weaker strength of its other terms. For a
    column or any other problem with an energy, that is Jacobi's test of conjugate points.
    """

    def jacobian(self, system: Discretisation, state: Floats, speed: float) -> Linearisation:
        return _reweighted(system, state, leading=1 + speed, others=1.0)

    def product(self, system: Discretisation, state: Floats) -> Map:
        principal = _reweighted(system, state, leading=1.0, others=0.0)
        return lambda change: principal.apply(change, np.zeros(1))


def _reweighted(system: Discretisation, state: Floats, leading: float, others: float) -> Linearisation:
    """The Jacobian with one factor on the equations' highest derivatives, and another on all other terms."""
    found = system.linearise(Point([state])).reweighted(leading, others)
    if found is None:
        raise NewtonFailure("its discretisation cannot scale the highest derivatives alone")
    return found


def physical_inertia(jacobian: Linearisation) -> Inertia | None:
    """The inertia that the equations imply. None where they do not say what stability means, as along time."""
    system = jacobian.system
    plan = system.plan
    orders = {name: field.order for name, field in plan.fields.items()}
    if any(field.orders.get(TIME) for field in plan.fields.values()):
        return None
    if diffusing := [name for name, order in orders.items() if order and order % 2 == 0]:
        if not _is_elliptic(jacobian, diffusing):
            return None
        return Capacity(natural_rates(jacobian) * np.isin(list(system.columns), diffusing))
    axes = {name for field in plan.fields.values() for name, order in field.orders.items() if order}
    is_a_line = len(axes) == 1 and sum(orders.values()) > 1
    return Stiffness() if is_a_line and jacobian.reweighted(1.0, 1.0) else None


def _is_elliptic(jacobian: Linearisation, fields: list[str]) -> bool:
    """Whether these fields diffuse, with one choice of sign for each equation, along every axis and at every site."""
    system = jacobian.system
    rates = dict(zip(system.columns, natural_rates(jacobian)))
    for axis in system.plan.grid:
        diffusion = np.zeros((len(fields), len(fields)))
        for name, term in equation_terms(jacobian):
            jet = term.jet
            if name not in fields or jet.field not in fields:
                continue
            order = system.plan.fields[jet.field].orders.get(axis, 0)
            if order > 1 and jet == JetVariable(jet.field, (axis,) * order):
                strength = (-1) ** (order // 2) * term.values / rates[name]
                if jet.field == name and not (strength >= 0).all():
                    return False
                diffusion[fields.index(name), fields.index(jet.field)] = strength.mean()
        if not np.isfinite(diffusion).all() or (np.linalg.eigvals(diffusion).real < 0).any():
            return False
    return True


def equation_terms(jacobian: Linearisation) -> Iterator[tuple[str, Coefficient]]:
    """The terms of the equations, without those of conditions, each with its equation's field."""
    return ((term.field, term) for term in jacobian.coefficients if term.condition is None)


def natural_rates(jacobian: Linearisation) -> Floats:
    """For each field, its equation's leading coefficient over the domain's lengths, signed so that it diffuses.

    It is the rate at which the highest derivative alone would smooth a disturbance as wide as the domain. As a
    `Capacity`, it makes that rate the unit.
    """
    system = jacobian.system
    rates: dict[str, tuple[int, float]] = {}
    for name, term in equation_terms(jacobian):
        jet = term.jet
        if jet.field == name:
            order = len(jet.derivative)
            rate = (-1) ** (order // 2) * _typical(jacobian, term.values) / extent(system, jet)
            rates[name] = max(rates.get(name, (0, 0.0)), (order, rate), key=lambda pair: (pair[0], abs(pair[1])))
    return np.array([rates.get(name, (0, 0.0))[1] for name in system.columns])


def _typical(jacobian: Linearisation, coefficient: Floats) -> float:
    """A coefficient's mean, without the small part of the domain where it is largest, as 1/r^2 is near r = 0."""
    weights = jacobian.site_shares(coefficient.shape)
    order = np.argsort(np.abs(coefficient), axis=None)
    values = np.ravel(coefficient)[order]
    weights = weights.ravel()[order]
    kept = (np.cumsum(weights) - weights < _BULK * weights.sum()) & np.isfinite(values)
    return float(np.sum(values[kept] * weights[kept]) / weights[kept].sum() or np.nanmean(coefficient))


def extent(system: Discretisation, jet: JetVariable) -> float:
    """The product of the domain's lengths along this derivative's coordinates, by which it scales a field."""
    return prod(system.plan.statement.length(name) for name in jet.derivative)


def asymmetric_state(system: Discretisation) -> Floats:
    """A positive state with no symmetry, so that it has a part in every mode."""
    statement = system.plan.statement

    def rising(points: Points) -> Any:
        return np.exp(sum((x - statement.domain[name][0]) / statement.length(name) for name, x in points.items()))

    return system.state_of(dict.fromkeys(system.columns, rising))
