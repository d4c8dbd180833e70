"""Fits, batches and simulations take their shape from a mesh file, as a single solve does."""

import numpy as np
import pytest

import pdsl

pytest.importorskip("ngsolve")

UNKNOWN = {"k": {"range": [0.5, 5]}}
WALL = {
    "fields": "T",
    "equations": "div(if(left, k, 1)*grad(T)) = 0",
    "conditions": ["T(0, y) = 0", "T(1, y) = 1", "dn(T) = 0 on boundary where 0 < x < 1"],
}


@pytest.fixture
def bar(tmp_path):
    """An Abaqus file of four squares in a row, two in each material."""
    lines = ["*NODE", *(f"{1 + i + 5 * j}, {i / 4}, {j / 4}" for j in range(2) for i in range(5))]
    for name, squares in (("left", (1, 2)), ("right", (3, 4))):
        lines += [f"*ELEMENT, TYPE=CPS4, ELSET={name}", *(f"{i}, {i}, {i + 1}, {i + 6}, {i + 5}" for i in squares)]
    (tmp_path / "bar.inp").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return tmp_path / "bar.inp"


def test_a_fit_finds_a_conductivity(bar):
    data = {"x": [0.25, 0.5, 0.75], "y": [0.1, 0.1, 0.2], "T": [0.1, 0.2, 0.6]}
    fit = pdsl.Problem(mesh=bar, **WALL, unknowns=UNKNOWN, data=data, noise=0.01).solve()
    assert fit.parameters["k"].value == pytest.approx(4, rel=1e-3)


def test_a_batch_has_each_runs_temperature_at_the_interface(bar):
    runs = pdsl.Problem(mesh=bar, **WALL, parameters={"k": 1}).solve_batch({"k": [1, 4, 9]}, {"x": [0.5], "y": [0.1]})
    assert np.ravel(runs["T"]) == pytest.approx([0.5, 0.2, 0.1], rel=1e-4)


@pytest.mark.slow
def test_simulated_runs_decay_at_their_own_rates(bar):
    runs = pdsl.Problem(
        mesh=bar,
        domain={"t": [0, 0.1]},
        fields="T",
        unknowns=UNKNOWN,
        equations="T_t = k*laplace(T)",
        conditions=["T(x, y, 0) = cos(pi*x)", "dn(T) = 0 on boundary"],
    ).simulate(2, 0.05, grid=5)
    assert abs(runs["T"] - np.exp(-runs.k * np.pi**2 * runs.t) * np.cos(np.pi * runs.x)).max(skipna=False) < 1e-3
