"""Chooses the panels that suit each quantity's free coordinates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import SubFigure

from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text
from pdsl.language.statement import TIME
from pdsl.results.data import SolutionData
from pdsl.results.files import FilePath
from pdsl.results.plots import panels
from pdsl.results.plots.figure import PanelGroup, Picture, assemble
from pdsl.results.plots.views import View
from pdsl.results.points import checked_place
from pdsl.results.readings.expression import SolvedExpression
from pdsl.results.sampling import polar_angle

_SLICES = 4
_SLICED_COORDINATES = 3
_VISIBLE = 0.05  # the least share of a panel's height over which each of its curves must vary


def picture_of(
    quantities: Sequence[SolvedExpression],
    fixed: Mapping[str, float],
    path: FilePath | None,
    view: Callable[[SolvedExpression, Mapping[str, float]], View] = View,
) -> Picture:
    solution = quantities[0].solution
    place = checked_place(solution.statement, fixed)
    blocks = _blocks([view(quantity, place) for quantity in quantities])
    if not blocks:
        raise ProblemError("There is nothing to draw: no coordinate is left free. To get a number, use .read(...).")
    return assemble(blocks, title_of(solution, place), path, solution.statement.inputs)


def title_of(solution: SolutionData, place: Mapping[str, float]) -> str:
    heading = ", at ".join(filter(None, [solution.statement.name, place_text(place)]))
    return f"{heading}\n{solution.verdict()}".strip()


def convergence_picture(solution: SolutionData, path: FilePath | None) -> Picture:
    history = PanelGroup(1, partial(panels.convergence, reports=[solution.report]))
    return assemble([history], title_of(solution, {}), path, solution.statement.inputs)


def comparison_picture(solutions: Sequence[SolutionData]) -> Picture:
    """How each method converged, beside the most accurate of their answers."""
    best = min(solutions, key=lambda solution: solution.error_estimate)
    blocks = _blocks([View(SolvedExpression.of(best, name), {}) for name in best.statement.fields])
    history = PanelGroup(1, partial(panels.convergence, reports=[solution.report for solution in solutions]))
    return assemble([history, *blocks], f"{best.statement.name}\nfields by {best.verdict()}".strip())


def _blocks(views: Sequence[View]) -> list[PanelGroup]:
    blocks = [block for view in views if len(view.free) > 1 for block in _map_blocks(view)]
    for free in dict.fromkeys(view.free for view in views if len(view.free) == 1):
        blocks += _curve_blocks([view for view in views if view.free == free])
    return blocks


def _curve_blocks(views: Sequence[View]) -> list[PanelGroup]:
    """Curves share a panel as long as none is flattened by the others."""
    axis, logarithmic = panels.curve_axis(views)
    groups: list[tuple[list[View], list[tuple[float, float]]]] = []
    for view in views:
        values = view.values({view.free[0]: axis})
        span = (np.fmin.reduce(values), np.fmax.reduce(values))
        for members, spans in groups:
            if np.ptp([*spans, span], axis=1).min() >= _VISIBLE * np.ptp([*spans, span]):
                members.append(view)
                spans.append(span)
                break
        else:
            groups.append(([view], [span]))
    return [
        PanelGroup(1, partial(panels.curves, views=group, axis=axis, logarithmic=logarithmic)) for group, _ in groups
    ]


def _map_blocks(view: View) -> Iterator[PanelGroup]:
    statement = view.statement
    if len(view.free) == 2:
        if set(view.free) <= set(statement.space):
            yield PanelGroup(1, partial(panels.maps, views={"": view}))
        else:
            yield PanelGroup(2, partial(_map_and_profiles, view=view))
        return
    plane = plane_of(view)
    others = sorted((name for name in view.free if name not in plane), key=lambda name: name != TIME)
    usual = {name: usual_value(view, name) for name in others}
    for name in others[:_SLICED_COORDINATES]:
        rest = {other: value for other, value in usual.items() if other != name}
        places = [{name: station, **rest} for station in view.at(rest).stations(name, _SLICES)]
        slices = {"\n".join(filter(None, [place_text({name: p[name]}), place_text(rest)])): view.at(p) for p in places}
        yield PanelGroup(2.7, partial(panels.maps, views=slices))


def plane_of(view: View) -> tuple[str, ...]:
    """The one or two coordinates to draw over, where there may be more."""
    polar = ("r", polar_angle(view.statement) or "")
    return polar if set(polar) <= set(view.free) else view.free[:2]


def usual_value(view: View, name: str) -> float:
    """Where a coordinate is held while another is sliced: off the middle, where a symmetric field may be zero."""
    lower, upper = view.statement.domain[name]
    return lower + (upper - lower) * (0.4 if name in view.statement.space else 0.5)


def _map_and_profiles(part: SubFigure, view: View) -> None:
    left, right = part.subfigures(1, 2, squeeze=False).flat
    panels.maps(left, {"": view})
    panels.profiles(right, view)
