"""The quick modes of the tutorials on forward problems."""

import numpy as np
import pytest

from tutorials import heat_conduction, networks_for_equations


@pytest.mark.slow
def test_the_four_examples(tmp_path):
    rows = networks_for_equations.main(quick=True, output=tmp_path)
    assert len(rows) == 12
    assert all(
        error < 1e-4 and curvature < 0.1 for _, method, error, _, curvature, _ in rows if method != "paper's recipe"
    )
    assert (tmp_path / "networks_for_equations.png").stat().st_size > 10_000


@pytest.mark.slow
def test_heat_conduction(tmp_path):
    rows, study = heat_conduction.main(quick=True, output=tmp_path)
    assert rows[-1][1] < heat_conduction.PAPER_MSE
    assert all(np.isfinite(network) for runs in study.values() for _, network, _ in runs)
    assert (tmp_path / "heat_conduction.png").stat().st_size > 10_000


def test_the_control_volumes_are_of_second_order():
    errors = [heat_conduction.mse(heat_conduction.control_volumes(20 * n + 1, 100 * n), 4) for n in (2, 4)]
    assert np.log2(errors[0] / errors[1]) / 2 == pytest.approx(2, abs=0.1)
