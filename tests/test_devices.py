"""The device paths, on a pretend device that keeps CUDA's rules, and on CUDA where there is a GPU.

The pretend device cannot be taken out of torch again, so the tests that need it run in a process of their own.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch

import pdsl
from pdsl.numerics.cuda_graphs import graphed
from pdsl.numerics.devices import own_device, torch_settings
from pdsl.solvers import Ednn, Pinn
from pdsl.solvers.base import Task
from pdsl.solvers.computing import computing_on
from pdsl.solvers.neural.formulation import with_penalties
from pdsl.solvers.neural.lattice import LatticeMarch
from tests import pretend_device
from tests.finite_volumes.test_fv_method import last_state


def graphs_follow_their_inputs(device):
    place = torch.device(device)
    calls = []

    def quiet(x):
        calls.append(1)
        return [(x.sin() * x).cumsum(0)]

    def waiting(x):
        return [x * float(x.sum())]

    replayed, left = graphed(quiet, place), graphed(waiting, place)
    for shift in range(5):
        x = torch.arange(4.0) + shift
        assert torch.allclose(replayed(x.to(place))[0].cpu(), (x.sin() * x).cumsum(0), atol=1e-5)
        assert torch.allclose(left(x.to(place))[0].cpu(), x * x.sum())
    assert len(calls) == 2  # to warm up, and to capture


ROD = {"domain": {"x": [0, 1], "t": [0, 0.2]}, "fields": "u", "equations": "u_t = u_xx - u^3"}
ROD["conditions"] = ["u(x, 0) = sin(pi*x)", "u = 0 on boundary"]


def networks_agree_with_the_cpu_and_repeat(device):
    problem = pdsl.Problem(**ROD)
    expected = problem.solve("fd", device=device)
    assert expected.report.device == "cpu"
    for method in (Pinn(layers=(6,)), Pinn(), Ednn()):
        first, second = (problem.solve(method, tol=3e-2, device=device) for _ in range(2))
        assert first.report.device == device
        assert first["u"](x=0.3, t=0.1) == second["u"](x=0.3, t=0.1)
        assert first["u"](x=0.3, t=0.1) == pytest.approx(expected["u"](x=0.3, t=0.1), abs=0.03)


def a_lattice_agrees_with_the_cpu(device):
    problem = pdsl.Problem(**ROD | {"periodic": "x", "conditions": "u(x, 0) = sin(2*pi*x)"})
    values = []
    for place in ("cpu", device):
        march = LatticeMarch(with_penalties(problem.statement), Task(1e-3, device=place))
        march.refine(1e-3, 5.0)
        march.refine(1e-5, 5.0)
        values.append(march.fields()["u"].at([np.array([0.3]), np.array([0.02])]))
    assert values[0] == pytest.approx(values[1], abs=1e-6)


def a_default_device_changes_nothing(device):
    problem = pdsl.Problem(**ROD)
    torch.set_default_device(device)
    try:
        for method in (Pinn(layers=(6,)), "ednn"):
            with TemporaryDirectory() as folder:
                problem.solve(method, tol=3e-2).save(f"{folder}/u.nc")
                assert pdsl.load(f"{folder}/u.nc")["u"](x=0.5, t=0) == pytest.approx(1, abs=0.05)
    finally:
        torch.set_default_device(None)


def runs_agree_with_the_cpu(device):
    unknowns = {"k": {"range": [1, 2]}}
    problem = pdsl.Problem(
        domain={"t": [0, 3]},
        fields="u",
        unknowns=unknowns,
        equations="u'' = -k*u",
        conditions=["u(0) = 1", "u'(0) = 0"],
    )
    runs = problem.simulate(runs=80, dt=0.1, device=device, tol=1e-6)
    assert abs(runs.u - np.cos(np.sqrt(runs.k) * runs.t)).max() < 1e-5


CHECKS = [
    graphs_follow_their_inputs,
    networks_agree_with_the_cpu_and_repeat,
    a_lattice_agrees_with_the_cpu,
    a_default_device_changes_nothing,
    runs_agree_with_the_cpu,
]


def on_the_pretend_device(check):
    torch.set_num_threads(1)
    check(pretend_device.install())


def a_dense_step_launches_little(device):
    problem = pdsl.Problem.load("poisson")
    with pretend_device.counted() as tally, pytest.raises(pdsl.ConvergenceError):
        problem.solve(Pinn(layers=(6, 6), steps=20), tol=1e-7, device=device)
    assert tally.launches["graph"] > 60
    assert tally.launches.total() < 20 * 450


@pytest.fixture(scope="module")
def other_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.slow
@pytest.mark.parametrize("check", [*CHECKS, a_dense_step_launches_little])
def test_on_a_pretend_device(check, other_process):
    other_process.submit(on_the_pretend_device, check).result()


def cells_agree_with_the_cpu(device):
    for name in ("dam_break", "freezing_water"):
        (back_end, values), (_, expected) = last_state(name, device=device), last_state(name)
        assert back_end == "torch"
        np.testing.assert_allclose(values, expected, rtol=1e-8, atol=1e-8)


def identifiers_learn_as_on_the_cpu(device):
    unknowns = {"r": {"of": "x", "range": [0.5, 1]}}
    problem = pdsl.Problem(**ROD | {"equations": "u_t = r*u_xx", "unknowns": unknowns})
    data = problem.simulate(runs=12, dt=0.02, grid=16, tol=1e-3)
    for method in ("cnn", "cnn-paper", "convlstm", "convlstm-paper"):
        window = 4 if "convlstm" in method else 11
        trained = (problem.train(method, window=window, data=data, steps=7, device=own) for own in (device, "cpu"))
        there, here = (own.identify(data.isel(t=slice(window)))["r"].value for own in trained)
        np.testing.assert_allclose(there, here, atol=1e-2, err_msg=method)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("check", [*CHECKS, cells_agree_with_the_cpu, identifiers_learn_as_on_the_cpu])
def test_on_cuda(check):
    check("cuda")


def test_determinism_is_asked_for_only_meanwhile():
    with torch_settings("meta"), torch_settings("meta"):
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()


def test_each_rank_takes_its_own_gpu(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert own_device("cuda") == "cuda"
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [own_device("cuda"), own_device("cpu"), chosen] == ["cuda:3", "cpu", [3]]


def test_a_full_device_is_a_plain_error():
    with pytest.raises(pdsl.ConvergenceError, match="out of memory on meta"), computing_on("meta"):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
