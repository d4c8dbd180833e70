"""The loop: seeds, checkpoints, stopping, precision and several processes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import pdsl
from pdsl.solvers.identifiers import training, training_loop

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
SMALL = {"window": 16, "dt": 0.25, "runs": 40, "steps": 12}


def weights(identifier):
    return torch.cat([weight.detach().ravel() for weight in identifier.learner.parameters()])


@pytest.mark.slow
def test_a_seed_repeats_and_no_global_state_changes(oscillator):
    state = torch.get_rng_state()
    first, again, other = (weights(oscillator.train(**SMALL, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other) and torch.equal(state, torch.get_rng_state())


def test_the_parts_share_no_run_and_none_with_simulate(oscillator, monkeypatch):
    made, original = [], training.WindowDataset
    monkeypatch.setattr(training, "WindowDataset", lambda *given: made.append(original(*given)) or made[0])
    oscillator.train(**SMALL | {"steps": 1})
    assert sorted(np.concatenate(list(made[0].parts.values()))) == list(range(40))
    assert not np.isin(made[0].runs.truths["mu"], oscillator.simulate(runs=40).mu).any()


@pytest.mark.slow
def test_an_interrupted_training_resumes_to_the_same_weights(oscillator, tmp_path):
    def interrupt(progress):
        if progress.activity.startswith("step 7,"):
            raise KeyboardInterrupt

    path = tmp_path / "checkpoint.nc"
    stopped = oscillator.train(**SMALL, checkpoint=path, progress=interrupt)
    assert (stopped.report["ended"], stopped.report["steps"]) == ("interrupt", 7)
    seen = []
    resumed = oscillator.train(**SMALL, checkpoint=path, progress=lambda progress: seen.append(progress.activity))
    assert sum(activity.startswith("step") for activity in seen) == 5
    assert torch.equal(weights(resumed), weights(oscillator.train(**SMALL)))
    with pytest.raises(pdsl.ProblemError, match="other settings"):
        oscillator.train(**SMALL | {"window": 20}, checkpoint=path)


def test_it_stops_when_nothing_is_gained(oscillator, monkeypatch):
    monkeypatch.setattr(training_loop, "_GAIN", 10.0)
    report = oscillator.train("mlp", **SMALL | {"steps": 600}).report
    assert report["ended"] == "no gain" and report["steps"] < 300


def test_a_budget_that_is_too_short_still_gives_an_identifier(oscillator):
    report = oscillator.train(**SMALL | {"steps": 10**6}, max_seconds=0.5).report
    assert report["ended"] == "time" and 0 < report["steps"] < 10**6


SCRIPT = """
import sys, torch, pdsl
from pdsl.solvers.batches import simulator
torch.set_num_threads(1)
made, fill = [], simulator.Simulator.fill
simulator.Simulator.fill = lambda self, values, result: made.append(len(result)) or fill(self, values, result)
problem = pdsl.Problem.load(sys.argv[1])
problem.train("convlstm", window=4, dt=0.025, grid=16, runs=70, steps=3).save(sys.argv[2])
print("made", made)
"""
ROD = """
domain: {x: [0, 1], t: [0, 0.3]}
fields: u
unknowns: {k: {range: [0.1, 0.3]}}
equations: u_t = k*u_xx
conditions: ["u(x, 0) = sin(pi*x)", "u = t on boundary"]
"""


@pytest.mark.long
def test_two_processes_agree_with_one(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "rod.yaml").write_text(ROD)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [sys.executable, *launch, "--local-addr=127.0.0.1", "train.py", "rod.yaml", "two.nc"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
    )
    assert done.returncode == 0, done.stderr
    assert "made [64]" in done.stdout and "made [6]" in done.stdout
    alone = pdsl.Problem.load(tmp_path / "rod.yaml").train("convlstm", window=4, dt=0.025, grid=16, runs=70, steps=3)
    together = pdsl.load(tmp_path / "two.nc")
    start = weights(replace(alone, learner=training.build(alone.design, alone.learner.recipe, 0, "cpu")))
    assert (weights(together) - weights(alone)).norm() < 1e-3 * (weights(alone) - start).norm()
    assert np.array(together.report["history"]) == pytest.approx(np.array(alone.report["history"]), rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "cnnn"}, "Did you mean 'cnn'"),
        ({"method": "convlstm"}, "one or two dimensions"),
        ({"window": 500}, "window must be a whole number from 4 to 81"),
        ({"targets": "mue"}, "Did you mean 'mu'"),
        ({"observed": []}, "one or more of the fields"),
        ({"runs": 3}, "runs must be a whole number from 10"),
        ({"data": "runs.nc"}, "already decide dt and runs"),
        ({"checkpoint": "nowhere/c.nc"}, "no folder"),
    ],
)
def test_faulty_settings(oscillator, settings, message):
    with pytest.raises(pdsl.ProblemError, match=message):
        oscillator.train(**SMALL | settings)


ON_A_PRETEND_DEVICE = """
import contextlib, sys, numpy, torch, pdsl
from tests import pretend_device
torch.set_num_threads(1)
device = pretend_device.install()
rod = pdsl.Problem.load(sys.argv[1])
data = rod.simulate(runs=12, dt=0.04, grid=16, tol=1e-3)
for method in ("cnn", "convlstm"):
    counting, tallies = contextlib.ExitStack(), []
    def watch(progress):
        if progress.activity.startswith("step 4,"):
            tallies.append(counting.enter_context(pretend_device.counted()))
        if progress.activity.startswith("step 6,"):
            counting.close()
    settings = {"window": 4, "data": data, "steps": 7}
    there, here = rod.train(method, device=device, progress=watch, **settings), rod.train(method, **settings)
    values = [own.identify(data.isel(t=slice(4)))["r"].value for own in (there, here)]
    assert numpy.allclose(*values, atol=1e-2), method
    print(tallies[0].summary(2))
"""


@pytest.mark.long
def test_a_step_on_a_device_is_one_graph_that_learns_as_the_processor_does(rod, tmp_path):
    (path := tmp_path / "rod.yaml").write_text(json.dumps(rod.statement.source))
    command = [sys.executable, "-c", ON_A_PRETEND_DEVICE, str(path)]
    lines = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True, check=True).stdout
    for line in lines.splitlines():
        launches, _, waits, *_ = line.split()
        assert float(launches) < 20 and float(waits) == 0
    assert len(lines.splitlines()) == 2
