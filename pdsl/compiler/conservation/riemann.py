"""Numerical fluxes between two states, and through the sides of the box.

A single law gets Godunov's flux. A system gets that of Harten, Lax and van Leer (SIAM Review 25, 1983), with the
contact wave of a gas restored (Toro, Spruce and Speares, Shock Waves 4, 1994). Each side's capacity weights its speed,
so that sound meets a change of material as the impedances say.

A state is a list of primitive variables, one for each row. A `CellSite` says where the data of the equations are taken.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sympy import Expr

from pdsl.compiler.conservation.ends import BoxSide, exterior_state
from pdsl.compiler.conservation.formulas import CELL, CellSite, Formulas
from pdsl.compiler.conservation.scalar_flux import FluxShape, flux_shape
from pdsl.compiler.conservation.waves import HyperbolicSystem
from pdsl.numerics.tracing import Number, maximum, minimum, root, scalar, where

State = Sequence[Number]

MIDTIME = scalar("midtime")  # of the step
DRY = scalar("dry")  # a density that counts as none
TINY = 1e-300  # keeps a quotient of zeros at zero
_SHARES = (0.25, 0.5, 0.75)  # of the way between two states, where a speed is tried if its extremes are not known


@dataclass(frozen=True)
class FaceFlux:
    """The flux of each row, and the speed of the fastest wave."""

    values: list[Number]
    speed: Number


class RiemannSolver:
    """The fluxes along one axis. `scalars` are the numbers that its loops must be given."""

    def __init__(self, system: HyperbolicSystem, formulas: Formulas, axis: int) -> None:
        self.system = system
        self.formulas = formulas
        self.axis = axis
        self.scalars: dict[str, float] = {}
        self.shape = flux_shape(system, axis) if len(system.rows) == 1 else FluxShape(None, None)

    def at(
        self, expressions: Sequence[Expr], state: State, site: CellSite = CELL, beside: CellSite | None = None
    ) -> list[Any]:
        """Expressions of the primitives in the middle of the step."""
        return self.formulas(expressions, dict(zip(self.system.primitives, state)), MIDTIME, site, beside)

    def wetted(self, state: State) -> State:
        """The state with a density that can be divided by."""
        return [maximum(w, DRY) if row == self.system.density else w for row, w in enumerate(state)]

    @cached_property
    def inflections(self) -> list[Number]:
        return self._given("inflection", self.shape.inflections or ())

    def _given(self, kind: str, values: Sequence[float]) -> list[Number]:
        """The values as scalars, so that the same code serves when a parameter moves them."""
        named = {f"{kind} {self.axis} {index}": value for index, value in enumerate(values)}
        self.scalars |= named
        return list(map(scalar, named))

    def flux(self, left: State, right: State, sites: tuple[CellSite, CellSite]) -> FaceFlux:
        """The flux between two states, whose data are at those sites."""
        if len(left) == 1:
            return self._of_one_law(left[0], right[0], sites)
        return self._of_a_system(left, right, sites)

    def _of_one_law(self, left: Number, right: Number, sites: tuple[CellSite, CellSite]) -> FaceFlux:
        system = self.system
        lower, upper = minimum(left, right), maximum(left, right)

        def between(expression: Expr, places: Sequence[Number]) -> list[Number]:
            states = [left, right, *(minimum(maximum(place, lower), upper) for place in places)]
            return [self.at([expression], [state], *sites)[0] for state in states]

        tried = self.inflections if self.shape.inflections is not None else [left + s * (right - left) for s in _SHARES]
        # The speeds of the cells themselves bound the step, and stay finite where a capacity vanishes on an axis.
        cells = [CellSite(self.axis, site.shift) for site in sites]
        states = [left, right, *(minimum(maximum(place, lower), upper) for place in tried)]
        speeds = [self.at(system.matrices[self.axis][0], [state], cell)[0] for state in states for cell in cells]
        speed = maximum(*map(abs, speeds))
        if self.shape.extremes is not None:
            fluxes = between(system.fluxes[self.axis][0], self._given("extreme", self.shape.extremes))
            return FaceFlux([where(left < right, minimum(*fluxes), maximum(*fluxes))], speed)
        fluxes = between(system.fluxes[self.axis][0], ())
        densities = between(system.capacities[0] * system.contents[0], ())
        return FaceFlux([_hll(fluxes, densities, -minimum(*speeds, 0.0), maximum(*speeds, 0.0))], speed)

    def _of_a_system(self, left: State, right: State, sites: tuple[CellSite, CellSite]) -> FaceFlux:
        system = self.system
        states = (left, right)
        fluxes = [self.at(system.fluxes[self.axis], state, site) for state, site in zip(states, sites)]
        contents = [self.at(system.contents, state, site) for state, site in zip(states, sites)]
        capacities = [self.at(system.capacities, state, site) for state, site in zip(states, sites)]
        waves = [self._speeds(state, CellSite(self.axis, site.shift)) for state, site in zip(states, sites)]
        values: list[Number] = []
        fastest: list[Number] = []
        for row in system.rows:
            reach = system.reach[self.axis][row] | (system.density is not None)
            own = [[pair for first, pair in side.items() if reach[first]] for side in waves]
            # A linear wave travels at the speed of the material that it is in.
            backward, forward = own if system.is_linear else (own[0] + own[1],) * 2
            back = -minimum(*(least for least, _ in backward), 0.0)
            forth = maximum(*(most for _, most in forward), 0.0)
            fastest += [back, forth]
            sides = [part[row] for part in fluxes], [part[row] for part in contents]
            is_still = system.fluxes[self.axis][row] == 0
            values.append(0.0 if is_still else _hll(*sides, back * capacities[0][row], forth * capacities[1][row]))
        if system.pressure is not None and system.has_contact(self.axis):
            values = self._with_contact(states, fluxes, contents, capacities, (-fastest[0], fastest[1]))
        for row in system.rows:
            if system.density is not None and system.is_carried(self.axis, row):
                mass_flux = values[system.density]
                values[row] = mass_flux * where(mass_flux > 0.0, left[row], right[row])
        return FaceFlux(values, maximum(*fastest))

    def _with_contact(
        self, states: Sequence[State], fluxes: Any, contents: Any, capacities: Any, speeds: tuple[Number, Number]
    ) -> list[Number]:
        """The HLLC flux of a gas. Each argument has an entry for the left side and one for the right."""
        system = self.system
        density, normal, energy = system.density, system.momenta[self.axis], system.pressure
        assert density is not None and normal is not None and energy is not None
        velocities, pressures = ([state[row] for state in states] for row in (normal, energy))
        swept = [state[density] * (speed - state[normal]) for state, speed in zip(states, speeds)]
        pushed = pressures[1] - pressures[0] + swept[0] * velocities[0] - swept[1] * velocities[1]
        contact = minimum(maximum(pushed / (swept[0] - swept[1] - TINY), speeds[0]), speeds[1])
        is_left = contact >= 0.0

        def upwind(pair: Sequence[Number]) -> Number:
            return where(is_left, *pair)

        speed, velocity, pressure = upwind(speeds), upwind(velocities), upwind(pressures)
        between = pressure + upwind(swept) * (contact - velocity)
        share = speed / (speed - contact + where(is_left, -TINY, TINY))
        values = []
        for row in system.rows:
            work = {normal: between - pressure, energy: between * contact - pressure * velocity}.get(row, 0.0)
            change = upwind([own[row] for own in contents]) * (contact - velocity) + work
            values.append(
                upwind([own[row] for own in fluxes]) + upwind([own[row] for own in capacities]) * share * change
            )
        return values

    def _speeds(self, state: State, site: CellSite) -> dict[int, tuple[Number, Number]]:
        """The least and greatest speed of each family of waves, by its first row."""
        found = {}
        for family in self.system.families[self.axis]:
            centre, spread = self.at([family.centre, family.spread], self.wetted(state), site)
            reach = root(spread)
            found[family.rows[0]] = (centre - reach, centre + reach)
        return found

    def exterior(self, side: BoxSide, inside: State, site: CellSite, time: Number, mirrored: bool) -> State:
        """The state that a side's conditions set: on the side itself, or if `mirrored` beyond it."""
        state = list(inside)
        values = dict(zip(self.system.primitives, self.wetted(inside)))
        for case in side.cases:
            given = exterior_state(self.system, side, case)
            holds, *found = self.formulas([case.holds, *given.values.values()], values, time, site)
            for row, value in zip(given.values, found):
                is_mirrored = mirrored and row in given.mirrored
                state[row] = where(holds > 0.5, 2.0 * value - inside[row] if is_mirrored else value, state[row])
        return state

    def through(self, side: BoxSide, inside: State, site: CellSite) -> FaceFlux:
        """The flux through a side of the box."""
        outside = self.exterior(side, inside, site, MIDTIME, mirrored=True)
        flux = self.flux(*((inside, outside) if side.side > 0 else (outside, inside)), (site, site))
        for case in side.cases:
            given = exterior_state(self.system, side, case).fluxes
            holds, *found = self.at([case.holds, *given.values()], self.wetted(inside), site)
            for row, value in zip(given, found):
                flux.values[row] = where(holds > 0.5, value, flux.values[row])
        return flux


def _hll(fluxes: Sequence[Number], contents: Sequence[Number], back: Number, forth: Number) -> Number:
    """The HLL flux from those of the two sides, their contents, and the speeds of the fastest waves either way."""
    (left, right), (before, after) = fluxes, contents
    return left + back * (right - left - forth * (after - before)) / (back + forth + TINY)
