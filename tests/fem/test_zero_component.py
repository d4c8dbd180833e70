"""A vector's component that is zero, and one that is only small."""

import numpy as np
import pytest

from pdsl import Problem

pytest.importorskip("ngsolve")


@pytest.mark.parametrize("size", [0, 1e-3])
def test_only_a_component_that_is_zero_is_measured_against_the_other(size):
    solution = Problem(
        domain={"x": [-1, 1], "y": [-1, 1]},
        region={"hole": "x^2 + y^2 > 0.3^2"},
        fields=["u", "v"],
        define={"U": "[u, v]", "F": f"[sin(2*y)*exp(x), {size}*cos(x + y)]"},
        equations="laplace(U) + grad(div(U)) = laplace(F) + grad(div(F))",
        conditions="U = F on boundary",
    ).solve(tol=1e-3)
    scales = solution.report.scales
    assert (scales["v"] == scales["u"]) == (size == 0)
    assert solution["v"](x=0.5, y=0.5) == pytest.approx(size * np.cos(1), abs=1e-3 * scales["v"])
