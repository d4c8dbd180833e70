"""A steady state in words, and as a `guess` that leads back to it.

These texts go into the notes and errors that list a problem's several steady states. A `DiscreteState` is a vector of
unknowns with its mesh, and the `Continuation` solves roughly from a guess, to check that it does lead back.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from pdsl.compiler.domain import domain_of
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.sampling import Points
from pdsl.solvers.steady.continuation import Continuation
from pdsl.solvers.steady.newton_corrector import FAILURES, DiscreteState

_TERMS = (2, 4, 8, 16, 32, 64)  # numbers of cosines, tried in turn so that a guess is no longer than it need be
_SAMPLES = {0: 1, 1: 256, 2: 64}  # along each axis, by the number of axes
_FEW_SAMPLES = 16  # from three axes on
_NEGLIGIBLE = 1e-3  # of the largest term that varies
_FIELDS_NAMED = 3  # more would not fit on a line
_UNIFORM = 1e-6  # of its magnitude: a field that varies by less is described by one number
_ROUNDING = 1e-12  # a field that is this small beside the others is zero

Series = dict[tuple[int, ...], float]  # coefficients of cosines, by the number of half waves along each coordinate


def description(continuation: Continuation, state: DiscreteState, mark: str) -> str:
    """A state in words, such as 'u from 0 to 4.09 (unstable), with guess: {"u": "2.5 - 1.7*cos(6.2832*x)"}'.

    `mark` is put after the ranges, as " (unstable)" is here.
    """
    system = state.system
    is_rounding = (
        system.norms(state.values) < _ROUNDING * continuation.length(system, state.values) * continuation.sizes
    )
    state = DiscreteState(system, state.values * system.spread(np.where(is_rounding, 0.0, 1.0)))
    return f"{_ranges(state)}{mark}, with guess: {_guess(continuation, state)}"


def _ranges(state: DiscreteState) -> str:
    """The least and the largest value of the first few fields, in words."""
    parts = []
    for name in list(state.system.plan.statement.fields)[:_FIELDS_NAMED]:
        values = _samples(state, name).ravel()
        if state.system.is_nodal:  # the nodes reach the boundary, which the samples do not
            values = np.concatenate([values, state.values[0, state.system.columns[name]]])
        least, most = (_number(end, np.ptp(values), np.abs(values).max()) for end in (values.min(), values.max()))
        parts.append(f"{name} = {least}" if least == most else f"{name} from {least} to {most}")
    return ", ".join(parts)


def _guess(continuation: Continuation, state: DiscreteState) -> str:
    """A `guess` as text that is both YAML and Python: the shortest cosine series that leads back to the state."""
    statement = state.system.plan.statement
    for count in _TERMS:
        series = {name: _series(state, name, count) for name in statement.fields}
        with suppress(*FAILURES):
            if continuation.alike(continuation.nearest(continuation.resolved(partial(_evaluated, series))), state):
                break
    return json.dumps({name: _text(statement, name, terms) for name, terms in series.items()})


def _samples(state: DiscreteState, name: str) -> Floats:
    """A field at the middles of equal cells of the box. Those outside the domain take the mean."""
    field = state.system.fields(state.values)[name]
    count = _SAMPLES.get(len(field.coordinates), _FEW_SAMPLES)
    statement = state.system.plan.statement
    bounds = [statement.domain[coordinate] for coordinate in field.coordinates]
    axes = [lower + (upper - lower) * (np.arange(count) + 0.5) / count for lower, upper in bounds]
    values = field.on_grid(axes)
    inside = domain_of(statement).contains(dict(zip(field.coordinates, np.ix_(*axes)))) & np.isfinite(values)
    return values if inside.all() else np.where(inside, values, values[inside].mean())


def _series(state: DiscreteState, name: str, count: int) -> Series:
    """The largest terms of a field's cosine series, rounded for printing."""
    from scipy.fft import dctn

    samples = np.asarray(_samples(state, name))
    transform = dctn(samples) / samples.size if samples.ndim else samples
    terms = _largest_terms(transform, count)
    rounded = {waves: float(_number(value, np.ptp(samples), np.abs(samples).max())) for waves, value in terms}
    return {waves: value for waves, value in rounded.items() if value}


def _evaluated(series: Mapping[str, Series], system: Discretisation) -> DiscreteState:
    """The state that these series describe."""
    statement = system.plan.statement

    def summed(name: str, points: Points) -> Any:
        """One field's cosine series at these points."""
        angles = [np.pi * (points[c] - statement.domain[c][0]) / statement.length(c) for c in statement.fields[name]]
        return sum(
            coefficient * prod(np.cos(wave * angle) for wave, angle in zip(waves, angles))
            for waves, coefficient in series[name].items()
        )

    return DiscreteState(system, system.state_of({name: partial(summed, name) for name in series}))


def _text(statement: Statement, name: str, terms: Series) -> str:
    """A series as an expression in the problem's own coordinates."""
    parts = []
    for waves, coefficient in terms.items():
        factors = [f"{coefficient:.10g}"]
        for coordinate, wave in zip(statement.fields[name], waves):
            lower = statement.domain[coordinate][0]
            place = f"({coordinate} + {-lower:.15g})" if lower else coordinate
            factors += [f"cos({wave * np.pi / statement.length(coordinate):.5g}*{place})"] if wave else []
        parts.append("*".join(factors))
    return " + ".join(parts).replace("+ -", "- ") or "0"


def _largest_terms(transform: Floats, count: int) -> Iterator[tuple[tuple[int, ...], float]]:
    """The mean and the largest other terms of an unscaled cosine transform, in the order of their wavenumbers.

    It yields at most `count` pairs of the half waves along each axis and the cosine's coefficient.
    """
    sizes = np.abs(transform).ravel()
    varying = 1 + np.argsort(-sizes[1:], kind="stable")[: count - 1]
    for index in [0, *sorted(varying[sizes[varying] > _NEGLIGIBLE * sizes[1:].max(initial=0.0)])]:
        waves = tuple(map(int, np.unravel_index(index, transform.shape)))
        yield waves, float(transform[waves]) / 2 ** waves.count(0)


def _number(value: float, span: float, magnitude: float) -> str:
    """The value as text, to about a thousandth of the field's span, or of its magnitude if it is uniform.

    The 2 in the rounding keeps three digits of half that unit, and adding 0.0 turns -0 into 0.
    """
    unit = span if span > _UNIFORM * magnitude else magnitude
    if not unit:
        return "0"
    return f"{round(float(value), 2 - int(np.floor(np.log10(unit / 2)))) + 0.0:.10g}"
