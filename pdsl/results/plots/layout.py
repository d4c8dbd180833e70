"""Chooses the panels that suit each quantity's free coordinates.

A `View` is a quantity with some coordinates fixed; the rest are free. It is on a shape if it is drawn on triangles that
follow the domain, and not on a grid. A map is a colour plot, and a block is a `PanelGroup`, whose size is counted in
ordinary panels. Sizes that have no name here are a matter of looks only.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real

import numpy as np
from matplotlib.figure import SubFigure

from pdsl.compiler.on_meshes.values import finest_field
from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text
from pdsl.language.statement import TIME
from pdsl.results.data import SolutionData
from pdsl.results.files import FilePath
from pdsl.results.plots import panels, shapes
from pdsl.results.plots.figure import PanelGroup, Picture, assemble
from pdsl.results.plots.labels import AS_TEXT
from pdsl.results.plots.maps import maps, subplots, tessellation_of
from pdsl.results.plots.views import View, motion_views, size_of, vector_view
from pdsl.results.points import checked_place
from pdsl.results.readings.expression import SolvedExpression
from pdsl.results.sampling import polar_angle
from pdsl.results.vectors import VectorField, displacement_of

_SLICES = 4  # as many as fit side by side
_SLICED_COORDINATES = 3  # each takes a row
_WIDE = 2.2  # times its height, from which a shape gets a panel of double width
_TALLEST = 1.5  # in panels
_LABELS = 0.25  # of a panel's height, for the title and the axis under it
_ENLARGED = 1.3  # a mesh needs more room than colours do
_VISIBLE = 0.05  # the least share of a panel's height over which each of its curves must vary


def picture_of(
    quantities: Sequence[SolvedExpression],
    fixed: Mapping[str, float],
    path: FilePath | None,
    view: Callable[[SolvedExpression, Mapping[str, float]], View] = View,
    with_motion: bool = False,
) -> Picture:
    """A picture of the quantities over their free coordinates. `view` may show their errors instead.

    `with_motion` adds the streamlines of a flow, or the deformed shape of a solid.
    """
    solution = quantities[0].solution
    place = checked_place(solution.statement, fixed)
    views = [view(quantity, place) for quantity in quantities]
    return _picture(solution, views + (motion_views(solution, place) if with_motion else []), place, path)


def vector_picture(solution: SolutionData, text: str, fixed: Mapping[str, float], path: FilePath | None) -> Picture:
    """A picture of the size of the vector that `text` names, under its streamlines or arrows."""
    vector = VectorField.parse(solution.statement, text)
    view = vector_view(solution, vector, checked_place(solution.statement, fixed))
    return _picture(solution, [view], view.fixed, path)


def deformed_picture(
    solution: SolutionData,
    quantity: SolvedExpression | None,
    scale: float | None,
    fixed: Mapping[str, float],
    path: FilePath | None,
) -> Picture:
    """A picture of the displaced solid, coloured by the quantity, or else by the displacement's size."""
    place = checked_place(solution.statement, fixed)
    displacement = displacement_of(solution.statement)
    if displacement is None:
        raise ProblemError("There is no deformed shape to draw: no fields are coupled as a solid's displacements are.")
    if scale is not None and not (isinstance(scale, Real) and 0 <= scale < np.inf):
        raise ProblemError(f"scale must be a finite number that is not negative, not {scale!r}.")
    view = View(quantity or size_of(solution, displacement), place, displacement=displacement, magnification=scale)
    if len(set(view.free) & set(solution.statement.space)) < 2:
        raise ProblemError("A deformed shape is drawn for a quantity of at least two free coordinates of space.")
    return _picture(solution, [view], place, path)


def mesh_picture(solution: SolutionData, path: FilePath | None) -> Picture:
    """A picture of the finest field's mesh, or of its surface in three dimensions."""
    statement = solution.statement
    field = finest_field(solution.fields)
    if field is None or field.mesh.dimension == 1:
        raise ProblemError("There is no mesh to draw: only 'fem' makes one, in two or three dimensions.")
    name = next(name for name, own in solution.fields.items() if own is field)
    others = {other: bounds[0] for other, bounds in statement.domain.items() if other not in statement.space}
    view = View(SolvedExpression.of(solution, name), others)

    def draw(part: SubFigure) -> None:
        (plot,) = subplots(part, view)
        grid = tessellation_of(view)
        shapes.draw_mesh(plot, grid, field.mesh)
        shapes.frame(plot, grid, np.array([grid.cartesian.min(axis=0), grid.cartesian.max(axis=0)]))
        plot.set_title(f"{len(field.mesh):,} elements of order {field.order}", fontsize="medium", **AS_TEXT)

    width, height = panel_size(view)
    return assemble(
        [PanelGroup(_ENLARGED * width, draw, _ENLARGED * height)], title_of(solution, {}), path, statement.inputs
    )


def panel_size(view: View) -> tuple[float, float]:
    """The width and the height, in ordinary panels, that suit one map in true proportions."""
    if not view.is_on_shape or polar_angle(view.statement):
        return 1.0, 1.0
    if len(view.free) == 3:
        return 1.2, 1.25
    across, up = map(view.statement.length, view.free)
    if across > _WIDE * up:
        return 2.0, _LABELS + min(1.0, _WIDE * up / across) * (1.3 if view.displacement else 1.0)
    return 1.0, float(np.clip(up / across, 1.0, _TALLEST))


