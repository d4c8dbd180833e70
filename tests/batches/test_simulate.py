"""Generated runs, against closed forms and single checked solves."""

import subprocess
import sys

import numpy as np
import pytest
import xarray
from scipy.integrate import solve_ivp

import pdsl
from pdsl.solvers.batches.runs import sliding


def ode(equations, conditions, end=2, fields="u", **unknowns):
    unknowns = {name: entry if isinstance(entry, dict) else {"range": entry} for name, entry in unknowns.items()}
    return pdsl.Problem(
        domain={"t": [0, end]}, fields=fields, equations=equations, conditions=conditions, unknowns=unknowns
    )


def worst(values, truths):
    return float(abs(values - truths).max() / truths.std())


def test_mixed_orders_and_an_unknown_start(device):
    problem = ode(["x'' = -w^2*x", "y' = x"], ["x(0) = a", "x'(0) = 0", "y(0) = 0"], 10, ["x", "y"], w=[1, 3], a=[1, 2])
    data = problem.simulate(runs=50, dt=0.1, device=device)
    assert data.x.dims == ("run", "t") and data.sizes == {"run": 50, "t": 101}
    assert worst(data.x, data.a * np.cos(data.w * data.t)) < 1e-4
    assert worst(data.y, data.a / data.w * np.sin(data.w * data.t)) < 1e-4


def test_each_window_of_a_chaotic_run_is_accurate():
    data = pdsl.Problem.load("learn_lorenz").simulate(runs=8, dt=0.01)
    for number in range(data.sizes["run"]):
        run = data.isel(run=number, t=slice(1200 * number, 1200 * number + 100))
        s, g, b, states = float(run.sigma), float(run.gamma), float(run.beta), np.array([run.x, run.y, run.z])

        def rates(_, v, s=s, g=g, b=b):
            return s * (v[1] - v[0]), v[0] * (g - v[2]) - v[1], v[0] * v[1] - b * v[2]

        times = run.t.values
        true = solve_ivp(rates, times[[0, -1]], states[:, 0], "DOP853", times, rtol=1e-11, atol=1e-11).y
        assert np.sqrt(np.mean((states - true) ** 2)) < 1e-4 * 8


def test_a_seed_repeats_and_more_runs_begin_with_the_same_draws(oscillator):
    first, again, more = (oscillator.simulate(runs=n, dt=0.5, seed=3, noise="1%") for n in (5, 5, 9))
    assert first.identical(again) and np.array_equal(first.mu, more.mu[:5])
    assert not np.array_equal(first.mu, oscillator.simulate(runs=5, dt=0.5, seed=4).mu)


@pytest.mark.slow
def test_a_range_of_decades_is_drawn_in_logarithms_and_may_be_stiff():
    data = ode("u' = -k*(u - cos(t))", "u(0) = 0", k=[1, 1e6]).simulate(runs=40, dt=0.1)
    k, t = data.k, data.t
    assert 1e2 < np.median(k) < 1e4
    assert worst(data.u, k * (k * np.cos(t) + np.sin(t) - k * np.exp(-k * t)) / (1 + k**2)) < 1e-4


def test_runs_that_blow_up_are_dropped_and_the_others_stay_right(device):
    data = ode("u' = u^2", "u(0) = a", a=[0.1, 1]).simulate(runs=60, dt=0.05, device=device)
    assert data.attrs["diverged"] == 60 - data.sizes["run"] and 20 < data.attrs["diverged"] < 45
    assert data.a.max() < 0.5 and abs(data.u * (1 - data.a * data.t) / data.a - 1).max() < 1e-3
    with pytest.raises(pdsl.ConvergenceError, match="All 5 runs diverged"):
        ode("u' = u^2", "u(0) = a", a=[1, 2]).simulate(runs=5)


