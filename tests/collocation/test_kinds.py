"""Each kind of problem that `fd` claims, against a closed form or a law that its solution obeys."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import integrate, special

from pdsl import Problem, ProblemError
from pdsl.solvers import FiniteDifferences

KINDS = yaml.safe_load(Path(__file__).with_name("kinds.yaml").read_text())
LINE, SQUARE, SLAB = {"x": [0, 1]}, {"x": [0, 1], "y": [0, 1]}, {"x": [0, 1], "t": [0, 1]}


def solve(domain, equations, conditions, tol=1e-6, fields="u", **keys):
    return Problem(domain=domain, fields=fields, equations=equations, conditions=conditions, **keys).solve(
        "fd", tol=tol
    )


SLOW_KINDS = {
    "decay_that_grows_back",
    "friction_that_sticks",
    "ripple_that_only_its_force_shows",
    "thermostat_on_the_mean_that_switches_a_flux",
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_KINDS)) for name in KINDS]
)
def test_closed_forms(name):
    solution = Problem(**KINDS[name]).solve("fd", tol=1e-5)
    assert solution.true_error <= 1e-5
    assert solution.true_error <= max(solution.error_estimate, 1e-9)


def test_a_guess_chooses_the_branch():
    conditions = ["u(0) = 0", "u(1) = 0"]
    assert solve(LINE, "u_xx + exp(u) = 0", conditions)["u"](x=0.5) == pytest.approx(0.1405392144)
    assert solve(LINE, "u_xx + exp(u) = 0", conditions, guess={"u": "4*sin(pi*x)"})["u"](x=0.5) == pytest.approx(
        4.0914672
    )


def test_the_blasius_layer():
    solution = solve({"x": [0, 15]}, "u''' + u*u''/2 = 0", ["u(0) = 0", "u'(0) = 0", "u'(15) = 1"], 1e-8)
    assert solution["u''"](x=0) == pytest.approx(0.3320573362, rel=1e-6)


def test_a_terminal_condition_marches_backwards():
    equation = "u_t + 0.02*S^2*u_SS + 0.05*S*u_S = 0.05*u"
    solution = solve({"S": [0, 400], "t": [0, 1]}, equation, ["u(S, 1) = max(S - 100, 0)", "u_S(400, t) = 1"])
    assert solution["u"](S=100, t=0) == pytest.approx(10.4505836, rel=1e-6)  # Black and Scholes' formula


def test_a_stiff_oscillator_keeps_its_period():
    solution = solve({"t": [0, 1000]}, "u'' = 1000*(1 - u^2)*u' - u", ["u(0) = 2", "u'(0) = 0"], 1e-4)
    assert solution["u"].crossing(0).value == pytest.approx(1000 * (1.5 - np.log(2)), rel=1e-3)


@pytest.mark.slow
def test_a_ripple_below_the_tolerance_still_drives_what_magnifies_it():
    equations = ["a' = 1 + 4e3*(b - t)", "b' = 1 - 4e3*(a - t)", "F = 1 + t + 1e4*(a - t)"]
    exact = {"F": "1 + t + 1e-3*sin(4e3*t)"}
    solution = solve({"t": [0, 1]}, equations, ["a(0) = 0", "b(0) = 1e-7"], 1e-4, fields=["a", "b", "F"], exact=exact)
    assert solution.true_error < 1e-4


def test_a_pendulum_keeps_its_length_and_its_period():
    equations = ["x'' = -T*x", "y'' = -T*y - 1", "x^2 + y^2 = 1"]
    starts = ["x(0) = 1", "y(0) = 0", "x'(0) = 0", "y'(0) = 0"]
    solution = solve({"t": [0, 3]}, equations, starts, fields=["x", "y", "T"])
    assert solution["x"].crossing(0).value == pytest.approx(special.ellipk(0.5), rel=1e-6)
    assert solution["x^2 + y^2"](t=3) == pytest.approx(1, abs=1e-6)


def test_every_pulse_of_a_train_counts():
    solution = solve({"t": [0, 10]}, "u' = if(mod(t, 1) < 1e-4, 1, 0)", "u(0) = 0")
    assert solution["u"](t=10) == pytest.approx(1e-3, rel=1e-6)


@pytest.mark.parametrize(
    ("source", "power"),
    [
        ("exp(-((x - 0.31)^2 + (y - 0.62)^2)/1e-5)", np.pi * 1e-5),
        ("exp(-((mod(x, 0.5) - 0.2)^2 + (mod(y, 0.5) - 0.3)^2)/1e-5)", 4 * np.pi * 1e-5),
        ("if((x - 0.31)^2 + (y - 0.62)^2 < 1e-5, 1, 0)", np.pi * 1e-5),
        ("if((x - 0.31)^2 + (y - 0.62)^2 < 0.04, 1, 0)", np.pi * 0.04),
    ],
)
def test_all_of_a_small_source_leaves_through_the_walls(source, power):
    solution = solve(SQUARE, f"-laplace(u) = {source}", "u = 0 on boundary", 1e-3)
    outflow = "integral(u_x(0, y) - u_x(1, y), y, 0, 1) + integral(u_y(x, 0) - u_y(x, 1), x, 0, 1)"
    assert solution[outflow]() == pytest.approx(power, rel=1e-3)


def test_the_flux_is_continuous_where_the_capacity_jumps_too():
    define = {"k": "if(x < 0.3, 0.04, 1.4)", "C": "if(x < 0.3, 0.05, 3)"}
    conditions = ["u(x, 0) = 0", "-k*u_x(0, t) = 1", "u_x(1, t) = 0"]
    solution = solve(SLAB, "u_t = diff(k*u_x, x)/C", conditions, define=define)
    assert solution["integral(C*u, x, 0, 1)"](t=[0.5, 1]) == pytest.approx([0.5, 1], rel=1e-6)


def test_a_condition_may_change_its_kind_in_time():
    conditions = ["u(x, 0) = 0", "u(0, t) = 1 where t < 0.3", "u_x(0, t) = 0 where t >= 0.3", "u_x(1, t) = 0"]
    waves = np.pi * (np.arange(20) + 0.5)
    stored = 1 - np.sum(2 / waves**2 * np.exp(-0.3 * waves**2))
    assert solve(SLAB, "u_t = u_xx", conditions, 1e-5)["integral(u, x, 0, 1)"](t=1) == pytest.approx(stored, rel=1e-5)


def test_a_condition_may_change_its_kind_along_a_face():
    conditions = [
        "u(x, 0) = 0 where x < 0",
        "u_y(x, 0) = 0 where x > 0",
        "u(1, y) = 500",
        "u_x(-1, y) = 0",
        "u_y(x, 1) = 0",
    ]
    solution = solve({"x": [-1, 1], "y": [0, 1]}, "laplace(u) = 0", conditions, 1e-4)
    r = 0.01  # the first terms of the series of Motz's problem
    assert solution["u"](x=r, y=0) == pytest.approx(401.16245 * r**0.5 + 87.65592 * r**1.5, rel=5e-3)


@pytest.mark.parametrize("periodic", [[], ["x"]])
def test_convolution_against_quadrature(periodic):
    solution = solve({"x": [-1, 1]}, "u = convolve(exp(-abs(x - 0.1)/0.2), 2 + sin(pi*x))", [], periodic=periodic)
    lower, upper = (-0.7, 1.3) if periodic else (-1, 1)
    truth = integrate.quad(lambda s: np.exp(-abs(0.2 - s) / 0.2) * (2 + np.sin(np.pi * s)), lower, upper, points=[0.2])
    assert solution["u"](x=0.3) == pytest.approx(truth[0], rel=1e-5)


def test_a_convolution_in_two_dimensions_damps_each_mode_by_its_transform():
    equation = "u_t = convolve(exp(-(x^2 + x*y + y^2)/0.002), u)/0.002"
    solution = solve({**SQUARE, "t": [0, 1]}, equation, "u(x, y, 0) = cos(2*pi*x)", periodic=["x", "y"])
    rate = np.pi / np.sqrt(0.75) * np.exp(-(np.pi**2) * 0.002 / 0.75)
    assert solution["u"](x=0, y=0.4, t=1) == pytest.approx(np.exp(rate), rel=1e-6)


@pytest.mark.slow
def test_tables_drive_a_problem_and_must_span_its_solution(tmp_path):
    (tmp_path / "q.csv").write_text("t,q\n0,0\n0.25,4\n0.5,0\n1,0\n")
    (tmp_path / "k.csv").write_text("T,k\n0,1\n1,2\n2,1.5\n")
    tables = {name: str(tmp_path / f"{name}.csv") for name in "qk"}
    conditions = ["u(x, 0) = 0", "-k(u(0, t))*u_x(0, t) = P*q(t)", "u_x(1, t) = 0"]
    solution = solve(SLAB, "u_t = diff(k(u)*u_x, x)", conditions, 1e-4, tables=tables, parameters={"P": 1})
    assert solution["integral(u, x, 0, 1)"](t=1) == pytest.approx(1, rel=1e-4)
    with pytest.raises(ProblemError, match="the table 'k' spans 0 to 2"):
        solve(SLAB, "u_t = diff(k(u)*u_x, x)", conditions, 1e-3, tables=tables, parameters={"P": 4})


def test_kelvin_and_celsius_give_the_same_answer():
    cold, warm = (
        solve(SLAB, "u_t = u_xx", [f"u(x, 0) = {zero}", f"u(0, t) = {zero} + 0.01", "u_x(1, t) = 0"], 1e-4)
        for zero in (0, 273.15)
    )
    assert warm["u - 273.15"](x=0.4, t=0.2) == pytest.approx(cold["u"](x=0.4, t=0.2), rel=1e-6)
    assert warm.report.scales["u"] == pytest.approx(cold.report.scales["u"], rel=1e-3)


def test_constant_and_zero_fields_are_answers_too():
    equations = ["u_t = u_xx", "v_t = v_xx + u_x"]
    conditions = ["u(x, 0) = 300", "v(x, 0) = 0", "u = 300 on boundary", "v = 0 on boundary"]
    solution = solve(SLAB, equations, conditions, fields=["u", "v"])
    assert solution["abs(u - 300) + abs(v)"](x=0.3, t=1) < 1e-10


def test_iterations_take_over_in_three_dimensions():
    problem = Problem(
        domain={**SQUARE, "z": [0, 1]},
        fields="u",
        equations="div((1 + x*y + z^2)*grad(u)) = u^3",
        conditions="u = 0 on boundary",
    )
    assert problem.manufacture(u="sin(4*x + y)*exp(z)").solve("fd", tol=1e-7).true_error < 1e-7


def test_strong_drift_needs_no_factors_in_three_dimensions():
    equation, domain = "u_x = 0.01*laplace(u)", {**SQUARE, "z": [0, 1]}
    problem = Problem(domain=domain, fields="u", equations=equation, conditions="u = 0 on boundary")
    solution = problem.manufacture(u="sin(x + y)*exp(z)").solve(FiniteDifferences(points=32, memory_gb=0.1))
    assert solution.true_error < 1e-4
