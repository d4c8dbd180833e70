import json

import pytest
import sympy

from pdsl.language.build import build_statement
from pdsl.language.symbols import Convolve, Diff
from pdsl.problem import Problem


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("burgers", {"u": "exp(-nu*t)*cos(x) + t"}),
        ("kdv", {"u": "sin(pi*x - t)"}),
        ("lane_emden", {"psi": sympy.cos(sympy.Symbol("x"))}),
        ("hot_conductor", {"T": "50 + exp(x)"}),
        ("cavity", {"u": "sin(x*y)", "v": "x - y^2", "p": "1 + x*y"}),
        ("stirred_bath", {"T": "exp(x*t)", "bath": "t^2"}),
        ("robin_disk", {"u": "t + sin(x + 2*y)"}),
        ("heat_family", {"u": "k*x^3 + t"}),
        ("two_materials", {"u": "sin(x - 0.37)/a"}),
    ],
)
def test_the_expressions_become_the_solution(worst_residual, name, fields):
    problem = Problem.load(name).manufacture(**fields)
    assert problem.statement.exact.keys() == fields.keys()
    assert worst_residual(problem) < 1e-8
    again = build_statement(json.loads(json.dumps(problem.statement.source)))
    assert [r.residual for r in again.relations] == [r.residual for r in problem.statement.relations]


@pytest.mark.parametrize(
    "keys",
    [
        {"equations": "u_t = u_xx + integral((x - s)*u(s, t), s, 0, x) + u(0.5, t)"},
        {"equations": "u_t = diff(q(u)*u_x, x)", "tables": {"q": {"points": [-9, 9], "values": [1, 2]}}},
        {"conditions": ["u(x, 0) = 0", "u(0, t) = u(1, t)/2", "integral(u, x, 0, 1) = 1"]},
        {"conditions": ["u(x, 0) = 0", "dn(u) = -u^4 on boundary where t < 1", "u = 0 on box where t >= 1"]},
    ],
)
def test_integrals_tables_and_narrowed_conditions(heat, worst_residual, keys):
    assert worst_residual(heat(**keys).manufacture(u="sin(x + t)")) < 1e-12


def test_normals_in_polar_coordinates(heat, worst_residual):
    keys = {"domain": {"r": [1, 2], "theta": [0, 1]}, "coordinates": "cylindrical", "equations": "laplace(u) = 0"}
    assert worst_residual(heat(**keys, conditions="dn(u) + u = 0 on box").manufacture(u="r*exp(theta)")) < 1e-12


def test_only_the_normal_flux_must_be_continuous(heat, worst_residual):
    keys = {"domain": {"x": [0, 1], "y": [0, 1]}, "define": {"a": "if(x + y < 0.9, 1, 5)"}}
    problem = heat(**keys, equations="div(a*grad(u)) = 0", conditions="u = 0 on box")
    manufactured = problem.manufacture(u="sin(x + y - 0.9)/a + x - y")
    assert worst_residual(manufactured) < 1e-12
    assert manufactured.statement.equations[0].written.atoms(Diff) == problem.statement.equations[0].written.atoms(Diff)


def test_a_convolution_gets_its_own_source():
    problem = Problem.load("nonlocal_allen_cahn").manufacture(u="t*sin(pi*x)")
    operands = {term.args[1] for term in problem.statement.equations[0].residual.atoms(Convolve)}
    assert problem.statement.exact["u"] in operands


def test_it_stays_exact_when_parameters_change(heat, worst_residual):
    keys = {"domain": {"x": [0, "L"], "t": [0, 1]}, "parameters": {"k": 1, "L": 1}}
    problem = heat(**keys, conditions=["u(x, 0) = 0", "u(0, t) = 0", "k*u_x(L, t) = 0"])
    assert worst_residual(problem.manufacture(u="exp(k*x - t)").replace(k=2, L=3)) < 1e-12


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("cavity", {"u": "x"}, "none for v, p"),
        ("burgers", {"v": "x"}, "not a field"),
        ("burgers", {"u": "u^2"}, "may depend only on"),
        ("burgers", {"u": "log(x)"}, "no finite real value"),
        ("burgers", {"u": "abs(x - 0.1)"}, "u_x would jump at x = 0.1"),
        ("stirred_bath", {"T": "x", "bath": "x"}, "may depend only on"),
        ("kdv", {"u": "x"}, "not periodic in x"),
        ("kdv", {"u": "x^2"}, "u_x is -2 at one end"),
        ("two_materials", {"u": "x^2"}, "the flux would jump at x = 0.37"),
        ("two_materials", {"u": "x/a"}, "u would jump"),
    ],
)
def test_what_cannot_be_a_solution(refusal, name, fields, words):
    assert words in refusal(Problem.load(name).manufacture, **fields)