def test_runs_that_settle_are_dropped_unless_most_do():
    def hopf(lowest):
        equations = ["x' = (m - x^2 - y^2)*x - 5*y", "y' = (m - x^2 - y^2)*y + 5*x"]
        return ode(equations, ["x(0) = 0.5", "y(0) = 0"], 60, ["x", "y"], m=[lowest, 1])

    data = hopf(-0.4).simulate(runs=60, dt=0.1)
    assert data.attrs["settled"] == data.attrs["dropped"] > 5 and data.m.min() > -0.05
    assert hopf(-0.4).simulate(runs=60, dt=0.1, keep_settled=True).sizes["run"] == 60
    assert hopf(-5).simulate(runs=60, dt=0.1).attrs["dropped"] == 0


def test_switches_in_time_and_in_the_state():
    pulse = ode("u' = a*if(1 < t < 1.001, 1000, 0)", "u(0) = 0", a=[1, 2]).simulate(runs=5, dt=0.25)
    assert worst(pulse.u, pulse.a * (pulse.t > 1)) < 1e-6
    data = ode("u' = if(u < 1, a, 2*a)", "u(0) = 0", a=[1, 2]).simulate(runs=30, dt=0.05)
    assert worst(data.u, np.maximum(data.a * data.t, 2 * data.a * data.t - 1)) < 1e-3


def test_an_unknown_function_of_time_is_smooth_and_within_its_range():
    data = ode("u' = q", "u(0) = 0", q={"of": ["t"], "range": [1, 3], "length": 0.2}).simulate(runs=300, dt=0.005)
    assert 1 < data.q.min() < 1.1 and 2.9 < data.q.max() < 3
    assert worst(data.u, data.q.cumulative_integrate("t")) < 2e-4
    series = np.arctanh(data.q.values - 2)
    assert np.mean(series[:, :-40] * series[:, 40:]) / series.var() == pytest.approx(np.exp(-0.5), abs=0.06)


HEAT = {
    "domain": {"t": [0, 0.2], "x": [0, 1]},
    "fields": "u",
    "conditions": ["u(0, x) = sin(pi*x)", "u = 0 on boundary"],
}


def test_frames_and_sensors(device):
    problem = pdsl.Problem(**HEAT, equations="u_t = k*u_xx", unknowns={"k": {"range": [0.5, 2]}})
    data = problem.simulate(runs=10, dt=0.02, grid=17, device=device)
    assert data.u.dims == ("run", "t", "x")
    assert worst(data.u, np.exp(-(np.pi**2) * data.k * data.t) * np.sin(np.pi * data.x)) < 1e-4
    data = problem.simulate(runs=10, dt=0.02, sensors={"x": [0.7, 0.1, 0.33]})
    assert worst(data.u, np.exp(-(np.pi**2) * data.k * data.t) * np.sin(np.pi * data.sensor_x)) < 1e-4


def test_a_random_coefficient_gives_what_a_single_solve_gives(rod, tmp_path):
    run = rod.simulate(runs=12, dt=0.05, grid=801).isel(run=11)
    np.savetxt(tmp_path / "r.csv", np.transpose([run.x, run.r]), delimiter=",", header="x,r", comments="")
    keys = {**rod.statement.source, "unknowns": {}, "tables": {"r": str(tmp_path / "r.csv")}}
    solution = pdsl.Problem(**keys | {"equations": "u_t = r(x)*u_xx"}).solve(tol=1e-3)
    assert worst(run.u, solution["u"](x=run.x.values, t=run.t.values[:, None])) < 3e-4


def test_a_steady_problem_and_a_function_of_the_field():
    keys = {"domain": {"x": [0, 1]}, "fields": "T", "conditions": ["T(0) = 300", "T(1) = 400"]}
    problem = pdsl.Problem(**keys, equations="diff(k*T', x) = 0", unknowns={"k": {"of": ["T"], "range": [1, 3]}})
    data = problem.simulate(runs=3, grid=21)
    assert data["T"].dims == ("run", "x") and data.k.dims == ("run", "k_T")
    run = data.isel(run=2)
    potential = np.interp(run["T"], run.k_T, run.k.cumulative_integrate("k_T"))
    assert np.abs((potential - potential[0]) / (potential[-1] - potential[0]) - run.x).max() < 2e-3


