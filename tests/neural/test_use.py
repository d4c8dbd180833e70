"""Options, saving, repeatability, refusals and a user's own torch code."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import pdsl
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.compiler.scales import field_scales
from pdsl.fields.module import Differentiated
from pdsl.solvers import Lagaris, Pinn

ROD = pdsl.Problem(
    domain={"x": [0, 1]},
    fields="u",
    equations="u_xx = -pi^2*sin(pi*x)",
    conditions="u = 0 on boundary",
    exact={"u": "sin(pi*x)"},
)
WALL = pdsl.Problem(
    domain={"x": [0, 1], "t": [0, 1]},
    fields="u",
    equations="u_t = diff(if(x < 0.5, 1, 0.3)*u_x, x)",
    conditions=["u(x, 0) = 0", "u_x(0, t) = -1", "u_x(1, t) = 0"],
)


def small_module(inputs):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "tol"),
    [
        (Pinn(layers=(8,), reference=False), 1e-5),
        (Lagaris(layers=(6, 6), activation="sigmoid"), 1e-5),
        (Pinn(layers=(8,), activation="sin", optimiser="lbfgs", sampling="random", points=40), 1e-2),
        (
            Lagaris(layers=(8,), optimiser="adam", rate=0.02, steps=300, sampling="grid", points=30, weighted=False),
            3e-2,
        ),
        (Pinn(network=small_module, reference=False), 1e-4),
    ],
)
def test_dense_networks_and_other_optimisers(method, tol, true_error):
    assert true_error(ROD, ROD.solve(method, tol=tol)) <= tol


def test_a_recipe_takes_exactly_its_steps_and_keeps_its_attempt():
    with pytest.raises(pdsl.ConvergenceError, match="7 steps are done") as caught:
        ROD.solve(Pinn(layers=(10, 10), activation="sigmoid", optimiser="gd", steps=7))
    assert caught.value.solution.report.details["steps"] == 7
    assert caught.value.solution.report.details["weights"] == 141


@pytest.mark.parametrize(
    "options", [{"layers": 5}, {"layers": (0,)}, {"optimiser": "adma"}, {"steps": 2.5}, {"rate": -1}, {"network": 3}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(pdsl.ProblemError, match=next(iter(options))):
        Pinn(**options)


def test_a_module_is_left_untouched_and_its_shape_checked(tmp_path):
    module = small_module(1)
    before = [parameter.clone() for parameter in module.parameters()]
    solution = ROD.solve(Pinn(network=module), tol=1e-2)
    assert all(map(torch.equal, before, module.parameters()))
    solution.save(tmp_path / "own.nc")
    assert pdsl.load(tmp_path / "own.nc", network=module).error_estimate == solution.error_estimate
    with pytest.raises(pdsl.ProblemError, match=r"shape \(n, 1\)"):
        ROD.solve(Pinn(network=small_module(3)))


def test_a_training_loop_of_ones_own():
    weights = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    field = Differentiated(lambda points: torch.cos((points - 0.5) * torch.arange(6.0)) @ weights)
    batch = Residuals(ROD.statement).sample(50, np.random.default_rng(0))
    optimiser = torch.optim.LBFGS([weights], max_iter=40, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = batch.residual({"u": field}).square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    assert field.function(torch.tensor([[0.5]]).double()).item() == pytest.approx(1, abs=1e-2)


@pytest.mark.parametrize(("problem", "method"), [(WALL, Pinn()), (WALL, Lagaris()), (ROD, Pinn(layers=(6,)))])
@pytest.mark.slow
def test_a_saved_solution_evaluates_exactly_as_before(problem, method, tmp_path):
    solution = problem.solve(method, tol=1e-2)
    solution.save(tmp_path / "saved.nc")
    at = {name: np.linspace(0.03, 1, 11) for name in problem.statement.domain}
    for quantity in ("u", "u_xx"):
        np.testing.assert_allclose(pdsl.load(tmp_path / "saved.nc")[quantity](**at), solution[quantity](**at), 1e-11)


@pytest.mark.parametrize("method", [Pinn(), Pinn(network=small_module)])
@pytest.mark.slow
def test_a_seed_repeats_and_no_global_state_changes(method):
    state, threads, legacy = torch.get_rng_state(), torch.get_num_threads(), np.random.get_state()[1].copy()
    first, again, other = (ROD.solve(method, tol=1e-2, seed=seed)["u"](x=[0.2, 0.7]) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()
    assert torch.equal(state, torch.get_rng_state())
    assert (legacy == np.random.get_state()[1]).all()
    assert (torch.get_default_dtype(), torch.get_num_threads()) == (torch.float32, threads)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (dict(domain={"x": [0, 50]}, equations="u_xx = 0", conditions=["u_x(0) = 0", "u_x(50) = 1"]), "no solution"),
        (dict(domain={"t": [0, 2]}, equations="u' = u^2", conditions="u(0) = 1"), r"t = (1|0\.999|1\.000).*blow up"),
        (dict(domain={"x": [0, 1]}, equations="u_xx = -10*exp(u)", conditions="u = 0 on boundary"), "no solution"),
    ],
)
def test_a_problem_without_an_answer_is_refused(keys, words):
    with pytest.raises(pdsl.PdslError, match=words):
        pdsl.Problem(fields="u", **keys).solve(Pinn(reference=False), tol=1e-3)


def test_a_tol_below_rounding_is_refused_with_the_best_attempt(true_error):
    with pytest.raises(pdsl.ConvergenceError, match="looser tol") as caught:
        ROD.solve(Pinn(reference=False), tol=1e-16)
    assert true_error(ROD, caught.value.solution) < 1e-9


def test_scales_follow_the_units():
    def scale(unit, offset):
        return field_scales(
            pdsl.Problem(
                domain={"x": [0, 0.01]},
                fields="T",
                equations=f"50*T_xx = -1e7*{unit}",
                conditions=[f"T(0) = {offset}", "T_x(0.01) = 0"],
            ).statement
        )["T"]

    assert scale(1, 293.15).offset == pytest.approx(293.15)
    assert 0.3 < scale(1, 293.15).size < 30  # the true deviation is 3
    assert scale(1000, 20).size == pytest.approx(1000 * scale(1, 293.15).size)


@pytest.mark.slow
def test_asking_for_objections_does_not_load_torch():
    script = (
        "import sys, pdsl; from pdsl.solvers import Lagaris, Pinn\n"
        "p = pdsl.Problem(domain={'x': [0, 1]}, fields='u', equations='u_xx = 1', conditions='u = 0 on boundary')\n"
        "print(Pinn().objection(p.statement), Lagaris().objection(p.statement), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["None", "None", "False"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("method", [Pinn(), Lagaris(), Pinn(layers=(8, 8))])
def test_cuda(method):
    on_gpu, on_cpu = (WALL.solve(method, tol=1e-2, device=device)["u"](x=0.3, t=0.5) for device in ("cuda", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.05)
