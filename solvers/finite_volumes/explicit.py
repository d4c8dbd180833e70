"""A pass of the explicit scheme, with steps as long as the waves allow and the axes swept in alternating order.

The splitting is Strang's (SIAM J. Numer. Anal. 5, 1968). A step is taken again if a wave turns out to have crossed a
whole cell, and at first order around any cell whose state has left its range (the MOOD idea of Clain, Diot and Loubère,
J. Comput. Phys. 230, 2011).

A pass is one march over the whole span on one grid. A row is one balance law. `muscl.py` names the arrays.
"""

import math

import numpy as np
from scipy import ndimage

from pdsl.compiler.conservation.cells import Points
from pdsl.compiler.conservation.muscl import MusclScheme
from pdsl.compiler.conservation.terms import varies_along
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME
from pdsl.numerics import native
from pdsl.solvers.base import Stalled
from pdsl.solvers.finite_volumes.inflows import InflowMonitor
from pdsl.solvers.finite_volumes.march import (
    MarchFailure,
    PassSettings,
    Recorder,
    VolumePass,
    face_areas,
    imbalance,
    steps_within,
    stop_times,
    stretches,
)
from pdsl.solvers.finite_volumes.sweeps import Sweep
from pdsl.solvers.finite_volumes.window import STEPS_A_LOOK, ActiveWindow, is_worth_a_window

_COURANT = 0.9  # aimed at, which leaves room for the waves to speed up within a step
_LEAST_STEPS = 10  # over the span on the first grid, however slow the waves
_GROWTH = 2.0  # of the step, from one to the next
_DRY = 1e-10  # of the largest density
# Dry cells act as a film of that depth, which slows a free front by about its fourth root (Stoker, Water Waves, 1957,
# section 10.8). That leaves about 5e-4 in a velocity, and no grid shows it.
_LEAST_TOL_AT_A_FREE_FRONT = 2e-3
_ROUNDING = 1e-12  # of the unknown's size, by which it may leave its range
_FIRST_ORDER_TRIES = 3  # with ever more cells at first order, before the step is halved as well
_MOST_TRIES = 40
_STEPS_A_REVIEW = 2000  # steps between looks at the progress
_HOPELESS = 1e7  # steps still to go
_STEPS_A_TICK = 16
_WORTH_COMPILING = 400  # cells along an axis, from which numpy takes longer than the compiler does


