"""The loops of the explicit scheme: MUSCL-Hancock, along one axis at a time.

Primitive variables get limited slopes, are advanced half a step, and meet in a Riemann solver (B. van Leer, SIAM J.
Sci. Stat. Comput. 5, 1984; Toro, Riemann Solvers and Numerical Methods for Fluid Dynamics, Springer, 2009, section
14.4). Over a bed they are reconstructed hydrostatically, which keeps still water still and depths positive (Audusse,
Bouchut, Bristeau, Klein and Perthame, SIAM J. Sci. Comput. 25, 2004).

A row is one balance law with its own primitive variable. The arrays of row k are `total k`, the cell means of its
density, which `next k` follows; `primitive k`; `lower k` and `upper k`, the primitive on a cell's faces; and `flux d
k`, through its lower face along axis d. A cell has slopes only where `sloped d` is positive.
"""

from collections.abc import Sequence
from functools import lru_cache

from pdsl.compiler.conservation.ends import BoxSide, box_sides
from pdsl.compiler.conservation.form import ConservationForm
from pdsl.compiler.conservation.formulas import CellSite, Formulas
from pdsl.compiler.conservation.riemann import DRY, RiemannSolver, State
from pdsl.compiler.conservation.scalar_flux import stays_in_range
from pdsl.compiler.conservation.storing import recording_loops
from pdsl.compiler.conservation.waves import hyperbolic_system
from pdsl.language.symbols import partial
from pdsl.numerics.loops import Loop, LoopProgram
from pdsl.numerics.tracing import Number, every, is_zero, load, maximum, minimum, root, scalar, where

STEP = scalar("step")
TIME = scalar("time")  # of the state that a loop finds
_UNDERFLOW = 1e-200  # smaller numbers become zero, before they turn subnormal and slow
_ROUNDING = 1e-9  # of the square of the fastest speed, by which the square of another may be negative


