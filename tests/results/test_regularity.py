"""Where theory assures a smooth solution, and where it leaves room for a singularity."""

import numpy as np
import pytest

from pdsl import Problem
from pdsl.compiler.evaluation import mesh_evaluator
from pdsl.compiler.on_meshes.regularity import assured_powers
from pdsl.language.symbols import JetVariable

pytest.importorskip("ngsolve")


def power_at(solution, *place):
    """The power of the distance that bounds the changes of the first field's slope there."""
    evaluator = mesh_evaluator(solution.statement, solution.fields, {})
    slope = JetVariable(next(iter(solution.fields)), solution.statement.space[:1])
    return assured_powers(evaluator, slope, evaluator.mesh.locate(np.array([place], float)).cells)[0]


@pytest.mark.slow
def test_a_solid_is_smooth_but_where_its_loads_disagree():
    solution = Problem(
        domain={"x": [0, 4], "y": [0, 4]},
        region={"hole": "x^2 + y^2 > 1"},
        fields=["u", "v"],
        define={"U": "[u, v]", "S": "2*sym(grad(U)) + div(U)*identity", "f": "dot(S, normal)"},
        equations="div(S) = 0",
        conditions=[
            "dot(U, normal) = 0 on box where x <= 0 or y <= 0",
            "S[x, y] = 0 on box where x <= 0 or y <= 0",
            "f = [1, if(y > 2, 1, 0)] on box where x >= 4",
            "f = 0 on box where y >= 4",
            "f = 0 on hole",
        ],
    ).solve(tol=1e-3)
    assert power_at(solution, 0.71, 0.71) == np.inf
    assert power_at(solution, 0, 1) == power_at(solution, 4, 0) == 1  # on planes of symmetry
    assert power_at(solution, 4, 4) == power_at(solution, 4, 2) == 0  # a shear load ends
    assert solution["S[y, y]"].read(x=4, y=2).error == np.inf


def test_data_and_blunt_corners_limit_the_smoothness():
    solution = Problem(
        domain={"x": [0, 2], "y": [0, 2]},
        region={"chamfer": "x + y < 3"},
        fields="u",
        equations="laplace(u) + 1 = 0",
        conditions=["u = 0 on boundary where x > 0", "u = sqrt(y)*(2 - y) on box where x <= 0"],
    ).solve(tol=1e-3)
    assert power_at(solution, 2, 1) == pytest.approx(1 / 3, abs=1e-3)
    assert power_at(solution, 0, 0) == 0


@pytest.mark.parametrize(("cavity", "is_smooth"), [("r^2 + z^2 > 1", True), ("r + z > 1", False)])
def test_the_tip_of_a_cone_on_an_axis_is_not_smooth(cavity, is_smooth):
    solution = Problem(
        domain={"r": [0, 2], "z": [0, 2]},
        coordinates="cylindrical",
        region={"cavity": cavity},
        fields="T",
        equations="laplace(T) = 0",
        conditions=["T = 1 on cavity", "T = 0 on box where z >= 2", "dn(T) = 0 on box where z < 2"],
    ).solve(tol=1e-3)
    assert (power_at(solution, 0, 1) > 0) == is_smooth


@pytest.mark.slow
def test_a_peak_where_cells_meet_is_within_its_error():
    region = {"sheath": "x^2 + y^2 < 0.02^2", "core": "(x - 0.0145)^2 + y^2 > 0.005^2"}
    keys = {"domain": {"x": [-0.02, 0.02], "y": [-0.02, 0.02]}, "fields": "V", "equations": "laplace(V) = 0"}
    solution = Problem(**keys, region=region, conditions=["V = 11e3 on core", "V = 0 on sheath"]).solve()
    peak = solution["norm(grad(V))"].max()
    assert abs(peak.value - 22_823_513.8) <= peak.error < 2e4  # the field in the gap, by bipolar coordinates
