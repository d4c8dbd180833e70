"""`simulate`: many runs of a problem, with its unknowns drawn at random.

A run is the solution for one draw. A frame is the values at one output time. A chunk is the runs that are solved
together. A run has settled if it has all but stopped moving by its end. The `group` is the processes that `torchrun`
has started, or this one alone.
"""

from __future__ import annotations

import json
import math
import time
from concurrent.futures import Executor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pdsl import defaults
from pdsl.fields.base import Floats
from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import Statement
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.files import FilePath, checked_output
from pdsl.solvers.base import Progress, Solver, Task, Watcher
from pdsl.solvers.batches.datasets import to_dataset, write_dataset
from pdsl.solvers.batches.draws import axes_of, check_ranges, draw, sampled
from pdsl.solvers.batches.layout import OutputLayout, make_layout, whole_number
from pdsl.solvers.batches.noise import StatedNoise, is_none
from pdsl.solvers.batches.outcomes import outcomes
from pdsl.solvers.batches.parameters import RunParameters, select_runs
from pdsl.solvers.batches.process_group import ProcessGroup, join_process_group
from pdsl.solvers.batches.runs import MEMORY_GB, Runs, allocate, blocks
from pdsl.solvers.batches.sharing import explained
from pdsl.solvers.batches.simulator import Simulator
from pdsl.solvers.methods import with_default_tol
from pdsl.solvers.settings import make_task

if TYPE_CHECKING:
    import xarray


MOST_RUNS = 1e7  # beyond which a count is more likely a slip

_ODE_RUNS = 2048  # in one chunk; more fall out of the cache
_GRID_VALUES = 2e4  # a chunk's runs times the values in a frame, for the same reason
_GRID_RUNS = (8, 64)  # in a chunk: enough to hide the cost of a call, and few enough for `enough_at` to be heard
_WIDER_ON_A_DEVICE = 8  # times as many runs in a chunk, since there a launch costs more than its arithmetic
_SEPARATE_RUNS = 256  # in a chunk of runs that are solved one by one, to keep many workers busy


@one_blas_thread()
def simulate(
    statement: Statement,
    runs: int,
    dt: float | None = None,
    *,
    grid: Any = None,
    sensors: Any = None,
    noise: Any = None,
    keep_settled: bool = False,
    output: FilePath | None = None,
    memory_gb: float = MEMORY_GB,
    tol: float = defaults.TOL,
    seed: int = defaults.SEED,
    max_seconds: float = defaults.MAX_SECONDS,
    device: str = defaults.DEVICE,
    progress: Watcher = None,
    method: str | Solver = defaults.METHOD,
    executor: Executor | None = None,
) -> xarray.Dataset:
    """Draws the unknowns so many times, solves each run, and returns them as a Dataset.

    It has each field along `run`, time and space, and each unknown along `run`. Runs that diverge are left out. So are
    those that settle, unless most do or `keep_settled` is set.
    """
    task, group = start("simulate", tol, seed, max_seconds, device, progress)
    check_ranges(statement)
    task = with_default_tol(statement, method, task)
    layout = make_layout(statement, dt, grid, sensors)
    count = whole_number("runs", runs, 1, MOST_RUNS)
    stated = None if is_none(noise) else StatedNoise(statement, layout, noise)
    target = None if output is None or group.rank else checked_output(output, [".nc"])
    draws, errors = np.random.SeedSequence(task.seed).spawn(2)
    made = generate(
        statement, layout, count, draws, task, group, memory_gb, keep_settled, method=method, executor=executor
    )
    if stated:
        generator = np.random.default_rng(errors)
        for part in (made.values[block] for block in blocks(made.values)):
            part[...] = stated.drawn(part, layout.times[None], generator)
    notes = {**made.notes, "seed": task.seed, "tol": task.tol, "problem": json.dumps(statement.source)}
    dataset = to_dataset(statement, replace(made, notes=notes))
    if target:
        write_dataset(target, dataset)
    return dataset