class MusclScheme:
    """The loops for one problem, in `program`. `scalars` are further numbers that they must be given."""

    def __init__(self, form: ConservationForm) -> None:
        self.form = form
        self.system = system = hyperbolic_system(form)
        self.formulas = Formulas(form)
        self.sides = box_sides(form)
        self.is_bounded = stays_in_range(system)
        self.solvers = [RiemannSolver(system, self.formulas, axis) for axis in range(len(form.statement.space))]
        self.fields = [system.in_primitives(value) for value in form.fields.values()]
        loops = {"recover": self._recovery(), "report": self._report()}
        for axis, name in enumerate(form.statement.space):
            loops |= {f"predict {axis}": self._predictor(axis), f"faces {axis}": self._faces(axis)}
            loops |= {f"update {axis}": self._update(axis), f"count {axis}": self._counting(axis)}
            if name in form.statement.periodic:
                loops |= self._wrapping(axis)
        for side in self.sides:
            loops |= {
                f"side {side.axis} {side.side}": self._side(side),
                f"trace {side.axis} {side.side}": self._trace(side),
            }
        self.program = LoopProgram(loops | recording_loops(len(form.fields)))
        for row in system.rows:  # for the state at the start of a step, which no loop reads
            self.program.arrays.setdefault(f"kept {row}", len(self.program.arrays))
        self.scalars = {name: value for solver in self.solvers for name, value in solver.scalars.items()}

    def _state(self, array: str, axis: int = 0, shift: int = 0) -> list[Number]:
        return [load(f"{array} {row}", axis, shift) for row in self.system.rows]

    def _has_bed(self, axis: int) -> bool:
        return self.system.bed is not None and axis in self.system.bed.forces

    def _slope(self, axis: int, before: Number, here: Number, after: Number) -> Number:
        """The limited change across a cell, from its value and its neighbours'."""
        system, solver = self.system, self.solvers[axis]
        behind, ahead = here - before, after - here
        if len(system.rows) == 1 and system.is_linear:
            # Third order, within the widest bounds that keep the variation from growing (Arora and Roe, J. Comput.
            # Phys. 132, 1997).
            (speed,) = solver.at(system.matrices[axis][0], [here])
            courant = minimum(abs(speed) * STEP * load(f"inverse width {axis}"), 1.0)
            upwind, downwind = where(speed > 0.0, behind, ahead), where(speed > 0.0, ahead, behind)
            third = ((2.0 - courant) * downwind + (1.0 + courant) * upwind) * (1 / 3)
            widest = 2.0 / maximum(courant, 0.25), 2.0 / maximum(1.0 - courant, 0.25)
            if not system.has_uniform_speed(axis):
                widest = 2.0, 2.0
            slope = _minmod(third, widest[0] * upwind, widest[1] * downwind)
        elif system.density is not None or system.is_linear or solver.shape.inflections == ():
            slope = _minmod(0.5 * (behind + ahead), 2.0 * behind, 2.0 * ahead)
        else:
            slope = _minmod(behind, ahead)
        # Across an inflection, a compressive slope can make a shock that breaks the entropy condition (Kurganov,
        # Petrova and Popov, SIAM J. Sci. Comput. 29, 2007).
        is_clear = every((before - place) * (after - place) >= 0.0 for place in solver.inflections)
        return where((load(f"sloped {axis}") > 0.0) & is_clear, slope, 0.0)

    def _predictor(self, axis: int) -> Loop:
        """The primitives on each cell's faces, and its sources, in the middle of the step."""
        system, solver = self.system, self.solvers[axis]
        before, here, after = (self._state("primitive", axis, shift) for shift in (-1, 0, 1))
        slopes = [self._slope(axis, *values) for values in zip(before, here, after)]
        rise: Number = 0.0
        if system.bed and system.density is not None and self._has_bed(axis):
            beds = [self.formulas.array(system.bed.height, CellSite(axis, shift)) for shift in (-1, 0, 1)]
            levels = [state[system.density] + bed for state, bed in zip((before, here, after), beds)]
            rise = self._slope(axis, *levels) - slopes[system.density]
        changes = self._half_step(axis, here, slopes, rise)
        is_sound = True
        if system.density is not None:
            positive = [row for row in (system.density, system.pressure) if row is not None]
            is_sound = every(here[row] + changes[row] >= 0.5 * abs(slopes[row]) for row in positive)
            is_sound &= changes[system.density] <= here[system.density]
        middle = [w + where(is_sound, change, 0.0) for w, change in zip(here, changes)]
        stores: dict[str, Number] = {}
        for row in system.rows:
            reach = where(is_sound, 0.5 * slopes[row], 0.0)
            stores |= {f"lower {row}": middle[row] - reach, f"upper {row}": middle[row] + reach}
        if self._has_bed(axis):
            stores["rise"] = rise = where(is_sound, rise, 0.0)
        sources = self._sources(axis, middle, rise)
        for row, source in enumerate(sources):
            if not is_zero(damping := self._damping(axis, row, middle)):
                # Friction is implicit, by a correction of second order that makes the step L-stable.
                contents = [
                    solver.at([system.capacities[row] * system.contents[row]], own)[0] for own in (middle, here)
                ]
                source = source - damping * (2.0 + damping) / (1.0 + damping) * (contents[0] - contents[1]) / STEP
                stores[f"damping {row}"] = damping
            if not is_zero(source):
                stores[f"source {row}"] = source
        return Loop(stores, where(load("inside") > 0.0, self._stiffness(axis, here), 0.0))

    def _half_step(self, axis: int, state: State, slopes: Sequence[Number], rise: Number) -> list[Number]:
        """The change of each primitive over half a step, by the quasilinear form."""
        system, solver = self.system, self.solvers[axis]
        wet = solver.wetted(state)
        inverse_width = load(f"inverse width {axis}")
        forcing = self._sources(axis, state, rise)
        for row, flux in enumerate(system.fluxes[axis]):
            if flux.has(self.formulas.coordinates[axis]):
                lower, upper = (solver.at([flux], state, CellSite(axis, 0, side))[0] for side in (-1, 1))
                forcing[row] += (upper - lower) * inverse_width
        forcing = [force / capacity for force, capacity in zip(forcing, solver.at(system.capacities, state))]
        changes = []
        for row in system.rows:
            transport = _dot(solver.at(system.matrices[axis][row], wet), slopes) * inverse_width
            rate = transport + _dot(solver.at(system.inverse_mass[row], wet), forcing)
            changes.append(-0.5 * STEP * rate / (1.0 + 0.5 * self._damping(axis, row, state)))
        return changes

    def _sources(self, axis: int, state: State, rise: Number) -> list[Number]:
        """Each row's source along an axis, with that of a bed which rises so much across the cell."""
        system, solver = self.system, self.solvers[axis]
        sources = solver.at(system.sources[axis], solver.wetted(state))
        if system.bed and (row := system.momenta[axis]) is not None and self._has_bed(axis):
            sources[row] += solver.at([system.bed.forces[axis]], state)[0] * rise * load(f"inverse width {axis}")
        return sources

    def _source_slope(self, axis: int, row: int, column: int, state: State) -> Number:
        """The derivative of a row's source by another row's content, over its own capacity."""
        system, solver = self.system, self.solvers[axis]
        slopes = (partial(system.sources[axis][row], w) for w in system.primitives)
        slope = sum(own * inverse[column] for own, inverse in zip(slopes, system.inverse_mass)) / system.capacities[row]
        return solver.at([slope], solver.wetted(state))[0]

    def _damping(self, axis: int, row: int, state: State) -> Number:
        """The step times the rate at which friction slows a momentum, which has no bound in shallow water."""
        return STEP * maximum(self._source_slope(axis, row, row, state), 0.0) if row in self.system.momenta else 0.0

    def _stiffness(self, axis: int, state: State) -> Number:
        """About the fastest rate at which the explicit sources act."""
        system = self.system
        rows = [row for row in system.rows if system.sources[axis][row].has(*system.primitives)]
        slopes = {(i, j): self._source_slope(axis, i, j, state) for i in rows for j in rows}
        rates = [abs(slopes[row, row]) for row in rows if row not in system.momenta]
        return sum(rates) + sum(root(abs(slopes[i, j] * slopes[j, i])) for i in rows for j in rows if i < j)

    def _faces(self, axis: int) -> Loop:
        """The fluxes between cells. It returns the largest speed over a cell's width."""
        system, solver = self.system, self.solvers[axis]
        states = [self._state("upper", axis, -1), self._state("lower")]
        sites = (CellSite(axis, -1, 1), CellSite(axis, 0, -1))
        stores: dict[str, Number] = {}
        if not (system.bed and system.density is not None and self._has_bed(axis)):
            flux = solver.flux(states[0], states[1], sites)
        else:
            density, row = system.density, system.momenta[axis]
            assert row is not None
            beds = [
                self.formulas.array(system.bed.height, CellSite(axis, site.shift))
                + 0.5 * site.side * load("rise", axis, site.shift)
                for site in sites
            ]
            lowered = [list(state) for state in states]
            for state, bed in zip(lowered, beds):
                state[density] = maximum(state[density] - (maximum(*beds) - bed), 0.0)
            flux = solver.flux(lowered[0], lowered[1], sites)
            # The step in the bed bears the pressure that the lowered depth lacks, on each side its own.
            pressure = [system.at_rest(system.fluxes[axis][row])]
            borne = [
                solver.at(pressure, a, at)[0] - solver.at(pressure, b, at)[0]
                for a, b, at in zip(states, lowered, sites)
            ]
            stores[f"flux below {axis}"] = flux.values[row] + borne[0]
            flux.values[row] += borne[1]
        stores |= {f"flux {axis} {row}": flux.values[row] for row in self.moving_rows(axis)}
        fineness = load(f"fineness {axis}")
        return Loop(stores, where(fineness > 0.0, _or_infinite(flux.speed * fineness), 0.0))

    def moving_rows(self, axis: int) -> list[int]:
        """The rows that have a flux along an axis."""
        return [row for row, flux in enumerate(self.system.fluxes[axis]) if flux != 0]

    def _side(self, side: BoxSide) -> Loop:
        """The fluxes through a side of the box, run over its faces."""
        axis = side.axis
        shift = -1 if side.side > 0 else 0
        inside = self._state("upper" if side.side > 0 else "lower", axis, shift)
        flux = self.solvers[axis].through(side, inside, CellSite(axis, shift, side.side))
        stores = {f"flux {axis} {row}": flux.values[row] for row in self.moving_rows(axis)}
        if self._has_bed(axis):
            stores[f"flux below {axis}"] = stores[f"flux {axis} {self.system.momenta[axis]}"]
        return Loop(stores, _or_infinite(flux.speed * load(f"inverse width {axis}", axis, shift)), scattered=True)

    def _wrapping(self, axis: int) -> dict[str, Loop]:
        """The loops that copy the primitives, and then their values on faces, into the ghosts of a periodic axis."""
        period = axis + len(self.solvers)
        loops = {}
        for side, facing in ((-1, "upper"), (1, "lower")):
            primitives = [f"primitive {row}" for row in self.system.rows]
            faces = [f"{facing} {row}" for row in self.system.rows] + ["rise"] * self._has_bed(axis)
            for kind, names in (("cells", primitives), ("faces", faces)):
                loops[f"wrap {kind} {axis} {side}"] = Loop({n: load(n, period, -side) for n in names}, scattered=True)
        return loops

    def _update(self, axis: int) -> Loop:
        """The new totals and primitives. It returns 1 if some cell's state is not admissible."""
        system = self.system
        totals = []
        for row, total in enumerate(self._state("total")):
            rate: Number = 0.0
            is_on_bed = self._has_bed(axis) and row == system.momenta[axis]
            if row in self.moving_rows(axis):
                above = load(f"flux below {axis}" if is_on_bed else f"flux {axis} {row}", axis, 1)
                rate = (above - load(f"flux {axis} {row}")) * load(f"inverse width {axis}")
            if row not in self.moving_rows(axis) and (other := system.rows_with_flux(axis, system.sources[axis][row])):
                # A wave's height moves by the same velocities as its slope does, so that the two stay consistent.
                rate = 0.5 * (load(f"flux {axis} {other[0]}") + load(f"flux {axis} {other[0]}", axis, 1))
            elif is_on_bed or system.sources[axis][row] != 0:
                rate += load(f"source {row}")
            if not is_zero(self._damping(axis, row, self._state("primitive"))):
                rate /= 1.0 + load(f"damping {row}")
            total = total - STEP * rate
            totals.append(where(abs(total) < _UNDERFLOW, 0.0, total))
        state, fault = self._primitives(totals)
        if system.density is not None:  # a dry cell keeps no momentum, which would make it race once it is wet
            is_dry = state[system.density] <= DRY
            totals = [where(is_dry & (row in system.momenta), 0.0, total) for row, total in enumerate(totals)]
        stores = {f"next {row}": total for row, total in enumerate(totals)}
        return Loop(stores | {f"primitive {row}": w for row, w in enumerate(state)}, fault)

    def _recovery(self) -> Loop:
        """The primitives of the totals as they stand, and in `fault` a 1 for each cell that is not admissible."""
        state, fault = self._primitives(self._state("total"))
        return Loop({f"primitive {row}": w for row, w in enumerate(state)} | {"fault": fault}, fault)

    def _primitives(self, totals: Sequence[Number]) -> tuple[list[Number], Number]:
        """The primitives of a cell's totals, and 1 if they are not finite, in range and hyperbolic."""
        system = self.system
        contents = [total / capacity for total, capacity in zip(totals, self.formulas(system.capacities, {}, TIME))]
        wet = self.solvers[0].wetted(contents)
        state = self.formulas(system.recovered, dict(zip(system.contained, wet)), TIME)
        checks = [abs(sum(state)) < float("inf")]
        if (density := system.density) is not None:
            is_wet = contents[density] > DRY
            state = [
                maximum(contents[row], 0.0) if row == density else where(is_wet, w, 0.0) for row, w in enumerate(state)
            ]
            checks.append(contents[density] >= -DRY)
        if self.is_bounded:
            checks += [state[0] >= scalar("least"), state[0] <= scalar("most")]
        spreads = dict.fromkeys(
            family.spread for families in system.families for family in families if family.spread != 0
        )
        values = dict(zip(system.primitives, self.solvers[0].wetted(state)))
        checks += [spread >= -_ROUNDING * scalar("speed squared") for spread in self.formulas([*spreads], values, TIME)]
        return state, where(every(checks), 0.0, load("inside"))

    def _counting(self, axis: int) -> Loop:
        """Adds what has left through the sides in a step to `outflow`. `area` is signed, and run over their faces."""
        leaving = STEP * load(f"area {axis}")
        names = {row: f"outflow {row}" for row in self.moving_rows(axis)}
        return Loop(
            {name: load(name) + leaving * load(f"flux {axis} {row}") for row, name in names.items()}, scattered=True
        )

    def _report(self) -> Loop:
        """The statement's fields in each cell."""
        return Loop(self._fields_of(self._state("primitive"), CellSite()))

    def _fields_of(self, state: State, site: CellSite) -> dict[str, Number]:
        wet = self.solvers[0].wetted(state)
        found = {}
        for index, field in enumerate(self.fields):
            own = wet if self.system.divides(field) else state
            found[f"field {index}"] = self.formulas([field], dict(zip(self.system.primitives, own)), TIME, site)[0]
        return found

    def _trace(self, side: BoxSide) -> Loop:
        """The primitives and the fields at the nodes on a side, as its conditions make them of the cells inside."""
        site = CellSite(side.axis, -side.side, side.side)
        inside = self._state("primitive", side.axis, -side.side)
        state = self.solvers[side.axis].exterior(side, inside, site, TIME, mirrored=False)
        stores = {f"primitive {row}": w for row, w in enumerate(state)}
        return Loop(stores | self._fields_of(state, site), scattered=True)


@lru_cache(maxsize=8)
def muscl_scheme(form: ConservationForm) -> MusclScheme:
    return MusclScheme(form)


def _minmod(*values: Number) -> Number:
    """The value nearest to zero if all have one sign, and otherwise zero."""
    return maximum(minimum(*values), minimum(maximum(*values), 0.0))


def _dot(first: Sequence[Number], second: Sequence[Number]) -> Number:
    return sum(a * b for a, b in zip(first, second))


def _or_infinite(value: Number) -> Number:
    """The value, or infinity in place of NaN, which a maximum might pass over."""
    return where(value >= 0.0, value, float("inf"))
