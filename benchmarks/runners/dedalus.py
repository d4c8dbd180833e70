"""Dedalus on Burgers' and the KdV equation. It is charged for building its solver, as pdsl is.

Burgers' solution is odd about both ends, so Dedalus may treat it as periodic, which is faster than with Chebyshev
polynomials. Dealiasing is off: at these errors it changes only the time.
"""

import logging
from functools import partial

import dedalus.public as d3
import numpy as np
from dedalus.tools.config import config

from benchmarks import interpolation, truths

# The start, and the terms that are stepped implicitly.
EQUATIONS = {
    "burgers": (truths.burgers_start, f"-{truths.BURGERS_VISCOSITY}*dx(dx(u))"),
    "kdv": (truths.kdv_start, f"{truths.KDV_DISPERSION}*dx(dx(dx(u)))"),
}


def run(trial, modes, stepper, steps_per_frame, halvings=0):
    logging.disable(logging.INFO)
    config["transforms-fftw"]["PLANNING_RIGOR"] = "estimate"  # Measuring a plan takes longer than the whole run.
    start, linear_terms = EQUATIONS[trial.name]
    trial.start()
    x = d3.Coordinate("x")
    distributor = d3.Distributor(x, dtype=np.float64)
    basis = d3.RealFourier(x, size=modes, bounds=trial.problem.box["x"])
    u = distributor.Field(name="u", bases=basis)
    problem = d3.IVP([u], namespace={"u": u, "dx": lambda field: d3.Differentiate(field, x)})
    problem.add_equation(f"dt(u) + {linear_terms} = -dx(u*u)/2")
    axis = distributor.local_grid(basis)
    u["g"] = start(axis)
    solver = problem.build_solver(getattr(d3, stepper))

    dt = 2 * trial.problem.frame_times[0] / steps_per_frame
    # A multistep scheme starts at first order, so its first step is split into ever smaller ones.
    for step in dt / 2.0 ** np.array([halvings, *range(halvings, 0, -1)]):
        solver.step(step)
    frames = []
    for time in trial.problem.frame_times:
        for _ in range(round((time - solver.sim_time) / dt)):
            solver.step(dt)
        frames.append(u["g"].copy())
    trial.record(partial(interpolation.in_time, interpolation.trigonometric, [axis], frames))
