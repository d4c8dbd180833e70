"""A pass of the implicit scheme: the two-step backward differentiation formula in the densities, by Newton's method.

Differencing the densities, and not the unknowns, conserves them whatever the step (Celia, Bouloutas and Zarba, Water
Resour. Res. 26, 1990). The formula leans toward backward Euler's as far as it must to keep them in range. Each step
changes the solution by about the same amount, which falls in proportion to the cells' width from pass to pass.

A pass is one march over the whole span on one grid. A row is one balance law. `diffusion.py` names the arrays.
"""

import math

import numpy as np

from pdsl.compiler.conservation.cells import jump_times
from pdsl.compiler.conservation.diffusion import DiffusionScheme
from pdsl.fields.base import Floats
from pdsl.language.symbols import Diff
from pdsl.numerics import native
from pdsl.solvers.finite_volumes.jacobian import StencilMatrix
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

_STEPS = 12  # on the first grid: over the span at least, and over a change as large as a field's deviation
_FIRST_STEP = 1e-3  # of the longest, since a jump of the data spreads fastest at first
_AFTER_A_JUMP = 0.1  # of the step before it
_GROWTH = 1.6  # of the step, well within the ratio at which the formula is stable
_TOO_FAR = 3.0  # times the change that is aimed at, beyond which a step is taken again
_SHORTEST = 1e-14  # of the span
_MOST_ITERATIONS = 30
_BISECTIONS = 14  # of an update that goes too far
_UNDAMPED = 5  # iterations, after which one that has not lowered the residual
_DAMPING = 0.5  # takes this share of its update
_SLOW = 12  # iterations, after which the next step is no longer
_CONVERGED = 1e-4  # of the unknown's span, in an update, which leaves about its square,
_RESIDUAL = 1e-7  # provided that the mean residual is this small a share of the density's size
_BALANCED = 1e-11  # of a density's size, in a residual that needs no further update
_WORTH_COMPILING = 300  # cells, from which numpy takes longer than the compiler does
_MOST_STEPS = 2000  # times the least number, which only a solution that blows up or chatters needs


