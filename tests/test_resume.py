"""A solve that is stopped goes on from its saved work, for every method."""

import errno
import os

import numpy as np
import pytest
import torch

import pdsl
from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.results import checkpoint
from pdsl.solvers import Ednn, FiniteDifferences, Pinn

HEAT = Problem(
    domain={"x": [0, 1], "t": [0, 0.2]},
    fields="u",
    parameters={"k": 1},
    equations="u_t = k*u_xx",
    conditions=["u(x, 0) = sin(pi*x)", "u = 0 on boundary"],
    exact={"u": "exp(-k*pi^2*t)*sin(pi*x)"},
)
ROD = Problem(domain={"x": [0, 1]}, fields="u", equations="u_xx = u^2 - 9*x", conditions="u = 0 on boundary")
SWITCHED = Problem(
    domain={"x": [0, 1], "t": [0, 0.2]},
    fields="u",
    equations="u_t = u_xx + if(t < 0.05, 9, -9)*sin(pi*x)",
    conditions=["u(x, 0) = sin(pi*x)", "u = 0 on boundary"],
)
PHASES = Problem(
    domain={"x": [0, "2*pi"], "t": [0, 2]},
    periodic="x",
    fields="u",
    equations="u_t = 0.1*u_xx + u - u^3",
    conditions="u(x, 0) = 0.5*sin(x)",
)
PENDULUM = Problem(domain={"t": [0, 25]}, fields="u", equations="u'' = -sin(u)", conditions=["u(0) = 2", "u'(0) = 0"])


def module(inputs):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


class Steps:
    """Counts a method's steps, and presses Ctrl-C at one of them."""

    def __init__(self, method, stop=None):
        self.name, self.stop, self.count = getattr(method, "name", method), stop, 0

    def __call__(self, progress):
        self.count += progress.method == self.name
        if self.count == self.stop:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("problem", "method", "tol"),
    [
        (Problem.load("burgers"), "fd", 1e-5),
        (Problem.load("nafems_t4"), "fd", 1e-4),
        (SWITCHED, "fd", 1e-6),
        (PENDULUM, "fd", 1e-6),
        (PHASES, FiniteDifferences(stepper="rk4"), 1e-7),
        (Problem.load("heat_flux"), "pinn", 1e-7),
        (PENDULUM, "pinn", 1e-4),
        (HEAT, Pinn(reference=False), 1e-8),
        (HEAT, "lagaris", 1e-7),
        (ROD, Pinn(layers=(8,)), 3e-6),
        (ROD, Pinn(network=module), 1e-4),
        (SWITCHED, "ednn", 1e-4),
        (PHASES, "ednn-sav", 1e-4),
        (PHASES, Ednn(reference=False), 1e-4),
        (PHASES, Ednn(stepper="euler", step=0.02, layers=(8,), points=32), 1e-2),
    ],
)
@pytest.mark.slow
def test_an_interrupted_solve_goes_on_from_its_file(problem, method, tol, tmp_path):
    whole, file = Steps(method), tmp_path / "work.nc"
    expected = problem.solve(method, tol, progress=whole)
    with pytest.raises(KeyboardInterrupt):
        problem.solve(method, tol, progress=Steps(method, int(0.8 * whole.count)), checkpoint=file)
    rest = Steps(method)
    solution = problem.solve(method, tol, progress=rest, resume=file)
    assert solution.checked
    assert 0 < rest.count < 0.8 * whole.count
    ours, theirs = (each.to_xarray(**expected.to_xarray().coords).to_dataarray() for each in (solution, expected))
    assert float((ours - theirs).std()) < 3 * tol * float(theirs.std())


