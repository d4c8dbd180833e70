"""One pass over a batch: implicit or explicit steps, or Newton's method, on a frozen grid."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from math import ceil

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.grid.jacobian import Jacobian
from pdsl.compiler.grid.rates import Rates
from pdsl.compiler.grid.system import System
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import like, on_host, sum_into
from pdsl.numerics.explicit import RK4_REACH, rk4
from pdsl.numerics.fusion import fused
from pdsl.numerics.linear import factor_sparse
from pdsl.numerics.polynomials import basis, subdivided
from pdsl.numerics.radau import Radau, radau
from pdsl.solvers.batches.audit import Axes
from pdsl.solvers.batches.check import MarchCheck, RunCheck
from pdsl.solvers.batches.growth import LostGrowth, radau_gain, rk4_gain
from pdsl.solvers.batches.parameters import Tensors, each, extremes, run_count, some
from pdsl.solvers.collocation.fixed_steps import spectral_radius
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult

_CHUNK_BYTES = 2e8
_DENSE_SIZE = 250  # unknowns; larger matrices are factorised as sparse ones, on the host
_EXPLICIT_STEPS = 60  # that cost as much as one implicit step
_WORTH_COMPILING = 1e9  # updates of an unknown
_ITERATIONS = 30
_LINEARISATIONS = 16  # in a march by explicit steps, each of which costs far less than one


def tensor(level: Level, values: Floats) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values).copy(), dtype=torch.float64, device=level.task.device)


def march_batch(
    level: Level,
    system: System,
    parameters: Tensors,
    axes: Axes,
    pilots: Sequence[PassResult],
    split: int,
    compiled: bool | None,
    check: RunCheck,
) -> dict[str, Tensor]:
    """Steps as short as any pilot's, cut in `split`. Implicit ones gain stages before they are cut.

    A run is NaN if it fails, if the `check` flags it, or if the steps damp what should grow in it.
    """
    march = level.plan.march
    assert march
    order = 1 if march.end > march.start else -1
    edges = common_steps(level, pilots)
    wanted = axes[march.coordinate][::order]
    if not any(check.unstated) and (rates := _explicit_rates(system)):
        longest = _stable_step(rates, system, parameters, pilots)
        if abs(march.end - march.start) / longest < _EXPLICIT_STEPS * len(edges):
            cuts = np.ceil(np.maximum(np.diff(edges) / longest, level.task.tol**-0.2)).astype(int)
            times = np.union1d(subdivided(edges, cuts * split), wanted)[::order]
            if compiled is None:
                compiled = len(times) * run_count(parameters) * system.size > _WORTH_COMPILING
            values = _explicit(level, rates, system, parameters, axes, times, wanted, compiled, check)
            return _ordered(system, values, order)
    times = subdivided(edges, np.full(len(edges) - 1, max(split // 2, 1)))[::order]
    parts = [
        _implicit(level, system, chunk, axes, times, wanted, check)
        for chunk, _ in chunks(system, parameters, level.stages)
    ]
    return _ordered(system, {name: torch.cat([part[name] for part in parts]) for name in parts[0]}, order)


def settle_batch(
    level: Level, system: System, parameters: Tensors, axes: Axes, starts: Floats, check: RunCheck
) -> dict[str, Tensor]:
    parts = []
    for chunk, runs in chunks(system, parameters, 1):
        parts.append(state := newton(level, system, chunk, tensor(level, starts[runs])))
        state[like(check.of_states(system, Point([state], parameters=chunk)), state)] = torch.nan
    return _sample(system, torch.cat(parts), axes)


def newton(
    level: Level,
    system: System,
    parameters: Tensors,
    start: Tensor,
    screened: Callable[[Tensor], Tensor] = lambda correction: correction,
) -> Tensor:
    """The steady state of each run, or NaN. Every correction passes through `screened`."""

    def correct(state: Tensor) -> Tensor:
        level.task.tick(f"Newton's method, for {len(state)} runs")
        point = Point([state], parameters=parameters)
        return screened(factored(system.linearise(point), np.zeros(1))(system.residual(point)))

    return _iterate(level, system, correct, start, 0 * start)


def common_steps(level: Level, pilots: Sequence[PassResult]) -> Floats:
    assert level.plan.march
    name = level.plan.march.coordinate
    taken = [max((field.breaks(name) for field in pilot.fields.values()), key=len) for pilot in pilots]
    places = np.unique(np.concatenate(taken))
    stops = feature_edges(level.plan.statement)[name]
    lengths = np.min([np.diff(edges)[np.searchsorted(edges, places[1:]) - 1] for edges in taken], axis=0)
    count = np.append(0, np.cumsum(np.diff(places) / lengths))
    marks = np.interp(stops, places, count)
    inner = [np.linspace(low, high, ceil(high - low - 1e-6) + 1)[1:-1] for low, high in pairwise(marks)]
    return np.union1d(stops, np.interp(np.concatenate(inner), count, places))


def _explicit_rates(system: System) -> Rates | None:
    try:
        return Rates(system)
    except Unsupported:
        return None


def _stable_step(rates: Rates, system: System, parameters: Tensors, pilots: Sequence[PassResult]) -> float:
    """From the stiffest of the runs, in a few of the pilots' states."""
    march = system.plan.march
    plan = system.plan
    assert march
    values = each(parameters, on_host)
    runs = extremes(values)
    radius = 0.0
    for time in np.linspace(march.start, march.end, 4):
        places = [
            {**dict(zip(plan.grid, (a.points for a in system.axes[n]))), march.coordinate: np.array([time])}
            for n in plan.fields
        ]
        for run, pilot in zip(sorted(runs), [*pilots] * len(runs)):
            fields = [pilot.fields[name] for name in plan.fields]
            state = np.concatenate([f.on_grid([at[c] for c in f.coordinates]).ravel() for f, at in zip(fields, places)])
            states = [state[None], *[0 * state[None]] * (march.depth - 1)]
            point = Point(states, np.array([time]), some(values, [run]))
            radius = max(radius, spectral_radius(rates, point))
    return 0.7 * RK4_REACH / radius if radius else np.inf


