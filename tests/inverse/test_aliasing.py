"""Readings one unit apart are the same for the angular frequencies w and 2 pi - w."""

import numpy as np
import pytest

from pdsl import IdentifiabilityError, Problem

EVEN = np.arange(1.0, 21)


def oscillator(entry, stiffness="w^2", t=EVEN):
    u = np.cos(2 * t) + 0.01 * np.random.default_rng(0).standard_normal(len(t))
    keys = {"domain": {"t": [0, 21]}, "fields": "u", "conditions": ["u(0) = 1", "u'(0) = 0"], "noise": 0.01}
    return Problem(**keys, equations=f"u'' = -{stiffness}*u", unknowns={"w": entry}, data={"t": t, "u": u})


@pytest.mark.parametrize(
    ("entry", "stiffness", "alias"),
    [({"guess": 2, "range": [0.1, 40]}, "w^2", "4.28"), ({"guess": 18.3}, "w", "= (4|3.99)")],
)
def test_an_alias_with_as_good_a_claim_is_refused(entry, stiffness, alias):
    with pytest.raises(IdentifiabilityError, match=f"{alias}.*both fit as well"):
        oscillator(entry, stiffness).solve()


def test_without_a_range_the_slowest_is_returned_and_its_alias_named():
    solution = oscillator({"guess": 2}).solve()
    assert solution.parameters["w"].value == pytest.approx(2, abs=1e-3)
    assert "w = 4.28" in repr(solution)


@pytest.mark.parametrize(("upper", "t"), [(3, EVEN), (5, EVEN + 0.3 * np.sin(EVEN**2))])
def test_a_range_or_uneven_times_settle_it(upper, t):
    solution = oscillator({"guess": 2, "range": [1, upper]}, t=t).solve()
    assert solution.parameters["w"].value == pytest.approx(2, abs=1e-3) and not solution.fit.notes
