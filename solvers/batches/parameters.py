"""The values in which the runs of a batch differ, over numpy or torch.

A run is the solution for one set of parameter values. An unknown function is an `Expansion`, a series whose
coefficients have a first axis of runs. A `Point` holds the states and the parameters at which discrete equations are
evaluated.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from pdsl.language.build import build_statement
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement

RunParameters = Mapping[str, Any]  # by name: an array with one value a run, or an Expansion with one function a run


def run_count(parameters: RunParameters) -> int:
    first = next(iter(parameters.values()))
    return len(first.coefficients if callable(first) else first)


def map_arrays(parameters: RunParameters, change: Callable[[Any], Any]) -> dict[str, Any]:
    """Applies a function to every array that has an axis of runs."""
    return {
        name: replace(value, coefficients=change(value.coefficients)) if callable(value) else change(value)
        for name, value in parameters.items()
    }


def select_runs(parameters: RunParameters, runs: Any) -> dict[str, Any]:
    """The parameters of some runs, which are given as any index of an array."""
    return map_arrays(parameters, lambda values: values[runs])


def one_run(parameters: RunParameters, run: int) -> dict[str, Any]:
    """One run's values as a `Point` takes them for all its members: constants of shape (1,), and plain functions."""
    return {name: value if callable(value) else value[None] for name, value in select_runs(parameters, run).items()}


def constants_and_functions(parameters: RunParameters, run: int) -> tuple[dict[str, float], dict[str, Any]]:
    """One run's numbers, and its expansions."""
    values = select_runs(parameters, run)
    constants = {name: float(value) for name, value in values.items() if not callable(value)}
    return constants, {name: value for name, value in values.items() if callable(value)}


def at_run(statement: Statement, parameters: RunParameters, run: int) -> Statement:
    """The statement with one run's values. Its bounds and the places of its conditions stay where they are."""
    constants, functions = constants_and_functions(parameters, run)
    expansions = {**statement.expansions, **functions}
    return replace(statement, parameters={**statement.parameters, **constants}, expansions=expansions)


def source_with(source: Mapping[str, Any], constants: Mapping[str, float]) -> dict[str, Any]:
    """A problem's plain source with these parameters or unknowns fixed. All that depends on them then follows."""
    parameters = {**source.get("parameters", {}), **{name: repr(value) for name, value in constants.items()}}
    unknowns = {name: entry for name, entry in source.get("unknowns", {}).items() if name not in constants}
    return {**source, "parameters": parameters, "unknowns": unknowns}


def rebuilt(statement: Statement, parameters: RunParameters, run: int) -> Statement:
    """One run's statement, read anew from the source, so that its bounds and places follow its values."""
    constants, functions = constants_and_functions(parameters, run)
    return replace(build_statement(source_with(statement.source, constants)), expansions=functions)


def described(parameters: RunParameters, run: int) -> str:
    """Names a run by its constants, for a message."""
    constants, _ = constants_and_functions(parameters, run)
    listed = ", ".join(f"{name} = {value:.6g}" for name, value in constants.items())
    return f"the run with {listed}" if listed else "one run"


@contextmanager
def naming_the_run(parameters: RunParameters, run: int) -> Iterator[None]:
    """Adds a run's values to a fault that is found in its statement."""
    try:
        yield
    except ProblemError as error:
        raise ProblemError(f"in {described(parameters, run)}, {error.reason}", error.origin) from None


def extreme_runs(parameters: RunParameters) -> list[int]:
    """The runs with the least and the greatest of each parameter, and of each function's constant term."""
    return list(dict.fromkeys(int(pick(column)) for column in _columns(parameters) for pick in (np.argmin, np.argmax)))


def central_run(parameters: RunParameters) -> int:
    """The run that is nearest to the middle of all the ranges."""
    shares = [(column - column.min()) / (np.ptp(column) or 1.0) for column in _columns(parameters)]
    return int(np.argmin(np.square(np.subtract(shares, 0.5)).sum(axis=0)))


def _columns(parameters: RunParameters) -> list[np.ndarray]:
    """For each parameter, one number a run: a constant's value, or a function's constant term."""
    firsts = map_arrays(parameters, lambda values: values.reshape(len(values), -1)[:, 0]).values()
    return [first.coefficients if callable(first) else first for first in firsts]
