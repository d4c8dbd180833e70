"""Systems of hundreds of equations take sparse paths, which must agree with mathematics as the dense ones do."""

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import expm

from pdsl import Problem
from pdsl.numerics.radau import radau
from pdsl.solvers.transient.sparse_gains import RandomProbes, adjoint_step


def test_an_adjoint_step_is_the_transposed_exponential():
    rates = np.random.default_rng(1).normal(size=(5, 5))
    method = radau(6)
    jacobians = [sparse.csc_array(-rates), sparse.csc_array(np.eye(5))]
    back = adjoint_step(method, [jacobians] * method.stages, 0.3)
    assert back(np.eye(5)) == pytest.approx(expm(0.3 * rates).T, abs=1e-9)


def test_probes_see_a_mode_that_grows_too_quickly_for_the_step():
    rates = np.r_[60.0, -np.logspace(0, 6, 199)]
    method = radau(6)
    jacobians = [sparse.csc_array(sparse.diags_array(part)) for part in (-rates, np.ones(200))]
    probes = RandomProbes(method, np.ones(200), 1, lambda: None)
    gains = probes.gains([jacobians] * method.stages, 1.0, 1.0, np.ones(200, bool))
    assert gains[:2] == pytest.approx(np.exp(rates[:2]), rel=1e-3)


@pytest.mark.slow
def test_a_long_chain_of_decays_has_poissons_distribution():
    from scipy.stats import poisson

    count = 120
    start = poisson.pmf(np.arange(count), 60)
    solution = Problem(
        domain={"t": [0, 2]},
        fields=[f"y{i}" for i in range(count)],
        equations=["y0' = -y0", *(f"y{i}' = y{i - 1} - y{i}" for i in range(1, count))],
        conditions=[f"y{i}(0) = {value}" for i, value in enumerate(start)],
    ).solve(max_seconds=600)
    assert solution["y62"](t=2) == pytest.approx(poisson.pmf(62, 62), rel=1e-5)
