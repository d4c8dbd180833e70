"""One pass over a batch in time, with given steps: Radau IIA, or classical Runge-Kutta where that is cheaper.

The steps themselves are those of `numerics.radau` and `numerics.explicit`, with the runs' unknowns end to end.

A run is the solution for one set of parameter values. A pass solves the runs together on a shared mesh, and each is
finer than the last. A pilot is an adaptive solve of one extreme run, and the pilots choose the mesh and the steps that
all runs share. A chunk is the runs that are stepped together. A frame is the values at one output time. A `Point` is
not a place: it holds a batch of states and their time derivatives, each as (batch, unknowns), with their times and
parameters. A switch is a jump or a kink that the solution sets off, and its level is the expression whose sign decides
it. A run that is flagged as suspect is later solved alone.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import Array, join, like, on_host
from pdsl.numerics.explicit import RK4_REACH, rk4
from pdsl.numerics.polynomials import subdivided
from pdsl.numerics.radau import radau
from pdsl.solvers.batches.check import MarchCheck
from pdsl.solvers.batches.growth import ModeGrowth, radau_gain, rk4_gain
from pdsl.solvers.batches.parameters import RunParameters, extreme_runs, one_run, run_count, select_runs
from pdsl.solvers.batches.pilots import states_on
from pdsl.solvers.batches.shared_pass import PassValues, SharedPass
from pdsl.solvers.discretisation.batched import ExplicitRates
from pdsl.solvers.discretisation.linearisation import Linearisation
from pdsl.solvers.transient.switches import switch_levels

_EXPLICIT_STEPS = 60  # that cost as much as one implicit step
_RK4_ORDER = 5  # of its error in one step, which sets how many of them match one step of a pilot
_STABLE_SHARE = 0.7  # of the longest stable step, since the stiffness is sampled in a few runs and states
_STIFFNESS_TIMES = 4  # at which it is sampled
_WORTH_COMPILING = 1e9  # updates of an unknown: about a minute of work, against several seconds to compile
_LINEARISATIONS = 16  # in a march by explicit steps, each of which costs far less than one
_INSIDE = 1e-12  # of a step: its last stage keeps this far inside it, to see its own side of a switch
_MOST_CUTS = 2  # at kinks in one given step. All runs pay for a cut, so any further kink's run is solved alone.
_AT_THE_START = 1e-5  # of a step: a kink so early in it causes an error of about the square of this
_PAST_THE_KINK = 1.1  # times its estimated place, so that the stages of the shorter step lie on both sides of it


def march_runs(shared: SharedPass, parameters: RunParameters, split: int, compiled: bool | None) -> PassValues:
    """Marches all runs through one pass, and returns their values at the output points, with their flags.

    The steps are as short as any pilot's, each cut in `split`. Implicit ones gain stages before they are cut.
    `compiled` says whether torch compiles explicit steps, and None leaves that to the amount of work.

    Explicit steps are taken where the equations give their rates and stability allows long enough steps. `shared`
    has the pass's mesh, settings and output points, and `parameters` the values in which the runs differ.
    """
    march = shared.system.plan.march
    assert march
    direction = 1 if march.end > march.start else -1
    wanted = shared.axes[march.coordinate][::direction]
    edges = shared.pilots.common_steps()
    total = run_count(parameters)
    found = PassValues.failed(total, shared.shapes(len(wanted)))
    rates = None if any(shared.check.unstated) else shared.equations.explicit_rates()
    longest = _stable_step(shared, rates, parameters) if rates else 0.0
    if rates and abs(march.end - march.start) < _EXPLICIT_STEPS * len(edges) * longest:
        cuts = np.ceil(np.maximum(np.diff(edges) / longest, shared.level.task.tol ** (-1 / _RK4_ORDER))).astype(int)
        times = np.union1d(subdivided(edges, cuts * split), wanted)[::direction]
        if compiled is None:
            compiled = len(times) * total * shared.system.size > _WORTH_COMPILING
        for runs, own in shared.chunks(parameters, total):
            _ExplicitMarch(shared, own, runs, found).run(rates, times, wanted, compiled)
    else:
        times = subdivided(edges, np.full(len(edges) - 1, max(split // 2, 1)))[::direction]
        for runs, own in shared.chunks(parameters, shared.equations.runs_at_once(shared.level.stages)):
            _ImplicitMarch(shared, own, runs, found).run(times, wanted)
    for name, coordinates in shared.system.plan.statement.fields.items():
        values = found.values[name]
        if march.coordinate in coordinates:
            found.values[name] = np.moveaxis(values[:, ::direction], 1, 1 + coordinates.index(march.coordinate))
        else:
            found.values[name] = values[:, -1]
    return found


def _stable_step(shared: SharedPass, rates: ExplicitRates, parameters: RunParameters) -> float:
    """The longest stable step of RK4, for the extreme runs' parameters in a few of the pilots' states."""
    march = shared.system.plan.march
    assert march
    times = np.linspace(march.start, march.end, _STIFFNESS_TIMES)
    pilots = shared.pilots.solved
    radius = 0.0
    for number, run in enumerate(extreme_runs(parameters)):
        states = states_on(shared.system, pilots[number % len(pilots)].result, times)
        for time, state in zip(times, states[:, None]):
            point = Point([state, *[0 * state] * (march.depth - 1)], np.array([time]), one_run(parameters, run))
            radius = max(radius, rates.spectral_radius(point))
    return _STABLE_SHARE * RK4_REACH / radius if radius else np.inf


class _ChunkMarch:
    """Marches the `runs`, whose parameters are given, and writes their frames and flags into `found`."""

    def __init__(self, shared: SharedPass, parameters: RunParameters, runs: slice, found: PassValues) -> None:
        """Evaluates the runs' initial states, and starts the check for peaks and poles if any term needs one."""
        self.shared = shared
        self.system = system = shared.system
        self.parameters = parameters
        self.runs = runs
        self.count = runs.stop - runs.start
        self.found = found
        self.frames = 0  # written so far
        assert system.plan.march
        self.march = system.plan.march
        time = shared.equations.array(np.array([self.march.start]))
        self.initial = system.initial(time, parameters, self.count)
        start = Point(self.initial, time, parameters)
        self.watch = MarchCheck(shared.check, system, start, self.march.start) if shared.check else None

    def write(self, states: Array) -> None:
        """Reads the next frames off states that have every run at the first time, then at the second, and so on."""
        times = len(states) // self.count
        for name, read in self.shared.readers.items():
            values = on_host(read(states))
            by_run = values.reshape(times, self.count, *values.shape[1:]).swapaxes(0, 1)
            self.found.values[name][self.runs, self.frames : self.frames + times] = by_run
        self.frames += times

    def finish(self, growth: ModeGrowth) -> None:
        """Notes the runs that the checks have flagged, and the finest mesh that any has asked for.

        `growth` has followed the modes that should grow, which the steps may have damped or the mesh not resolved.
        """
        found = self.found
        unresolved, finer = growth.unresolved()
        found.suspect[self.runs] |= growth.damped() | unresolved | (self.watch.flagged() if self.watch else False)
        found.amplifying[self.runs] = growth.amplifying()
        if finer and (found.finer is None or finer.size > found.finer.size):
            found.finer = finer


