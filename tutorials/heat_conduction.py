"""A slab heated by a constant flux, after Zhao, Zhou, Cheng and Qian's study of PINNs for heat conduction.

The paper trains three sigmoid layers of 40 by Adam at 0.001 for about 10,000 steps, on 8,000 grid points, 80 boundary
points and 100 initial points, and reports a mean squared error of 2.2865e-7 as the mean of 20 initialisations. Our copy
does not give its fluxes: a unit flux in at x = 0, an insulated far face and a cold start are our choice.

It then varies the number of places and of times, beside a control-volume solver. Twenty runs of the recipe at up to
128,000 points would take days here, so that study trains a smaller network by Levenberg-Marquardt, in a loop of its own
around pdsl's compiled residual.
"""

from dataclasses import replace

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.linalg import solve_banded

import pdsl
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.compiler.scales import field_scales
from pdsl.fields.network import NetworkField, Term
from pdsl.fields.perceptron import Inputs, Perceptron
from pdsl.numerics.levenberg import Levenberg
from pdsl.solvers import Pinn
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.objective import Objective
from tutorials.common import best_attempt, options, print_table

PLACES = np.array([0, 0.1, 0.25, 0.6, 1])  # where the paper takes its errors
PAPER_MSE = 2.2865e-7


def series(x, t):
    waves = np.pi * np.arange(1, 400)[:, None, None]
    return t + 1 / 3 - x + x**2 / 2 - np.sum(2 / waves**2 * np.cos(waves * x) * np.exp(-(waves**2) * t), axis=0)


def mse(values_at, count=100):
    """Over the paper's five places, at `count` even times."""
    x, t = PLACES[:, None], np.arange(1, count + 1)[None] / count
    return float(np.mean((values_at(x, t) - series(x, t)) ** 2))


def control_volumes(places, times):
    """Second order in space and in time: half cells at the walls, and backward differences over two steps."""
    x, spacing, step = np.linspace(0, 1, places), 1 / (places - 1), 1 / times
    volumes, links = np.full(places, spacing), np.full(places, 2 / spacing)
    volumes[[0, -1]], links[[0, -1]] = spacing / 2, 1 / spacing
    frames = [np.zeros(places)]
    for _ in range(times):
        weight, past = (1.5, 2 * frames[-1] - frames[-2] / 2) if len(frames) > 1 else (1.0, frames[-1])
        bands = [np.full(places, -1 / spacing), weight * volumes / step + links, np.full(places, -1 / spacing)]
        frames.append(solve_banded((1, 1), bands, volumes * past / step + (x == 0)))
    return lambda at, t: np.transpose([np.interp(at.ravel(), x, frames[round(now * times)]) for now in t.ravel()])


def network_on_a_grid(statement, places, times, steps, boundary=40, initial=100):
    scale, generator = field_scales(statement)["T"], np.random.default_rng(0)
    network = Perceptron.drawn(Inputs(((0, 1), (0, 1)), (False, False)), (12, 12), "tanh", scale.size, generator, "cpu")
    model = Model({"T": NetworkField(("x", "t"), scale.offset, ())}, (("T", Term(network)),))
    batch = Residuals(statement).sample([1, initial, boundary, boundary], generator, spacing="grid")
    axes = ((torch.arange(count, dtype=torch.float64) + 0.5) / count for count in (places, times))
    grid, inner = torch.cartesian_prod(*axes), batch.parts[0]
    shares = grid.new_full([len(grid)], 1 / len(grid))
    inner = replace(inner, points=grid, shares=shares, weights=inner.weights * shares.sqrt())
    objective, optimiser, weights = (
        Objective(model, replace(batch, parts=[inner, *batch.parts[1:]])),
        Levenberg(),
        model.weights,
    )
    for _ in range(steps):
        weights, _ = optimiser.step(objective, weights)
    field = model.with_weights(weights).fields["T"]
    return lambda x, t: field.on_grid([x.ravel(), t.ravel()])


def sampling_study(statement, quick, figure):
    sizes = np.array([1, 2] if quick else [1, 2, 4, 8, 16, 32, 64]).tolist()
    places, times, steps = (20, 25, 3) if quick else (80, 100, 60)
    studies = {
        "places": [(20 * n, times, 40, 100) for n in sizes],
        "times": [(places, 25 * n, 40, 100) for n in sizes],
        "boundary and initial points": [(places, times, 3 * n, 4 * n) for n in sizes],
    }
    results = {}
    for (varied, runs), axes in zip(studies.items(), figure.subplots(1, 3, sharey=True)):
        on_grid = varied != "boundary and initial points"
        counts = [run[0] * run[1] if on_grid else 2 * run[2] + run[3] for run in runs]
        networks = [mse(network_on_a_grid(statement, *run[:2], steps, *run[2:]), 25) for run in runs]
        grids = [mse(control_volumes(*run[:2]), 25) if on_grid else "" for run in runs]
        results[varied] = list(zip(counts, networks, grids))
        print_table(
            f"Mean squared error as the {varied} vary", ["points", "network", "control volumes"], results[varied]
        )
        axes.loglog(counts, networks, "o-", label="network")
        if on_grid:
            axes.loglog(counts, grids, "s-", label="control volumes")
        axes.set(xlabel="points", title=f"more {varied}")
    figure.axes[0].set_ylabel("mean squared error")
    figure.axes[0].legend()
    return results


def main(quick, output, initialisations=None):
    problem, seeds = pdsl.Problem.load("heat_flux"), initialisations or (1 if quick else 20)
    recipe = Pinn(
        layers=(40, 40, 40),
        activation="sigmoid",
        optimiser="adam",
        rate=1e-3,
        steps=5 if quick else 10_000,
        sampling="grid",
        points=400 if quick else 8000,
        boundary_points=80,
        initial_points=100,
        weighted=False,
    )
    rows = [["reported in the paper", PAPER_MSE, ""]]
    for label, method in {"paper's recipe": recipe, "pinn": "pinn"}.items():
        runs = [best_attempt(problem, method, tol=1e-4 if quick else 1e-6, seed=seed) for seed in range(seeds)]
        figures = [[mse(lambda x, t, run=run: run["T"](x=x, t=t)), run.report.seconds] for run in runs]
        rows.append([label, *np.mean(figures, axis=0).tolist()])
    print_table(f"The mean of {seeds} initialisations", ["method", "mean squared error", "seconds"], rows)
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    study = sampling_study(problem.statement, quick, figure)
    figure.savefig(output / "heat_conduction.png")
    return rows, study


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--initialisations", type=int, help="20 by default, as in the paper; each takes minutes")
    main(**vars(parser.parse_args()))