def _explicit(
    level: Level,
    rates: Rates,
    system: System,
    parameters: Tensors,
    axes: Axes,
    times: Floats,
    wanted: Floats,
    compiled: bool,
    check: RunCheck,
) -> dict[str, Tensor]:
    clock = tensor(level, times)[:, None]
    states = system.initial(clock[0], parameters, run_count(parameters))

    def step(time: Tensor, length: Tensor, *states: Tensor) -> list[Tensor]:
        return rk4(lambda t, y: rates(Point(y, t, parameters)), time, states, length)

    advance = fused(step, clock[0].clone(), clock[1] - clock[0], *states) if compiled else step
    kept = np.isin(times, wanted)
    frames = []
    watch = MarchCheck(check, system, Point(states, clock[0], parameters), times[0]) if check else None
    lost = LostGrowth(len(states[0]), rk4_gain)
    spacing = ceil(len(times) / _LINEARISATIONS)
    for number in range(len(times)):
        if number % spacing == 1 % spacing and number:
            point = Point(states, clock[number - 1], parameters)
            jacobian = system.linearise(point._replace(states=[*states, rates(point)[-1]]))
            lost.add(jacobian, float(np.diff(times[number - 1 : number + spacing]).mean()), spacing)
        if number:
            level.task.tick(f"step {number} of {len(times) - 1}, for {len(states[0])} runs")
            states = advance(clock[number - 1].clone(), clock[number] - clock[number - 1], *states)
            if watch:
                watch.add(Point(states, clock[number], parameters), times[number : number + 1])
        if kept[number]:
            frames.append(_sample(system, states[0], axes))
            if len(frames) == len(wanted):
                break
    return _without_flagged(
        {name: torch.stack([frame[name] for frame in frames], 1) for name in frames[0]}, lost, watch
    )


