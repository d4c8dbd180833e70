"""py-pde. It is charged for solving, but for building its stepper only in a `first_run`."""

from functools import partial

import jax
import numpy as np
import pde

from benchmarks import interpolation, truths


def run(trial, cells, **options):
    periodic = trial.name == "allen_cahn_2d"
    grid = pde.CartesianGrid([trial.problem.box["x"], trial.problem.box["y"]], cells, periodic=periodic)
    (_evolve if "t" in trial.problem.box else _solve_steady)(trial, grid, **options)


def _solve_steady(trial, grid):
    problem = trial.problem

    def solve(grid):
        x, y = grid.axes_coords
        faces = {"x-": (0, y), "x+": (1, y), "y-": (x, 0), "y+": (x, 1)}
        conditions = {face: {"value": problem.truth(*where)} for face, where in faces.items()}
        return pde.solve_poisson_equation(pde.ScalarField(grid, problem.source(x[:, None], y)), conditions).data

    solve(pde.UnitGrid([4, 4]))  # Loads all that py-pde imports late.
    trial.start()
    trial.record(partial(interpolation.spline, grid.axes_coords, solve(grid)))


def _evolve(trial, grid, solver, steps_per_frame, spectral=False, backend="numba", first_run=False):
    x, y = grid.axes_coords
    jax.config.update("jax_enable_x64", True)
    pde.config["backend.numba.use_spectral"] = spectral
    if trial.name == "heat_2d":
        equation, start = pde.DiffusionPDE(bc={"value": 0}), truths.heat_2d(x[:, None], y, 0)
        interpolant = interpolation.spline
    else:
        equation, start = pde.AllenCahnPDE(truths.ALLEN_CAHN_DIFFUSIVITY), truths.allen_cahn_2d_start(x[:, None], y)
        interpolant = interpolation.trigonometric
    times = trial.problem.frame_times
    dt = 2 * times[0] / steps_per_frame
    state = pde.ScalarField(grid, start)
    trial.start()
    stepper = pde.solvers.SolverBase.from_name(solver, equation, backend=backend).make_stepper(state, dt)
    if not first_run:
        stepper(state.copy(), 0.0, times[0])  # Finishes the compilation.
        trial.start()
    frames = []
    for begin, end in zip(np.append(0, times), times):
        stepper(state, begin, end)
        frames.append(state.data.copy())
    trial.record(partial(interpolation.in_time, interpolant, grid.axes_coords, frames))
