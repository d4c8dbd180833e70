"""Drawn operators, conditions, units and solutions, which `fd` must recover."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.drawn import ROUGH, SMOOTH, kink, true_error

SLOW = {"smooth", "joint", "sudden", "kink", "periodic", "wave", "kinetics"}
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind.__name__ in SLOW)) for kind in SMOOTH + ROUGH]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32), tol=st.sampled_from([1e-3, 1e-4, 1e-6]))
def test_the_answer_is_as_good_as_promised(kind, seed, tol):
    solution = kind(random.Random(seed)).solve("fd", tol=tol)
    assert solution.error_estimate <= tol
    assert true_error(solution) <= 2 * tol


@pytest.mark.long
def test_a_root_in_space_beside_data_that_vary_in_time():
    assert true_error(kink(random.Random(8)).solve("fd", tol=1e-6)) < 1e-6