def _implicit(
    level: Level,
    system: System,
    parameters: Tensors,
    axes: Axes,
    times: Floats,
    wanted: Floats,
    check: RunCheck,
) -> dict[str, Tensor]:
    first = tensor(level, times[:1])
    runs = run_count(parameters)
    method = radau(level.stages).like(first)
    repeated = some(parameters, np.tile(np.arange(runs), level.stages))
    initial = system.initial(first, parameters, runs)
    watch = MarchCheck(check, system, Point(initial, first, parameters), times[0]) if check else None
    start = [state.reshape(-1) for state in initial]
    lost = LostGrowth(runs, radau_gain(method.stages))
    direction = np.sign(times[-1] - times[0])
    owners = np.searchsorted(direction * times, direction * wanted) - 1
    slope = first.new_zeros(runs * system.size)
    frames = [{name: part[:, None] for name, part in _sample(system, start[0].reshape(runs, -1), axes).items()}]
    assert level.plan.march
    if 0 in level.plan.march.orders.values():  # an algebraic field has no value before the first step
        owners = owners.clip(0)
    frames = frames[: int(owners[0] < 0)]
    for number, (time, end) in enumerate(pairwise(times[: owners[-1] + 2])):
        level.task.tick(f"step {number + 1} of {len(times) - 1}, for {runs} runs")
        clock = first.new_tensor(time + (end - time) * np.minimum(method.fractions, 1 - 1e-12)).repeat_interleave(runs)
        guess = first.new_tensor(method.fractions * (end - time))[:, None] * slope
        increments = _stages(level, system, method, start, Point([], clock, repeated), float(end - time), guess, lost)
        states = method.states(start, increments, float(end - time))
        if watch:
            stages = [state.reshape(-1, system.size) for state in states]
            watch.add(Point(stages, clock, repeated), time + (end - time) * method.fractions)
        if (inside := wanted[owners == number]).size:
            # The stages alone give the values, since a constraint need not hold for the first state.
            weights = basis(method.nodes[1:], 2 * (inside - time) / (end - time) - 1)
            values = (first.new_tensor(weights) @ states[0]).reshape(len(inside), runs, -1).transpose(0, 1)
            sampled = _sample(system, values.reshape(runs * len(inside), -1), axes)
            frames.append({name: part.unflatten(0, (runs, len(inside))) for name, part in sampled.items()})
        start = [state[-1] for state in states[:-1]]
        slope = states[1][-1]
    return _without_flagged({name: torch.cat([frame[name] for frame in frames], 1) for name in frames[0]}, lost, watch)


def _without_flagged(values: dict[str, Tensor], lost: LostGrowth, watch: MarchCheck | None) -> dict[str, Tensor]:
    flagged = lost.flagged() | (watch.flagged() if watch else False)
    for part in values.values():
        part[like(flagged, part)] = torch.nan
    return values