def _picture(
    solution: SolutionData, views: Sequence[View], place: Mapping[str, float], path: FilePath | None
) -> Picture:
    """The views side by side, written to `path` if there is one."""
    blocks = _blocks(views)
    if not blocks:
        raise ProblemError("There is nothing to draw: no coordinate is left free. To get a number, use .read(...).")
    return assemble(blocks, title_of(solution, place), path, solution.statement.inputs)


def title_of(solution: SolutionData, place: Mapping[str, float]) -> str:
    """The problem's name and the place, over the line on how far the answer can be trusted."""
    statement = solution.statement
    mode = ""
    if statement.eigenvalue:
        real, imaginary = statement.source["mode"]
        mode = f"{statement.eigenvalue} = {complex(real, imaginary) if imaginary else real:.7g}"
    heading = ", at ".join(filter(None, [statement.name, ", ".join(filter(None, [mode, place_text(place)]))]))
    return f"{heading}\n{solution.verdict()}".strip()


def convergence_picture(solution: SolutionData, path: FilePath | None) -> Picture:
    """The error estimate of each attempt against the time taken."""
    history = PanelGroup(1, partial(panels.convergence, reports=[solution.report]))
    return assemble([history], title_of(solution, {}), path, solution.statement.inputs)


def comparison_picture(solutions: Sequence[SolutionData]) -> Picture:
    """How each method converged, beside the most accurate of their answers."""
    best = min(solutions, key=lambda solution: solution.error_estimate)
    blocks = _blocks([View(SolvedExpression.of(best, name), {}) for name in best.statement.fields])
    history = PanelGroup(1, partial(panels.convergence, reports=[solution.report for solution in solutions]))
    return assemble([history, *blocks], f"{best.statement.name}\nfields by {best.verdict()}".strip())


def _blocks(views: Sequence[View]) -> list[PanelGroup]:
    """Maps for the views of several coordinates, and then curves for those of one."""
    blocks = [block for view in views if len(view.free) > 1 for block in _map_blocks(view, len(views) == 1)]
    for free in dict.fromkeys(view.free for view in views if len(view.free) == 1):
        blocks += _curve_blocks([view for view in views if view.free == free])
    return blocks


def _curve_blocks(views: Sequence[View]) -> list[PanelGroup]:
    """The panels for views of one coordinate. Curves share a panel as long as none is flattened by the others."""
    axis, logarithmic = panels.curve_axis(views)
    groups: list[tuple[list[View], list[tuple[float, float]]]] = []
    for view in views:
        values = view.values({view.free[0]: axis})
        span = (np.fmin.reduce(values), np.fmax.reduce(values))
        for members, spans in groups:
            is_alike = view.is_phase == members[0].is_phase
            if is_alike and np.ptp([*spans, span], axis=1).min() >= _VISIBLE * np.ptp([*spans, span]):
                members.append(view)
                spans.append(span)
                break
        else:
            groups.append(([view], [span]))
    return [
        PanelGroup(1, partial(panels.curves, views=group, axis=axis, logarithmic=logarithmic)) for group, _ in groups
    ]


def _map_blocks(view: View, is_alone: bool) -> Iterator[PanelGroup]:
    """Yields the panels for a view of several coordinates: one map for two, and rows of slices for more.

    A solid shows its surface, and slices too if it is alone in the picture.
    """
    statement = view.statement
    if view.is_on_shape:
        width, height = panel_size(view)
        title = place_text({name: at for name, at in view.fixed.items() if view.vector and name in statement.space})
        yield PanelGroup(width, partial(maps, views={title: view}), height)
        if len(view.free) == 2 or view.displacement or not is_alone:
            return
    if len(view.free) == 2:
        if set(view.free) <= set(statement.space):
            yield PanelGroup(1, partial(maps, views={"": view}))
        else:
            yield PanelGroup(2, partial(_map_and_profiles, view=view))
        return
    plane = plane_of(view) if not view.is_on_shape else view.free[:2]
    others = sorted((name for name in view.free if name not in plane), key=lambda name: name != TIME)
    usual = {name: usual_value(view, name) for name in others}
    for name in others[:_SLICED_COORDINATES]:
        rest = {other: value for other, value in usual.items() if other != name}
        places = [{name: station, **rest} for station in view.at(rest).stations(name, _SLICES)]
        slices = {"\n".join(filter(None, [place_text({name: p[name]}), place_text(rest)])): view.at(p) for p in places}
        first = next(iter(slices.values()))
        width, height = panel_size(first)
        if width < 2:
            yield PanelGroup(2.7, partial(maps, views=slices))
        else:  # a long shape needs the whole width
            yield PanelGroup(width, partial(maps, views=slices, stacked=True), height * len(slices) * 0.8)


def plane_of(view: View) -> tuple[str, ...]:
    """The coordinates to draw over, where there may be more: one or two, or the three of a solid's surface."""
    space = tuple(name for name in view.free if name in view.statement.space)
    if view.at({name: 0.0 for name in view.free if name not in space}).is_on_shape:
        return space
    polar = ("r", polar_angle(view.statement) or "")
    return polar if set(polar) <= set(view.free) else view.free[:2]


def usual_value(view: View, name: str) -> float:
    """Where a coordinate is held while another is sliced: off the middle, where a symmetric field may be zero."""
    lower, upper = view.statement.domain[name]
    return lower + (upper - lower) * (0.4 if name in view.statement.space else 0.5)


def _map_and_profiles(part: SubFigure, view: View) -> None:
    left, right = part.subfigures(1, 2, squeeze=False).flat
    maps(left, {"": view})
    panels.profiles(right, view)
