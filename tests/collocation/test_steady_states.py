"""Which of several steady states `fd` returns, and what it says of the others."""

import json
import re

import numpy as np
import pytest
from scipy import optimize, special

from pdsl import ConvergenceError, Problem, ProblemError
from pdsl.solvers import FiniteDifferences

LINE, SQUARE = {"x": [0, 1]}, {"x": [0, 1], "y": [0, 1]}
HELD, SEALED = ["u = 0 on boundary"], ["dn(u) = 0 on boundary"]
LAYER = {"x": [0, 10]}


def problem(equations, conditions=HELD, domain=LINE, fields="u", **keys):
    return Problem(domain=domain, fields=fields, equations=equations, conditions=conditions, **keys)


def guesses(text):
    return [json.loads(found) for found in re.findall(r"guess: (\{.*?\})", text)]


def elastica_modulus(load):
    """The sine of half the end angle, at this multiple of the buckling load."""
    return optimize.brentq(lambda k: 2 * special.ellipk(k * k) / np.pi - load**0.5, 0, 1 - 1e-12)


def bratu_middle(strength, upper):
    bounds = (4.7987, 30) if upper else (1e-6, 4.7987)
    angle = optimize.brentq(lambda a: a - (2 * strength) ** 0.5 * np.cosh(a / 4), *bounds)
    return 2 * np.log(np.cosh(angle / 4))


@pytest.mark.parametrize("equation", ["u'' + 3.5*exp(u) = 0", "-u'' = 3.5*exp(u)", "-1e-9*u''*exp(-u) = 3.5e-9"])
def test_weak_data_lead_to_the_lower_branch_however_it_is_written(equation):
    solution = problem(equation).solve("fd", tol=1e-7)
    assert solution["u"](x=0.5) == pytest.approx(bratu_middle(3.5, upper=False))
    assert not solution.report.notes


@pytest.mark.parametrize("equation", ["u'' + exp(u) = 0", "-u'' = exp(u)"])
def test_a_guess_may_choose_an_unstable_state_which_is_marked(equation):
    solution = problem(equation, guess={"u": "4*sin(pi*x)"}).solve("fd", tol=1e-7)
    assert solution["u"](x=0.5) == pytest.approx(bratu_middle(1, upper=True))
    assert "unstable" in solution.report.notes[0]


def test_no_solution_is_suggested_only_past_a_fold():
    with pytest.raises(ConvergenceError, match="may have no solution"):
        problem("u'' + 3.6*exp(u) = 0").solve("fd")
    with pytest.raises(ConvergenceError) as caught:
        problem("u'' + exp(u) = 0", guess={"u": "600*sin(pi*x)"}).solve("fd")
    assert "no solution" not in str(caught.value)


@pytest.mark.parametrize(("strength", "bracket"), [(1e9, (300, 310)), (3e10, (850, 900))])
def test_a_reactor_stays_cold_while_it_can_and_ignites_when_it_must(strength, bracket):
    right = optimize.brentq(lambda u: strength * np.exp(-8000 / u) * (900 - u) - 5 * (u - 300), *bracket)
    solution = problem(f"u'' + {strength}*exp(-8000/u)*(900 - u) = 5*(u - 300)", SEALED).solve("fd")
    assert solution["u"](x=0.3) == pytest.approx(right)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_population_leaves_the_unstable_empty_state(unit):
    solution = problem(f"u'' + 30*u*(1 - u/{unit}) = 0", SEALED).solve("fd")
    assert solution["u"](x=0.3) == pytest.approx(unit, rel=1e-6, abs=0)
    assert "u = 0 (unstable)" in solution.report.notes[0]


def test_an_empty_state_is_kept_where_it_is_stable():
    for equation, conditions in [
        ("u'' + 9*u*(1 - u) = 0", HELD),
        ("0.02*u'' - u' + 10*u*(1 - u) = 0", ["0.02*u'(0) = u(0)", "u'(1) = 0"]),  # washed out faster than it grows
    ]:
        solution = problem(equation, conditions).solve("fd")
        assert abs(solution["u"](x=0.9)) < 1e-12
        assert not solution.report.notes


def test_predators_and_prey_pass_two_unstable_states_to_coexist():
    equations = ["0.01*u'' + u*(1 - u - v) = 0", "0.01*v'' + v*(3*u - 1) = 0"]
    solution = problem(equations, [*SEALED, "dn(v) = 0 on boundary"], fields=["u", "v"]).solve("fd")
    assert (solution["u"](x=0.5), solution["v"](x=0.5)) == pytest.approx((1 / 3, 2 / 3))


