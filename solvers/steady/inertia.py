"""The rates of change that a steady problem leaves out.

With an inertia M, the problem F(u) = 0 is the rest state of M u' = -F(u). That flow defines stability, and is followed
in pseudo-time.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from pdsl.compiler.grid.jacobian import Jacobian, Term
from pdsl.compiler.grid.system import System
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable
from pdsl.numerics.newton import Map

_BULK = 0.95  # of the domain, over which a coefficient is averaged


class Inertia(ABC):
    """Its unit of time is that in which a disturbance crosses the domain."""

    @abstractmethod
    def jacobian(self, system: System, state: Floats, speed: float) -> Jacobian:
        """J + speed * M."""

    @abstractmethod
    def product(self, system: System, state: Floats) -> Map:
        """Multiplies by M."""


@dataclass(frozen=True)
class Capacity(Inertia):
    """Each field's own rate, times a factor, in its equation: the flow is one of diffusion and reaction."""

    factors: Floats

    def jacobian(self, system: System, state: Floats, speed: float) -> Jacobian:
        return Jacobian(system, Point([state]), speed * self.factors if speed else None)

    def product(self, system: System, state: Floats) -> Map:
        return lambda change: system.weighted(self.factors, change)


class Stiffness(Inertia):
    """The rates of the highest derivatives, for equations of odd order, which do not diffuse.

    A mode then grows exactly if the linearised problem is singular at some weaker strength of its other terms. For a
    column or any other problem with an energy, that is Jacobi's test of conjugate points.
    """

    def jacobian(self, system: System, state: Floats, speed: float) -> Jacobian:
        return _Reweighted(system, state, leading=1 + speed, others=1.0)

    def product(self, system: System, state: Floats) -> Map:
        principal = _Reweighted(system, state, leading=1.0, others=0.0)
        return lambda change: principal.apply(change, np.zeros(1))


class _Reweighted(Jacobian):
    """With one factor on the equations' highest derivatives, and another on all other terms."""

    def __init__(self, system: System, state: Floats, leading: float, others: float) -> None:
        super().__init__(system, Point([state]))
        for index, (block, groups) in enumerate(system.blocks):
            coefficients = {}
            for (row, column), value in self._parts[index].coefficients.items():
                is_leading = column < len(block.gathers) and _is_highest(system, groups[row], block.gathers[column].jet)
                coefficients[row, column] = value * (leading if is_leading else others)
            self._parts[index] = replace(self._parts[index], coefficients=coefficients)


def _is_highest(system: System, group: int, jet: JetVariable) -> bool:
    """Beside equations of higher order, one of the first only defines an integral, such as a stream function."""
    orders = {name: max(field.orders.values(), default=0) for name, field in system.plan.fields.items()}
    least = 2 if max(orders.values()) > 1 else 1
    is_equation = system.layout.groups[group].axis is None
    return is_equation and not jet.at and len(jet.derivative) == orders[jet.field] >= least


def physical_inertia(jacobian: Jacobian) -> Inertia | None:
    """None where the equations do not say what stability means, as when the coordinate is time."""
    system = jacobian.system
    plan = system.plan
    orders = {name: max(field.orders.values(), default=0) for name, field in plan.fields.items()}
    if any(field.orders.get(TIME) for field in plan.fields.values()):
        return None
    if diffusing := [name for name, order in orders.items() if order and order % 2 == 0]:
        if not _is_elliptic(jacobian, diffusing):
            return None
        return Capacity(natural_rates(jacobian) * np.isin(list(system.columns), diffusing))
    axes = {name for field in plan.fields.values() for name, order in field.orders.items() if order}
    return Stiffness() if len(axes) == 1 and sum(orders.values()) > 1 else None


def _is_elliptic(jacobian: Jacobian, fields: list[str]) -> bool:
    """Whether these fields diffuse, with one choice of sign for each equation, along every axis and at every site."""
    system = jacobian.system
    rates = dict(zip(system.columns, natural_rates(jacobian)))
    for axis in system.plan.grid:
        diffusion = np.zeros((len(fields), len(fields)))
        for name, term in equation_terms(jacobian):
            jet = term.gather.jet
            if name not in fields or jet.field not in fields:
                continue
            order = system.plan.fields[jet.field].orders.get(axis, 0)
            if order > 1 and jet == JetVariable(jet.field, (axis,) * order):
                strength = (-1) ** (order // 2) * term.coefficient / rates[name]
                if jet.field == name and not (strength >= 0).all():
                    return False
                diffusion[fields.index(name), fields.index(jet.field)] = strength.mean()
        if not np.isfinite(diffusion).all() or (np.linalg.eigvals(diffusion).real < 0).any():
            return False
    return True


def equation_terms(jacobian: Jacobian) -> Iterator[tuple[str, Term]]:
    """The terms of the equations, without those of conditions, each with its equation's field."""
    for term in jacobian.terms:
        group = jacobian.system.layout.groups[term.group]
        if group.axis is None:
            yield group.field, term


def natural_rates(jacobian: Jacobian) -> Floats:
    """For each field, its equation's leading coefficient over the domain's lengths, signed so that it diffuses."""
    system = jacobian.system
    rates: dict[str, tuple[int, float]] = {}
    for name, term in equation_terms(jacobian):
        jet = term.gather.jet
        if jet.field == name:
            order = len(jet.derivative)
            rate = (-1) ** (order // 2) * _typical(system, term.coefficient) / extent(system, jet)
            rates[name] = max(rates.get(name, (0, 0.0)), (order, rate), key=lambda pair: (pair[0], abs(pair[1])))
    return np.array([rates.get(name, (0, 0.0))[1] for name in system.columns])


def _typical(system: System, coefficient: Floats) -> float:
    """The mean, without the small part of the domain where it is largest, as 1/r^2 is on ever finer grids."""
    weights = np.ones(np.shape(coefficient))
    for axis, name in enumerate(system.plan.grid, 1) if weights.ndim > len(system.plan.grid) else ():
        if len(shares := system.mesh.axis(name, 0).shares) == weights.shape[axis]:
            weights *= shares.reshape(-1, *[1] * (weights.ndim - 1 - axis))
    order = np.argsort(np.abs(coefficient), axis=None)
    values, weights = np.ravel(coefficient)[order], weights.ravel()[order]
    kept = (np.cumsum(weights) - weights < _BULK * weights.sum()) & np.isfinite(values)
    return float(np.sum(values[kept] * weights[kept]) / weights[kept].sum() or np.nanmean(coefficient))


def extent(system: System, jet: JetVariable) -> float:
    """What the domain's lengths divide a field by, in this derivative."""
    return prod(system.plan.statement.length(name) for name in jet.derivative)


def lopsided(system: System) -> Floats:
    """A positive state with no symmetry, so that it has a part in every mode."""
    parts = []
    for axes in system.axes.values():
        slopes = [np.exp((axis.points - axis.edges[0]) / np.ptp(axis.edges)) for axis in axes]
        parts.append(np.ravel(prod(np.ix_(*slopes), start=np.ones(()))))
    return np.concatenate(parts)[None]
