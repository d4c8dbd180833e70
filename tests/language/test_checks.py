"""Each case is `coordinates | fields | equations | conditions`; every interval is [0, 1]."""

import pytest

from pdsl.language.remarks import remarks
from pdsl.problem import Problem

STOKES = "x y | u v p | laplace(u) = p_x; laplace(v) = p_y; u_x + v_y = 0"
HOLE = {"region": {"hole": "(x - 0.5)^2 + (y - 0.5)^2 > 0.04"}}
EIGENVALUE = {"fields": {"u": ["x"], "c": []}}


def problem(case, **keys):
    coordinates, fields, equations, conditions = (part.strip() for part in case.split("|"))
    given = {"domain": {name: [0, 1] for name in coordinates.split()}, "fields": fields.split()}
    lines = {"equations": equations.split(";"), "conditions": conditions.split(";") if conditions else []}
    return Problem(**given | lines | keys)


def cases(*items):
    """Ends each case with its further keys, which most leave out."""
    rows = [(item,) if isinstance(item, str) else item for item in items]
    return [row if isinstance(row[-1], dict) else (*row, {}) for row in rows]


@pytest.mark.parametrize(
    ("case", "keys"),
    cases(
        "x | u | u'' = u | u(0.3) = 1; u'(0.7) = 0",
        "x | u | u'' = u | u(0) = u(1); integral(u, x, 0, 1) = 1",
        "x | u | u'' + 2/x*u' = -1 | u(1) = 0",
        "x | u | diff(x*(1 - x)*u', x) = u - x | ",
        "x | u | (x - 0.5)*u' + u = 1 | ",
        "x | u v | u' = v; v' = -2*v/x - 1 | u(1) = 0",
        "x | u | u'' = 0 | u'(0) = 0; u'(1) = 1",
        "t | a b | a' = b; b' = -a | a(0) = 0; a(1) = 1",
        "t | a b | a' = -b; b = a^2 | a(0) = 1",
        "t | a b | a' + b' = -a; b = 2*a | a(0) = 1",
        "t | a b | a' = b; a = sin(t) | ",
        "x t | u | u_t + u_x = 0 | u(x, 0) = x; u(0, t) = 0",
        "x t | u | u_t - u_x = 0 | u(x, 0) = x; u(1, t) = 1",
        "x t | u | u_t + u_x = 0 | u(x, 1) = x; u(1, t) = 1",
        "x t | u | u_t + (x - 0.5)*u_x = 0 | u(x, 0) = x",
        "x t | u | u_t + x*u_x = 0 | u(x, 0) = x",
        "x t | u | u_t + sin(pi*x)*u_x = 0 | u(x, 0) = x",
        "x t | u | u_t + u*u_x = 0 | u(x, 0) = x - 0.5",
        "x t | u | u_t + (t - 0.5)*u_x = 0 | u(x, 0) = 0; u(0, t) = 0 where t > 0.5; u(1, t) = 0 where t < 0.5",
        "x t | u | u_t + x^2*u_xx + x*u_x = u | u(x, 1) = x; u(1, t) = 1",
        "x t | u | u_t = u_xx | u(x, 0) = 1; u = 0 on boundary",
        "x t | u | u_t = 0*u_xx - u | u(x, 0) = 1",
        "x t | u | u_t = if(x < 0.5, 1, 0)*u_xx | u(x, 0) = 1; u(0, t) = 1",
        "x t | u | u_t = -u_xx - u_xxxx | u(x, 0) = x; u = 0 on boundary; u_xx = 0 on boundary",
        "x t | u | u_t + u_xxx = 0 | u(x, 0) = x; u = 0 on boundary; u_x(1, t) = 0",
        "x t | u | u_t = u_xx | u(x, 0) = 1; u_x(0, t) = 0; integral(u, x, 0, 1) = 1",
        "x t | u | u_t = u_xx + sin(t) | u(x, 0) = u(x, 1); u = 0 on boundary",
        "x t | u | u_t = u_xx | u(x, 0) = 0; u(0, t) = 0; u(1, t) = 1 where t < 0.5; u_x(1, t) = 0 where t > 0.5",
        "x t | u v | u_t = u_xx - v; v_t = u - v | u(x, 0) = 1; v(x, 0) = 0; u = 0 on boundary",
        "x t | u v | u_t = v; v = u_xx | u(x, 0) = 1; u = 0 on boundary",
        "x t | c m | c_t = m_xx - c_xx; m = c^3 - c_xx | c(x, 0) = x; dn(c) = 0 on box; dn(m) = 0 on box",
        "x t | u f | u_t = u_xx + f; f_xx = u | u(x, 0) = 1; u = 0 on box; f(0, t) = 0; f_x(0, t) = 0",
        "x t | p v | p_t + v_x = 0; v_t + p_x = 0 | p(x, 0) = x; v(x, 0) = 0; v = 0 on boundary",
        "x y | u | u_yy = u_xx | u(x, 0) = x; u_y(x, 0) = 0; u(0, y) = 0; u(1, y) = 1",
        "x y | u | u_y = u_xx | u(x, 0) = x; u(0, y) = 0; u(1, y) = 1",
        "x y | u | u_xy = u | u(x, 0) = 1; u(0, y) = 1",
        "x y | u | laplace(u) = 0 | u(x, 0) = sin(pi*x); u(x, 1) = 1; u(0, y) = 0; u(1, y) = 0; u(1, 0) = 0",
        "x y | f w | laplace(f) = w; laplace(w) = 1 | f = 0 on boundary; dn(f) = 0 on boundary",
        STOKES + " | u = y on boundary; v = 0 on boundary; p(0, 0) = 0",
        ("x y | u | laplace(u) = sin(2*pi*x) | u(0, 0) = 0", {"periodic": ["x", "y"]}),
        ("x y | u | laplace(u) = 1 | u = 0 on boundary", HOLE),
        ("x t | u | u_t = u_xx + sin(2*pi*t) | u = 0 on boundary", {"periodic": "t"}),
        ("x | | u'' = c | u(0) = 0; u(1) = 0; u'(0) = 1", EIGENVALUE),
        ("x t | | u_t = u_xx + q | u(x, 0) = 0; u = 0 on box; u(0.5, t) = t", {"fields": {"u": ["x", "t"], "q": "t"}}),
    ),
)
def test_no_false_alarm(case, keys):
    assert len(problem(case, **keys).statement.equations) == len(case.split("|")[2].split(";"))