@pytest.mark.parametrize(("side", "load"), [(1, 1.5), (-1, 1.5), (1, 12)])
def test_an_imperfection_decides_the_side_to_which_a_column_buckles(side, load):
    solution = problem(f"u'' + {load}*pi^2/4*sin(u) + {side}*1e-4*cos(u) = 0", ["u(0) = 0", "u'(1) = 0"]).solve("fd")
    assert solution["u"](x=1) == pytest.approx(side * 2 * np.arcsin(elastica_modulus(load)), rel=1e-3)


def test_a_column_in_equations_of_first_order_buckles_too():
    equations = ["a' = -1.5*pi^2/4e6*(w - 0.01)", "w' = sin(a)"]
    solution = problem(equations, ["w = 0 on boundary"], {"s": [1000, 3000]}, ["a", "w"]).solve("fd")
    assert solution["w"](s=2000) == pytest.approx(-4000 * elastica_modulus(1.5) / np.pi / 1.5**0.5, rel=1e-3)


def test_a_beam_of_fourth_order_buckles_toward_its_load():
    equation = "u'''' + (20 - 100*integral(u'^2, x, 0, 1))*u'' = 1e-3"
    solution = problem(equation, [*HELD, "u'' = 0 on boundary"]).solve("fd")
    assert solution["u"](x=0.5) == pytest.approx(((20 - np.pi**2) / 50) ** 0.5 / np.pi, rel=1e-3)


@pytest.mark.parametrize(
    ("equation", "domain", "middle"),
    [("0.01*u'' + u - u^3 = 0", LINE, {"x": 0.5}), ("0.03*laplace(u) + u - u^3 = 0", SQUARE, {"x": 0.5, "y": 0.5})],
)
def test_equal_claims_are_refused_with_a_working_guess_for_each(equation, domain, middle):
    with pytest.raises(ProblemError, match="several") as caught:
        problem(equation, domain=domain).solve("fd")
    up, down, flat = (problem(equation, domain=domain, guess=g).solve("fd") for g in guesses(str(caught.value)))
    assert up["u"](**middle) == pytest.approx(-down["u"](**middle), rel=1e-4)
    assert up["u"](**middle) > 0.7
    assert flat["u"](**middle) == 0
    assert [bool(solution.report.notes) for solution in (up, down, flat)] == [False, False, True]


def test_a_turing_pattern_and_its_mirror_image_have_equal_claims():
    equations = ["u'' + 30*(0.1 - u + u^2*v) = 0", "20*v'' + 30*(0.9 - u^2*v) = 0"]
    with pytest.raises(ProblemError, match=r"(?s)several.*u = 1, v = 0.9 \(unstable\)"):
        problem(equations, [*SEALED, "dn(v) = 0 on boundary"], fields=["u", "v"]).solve("fd")


def test_a_linear_problem_has_one_answer_whatever_its_stability():
    solution = problem("u'' + 30*u = 0", ["u(0) = 0", "u(1) = 1"], exact={"u": "sin(30^0.5*x)/sin(30^0.5)"}).solve("fd")
    assert solution.true_error < 1e-4
    assert not solution.report.notes


def test_an_unstable_state_is_returned_and_marked_if_there_is_no_other():
    equation = "u'' + 30*u + u^3 = (30 - pi^2)*sin(pi*x)/10 + sin(pi*x)^3/1000"
    solution = problem(equation, exact={"u": "sin(pi*x)/10"}).solve("fd")
    assert solution.true_error < 1e-4
    assert "No stable one" in solution.report.notes[0]


def test_stability_means_nothing_along_time():
    solution = problem("u'' + sin(u) = 0", ["u(0) = 0", "u(4) = 0.01"], {"t": [0, 4]}).solve("fd")
    assert solution["u"](t=2) == pytest.approx(0.01 * np.sin(2) / np.sin(4), rel=1e-3)
    assert not solution.report.notes


@pytest.mark.parametrize(
    ("fields", "equations", "conditions", "shear"),
    [
        ("f", "f''' + f*f'' = 0.15*(1 - f'^2)", ["f(0) = 0", "f'(0) = 0", "f'(10) = 1"], "f''"),
        (["f", "u"], ["f' = u", "u'' + f*u' = 0.15*(1 - u^2)"], ["f(0) = 0", "u(0) = 0", "u(10) = 1"], "u'"),
    ],
)
def test_a_boundary_layer_stays_attached_against_a_rising_pressure(fields, equations, conditions, shear):
    solution = problem(equations, conditions, LAYER, fields).solve("fd", tol=1e-6)
    assert solution[shear](x=0) == pytest.approx(0.21636, abs=2e-5)  # Falkner and Skan's, at beta = -0.15


