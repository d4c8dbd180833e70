"""Problems whose deciding detail lies between any few hundred sample points."""

import numpy as np
import pytest
from pytest import approx
from scipy.integrate import quad

from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.compiler.discontinuities.branch_points import singular_places
from pdsl.compiler.enclosure.zeros import coordinate_box, value_range
from pdsl.compiler.gradient_flow import NotAGradientFlow, gradient_flow, reach_of
from pdsl.compiler.lengthscales.bandwidth import highest_mode
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.lengthscales.stratified import nodes_in_every_cell
from pdsl.compiler.scales import field_scales, typical_value
from pdsl.compiler.table_spans import check_table_spans
from pdsl.language.build import parse_expression
from pdsl.language.characteristics import flows_in

LINE = {"x": [0, 1]}
SLAB = {"x": [0, 1], "t": [0, 1]}
SQUARE = {"x": [0, 1], "y": [0, 1]}
PULSE = "if(abs(t - 0.3137) < 0.001, 500, 0)"  # of unit area


def problem(domain, equation, *conditions, **keys):
    return Problem(domain=domain, fields="u", equations=equation, conditions=list(conditions), **keys)


@pytest.mark.parametrize(
    ("domain", "equation", "condition"),
    [
        ({"t": [0, 1]}, f"u' = {PULSE}*(exp(1e-17*u) - 1)*1e17", "u(0) = 1"),
        (
            SQUARE,
            "-laplace(u) = 1 + 1e21*exp(-((x - 0.31)^2 + (y - 0.62)^2)/0.01^2)*(exp(1e-17*(1 + x*y)) - 1)",
            "u = 0 on boundary",
        ),
    ],
)
def test_digits_lost_only_in_a_small_source_are_refused(domain, equation, condition):
    with pytest.raises(ProblemError, match="cancellation"):
        problem(domain, equation, condition).solve("fd")


def test_a_rod_is_not_taken_to_be_as_stiff_as_it_is_thin():
    conditions = ["u(0, y) = 1", "u(1, y) = 2", "u_y(x, 0) = 0", "u_y(x, 0.001) = 0"]
    rod = problem({"x": [0, 1], "y": [0, 0.001]}, "laplace(u) = 1e19*(exp(1e-19*u) - 1)", *conditions)
    with pytest.raises(ProblemError, match="cancellation"):
        rod.solve("fd")


def test_digits_lost_in_the_height_of_a_pulse_are_recovered():
    solution = problem({"t": [0, 1]}, f"u' = {PULSE}*(1 - cos(1e-9*t))*1e18", "u(0) = 0").solve()
    assert solution["u"](t=1) == approx((0.3137**2 + 0.001**2 / 3) / 2, rel=1e-6)


@pytest.mark.parametrize(
    ("source", "places"),
    [
        ("log((x - 0.3)^2)", [0.3]),
        ("(1 - cos(x - 0.3))^0.2", [0.3]),
        ("asin(x)", [1]),
        ("sqrt(sin(pi*x))", [0, 1]),
        ("sqrt(max(0, x - 0.4))", [0.4]),
        ("if(x > 0.7, ((x - 0.5)^2)^0.3, 0)", []),
        ("sqrt(exp(40*x) + 1) + (1 + x)^0.5", []),
    ],
)
def test_branch_points_are_found_wherever_they_lie(source, places):
    statement = problem(LINE, f"-u'' = {source}", "u = 0 on boundary").statement
    assert sorted(singular_places(statement)["x"]) == approx(places, abs=1e-7)


def test_the_grid_is_graded_toward_an_inner_branch_point():
    reading = problem(LINE, "-u'' = log((x - 0.3)^2)", "u = 0 on boundary").solve(tol=1e-6)["u"].read(x=0.5)
    green = quad(lambda s: np.log((s - 0.3) ** 2) * min(s, 0.5) * (1 - max(s, 0.5)), 0, 1, points=[0.3, 0.5])[0]
    assert reading.value == approx(green, abs=2e-7)


