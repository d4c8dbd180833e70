"""How eigenvalues, impulses, events, delays and open bounds are read, and what their common slips are told."""

import math

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import linear_sum_assignment

from pdsl import Problem
from pdsl.cli.check import description
from pdsl.language.eigenvalues import powers
from pdsl.language.kinds import ProblemKind
from pdsl.language.printing import to_text
from pdsl.numerics.assignment import assign_sparse

STRING = "domain: {x: [0, 1]}\nfields: u\n"
FIXED = "conditions: [u(0) = 0, u(1) = 0]\n"
MODES = STRING + FIXED + "eigenvalue: E\n"
LINE = "domain: {x: [-inf, inf]}\nfields: u\n"
ROD = "domain: {x: [0, 1], t: [0, 1]}\nfields: u\nequations: u_t = u_xx/10\n"
TIME = "domain: {t: [0, 10]}\nfields: y\n"
DELAY = TIME + "equations: y' = -y(t - 1)\n"
BALL = TIME + "equations: y'' = -9.8\nconditions: [y(0) = 1, y'(0) = 0]\n"
MELT = "domain: {x: [0, s(t)], t: [0, 1]}\n"
KINDS = {
    ProblemKind.EIGENVALUE: MODES + "equations: u'' + E^2*u = 0",
    ProblemKind.EVENTS: BALL + "events: y' = -y'/2 and y = 0 when y < 0",
    ProblemKind.DELAY: DELAY + "conditions: y = cos(t) where t <= 0",
    ProblemKind.MOVING_BOUND: MELT + "fields: [u(x, t), s(t)]\nequations: [u_t = u_xx, s' = -u_x(s(t), t)]\n"
    "conditions: [u(0, t) = 1, u(s(t), t) = 0, s(0) = 0]",
    ProblemKind.POINT_SOURCE: "domain: {x: [-1, 1], y: [-1, 1]}\nfields: u\nequations: laplace(u) = delta(x, y)\n"
    "conditions: u = 0 on boundary",
}


def lines(statement):
    return [to_text(relation.written, statement, relation.fixed) for relation in statement.relations]


@pytest.mark.parametrize("kind", ProblemKind)
def test_each_kind_is_listed_described_and_built_again_from_its_source(load, kind):
    problem = load(KINDS[kind])
    again = Problem(**problem.statement.source).statement
    assert problem.statement.kinds == again.kinds == (kind,)
    assert lines(again) == lines(problem.statement)
    assert f"with {kind.value}." in description(again)
    assert "$$" in problem._repr_markdown_()


