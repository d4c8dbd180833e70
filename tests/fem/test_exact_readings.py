"""Problems that the elements solve exactly, so that any error is one of the lowering or of a reading."""

import math

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import j0, j1, jn_zeros

from pdsl import Problem, ProblemError
from pdsl.solvers import FiniteElements

pytest.importorskip("ngsolve")

SQUARE = {"x": [0, 1], "y": [0, 1]}
INSULATED = ["u_y(x, 0) = 0", "u_y(x, 1) = 0"]


def solved(equations, conditions, domain=SQUARE, fields="u", tol=1e-2, **keys):
    problem = Problem(domain=domain, fields=fields, equations=equations, conditions=conditions, **keys)
    return problem.solve(FiniteElements(size=1.0), tol=tol)


def assert_reads(reading, true):
    assert abs(reading.value - true) <= reading.error + 1e-12 < 1e-3


def test_a_flux_is_right_where_the_axis_is_written_out():
    solution = solved("u_xx + u_x/x + u_yy = -4", ["u(1, y) = 0", "u_x(0, y) = 0", *INSULATED])
    assert_reads(solution["integral(u_x on box where x >= 1)"].read(), -2)
    assert_reads(solution["u_x"].mean(x=1), -2)


def test_a_readings_own_switch_is_not_taken_for_an_interface_beside_it():
    solution = solved("div(if(x < 0.5, 3, 1)*grad(u)) = 0", ["u(0) = 0", "u(1) = 1"], {"x": [0, 1]})
    assert_reads(solution["integral(1 where x < 0.502)"].read(), 0.502)
    assert_reads(solution["if(x < 0.52, u, 0)"].max(), 0.28)
    assert_reads(solution["if(2*x < 1, 3, 1)*u_x"].max(), 1.5)


@pytest.mark.parametrize(
    "integral", ["integral(u where x < 0.5)", "integral(integral(if(x < 0.5, u, 0), x, 0, 1), y, 0, 1)"]
)
def test_a_condition_may_hold_an_integral_over_part_of_the_volume(integral):
    solution = solved("laplace(u) = 0", ["u(0, y) = 0", f"u(1, y) = 1 + {integral}", *INSULATED])
    assert solution["u"](x=1, y=0.5) == pytest.approx(8 / 7)


def test_a_function_at_minus_one_and_at_minus_two_does_not_cancel():
    solution = solved("u_xx = (exp(-1) - exp(-2))*x", ["u(0) = 0", "u_x(0.5) = 0"], {"x": [0, 0.5]})
    assert solution["u"](x=0.5) == pytest.approx((math.exp(-2) - math.exp(-1)) / 24)


def test_a_layer_with_contact_resistance_is_periodic_around_it():
    conditions = ["jump(u) = dn(u) on layer", "integral(u) = 0"]
    keys = {"domain": {"x": [0, 1]}, "periodic": "x"}
    solution = solved("laplace(u) = if(layer, 2, -2)", conditions, define={"layer": "0.25 < x < 0.75"}, **keys)
    assert solution["u - u(0)"](x=[0.2, 0.5, 0.8]) == pytest.approx([-0.04, -0.625, -0.04])
    with pytest.raises(ProblemError, match="only one end of a periodic coordinate"):
        solved("laplace(u) = if(layer, 2, -2)", conditions, define={"layer": "x > 0.5"}, **keys)


def test_a_field_without_derivatives_may_jump_where_a_coordinate_wraps_around():
    equations = ["laplace(u) = q", "q = u + if(x < 0.5, -1, 1)"]
    solution = solved(equations, INSULATED, fields=["u", "q"], periodic="x")
    assert solution["q"](x=[0.001, 0.999], y=0.5) == pytest.approx([-1, 1], rel=1e-3)


@pytest.mark.slow
def test_a_named_flux_diverges_at_a_jump_in_the_data_also_beside_a_term_that_is_not_local():
    equations = ["laplace(u) = integral(u)", "q = -u_x"]
    solution = solved(equations, ["u(0, y) = 1", "u = 0 on box where x > 0"], fields=["u", "q"], tol=0.1)
    assert solution["integral(q on box where x <= 0)"].read().error == math.inf


@pytest.mark.slow
def test_a_flux_can_be_integrated_over_a_surface_and_then_over_time():
    solution = solved("u_t = laplace(u)", ["u(x, y, 0) = x^2", "u = x^2 + 2*t on box"], SQUARE | {"t": [0, 1]})
    assert_reads(solution["integral(integral(dn(u) on box), t, 0, 1)"].read(), 2)


@pytest.mark.slow
def test_the_energy_of_a_point_source_is_infinite_and_that_away_from_it_is_not():
    solution = solved("laplace(u) = delta(x - 0.5)*delta(y - 0.5)", "u = 0 on box")
    assert solution["integral(u_x^2 + u_y^2)"].read().error == math.inf
    assert solution["integral(u_x^2 + u_y^2 where x < 0.25)"].read().error < 1e-3
    assert_reads(solution["integral(u_x)"].read(), 0)


@pytest.mark.slow
def test_the_energy_under_a_point_load_is_infinite_and_its_flux_is_not():
    solution = solved("laplace(u) = 0", ["u_y(x, 1) = delta(x - 0.4)", "u = 0 on box where y < 1"], tol=1e-3)
    assert solution["integral(u_x^2 + u_y^2)"].read().error == math.inf
    assert solution["integral(u_x(x, 1)^2, x, 0, 1)"].read().error == math.inf
    assert solution["integral(u_x^2 + u_y^2 where y < 0.5)"].read().error < 1e-3
    assert_reads(solution["integral(u_y(x, 1), x, 0, 1)"].read(), 1)


def test_a_conductivity_that_varies_in_one_round_material_needs_no_fine_mesh():
    solution = Problem(
        domain={"x": [-2, 2], "y": [-2, 2]},
        region={"rim": "x^2 + y^2 < 4"},
        fields="T",
        define={"core": "x^2 + y^2 < 1", "k": "if(core, 1/(1 + T), 16)"},
        equations="div(k*grad(T)) + if(core, 2, 0) = 0",
        conditions="T = 0 on rim",
    ).solve()
    assert solution["T"](x=0, y=0) == pytest.approx((1 + math.log(2) / 16) * math.exp(0.5) - 1, rel=1e-4)
    assert solution.report.details["unknowns"] < 20_000


@pytest.mark.slow
def test_the_error_at_the_centre_of_a_disc_is_not_hidden_by_symmetry():
    solution = Problem(
        domain={"x": [-0.15, 0.15], "y": [-0.15, 0.15], "t": [0, 36000]},
        region={"rim": "x^2 + y^2 < 0.15^2"},
        fields="T",
        equations="2e6*T_t = 0.3*laplace(T)",
        conditions=["T(x, y, 0) = 5", "-0.3*dn(T) = 20*(T - 90) on rim"],
    ).solve()
    brackets = zip([0, *jn_zeros(1, 19)], jn_zeros(0, 20))
    z = np.array([brentq(lambda z: z * j1(z) - 10 * j0(z), *ends) for ends in brackets])
    true = 90 - 85 * np.sum(2 * j1(z) / z / (j0(z) ** 2 + j1(z) ** 2) * np.exp(-(z**2) / 15))
    assert_reads(solution["T"].read(x=0, y=0, t=10_000), true)
