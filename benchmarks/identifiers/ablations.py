"""What each network of `convlstm` adds, beside what can be had without it.

    python -m benchmarks.identifiers.ablations [plate] [sparse] [waves] [--steps 1000] [--runs 600] [--grid 64]

`plate` reads the first ten frames of eight new plates of `learn_diffusivity`, and `sparse` does so with frames ten
times further apart. A full fit by `solve` is the limit. It knows that the window is the first, so the training runs are
the shortest that `train` takes: two windows. `waves` forecasts 90 frames of Burgers' equation in a plane.
Errors are ratios of L2 norms.
"""

import argparse
from copy import deepcopy
from dataclasses import replace

import numpy as np

import pdsl
from pdsl.solvers.batches.draws import from_band
from tutorials.common import print_table

WINDOW = 10
NEW_RUNS = 8
PATIENT = {"max_seconds": 1e5}


def relative(values, truths):
    return float(np.mean([np.linalg.norm(one - truth) / np.linalg.norm(truth) for one, truth in zip(values, truths)]))


def effort(identifier):
    return "after {steps:,} steps on {runs:,} runs, in {seconds:.0f} s".format(**identifier.report)


def zeroed(identifier, *parts):
    """A copy in which the weights and buffers whose names start so are zero."""
    learner = deepcopy(identifier.learner)
    for name, tensor in learner.state_dict().items():
        if name.startswith(parts):
            tensor.zero_()
    return replace(identifier, learner=learner)


def quotients(identifier, frames):
    """The diffusivities that the network is fed: at each smoothing, the one that balances the equation at each site."""
    learner, design = identifier.learner, identifier.design
    for estimate in learner.local_estimates(learner.tensor(frames)):
        shares = estimate[:, -1].flatten(1).numpy() * design.spreads + design.centres
        yield from_band(design.statement.unknowns["r"], design.part(shares.clip(-1, 1), "r"))


def fitted(problem, run, frames, noise):
    """The diffusivity by a full fit to one window."""
    t, x, y = np.meshgrid(run.t[:WINDOW], run.x, run.y, indexing="ij")
    data = {"t": t.ravel(), "x": x.ravel(), "y": y.ravel(), "u": frames.ravel()}
    data = {name: values[abs(data["u"]) > 1e-9] for name, values in data.items()}  # a zero has no deviation
    solution = problem.with_data(data, noise=f"{noise}*u").solve(**PATIENT)
    return solution["r"](x=x[0], y=y[0])


def plate(dt, options):
    source = pdsl.Problem.load("learn_diffusivity").statement.source
    problem = pdsl.Problem(**{**source, "domain": {**source["domain"], "t": [0, 2 * WINDOW * dt]}})
    settings = {"dt": dt, "grid": options.grid, **PATIENT}
    # A stated noise is varied from 0.3 to 1.5 times, and a quarter of the windows stay clean.
    training = {"runs": options.runs, "steps": options.steps, "noise": "3.3%", "tol": 1e-3}
    identifier = problem.train("convlstm", window=WINDOW, **training, **settings)
    runs = problem.simulate(runs=NEW_RUNS, seed=1, **settings)
    clean, r = runs.u.values[:, :WINDOW, ..., None], runs.r.values
    rows = []
    for noise in (0, 0.01, 0.05):
        frames = clean * (1 + noise * np.random.default_rng(0).standard_normal(clean.shape))
        found = [own.identify(frames)["r"].value for own in (identifier, zeroed(identifier, "inverse_network"))]
        regression = min(relative(identifier.regress(frames, smoothing)["r"], r) for smoothing in range(3))
        fed = min(relative(values, r) for values in quotients(identifier, frames))
        rows.append([f"{noise:.0%}", *(relative(values, r) for values in found), fed, regression, ""])
        if noise and options.fits:
            rows[-1][-1] = relative([fitted(problem, runs, own, noise) for own in frames[: options.fits]], r)
    header = ["noise", "convlstm", "inverse network zeroed", "best quotient", "best regression", "full fit"]
    print_table(f"Frames {dt} apart, {effort(identifier)}", header, rows)


def waves(options):
    problem = pdsl.Problem(
        domain={"x": [0, 1], "y": [0, 1], "t": [0, 0.5]},
        periodic=["x", "y"],
        fields="u",
        unknowns={"nu": {"range": [0.02, 0.05]}, "a": {"range": [0.3, 0.7]}, "c": {"range": [0.4, 0.8]}},
        equations="u_t + u*(u_x + u_y) = nu*laplace(u)",
        conditions="u(x, y, 0) = c + a*sin(2*pi*x)*cos(2*pi*y)",
    )
    settings = {"dt": 0.005, "grid": options.grid, "tol": 1e-3, **PATIENT}
    identifier = problem.train("convlstm", window=WINDOW, runs=options.runs, steps=options.steps, noise=0, **settings)
    runs = problem.simulate(runs=NEW_RUNS, seed=1, **settings)
    frames = runs.u.values[..., None]
    future = frames[:, WINDOW : WINDOW + 90]
    forecasters = {
        "convlstm": identifier,
        "forward network zeroed": zeroed(identifier, "forward_network"),
        "linear trend alone": zeroed(identifier, "forward_network", "mean_run_gain", "persistence"),
    }
    rows = [
        [name, relative(own.forecast(frames[:, :WINDOW], 90, check=False), future)] for name, own in forecasters.items()
    ]
    found = identifier.identify(frames[:, :WINDOW])
    t, x, y = np.meshgrid(runs.t[WINDOW : WINDOW + 90], runs.x, runs.y, indexing="ij")
    known = (problem.replace(**{name: float(found[name].value[run]) for name in found}) for run in range(NEW_RUNS))
    solved = [own.solve(tol=1e-3, **PATIENT)["u"](x=x, y=y, t=t)[..., None] for own in known]
    rows.append(["a solve at the identified values", relative(solved, future)])
    print_table(f"A forecast of 90 frames, {effort(identifier)}", ["by", "error"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=["plate", "sparse", "waves"])
    for name, default in {"steps": 1000, "runs": 600, "grid": 64, "fits": NEW_RUNS}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    chosen = parser.parse_args()
    studies = {
        "plate": lambda: plate(0.002, chosen),
        "sparse": lambda: plate(0.02, chosen),
        "waves": lambda: waves(chosen),
    }
    for study in chosen.studies:
        studies[study]()