def _stages(
    level: Level,
    system: System,
    method: Radau,
    start: Sequence[Tensor],
    stages: Point,
    step: float,
    guess: Tensor,
    lost: LostGrowth,
) -> Tensor:
    runs = len(start[0]) // system.size
    solve: list[Callable[[Tensor], Tensor]] = []

    def correct(increments: Tensor) -> Tensor:
        states = method.states(start, increments.reshape(method.stages, -1), step)
        point = stages._replace(states=[state.reshape(-1, system.size) for state in states])
        if not solve:
            middle = slice(method.stages // 2 * runs, (method.stages // 2 + 1) * runs)
            values = stages.parameters or {}
            at = Point([s[middle] for s in point.states], point.time[middle], some(values, middle))
            lost.add(jacobian := system.linearise(at), step)
            shifted = factored(jacobian, method.shifts / step)
            solve.append(method.decoupled(lambda right: shifted(right.reshape(-1, system.size)).reshape(right.shape)))
        residual = system.residual(point).reshape(method.stages, -1)
        return solve[0](residual).reshape(increments.shape)

    shape = (method.stages, runs, system.size)
    return _iterate(level, system, correct, guess.reshape(shape), start[0].reshape(shape[1:])).reshape(
        method.stages, -1
    )


def _iterate(level: Level, system: System, correct: Callable[[Tensor], Tensor], values: Tensor, base: Tensor) -> Tensor:
    """Runs that do not converge come back as NaN, and hold the others up no longer than the limit."""
    for _ in range(_ITERATIONS):
        correction = correct(values)
        values = values - correction
        whole = (base + values).reshape(-1, len(base), system.size)
        open_runs = []
        for name in system.plan.statement.fields:
            field, change = (part.reshape(whole.shape)[..., system.columns[name]] for part in (whole, correction))
            swing = field.amax((0, 2)) - field.amin((0, 2))
            open_runs.append(change.abs().amax((0, 2)) > 0.01 * level.target * swing + 1e-11 * field.abs().amax((0, 2)))
        unsettled = torch.stack(open_runs).any(0)
        if not unsettled.any():
            break
    return torch.where(unsettled[:, None], torch.nan, values)


def factored(jacobian: Jacobian, shifts: np.ndarray) -> Callable[[Tensor], Tensor]:
    """Inverts each run's matrix at each shift. Right-hand sides are (shifts * runs, unknowns)."""
    system = jacobian.system
    pattern = jacobian.pattern
    entries = jacobian.entries
    powers = like(shifts[:, None] ** np.arange(jacobian.depth), entries)
    values = (powers @ entries.to(powers.dtype)).transpose(0, 1).flatten(0, 1)
    if system.size > _DENSE_SIZE:
        sound = values.isfinite().all(1, keepdim=True)  # a run that has failed borrows another's matrix
        finite = on_host(torch.where(sound, values, values[sound.int().argmax()]))
        solve = factor_sparse(pattern.rows, pattern.columns, finite, system.size, system.partners)
        return lambda right: like(solve(on_host(right)), right)
    scales = 1 / sum_into(pattern.rows, values.abs(), system.size)
    matrices = values.new_zeros(len(values), system.size, system.size)
    matrices[:, pattern.columns, pattern.rows] = values * scales[:, pattern.rows]  # LAPACK's order
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrices.mT)
    return lambda right: torch.linalg.lu_solve(factors, pivots, (right * scales)[:, :, None])[:, :, 0]


def chunks(system: System, parameters: Tensors, stages: int) -> list[tuple[Tensors, slice]]:
    size = 24.0 * system.size * min(system.size, _DENSE_SIZE) * stages
    count = max(1, int(_CHUNK_BYTES / size))
    runs = run_count(parameters)
    parts = [slice(start, start + count) for start in range(0, runs, count)]
    return [(some(parameters, part), part) for part in parts]


def _sample(system: System, states: Tensor, axes: Axes) -> dict[str, Tensor]:
    found = {}
    for name in system.plan.statement.fields:
        values = system.values(states, name)
        for position, (coordinate, axis) in enumerate(zip(system.plan.fields[name].coordinates, system.axes[name]), 1):
            make = partial(axis.stencil, axes[coordinate])
            values = system.mesh.remember(("sample", name, coordinate), make).apply(values, position)
        found[name] = values
    return found


def _ordered(system: System, values: Mapping[str, Tensor], order: int) -> dict[str, Tensor]:
    """Moves the axis of time to its place among each field's coordinates."""
    assert system.plan.march
    name = system.plan.march.coordinate
    fields = system.plan.statement.fields
    return {
        field: (part if order > 0 else part.flip(1)).movedim(1, 1 + fields[field].index(name))
        if name in fields[field]
        else part[:, -1]
        for field, part in values.items()
    }
