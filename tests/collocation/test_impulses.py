"""Derivatives of data that jump or kink are impulses. Each answer here is a closed form."""

from math import exp, pi, sin

import pytest

from pdsl import Problem, ProblemError
from pdsl.language.symbols import Diff
from pdsl.solvers.methods import objections

GROUND = {"g": {"points": [0, 1, 2, 3, 10], "values": [0, 0, 1, 0, 0]}}
AT_REST = ["z(0) = 0", "z'(0) = 0"]
STEP = "if(t > 1, 1, 0)"
SLAB = {"x": [0, 1], "t": [0, 3]}


def in_time(equations, conditions=AT_REST, fields="z", **keys):
    return Problem(
        domain={"t": [0, 10]}, fields=fields, tables=GROUND, equations=equations, conditions=conditions, **keys
    )


def shaken(t):
    return -sum(kick * sin(t - knot) for knot, kick in ((1, 1), (2, -2), (3, 1)) if t > knot)


@pytest.mark.parametrize(
    "source",
    [
        "g''(t)",
        "diff(g(t), t, 2)",
        "diff(g'(t), t)",
        "acceleration(t)",
        "diff(max(0, 1 - abs(t - 2)), t, 2)",
        "diff(if(1 < t < 2, 1, if(2 <= t < 3, -1, 0)), t)",
        "diff(floor(min(t, 3.5)) - 3*floor(min(t, 2.5)/2), t)",
        "if(t < 5, g''(t), 0)",
    ],
)
def test_an_oscillator_shaken_through_its_base(source):
    solution = in_time(f"z'' + z = -({source})", define={"acceleration": "g''(t)"}).solve("fd")
    assert solution["z"](t=[1.5, 7.0]) == pytest.approx([shaken(1.5), shaken(7.0)], abs=1e-4)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_impulses_in_other_units(unit):
    table = {"points": [unit * (100 + t) for t in GROUND["g"]["points"]], "values": GROUND["g"]["values"]}
    problem = Problem(
        domain={"t": ["100*T", "110*T"]},
        fields="z",
        parameters={"T": unit},
        tables={"g": table},
        equations="z'' + z/T^2 = -g''(t)",
        conditions=["z(100*T) = 0", "z'(100*T) = 0"],
    )
    assert problem.solve("fd")["z"](t=107 * unit) == pytest.approx(shaken(7), abs=1e-4)


@pytest.mark.parametrize(
    ("equations", "conditions", "fields", "expected"),
    [
        (f"z' = diff({STEP}, t)", "z(0) = 0", "z", 1),
        ("z' = -z + diff(floor(t), t)", "z(0) = 0", "z", exp(-1.5) + exp(-0.5)),
        (f"z'' + 2*z' + z = diff({STEP}, t, 2)", AT_REST, "z", -0.5 * exp(-1.5)),
        (f"diff((1 + {STEP})*z, t) = 0", "z(0) = 1", "z", 0.5),
        (["z'' + z = -w''", "w = g(t)"], AT_REST, ["z", "w"], shaken(2.5)),
        (["z'' + z = -g''(t)", "w = z'' + g''(t)"], AT_REST, ["z", "w"], shaken(2.5)),
        ("z = -integral(g''(s)*sin(t - s), s, 0, t)", [], "z", shaken(2.5)),
    ],
)
def test_other_ways_for_an_impulse_to_enter(equations, conditions, fields, expected):
    assert in_time(equations, conditions, fields).solve("fd")["z"](t=2.5) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_network_takes_the_impulses_too():
    assert in_time("z'' + z = -g''(t)").solve("pinn")["z"](t=7) == pytest.approx(shaken(7), abs=1e-3)


def test_a_batch_takes_the_impulses_too():
    batch = in_time("z'' + z = -a*g''(t)", parameters={"a": 1}).solve_batch({"a": [1, 3]}, {"t": [0.0, 7.0]})
    assert batch["z"][:, -1].tolist() == pytest.approx([shaken(7), 3 * shaken(7)], abs=1e-3)


def test_a_string_shaken_through_its_supports():
    conditions = ["u(x, 0) = 0", "u_t(x, 0) = 0", "u = 0 on boundary"]
    equation = "u_tt = u_xx/pi^2 - sin(pi*x)*g''(t)"
    problem = Problem(domain=SLAB, fields="u", tables=GROUND, equations=equation, conditions=conditions)
    assert problem.solve("fd")["u"](x=0.5, t=2.5) == pytest.approx(shaken(2.5), abs=1e-4)


