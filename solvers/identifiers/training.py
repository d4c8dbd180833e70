"""From a problem to an identifier: simulate, train, calibrate.

An identifier is a network that estimates a problem's unknowns (its targets) from measurements. A run is one simulation
with randomly drawn unknowns, a frame is its fields at one time, and a window is the consecutive frames that the network
reads at once. `layout` has a run's times, places and fields. A recipe is a named network with its settings, and one
that "reads frames" takes whole grids, not a few time series. The budget is `max_seconds`.
"""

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
from pdsl.solvers.base import Watcher
from pdsl.solvers.batches.datasets import from_dataset, open_dataset
from pdsl.solvers.batches.draws import check_ranges
from pdsl.solvers.batches.layout import OutputLayout, chosen, make_layout, whole_number
from pdsl.solvers.batches.noise import StatedNoise, is_none
from pdsl.solvers.batches.runs import MEMORY_GB, Runs, blocks
from pdsl.solvers.batches.simulation import MOST_RUNS, generate, start
from pdsl.solvers.identifiers.calibration import calibrate
from pdsl.solvers.identifiers.dataset import FEWEST_RUNS, WindowDataset
from pdsl.solvers.identifiers.identifier import Identifier
from pdsl.solvers.identifiers.learner import Recipe, Stream
from pdsl.solvers.identifiers.recipes import build, reads_frames, recipe_named
from pdsl.solvers.identifiers.storage import read_checkpoint, write_checkpoint
from pdsl.solvers.identifiers.training_loop import TrainingLoop, TrainingState

Names = str | Sequence[str] | None

# Shares of the budget of time.
_SIMULATING = 0.35  # at most
_PLANNED_SIMULATING = 0.2
_STEPPING = 0.72  # as planned
_CALIBRATING = 0.06  # kept back

_GRACE_SECONDS = 60  # beyond three budgets, for the first chunk of runs, without which there is nothing to return
_RUN_SECONDS = (0.0, 0.02, 0.3, 6.0)  # on a slow core, by the dimensions of space
_VALUE_SECONDS = 1e-7  # for each recorded value
_DRAW_SECONDS = 1e-4  # for any run
_GRID_VALUES = 2e8  # in all runs: 1.6 GB, which stays below the default memory_gb
_SERIES_VALUES = 6.2e7  # 0.5 GB: a little more than the paper's 15 million states of three fields
_USUAL_RUNS = (40, 50_000)  # the least that calibration can use, and more than a training visits
_MOST_STEPS = 200_000  # beyond which these small networks gain nothing
_CALIBRATION_SHARE = 0.03  # of the windows seen in training, which takes about the time that is kept back
_CALIBRATION_WINDOWS = (96, 8192)  # enough for the 95% level, and for the 99.7% level in each class of noise
_CALIBRATION_VALUES = 2e7  # held at once

