"""One simplified Newton iteration serves a single problem and a batch."""

import numpy as np
import pytest

from pdsl.numerics.newton import simplified_newton

TOLERANCE = 1e-10


def square_roots(squares, size, **options):
    """From one, with the Jacobian held at that guess."""
    with np.errstate(all="ignore"):
        return simplified_newton(lambda x: (x * x - squares) / 2, np.ones_like(squares), size, 0.1, **options)


def test_the_error_that_is_left_is_within_the_aim():
    found = square_roots(np.array(1.1), lambda correction, _: float(abs(correction)) / TOLERANCE)
    assert found.converged and abs(found.values - 1.1**0.5) < 0.1 * TOLERANCE
    assert found.rate == pytest.approx(1.1**0.5 - 1, rel=0.01)


@pytest.mark.parametrize("patient", [False, True])
def test_a_problem_with_no_root_does_not_spoil_its_batch(patient):
    found = square_roots(np.array([1.1, -4.0, 0.9]), lambda change, _: abs(change) / TOLERANCE, patient=patient)
    assert found.converged.tolist() == [True, False, True]
    assert found.values[[0, 2]] == pytest.approx(np.sqrt([1.1, 0.9]), abs=0.1 * TOLERANCE)
