"""Stresses in nearly incompressible solids, at axes and at smooth peaks, against closed forms."""

from math import cos, log, sqrt

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import jv, yv

from pdsl import Problem, load
from pdsl.compiler.weak.incompressibility import nearly_incompressible
from pdsl.compiler.weak.plan import weak_plan
from pdsl.solvers import FiniteElements
from pdsl.solvers.methods import choose

pytest.importorskip("ngsolve")

LAMBDA = 4999.0  # over the shear modulus, at a Poisson's ratio of 0.4999
HOOKE = "2*sym(grad(U)) + lam*div(U)*identity"
FINITE_STRAIN = {"F": "identity + grad(U)", "J": "det(F)", "G": "transpose(inv(F))"}
SYMMETRY = ["dot(U, normal) = 0 on box", "cross(normal, dot(S, normal)) = 0 on box"]


def tube(stress=HOOKE, equations="div(S) = 0", load="-normal", lam=LAMBDA, **definitions):
    """A quarter of a thick tube under pressure. By Lamé, its hoop stress at the bore is 5/3 of that."""
    return Problem(
        domain={"x": [0, 2], "y": [0, 2]},
        region={"bore": "x^2 + y^2 > 1", "rim": "x^2 + y^2 < 4"},
        fields=["u", "v"],
        parameters={"lam": lam},
        define={"U": "[u, v]", **definitions, "S": stress},
        equations=equations,
        conditions=[*SYMMETRY, f"dot(S, normal) = {load} on bore", "dot(S, normal) = 0 on rim"],
    )


def assert_right(reading, right, within):
    assert abs(reading.value - right) <= reading.error < within * abs(right)


@pytest.mark.slow
def test_the_stresses_in_rubber_are_right_and_survive_a_file(tmp_path):
    tube(lam=1e7).solve().save(tmp_path / "tube.nc")
    solution = load(tmp_path / "tube.nc")
    assert list(solution.fields) == ["u", "v"]
    assert_right(solution["S[y, y]"].max(), 5 / 3, 0.01)
    assert_right(solution["trace(S)"].read(x=1, y=1), 2 / 3, 2e-3)
    assert_right(solution["integral(S[y, y] on box where y <= 0)"].read(), 1, 1e-5)


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({"lam": 1.5}, 0),
        ({"equations": "laplace(U) + (lam + 1)*grad(div(U)) = 0"}, 1),
        (
            {"equations": ["(lam + 2)*u_xx + u_yy + (lam + 1)*v_xy = 0", "0 = (lam + 2)*v_yy + v_xx + (lam + 1)*u_xy"]},
            1,
        ),
        ({"stress": f"(1 + 0.2j)*({HOOKE})"}, 2),
        ({"stress": "2*sym(grad(U)) + div(U)*identity + lam*[[u_x, 0], [0, v_y]]"}, 0),
    ],
)
def test_a_large_bulk_modulus_is_found_however_it_is_written(keys, count):
    assert len(nearly_incompressible(weak_plan(tube(**keys).statement))) == count


def test_a_free_surface_adds_no_terms_of_rounding():
    problem = tube(f"if(x < y, 140e3, 100e3)/(1 + lam)*({HOOKE})", load="0", lam=0.3)
    form = FiniteElements().discretise(problem.statement, 1e-3).form
    assert not [part.terms for part in form.equations if part.sign]


