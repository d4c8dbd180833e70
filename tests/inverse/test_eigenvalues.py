"""Fits to measured frequencies. A string of tension F and unit length and density has omega = n pi sqrt(F)."""

import numpy as np
import pytest

import pdsl

STRING = {
    "domain": {"x": [0, 1]},
    "fields": "u",
    "eigenvalue": "omega",
    "unknowns": {"F": {"guess": 3}},
    "define": {"f": "omega/(2*pi)"},
    "equations": "F*u'' + omega^2*u = 0",
    "conditions": ["u(0) = 0", "u(1) = 0"],
}


@pytest.mark.slow
def test_a_tension_from_the_frequencies_of_some_modes(tmp_path):
    modes = np.array([3, 1, 1])
    readings = modes + np.array([0.005, -0.01, 0.002])
    pdsl.Problem(**STRING, data={"mode": modes, "f": readings}, noise=0.005).solve().save(tmp_path / "f.nc")
    solution = pdsl.load(tmp_path / "f.nc")
    speed, error = 2 * modes @ readings / (modes @ modes), 0.01 / np.linalg.norm(modes)
    assert solution.parameters["F"].value == pytest.approx(speed**2, abs=0.2 * error)
    assert solution.parameters["F"].stderr == pytest.approx(2 * speed * error, rel=0.01)
    first = solution["omega"].read()
    assert (first.value, first.error) == pytest.approx((np.pi * speed, np.pi * error), rel=0.02)


@pytest.mark.parametrize(("modes", "words"), [({}, "say which mode"), ({"mode": [0, 1]}, "row 1 .* from 1")])
def test_each_frequency_needs_its_mode(modes, words):
    with pytest.raises(pdsl.ProblemError, match=words):
        pdsl.Problem(**STRING, data={"omega": [1, 2]} | modes).solve()
