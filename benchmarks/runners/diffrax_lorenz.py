"""diffrax on the runs of `benchmarks/identifiers/generation.py`. It runs in the peers' own environment.

It takes equal steps, one to a frame, with all runs as one state. It reads the parameters from a file, and replaces them
by the first runs' states. It prints the CPU and wall seconds of a first call, which compiles, and of later ones.
"""

import sys
import time
from typing import ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)
METHOD, FILE, STEPS, DT, KEPT = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]), int(sys.argv[5])


class Rk4(diffrax.AbstractERK):
    """The classical method, which diffrax lacks. It is the cheapest that errs as little as pdsl does."""

    tableau: ClassVar = diffrax.ButcherTableau(
        a_lower=(np.array([0.5]), np.array([0, 0.5]), np.array([0, 0, 1.0])),
        b_sol=np.array([1, 2, 2, 1]) / 6,
        b_error=np.zeros(4),
        c=np.array([0.5, 0.5, 1]),
    )
    interpolation_cls: ClassVar = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

    def order(self, terms):
        return 4


def rates(_, state, values):
    x, y, z = state
    return values[0] * (y - x), x * (values[1] - z) - y, x * y - values[2] * z


@jax.jit
def simulate(values):
    start = tuple(jnp.full(values.shape[1], value) for value in (-10.0, 10.0, 20.0))
    solver = {"RK4": Rk4, "Tsit5": diffrax.Tsit5}[METHOD]()
    options = {"saveat": diffrax.SaveAt(steps=True), "max_steps": STEPS}
    return diffrax.diffeqsolve(diffrax.ODETerm(rates), solver, 0, STEPS * DT, DT, start, values, **options).ys


drawn = jnp.asarray(np.load(FILE))
seconds = []
for _ in range(4):
    states = None  # frees the last ones
    began = np.array([time.process_time(), time.perf_counter()])
    states = jax.block_until_ready(simulate(drawn))
    seconds.append(np.array([time.process_time(), time.perf_counter()]) - began)
print(*seconds[0], *np.median(seconds[1:], 0))
np.save(FILE, np.stack([field[:, :KEPT] for field in states], 1))
