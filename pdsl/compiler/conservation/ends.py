"""The conditions on each side of the box, and for first-order laws the state that they set outside it.

The flux through a side is that between the state inside and an exterior one, which copies whatever the conditions leave
free. A condition then acts only on the waves that enter, as the entropy solution requires (Bardos, le Roux and Nédélec,
Comm. Partial Differential Equations 4, 1979). A flux that the conditions determine, such as that of mass through a
wall, is given exactly.

A row is one balance law with its own primitive variable. A case is a set of conditions that hold together on a part of
a side, or for a part of the time.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr, S

from pdsl.compiler.conservation.form import ConservationForm
from pdsl.compiler.conservation.initial import evaluated, sample_points
from pdsl.compiler.conservation.reduction import Restated
from pdsl.compiler.conservation.terms import derivative_terms, multiplied_out, solved_for, varies_along
from pdsl.compiler.conservation.waves import HyperbolicSystem
from pdsl.compiler.orders import Unsupported
from pdsl.language.symbols import Diff, partial, symbol


@dataclass(frozen=True)
class BoundaryCase:
    """Conditions that hold together wherever `holds` is 1."""

    holds: Expr
    conditions: tuple[Restated, ...]


@dataclass(frozen=True, eq=False)
class BoxSide:
    """The lower (-1) or upper (1) end of an axis that is not periodic."""

    axis: int
    side: int
    coordinate: str
    place: float
    cases: tuple[BoundaryCase, ...]

    @property
    def name(self) -> str:
        return f"{self.coordinate} = {self.place:g}"


@lru_cache(maxsize=8)
def box_sides(form: ConservationForm) -> tuple[BoxSide, ...]:
    """Each side of the box, with every combination of its conditions that occurs somewhere or at some time."""
    statement = form.statement
    sides = []
    for axis, name in enumerate(statement.space):
        for side, place in zip((-1, 1), statement.domain[name]) if name not in statement.periodic else ():
            own = [condition for condition in form.boundary if condition.relation.fixed.get(name) == place]
            wheres = [condition.relation.where for condition in own]
            patterns = np.ones((1, len(own)), bool)
            if any(where != 1 for where in wheres):
                points = sample_points(statement, statement.coordinates, {name: place})
                holding = evaluated(statement, wheres, {symbol(key): values for key, values in points.items()})
                patterns = np.unique(np.stack([part.ravel() > 0 for part in holding], axis=1), axis=0)
            cases = []
            for pattern in patterns:
                holds = sympy.Mul(
                    *(where if is_on else 1 - where for where, is_on in dict(zip(wheres, pattern)).items())
                )
                cases.append(BoundaryCase(holds, tuple(c for c, is_on in zip(own, pattern) if is_on)))
            sides.append(BoxSide(axis, side, name, place, tuple(cases)))
    return tuple(sides)


@dataclass(frozen=True)
class ExteriorState:
    """What one case's conditions say, in the primitives inside.

    `values` are those of the rows that they set, and `fluxes` those that they determine. The rows in `mirrored` are
    reflected about their values, as a velocity is at a wall.
    """

    values: Mapping[int, Expr]
    fluxes: Mapping[int, Expr]
    mirrored: tuple[int, ...]


def exterior_state(system: HyperbolicSystem, side: BoxSide, case: BoundaryCase) -> ExteriorState:
    """Solves each condition for one primitive variable. Raises Unsupported for a condition that gives none."""
    primitives = system.primitives
    fluxes = system.fluxes[side.axis]
    values: dict[Expr, Expr] = {}
    given: dict[int, Expr] = {}
    residuals = [(system.in_primitives(own.residual), own) for own in case.conditions if not _is_open(own, side)]
    for residual, condition in sorted(residuals, key=lambda pair: len(pair[0].free_symbols & set(primitives))):
        residual = multiplied_out(residual.xreplace(values))
        if not residual.has(*primitives):
            raise Unsupported(f"{condition.relation.origin.cite()} gives what the other conditions there already do")
        if found := _solved(system, side, residual):
            values = {name: value.xreplace(found) for name, value in values.items()} | found
        elif (flux := _given_flux(system, fluxes, residual)) is not None:
            given |= flux
        else:
            raise Unsupported(f"{condition.relation.origin.cite()} must be linear in a field, or give a flux")
    free = [w for w in primitives if w not in values]
    for row, flux in enumerate(fluxes):
        if (
            primitives[row] in free
            and flux.has(*values)
            and not (own := multiplied_out(flux.xreplace(values))).has(*free)
        ):
            given[row] = own
    rows = {row: values[w] for row, w in enumerate(primitives) if w in values}
    is_wall = bool(given) and (system.is_linear or all(value == 0 for value in rows.values()))
    return ExteriorState(rows, given, tuple(row for row in rows if is_wall and row != system.density))


def _is_open(condition: Restated, side: BoxSide) -> bool:
    """Whether a condition says that a normal derivative vanishes, which copying the state inside sees to."""
    if not condition.residual.has(Diff):
        return False
    terms, rest = derivative_terms(condition.residual) or ([], S.One)
    if rest != 0 or any(
        term.coordinate != side.coordinate or term.operand.has(Diff) or varies_along(term.operand, [side.coordinate])
        for term in terms
    ):
        raise Unsupported(
            f"{condition.relation.origin.cite()} holds a derivative. Without diffusion, that may only be a normal one "
            "which is zero"
        )
    return True


def _solved(system: HyperbolicSystem, side: BoxSide, residual: Expr) -> dict[Expr, Expr]:
    """The value of a primitive in which the residual is linear. A normal velocity comes first, and a density last."""
    normal = system.momenta[side.axis] if system.momenta else None
    for row in sorted(system.rows, key=lambda row: (row != normal, row == system.density, row != system.pressure)):
        if (value := solved_for(residual, system.primitives[row])) is not None:
            return {system.primitives[row]: value}
    return {}


def _given_flux(system: HyperbolicSystem, fluxes: tuple[Expr, ...], residual: Expr) -> dict[int, Expr] | None:
    """A row's flux, if the residual is a multiple of it plus data."""
    for row, flux in enumerate(fluxes):
        variable = next((w for w in system.primitives if flux.has(w) and residual.has(w)), None)
        if variable is not None:
            ratio = sympy.cancel(sympy.nsimplify(partial(flux, variable) / partial(residual, variable), rational=True))
            value = sympy.cancel(sympy.nsimplify(flux - ratio * residual, rational=True))
            if not sympy.Tuple(ratio, value).has(*system.primitives):
                return {row: value}
    return None
