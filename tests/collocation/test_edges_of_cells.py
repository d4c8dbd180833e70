"""What happens just at the edge of a cell, or of the domain, counts like anything else."""

import numpy as np
import pytest
from scipy.integrate import quad, solve_bvp
from scipy.special import expit

import pdsl
from pdsl.compiler.discontinuities.breaks import all_switches, is_jump


@pytest.mark.parametrize("flux", ["k*T'(2e-6)", "q(2e-6)", "k(2e-6)*T'(2e-6)"])
@pytest.mark.parametrize("layers", ["if(mod(x, 1e-7) < 1e-8, 1.4, 150)", "if(x < 2e-7 or x >= 2e-6, 1.4, 150)"])
def test_a_flux_at_a_wall_takes_the_material_inside(layers, flux):
    solution = pdsl.Problem(
        domain={"x": [0, 2e-6]},
        fields="T",
        define={"k": layers, "q": "k*T'"},
        equations="diff(k*T', x) = 0",
        conditions=["T(0) = 300", f"{flux} = 1e8"],
    ).solve()
    assert solution["T"](x=2e-6) == pytest.approx(300 + 1e8 * (2e-7 / 1.4 + 1.8e-6 / 150), abs=1e-3)
    assert solution["q"](x=[0, 1.05e-6, 2e-6]) == pytest.approx(1e8, rel=1e-4)


def test_a_jump_in_a_condition_alone_is_taken_as_written():
    problem = pdsl.Problem(
        domain={"x": [0, 1]}, fields="u", equations="u'' = 0", conditions="u = if(x >= 1, 3, 0) on boundary"
    )
    assert problem.solve()["u"](x=0.5) == pytest.approx(1.5)


def test_a_beam_that_lifts_off_just_beside_an_edge():
    def rates(x, w):
        return np.array([*w[1:], 0.1 + 20 * np.exp(-(((x - 5) / 0.3) ** 2)) - 1.5 * np.maximum(w[0], 0)])

    x = np.linspace(0, 10, 400)
    start = np.array([3 - (x - 5) ** 2 / 3, 0 * x, 0 * x, 0 * x])
    truth = solve_bvp(rates, lambda a, b: np.array([*a[2:], *b[2:]]), x, start, tol=1e-7, max_nodes=10**5).sol(x)[0]
    solution = pdsl.Problem(
        domain={"x": [0, 10]},
        fields="w",
        equations="2e7*w'''' + 3e7*max(w, 0) = 2000 + 4e5*exp(-((x - 5)/0.3)^2)",
        conditions=["w''(0) = 0", "w'''(0) = 0", "w''(10) = 0", "w'''(10) = 0"],
    ).solve()
    assert np.std(1e3 * solution["w"](x=x) - truth) < 1e-4 * np.std(truth)


@pytest.mark.parametrize(
    ("pulse", "shape"),
    [
        ("1/(1 + exp(-z))/(1 + exp(z - 40))", lambda z: expit(z) * expit(40 - z)),
        ("1/(1 + exp(-z)) - 1/(1 + exp(40 - z))", lambda z: expit(z) - expit(z - 40)),
        ("exp(z)/(1 + exp(z))^2", lambda z: expit(z) * expit(-z)),
        ("cosh(z)/cosh(2*z)", lambda z: np.cosh(z) / np.cosh(2 * z)),
    ],
)
def test_a_pulse_whose_parts_overflow(pulse, shape):
    problem = pdsl.Problem(
        domain={"t": [0, 7200]},
        fields="u",
        define={"z": "2*(t - 3000)"},
        equations=f"u' = {pulse}",
        conditions="u(0) = 0",
    )
    assert problem.solve()["u"](t=7200) == pytest.approx(quad(shape, -50, 90, points=[0, 40])[0] / 2, rel=1e-4)


def test_a_dead_band_is_continuous_however_it_is_spelled():
    statement = pdsl.Problem(
        domain={"t": [0, 1]},
        fields="q",
        equations="q' = 1 - if(abs(q) > 0.2, q - 0.2*sign(q), 0)",
        conditions="q(0) = 0",
    ).statement
    assert not is_jump(statement, all_switches(statement)[-1].term)


@pytest.mark.slow
def test_a_finer_pass_is_really_solved_where_the_preconditioner_is_poor():
    distances = "(sqrt(z^2 + (r + 0.01)^2) + sqrt(z^2 + (r - 0.01)^2))"
    solution = pdsl.Problem(
        domain={"r": [0, 1], "z": [0, 1]},
        coordinates="cylindrical",
        fields="c",
        define={"far": f"1 - 2/pi*asin(0.02/{distances})"},
        equations="laplace(c) = 0",
        conditions=["c(r, 0) = 0 where r < 0.01", "c_z(r, 0) = 0 where r >= 0.01", "c(1, z) = far", "c(r, 1) = far"],
    ).solve(tol=1e-3)
    assert solution["c"](r=0, z=0.01) == pytest.approx(0.5, abs=3e-5)  # above a disc electrode


def test_a_wide_wedge_is_no_resonance():
    solution = pdsl.Problem(
        domain={"r": [0, 0.05], "theta": [0, "1.9*pi"]},
        coordinates="cylindrical",
        fields="w",
        equations="laplace(w) = 0",
        conditions=["w(r, 0) = 0", "w(r, 1.9*pi) = 0", "w(0.05, theta) = sin(theta/1.9)"],
        exact={"w": "(r/0.05)^(1/1.9)*sin(theta/1.9)"},
    ).solve()
    assert solution.true_error < 1e-4


def test_a_footing_that_lifts_off_carries_its_load():
    solution = pdsl.Problem(
        domain={"x": [0, 4]},
        fields="w",
        equations="5e7*w'''' + 3e7*max(w, 0) = 2e4",
        conditions=["w''(0) = 0", "5e7*w'''(0) = 1e5", "w''(4) = 0", "w'''(4) = 0"],
    ).solve()
    assert solution["integral(3e7*max(w, 0), x, 0, 4)"]() == pytest.approx(1.8e5, rel=1e-5)
