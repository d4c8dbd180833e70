"""What an identifier reads and what it predicts, with the scales that make both of order one.

An identifier is a network that estimates a problem's unknowns from a window: consecutive frames (time samples) of the
observed fields. The targets are the unknowns that the user asked for. An unknown's "place in its range" is its value
scaled to [-1, 1]. Fields are standardised by `means` and `deviations`, and outputs by `centres` and `spreads`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import sympy
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import Series, symbol
from pdsl.numerics.arrays import slices
from pdsl.solvers.batches.layout import OutputLayout
from pdsl.solvers.batches.points import Axes

_AUXILIARY = 0.1  # the weight in the loss of what is predicted only for `refine` to start from
_CHANCE = 3  # times the variance of a mean: a pattern with less power is taken for sampling noise
_LEAST_SPREAD = 1e-9  # for an output that is the same in all runs


def nearest_inside(is_inside: NDArray[np.bool_]) -> Any:
    """An index into (..., *grid, channels) that takes for each point the nearest that lies in the domain."""
    return (..., *distance_transform_edt(~is_inside, return_distances=False, return_indices=True), slice(None))


@dataclass(frozen=True, eq=False)
class Design:
    """A network reads `window` frames of `layout`, and gives one vector: each of `outputs` in turn, flattened.

    The outputs are the `targets`, then other unknowns, then the `hidden` variables of an ODE at the window's start,
    spelled as x or x'. Unknowns are given by their place in their range. One of time covers the window's frames.
    """

    statement: Statement
    layout: OutputLayout  # of the observed fields
    window: int
    targets: tuple[str, ...]
    outputs: Mapping[str, Axes]
    hidden: tuple[str, ...]
    means: Floats  # of each observed field
    deviations: Floats
    centres: Floats  # of each entry of the vector
    spreads: Floats
    outside: tuple[int, ...] = ()  # the points of the grid that are outside the shape, in flat order

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one window: (frames, *places, fields), where the places are grid axes or sensors."""
        return (self.window, *self.layout.frame)

    @property
    def smooth_axes(self) -> int:
        """How many axes of a window, from the first, are evenly sampled coordinates."""
        return 1 if self.layout.sensors else 1 + len(self.layout.grid)

    @cached_property
    def is_driven(self) -> bool:
        """Whether the equations or the conditions state how something varies in time. An unknown does not count."""
        time = symbol(str(self.layout.time))
        varying = [relation.residual for relation in self.statement.relations if time.name not in relation.fixed]
        whole = sympy.Tuple(*varying)
        return bool(whole.xreplace(dict.fromkeys(whole.atoms(Series), sympy.Dummy())).has(time))

    def leaves_the_runs(self, starts: Floats, frames: int) -> NDArray[np.bool_]:
        """Whether that many frames from each start reach outside the times of the training runs."""
        layout = self.layout
        firsts = np.round((starts - layout.times[0]) / layout.dt)
        return np.asarray((firsts < 0) | (firsts + frames > len(layout.times)))

    @cached_property
    def is_inside(self) -> NDArray[np.bool_]:
        """Which places of a frame lie in the domain."""
        places = self.layout.frame[:-1]
        return ~np.isin(np.arange(math.prod(places)), self.outside).reshape(places)

    @cached_property
    def _nearest_inside(self) -> Any:
        return nearest_inside(self.is_inside)

    def extended(self, frames: Floats) -> Floats:
        """Frames as (..., *places, channels), in which the nearest values in the domain stand for those outside it."""
        return frames[self._nearest_inside] if self.outside else frames

    @property
    def maps(self) -> list[str]:
        """The outputs that have a value at each point of the grid."""
        return [name for name, axes in self.outputs.items() if axes and list(axes) == list(self.layout.grid)]

    def within_shape(self, name: str, values: Floats) -> Floats:
        """One output, as (..., *its axes), with NaN outside the domain."""
        return np.where(self.is_inside, values, np.nan) if self.outside and name in self.maps else values

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each output. That of a constant is empty."""
        return {name: tuple(map(len, axes.values())) for name, axes in self.outputs.items()}

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Where each output lies in the vector."""
        return dict(zip(self.shapes, slices(map(math.prod, self.shapes.values()))))

    @cached_property
    def weights(self) -> Floats:
        """Each entry's weight in the loss, chosen so that a function counts as much as a constant."""
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        shares = [(1 if name in self.targets else _AUXILIARY) / size for name, size in zip(self.shapes, sizes)]
        return np.repeat(shares, sizes) / len(self.targets)

    def part(self, vectors: Any, name: str) -> Any:
        """One output of a batch of vectors, as (batch, *its axes)."""
        return vectors[:, self.columns[name]].reshape(len(vectors), *self.shapes[name])

    def scaled_to(self, vectors: Floats) -> Self:
        """A copy whose `centres` and `spreads` standardise these true output vectors, given as (runs, entries)."""
        centres, spreads = np.zeros((2, vectors.shape[1]))
        for columns in self.columns.values():
            values = vectors[:, columns]
            pattern = values.mean(0) - values.mean()
            sampling_variance = values.var(0).mean() / len(values)
            # James-Stein: the mean field's pattern is kept only as far as it is more than chance.
            power = np.mean(pattern**2)
            kept = 1 - _CHANCE * sampling_variance / power if power > _CHANCE * sampling_variance else 0.0
            centres[columns] = values.mean() + kept * pattern
            spreads[columns] = max(np.sqrt(np.mean((values - centres[columns]) ** 2)), _LEAST_SPREAD)
        return replace(self, centres=centres, spreads=spreads)

    def to_json(self) -> dict[str, Any]:
        """The design as it is saved with an identifier, less the statement, the `centres` and the `spreads`."""
        plain = {key: getattr(self, key) for key in ("window", "targets", "outputs", "hidden", "means", "deviations")}
        return plain | {"layout": self.layout.to_json(), "outside": self.outside}

    @classmethod
    def from_json(cls, statement: Statement, saved: Mapping[str, Any], centres: Floats, spreads: Floats) -> Self:
        """The design that `to_json` saved, with the scales that are stored apart from it."""
        outputs = {name: {c: np.array(p, float) for c, p in axes.items()} for name, axes in saved["outputs"].items()}
        return cls(
            statement,
            OutputLayout.from_json(saved["layout"]),
            int(saved["window"]),
            tuple(saved["targets"]),
            outputs,
            tuple(saved["hidden"]),
            np.array(saved["means"], float),
            np.array(saved["deviations"], float),
            centres,
            spreads,
            tuple(saved.get("outside", ())),
        )
