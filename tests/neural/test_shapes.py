"""Curved interfaces, contact resistances, meshes and integrals over space, each against a closed form."""

import numpy as np
import pytest

import pdsl
from pdsl.compiler.residuals.corners import outline_points
from pdsl.solvers import Ednn, Lagaris, Pinn

OWN = Pinn(reference=False)
SQUARE = {"x": [-1, 1], "y": [-1, 1]}
DISC = {"domain": SQUARE, "region": {"rim": "x^2 + y^2 < 1"}}

INCLUSION = dict(
    domain=SQUARE,
    fields="T",
    define={"core": "x^2 + y^2 < 0.16", "outside": "x*(1 - 39/41*0.16/(x^2 + y^2))"},
    equations="div(if(core, 40, 1)*grad(T)) = 0",
    conditions="T = outside on boundary",
    exact={"T": "if(core, 2/41*x, outside)"},
)

# Two unit squares side by side.
BARS = """\
$MeshFormat
2.2 0 8
$EndMeshFormat
$PhysicalNames
4
1 1 "hot"
1 2 "cold"
2 3 "copper"
2 4 "steel"
$EndPhysicalNames
$Nodes
6
1 0 0 0
2 1 0 0
3 2 0 0
4 0 1 0
5 1 1 0
6 2 1 0
$EndNodes
$Elements
6
1 1 2 1 1 1 4
2 1 2 2 2 3 6
3 2 2 3 3 1 2 5
4 2 2 3 3 1 5 4
5 2 2 4 4 2 3 6
6 2 2 4 4 2 6 5
$EndElements
"""


@pytest.fixture
def bars(tmp_path):
    """Heat flows through two bars and the contact between them, whose resistances are 1/4, 1 and 3/4."""
    (tmp_path / "bars.msh").write_text(BARS)
    return pdsl.Problem(
        mesh=str(tmp_path / "bars.msh"),
        fields="T",
        define={"k": "if(copper, 4, 1)"},
        equations="div(k*grad(T)) = 0",
        conditions=[
            "T = 2 on hot",
            "T = 0 on cold",
            "dn(T) = 0 on boundary where x > 0 and x < 2",
            "jump(T) = 0.75*k*dn(T) on copper",
        ],
    )


@pytest.mark.slow
def test_the_flux_is_continuous_around_an_inclusion(true_error, tmp_path):
    problem = pdsl.Problem(**INCLUSION)
    solution = problem.solve(OWN, tol=1e-2)
    assert true_error(problem, solution) < 1e-2
    solution.save(tmp_path / "inclusion.nc")
    x = np.array([0.39, 0.41])
    assert pdsl.load(tmp_path / "inclusion.nc")["T_x"](x=x, y=0) == pytest.approx(solution["T_x"](x=x, y=0))


@pytest.mark.parametrize("liner", ["x < 0.5", "x > 0 and x < 0.5"], ids=["open", "along the face"])
def test_a_contact_resistance_where_the_conductivity_jumps_too(liner):
    solution = pdsl.Problem(
        domain={"x": [0, 1]},
        fields="T",
        define={"liner": liner, "k": "if(2*x > 1, 1, 5)"},
        equations="div(k*grad(T)) = 0",
        conditions=["T(0) = 1", "T(1) = 0", "jump(T) = 0.4*k*dn(T) on liner"],
    ).solve(OWN)
    assert solution["T"](x=[0, 0.25, 0.75]) == pytest.approx([1, 0.95, 0.25], abs=1e-4)


@pytest.mark.long
def test_a_part_that_lies_along_a_bore():
    solution = pdsl.Problem(
        domain=SQUARE,
        region={"bore": "x^2 + y^2 > 0.4^2", "rim": "x^2 + y^2 < 1"},
        fields="T",
        define={"r": "sqrt(x^2 + y^2)", "liner": "r > 0.4 and r < 0.6", "k": "if(liner, 1, 10)"},
        equations="div(k*grad(T)) = 0",
        conditions=["T = 1 on bore", "T = 0 on rim", "jump(T) = 0.2*k*dn(T) on liner"],
    ).solve(OWN, tol=1e-3)
    flow = 1 / (np.log(0.6 / 0.4) + 0.2 / 0.6 + np.log(1 / 0.6) / 10)  # for each radian
    right = [1, 1 - flow * np.log(0.5 / 0.4), flow * np.log(1 / 0.8) / 10]
    assert solution["T"](x=[0.4, 0.5, 0.8], y=0) == pytest.approx(right, abs=1e-3)


