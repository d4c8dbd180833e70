"""Every run of a batch or a simulation is what a solve of its own would give, or the call refuses."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq, curve_fit
from scipy.special import ellipk, lambertw

from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.compiler.grid import plan
from pdsl.language.symbols import If, symbol
from pdsl.solvers.batches import ode_runs
from pdsl.solvers.inverse.observation import ObservationOperator

LINE = {"x": [0, 1]}


def batch(k, points, **keys):
    return Problem(**{"fields": "u", "parameters": {"k": k[0]}} | keys).solve_batch({"k": k}, points)["u"].numpy()


def simulated(ends, runs=5, settings=None, **keys):
    problem = Problem(**{"fields": "u", "unknowns": {"k": {"range": ends}}} | keys)
    return problem.simulate(runs=runs, keep_settled=True, **settings or {})


def without_the_source(relation):
    return replace(relation, residual=relation.residual.xreplace({symbol("source"): 0}))


@pytest.fixture
def dropped_term(monkeypatch):
    """The grid lowering of every method and route loses the term with the parameter `source`."""
    original = plan._plan
    monkeypatch.setattr(
        plan,
        "_plan",
        lambda given: replace(
            original(replace(given, equations=tuple(map(without_the_source, given.equations)))), statement=given
        ),
    )


@pytest.fixture
def dropped_joint(monkeypatch):
    """The slope is matched between cells where the flux should be."""
    original = plan.continuous_quantities

    def matched(*arguments):
        return [part.xreplace(dict.fromkeys(part.atoms(If), 1)) for part in original(*arguments)]

    monkeypatch.setattr(plan, "continuous_quantities", matched)


TANK = {"domain": {"t": [0, 1]}, "equations": "u' = source - k*u", "conditions": "u(0) = 1"}
ROD = {"domain": LINE, "equations": "u'' = k*u - source", "conditions": ["u(0) = 1", "u(1) = 0"]}
WALL = {"domain": LINE, "equations": "diff(if(x < 0.4, k, 10)*u', x) = 0", "conditions": ["u(0) = 1", "u(1) = 0"]}
BROKEN = [("dropped_term", TANK), ("dropped_term", ROD), ("dropped_joint", WALL)]


@pytest.mark.parametrize("call", ["batch", "simulate", "fit"])
@pytest.mark.parametrize(("fault", "keys"), BROKEN, ids=["tank", "rod", "wall"])
def test_a_broken_lowering_is_refused(request, fault, keys, call):
    request.getfixturevalue(fault)
    (along,), places = keys["domain"], np.linspace(0.1, 0.9, 9)
    known = {"source": 1} if "source" in keys["equations"] else {}
    with pytest.raises(ConvergenceError, match="fails its audit"):
        if call == "batch":
            batch([1, 1.5, 2], {along: places}, parameters={**known, "k": 1}, **keys)
        elif call == "simulate":
            simulated([1, 2], parameters=known, **keys)
        else:
            data = {along: places, "u": np.exp(-2 * places) + 0.01 * (-1) ** np.arange(9)}
            keys = keys | {"equations": keys["equations"].replace("= 0", "= 20*k*u")}
            Problem(fields="u", parameters=known, unknowns={"k": {"range": [0.1, 9]}}, data=data, **keys).solve()


def test_explicit_steps_that_alone_lose_a_term_are_replaced(monkeypatch):
    original = ode_runs.first_order
    monkeypatch.setattr(ode_runs, "first_order", lambda own: {jet: rate - 1 for jet, rate in original(own).items()})
    data = simulated([1, 2], parameters={"source": 1}, **TANK)
    assert abs(data.u - 1 / data.k - (1 - 1 / data.k) * np.exp(-data.k * data.t)).max() < 1e-5


def test_errors_that_explicit_steps_amplify_are_brought_within_tol():
    keys = {"domain": {"t": [0, 12]}, "equations": "u' = u - sin(k*t) + k*cos(k*t)", "conditions": "u(0) = 0"}
    data = simulated([1, 2], **keys)
    assert ((data.u - np.sin(data.k * data.t)) ** 2).mean("t").max() ** 0.5 < 1e-4


def substrate(rate, t, half):
    """Of u' = -rate*u/(half + u) from 1, by Lambert's function where that does not overflow."""
    exponent = (1 - rate * t) / half - np.log(half)
    tail = half * lambertw(np.exp(np.minimum(exponent, 600))).real
    return np.where(exponent > 600, 1 - rate * t - half * np.log(np.maximum(1 - rate * t, half)), tail)


@pytest.mark.parametrize("half", [1e-3, 1e-13])
@pytest.mark.slow
def test_no_run_passes_the_pole_of_an_uptake(half):
    keys = {"domain": {"t": [0, 1]}, "equations": f"u' = -8*k*(1 - k)*u/({half} + u)", "conditions": "u(0) = 1"}
    k, t = np.array([0.01, 0.3, 0.5, 0.99]), np.linspace(0, 1, 6)
    assert batch(k, {"t": t}, **keys) == pytest.approx(substrate((8 * k * (1 - k))[:, None], t, half), abs=1e-4)
    data = simulated([0.01, 0.99], 3, {"dt": 0.2}, **keys)
    rates = (8 * data.k * (1 - data.k)).values[:, None]
    assert data.sizes["run"] == 3 and data.u.values == pytest.approx(substrate(rates, t, half), abs=1e-4)


def test_no_steady_run_lies_behind_a_pole():
    keys = {"domain": LINE, "equations": "u'' = 32*k*(1 - k)*u/(1e-4 + u)", "conditions": ["u'(0) = 0", "u(1) = 1"]}
    centres = batch([0.01, 0.5, 0.99], {"x": [0, 1]}, **keys)[:, 0]
    assert centres == pytest.approx([0.8416, 0, 0.8416], abs=2e-4)


def test_a_table_that_only_the_middle_runs_leave_is_refused(tmp_path):
    (tmp_path / "loss.csv").write_text("u,loss\n0,0\n1,0.1\n")
    keys = {"domain": {"t": [0, 1]}, "equations": "u' = 8*k*(1 - k) - loss(u)", "conditions": "u(0) = 0"}
    keys["tables"] = {"loss": str(tmp_path / "loss.csv")}
    with pytest.raises(ProblemError, match=r"the run with k = 0\.5, the table 'loss' spans 0 to 1"):
        batch([0.01, 0.5, 0.99], {"t": [0, 1]}, **keys)
    with pytest.raises(ProblemError, match="the table 'loss' spans 0 to 1"):
        simulated([0.01, 0.99], 30, **keys)


def test_a_reactor_stays_cold_while_it_can():
    """The nearest extreme run has ignited, and a hot state exists well below the point of ignition."""
    keys = {"domain": LINE, "equations": "u'' = u - k*exp(u/(1 + u/5))", "conditions": ["u'(0) = 0", "u'(1) = 0"]}
    k = np.array([0.1, 0.2, 0.44, 0.46, 0.6])
    ends = [(0, 1.9) if value < 0.479 else (5, 100) for value in k]
    truth = [brentq(lambda u, own=own: u - own * np.exp(u / (1 + u / 5)), *pair) for own, pair in zip(k, ends)]
    assert batch(k, {"x": [0, 1]}, **keys)[:, 0] == pytest.approx(truth, rel=1e-4)


def test_a_column_buckles_in_the_runs_that_overload_it():
    keys = {"domain": LINE, "conditions": ["u(0) = 0", "u'(1) = 0"]}
    tips = batch([0.05, 0.5, 0.95], {"x": [0, 1]}, equations="u'' + 16*k*(1 - k)*sin(u) + 1e-4*cos(u) = 0", **keys)
    assert tips[1, 1] == pytest.approx(brentq(lambda a: ellipk(np.sin(a / 2) ** 2) - 2, 1, 3), abs=1e-3)


@pytest.mark.slow
def test_an_initial_spot_that_each_run_has_elsewhere():
    conditions = ["u(x, 0) = x + 1e3*exp(-((x - k)/1e-3)^2)", "dn(u) = 0 on boundary"]
    keys = {"domain": {**LINE, "t": [0, 2]}, "equations": "u_t = u_xx", "conditions": conditions}
    ends = batch([0.1, 0.43, 0.9], {"x": [0.5], "t": [2]}, **keys)
    assert ends.ravel() == pytest.approx([0.5 + np.pi**0.5] * 3, abs=1e-3)


def test_a_removable_singularity_holds_no_run_up():
    keys = {"domain": {"t": [0, 2]}, "fields": ["v", "u"], "conditions": ["v(0) = -1", "u(0) = 0"]}
    equations, activities = ["v' = k", "u' = v/(1 - exp(-v)) + v/(1 - exp(v))"], []
    settings = {"progress": lambda progress: activities.append(progress.activity)}
    data = simulated([1, 2], 40, settings, equations=equations, **keys)
    assert abs(data.u - data.k * data.t**2 / 2 + data.t).max() < 1e-5
    assert sum("by itself" in activity for activity in activities) == 2  # the extreme runs, for the audit


# u - t starts at 1e-9. In the middle runs it grows as it oscillates, and in the extreme ones it dies out.
FLUTTER = {
    "domain": {"t": [0, 1]},
    "equations": "u'' = (170*k*(1 - k) - 10)*(u' - 1) - 1e6*(u - t)",
    "conditions": ["u(0) = 1e-9", "u'(0) = 1"],
}


def flutter(k, t):
    rate = (170 * k * (1 - k) - 10) / 2
    speed = np.sqrt(1e6 - rate**2)
    return t + 1e-9 * np.exp(rate * t) * (np.cos(speed * t) - rate / speed * np.sin(speed * t))


@pytest.mark.slow
def test_a_ripple_that_grows_only_in_the_middle_runs():
    k, t = np.array([0.02, 0.1, 0.5, 0.98]), np.linspace(0, 1, 5)
    assert batch(k, {"t": t}, **FLUTTER) == pytest.approx(flutter(k[:, None], t), abs=3e-5)
    data = simulated([0, 1], 30, **FLUTTER)
    assert ((data.u - flutter(data.k, data.t)) ** 2).mean("t").max() ** 0.5 < 3e-5


def test_a_seed_that_grows_and_levels_off_has_not_diverged():
    data = simulated([40, 50], domain={"t": [0, 1]}, equations="u' = k*u*(1 - u)", conditions="u(0) = 1e-15")
    assert data.sizes["run"] == 5 and abs(data.u - 1 / (1 + 1e15 * np.exp(-data.k * data.t))).max() < 1e-4


def test_the_impulses_of_a_table_reach_every_run(tmp_path):
    (tmp_path / "ground.csv").write_text("t,ground\n0,0\n1,0\n3,2\n")
    keys = {"domain": {"t": [0, 3]}, "tables": {"ground": str(tmp_path / "ground.csv")}}
    keys |= {"equations": "u'' + k^2*u = -diff(ground(t), t, 2)", "conditions": ["u(0) = 0", "u'(0) = 0"]}
    k = np.array([1, 1.3, 2])
    assert batch(k, {"t": [0, 3]}, **keys)[:, 1] == pytest.approx(-np.sin(2 * k) / k, abs=3e-5)
    data = simulated([1, 2], **keys)
    assert abs(data.u + np.sin(data.k * (data.t - 1).clip(0)) / data.k).max() < 3e-5


def test_a_fit_says_that_each_experiment_was_audited_and_refuses_a_model_that_disagrees(monkeypatch):
    t, source = np.tile(np.linspace(0.1, 1, 10), 2), np.repeat([0.0, 1.0], 10)
    readings = source / 2 + (1 - source / 2) * np.exp(-2 * t) + 0.002 * np.random.default_rng(0).standard_normal(20)
    keys = {"parameters": {"source": 1}, "unknowns": {"k": {"range": [0.1, 9]}}, **TANK}
    problem = Problem(fields="u", data={"t": t, "source": source, "u": readings}, **keys)
    assert "each of the 2 experiments; the fitted values agree" in repr(problem.solve())
    original = ObservationOperator.__call__
    monkeypatch.setattr(ObservationOperator, "__call__", lambda *arguments: 1.01 * original(*arguments))
    with pytest.raises(ConvergenceError, match="forward error is not small"):
        problem.solve()


@pytest.mark.slow
def test_a_fit_across_a_dead_zone():
    def profile(x, k):
        return (1 - (1 - x) * np.sqrt(k / 12)).clip(0) ** 4

    x = np.linspace(0, 1, 20)[1:]
    readings = profile(x, 19.4) + 0.003 * np.random.default_rng(0).standard_normal(len(x))
    keys = {"domain": LINE, "equations": "u'' = k*sqrt(u)", "conditions": ["u'(0) = 0", "u(1) = 1"]}
    found = Problem(fields="u", unknowns={"k": {"range": [13, 30]}}, data={"x": x, "u": readings}, **keys).solve()
    (best,), ((variance,),) = curve_fit(profile, x, readings, [20])
    assert found.parameters["k"].value == pytest.approx(best, abs=0.2 * variance**0.5)
