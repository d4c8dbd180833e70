"""Windows cut from runs, with their answers. The runs are split into parts, so that no window spans two.

A run is one simulation with randomly drawn unknowns. A frame is its fields at one time, and a window is a few
consecutive frames. A window's answers are the true values of what the network must output: unknowns scaled by `to_band`
to [-1, 1] over their range, and hidden (unobserved) variables of an ODE at the window's start. The targets are the
unknowns that the user asked for. A deviation is a standard deviation.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from pdsl.compiler.march import find_march
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement, Unknown
from pdsl.language.symbols import Series, symbol
from pdsl.solvers.batches.draws import to_band
from pdsl.solvers.batches.outcomes import movement
from pdsl.solvers.batches.points import Axes
from pdsl.solvers.batches.runs import Runs, blocks, sliding
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.noise import TrainingNoise

Split = Literal["training", "validation", "calibration"]

FEWEST_RUNS = 10  # so that each split has some
_AT_REST = 0.02  # of a run's greatest movement within a window
_VALIDATION_PARTS = 16  # one run in so many chooses the best weights
_HELD_OUT_PARTS = 5  # one in so many is kept from training, for that and for calibration
_SCALING_RUNS = 2000  # give the outputs' scales to about 2%
_SCALING_VALUES = 4_000_000  # read for the fields' scales: few enough to copy


@dataclass(frozen=True)
class WindowSample:
    """A batch of training windows.

    `frames` are noisy, `answers` are standardised, and `times` are those of the first frames.
    """

    frames: Floats
    answers: Floats
    times: Floats


class WindowDataset:
    """Draws noisy windows from the runs, and works out the `design` of a network that reads them.

    Beside the `targets`, it predicts each other unknown that `can_predict` allows, for refinement to start from.
    """

    def __init__(
        self,
        statement: Statement,
        runs: Runs,
        window: int,
        observed: tuple[str, ...],
        targets: tuple[str, ...],
        can_predict: Callable[[Unknown], bool],
        noise: Any,
    ) -> None:
        """Splits the runs, chooses the outputs, and measures the scales of fields and outputs on training runs.

        `window` counts frames, and `observed` names the fields that the network reads. `noise` is the user's setting
        for the noise to add: None for the default, 0 for none, or its size. `runs.values` is (runs, times, *places,
        fields), and `runs.truths` has the drawn unknowns by name.
        """
        self.runs = runs
        count = len(runs.values)
        if count < FEWEST_RUNS:
            raise ProblemError(f"training needs at least {FEWEST_RUNS} runs, and has {count}.")
        outside = _outside(statement, runs)
        self._groups = _groups(runs)
        self.parts = _split(self._groups)
        self._observed = [runs.layout.fields.index(name) for name in observed]

        others = [u for u in statement.unknowns.values() if u.name in runs.truths and u.name not in targets]
        helpful = [u.name for u in others if can_predict(u) and (not u.of or in_equations(statement, u.name))]
        hidden = _hidden_variables(statement, runs, observed)
        outputs = {name: self._windowed(runs.axes[name], window) for name in (*targets, *helpful)}
        outputs |= {name: {} for name in hidden}
        ones = np.ones(len(observed))  # the scales are measured below
        layout = replace(runs.layout, fields=observed)
        self.design = Design(
            statement, layout, window, targets, outputs, hidden, ones, ones, ones[:1] * 0, ones[:1], outside
        )
        self._extend()
        self._last = self._last_moving_starts(window)

        some = self.parts["training"][:_SCALING_RUNS]
        starts = self._starts(np.random.default_rng(0), some, window)
        few = max(4, _SCALING_VALUES // int(np.prod(self.design.shape)))
        values = self._frames(some[:few], starts[:few], window).reshape(-1, len(observed))
        deviations = np.where(values.std(0) > 0, values.std(0), 1.0)
        design = replace(self.design, means=values.mean(0), deviations=deviations)
        self.design = design.scaled_to(self._answers(some, starts))
        self._noise = TrainingNoise(statement, layout, noise, design.means, deviations)

    def _extend(self) -> None:
        """Gives the sites outside the shape the values of the nearest ones inside, in the fields and the answers."""
        design = self.design
        if not design.outside:
            return
        for block in blocks(self.runs.values):
            self.runs.values[block] = design.extended(self.runs.values[block])
        for name in design.maps:
            self.runs.truths[name][:] = design.extended(self.runs.truths[name][..., None])[..., 0]

    def _windowed(self, axes: Axes, window: int) -> Axes:
        """An unknown's axes, with that of time cut to one window."""
        time = self.runs.layout.time
        return {name: points[:window] - points[0] if name == time else points for name, points in axes.items()}

    def _last_moving_starts(self, window: int) -> np.ndarray:
        """For each run, the last frame at which a window may start. Later it is at rest, and says nothing."""
        if self.runs.layout.time is None:
            return np.zeros(len(self.runs.values), int)
        moved = movement(self.runs.values, window)[..., self._observed]
        moving = (moved >= _AT_REST * moved.max(1, keepdims=True)).any(2)
        return self.runs.values.shape[1] - window * (1 + moving[:, ::-1].argmax(1))

    def _starts(self, generator: np.random.Generator, runs: np.ndarray, length: int) -> np.ndarray:
        """A random first frame in each of the runs.

        A run's first window is unlike the others and is often the one measured, so it is drawn more often.
        """
        last = np.minimum(self._last[runs], self.runs.values.shape[1] - length)
        return generator.integers(-self.design.window, last + 1).clip(0)

    def _frames(self, runs: np.ndarray, starts: np.ndarray, length: int) -> Floats:
        """The observed fields in a stretch of each run, as (runs, length, *places, fields)."""
        frames = sliding(self.runs.values, length, axis=1)[runs, starts]
        return frames if self._observed == list(range(frames.shape[-1])) else frames[..., self._observed]

    def _answers(self, runs: np.ndarray, starts: np.ndarray) -> Floats:
        """The true output vector of each window, before it is standardised."""
        design = self.design
        layout = self.runs.layout
        parts = []
        for name, axes in design.outputs.items():
            if name in design.hidden:
                values = self.runs.values[..., layout.fields.index(name.rstrip("'"))]
                values = sliding(values, design.window, axis=1)[runs, starts]
                for _ in range(name.count("'")):
                    values = np.gradient(values, layout.dt, axis=1, edge_order=2)
                parts.append(values[:, :1])
                continue
            values = self.runs.truths[name][runs]
            if layout.time in axes:
                axis = 1 + list(axes).index(str(layout.time))
                values = sliding(np.moveaxis(values, axis, 1), design.window, axis=1)[np.arange(len(runs)), starts]
                values = np.moveaxis(values, 1, axis)
            parts.append(to_band(design.statement.unknowns[name], values).reshape(len(runs), -1))
        return np.hstack(parts)

    def independent_runs(self, part: Split) -> int:
        """How many runs one split has, if those with the same unknowns count as one."""
        return len(np.unique(self._groups[self.parts[part]]))

    def whole_runs(self, part: Split) -> Iterator[Floats]:
        """Each run of one split without noise, as (times, *places, observed fields)."""
        return (self.runs.values[run][..., self._observed] for run in self.parts[part])

    def first_answers(self, part: Split) -> Floats:
        """The standardised answers of each run's first window, for as many runs of one split as scales need."""
        runs = self.parts[part][:_SCALING_RUNS]
        return (self._answers(runs, 0 * runs) - self.design.centres) / self.design.spreads

    def draw(self, generator: np.random.Generator, part: Split, count: int) -> WindowSample:
        """That many random windows of one split, with noise added."""
        return self.with_future(generator, part, count, 0)[0]

    def with_future(
        self, generator: np.random.Generator, part: Split, count: int, steps: int
    ) -> tuple[WindowSample, Floats]:
        """Windows, and the frames that follow them, to which no noise is added."""
        runs = generator.choice(self.parts[part], count)
        window = self.design.window
        starts = self._starts(generator, runs, window + steps)
        frames = self._frames(runs, starts, window + steps)
        times = self.runs.layout.times
        noisy = self._noise.added(frames[:, :window], times[starts[:, None] + np.arange(window)], generator)
        answers = (self._answers(runs, starts) - self.design.centres) / self.design.spreads
        return WindowSample(noisy, answers, times[starts]), frames[:, window:]


