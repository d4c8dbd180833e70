"""The frozen grid's sensitivities are exact: what they leave of a change falls as its square."""

import numpy as np
import pytest

from pdsl import Problem
from pdsl.language.experiments import experiments
from pdsl.solvers import FiniteDifferences
from pdsl.solvers.base import Task
from pdsl.solvers.inverse import track
from pdsl.solvers.inverse.grid_model import GridModel
from pdsl.solvers.inverse.space import Space, expansion_for

X, Y, T = np.random.default_rng(0).random((3, 40))
PROBLEMS = {
    "nonlinear, second order": {
        "domain": {"t": [0, 1]},
        "equations": "u'' + a*u' + f*sin(u) = 0",
        "conditions": ["u(0) = a", "u'(0) = a*u(0)"],
        "of": "t",
    },
    "backward": {"domain": {"x": [0, 1]}, "equations": "u' = a*u*f", "conditions": "u(1) = a", "of": "x"},
    "a function of the field": {
        "domain": {"x": [0, 1], "t": [0, 1]},
        "equations": "u_t = diff(f*u_x, x)",
        "conditions": ["u(x, 0) = a*x^2", "u_x(0, t) = 0", "u(1, t) = a + t"],
        "of": "u",
    },
    "coefficients that vary in time": {
        "domain": {"x": [0, 1], "t": [0, 1]},
        "equations": "u_t = f*(1 + 5*t)*u_xx + if(t < 0.5, a, 0)",
        "conditions": ["u(x, 0) = 0", "u = 0 on boundary"],
        "of": "t",
    },
    "a plane": {
        "domain": {"x": [0, 1], "y": [0, 1], "t": [0, 1]},
        "equations": "u_t = a*div(f*grad(u))",
        "conditions": ["u(x, y, 0) = x*y", "u = x*y + t^2 on boundary"],
        "of": "x",
    },
    "steady": {
        "domain": {"x": [0, 1]},
        "equations": "u'' = f*u^3",
        "conditions": ["u(0) = a", "u'(1) = a^2"],
        "of": "x",
    },
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_taylor_remainder(name, windows, monkeypatch):
    if windows:
        monkeypatch.setattr(track, "_WINDOW_BYTES", 1)
    keys = dict(PROBLEMS[name])
    unknowns = {"a": {"guess": 0.8}, "f": {"of": keys.pop("of"), "range": [0.1, 10]}}
    data = {c: points for c, points in zip("xyt", (X, Y, T)) if c in keys["domain"]} | {"u": X, "w": Y}
    statement = Problem(**keys, fields="u", define={"w": "a*f*u^2"}, unknowns=unknowns, data=data).statement
    space = Space(statement, {"f": expansion_for(statement, "f", {"u": (0, 2)})})
    model = GridModel(experiments(statement)[0], FiniteDifferences(), Task(1e-4))
    model.tighten(10)
    direction = np.random.default_rng(0).standard_normal(space.size) * (np.arange(space.size) < 6)
    direction[0] = 1 / space.slopes(space.guess)[0]
    base = model.predict(space.values(space.guess))

    def remainder(step):
        place = space.guess + step * direction
        moved = model.predict(space.values(place), base).fitted
        return np.linalg.norm(moved - base.fitted - base.jacobian @ (space.natural(place) - space.natural(space.guess)))

    assert np.log10(remainder(3e-3) / remainder(3e-4)) == pytest.approx(2, abs=0.1)
