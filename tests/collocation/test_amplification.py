"""A seed far below the tolerance, which the dynamics make grow: the right answer, or a refusal that says why."""

import numpy as np
import pytest

from pdsl import ConvergenceError, Problem
from pdsl.numerics.characteristic_exponents import exponents_in_a_step

SWIFT_HOHENBERG = "u_t = -2*u_xx/40^2 - diff(u, x, 4)/40^4"  # waves of wavenumber 40 grow as exp(t)
LONG_WAVE = "exp((2/40^2 - 1/40^4)*t)*sin(x)"
CIRCLE, INSULATED = {"x": [0, "2*pi"], "t": [0, 12]}, "dn(u) = 0 on boundary"


def solve(domain, equations, conditions, exact=None, fields="u", **keys):
    domain = domain if isinstance(domain, dict) else {"t": [0, domain]}
    keys |= {"exact": {"u": exact}} if exact else {}
    return Problem(domain=domain, fields=fields, equations=equations, conditions=conditions, **keys).solve("fd")


ODES = {
    "regrowth": (34, "u' = (t - 17)*u/2 + 1e-40", "u(0) = 1", "exp((t - 17)^2/4 - 289/4)"),
    "backwards": (40, "u' = -u*(1 - u)", "u(40) = 1e-12", "1/(1 + (1e12 - 1)*exp(t - 40))"),
    "off an equilibrium": (40, "u' = (u - 1)*(2 - u)", "u(0) = 1 + 1e-9", "1 + 1/(1 + (1e9 - 1)*exp(-t))"),
    "a stiff unstable mode": (
        10,
        "u' = 1e4*(u - sin(t))*(1 - (u - sin(t))^2) + cos(t)",
        "u(0) = 1e-10",
        "sin(t) + 1/sqrt(1 + 1e20*exp(-2e4*t))",
    ),
    "through a Hopf point": (
        40,
        ["u' = (t - 20)/10*(u - t/20) + 5*v + 1/20", "v' = (t - 20)/10*v - 5*(u - t/20)"],
        ["u(0) = 1", "v(0) = 0"],
        "t/20 + exp(((t - 20)^2 - 400)/20)*cos(5*t)",
        ["u", "v"],
    ),
    "no seed": (
        200,
        ["u' = u*(1 - u - v)", "v' = v*(2*u - 1)"],
        ["u(0) = 0.1", "v(0) = 0"],
        "1/(1 + 9*exp(-t))",
        ["u", "v"],
    ),
}


@pytest.mark.parametrize("name", ODES)
def test_odes(name):
    assert solve(*ODES[name]).true_error < 1e-4


def test_a_pendulum_falls_from_its_top_at_the_right_time():
    solution = solve(25, "u'' = sin(u)", ["u(0) = 4e-9", "u'(0) = 4e-9"], "4*atan(1e-9*exp(t))")
    assert solution.true_error < 1e-4


@pytest.mark.parametrize("seed", [1e-20, 1e-15])
def test_a_seed_that_rounding_spoils_is_refused(seed):
    with pytest.raises(ConvergenceError, match="amplify a rounding error in u near t = 0"):
        solve(80, "u' = (u - 1)*(2 - u)", f"u(0) = 1 + {seed}")


@pytest.mark.parametrize("seed", [1e-5, 1e-7])
def test_a_ripple_on_a_circle(seed):
    start, exact = f"u(x, 0) = sin(x) + {seed}*cos(40*x)", f"{LONG_WAVE} + {seed}*exp(t)*cos(40*x)"
    assert solve(CIRCLE, SWIFT_HOHENBERG, start, exact, periodic="x").true_error < 1e-4


def test_a_ripple_between_walls():
    conditions = ["u(x, 0) = sin(x) + 1e-7*sin(40*x)", "u = 0 on boundary", "u_xx = 0 on boundary"]
    exact = f"{LONG_WAVE} + 1e-7*exp(t)*sin(40*x)"
    assert solve({"x": [0, "pi"], "t": [0, 14]}, SWIFT_HOHENBERG, conditions, exact).true_error < 1e-4


def test_a_narrow_band_of_growing_waves():
    equation = "u_t = 0.001*u - (u + 2*u_xx/47^2 + diff(u, x, 4)/47^4) + 1e-3"
    exact = "1e-3/0.999*(1 - exp(-0.999*t)) + 1e-9*exp(t/1000)*cos(47*x)"
    solution = solve({**CIRCLE, "t": [0, 12000]}, equation, "u(x, 0) = 1e-9*cos(47*x)", exact, periodic="x")
    assert solution.true_error < 1e-4


