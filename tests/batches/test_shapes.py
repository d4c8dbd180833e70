"""Batches and simulations on shapes, by finite elements, against closed forms."""

import numpy as np
import pytest

import pdsl

pytest.importorskip("ngsolve")

PLANE = {"domain": {"x": [-1, 1], "y": [-1, 1]}, "fields": "u"}
POINTS = {"x": np.linspace(-1, 1, 9), "y": np.array([-0.6, 0, 0.1])}
R = np.hypot(*np.ix_(*POINTS.values()))
RING = {
    **PLANE,
    "region": {"rim": "x^2 + y^2 < 1", "hole": "x^2 + y^2 > a^2"},
    "equations": "laplace(u) = 0",
    "conditions": ["u = 1 on hole", "-dn(u) = h*u on rim"],
}


def ring(a, h, r):
    return np.where((a <= r) & (r <= 1), (1 - h * np.log(np.maximum(r, a))) / (1 - h * np.log(a)), np.nan)


def test_runs_share_the_mesh_of_a_fixed_shape(solved_alone):
    h = np.geomspace(0.5, 20, 7)
    batch = pdsl.Problem(**RING, parameters={"a": 0.3, "h": 1}).solve_batch({"h": h}, POINTS)
    assert batch["u"].numpy() == pytest.approx(ring(0.3, h[:, None, None], R), abs=5e-5, nan_ok=True)
    assert not solved_alone


@pytest.mark.slow
def test_a_parameter_may_change_the_shape():
    a = np.array([0.2, 0.4, 0.55])
    batch = pdsl.Problem(**RING, parameters={"a": 0.3, "h": 1}).solve_batch({"a": a}, POINTS)
    assert batch["u"].numpy() == pytest.approx(ring(a[:, None, None], 1, R), abs=5e-5, nan_ok=True)


@pytest.mark.slow
def test_an_inclusion_shares_its_mesh_unless_it_changes_size(solved_alone):
    problem = pdsl.Problem(
        **PLANE,
        parameters={"k": 1, "a": 0.4},
        region={"rim": "x^2 + y^2 < 1"},
        equations="div(if(x^2 + y^2 < a^2, k, 1)*grad(u)) + 4 = 0",
        conditions="u = 0 on rim",
    )
    values, centre = np.array([0.3, 0.5, 0.6, 0.8]), {"x": [0], "y": [0]}
    found = problem.solve_batch({"k": values}, centre)["u"].ravel().numpy()
    assert not solved_alone and found == pytest.approx(0.84 + 0.16 / values, abs=1e-4)
    found = problem.replace(k=2).solve_batch({"a": values[:2]}, centre)["u"].ravel().numpy()
    assert found == pytest.approx(1 - values[:2] ** 2 / 2, abs=1e-4)


@pytest.mark.slow
def test_simulated_shapes_are_nan_outside():
    problem = pdsl.Problem(**RING, unknowns={"a": {"range": [0.2, 0.6]}, "h": {"range": [1, 2]}})
    data = problem.simulate(runs=3, grid=8)
    a, h = (data[name].values[:, None, None] for name in "ah")
    truth = ring(a, h, np.hypot(data.x, data.y).values)
    assert data.attrs["dropped"] == 0 and data.u.values == pytest.approx(truth, abs=5e-5, nan_ok=True)


@pytest.mark.slow
def test_sensors_in_a_cooling_disc(solved_alone):
    problem = pdsl.Problem(
        domain={**PLANE["domain"], "t": [0, 0.2]},
        fields="u",
        unknowns={"k": {"range": [0.5, 2]}},
        region={"rim": "x^2 + y^2 < 1"},
        equations="u_t = k*laplace(u) + k*(3 + x^2 + y^2)*exp(-k*t)",
        conditions=["u = 0 on rim", "u(x, y, 0) = 1 - x^2 - y^2"],
    )
    data = problem.simulate(runs=3, dt=0.05, sensors={"x": [0, 0.5], "y": [0, 0.5]}, tol=1e-3, keep_settled=True)
    truth = np.exp(-data.k * data.t) * (1 - data.sensor_x**2 - data.sensor_y**2)
    assert not solved_alone and data.sizes["run"] == 3 and abs(data.u - truth).max() < 3e-4


def test_points_outside_the_shape_are_refused_where_they_are_all_there_is():
    with pytest.raises(pdsl.ProblemError, match="none of the points"):
        pdsl.Problem(**RING, parameters={"a": 0.3, "h": 1}).solve_batch({"h": [1, 2]}, {"x": [0], "y": [0]})
    problem = pdsl.Problem(**RING, parameters={"a": 0.3}, unknowns={"h": {"range": [1, 2]}})
    with pytest.raises(pdsl.ProblemError, match=r"a sensor at x = 0\.1, y = 0 is outside the shape"):
        problem.simulate(sensors={"x": [0.5, 0.1], "y": [0, 0]})