def _groups(runs: Runs) -> np.ndarray:
    """A number for each run, shared by those with the same unknowns, such as repeats of one experiment.

    Where that would leave too few groups to split, as when the unknowns take a few set values, each run is one.
    """
    numbers: dict[int, int] = {}
    keys = (hash(tuple(own[run].tobytes() for own in runs.truths.values())) for run in range(len(runs.values)))
    groups = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    return groups if len(numbers) >= FEWEST_RUNS else np.arange(len(groups))


def _split(groups: np.ndarray) -> dict[Split, np.ndarray]:
    """The runs of each split, at random. A group stays together, or a held-out run would have been learnt."""
    count = groups.max() + 1
    ranks = np.argsort(np.random.default_rng(0).permutation(count))[groups]
    order = np.argsort(ranks, kind="stable")
    cuts = np.searchsorted(ranks[order], [max(1, count // _VALIDATION_PARTS), max(3, count // _HELD_OUT_PARTS)])
    validation, calibration, training = np.split(order, cuts)
    return {"validation": validation, "calibration": calibration, "training": training}


def _outside(statement: Statement, runs: Runs) -> tuple[int, ...]:
    """The grid points outside the shape, which hold NaN, in flat order. They must be the same in all runs."""
    if statement.is_box and not statement.placing:
        return ()
    is_missing = np.isnan(runs.values[:, [0, -1]]).any(-1).reshape(2 * len(runs.values), -1)
    if is_missing.any() and (runs.layout.sensors or (is_missing != is_missing[0]).any()):
        raise ProblemError("an identifier needs places that lie inside the domain in every run. Give sensors there.")
    return tuple(np.flatnonzero(is_missing[0]).tolist())


def in_equations(statement: Statement, name: str) -> bool:
    """Whether an unknown occurs in an equation, and not only in conditions."""
    residuals = [equation.residual for equation in statement.equations]
    if name not in statement.functions:
        return any(residual.has(symbol(name)) for residual in residuals)
    return any(term.args[0] == statement.functions.index(name) for r in residuals for term in r.atoms(Series))


def _hidden_variables(statement: Statement, runs: Runs, observed: Sequence[str]) -> tuple[str, ...]:
    """The variables of a system of ODEs that are not observed, spelled as x or x'. A PDE has none.

    The network predicts them so that a window can be simulated from its own start. `march.orders` has each field's
    highest derivative in time, so the state is the lower ones.
    """
    march = find_march(statement)
    if runs.layout.grid or not march or set(runs.layout.fields) != set(statement.fields):
        return ()
    names = [name + "'" * order for name, highest in march.orders.items() for order in range(highest)]
    return tuple(name for name in names if name not in observed)