@pytest.mark.parametrize(
    ("case", "line", "keys"),
    cases(
        ("x t | u | u_t = u_xx | u(x, 0) = 0; u(0, t) = 0", "u(1, t) = 0"),
        ("x t | u | u_t = u_xx | u = 0 on boundary", "u(x, 0) = 0"),
        ("x t | u | u_tt = u_xx | u(x, 0) = x; u = 0 on boundary", "u_t(x, 0) = 0"),
        ("x t | u | u_tt = u_xx | u_t(x, 0) = x; u = 0 on boundary", "u(x, 0) = 0"),
        ("x t | u | u_t + u_x = 0 | u(x, 0) = x; u(1, t) = 0", "u(0, t) = 0"),
        ("x t | u | u_t = u_x | u(x, 0) = x", "u(1, t) = 0"),
        ("x t | u | u_t = diff((1 + u^2)*u_x, x) | u(x, 0) = x; u(1, t) = 0", "u(0, t) = 0"),
        ("x t | u | u_t = u_xx + 2/x*u_x | u(x, 0) = x; u_x(0, t) = 0", "u(1, t) = 0"),
        ("x t | u v | u_t = u_xx; v_t = v_xx | u(x, 0) = x; v(x, 0) = x; u = 0 on box; v(0, t) = 0", "v(1, t) = 0"),
        ("x t | u v | u_t = u_xx; v_t = u | u(x, 0) = x; u = 0 on box", "v(x, 0) = 0"),
        ("x | u | u'' = 1 | u(0) = 1", "u(1) = 0"),
        ("x | u | u'' = 1 | u(0) = 1; u(0) = 1", "u(1) = 0"),
        ("x | u | u'' + 2/x*u' = u | ", "u(1) = 0"),
        ("x | w | w'''' = 1 | w(0) = 0; w'(0) = 0; w(1) = 0", "w_x(1) = 0"),
        ("t | u | u'' = -u | u(0) = 1", "u_t(0) = 0"),
        ("t | a b c | a' = b; b' = c; c' = a | a(0) = 1; c(0) = 1", "b(0) = 0"),
        ("x y | u | laplace(u) = 1 | u(x, 0) = 0; u(x, 1) = 0; u(0, y) = 0; u(1, 0.5) = 0", "u(1, y) = 0"),
        (STOKES + " | u = y on boundary; v = 0 on boundary", "p(0, 0) = 0"),
        (STOKES + " | u = y on box; v(0, y) = 0; v(1, y) = 0; v(x, 0) = 0; p(0, 0) = 0", "v_y(x, 1) = 0"),
        ("x t | u | u_t + u_x = 0.01*u_xx | u(x, 0) = 0; u(0, t) = 1", "u_x(1, t) = 0"),
        ("x t | u | u_t + u_x = 0.01*u_xx | u(x, 0) = 0; u_x(1, t) = 0", "u(0, t) = 0"),
        ("x | u | 0.01*u'' + u' = u | u(1) = 1", "u_x(0) = 0"),
        ("x y | u | y*(1 - y)*u_x = laplace(u) | u(0, y) = 1; u(x, 0) = 0; u(x, 1) = 0", "u_x(1, y) = 0"),
        (STOKES + " | u = y*(1 - y) on box where x < 1; v = 0 on box; p(0, 0) = 0", "u_x(1, y) = 0"),
        ("x y | u | laplace(u) = 1 | u = 0 on box", "u = 0 on hole", HOLE),
    ),
)
def test_a_missing_condition_gets_a_line_that_does(refusal, case, line, keys):
    assert refusal(problem, case, **keys).endswith(f"such as: {line}")
    mended = problem(case + ("" if case.endswith("| ") else "; ") + line, **keys)
    assert mended.statement.conditions[-1].origin.text == line