class _ExplicitMarch(_ChunkMarch):
    """Marches a chunk by the classical Runge-Kutta method, with a step that ends at each output time."""

    def run(self, rates: ExplicitRates, times: Floats, wanted: Floats, compiled: bool) -> None:
        """Steps through the `times`, which hold the `wanted` ones. A `compiled` step is fused into loops by torch."""
        parameters = self.parameters
        clock = self.shared.equations.array(times)[:, None]

        def step(time: Array, length: Array, *states: Array) -> list[Array]:
            return rk4(lambda t, y: rates(Point(y, t, parameters)), time, states, length)

        states = self.initial
        advance = step
        if compiled:
            from pdsl.numerics.fusion import fused

            advance = fused(step, 1 * clock[0], clock[1] - clock[0], *states)
        growth = ModeGrowth(self.shared, self.count, rk4_gain)
        spacing = ceil(len(times) / _LINEARISATIONS)
        for number, is_wanted in enumerate(np.isin(times, wanted)):
            if is_wanted:
                self.write(states[0])
            if self.frames == len(wanted):
                break
            self.shared.level.task.tick(f"step {number + 1} of {len(times) - 1}, for {self.count} runs")
            if number % spacing == 0:
                point = Point(states, clock[number], parameters)
                point = point._replace(states=[*states, rates(point)[-1]])
                steps = np.diff(times[number : number + spacing + 1])
                growth.add(point, self.system.linearise(point), float(steps.mean()), len(steps))
            # The time is copied, since a compiled step is specialised to where a view starts.
            states = advance(1 * clock[number], clock[number + 1] - clock[number], *states)
            if self.watch:
                self.watch.add(Point(states, clock[number + 1], parameters), times[number + 1 : number + 2])
        self.finish(growth)


