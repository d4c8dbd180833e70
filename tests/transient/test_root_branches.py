"""An algebraic field stays on its own root, however close another comes."""

import numpy as np
import pytest
from scipy.optimize import brentq
from sympy import Symbol

from pdsl import Problem

KW = 1e-14
PRODUCT = "H*(H - acid) = 1e-14"
QUOTIENT = "H = acid + 1e-14/H"


def protons(acid):
    """The positive root, without cancellation."""
    larger = (np.abs(acid) + np.sqrt(acid**2 + 4 * KW)) / 2
    return np.where(acid > 0, larger, KW / larger)


def titration(balance, rate, start, **keys):
    equations = [f"acid' = {rate}", balance]
    return Problem(
        domain={"t": [0, 3]}, fields=["acid", "H"], equations=equations, conditions=f"acid(0) = {start}", **keys
    ).solve()


@pytest.mark.parametrize("balance", [PRODUCT, QUOTIENT])
@pytest.mark.parametrize("start", [0.1, -0.1])
def test_a_titration_passes_its_equivalence_point(balance, start):
    solution = titration(balance, -0.7 * start, start)
    times = np.linspace(0, 3, 41)
    assert solution["H"](t=times) == pytest.approx(protons(start * (1 - 0.7 * times)), abs=1e-6)
    assert solution["-log10(H)"](t=3) == pytest.approx(-np.log10(protons(-1.1 * start)), abs=0.01)


def test_a_guess_picks_the_other_root():
    solution = titration(PRODUCT, 0.07, -0.1, guess={"H": -0.1})
    assert solution["H"](t=[0, 3]) == pytest.approx([-0.1, 0], abs=1e-6)


def test_a_sudden_dose_keeps_the_root():
    solution = titration(PRODUCT, "0.2*delta(t - 1)", -0.1)
    assert solution["H"](t=[0.5, 2]) == pytest.approx([0, 0.1], abs=1e-6)


def test_a_root_that_is_alone_may_pass_where_its_slope_changes_sign():
    problem = Problem(
        domain={"t": [0, 2]}, fields=["x", "z"], equations=["x' = 1", "x*(z^3 + z - t) = 0"], conditions="x(0) = -0.9"
    )
    value = problem.solve()["z"](t=2)
    assert value == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("balance", ["H*(H - min(acid, 5)) = 1e-14", "H*(H - acid) = 1e-14 + max(H - 5, 0)^2"])
def test_a_switch_elsewhere_in_the_equation_changes_nothing(balance):
    assert titration(balance, -0.07, 0.1)["H"](t=3) == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_phosphoric_acid_is_followed_through_ten_decades():
    def excess(h, sodium):
        k1, k2, k3 = 7.1e-3, 6.3e-8, 4.5e-13
        anions = (k1 * h**2 + 2 * k1 * k2 * h + 3 * k1 * k2 * k3) / (h**3 + k1 * h**2 + k1 * k2 * h + k1 * k2 * k3)
        return h + sodium - KW / h - 0.05 * anions

    balance = f"{excess(Symbol('H'), Symbol('acid'))} = 0".replace("**", "^")
    solution = titration(balance, 0.047, 0)
    for time in (1, 2.1, 2.2, 3):
        acidity = brentq(lambda ph, sodium: excess(10**-ph, sodium), 0, 14, (0.047 * time,))
        assert solution["-log10(H)"](t=time) == pytest.approx(acidity, abs=0.01)


@pytest.mark.parametrize(
    ("fields", "balances", "guess"),
    [
        (["H"], ["Na + H = 1e-14/H + 0.1*1.75e-5/(1.75e-5 + H)"], None),
        (["H"], ["(Na + H)*H*(1.75e-5 + H) = 1e-14*(1.75e-5 + H) + 0.1*1.75e-5*H"], {"H": 1e-3}),
        (["H", "OH"], ["H*OH = 1e-14", "Na + H = OH + 0.1*1.75e-5/(1.75e-5 + H)"], {"H": 1e-3}),
    ],
)
def test_the_end_point_of_a_weak_acid_can_be_read(fields, balances, guess):
    stated = {"equations": ["Na' = 0.002", *balances], "conditions": "Na(0) = 0", "guess": guess}
    solution = Problem(domain={"t": [0, 60]}, fields=["Na", *fields], **stated).solve()
    for ph in (7, 8.5, 11):
        acid = 10.0**-ph
        (found,) = solution["-log10(H)"].crossings(ph)
        assert abs(found.value - (1e-14 / acid + 1.75e-6 / (1.75e-5 + acid) - acid) / 0.002) <= found.error < 1e-2