@pytest.mark.parametrize(
    ("start", "mode"),
    [
        ("sin(2*pi*x) + 1e-3*exp(-(sin(pi*(y - 0.37))/0.01)^2)*sin(80*pi*x)", 40),
        ("sin(2*pi*x) + 1e-9*cos(162*pi*x)", 81),
        ("x*(1 - x)", np.inf),
    ],
)
def test_the_highest_mode_is_that_of_the_faintest_ripple(start, mode):
    domain = {**SQUARE, "t": [0, 1]}
    statement = problem(domain, "u_t = laplace(u)", f"u(x, y, 0) = {start}", periodic=["x", "y"]).statement
    assert highest_mode(statement, "x", 0.0) == mode


@pytest.mark.parametrize(
    ("domain", "equation", "conditions"),
    [
        (LINE, "(x + 1e-8)*u'' + u' + log(x)*u = -1", ["u(1) = 0"]),
        (
            SQUARE,
            "u_xx + if(abs(y - 0.3113) < 0.0005, 0, 1)*u_x/x + u_yy = -1",
            ["u(1, y) = 0", "u(x, 0) = 0", "u(x, 1) = 0"],
        ),
    ],
)
def test_an_end_that_is_not_singular_all_over_needs_a_condition(domain, equation, conditions):
    with pytest.raises(ProblemError, match="condition"):
        problem(domain, equation, *conditions).solve("fd")


@pytest.mark.parametrize(
    ("speed", "ends"),
    [
        ("sin(pi*x)", []),
        ("-sin(pi*x)*cos(9*t)", []),
        ("exp(40*x)", [0]),
        ("if(abs(t - 0.3113) < 1e-6, -1, 1)", [0, 1]),
    ],
)
def test_inflow_is_told_from_rounding(speed, ends):
    statement = problem(SLAB, "u = x").statement
    assert [end for end in (0, 1) if flows_in(statement, parse_expression(statement, speed), "x", end)] == ends


def flow(equation):
    return problem(SLAB, equation, "u(x, 0) = sin(2*pi*x)", periodic="x").statement


@pytest.mark.parametrize(
    ("equation", "reason"),
    [
        ("u_t = u_xx + if(abs(x - 0.3113) < 1e-4, 1e3, 0)*u_x", "transports"),
        ("u_t = if(x < 0.5, 1, 2)*u_xx", "across a jump"),
        ("u_t = u_xx + if(u_x > 5, 1, 0)", "not linear"),
        ("u_t = convolve(exp(-x^2/0.01) + if(abs(x - 0.3113) < 1e-5, 1e4, 0), u)", "not symmetric"),
    ],
)
def test_a_flaw_in_a_gradient_flow_is_found(equation, reason):
    with pytest.raises(NotAGradientFlow, match=reason):
        gradient_flow(flow(equation))


@pytest.mark.parametrize(
    "linear",
    [
        "diff(if(x < 0.5, 1, 2)*u_x, x)",
        "(2 + sin(2*pi*x)^2)*u_xx + 2*pi*sin(4*pi*x)*u_x",
        "convolve(max(0, 1 - abs(x)/0.1), u)",
    ],
)
def test_a_gradient_flow_is_recognised_in_any_spelling(linear):
    statement = flow(f"u_t = {linear} - u^3")
    assert gradient_flow(statement).force == parse_expression(statement, "-u^3")


def test_a_narrow_source_widens_the_maximum_principle():
    statement = flow("u_t = u_xx + u - u^3 + if(abs(x - 0.3113) < 1e-3, 24, 0)")
    slope = reach_of(statement, gradient_flow(statement), np.array([-1.0, 1.0])).slope
    assert 26 <= slope < 26.5  # at u = 3, where u^3 - u = 24


