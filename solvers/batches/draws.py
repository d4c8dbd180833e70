"""Random values of the unknowns: constants from their ranges, and functions as Gaussian random fields.

Those are drawn by the spectral method: Shinozuka and Deodatis, Applied Mechanics Reviews 44 (1991).

Each run of a simulation gets one draw. A function is an `Expansion`: a series, with a `Span` for each argument.
`Unknown.of` names those arguments, and is empty for a constant. `Unknown.length` is the function's correlation length.
`intervals` gives the range of each argument, which may be a coordinate or a field.
"""

from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Array, Kernel
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement, Unknown
from pdsl.language.symbols import symbol
from pdsl.language.unknowns import linked
from pdsl.numerics.cosines import Expansion, Span
from pdsl.solvers.batches.layout import OutputLayout
from pdsl.solvers.batches.points import Axes

Intervals = Mapping[str, tuple[float, float]]

_USUAL_LENGTH = 0.3  # of an argument's interval, which gives a function about two bumps
_REACH = 5.5  # frequency times length, past which a term's deviation is below a thousandth
_MOST_TERMS = 20_000  # beyond which evaluating a function costs more than solving with it
_POINTS_OF_A_FIELD = 32  # at which a function of a field is reported: several to each bump


def check_ranges(statement: Statement) -> None:
    """Refuses a problem unless it has unknowns, each with a range to be drawn from."""
    if not statement.unknowns:
        raise ProblemError("there is nothing to draw. Add a line such as 'unknowns: {k: {range: [1, 2]}}'.")
    for name, unknown in statement.unknowns.items():
        if not unknown.bounded:
            message = f"{name} has no range to be drawn from. Give it one, as in '{name}: {{range: [1, 2]}}'."
            raise ProblemError(message, unknown.origin)


def relative_lengths(unknown: Unknown, intervals: Intervals) -> list[float]:
    """The function's correlation length along each argument, as a fraction of that argument's interval."""
    spans = [intervals[name][1] - intervals[name][0] for name in unknown.of]
    return [unknown.length / span if unknown.length else _USUAL_LENGTH for span in spans]


def expansion_of(statement: Statement, unknown: Unknown, intervals: Intervals) -> Expansion:
    """The zero function, as a series with as many terms as random draws of this unknown need.

    Each argument gets an odd count of terms: a constant, and pairs of waves up to the frequency `_REACH` / length.
    """
    spans = []
    for name, length in zip(unknown.of, relative_lengths(unknown, intervals)):
        waves = ceil(_REACH / (np.pi * length))
        periodic = name in statement.periodic
        spans.append(Span(*intervals[name], 2 * ceil(waves / 2) + 1 if periodic else 2 * waves + 1, periodic))
    if np.prod([float(span.count) for span in spans]) > _MOST_TERMS:
        message = f"with so short a length, {unknown.name} would need over {_MOST_TERMS:,} terms. Give a longer one."
        raise ProblemError(message, unknown.origin)
    return Expansion.zero(spans)


def draw(statement: Statement, intervals: Intervals, runs: int, seed: np.random.SeedSequence) -> dict[str, Any]:
    """Values of every unknown for that many runs. Each has its own stream, so more runs begin with the same ones."""
    values: dict[str, Any] = {}
    for (name, unknown), stream in zip(statement.unknowns.items(), seed.spawn(len(statement.unknowns))):
        generator = np.random.default_rng(stream)
        if unknown.of:
            lengths = relative_lengths(unknown, intervals)
            values[name] = expansion_of(statement, unknown, intervals).drawn(generator, lengths, runs)
        else:
            values[name] = from_band(unknown, generator.uniform(-1, 1, runs))
    return values


def to_band(unknown: Unknown, values: Array) -> Array:
    """Maps values from the unknown's range to [-1, 1], by their logarithms where the range spans decades."""
    middle, half = unknown.band
    if unknown.logarithmic:
        values = values.log() if hasattr(values, "log") else np.log(values)
    return (values - middle) / half


def from_band(unknown: Unknown, shares: Floats) -> Floats:
    """The inverse of `to_band`."""
    middle, half = unknown.band
    return np.exp(middle + half * shares) if unknown.logarithmic else middle + half * shares


def axes_of(unknown: Unknown, layout: OutputLayout, intervals: Intervals) -> Axes:
    """Where an unknown is sampled. An axis along a field is named after both, as `k_T`."""
    known = {str(layout.time): layout.times, **layout.grid}
    return {
        name if name in known else f"{unknown.name}_{name}": (
            known[name] if name in known else np.linspace(*intervals[name], _POINTS_OF_A_FIELD)
        )
        for name in unknown.of
    }


def sampled(statement: Statement, unknown: Unknown, value: Any, axes: Axes) -> Floats:
    """The values of a batch of draws at the points of `axes`, as (runs, *axes). Constants are returned as they are.

    `linked` maps the series to the function's values, so that they keep within the unknown's range.
    """
    if not unknown.of:
        return value
    series = value.coefficients
    for span, points in zip(value.spans, axes.values()):
        series = np.tensordot(series, span.basis(points), (1, 1))
    return Kernel(statement, [linked(unknown, symbol("series#"))], [symbol("series#")])(series)[0]
