"""The neural methods reach the same estimates as the grid."""

import numpy as np
import pytest

import pdsl


@pytest.mark.parametrize("method", ["pinn", pytest.param("lagaris", marks=pytest.mark.slow)])
def test_a_constant(method):
    problem = pdsl.Problem.load("conductivity")
    expected, solution = problem.solve("fd").parameters["k"], problem.solve(method, tol=1e-3)
    assert solution.report.method == method and solution.checked
    assert solution.parameters["k"].value == pytest.approx(expected.value, abs=0.2 * expected.stderr)
    assert solution.parameters["k"].stderr == pytest.approx(expected.stderr, rel=0.05)


@pytest.mark.parametrize("method", ["pinn", "lagaris"])
@pytest.mark.slow
def test_a_function_in_a_condition_survives_saving(measured, method, tmp_path):
    keys = {"domain": {"x": [0, 1], "t": [0, 1]}, "fields": "T", "equations": "T_t = T_xx"}
    keys["conditions"] = ["T(x, 0) = 0", "T(0, t) = t^2*g", "T(1, t) = 0"]
    t, unknowns = np.linspace(0.05, 1, 20), {"g": {"of": "t", "guess": 1}}
    solution = measured(keys, {"g": "2 - t"}, unknowns, {"x": [0.2], "t": t}, ["T"], 0.002).solve(method, tol=1e-3)
    assert solution["g"](t=t[8:]) == pytest.approx(2 - t[8:], abs=0.04)
    solution.save(tmp_path / "fit.nc", x=[0.5], t=[0.5])
    assert pdsl.load(tmp_path / "fit.nc")["T"](x=0.3, t=t) == pytest.approx(solution["T"](x=0.3, t=t))


def test_a_ratio_is_refused(decay):
    with pytest.raises(pdsl.IdentifiabilityError, match="only k/m is determined"):
        decay(equations="m*c' = -k*c", unknowns={"m": {"guess": 2}, "k": {"guess": 1}}).solve("pinn")
