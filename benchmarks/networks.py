"""The neural solvers at their limits. Run as `python -m benchmarks.networks STUDY`."""

import argparse
import resource
import time

import numpy as np
import torch

import pdsl
from benchmarks.problems import PROBLEMS, true_error
from pdsl.numerics.levenberg import Levenberg
from pdsl.results.measure import differences
from pdsl.solvers import Pinn
from pdsl.solvers.base import Task
from pdsl.solvers.neural.formulation import with_penalties
from pdsl.solvers.neural.objective import Objective
from pdsl.solvers.neural.training import DenseTraining
from tutorials.common import best_attempt

UNAIDED = {
    "poisson": 1e-8,
    "lane_emden": 1e-8,
    "heat_flux": 1e-5,
    "robin_slab": 1e-5,
    "nafems_t4": 1e-4,
    "burgers": 1e-4,
    "wave": 1e-5,
    "two_materials": 1e-6,
    "lorenz": 1e-4,
    "battery_particle": 1e-5,
}


def unaided():
    """Ten box problems, corners and a front among them, with the method's own check in place of `fd`."""
    for name, tol in UNAIDED.items():
        problem = pdsl.Problem.load(name)
        solution, truth = problem.solve(Pinn(reference=False), tol=tol), problem.solve("fd", tol=tol / 100)
        error = max(differences(problem.statement, solution.fields, truth.fields, trust_others=True)[0].values())
        print(
            f"{name:17} tol {tol:.0e}  estimate {solution.error_estimate:.1e}  error {error / tol:.2f} tol", flush=True
        )


def burgers():
    """Close to the floor that rounding sets, within ten minutes, against the Cole-Hopf solution."""
    solution = best_attempt(pdsl.Problem.load("burgers"), "pinn", tol=1e-10, max_seconds=600)
    x, t = PROBLEMS["burgers"].probe()
    print("seconds and estimates:", *(f"{s:.0f}: {e:.1e}," for s, e in solution.report.history))
    print(f"true error {true_error(solution['u'](x=x, t=t), np.asarray(PROBLEMS['burgers'].truth(x, t))):.1e}")


def large():
    """One Levenberg-Marquardt step at 5,000 weights and 50,000 points, beside the machine's matrix product."""
    options = Pinn(layers=(49, 49, 48), points=48_500, boundary_points=1000, initial_points=500)
    training = DenseTraining(with_penalties(pdsl.Problem.load("burgers").statement), options, Task(1e-3))
    model = training.last[1]
    batch, square = training._draw(model), torch.ones(3000, 3000, dtype=torch.float64)
    began = time.perf_counter()
    square @ square
    machine, began = 2 * len(square) ** 3 / (time.perf_counter() - began), time.perf_counter()
    Levenberg().step(Objective(model, batch), model.weights)
    seconds, weights, points = time.perf_counter() - began, len(model.weights), len(batch.points)
    # Only the symmetric half of JᵀJ and the Cholesky factorisation count as useful work.
    share = (points * weights**2 + weights**3 / 3) / seconds / machine
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{weights} weights, {points} points: {share:.0%} of {machine / 1e9:.0f} GFLOP/s, in {gigabytes:.2f} GB")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (unaided, burgers, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    studies[parser.parse_args().study]()
