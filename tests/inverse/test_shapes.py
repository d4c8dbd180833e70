"""Fits on shapes, by finite elements, against least squares on closed forms."""

import numpy as np
import pytest
from scipy import optimize, special

from pdsl import IdentifiabilityError, Problem, ProblemError

pytest.importorskip("ngsolve")

SQUARE = {"x": [-1, 1], "y": [-1, 1]}
DISC = {"domain": SQUARE, "region": {"rim": "x^2 + y^2 < 1"}, "fields": "T"}
RING = DISC | {"region": {"rim": "x^2 + y^2 < 1", "hole": "x^2 + y^2 > a^2"}}


def spiral(inner, outer, count=12, angle=2 * np.pi):
    """Places between two radii, at all angles up to the one given."""
    radii, angles = np.linspace(inner, outer, count), angle * ((0.618 * np.arange(1, count + 1)) % 1)
    return {"x": radii * np.cos(angles), "y": radii * np.sin(angles)}


def fitted(keys, formula, truth, places, deviation, **settings):
    """Fits noisy values of the formula, and compares with least squares on the formula itself."""
    generator = np.random.default_rng(0)
    clean = formula(*places.values(), *truth)
    readings = {name: values + deviation * generator.standard_normal(len(values)) for name, values in clean.items()}
    solution = Problem(**keys, data=places | readings, noise=deviation).solve(**settings)

    def stacked(_, *unknowns):
        return np.concatenate(list(formula(*places.values(), *unknowns).values()))

    flat = np.concatenate(list(readings.values()))
    values, covariance = optimize.curve_fit(stacked, None, flat, truth, deviation + 0 * flat, absolute_sigma=True)
    errors = np.sqrt(np.diag(covariance))
    estimates = solution.parameters.values()
    assert solution.checked and solution.report.method == "fem"
    assert [estimate.stderr for estimate in estimates] == pytest.approx(errors, rel=0.02)
    assert np.abs(([estimate.value for estimate in estimates] - values) / errors).max() < 0.1
    return solution


def inclusion(x, y, k, a=0.5):
    """A disc of conductivity k and radius a, in one of conductivity 1 whose rim is held at T = x."""
    contrast = (1 - k) / (1 + k)
    return {"T": x * (1 + contrast * np.minimum(a**2 / (x**2 + y**2), 1)) / (1 + contrast * a**2)}


INCLUSION = DISC | {"equations": "div(if(x^2 + y^2 < a^2, k, 1)*grad(T)) = 0", "conditions": "T = x on rim"}


def test_the_conductivity_of_an_inclusion_from_a_guess_that_hides_it():
    keys = INCLUSION | {"parameters": {"a": 0.5}, "unknowns": {"k": {"guess": 1}}}
    fitted(keys, inclusion, [4], spiral(0.1, 0.9), 0.002)


@pytest.mark.slow
def test_a_curved_jump_in_a_box_is_seen_through_equal_guesses():
    keys = INCLUSION | {"region": None, "parameters": {"a": 0.5}, "unknowns": {"k": {"guess": 1}}}
    keys["conditions"] = "T = x*(1 - 0.15/(x^2 + y^2))/0.85 on boundary"  # the field of k = 4, continued
    places = spiral(0.1, 0.9)
    solution = Problem(**keys, data=places | inclusion(*places.values(), 4), noise=0.002).solve()
    assert solution.report.method == "fem" and solution.parameters["k"].value == pytest.approx(4, abs=0.01)


