import numpy as np
import pytest

from pdsl.numerics.stencils import along


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_large_product_is_right_and_the_same_on_any_number_of_cores(axis, monkeypatch):
    generator = np.random.default_rng(axis)
    array = generator.random((70, 83, 101))
    matrix = generator.random((9, array.shape[axis]))
    found = []
    for threads in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        found.append(along(matrix, array, axis))
    assert np.array_equal(*found)
    np.testing.assert_allclose(found[0], np.moveaxis(np.tensordot(matrix, array, (1, axis)), 0, axis), rtol=1e-13)
