"""The factorisation, and the iterations that are built on it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from pdsl.numerics import supernodal
from pdsl.numerics.supernodal import AssemblyTree


def element_matrix(random, is_symmetric, is_complex, constraints):
    """Dense blocks on random groups of nodes, with several unknowns at each. Some unknowns have no diagonal block."""
    sizes = random.integers(1, 5, 40)
    nodes = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])
    matrix = np.zeros((sizes.sum(),) * 2, complex if is_complex else float)
    pattern = np.zeros(matrix.shape, bool)
    for first in range(len(nodes)):
        own = np.concatenate([nodes[n] for n in {first, *random.integers(max(first - 4, 0), first + 1, 2)}])
        block = random.standard_normal((len(own),) * 2) * (1 + 0.5j * random.standard_normal() if is_complex else 1)
        matrix[np.ix_(own, own)] += (block + block.T if is_symmetric else block) + 6 * np.eye(len(own))
        pattern[np.ix_(own, own)] = True
    pressures = np.concatenate(nodes)[[own[0] for own in nodes if len(own) > 2][:constraints]]
    matrix[np.ix_(pressures, pressures)] = 0
    return sparse.csr_array((matrix[pattern], np.nonzero(pattern)), matrix.shape), pressures


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.booleans(), st.booleans(), st.sampled_from([0, 8]))
def test_the_multifrontal_solution_is_the_dense_one(seed, is_symmetric, is_complex, constraints):
    random = np.random.default_rng(seed)
    matrix, _ = element_matrix(random, is_symmetric, is_complex, constraints)
    unknowns = np.arange(3, matrix.shape[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supernodal, "_CALL_COST", 0)  # for many small fronts
        tree = AssemblyTree(matrix, unknowns)
    right = random.standard_normal((matrix.shape[0], 2))
    found = tree.factor(matrix, random.uniform(1, 2, len(right)), is_symmetric, lambda: None)(right)
    assert not found[:3].any()
    assert found[3:] == pytest.approx(np.linalg.solve(matrix.toarray()[3:, 3:], right[3:]), rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_a_zero_pivot_is_delayed_and_a_singular_matrix_is_refused(monkeypatch, is_symmetric):
    monkeypatch.setattr(supernodal, "_CALL_COST", -1e9)  # so that no fronts are joined
    chain = sparse.csr_array(sparse.diags_array([np.ones(9), np.full(10, 5.0), np.ones(9)], offsets=[-1, 0, 1]))
    chain.setdiag(0.0)
    right = np.arange(10.0)
    solve = AssemblyTree(chain, np.arange(10)).factor(chain, np.ones(10), is_symmetric, lambda: None)
    assert chain @ solve(right) == pytest.approx(right)
    with pytest.raises(np.linalg.LinAlgError):
        AssemblyTree(chain, np.arange(9)).factor(chain, np.ones(10), is_symmetric, lambda: None)