class ImplicitMarch:
    """One pass. `run` may be called once."""

    def __init__(self, scheme: DiffusionScheme, settings: PassSettings) -> None:
        self.scheme = scheme
        self.form = scheme.form
        self.settings = settings
        self.grid = grid = settings.grid
        compiled = settings.compiled
        if compiled is None:
            compiled = math.prod(grid.counts) >= _WORTH_COMPILING or native.is_compiled(scheme.program.c_source)
        self.arrays = arrays = scheme.formulas.arrays_for(scheme.program, grid, settings.task.device, compiled)
        self.matrix = StencilMatrix(grid, scheme.entries, len(scheme.rows))
        self._loops = [arrays.runner(f"faces {axis}", grid.faces(axis)) for axis in scheme.axes]
        self._loops.append(arrays.runner("cells", grid.cells))
        for side in scheme.sides:
            self._loops.append(arrays.runner(f"side {side.axis} {side.side}", grid.layer(side.axis, side.end)))
        self._screens = {row: arrays.runner(f"screen {row}", grid.cells) for row in scheme.curved}
        self._report = arrays.runner("report", range(grid.size))
        self._densities = arrays.runner("densities", range(grid.size))
        self._cells = np.flatnonzero(grid.volumes)
        self._shares = grid.volumes[self._cells] / grid.volumes.sum()
        self._sides = [(side.axis, *face_areas(grid, side.axis)) for side in scheme.sides[::2]]
        self._spans = np.array([self.form.tabulator.spans[name] for name in self.form.unknowns])
        self._sizes = np.ones(len(self._spans))  # of the densities
        self._fill_geometry()

    def _fill_geometry(self) -> None:
        """Writes the arrays that describe the cells, and the faces at which a condition gives the whole flux."""
        grid, arrays, scheme = self.grid, self.arrays, self.scheme
        arrays.write("inside", np.sign(grid.volumes))
        for axis in scheme.axes:
            widths = grid.widths(axis)
            gaps = (widths + np.roll(widths, 1)) / 2
            gaps[0] = np.inf  # there is no face before the first ghost
            arrays.write(f"inverse width {axis}", grid.spread(axis, 1 / np.where(widths > 0, widths, np.inf)))
            arrays.write(f"inverse gap {axis}", grid.spread(axis, 1 / gaps))
            if f"inverse edge {axis}" in arrays.program.arrays:
                is_edge = self.matrix.has_value & np.roll(self.matrix.has_value, grid.strides[axis])
                arrays.write(f"inverse edge {axis}", grid.spread(axis, 1 / gaps) * is_edge)
            arrays.write(f"share {axis}", grid.spread(axis, np.roll(widths, 1) / 2 / gaps))
            for row in scheme.rows:
                arrays.write(f"upwinded {axis} {row}", np.ones(grid.size))
        for side in scheme.sides:
            conditions = [scheme.conditions_by_row(side, case) for case in side.cases]
            for row in scheme.rows:
                name = f"upwinded {side.axis} {row}"
                if name in arrays.program.arrays and all(
                    row in own and own[row].residual.has(Diff) for own in conditions
                ):
                    arrays[name][arrays.moved(grid.layer(side.axis, -side.side))] = 0.0

    def _read(self, name: str) -> Floats:
        """A copy of the arrays of all rows."""
        return np.array([self.arrays.read(f"{name} {row}") for row in self.scheme.rows])

    def _write(self, name: str, values: Floats) -> None:
        for row, own in enumerate(values):
            self.arrays.write(f"{name} {row}", own)

    def run(self) -> VolumePass:
        """Marches to the end. Raises MarchFailure if it cannot."""
        form, arrays, cells = self.form, self.arrays, self._cells
        means = self.scheme.formulas.initial_means(
            [*(law.density for law in form.laws), *self.scheme.symbols], self.grid
        )
        first, state = np.split(np.array(means), 2)
        stops = stop_times(form.statement).tolist()
        jumps = jump_times(form.statement)
        time, span = stops[0], stops[-1] - stops[0]
        least_steps = _STEPS * self.settings.refinement
        recorder = Recorder(form, arrays, self.settings)
        self._write("unknown", state)
        arrays.set("time", time)
        fields = self._fields()
        recorder.add(time)
        scales = self._scales(fields)
        totals, change = first, np.zeros_like(first)
        outflows = [np.zeros((len(first), len(faces))) for _, faces, _ in self._sides]
        last_outflows = outflows
        bounds = _Bounds(self._all_densities(totals))
        step, last_step, steps = _FIRST_STEP * span / least_steps, math.inf, 0
        for stop, longest in stretches(stops, least_steps):
            while time < stop:
                self.settings.task.tick(f"{self.grid.description}, t = {time:.3g}")
                if step < _SHORTEST * span or steps > _MOST_STEPS * (least_steps + len(stops)):
                    raise MarchFailure("the equations have no finite solution, or one that changes too fast", time)
                parts = steps_within(stop - time, min(step, longest))
                step = (stop - time) / parts
                # The weight of the last step's change, and then that of this step's fluxes.
                ratio = step / last_step
                lean = bounds.room(totals[:, cells], ratio**2 / (1 + 2 * ratio) * change[:, cells]) * (
                    ratio < 2 * _GROWTH
                )
                memory = lean * ratio**2 / (1 + 2 * ratio)
                weight = step * (1 - lean * ratio / (1 + 2 * ratio))
                self._sizes = np.maximum(np.abs(totals[:, cells]).max(axis=1), bounds.spans)
                iterations = self._solve(state, totals + memory * change, time + step, weight)
                new_fields = self._fields() if iterations else fields
                moved = (np.abs(new_fields - fields) @ self._shares / scales).max() * least_steps
                if not iterations or (moved > _TOO_FAR and steps):
                    step /= 4 if not iterations else moved
                    continue
                time = stop if parts == 1 else time + step
                steps += 1
                state, fields = self._read("unknown"), new_fields
                new_totals = self._read("total")
                totals, change = new_totals, new_totals - totals
                last_outflows = [memory * last + weight * own for last, own in zip(last_outflows, self._outflows())]
                outflows = [total + own for total, own in zip(outflows, last_outflows)]
                bounds.take(self._all_densities(totals))
                recorder.add(time)
                scales = np.maximum(scales, self._scales(fields))
                last_step = step
                step *= min(_GROWTH if iterations < _SLOW else 1.0, 1 / max(moved, 0.5))
            if np.isclose(jumps, stop, rtol=0, atol=1e-9 * span).any():  # the past says nothing of what follows a jump
                step, last_step = _AFTER_A_JUMP * step, math.inf
        left = np.concatenate([np.zeros((len(first), 1)), *outflows], axis=1)
        imbalances = {
            row: imbalance(self.grid, first[row], totals[row], left[row])
            for row, law in enumerate(form.laws)
            if not law.has_source
        }
        return VolumePass(self.grid, recorder.fields(has_rough_sides=False), steps, arrays.back_end, imbalances)

    def _fields(self) -> Floats:
        """The statement's fields in the cells."""
        self._report()
        return np.array([self.arrays.read(f"field {index}")[self._cells] for index in range(len(self.form.fields))])

    def _scales(self, fields: Floats) -> Floats:
        """What each field's change in a step is measured by: its deviation in the last pass, or its range now."""
        known = np.array([self.settings.scales.get(name, 0.0) for name in self.form.fields])
        spans = np.array([self.form.tabulator.spans.get(name, 0.0) for name in self.form.fields])
        deviations = np.abs(fields - (fields @ self._shares)[:, None]) @ self._shares
        sizes = np.abs(fields) @ self._shares
        return np.maximum(
            np.where(known > 0, known, np.maximum(spans, sizes)), np.maximum(deviations, 1e-3 * sizes + 1e-300)
        )

    def _all_densities(self, totals: Floats) -> Floats:
        """The densities of the cells, and those at the nodes on the sides."""
        self._densities()
        return np.where(self.grid.volumes > 0, totals, self._read("density"))[:, self.matrix.nodes]

    def _outflows(self) -> list[Floats]:
        """For each axis with sides, the rate at which each row leaves through each face there."""
        return [self._read(f"flux {axis}")[:, faces] * areas[faces] for axis, faces, areas in self._sides]

    def _solve(self, state: Floats, history: Floats, time: float, weight: float) -> int:
        """Solves a step from this first guess. Returns the number of iterations, or zero if they fail."""
        arrays, matrix = self.arrays, self.matrix
        self._write("history", history)
        arrays.set("time", time)
        arrays.set("step", weight)
        self._spans = np.maximum(self._spans, np.ptp(state[:, matrix.nodes], axis=1))
        spans = self._spans[:, None]
        for row, span in enumerate(self._spans):
            arrays.set(f"span {row}", span)
        size = least = math.inf
        update = np.zeros_like(state)
        for iteration in range(1, _MOST_ITERATIONS):
            self._write("unknown", state)
            for loop in self._loops:
                loop()
            residual = self._read("residual")
            worst = np.abs(residual[:, matrix.nodes]).max(axis=1)
            if not np.isfinite(worst).all():  # the update has left the range in which the equations have a value
                update /= 2
                state, size = state - update, math.inf
                continue
            if size < _CONVERGED and (np.abs(residual[:, self._cells]) @ self._shares <= _RESIDUAL * self._sizes).all():
                return iteration
            # Newton's method may cycle among the pieces of a kinked function, which a shorter update breaks.
            norm = (np.abs(residual[:, self._cells]) @ self._shares / self._sizes).sum()
            damping = _DAMPING if iteration > _UNDAMPED and norm >= least else 1.0
            least = min(least, norm) if iteration > 1 else least
            found = matrix.solve(arrays, -residual, self._spans)
            if found is None:
                return 0
            size = float(np.abs(found / spans).max())
            if size < _BALANCED:
                return iteration
            reach = np.maximum(spans, np.ptp(state[:, matrix.nodes], axis=1, keepdims=True)) if size > 1 else spans
            update = found if size < _CONVERGED else damping * self._limited(found.clip(-reach, reach))
            state = state + update
        return 0

    def _limited(self, update: Floats) -> Floats:
        """The update, shortened in each cell where it would change the cell's own terms far more than was predicted."""
        arrays = self.arrays
        for row, screen in self._screens.items():
            arrays.write(f"update {row}", update[row])
            if screen():
                halve = arrays.runner(f"limit {row}", np.flatnonzero(arrays.read("fault")))
                for _ in range(_BISECTIONS):
                    halve()
                update[row] = arrays.read(f"update {row}")
        return update


