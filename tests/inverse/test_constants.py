"""Constants of many kinds are found again, within their own error bars."""

import numpy as np
import pytest
from scipy import optimize, stats

from pdsl import Problem

ROD = {"domain": {"x": [0, 1], "t": [0, 1]}, "fields": "T"}
RAMP = ["T(x, 0) = 0", "T(0, t) = t", "T(1, t) = 0"]
TIMES = np.linspace(0.05, 1, 20)
LORENZ = {
    "fields": ["x", "y", "z"],
    "equations": ["x' = s*(y - x)", "y' = x*(g - z) - y", "z' = x*y - b*z"],
    "conditions": ["x(0) = x0", "y(0) = y0", "z(0) = z0"],
}
CHAOS = {"s": 10, "g": 28, "b": 8 / 3, "x0": -10, "y0": 10, "z0": 20}
WIDE = {
    name: {"range": bounds} for name, bounds in zip(CHAOS, [[5, 15], [20, 35], [1, 4], [-25, 25], [-30, 30], [0, 50]])
}


def guesses(**values):
    return {name: {"guess": value} for name, value in values.items()}


KINDS = {
    "steady, in a condition": (
        {"domain": {"x": [0, 0.1]}, "fields": "T", "equations": "T'' = 2*h*(T - 20)"}
        | {"conditions": ["T(0) = base", "T'(0.1) = 0"]},
        {"h": 35, "base": 120},
        guesses(h=1, base=50),
        {"x": np.linspace(0.01, 0.1, 10)},
        ["T"],
        0.2,
    ),
    "the place of a source": (
        {"domain": {"x": [0, 1], "y": [0, 1]}, "fields": "u", "conditions": "u = 0 on boundary"}
        | {"equations": "-laplace(u) = 50*exp(-((x - a)^2 + (y - b)^2)/0.05)"},
        {"a": 0.3, "b": 0.7},
        {"a": {"range": [0, 1]}, "b": {"range": [0, 1]}},
        {"x": [0.2, 0.5, 0.8], "y": [0.2, 0.5, 0.8]},
        ["u"],
        0.003,
    ),
    "an observed flux": (
        ROD | {"define": {"q": "-k*T_x(0, t)"}, "equations": "T_t = k*T_xx", "conditions": RAMP},
        {"k": 0.7},
        guesses(k=0.1),
        {"t": TIMES},
        ["q"],
        0.005,
    ),
    "a guess at which the sensor sees nothing": (
        ROD | {"equations": "T_t = k*T_xx", "conditions": [*RAMP[:2], "T_x(1, t) = 0"]},
        {"k": 1},
        guesses(k=1e-3),
        {"x": [1], "t": TIMES},
        ["T"],
        0.002,
    ),
    "an observed integral": (
        ROD | {"define": {"m": "integral(T, x, 0, 1)"}, "equations": "T_t = k*T_xx", "conditions": RAMP},
        {"k": 0.2},
        guesses(k=0.1),
        {"t": TIMES},
        ["m"],
        0.002,
    ),
    "two layers with equal guesses": (
        ROD | {"equations": "T_t = diff(if(x < 0.4, a, b)*T_x, x)", "conditions": RAMP},
        {"a": 0.3, "b": 2},
        guesses(a=1, b=1),
        {"x": [0.2, 0.6], "t": TIMES},
        ["T"],
        0.002,
    ),
    "the place of a joint": (
        ROD | {"equations": "T_t = diff(if(x < a, 0.3, 2)*T_x, x)", "conditions": RAMP},
        {"a": 0.4},
        {"a": {"range": [0.25, 0.9]}},
        {"x": [0.2], "t": TIMES},
        ["T"],
        0.002,
    ),
    "a thickness": (
        {"domain": {"x": [0, "L"], "t": [0, 1]}, "fields": "T", "equations": "T_t = T_xx"}
        | {"conditions": [*RAMP[:2], "T_x(L, t) = 0"]},
        {"L": 0.8},
        {"L": {"range": [0.4, 2]}},
        {"x": [0.3], "t": TIMES},
        ["T"],
        0.002,
    ),
    "a wave's speed, among many local optima": (
        ROD
        | {"equations": "T_tt + d*T_t = c^2*T_xx"}
        | {"conditions": ["T(x, 0) = sin(pi*x)^3", "T_t(x, 0) = 0", "T = 0 on boundary"]},
        {"c": 2.3, "d": 0.5},
        {"c": {"range": [0.5, 5]}, "d": {"guess": 0.1}},
        {"x": [0.3], "t": np.linspace(0.02, 1, 50)},
        ["T"],
        0.01,
    ),
    "a guess of zero, and a change of sign": (
        {"domain": {"t": [0, 20]}, "fields": "x", "equations": "x'' + 0.2*x' + k*x = 0"}
        | {"conditions": ["x(0) = a", "x'(0) = v"]},
        {"k": 40, "a": -1, "v": -2},
        {"k": {"range": [1, 200]}} | guesses(a=0.5, v=0),
        {"t": np.linspace(0, 20, 200)},
        ["x"],
        0.05,
    ),
    "stiff, with a constraint": (
        {"domain": {"t": [0, 1000]}, "fields": ["a", "b", "c"], "conditions": ["a(0) = 1", "b(0) = 0"]}
        | {"equations": ["a' = -k*a + m*b*c", "b' = k*a - m*b*c - 3e7*b^2", "a + b + c = 1"]},
        {"k": 0.04, "m": 1e4},
        {"k": {"range": [1e-4, 10]}, "m": {"range": [1, 1e6]}},
        {"t": np.geomspace(0.1, 1000, 30)},
        ["a"],
        0.003,
    ),
    "a front": (
        {"domain": {"x": [-1, 1], "t": [0, 1]}, "fields": "u", "equations": "u_t + a*u*u_x = nu*u_xx"}
        | {"conditions": ["u(x, 0) = -sin(pi*x)", "u = 0 on boundary"]},
        {"a": 1, "nu": 0.02},
        guesses(a=0.3, nu=0.1),
        {"x": np.linspace(-0.9, 0.9, 14), "t": TIMES},
        ["u"],
        0.01,
    ),
    "chaos": (LORENZ | {"domain": {"t": [0, 5]}}, CHAOS, WIDE, {"t": np.linspace(0, 5, 250)}, "xyz", 0.3),
    "chaos, partly observed": (
        LORENZ | {"domain": {"t": [0, 4]}},
        CHAOS,
        WIDE,
        {"t": np.linspace(0, 4, 200)},
        "x",
        0.1,
    ),
}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] * ("chaos" in k)) for k in KINDS])
def test_the_truth_is_within_the_error(measured, kind):
    solution = measured(*KINDS[kind]).solve()
    assert solution.checked
    for name, truth in KINDS[kind][1].items():
        estimate = solution.parameters[name]
        assert abs(estimate.value - truth) < 3.5 * estimate.stderr < 0.3 * abs(truth)