def start(
    name: str, tol: Any, seed: Any, max_seconds: Any, device: Any, progress: Watcher
) -> tuple[Task, ProcessGroup]:
    """Checks the user's settings, starts the clock, and joins any processes that `torchrun` has started."""
    task = make_task(tol, seed, max_seconds, device)
    group = join_process_group(task.device)
    if progress and not group.rank:
        task = replace(task, report=lambda activity: progress(Progress(name, activity, None)))
    return replace(task, device=group.device), group


def generate(
    statement: Statement,
    layout: OutputLayout,
    count: int,
    seed: np.random.SeedSequence,
    task: Task,
    group: ProcessGroup,
    memory_gb: float,
    keep_settled: bool,
    enough_at: float = math.inf,
    method: str | Solver = defaults.METHOD,
    executor: Executor | None = None,
) -> Runs:
    """Draws that many runs, solves them, and drops those that diverge or, unless `keep_settled`, come to rest.

    Once `time.monotonic()` has passed `enough_at`, no more are begun.

    `memory_gb` is the size beyond which the runs are kept in a temporary file. The result's `notes` count the runs
    that were drawn, that diverged, that settled and that were dropped. If errors outgrow `tol`, as in
    chaos, they say when.
    """
    with explained(task):
        simulator = Simulator(statement, layout, task, audited=True, method=method, executor=executor)
        values = allocate((count, len(layout.times), *layout.frame), memory_gb)
        drawn = draw(statement, simulator.intervals, count, seed)
        simulator.expect(drawn)
        while True:
            values = _filled(simulator, drawn, values, group, enough_at)
            diverged, settled = outcomes(values, has_gaps=not statement.is_box or bool(statement.placing))
            if diverged.all():
                reason = simulator.solver.failure or "Narrow the ranges, or solve one run to see why."
                raise ConvergenceError(f"All {len(values)} runs diverged. {reason}")
            if simulator.passes_audit(drawn, values, np.flatnonzero(~diverged)):
                break
    # Where most runs come to rest, that is what the problem does, and their approach to it is the data.
    dropping = not keep_settled and settled.sum() <= (~diverged).sum() / 2
    kept = np.flatnonzero(~(diverged | (settled & dropping)))
    for place in np.flatnonzero(kept != np.arange(len(kept))):
        values[place] = values[kept[place]]
    axes = {name: axes_of(unknown, layout, simulator.intervals) for name, unknown in statement.unknowns.items()}
    truths = {
        name: sampled(statement, statement.unknowns[name], v, axes[name])
        for name, v in select_runs(drawn, kept).items()
    }
    notes: dict[str, Any] = {"drawn": len(values), "diverged": int(diverged.sum()), "settled": int(settled.sum())}
    if simulator.accurate_until is not None:
        notes["accurate_until"] = simulator.accurate_until
    return Runs(layout, values[: len(kept)], truths, axes, kept, notes | {"dropped": len(values) - len(kept)})


def _filled(
    simulator: Simulator, drawn: RunParameters, values: Floats, group: ProcessGroup, enough_at: float
) -> Floats:
    """Solves the drawn runs into `values`, and returns the part that was filled when the clock passed `enough_at`.

    The processes take turns at chunks whose size does not depend on their number.
    """
    layout = simulator.layout
    count = len(values)
    wider = 1 if simulator.task.device == "cpu" else _WIDER_ON_A_DEVICE
    if simulator.explicit:
        size = wider * _ODE_RUNS
    elif simulator.solver.passes is None and enough_at == math.inf:
        size = _SEPARATE_RUNS
    else:
        size = wider * int(np.clip(_GRID_VALUES / math.prod(layout.frame), *_GRID_RUNS))
    for first in range(0, count, size * group.size):
        chunks = [slice(at, min(at + size, count)) for at in range(first, count, size)[: group.size]]
        for chunk in chunks[group.rank : group.rank + 1]:
            simulator.fill(select_runs(drawn, chunk), values[chunk])
        for owner, chunk in enumerate(chunks):
            group.share(values[chunk], owner)
            if simulator.explicit:
                simulator.explicit.check_digits(select_runs(drawn, chunk), layout.times, values[chunk])
        simulator.task.report(f"{chunk.stop:,} of {count:,} runs")
        if group.largest(time.monotonic() > enough_at):
            return values[: chunk.stop]
    return values
