"""Parts, surfaces and integrals over them, and the checks of solids and flows."""

import math

import pytest

from pdsl.language.build import parse_expression
from pdsl.language.calculus import dependence
from pdsl.language.measure import iterated
from pdsl.language.numeric import evaluator
from pdsl.language.printing import to_text
from pdsl.language.symbols import JetVariable, SpaceIntegral, jet_variables, normal
from pdsl.problem import Problem

SQUARE = {"x": [0, 1], "y": [0, 1]}
HOLE = {"region": {"hole": "(x - 0.5)^2 + (y - 0.5)^2 > 0.04"}}
PLATE = {
    "domain": SQUARE,
    "fields": "T",
    "define": {"core": "x^2 + y^2 < 0.25", "k": "if(core, 2, 1)", "hot": "T > 1", "far": "x > 3"},
    "equations": "div(k*grad(T)) = 1",
}
VECTORS = {"U": ["u", "v"], "f": "dot(S, normal)"}
SOLID = {
    "domain": SQUARE,
    "fields": ["u", "v"],
    "define": VECTORS | {"S": "2*sym(grad(U)) + div(U)*identity"},
    "equations": "div(S) = [0, 1]",
}
FLOW = {
    "domain": SQUARE,
    "fields": ["u", "v", "p"],
    "define": VECTORS | {"S": "2*sym(grad(U)) - p*identity"},
    "equations": ["dot(grad(U), U) = div(S)", "div(U) = 0"],
}
AXIAL = {"domain": {"r": [0, 1], "z": [0, 1]}, "coordinates": "cylindrical"}
IN_TIME = {"domain": SQUARE | {"t": [0, 1]}}


def problem(keys, conditions):
    return Problem(**keys, conditions=conditions.split("; "))


def test_a_contact_resistance_holds_on_the_parts_boundary():
    statement = problem(PLATE, "T = 0 on box; jump(T) = 3*k*dn(T) on core").statement
    contact = statement.conditions[-1]
    assert list(statement.parts) == ["core", "far"]
    assert statement.is_interface(contact.surface)
    assert not statement.is_box
    assert contact.written.has(normal("x"))
    state = {
        JetVariable("T", outer=True): 7,
        JetVariable("T"): 4,
        JetVariable("T", ("x",)): 1,
        JetVariable("T", ("y",)): 2,
    }
    point = {"x": 0.3 - 1e-12, "y": 0.4, **{jet.symbol.name: value for jet, value in state.items()}}
    assert evaluator(contact.residual)(point) == pytest.approx(7 - 4 - 3 * 2 * (0.6 + 2 * 0.8))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("T = 0 on cor", "Did you mean 'core'"),
        ("T = 0 on zzz", "one of: boundary, box, core, far"),
        ("T = 0 on hot", "'hot' is not a part"),
        ("T = 0 on far", "misses the domain"),
        ("jump(T) = 0 on box", "only on the boundary of a part"),
        ("jump(k*dn(T)) = 0 on core", "flux is continuous"),
        ("integral(jump(T)) = 0", "only on the boundary of a part"),
        ("integral(dn(T)) = 0", "only in a condition on the boundary"),
        ("integral(T on cor) = 0", "Did you mean 'core'"),
        ("integral(T where T > 0) = 0", "cannot depend on a field"),
    ],
)
def test_faulty_surface(refusal, line, words):
    assert words in refusal(problem, PLATE, f"T = 0 on box; {line}")


def test_a_point_in_a_hole_is_refused_but_one_on_its_edge_is_not(refusal):
    assert "x = 0.5, y = 0.6 is outside the shape" in refusal(
        problem, FLOW | HOLE, "U = 0 on boundary; p(0.5, 0.6) = 0"
    )
    assert problem(FLOW | HOLE, "U = 0 on boundary; p(0.5, 0.7) = 0").statement.conditions[-1].free == ()