@pytest.mark.slow
def test_warm_rubber_that_is_bonded_to_steel():
    shear, lame, growth, joint = np.array([1, 8e4]), np.array([LAMBDA, 1.2e5]), 1e-4 * (3 * LAMBDA + 2), 1.5

    def radial(material, radius):
        """The radial stress of u = A r + B/r, by A and by B."""
        return np.array([2 * (lame + shear)[material], -2 * shear[material] / radius**2])

    matrix = [[*radial(0, 1), 0, 0], [0, 0, *radial(1, 2)], [*radial(0, joint), *-radial(1, joint)]]
    matrix.append([joint, 1 / joint, -joint, -1 / joint])
    rubber, steel = np.linalg.solve(matrix, [growth - 1, 0, growth, 0]).reshape(2, 2) * [1, -1]
    stress = f"if(x^2 + y^2 < 2.25, {HOOKE} - {growth}*identity, 1.6e5*sym(grad(U)) + 1.2e5*div(U)*identity)"
    hoop = tube(stress).solve()["S[y, y]"]
    assert hoop(x=1.2, y=0) == pytest.approx(radial(0, 1.2) @ rubber - growth, rel=1e-5)
    assert hoop(x=1.8, y=0) == pytest.approx(radial(1, 1.8) @ steel, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("nu", [0.3, 0.4999])
def test_the_extreme_stresses_at_a_void_in_a_body_of_revolution(nu):
    solution = Problem(
        domain={"r": [0, 50], "z": [0, 50]},
        coordinates="cylindrical",
        region={"void": "r^2 + z^2 > 1"},
        fields=["u", "w"],
        parameters={"lam": 2 * nu / (1 - 2 * nu)},
        define={"U": "[u, w]", "S": HOOKE, "f": "dot(S, normal)"},
        equations="div(S) = 0",
        conditions=[
            "w(r, 0) = 0",
            "S[r, z] = 0 on box where z <= 0",
            "f = [0, normal[z]] on box where z > 0",
            "f = 0 on void",
        ],
    ).solve()
    # J. N. Goodier, J. Appl. Mech. 55 (1933)
    assert_right(solution["S[z, z]"].max(), (27 - 15 * nu) / (14 - 10 * nu), 0.05)
    assert_right(solution["S[r, r]"].min(), -(3 + 15 * nu) / (14 - 10 * nu), 0.03)
    assert solution["S[z, z]"](r=0, z=25) == pytest.approx(1, abs=1e-3)
    assert abs(solution["u"](r=0, z=1.3)) < 1e-14
    assert solution["integral(S[z, z] on box where z >= 50)"]() == pytest.approx(np.pi * 50**2, rel=1e-6)


@pytest.mark.slow
def test_the_peak_at_a_small_void_in_rubber_is_finite():
    nu = 0.4999
    solution = Problem(
        domain={name: [0, 50] for name in "xyz"},
        region={"void": "x^2 + y^2 + z^2 > 1"},
        fields=["u", "v", "w"],
        parameters={"lam": 2 * nu / (1 - 2 * nu)},
        define={"U": "[u, v, w]", "S": HOOKE, "f": "dot(S, normal)"},
        equations="div(S) = 0",
        conditions=[
            *(f"{condition} where x <= 0 or y <= 0 or z <= 0" for condition in SYMMETRY),
            "f = [0, 0, normal[z]] on box where x >= 50 or y >= 50 or z >= 50",
            "f = 0 on void",
        ],
    ).solve()
    assert_right(solution["S[z, z]"].max(), (27 - 15 * nu) / (14 - 10 * nu), 0.05)


def test_the_breathing_mode_of_a_rubber_tube():
    def radial(omega, radius):
        wave = omega / sqrt(LAMBDA + 2)
        return [(LAMBDA + 2) * wave * f(0, wave * radius) - 2 * f(1, wave * radius) / radius for f in (jv, yv)]

    problem = Problem(
        domain={"r": [1, 2], "z": [0, 0.2]},
        coordinates="cylindrical",
        fields=["u", "w"],
        eigenvalue="omega",
        parameters={"lam": LAMBDA},
        define={"U": "[u, w]", "S": HOOKE},
        equations="div(S) + omega^2*U = 0",
        conditions=["S[r, z] = 0 on box", "S[r, r] = 0 on box where r <= 1 or r >= 2", "w = 0 on box where 1 < r < 2"],
    )
    mode = problem.solve()
    omega = brentq(lambda own: np.linalg.det([radial(own, 1), radial(own, 2)]), 1, 2)
    assert mode["omega"].read().value == pytest.approx(omega, rel=1e-6)
    # The bore is free, so its hoop strain of one takes twice the shear modulus along the axis, and twice that around.
    assert mode["S[z, z]"](r=1, z=0.1) == pytest.approx(2 * LAMBDA / (LAMBDA + 2), rel=1e-4)


@pytest.mark.slow
def test_rubber_on_a_box_goes_to_finite_elements_and_has_the_right_stress_from_the_start():
    problem = Problem(
        domain={"x": [0, 1], "y": [0, 1], "t": [0, 1]},
        fields=["u", "v"],
        parameters={"lam": LAMBDA},
        define={
            "U": "[u, v]",
            "W": "[sin(x)*(cos(y) + 1/lam), -cos(x)*sin(y)]*cos(t)",
            "S": HOOKE,
            "right": HOOKE.replace("U", "W"),
        },
        equations="U_tt - div(S) = -W - div(right)",
        conditions=[
            "U = W on box where x <= 0",
            "dot(S - right, normal) = 0 on box where x > 0",
            "U(x, y, 0) = W",
            "U_t(x, y, 0) = 0",
        ],
    )
    assert choose(problem.statement, "auto").name == "fem"
    times = np.array([0, 0.01, 0.7])
    right = (2 * cos(0.3) + 1 + 2 / LAMBDA) * cos(0.6) * np.cos(times)
    assert problem.solve()["S[x, x]"](x=0.6, y=0.3, t=times) == pytest.approx(right, rel=1e-5)


@pytest.mark.slow
def test_a_rubber_ball_is_inflated_as_green_and_shield_found():
    bore = 1.2
    rim = (7 + bore**3) ** (1 / 3) / 2  # as stretches
    pressure = 2 * (1 / rim + rim**-4 / 4 - 1 / bore - bore**-4 / 4)
    solution = Problem(
        domain={"r": [0, 2], "z": [0, 2]},
        coordinates="cylindrical",
        region={"bore": "r^2 + z^2 > 1", "rim": "r^2 + z^2 < 4"},
        fields=["u", "w"],
        define={"U": "[u, w]", **FINITE_STRAIN, "S": "J^(-2/3)*(F - inner(F, F)/3*G) + 5000*(J - 1)*J*G"},
        equations="div(S) = 0",
        conditions=[
            "w(r, 0) = 0",
            "S[r, z] = 0 on box where z <= 0",
            f"dot(S, normal) = -{pressure}*J*dot(G, normal) on bore",
            "dot(S, normal) = 0 on rim",
        ],
    ).solve(tol=1e-3)
    assert solution["w"](r=0, z=1) == pytest.approx(bore - 1, rel=1e-3)
    assert solution["dot(S, transpose(F))[z, z]"](r=2, z=0) == pytest.approx(rim**2 - rim**-4, rel=1e-3)


@pytest.mark.slow
def test_a_neo_hookean_tube_swells_as_rivlin_found():
    bore = 1.3
    rim = sqrt(3 + bore**2)
    pressure = log(2 * bore / rim) + (bore**2 - 1) / 2 * (bore**-2 - rim**-2)
    solution = tube("F - G + lam*log(J)*G", load=f"-{pressure}*J*dot(G, normal)", lam=1e5, **FINITE_STRAIN).solve()
    assert solution["u"](x=1, y=0) == pytest.approx(bore - 1, rel=1e-4)
    assert solution["dot(S, transpose(F))[y, y]"](x=2, y=0) == pytest.approx(rim**2 / 4 - 4 / rim**2, rel=1e-3)
