"""The time windows of a march: which are done, which wait, and how long the next one should be.

A window is a stretch of time with a model of its own: the networks of all fields, made of Gaussian units. A pass fits
every window in turn. A window's crowding is its number of units over the number at which two shorter windows would be
as quick. Its detail is its length in widths of its narrower units. A setback is a Newton step that had to be shortened,
and work is the sum of the cubes of the numbers of units in a fit's rounds.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from math import inf
from typing import Self

import numpy as np

from pdsl.compiler.domain import domain_of
from pdsl.compiler.residuals import pieces
from pdsl.fields.base import Floats
from pdsl.fields.network import NetworkField
from pdsl.results.work import Work
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.window_fit import ROUNDING

Fields = Mapping[str, NetworkField]

# The next window's length over the last one's, if that had at most this crowding, or at most this detail.
_LENGTHENING = ((0.45, 1, 2.0), (0.8, 2, 1.0))
_SHORTENING = 0.7  # otherwise
_SLIVER = 1.3  # times the length that is wanted: a shorter window is not cut, which would leave a sliver
# Points that give a field's size to within a tenth.
_SAMPLES = 500
_SAMPLES_IN_A_SHAPE = 2000


@dataclass(frozen=True)
class TimeWindow:
    """A stretch of the marching coordinate, or the whole problem. It has no model before its first fit."""

    lower: float
    upper: float
    model: Model | None = None
    residual: float = inf
    samples: Mapping[str, Floats] | None = None  # each field's values in its network's units, and their weights

    @property
    def length(self) -> float:
        return self.upper - self.lower


@dataclass(frozen=True)
class WindowControl:
    """What the fits of a pass have taught about the next one, as a step-size controller keeps it."""

    stride: float  # the length of a new window
    stalls: int = 0  # fits in a row
    attainable: float = ROUNDING / 10  # no later window is asked for a lower residual
    wary: bool = False  # Newton's method has just failed on a longer window
    # While a window is halved again and again: its residual when that last halved, and the work spent since.
    record: float = inf
    idle_work: float = 0.0

    def after_success(self, length: float, crowding: float, detail: float, setbacks: int) -> Self:
        """The control after a window of that length was fitted: the stride grows if that was easy, or may shrink."""
        factors = (factor for units, widths, factor in _LENGTHENING if crowding < units or detail < widths)
        factor = next(factors, _SHORTENING)
        if setbacks or self.wary:
            factor = min(factor, 1)
        return replace(self, stride=length * factor, wary=False, record=inf, idle_work=0.0)

    def after_failure(self, residual: float, work: float) -> Self:
        """The control after a fit that cost that much work, and fell short at that residual."""
        if residual < self.record / 2:
            return replace(self, record=residual, idle_work=0.0)
        return replace(self, idle_work=self.idle_work + work)


@dataclass(frozen=True)
class WindowSchedule:
    """How far a pass has come. `gain` is the least factor by which it has lowered a window's residual."""

    done: tuple[TimeWindow, ...]
    pending: tuple[TimeWindow, ...]
    control: WindowControl
    gain: float = inf

    def holding(self, model: Model | None) -> Self:
        """The schedule with that model in the next window."""
        return replace(self, pending=(replace(self.pending[0], model=model), *self.pending[1:]))

    @property
    def is_too_long(self) -> bool:
        """Whether the next window has yet to be fitted for the first time, and should be cut before that."""
        window = self.pending[0]
        return not window.model and window.length > _SLIVER * self.control.stride

    def cut(self) -> Self:
        """The schedule with the next window cut in two after one stride. Both parts start from its model."""
        window, *later = self.pending
        place = window.lower + self.control.stride
        return replace(self, pending=(replace(window, upper=place), replace(window, lower=place), *later))

    def past(self, window: TimeWindow, gain: float) -> Self:
        """The schedule with the next window done, as that fitted one, whose residual fell by the gain."""
        return replace(self, done=(*self.done, window), pending=self.pending[1:], gain=min(self.gain, gain))

    def saved(self) -> Work:
        """The schedule as plain data: all `windows`, how many are `done`, and the control as `pace`."""
        windows = [vars(w) | {"model": w.model and w.model.saved()} for w in self.done + self.pending]
        return {"windows": windows, "done": len(self.done), "pace": astuple(self.control), "gain": self.gain}

    @classmethod
    def restored(cls, saved: Work, base: Fields, device: str) -> Self:
        """The schedule that `saved` describes. `base` is the part of the fields that is not fitted."""
        windows: tuple[TimeWindow, ...] = ()
        for window in saved["windows"]:
            model = window["model"] and Model.restored(window["model"], base_after(base, windows), device)
            windows += (TimeWindow(**window | {"model": model}),)
        return cls(windows[: saved["done"]], windows[saved["done"] :], WindowControl(*saved["pace"]), saved["gain"])


def base_after(base: Fields, done: Sequence[TimeWindow]) -> dict[str, NetworkField]:
    """What a window takes as given: the base, and the fields of the window before it."""
    before = done[-1].model if done else None
    return {**base, **{pieces.earlier(name): before.fields[name] for name in base if before}}


def spread(name: str, windows: Iterable[TimeWindow]) -> float:
    """The field's RMS deviation over those of the windows that have been solved."""
    solved = [window.samples[name] * [[1], [window.length]] for window in windows if window.samples]
    values, weights = np.concatenate([np.empty((2, 0)), *solved], 1)
    if not weights.any():
        return 0.0
    return float(np.sqrt(np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)))


def field_samples(
    formulation: Formulation, window: TimeWindow, model: Model, along: str | None, random: np.random.Generator
) -> dict[str, Floats]:
    """Each field at random points of a window, from which its size is taken, as (2, points).

    The first row has the values, in the units of the field's network, and the second their quadrature weights.
    """
    statement = formulation.statement
    domain = {**statement.domain, **({along: (window.lower, window.upper)} if along else {})}
    angles = random.uniform(0, np.pi, (len(domain), _SAMPLES))  # crowded at the ends, where transients hide
    points = {name: np.interp(np.cos(angle), (-1, 1), ends) for (name, ends), angle in zip(domain.items(), angles)}
    weights = np.sin(angles).prod(0)
    if statement.regions or statement.mesh:
        rule = domain_of(statement).over(statement.space).scatter(_SAMPLES_IN_A_SHAPE, random)
        points = {name: np.resize(values, len(rule.weights)) for name, values in points.items()}
        points |= {name: rule.points[:, statement.coordinates.index(name)] for name in statement.space}
        beside_space = np.sin(angles[[name not in statement.space for name in domain]]).prod(0)
        weights = rule.weights * np.resize(beside_space, len(rule.weights))
    samples = {}
    for name, field in formulation.fields(model.fields).items():
        values = formulation.leverage(name) * field.at([points[c] for c in field.coordinates])
        samples[name] = np.stack(np.broadcast_arrays(values, weights))
    return samples
