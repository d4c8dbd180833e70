"""First-order laws against their exact entropy solutions."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import brentq

from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.solvers import FiniteVolumes
from pdsl.solvers.base import Task

WATER = ["h_t + q_x = 0", "q_t + diff(q^2/h + h^2/2, x) = -h*diff(b, x)"]
GAS = ["rho_t + diff(rho*u, x) = 0", "diff(rho*u, t) + diff(rho*u^2 + p, x) = 0", "E_t + diff(u*(E + p), x) = 0"]
DRAWN = settings(max_examples=8, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def problem(equations, conditions, fields="u", x=(-1, 1), t=1, **keys):
    return Problem(domain={"x": [*x], "t": [0, t]}, fields=fields, equations=equations, conditions=conditions, **keys)


def assert_right(solution):
    """The true error is within tol, the estimate does not deny it, and the totals balance to rounding."""
    assert solution.true_error < min(solution.report.tol, 1.3 * solution.error_estimate)
    assert (solution.report.details["imbalance"] or 0) < 1e-10


def mean_error(values, exact):
    return np.abs(values - exact).mean() / np.abs(exact - exact.mean()).mean()


def grid(x, t):
    return np.meshgrid(np.linspace(*x, 1501), (np.arange(12) + 0.5) / 12 * t)


@pytest.mark.slow
@DRAWN
@given(
    st.lists(st.integers(-4, 4), min_size=4, max_size=4).filter(lambda c: any(c[1:])),
    st.permutations([-1, -0.4, 0.3, 1]),
)
def test_any_flux_gives_oshers_solution(coefficients, states):
    """At the speed s, the entropy solution is the state between the two at which f(u) - s*u is extreme."""
    left, right = states[:2]
    between = np.linspace(left, right, 2001)
    flux = np.polyval([*coefficients[::-1], 0], between)
    reach = round(1.2 * np.abs(np.gradient(flux, between)).max(), 2)
    solution = problem(
        "u_t + diff(a*u + b*u^2 + c*u^3 + d*u^4, x) = 0",
        [f"u(x, 0) = if(x < 0, {left}, {right})", f"u({-reach}, t) = {left}", f"u({reach}, t) = {right}"],
        x=(-reach, reach),
        parameters=dict(zip("abcd", coefficients)),
    ).solve("fv", tol=4e-3)
    x, t = grid((-reach, reach), 1)
    exact = [between[np.argmin(np.sign(right - left) * (flux - np.outer(own, between)), axis=1)] for own in x / t]
    values = solution["u"](x=x, t=t)
    assert mean_error(values, np.array(exact)) < 5e-3
    assert min(left, right) - 1e-11 <= values.min() <= values.max() <= max(left, right) + 1e-11
    assert solution.report.details["imbalance"] < 1e-12


def riemann_depth(left, right, speed):
    """The exact depth of shallow water with g = 1, from (depth, velocity) on either side."""

    def change(h, side):
        return 2 * (h**0.5 - side**0.5) if h <= side else (h - side) * np.sqrt((h + side) / (2 * h * side))

    middle = brentq(lambda h: change(h, left[0]) + change(h, right[0]) + right[1] - left[1], 1e-9, 50)
    velocity = left[1] - change(middle, left[0])

    def one_side(h, u, s):
        if middle > h:
            return np.where(s < u - np.sqrt(middle * (middle + h) / (2 * h)), h, middle)
        return np.clip((u + 2 * h**0.5 - s) / 3, middle**0.5, h**0.5) ** 2

    return np.where(speed < velocity, one_side(*left, speed), one_side(right[0], -right[1], -speed))


@pytest.mark.slow
@DRAWN
@given(*[st.tuples(st.sampled_from([0.2, 0.5, 1, 2]), st.sampled_from([-0.8, 0, 0.3, 0.8]))] * 2)
def test_any_riemann_problem_of_shallow_water(left, right):
    start = [f"h(x, 0) = if(x < 0, {left[0]}, {right[0]})", f"q(x, 0) = h*if(x < 0, {left[1]}, {right[1] + 0.05})"]
    ends = [f"{name}_x = 0 on boundary" for name in "hq"]
    solution = problem(WATER, start + ends, ["h", "q"], t=0.35, define={"b": 0}).solve("fv", tol=1e-2)
    x, t = grid((-1, 1), 0.35)
    assert mean_error(solution["h"](x=x, t=t), riemann_depth(left, (right[0], right[1] + 0.05), x / t)) < 1e-2
    assert solution.report.details["imbalance"] < 1e-12


def test_a_dam_breaks_onto_a_dry_bed():
    """Ritter's solution."""
    solution = problem(
        WATER,
        ["h(x, 0) = if(x < 0, 1, 0)", "q(x, 0) = 0", "q = 0 on boundary"],
        ["h", "q"],
        t=0.4,
        define={"b": 0, "c": "min(max((2 - x/(t + 1e-30))/3, 0), 1)"},
        exact={"h": "c^2", "q": "2*c^2*(1 - c)"},
    ).solve(tol=3e-2)
    assert_right(solution)
    assert solution.fields["h"].values.min() >= 0
    assert solution["integral(h)"](t=[0.2, 0.4]) == approx(1, abs=1e-12)


