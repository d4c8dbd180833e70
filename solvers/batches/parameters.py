"""The parameters of a batch, over numpy or torch."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pdsl.language.statement import Statement

Tensors = Mapping[str, Any]  # an array with one value a run, or an Expansion with one function a run


def run_count(parameters: Tensors) -> int:
    first = next(iter(parameters.values()))
    return len(first.coefficients if callable(first) else first)


def each(parameters: Tensors, change: Callable[[Any], Any]) -> dict[str, Any]:
    """Applies a function to every array that has an axis of runs."""
    return {
        name: replace(value, coefficients=change(value.coefficients)) if callable(value) else change(value)
        for name, value in parameters.items()
    }


def some(parameters: Tensors, runs: Any) -> dict[str, Any]:
    return each(parameters, lambda values: values[runs])


def member(statement: Statement, parameters: Tensors, run: int) -> Statement:
    """The statement of one run."""
    values = some(parameters, run)
    constants = {name: float(value) for name, value in values.items() if not callable(value)}
    functions = {name: value for name, value in values.items() if callable(value)}
    return replace(statement, parameters={**statement.parameters, **constants}, expansions=functions)


def extremes(parameters: Tensors) -> list[int]:
    """The runs with the least and the greatest of each parameter, and of each function's constant term."""
    return list(dict.fromkeys(int(pick(column)) for column in _levels(parameters) for pick in (np.argmin, np.argmax)))


def central(parameters: Tensors) -> int:
    """The run that is nearest to the middle of all their ranges."""
    shares = [(column - column.min()) / (np.ptp(column) or 1.0) for column in _levels(parameters)]
    return int(np.argmin(np.square(np.subtract(shares, 0.5)).sum(axis=0)))


def _levels(parameters: Tensors) -> list[np.ndarray]:
    firsts = each(parameters, lambda values: values.reshape(len(values), -1)[:, 0]).values()
    return [first.coefficients if callable(first) else first for first in firsts]