@pytest.mark.parametrize(
    ("noise", "deviation"),
    [(0.1, lambda x: 0.1), ("2%", lambda x: 0.02 * x), ({"x": "0.1 + 0.1*x^2"}, lambda x: 0.1 + 0.1 * x**2)],
)
def test_noise_models(oscillator, noise, deviation):
    clean, noisy = (oscillator.simulate(runs=40, dt=0.1, noise=model).x for model in (None, noise))
    assert float(((noisy - clean) / deviation(clean)).std()) == pytest.approx(1, abs=0.04)


def test_poisson_noise_gives_counts():
    keys = {"domain": {"t": [0, 2]}, "fields": "N", "equations": "N' = -k*N", "conditions": "N(0) = 4"}
    problem = pdsl.Problem(**keys, unknowns={"k": {"range": [0.5, 1]}})
    means, counts = (problem.simulate(runs=200, dt=0.1, noise=model).N.values for model in (None, "poisson"))
    assert (counts == counts.round()).all() and counts.min() == 0
    assert np.mean((counts - means) ** 2 / means) == pytest.approx(1, abs=0.08)
    assert np.mean(counts == 0) == pytest.approx(np.exp(-means).mean(), abs=0.02)


def test_runs_on_disk_are_those_in_memory(oscillator, tmp_path):
    streamed = oscillator.simulate(runs=20, dt=0.1, memory_gb=1e-6, output=tmp_path / "runs.nc")
    owner = streamed.x.values
    while not isinstance(owner, np.memmap):
        owner = owner.base
    with xarray.open_dataset(tmp_path / "runs.nc") as saved:
        assert saved.identical(streamed) and streamed.identical(oscillator.simulate(runs=20, dt=0.1))


def test_windows_are_views():
    values = np.arange(60.0).reshape(2, 10, 3)
    windows = sliding(values, 4, 2, axis=1)
    assert windows.shape == (2, 4, 4, 3) and np.shares_memory(windows, values)
    assert np.array_equal(windows[1, 2], values[1, 4:8])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runs": 0}, "runs must be a whole number"),
        ({"dt": 0}, "dt must be a number between"),
        ({"dt": 50}, "the span of t, 20"),
        ({"grid": 8}, "no coordinate of space"),
        ({"noise": "loud"}, "unknown name 'loud'"),
        ({"noise": True}, "states no noise"),
        ({"output": "nowhere/runs.nc"}, "no folder"),
        ({"runs": 10**7, "dt": 1e-5}, "GB free"),
        ({"memory_gb": "all"}, "memory_gb"),
    ],
)
def test_faulty_settings(oscillator, settings, message):
    with pytest.raises(pdsl.ProblemError, match=message):
        oscillator.simulate(**settings)


def test_problems_that_cannot_be_drawn_from():
    with pytest.raises(pdsl.ProblemError, match="k has no range"):
        ode("u' = -k*u", "u(0) = 1", k={"guess": 1}).simulate()
    with pytest.raises(pdsl.ProblemError, match="nothing to draw"):
        pdsl.Problem.load("lorenz").simulate()


@pytest.mark.slow
def test_a_chaotic_pde_is_right_at_first():
    problem = pdsl.Problem(
        domain={"x": [0, 22], "t": [0, 150]},
        periodic="x",
        fields="u",
        unknowns={"a": {"range": [0.9, 1.1]}},
        equations="u_t = -u*u_x - a*u_xx - u_xxxx",
        conditions="u(x, 0) = cos(2*pi*x/22)*(1 + sin(2*pi*x/22))",
    )
    run = problem.simulate(runs=3, dt=0.25, grid=20).isel(run=0, t=slice(100))
    short = pdsl.Problem(**{**problem.statement.source, "domain": {"x": [0, 22], "t": [0, 25]}})
    assert worst(run.u, short.replace(a=float(run.a)).solve()["u"](x=run.x.values, t=run.t.values[:, None])) < 1e-3


ROOT_PI = np.sqrt(np.pi)