def test_still_water_around_an_island_stays_still():
    start = ["h(x, 0) = max(0.1 - b, 0)", "q(x, 0) = 0", "q = 0 on boundary"]
    solution = problem(WATER, start, ["h", "q"], t=3, define={"b": "max(0, 0.2 - x^2)"}).solve("fv", tol=1e-2)
    assert np.abs(solution.fields["q"].values).max() < 1e-14


@pytest.mark.slow
def test_a_near_vacuum_keeps_its_pressure_positive():
    start = ["rho(x, 0) = 1", "u(x, 0) = 2*sign(x)", "p(x, 0) = 0.4"]
    ends = [f"{name}_x = 0 on boundary" for name in ("rho", "u", "p")]
    keys = {"define": {"E": "p/(gamma - 1) + rho*u^2/2"}, "parameters": {"gamma": 1.4}}
    solution = problem(GAS, start + ends, ["rho", "u", "p"], t=0.3, **keys).solve(tol=1e-2)
    assert solution.fields["p"].values.min() > 0
    assert solution["p"](x=0.05, t=0.3) == approx(0.00189, abs=1e-3)


@pytest.mark.slow
def test_nohs_implosion_in_a_sphere():
    solution = Problem(
        domain={"r": [0, 1], "t": [0, 0.6]},
        coordinates="spherical",
        fields=["rho", "u", "p"],
        define={"E": "1.5*p + rho*u^2/2"},
        equations=[
            "rho_t + div([rho*u]) = 0",
            "diff(rho*u, t) + div([rho*u^2]) + p_r = 0",
            "E_t + div([u*(E + p)]) = 0",
        ],
        conditions=[
            "rho(r, 0) = 1",
            "u(r, 0) = -1",
            "p(r, 0) = 1e-6",
            "rho(1, t) = (1 + t)^2",
            "u(1, t) = -1",
            "p(1, t) = 1e-6",
        ],
        exact={"rho": "if(r < t/3, 64, (1 + t/r)^2)", "u": "if(r < t/3, 0, -1)"},
    ).solve("fv", tol=0.1)
    assert_right(solution)


@pytest.mark.parametrize(
    ("equation", "conditions", "exact"),
    [
        ("u_t + u*u_x = 0", ["u(x, 0) = if(x < 0, 1, 0)", "u(-1, t) = 1"], "if(x < t/2, 1, 0)"),
        ("u*u_t + u^2*u_x = 0", ["u(x, 0) = if(x < -0.9, 2, 1)", "u(-1, t) = 2"], "if(x + 0.9 < 14/9*t, 2, 1)"),
        ("diff(u + 2*u/(1 + u), t) + u_x = 0", ["u(x, 0) = 0", "u(-1, t) = 1"], "if(x + 1 < t/2, 1, 0)"),
        ("u_t + x*u_x = -u", ["u(x, 0) = if(abs(x) < 0.3, 1, 0)"], "exp(-t)*if(abs(x) < 0.3*exp(t), 1, 0)"),
        (
            "u_t + diff(u*(1 - u), x) = 0",
            ["u(x, 0) = 0.5", "u*(1 - u) = 0 on boundary"],
            "if(x < t/2 - 1, 0, if(x > 1 - t/2, 1, 0.5))",
        ),
    ],
)
def test_the_form_as_written_decides_the_answer(equation, conditions, exact):
    assert_right(problem(equation, conditions, exact={"u": exact}).solve("fv", tol=3e-2))


