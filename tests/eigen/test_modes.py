"""Eigenvalues and modes against closed forms."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import special
from scipy.optimize import brentq

import pdsl
from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.cli.app import main
from pdsl.numerics.dominant_eigenpairs import dominant_eigenpairs

PI = np.pi
HELD = "u = 0 on boundary"
LINE = {"x": ["-inf", "inf"]}
DISC = {"domain": {"x": [-1, 1], "y": [-1, 1]}, "region": {"rim": "x^2 + y^2 < 1"}}
few = settings(max_examples=4, deadline=None, derandomize=True, database=None)


def problem(equations, conditions=(), domain=None, fields="u", **keys):
    domain = domain or {"x": [0, 1]}
    return Problem(domain=domain, fields=fields, eigenvalue="z", equations=equations, conditions=conditions, **keys)


def assert_values(modes, expected, tol=1e-4):
    """Each is within its own error, and that is within tol."""
    assert len(modes) == len(expected)
    for mode, right in zip(modes, expected):
        reading = mode["z"].read()
        assert mode.checked and mode.report.audit
        assert abs(reading.value - right) <= 3 * reading.error + 1e-11 * abs(right)
        assert reading.error <= tol * abs(right) or reading.value == right == 0


@few
@given(st.floats(-6, 6), st.floats(-12, 12), st.integers(1, 6))
def test_a_string_in_any_units(log_length, log_speed, count):
    length, speed = 10**log_length, 10**log_speed
    string = problem("c^2*u'' + z^2*u = 0", HELD, {"x": [0, length]}, parameters={"c": speed})
    modes = string.modes(count, tol=1e-7)
    assert_values(modes, np.arange(1, count + 1) * PI * speed / length, 1e-7)
    x = np.linspace(0, length, 41)
    assert np.abs(modes[-1]["u"](x=x)) == approx(np.abs(np.sin(count * PI * x / length)), abs=1e-6)


@few
@given(st.floats(0, 3000))
def test_the_nearest_values_come_first_and_none_is_skipped(near):
    every = (np.arange(1, 40) * PI) ** 2
    assert_values(problem("-u'' = z*u", HELD).modes(4, near), every[np.argsort(np.abs(every - near))][:4])


@few
@given(st.floats(0.1, 5))
def test_damping_makes_the_modes_of_a_real_problem_complex(damping):
    modes = problem("u'' = (z^2 + b*z)*u", HELD, parameters={"b": damping}).modes(2)
    first = -damping / 2 + 1j * np.sqrt(PI**2 - damping**2 / 4)
    assert_values(modes, [first, first.conjugate()])
    assert modes[0]["u"](x=0.25) == approx(np.sin(PI / 4), abs=1e-4)


def roots(function, starts):
    return [brentq(function, start, start + 1.5, xtol=1e-14) for start in starts]


CLOSED_FORMS = {
    "a free beam, with its rigid motions": (
        problem("2e3*u_xxxx = 0.8*z^2*u", ["u_xx = 0 on boundary", "u_xxx = 0 on boundary"]),
        [0, 0, 50 * roots(lambda k: np.cos(k) * np.cosh(k) - 1, [4])[0] ** 2],
    ),
    "buckling, with the load in a condition": (
        problem("u_xxxx + z*u_xx = 0", ["u(0) = 0", "u_x(0) = 0", "u_xx(1) = 0", "u_xxx(1) + z*u_x(1) = 0"]),
        [PI**2 / 4, 9 * PI**2 / 4],
    ),
    "a rod with a mass at its tip": (
        problem("u'' + z^2*u = 0", ["u(0) = 0", "u'(1) = z^2*u(1)"]),
        roots(lambda k: k * np.tan(k) - 1, [0, PI]),
    ),
    "Bessel": (problem("u'' + u'/x + (z^2 - 4/x^2)*u = 0", "u(1) = 0"), special.jn_zeros(2, 3)),
    "Legendre": (problem("diff((1 - x^2)*u_x, x) + z*u = 0", (), {"x": [-1, 1]}), [0, 2, 6, 12]),
    "a ring": (problem("-u'' = z*u", (), {"x": [0, "2*pi"]}, periodic="x"), [0, 1, 1, 4, 4, 9]),
    "momentum on a ring": (problem("-1j*u' = z*u", (), {"x": [0, "2*pi"]}, periodic="x"), [0, 1, -1]),
    "a drift": (problem("-u'' + 20*u' = z*u", HELD), 100 + (np.arange(1, 4) * PI) ** 2),
    "an integral equation": (problem("u = z*integral(min(x, s)*u(s), s, 0, 1)"), [PI**2 / 4, 9 * PI**2 / 4]),
    "two fields of which each mode has one": (
        problem(["-u'' = z*u", "-2*v'' = z*v"], [HELD, "v = 0 on boundary"], fields=["u", "v"]),
        PI**2 * np.array([1, 2, 4, 8]),
    ),
    "an oscillator on the whole line": (problem("-u'' + x^2*u = z*u", HELD, LINE), [1, 3, 5]),
    "Morse's well": (problem("-u'' + 25*(1 - exp(-x))^2*u = z*u", HELD, LINE), [4.75, 12.75]),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_closed_forms(name):
    stated, expected = CLOSED_FORMS[name]
    assert_values(stated.modes(len(expected)), expected)


@pytest.mark.slow
def test_a_torus_keeps_each_fourfold_value_with_independent_modes():
    torus = problem("-laplace(u) = z*u", (), {"x": [0, "2*pi"], "y": [0, "2*pi"]}, periodic=["x", "y"])
    modes = torus.modes(6)
    assert_values(modes, [0, 1, 1, 1, 1, 2])
    x, y = np.random.default_rng(0).uniform(0, 2 * PI, (2, 50))
    assert np.linalg.cond([mode["u"](x=x, y=y) for mode in modes]) < 10


@pytest.mark.slow
def test_hydrogen_has_levels_below_its_continuum_and_none_in_it():
    atom = problem("-u''/2 - u/r = z*u", HELD, {"r": [0, "inf"]})
    assert_values(atom.modes(2, near=-1), [-1 / 2, -1 / 8])
    with pytest.raises(ConvergenceError, match="continuous spectrum"):
        atom.modes(1, near=1, tol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("equation", "condition", "expected"),
    [
        ("-laplace(u) = z^2*u", HELD, [*special.jn_zeros(0, 1), *[*special.jn_zeros(1, 1)] * 2]),
        ("laplace(u) = 0", "dn(u) = z*u on boundary", [0, 1, 1, 2]),
    ],
)
def test_a_disc_by_finite_elements(equation, condition, expected):
    pytest.importorskip("ngsolve")
    modes = problem(equation, condition, **DISC).modes(len(expected))
    assert modes[0].report.method == "fem"
    assert_values(modes, expected)


def test_a_mode_is_saved_with_its_complex_eigenvalue(tmp_path):
    mode = problem("u'' = (z^2 + z)*u", HELD).solve()
    mode.save(tmp_path / "mode.nc")
    loaded = pdsl.load(tmp_path / "mode.nc")
    assert loaded["z"].read() == mode["z"].read()
    assert loaded["im(z)/(2*pi)"].read().value == approx(np.sqrt(PI**2 - 0.25) / (2 * PI))
    assert loaded["abs(u)"].max().value == approx(1)


def test_what_has_no_answer_is_refused():
    with pytest.raises(ProblemError, match="only 1 of the 2 modes"):
        problem("u'' = 0", ["u(0) = 0", "u'(1) = z*u(1)"]).modes(2)
    with pytest.raises(ProblemError, match="no mode"):
        problem("u'' + z*u = 0", ["u(0) = 0", "u'(0) = 0"]).modes(1)
    with pytest.raises(ProblemError, match=r"pinn cannot take this problem: it has an eigenvalue.*Use method 'fd'"):
        problem("-u'' = z*u", HELD).modes(1, method="pinn")
    with pytest.raises(ProblemError, match="all fields are complex or none"):
        problem(["u'' = 1j*z*u", "v'' = z*v"], [HELD, "v = 0 on boundary"], fields=["u", "v"], complex=["u"]).modes()
    with pytest.raises(ProblemError, match="whole number"):
        problem("-u'' = z*u", HELD).modes(0)


def test_the_command_writes_a_file_for_each_mode(tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["solve", "cantilever", "--modes", "2", "--near", "1400", "--json", "-o", str(tmp_path / "beam.nc")])
    assert stop.value.code == 0
    values = [mode["eigenvalue"]["value"] for mode in json.loads(capsys.readouterr().out)["modes"]]
    assert values == approx([1439.3612, 514.05224], rel=1e-5)
    assert pdsl.load(tmp_path / "beam-2.nc")["omega"].read().value == values[1]


def test_the_second_search_finds_the_copies_that_one_krylov_space_lacks():
    diagonal = np.concatenate([[9.0] * 5, [8.0], np.linspace(1, 0, 300)])
    found = dominant_eigenpairs(lambda vector: diagonal * vector, len(diagonal), np.dtype(float), 6, 1e-8)
    assert found.values[:6] == approx([9] * 5 + [8])
    assert np.linalg.matrix_rank(found.vectors[:6]) == 6


def test_a_table_that_is_too_short_is_refused():
    tables = {"k": {"points": [0, 0.5], "values": [1, 2]}}
    with pytest.raises(ProblemError, match=r"spans 0 to 0\.5"):
        problem("-u'' = z*k(x)*u", HELD, tables=tables).solve()


def test_a_coefficient_that_is_lost_by_cancellation_is_refused():
    equation = "-laplace(u) + 1e19*(sqrt(1 + 1e-17*x*y) - 1)*u = z*u"
    with pytest.raises(ProblemError, match="cancellation"):
        problem(equation, HELD, {"x": [0, 1], "y": [0, 1]}).solve()


@pytest.mark.slow
def test_the_error_of_an_eigenvalue_covers_that_of_a_curved_boundary():
    def cross_product(k):
        return special.j1(1.5 * k) * special.y1(5 * k) - special.j1(5 * k) * special.y1(1.5 * k)

    modes = Problem(
        domain={"x": [-5, 5], "y": [-5, 5]},
        region={"shield": "x^2 + y^2 < 25", "core": "x^2 + y^2 > 1.5^2"},
        fields="u",
        eigenvalue="k",
        equations="laplace(u) + k^2*u = 0",
        conditions="u = 0 on boundary",
    ).modes(4)
    for reading in (mode["k"].read() for mode in modes[1:3]):
        assert abs(reading.value - brentq(cross_product, 0.9, 1, xtol=1e-14)) < reading.error < 1e-5
