"""Devito's time for one explicit Euler step of Allen-Cahn with the five-point stencil, in float64, once compiled.

The steps solve the whole problem, so the error shows that they are the right ones.
"""

from functools import partial

import devito
import numpy as np

from benchmarks import interpolation, truths


def run(trial, cells, steps_per_frame, language):
    devito.configuration["log-level"] = "WARNING"
    devito.configuration["language"] = language
    axis = np.arange(cells) / cells
    grid = devito.Grid((cells, cells), extent=(axis[-1], axis[-1]), dtype=np.float64)
    u = devito.TimeFunction(name="u", grid=grid, space_order=2)
    (x, y), t = grid.dimensions, grid.stepping_dim
    dt = 2 * trial.problem.frame_times[0] / steps_per_frame
    # Devito has no periodic grid, so each edge is copied into the opposite halo.
    wrap = [
        devito.Eq(u[t, -1, y], u[t, cells - 1, y]),
        devito.Eq(u[t, cells, y], u[t, 0, y]),
        devito.Eq(u[t, x, -1], u[t, x, cells - 1]),
        devito.Eq(u[t, x, cells], u[t, x, 0]),
    ]
    euler = devito.Eq(u.forward, u + dt * (truths.ALLEN_CAHN_DIFFUSIVITY * u.laplace + u - u**3))
    operator = devito.Operator([*wrap, euler])
    operator.apply(time_M=0)  # Compiles.
    u.data[0] = truths.allen_cahn_2d_start(axis[:, None], axis)

    trial.start()
    frames, done = [], 0
    for due in np.rint(trial.problem.frame_times / dt).astype(int):
        operator.apply(time_m=done, time_M=due - 1)
        frames.append(np.array(u.data[due % 2]))
        done = due
    trial.record(partial(interpolation.in_time, interpolation.trigonometric, [axis, axis], frames), per=int(done))