def test_sound_is_reflected_as_the_impedances_say():
    pulse = "if(-0.6 < {} < -0.3, 1, 0)".format
    solution = problem(
        ["p_t + if(x < 0, 1, 100)*u_x = 0", "if(x < 0, 1, 400)*u_t + p_x = 0"],
        [f"p(x, 0) = {pulse('x')}", f"u(x, 0) = {pulse('x')}", "u = 0 on boundary"],
        ["p", "u"],
        t=0.7,
        exact={"p": f"if(x < 0, {pulse('x - t')} + 199/201*{pulse('-x - t')}, 400/201*{pulse('2*x - t')})"},
    ).solve(tol=6e-2)
    assert_right(solution)


def test_a_struck_string_keeps_no_spike():
    conditions = ["u(x, 0) = 0", "u_t(x, 0) = if(abs(x) < 1e-3, 500, 0)", "u = 0 on boundary"]
    solution = problem("u_tt = u_xx", conditions, t=0.5).solve("fv", tol=5e-2)
    assert solution["u"](x=[0, 0.1, 0.8], t=0.5) == approx([0.5, 0.5, 0], abs=1e-3)


def test_the_scheme_is_of_second_order_where_the_solution_is_smooth():
    statement = problem("u_t + u*u_x = 0", "u(x, 0) = 1 + sin(pi*x)/2", t=0.3, periodic="x").statement
    x = np.linspace(-1, 1, 400)
    exact = np.ones_like(x)
    for _ in range(60):
        exact = 1 + np.sin(np.pi * (x - 0.3 * exact)) / 2
    first = FiniteVolumes().discretise(statement, 1e-3)
    fields = (first.refined_by(ratio, {}).march(Task(1e-3)).fields["u"] for ratio in (2, 4))
    coarse, fine = (mean_error(field.at([x, 0.3 + 0 * x]), exact) for field in fields)
    assert coarse / fine > 3.6


@pytest.mark.slow
@pytest.mark.parametrize(("axes", "tol"), [("xy", 0.06), ("xyz", 0.2)])
def test_a_box_is_carried_in_more_dimensions(axes, tol):
    def box(shift):
        return f"if({' and '.join(f'0.1 < {axis} - {shift} < 0.6' for axis in axes)}, 1, 0)"

    solution = Problem(
        domain={**{axis: [0, 1] for axis in axes}, "t": [0, 0.3]},
        periodic=[*axes],
        fields="u",
        equations=f"u_t + {' + '.join(f'u_{axis}' for axis in axes)} = 0",
        conditions=f"u({', '.join(axes)}, 0) = {box(0)}",
        exact={"u": box("t")},
    ).solve(tol=tol)
    assert_right(solution)
    assert solution.fields["u"].values.max() < 1 + 1e-11


def test_an_inflow_without_a_condition_is_refused():
    with pytest.raises(ProblemError, match="flows in through x = 1"):
        problem("u_t + u*u_x = 0", ["u(x, 0) = if(x < 0, 1, -1.5)", "u(-1, t) = 1"]).solve(tol=5e-2)


def test_a_condition_at_an_outflow_is_noted():
    solution = problem("u_t + diff(u^2/2, x) = 0", ["u(x, 0) = if(x < 0, 2, 1)", "u(-1, t) = 2", "u(1, t) = 0"]).solve(
        tol=5e-2
    )
    assert "waves leave through x = 1" in solution.report.notes[0]


@pytest.mark.slow
def test_a_square_pulse_on_a_string_splits_in_two():
    pulse = "if(abs({}) < 0.21, 1, 0)".format
    conditions = [f"u(x, 0) = {pulse('x')}", "u_t(x, 0) = 0", "u = 0 on boundary"]
    exact = {"u": f"({pulse('x - t')} + {pulse('x + t')})/2"}
    solution = problem("u_tt = u_xx", conditions, t=0.7, exact=exact).solve(tol=2e-2)
    assert_right(solution)
    assert solution["u"](x=0.21, t=0.7) == approx(0, abs=1e-3)


