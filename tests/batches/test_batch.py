"""Batches in torch, against closed forms."""

import numpy as np
import pytest
import torch

from pdsl import ConvergenceError, Problem, ProblemError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
K, X, T = np.linspace(0.1, 1, 7), np.linspace(0, 1, 9), np.linspace(0, 0.5, 6)
SLAB = {"x": [0, 1], "t": [0, 0.5]}


def problem(domain, equations, conditions, **keys):
    parameters = {"k": 1, "twice": "2*k", "L": 1}
    return Problem(domain=domain, fields="u", parameters=parameters, equations=equations, conditions=conditions, **keys)


RING = problem(SLAB, "u_t = k*u_xx/40 - u", "u(x, 0) = twice*cos(2*pi*x)", periodic="x")
CASES = {
    "implicit": (
        problem(SLAB, "u_t = k*u_xx", ["u(x, 0) = exp(x)", "u_x(0, t) = u(0, t)", "u(1, t) = exp(1 + k*t)"]),
        lambda k, x, t: np.exp(x + k * t),
    ),
    "explicit": (RING, lambda k, x, t: 2 * k * np.cos(2 * np.pi * x) * np.exp(-(np.pi**2 * k / 10 + 1) * t)),
    "second order": (
        problem(SLAB, "u_tt = k^2*u_xx", ["u(x, 0) = sin(pi*x)", "u_t(x, 0) = 0", "u = 0 on boundary"]),
        lambda k, x, t: np.sin(np.pi * x) * np.cos(np.pi * k * t),
    ),
    "ode": (problem({"t": [0, 0.5]}, "u' = -twice*u^2", "u(0) = 3"), lambda k, t: 3 / (1 + 6 * k * t)),
    "stiff ode": (
        problem({"t": [0, 0.5]}, "u' = -1e7*(u - sin(k*t)) + k*cos(k*t)", "u(0) = 0"),
        lambda k, t: np.sin(k * t),
    ),
    "backwards": (problem({"t": [0, 0.5]}, "u' = k*u", "u(0.5) = 1"), lambda k, t: np.exp(k * (t - 0.5))),
    "steady": (problem({"x": [0, 1]}, "u_xx = 2*u^3", ["u(0) = 1/k", "u(1) = 1/(1 + k)"]), lambda k, x: 1 / (x + k)),
    "sparse": (
        problem({"x": [0, 1], "y": [0, 1]}, "laplace(u) = 2*k^2*u", "u = exp(k*(x + y)) on boundary"),
        lambda k, x, y: np.exp(k * (x + y)),
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_every_run_is_right(name, device, solved_alone):
    case, truth = CASES[name]
    points = {c: T if c == "t" else X for c in case.statement.domain}
    batch = case.solve_batch({"k": K}, points, tol=1e-6, device=device)
    assert batch["u"].device.type == device
    assert batch["u"].cpu().numpy() == pytest.approx(truth(*np.ix_(K, *points.values())), rel=2e-6, abs=1e-6)
    assert batch.error_estimates.max() <= 1e-6 and len(solved_alone) <= 2


@pytest.mark.slow
def test_without_a_compiler_the_results_are_the_same(monkeypatch):
    def no_compiler(function, **options):
        traced.append(function)
        raise RuntimeError("no C++ compiler")

    traced, plain = [], RING.solve_batch({"k": K}, {"x": X, "t": T}, compiled=False)
    monkeypatch.setattr(torch, "compile", no_compiler)
    assert torch.equal(RING.solve_batch({"k": K}, {"x": X, "t": T}, compiled=True)["u"], plain["u"])
    assert traced


@pytest.mark.slow
def test_a_compiled_step_gives_the_same_results():
    from pdsl.compiler.grid.plan import make_plan
    from pdsl.compiler.grid.rates import Rates
    from pdsl.compiler.grid.system import GridEquations
    from pdsl.compiler.point import Point
    from pdsl.numerics.fusion import fused
    from pdsl.solvers.collocation.meshing import first_mesh

    plan, time = make_plan(RING.statement), torch.zeros(1, dtype=torch.float64)
    system = GridEquations(plan, first_mesh(plan, 1, 1e-4, 64, 4))
    rates, (state,) = Rates(system), system.initial(time)

    def rate(u):
        return rates(Point([u], time))[0]

    assert fused(rate, state)(state + 1).numpy() == pytest.approx(rate(state + 1).numpy(), abs=1e-12)


def test_a_run_that_fails_is_not_returned_as_checked():
    peaked = problem({"t": [0, 0.5]}, "u' = 20*k*(1 - k)*u^2", "u(0) = 1")  # only the middle run blows up
    with pytest.raises(ConvergenceError, match="number 1") as caught:
        peaked.solve_batch({"k": [0.01, 0.5, 0.99]}, {"t": T})
    assert (caught.value.solution.error_estimates <= 1e-4).tolist() == [True, False, True]
    with pytest.raises(ConvergenceError, match=r"the run with k = 0\.5") as caught:  # and here a pilot does
        peaked.solve_batch({"k": [0.01, 0.5]}, {"t": T})
    assert (caught.value.solution.error_estimates <= 1e-4).tolist() == [True, False]


@pytest.mark.parametrize(
    ("parameters", "points", "words"),
    [
        ({"kk": K}, {"t": T}, "not a parameter"),
        ({"k": [1, np.nan]}, {"t": T}, "finite number"),
        ({"k": K}, {"x": X}, "along each of t"),
        ({"k": K}, {"t": [0.3, 0.1]}, "must increase"),
        ({"L": [0.2, 0.4]}, {"t": T}, "between 0 and 0.4"),
        ({"L": [1, -1]}, {"t": T}, "in the run with L = -1"),
    ],
)
def test_faulty_requests(parameters, points, words):
    with pytest.raises(ProblemError, match=words):
        problem({"t": [0, "L"]}, "u' = k", "u(0) = 0").solve_batch(parameters, points)


ROOT_PI, RUNS = np.sqrt(np.pi), np.array([0.02, 0.13, 0.31, 0.47, 0.98])
HARD = {
    "a peak that only the middle runs reach": (
        problem({"t": [0, 2]}, "(1 + 100*exp(-((u - 1)/1e-3)^2))*u' = 2.8*k*(1 - k)", "u(0) = 0"),
        {"t": [1, 2]},
        lambda k: 5.6 * k * (1 - k) - 0.1 * ROOT_PI * (5.6 * k * (1 - k) > 1),
    ),
    "a pulse that moves in time": (
        problem({"t": [0, 1]}, "u' = 1 + 1e5*exp(-((t - k)/1e-5)^2)", "u(0) = 0"),
        {"t": [0, 1]},
        lambda k: 1 + ROOT_PI + 0 * k,
    ),
    "a source that moves in space": (
        problem({"x": [0, 1]}, "u'' = -1e4*exp(-((x - k)/1e-4)^2) - 1", ["u(0) = 0", "u'(1) = 0"]),
        {"x": [0, 1]},
        lambda k: 0.5 + ROOT_PI * k,
    ),
    "a peak in a steady term": (
        Problem(
            domain={"x": [0, 1]},
            fields=["u", "v"],
            parameters={"k": 1},
            equations=["u'' = -1 - 1e4*exp(-((v - 1)/1e-4)^2)", "v'' = 0"],
            conditions=["u(0) = 0", "u'(1) = 0", "v(0) = 0", "v(1) = 8*k*(1 - k)"],
        ),
        {"x": [0, 1]},
        lambda k: 0.5 + ROOT_PI / (8 * k * (1 - k)) ** 2 * (8 * k * (1 - k) > 1),
    ),
    "a peak in a condition": (
        Problem(
            domain={"x": [0, 1], "t": [0, 1]},
            fields={"u": ["x", "t"], "v": ["t"]},
            parameters={"k": 1},
            equations=["u_t = 100*u_xx", "v' = 8*k*(1 - k)"],
            conditions=[
                "u(x, 0) = x^2/200",
                "v(0) = 0",
                "u_x(0, t) = 0",
                "100*u_x(1, t) = 1 + 1e4*exp(-((v - 1)/1e-4)^2)",
            ],
        ),
        {"x": [0], "t": [0, 1]},
        lambda k: 1 + ROOT_PI / (8 * k * (1 - k)) * (8 * k * (1 - k) > 1),
    ),
    "a thermostat": (
        problem({"t": [0, 3]}, "u' = if(u < 1, 1 + k, 0) - 0.3*u", "u(0) = 0"),
        {"t": [0, 3]},
        lambda k: 1 + 0 * k,
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_runs_that_need_steps_or_cells_of_their_own(name):
    case, points, truth = HARD[name]
    assert case.solve_batch({"k": RUNS}, points)["u"].flatten(1)[:, -1].numpy() == pytest.approx(truth(RUNS), abs=1e-4)


def test_a_peak_in_an_integrand_that_only_the_middle_run_reaches():
    keys = {"domain": {"x": [0, 1]}, "fields": ["a", "u"], "parameters": {"k": 0.5}}
    equations = ["a = x/10 + k", "u = x + integral(1e3*exp(-((a - 0.543)/1e-4)^2), x, 0, 1)"]
    batch = Problem(**keys, equations=equations).solve_batch({"k": [0.0, 0.5, 1.0]}, {"x": [0.0, 1.0]})
    assert batch["u"][:, 0].tolist() == pytest.approx([0, np.pi**0.5, 0], abs=1e-4)
