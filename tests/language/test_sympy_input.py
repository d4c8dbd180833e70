import numpy as np
import pytest
import sympy as sp

from pdsl.language.build import parse_expression
from pdsl.problem import Problem

x, t, s, k, L = sp.symbols("x t s k L")
u, q = sp.symbols("u q", cls=sp.Function)


def test_sympy_and_text_give_the_same_statement():
    a = sp.Piecewise((k, x < L / 2), (1, True))
    with_sympy = Problem(
        domain={x: (0, L), t: np.array([0, 1])},
        fields=u(x, t),
        parameters={k: sp.Rational(1, 3), L: np.float64(2)},
        equations=sp.Eq(u(x, t).diff(t), sp.Derivative(a * u(x, t).diff(x), x)),
        conditions=[
            sp.Eq(u(x, 0), sp.sin(sp.pi * x)),
            sp.Eq(u(0, t), 0),
            sp.Eq(-k * u(x, t).diff(x).subs(x, L), 0.1 * u(L, t) ** 4),
        ],
        guess={u: x},
    ).statement
    with_text = Problem(
        domain={"x": [0, "L"], "t": [0, 1]},
        fields="u",
        parameters={"k": "1/3", "L": 2},
        equations="u_t = diff(if(x < L/2, k, 1)*u_x, x)",
        conditions=["u(x, 0) = sin(pi*x)", "u(0, t) = 0", "-k*u_x(L, t) = 0.1*u(L, t)^4"],
        guess="x",
    ).statement
    for key in ("domain", "fields", "parameters", "guess"):
        assert getattr(with_sympy, key) == getattr(with_text, key)
    for key in ("residual", "written", "free", "fixed"):
        assert [getattr(r, key) for r in with_sympy.relations] == [getattr(r, key) for r in with_text.relations]


@pytest.fixture(scope="module")
def rod(heat):
    return heat(tables={"q": {"points": [0, 9], "values": [1, 2]}}).statement


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        (u(x, t).diff(x, 2, t), "u_xxt"),
        (u(x, t).diff(x).subs(t, 0), "u_x(x, 0)"),
        (sp.Subs(sp.Derivative(x * u(x, t), x), x, 0.5), "0.5*u_x(0.5, t) + u(0.5, t)"),
        (sp.Integral(s * u(s, t), (s, 0, x)), "integral(s*u(s, t), s, 0, x)"),
        (sp.Integral(u(x, t), (x, 0, 1), (t, 0, 2)), "integral(integral(u, x, 0, 1), t, 0, 2)"),
        (q(2 * t).diff(t), "diff(q(2*t), t)"),
        (sp.Piecewise((1, (x > 0.5) & (t <= 1)), (0, True)), "if(x > 0.5 and t <= 1, 1, 0)"),
        (sp.Piecewise((1, x < 0.5), (2, x >= 0.5)), "if(x < 0.5, 1, 2)"),
        (
            sp.Abs(x) + sp.Max(0, x - 1) + sp.Mod(x, 2) + sp.Heaviside(t),
            "abs(x) + max(0, x - 1) + mod(x, 2) + if(t > 0, 1, 0)",
        ),
        (sp.E * x ** sp.Rational(-3, 2) / (2 * k), "exp(1)*x^(-3/2)/2/k"),
        (sp.Mul(-1, x + 1, t + 1) + (-2) ** k + (x**k) ** t, "-1*(x + 1)*(t + 1) + (-2)^k + (x^k)^t"),
        (0.1 + 1e-20 * x, "0.1 + 1e-20*x"),
    ],
)
def test_sympy_expression(rod, expression, text):
    assert parse_expression(rod, expression) == parse_expression(rod, text)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        (sp.oo, "infinity stands alone"),
        (sp.gamma(x), "no counterpart"),
        (sp.Symbol("x - t"), "not a name"),
        (sp.Integral(x, x), "limits"),
        (sp.Piecewise((1, x < 0.5)), "value everywhere"),
        (sp.Eq(x, x), "already reduced"),
        (u(x, t) == 0, "sympy.Eq"),
    ],
)
def test_faulty_sympy(rod, refusal, expression, words):
    assert words in refusal(parse_expression, rod, expression)


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_system_as_matrices(as_dict):
    state = sp.ImmutableMatrix([u(t), q(t)])
    start = state.subs(t, 0)
    statement = Problem(
        domain={t: (0, 1)},
        fields=state,
        parameters={k: 4},
        equations=sp.Eq(state.diff(t), sp.MatMul(sp.ImmutableMatrix([[0, 1], [-k, 0]]), state)),
        conditions={start: [1, 0]} if as_dict else sp.Eq(start, sp.Matrix([1, 0])),
    ).statement
    assert [r.residual for r in statement.equations] == [parse_expression(statement, e) for e in ("u' - q", "q' + k*u")]
    assert [r.residual for r in statement.conditions] == [parse_expression(statement, e) for e in ("u - 1", "q")]


def test_a_dict_of_conditions(heat):
    conditions = {u(x, 0): sp.sin(sp.pi * x), u(x, t).diff(x).subs(x, 0): 0, "u on boundary where x > 0": 2}
    lines = heat(conditions=conditions).statement.source["conditions"]
    assert (lines[0], lines[2]) == ("u(x, 0) = sin(pi*x)", "u = 2 on boundary where x > 0")
    assert heat(conditions=conditions).statement.conditions[1].fixed == {"x": 0}