@pytest.mark.parametrize("kind", [ProblemKind.EIGENVALUE, ProblemKind.EVENTS, ProblemKind.DELAY])
def test_a_method_refuses_a_kind_that_it_has_not_declared(load, refusal, kind):
    assert f"it has {kind.value}. Use method 'fd'" in refusal(load(KINDS[kind]).solve, "ednn")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (STRING + FIXED + "unknowns: E\nequations: -u'' = E*u", "'eigenvalue: E'"),
        (STRING + FIXED + "unknowns: {E: {guess: 1}}\nequations: -u'' = E*u", "'eigenvalue: E'"),
        (STRING + FIXED + "equations: -u'' = E*u", "'eigenvalue: E'"),
        (MODES + "modes: 3\nequations: -u'' = E*u", "--modes"),
        (MODES + "equations: -u'' = u/E", "polynomial"),
        (MODES + "equations: -u'' = E*u + 1", "a field in every term"),
        (MODES + "equations: -u'' = E*u + delta(x - 0.5)", "a field in every term"),
        (MODES + "equations: -u'' = E*u^2", "linear"),
        (MODES + "equations: -u'' = 1j*E*conj(u)", "no re, im, conj"),
        (MODES + "equations: -u'' = re(E)*u", "no re, im, conj"),
        (MODES + "equations: -u'' = u", "appears in no equation"),
        (LINE + "equations: u'' = u + exp(-x^2)", "u = 0 on boundary"),
        (LINE + "equations: u'' = u\nconditions: u -> 0 as x -> inf", "u(inf) = 1"),
        (STRING + "equations: u'' = u\nconditions: [u(0) = 1, u(inf) = 0]", "Write inf as its bound"),
        (STRING + FIXED + "equations: u'' = 2i*u", "written 2j"),
        (STRING + FIXED + "equations: u'' = sqrt(-1)*u", "written 1j"),
        (STRING + FIXED + "equations: u'' = delta(x^2 - 0.5)", "a coordinate less a constant"),
        (STRING + FIXED + "equations: u'' = delta(u)", "'events'"),
        (ROD + "conditions: [u(x, 0) = 1, u(0, t) = u(1, t)]", "'periodic: x'"),
        (DELAY + "conditions: y(0) = 1", "y = 1 where t <= 0"),
        (DELAY + "conditions: y = 1 for t <= 0", "'where'"),
        (DELAY + "conditions: y = 1 where -0.5 <= t <= 0", "its history leaves out"),
        (DELAY + "conditions: [y = 1 where t <= 0, y = 2 where t < -0.5]", "contradicts"),
        (TIME + "equations: y' = y(t + 1)\nconditions: y = 1 where t <= 0", "only look back"),
        (TIME + "equations: y' = y(1 - y)\nconditions: y = 1 where t <= 0", "needs its '*'"),
        (TIME + "equations: y' = integral(y(s), s, t - 1, t)\nconditions: y = 1 where t <= 0", "field w of its own"),
        (BALL + "events: y' = -y' when y = 0", "takes an inequality"),
        (BALL + "events: y += 1 when t > 1", "plain '='"),
        (BALL + "events: y'' = 0 when y < 0", "cannot set it"),
        (BALL + "events: [y = 1 when t > 1, y = 2 when t > 1]", "second value"),
        (ROD + "conditions: [u(x, 0) = 1, u = 0 on boundary]\nevents: u = 0 when u > 1", "t alone"),
        (MELT + "fields: [u, s]\nequations: u_t = u_xx", "'s: [t]'"),
        (
            MELT + "fields: u\ndefine: {s: 1 + t}\nequations: u_t = u_xx\nconditions: [u(0, t) = 1, u(x, 0) = 1]",
            "u(s(t), t)",
        ),
    ],
    ids=lambda text: text[-24:],
)
def test_a_slip_gets_its_hint(load, refusal, text, words):
    assert words in refusal(load, text)


def test_a_parameter_may_hold_the_eigenvalue(load):
    statement = load(MODES + "parameters: {k: E/c, c: 2}\nequations: u'' + k^2*u = E*u'").statement
    assert powers(statement) == (0, 1, 2)


def test_a_history_gives_the_initial_state_that_no_condition_does(load):
    text = TIME + "equations: y'' = -diff(y(t/2 - 1), t)\nconditions: [y = sin(t) where t <= 0, y(0) = 5]"
    assert lines(load(text).statement) == ["y_tt + y_t(t/2 - 1)/2", "y(0) - 5", "y_t(0) - cos(t)"]


def test_the_rate_at_a_moving_bound_follows_the_bound(load):
    text = MELT + "fields: u\ndefine: {s: 1 + 2*t}\nequations: u_t = u_xx\nconditions:\n"
    text += "  - u(0, t) = 1\n  - u(x, 0) = 1\n  - diff(u(s, t), t) = 0"
    assert lines(load(text).statement)[-1] == "u_t(s(t), t) + 2*u_x(s(t), t)"


def test_what_only_events_set_stays_constant_between_them(load):
    text = "domain: {t: [0, 2]}\nfields: [T, h]\nequations: T' = h - T\nconditions: [T(0) = 0, h(0) = 1]\n"
    solution = load(text + "events: [h = 0 when T > 0.8, h = 1 when T < 0.1]").solve()
    assert solution["T"](t=2) == approx(4 * math.exp(-2), rel=1e-4)


