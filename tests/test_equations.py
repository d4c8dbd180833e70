"""Every shipped equation that a grid can take is solved. The others are in the tests of the networks and the fits."""

import pytest

from pdsl import Problem, equations

OTHERS = {"cavity", "plate_with_holes", "poisson_5d", "robin_disk"}
FORWARD = [name for name in equations.names() if "\nunknowns:" not in equations.path(name).read_text(encoding="utf-8")]


@pytest.mark.parametrize("name", sorted({*FORWARD} - OTHERS))
def test_a_shipped_equation_is_solved(name):
    solution = Problem.load(name).solve("fd", tol=1e-3)
    assert max(solution.error_estimate, solution.true_error or 0) <= 1e-3
