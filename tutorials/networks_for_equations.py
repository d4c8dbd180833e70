"""Four equations solved by networks, after Liu, Shi, Guo and Yuan (2021), doi 10.16559/j.cnki.2095-2295.2021.01.001.

The paper trains two sigmoid layers of 10 by gradient descent at a rate of 0.001, on the plain sum of the mean squared
residual and the mean squared error in the conditions. It reports errors near 1e-3 at 100 random points, in the solution
and, for the first example, in two derivatives. It gives settings for that example only, and no count of steps or
points: those are our choice, and we use the same for all four. pdsl also scales the network's inputs and outputs.

Beside that recipe stand pdsl's two defaults, `pinn` and `lagaris`, with nothing set but tol.
"""

import numpy as np
from matplotlib.figure import Figure

import pdsl
from pdsl.solvers import Lagaris, Pinn
from tutorials.common import best_attempt, options, print_table

EXAMPLES = ["lane_emden", "laplace", "poisson", "convection_diffusion"]


def errors(solution):
    """The RMS errors at 100 random points, in the field and in its first two derivatives along x."""
    statement, generator = solution.statement, np.random.default_rng(0)
    ((field, exact),) = statement.source["exact"].items()
    points = {name: generator.uniform(*bounds, 100) for name, bounds in statement.domain.items()}
    gaps = [f"{field} - ({exact})", f"diff({field} - ({exact}), x)", f"diff({field} - ({exact}), x, 2)"]
    return [float(np.sqrt(np.mean(solution[gap](**points) ** 2))) for gap in gaps]


def main(quick, output):
    steps, seeds, tol = (20, 1, 1e-4) if quick else (10_000, 3, 1e-9)
    recipe = Pinn(
        layers=(10, 10),
        activation="sigmoid",
        optimiser="gd",
        rate=1e-3,
        steps=steps,
        sampling="grid",
        points=100,
        weighted=False,
    )
    methods = {"paper's recipe": recipe, "pinn": "pinn", "lagaris": "lagaris"}
    figure, rows = Figure(figsize=(13, 3.2), layout="constrained"), []
    for name, axes in zip(EXAMPLES, figure.subplots(1, 4, sharey=True)):
        problem = pdsl.Problem.load(name)
        print(f"{name}: the trial function is", *Lagaris().trial_functions(problem).values())
        for label, method in methods.items():
            runs = [best_attempt(problem, method, tol=tol, seed=seed) for seed in range(seeds)]
            means = np.mean([[*errors(run), run.report.seconds] for run in runs], axis=0).tolist()
            rows.append([name, label, *means])
            axes.semilogy(["u", "u_x", "u_xx"], means[:3], "o-", label=label)
        axes.axhline(1e-3, color="grey", linestyle=":", label="reported in the paper")
        axes.set_title(name)
    figure.axes[0].set_ylabel("RMS error")
    figure.axes[0].legend()
    figure.savefig(output / "networks_for_equations.png")
    title = f"RMS errors, as the mean of {seeds} initialisations. The paper reports about 1e-3."
    print_table(title, ["example", "method", "u", "u_x", "u_xx", "seconds"], rows)
    return rows


if __name__ == "__main__":
    main(**vars(options(__doc__).parse_args()))
