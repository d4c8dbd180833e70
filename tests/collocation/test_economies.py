"""What spares work on long or large marches, and must not change their answers."""

import numpy as np
import pytest

from pdsl import Problem
from pdsl.fields.axes import CellAxis, FourierAxis
from pdsl.fields.grid import GridField
from pdsl.solvers.transient import growth
from pdsl.solvers.transient.step_size import StepSizeController


def test_derivatives_that_share_their_work_are_right_in_any_order():
    axes = [FourierAxis(np.array([0, 2 * np.pi]), 16), CellAxis(np.array([0.0, 0.4, 1.0]), (-1.0, 0.0, 1.0))]
    field = GridField(("x", "t"), axes, np.outer(np.sin(axes[0].points), axes[1].points ** 2))
    x = np.array([0.3, 2.0])
    t = np.linspace(0, 1, 7)
    sample = field.sampler([x, t])
    expected = {
        ("x", "t"): np.outer(np.cos(x), 2 * t),
        (): np.outer(np.sin(x), t**2),
        ("x",): np.outer(np.cos(x), t**2),
        ("t",): np.outer(np.sin(x), 2 * t),
    }
    for derivative, values in expected.items():
        assert sample(derivative) == pytest.approx(values, abs=1e-13)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_step_grows_only_if_that_pays_for_new_factors(sign):
    def chosen(following, remaining):
        return sign * StepSizeController.worthwhile(sign * 1.0, sign * following, sign * remaining, cost=8)

    assert chosen(following=2, remaining=10) == 1  # which would save five steps
    assert chosen(following=2, remaining=20) == 2
    assert chosen(following=0.9, remaining=10) == 0.9


@pytest.mark.parametrize(
    ("equation", "is_dispersive"),
    [("u_t + u_xxx = 0", True), ("u_t + u_x = 0", False), ("u_t = u_xx", False), ("u_t + u_xxx = u_xx", False)],
)
def test_only_undamped_dispersion_counts_as_such(monkeypatch, equation, is_dispersive):
    found = []
    analyse = growth.dispersion
    monkeypatch.setattr(growth, "dispersion", lambda *arguments: found.append(analyse(*arguments)) or found[-1])
    domain = {"x": [0, "2*pi"], "t": [0, 1]}
    Problem(domain=domain, periodic="x", fields="u", equations=equation, conditions="u(x, 0) = sin(x)").solve("fd")
    assert found[0].is_dispersive == is_dispersive
