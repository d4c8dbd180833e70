import math

import pytest
import sympy

from pdsl.language.build import parse_expression
from pdsl.language.numeric import evaluator
from pdsl.language.printing import to_text
from pdsl.language.symbols import Convolve, Diff, If, Integral, JetVariable, symbol
from pdsl.problem import Problem

x, k, r = map(symbol, "xkr")


def u(derivative="", **at):
    return JetVariable("u", tuple(derivative), tuple(at.items())).symbol


@pytest.fixture(scope="module")
def rod(heat):
    return heat(
        define={"flux": "-k*u_x", "g": "x^2*t", "wide": "x > 0.2", "K": "x*s"},
        equations="u_t = k*u_xx + 0*integral(K, s, 0, 1)",
    ).statement


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-x^2", -0.25),
        ("2^3^2", 512),
        ("x^-2", 4),
        ("2**-1*4", 2),
        ("1 - 2 - 3", -4),
        ("8/4/2", 1),
        ("1e-3 + .5 + 1.", 1.501),
        ("k*x^2 + 1", 1.75),
        ("if(0 < x < 1, 1, 2) + if(0 < t < 1, 10, 20)", 21),
        ("if(x >= 0.5, 1, 2) + if(x > 0.5, 10, 20) + if(x <= 0.5, 100, 200)", 121),
        ("if(not x > 1 and (t < 0 or wide), 1, 2)", 1),
        ("if(x > 0 or t < 0 and x > 1, 1, 2)", 1),
        ("abs(x - 2) + sign(x - 2) + sign(x - 0.5)", 0.5),
        ("max(x, t, -1) + 10*min(x, t, 1)", 6.5),
        ("mod(-x, 2) + mod(7, 4)", 4.5),
        ("sqrt((x - 1)^2)", 0.5),
        ("erf(x) + erfc(x)", 1),
        ("acot(x) + arcsinh(t) + sech(x)", math.atan(2) + math.asinh(1.5) + 1 / math.cosh(0.5)),
        ("log(exp(1)) + log10(100) + cot(pi/2)", 3),
        ("g_x + g_xt + diff(g, x, 2) + g(1, t)", 1.5 + 1 + 3 + 1.5),
        ("2 × x² − π·x⁻¹ + ½", 1 - 2 * math.pi),
    ],
)
def test_value_and_printing(rod, text, value):
    expression = parse_expression(rod, text)
    again = parse_expression(rod, to_text(expression, rod))
    point = {"x": 0.5, "t": 1.5, "k": 3}
    assert [evaluator(expression)(point), evaluator(again)(point)] == pytest.approx([value, value])


S1, X1, X2 = symbol("s#1"), symbol("x#1"), symbol("x#2")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("flux", -k * u("x")),
        ("flux_x", -k * u("xx")),
        ("flux(1, t)", -k * u("x", x=1.0)),
        ("u_xt - u_tx", 0),
        ("diff(u^2, x)", 2 * u() * u("x")),
        ("u(1 - 1e-13, 0.1 + 0.4)", u(x=1.0, t=0.5)),
        ("abs(u)", If(u(), u(), -u())),
        ("max(u, x)", If(u() - x, u(), x)),
        ("if(x > 0.25 and k >= x, 1, u)", If(x - 0.25, If(x - k, u(), 1), u())),
        ("integral(x*u, x, 0, 1)", Integral(X1 * u(x=X1.name), X1, 0, 1)),
        ("integral(K*u(s, t), s, 0, x)", Integral(x * S1 * u(x=S1.name), S1, 0, x)),
        ("integral(integral(u, x, 0, x), x, 0, 1)", Integral(Integral(u(x=X1.name), X1, 0, X2), X2, 0, 1)),
        ("diff(integral(u, x, 0, x), x)", u()),
        ("convolve(x^2, u_x)", Convolve(x**2, u("x"))),
        ("diff(convolve(abs(x), u), x)", Convolve(If(x, 1, -1), u())),
        ("dot([k], grad(u))", k * u("x")),
    ],
)
def test_primitives_and_printing(rod, text, expected):
    assert parse_expression(rod, text) == expected
    assert parse_expression(rod, to_text(sympy.S(expected), rod)) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("2 u", "2*u"),
        ("2x", "2*x"),
        ("(x + 1)(x - 1)", "'*'"),
        ("k(u + 1)", "k*(...)"),
        ("kx", "k*x"),
        ("sin(x", "')' is missing"),
        ("x)", "closes nothing"),
        ("0,5*x", "decimals with a point"),
        ("sinn(x)", "Did you mean 'sin'"),
        ("U", "Did you mean 'u'"),
        ("e^x", "exp(1)"),
        ("i*u", "is written 1j"),
        ("u_y", "coordinates x, t"),
        ("u'", "u_x"),
        ("u(t, 0)", "u(x, t)"),
        ("u(x, t - 1)", "cannot hold a delay"),
        ("u(0)", "u(x, t)"),
        ("u(2, t)", "outside the domain"),
        ("integral(u, x, 0, 2)", "outside the domain"),
        ("integral(u, k, 0, 1)", "not in use"),
        ("diff(u(0, t), x)", "u_x(...)"),
        ("diff(u, k)", "coordinates"),
        ("convolve(u, x)", "kernel"),
        ("convolve(t, u)", "kernel"),
        ("laplace(convolve(abs(x), u))", "may jump"),
        ("dn(u)", "boundary"),
        ("(x < 1)*u", "if("),
        ("if(x, 1, 2)", "inequality"),
        ("if(x == 1, 1, 2)", "only <"),
        ("sin(x, t)", "one argument"),
        ("1/0", "finite"),
        ("u/(k - 3)", "k = 3"),
        ("(-8)^(1/3)", "finite"),
        ("log(0)*u", "finite"),
        ("sqrt(-x^2)", "finite"),
        ("exp(exp(10))", "finite"),
        ("1e200*1e200*u", "finite"),
        ("9^9^9^9", "finite"),
        ("x^1001", "limit"),
        ("tanh((u^0.3 + x + t + k)^30)", "limit"),
        ("*".join(f"(x + {n})" for n in range(200)), "limit"),
        ("(x^1000)^1000", "limit"),
        ("u_xxxxxxxxx", "limit"),
        ("diff(u_xxxxx, t, 4)", "limit"),
        ("(" * 500 + "x" + ")" * 500, "limit"),
        ("sin(" * 70 + "x" + ")" * 70, "limit"),
        ("abs(1 + " * 25 + "x" + ")" * 25, "limit"),
        ("x + " * 20000 + "x", "limit"),
        ("__import__('os')", "no meaning"),
    ],
    ids=lambda value: value[:24],
)
def test_faulty_expression(rod, refusal, text, words):
    assert words in refusal(parse_expression, rod, text)


