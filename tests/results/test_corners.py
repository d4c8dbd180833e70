"""Singular corners and consistent fluxes, of solutions that the finite element method finds."""

from math import pi, tanh

import numpy as np
import pytest

import pdsl
from pdsl.numerics.wedge import Sector, least_exponents

pytest.importorskip("ngsolve")

FREE = np.zeros((0, 2))
HELD = np.eye(2)
SQUARE = {"x": [0, 1], "y": [0, 1]}
SOLID = {
    "fields": ["u", "v"],
    "define": {"U": "[u, v]", "S": "2*sym(grad(U)) + 1.5*div(U)*identity"},
    "equations": "div(S) = 0",
}


def elastic(lame):
    unit = np.eye(2)
    pairs = [np.einsum(indices, unit, unit) for indices in ("ia,jb->iajb", "ij,ab->iajb", "ib,aj->iajb")]
    return lame * pairs[0] + pairs[1] + pairs[2]


def conducting(conductivity):
    return conductivity * np.eye(2)[None, :, None, :]


@pytest.mark.parametrize(
    ("opening", "stiffness", "walls", "exponent"),
    [
        (1.5 * pi, conducting(1), [np.eye(1)] * 2, 2 / 3),
        (pi, conducting(1), [np.eye(1), np.zeros((0, 1))], 1 / 2),
        (pi / 2, conducting(1), [np.eye(1), np.zeros((0, 1))], 1),
        (1.5 * pi, elastic(1.5), [FREE, FREE], 0.5445),  # Williams's notch: sin(3 pi e/2) = e
        (2 * pi, elastic(1.5), [FREE, FREE], 0.5),
        (pi / 2, elastic(1.5), [HELD, FREE], 0.7112),  # Poisson's ratio 0.3, in plane strain
        (pi / 2, elastic(1.5), [HELD[1:], FREE], 1),
        (1.5 * pi, elastic(1e4), [HELD, HELD], 0.5445),  # Stokes flow has the notch's equation
    ],
)
def test_the_exponent_of_a_wedge(opening, stiffness, walls, exponent):
    assert least_exponents([Sector((0, opening), (0, 1), stiffness)], walls) == pytest.approx(exponent, abs=2e-4)


def test_the_exponent_of_a_checkerboard():
    sectors = [Sector((k * pi / 2, (k + 1) * pi / 2), (k, (k + 1) % 4), conducting(5 ** (k % 2))) for k in range(4)]
    assert least_exponents(sectors, [np.zeros((0, 1))] * 4) == pytest.approx(4 / pi * np.arctan(5**-0.5))


def solved(tol=1e-3, **keys):
    return pdsl.Problem(**keys).solve("fem", tol=tol)


@pytest.fixture(scope="module")
def clamped():
    free = "dot(S, normal) = [0, -1] on box where x > 0"
    return solved(domain=SQUARE, conditions=["U = 0 on box where x <= 0", free], **SOLID)


def test_a_clamped_corner_has_no_peak_stress(clamped):
    for peak, corner in ((clamped["S[x, x]"].max(), 1), (clamped["S[x, x]"].min(), 0)):
        assert abs(peak.value) == peak.error == np.inf
        assert peak.at == pytest.approx({"x": 0, "y": corner})
        assert "singular" in repr(peak) and "distance^-0.29" in repr(peak)
    assert "the stress has no finite peak" in repr(clamped)
    assert clamped["S[x, x]"].read(x=0, y=1).error == np.inf


def test_all_else_in_a_clamped_plate_has_a_finite_error(clamped):
    assert clamped["u"].read(x=0, y=1).error < 1e-2
    assert clamped["S[x, x]"].max(x=0.5).error < 0.1
    assert clamped["if(x > 0.2, S[x, x], 0)"].max().error < 0.1


def test_reactions_balance_the_load_in_spite_of_singular_corners(clamped):
    force = clamped["integral(dot(S, normal)[y] on box where x <= 0)"].read()
    moment = clamped["integral(y*S[x, x] on box where x <= 0)"].read()
    assert force.value == pytest.approx(3, abs=1e-6)
    assert abs(moment.value - 2) < moment.error < 1e-3


@pytest.mark.slow
def test_a_re_entrant_corner_is_singular_only_if_the_solution_excites_it():
    shape = {"domain": SQUARE, "region": {"notch": "x < 0.5 or y < 0.5"}, "fields": "T"}
    heated = solved(equations="laplace(T) = -1", conditions="T = 0 on boundary", **shape)
    peak = heated["norm(grad(T))"].max()
    assert peak.value == np.inf and peak.at == pytest.approx({"x": 0.5, "y": 0.5})
    assert heated["integral(dn(T) on boundary)"].read().value == pytest.approx(-0.75, abs=1e-8)
    smooth = solved(equations="laplace(T) = 0", conditions="T = x^2 - y^2 on boundary", **shape)
    assert smooth["T_x"].max().value == pytest.approx(2) and "singular" not in repr(smooth)


def test_the_flux_beside_a_jump_in_temperature_is_not_finite():
    conditions = ["T = 1 on box where y <= 0", "T = 0 on box where y > 0"]
    plate = solved(1e-2, domain=SQUARE, fields="T", equations="laplace(T) = 0", conditions=conditions)
    assert plate["integral(dn(T) on box where y <= 0)"].read().error == np.inf
    far = plate["integral(-dn(T) on box where y >= 1)"].read()
    assert far.value == pytest.approx(sum(8 / (n * pi * np.sinh(n * pi)) for n in (1, 3, 5)), abs=far.error)
    assert far.error < 1e-2


def test_a_flux_converges_twice_as_fast_as_the_gradient():
    conditions = ["T(0, y) = 1", "dn(T) = 0 on box where x > 0"]
    fin = solved(1e-2, domain=SQUARE, fields="T", equations="laplace(T) = 100*T", conditions=conditions)
    right = 10 * tanh(10)
    y, weights = np.polynomial.legendre.leggauss(50)
    direct = -weights @ fin["T_x"](x=0, y=(y + 1) / 2) / 2
    assert abs(fin["integral(-T_x, y, 0, 1)"](x=0) - right) < 0.05 * abs(direct - right)
