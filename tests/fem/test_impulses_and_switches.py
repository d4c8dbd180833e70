"""Sources that are concentrated, and terms that the solution switches, against closed forms on a disc."""

from math import exp, log, pi, sqrt

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.optimize import brentq

from pdsl import Problem, ProblemError
from pdsl.compiler.point import Point
from pdsl.solvers import FiniteElements

pytest.importorskip("ngsolve")

DISC = {"x": [-1, 1], "y": [-1, 1]}


def on_a_disc(equation, *conditions, end=None, **keys):
    domain = {**DISC, "t": [0, end]} if end else DISC
    region = {"rim": "x^2 + y^2 < 1"}
    return Problem(domain=domain, region=region, fields="u", equations=equation, conditions=list(conditions), **keys)


def test_a_point_source_gives_greens_function():
    solution = on_a_disc("laplace(u) + 2*delta(0.6 - 2*x)*delta(y) = 0", "u = 0 on rim").solve("fem", tol=1e-3)
    assert solution["u"](x=0, y=0) == pytest.approx(-log(0.3) / 2 / pi, rel=1e-4)


def test_a_source_between_two_materials_makes_the_flux_jump():
    equation = "div(if(x^2 + y^2 < 0.25, 3, 1)*grad(u)) + 2*delta(sqrt(x^2 + y^2) - 0.5) = 0"
    assert on_a_disc(equation, "u = 0 on rim").solve()["u"](x=0, y=0) == pytest.approx(log(2), rel=1e-5)


@pytest.mark.parametrize("source", ["delta(0.5 - r)/r", "1.5*delta(r - 0.5)/(1 - r^2)"])
def test_the_factor_of_a_source_on_a_surface_may_be_infinite_elsewhere(source):
    problem = on_a_disc(f"laplace(u) + {source} = 0", "u = 0 on rim", define={"r": "sqrt(x^2 + y^2)"})
    assert problem.solve()["u"](x=0, y=0) == pytest.approx(log(2), rel=1e-5)


def test_a_load_on_a_slanting_wall_is_spread_by_the_slant():
    solution = on_a_disc("laplace(u) = 0", "dn(u) + u = delta(x - 0.6) on rim").solve(tol=1e-3)
    assert solution["integral(u on rim)"].read().value == pytest.approx(2 / 0.8, rel=1e-4)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("delta(x - 0.6)*delta(y - 0.8)", "on the boundary"),
        ("u*delta(x)*delta(y)", "infinite"),
        ("diff(delta(x), x)*delta(y)", "differentiated"),
    ],
)
def test_a_point_source_without_a_meaning_is_refused(source, words):
    with pytest.raises(ProblemError, match=words):
        on_a_disc(f"laplace(u) + {source} = 0", "u = 0 on rim").solve("fem")


def test_a_peak_in_a_condition_is_seen_between_nodes_and_between_stages():
    problem = on_a_disc("u_t = laplace(u)", "u(x, y, 0) = 1", "-dn(u) = exp(-((u - 0.6123)/1e-4)^2) on rim", end=1)
    system = FiniteElements().discretise(problem.statement, 1e-3)
    stages = (-0.8, 0.0, 1.0)

    def flagged(*functions):
        states = np.vstack([system.state_of({"u": function}) for function in functions])
        return set(system.unresolved(Point([states, 0 * states], np.array(stages) + 1), stages))

    assert flagged(*[lambda at: at["x"]] * 3) == {"cells"}
    assert flagged(lambda _: 0.9, lambda _: 0.7, lambda _: 0.5) == {"t"}
    assert not flagged(*[lambda at: at["x"] ** 2 + at["y"] ** 2] * 3)  # it passes the peak, but not at the wall


@pytest.mark.slow
def test_a_narrow_peak_in_a_walls_flux_hastens_the_cooling():
    flux = "0.1 + 0.1*u + 20*exp(-((u - 0.6)/0.002)^2)"
    solution = on_a_disc("u_t = 5e4*laplace(u)", "u(x, y, 0) = 1", f"-5e4*dn(u) = {flux} on rim", end=2).solve()

    def time_to(level):
        return quad(
            lambda u: 0.5 / (0.1 + 0.1 * u + 20 * exp(-(((u - 0.6) / 0.002) ** 2))), level, 1, points=[0.59, 0.61]
        )

    assert solution["u"](x=0, y=0, t=2) == pytest.approx(brentq(lambda u: time_to(u)[0] - 2, 0, 0.5), abs=1e-4)


@pytest.mark.slow
def test_a_reaction_that_stops_leaves_a_dead_zone():
    def profile(r, edge):
        return 2 * r**2 - 2 * edge**2 - 4 * edge**2 * log(r / edge)

    edge = brentq(lambda edge: profile(1, edge) - 1, 0.01, 0.99)
    solution = on_a_disc("laplace(u) = if(u > 0, 8, 0)", "u = 1 on rim").solve(tol=1e-3)
    assert solution["u"](x=[0, 0.8], y=0) == pytest.approx([0, profile(0.8, edge)], abs=3e-4)


def test_a_root_of_the_positive_part_has_no_slope_below_zero():
    system = FiniteElements().discretise(on_a_disc("laplace(u) = sqrt(max(u, 0))", "u = 1 on rim").statement, 1e-3)
    ones = system.uniform([1.0])[None]
    changes = [system.linearise(Point([level * ones])).product([ones])[0, ~system.is_constraint] for level in (-1, 2)]
    assert changes[0] == pytest.approx(0, abs=1e-12)
    assert changes[1] == pytest.approx(-(system.mass @ ones[0])[~system.is_constraint] / sqrt(8), abs=1e-12)


@pytest.mark.slow
def test_a_thermostat_holds_the_mean_at_its_set_point():
    problem = on_a_disc("u_t = laplace(u) - u + if(integral(u) < 1, 1, 0)", "u(x, y, 0) = 0", "dn(u) = 0 on rim", end=1)
    solution = problem.solve(tol=1e-3)
    assert solution["u"](x=0, y=0, t=[0.2, 1]) == pytest.approx([1 - exp(-0.2), 1 / pi], abs=2e-4)


@pytest.mark.slow
def test_auto_finds_the_dead_core_of_a_sphere():
    core = brentq(lambda core: 2 * (1 - 3 * core**2 + 2 * core**3) - 1, 0, 1)
    keys = {"domain": {"r": [0, 1]}, "coordinates": "spherical", "fields": "c", "conditions": "c(1) = 1"}
    solution = Problem(**keys, equations="laplace(c) = if(c > 0, 12, 0)").solve(tol=1e-3)
    assert solution["c"](r=[0.2, 0.8]) == pytest.approx([0, 2 * (0.64 - 3 * core**2 + 2.5 * core**3)], abs=1e-3)
