"""What the checks decide does not depend on a sample landing there, on the units, or on the origin."""

import pytest

from pdsl.language.numeric import evaluator
from pdsl.language.remarks import remarks
from pdsl.problem import Problem

FRAMES = {"plain": (0, 1), "tiny": (0, 1e-9), "huge": (0, 1e9), "far": (1e6, 0.7), "very far": (-1e9, 30)}
HOLE = "(X - 0.3)^2 + (Y - 0.6)^2 > 1e-5^2"
DISC = "(X - 0.5)^2 + (Y - 0.5)^2 < 0.5^2"


@pytest.fixture(params=FRAMES.values(), ids=FRAMES)
def square(request):
    """Makes a problem on a square from a to b, in which X and Y run from 0 to 1."""
    origin, side = request.param

    def make(conditions, region=None, equations="laplace(u) = 1", **keys):
        frame = {
            "parameters": {"a": origin, "L": side, "b": "a + L"},
            "domain": {"x": ["a", "b"], "y": ["a", "b"]},
            "define": {"X": "(x - a)/L", "Y": "(y - a)/L"},
            "fields": "u",
        }
        return Problem(**frame | keys, equations=equations, conditions=conditions, region=region)

    return make


def places(problem):
    return sorted(condition.surface or next(iter(condition.fixed)) for condition in problem.statement.conditions)


@pytest.mark.parametrize(
    ("region", "expected"),
    [
        (DISC, ["part"]),
        ("(X - 0.3)^2 + (Y - 0.6)^2 < 1e-5^2", ["part"]),
        ("abs(sqrt((X - 0.5)^2 + (Y - 0.5)^2) - 0.4) < 1e-6", ["part"]),
        ("abs(X - 0.5) + abs(Y - 0.5) < 0.5", ["part"]),
        ("abs(Y - 0.37 - 0.1*X) < 1e-5", ["part", "x", "x"]),
        ("(X - 0.5)^2 + (Y - 0.5)^2 < 0.25 or (X > 0.9 and abs(Y - 0.49) < 1e-5)", ["part", "x"]),
    ],
)
def test_the_boundary_is_every_face_that_a_region_leaves_a_part_of(square, region, expected):
    assert places(square("u = 0 on boundary", {"part": region})) == expected


def test_a_tiny_notch_is_cut_from_its_face(square):
    statement = square("u = 0 on boundary", {"notch": "X^2 + (Y - 0.3)^2 > 1e-5^2"}).statement
    assert [condition.where != 1 for condition in statement.conditions] == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("conditions", "region", "words"),
    [
        (["u = 0 on box"], {"hole": HOLE}, "missing on hole"),
        (["u = 0 on box", "u = 1 on hole", "u = 2 on hole"], {"hole": HOLE}, "contradicts"),
        (["u = 0 on box", "u = log(Y - 0.7) on hole"], {"hole": HOLE}, "no finite real value"),
        (["u = 0 on part"], {"part": "abs(Y - 0.37) < 1e-5"}, "missing at x"),
        (["u = 0 on boundary where abs(Y - 0.3) > 1e-5"], None, "'where' leaves out"),
        (["u = 0 on rim where abs(Y - 0.3) > 1e-4"], {"rim": DISC}, "'where' leaves out"),
        (["u = 0 on boundary", "u = 1 on boundary where abs(Y - 0.3) < 1e-5"], None, "contradicts"),
        (["u = 0 on boundary"], {"one": DISC, "other": "X + Y < 0.29"}, "leaves nothing"),
    ],
)
def test_a_fault_in_a_small_part_is_found(square, refusal, conditions, region, words):
    assert words in refusal(square, conditions, region)


@pytest.mark.parametrize("below", ["<", "<="])
@pytest.mark.parametrize("above", [">", ">="])
def test_parts_that_share_an_edge_neither_overlap_nor_leave_a_gap(square, below, above):
    lines = [f"u = 0 on boundary where Y {below} 0.5", f"u = 1 on boundary where y {above} a + L/2"]
    assert len(square(lines).statement.conditions) == 6


def test_an_axis_needs_no_condition(square):
    assert places(square("u = 0 on boundary", equations="laplace(u) + u_x/(x - a) = 1")) == ["x", "y", "y"]


def test_a_face_that_is_no_axis_in_a_small_part_keeps_its_condition(square):
    equation = "laplace(u) + if(abs(Y - 0.3) < 1e-4, 0, 1)*u_x/(x - a) = 1"
    assert places(square("u = 0 on boundary", equations=equation)) == ["x", "x", "y", "y"]


def test_the_line_that_is_offered_does(square, refusal):
    lines = ["u(a, y) = 0", "u(x, a) = 0", "u(x, b) = 0"]
    offered = refusal(square, lines).partition("such as: ")[2]
    statement = square([*lines, offered]).statement
    assert statement.conditions[-1].fixed == {"x": statement.domain["x"][1]}


def test_a_jump_around_a_tiny_inclusion_is_remarked(square):
    problem = square("u = 0 on boundary", equations=f"if({HOLE}, 1, 400)*laplace(u) = 1")
    assert "jumps at" in remarks(problem.statement)[0]


def test_a_narrow_source_makes_no_eigenproblem():
    equation = "-u'' = c*u + if(abs(x - 0.3) < 1e-3, 1, 0)"
    keys = {"domain": {"x": [0, 1]}, "fields": {"u": ["x"], "c": []}, "equations": equation}
    assert len(Problem(**keys, conditions=["u = 0 on box", "u(0.5) = 1"]).statement.conditions) == 3


def test_a_coefficient_that_vanishes_between_samples_waives_a_condition():
    keys = {"domain": {"x": [0, 1]}, "fields": "u"}
    assert not Problem(**keys, equations="(x - 0.3)*(x - 0.31)*u' + u = 1").statement.conditions


def test_backward_diffusion_in_a_thin_layer_is_found(heat, refusal):
    assert "backwards" in refusal(heat, equations="u_t = if(abs(x - 0.3) < 1e-5, -1, 1)*u_xx")


def test_a_narrow_bump_is_periodic_to_rounding(heat):
    problem = heat(periodic="x", conditions="u(x, 0) = 0")
    assert problem.manufacture(u="exp(-1e3*(x - 0.15)^2) + 1e-12*x").statement.exact


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("1/(1 + exp(1e4*x))", 0),
        ("exp(1e4*x)/(1 + exp(1e4*x))", 1),
        ("log(1 + exp(1e4*x))", 5e3),
        ("cosh(1e4*x)/sinh(1e4*x)", 1),
    ],
)
def test_an_overflow_inside_a_finite_source_is_no_fault(heat, source, expected):
    statement = heat(guess=source, equations=f"u_t = u_xx + {source}").statement
    assert evaluator(statement.guess["u"])({"x": 0.5}) == pytest.approx(expected)


def test_a_source_that_overflows_is_refused(heat, refusal):
    assert "no finite real value" in refusal(heat, equations="u_t = u_xx + exp(exp(exp(1e3*x)))")
