"""Runs for given values of the unknowns, by the quickest of the reference lowering's ways that fits."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import sympy
import torch

from pdsl.compiler.features import feature_edges
from pdsl.compiler.grid.orders import Unsupported
from pdsl.compiler.grid.plan import Plan
from pdsl.compiler.grid.rates import first_order
from pdsl.compiler.grid.system import System
from pdsl.compiler.kernel import Array, Kernel
from pdsl.fields.base import Floats
from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import Statement
from pdsl.language.symbols import Slot, symbol
from pdsl.numerics import adams, dormand_prince
from pdsl.numerics.arrays import on_host
from pdsl.numerics.dormand_prince import Flow, TooStiff
from pdsl.numerics.polynomials import Nodes
from pdsl.results.estimates import equation_scale
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.identifiers.draws import Intervals
from pdsl.solvers.identifiers.layout import Layout
from pdsl.solvers.reference.batch import batch_plan
from pdsl.solvers.reference.batch_lookout import Lookout
from pdsl.solvers.reference.batch_parameters import Tensors, each, extremes, member, run_count, some
from pdsl.solvers.reference.batch_passes import PASSES, Passes
from pdsl.solvers.reference.breakdown import Breakdown
from pdsl.solvers.reference.meshing import first_mesh

_STEP_SHARE = 0.05  # of tol, for one explicit step: errors add up, and may grow, within a window
_LONG = 300  # frames, from which on Adams steps are tried first
_CHECKED_RUNS = 4  # beside the extreme ones
_SAFETY = 2.0
_WINDOW = 100  # frames over which a chaotic run is checked
_PARTED = 0.8  # of the difference before: one that refinement does not lessen is chaos


class Explicit:
    """A system of ODEs that gives its rates. Raises Unsupported for any other problem."""

    def __init__(self, plan: Plan, task: Task) -> None:
        rates, statement = first_order(plan), plan.statement
        if not plan.march or plan.march.end < plan.march.start:
            raise Unsupported("it runs backward")
        self.plan, self.task, self.variables, self.march = plan, task, list(rates), plan.march
        inputs = [symbol(self.march.coordinate), *(slot.symbol for slot in rates)]
        self._kernel = Kernel(statement, list(rates.values()), inputs)
        self._timed = any(rate.has(inputs[0]) for rate in rates.values())
        self._stops = feature_edges(statement)[self.march.coordinate][1:-1]
        span = self.march.end - self.march.start
        self._sizes = np.array([equation_scale(statement, slot.field) / span ** len(slot.derivative) for slot in rates])
        self._seeds = np.array([rate.xreplace({slot.symbol: sympy.S.Zero}) == 0 for slot, rate in rates.items()])
        self._lookout = Lookout.of(plan, statement.unknowns)
        self._watched = self._lookout and Kernel(statement, [*rates.values(), *self._lookout.inputs], inputs)

    def initial(self, parameters: Tensors) -> Floats:
        """The variables at the start, as (variables, runs)."""
        system = System(self.plan, first_mesh(self.plan, 6, self.task.tol, None, None))
        states = system.initial(np.array([self.march.start]), parameters, run_count(parameters))
        return np.array([states[len(slot.derivative)][:, system.columns[slot.field].start] for slot in self.variables])

    def advance(
        self,
        parameters: Tensors,
        state: Floats,
        origins: Floats,
        times: Floats,
        fields: tuple[str, ...],
        result: Floats,
    ) -> None:
        """Fills (runs, times, fields, copies). `state` and `parameters` have one copy after another."""
        shape, on_cpu = (result.shape[-1], len(origins)), self.task.device == "cpu"

        def placed(values: Floats) -> Array:
            return values if on_cpu else torch.tensor(values, device=self.task.device)

        given = each(parameters, lambda values: placed(values.reshape(*shape, *values.shape[1:])))
        evaluate = self._kernel if on_cpu else self._kernel.on_torch
        state = state.reshape(-1, *shape)
        flow = Flow(
            rates=lambda time, values: evaluate(time, *values, parameters=given),
            timed=self._timed,
            origins=origins,
            stops=self._stops,
            tol=_STEP_SHARE * self.task.tol,
            sizes=self._sizes,
            seeds=self._seeds,
            bounds=np.stack([state[:, 0]] * 2),
            tick=lambda time: self.task.tick(f"{self.march.coordinate} = {time:.4g}, in {len(origins):,} runs"),
            probe=partial(self._probe, some(parameters, np.arange(len(origins))[None])) if self._lookout else None,
        )
        plain = on_cpu and not (len(self._stops) or self._lookout)
        method = adams if plain and len(times) > _LONG else dormand_prince
        method.integrate(flow, placed(state), times, result, [self.variables.index(Slot(name)) for name in fields])

    def _probe(self, parameters: Tensors, nodes: Nodes, times: Floats, values: Floats) -> Floats:
        assert self._lookout and self._watched
        both = np.array(np.broadcast_arrays(times, *self._watched(times, *values, parameters=parameters))[1:])
        rates, watched = both[: len(values)], both[len(values) :]
        rates[..., self._lookout.strides(nodes, times.T, watched.mT)] = np.nan
        return rates


class OnGrid:
    """Any problem that `fd` takes. A sample of the runs decides how fine a pass serves them all."""

    def __init__(self, passes: Passes, layout: Layout, parameters: Tensors) -> None:
        self.layout, self.passes = layout, passes
        count, pilots = run_count(parameters), extremes(parameters)
        others = list(range(min(_CHECKED_RUNS, count)))
        failures = [error for run in pilots if (error := self._try_pilot(parameters, run))]
        for run in others:
            if not self.passes.pilots and (error := self._try_pilot(parameters, run)):
                failures.append(error)
        if not self.passes.pilots:
            raise failures[0]
        # Beside runs that blow up there are some that nearly do, so all are checked.
        self.thorough = bool(failures) or passes.delicate
        self.count, self.frames = 0, len(layout.times)
        if not passes.delicate or self.frames > 2 * _WINDOW:
            with suppress(*[Stalled] * passes.delicate):
                self.count, self.frames = self._needed_pass(some(parameters, list(dict.fromkeys(pilots + others))))

    def _try_pilot(self, parameters: Tensors, run: int) -> Exception | None:
        try:
            self.passes.add_pilot(member(self.passes.statement, parameters, run))
        except (Stalled, Breakdown, ConvergenceError) as error:
            return error
        return None

    def _axes(self, frames: int) -> dict[str, Floats]:
        axes = {name: np.unique(points) for name, points in (self.layout.sensors or self.layout.grid).items()}
        return axes | ({self.layout.time: self.layout.times[:frames]} if self.layout.time else {})

    def _errors(self, count: int, parameters: Tensors, frames: int, known: dict[int, Tensors]) -> Floats:
        """Against the pass before. `known` has the passes over these frames so far, and gains those that are made."""
        axes = self._axes(frames)
        for number in {count - 1, count} - known.keys():
            known[number] = self.passes.values(number, parameters, axes)
        return _SAFETY * on_host(self.passes.errors(known[count], known.pop(count - 1), axes))

    def _needed_pass(self, sample: Tensors) -> tuple[int, int]:
        """The first pass that agrees with the one before, and over how many frames."""
        tol, frames, before = self.passes.level.task.tol, len(self.layout.times), np.inf
        known: dict[int, Tensors] = {}
        for count in range(1, PASSES):
            errors = self._errors(count, sample, frames, known)
            self.thorough |= not np.isfinite(errors).all()
            worst = errors[np.isfinite(errors)].max() if np.isfinite(errors).any() else np.inf
            if worst <= tol:
                return count, frames
            parted = frames > 2 * _WINDOW and worst > _PARTED * before
            if parted and self._errors(count, sample, _WINDOW, {}).max() <= tol:
                return count, _WINDOW
            before = worst
        raise Stalled(f"Its finest grids still differ by {worst:.1g}. Allow a looser tol, or narrow the ranges.")

    def fill(self, parameters: Tensors, result: Floats) -> None:
        layout, axes = self.layout, self._axes(result.shape[1])
        one_by_one = self.passes.delicate and self.frames == len(layout.times)
        if one_by_one:
            batch = self.passes.checked(parameters, axes, persistent=True)
            values, errors = batch.values, on_host(batch.error_estimates)
        else:
            values, errors = self.passes.values(self.count, parameters, axes), np.zeros(len(result))
        order = [*filter(None, [layout.time]), *layout.grid]
        for index, name in enumerate(layout.fields):
            own = self.passes.statement.fields[name]
            part = on_host(values[name]).transpose(0, *(1 + own.index(c) for c in order if c in own))
            part = part.reshape(len(part), *[1] * (not layout.time), *(len(axes[c]) if c in own else 1 for c in order))
            if layout.sensors:
                picks = (np.searchsorted(axes[c], points) * (c in own) for c, points in layout.sensors.items())
                part = part[:, :, *picks]
            result[..., index] = part
        if self.thorough and not one_by_one:
            known: dict[int, Tensors] = {self.count: values} if self.frames >= result.shape[1] else {}
            errors = self._errors(self.count, parameters, min(self.frames, result.shape[1]), known)
        result[errors > self.passes.level.task.tol] = np.nan


class Simulator:
    """Call its methods within `batch.explained`."""

    def __init__(self, statement: Statement, layout: Layout, task: Task) -> None:
        self.statement, self.layout, self.task = statement, layout, task
        self.plan = batch_plan(statement, [], tuple(statement.unknowns))
        self.explicit: Explicit | None = None
        with suppress(Unsupported):
            self.explicit = Explicit(self.plan, task)
        self._on_grid: OnGrid | None = None
        self._all: Tensors = {}

    @cached_property
    def intervals(self) -> Intervals:
        """Those of the coordinates, and what each field that an unknown function takes covers at the guesses."""
        found = dict(self.statement.domain)
        if names := {name for unknown in self.statement.unknowns.values() for name in unknown.of} - set(found):
            passes = Passes(self.statement, self.plan, replace(self.task, tol=1e-3))
            passes.add_pilot(self.statement)
            for name in names:
                values = passes.pilots[0][1].fields[name].values
                margin = 0.05 * (np.ptp(values) or 1.0)
                found[name] = float(values.min() - margin), float(values.max() + margin)
        return found

    def expect(self, parameters: Mapping[str, Array]) -> None:
        """Hears of all the runs to come, of which the extreme ones shape a grid."""
        self._all, self._on_grid = parameters, None

    def fill(self, parameters: Tensors, result: Floats, copies: int = 1) -> None:
        """Fills (runs, first frames, *places, fields), with NaN for a run that diverges.

        The runs may be several `copies` of a batch, one after another, whose differences are then smooth.
        """
        if self.explicit and self.explicit.march.start == self.layout.times[0]:
            times = self.layout.times[: result.shape[1]]
            origins = np.full(len(result) // copies, times[0])
            by_copy = np.moveaxis(result.reshape(copies, -1, *result.shape[1:]), 0, -1)
            state = self.explicit.initial(parameters)
            with suppress(TooStiff):
                return self.explicit.advance(parameters, state, origins, times - times[0], self.layout.fields, by_copy)
        if not self._on_grid:
            self._on_grid = OnGrid(Passes(self.statement, self.plan, self.task), self.layout, self._all or parameters)
        self._on_grid.fill(parameters, result)
