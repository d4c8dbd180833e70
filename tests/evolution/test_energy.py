"""The energy's guarantee, checked against a Fourier solution that shares no code with pdsl."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import pdsl
from pdsl.solvers import Ednn, EdnnSav, FiniteDifferences
from pdsl.solvers.evolution.semidiscretisation import SemiDiscretisation
from tutorials.energy_stable_networks import STEEP, one_run

X = np.linspace(-1, 1, 512, endpoint=False)
WAVES = np.pi * np.arange(257)
POTENTIALS = {  # the force as text and as a function, and the potential
    "u - u^3": (lambda u: u - u**3, lambda u: u**4 / 4 - u**2 / 2),
    "4*u*(1 - u)*(u - 0.3)": (lambda u: 4 * u * (1 - u) * (u - 0.3), lambda u: u**4 - 5.2 / 3 * u**3 + 0.6 * u**2),
    "sin(3*u)": (lambda u: np.sin(3 * u), lambda u: (np.cos(3 * u) - 1) / 3),
    "-u^5": (lambda u: -(u**5), lambda u: u**6 / 6),
}
KERNELS = {  # the linear terms as text, and their symbol
    "0.01*u_xx": -0.01 * WAVES**2,
    "convolve(G, u) - convolve(G, 1)*u": 4 * np.expm1(-((0.15 * WAVES) ** 2) / 4),
    "convolve(E, u) - convolve(E, 1)*u": 5 / (1 + (0.04 * WAVES) ** 2) - 5,
}
SHAPES = {"G": "4/(0.15*sqrt(pi))*exp(-(x/0.15)^2)", "E": "5/0.08*exp(-abs(x)/0.04)"}


def linear(kernel, u):
    return np.fft.irfft(KERNELS[kernel] * np.fft.rfft(u))


@pytest.mark.long
@settings(max_examples=16, deadline=None, derandomize=True, database=None)
@given(
    force=st.sampled_from(list(POTENTIALS)),
    kernel=st.sampled_from(list(KERNELS)),
    start=st.tuples(st.floats(-0.4, 0.4), st.floats(0.2, 0.9), st.floats(-0.3, 0.3)),
    step=st.floats(-3, 0).map(lambda power: 10.0**power),
    stepper=st.sampled_from(["radau", "euler"]),
)
@example("u - u^3", "convolve(G, u) - convolve(G, 1)*u", (0.0, 0.5, 0.2), 1e-3, "radau")
@example("sin(3*u)", "convolve(E, u) - convolve(E, 1)*u", (0.1, 0.5, 0.2), 1e-2, "euler")
@example("4*u*(1 - u)*(u - 0.3)", "0.01*u_xx", (-0.4, 0.9, 0.3), 1.0, "euler")
def test_no_step_raises_the_modified_energy(force, kernel, start, step, stepper):
    end, (level, first, second) = min(2.0, 50 * step), start
    problem = pdsl.Problem(
        domain={"x": [-1, 1], "t": [0, end]},
        periodic="x",
        fields="u",
        define={name: shape for name, shape in SHAPES.items() if name in kernel},
        equations=f"u_t = {kernel} + {force}",
        conditions=f"u(x, 0) = {level} + {first}*sin(pi*x) + {second}*cos(2*pi*x)",
    )
    run = one_run(problem, EdnnSav(stepper=stepper, step=step))
    times, energy, modified = (np.array(run.details[key]) for key in ("times", "energy", "modified_energy"))
    assert times[-1] == end
    assert np.diff(times).max() <= step * (1 + 1e-6)
    assert np.diff(modified).max() <= 0

    rate, potential = POTENTIALS[force]
    states = run.fields["u"].on_grid([X, times]).T
    if step <= 1e-2 or stepper == "radau":
        recomputed = [2 * np.mean(potential(u) - u * linear(kernel, u) / 2) for u in states]
        assert energy == pytest.approx(recomputed, abs=1e-5)
        initial = level + first * np.sin(np.pi * X) + second * np.cos(2 * np.pi * X)
        truth = solve_ivp(lambda _, u: linear(kernel, u) + rate(u), (0, end), initial, t_eval=times, rtol=1e-8).y.T
        share = 0.1 if stepper == "euler" else 2e-3  # of how far the state and the energy move
        assert np.linalg.norm(states - truth) < share * np.linalg.norm(truth - initial)
        assert np.abs(modified - energy).max() < share * (energy[0] - energy[-1])


@pytest.mark.slow
def test_sav_finishes_where_plain_euler_blows_up():
    with pytest.raises(pdsl.ConvergenceError, match="Forward Euler became unstable"):
        STEEP.solve(Ednn(stepper="euler", step=0.25), tol=1e-2)
    details = one_run(STEEP, EdnnSav(stepper="euler", step=0.5), tol=1e-2).details
    assert details["times"][-1] == 2
    assert details["energy_rejected"] > 0
    assert np.diff(details["modified_energy"]).max() <= 0


def slab(length=1.0, end=1.0, size=1.0, wall="u_x({length}, t) = -2/{length}*u({length}, t)"):
    return pdsl.Problem(
        domain={"x": [0, length], "t": [0, end]},
        fields="u",
        equations=f"{end}*u_t = 0.05*{length}^2*u_xx + u - u^3/{size}^2",
        conditions=[f"u(x, 0) = {size}*(1 - (x/{length})^2/2)", "u_x(0, t) = 0", wall.format(length=length)],
    )


@pytest.mark.slow
def test_the_energy_counts_a_robin_wall_as_the_grid_does():
    ours = slab().solve("ednn-sav", tol=1e-5).report.details
    theirs = slab().solve(FiniteDifferences(stepper="sesav2"), tol=1e-5).report.details
    assert ours["energy"] == pytest.approx(np.interp(ours["times"], theirs["times"], theirs["energy"]), abs=1e-5)


@pytest.mark.slow
def test_the_auxiliary_variable_does_not_depend_on_units():
    def drift(length, end, size):
        details = one_run(slab(length, end, size), EdnnSav(stepper="euler", step=end / 400), tol=1e-2).details
        return (details["modified_energy"][-1] - details["energy"][-1]) / np.ptp(details["energy"])

    assert drift(1e-6, 3600.0, 1e4) == pytest.approx(drift(1.0, 1.0, 1.0), rel=0.05)


@pytest.mark.parametrize("wall", ["u_x(1, t) = 0", "u(1, t) = -1"])
def test_the_guarantee_holds_at_rest(wall):
    problem = pdsl.Problem(
        domain={"x": [0, 1], "t": [0, 200]},
        fields="u",
        equations="u_t = 0.002*u_xx + u - u^3",
        conditions=["u(x, 0) = cos(pi*x)", wall, wall.replace("(1", "(0").replace("-1", "1")],
    )
    solution = problem.solve(EdnnSav(step=5.0))
    details = solution.report.details
    assert np.diff(details["modified_energy"]).max() <= 0
    assert details["modified_energy"] == pytest.approx(details["energy"], abs=1e-5)
    assert solution["u"](x=0.55, t=200) == pytest.approx(np.tanh(-0.05 / 0.004**0.5), abs=1e-3)


def test_the_energy_plot_shows_the_records(tmp_path):
    solution = slab().solve("ednn-sav")
    lines = solution.plot_energy(tmp_path / "energy.png").axes[0].lines
    assert [list(line.get_ydata()) for line in lines] == [
        solution.report.details[key] for key in ("energy", "modified_energy")
    ]
    assert (tmp_path / "energy.png").stat().st_size > 10_000
    with pytest.raises(pdsl.ProblemError, match="no record of energy"):
        slab().solve("fd").plot_energy()


def test_a_refit_that_raises_the_energy_restarts_the_run_with_the_larger_network(monkeypatch):
    problem = pdsl.Problem(
        domain={"x": [-1, 1], "t": [0, 4]},
        periodic="x",
        fields="u",
        equations="u_t = 0.004*u_xx + u - u^3",
        conditions="u(x, 0) = 0.5*sin(pi*x)",
    )
    plain = problem.solve("ednn-sav", tol=1e-3)
    assert plain.report.details["refits"] > 0
    handover, spoilt = SemiDiscretisation.handover, []

    def costly(stage, state):
        spoilt.append(found := handover(stage, state))
        return replace(found, drift=found.drift + found.unit)

    monkeypatch.setattr(SemiDiscretisation, "handover", costly)
    solution = problem.solve("ednn-sav", tol=1e-3)
    assert spoilt
    assert solution.report.details["refits"] == 0
    assert np.diff(solution.report.details["modified_energy"]).max() <= 0
    assert solution["u"](x=X, t=4) == pytest.approx(plain["u"](x=X, t=4), abs=5e-3)
