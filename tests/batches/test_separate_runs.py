"""Runs that cannot share a mesh: in this process, in workers, and on the user's executor."""

import json
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import pdsl
from pdsl.solvers import FiniteDifferences
from pdsl.solvers.batches import separate, workers

L, X = np.array([1.0, 1.5, 2.0]), np.linspace(0, 2, 5)
FIN = {"domain": {"x": [0, "L"]}, "fields": "u", "equations": "u'' = u", "conditions": ["u(0) = 1", "u'(L) = 0"]}


def fin(length, x):
    return np.where(x <= length, np.cosh(length - x) / np.cosh(length), np.nan)


def check_fins(**settings):
    batch = pdsl.Problem(**FIN, parameters={"L": 1}).solve_batch({"L": L}, {"x": X}, **settings)
    assert batch["u"].numpy() == pytest.approx(fin(L[:, None], X), abs=1e-5, nan_ok=True)
    assert batch.error_estimates.max() <= 1e-4


class JsonExecutor:
    """Sends each job and each reply through text, as a remote machine might get them."""

    def submit(self, function, job):
        future = Future()
        future.set_result(json.loads(json.dumps(function(json.loads(json.dumps(job))))))
        return future


@pytest.fixture
def eager_workers(monkeypatch):
    """Workers take every run but the first. Returns their pools."""
    pools = []
    monkeypatch.setattr(separate, "_WORTH_WORKERS", 0.0)
    monkeypatch.setattr(separate, "usable_workers", lambda: 2)
    monkeypatch.setattr(separate, "WorkerPool", lambda count: pools.append(workers.WorkerPool(count)) or pools[-1])
    return pools


def test_a_parameter_may_move_a_bound():
    check_fins()


def test_a_parameter_may_move_a_jump_or_the_time_of_a_switch():
    a = np.array([0.2, 0.5, 0.7])
    keys = {"fields": "u", "parameters": {"a": 0.5}}
    wall = pdsl.Problem(
        domain={"x": [0, 1]}, equations="diff(if(x < a, 1, 10)*u', x) = 0", conditions=["u(0) = 0", "u(1) = 1"], **keys
    )
    assert wall.solve_batch({"a": a}, {"x": [0.1]})["u"].ravel().numpy() == pytest.approx(1 / (1 + 9 * a), abs=1e-6)
    tap = pdsl.Problem(domain={"t": [0, 1]}, equations="u' = if(t < a, 1, 0)", conditions="u(0) = 0", **keys)
    assert tap.solve_batch({"a": a}, {"t": [1]})["u"].ravel().numpy() == pytest.approx(a, abs=1e-6)


def test_a_simulation_covers_every_length_that_is_drawn():
    data = pdsl.Problem(**FIN, unknowns={"L": {"range": [1, 2]}}).simulate(runs=4, grid=9)
    assert data.x.values[-1] == 2 and data.attrs["dropped"] == 0
    assert data.u.values == pytest.approx(fin(data.L.values[:, None], data.x.values), abs=1e-5, nan_ok=True)


def test_an_identifier_is_not_trained_on_points_outside_the_domain():
    problem = pdsl.Problem(
        domain={"t": [0, "T"]}, fields="u", unknowns={"T": {"range": [1, 2]}}, equations="u' = 1", conditions="u(0) = 0"
    )
    with pytest.raises(pdsl.ProblemError, match="inside the domain in every run"):
        problem.train(runs=10, window=10, steps=1)


def test_jobs_are_plain_data_with_options_and_drawn_functions():
    check_fins(executor=JsonExecutor(), method=FiniteDifferences(points=20))
    problem = pdsl.Problem(
        domain={"t": [0, 1]},
        fields="u",
        unknowns={"a": {"range": [0.3, 0.6]}, "q": {"of": ["t"], "range": [1, 3]}},
        equations="u' = if(t < a, q, 0)",
        conditions="u(0) = 0",
    )
    data = problem.simulate(runs=2, dt=0.01, keep_settled=True, executor=JsonExecutor())
    assert abs(data.u - data.q.cumulative_integrate("t")).sel(t=slice(0.3)).max() < 1e-4


def test_failures_on_an_executor_name_the_run():
    keys = {"domain": {"t": [0, "T"]}, "fields": "u", "equations": "u' = u^2", "conditions": "u(0) = 1"}
    problem = pdsl.Problem(**keys, parameters={"T": 0.5})
    with ThreadPoolExecutor(1) as threads, pytest.raises(pdsl.ConvergenceError, match="the run with T = 2") as caught:
        problem.solve_batch({"T": [0.5, 2]}, {"t": [0.5]}, executor=threads)
    assert caught.value.solution["u"][0].item() == pytest.approx(2, abs=1e-4)
    with pytest.raises(pdsl.ProblemError, match="executor must be"):
        problem.solve_batch({"T": [0.5]}, {"t": [0.5]}, executor=4)


def test_the_deadline_holds_while_an_executor_is_busy():
    futures = []

    class Busy:
        def submit(self, function, job):
            futures.append(Future())
            return futures[-1]

    with pytest.raises(pdsl.ConvergenceError, match="ran out of time"):
        check_fins(executor=Busy(), max_seconds=0.3)
    assert len(futures) == len(L) and all(future.cancelled() for future in futures)


@pytest.mark.slow
def test_workers_give_the_answers_and_are_ended(eager_workers, monkeypatch):
    here, solution = [], separate.SeparateRuns.solution
    monkeypatch.setattr(separate.SeparateRuns, "solution", lambda *given: here.append(given[2]) or solution(*given))
    check_fins()
    assert here == [0] and all(process.poll() is not None for process in eager_workers[0]._processes)


def test_a_worker_that_ends_leaves_its_runs_to_this_process(eager_workers, monkeypatch):
    monkeypatch.setattr(workers, "_COMMAND", "pass")
    check_fins()
    assert len(eager_workers) == 1


@pytest.mark.slow
def test_a_local_dask_cluster():
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        check_fins(executor=client.get_executor())
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) == len(L)