@pytest.mark.slow
def test_a_stiffness_and_poisson_s_ratio_from_displacements():
    def lame(x, y, modulus, nu):
        """A ring of radii 10 and 20 mm with 50 MPa inside, in plane stress."""
        per_radius = 50e6 / (3 * modulus) * (1 - nu + (1 + nu) * 0.02**2 / (x**2 + y**2))
        return {"u": per_radius * x, "v": per_radius * y}

    keys = {
        "domain": {"x": [0, 0.02], "y": [0, 0.02]},
        "region": {"bore": "x^2 + y^2 > 0.01^2", "skin": "x^2 + y^2 < 0.02^2"},
        "fields": ["u", "v"],
        "unknowns": {"E": {"guess": 70e9}, "nu": {"range": [0, 0.49]}},
        "define": {"U": ["u", "v"], "S": "E/(1 + nu)*(sym(grad(U)) + nu/(1 - nu)*div(U)*identity)"},
        "equations": "div(S) = 0",
        "conditions": [
            "u(0, y) = 0",
            "v(x, 0) = 0",
            "S[x, y] = 0 on box",
            "dot(S, normal) = -50e6*normal on bore",
            "dot(S, normal) = 0 on skin",
        ],
    }
    fitted(keys, lame, [210e9, 0.3], spiral(0.01, 0.02, angle=np.pi / 2), 1e-8)


def ring(x, y, a):
    return {"T": np.log(np.hypot(x, y)) / np.log(a)}


HOLE = RING | {"equations": "laplace(T) = 0", "conditions": ["T = 1 on hole", "T = 0 on rim"]}


@pytest.mark.slow
def test_the_radius_of_a_hole():
    fitted(HOLE | {"unknowns": {"a": {"range": [0.05, 0.5]}}}, ring, [0.17], spiral(0.55, 0.95), 0.002)


@pytest.mark.long
def test_the_size_and_the_conductivity_of_an_inclusion_together():
    keys = INCLUSION | {"unknowns": {"k": {"guess": 2}, "a": {"range": [0.2, 0.6]}}}
    places = {name: np.append(values, spiral(0.05, 0.15, 4)[name]) for name, values in spiral(0.65, 0.9).items()}
    fitted(keys, inclusion, [4, 0.5], places, 0.0005)


@pytest.mark.slow
def test_a_diffusivity_in_time():
    root = special.jn_zeros(0, 1)[0]

    def cooling(x, y, t, k):
        return {"T": special.j0(root * np.hypot(x, y)) * np.exp(-k * root**2 * t)}

    series = " + ".join(f"{(-(root**2) / 4) ** n / special.factorial(n) ** 2}*(x^2 + y^2)^{n}" for n in range(11))
    keys = DISC | {"domain": SQUARE | {"t": [0, 1]}, "unknowns": {"k": {"guess": 0.1}}}
    keys |= {"equations": "T_t = k*laplace(T)", "conditions": ["T = 0 on rim", f"T(x, y, 0) = {series}"]}
    fitted(keys, cooling, [0.25], spiral(0.1, 0.8) | {"t": np.linspace(0.1, 1, 12)}, 0.002)


@pytest.mark.long
def test_a_radius_from_the_heat_that_passes_the_rim():
    def flow(x, y, a):
        return {"Q": np.full(len(x), 2 * np.pi / np.log(a))}

    keys = HOLE | {"unknowns": {"a": {"guess": 0.3}}, "define": {"Q": "integral(dn(T) on rim)"}}
    fitted(keys, flow, [0.17], spiral(0.6, 0.9, 3), 0.01)


def test_a_reading_in_a_hole_is_refused_by_its_row():
    keys = HOLE | {"parameters": {"a": 0.3}, "unknowns": {"b": {"guess": 1}}}
    keys["conditions"] = ["T = b on hole", "T = 0 on rim"]
    with pytest.raises(ProblemError, match=r"row 2 .*outside the domain"):
        Problem(**keys, data={"x": [0.5, 0.1, 0.7], "y": [0, 0, 0], "T": [0.5, 1, 0.3]}).solve()


@pytest.mark.slow
def test_a_radius_that_the_wall_s_temperature_makes_up_for_is_refused():
    keys = HOLE | {"unknowns": {"a": {"range": [0.05, 0.5]}, "b": {"guess": 1}}}
    keys["conditions"] = ["T = b on hole", "T = 0 on rim"]
    places = spiral(0.55, 0.95)
    with pytest.raises(IdentifiabilityError, match="cannot determine a and b"):
        Problem(**keys, data=places | ring(*places.values(), 0.17), noise=0.002).solve()
