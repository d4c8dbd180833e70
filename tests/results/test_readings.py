import numpy as np
import pytest
from numpy import exp, log, pi
from pytest import approx

from pdsl import Problem, ProblemError
from pdsl.results.reading import Reading


def test_values_take_the_shape_of_all_arguments(rod):
    assert rod["T"](x=0.5, t=0).shape == ()
    assert rod["bath"](x=[0, 0.5, 1], t=[[0], [1]]).shape == (2, 3)
    assert rod["T"](x=[], t=1).shape == (0,)
    assert rod["bath"](t=1) == approx(1 - exp(-1))


def test_a_point_just_outside_counts_as_inside(rod, plate):
    assert rod["T_x"](x=1 + 9e-10, t=-1.9e-9) == rod["T_x"](x=1, t=0)
    assert np.isnan(plate["u"](x=[0, 0.5 - 1e-8, 0.5 - 1e-9, 0.5], y=0)).tolist() == [True, True, False, False]


def test_a_fixed_place_in_a_hole_has_no_value(plate):
    assert np.isnan(plate["u(0, y)"](y=[0, 0.9])).tolist() == [True, False]
    assert np.isnan(plate["u"].error(x=0, y=0))


@pytest.mark.parametrize(
    ("at", "words"),
    [
        ({"x": [0.5, 1 + 1e-8], "t": 0}, "x = 1.00000001 is outside the domain"),
        ({"x": 0.5}, "give a value for t"),
        ({"X": 0.5, "t": 0}, "Did you mean 'x'"),
        ({"x": 0.5, "t": 0, "k": 1}, "is a parameter"),
        ({"x": [0, 1], "t": [0, 1, 2]}, "do not broadcast"),
        *(({"x": bad, "t": 0}, "x must be a real number") for bad in ("0.5", None, np.nan, 1j, [[0], [0, 1]])),
    ],
)
def test_faulty_points_are_explained(rod, at, words):
    with pytest.raises(ProblemError, match=words):
        rod["T"](**at)


def test_faulty_requests_are_explained(rod):
    with pytest.raises(ProblemError, match="by name"):
        rod["T"](0.5, 1)
    with pytest.raises(ProblemError, match="Did you mean 'bath'"):
        rod["bth"]
    with pytest.raises(ProblemError, match="single value for x"):
        rod["T"].read(x=[0, 1], t=0)


def test_the_local_error_follows_the_expression(known):
    solution = known({"x": [0, 1]}, {"u": "x"}, gap="1e-6*x", factor=2)
    assert solution["10*u_x"].read(x=0.5).error == approx(2e-5, rel=1e-4)
    assert solution["integral(u, x, 0, 1)"].read().error == approx(1e-6, rel=1e-4)


def test_the_local_error_survives_a_chance_agreement(known):
    solution = known({"x": [0, 1]}, {"u": "x"}, gap="1e-6*sin(20*pi*x)")
    assert solution["u"].error(x=0.5) > 5e-7


def test_the_companions_own_error_counts(known):
    solution = known({"x": [0, 1]}, {"u": "sin(9*x)"}, gap="0", margin=1e-5)
    assert solution["3*u"].error(x=0.2) == approx(3e-5, rel=1e-3)
    assert solution["u_x"].error(x=0.2) == approx(1e-5 * 9 / 2**0.5, rel=0.15)


def test_an_attempt_without_a_check_says_so(known):
    solution = known({"x": [0, 1]}, {"u": "x"}, gap=None, exact={"u": "1.01*x"})
    assert not solution.checked
    assert "UNCHECKED" in repr(solution)
    assert repr(solution["u"].crossing(0.25)) == "0.25 (error unknown) at x = 0.25"
    assert solution.true_error == approx(0.01 * 2 / 1.01, rel=1e-3)