def test_a_face_that_rounding_has_moved_is_on_its_level():
    keys = {"domain": {"x": [0, "0.1*3"], "y": [0, 1]}, "fields": "T", "equations": "laplace(T) = 1"}
    conditions = problem(keys, "T = 1 on box where x >= 0.3000000001; T = 0 on box where x < 0.3000000001")
    hot = [c.fixed for c in conditions.statement.conditions if c.where == 1 and c.residual != JetVariable("T").symbol]
    assert hot == [{"x": pytest.approx(0.3)}]


@pytest.mark.parametrize(("offset", "taken"), [(5e-10, True), (-5e-10, True), (2e-9, False)])
def test_a_regions_face_is_taken_in_within_a_billionth_of_the_size(offset, taken):
    keys = {"domain": SQUARE, "region": {"step": "x < 0.3 or y < 0.3"}, "fields": "T", "equations": "laplace(T) = 1"}
    statement = problem(keys, "T = 0 on boundary where x <= 0.3; T = 1 on boundary where x > 0.3").statement
    left, right = (c.where for c in statement.conditions if c.surface)
    assert [evaluator(where)({"x": 0.3 + offset}) for where in (left, right)] == [taken, not taken]


def test_forty_holes_have_their_normals():
    centres = [(0.1 * i + 0.1, 0.15 * j + 0.1) for i in range(8) for j in range(5)]
    holes = " and ".join(f"(x - {x:.2f})^2 + (y - {y:.2f})^2 > 0.03^2" for x, y in centres)
    keys = {"domain": SQUARE, "region": {"holes": holes}, "fields": "T", "equations": "laplace(T) = 1"}
    residual = evaluator(problem(keys, "T = 0 on box; dn(T) = 0 on holes").statement.conditions[-1].residual)
    slope = {JetVariable("T", ("x",)).symbol.name: 1, JetVariable("T", ("y",)).symbol.name: 10}
    for x, y in centres:
        assert residual({"x": x + 0.018, "y": y + 0.024, **slope}) == pytest.approx(-0.6 - 8)


def test_an_integral_binds_space_but_not_time():
    keys = PLATE | IN_TIME | HOLE | {"equations": "T_t = laplace(T)"}
    statement = problem(keys, "T(x, y, 0) = 0; T = 1 on boundary").statement
    flux = parse_expression(statement, "diff(integral(x*dn(T) on hole where y > 0.5), t)")
    assert (type(flux), flux.surface) == (SpaceIntegral, "hole")
    assert dependence(flux, statement.coordinates, statement.fields) == ("t",)
    assert {jet.derivative for jet in jet_variables(flux)} == {("t", "x"), ("t", "y")}
    assert parse_expression(statement, "diff(x*integral(T), x)") == parse_expression(statement, "integral(T)")
    volume = parse_expression(statement, "integral(T where core)")
    assert parse_expression(statement, to_text(volume, statement)) == volume


@pytest.mark.parametrize(
    ("coordinates", "system", "text", "expected"),
    [
        ("x y", "cartesian", "integral(x*y where x < 1)", 1),
        ("x y", "cartesian", "integral(dot([x, y], normal) on boundary)", 8),
        ("x y", "cartesian", "integral([y, 0] on box where x >= 2)[x]", 2),
        ("r z", "cylindrical", "integral(1)", 8 * math.pi),
        ("r z", "cylindrical", "integral(1 on boundary)", 16 * math.pi),
        ("r theta", "cylindrical", "integral(1 on boundary)", 8),
        ("r", "spherical", "integral(1)", 32 * math.pi / 3),
        ("r", "spherical", "integral(dn(r^2) on boundary)", 64 * math.pi),
    ],
)
def test_integrals_over_a_box_carry_the_weights(coordinates, system, text, expected):
    domain = {name: [0, 2] for name in coordinates.split()}
    keys = {"domain": domain, "coordinates": system, "fields": "c", "equations": f"c = {text}"}
    solution = Problem(**keys | {"fields": {"c": []}}).solve("fd")
    assert solution["c"]() == pytest.approx(expected, rel=1e-6)
    assert not iterated(solution.statement, parse_expression(solution.statement, text)).has(SpaceIntegral)


