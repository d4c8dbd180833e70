"""Vectors and tensors, against numpy's algebra, Cartesian calculus and closed forms."""

import math

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from pdsl.language.build import lower_statement, parse_components, parse_expression
from pdsl.language.numeric import evaluator
from pdsl.language.scope import Scope
from pdsl.language.source import normalise
from pdsl.language.symbols import Diff, JetVariable
from pdsl.problem import Problem

A = np.array([[2.0, -1, 3], [0.5, 4, 1], [-2, 1.5, 5]])
a, b = np.array([1.0, -2, 0.5]), np.array([3.0, 1, -1])
SQUARE = {"x": [0, 1], "y": [0, 1]}
HOOKE = "2*mu*sym(grad(U)) + lam*div(U)*identity"


def unchecked(coordinates, system=None, fields="u", **keys):
    """A statement in which to read expressions. Each interval is [1, 2]."""
    domain = {name: [1, 2] for name in coordinates.split()}
    return lower_statement(Scope(normalise({"domain": domain, "coordinates": system, "fields": fields, **keys})))


def values(statement, text, **point):
    components = np.array(parse_components(statement, text), dtype=object)
    return np.vectorize(lambda entry: evaluator(entry)(point), otypes=[float])(components)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dot(A, b)", A @ b),
        ("dot(b, A)", b @ A),
        ("dot(A, transpose(A))", A @ A.T),
        ("inner(A, transpose(A))", np.sum(A * A.T)),
        ("sym(A) - trace(A)/3*identity", (A + A.T) / 2 - np.trace(A) / 3 * np.eye(3)),
        ("det(A)", np.linalg.det(A)),
        ("inv(A)", np.linalg.inv(A)),
        ("outer(a, b)", np.outer(a, b)),
        ("cross(a, b)", np.cross(a, b)),
        ("norm(a) + norm(A) + norm(-2)", np.linalg.norm(a) + np.linalg.norm(A) + 2),
        ("A[x, z] + A[y][x] + dot(A, b)[z]", A[0, 2] + A[1, 0] + (A @ b)[2]),
        ("[a, b, 0]", [a, b, 0 * a]),
        ("if(x > 1, a, 0) - b/2 + 0", a - b / 2),
    ],
)
def test_algebra(text, expected):
    statement = unchecked("x y z", define={"A": A, "a": list(a), "b": "[3, 1, -1]"})
    assert values(statement, text, x=1.5) == pytest.approx(np.array(expected))


@pytest.mark.parametrize(
    ("coordinates", "text", "expected"),
    [
        ("x y", "grad([x*y^2, 0])", [[4, 12], [0, 0]]),
        ("x y", "div([[0, y], [0, 0]])", [1, 0]),
        ("x y", "curl([-y, x])", 2),
        ("y x", "curl([x, -y])", 2),
        ("x y", "curl(x*y)", [3, -2]),
        ("x y", "cross([1, 0], [0, 1])", 1),
        ("x y", "cross(2, [x, y]) + 2*cross([x, y], 2)", [4, -6]),
        ("x y z", "curl([y*z, 0, 0])", [0, 2, -5]),
        ("x", "grad(x^2) + 1 + grad(x)*grad(x) + div(x^2)", [14]),
    ],
)
def test_cartesian_calculus(coordinates, text, expected):
    assert values(unchecked(coordinates), text, x=3, y=2, z=5) == pytest.approx(np.array(expected))


OPERATIONS = [
    "grad(U)",
    "div(U)",
    "laplace(U)",
    "curl(curl(U))",
    "cross(curl(U), U)",
    "dot(grad(U), U)",
    "div(outer(U, curl(U)) + det(identity + grad(U))*identity)",
    "div(2*sym(grad(U)) + trace(grad(U))*identity)",
]


@pytest.mark.parametrize("text", OPERATIONS)
@pytest.mark.parametrize(
    ("coordinates", "system", "curved", "cartesian"),
    [
        (
            "r z theta",
            "cylindrical",
            "[r*z*cos(theta), r^2*sin(theta), 0]",
            "[x^2*z/sqrt(x^2 + y^2), x*y*z/sqrt(x^2 + y^2), y*sqrt(x^2 + y^2)]",
        ),
        ("r z", "cylindrical", "[r^3*z, r*z^2, r^2]", "[x*z*(x^2 + y^2) - y*z^2, y*z*(x^2 + y^2) + x*z^2, x^2 + y^2]"),
        ("r", "spherical", "[r^3]", "(x^2 + y^2 + z^2)*[x, y, z]"),
    ],
)
def test_curved_coordinates_agree_with_cartesian(coordinates, system, curved, cartesian, text):
    r = 1.3
    angle, z = (0.7 if "theta" in coordinates else 0.0), (0.0 if system == "spherical" else 1.6)
    directions = {"r": [math.cos(angle), math.sin(angle), 0], "theta": [-math.sin(angle), math.cos(angle), 0]}
    directions["phi" if system == "spherical" else "z"] = [0, 0, 1]
    expected = values(
        unchecked("x y z", define={"U": cartesian}), text, x=r * math.cos(angle), y=r * math.sin(angle), z=z
    )
    statement = unchecked(coordinates, system, define={"U": curved, "result": text})
    for index in np.ndindex(expected.shape):
        names = [list(directions)[position] for position in index]
        component = expected
        for name in names:
            component = directions[name] @ component
        read = f"result[{', '.join(names)}]" if names else "result"
        assert values(statement, read, r=r, theta=angle, z=z) == pytest.approx(component, abs=1e-10), read


