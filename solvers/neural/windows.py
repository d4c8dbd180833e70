"""The windows of a march: which are done, which wait, and how long the next one should be."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from math import inf
from typing import Self

import numpy as np

from pdsl.compiler.residuals import pieces
from pdsl.fields.base import Floats
from pdsl.fields.network import NetworkField
from pdsl.results.work import Work
from pdsl.solvers.neural.enrichment import ROUNDING
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.saving import restored_model, saved_model

Fields = Mapping[str, NetworkField]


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
    stride: float  # the length of a new window
    stalls: int = 0  # fits in a row
    attainable: float = ROUNDING / 10  # no later window is asked for a lower residual
    wary: bool = False  # Newton's method has just failed on a longer window

    def onward(self, length: float, crowding: float, detail: float, setbacks: int) -> Self:
        """After a window of that length, with that share of a comfortable number of units. See `Growth.detail`."""
        factor = 2 if crowding < 0.45 or detail < 1 else 1 if crowding < 0.8 or detail < 2 else 0.7
        return replace(self, stride=length * (min(factor, 1) if setbacks or self.wary else factor), wary=False)


@dataclass(frozen=True)
class WindowSchedule:
    """How far a pass has come. `gain` is the least factor by which it has lowered a window's residual."""

    done: tuple[TimeWindow, ...]
    pending: tuple[TimeWindow, ...]
    pace: WindowControl
    gain: float = inf

    def holding(self, model: Model | None) -> Self:
        """With that model in the next window."""
        return replace(self, pending=(replace(self.pending[0], model=model), *self.pending[1:]))

    def cut(self) -> Self:
        """With the next window cut after one stride."""
        window, *later = self.pending
        place = window.lower + self.pace.stride
        return replace(self, pending=(replace(window, upper=place), replace(window, lower=place), *later))

    def paced(self, pace: WindowControl) -> Self:
        return replace(self, pace=pace)

    def past(self, window: TimeWindow, gain: float) -> Self:
        """With the next window done."""
        return replace(self, done=(*self.done, window), pending=self.pending[1:], gain=min(self.gain, gain))

    def saved(self) -> Work:
        windows = [vars(w) | {"model": w.model and saved_model(w.model)} for w in self.done + self.pending]
        return {"windows": windows, "done": len(self.done), "pace": astuple(self.pace), "gain": self.gain}

    @classmethod
    def restored(cls, saved: Work, base: Fields, device: str) -> Self:
        windows: tuple[TimeWindow, ...] = ()
        for window in saved["windows"]:
            model = window["model"] and restored_model(window["model"], base_after(base, windows), device)
            windows += (TimeWindow(**window | {"model": model}),)
        return cls(windows[: saved["done"]], windows[saved["done"] :], WindowControl(*saved["pace"]), saved["gain"])


def base_after(base: Fields, done: tuple[TimeWindow, ...]) -> dict[str, NetworkField]:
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
