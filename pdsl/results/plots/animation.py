"""Quantities that move with time, or along a family, as a GIF."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import SubFigure
from PIL import Image

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text
from pdsl.language.statement import TIME
from pdsl.results.files import FilePath, checked_output, replacing
from pdsl.results.plots import panels
from pdsl.results.plots.figure import PanelGroup, assemble
from pdsl.results.plots.layout import plane_of, title_of, usual_value
from pdsl.results.plots.views import View
from pdsl.results.points import checked_place
from pdsl.results.readings.expression import SolvedExpression

_MOST_FRAMES = 1000
_FRAME_MILLISECONDS = 100
_DPI = 90

Mover = Callable[[int], None]  # shows the frame of that number


@dataclass(frozen=True, repr=False)
class Animation:
    """A GIF, which a notebook plays."""

    gif: bytes

    def _repr_html_(self) -> str:
        return f'<img alt="animation" src="data:image/gif;base64,{base64.b64encode(self.gif).decode()}">'


def moving_coordinate(coordinates: Sequence[str], family: Sequence[str]) -> str:
    """Time, or else a family's coordinate."""
    for name in (TIME, *family):
        if name in coordinates:
            return name
    raise ProblemError("There is nothing to animate: neither t nor the coordinate of a family is free.")


def animation_of(
    quantities: Sequence[SolvedExpression], fixed: Mapping[str, float], path: FilePath | None, frames: int
) -> Animation:
    solution = quantities[0].solution
    target = None if path is None else checked_output(path, (".gif",), solution.statement.inputs)
    if not isinstance(frames, Integral) or not 2 <= frames <= _MOST_FRAMES:
        raise ProblemError(f"frames must be a whole number from 2 to {_MOST_FRAMES}, not {frames!r}.")
    statement, place = solution.statement, checked_place(solution.statement, fixed)
    views = [View(quantity, place) for quantity in quantities]
    along = moving_coordinate([name for view in views for name in view.free], statement.family)
    stations, movers = np.linspace(*statement.domain[along], frames), list[Mover]()
    blocks = [
        PanelGroup(1, partial(_panel, view=view, along=along, stations=stations, movers=movers))
        for view in views
        if view.free
    ]
    picture = assemble(blocks, title_of(solution, place))
    picture.set_dpi(_DPI)
    canvas, images = FigureCanvasAgg(picture), []
    for frame in range(frames):
        for move in movers:
            move(frame)
        canvas.draw()
        picture.set_layout_engine("none")  # or the panels would jitter
        images.append(Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB"))
    gif = io.BytesIO()
    images[0].save(gif, "GIF", save_all=True, append_images=images[1:], duration=_FRAME_MILLISECONDS, loop=0)
    if target:
        with replacing(target) as draft:
            draft.write_bytes(gif.getbuffer())
    return Animation(gif.getvalue())


def _panel(part: SubFigure, view: View, along: str, stations: Floats, movers: list[Mover]) -> None:
    """A map or a curve on one scale for all frames. A function of time alone gets a dot that travels along it."""
    if view.free == (along,):
        panels.curves(part, [view], view.axes()[along], logarithmic=False)
        (dot,), heights = part.axes[0].plot([], [], "o", color="C3", clip_on=False), view.values({along: stations})
        return movers.append(lambda frame: dot.set_data(stations[[frame]], heights[[frame]]))
    shown = plane_of(view.at({along: stations[0]}))
    held = {name: usual_value(view, name) for name in view.free if name not in (*shown, along)}
    cuts = [view.at({along: station, **held}) for station in stations.tolist()]
    axes = cuts[0].axes(fineness=1)
    sheets, plot = np.array([cut.values(axes) for cut in cuts]), part.add_subplot()
    colours = panels.colour_scale(sheets)
    if len(axes) == 2:
        panels.colour_bar(part, [plot], colours, view.label)

    def move(frame: int) -> None:
        plot.clear()
        if len(axes) == 2:
            panels.draw_map(plot, cuts[frame], axes, sheets[frame], colours)
        else:
            plot.plot(axes[shown[0]], sheets[frame])
            plot.update_datalim(
                [(axes[shown[0]][0], extreme(sheets, None)) for extreme in (np.fmin.reduce, np.fmax.reduce)]
            )
            panels.label_curves(plot, shown[0], view.label)
        plot.set_title(place_text({along: float(f"{stations[frame]:.4g}"), **held}), loc="left", **panels.AS_TEXT)

    movers.append(move)