@pytest.mark.parametrize(
    ("impulse", "total"),
    [
        ("delta(3 - 2*t)", 0.5),
        ("delta(mod(t, 4) - 1)", 3),
        ("delta(1 - mod(t, 4))", 3),
        ("delta(mod(-2*t, 4) - 1)", 2.5),
    ],
)
def test_an_impulse_has_the_area_that_its_slope_gives(load, impulse, total):
    assert load(f"{TIME}equations: y' = {impulse}\nconditions: y(0) = 0").solve()["y"](t=9.75) == approx(total)


def test_sympys_impulses_and_infinities(load):
    x = sp.Symbol("x")
    u = sp.Function("u")
    equation = sp.Eq(u(x).diff(x, 2), u(x) + sp.DiracDelta(x - 1, 1))
    statement = Problem(
        domain={x: (-math.inf, sp.oo)}, fields=u, equations=equation, conditions={u(sp.oo): 0, u(-sp.oo): 0}
    )
    typed = load(LINE + "equations: u'' = u + delta'(x - 1)\nconditions: [u(inf) = 0, u(-inf) = 0]").statement
    assert [r.written for r in statement.statement.relations] == [r.written for r in typed.relations]
    assert statement.statement.infinite == {"x": (True, True)}


def test_an_infinite_interval_is_first_cut_beyond_every_place(load):
    text = "domain: {x: [0, L]}\nparameters: {L: inf}\nfields: u\nequations: u'' = u\nconditions: [u(50) = 1, u(L) = 0]"
    statement = load(text).statement
    assert [condition.fixed["x"] for condition in statement.conditions] == [50, statement.domain["x"][1]]
    assert statement.domain["x"][1] > 50
    far = load(LINE + "equations: u'' = u\nconditions: [u = 1 on boundary where x > 70, u(-inf) = 0]").statement
    assert far.conditions[0].fixed["x"] == far.domain["x"][1] > 70


def test_an_impulse_far_out_on_an_infinite_line_is_not_cut_off(load):
    solution = load(LINE + "equations: u'' = u - delta(x - 50)\nconditions: u = 0 on boundary").solve()
    assert solution["u"](x=50) == approx(0.5, rel=1e-4)


@pytest.mark.parametrize(("coefficient", "periodic"), [("2 + sin(2*pi*x)", ("x",)), ("1 + x", ())])
def test_equal_values_and_slopes_mean_periodic_where_the_ends_agree(coefficient, periodic):
    ties = ["u(0) = u(1)", "u'(1) = u'(0)"]
    problem = Problem(domain={"x": [0, 1]}, fields="u", equations=f"({coefficient})*u'' - u = 1", conditions=ties)
    assert problem.statement.periodic == periodic
    assert len(problem.statement.conditions) == 2 * (not periodic)


def test_commas_inside_calls_need_no_quotes(load):
    statement = load(
        ROD + "parameters: {a: max(1, 3, 2), b: 4}\nconditions: [u(x, 0) = a, u = b on boundary]"
    ).statement
    assert statement.parameters == {"a": 3, "b": 4}


def test_an_impulse_and_an_event_have_units(load, refusal):
    text = TIME + "units: {t: s, y: m}\nparameters: {d: 1 m, v: 1 m/s}\nconditions: y(0) = 0\n"
    assert load(text + "equations: y' = d*delta(t - 1)").statement.units["y"] == "m"
    assert "units do not agree" in refusal(load, text + "equations: y' = v*delta(t - 1)")
    assert "units do not agree" in refusal(load, text + "equations: y' = v\nevents: y = v when y > d")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.dictionaries(st.integers(0, 4), st.integers(-3, 3)), min_size=1, max_size=5))
def test_a_sparse_assignment_is_the_cheapest_of_the_largest(costs):
    dense = np.array([[row.get(column, 100) for column in range(5)] for row in costs])
    best = [cost for cost in dense[linear_sum_assignment(dense)] if cost < 100]
    pairs = assign_sparse(costs)
    assert (len(pairs), sum(costs[row][column] for row, column in pairs)) == (len(best), sum(best))
    assert len({column for _, column in pairs}) == len(pairs)