@pytest.mark.parametrize("dt", [0.5, 0.004])
@pytest.mark.parametrize(
    ("equation", "start", "end"),
    [
        ("u' = 1 + 1e4*exp(-((t - 0.9*a)/1e-4)^2)", 0, lambda a: 2 + ROOT_PI),
        ("(1 + 5e4*exp(-((u - 1)/1e-5)^2))*u' = a", 0, lambda a: 2 * a - ROOT_PI / 2),
        ("u' = if(1 < u < 1.001, 0.002, a)", 0, lambda a: 0.001 + 1.5 * a),
        ("u' = 60*a*(t - 1)*u*(1 - u)", 0.5, lambda a: 0.5),
    ],
    ids=["a pulse that moves", "a peak in a term", "a window", "regrowth"],
)
@pytest.mark.slow
def test_what_explicit_steps_could_stride_over(equation, start, end, dt):
    data = ode(equation, f"u(0) = {start}", a=[1, 2]).simulate(runs=100, dt=dt, keep_settled=True)
    assert data.sizes["run"] == 100 and abs(data.u.isel(t=-1) - end(data.a)).max() < 5e-5


@pytest.mark.long
def test_a_thermostat_holds_its_set_point():
    data = ode("u' = if(u < 1, a, 0) - 0.3*u", "u(0) = 0", a=[1, 2]).simulate(runs=3, dt=0.1)
    assert worst(data.u, np.minimum(1, data.a / 0.3 * (1 - np.exp(-0.3 * data.t)))) < 1e-4


def test_a_source_that_each_run_has_elsewhere():
    keys = {"domain": {"x": [0, 1]}, "fields": "u", "conditions": ["u(0) = 0", "u'(1) = 0"]}
    equation = "u'' = -1e4*exp(-((x - a)/1e-4)^2) - 1"
    data = pdsl.Problem(**keys, equations=equation, unknowns={"a": {"range": [0.2, 0.8]}}).simulate(runs=12, grid=3)
    assert data.sizes["run"] == 12 and abs(data.u.isel(x=-1) - 0.5 - ROOT_PI * data.a).max() < 1e-4


def test_a_long_record_that_comes_close_to_rest_and_leaves_it():
    problem = ode("u' = -a*sin(pi*t)*(u - 0.001)*(1 - u)", "u(0) = 0.5", 8, a=[20, 28])
    data = problem.simulate(runs=20, dt=0.025, keep_settled=True)
    odds = 0.499 / 0.5 * np.exp(0.999 * data.a * (np.cos(np.pi * data.t) - 1) / np.pi)
    assert data.sizes["run"] == 20 and worst(data.u, (0.001 + odds) / (1 + odds)) < 3e-4


@pytest.mark.slow
def test_odes_are_simulated_without_torch():
    script = "import sys, pdsl; pdsl.Problem.load('learn_lorenz').simulate(2, 1.0); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_regrowth_from_less_than_rounding_is_refused():
    with pytest.raises(pdsl.ConvergenceError, match="u comes closer to 1 than rounding can tell"):
        ode("u' = a*(t - 1)*(u - 1)*(2 - u)", "u(0) = 1.5", a=[80, 120]).simulate(runs=5)
    equations = ["x' = x - 1 - a*(y - 1)", "y' = 2*(x - 1) - 3*(y - 1)"]  # x feeds itself, yet the rest is stable
    data = ode(equations, ["x(0) = 2", "y(0) = 1"], 100, ["x", "y"], a=[2, 3]).simulate(runs=5)
    assert abs(data.x.isel(t=-1) - 1).max() < 1e-9


def test_a_table_that_ends_before_a_long_record_does_is_refused():
    problem = pdsl.Problem(
        domain={"t": [0, 100]},
        fields="u",
        tables={"k": {"points": [0, 90], "values": [1, 2]}},
        unknowns={"a": {"range": [4, 5]}},
        equations="u'' + a*u = k(t)",
        conditions=["u(0) = 0", "u'(0) = 1"],
    )
    with pytest.raises(pdsl.ProblemError, match="spans 0 to 90"):
        problem.simulate(2, dt=1)
