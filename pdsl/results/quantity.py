"""One expression of a solution, with its pictures. They are imported late, since matplotlib is slow to load.

A family is a coordinate that stands for a parameter, so that one solution covers a range of its values.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pdsl.results.files import FilePath
from pdsl.results.readings.expression import SolvedExpression

if TYPE_CHECKING:
    from pdsl.results.plots.animation import Animation
    from pdsl.results.plots.figure import Picture

FRAMES = 41  # of an animation, which then shows round times


@dataclass(frozen=True, eq=False, repr=False)
class Quantity(SolvedExpression):
    """What `solution[text]` gives. Every method takes coordinates by name."""

    def plot(self, /, path: FilePath | None = None, **fixed: float) -> Picture:
        """A picture over the coordinates that are not fixed, also written to `path` if there is one."""
        from pdsl.results.plots.layout import picture_of

        return picture_of([self], fixed, path)

    def plot_deformed(self, /, path: FilePath | None = None, scale: float | None = None, **fixed: float) -> Picture:
        """Its colours on a solid that is displaced by `scale` times the true amount."""
        from pdsl.results.plots.layout import deformed_picture

        return deformed_picture(self.solution, self, scale, fixed, path)

    def plot_error(self, /, path: FilePath | None = None, **fixed: float) -> Picture:
        """A picture of `error`, or of the true error for a field that has an `exact`."""
        from pdsl.results.plots.layout import picture_of
        from pdsl.results.plots.views import error_view

        return picture_of([self], fixed, path, error_view)

    def animate(self, /, path: FilePath | None = None, frames: int = FRAMES, **fixed: float) -> Animation:
        """How it moves with time, or along a family. `path` is a .gif."""
        from pdsl.results.plots.animation import animation_of

        return animation_of([self], fixed, path, frames)
