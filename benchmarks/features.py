"""Each feature at its usual size and at ten times that. Run as `python -m benchmarks.features [NAME ...]`.

Times are the processor's, with imports left out, and the unit is one `fd` solve of the README's slab.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pdsl
from pdsl.compiler.grid.forms import row_layout
from pdsl.compiler.grid.plan import make_plan
from pdsl.solvers import FiniteDifferences
from tutorials.common import print_table

FOLDER = tempfile.TemporaryDirectory()


def chain(count, **keys):
    """A row of stirred tanks with a reaction."""
    rates = [f"c{i}' = ({f'c{i - 1}' if i else 1} - c{i})/2 - k*c{i}^2" for i in range(count)]
    starts = [f"c{i}(0) = 0" for i in range(count)]
    fields = [f"c{i}" for i in range(count)]
    return {"domain": {"t": [0, 20]}, "fields": fields, "equations": rates, "conditions": starts, **keys}


def plate(points):
    problem = pdsl.Problem(
        domain={"x": [0, 1], "y": [0, 2]},
        fields="u",
        equations="div((1 + x*y)*grad(u)) = sin(3*x)",
        conditions="u = x*y on boundary",
    )
    return lambda: problem.solve(FiniteDifferences(points=points))


def loading(size):
    keys = chain(10 * size, parameters={"k": np.random.default_rng().random()})
    return lambda: pdsl.Problem(**keys)


def compiling(size):
    statement = loading(size)().statement
    return lambda: [form.partial_kernel for form, _ in row_layout(make_plan(statement), frozenset()).forms]


def solving_a_system(size):
    return loading(size)().solve


def solving_on_a_grid(size):
    return plate(round(100 * size**0.5))


def evaluating(size):
    solution, (x, y) = plate(None)(), np.random.default_rng(0).random((2, 100_000 * size))
    return lambda: solution["u_x"](x=x, y=y)


def evaluating_a_network(size):
    solution, (x, y) = pdsl.Problem.load("poisson").solve("pinn"), np.random.default_rng(0).random((2, 100_000 * size))
    return lambda: solution["phi"](x=x, y=y)


def fitting(size):
    times = np.linspace(0, 20, 10_000 * size)
    clean = pdsl.Problem(**chain(3, parameters={"k": 0.3})).solve()["c2"](t=times)
    data = {"t": times, "c2": clean + 0.01 * np.random.default_rng(0).standard_normal(len(times))}
    return lambda: pdsl.Problem(**chain(3, unknowns={"k": {"guess": 1}}, data=data)).solve()


def generating(size):
    return lambda: pdsl.Problem(**chain(3, unknowns={"k": {"range": [0.1, 1]}})).simulate(1000 * size, 0.02)


def solving_a_batch(size):
    problem, points = pdsl.Problem.load("nafems_t3"), {"x": [0.05, 0.08], "t": [16, 32]}
    return lambda: problem.solve_batch({"k": np.linspace(20, 50, 30 * size)}, points)


def training(size):
    problem = pdsl.Problem(**chain(3, unknowns={"k": {"range": [0.1, 1]}}))
    return lambda: problem.train(window=50, runs=200 * size, steps=20 * size)


def saving(size):
    solution, path = plate(round(100 * size**0.5))(), Path(FOLDER.name) / "plate.nc"
    return lambda: (solution.save(path), pdsl.load(path))


def plotting(size):
    solution = plate(round(100 * size**0.5))()
    return lambda: solution.plot().savefig(Path(FOLDER.name) / "plate.png")


FEATURES = {  # and the usual size
    loading: "10 equations",
    compiling: "10 equations",
    solving_a_system: "10 equations",
    solving_on_a_grid: "100² points",
    solving_a_batch: "30 runs",
    evaluating: "100,000 points",
    evaluating_a_network: "100,000 points",
    fitting: "10,000 readings",
    generating: "1,000 runs",
    training: "20 steps",
    saving: "100² points",
    plotting: "100² points",
}


def seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def unit_seconds():
    return np.median([seconds(pdsl.Problem.load("nafems_t3").replace(k=35 + n).solve) for n in range(9)])


def main(names):
    unit = unit_seconds()
    rows = []
    for feature, size in FEATURES.items():
        if not names or feature.__name__ in names:
            _, usual, large = (seconds(feature(factor)) for factor in (1, 1, 10))
            rows.append([feature.__name__.replace("_", " "), size, f"{usual / unit:.3g}", f"{large / usual:.1f}"])
    print_table(f"The unit took {unit:.3f} s", ["feature", "usual size", "time in units", "growth at 10x"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