@pytest.mark.parametrize(
    ("case", "words", "keys"),
    cases(
        ("x t | u | u_t = u_xx | u(x, 0) = 0; u(0, t) = 0; u(1, t) = 1 where t < 0.5", "at x = 1, near t = "),
        ("x t | u | u_t = u_xx | u(x, 0) = 0 where x < 0.5; u(x, 0) = 1 where x > 0.501; u = 0 on box", "x = 0.5"),
        ("x t | u | u_t = u_xx | u(x, 0) = 0; u = 0 on boundary; 2*u(1, t) = t", "contradicts 'u = 0 on boundary'"),
        ("x t | u | u_t = u_xx | u(x, 0) = 0 where x < 0.501; u(x, 0) = 1 where x > 0.5", "contradicts"),
        ("x y | u | laplace(u) = 1 | u = 0 on boundary; u(0, 0.5) = 1", "contradicts"),
        ("x y | u | laplace(u) = 1 | u = 0 on boundary; u = 1 on hole", "contradicts", HOLE),
        ("t | u | u' = u | u(0) = 1; u(0) = 2", "contradicts"),
        ("x t | u | u_t = -u_xx | u(x, 0) = x", "backwards"),
        ("x t | u | u_t = u_xx | u(x, 1) = x; u = 0 on boundary", "backwards"),
        ("x t | u | u_t = u_xxxx | u(x, 0) = x", "backwards"),
        ("x t | u | u_t = (x - 0.3)*u_xx | u(x, 0) = x; u = 0 on boundary", "backwards"),
        ("x t | u | u_t = u_xx | u(x, 0) = 0; u(0, t) = 0", "x is periodic", {"periodic": "x"}),
        ("x t | u | u_t = u_xx | u(x, 0) = 0; u(0, t) = 2*u(1, t)", "x is periodic", {"periodic": "x"}),
        ("x t | u | u_t = u_xx | u(x, 0) = 0; u = 0 on boundary", "periodic", {"periodic": "x"}),
        ("x | | -u'' = c*u | u = 0 on box; integral(u^2, x, 0, 1) = 1", "eigenvalue: c", EIGENVALUE),
        ("x | | -u'' = c*u | u = 0 on box", "eigenvalue: c", EIGENVALUE),
        ("x | u | -u'' = lambda*u | u = 0 on box", "eigenvalue: lambda"),
        ("t | u v | u' = v | u(0) = 1", "1 equation for 2 fields"),
        ("t | u v | u' = u; u'' = u | u(0) = 1", "v appears in no equation"),
        ("t | u | u' = u; u(0) = 1 | ", "belongs under 'conditions'"),
        ("x k | u | u_x = u_k | u(0, k) = 1", "only indexes a family", {"family": "k"}),
        ("x | u | u'' = 1 | u = 0 on rim", "leaves nothing", {"region": {"rim": "x > 2"}}),
    ),
)
def test_refusal(refusal, case, words, keys):
    assert words in refusal(problem, case, **keys)


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        ("u_t = if(x < 0.25, 1, k)*u_xx", ["coefficient of u_xx jumps at x = 0.25"]),
        ("u_t = diff(if(x < 0.25, 1, k)*u_x, x)", []),
        ("u_t = if(t < 1, 1, k)*u_xx", []),
        ("u_t = (k + abs(x - 0.5))*u_xx", []),
        ("u_t = u_xx", ["'k' is never used"]),
    ],
)
def test_remarks(heat, equation, expected):
    found = remarks(heat(equations=equation).statement)
    assert len(found) == len(expected)
    assert all(words in remark for words, remark in zip(expected, found))
