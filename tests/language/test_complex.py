"""Complex fields: their splitting against Python's own complex arithmetic, and their solutions against closed forms."""

import cmath

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import pdsl
from pdsl import Problem
from pdsl.language.build import parse_complex, parse_expression
from pdsl.language.numeric import evaluator
from pdsl.results.measure import differences

STRING = {"domain": {"x": [0, 1]}, "fields": "u", "equations": "u'' = k^2*u", "conditions": ["u(0) = 1", "u(1) = 0"]}
FORMULAS = {
    "u^3 - 2j/u + conj(u)*k": lambda u, k: u**3 - 2j / u + u.conjugate() * k,
    "sqrt(u) + log(u*k) + u^k + 2^u": lambda u, k: cmath.sqrt(u) + cmath.log(u * k) + u**k + 2**u,
    "sin(u)*cosh(k) + cos(u)/sinh(u)": lambda u, k: cmath.sin(u) * cmath.cosh(k) + cmath.cos(u) / cmath.sinh(u),
    "tan(u) - tanh(u) + sech(u)": lambda u, k: cmath.tan(u) - cmath.tanh(u) + 1 / cmath.cosh(u),
    "abs(u)*exp(1j*arg(k*u)) + re(u)*im(k)": lambda u, k: abs(u) * k * u / abs(k * u) + u.real * k.imag,
    "if(re(u) > 0, u, 1j)^-2 + sqrt(1j*im(u))": lambda u, k: (u if u.real > 0 else 1j) ** -2 + cmath.sqrt(1j * u.imag),
}
parts = st.floats(0.1, 3) | st.floats(-3, -0.1)
numbers = st.builds(complex, parts, parts)


@pytest.fixture(scope="module")
def string():
    return Problem(**STRING, parameters={"k": 1 + 2j})


@pytest.mark.parametrize("text", FORMULAS)
def test_the_parts_are_those_of_pythons_arithmetic(string, text):
    real, imaginary = map(evaluator, parse_complex(string.statement, text))

    @settings(max_examples=20, deadline=None, derandomize=True)
    @given(numbers)
    def agrees(u):
        point = {"re(u)[|]": u.real, "im(u)[|]": u.imag}
        assert complex(real(point), imaginary(point)) == approx(FORMULAS[text](u, 1 + 2j), rel=1e-9)

    agrees()


@settings(max_examples=6, deadline=None, derandomize=True)
@given(numbers, numbers)
def test_a_damped_wave_with_an_impedance(k, z):
    x = np.linspace(0, 1, 7)
    keys = STRING | {"conditions": ["u(0) = 1", "u'(1) = z*u(1)"]}
    solution = Problem(**keys, parameters={"k": k, "z": z}).solve(tol=1e-7)
    wave = k * np.cosh(k * (1 - x)) - z * np.sinh(k * (1 - x))
    assert solution["u"](x=x) == approx(wave / wave[0], abs=1e-6 * np.abs(wave / wave[0]).max())


@pytest.mark.parametrize("value", [1, 1j])
def test_a_part_that_is_zero_is_no_trouble(value):
    keys = STRING | {"conditions": ["u(0) = a", "u(1) = 0"], "complex": "u"}
    solution = Problem(**keys, parameters={"k": 1, "a": value}).solve()
    assert solution["u"](x=0.5) == approx(value * np.sinh(0.5) / np.sinh(1))


def test_integrals_and_fluxes_are_split_too(worst_residual):
    problem = Problem(
        domain={"x": [0, 1]},
        fields="u",
        equations="diff((1 + 1j*x)*u_x, x) + integral(exp(1j*x*s)*u(s), s, 0, 1)*conj(u) = 0",
        conditions="u = 1 on boundary",
    ).manufacture(u="exp((1 + 2j)*x)")
    assert worst_residual(problem) < 1e-9


def test_only_the_listed_fields_are_complex():
    solution = Problem(
        domain={"t": [0, 1]},
        fields=["E", "T"],
        complex="E",
        equations=["E' = (2j - 1)*E", "T' = abs(E)^2 + max(T - 9, 0)"],
        conditions=["E(0) = 1", "T(0) = 0"],
    ).solve()
    assert list(solution.statement.fields) == ["re(E)", "im(E)", "T"]
    assert solution["T"](t=1) == approx((1 - np.exp(-2)) / 2)


def test_sympys_complex_numbers_and_a_saved_solution(tmp_path):
    t = sp.Symbol("t")
    y = sp.Function("y")
    rate = sp.I * y(t) * sp.conjugate(y(t)) * y(t) + sp.re(y(t)) - sp.re(y(t) + sp.I)
    Problem(domain={t: (0, 1)}, fields=y, equations=sp.Eq(y(t).diff(t), rate), conditions={y(0): 2j}).solve().save(
        tmp_path / "turn.nc"
    )
    assert pdsl.load(tmp_path / "turn.nc")["y"](t=1) == approx(2j * np.exp(4j), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "words"),
    [("u", "must be real"), ("if(u > 0, 1, 0)", "what is compared"), ("re(max(u, 0))", "argument of max")],
)
def test_what_must_be_real_says_so(string, refusal, text, words):
    assert words in refusal(parse_expression, string.statement, text)


def test_a_missing_condition_names_the_whole_field(refusal):
    assert refusal(Problem, **STRING | {"conditions": "u(0) = 1j"}, parameters={"k": 1}).endswith("as: u(1) = 0")


def test_tol_is_relative_to_the_whole_field():
    solution = Problem(**STRING | {"conditions": ["u(0) = 1e-9 + 1j", "u(1) = 0"]}, parameters={"k": 1}).solve()
    _, scales = differences(solution.statement, solution.fields, solution.fields)
    assert scales["re(u)"] == approx(scales["im(u)"])
    assert scales["re(u)"] == approx(np.std(np.sinh(np.linspace(0, 1, 9999)) / np.sinh(1)), rel=1e-3)
