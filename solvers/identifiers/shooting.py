"""Single shooting: refines a batch of estimates by simulating each window and fitting it to the readings.

A window is a few consecutive frames (time samples) of measured fields, the readings, and its start is its first time. A
run is a simulation from the initial conditions. Shares are a network's outputs, with each unknown scaled so that its
range is [-1, 1]; targets are those that the user asked for. An unknown function's share is tanh(offset + a series),
whose coefficients are fitted. `columns` say where each unknown lies in the vector of fitted values. Copies are
perturbed simulations for the Jacobian, and hidden variables are an ODE's unobserved ones.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.numerics.arrays import slices
from pdsl.numerics.dormand_prince import TooStiff
from pdsl.solvers.base import Task
from pdsl.solvers.batches.draws import expansion_of, from_band, relative_lengths
from pdsl.solvers.batches.layout import OutputLayout
from pdsl.solvers.batches.sharing import explained
from pdsl.solvers.batches.simulator import Simulator
from pdsl.solvers.identifiers.dataset import in_equations
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.least_squares import Optimum, minimise

_MOST_COEFFICIENTS = 400  # each costs a run in every iteration
_FIRST_STRETCH = 50  # frames: a longer window is fitted on ever more of it, or chaos would trap the fit
_CHUNK_VALUES = 2e6  # simulated at once, with the copies that give the derivatives
_VAGUE = 3.0  # the prior deviation of a constant, in half ranges
_ODE_NUDGE = 1e-6  # the step of a difference quotient, where the copies of a run take the same explicit steps
_IMPLICIT_NUDGE = 1e-4  # larger, to stand clear of what Newton's method leaves
_INSIDE_RANGE = 0.98  # a first guess is kept so far inside its range, where tanh can be inverted
_GUESS_VARIANCE = 0.01  # of the network's values, when a series is fitted to them
_OFF_FRAME = 0.01  # of a step, for a start that was rounded in a file


@dataclass(frozen=True)
class ShootingFit:
    """For each window: the output vector, its standard errors, and the RMS misfit relative to the deviations."""

    shares: Floats
    errors: Floats
    misfits: Floats


class Shooting:
    """Fits the unknowns of each window by Gauss-Newton on its simulation.

    An ODE's window is simulated from its own first state, which is fitted too. Other problems, and those whose targets
    are in the conditions, are simulated from the start of the run.
    """

    def __init__(self, design: Design, task: Task) -> None:
        """Prepares the simulator, and each unknown function's series with the prior variances of its coefficients.

        `design` has the network's shapes and scales, and `task` the tolerance and device of the simulations. `explicit`
        is the simulator's explicit integrator, which only ODEs have. `_by_state` says that a window can be simulated
        from its own first state. `explained` rewords a failed simulation for the user.
        """
        self.design = design
        statement = design.statement
        with explained(task):
            self.simulator = Simulator(statement, design.layout, task)
            intervals = self.simulator.intervals
        functions = [statement.unknowns[name] for name in statement.functions]
        self._expansions = {u.name: expansion_of(statement, u, intervals) for u in functions}
        self._variances = {
            u.name: self._expansions[u.name].variances(relative_lengths(u, intervals)) for u in functions
        }
        explicit = self.simulator.explicit
        self._variables = [jet.field + "'" * len(jet.derivative) for jet in explicit.variables] if explicit else []
        self._by_state = (
            set(self._variables) == {*design.layout.fields, *design.hidden}
            and design.window < len(design.layout.times)
            and all(in_equations(statement, name) for name in design.targets)
        )

    def __call__(self, frames: Floats, starts: Floats, shares: Floats, errors: Floats) -> ShootingFit:
        """Fits each window from the network's `shares` and `errors`, and keeps those of any output that is no target.

        ODEs that are too stiff for explicit steps are simulated from the start of the run instead.
        """
        with explained(self.simulator.task):
            with suppress(TooStiff):
                if self._by_state:
                    return self._fit(frames, starts, shares, errors, by_state=True)
            return self._fit(frames, starts, shares, errors, by_state=False)

    def _fit(self, frames: Floats, starts: Floats, shares: Floats, errors: Floats, by_state: bool) -> ShootingFit:
        """Fits all windows, a chunk at a time, and returns the shares and errors with those of the targets replaced.

        With `by_state`, each window's first state is among the fitted values, and is simulated from.
        """
        design = self.design
        names = [name for name in design.statement.unknowns if not by_state or in_equations(design.statement, name)]
        blocks = {name: self._first_guess(name, starts, shares) for name in names}
        scales = [self._scale(name) for name in self._variables] if by_state else []
        for name, scale in zip(self._variables, scales):
            read = name in design.layout.fields
            value = frames[:, 0, design.layout.fields.index(name)] if read else design.part(shares, name)
            blocks[f"{name}(0)"] = value[:, None] / scale
        sizes = [block.shape[1] for block in blocks.values()]
        columns = dict(zip(blocks, slices(sizes)))
        size = sum(sizes)
        if size > _MOST_COEFFICIENTS:
            raise ProblemError(f"refine would fit {size} coefficients to each window. Use 'solve' on the readings.")
        estimates = np.hstack(list(blocks.values()))
        centres = estimates.copy()
        prior_deviations = np.full(size, _VAGUE)
        for name in self._expansions.keys() & blocks:
            centres[:, columns[name]] = 0
            prior_deviations[columns[name]] = np.sqrt(self._variances[name])

        shares = shares.copy()
        errors = errors.copy()
        misfits = np.empty(len(frames))
        reach = design.window if by_state else len(design.layout.times)
        count = max(1, int(_CHUNK_VALUES / (reach * math.prod(design.layout.frame) * (1 + size))))
        if not by_state:
            self.simulator.expect(self._parameters(estimates, columns))
        for chunk in (slice(first, first + count) for first in range(0, len(frames), count)):
            length = min(_FIRST_STRETCH, design.window) if by_state else design.window
            while True:
                predict = partial(self._predict, columns, np.array(scales), starts[chunk], length)
                readings = frames[chunk, :length] / design.deviations
                nudge = _ODE_NUDGE if self._variables else _IMPLICIT_NUDGE
                optimum = minimise(predict, readings, estimates[chunk], centres[chunk], prior_deviations, nudge)
                if length == design.window:
                    break
                estimates[chunk] = optimum.estimates
                length = min(2 * length, design.window)
            misfits[chunk] = optimum.misfits
            for name in design.targets:
                where = chunk, design.columns[name]
                shares[where], errors[where] = self._output(name, columns[name], optimum, starts[chunk])
        return ShootingFit(shares, errors, misfits)

    def _scale(self, variable: str) -> float:
        """The usual deviation of an ODE's variable, whether it is observed or hidden."""
        design = self.design
        if variable in design.layout.fields:
            return float(design.deviations[design.layout.fields.index(variable)])
        return float(design.spreads[design.columns[variable]][0])

    def _bases(self, name: str, starts: Floats) -> Floats:
        """A function's terms at the points of its output, as (windows or 1, points, terms)."""
        axes = self.design.outputs[name]
        time = self.design.layout.time
        mesh = zip(axes, np.meshgrid(*axes.values(), indexing="ij"))
        points = [part.ravel() + (starts[:, None] if axis == time else np.zeros((1, 1))) for axis, part in mesh]
        return self._expansions[name].design([0] * len(points), *points)

    def _first_guess(self, name: str, starts: Floats, shares: Floats) -> Floats:
        """An unknown's fitted values to start from, as (windows, coefficients): the network's, or else zero."""
        design = self.design
        unknown = self.design.statement.unknowns[name]
        if name not in design.outputs:
            return np.zeros((len(shares), self._expansions[name].size if unknown.of else 1))
        given = shares[:, design.columns[name]]
        if not unknown.of:
            return given.clip(-1, 1)
        bases = self._bases(name, starts)
        series = np.arctanh(given.clip(-_INSIDE_RANGE, _INSIDE_RANGE)) - unknown.offset
        normal = bases.mT @ bases + np.diag(_GUESS_VARIANCE / self._variances[name])
        return np.linalg.solve(normal, bases.mT @ series[:, :, None])[:, :, 0]

    def _output(self, name: str, columns: slice, optimum: Optimum, starts: Floats) -> tuple[Floats, Floats]:
        """One target's fitted values and standard errors, as the network gives them: as places in its range."""
        estimates = optimum.estimates[:, columns]
        covariances = optimum.covariances[:, columns, columns]
        if name not in self._expansions:
            return estimates, np.sqrt(covariances[:, 0])
        bases = self._bases(name, starts)
        shares = np.tanh(self.design.statement.unknowns[name].offset + (bases @ estimates[:, :, None])[:, :, 0])
        return shares, (1 - shares**2) * np.sqrt(((bases @ covariances) * bases).sum(2))

    def _parameters(self, estimates: Floats, columns: Mapping[str, slice]) -> dict[str, Any]:
        """The unknowns as the parameters of a batch, from vectors of fitted values."""
        return {
            name: self._expansions[name].with_coefficients(estimates[:, columns[name]])
            if unknown.of
            else from_band(unknown, estimates[:, columns[name].start])
            for name, unknown in self.design.statement.unknowns.items()
            if name in columns
        }

    def _predict(
        self, columns: Mapping[str, slice], scales: Floats, starts: Floats, length: int, members: Any, trials: Floats
    ) -> Floats:
        """The first `length` frames of the windows `members`, over the fields' deviations.

        `trials` is (copies, members, fitted values), and the result is (members, length, *places, fields, copies).

        `scales` are the units of the fitted first state, which ends each trial vector. If there are none, whole runs
        are simulated, and the windows are cut from them at `starts`.
        """
        layout = self.design.layout
        copies, count, size = trials.shape
        flat = trials.reshape(-1, size)
        starts = starts[members]
        parameters = self._parameters(flat, columns)
        if len(scales):
            assert self.simulator.explicit
            values = np.empty((count, length, *layout.frame, copies))
            state = (flat[:, -len(scales) :] * scales).T
            times = layout.times[:length] - layout.times[0]
            self.simulator.explicit.advance(parameters, state, starts, times, layout.fields, values)
        else:
            firsts = _frame_numbers(layout, starts, length)
            whole = np.empty((copies, count, firsts.max() + length, *layout.frame))
            self.simulator.fill(parameters, whole.reshape(-1, *whole.shape[2:]), copies)
            whole = self.design.extended(whole)
            values = np.moveaxis(whole[:, np.arange(count)[:, None], firsts[:, None] + np.arange(length)], 0, -1)
        return values / self.design.deviations[:, None]


def _frame_numbers(layout: OutputLayout, starts: Floats, length: int) -> np.ndarray:
    """The frame of the run at which each window starts. Refuses one that is between frames, or outside the run."""
    if layout.time is None:
        return np.zeros(len(starts), int)
    numbers = (starts - layout.times[0]) / layout.dt
    firsts = numbers.round()
    if (np.abs(numbers - firsts) > _OFF_FRAME).any() or firsts.min() < 0 or firsts.max() + length > len(layout.times):
        raise ProblemError(
            f"to be refined, a window must start a whole number of steps after {layout.time} = {layout.times[0]:g}, "
            f"and end by {layout.times[-1]:g}."
        )
    return firsts.astype(int)