def test_a_flash_of_heat_throughout_a_slab():
    equation, conditions = f"u_t = u_xx + diff({STEP}, t)", ["u(x, 0) = 0", "u = 0 on boundary"]
    problem = Problem(domain=SLAB, fields="u", equations=equation, conditions=conditions)
    expected = 4 / pi * (exp(-0.1 * pi**2) - exp(-0.9 * pi**2) / 3)
    assert problem.solve("fd")["u"](x=0.5, t=1.1) == pytest.approx(expected, abs=1e-4)
    assert "jumps" in objections(problem.statement)["ednn"]


@pytest.mark.parametrize(
    ("equation", "place", "expected"),
    [
        ("w'''' = diff(if(x > 0.5, 1, 0), x)", 0.5, 1 / 48),  # a point load
        ("w'''' = diff(if(x > 0.5, 1, 0), x, 2)", 0.25, 1 / 128),  # a point moment
        ("diff((1 + x)*(w'' - diff(abs(x - 0.5), x, 2)), x, 2) = 0", 0.5, -0.5),  # a beam that was made with a kink
    ],
)
def test_a_simply_supported_beam(equation, place, expected):
    conditions = ["w = 0 on boundary", "w'' = 0 on boundary"]
    problem = Problem(domain={"x": [0, 1]}, fields="w", equations=equation, conditions=conditions)
    assert problem.solve("fd")["w"](x=place) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("equation", "reason"),
    [
        (f"z' = -z*diff({STEP}, t)", "no single meaning"),
        ("z' = g''(t)^2", "no single meaning"),
        (f"z' = diff({STEP}, t, 2)", "a field itself would hold an impulse"),
    ],
)
def test_every_method_declines_an_impulse_without_a_meaning(equation, reason):
    problem = in_time(equation, "z(0) = 1")
    assert all(objections(problem.statement).values())
    with pytest.raises(ProblemError, match=reason):
        problem.solve()


def test_an_impulse_in_the_value_on_a_boundary_is_declined():
    conditions = ["u(x, 0) = 0", f"u(0, t) = -diff({STEP}, t)", "u_x(1, t) = 0"]
    problem = Problem(domain=SLAB, fields="u", equations="u_t = u_xx", conditions=conditions)
    assert all(objections(problem.statement).values())


def test_the_second_derivative_of_a_table_of_a_field_is_refused():
    with pytest.raises(ProblemError, match="an impulse at each of its points"):
        in_time("z' = g''(z)", "z(0) = 1")


@pytest.mark.parametrize(
    ("term", "kept"),
    [("diff(sin(t)*t^2, t)", False), ("diff(sqrt(t + 1), t)", True), ("diff(2*z, t)", True), ("diff(z, t)", False)],
)
def test_only_a_bare_field_and_smooth_data_are_differentiated_at_once(term, kept):
    (equation,) = in_time(f"z'' = {term}").statement.equations
    assert equation.written.has(Diff) == kept and not equation.residual.has(Diff)


def test_a_block_slides_on_shaken_ground():
    # It slides back by 0.6 in the first second, and then forward at a speed of 1.8 less 0.8 for each second.
    problem = Problem(
        domain={"t": [0, 2.9]}, fields="z", tables=GROUND, equations="z'' + 0.8*sign(z') = -g''(t)", conditions=AT_REST
    )
    assert problem.solve("fd")["z"](t=2.9) == pytest.approx(0.696, rel=1e-4)


def test_a_system_with_impulses_is_stepped():
    problem = in_time(["z' = -z + diff(floor(t), t)", "w' = z - w"], ["z(0) = 0", "w(0) = 0"], ["z", "w"])
    solution = problem.solve("fd")
    assert solution["w"](t=1.5) == pytest.approx(0.5 * exp(-0.5), rel=1e-4) and solution.report.details["steps"]


def test_drag_on_a_mass_that_is_kicked_from_rest():
    solution = in_time(f"z'' + abs(z')*z' = diff({STEP}, t)").solve("fd")
    assert solution["z"](t=exp(1)) == pytest.approx(1, rel=1e-4)


def test_the_unknown_reaction_of_a_middle_support():
    solution = Problem(
        domain={"x": [0, 14]},
        fields={"w": ["x"], "R": []},
        equations="3e7*w'''' = 1.2e4 - R*diff(if(x > 7, 1, 0), x)",
        conditions=["w = 0 on boundary", "w'' = 0 on boundary", "w(7) = 0"],
    ).solve()
    assert solution["R"]() == pytest.approx(1.25 * 1.2e4 * 7, rel=1e-6)
