"""A steady state in words, and as a `guess` that leads back to it."""

import json
from collections.abc import Iterator
from functools import reduce

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.reference.continuation import Paths
from pdsl.solvers.reference.corrector import FAILURES, State

_TERMS = (2, 4, 8, 16, 32, 64)  # tried in turn, so that a guess is no longer than it need be
_SAMPLES = {0: 1, 1: 256, 2: 64}  # along each axis, by the number of axes
_FEW_SAMPLES = 16
_NEGLIGIBLE = 1e-3  # of the largest term that varies
_FIELDS_NAMED = 3
_ROUNDING = 1e-12  # a field that is this small beside the others is zero


def description(paths: Paths, state: State, mark: str) -> str:
    """Such as 'u from 0 to 4.09 (unstable), with guess: {"u": "2.5 - 1.7*cos(6.2832*x)"}'."""
    system = state.system
    is_rounding = system.norms(state.values) < _ROUNDING * paths.length(system, state.values) * paths.sizes
    state = State(system, np.where(system.spread(is_rounding), 0.0, state.values))
    return f"{_ranges(state)}{mark}, with guess: {_guess(paths, state)}"


def _ranges(state: State) -> str:
    parts = []
    for name in list(state.system.plan.statement.fields)[:_FIELDS_NAMED]:
        values = np.concatenate([_samples(state, name).ravel(), state.system.values(state.values, name).ravel()])
        least, most = (_number(end, np.ptp(values), np.abs(values).max()) for end in (values.min(), values.max()))
        parts.append(f"{name} = {least}" if least == most else f"{name} from {least} to {most}")
    return ", ".join(parts)


def _guess(paths: Paths, state: State) -> str:
    """The shortest cosine series from which Newton's method is seen to return to the state, as YAML and as Python."""
    system, names = state.system, state.system.plan.statement.fields
    for count in _TERMS:
        texts, start = {}, np.zeros_like(state.values)
        for name in names:
            texts[name], values = _series(state, name, count)
            start[0, system.columns[name]] = values.ravel()
        try:
            if paths.alike(paths.corrector.solve(State(system, start), damped=count == _TERMS[-1]), state):
                break
        except FAILURES:
            continue
    return json.dumps(texts)


def _samples(state: State, name: str) -> Floats:
    """At the middles of equal cells."""
    field = state.system.field(state.values[0], name)
    count = _SAMPLES.get(len(field.coordinates), _FEW_SAMPLES)
    bounds = [state.system.plan.statement.domain[coordinate] for coordinate in field.coordinates]
    return field.on_grid([lower + (upper - lower) * (np.arange(count) + 0.5) / count for lower, upper in bounds])


def _series(state: State, name: str, count: int) -> tuple[str, Floats]:
    """The largest terms, as text and at the field's nodes."""
    from scipy.fft import dctn

    system = state.system
    domain, coordinates = system.plan.statement.domain, system.plan.fields[name].coordinates
    samples = _samples(state, name)
    text, values = "", np.zeros(system.shapes[name])
    transform = dctn(samples) / samples.size if coordinates else samples
    for waves, coefficient in _largest_terms(np.asarray(transform), count):
        number = _number(coefficient, np.ptp(samples), np.abs(samples).max())
        if not float(number):
            continue
        factors, shapes = [number.lstrip("-")], []
        for coordinate, wave, axis in zip(coordinates, waves, system.axes[name]):
            lower, upper = domain[coordinate]
            shapes.append(np.cos(wave * np.pi * (axis.points - lower) / (upper - lower)))
            place = f"({coordinate} {'-' if lower > 0 else '+'} {abs(lower):.15g})" if lower else coordinate
            factors += [f"cos({wave * np.pi / (upper - lower):.5g}*{place})"] if wave else []
        text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        values = values + reduce(np.multiply.outer, shapes, float(number))
    return text.removeprefix(" + ").replace(" - ", "-", text.startswith(" - ")) or "0", values


def _largest_terms(transform: Floats, count: int) -> Iterator[tuple[tuple[int, ...], float]]:
    """Of an unscaled cosine transform, in the order of their wavenumbers. The mean is always one."""
    sizes = np.abs(transform).ravel()
    varying = 1 + np.argsort(-sizes[1:], kind="stable")[: count - 1]
    for index in [0, *sorted(varying[sizes[varying] > _NEGLIGIBLE * sizes[1:].max(initial=0.0)])]:
        waves = tuple(map(int, np.unravel_index(index, transform.shape)))
        yield waves, float(transform[waves]) / 2 ** waves.count(0)


def _number(value: float, span: float, magnitude: float) -> str:
    """To about a thousandth of the field's span, or of its magnitude if it is uniform."""
    unit = span if span > 1e-6 * magnitude else magnitude
    if not unit:
        return "0"
    return f"{round(float(value), 2 - int(np.floor(np.log10(unit / 2)))) + 0.0:.10g}"
