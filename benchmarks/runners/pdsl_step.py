"""pdsl's time for the step that Devito is timed on: Euler, the five-point stencil and float64, once compiled."""

from functools import partial

import numpy as np
import torch

import pdsl
from benchmarks import interpolation
from benchmarks.runners.pdsl import EQUATIONS
from pdsl.compiler.grid.plan import make_plan
from pdsl.compiler.grid.rates import Rates
from pdsl.compiler.grid.system import GridEquations
from pdsl.compiler.point import Point
from pdsl.numerics.explicit import euler
from pdsl.numerics.fusion import fused
from pdsl.solvers.collocation.meshing import first_mesh


def run(trial, cells, steps_per_frame, tol):
    plan = make_plan(pdsl.Problem.load(EQUATIONS / f"{trial.name}.yaml").statement)
    system = GridEquations(plan, first_mesh(plan, 1, tol, points=cells, central=2))
    rates, time = Rates(system), torch.zeros(1, dtype=torch.float64)
    dt = 2 * float(trial.problem.frame_times[0]) / steps_per_frame
    (state,) = system.initial(time)
    step = fused(lambda u: euler(lambda t, y: rates(Point(y, t)), time, [u], dt)[0], state)

    trial.start()
    frames, done = [], 0
    for due in np.rint(trial.problem.frame_times / dt).astype(int):
        for _ in range(due - done):
            state = step(state)
        frames.append(state.reshape(cells, cells).numpy())
        done = due
    axis = np.arange(cells) / cells
    trial.record(partial(interpolation.in_time, interpolation.trigonometric, [axis, axis], frames), per=int(done))
