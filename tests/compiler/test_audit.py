"""Lowerings are broken on purpose, and the audit must catch each: the answer is then right, or refused by line."""

import dataclasses

import numpy as np
import pytest

import pdsl
from pdsl.compiler.audit import Answer, audit
from pdsl.compiler.discontinuities import breaks
from pdsl.solvers import Ednn, FiniteDifferences, Pinn, driver

WALL = {
    "domain": {"x": [0, 0.01]},
    "fields": "T",
    "equations": "diff(if(x < 0.003, 400, 2)*T', x) = 0",
    "conditions": ["T(0) = 350", "T(0.01) = 300"],
}
PLATE = {
    "domain": {"x": [0, 0.01], "y": [0, 0.01]},
    "fields": "T",
    "equations": "div(if(x < 0.003 and y < 0.008, 400, 2)*grad(T)) = 0",
    "conditions": ["T(0, y) = 350", "T(0.01, y) = 300", "T_y(x, 0) = 0", "T_y(x, 0.01) = 0"],
}
BEAM = {
    "domain": {"x": [0, 2]},
    "fields": "w",
    "equations": "diff(if(x < 0.7, 3e5, 2e5)*w'', x, 2) = 1000",
    "conditions": ["w(0) = 0", "w'(0) = 0", "w(2) = 0", "w''(2) = 0"],
}
ROD = {
    "domain": {"x": [0, 1], "t": [0, 2]},
    "fields": "T",
    "equations": "T_t = 0.1*T_xx - 0.05*(T - 290) + sin(3*x)",
    "conditions": ["T(x, 0) = 300", "T(0, t) = 300", "T_x(1, t) = 2*t"],
}
TANK = {
    "domain": {"t": [0, 1000]},
    "fields": "c",
    "equations": "c' = 1 - c + if(t > 400 and t < 400.001, 20, 0)",
    "conditions": "c(0) = 0",
}
SHAKEN = {
    "domain": {"t": [0, 3]},
    "fields": "z",
    "tables": {"g": {"points": [0, 1, 2, 3], "values": [0, 0, 0.1, 0.1]}},
    "equations": "z'' + z = 1 - g''(t)",
    "conditions": ["z(0) = 0", "z'(0) = 0"],
}
DISC = {
    "domain": {"x": [-1, 1], "y": [-1, 1]},
    "region": {"rim": "x^2 + y^2 < 1", "hole": "(x - 0.3)^2 + y^2 > 0.1^2"},
    "fields": "u",
    "equations": "laplace(u) = 0",
    "conditions": ["u = x on rim", "u = 0 on hole"],
}
PATTERN = {
    "domain": {"x": [0, 1], "y": [0, 1], "t": [0, 1]},
    "periodic": "x",
    "fields": "u",
    "equations": "u_t = convolve(exp(-(x^2 + y^2)/0.01), u)/0.03 - u",
    "conditions": "u(x, y, 0) = y*sin(2*pi*x)",
}
PEAK = {
    "domain": {"t": [0, 1]},
    "fields": ["u", "v"],
    "equations": ["u' = 1", "v' = 1 + 1e4*exp(-((u - 0.37)/1e-5)^2)"],
    "conditions": ["u(0) = 0", "v(0) = 0"],
}


def misreading(solver, keys):
    """The solver, but lowering another problem than the one that it is given."""
    other = pdsl.Problem(**keys).statement

    @dataclasses.dataclass(frozen=True)
    class Misreading(solver):
        def candidates(self, statement, task):
            return super().candidates(other, task)

    return Misreading()


def with_condition(keys, index, text):
    return {"conditions": [text if place == index else line for place, line in enumerate(keys["conditions"])]}


MISREADINGS = {
    "a joint in a wall": (WALL, {"equations": "T'' = 0"}, "diff"),
    "a joint in a plate": (PLATE, {"equations": "laplace(T) = 0"}, "div"),
    "a joint in the wrong place": (WALL, {"equations": "diff(if(x < 0.0031, 400, 2)*T', x) = 0"}, "diff"),
    "the moment's joint in a beam": (BEAM, {"equations": "if(x < 0.7, 3e5, 2e5)*w'''' = 1000"}, "diff"),
    "a term": (ROD, {"equations": "T_t = 0.1*T_xx + sin(3*x)"}, "T_t"),
    "one percent of a term": (ROD, {"equations": "T_t = 0.1*T_xx - 0.05*(T - 290) + 0.99*sin(3*x)"}, "T_t"),
    "a flux condition": (ROD, with_condition(ROD, 2, "T_x(1, t) = 0"), r"T_x\(1"),
    "a value condition": (ROD, with_condition(ROD, 1, "T_x(0, t) = 0"), r"T\(0, t"),
    "an initial condition": (ROD, with_condition(ROD, 0, "T(x, 0) = 300 + 0.1*x"), r"T\(x, 0"),
    "a condition at a point": (BEAM, with_condition(BEAM, 1, "w''(0) = 0"), r"w'\(0"),
    "a brief window": (TANK, {"equations": "c' = 1 - c"}, "c'"),
    "a table's impulses": (SHAKEN, {"equations": "z'' + z = 1"}, "z''"),
    "a peak of the solution": (PEAK, {"equations": ["u' = 1", "v' = 1"]}, "v'"),
    "a small source": (
        ROD | {"equations": "T_t = 0.1*T_xx + 1e5*atan2(1, ((x - 0.3)^2 + (t - 1)^2)^2/1e-12)"},
        {"equations": "T_t = 0.1*T_xx"},
        "T_t",
    ),
    "a convolution": (
        PATTERN,
        {"equations": "u_t = 0.9*convolve(exp(-(x^2 + y^2)/0.01), u)/0.03 - u"},
        "convolve",
    ),
    "an integral": (
        TANK | {"domain": {"t": [0, 5]}, "equations": "c' = 1 - integral(c(s), s, 0, t)"},
        {"equations": "c' = 1 - 0.9*integral(c(s), s, 0, t)"},
        "integral",
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "a convolution")) for name in MISREADINGS]
)
def test_what_a_lowering_drops_is_refused_by_line(name):
    keys, change, line = MISREADINGS[name]
    with pytest.raises(pdsl.ConvergenceError, match=rf"fails its audit.*{line}") as caught:
        pdsl.Problem(**keys).solve(misreading(FiniteDifferences, keys | change))
    assert not caught.value.solution.checked