@pytest.mark.parametrize("method", ["fd", FiniteDifferences(order=6)])
def test_the_flow_over_a_rotating_disk_is_not_one_that_only_a_coarse_grid_has(method):
    equations = ["H' = -2*F", "F^2 - (G + 1)^2 + H*F' = F''", "2*F*(G + 1) + H*G' = G''"]
    conditions = ["F(0) = 0", "G(0) = 0", "H(0) = 0", "F(20) = 0", "G(20) = -1"]
    solution = problem(equations, conditions, {"z": [0, 20]}, ["F", "G", "H"]).solve(method)
    assert solution["H"](z=20) == pytest.approx(-0.884474, abs=1e-4)  # von Karman's inflow


def test_radiation_takes_the_positive_root():
    solution = problem("20*u'' = 0", ["-20*u'(0) = 1e4", "-20*u'(1) = 5.67e-8*u(1)^4"]).solve("fd")
    assert solution["u"](x=1) == pytest.approx((1e4 / 5.67e-8) ** 0.25)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_leaky_wall_passes_all_of_the_recharge(unit):
    solution = problem(f"diff(u*u_x, x) = -{unit}^2", ["u_x(0) = 0", f"-u*u_x(1) = {unit}*u"]).solve("fd")
    assert solution["u"](x=1) == pytest.approx(unit, rel=1e-4)


@pytest.mark.parametrize("uptake", ["u/(1e-3 + u)", "1 - 1e-3/(1e-3 + u)", "u*(1e-3 + u)/(1e-6 + 2e-3*u + u^2)"])
def test_newton_does_not_cross_a_pole_however_it_is_spelled(uptake):
    solution = problem(f"u'' = 50*({uptake})", ["u'(0) = 0", "u(1) = 1"]).solve("fd", tol=1e-6)
    assert abs(solution["u"](x=0)) < 1e-5
    assert solution["u'"](x=1) == pytest.approx((100 * (1 - 1e-3 * np.log(1001))) ** 0.5, rel=1e-4)  # a first integral


def test_a_removable_singularity_is_no_barrier():
    equation = "u'' = u/(exp(u) - 1) + 6 - (3*x^2 - 1)/(exp(3*x^2 - 1) - 1)"
    assert problem(equation, ["u(0) = -1", "u(1) = 2"], exact={"u": "3*x^2 - 1"}).solve("fd").true_error < 1e-4


def test_a_reaction_of_half_order_leaves_a_dead_zone():
    exact = {"u": "max(2*x - 1, 0)^4"}
    assert problem("u'' = 48*sqrt(u)", ["u'(0) = 0", "u(1) = 1"], exact=exact).solve("fd").true_error < 1e-4


def test_a_condition_that_contradicts_the_others_in_a_small_part_is_noticed():
    with pytest.raises(ProblemError, match="no solution"):
        problem("laplace(u) = 0", ["u = x on boundary", "u(0.5, y) = if(0.3 < y < 0.3001, 7, 0.5)"], SQUARE).solve("fd")


@pytest.mark.parametrize(
    "equations",
    [
        ["sxx_x + sxy_y = 0", "sxy_x + syy_y = 0"],
        ["u_xx + 0.35*u_yy + 0.65*v_xy = 0", "v_yy + 0.35*v_xx + 0.65*u_xy = 0"],
    ],
)
def test_a_slender_cantilever_carries_all_of_its_end_load(equations):
    stresses = {"sxx": "(u_x + 0.3*v_y)/0.91", "syy": "(v_y + 0.3*u_x)/0.91", "sxy": "(u_y + v_x)/2.6"}
    conditions = ["u(0, y) = 0", "v(0, y) = 0", "sxx(1, y) = 0", "sxy(1, y) = -1"]
    conditions += [f"{name} = 0 on box where 0 < x < 1" for name in ("syy", "sxy")]
    beam = problem(equations, conditions, {"x": [0, 1], "y": [-0.025, 0.025]}, ["u", "v"], define=stresses)
    assert beam.solve("fd")["sxx"](x=0.5, y=0.025) == pytest.approx(60, rel=1e-5)  # by statics


@pytest.mark.parametrize("heating", [0.6, 1, 5, 50])
def test_a_slab_past_its_ignition_limit_may_have_no_solution(heating):
    stated = {"equations": f"0.2*T'' + {heating}*exp((T - 300)/12) = 0", "conditions": "T = 300 on boundary"}
    with pytest.raises(ConvergenceError, match="may have no solution"):
        Problem(domain={"x": [0, 4]}, fields="T", **stated).solve()
