"""Units fix one coherent system, and the terms of a line must agree in it."""

import json
import math

import pytest

import pdsl
from pdsl import Problem

SLAB = {
    "units": {"x": "mm", "t": "min", "T": "degC"},
    "domain": {"x": [0, "0.1 m"], "t": [0, "32 s"]},
    "fields": "T",
    "parameters": {"k": "35 W/(m*K)", "rho": "7.2 g/cm^3", "c": "0.4405 kJ/(kg*K)", "air": "68 degF", "tau": "80 s"},
    "equations": "rho*c*T_t = k*T_xx",
    "conditions": ["T(x, 0) = air", "T = 100*sin(2*pi*t/tau) on boundary"],
}


def slab(**changes):
    return Problem(**SLAB | changes)


def converted(units, text):
    keys = {"domain": {"x": [0, 1]}, "fields": ["u", "w"], "equations": ["u = b", "w = b"]}
    return Problem(units=units, parameters={"a": text, "b": 1}, **keys).statement.parameters["a"]


@pytest.mark.parametrize(
    ("units", "text", "value"),
    [
        ({"x": "mm"}, "2 in", 50.8),
        ({"x": "mm"}, "5cm", 50),
        ({"x": "mm", "u": "MPa"}, "7850 kg/m³", 7.85e-9),
        ({"u": "mg", "w": "mg/L"}, "0.03 m3", 30),
        ({"x": "h"}, "0.5 1/min", 30),
        ({"x": "h"}, "2/day", 1 / 12),
        ({"x": "m"}, "1/b", 1),
        ({"x": "s"}, "60 rpm", 2 * math.pi),
        ({"x": "m"}, "30 deg", math.pi / 6),
        ({"x": "m"}, "5 %", 0.05),
        ({"u": "K"}, "20 °C", 293.15),
        ({"u": "degC"}, "212 degF", 100),
        ({"u": "degC"}, "300 K", 26.85),
        ({"u": "degF"}, "100 degC", 212),
        ({"u": "degF"}, "5 delta_degC", 9),
        ({"u": "degF"}, "9 1/degC", 5),
        ({"u": "degC"}, "25 W m-2 K-1", 25),
        ({"u": "K"}, "25 W/(m^2*degC)", 25),
    ],
)
def test_a_parameter_is_converted_to_the_system(units, text, value):
    assert converted(units, text) == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize(
    ("units", "text", "words"),
    [
        ({"x": "m", "u": "mm"}, "1", "fit no one system: with x in m, u would be counted in 1000 mm"),
        ({"u": "K", "w": "degC"}, "1", "zeros differ"),
        ({"u": "deg"}, "1", "pure number or in rad"),
        ({"y": "m"}, "1", "'y' in 'units' is not a name"),
        ({"x": "m"}, "3 furlongz", "not among the known units"),
        ({"x": "m"}, "3 m^9^9^9", "not among the known units"),
        ({"x": "m"}, "3 W/m*K", "Use brackets"),
        ({"x": "m"}, "3 dB", "logarithmic"),
        ({"a": "m"}, "3 s", "differ in dimension"),
        (None, "3 m", "the key 'units'"),
    ],
)
def test_faulty_units(refusal, units, text, words):
    assert words in refusal(converted, units, text)


@pytest.mark.parametrize(
    "equation",
    [
        "rho*c*diff(T, t) = div(k*grad(T)) + 5",
        "T_t = 660*T_xx - 0.1*(T - 20)",
        "rho*c*T_t = diff(k*(1 + 0.01*T)*T_x, x) - rho*c*(T - air)/tau*exp(-t/tau)",
        "T_t = k/(rho*c)*laplace(T) - 1e-9*(T + 273.15)^4 - 0.1*abs(T - air)^1.25",
        "T_t = if(x < 50, k, 2*k)/(rho*c)*T_xx + 3*sin(x)",
    ],
)
def test_sound_lines_pass(equation):
    assert slab(equations=equation).statement.domain == {"x": (0, 100), "t": (0, pytest.approx(32 / 60))}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"equations": "rho*T_t = 2*k*T_xx"}, "the units do not agree: 'rho*T_t' is in"),
        ({"equations": "rho*c*T_t = k*grad(T)"}, "the units do not agree"),
        ({"equations": "T_t = a*T_xx", "define": {"a": "k/rho"}}, "the units do not agree"),
        ({"equations": "rho*c*T_t = k*T_xx*exp(-t*tau)"}, "must be a pure number, but its units are min^2"),
        ({"equations": "rho*c*T_t = k*T_xx - 1e-9*T^4"}, "'T' holds a temperature in degC"),
        ({"equations": "rho*c*T_t = k*T_xx + exp(-5000/T)"}, "holds a temperature in degC"),
        ({"equations": "rho*c*T_t = k*T_xx - 1e-9*(T + air)^4"}, "holds a temperature in degC"),
        ({"conditions": ["T(x, 0) = air", "k*dn(T) = air on boundary"]}, "the units do not agree"),
        ({"domain": {"x": [0, "tau"], "t": [0, 1]}}, "x is in mm, but 'tau' is in min"),
        ({"domain": {"x": [0, "3 s"], "t": [0, 1]}}, "differ in dimension"),
    ],
)
def test_unsound_lines_are_refused(refusal, changes, words):
    assert words in refusal(slab, **changes)


