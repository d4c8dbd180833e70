"""`pdsl simulate`, `train` and `identify`.

A run is a simulation with randomly drawn unknowns. An identifier is a network, trained on runs, that estimates the
unknowns from a window: a fixed number of consecutive times of measurements. A window is familiar if it is like the
training data, and otherwise has a doubt: the reason as text.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pdsl.cli.options import assignments
from pdsl.cli.terminal import INTERRUPTED, progress_line, say, say_json
from pdsl.language.errors import ProblemError
from pdsl.language.inputs import files_of
from pdsl.language.scope import Scope
from pdsl.language.source import as_text
from pdsl.problem import Problem
from pdsl.results.files import checked_output, refuse_input, replacing
from pdsl.solvers.batches.datasets import write_dataset
from pdsl.solvers.batches.process_group import is_first

if TYPE_CHECKING:
    from pdsl.solvers.identifiers import Identification

_MOST_LINES = 40  # about a screen


def _with_sensors(problem: Problem, sensors: Sequence[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as `Problem.simulate` and `Problem.train` take them, with the places of `--sensor` as columns.

    `--noise 0` becomes no noise, and `--noise stated` becomes True, which asks for the noise in the problem's file.
    """
    scope = Scope(problem.statement.source)
    places = [assignments("--sensor", [text]) for text in sensors]
    if any(place.keys() != places[0].keys() for place in places):
        raise ProblemError("each --sensor must give the same coordinates.")
    columns = {name: [scope.known(as_text(p[name], {})) for p in places] for name in (places[0] if places else ())}
    noise = settings["noise"]
    return {**settings, "sensors": columns or None, "noise": {"0": 0, "stated": True}.get(noise, noise)}


def simulate(problem: Problem, sensors: Sequence[str], output: str, **settings: Any) -> int:
    """Writes runs to a file, and returns the exit status."""
    with progress_line() as progress:
        data = problem.simulate(**_with_sensors(problem, sensors, settings), output=output, progress=progress)
    if is_first():
        notes = data.attrs
        sizes = ", ".join(f"{size:,} along {name}" for name, size in data.sizes.items())
        say(f"Wrote {output}: {sizes}.")
        say("Of {drawn:,} runs, {diverged} diverged and {settled} settled; {dropped} were dropped.".format(**notes))
        if "accurate_until" in notes:
            say(f"Errors grow in these runs. Past a time of {notes['accurate_until']:g}, only short stretches hold.")
    return 0


def train(problem: Problem, sensors: Sequence[str], output: str, **settings: Any) -> int:
    """Trains and saves an identifier, and returns the exit status."""
    target = checked_output(output, [".nc"], (*problem.statement.inputs, *files_of(settings["data"])))
    checkpoint = files_of(settings["checkpoint"])
    if checkpoint == files_of(target):  # neither need exist yet
        raise ProblemError(f"Cannot write {target}: it is also --checkpoint.")
    refuse_input(target, checkpoint)
    with progress_line() as progress:
        identifier = problem.train(**_with_sensors(problem, sensors, settings), progress=progress)
    identifier.save(target)
    if is_first():
        say(f"{identifier}\nWrote {output}.")
    return INTERRUPTED if identifier.report["ended"] == "interrupt" else 0


def identify(
    file: str,
    data: str,
    stride: int | None,
    refine: bool,
    start: float | None,
    output: str | None,
    as_json: bool,
    device: str,
) -> int:
    """Prints the unknowns of each window. The exit status is that of a fault in the input if no window is familiar.

    `file` is the saved identifier, and `data` the measurements, whose first time `start` overrides. Windows begin
    `stride` times apart, by default end to end. `refine` also fits the answers to the equations.
    """
    target = None if output is None else checked_output(output, [".nc", ".csv"], files_of(file, data))
    from pdsl.solvers.identifiers import Identifier  # which loads torch, and `simulate` does not need that

    identifier = Identifier.load(file, device)
    found = identifier.track(data, identifier.design.window if stride is None else stride, refine, start)
    if as_json:
        say_json(_document(found))
    else:
        say(_table(found, written=target is not None))
    if target and target.suffix.lower() == ".nc":
        write_dataset(target, found.to_xarray())
    elif target:
        with replacing(target) as draft:
            found.to_xarray().to_dataframe().to_csv(draft)
    for line in found.warnings():
        say(line, sys.stderr)
    return 0 if found.familiar.any() else 2


def _document(found: Identification) -> dict[str, Any]:
    """The estimates as JSON."""
    estimates = {
        name: {"value": e.value.tolist(), "stderr": e.stderr.tolist(), "interval": np.stack(e.interval(), -1).tolist()}
        | {"coordinates": {axis: points.tolist() for axis, points in e.coordinates.items()}}
        for name, e in found.items()
    }
    start = None if found.start is None else found.start.tolist()
    return {
        "start": start,
        "familiar": found.familiar.tolist(),
        "doubts": found.doubts.tolist(),
        "estimates": estimates,
    }


def _table(found: Identification, written: bool) -> str:
    """A line for each of the first windows. `written` says that all are in a file."""
    lines = []
    for index in list(np.ndindex(found.doubts.shape))[:_MOST_LINES]:
        label = f"from {found.start[index]:g}" if found.start is not None else f"window {index[-1]}"
        answer = found.doubts[index] and f"not to be trusted: {found.doubts[index]}"
        answer = answer or ", ".join(repr(estimates[index]) for estimates in found.values())
        lines.append(f"{''.join(f'run {number}, ' for number in index[:-1])}{label}: {answer}")
    if found.doubts.size > _MOST_LINES:
        lines.append(
            f"... and {found.doubts.size - _MOST_LINES:,} more windows.{'' if written else ' -o writes them all.'}"
        )
    return "\n".join(lines)