def test_a_mean_value_fixes_the_level():
    keys = {"domain": {"r": [0, 1]}, "coordinates": "spherical", "fields": "T", "equations": "laplace(T) = 6"}
    solution = problem(keys, "integral(T) = 0").solve("fd")
    assert solution["T"](r=0) == pytest.approx(-0.6, rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "conditions"),
    [
        (SOLID, "dot(U, normal) = 0 on box; f - dot(f, normal)*normal = 0 on box"),
        (SOLID | HOLE, "dot(U, normal) = 0 on boundary; cross(normal, f) = 0 on boundary"),
        (SOLID, "f = 0 on box; U(0, 0) = 0; v(1, 0) = 0"),
        (SOLID, "f = -U on box"),
        (SOLID, "U = 0 on box where x + y < 1e-4; f = 0 on box where x + y >= 1e-4"),
        (SOLID | {"equations": "div(S) = if(x < 1e-4, U, 0)"}, "f = 0 on box"),
        (SOLID | AXIAL, "v(r, 0) = 0; S[r, z](r, 0) = 0; f = 0 on boundary where z > 0"),
        (SOLID | IN_TIME | {"equations": "U_tt = div(S)"}, "U(x, y, 0) = 0; U_t(x, y, 0) = [x, 0]; f = 0 on box"),
        (FLOW, "U = [y, 0] on box where x < 1; f = 0 on box where x >= 1"),
        (FLOW, "U = [y, 0] on box where x < 1; p(1, y) = 0; v(1, y) = 0"),
        (FLOW | HOLE, "U = 0 on boundary; integral(p) = 0"),
        (FLOW | HOLE | {"periodic": ["x", "y"]}, "U = 0 on boundary; p(0.1, 0.1) = 0"),
        (FLOW | AXIAL, "U = [0, 1 - r^2] on box where z < 1; f = 0 on box where z >= 1"),
    ],
)
def test_well_posed_solids_and_flows_load(keys, conditions):
    lines = {condition.origin.text for condition in problem(keys, conditions).statement.conditions}
    assert lines == set(conditions.split("; "))


@pytest.mark.parametrize(
    ("keys", "conditions", "motions"),
    [
        (SOLID, "f = 0 on box", "sliding along x, or from sliding along y, or from turning in the plane of x and y"),
        (SOLID, "f = 0 on box; U(0.2, 0) = 0", "turning in the plane of x and y"),
        (SOLID, "u(0, y) = 0; S[x, y](0, y) = 0; f = 0 on box where x > 0", "sliding along y"),
        (
            SOLID | HOLE,
            "dot(U, normal) = 0 on hole; cross(normal, f) = 0 on hole; f = 0 on box",
            "turning in the plane of x and y",
        ),
        (SOLID | AXIAL, "f = 0 on boundary", "sliding along z"),
    ],
)
def test_a_free_body_is_told_how_it_can_move(refusal, keys, conditions, motions):
    assert f"free to move: no condition keeps (u, v) from {motions}. " in refusal(problem, keys, conditions)


@pytest.mark.parametrize(
    ("keys", "conditions", "line"),
    [
        (SOLID, "U = 0 on box where x < 1", "dot(S, normal) = 0 on box where x >= 1"),
        (SOLID | HOLE, "U = 0 on box; dot(U, normal) = 0 on hole", "cross(normal, dot(S, normal)) = 0 on hole"),
        (FLOW, "U = [y, 0] on box where x > 0", "dot(S, normal) = 0 on box where x <= 0"),
    ],
)
def test_a_missing_traction_gets_a_line_that_does(refusal, keys, conditions, line):
    assert refusal(problem, keys, conditions).endswith(f"such as: {line}")
    assert problem(keys, f"{conditions}; {line}").statement.conditions[-1].origin.text == line


def test_a_reaction_without_its_condition_is_named(refusal):
    keys = {"domain": {"x": [0, 1]}, "fields": {"w": ["x"], "R": []}}
    keys["equations"] = "w'' = 1 + R*diff(if(x > 0.5, 1, 0), x)"
    assert "a condition is missing to determine R" in refusal(problem, keys, "w = 0 on box")
    assert problem(keys, "w = 0 on box; w(0.5) = 0").solve()["R"]() == pytest.approx(-0.5)
