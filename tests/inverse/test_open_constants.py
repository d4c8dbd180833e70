"""A constant on its bound, or one that the data leave open, is flagged, and the rest are reported."""

import numpy as np
import pytest
from scipy.optimize import brentq, minimize_scalar

import pdsl


def test_a_constant_on_its_bound_gets_the_one_sided_interval_of_its_profile(decay, tmp_path):
    t = np.linspace(0.1, 3, 30)
    c = 2 * np.exp(-0.7 * t) - 0.001 * t
    unknowns = {"k": {"guess": 1}, "b": {"range": [0, 1]}}
    decay(equations="c' = -k*c + b", unknowns=unknowns, data={"t": t, "c": c}, noise=0.01).solve().save(
        tmp_path / "f.nc"
    )
    solution = pdsl.load(tmp_path / "f.nc")

    def profile(b):
        def misfit(k):
            return np.square((b / k + (2 - b / k) * np.exp(-k * t) - c) / 0.01).sum()

        return minimize_scalar(misfit, bounds=(0.5, 1)).fun

    end = brentq(lambda b: profile(b) - profile(0) - 3.841, 0, 0.1)
    k, b = solution.parameters["k"], solution.parameters["b"]
    assert solution.checked and k.determined and not b.determined and "not determined" in repr(solution)
    assert b.interval() == pytest.approx((0, end), rel=0.05)
    assert k.interval()[0] < 0.7 < k.interval()[1] < 0.73
    assert solution["2*k"].read().error == pytest.approx(2 * k.stderr, rel=0.01)


@pytest.mark.parametrize(
    ("term", "entry", "interval"),
    [("if(t > 5, b, 0)", {"guess": 1}, (-np.inf, np.inf)), ("1e-4*b", {"range": [-1, 1]}, (-1, 1))],
)
def test_a_constant_without_effect_leaves_the_other_as_it_is(decay, term, entry, interval):
    alone = decay(noise=0.01).solve().parameters["k"]
    solution = decay(equations=f"c' = -k*c + {term}", unknowns={"k": {"guess": 1}, "b": entry}, noise=0.01).solve()
    k, b = solution.parameters["k"], solution.parameters["b"]
    assert not b.determined and b.interval() == pytest.approx(interval) and "not determined" in repr(solution)
    assert k.interval() == pytest.approx(alone.interval(), abs=0.2 * alone.stderr)


def test_an_open_pair_leaves_a_third_constant_its_whole_error(decay):
    unknowns = {"k": {"guess": 1}, "a": {"guess": 1}}
    plain = decay(conditions="c(0) = a", unknowns=unknowns, noise=0.01).solve().parameters
    paired = decay(equations="m*c' = -k*c", conditions="c(0) = a", unknowns=unknowns | {"m": {"guess": 1}}, noise=0.01)
    solution = paired.solve()
    assert [name for name, found in solution.parameters.items() if found.determined] == ["a"]
    assert "only m/k is determined" in repr(solution)
    assert solution.parameters["a"].stderr == pytest.approx(plain["a"].stderr, rel=0.01)
    assert solution["k/m"].read().error == pytest.approx(plain["k"].stderr, rel=0.01)