class _Bounds:
    """The least and greatest density of each row so far, which bind while the solution is not itself moving them."""

    def __init__(self, densities: Floats) -> None:
        self._ends = np.array([np.nanmin(densities, axis=1), np.nanmax(densities, axis=1)])
        self._binding = self._ends

    @property
    def spans(self) -> Floats:
        return self._ends[1] - self._ends[0]

    def take(self, densities: Floats) -> None:
        """Notes the densities after a step."""
        least, most = np.fmin.reduce(densities, axis=1), np.fmax.reduce(densities, axis=1)
        slack = _RESIDUAL * self.spans
        lower = np.where(least < self._ends[0] - slack, np.where(least >= 0, 0.0, -np.inf), self._ends[0])
        self._binding = np.array([lower, np.where(most > self._ends[1] + slack, np.inf, self._ends[1])])
        self._ends = np.array([np.minimum(self._ends[0], least), np.maximum(self._ends[1], most)])

    def room(self, totals: Floats, changes: Floats) -> float:
        """The largest share of these changes, up to one, that keeps the totals within the bounds."""
        slack = _BALANCED * self.spans[:, None]
        room = np.where(changes > 0, self._binding[1][:, None] - totals, totals - self._binding[0][:, None])
        return float(np.min((np.maximum(room, 0) + slack + 1e-300) / (np.abs(changes) + 1e-300), initial=1.0))
