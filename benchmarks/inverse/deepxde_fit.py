"""DeepXDE's fit of the slab's conductivity. It runs in the peers' environment, from a JSON job to a JSON curve."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["DDE_BACKEND"] = "pytorch"  # DeepXDE reads this as it is imported.

import deepxde as dde
import numpy as np
import torch

ITERATIONS_PER_RECORD = 100


class Record(dde.callbacks.Callback):
    def __init__(self, k):
        super().__init__()
        self.k, self.began, self.curve = k, time.perf_counter(), []

    def on_epoch_end(self):
        self.curve.append((time.perf_counter() - self.began, self.k.item()))


def fit(x, t, T, guess, seed, iterations):
    """The usual recipe: three tanh layers of 20, Adam and then L-BFGS, with k as one more trainable variable."""
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(seed)
    dde.optimizers.set_LBFGS_options(maxiter=iterations)
    dde.optimizers.LBFGS_options.update(iter_per_step=ITERATIONS_PER_RECORD, fun_per_step=2 * ITERATIONS_PER_RECORD)
    k, sensors = dde.Variable(guess, dtype=torch.float64), np.column_stack([x, t])
    record, domain = Record(k), dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))

    def heat(points, values):
        return dde.grad.jacobian(values, points, j=1) - k * dde.grad.hessian(values, points, i=0, j=0)

    def flux(points, values, _):
        return -k * dde.grad.jacobian(values, points, j=0) - 1

    conditions = [
        dde.icbc.IC(domain, lambda points: 0, lambda _, initial: initial),
        dde.icbc.OperatorBC(domain, flux, lambda point, outer: outer and np.isclose(point[0], 0)),
        dde.icbc.NeumannBC(domain, lambda points: 0, lambda point, outer: outer and np.isclose(point[0], 1)),
        dde.icbc.PointSetBC(sensors, np.array(T)[:, None]),
    ]
    data = dde.data.TimePDE(domain, heat, conditions, 2540, 80, 160, anchors=sensors)
    model = dde.Model(data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal"))
    model.compile("adam", lr=1e-3, external_trainable_variables=k)
    model.train(iterations=iterations, callbacks=[record], verbose=0)
    model.compile("L-BFGS", external_trainable_variables=k)
    model.train(callbacks=[record], verbose=0)
    return record.curve


if __name__ == "__main__":
    job, result = map(Path, sys.argv[1:])
    result.write_text(json.dumps(fit(**json.loads(job.read_text()))))