class ExplicitMarch:
    """One pass. `run` may be called once."""

    def __init__(self, scheme: MusclScheme, settings: PassSettings) -> None:
        self.scheme = scheme
        self.system = scheme.system
        self.statement = scheme.form.statement
        self.settings = settings
        self.grid = grid = settings.grid
        self.axes = range(len(grid.counts))
        compiled = settings.compiled
        if compiled is None:
            is_large = math.prod(grid.counts) * max(grid.counts) >= _WORTH_COMPILING**2 * len(grid.counts) ** 2
            compiled = is_large or native.is_compiled(scheme.program.c_source)
        self.arrays = arrays = scheme.formulas.arrays_for(scheme.program, grid, settings.task.device, compiled)
        self._sloped = [self._fill_geometry(axis) for axis in self.axes]
        self._recover = arrays.runner("recover", grid.cells)
        self._report = arrays.runner("report", grid.cells)
        self._traces = [
            arrays.runner(f"trace {side.axis} {side.side}", grid.layer(side.axis, side.end)) for side in scheme.sides
        ]
        self._sweeps = [Sweep(scheme, grid, arrays, axis, grid.cells) for axis in self.axes]
        self._counts = [
            arrays.runner(f"count {side.axis}", face_areas(grid, side.axis)[0]) for side in scheme.sides[::2]
        ]
        self._buffers = [(f"total {row}", f"next {row}", f"kept {row}") for row in self.system.rows]
        self._narrowest = min(np.diff(edges).min() for edges in grid.edges)
        self._range = np.zeros(2)

    def _fill_geometry(self, axis: int) -> Floats:
        """Writes the arrays that describe the cells along an axis. Returns which cells have slopes along it."""
        grid, arrays = self.grid, self.arrays
        widths = grid.widths(axis)
        inverse = grid.spread(axis, 1 / np.where(widths > 0, widths, np.inf))
        arrays.write(f"inverse width {axis}", inverse)
        # Next to the centre of a sphere, a cell has more surface for its volume than a slab has.
        formulas = self.scheme.formulas
        excess = np.ones(grid.size)
        for capacity in set(self.system.capacities):
            if varies_along(capacity, [self.statement.space[axis]]):
                faces = sum(grid.flat(formulas.at(capacity, grid.points(axis, side))) for side in (-1, 1))
                excess = np.fmax(excess, faces / 2 / formulas.means(capacity, grid))
        fineness = np.maximum(inverse * excess, np.roll(inverse * excess, grid.strides[axis]))
        is_face = np.append(0, np.ones(len(widths) - 1)) * (widths * np.roll(widths, 1) > 0)
        arrays.write(f"fineness {axis}", fineness * grid.spread(axis, is_face, elsewhere=0.0))
        arrays.write(f"area {axis}", face_areas(grid, axis)[1])
        sloped = grid.spread(axis, np.sign(np.roll(widths, -1) * np.roll(widths, 1)))
        arrays.write(f"sloped {axis}", sloped)
        return sloped

    def _keep_to(self, rows: range, recorder: Recorder) -> None:
        """Runs the loops over these rows only. The rest keep their totals, in whichever array is the current one."""
        arrays, stride = self.arrays, self.grid.strides[0]
        places = range(rows.start * stride, rows.stop * stride)
        for total, *others in self._buffers:
            for other in others:
                arrays[other][:] = arrays[total]
        self._sweeps = [Sweep(self.scheme, self.grid, arrays, axis, places) for axis in self.axes]
        self._report = arrays.runner("report", places)
        recorder.follow(range(places.start - stride, places.stop + stride))

    def _start(self) -> list[Floats]:
        """Sets the initial state, and returns its totals. Raises ProblemError if it is not admissible."""
        scheme, arrays, system = self.scheme, self.arrays, self.system
        form = scheme.form
        for name, value in scheme.scalars.items():
            arrays.set(name, value)
        arrays.write("inside", np.sign(self.grid.volumes))
        totals = scheme.formulas.initial_means([law.density for law in form.laws], self.grid)
        for names in form.broken:
            self._spread_jumps(totals, *map(form.unknowns.index, names))
        for row, total in enumerate(totals):
            arrays.write(f"total {row}", total)
        if system.density is not None:
            depths = totals[system.density] / scheme.formulas.means(system.capacities[system.density], self.grid)
            arrays.set("dry", _DRY * (np.nanmax(np.abs(depths)) or form.tabulator.spans[form.unknowns[system.density]]))
            if system.bed:
                self._level_shores(depths)
            elif self.settings.scales and np.nanmin(depths[self.grid.volumes > 0]) == 0:  # not in a trial pass
                self._check_free_front()
        arrays.set("time", self.statement.domain[TIME][0])
        arrays.set("speed squared", (self._narrowest / self.statement.length(TIME)) ** 2)
        self._set_range(np.array([-np.inf, np.inf]))
        if self._recover():
            raise ProblemError(
                f"at the start, {self._fault()}, so the problem is ill-posed. Check the signs.",
                form.laws[0].relation.origin,
            )
        if scheme.is_bounded:
            self._set_range(np.array(form.tabulator.ranges[form.unknowns[0]]))
            self._widen_range()
        return totals

    def _check_free_front(self) -> None:
        """Raises Stalled if a field is a velocity that jumps at a front with nothing to slow it, and tol is tight."""
        system, form = self.system, self.scheme.form
        if self.settings.task.tol >= _LEAST_TOL_AT_A_FREE_FRONT or any(law.has_source for law in form.laws):
            return
        velocities = [system.primitives[row] for row in system.momenta if row is not None]
        for name, field in zip(form.fields, self.scheme.fields):
            if field in velocities:
                raise Stalled(
                    f"Where the fluid runs into empty space, {name} jumps at a front whose place no grid finds so "
                    "closely. Allow a tol of 1e-2. Or make the discharge or the momentum a field in place of "
                    f"{name}, as q in 'h_t + q_x = 0', and read {name} as q/h."
                )

    def _spread_jumps(self, totals: list[Floats], height: int, slope: int) -> None:
        """Gives a wave's slope the impulses of its jumps, by taking both from its heights on the faces of the cells."""
        widths = self.grid.widths(0)
        formulas = self.scheme.formulas
        capacities = {row: formulas.means(self.system.capacities[row], self.grid) for row in (height, slope)}
        means = totals[height] / capacities[height]
        faces = means[:-1] + np.diff(means) * widths[:-1] / (widths[:-1] + widths[1:])
        totals[height] = capacities[height] * np.pad((faces[1:] + faces[:-1]) / 2, 1, "edge")
        totals[slope] = capacities[slope] * np.pad(np.diff(faces) / widths[1:-1], 1, "edge")

    def _level_shores(self, depths: Floats) -> None:
        """Sets the bed of each partly dry cell so that its mean depth reaches the level of its wet part."""
        system, formulas = self.system, self.scheme.formulas
        assert system.bed and system.density is not None
        bed = system.bed.height
        depth = system.form.laws[system.density].density / system.capacities[system.density]

        def moments(points: Points) -> list[Floats]:
            depths, heights = formulas.at_start([depth, bed], points)
            return [np.sign(depths), np.sign(depths) * (depths + heights), heights, heights**2]

        wet, levels, heights, squares = self.grid.averages(moments)
        reach = 2 * np.sqrt(np.maximum(squares - heights**2, 0))  # about as far as the bed strays within the cell
        shifts = np.clip(levels / np.where(wet > 0, wet, 1) - depths - heights, -reach, reach)
        self.arrays.write(formulas.name_of(bed), np.where((wet > 0) & (wet < 1), heights + shifts, heights))

    def _set_range(self, bounds: Floats) -> None:
        self._range = bounds
        slack = _ROUNDING * np.abs(bounds).max()
        self.arrays.set("least", bounds[0] - slack)
        self.arrays.set("most", bounds[1] + slack)

    def _widen_range(self, beyond: Floats | None = None) -> None:
        """Widens the range of a single law to the present state with its boundary values, and to values `beyond`."""
        for trace in self._traces:
            trace()
        nodes = [self.grid.layer(side.axis, side.end) for side in self.scheme.sides]
        values = self.arrays.read("primitive 0")[np.concatenate([np.flatnonzero(self.grid.volumes), *nodes])]
        values = np.concatenate([values, self._range, [] if beyond is None else beyond])
        self._set_range(np.array([np.nanmin(values), np.nanmax(values)]))

    def run(self) -> VolumePass:
        """Marches to the end. Raises MarchFailure if it cannot."""
        arrays, task = self.arrays, self.settings.task
        first = self._start()
        recorder = Recorder(self.scheme.form, arrays, self.settings)
        monitor = InflowMonitor(self.scheme, self.grid, arrays)
        stops = stop_times(self.statement).tolist()
        time, span = stops[0], stops[-1] - stops[0]
        least_steps = _LEAST_STEPS * self.settings.refinement
        step = span / least_steps
        steps = 0
        window = ActiveWindow(self.grid, arrays, first) if is_worth_a_window(self.scheme.form, self.grid) else None
        reviewed = time
        self._record(recorder, time)
        for stop, longest in stretches(stops, least_steps):
            while time < stop:
                if steps % _STEPS_A_TICK == 0:
                    task.tick(f"{self.grid.description}, t = {time:.3g}")
                parts = steps_within(stop - time, min(step, longest))
                taken, step = self._advance(time, (stop - time) / parts, backward=steps % 2 == 1)
                time = stop if taken == stop - time else time + taken
                steps += 1
                # A front crosses two cells between records, which adds little to its width.
                if steps % 2 == 0 or time == stop:
                    self._record(recorder, time)
                    monitor.check(time)
                if window and steps % STEPS_A_LOOK == 0 and window.look():
                    self._keep_to(window.rows, recorder)
                if steps % _STEPS_A_REVIEW == 0:
                    if _STEPS_A_REVIEW * (stops[-1] - time) > _HOPELESS * (time - reviewed):
                        raise MarchFailure("its waves or its sources are so fast that the steps get nowhere", time)
                    reviewed = time
        imbalances = {
            row: imbalance(self.grid, first[row], arrays.read(f"total {row}"), self._outflow(row))
            for row, law in enumerate(self.scheme.form.laws)
            if not law.has_source
        }
        seen = monitor.notes(), monitor.objection(), monitor.binding()
        return VolumePass(self.grid, recorder.fields(has_rough_sides=True), steps, arrays.back_end, imbalances, *seen)

    def _outflow(self, row: int) -> Floats:
        name = f"outflow {row}"
        return self.arrays.read(name) if name in self.arrays.program.arrays else np.zeros(1)

    def _record(self, recorder: Recorder, time: float) -> None:
        self._report()
        for trace in self._traces:
            trace()
        recorder.add(time)

    def _advance(self, time: float, step: float, backward: bool) -> tuple[float, float]:
        """Takes a step of at most this length. Returns its length, and that of the next one to try."""
        faults = 0
        for _ in range(_MOST_TRIES):
            rate, swept, is_faulty = self._sweep(time, step, backward)
            if swept == len(self.axes) and not is_faulty:
                break
            if is_faulty:
                faults += 1
                cause = self._lower_order(faults)
            for total, _, kept in self._buffers if swept else ():
                self.arrays.swap(total, kept)
            self.arrays.set("time", time)
            self._recover()
            if not is_faulty:
                cause = "the speed of a wave or the rate of a source has no finite value"
                step = max(_COURANT / rate, step / 16)
            elif faults > _FIRST_ORDER_TRIES:
                step /= 2
            elif self.scheme.is_bounded:
                self.arrays.set("time", time + step / 2)
                self._widen_range()
        else:
            raise MarchFailure(cause, time)
        for axis in self.axes if faults else ():
            self.arrays.write(f"sloped {axis}", self._sloped[axis])
        for count in self._counts:
            count()
        return step, min(_COURANT / rate if rate else math.inf, _GROWTH * step if faults else math.inf)

    def _sweep(self, time: float, step: float, backward: bool) -> tuple[float, int, bool]:
        """Tries a step along each axis. Returns the fastest rate, how many axes it has updated, and whether the last of
        them has left a state that is not admissible."""
        arrays = self.arrays
        arrays.set("step", step)
        arrays.set("midtime", time + step / 2)
        arrays.set("time", time + step)
        fastest = 0.0
        for swept, sweep in enumerate(self._sweeps[:: -1 if backward else 1]):
            stiffness, rate = sweep.find_fluxes()
            # A step that a source limits must shrink from pass to pass too, or its error would not show.
            fastest = max(fastest, rate, stiffness * math.sqrt(self.settings.refinement))
            if fastest * step > 1:
                return fastest, swept, False
            arrays.set("speed squared", (rate * self._narrowest) ** 2)
            is_faulty = sweep.update()
            for total, new, kept in self._buffers:
                arrays.swap(total, new)
                if not swept:
                    arrays.swap(new, kept)
            if is_faulty:
                return fastest, swept + 1, True
        return fastest, len(self.axes), False

    def _lower_order(self, faults: int) -> str:
        """Removes the slopes around the cells that are not admissible, and says what is wrong with those."""
        arrays, grid = self.arrays, self.grid
        self._recover()
        is_faulty = arrays.read("fault") > 0
        if self.scheme.is_bounded and faults >= _FIRST_ORDER_TRIES:
            # Even first order leaves the range where the sweeps of a swirling flow each compress it a little.
            values = arrays.read("primitive 0")[is_faulty]
            self._widen_range(values + 10 * (values - values.clip(*self._range)))
        near = ndimage.maximum_filter(is_faulty.reshape(grid.shape), 2 * faults + 1).ravel()
        for axis in self.axes:
            arrays.write(f"sloped {axis}", arrays.read(f"sloped {axis}") * ~near)
        return self._fault()

    def _fault(self) -> str:
        """A clause on the first cell that is not admissible."""
        system, arrays = self.system, self.arrays
        cell = int(arrays.read("fault").argmax())
        totals = [arrays.read(f"total {row}")[cell] for row in system.rows]
        place = self.grid.place_of(cell)
        if system.density is not None and totals[system.density] < 0:
            return f"{system.form.unknowns[system.density]} is negative near {place}"
        if not np.isfinite(totals).all() or len(totals) == 1:
            return f"the equations have no finite value near {place}"
        return f"the square of a wave's speed is negative near {place}"