def test_an_oblique_ripple():
    equation, domain = "u_t = -2*laplace(u)/400 - laplace(laplace(u))/400^2", {**CIRCLE, "y": [0, "2*pi"]}
    start = "u(x, y, 0) = sin(x) + 1e-6*cos(12*x + 16*y)"
    exact = "exp((2/400 - 1/400^2)*t)*sin(x) + 1e-6*exp(t)*cos(12*x + 16*y)"
    domain = {name: domain[name] for name in "xyt"}
    assert solve(domain, equation, start, exact, periodic=["x", "y"]).true_error < 1e-4


@pytest.mark.slow
def test_a_ripple_that_a_convolution_amplifies():
    equation = "u_t = convolve(exp(-(x/0.1)^2)*cos(60*x), u)/(0.05*sqrt(pi))"
    exact = "exp(t*(exp(-59^2/400) + exp(-61^2/400)))*sin(x) + 1e-6*exp(t)*cos(60*x)"
    assert solve(CIRCLE, equation, "u(x, 0) = sin(x) + 1e-6*cos(60*x)", exact, periodic="x").true_error < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "source"), [(1e-9, 0), (0, 1e-8)])
def test_a_ripple_that_an_integral_amplifies_between_walls(seed, source):
    wave = "cos(10*pi*x)"
    feedback = f"40*{wave}*integral(cos(10*pi*s)*u(s, y, t), s, 0, 1)"
    equation = f"u_t = laplace(u)/1000 + {feedback} + {source}*{wave} + cos(pi*y)"
    conditions = [f"u(x, y, 0) = cos(pi*y) + {seed}*{wave}", INSULATED]
    field = solve({"x": [0, 1], "y": [0, 1], "t": [0, 1]}, equation, conditions)["u"]
    rate = 20 - np.pi**2 / 10
    ripple = (field(x=0, y=0.5, t=1) - field(x=0.1, y=0.5, t=1)) / 2
    assert ripple == pytest.approx((seed + source / rate) * np.exp(rate) - source / rate, rel=0.01)


def test_a_quick_instability_in_a_small_part_of_the_domain_is_not_damped():
    equation = "u_t = u_xx + (2000*exp(-(x - 0.3)^2/0.01) - 800)*(u - t) - 900*(u - t)^3 + 1"
    found, settled = (
        solve({"x": [0, 1], "t": [0, 10]}, equation, [f"u(x, 0) = {seed}", INSULATED])["u"](x=0.3, t=9) - 9
        for seed in (1e-9, 1)
    )
    assert found == pytest.approx(settled, rel=1e-3)
    assert found > 0.5


def test_a_field_that_fades_and_returns():
    conditions = ["u(x, 0) = 1 + cos(pi*x)", INSULATED]
    exact = "exp((t - 17)^2/4 - 289/4)*(1 + exp(-pi^2*t/100)*cos(pi*x))"
    assert solve({"x": [0, 1], "t": [0, 34]}, "u_t = u_xx/100 + (t - 17)*u/2", conditions, exact).true_error < 1e-4


def test_a_reaction_that_the_walls_quench_is_not_followed_into_rounding():
    conditions = ["u(x, 0) = 1e-3*sin(pi*x)", "u = 0 on boundary"]
    solution = solve({"x": [0, 1], "t": [0, 100]}, "u_t = u_xx + 5*(exp(u) - 1)", conditions)
    assert solution["u"](x=0.5, t=0.2) == pytest.approx(1e-3 * np.exp(1 - np.pi**2 / 5), rel=1e-3)
    assert solution.report.details["steps"] < 50


def test_a_front_that_rests_is_no_instability():
    solution = solve({"x": [-1, 1], "t": [0, 1e5]}, "u_t = 1e-3*u_xx + u - u^3", ["u(x, 0) = x", INSULATED])
    assert solution["u"](x=0.02, t=1e5) == pytest.approx(np.tanh(0.02 / np.sqrt(2e-3)), abs=1e-4)
    assert solution.report.details["steps"] < 100


def test_ripples_that_grow_out_of_rounding_are_refused():
    with pytest.raises(ConvergenceError, match="amplify a rounding error"):
        solve({**CIRCLE, "t": [0, 60]}, SWIFT_HOHENBERG, "u(x, 0) = sin(x)", periodic="x")


@pytest.mark.parametrize("size", [1, 2, 3])
def test_exponents_are_eigenvalues(size):
    rates = np.random.default_rng(size).standard_normal((5, size, size))
    found = exponents_in_a_step(np.stack([-rates, np.broadcast_to(np.eye(size), rates.shape)], axis=1), 0.5)
    for own, matrix in zip(found, rates):
        assert np.poly(own) == pytest.approx(np.poly(matrix / 2))
