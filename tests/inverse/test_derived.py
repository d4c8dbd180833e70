"""The errors of the estimates, carried into readings, against the delta method on closed forms."""

import numpy as np
import pytest

import pdsl


@pytest.mark.parametrize("reloaded", [False, True])
def test_every_kind_of_reading_carries_the_correlated_errors(decay, tmp_path, reloaded):
    solution = decay(conditions="c(0) = a", unknowns={"k": {"guess": 1}, "a": {"guess": 1}}).solve()
    if reloaded:
        solution.save(tmp_path / "fit.nc")
        solution = pdsl.load(tmp_path / "fit.nc")
    k, a = (solution.parameters[name].value for name in "ka")
    end = np.exp(-3 * k)
    area = np.array([a * (3 * k * end - 1 + end) / k**2, (1 - end) / k])
    for reading, gradient in [
        (solution["log(2)/k"].read(), [-np.log(2) / k**2, 0]),
        (solution["c"].read(t=3), [-3 * a * end, end]),
        (solution["c"].mean(), area / 3),
        (solution["t*c"].max(), [-a / k**2 / np.e, 1 / k / np.e]),
        (solution["c"].crossing(1), [-np.log(a) / k**2, 1 / (a * k)]),
    ]:
        expected = np.sqrt(gradient @ solution.fit.covariance @ gradient)
        assert 0.98 < reading.error / expected < 1.15


def test_an_extreme_on_an_edge_that_the_unknown_moves():
    x = np.linspace(0.1, 0.8, 8)
    solution = pdsl.Problem(
        domain={"x": [0, "L"]},
        fields="u",
        unknowns={"L": {"guess": 1.2, "range": [0.9, 2]}},
        equations="u_xx = -2",
        conditions=["u(0) = 0", "u_x(L) = 0"],
        data={"x": x, "u": x * (2 - x)},
        noise=0.01,
    ).solve()
    stderr = solution.parameters["L"].stderr
    assert solution["u + x"].max().error == pytest.approx(3 * stderr, rel=0.03)  # L^2 + L
    assert solution["u"].mean().error == pytest.approx(4 / 3 * stderr, rel=0.03)
    assert solution["L^3"].read().error == pytest.approx(3 * stderr, rel=0.03)


def test_an_unknown_function_gives_its_error_to_the_fields(decay):
    solution = decay(unknowns={"k": {"of": "t", "guess": 1}}).solve()
    assert 0.3 < solution["c_t/c"].read(t=1).error / solution["k"].stderr(t=1) < 1.5
