"""Dedalus on Burgers' and the KdV equation, and on two patterns. It is charged for building its solver, as pdsl is.

Burgers' solution is odd about both ends, so Dedalus may treat it as periodic, which is faster than with Chebyshev
polynomials. For the same reason the insulated square of `turing` is mirrored into a periodic one. Dealiasing is off: at
these errors it changes only the time.
"""

import logging
from functools import partial

import dedalus.public as d3
import numpy as np
from dedalus.tools.config import config

from benchmarks import interpolation, truths

# The start, and the equations. The terms on the left are stepped implicitly.
EQUATIONS = {
    "burgers": (truths.burgers_start, [f"dt(u) - {truths.BURGERS_VISCOSITY}*dx(dx(u)) = -dx(u*u)/2"]),
    "kdv": (truths.kdv_start, [f"dt(u) + {truths.KDV_DISPERSION}*dx(dx(dx(u))) = -dx(u*u)/2"]),
    "gray_scott": (
        truths.gray_scott_start,
        ["dt(u) - 1e-5*lap(u) + 0.04*u = 0.04 - u*v*v", "dt(v) - 5e-6*lap(v) + 0.1*v = u*v*v"],
    ),
    "turing": (
        truths.turing_start,
        ["dt(u) - 0.05*lap(u) + 100*u = 13.05 + 100*(u*u*v)", "dt(v) - lap(v) = 76.95 - 100*(u*u*v)"],
    ),
}


def run(trial, modes, stepper, steps_per_frame, halvings=0, doublings=0):
    """The steps double after each of the first `doublings` frames, for a start that is quicker than the rest."""
    logging.disable(logging.INFO)
    config["transforms-fftw"]["PLANNING_RIGOR"] = "estimate"  # Measuring a plan takes longer than the whole run.
    start, equations = EQUATIONS[trial.name]
    trial.start()
    names = list(trial.problem.box)[:-1]
    space = d3.CartesianCoordinates(*names)
    distributor = d3.Distributor(space, dtype=np.float64)
    bases = tuple(d3.RealFourier(space[name], size=modes, bounds=(-1, 1)) for name in names)
    fields = {name: distributor.Field(name=name, bases=bases) for name in trial.problem.fields}
    namespace = {**fields, "dx": lambda field: d3.Differentiate(field, space["x"])}
    problem = d3.IVP(list(fields.values()), namespace=namespace)
    for equation in equations:
        problem.add_equation(equation)
    grids = distributor.local_grids(*bases)
    for field, values in zip(fields.values(), np.reshape(start(*grids), (-1, *[modes] * len(names)))):
        field["g"] = values
    solver = problem.build_solver(getattr(d3, stepper))

    longest = 2 * trial.problem.frame_times[0] / steps_per_frame
    # A multistep scheme starts at first order, so its first step is split into ever smaller ones.
    for step in longest / 2.0**doublings / 2.0 ** np.array([halvings, *range(halvings, 0, -1)]):
        solver.step(step)
    frames = []
    for number, time in enumerate(trial.problem.frame_times):
        dt = longest / 2 ** max(doublings - number, 0)
        for _ in range(round((time - solver.sim_time) / dt)):
            solver.step(dt)
        frames.append(np.array([field["g"] for field in fields.values()]))
    axes = [grid.ravel() for grid in grids]
    trial.record(partial(interpolation.in_time, interpolation.trigonometric, axes, frames))