class _ImplicitMarch(_ChunkMarch):
    """Marches a chunk by Radau IIA steps.

    Arrays of one step's stages are (stages, runs * unknowns), and a `Point` has all runs at each stage in turn.
    """

    def __init__(self, shared: SharedPass, parameters: RunParameters, runs: slice, found: PassValues) -> None:
        """Prepares the Radau method, and `switches`, which evaluates the levels of the switches if there are any."""
        super().__init__(shared, parameters, runs, found)
        self.method = radau(shared.level.stages).like(self.initial[0])
        self.start = [state.reshape(-1) for state in self.initial]  # of the next step, with its lower derivatives
        self.jacobian: Linearisation | None = None
        self.middle: Point  # at which the last step was linearised
        levels = switch_levels(self.system.plan)
        self.switches = self.system.sampler(levels, pointwise=False) if levels else None

    def run(self, times: Floats, wanted: Floats) -> None:
        """Steps through the `times`, and interpolates the `wanted` ones."""
        direction = np.sign(times[-1] - times[0])
        if wanted[0] == times[0] and 0 not in self.march.orders.values():  # an algebraic field has no first value
            self.write(self.initial[0])
        growth = ModeGrowth(self.shared, self.count, radau_gain(self.method.stages))
        slope = 0 * self.start[0]
        time = float(times[0])
        for number, stop in enumerate(times[1:].tolist(), 1):
            cuts = 0
            end = stop
            while time != stop and self.frames < len(wanted):
                self.shared.level.task.tick(f"step {number} of {len(times) - 1}, for {self.count} runs")
                stages = self._step(time, end, slope)
                if not np.isfinite(on_host(stages.states[0][-self.count :, 0])).any():
                    return
                kinks = self._unseen_kinks(time, stages)
                if kinks.any() and cuts < _MOST_CUTS:
                    cuts += 1
                    end = time + _PAST_THE_KINK * kinks.max() * (end - time)
                    continue
                self.found.suspect[self.runs] |= kinks > 0
                assert self.jacobian
                growth.add(self.middle, self.jacobian, end - time)
                if self.watch:
                    self.watch.add(stages, time + (end - time) * self.method.fractions)
                states = [state.reshape(self.method.stages, -1) for state in stages.states]
                passed = wanted[self.frames : np.searchsorted(direction * wanted, direction * end, "right")]
                if len(passed):
                    values = self.method.interpolate(states[0], (passed - time) / (end - time))
                    self.write(values.reshape(-1, self.system.size))
                self.start = [state[-1] for state in states[:-1]]
                slope = states[1][-1]
                time = end
                end = stop
        self.finish(growth)

    def _point(self, states: Sequence[Array], times: Floats) -> Point:
        """The `Point` with these states, whose batch has every run at each of the times in turn."""
        parameters = self.parameters
        if self.count > 1 and len(times) > 1:
            parameters = select_runs(parameters, np.tile(np.arange(self.count), len(times)))
        clock = self.shared.equations.array(np.repeat(times, self.count))
        return Point([state.reshape(-1, self.system.size) for state in states], clock, parameters)

    def _step(self, time: float, end: float, slope: Array) -> Point:
        """Solves for the stages of a step, from a guess along the slope, with the Jacobian at that guess."""
        method = self.method
        system = self.system
        step = end - time
        times = time + step * np.minimum(method.fractions, 1 - _INSIDE)
        guess = like(step * method.fractions, slope)[:, None] * slope
        middle = slice(method.stages // 2, method.stages // 2 + 1)
        self.middle = self._point([state[middle] for state in method.states(self.start, guess, step)], times[middle])
        if self.jacobian is None or not system.has_constant_jacobian:
            self.jacobian = system.linearise(self.middle)
        shifted = self.shared.equations.factor(self.jacobian, method.shifts / step, self.shared.allowed)
        solve = method.decoupled(lambda right: shifted(right.reshape(-1, system.size)).reshape(right.shape))
        stages = self._point([], times)

        def at(increments: Array) -> Point:
            states = method.states(self.start, increments.reshape(method.stages, -1), step)
            return stages._replace(states=[state.reshape(-1, system.size) for state in states])

        def correct(increments: Array) -> Array:
            return solve(system.residual(at(increments)).reshape(method.stages, -1)).reshape(increments.shape)

        shape = (method.stages, self.count, system.size)
        return at(self.shared.iterate(correct, guess.reshape(shape), self.start[0].reshape(shape[1:])))

    def _unseen_kinks(self, time: float, stages: Point) -> Floats:
        """For each run, the share of the step at which the solution sets off a switch before the first stage, or zero.

        All stages lie beyond such a switch, so no pass shows its error. Its level is interpolated along the chord.
        """
        shares = np.zeros(self.count)
        if self.switches is None:
            return shares
        orders = self.system.spread(self.march.orders)
        states = []
        for order, values in enumerate(stages.states):
            first_stage = values[: self.count]
            start = first_stage
            if order < len(self.start):  # what is free to jump at the start is taken from the first stage
                has_state = like((orders > order).astype(float), values)
                start = has_state * self.start[order].reshape(self.count, -1) + (1 - has_state) * first_stage
            states.append(join([start, first_stage], 0))
        point = self._point(states, np.array([time, float(stages.time[0])]))
        for level in self.switches.values(point):
            before, after = np.broadcast_to(np.ravel(on_host(level)), 2 * self.count).reshape(2, -1)
            places = self.method.fractions[0] * before / (before - after)
            shares = np.maximum(shares, np.where((before * after < 0) & (places > _AT_THE_START), places, 0.0))
        return shares
