"""Saved files open whole: those that pdsl 0.1.0 wrote, in format1/, and those of every method and fit today."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pdsl
from pdsl import Problem, ProblemError
from pdsl.solvers import Ednn, FiniteDifferences, Pinn

RELEASED = Path(__file__).with_name("format1")  # never write these again: add a folder for each new format
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def readings(solution, at):
    """Values and derivatives with their errors, and estimates with theirs."""
    found = {text: solution[text].read(**at) for text in ("u", f"u_{next(iter(at))}")}
    estimates = {name: [estimate.value, estimate.stderr] for name, estimate in solution.parameters.items()}
    estimates |= {
        name: [float(solution[name](**at)), solution[name].stderr(**at)] for name in solution.statement.functions
    }
    return {text: [reading.value, reading.error] for text, reading in found.items()} | estimates


def problem_of(name):
    statement = pdsl.load(RELEASED / f"{name}.nc").statement
    return Problem(**statement.source, data=statement.data)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_file_gives_the_numbers_that_it_gave_then(name, tmp_path, monkeypatch):
    # A reading now adds the estimates' uncertainty, which the release left out. The rest of its error must not change.
    monkeypatch.setattr("pdsl.results.readings.expression.standard_error", lambda solution, values, read: 0 * values)
    then, solution = EXPECTED[name], pdsl.load(RELEASED / f"{name}.nc")
    solution.save(tmp_path / "again.nc")
    for each in (solution, pdsl.load(tmp_path / "again.nc")):
        assert each.verdict() == then["verdict"]
        expected = then["readings"] | then["estimates"]
        assert readings(each, then["at"]) == {key: pytest.approx(pair, abs=1e-9) for key, pair in expected.items()}


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(("grid", method) for method in ("fd", "pinn", "lagaris", "ednn", "ednn-sav")),
        ("grid_periodic", FiniteDifferences(stepper="rk4")),
        ("gaussians", Pinn(reference=False)),
        ("perceptron_unchecked", Pinn(layers=(4,))),
        ("evolving_perceptron", Ednn(stepper="euler", step=0.05, layers=(4,), points=16)),
        *(("fit_constant", method) for method in ("fd", "pinn", "lagaris")),
        ("fit_function", "fd"),
    ],
)
def test_every_method_and_fit_survives_a_round_trip(name, method, tmp_path):
    solution, at = problem_of(name).solve(method, 1e-4 if "fit" in name else 1e-2), EXPECTED[name]["at"]
    solution.save(tmp_path / "u.nc", **at)
    loaded = pdsl.load(tmp_path / "u.nc")
    assert readings(loaded, at) == {key: pytest.approx(pair, abs=1e-12) for key, pair in readings(solution, at).items()}
    assert repr(loaded) == repr(solution)


def test_a_released_fit_resumes_and_a_released_solve_says_why_it_cannot():
    assert problem_of("fit_constant").solve(resume=RELEASED / "fit_constant.nc").checked
    with pytest.raises(ProblemError, match="without its work in hand"):
        problem_of("grid").solve(resume=RELEASED / "grid.nc")


class Features(torch.nn.Module):
    """Its frequencies are drawn, and not trained."""

    def __init__(self, inputs, width=6, wave=torch.sin):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(inputs, width))
        self.mix, self.wave = torch.nn.Linear(width, 1), wave

    def forward(self, points):
        return self.mix(self.wave(points @ self.frequencies + 1))


def test_a_module_of_ones_own_is_given_again_and_checked(tmp_path):
    solution, file = problem_of("perceptron_unchecked").solve(Pinn(network=Features), 1e-2), tmp_path / "own.nc"
    solution.save(file)
    x = np.linspace(0, 1, 7)
    assert pdsl.load(file, network=Features)["u_xx"](x=x).tolist() == solution["u_xx"](x=x).tolist()
    for network, words in (
        (None, "network="),
        (Features(1, 5), "tensors"),
        (Features(1, 6, torch.cos), "other values"),
    ):
        with pytest.raises(ProblemError, match=words):
            pdsl.load(file, network=network)
