"""A reading on an interface takes its coefficient and its gradient from the same material, however that is spelled."""

import pytest

import pdsl

pytest.importorskip("ngsolve")

SPELLINGS = ["if(x < a, if(y < a, 10, 1), 1)", "if(x > a or y > a, 1, 10)"]


@pytest.mark.slow
@pytest.mark.parametrize("conductivity", SPELLINGS)
def test_the_flux_is_continuous_into_a_corner_of_another_material(conductivity):
    solution = pdsl.Problem(
        domain={"x": [0, 1], "y": [0, 1]},
        fields="T",
        parameters={"a": 0.3},
        define={"rest": "x > a or y > a", "k": conductivity},
        equations="div(k*grad(T)) + if(rest, 0, 1) = 0",
        conditions=["T = 0 on boundary where x >= 1", "dn(T) = 0 on boundary where x < 1"],
    ).solve("fem", tol=1e-2)
    before, on, beyond = solution["k*T_x"](x=[0.2999, 0.3, 0.3001], y=0.1)
    assert [on, beyond] == pytest.approx([before, before], rel=1e-2)
    assert solution["integral(k on rest)"].read().value == pytest.approx(0.6)
