"""What the data cannot say, and what a statement may not."""

import numpy as np
import pytest

from pdsl import ConvergenceError, IdentifiabilityError, Problem, ProblemError


def guesses(*names):
    return {name: {"guess": 1} for name in names}


@pytest.mark.parametrize(
    ("equation", "names", "words"),
    [
        ("m*c' = -k*c", "mk", "only k/m is determined"),
        ("c' = -(a + b)*c", "ab", r"only a \+ b is determined"),
        ("c' = -a*b^2*c", "ba", r"only b\^2\*a is determined"),
        ("c' = -0.7*c + if(t > 5, b, 0)", "b", "no reading depends on it"),
        ("c' = -(a + exp(b))*c/5", "ab", "a and b separately"),
    ],
)
def test_the_open_combination_is_named(decay, equation, names, words):
    with pytest.raises(IdentifiabilityError, match=words):
        decay(equations=equation, unknowns=guesses(*names)).solve()


def test_a_sum_that_looks_like_a_product_at_the_estimate(decay):
    with pytest.raises(IdentifiabilityError, match=r"only a \+ b is determined"):
        decay(equations="c' = -(a + b)*c", unknowns={"a": {"guess": 0.14}, "b": {"guess": 0.56}}).solve()


def test_two_fits_that_are_as_good(decay):
    with pytest.raises(IdentifiabilityError, match="both fit as well"):
        decay(equations="c' = -k^2*c", unknowns={"k": {"guess": 1, "range": [-3, 3]}}).solve()


def test_an_effect_that_drowns_in_the_noise(decay):
    unknowns = {"b": {"range": [-1, 1]}}
    times = np.linspace(0.1, 3, 30)
    data = {"t": times, "c": 2 * np.exp(-0.7 * times)}
    with pytest.raises(IdentifiabilityError, match="cannot determine b: within the noise"):
        decay(equations="c' = -0.7*c + 1e-3*b", unknowns=unknowns, data=data, noise=0.05).solve()


def test_a_constant_that_a_function_makes_up_for(decay):
    with pytest.raises(IdentifiabilityError, match="a change in f undoes one in k"):
        decay(equations="c' = -k*c + f", unknowns={"k": {"guess": 1}, "f": {"of": "t", "guess": 0}}).solve()


def test_too_few_readings(decay):
    one = {"t": [1], "c": [1]}
    with pytest.raises(IdentifiabilityError, match="too few readings"):
        decay(data=one).solve()
    assert decay(data=one, noise=0.01).solve().parameters["k"].value == pytest.approx(np.log(2), abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"unknowns": {"k": {"range": [1, 5]}}}, "k is at the edge of its range, at 1"),
        ({"unknowns": {"k": {"of": "t", "range": [1, 5]}}}, "edge of its range"),
        ({"noise": 0.001}, "times the stated noise"),
        ({"equations": "c' = -k*t^3"}, "in a pattern"),
    ],
)
def test_a_bad_fit_is_not_returned(decay, changes, words):
    with pytest.raises(ConvergenceError, match=words) as caught:
        decay(**changes).solve()
    assert not caught.value.solution.checked and "BAD FIT" in repr(caught.value.solution)


def test_a_small_flaw_in_the_model_is_noted(decay):
    assert "residuals are correlated" in decay(equations="c' = -k*c^1.2").solve().fit.notes[0]


def test_a_start_that_blows_up_does_not_end_the_search(decay):
    solution = decay(equations="c' = -0.7*c + k*c^2", unknowns={"k": {"guess": 3, "range": [-2, 4]}}).solve()
    assert abs(solution.parameters["k"].value) < 3 * solution.parameters["k"].stderr < 0.01


@pytest.mark.slow
def test_no_start_can_be_solved(decay):
    with pytest.raises(ConvergenceError, match="could not be solved"):
        decay(equations="c' = k*c^2", unknowns={"k": {"range": [5, 6]}}).solve()


def test_the_deadline(decay):
    with pytest.raises(ConvergenceError, match="max_seconds"):
        decay().solve(max_seconds=1e-6)


def test_noise_of_zero_at_a_reading(decay):
    data = {"t": [0, 1, 2], "c": [0, 0.5, 0.8]}
    with pytest.raises(ProblemError, match=r"row 1 .* noise of c is zero"):
        decay(equations="c' = k*(1 - c)", conditions="c(0) = 0", data=data, noise="0.1*c").solve()


def test_unknowns_without_data_load_but_do_not_solve(decay):
    problem = decay(data=None)
    with pytest.raises(ProblemError, match="no data to identify k"):
        problem.solve()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"unknowns": {"k": 1}}, "a guess, a range or both"),
        ({"unknowns": {"k": {"gues": 1}}}, "Did you mean 'guess'"),
        ({"unknowns": {"k": {"guess": 9, "range": [0, 1]}}}, "outside its range"),
        ({"unknowns": {"k": {"range": [1, 0]}}}, "lower to a higher"),
        ({"unknowns": {"k": {"guess": "k"}}}, "itself|unknown k"),
        ({"unknowns": {"k": {"guess": 1, "of": "s"}}}, "neither a coordinate nor a field"),
        ({"unknowns": {"k": {"guess": 1, "length": 1}}}, "belongs to an unknown function"),
        ({"unknowns": guesses("k", "spare")}, "spare is used nowhere"),
        ({"parameters": {"k": 1}}, "cannot be both"),
        ({"parameters": {"k": 1}, "unknowns": None}, "nothing to identify"),
        ({"noise": 0}, "must be positive"),
        ({"noise": {"C": 1}}, "Did you mean 'c'"),
        ({"noise": "k - 1"}, "positive at the guesses"),
        ({"noise": "poisson"}, "row 1 .* whole counts"),
    ],
)
def test_faulty_declarations(decay, changes, words):
    with pytest.raises(ProblemError, match=words):
        decay(**changes)


def test_noise_for_all_columns_cannot_name_one():
    source = Problem.load("lynx_hare").statement
    with pytest.raises(ProblemError, match="column by column"):
        Problem(**{**source.source, "data": source.data, "noise": "0.1*hare"})
