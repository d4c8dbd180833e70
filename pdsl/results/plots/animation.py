"""Quantities that move with time, or along a family, as a GIF.

A family is a coordinate that stands for a parameter. Stations are the moving coordinate's values, one for each frame. A
`View` is a quantity with some coordinates fixed, and a cut is the view at one station.
"""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import SubFigure
from PIL import Image

from pdsl.fields.base import Floats
from pdsl.language.derived_units import with_unit
from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text
from pdsl.language.statement import TIME
from pdsl.results.files import FilePath, checked_output, replacing
from pdsl.results.plots import maps, panels
from pdsl.results.plots.figure import PanelGroup, assemble
from pdsl.results.plots.labels import AS_TEXT, label_curves
from pdsl.results.plots.layout import panel_size, plane_of, title_of, usual_value
from pdsl.results.plots.views import View, motion_views
from pdsl.results.points import checked_place
from pdsl.results.readings.expression import SolvedExpression

_MOST_FRAMES = 1000  # each is held in memory
_FRAME_MILLISECONDS = 100
_DPI = 90  # less than a still picture's, for the size of the file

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
    quantities: Sequence[SolvedExpression],
    fixed: Mapping[str, float],
    path: FilePath | None,
    frames: int,
    with_motion: bool = False,
) -> Animation:
    """Draws the quantities in so many frames, and writes the GIF to `path` if there is one.

    `with_motion` adds the streamlines of a flow, or the deformed shape of a solid.
    """
    solution = quantities[0].solution
    target = None if path is None else checked_output(path, (".gif",), solution.statement.inputs)
    if not isinstance(frames, Integral) or not 2 <= frames <= _MOST_FRAMES:
        raise ProblemError(f"frames must be a whole number from 2 to {_MOST_FRAMES}, not {frames!r}.")
    statement = solution.statement
    place = checked_place(statement, fixed)
    views = [View(quantity, place) for quantity in quantities] + (motion_views(solution, place) if with_motion else [])
    along = moving_coordinate([name for view in views for name in view.free], statement.family)
    stations = np.linspace(*statement.domain[along], frames)
    movers: list[Mover] = []
    blocks = [_panel(view, along, stations, movers) for view in views if view.free]
    picture = assemble(blocks, title_of(solution, place))
    picture.set_dpi(_DPI)
    canvas = FigureCanvasAgg(picture)
    images = []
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
            draft.write_bytes(gif.getvalue())
    return Animation(gif.getvalue())


def _panel(view: View, along: str, stations: Floats, movers: list[Mover]) -> PanelGroup:
    """A map or a curve on one scale for all frames. Drawing it adds its mover to `movers`."""
    if view.free == (along,):
        return PanelGroup(1, lambda part: movers.append(_travelling_dot(part, view, stations)))
    shown = plane_of(view.at({along: stations[0]}))
    held = {name: usual_value(view, name) for name in view.free if name not in (*shown, along)}
    cuts = [view.at({along: station, **held}) for station in stations.tolist()]
    titles = [place_text({along: float(f"{station:.4g}"), **held}) for station in stations]
    moving = _moving_curve if len(shown) == 1 else _moving_map
    width, height = panel_size(cuts[0])
    return PanelGroup(width, lambda part: movers.append(moving(part, cuts, titles)), height)


def _travelling_dot(part: SubFigure, view: View, stations: Floats) -> Mover:
    """Draws a function of the moving coordinate alone as a whole curve, and returns what moves a dot along it."""
    (along,) = view.free
    panels.curves(part, [view], view.axes()[along], logarithmic=False)
    (dot,) = part.axes[0].plot([], [], "o", color="C3", clip_on=False)
    heights = view.values({along: stations})
    return lambda frame: dot.set_data(stations[[frame]], heights[[frame]])


def _moving_curve(part: SubFigure, cuts: Sequence[View], titles: Sequence[str]) -> Mover:
    """Returns what draws each frame's curve, on limits that hold all of them."""
    axes = cuts[0].axes(fineness=1)
    ((name, axis),) = axes.items()
    curves = np.array([cut.values(axes) for cut in cuts])
    plot = part.add_subplot()

    def move(frame: int) -> None:
        plot.clear()
        plot.plot(axis, curves[frame])
        plot.update_datalim([(axis[0], extreme(curves, None)) for extreme in (np.fmin.reduce, np.fmax.reduce)])
        label_curves(plot, with_unit(cuts[0].statement, name), cuts[0].label)
        plot.set_title(titles[frame], loc="left", **AS_TEXT)

    return move


def _moving_map(part: SubFigure, cuts: Sequence[View], titles: Sequence[str]) -> Mover:
    """Returns what draws each frame's colour map, under one colour bar."""
    sheets, note = maps.colour_maps(cuts, fineness=1)
    colours = maps.colour_scale(sheets, cuts[0])
    (plot,) = maps.subplots(part, cuts[0])
    maps.colour_bar(part, [plot], colours, sheets, cuts[0].label)

    def move(frame: int) -> None:
        plot.clear()
        sheets[frame].draw(plot, colours)
        plot.set_title(", ".join(filter(None, [titles[frame], note])), loc="left", **AS_TEXT)

    return move
