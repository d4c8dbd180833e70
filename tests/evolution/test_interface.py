"""Refusals, options, files and the tutorial."""

import subprocess
import sys

import numpy as np
import pytest

import pdsl
from pdsl.solvers import Ednn, EdnnSav
from tutorials import energy_stable_networks

DENSE = EdnnSav(stepper="euler", step=0.01, layers=(6,), points=32)


def decay():
    return pdsl.Problem(
        domain={"x": [0, 1], "t": [0, 0.2]},
        fields="u",
        equations="u_t = 0.01*u_xx - u^3",
        conditions=["u(x, 0) = sin(pi*x) + x", "u(0, t) = 0", "u(1, t) = 1"],
    )


@pytest.mark.parametrize(
    ("name", "method", "reason"),
    [
        ("poisson", "ednn", "not the evolution of every field in time"),
        ("wave", "ednn", "second derivative in time"),
        ("lorenz", "ednn", "0 coordinates beside time"),
        ("burgers", "ednn-sav", "needs a gradient flow"),
        ("nafems_t3", "ednn-sav", "driven in time"),
        ("stirred_bath", DENSE, "gradient flow"),
        ("stirred_bath", Ednn(stepper="euler", layers=(4,)), "every field must depend on all coordinates"),
    ],
)
def test_a_refusal_gives_its_reason_and_another_method(name, method, reason):
    with pytest.raises(pdsl.ProblemError, match=f"{reason}.*Use method 'fd'"):
        pdsl.Problem.load(name).solve(method)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stepper": "rk"}, "radau or euler"),
        ({"step": 0}, "positive"),
        ({"layers": (8,)}, "stepper='euler'"),
        ({"stepper": "euler", "layers": 8}, "width of each hidden layer"),
        ({"points": 64}, "goes with layers"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(pdsl.ProblemError, match=words):
        Ednn(**options)


@pytest.mark.slow
def test_asking_whether_it_applies_loads_no_torch():
    code = (
        "import sys, pdsl; from pdsl.solvers import EdnnSav;"
        "print(EdnnSav().objection(pdsl.Problem.load('nonlocal_allen_cahn').statement), 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "None False\n"


@pytest.mark.parametrize(
    "method", [EdnnSav(reference=False), pytest.param(DENSE, marks=pytest.mark.long)], ids=["basis", "dense"]
)
@pytest.mark.slow
def test_a_saved_solution_and_a_second_solve_are_the_same(method, tmp_path):
    solution, (x, t) = decay().solve(method, tol=0.07, seed=3), np.random.default_rng(0).random((2, 30)) * [[1], [0.2]]
    solution.save(tmp_path / "decay.nc")
    for other in (pdsl.load(tmp_path / "decay.nc"), decay().solve(method, tol=0.07, seed=3)):
        assert other["u_x + u_t"](x=x, t=t) == pytest.approx(solution["u_x + u_t"](x=x, t=t), rel=1e-12)
        assert other.report.details == solution.report.details


@pytest.mark.long
def test_the_tutorial(tmp_path):
    errors, study = energy_stable_networks.main(quick=True, output=tmp_path)
    assert max(errors["ednn"] + errors["ednn-sav"]) < 1e-8
    assert study["0.02", "ednn"][0] == pytest.approx(study["0.02", "ednn-sav"][0], rel=0.1)
    assert study["0.125", "ednn"][0] == "blows up"
    assert study["0.125", "ednn-sav"][-1] == 0
    assert all((tmp_path / f"ednn_{name}.png").stat().st_size > 10_000 for name in ("maps", "energy", "steps"))