def test_a_branch_that_parameters_rule_out_may_be_infinite(rod):
    assert evaluator(parse_expression(rod, "if(k > 3, x/(k - 3), x)"))({"k": 3, "x": 0.5}) == 0.5


def test_declared_names_hide_built_in_ones(heat):
    values = {"E": 2, "I": 3, "lambda": 5, "α": 7, "pi": 11, "exp": 13, "u_inf": 17}
    statement = heat(parameters=values | {"k": "E*I*lambda*α*pi*exp*u_inf"}).statement
    assert statement.parameters["k"] == math.prod(values.values())


def test_derivatives_by_coordinates_of_several_letters(refusal):
    def problem(*names):
        equation = f"u = diff(u, {names[0]}, 2) + u_{names[0]}{names[1]}"
        return Problem(domain={name: [0, 1] for name in names}, periodic=names, fields="u", equations=equation)

    assert JetVariable("u", ("x1", "x12")).symbol in problem("x12", "x1").statement.equations[0].residual.free_symbols
    assert "more than one derivative" in refusal(problem, "x", "xx")


@pytest.mark.parametrize(("system", "curvature"), [("cartesian", 0), ("cylindrical", 1), ("spherical", 2)])
def test_fluxes_stay_readable(heat, system, curvature):
    keys = {"domain": {"r": [1, 2]}, "equations": "div(k*grad(u)) = 0", "conditions": "u = r on boundary"}
    equation = heat(coordinates=system, **keys).statement.equations[0]
    assert equation.written == Diff(k * u("r"), r) + curvature * k * u("r") / r
    assert equation.residual == k * u("rr") + curvature * k * u("r") / r


def test_polar_laplacian(heat, refusal):
    keys = {"domain": {"r": [0, 1], "theta": [0, "2*pi"]}, "periodic": "theta", "equations": "laplace(u) = 0"}
    statement = heat(coordinates="cylindrical", conditions="u = 1 on boundary", **keys).statement
    assert statement.equations[0].residual == u("rr") + u("r") / r + u(["theta", "theta"]) / r**2
    assert [condition.fixed for condition in statement.conditions] == [{"r": 1}]
    assert "coordinates: cylindrical" in refusal(heat, **keys)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"parameters": {"k": 1, "u_x": 2}}, "also reads as a derivative"),
        ({"parameters": {"k": 1, "x": 2}}, "both a coordinate and a parameter"),
        ({"parameters": {"k": "a", "a": "k"}}, "k -> a -> k"),
        ({"parameters": {"k": "x"}}, "'define'"),
        ({"parameters": {"k": 1, "on": 2}}, "word of the language"),
        ({"parameters": {"k": float("nan")}}, "finite"),
        ({"define": {"unused": "nonsense"}}, "unknown name"),
        ({"define": {f"a{n}": f"sin(a{n + 1}) + cos(a{n + 1})" for n in range(25)} | {"a25": "x"}}, "limit"),
        ({"define": {f"a{n}": f"a{n + 1}" for n in range(400)} | {"a400": "x"}}, "limit"),
        ({"domain": {"x": [1, 0], "t": [0, 1]}}, "lower to a higher"),
        ({"fields": {"u": ["t", "x"]}}, "domain's order"),
        ({"periodic": "y"}, "not a coordinate"),
        ({"coordinates": "spherical"}, "r alone"),
        ({"exact": {"v": "x"}}, "not a field"),
        ({"guess": "u^2"}, "may depend only on"),
        ({"region": {"front": "x < t"}}, "not supported yet"),
        ({"unknowns": {"a": {"guess": 1}}}, "used nowhere"),
        ({"equation": "u = 1"}, "Did you mean 'equations'"),
        ({"equations": "u_t - u_xx"}, "needs an '='"),
        ({"equations": "u_t = u_xx where x < 1"}, "belong in conditions"),
    ],
)
def test_faulty_declaration(heat, refusal, keys, words):
    assert words in refusal(heat, **keys)


def test_a_steep_exponential_keeps_its_value():
    problem = Problem(domain={"x": [0, 1]}, fields="u", equations="u = exp((x - 1)/1e-5)")
    assert problem.solve(tol=1e-6)["u"](x=1 - 1e-5) == pytest.approx(0.36787944, rel=1e-4)
