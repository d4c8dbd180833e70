"""Problems with no answer, or none within reach, are refused with the reason."""

import pytest

from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.solvers import FiniteDifferences

LINE, SQUARE, SLAB = {"x": [0, 1]}, {"x": [0, 1], "y": [0, 1]}, {"x": [0, 1], "t": [0, 1]}
HELD = ["u = 0 on boundary"]
LONG, DRY, MOUND = {"t": [0, 80]}, {"x": [0, 60], "t": [0, 200]}, "u(x, 0) = max(2 - x^2/150, 0)"


@pytest.mark.parametrize(
    ("domain", "equation", "conditions", "error", "words"),
    [
        (LINE, "u_xx = 1", ["dn(u) = 0 on boundary"], ProblemError, "no solution"),
        (SQUARE, "laplace(u) = 1", ["dn(u) = 0 on boundary", "u(0, 0) = 0"], ProblemError, "no solution"),
        (SQUARE, "laplace(u) = cos(pi*x)", ["dn(u) = 0 on boundary"], ProblemError, r"up to a constant.*u\(0, 0\) = 0"),
        (LINE, "u_xx + pi^2*u = 1", HELD, ProblemError, "no solution or infinitely many"),
        (LINE, "u_xx + pi^2*u = sin(2*pi*x)", HELD, ProblemError, "no solution or infinitely many"),
        (LINE, "u_xx = u", ["u(0) = 0", "u(1) = 1", "u(0.5) = 7"], ProblemError, "no solution"),
        (LINE, "u_xx + 4*exp(u) = 0", HELD, ConvergenceError, "Newton's method failed"),
        ({"t": [0, 2]}, "u' = u^2", ["u(0) = 2"], ConvergenceError, r"blows up at t = 0\.5,"),
        ({"t": [0, 2]}, "u' = exp(u)", ["u(0) = 0"], ConvergenceError, "blows up at t = 1,"),
        ({"t": [0, 3]}, "u' = -1/(2*u)", ["u(0) = 1"], ConvergenceError, "ends at t = 1,"),
        (SLAB, "u_t = u_xx + u^2", ["u(x, 0) = 30*sin(pi*x)", *HELD], ConvergenceError, r"blows up at t = 0\.0456"),
        (SLAB, "u_t + u*u_x = 0", ["u(x, 0) = 2 + cos(pi*x)^3", "u(0, t) = 3"], ConvergenceError, "shock"),
        (SLAB, "u_t + u*u_x = 0", ["u(x, 0) = 1 + x", "u(1, t) = 2"], ProblemError, "flows in, at x = 0"),
        (SLAB, "u_t = -u_xx", ["u(x, 0) = sin(pi*x)", *HELD], ProblemError, "backward"),
        (SLAB, "u_t = diff((u - 0.5)*u_x, x)", ["u(x, 0) = sin(pi*x)/3", *HELD], ProblemError, "backwards in time"),
        (SLAB, "u_tt = -u_xx", ["u(x, 0) = x*(1 - x)", "u_t(x, 0) = 0", *HELD], ProblemError, "ill-posed"),
        (SQUARE, "div(if(x + y < 1, 1, 9)*grad(u)) = 1", HELD, ProblemError, "jumps at a place that curves"),
        (LONG, "u' = (t - 40)*(u - 1)/10", ["u(0) = 2"], ConvergenceError, "within rounding of a state"),
        (DRY, "u_t = diff(u*u_x, x)", [MOUND, "u_x(0, t) = 0", "u(60, t) = 0"], ConvergenceError, r"abs\(u\)"),
    ],
)
def test_the_reason_is_given(domain, equation, conditions, error, words):
    with pytest.raises(error, match=words):
        Problem(domain=domain, fields="u", equations=equation, conditions=conditions).solve("fd")


@pytest.mark.parametrize(
    ("term", "needed"),
    [("integral(k(s), s, 0, 2)", "2"), ("integral(k(3*x), x, 0, 1)", "3"), ("convolve(k(x), 1)", "-1")],
)
def test_a_table_must_span_its_use_under_an_integral(term, needed):
    problem = Problem(
        domain=LINE, fields="u", equations=f"u = {term}", tables={"k": {"points": [0, 1], "values": [0, 1]}}
    )
    with pytest.raises(ProblemError, match=f"spans 0 to 1, but the solution needs it at {needed}"):
        problem.solve("fd")


def test_a_kernels_table_spans_displacements_and_not_places():
    tables = {"k": {"points": [-1, 1], "values": [-1, 1]}}
    problem = Problem(domain={"x": [5, 6]}, fields="u", equations="u = convolve(k(x), 1)", tables=tables)
    assert problem.solve("fd")["u"](x=5.75) == pytest.approx(0.25)


def test_a_grid_that_cannot_fit_is_refused_before_it_is_allocated():
    problem = Problem(domain={**SQUARE, "z": [0, 1]}, fields="u", equations="laplace(u) = 1", conditions=HELD)
    with pytest.raises(ConvergenceError, match=r"1,000,000,000,000 unknowns.*memory_gb"):
        problem.solve(FiniteDifferences(points=10_000))


def test_a_tolerance_below_rounding_fails_with_the_best_attempt():
    with pytest.raises(ConvergenceError, match="Rounding") as caught:
        Problem.load("clamped_beam").solve("fd", tol=1e-16)
    assert 1e-16 < caught.value.solution.error_estimate < 1e-9


@pytest.mark.parametrize(
    "options", [{"order": 3}, {"points": 2}, {"stepper": "euler"}, {"step": 0.1}, {"memory_gb": -1}]
)
def test_faulty_options_are_named(options):
    with pytest.raises(ProblemError, match=next(iter(options))):
        FiniteDifferences(**options)


def test_data_that_nearly_balance_leave_a_note_and_a_wider_error():
    conditions = ["T'(0) = 500", "T'(1) = -499.99", "T(0.5) = 20"]
    solution = Problem(domain={"x": [0, 1]}, fields="T", equations="T'' = -1000", conditions=conditions).solve()
    curvature = solution["T''"].read(x=0.3)
    assert abs(curvature.value + 1000) < curvature.error and "contradict" in solution.report.notes[0]
