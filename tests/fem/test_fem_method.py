"""What `fem` takes and declines, what it says of a problem at fault, and that it serves all that the seam offers."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.results.measure import differences, true_errors
from pdsl.solvers import FiniteElements
from pdsl.solvers.fem import method
from pdsl.solvers.methods import choose

pytest.importorskip("ngsolve")

SQUARE = {"x": [0, 1], "y": [0, 1]}
RING = {"domain": {"x": [-2, 2], "y": [-2, 2]}, "region": {"bore": "x^2 + y^2 > 1", "rim": "x^2 + y^2 < 4"}}
FLOW = {
    "fields": ["u", "v", "p"],
    "define": {"U": ["u", "v"]},
    "equations": ["dot(grad(U), U) = 0.01*laplace(U) - grad(p)", "div(U) = 0"],
}
DRAWN = settings(max_examples=6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def scalar(equation, conditions="u = 0 on boundary", domain=SQUARE, **keys):
    return Problem(domain=domain, fields="u", equations=equation, conditions=conditions, **keys)


def between(lower, upper):
    return st.integers(round(100 * lower), round(100 * upper)).map(lambda hundredths: hundredths / 100)


@pytest.mark.parametrize(
    "problem, name",
    [
        (lambda: scalar("laplace(u) = 1"), "fd"),
        (lambda: scalar("laplace(u) = 1", **RING), "fem"),
        (lambda: scalar("div(if(x < y, 1, 2)*grad(u)) = 1"), "fem"),
        (lambda: scalar("div(if(x < 0.5, 1, 2)*grad(u)) = 1"), "fd"),
        (lambda: scalar("div(if(x < 0.5, 1, 2)*grad(u)) = 1", domain={**SQUARE, "z": [0, 1]}), "fem"),
        (lambda: Problem(domain=SQUARE, **FLOW, conditions=["U = [y, 0] on boundary", "p(0, 0) = 0"]), "fem"),
    ],
)
def test_auto_takes_it_for_shapes_materials_and_flows(problem, name):
    assert choose(problem().statement, "auto").name == name


def test_without_ngsolve_it_declines_with_the_reason(monkeypatch):
    monkeypatch.setattr(method, "find_spec", lambda name: None)
    statement = scalar("laplace(u) = 1", **RING).statement
    assert "NGSolve" in FiniteElements().objection(statement)
    assert choose(statement, "auto").name == "pinn"


@pytest.mark.parametrize(
    "equation, conditions, reason",
    [
        ("laplace(laplace(u)) = 1", ["u = 0 on boundary", "dn(u) = 0 on boundary"], "more than second order"),
        ("u_xx*u_yy = 1", "u = 0 on boundary", "not linear in its second derivatives"),
        ("(1 + u_y^2)*u_xx + u_yy = 1", "u = 0 on boundary", "multiplies a second derivative by a first"),
        ("if(x < y, 1, 2)*u_xx + u_yy = 1", "u = 0 on boundary", "which flux is continuous"),
        ("div(if(u < 0.1, 1, 2)*grad(u)) = 1", "u = 0 on boundary", "depends on the solution"),
        ("laplace(u) = integral(u, x, 0, 1)", "u = 1 on boundary", "not over all of space"),
        ("laplace(u) = u(0.5, y)", "u = 1 on boundary", "along one line or plane"),
    ],
)
def test_what_has_no_weak_form_is_declined(equation, conditions, reason):
    assert reason in FiniteElements().objection(scalar(equation, conditions).statement)


def test_a_column_of_first_order_is_left_to_a_method_that_can_judge_its_stability():
    column = Problem(
        domain={"s": [0, 2]},
        fields=["angle", "w"],
        equations=["angle_s = -3.7*(w + 0.001)", "w_s = sin(angle)"],
        conditions=["w(0) = 0", "w(2) = 0"],
    )
    assert "first order" in FiniteElements().objection(column.statement)


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"fields": "u", "equations": "laplace(u) = x", "conditions": "dn(u) = 0 on boundary"}, "up to a constant"),
        (
            {
                **FLOW,
                "equations": ["div(grad(U) - p*identity) = 0", "div(U) = 0"],
                "conditions": "U = [-y, x] on boundary",
            },
            "fixed only up to a constant",
        ),
        (
            {"fields": "u", "equations": "laplace(u) = 1", "conditions": ["dn(u) = 0 on boundary", "u(2, 0) = 0"]},
            "do not balance",
        ),
        ({**FLOW, "conditions": ["U = [x, y] on bore", "dn(U) = 0 on rim", "p(2, 0) = 0"]}, "give the traction or p"),
    ],
)
def test_a_problem_without_one_answer_is_refused(keys, words):
    with pytest.raises(ProblemError, match=words):
        Problem(**RING, **keys).solve("fem")


def test_a_body_that_touches_no_other_must_be_held_too():
    problem = scalar(
        "laplace(u) = 0",
        ["u = 0 on box where x <= 0", "dn(u) = 0 on boundary where x > 0"],
        region={"gap": "abs(x - 0.5) > 0.1"},
    )
    with pytest.raises(ProblemError, match="free to move"):
        problem.solve("fem")


def test_the_limit_on_memory_holds():
    with pytest.raises(ConvergenceError, match=r"its limit is 0\.0001 GB"):
        scalar("laplace(u) = 1", **RING).solve(FiniteElements(memory_gb=1e-4))


@pytest.mark.parametrize("options", [{"order": 1}, {"order": 2.5}, {"size": 0}, {"memory_gb": -1}])
def test_options_are_checked(options):
    with pytest.raises(ProblemError, match=next(iter(options))):
        FiniteElements(**options)


def test_a_resumed_solve_goes_on_to_a_tighter_tol():
    problem = scalar("laplace(u) = 0", **RING).manufacture(u="sin(2*x)*y")
    tighter = problem.solve(tol=1e-7, resume=problem.solve(tol=1e-3))
    assert true_errors(problem.statement, tighter.fields, tighter.report.scales)["u"] < 1e-7


@pytest.mark.slow
def test_the_driven_cavity_is_solved_though_its_pressure_has_no_mean_square():
    lid = ["U = 0 on boundary where y < 1", "U = [1, 0] on boundary where y >= 1", "p(0.5, 0) = 0"]
    solution = Problem(domain=SQUARE, **FLOW, conditions=lid).solve(tol=1e-3)
    # The least u on the middle line at Re = 100, from Botella and Peyret, Computers and Fluids 27 (1998).
    assert solution["u"](x=0.5, y=0.4581) == pytest.approx(-0.21404, abs=1e-4)
    assert any("no finite mean square" in note for note in solution.report.notes)


def test_other_values_of_a_parameter_need_no_new_mesh_unless_they_move_the_shape():
    problem = scalar("k*laplace(u) = 1", region={"hole": "x^2 + y^2 > a^2"}, parameters={"k": 1, "a": 0.5})
    system = FiniteElements().discretise(problem.statement, 1e-3)
    stiffer = system.at_values(problem.replace(k=2).statement)
    assert stiffer.mesh is system.mesh and stiffer.plan.statement.parameters["k"] == 2
    assert system.at_values(problem.replace(a=0.4).statement) is None


@pytest.mark.slow
@DRAWN
@given(between(0.35, 0.65), between(0.08, 0.3), between(0.08, 0.3), between(-3, 3), st.integers(-6, 6), st.booleans())
def test_a_drawn_solution_is_recovered_on_a_drawn_shape(centre, width, height, wave, decade, is_cut):
    size = 10.0**decade
    shape = {"hole": f"((x/L - {centre})/{width})^2 + ((y/L - 0.5)/{height})^2 > 1"}
    problem = scalar(
        "div((2 + sin(x/L))*grad(u)) = u/L^2",
        ["u = 0 on box", "dn(u) = -u/L on hole", *["dn(u) = 0 on cut"] * is_cut],
        {"x": [0, "L"], "y": [0, "L"]},
        region=shape | ({"cut": "x + y < 1.9*L"} if is_cut else {}),
        parameters={"L": size},
    ).manufacture(u=f"300 + cos(({wave}*x + y)/L)")
    solution = problem.solve(tol=1e-5)
    assert (
        true_errors(problem.statement, solution.fields, solution.report.scales)["u"] <= solution.error_estimate + 1e-9
    )


@pytest.mark.slow
@DRAWN
@given(between(0.1, 0.8), st.integers(-4, 4).map(lambda decade: 2 * 10.0**decade), between(-0.15, 0.15))
def test_a_drawn_inclusion_bends_the_flux_as_maxwell_found(radius, contrast, offset):
    problem = scalar(
        "div(if(d < a^2, k, 1)*grad(u)) = 0",
        "u = field on boundary",
        {"x": [-1, 1], "y": [-1, 1]},
        parameters={"a": radius, "k": contrast, "c": offset},
        define={"d": "(x - c)^2 + y^2", "field": "(x - c)*(1 - (k - 1)/(k + 1)*if(d < a^2, 1, a^2/d))"},
        exact={"u": "field"},
    )
    solution = problem.solve()
    assert true_errors(problem.statement, solution.fields, solution.report.scales)["u"] <= solution.error_estimate


@pytest.mark.slow
@DRAWN
@given(between(0.2, 0.8), between(0.1, 10), between(-5, 5), between(0.1, 20))
def test_on_a_box_it_agrees_with_finite_differences(place, contrast, drift, transfer):
    problem = scalar(
        f"div(if(x < {place}, {contrast}, 1)*grad(u)) = {drift}*u_y + u^3 - 5*x",
        ["u(0, y) = cos(pi*y)", f"u_x(1, y) = -{transfer}*u", "dn(u) = 0 on box where 0 < x < 1"],
    )
    elements, grid = (problem.solve(name) for name in ("fem", "fd"))
    gap = differences(problem.statement, elements.fields, grid.fields)[0]["u"]
    assert gap <= elements.error_estimate + grid.error_estimate


@pytest.mark.slow
def test_a_fit_finds_the_conductivity_of_a_ring():
    radii = np.linspace(1.1, 1.9, 9)
    data = {"x": 0.6 * radii, "y": 0.8 * radii, "u": np.log(radii) * 2 / 2.5}
    keys = {"unknowns": {"k": {"guess": 1}}, "data": data, "noise": 1e-4}
    problem = scalar("k*laplace(u) = 0", ["u = 0 on bore", "k*dn(u) = 1 on rim"], **RING, **keys)
    assert float(problem.solve().parameters["k"]) == pytest.approx(2.5, rel=1e-4)


@pytest.mark.slow
def test_an_initial_state_in_polar_coordinates_passes_the_audit():
    solution = Problem(
        domain={"r": [0.5, 1], "theta": [0, 1], "t": [0, 1]},
        coordinates="cylindrical",
        fields="u",
        define={"w": "exp(r*cos(theta) + t)"},
        equations="u_t = laplace(u)",
        conditions=["u = w on boundary", "u(r, theta, 0) = w"],
        exact={"u": "w"},
    ).solve("fem", tol=1e-3)
    assert solution.true_error < 1e-3