@pytest.mark.parametrize(
    ("condition", "is_level"),
    [
        ("T = A", True),
        ("T = A + 5*sin(t/tau)", True),
        ("T = air*(1 - t/tau) + A*t/tau", True),
        ("k*dn(T) = h*(A - T)", True),
        ("T = air + A", False),
        ("T = 20 + A*sin(t/tau)", False),
        ("k*dn(T) = h*A", False),
    ],
)
def test_kelvins_beside_celsius_must_be_a_level(refusal, condition, is_level):
    parameters = SLAB["parameters"] | {"A": "300 K", "h": "10 W/(m^2*K)"}
    keys = {"parameters": parameters, "conditions": ["T(x, 0) = air", f"{condition} on boundary"]}
    if is_level:
        assert slab(**keys).statement.parameters["A"] == pytest.approx(26.85)
    else:
        assert "A is 26.85 degC" in refusal(slab, **keys)


@pytest.mark.slow
def test_a_batch_takes_quantities(refusal):
    import pint
    import sympy

    keys = {"units": {"t": "min"}, "domain": {"t": [0, 1]}, "fields": "u", "parameters": {"tau": "30 s"}}
    problem = Problem(**keys, equations="tau*u' = -u", conditions="u(0) = 1")
    assert "pint.Quantity(values, 's')" in refusal(problem.solve_batch, {"tau": [30, 60]}, {"t": [1]})
    batch = problem.solve_batch({sympy.Symbol("tau"): pint.Quantity([30, 60], "s")}, {sympy.Symbol("t"): [1]})
    assert batch["u"].flatten().tolist() == pytest.approx([math.exp(-2), math.exp(-1)], rel=1e-3)


def test_a_replacement_says_its_unit_where_that_is_in_doubt(refusal):
    problem = slab()
    assert problem.replace(tau="1 h").statement.parameters["tau"] == 60
    assert "as in '40 W/(m*K)'" in refusal(problem.replace, k=40)
    assert Problem(**json.loads(json.dumps(problem.statement.source))).statement.parameters["air"] == pytest.approx(20)
    assert r"35\ \text{W/(m*K)}" in problem._repr_markdown_()


def test_quantities_of_pint():
    import pint

    length = pint.Quantity(3, "inch")
    assert converted({"x": pint.Unit("mm")}, length) == pytest.approx(76.2)


def test_a_solution_carries_its_units(tmp_path):
    solution = Problem(
        units={"t": "min", "T": "degC"},
        domain={"t": [0, "1 h"]},
        fields="T",
        parameters={"tau": "1200 s", "air": "293.15 K"},
        equations="tau*T' = air - T",
        conditions="T(0) = 80",
    ).solve()
    assert solution["T"](t=40) == pytest.approx(20 + 60 * math.exp(-2), rel=1e-4)
    assert "t in min, T in degC" in repr(solution)
    assert solution.to_xarray()["T"].attrs == {"units": "degC"}
    solution.save(tmp_path / "T.csv")
    assert (tmp_path / "T.csv").read_text().startswith("t (min),T (degC)\n")
    solution.save(tmp_path / "T.nc")
    assert pdsl.load(tmp_path / "T.nc").statement.units["tau"] == "min"
    labels = {(axes.get_xlabel(), axes.get_ylabel()) for axes in solution.plot().axes}
    assert ("t (min)", "T (degC)") in labels