_STEADY = ("cnn", "convlstm")  # the papers' networks scale along time, or forecast it
_SERIES_WINDOW = 100  # frames by default, as in the papers
_FRAME_WINDOW = 10
_LEAST_WINDOW = 4  # frames, for a difference that shows the noise
_LEAST_SIDE = 8  # points of a grid, which the encoder halves three times
_MOST_SERIES = 200_000  # values in a window, and
_MOST_CHANNELS = 256  # in a frame, beyond which the whitening of patches takes too long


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
    """Simulates runs unless `data` are given, trains the named network on them, and calibrates it.

    `dt`, `grid` and `sensors` say when and where a run is recorded, `observed` which fields the network reads, and
    `noise` what is added to them. `runs` and `steps` override the counts that the budget gives. A `checkpoint` is
    resumed if it exists: it holds digests of the "settings" and of any "data", the number of "runs" drawn, and as
    "course" the state of the training loop.
    """
    began = time.monotonic()
    recipe = recipe_named(method)
    task, group = start(recipe.name, tol, seed, max_seconds, device, progress)
    check_ranges(statement)
    steps = None if steps is None else whole_number("steps", steps, 1)
    runs = None if runs is None else whole_number("runs", runs, FEWEST_RUNS, MOST_RUNS)
    if steps is None and not math.isfinite(max_seconds):
        raise ProblemError("give max_seconds a finite budget, or give the number of steps.")
    given = (
        None if data is None else _given_runs(statement, data, memory_gb, dt=dt, grid=grid, sensors=sensors, runs=runs)
    )
    layout = given.layout if given else make_layout(statement, dt, grid, sensors)
    observed = chosen("fields", observed, layout.fields)
    targets = chosen("unknowns", targets, list(statement.unknowns))
    window = _checked_window(recipe, layout, window)
    can_predict = partial(_can_predict, recipe, layout)
    _check_targets(statement, targets, can_predict, given)
    if not is_none(noise):
        StatedNoise(statement, replace(layout, fields=observed), noise)  # refuses a faulty one before any work

    asked = [statement.source, recipe.name, layout.to_json(), window, observed, targets, str(noise)]
    settings = _digest([*asked, task.seed, task.tol])
    path = None if checkpoint is None else checked_output(checkpoint, [".nc"])
    saved, tensors = read_checkpoint(path) if path and path.exists() else ({}, {})
    if saved and saved["settings"] != settings:
        raise ProblemError(f"{path} is from a training with another problem or other settings. Name another file.")
    # Other runs would be split otherwise, and the error bars be measured on runs that the network has learnt.
    source = _digest_of_runs(given) if path and given else None
    if saved and (saved.get("data", source) != source or runs not in (None, saved["runs"])):
        raise ProblemError(f"{path} is from a training on other runs. Name another file.")

    on_cpu = torch.device(task.device).type == "cpu"  # on any other device, the clock alone tells how much fits
    if given is None:
        count = saved.get("runs") or runs or _usual_runs(layout, max_seconds if on_cpu else math.inf)
        patient = replace(task, deadline=task.deadline + 2 * max_seconds + _GRACE_SECONDS)
        enough_at = math.inf if saved or runs else began + _SIMULATING * max_seconds
        stream = np.random.SeedSequence([task.seed, Stream.RUNS])
        given = generate(statement, layout, count, stream, patient, group, memory_gb, True, enough_at)
    examples = WindowDataset(statement, given, window, observed, targets, can_predict, noise)
    learner = build(examples.design, recipe, task.seed, task.device)
    affordable = _STEPPING * max_seconds / learner.step_seconds if on_cpu else math.inf
    planned = steps or int(np.clip(affordable, 1, _MOST_STEPS))
    with torch.no_grad():
        learner.prepare(examples, np.random.default_rng([task.seed, Stream.SCALES]), planned)
    loop = TrainingLoop(learner, examples, saved["course"]["steps"] if saved else planned, task, group)
    if saved:
        loop.restore(TrainingState(**saved["course"]), tensors)
    drawn = given.notes.get("drawn")

    def save() -> None:
        if path and not group.rank:
            metadata = {"settings": settings, "data": source, "runs": drawn, "course": asdict(loop.state)}
            write_checkpoint(path, metadata, loop.tensors())

    with torch.enable_grad():
        loop.run(began + (1 - _CALIBRATING) * max_seconds, save, by_the_clock=not (steps or on_cpu))
    task.report("calibrating on unseen runs")
    with torch.no_grad():
        taken = loop.state.steps if on_cpu else loop.state.step
        count = _calibration_windows(taken * recipe.batch, math.prod(examples.design.shape))
        calibration, detector, errors = calibrate(learner, examples, count, task.seed)
    report = {"runs": len(given.values), "steps": loop.state.step, "ended": loop.state.ended, "errors": errors}
    report |= {"diverged": given.notes.get("diverged", 0), "history": loop.state.history}
    return Identifier(learner, calibration, detector, report | {"seconds": time.monotonic() - began})


def _digest(settings: Sequence[Any]) -> str:
    """A fingerprint, by which a checkpoint is known to be from the same training."""
    return hashlib.sha256(json.dumps(settings, default=lambda value: value.tolist()).encode()).hexdigest()


def _digest_of_runs(runs: Runs) -> str:
    """A fingerprint of the values and the unknowns of the user's own runs."""
    digest = hashlib.sha256()
    for values in (runs.values, *runs.truths.values()):
        for block in blocks(values):
            digest.update(np.ascontiguousarray(values[block]).data)
    return digest.hexdigest()


