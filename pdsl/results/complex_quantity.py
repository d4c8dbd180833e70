"""A complex expression of a solution, which is read through its real and its imaginary part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pdsl.compiler.evaluation import coordinates_of
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.results.files import FilePath
from pdsl.results.points import listing
from pdsl.results.quantity import FRAMES, Quantity
from pdsl.results.reading import Reading

if TYPE_CHECKING:
    from pdsl.results.plots.animation import Animation
    from pdsl.results.plots.figure import Picture


@dataclass(frozen=True, eq=False, repr=False)
class ComplexQuantity:
    """What `solution[text]` gives if the value is complex. An error is the magnitude of the complex difference."""

    text: str
    real: Quantity
    imag: Quantity

    @property
    def coordinates(self) -> tuple[str, ...]:
        """The coordinates that it depends on."""
        return coordinates_of(self.real.solution.statement, self.real.expression**2 + self.imag.expression**2)

    def __repr__(self) -> str:
        if not self.coordinates:
            return f"{self.text} = {self.read()}"
        return f"<{self.text}, a complex function of {listing(self.coordinates)}>"

    def __call__(self, /, *unnamed: ArrayLike, **at: ArrayLike) -> NDArray[np.complex128]:
        """Values at points that broadcast; NaN in a hole."""
        return np.asarray(self.real(*unnamed, **at) + 1j * self.imag(*unnamed, **at))

    def error(self, /, **at: ArrayLike) -> Floats:
        """The estimated absolute error of those values."""
        return np.asarray(np.hypot(self.real.error(**at), self.imag.error(**at)))

    def read(self, /, **at: float) -> Reading:
        """The value at one point, with its error."""
        return _joined(self.real.read(**at), self.imag.read(**at))

    def mean(self, /, **fixed: float) -> Reading:
        """The mean over the coordinates that are not fixed."""
        return _joined(self.real.mean(**fixed), self.imag.mean(**fixed))

    def max(self, /, *_: Any, **__: Any) -> NoReturn:
        """Complex numbers have no order, so this raises ProblemError, as `min` and the crossings do."""
        text = self.text
        raise ProblemError(f"'{text}' is complex, and so has no order. Ask for abs({text}), re({text}) or im({text}).")

    min = crossing = crossings = max

    def polar(self) -> list[Quantity]:
        """Its magnitude and its phase."""
        return [Quantity.of(self.real.solution, f"{part}({self.text})") for part in ("abs", "arg")]

    def plot(self, /, path: FilePath | None = None, **fixed: float) -> Picture:
        """A picture of its magnitude and its phase, also written to `path` if there is one."""
        from pdsl.results.plots.layout import picture_of

        return picture_of(self.polar(), fixed, path)

    def plot_error(self, /, path: FilePath | None = None, **fixed: float) -> Picture:
        """A picture of the error of each part."""
        from pdsl.results.plots.layout import picture_of
        from pdsl.results.plots.views import error_view

        return picture_of([self.real, self.imag], fixed, path, error_view)

    def animate(self, /, path: FilePath | None = None, frames: int = FRAMES, **fixed: float) -> Animation:
        """How its magnitude and its phase move with time, or along a family. `path` is a .gif."""
        from pdsl.results.plots.animation import animation_of

        return animation_of(self.polar(), fixed, path, frames)


def _joined(real: Reading, imaginary: Reading) -> Reading:
    """The complex reading of these two parts."""
    value: Any = complex(real.value, imaginary.value)
    place: Mapping[str, float] = {**real.at, **imaginary.at}
    error = float(np.hypot(real.error, imaginary.error))
    return replace(real, value=value, error=error, at=place, note=real.note or imaginary.note)