def test_a_uniform_vector_has_no_derivative_by_the_angle():
    statement = unchecked("r theta", "cylindrical", define={"U": ["cos(theta)", "-sin(theta)"]})
    assert values(statement, "U_theta", theta=0.4) == pytest.approx([0, 0])


@pytest.mark.parametrize(("system", "power"), [("cylindrical", 2), ("spherical", 3)])
def test_the_hoop_stress_of_a_thick_vessel_is_lames(system, power):
    solution = Problem(
        domain={"r": [1, 2]},
        coordinates=system,
        fields="u",
        parameters={"mu": 2, "lam": 3},
        define={"U": ["u"], "S": HOOKE},
        equations="div(S) = 0",
        conditions=["S[r, r](1) = -1", "dot(S, normal) = 0 on boundary where r > 1"],
    ).solve("fd", tol=1e-6)
    hoop = (1 + 2**power / (power - 1)) / (2**power - 1)
    assert solution["S[theta, theta]"](r=1) == pytest.approx(hoop, rel=1e-5)


def solid(mu, lam, load, clamped):
    """One block on rollers, or clamped, spelt by tensors and by components."""
    common = {"domain": SQUARE, "fields": ["u", "v"], "parameters": {"mu": mu, "lam": lam, "q": load}}
    by_tensors = Problem(
        **common,
        define={"U": ["u", "v"], "S": HOOKE},
        equations="div(S) + q*[sin(pi*x)*cos(pi*y), 0] = 0",
        conditions=["U = 0 on box"]
        if clamped
        else ["dot(U, normal) = 0 on box", "cross(normal, dot(S, normal)) = 0 on box"],
    )
    rollers = [f"{line} = 0" for end in "01" for line in (f"u({end}, y)", f"v(x, {end})")] + ["sxy = 0 on box"]
    by_components = Problem(
        **common,
        define={"sxx": "(lam + 2*mu)*u_x + lam*v_y", "syy": "(lam + 2*mu)*v_y + lam*u_x", "sxy": "mu*(u_y + v_x)"},
        equations=["sxx_x + sxy_y + q*sin(pi*x)*cos(pi*y) = 0", "sxy_x + syy_y = 0"],
        conditions=["u = 0 on box", "v = 0 on box"] if clamped else rollers,
    )
    return by_tensors, by_components


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.floats(0.5, 5), st.floats(0, 5), st.floats(0.1, 10), st.booleans())
def test_tensors_solve_as_their_components_do(mu, lam, load, clamped):
    by_tensors, by_components = (problem.solve("fd", tol=1e-2) for problem in solid(mu, lam, load, clamped))
    assert by_tensors["U[x]"](x=0.4, y=0.2) == pytest.approx(by_components["u"](x=0.4, y=0.2), rel=1e-2)
    if not clamped:
        amplitude = load / (4 * math.pi**2) * (1 / mu + 1 / (lam + 2 * mu))
        assert by_tensors["u"](x=0.5, y=0) == pytest.approx(amplitude, rel=1e-2)


def test_a_divergence_keeps_its_fluxes():
    statement = unchecked("x y", fields=["u", "v"], equations="div(transpose(grad([u, v]))) = 0")
    first = statement.equations[0]
    v_x = JetVariable("v", ("x",)).symbol
    assert first.component == ("x",)
    assert first.written == JetVariable("u", ("x", "x")).symbol + Diff(v_x, sp.Symbol("y", real=True))


def test_a_symmetric_tensor_gives_each_equation_once():
    statement = unchecked("x y", fields=["a", "b", "c"], equations="[[a, b], [b, c]] = x*identity")
    assert [equation.component for equation in statement.equations] == [("x", "x"), ("x", "y"), ("y", "y")]


def test_a_tangential_condition_loses_its_normal_component_on_a_face():
    lines = {"conditions": "U - dot(U, normal)*normal = 0 on box where x <= 1", "define": {"U": ["u", "v"]}}
    (condition,) = unchecked("x y", fields=["u", "v"], **lines).conditions
    assert (condition.fixed, condition.residual) == ({"x": 1}, JetVariable("v").symbol)