def _calibration_windows(windows_seen: int, window_size: int) -> int:
    """How many unseen windows to calibrate on, within the time and the memory that are left for it."""
    least, most = _CALIBRATION_WINDOWS
    return max(least, int(min(_CALIBRATION_SHARE * windows_seen, most, _CALIBRATION_VALUES / window_size)))


def _given_runs(statement: Statement, data: Any, memory_gb: float, **settings: Any) -> Runs:
    """The user's own runs, from a Dataset or a file. The `settings` that they decide must be left out."""
    if names := [name for name, value in settings.items() if value is not None]:
        raise ProblemError(f"the data already decide {' and '.join(names)}. Leave that out.")
    if isinstance(data, str | os.PathLike):
        with open_dataset(data) as dataset:
            return from_dataset(statement, dataset, memory_gb)
    if not hasattr(data, "data_vars"):
        raise ProblemError("data is what 'simulate' returns, or the file that it wrote.")
    return from_dataset(statement, data, memory_gb)


def _checked_window(recipe: Recipe, layout: OutputLayout, window: Any) -> int:
    """The number of frames in a window. Refuses a recipe that does not suit what is recorded."""
    frames = len(layout.times)
    if layout.time is None:
        if recipe.name not in _STEADY:
            raise ProblemError(f"'{recipe.name}' reads a stretch of time. A steady problem needs 'cnn' or 'convlstm'.")
        window = whole_number("the window of a steady problem", 1 if window is None else window, 1, 1)
    else:
        most = frames // 2 if reads_frames(recipe) else frames  # a forward network needs a window to follow
        if most < _LEAST_WINDOW:
            raise ProblemError(f"a run has only {frames} times. Give a shorter dt.")
        usual = _FRAME_WINDOW if reads_frames(recipe) else _SERIES_WINDOW
        window = whole_number("window", min(usual, most) if window is None else window, _LEAST_WINDOW, most)
    if not reads_frames(recipe):
        if window * math.prod(layout.frame) > _MOST_SERIES or math.prod(layout.frame) > _MOST_CHANNELS:
            raise ProblemError(f"'{recipe.name}' reads a few series. Give sensors or a small grid, or use 'convlstm'.")
    elif layout.sensors or len(layout.grid) not in (1, 2):
        raise ProblemError(f"'{recipe.name}' reads frames in one or two dimensions of space. Use 'cnn'.")
    elif min(layout.places.values()) < _LEAST_SIDE:
        raise ProblemError(f"'{recipe.name}' needs a grid of at least {_LEAST_SIDE} points a side.")
    return int(window)


def _can_predict(recipe: Recipe, layout: OutputLayout, unknown: Unknown) -> bool:
    """Whether the recipe's network can output this unknown. One for grids gives no function of time."""
    return not reads_frames(recipe) or set(unknown.of) <= set(layout.grid)


def _check_targets(
    statement: Statement, targets: Sequence[str], can_predict: Callable[[Unknown], bool], given: Runs | None
) -> None:
    """Refuses a target that the network cannot give, or that the given runs do not hold."""
    for name in targets:
        if not can_predict(unknown := statement.unknowns[name]):
            message = f"frames give constants and functions of space, which {name} is not. Use 'cnn', or set targets."
            raise ProblemError(message, unknown.origin)
        if given and name not in given.truths:
            raise ProblemError(f"the data do not say what {name} was in each run.")


def _usual_runs(layout: OutputLayout, budget: float) -> int:
    """The default number of runs: as many as memory and a fifth of the budget, in seconds, allow."""
    values = len(layout.times) * math.prod(layout.frame)
    seconds = _RUN_SECONDS[min(len(layout.grid), 3)]
    by_time = _PLANNED_SIMULATING * budget / (seconds + _VALUE_SECONDS * values + _DRAW_SECONDS)
    by_memory = (_GRID_VALUES if layout.grid else _SERIES_VALUES) / values
    return int(np.clip(min(by_time, by_memory), *_USUAL_RUNS))