def test_it_agrees_with_an_independent_fit(decay):
    problem = decay(unknowns={"k": {"guess": 5}, "a": {"range": [0, 10]}}, conditions="c(0) = a")
    data, solution = problem.statement.data.columns, problem.solve()
    values, covariance = optimize.curve_fit(lambda t, k, a: a * np.exp(-k * t), data["t"], data["c"])
    assert [float(solution.parameters[name]) for name in "ka"] == pytest.approx(values, rel=1e-4)
    assert solution.fit.covariance == pytest.approx(covariance, rel=1e-3)
    errors = np.sqrt(np.diag(covariance))
    assert solution.fit.correlation("k", "a") == pytest.approx(covariance[0, 1] / errors.prod(), rel=1e-3)
    assert solution.parameters["k"].interval(0.9) == pytest.approx(
        stats.t.interval(0.9, 28, values[0], errors[0]), 1e-4
    )
    assert solution["c"](t=1.0) == pytest.approx(values[1] * np.exp(-values[0]), rel=1e-4)


def test_stated_noise_is_not_rescaled(decay):
    small, large = (decay(noise=noise).solve().parameters["k"] for noise in (0.01, 0.1))
    assert large.stderr == pytest.approx(10 * small.stderr, rel=1e-2)


def test_noise_that_follows_the_value_maximises_the_likelihood(decay):
    times = np.linspace(0.1, 3, 200)
    readings = 2 * np.exp(-0.7 * times) * (1 + 0.4 * np.random.default_rng(2).standard_normal(200))
    estimate = decay(data={"t": times, "c": readings}, noise="0.4*c").solve().parameters["k"]

    def cost(k):
        return -stats.norm.logpdf(readings, 2 * np.exp(-k * times), 0.8 * np.exp(-k * times)).sum()

    assert estimate.value == pytest.approx(optimize.minimize_scalar(cost, (0.5, 1)).x, abs=0.03 * estimate.stderr)
    assert estimate.stderr == pytest.approx(((1 / 0.4**2 + 2) * times @ times) ** -0.5, rel=1e-3)


