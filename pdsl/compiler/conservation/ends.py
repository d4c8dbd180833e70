"""The conditions on each side of the box, and for first-order laws the state that they set outside it.

The flux through a side is that between the state inside and an exterior one, which copies whatever the conditions leave
free. A condition then acts only on the waves that enter, as the entropy solution requires (Bardos, le Roux and Nédélec,
Comm. Partial Differential Equations 4, 1979). A flux that the conditions determine, such as that of mass through a
wall, is given exactly.

A condition on several variables could be solved for any of them. It must be for one that the entering waves carry, or
it would not act on them, or would overshoot (Kreiss, Comm. Pure Appl. Math. 23, 1970).

A row is one balance law with its own primitive variable. A case is a set of conditions that hold together on a part of
a side, or for a part of the time.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

import numpy as np
import scipy.linalg
import sympy
from sympy import Expr, S

from pdsl.compiler.conservation.form import ConservationForm
from pdsl.compiler.conservation.initial import evaluated, sample_points
from pdsl.compiler.conservation.reduction import Restated
from pdsl.compiler.conservation.terms import derivative_terms, solved_for, varies_along
from pdsl.compiler.conservation.waves import HyperbolicSystem
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.products import multiplied_out
from pdsl.fields.base import Floats
from pdsl.language.symbols import Diff, partial, symbol

_CONTRACTING = 0.75  # of the entering waves' error, which the exterior state may keep. A wall keeps half.
_AT_REST = 1e-6  # of the fastest speed: a slower wave is none
_MOST_STATES = 8  # of a side, at which the entering waves are found


@dataclass(frozen=True, eq=False)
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

    @property
    def end(self) -> int:
        """The index of its nodes along its axis: the first or the last."""
        return 0 if self.side < 0 else -1

    @property
    def conditions(self) -> list[Restated]:
        """Those of all the cases."""
        return list({id(own): own for case in self.cases for own in case.conditions}.values())

    @property
    def has_an_opening(self) -> bool:
        """For laws without diffusion, whether a condition sets a normal derivative to zero, which lets waves out."""
        return any(_is_open(condition, self) for condition in self.conditions)

    def initial_values(self, form: ConservationForm) -> dict[Expr, Floats]:
        """The coordinates and the unknowns, at points of the side at the start."""
        statement = form.statement
        return form.initial.known(sample_points(statement, statement.space, {self.coordinate: self.place}))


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


@lru_cache(maxsize=64)
def exterior_state(system: HyperbolicSystem, side: BoxSide, case: BoundaryCase) -> ExteriorState:
    """Solves each condition for one primitive variable. Raises Unsupported for a condition that gives none.

    A normal velocity is tried first, and a density last. If that would not set the entering waves, others are.
    """
    normal = system.momenta[side.axis] if system.momenta else None
    order = sorted(system.rows, key=lambda row: (row != normal, row == system.density, row != system.pressure))
    usual = _solved_in_order(system, side, case, order)
    held = sympy.Tuple(*(system.in_primitives(own.residual) for own in case.conditions if not _is_open(own, side)))
    choices = [row for row in order if held.has(system.primitives[row])]
    if len(choices) <= len(usual.values) or not usual.values or _kept_error(system, side, usual) <= _CONTRACTING:
        return usual
    states = [usual]
    for first in combinations(choices, len(usual.values)):
        with suppress(Unsupported):
            states.append(_solved_in_order(system, side, case, [*first, *order]))
    return min(states, key=lambda state: round(_kept_error(system, side, state), 3))


def _kept_error(system: HyperbolicSystem, side: BoxSide, exterior: ExteriorState) -> float:
    """The most that the exterior state keeps of an error in the waves that enter, in the initial state.

    That is the spectral radius of its derivative by the state inside, restricted to those waves. Unless it is below
    one, the cell beside the side never comes to meet the conditions.
    """
    form = system.form
    statement = form.tabulator.statement
    known = side.initial_values(form)
    contents = [law.density / capacity for law, capacity in zip(form.laws, system.capacities)]
    known |= dict(zip(system.contained, evaluated(statement, contents, known)))
    known |= dict(zip(system.primitives, evaluated(statement, system.recovered, known)))
    outside = [exterior.values.get(row, own) for row, own in enumerate(system.primitives)]
    entries = [entry for row in system.matrices[side.axis] for entry in row]
    entries += [partial(value, own) for value in outside for own in system.primitives]
    count = len(outside)
    pairs = np.stack(evaluated(statement, entries, known), axis=-1).reshape(-1, 2, count, count)
    kept = [0.0]
    for matrix, slopes in pairs[:: len(pairs) // _MOST_STATES + 1]:
        if not np.isfinite(matrix).all():  # it is dry there
            continue
        if not np.isfinite(slopes).all():
            return math.inf
        speeds, left, right = scipy.linalg.eig(matrix, left=True)
        enters = side.side * speeds.real < -_AT_REST * np.abs(speeds).max()
        left, right = left[:, enters].conj().T, right[:, enters]
        kept += np.abs(np.linalg.eigvals(np.linalg.pinv(left @ right) @ left @ slopes @ right)).tolist()
    return max(kept)


def _solved_in_order(
    system: HyperbolicSystem, side: BoxSide, case: BoundaryCase, order: Sequence[int]
) -> ExteriorState:
    """Solves each condition for the first of these rows in whose primitive variable it is linear."""
    primitives = system.primitives
    fluxes = system.fluxes[side.axis]
    values: dict[Expr, Expr] = {}
    given: dict[int, Expr] = {}
    residuals = [(system.in_primitives(own.residual), own) for own in case.conditions if not _is_open(own, side)]
    for residual, condition in sorted(residuals, key=lambda pair: len(pair[0].free_symbols & set(primitives))):
        residual = multiplied_out(residual.xreplace(values))
        if not residual.has(*primitives):
            raise Unsupported(f"{condition.relation.origin.cite()} gives what the other conditions there already do")
        if found := _solved(residual, [primitives[row] for row in order]):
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


def _solved(residual: Expr, variables: Sequence[Expr]) -> dict[Expr, Expr]:
    """The value of the first of the variables in which the residual is linear, if there is one."""
    for variable in variables:
        if (value := solved_for(residual, variable)) is not None:
            return {variable: value}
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