def test_a_table_is_checked_on_a_thin_ring():
    ring = {"wall": "abs(sqrt((x - 0.5013)^2 + (y - 0.4987)^2) - 0.3) < 1e-8"}
    tables = {"q": {"points": [0, 0.5], "values": [1, 2]}}
    statement = problem(SQUARE, "u = q(x)", region=ring, tables=tables).statement
    with pytest.raises(ProblemError, match=r"needs it at 0\.8"):
        check_table_spans(statement, {}, 1e-4)


def test_a_slanting_strip_gets_nodes_in_proportion_to_its_edges_and_not_to_their_square():
    statement = problem(SQUARE, "u = if(0.37 < x + 0.31*y < 0.3701, 1, 0)").statement
    points, weights = nodes_in_every_cell(statement, statement.equations[0], feature_edges(statement), 16)
    level = points @ [1, 0.31]
    assert len(points) < 100_000
    assert weights[(level > 0.37) & (level < 0.3701)].sum() / weights.sum() == approx(1e-4, rel=0.5)


def test_the_range_of_a_function_holds_its_narrow_peak():
    statement = problem(LINE, "u'' = 0", "u(0) = 0", "u(1) = 0").statement
    peaked = parse_expression(statement, "x + 5*exp(-((x - 0.3137)/1e-6)^2)")
    least, most = value_range(statement, peaked, coordinate_box(statement)).bounds
    assert least == 0
    assert 5.3137 <= most < 5.35


def test_a_mean_counts_a_narrow_peak_of_the_data():
    peak = "exp(-((x - 0.3137)/1e-5)^2)"
    statement = problem(LINE, f"u'' = {peak}", "u(0) = 0", "u(1) = 0").statement
    assert typical_value(statement, parse_expression(statement, peak)) == approx(1e-5 * np.sqrt(np.pi), rel=0.5)


def test_one_strong_pulse_among_hundreds_of_faint_ones_sets_the_scale():
    source = "if(mod(t, 0.002) < 1e-5, 1e-6, 0) + if(abs(t - 0.7011) < 1e-5, 5e4, 0)"
    statement = problem({"t": [0, 1]}, f"u' = {source}", "u(0) = 0").statement
    assert 0.1 < field_scales(statement)["u"].size < 10


def test_an_inner_integral_whose_limit_reaches_a_pulse_only_briefly():
    solution = problem(LINE, "u'' = 0", "u(0) = 1", "u(1) = 1").solve()
    limit = "0.1 + exp(-((x - 0.3137)/0.002)^2)"
    reading = solution[f"integral(integral(if(abs(s - 0.6) < 0.1, u(x), 0), s, 0, {limit}), x, 0, 1)"].read()
    covered = quad(lambda x: np.clip(np.exp(-((x / 0.002) ** 2)) - 0.4, 0, 0.2), -0.004, 0.004, limit=200)[0]
    assert reading.value == approx(covered, rel=1e-5)


def test_the_advice_at_a_degenerate_boundary_leads_to_the_answer():
    """Vialov's profile of an ice sheet."""
    length = 7.5e5
    keys = {"domain": {"x": [0, length]}, "fields": "H", "conditions": ["H'(0) = 0", f"H({length}) = 0"]}
    dome = f"(1 - (x/{length})^2)"
    with pytest.raises(ConvergenceError, match="Kirchhoff"):
        Problem(equations="diff(2.8e-5*H^5*H'^3, x) + 0.2 = 0", guess={"H": f"3000*sqrt{dome}"}, **keys).solve(tol=1e-3)
    transformed = Problem(equations="diff(2.8e-5*(3/8*H')^3, x) + 0.2 = 0", guess={"H": f"2e9*{dome}"}, **keys)
    summit = 2 * (0.2 / 2.8e-5) ** (1 / 3) * length ** (4 / 3)
    assert transformed.solve(tol=1e-3)["H"](x=0) == approx(summit, rel=1e-3)
