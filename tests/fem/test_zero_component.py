"""A vector's component or a pressure that is zero, and a component that is only small."""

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


def test_a_pressure_that_is_zero_is_measured_against_the_stresses():
    solution = Problem(
        domain={"x": [-2, 2], "y": [-2, 2]},
        region={"bob": "x^2 + y^2 > 1", "cup": "x^2 + y^2 < 4"},
        fields=["u", "v", "p"],
        define={"U": "[u, v]", "S": "2*sym(grad(U)) - p*identity"},
        equations=["div(S) = 0", "div(U) = 0"],
        conditions=["U = [-y, x] on bob", "U = 0 on cup", "integral(p) = 0"],
    ).solve(max_seconds=120)
    assert solution["v"](x=1.5, y=0) == pytest.approx((4 / 1.5 - 1.5) / 3, abs=1e-4)  # Couette's flow
    assert solution["p"](x=1.5, y=0) == pytest.approx(0, abs=1e-3)
