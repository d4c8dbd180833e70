"""The CPU time of one Jacobian, of one gradient and of a whole fit, by forward sensitivities and by adjoints."""

import argparse
import time
from unittest.mock import patch

import numpy as np

from benchmarks.inverse.problems import lattice
from benchmarks.inverse.versus_scipy import seconds_of
from pdsl import Problem
from pdsl.language.experiments import experiments
from pdsl.solvers import FiniteDifferences
from pdsl.solvers.base import Task
from pdsl.solvers.inverse.discrete_model import DiscreteModel
from pdsl.solvers.inverse.frozen import FrozenDiscretisation

NOISE = 1e-3
SQUARE, FEW = {"x": [0, 1], "y": [0, 1]}, np.linspace(0.1, 0.9, 5)
FIELD = {"r": {"of": ["x", "y"], "range": [0.5, 50]}}
PLATE = {
    "domain": SQUARE | {"t": [0, 1]},
    "equations": "u_t = laplace(u) - u^3",
    "conditions": [
        "-u_x(0, y, t) = q*sin(pi*y)",
        "u_x(1, y, t) = 0",
        "u(x, 0, t) = 0",
        "u(x, 1, t) = 0",
        "u(x, y, 0) = 0",
    ],
}
STEADY = {"domain": SQUARE, "equations": "laplace(u) = r*u", "conditions": "u = 1 on boundary"}
GROWTH = {
    "domain": SQUARE | {"t": [0, 1]},
    "equations": "u_t = 0.05*laplace(u) + r*u*(1 - u)",
    "conditions": ["dn(u) = 0 on boundary", "u(x, y, 0) = 0.2"],
}
CASES = {  # the equation, the truth, the unknowns and the places
    "steady": (STEADY, {"r": "6 + 4*x*y - 3*y^2"}, FIELD, lattice(x=FEW, y=FEW)),
    "growth": (GROWTH, {"r": "2 + x*y - y^2"}, FIELD, lattice(x=FEW[::2], y=FEW[::2], t=[0.3, 0.6, 1])),
    "flux": (
        PLATE,
        {"q": "sin(pi*t)^2"},
        {"q": {"of": "t", "guess": 0}},
        lattice(x=0.1, y=0.5, t=np.linspace(0.05, 1, 20)),
    ),
}


def compare(name, repeats):
    keys, truth, unknowns, places = CASES[name]
    clean = Problem(**keys, fields="u", define=truth).solve()["u"](**places)
    data = places | {"u": clean + NOISE * np.random.default_rng(0).standard_normal(len(clean))}
    problem = Problem(**keys, fields="u", unknowns=unknowns, data=data, noise=NOISE)
    values = dict(problem.solve().statement.expansions)
    model = DiscreteModel(experiments(problem.statement)[0], FiniteDifferences(), Task(1e-4))
    near = model.predict(values)
    frozen, path = near.state.frozen, near.state.path

    def timed(action, adjoints):
        with patch.object(FrozenDiscretisation, "prefers_adjoints", return_value=adjoints):
            return seconds_of(action, repeats, time.process_time)

    def gradient():
        return frozen.gradients(path, values, (near.fitted - data["u"])[:, None], frozen.solve(path, values, False)[1])

    cells = [f"{name} | {near.jacobian.shape[1]} | {len(clean)}"]
    for action in (lambda: model.predict(values, near), problem.solve):
        forward, backward = timed(action, False), timed(action, True)
        cells.append(f"{forward:.3f} | {backward:.3f} | {forward / backward:.1f}x")
    return f"| {' | '.join(cells)} | {timed(gradient, True):.3f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    ways = "forward (s) | adjoint (s) | ratio"
    print(f"| problem | coefficients | readings | Jacobian: {ways} | fit: {ways} | gradient (s) |\n{'|---' * 10}|")
    for name in arguments.names:
        with np.errstate(all="ignore"):
            print(compare(name, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
