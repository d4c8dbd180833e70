"""The method as users meet it: its choice by `auto`, its readings, its files, its back ends, fits and batches."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from pytest import approx

import pdsl
from pdsl import Problem, ProblemError
from pdsl.cli.check import description
from pdsl.numerics import native
from pdsl.solvers import FiniteVolumes
from pdsl.solvers.base import Task
from pdsl.solvers.finite_volumes import sweeps

SHOCK = {
    "domain": {"x": [0, 1], "t": [0, 1]},
    "fields": "u",
    "equations": "u_t + a*u*u_x = 0",
    "conditions": ["u(x, 0) = if(x < 0.2, 1, 0)", "u(0, t) = 1"],
}


@pytest.fixture(scope="module")
def shock():
    return Problem(**SHOCK, parameters={"a": 1}).solve()


def test_auto_takes_it_for_a_jump_with_its_own_tol_and_norm(shock):
    assert (shock.report.method, shock.report.tol) == ("fv", 1e-3)
    assert "mean absolute" in repr(shock)


def test_auto_keeps_fd_for_a_wave_that_does_not_break():
    keys = SHOCK | {"conditions": "u(x, 0) = sin(2*pi*x)", "periodic": "x"}
    solution = Problem(**keys, parameters={"a": 0.1}).solve()
    assert (solution.report.method, solution.report.tol) == ("fd", 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("equation", "conditions", "end"),
    [
        ("u_t = diff(exp(6*(u - 1))*u_x, x)", ["u(x, 0) = 0", "u(0, t) = 1 - exp(-50*t)", "u_x(1, t) = 0"], 0.5),
        ("u_t + u_x = 0", ["u(x, 0) = tanh((0.2 - x)/0.0005)", "u(0, t) = 1"], 0.03),
    ],
)
def test_auto_keeps_fd_for_a_front_that_is_steep_but_smooth(equation, conditions, end):
    problem = Problem(domain={"x": [0, 1], "t": [0, end]}, fields="u", equations=equation, conditions=conditions)
    assert problem.solve().report.method == "fd"


@pytest.mark.slow
def test_auto_turns_to_it_when_a_wave_breaks():
    keys = SHOCK | {"conditions": "u(x, 0) = sin(2*pi*x)", "periodic": "x"}
    solution = Problem(**keys, parameters={"a": 0.5}).solve()
    assert solution.report.method == "fv"
    assert solution["u"](x=0.05, t=1) == approx(0.0757, abs=3e-4)  # u = sin(2*pi*(x - u*t/2))


def test_a_reading_beside_a_jump_covers_the_truth(shock):
    x = 0.7 + np.linspace(-0.02, 0.02, 400)
    errors = shock["u"].error(x=x, t=1)
    assert (np.abs(shock["u"](x=x, t=1) - (x < 0.7)) <= errors + 1e-12).all()
    assert errors[[0, -1]].max() < 2e-4


def test_crossing_gives_the_place_of_a_front(shock):
    for front, truth in ((shock["u"].crossing(0.5, t=0.63), 0.515), (shock["u"].crossing(0.5, x=0.5), 0.6)):
        assert abs(front.value - truth) < front.error < 1e-2


def test_a_peak_behind_a_jump_has_a_small_error(shock):
    peak = shock["x*u"].max(t=1)
    assert abs(peak.value - 0.7) < peak.error < 2e-2


def test_it_is_saved_and_resumed(shock, tmp_path):
    shock.save(tmp_path / "shock.nc")
    loaded = pdsl.load(tmp_path / "shock.nc")
    assert loaded["u"].read(x=0.7, t=1) == shock["u"].read(x=0.7, t=1)
    finer = Problem(**SHOCK, parameters={"a": 1}).solve(tol=shock.error_estimate * 0.9, resume=tmp_path / "shock.nc")
    assert len(finer.report.history) == len(shock.report.history) + 1


def test_check_remarks_on_an_inferred_flux():
    assert "antiderivative" in description(Problem(**SHOCK, parameters={"a": 1}).statement)


@pytest.mark.parametrize("depth", ["if(x < 0.5, 2, 1)", pytest.param("1 + sin(2*pi*x)/2", marks=pytest.mark.slow)])
def test_a_shock_of_a_system_needs_conservation_form(depth):
    problem = Problem(
        domain=SHOCK["domain"],
        periodic="x",
        fields=["h", "u"],
        equations=["h_t + diff(h*u, x) = 0", "u_t + u*u_x + h_x = 0"],
        conditions=[f"h(x, 0) = {depth}", "u(x, 0) = h"],
    )
    with pytest.raises(pdsl.PdslError, match="conservation form"):
        problem.solve()


@pytest.mark.parametrize(
    ("equation", "words"),
    [
        ("u_t + u_x^2 = 0", "not linear"),
        ("u_t + u_x = integral(u)", "integral"),
        ("u_t + (u + x)^2*u_x = 0", "conservation"),
    ],
)
def test_what_it_cannot_take_is_refused(equation, words):
    with pytest.raises(ProblemError, match=words):
        Problem(**SHOCK | {"equations": equation}).solve("fv")


def last_state(name, compiled=False, device="cpu"):
    statement = Problem.load(name).statement
    result = FiniteVolumes(cells=10, compiled=compiled).discretise(statement, 1e-2).march(Task(1e-2, device=device))
    axes = [np.linspace(*ends, 50) for ends in statement.domain.values()]
    return result.details["loops"], [field.on_grid(axes) for field in result.fields.values()]


def on_a_pretend_device(name):
    from tests import pretend_device

    return last_state(name, device=pretend_device.install())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dam_break", "freezing_water"])
def test_all_back_ends_agree(name):
    expected = last_state(name)[1]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:  # torch cannot forget that device
        on_device = pool.submit(on_a_pretend_device, name).result()
    assert on_device[0] == "torch"
    for _, values in (on_device, last_state(name, compiled=True)):
        np.testing.assert_allclose(values, expected, rtol=1e-10, atol=1e-10)


def test_without_a_compiler_numpy_runs_the_loops(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(native, "_libraries", {})
    assert last_state("water_flood", compiled=True)[0] == "numpy"


@pytest.mark.slow
@pytest.mark.parametrize("periodic", [[], ["x"], ["y"]])
def test_strips_change_nothing(periodic, monkeypatch):
    statement = Problem(
        domain={"x": [0, 1], "y": [0, 1], "t": [0, 0.5]},
        periodic=periodic,
        fields=["h", "m", "n"],
        equations=[
            "h_t + m_x + n_y = 0",
            "m_t + diff(m^2/h + h^2/2, x) + diff(m*n/h, y) = -h*diff(0.1*sin(2*pi*x), x)",
            "n_t + diff(m*n/h, x) + diff(n^2/h + h^2/2, y) = -n",
        ],
        conditions=[
            "h(x, y, 0) = if(x + 2*y < 1, 2, 1)",
            "m(x, y, 0) = 0",
            "n(x, y, 0) = 0",
            "dot([m, n], normal) = 0 on boundary",
        ],
    ).statement
    axes = [np.linspace(*ends, 50) for ends in statement.domain.values()]

    def marched():
        result = FiniteVolumes(cells=44, compiled=True).discretise(statement, 1e-2).march(Task(1e-2))
        return [field.on_grid(axes) for field in result.fields.values()]

    expected = marched()
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(sweeps, "_STRIP", 1)
    np.testing.assert_array_equal(marched(), expected)


@pytest.mark.slow
def test_threads_change_nothing(monkeypatch):
    expected = last_state("dam_break", compiled=True)[1]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(native, "_PLACES_A_THREAD", 5)
    np.testing.assert_array_equal(last_state("dam_break", compiled=True)[1], expected)


@pytest.mark.slow
def test_a_fit_finds_the_speed_of_a_wave():
    x, t = np.random.default_rng(0).uniform(0.05, 1, (2, 60))
    readings = np.clip((x - 0.2) / (0.7 * t), 0, 1) + 0.02 * np.random.default_rng(1).normal(size=60)
    keys = SHOCK | {"conditions": ["u(x, 0) = if(x < 0.2, 0, 1)", "u(0, t) = 0"]}
    problem = Problem(**keys, unknowns={"a": {"guess": 0.5, "range": [0.2, 2]}}, data={"x": x, "t": t, "u": readings})
    solution = problem.solve(tol=5e-3)
    assert solution.report.method == "fv"
    assert abs(solution.parameters["a"].value - 0.7) < 3 * solution.parameters["a"].stderr < 0.06


@pytest.mark.slow
def test_batches_and_simulations_place_each_shock():
    batch = Problem(**SHOCK, parameters={"a": 1}).solve_batch({"a": [0.5, 1]}, {"x": [0.3, 0.6], "t": [1]}, tol=1e-2)
    assert batch["u"].numpy().ravel() == approx([1, 0, 1, 1], abs=1e-3)
    runs = Problem(**SHOCK, unknowns={"a": {"range": [0.3, 1]}}).simulate(2, 0.5, grid=40, tol=1e-2)
    assert runs["u"].isel(t=-1).mean("x").values == approx(0.2 + runs["a"].values / 2, abs=0.03)


@pytest.mark.slow
def test_auto_takes_runoff_from_a_dry_slope():
    keys = {"domain": {"x": [0, 1], "t": [0, 2]}, "fields": "h", "conditions": ["h(x, 0) = 0", "h(0, t) = 0"]}
    solution = Problem(**keys, equations="h_t + diff(h^(5/3), x) = 1").solve()
    assert solution.report.method == "fv"
    assert solution["h"](x=0.5, t=[0.3, 2]) == approx([0.3, 0.5**0.6], abs=3e-3)