def test_extremes_are_polished_between_samples(known):
    solution = known({"x": [0, 1e-3], "t": [0, 2]}, {"T": "300 + t*exp(-1.3*t)*sin(4000*x)"})
    peak = solution["T"].max()
    assert peak.value == approx(300 + exp(-1) / 1.3, abs=1e-10)
    assert peak.at == approx({"x": pi / 8000, "t": 1 / 1.3}, rel=1e-4)
    assert peak.error == approx(1e-6, rel=1e-2)
    assert solution["T"].min(t=1).at == {"x": 1e-3, "t": 1}


def test_the_highest_of_similar_peaks_is_found(known):
    solution = known({"t": [0, 1]}, {"u": "t"})
    assert solution["cos(90*u)*(1 - 1e-3*(u - 0.49)^2)"].max().at["t"] == approx(7 * 2 * pi / 90, abs=1e-5)


def test_an_extreme_may_lie_on_the_edge_of_a_hole(plate):
    peak = plate["3*x + 4*y - 10*(x^2 + y^2) + 0*u"].max()
    assert peak.value == approx(0, abs=1e-8)
    assert peak.at == approx({"x": 0.3, "y": 0.4}, abs=1e-4)
    with pytest.raises(ProblemError, match="has no value"):
        plate["u"].max(x=0, y=0)


def test_a_crossing_has_the_error_of_its_place(rod):
    time = rod["T"].crossing(0.5, x=0.5)
    assert (time.value, time.at["x"]) == approx((log(2), 0.5), abs=1e-12)
    assert time.error == approx(1e-6 / 0.5, rel=0.15)
    assert [float(place) for place in rod["T"].crossings(0.5, t=0)] == approx([1 / 6, 5 / 6])


def test_no_crossing_is_found_in_a_hole_or_in_noise(plate, known):
    assert plate["x*u"].crossings(0, y=0) == []
    assert known({"x": [0, 1]}, {"u": "1e-8*sin(20*x)"})["u"].crossings(0) == []


def test_a_missing_crossing_is_explained(rod):
    with pytest.raises(ProblemError, match=r"never crosses 2.*greatest 1 ±"):
        rod["T"].crossing(2, x=0.5)
    with pytest.raises(ProblemError, match="x and t are free"):
        rod["T"].crossing(0.5)


def test_means_are_weighted_by_volume(rod, plate, known):
    assert rod["T"].mean(t=0).value == approx(2 / pi)
    assert plate["u"].mean().value == approx((4 - pi / 2 + 3 * pi / 64) / (4 - pi / 4))
    assert known({"r": [0, 2]}, {"c": "r"}, coordinates="spherical")["c"].mean().value == approx(1.5)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [(36.603118, 2.34e-4, "36.60312 ± 0.00023"), (-1e-17, 1e-6, "0 ± 1e-06"), (123456.0, 2300.0, "123500 ± 2.3e+03")],
)
def test_a_reading_shows_only_meaningful_digits(value, error, text):
    assert f"{Reading(value, error, {})}" == text


def test_the_error_of_quadrature_counts(known):
    solution = known({"x": [0, 1]}, {"u": "x"}, gap="0")
    volume = solution["integral(integral(integral(if(a + b + c < 0.9, 1, 0), a, 0, 1), b, 0, 1), c, 0, 1)"].read()
    assert abs(volume.value - 0.9**3 / 6) <= volume.error < 1e-3


def test_a_switch_on_which_the_solution_rests_is_read_with_its_doubt():
    equations = ["v' = 0.5 - sign(v)", "Q' = sign(v)"]
    problem = Problem(
        domain={"t": [0, 2]}, fields=["v", "Q"], equations=equations, conditions=["v(0) = 0.5", "Q(0) = 0"]
    )
    solution = problem.solve()
    impulse = solution["integral(sign(v), t, 0, 2)"].read()
    assert abs(impulse.value - 1.5) < impulse.error
    assert abs(solution["Q"](t=2) - 1.5) < 1e-4