@pytest.mark.parametrize("pressure", ["h*diff(h + b, x)", "h*h_x + h*diff(b, x)"])
def test_a_pressure_may_be_written_as_the_slope_of_the_surface(pressure):
    keys = {"fields": ["h", "q"], "t": 0.5, "define": {"b": "max(0, 0.2 - (x - 0.3)^2)"}}
    start = ["h(x, 0) = if(x < 0, 1, 0.4) - b", "q(x, 0) = 0", "q = 0 on boundary"]
    ours, theirs = (
        FiniteVolumes().discretise(problem(equations, start, **keys).statement, 1e-2).march(Task(1e-2)).fields["h"]
        for equations in ([WATER[0], f"q_t + diff(q^2/h, x) + {pressure} = 0"], WATER)
    )
    assert ours.values == approx(theirs.values, abs=1e-12)


def test_a_step_in_the_bed_is_refused():
    start = ["h(x, 0) = if(x < 0, 1, 0.4)", "q(x, 0) = 0", "q = 0 on boundary"]
    with pytest.raises(ProblemError, match="Give the jump a width"):
        problem(WATER, start, ["h", "q"], define={"b": "if(x < 0.3, 0, 0.1)"}).solve("fv")


def test_a_plucked_string_has_its_slope_at_the_bridge():
    conditions = ["u(x, 0) = min(x/0.2, (1 - x)/0.8)", "u_t(x, 0) = 0", "u = 0 on boundary"]
    solution = problem("u_tt = u_xx", conditions, x=(0, 1)).solve("fv", tol=5e-3)
    assert solution["u_x"](x=0, t=[0.1, 0.6]) == approx([5, -1.25], rel=0.01)
    assert solution["u_xx"](x=0, t=0.6) == approx(0, abs=0.1)
    reading = solution["integral(u_x(0, t)^2, t, 0, 1)"].read()
    assert reading.value == approx(0.2 * 25 + 0.8 * 1.25**2, abs=reading.error) and reading.error < 3


def test_slopes_at_the_sides_and_faint_rates_are_within_their_errors():
    conditions = ["u(x, 0) = 0", "u(0, t) = 1 + 0.002*sin(60*t)"]
    solution = problem("u_t + 2*u_x = 0", conditions, x=(0, 1)).solve("fv", tol=1e-2)
    rate = solution["u_t"].read(x=0, t=np.pi / 6)
    assert rate.value == approx(0.12, abs=rate.error)
    decaying = problem("u_t + 2*u_x = -u", ["u(x, 0) = 0", "u(0, t) = 1"], x=(0, 1)).solve("fv", tol=1e-2)
    assert decaying["u_x"](x=[0, 1], t=0.9) == approx(-np.exp([0, -0.5]) / 2, rel=0.01)


def test_the_slope_of_a_shock_has_no_finite_error():
    solution = problem("u_t + u*u_x = 0", ["u(x, 0) = if(x < 0, 1, 0)", "u(-1, t) = 1"]).solve(tol=1e-2)
    assert solution["abs(u_x)"].max(t=1).error == solution["integral(u_x^2)"].read(t=1).error == np.inf
    assert solution["integral(abs(u_x))"].read(t=1).error < 0.01


@pytest.mark.slow
def test_a_velocity_is_uncertain_as_far_as_a_dry_front_lags():
    equations = ["h_t + diff(h*u, x) = 0", "diff(h*u, t) + diff(h*u^2 + h^2/2, x) = 0"]
    conditions = ["h(x, 0) = if(x < 0, 1, 0)", "u(x, 0) = 0", "u = 0 on boundary"]
    dam = problem(equations, conditions, ["h", "u"], t=0.4)
    with pytest.raises(ConvergenceError, match="make the discharge"):
        dam.solve()
    solution = dam.solve(tol=3e-2)
    x = np.linspace(0.5, 0.799, 300)
    for name, true in {"h": (2 - x / 0.4) ** 2 / 9, "u": 2 / 3 * (1 + x / 0.4)}.items():
        assert (np.abs(solution[name](x=x, t=0.4) - true) <= solution[name].error(x=x, t=0.4)).all()