def test_defined_vectors_can_be_recovered():
    statement = unchecked("r z", "cylindrical", ["u", "w"], define={"U": ["u", "w"], "G": "grad(U)", "f": "dn(U)"})
    assert statement.tensors.keys() == {"U", "G"}
    assert statement.tensors["U"] == (JetVariable("u").symbol, JetVariable("w").symbol)
    assert statement.tensors["G"][0][1] == JetVariable("u", ("z",)).symbol


def test_sympy_matrices_are_vectors_and_tensors():
    x, y = sp.symbols("x y")
    u, v = (sp.Function(name)(x, y) for name in "uv")
    div, grad = sp.symbols("div grad", cls=sp.Function)
    keys = {"define": {"U": sp.Matrix([u, v]), "K": sp.Matrix([[1, x], [0, 2]])}, "fields": ["u", "v"]}
    with_sympy = unchecked("x y", **keys, equations=sp.Eq(sp.Matrix([u.diff(x), v]), sp.Matrix([y, 0]), evaluate=False))
    with_text = unchecked("x y", **keys, equations="[u_x, v] = [y, 0]")
    assert [e.residual for e in with_sympy.equations] == [e.residual for e in with_text.equations]
    assert parse_expression(with_sympy, sp.IndexedBase("K")[x, y]) == parse_expression(with_text, "x")
    assert parse_expression(with_sympy, div(grad(u))) == parse_expression(with_text, "u_xx + u_yy")


def test_yaml_lists_need_no_quotes_and_the_source_gives_them_again(load):
    problem = load(
        "domain: {x: [0, 1], y: [0, 1]}\nfields: [u, v]\n"
        "define:\n  U: [u, v]\n  K: [[2, x], [x, 3]]\n"
        "equations: div(dot(grad(U), K)) = [1, 0]\nconditions: U = 0 on box\nguess: {U: [x, y]}\n"
    )
    source = problem.statement.source
    assert source["define"] == {"U": "[u, v]", "K": "[[2, x], [x, 3]]"}
    assert Problem(**source).statement.equations[0].residual == problem.statement.equations[0].residual
    assert {name: str(guess) for name, guess in problem.statement.guess.items()} == {"u": "x", "v": "y"}


@pytest.mark.parametrize("system", ["cartesian", "cylindrical"])
def test_a_manufactured_displacement_satisfies_every_line(worst_residual, system):
    problem = Problem(
        domain={"r": [1, 2], "z": [0, 1]},
        coordinates=system,
        region={"notch": "(r - 2)^2 + z^2 > 0.1"},
        fields=["u", "w"],
        parameters={"mu": 2, "lam": 3},
        define={"U": ["u", "w"], "S": HOOKE},
        equations="div(S) = 0",
        conditions=["U = 0 on box", "dot(S, normal) = 0 on notch"],
    )
    assert worst_residual(problem.manufacture(U=["r*sin(z)", "exp(r*z)"])) < 1e-12


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("U", "name a component with [r]"),
        ("div(U + 1)", "a vector and a number cannot be added"),
        ("trace(grad(U) + 1)", "identity"),
        ("norm(U*U)", "dot(a, b)"),
        ("div(u)", "a vector is needed"),
        ("det(U)", "a tensor is needed"),
        ("U[0]", "named by its direction: r, theta, z"),
        ("U[r, z]", "no such component"),
        ("norm([1, 2, 3, 4])", "(r, z) or (r, theta, z)"),
        ("div([[u, 0], [0, w]])[r]", "hoop component"),
        ("integral(U)[r]", "turns with the angle"),
        ("norm(inv(0*identity))", "no inverse"),
        ("normal[r]", "only in a condition on the boundary"),
        ("sin(u where r > 1)", "only in integral"),
        ("(U)[r](1, z)", "only a component of a name"),
        ("norm(outer(outer(grad(U), grad(U)), U))", "limit"),
        ("trace(I)", "written identity"),
    ],
)
def test_faulty_tensor(refusal, text, words):
    statement = unchecked("r z", "cylindrical", ["u", "w"], define={"U": ["u", "w"]})
    assert words in refusal(parse_expression, statement, text)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"equations": "grad(u) = 1"}, "a vector and a number cannot be equal"),
        ({"equations": "[u, 0] = [1, 1]"}, "component [y] of this line holds no field"),
        ({"parameters": {"g": [0, 9]}}, "belongs under 'define'"),
    ],
)
def test_faulty_line(refusal, keys, words):
    assert words in refusal(unchecked, "x y", **keys)


def test_a_declared_name_hides_a_built_in_one():
    statement = unchecked("x y", parameters={"normal": 2, "identity": 3}, define={"trace": "x"})
    assert values(statement, "normal*identity*trace", x=5, **statement.parameters) == 30
