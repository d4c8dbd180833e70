"""Evolutional networks on the nonlocal Allen-Cahn equation, after Zhu's energy-dissipative EDNN (2025).

The paper steps a network's weights by forward Euler at 0.001 on 65 x 65 points, with and without a scalar auxiliary
variable (SAV), and compares both with the sESAV scheme at four times. Our copy does not give its network, its initial
state or its equation for the auxiliary variable: two tanh layers of 16 on 64 x 64 Gauss points, a smooth initial state,
and s' = -g (f(u), u_t) are our choice. Its figures are therefore a guide, and no like-for-like comparison.

A study of longer steps then shows where SAV helps.
"""

import time

import numpy as np
from matplotlib.figure import Figure

import pdsl
from pdsl.results.plots.energy import energy_picture
from pdsl.solvers import Ednn, EdnnSav, FiniteDifferences
from pdsl.solvers.base import Stalled, Task
from tutorials.common import options, print_table

TIMES = np.array([0.25, 0.5, 0.75, 1.0])
AXIS = np.linspace(-1, 1, 65)
PAPER = {"EDNN": [3.88e-2, 1.75e-1, 3.73e-1, 7.06e-2], "EDNN with SAV": [5.04e-5, 2.68e-4, 7.72e-4, 1.64e-3]}

# The same equation in one dimension, with a ten times steeper potential: Euler is stable up to a step near 0.1.
STEEP = pdsl.Problem(
    domain={"x": [-1, 1], "t": [0, 2]},
    periodic="x",
    fields="u",
    define={"K": "4/(sqrt(pi)*0.2^3)*exp(-(x/0.2)^2)"},
    equations="u_t = -0.15*(convolve(K, 1)*u - convolve(K, u)) + 10*(u - u^3)",
    conditions="u(x, 0) = 0.5*sin(pi*x) + 0.2*cos(2*pi*x)",
)


def one_run(problem, method, tol=1e-4):
    """A method's first candidate. `solve` would go on to halve the step until the answer is within tol."""
    with np.errstate(all="ignore"):
        return next(method.candidates(problem.statement, Task(tol)))


def papers_experiment(quick, output):
    problem, step = pdsl.Problem.load("nonlocal_allen_cahn"), 0.05 if quick else 0.001
    reference = problem.solve(FiniteDifferences(stepper="sesav2", step=step), tol=1e-3 if quick else 1e-6)
    truth = reference.fields["u"].on_grid([AXIS, AXIS, TIMES])
    recipe = {"stepper": "euler", "step": step, "layers": (8, 8) if quick else (16, 16), "points": 32 if quick else 64}
    runs = {
        "EDNN": lambda: one_run(problem, Ednn(**recipe)),
        "EDNN with SAV": lambda: one_run(problem, EdnnSav(**recipe)),
        "ednn": lambda: problem.solve("ednn"),
        "ednn-sav": lambda: problem.solve("ednn-sav"),
    }
    rows = [[f"{label}, as reported", *errors, ""] for label, errors in PAPER.items()]
    frames, records = {}, {"sESAV": reference.report.details}
    for label, run in runs.items():
        began, result = time.perf_counter(), run()
        seconds = time.perf_counter() - began
        frames[label] = result.fields["u"].on_grid([AXIS, AXIS, TIMES])
        rows.append([label, *np.mean((frames[label] - truth) ** 2, axis=(0, 1)).tolist(), seconds])
        if label in PAPER:
            records[label] = result.details
    header = ["method", *(f"t = {t:g}" for t in TIMES), "seconds"]
    print_table(f"Mean squared error against sESAV (Euler's step is {step:g})", header, rows)
    draw_maps(truth, {label: frames[label] for label in (*PAPER, "ednn-sav")}, output / "ednn_maps.png")
    energy_picture(records, "Nonlocal Allen-Cahn", output / "ednn_energy.png")
    return {row[0]: row[1:5] for row in rows}


def draw_maps(truth, frames, path):
    maps = {"sESAV": truth, **{label: frames[label] for label in PAPER}}
    maps |= {f"error of {label}": values - truth for label, values in frames.items()}
    figure = Figure(figsize=(11, 2.3 * len(maps)), layout="constrained")
    for panels, (label, values) in zip(figure.subplots(len(maps), 4, sharex=True, sharey=True), maps.items()):
        top = np.abs(values).max()
        for panel, t, frame in zip(panels, TIMES, values.T):
            image = panel.imshow(frame, origin="lower", extent=(-1, 1, -1, 1), cmap="RdBu_r", vmin=-top, vmax=top)
            panel.set_title(f"t = {t:g}")
        panels[0].set_ylabel(label)
        figure.colorbar(image, ax=panels)
    figure.savefig(path)


def step_study(quick, output):
    """Forward Euler on a tensor-product basis, whose own error is far below that of the steps."""
    axes = [AXIS, np.linspace(0, 2, 81)]
    truth = STEEP.solve(tol=1e-7).fields["u"].on_grid(axes)
    rows, records = [], {}
    for step in (0.02, 0.125, 0.5) if quick else (0.001, 0.005, 0.02, 0.05, 0.1, 0.125, 0.25, 0.5, 1.0):
        for method in (Ednn, EdnnSav):
            try:
                run = one_run(STEEP, method(stepper="euler", step=step), tol=1e-3)
            except Stalled:
                rows.append([f"{step:g}", method.name, "blows up", "", "", "", ""])
                continue
            error = float(np.sqrt(np.mean((run.fields["u"].on_grid(axes) - truth) ** 2)) / truth.std())
            rises = [count_rises(run.details.get(key)) for key in ("energy", "modified_energy")]
            rows.append([f"{step:g}", method.name, error, run.details["steps"], run.details["energy_rejected"], *rises])
            if step == 0.125:
                records[method.name] = run.details
    header = ["step", "method", "error", "steps taken", "rejected", "energy rises", "modified energy rises"]
    print_table("Forward Euler on a steep potential", header, rows)
    energy_picture(records, "A step of 0.125 on a steep potential", output / "ednn_steps.png")
    return {(row[0], row[1]): row[2:] for row in rows}


def count_rises(energies):
    return "" if energies is None else int(np.sum(np.diff(energies) > 1e-12 * np.ptp(energies)))


def main(quick, output):
    return papers_experiment(quick, output), step_study(quick, output)


if __name__ == "__main__":
    main(**vars(options(__doc__).parse_args()))
