"""From a problem to an identifier: simulate, train, calibrate."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from pdsl import defaults
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement, Unknown
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.files import FilePath, checked_output
from pdsl.solvers.batches.draws import check_ranges
from pdsl.solvers.batches.layout import OutputLayout, chosen, make_layout, time_of, whole_number
from pdsl.solvers.batches.noise import StatedNoise, is_none
from pdsl.solvers.batches.runs import MEMORY_GB, Runs, from_dataset, open_dataset
from pdsl.solvers.batches.simulation import Watcher, generate, start
from pdsl.solvers.identifiers.calibration import calibrate
from pdsl.solvers.identifiers.dataset import FEWEST_RUNS, WindowDataset
from pdsl.solvers.identifiers.identifier import Identifier
from pdsl.solvers.identifiers.learner import Recipe
from pdsl.solvers.identifiers.recipes import build, reads_frames, recipe_named
from pdsl.solvers.identifiers.storage import read_checkpoint, write_checkpoint
from pdsl.solvers.identifiers.training_loop import TrainingLoop, TrainingState

Names = str | Sequence[str] | None

_SIMULATING, _STEPPING, _CALIBRATING = 0.35, 0.72, 0.06  # shares of the budget: at most, as planned, and kept back
_RUN_SECONDS = (0.0, 0.02, 0.3, 6.0)  # on a slow core, by the dimensions of space
_MOST_STEPS = 200_000
_MOST_SERIES = 200_000  # values in a window


@one_blas_thread()
def train(
    statement: Statement,
    method: str = "cnn",
    *,
    window: int | None = None,
    dt: float | None = None,
    grid: Any = None,
    sensors: Any = None,
    observed: Names = None,
    targets: Names = None,
    noise: Any = None,
    runs: int | None = None,
    data: Any = None,
    steps: int | None = None,
    checkpoint: FilePath | None = None,
    memory_gb: float = MEMORY_GB,
    tol: float = defaults.TOL,
    seed: int = defaults.SEED,
    max_seconds: float = defaults.MAX_SECONDS,
    device: str = defaults.DEVICE,
    progress: Watcher = None,
) -> Identifier:
    began, recipe = time.monotonic(), recipe_named(method)
    task, group = start(recipe.name, tol, seed, max_seconds, device, progress)
    check_ranges(statement)
    if time_of(statement) is None:
        raise ProblemError("an identifier reads a stretch of time, and this problem is steady. Fit it with 'solve'.")
    steps = None if steps is None else whole_number("steps", steps, 1)
    if steps is None and not math.isfinite(max_seconds):
        raise ProblemError("give max_seconds a finite budget, or give the number of steps.")
    given = (
        None if data is None else _given_runs(statement, data, memory_gb, dt=dt, grid=grid, sensors=sensors, runs=runs)
    )
    layout = given.layout if given else make_layout(statement, dt, grid, sensors)
    observed, targets = chosen("fields", observed, layout.fields), chosen("unknowns", targets, list(statement.unknowns))
    window, can_predict = _checked_window(recipe, layout, window), partial(_can_predict, recipe, layout)
    _check_targets(statement, targets, can_predict, given)
    if not is_none(noise):
        StatedNoise(statement, replace(layout, fields=observed), noise)  # refuses a faulty one before any work

    asked = [
        statement.source,
        recipe.name,
        layout.to_json(),
        window,
        observed,
        targets,
        str(noise),
        task.seed,
        task.tol,
    ]
    settings = hashlib.sha256(json.dumps(asked, default=lambda value: value.tolist()).encode()).hexdigest()
    path = None if checkpoint is None else checked_output(checkpoint, [".nc"])
    saved, tensors = read_checkpoint(path) if path and path.exists() else ({}, {})
    if saved and saved["settings"] != settings:
        raise ProblemError(f"{path} is from a training with another problem or other settings. Name another file.")

    if given is None:
        count = saved.get("runs") or runs or _usual_runs(layout, max_seconds)
        patient = replace(task, deadline=task.deadline + 2 * max_seconds + 60)
        enough_at = math.inf if saved or runs else began + _SIMULATING * max_seconds
        stream = np.random.SeedSequence([task.seed, 1])  # not that of `simulate`, whose runs are then unseen ones
        count = whole_number("runs", count, FEWEST_RUNS, 1e7)
        given = generate(statement, layout, count, stream, patient, group, memory_gb, True, enough_at)
    examples = WindowDataset(statement, given, window, observed, targets, can_predict, noise)
    learner = build(examples.design, recipe, task.seed, task.device)
    planned = steps or int(np.clip(_STEPPING * max_seconds / learner.step_seconds, 1, _MOST_STEPS))
    with torch.no_grad():
        learner.prepare(examples, np.random.default_rng([task.seed, 5]), planned)
    loop = TrainingLoop(learner, examples, saved["course"]["steps"] if saved else planned, task, group)
    if saved:
        loop.restore(TrainingState(**saved["course"]), tensors)
    drawn = given.notes.get("drawn")

    def save() -> None:
        if path and not group.rank:
            write_checkpoint(path, {"settings": settings, "runs": drawn, "course": asdict(loop.course)}, loop.tensors())

    with torch.enable_grad():
        loop.run(began + (1 - _CALIBRATING) * max_seconds, save)
    task.report("calibrating on unseen runs")
    with torch.no_grad():
        count = max(96, int(min(0.03 * loop.course.steps * recipe.batch, 8192, 2e7 / math.prod(examples.design.shape))))
        calibration, detector, errors = calibrate(learner, examples, count, task.seed)
    report = {"runs": len(given.values), "steps": loop.course.step, "ended": loop.course.ended, "errors": errors}
    report |= {"diverged": given.notes.get("diverged", 0), "history": loop.course.history}
    return Identifier(learner, calibration, detector, report | {"seconds": time.monotonic() - began})


def _given_runs(statement: Statement, data: Any, memory_gb: float, **settings: Any) -> Runs:
    if names := [name for name, value in settings.items() if value is not None]:
        raise ProblemError(f"the data already decide {' and '.join(names)}. Leave that out.")
    if isinstance(data, str | os.PathLike):
        with open_dataset(data) as dataset:
            return from_dataset(statement, dataset, memory_gb)
    if not hasattr(data, "data_vars"):
        raise ProblemError("data is what 'simulate' returns, or the file that it wrote.")
    return from_dataset(statement, data, memory_gb)


def _checked_window(recipe: Recipe, layout: OutputLayout, window: Any) -> int:
    frames = len(layout.times)
    if frames < (8 if reads_frames(recipe) else 4):
        raise ProblemError(f"a run has only {frames} times. Give a shorter dt.")
    if not reads_frames(recipe):
        window = whole_number("window", min(100, frames) if window is None else window, 4, frames)
        if window * math.prod(layout.frame) > _MOST_SERIES or math.prod(layout.frame) > 256:
            raise ProblemError(f"'{recipe.name}' reads a few series. Give sensors or a small grid, or use 'convlstm'.")
        return window
    if layout.sensors or len(layout.grid) not in (1, 2):
        raise ProblemError(f"'{recipe.name}' reads frames in one or two dimensions of space. Use 'cnn'.")
    if min(layout.places.values()) < 8:
        raise ProblemError(f"'{recipe.name}' needs a grid of at least 8 points a side.")
    return whole_number("window", min(10, frames // 2) if window is None else window, 4, frames // 2)


def _can_predict(recipe: Recipe, layout: OutputLayout, unknown: Unknown) -> bool:
    return not reads_frames(recipe) or set(unknown.of) <= set(layout.grid)


def _check_targets(
    statement: Statement, targets: Sequence[str], can_predict: Callable[[Unknown], bool], given: Runs | None
) -> None:
    for name in targets:
        if not can_predict(unknown := statement.unknowns[name]):
            message = f"frames give constants and functions of space, which {name} is not. Use 'cnn', or set targets."
            raise ProblemError(message, unknown.origin)
        if given and name not in given.truths:
            raise ProblemError(f"the data do not say what {name} was in each run.")


def _usual_runs(layout: OutputLayout, budget: float) -> int:
    """As many as memory and a fifth of the budget allow."""
    values, seconds = len(layout.times) * math.prod(layout.frame), _RUN_SECONDS[min(len(layout.grid), 3)]
    by_time = 0.2 * budget / (seconds + 1e-7 * values + 1e-4)
    return int(np.clip(min(by_time, 2e8 / values if layout.grid else 6.2e7 / values), 40, 50_000))