def test_the_traction_is_continuous_between_two_solids(true_error):
    """A laminate that is pulled across its slanting layers, with no lateral strain."""
    problem = pdsl.Problem(
        domain=SQUARE,
        fields=["u", "v"],
        define={
            "s": "0.6*x + 0.8*y",
            "E": "if(s > 0, 5, 1)",
            "U": "[u, v]",
            "S": "E*(2*sym(grad(U)) + div(U)*identity)",
        },
        equations="div(S) = 0",
        conditions="U = s/E*[0.6, 0.8] on boundary",
        exact={"u": "0.6*s/E", "v": "0.8*s/E"},
    )
    assert true_error(problem, problem.solve(OWN, tol=1e-3)) < 1e-3


def test_a_mesh_with_two_volumes_and_a_contact(bars, tmp_path):
    bars.solve(OWN, tol=1e-3).save(tmp_path / "bars.nc")
    (tmp_path / "bars.msh").unlink()
    solution = pdsl.load(tmp_path / "bars.nc")
    assert solution["T"](x=[0, 0.8, 1.2], y=0.3) == pytest.approx([2, 1.8, 0.8], abs=2e-3)


def test_a_surface_integral_in_a_condition(true_error):
    """The rim is at one unknown temperature, and a given heat flows out of it."""
    problem = pdsl.Problem(
        **DISC,
        fields="T",
        equations="laplace(T) = -4",
        conditions="T = 3 + integral(dn(T) on rim)/(2*pi) on rim",
        exact={"T": "2 - x^2 - y^2"},
    )
    solution = problem.solve(OWN, tol=1e-3)
    assert list(solution.fields) == ["T"]
    assert true_error(problem, solution) < 1e-3


def test_each_of_seventeen_holes_gets_its_poles():
    centres = [(0.14 + 0.18 * (number % 5), 0.14 + 0.24 * (number // 5)) for number in range(17)]
    problem = pdsl.Problem(
        domain={"x": [0, 1], "y": [0, 1]},
        region={"holes": " and ".join(f"(x - {x:.2f})^2 + (y - {y:.2f})^2 > 0.04^2" for x, y in centres)},
        fields="T",
        equations="laplace(T) = 0",
        conditions=["T = 1 on holes", "T = 0 on box"],
    )
    found = [[place for _, place in corner.place] for corner in outline_points(problem.statement) if corner.is_hole]
    assert np.array(sorted(np.round(found, 4).tolist())) == pytest.approx(np.array(sorted(centres)))


def test_a_field_of_no_coordinates():
    solution = pdsl.Problem(
        domain={"x": [0, 1]},
        fields={"w": ["x"], "R": []},
        equations=["w_xx = R", "integral(w(s), s, 0, 1) = 1"],
        conditions="w = 0 on boundary",
    ).solve(OWN)
    assert solution["R"]() == pytest.approx(-12, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"conditions": ["T = outside on boundary", "T = 0 on core"]}, "only one condition for the jump"),
        ({"equations": "laplace(if(core, 40, 1)*T) = 0"}, "no single flux"),
        ({"equations": "div(if(core, 40, 1)*grad(T)) + if(core, 1, 2)*T_xx = 0"}, "no single flux"),
        ({"equations": "div(if(x + y^2 < 0, 40, 1)*grad(T)) = 0", "periodic": "x"}, "across the ends of x"),
    ],
)
def test_materials_that_cannot_be_joined_are_declined(changes, words):
    assert words in Pinn().objection(pdsl.Problem(**INCLUSION | changes).statement)


def test_trial_functions_decline_interfaces_and_meshes(bars, tmp_path):
    assert "interface" in Lagaris().objection(pdsl.Problem(**INCLUSION).statement)
    assert "interface" in Lagaris().objection(bars.statement)
    mesh = str(tmp_path / "bars.msh")
    one_material = pdsl.Problem(mesh=mesh, fields="T", equations="laplace(T) = 1", conditions="T = 0 on boundary")
    assert "mesh" in Lagaris().objection(one_material.statement)


def test_evolutional_networks_decline_a_contact():
    problem = pdsl.Problem(
        domain={"x": [0, 1], "t": [0, 1]},
        fields="T",
        define={"left": "x < 0.5"},
        equations="T_t = T_xx",
        conditions=["T(x, 0) = x", "T = x on boundary", "jump(T) = dn(T) on left"],
    )
    assert "boundary of a part" in Ednn().objection(problem.statement)