@pytest.mark.parametrize("method", ["fd", "pinn", "ednn"])
def test_a_finished_solution_is_tightened_or_returned_as_it_is(method, tmp_path):
    HEAT.solve(method, 1e-3).save(tmp_path / "rough.nc")
    rough, steps = pdsl.load(tmp_path / "rough.nc"), Steps(method)
    same = HEAT.solve(tol=1e-2, resume=rough, progress=steps)
    assert (steps.count, same.report.tol, same.error_estimate) == (0, 1e-2, rough.error_estimate)
    fine = HEAT.solve(tol=rough.error_estimate / 10, resume=rough)
    assert fine.report.method == method
    assert fine.true_error < rough.error_estimate / 10
    assert fine.report.history[: len(rough.report.history)] == rough.report.history


def test_the_best_attempt_of_a_failure_resumes_with_a_larger_budget():
    with pytest.raises(ConvergenceError) as caught:
        ROD.solve(Pinn(layers=(8,), steps=10), 1e-9)
    with pytest.raises(ConvergenceError) as later:
        ROD.solve(Pinn(layers=(8,), steps=30), 1e-9, resume=caught.value.solution, progress=(steps := Steps("pinn")))
    assert steps.count == 20
    assert later.value.solution.error_estimate < caught.value.solution.error_estimate


def test_work_is_kept_on_the_way_and_gives_way_to_the_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0.0)
    file, killed = tmp_path / "work.nc", tmp_path / "killed.nc"

    def copy(_):
        if file.exists() and not killed.exists():
            killed.write_bytes(file.read_bytes())

    solution = HEAT.solve(checkpoint=file, progress=copy)
    assert pdsl.load(file).error_estimate == solution.error_estimate
    with pytest.raises(ProblemError, match="no answer yet"):
        pdsl.load(killed)
    assert HEAT.solve(resume=killed).true_error < 1e-4


def test_a_full_disk_costs_the_checkpoint_but_not_the_solve(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "INTERVAL", 0.0)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning, match="No space left"):
        assert HEAT.solve(checkpoint=tmp_path / "work.nc").checked


@pytest.mark.parametrize(
    ("problem", "options", "words"),
    [
        (HEAT.replace(k=2), {}, "differ in parameters"),
        (HEAT, {"method": "pinn"}, "fd's, not pinn's"),
        (HEAT, {"method": FiniteDifferences(order=4)}, "order=None, not 4"),
        (HEAT, {"resume": 3}, "not a int"),
        (HEAT, {"checkpoint": "nowhere/work.nc"}, "no folder"),
        (Problem.load("lynx_hare"), {}, "no estimate"),
    ],
)
def test_what_does_not_belong_together_is_refused(problem, options, words):
    with pytest.raises(ProblemError, match=words):
        problem.solve(**{"resume": HEAT.solve()} | options)


def decay(guess):
    times = np.linspace(0, 2, 12)
    data = {"t": times, "u": np.exp(-1.5 * times) + 1e-3 * np.cos(17 * times)}
    keys = {"domain": {"t": [0, 2]}, "fields": "u", "equations": "u' = -k*u", "conditions": "u(0) = 1"}
    return Problem(**keys, unknowns={"k": {"guess": guess}}, data=data, noise=1e-3)


def test_a_fit_starts_from_the_saved_estimates(tmp_path):
    first = decay(1).solve()
    first.save(tmp_path / "fit.nc")
    again = decay(40).solve(resume=tmp_path / "fit.nc")
    assert again.fit.details["starts"][0]["k"] == pytest.approx(first.parameters["k"].value)


def test_an_interrupted_fit_starts_from_its_best_constants(tmp_path):
    def stop(progress):
        if progress.estimates:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        decay(4).solve(progress=stop, checkpoint=tmp_path / "work.nc")
    assert decay(4).solve(resume=tmp_path / "work.nc").fit.details["starts"][0]["k"] == pytest.approx(1.5, rel=0.01)


def test_a_solution_that_blows_up_leaves_nothing_to_resume(tmp_path):
    with pytest.raises(ConvergenceError, match="blows up"):
        Problem(domain={"t": [0, 2]}, fields="u", equations="u' = u^2", conditions="u(0) = 1").solve(
            checkpoint=tmp_path / "work.nc"
        )
    assert not (tmp_path / "work.nc").exists()
