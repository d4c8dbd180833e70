"""The driver believes no solver, and returns only what it has checked."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from threadpoolctl import ThreadpoolController

from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.fields.axes import CellAxis
from pdsl.fields.grid import GridField
from pdsl.numerics.threads import one_blas_thread, threads_of_a_call, threads_of_a_pass
from pdsl.solvers import Solver
from pdsl.solvers.base import Candidate, Comparison

RAMP = Problem(domain={"x": [0, 1]}, fields="u", equations="u_xx = 0", conditions=["u(0) = 300", "u(1) = 301"])


@dataclass(frozen=True)
class Boaster(Solver):
    """Offers the ramp with ever smaller offsets, and claims that each is exact."""

    name = "boaster"
    offsets: tuple[float, ...]
    interrupt: bool = False

    def objection(self, statement):
        return None

    def candidates(self, statement, task):
        for offset in self.offsets:
            fields = {"u": GridField(["x"], [CellAxis(np.array([0.0, 1]), (-1.0, 1.0))], np.array([300, 301]) + offset)}
            yield Candidate(fields, lambda fields=fields: Comparison(fields, "itself"))
        if self.interrupt:
            raise KeyboardInterrupt


def test_the_error_is_the_rms_over_the_deviation_and_the_first_good_candidate_wins():
    solution = RAMP.solve(Boaster((1e-2, 1e-5, 1e-9)), tol=1e-4)
    assert [error for _, error in solution.report.history] == pytest.approx(np.array([1e-2, 1e-5]) * 12**0.5, rel=1e-4)


def test_a_failure_carries_the_best_attempt():
    with pytest.raises(ConvergenceError, match=r"3\.5e-03, not 0\.0001") as caught:
        RAMP.solve(Boaster((1e-2, 1e-3, np.nan, 1e-1)))
    assert caught.value.solution["u"](x=0) == pytest.approx(300.001)


def test_an_interruption_carries_the_best_attempt():
    with pytest.raises(KeyboardInterrupt) as caught:
        RAMP.solve(Boaster((1e-2,), interrupt=True))
    assert caught.value.solution["u"](x=0) == pytest.approx(300.01)


def test_the_deadline_aborts():
    with pytest.raises(ConvergenceError, match="max_seconds"):
        Problem.load("burgers").solve(max_seconds=1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tol": 0}, "tol"),
        ({"tol": "small"}, "tol"),
        ({"seed": -1}, "seed"),
        ({"max_seconds": float("nan")}, "max_seconds"),
        ({"device": "abacus"}, "abacus"),
        ({"method": "pin"}, "Did you mean 'pinn'"),
    ],
)
def test_faulty_options(options, words):
    with pytest.raises(ProblemError, match=words):
        RAMP.solve(**options)


def test_a_method_that_cannot_take_a_problem_names_one_that_can():
    with pytest.raises(ProblemError, match=r"region.*'pinn'"):
        Problem.load("plate_with_holes").solve("fd")


@pytest.fixture(params=[1, 2])
def torch_threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.slow
def test_solves_repeat_exactly_and_threads_do_not_disturb_each_other(torch_threads):
    def values(name, method):
        return Problem.load(name).solve(method, 1e-3, seed=3).to_xarray().to_dataarray()

    names = ["burgers", "kdv", "poisson", "poisson", "nafems_t3", "nafems_t3", "conductivity", "lynx_hare"]
    methods = ["fd", "fd", "pinn", "lagaris", "ednn", "pinn", "fd", "fd"]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(values, names, methods))
    assert list(map(np.array_equal, together, map(values, names, methods))) == [True] * len(names)


def test_blas_has_one_thread_in_a_solve_and_its_own_afterwards(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    blas, during = ThreadpoolController().select(prefix="libscipy_openblas"), set()

    def counts():
        return {library["num_threads"] for library in blas.info()}

    def solve(name):
        Problem.load(name).solve("fd", progress=lambda step: during.update(counts()))

    if (before := counts()) <= {1}:
        pytest.skip("there are no threads of OpenBLAS to limit")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(solve, ["poisson", "kdv", "burgers", "conductivity"]))
    with pytest.raises(ProblemError):
        Problem.load("poisson").solve(tol=2)
    assert during == {1} and counts() == before


def test_only_a_large_call_has_every_core(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    blas = ThreadpoolController().select(prefix="libscipy_openblas")
    if not len(blas):
        pytest.skip("numpy and scipy bundle no BLAS here")

    def counts():
        return {library["num_threads"] for library in blas.info()}

    with blas.limit(limits=2):
        with one_blas_thread(), threads_of_a_pass(10**6):
            for multiplications, threads in ((1e6, 1), (1e10, 2), (1e6, 1)):
                with threads_of_a_call(multiplications):
                    assert counts() == {threads}
        with threads_of_a_call(1e10):
            assert counts() == {2}
        assert counts() == {2}


@pytest.mark.parametrize(
    ("given", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")]
)
def test_waiting_threads_sleep_unless_the_user_has_chosen(given, spins):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", "import os, pdsl; print(os.environ.get('GOMP_SPINCOUNT'))"]
    assert subprocess.check_output(command, env=others | given, text=True).strip() == spins
