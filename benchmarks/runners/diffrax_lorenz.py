"""diffrax on the runs of `benchmarks/identifiers/generation.py`. It runs in the peers' own environment.

It prints the CPU seconds of a first call, which compiles, and of a second. It takes equal steps of Tsit5, one to a
frame, with all runs as one state.
"""

import sys
import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)
RUNS, STEPS, DT = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])


def rates(_, state, values):
    x, y, z = state
    return values[0] * (y - x), x * (values[1] - z) - y, x * y - values[2] * z


@jax.jit
def simulate(values):
    start = tuple(jnp.full(RUNS, value) for value in (-10.0, 10.0, 20.0))
    options = {"saveat": diffrax.SaveAt(steps=True), "max_steps": STEPS}
    return diffrax.diffeqsolve(diffrax.ODETerm(rates), diffrax.Tsit5(), 0, STEPS * DT, DT, start, values, **options).ys


drawn = jnp.asarray(np.random.default_rng(0).uniform([9, 23.5, 1.4], [15, 28.5, 2.8], (RUNS, 3)).T)
for _ in range(2):
    began = time.process_time()
    jax.block_until_ready(simulate(drawn))
    print(time.process_time() - began)
