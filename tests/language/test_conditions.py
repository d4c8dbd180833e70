import pytest

from pdsl.language.numeric import evaluator
from pdsl.language.symbols import If, JetVariable, jet_variables, symbol
from pdsl.problem import Problem

SQUARE = {"domain": {"x": [0, 1], "y": [0, 1]}, "fields": "u", "equations": "laplace(u) = 1"}


def test_calls_that_agree_give_the_place(heat):
    condition = heat(conditions=["u(x, 0) = 0", "u(0, t) = 0", "u_x(1, t) = x*u"]).statement.conditions[-1]
    assert (condition.fixed, condition.free) == ({"x": 1}, ("t",))
    assert condition.residual == JetVariable("u", ("x",)).symbol - symbol("x") * JetVariable("u").symbol


def test_calls_that_differ_keep_their_places(heat):
    condition = heat(conditions=["u(x, 0) = 0", "u_x(1, t) = 0", "u(0, t) = u(1, t)/2"]).statement.conditions[-1]
    assert (condition.fixed, condition.free) == ({}, ("t",))
    assert [jet.at for jet in jet_variables(condition.residual)] == [(("x", 0),), (("x", 1),)]


def test_a_field_of_fewer_coordinates():
    statement = Problem.load("stirred_bath").statement
    assert statement.equations[1].free == ("t",)
    assert JetVariable("T", ("x",), (("x", 1),)) in jet_variables(statement.equations[1].residual)
    assert statement.conditions[-1].fixed == {"x": 1}
    assert jet_variables(statement.conditions[-1].residual) == [JetVariable("T"), JetVariable("bath")]


def test_a_defined_flux_can_be_called(heat):
    problem = heat(define={"q": "-k*u_x"}, conditions=["u(x, 0) = 0", "u(0, t) = 0", "q(1, t) = 0"])
    condition = problem.statement.conditions[-1]
    assert (condition.fixed, condition.residual) == ({"x": 1}, -symbol("k") * JetVariable("u", ("x",)).symbol)


def test_the_normal_points_outward_on_each_face():
    conditions = Problem(**SQUARE, conditions="dn(u) = 0 on boundary").statement.conditions
    u_x, u_y = (JetVariable("u", (name,)).symbol for name in "xy")
    expected = [({"x": 0}, -u_x), ({"x": 1}, u_x), ({"y": 0}, -u_y), ({"y": 1}, u_y)]
    assert [(condition.fixed, condition.residual) for condition in conditions] == expected


def test_the_normal_of_a_hole_points_into_it():
    hole = {"hole": "(x - 0.5)^2 + (y - 0.5)^2 > 0.25^2"}
    condition = Problem(**SQUARE, region=hole, conditions=["u = 0 on box", "dn(u) = 0 on hole"]).statement.conditions[
        -1
    ]
    slope = {JetVariable("u", ("x",)).symbol.name: 1, JetVariable("u", ("y",)).symbol.name: 10}
    assert (condition.surface, condition.free) == ("hole", ("x", "y"))
    assert evaluator(condition.residual)({"x": 0.65, "y": 0.7, **slope}) == pytest.approx(-0.6 - 8)


def test_the_boundary_leaves_out_what_a_region_removes():
    conditions = Problem(
        **SQUARE, region={"arc": "x^2 + y^2 < 0.81"}, conditions="u = 0 on boundary"
    ).statement.conditions
    assert [(c.fixed, c.surface) for c in conditions] == [({"x": 0}, None), ({"y": 0}, None), ({}, "arc")]
    assert [evaluator(conditions[0].where)({"x": 0, "y": y}) for y in (0.8, 0.95)] == [1, 0]


@pytest.mark.parametrize(("drift", "ends"), [("2/x", [1]), ("0.5/x", [0, 1]), ("1e7", [0, 1])])
def test_the_boundary_leaves_out_an_axis(heat, drift, ends):
    statement = heat(equations=f"u_t = u_xx + {drift}*u_x", conditions=["u(x, 0) = 0", "u = 1 on boundary"]).statement
    assert [condition.fixed["x"] for condition in statement.conditions[1:]] == ends


def test_where_is_settled_face_by_face():
    lines = ["u = 1 on boundary where x < 0.5", "dn(u) = 0 on boundary where x >= 0.5"]
    conditions = Problem(**SQUARE, conditions=lines).statement.conditions
    left, right = If(0.5 - symbol("x"), 1, 0), If(0.5 - symbol("x"), 0, 1)
    assert [condition.where for condition in conditions] == [1, left, left, 1, right, right]
    assert [conditions[0].fixed, conditions[3].fixed] == [{"x": 0}, {"x": 1}]


def test_a_repeated_condition_counts_once():
    assert len(Problem(**SQUARE, conditions=["u = 0 on boundary", "0 = u(0, y)"]).statement.conditions) == 4


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("u = 0", "does not say where"),
        ("u = 0 where x < 0.5", "does not say where"),
        ("u(0, t) = u(1, t) + x", "either place"),
        ("u(0, t) = u(1, t) + u", "either place"),
        ("u(0, t) = u", "cancel"),
        ("k = 3", "nothing about the fields"),
        ("u = 0 on boundry", "Did you mean 'boundary'"),
        ("u(0, t) = 0 on boundary", "gives the place"),
        ("u(0, t) = 0 where t > 5", "holds nowhere"),
        ("u(0, t) = 0 where u > 0", "cannot depend on a field"),
        ("dn(u) = u(0.5, t)", "one face"),
        ("u_x(0, t) = 1/x", "no finite real value at x = 0"),
        ("u_t(x, 0) = sqrt(x - 0.5)", "no finite real value"),
    ],
)
def test_faulty_condition(heat, refusal, line, words):
    message = refusal(heat, conditions=[line])
    assert words in message
    assert line in message
