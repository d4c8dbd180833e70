"""DeepXDE on torch with its usual recipe: three tanh layers of 20, Adam and then L-BFGS, in float64."""

import os
import timeit

os.environ["DDE_BACKEND"] = "pytorch"  # DeepXDE reads this as it is imported.

import deepxde as dde
import numpy as np
import torch

from benchmarks.runners import deepxde_problems

ITERATIONS_PER_RECORD = 100


class Record(dde.callbacks.Callback):
    def __init__(self, trial):
        super().__init__()
        self.trial = trial
        self.due = 0

    def on_epoch_end(self):
        if self.model.train_state.iteration >= self.due:
            self.due = self.model.train_state.iteration + ITERATIONS_PER_RECORD
            self.on_train_end()

    def on_train_end(self):
        self.trial.record(lambda *coordinates: self.model.predict(np.column_stack(coordinates)))
        self.model.stop_training = self.trial.finished


def run(trial, adam_iterations=15_000, lbfgs_iterations=15_000):
    dde.config.set_default_float("float64")
    torch.set_num_threads(_faster_thread_count(trial))
    dde.config.set_random_seed(trial.seed)
    dde.optimizers.set_LBFGS_options(maxiter=lbfgs_iterations)
    # Callbacks run between calls of torch's L-BFGS, which keeps its history, so shorter calls give a finer curve.
    dde.optimizers.LBFGS_options.update(iter_per_step=ITERATIONS_PER_RECORD, fun_per_step=2 * ITERATIONS_PER_RECORD)
    trial.start()
    model = _model_with_adam(trial)
    callbacks = [Record(trial)]
    model.train(iterations=adam_iterations, callbacks=callbacks, verbose=0)
    if not trial.finished:
        model.compile("L-BFGS", loss_weights=model.loss_weights)
        model.train(callbacks=callbacks, verbose=0)


def _model_with_adam(trial):
    network = dde.nn.FNN([len(trial.problem.box), 20, 20, 20, len(trial.problem.fields)], "tanh", "Glorot normal")
    data, weights = getattr(deepxde_problems, trial.name)(network)
    model = dde.Model(data, network)
    model.compile("adam", lr=1e-3, loss_weights=weights)
    return model


def _faster_thread_count(trial):
    """Try one thread and all of them, off the clock. With so small a network, either can win."""
    model = _model_with_adam(trial)

    def seconds(threads):
        torch.set_num_threads(threads)
        return min(timeit.repeat(lambda: model.train(iterations=20, verbose=0), number=1, repeat=3))

    return min({1, torch.get_num_threads()}, key=seconds)