def test_exact_readings_give_the_exact_value(decay):
    times = np.linspace(0.1, 3, 30)
    estimate = decay(data={"t": times, "c": 2 * np.exp(-0.7 * times)}).solve().parameters["k"]
    assert abs(estimate.value - 0.7) < 3 * estimate.stderr < 1e-5


def test_experiments_share_unknowns_through_a_derived_parameter():
    heat, start, t = (a.ravel() for a in np.meshgrid([300, 320, 340], [1, 2], np.linspace(5, 100, 10)))
    c = 1 / (1 / start + 1e6 * np.exp(-6000 / heat) * t) + 0.005 * np.random.default_rng(0).standard_normal(60)
    solution = Problem(
        domain={"t": [0, 100]},
        fields="c",
        parameters={"T": 310, "c0": 1, "k": "A*exp(-E/T)"},
        unknowns={"A": {"range": [1e2, 1e10]}, "E": {"range": [1e3, 1e4]}},
        equations="c' = -k*c^2",
        conditions="c(0) = c0",
        data={"T": heat, "c0": start, "t": t, "c": c},
    ).solve()
    energy = solution.parameters["E"]
    assert abs(energy.value - 6000) < 3 * energy.stderr < 100
    assert solution["k"]() == pytest.approx(1e6 * np.exp(-6000 / 310), rel=0.02)
    assert "in 6 experiments" in repr(solution)


def test_the_known_optimum_of_alpha_pinene():
    fit = Problem.load("alpha_pinene").solve().fit
    assert sum(np.square(column.residuals).sum() for column in fit.columns.values()) == pytest.approx(19.8721, abs=2e-3)


def test_a_seed_gives_the_same_fit_twice():
    first, second = (Problem.load("lorenz_window").solve(seed=3).parameters for _ in range(2))
    assert first == second


def test_a_value_turns_an_unknown_into_a_parameter(decay):
    assert decay().replace(k=2).solve()["c"](t=1) == pytest.approx(2 * np.exp(-2), rel=1e-4)


@pytest.mark.parametrize(
    ("equations", "truth", "error"),
    [
        (["u' = 1", "v' = 1e3*exp(-((u - a)/1e-3)^2) - v"], 0.7095, 0.01 / 28.1**0.5),
        (["u' = a", "v' = 1e-5/(1e-10 + (u - 1)^2) - v"], 0.9, 0.01 / 599**0.5),
    ],
    ids=["hidden from the steps", "with a slope that cancels"],
)
@pytest.mark.slow
def test_a_narrow_peak_that_moves_with_the_unknown(measured, equations, truth, error):
    keys = {"domain": {"t": [0, 2]}, "fields": ["u", "v"], "equations": equations}
    keys["conditions"], places = ["u(0) = 0", "v(0) = 1"], {"t": np.linspace(0.05, 2, 40)}
    problem = measured(keys, {"a": truth}, {"a": {"range": [0.6, 1.1]}}, places, "uv", 0.01, noise=0.01)
    found = problem.solve().parameters["a"]
    assert abs(found.value - truth) < 3 * error and found.stderr == pytest.approx(error, rel=0.2)


def test_a_pulse_that_only_fits_the_noise_has_no_sharp_place():
    t = np.linspace(0.1, 1, 10)
    problem = Problem(
        domain={"t": [0, 1]},
        fields="u",
        unknowns={"a": {"guess": 0.408, "range": [0.2, 0.8]}},
        define={"seen": "u + exp(-((t - a)/0.004)^2)"},
        equations="u' = -u",
        conditions="u(0) = 1",
        data={"t": t, "seen": np.exp(-t) + 0.01 * np.array([1, -1, 1, 1.5, -1, -1, 1, -1, 1, -1])},
        noise=0.01,
    )
    lower, upper = problem.solve().parameters["a"].interval(0.95)
    assert lower < 0.41 and upper > 0.49  # anywhere between the two readings, the pulse shows in neither


def test_a_noise_far_below_tol_on_a_record_that_grows_by_decades(decay):
    times = np.linspace(0.1, 3, 60)
    readings = 2 * np.exp(4.5 * times) + 0.1 * np.random.default_rng(0).standard_normal(60)
    found = decay(equations="c' = k*c", data={"t": times, "c": readings}).solve().parameters["k"]
    (value,), ((variance,),) = optimize.curve_fit(lambda t, k: 2 * np.exp(k * t), times, readings, [4.5], xtol=1e-15)
    assert found.stderr == pytest.approx(variance**0.5, rel=0.05) and abs(found.value - value) < 0.2 * found.stderr