@pytest.mark.parametrize("keys", [WALL, BEAM, ROD, TANK, SHAKEN, PEAK, PATTERN])
def test_the_summary_says_what_was_checked(keys):
    assert "integrated as written" in repr(pdsl.Problem(**keys).solve())


@pytest.mark.parametrize(
    ("solver", "keys", "change", "line"),
    [
        (Pinn, DISC, with_condition(DISC, 1, "u = x on hole"), "on hole"),
        (
            Pinn,
            DISC | with_condition(DISC, 1, "u = x on hole") | {"equations": "laplace(u) = 1"},
            {"equations": "laplace(u) = 0"},
            "laplace",
        ),
        (Ednn, ROD, {"equations": "T_t = 0.1*T_xx + sin(3*x)"}, "T_t"),
    ],
)
@pytest.mark.slow
def test_networks_are_audited_where_no_grid_judges_them(solver, keys, change, line, monkeypatch):
    monkeypatch.setattr(driver._Run, "_reference", lambda self: None)
    with pytest.raises(pdsl.ConvergenceError, match=rf"fails its audit.*{line}"):
        pdsl.Problem(**keys).solve(misreading(solver, keys | change), tol=1e-2)


@pytest.mark.parametrize(
    ("source", "flux", "line"),
    [
        ("exp(-((a - 0.43)^2 + (b - 0.2)^2)/1e-5)*3e4", "0", "laplace"),
        ("0", "1e5*exp(-((a - 0.43)/1e-5)^2)", "dn"),
        ("0", "if(0.43 < a < 0.43001, 1e5, 0)", "dn"),
    ],
)
def test_a_missing_peak_is_a_defect_although_it_is_far_narrower_than_tol(source, flux, line):
    def disc(source, flux):
        return pdsl.Problem(
            domain={"x": [-1, 1], "y": [-1, 1]},
            region={"rim": "x^2 + y^2 < 1"},
            fields=["a", "b", "u"],
            equations=["laplace(a) = 0", "laplace(b) = 0", f"-laplace(u) = 4 + {source}"],
            conditions=["a = x on rim", "b = y on rim", f"dn(u) + u = {flux} on rim"],
        )

    without = disc(0, 0).solve(tol=1e-2)
    answer = Answer(disc(source, flux).statement, without.fields, without.companion, without.report.scales, 1e-2)
    (defect,) = audit(answer).defects
    assert line in defect.relation.origin.cite()


def test_a_solver_that_is_sent_back_finds_the_break_that_it_was_not_told_of(monkeypatch):
    monkeypatch.setattr(breaks, "all_switches", lambda statement: [])
    solution = pdsl.Problem(**TANK).solve()
    assert solution["c"](t=400.5) == pytest.approx(1 + 20 * np.expm1(0.001) * np.exp(-0.5), abs=1e-5)
    assert len(solution.report.history) > 2


def test_a_solver_that_is_sent_back_finds_the_peak_that_it_strode_over(monkeypatch):
    monkeypatch.setattr("pdsl.solvers.collocation.discretisation.unresolved_cells", lambda *_: {})
    solution = pdsl.Problem(**PEAK).solve()
    assert solution["v"](t=1) == pytest.approx(1 + 0.1 * np.pi**0.5, abs=1e-4)
    assert len(solution.report.history) > 2


def test_an_answer_beyond_a_pole_is_refused():
    keys = {"domain": {"x": [-1, 1]}, "fields": "c", "conditions": ["c(-1) = 1", "c(1) = 1"]}
    problem = pdsl.Problem(**keys, equations="c'' = 3*c/(1e-7 + c)")
    with pytest.raises(pdsl.ConvergenceError, match="denominator that passes through zero"):
        problem.solve(misreading(FiniteDifferences, keys | {"equations": "c'' = 3"}))


def test_a_layer_that_is_nearly_as_thin_as_rounding_is_no_defect():
    problem = pdsl.Problem(domain={"t": [0, 10]}, fields="u", equations="u' = 1e12*(cos(t) - u)", conditions="u(0) = 0")
    assert problem.solve()["u"](t=2) == pytest.approx(np.cos(2), abs=1e-4)


def test_a_removable_zero_over_zero_is_no_pole():
    problem = pdsl.Problem(
        domain={"t": [0, 3]},
        fields=["v", "n"],
        equations=["v' = 1", "n' = (v - 1)/(1 - exp(1 - v))"],
        conditions=["v(0) = 0", "n(0) = 0"],
    )
    assert problem.solve()["n"](t=2) == pytest.approx(2.0550092, abs=1e-5)


@pytest.mark.slow
def test_a_network_may_jump_where_a_condition_says_so():
    problem = pdsl.Problem(
        domain={"x": [0, 1]},
        fields="T",
        define={"liner": "x < 0.5"},
        equations="div(grad(T)) = 0",
        conditions=["T(0) = 1", "T(1) = 0", "jump(T) = 0.4*dn(T) on liner"],
    )
    assert problem.solve(method=Pinn(reference=False))["T"](x=0.3) == pytest.approx(1 - 0.3 / 1.4, abs=1e-3)
