"""When and where runs are recorded.

A run is one simulated solution. A frame is the values at one output time. Sensors are scattered points that take the
place of a grid. `statement.placing` names the unknowns that move a bound or the place of a condition.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from pdsl.compiler.domain import domain_of
from pdsl.compiler.march import find_march
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError, suggestion
from pdsl.language.statement import NEARNESS, TIME, Statement
from pdsl.results.sampling import open_mesh
from pdsl.solvers.batches.sharing import over_all_ranges

SENSOR = "sensor"

_POINTS_A_SIDE = {1: 64, 2: 64}  # by the dimensions of space: a usual picture for a convolutional network
_POINTS_OTHERWISE = 16  # so that a frame in three dimensions is as large as one in two
_MOST_POINTS = 1e5  # along an axis
_FRAMES = 100  # after the first, by default
_SHORTEST_DT = 1e-8  # of the span
_MOST_VALUES = 1e9  # in one run, which is 8 GB


@dataclass(frozen=True, eq=False)
class OutputLayout:
    """A run is an array of (times, *places, fields). The places are the `grid`, or one axis of `sensors`.

    A steady problem has no `time`, and one frame. Unknown functions are sampled on the grid in either case.
    """

    time: str | None
    times: Floats
    grid: Mapping[str, Floats]
    sensors: Mapping[str, Floats]
    fields: tuple[str, ...]

    @property
    def dt(self) -> float:
        return float(self.times[-1] - self.times[0]) / max(len(self.times) - 1, 1)

    @property
    def places(self) -> dict[str, int]:
        """The length of each axis of space in a run."""
        if self.sensors:
            return {SENSOR: len(next(iter(self.sensors.values())))}
        return {name: len(points) for name, points in self.grid.items()}

    @property
    def frame(self) -> tuple[int, ...]:
        """The shape of the values at one time."""
        return (*self.places.values(), len(self.fields))

    def coordinates(self) -> dict[str, Floats]:
        """Those of space, shaped to broadcast against the places."""
        return dict(self.sensors) or open_mesh(self.grid)

    def to_json(self) -> dict[str, Any]:
        """The layout as a dictionary for saving, with the times as the first, the last and their count."""
        return vars(self) | {"times": [self.times[0], self.times[-1], len(self.times)]}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        grid, sensors = ({name: np.array(v, float) for name, v in saved[key].items()} for key in ("grid", "sensors"))
        return cls(saved["time"], np.linspace(*saved["times"]), grid, sensors, tuple(saved["fields"]))


def whole_number(name: str, value: Any, least: int, most: float = 1e9) -> int:
    """A user's setting as an int, or an error that names it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ProblemError(f"{name} must be a whole number from {least} to {most:,.0f}, not {value!r}.")
    return int(value)


def chosen(kind: str, names: str | Sequence[str] | None, choices: Sequence[str]) -> tuple[str, ...]:
    """The user's choice of names, or all `choices` if there is none. Raises ProblemError, which calls them `kind`."""
    picked = tuple(choices) if names is None else (names,) if isinstance(names, str) else tuple(names)
    for name in picked:
        if name not in choices:
            hint = suggestion(str(name), choices) or f" Choose from {', '.join(choices)}."
            raise ProblemError(f"'{name}' is not among the {kind}.{hint}")
    if not picked or len(set(picked)) < len(picked):
        raise ProblemError(f"name one or more of the {kind}, each once: {', '.join(choices)}.")
    return picked


def time_of(statement: Statement) -> str | None:
    """The coordinate along which runs are recorded, or None for a steady problem."""
    if TIME in statement.domain:
        return TIME
    return march.coordinate if (march := find_march(statement)) else None


def make_layout(statement: Statement, dt: Any = None, grid: Any = None, sensors: Any = None) -> OutputLayout:
    """The times and places of the output, from the user's settings, which it checks.

    Where unknowns move a bound, the layout covers every run.
    """
    time = time_of(statement)
    statement = over_all_ranges(statement)
    space = [name for name in statement.domain if name != time]
    if not space and (grid is not None or sensors is not None):
        raise ProblemError("this problem has no coordinate of space, so it takes no grid and no sensors.")
    usual = _POINTS_A_SIDE.get(len(space), _POINTS_OTHERWISE)
    if isinstance(grid, Mapping):
        counts = dict.fromkeys(space, usual) | {name: grid[name] for name in chosen("coordinates", list(grid), space)}
    else:
        counts = dict.fromkeys(space, usual if grid is None else grid)
    axes = {
        name: np.linspace(*statement.domain[name], whole_number("grid", n, 2, _MOST_POINTS))
        for name, n in counts.items()
    }
    placed = {} if sensors is None else _sensors(statement, space, sensors)
    layout = OutputLayout(time, _times(statement, time, dt), axes, placed, tuple(statement.fields))
    if len(layout.times) * np.prod(layout.frame, dtype=float) > _MOST_VALUES:
        raise ProblemError(f"one run would hold over {_MOST_VALUES:,.0f} values. Use a longer dt or a smaller grid.")
    return layout


def _times(statement: Statement, time: str | None, dt: Any) -> Floats:
    """The times of the frames, `dt` apart from the start."""
    if time is None:
        if dt is not None:
            raise ProblemError("this problem is steady, so it takes no dt.")
        return np.zeros(1)
    span = statement.length(time)
    dt = span / _FRAMES if dt is None else dt
    if not isinstance(dt, Real) or not _SHORTEST_DT * span <= float(dt) <= span:
        raise ProblemError(
            f"dt must be a number between {_SHORTEST_DT * span:g} and the span of {time}, {span:g}, not {dt!r}."
        )
    lower, upper = statement.domain[time]
    return np.minimum(lower + float(dt) * np.arange(int(span / float(dt) * (1 + NEARNESS)) + 1), upper)


def _sensors(statement: Statement, space: Sequence[str], sensors: Any) -> dict[str, Floats]:
    """The user's sensors as one array for each coordinate of space. All must lie in the domain."""
    try:
        columns = np.broadcast_arrays(*(np.atleast_1d(np.asarray(sensors[name], float)) for name in space))
        sound = len(sensors) == len(space) and columns[0].ndim == 1 and columns[0].size > 0
    except (LookupError, TypeError, ValueError):
        sound = False
    if not sound:
        example = ", ".join(f"'{name}': [...]" for name in space)
        raise ProblemError(f"give the sensors as {{{example}}}, with one number for each sensor.")
    for name, column in zip(space, columns):
        (lower, upper) = statement.domain[name]
        slack = NEARNESS * statement.length(name)
        if outside := [place for place in column if not lower - slack <= place <= upper + slack]:
            raise ProblemError(f"a sensor at {name} = {outside[0]:g} is outside the domain, {lower:g} to {upper:g}.")
    placed = {name: column.clip(*statement.domain[name]) for name, column in zip(space, columns)}
    if not statement.placing and not (inside := domain_of(statement).contains(placed)).all():
        place = ", ".join(f"{name} = {column[inside.argmin()]:g}" for name, column in placed.items())
        raise ProblemError(f"a sensor at {place} is outside the shape.")
    return placed
