"""Problems that once gave a wrong interval or a needless refusal, and the check that refines a fit's own grid."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import erfc

from benchmarks.inverse.assorted import CASES
from benchmarks.inverse.problems import slab_series
from benchmarks.inverse.survey import survey
from pdsl import Problem, load
from pdsl.language.experiments import experiments
from pdsl.solvers import FiniteDifferences
from pdsl.solvers.base import Task
from pdsl.solvers.inverse.discrete_model import DiscreteModel


@pytest.mark.parametrize("name", ["far_guess", "cooling_fin", "quenched_ball", "aquifer", "reservoir_inflow"])
def test_the_truth_is_found(name):
    answers, refusals, _ = survey(name, 1)
    assert not refusals and answers[..., 1].max() < 0.05


def test_an_interval_covers_a_lopsided_likelihood(tmp_path):
    own = CASES["fast_sensor"]()
    t, y = own.places["t"], 5 - 5 * np.exp(-3.7 * own.places["t"])
    solution = Problem(**own.keys, data={"t": t, "y": y}).solve()
    upper = brentq(lambda k: np.linalg.norm(5 - 5 * np.exp(-k * t) - y) / 0.05 - 1.96, 3.7, 50)
    k = solution.parameters["k"]
    assert k.interval(0.95)[1] == pytest.approx(upper, rel=0.05) and "far from linear in k" in solution.fit.notes[0]
    assert k.stderr == pytest.approx(0.05 / np.linalg.norm(5 * t * np.exp(-3.7 * t)), rel=0.02)
    lower = brentq(lambda k: np.linalg.norm(5 - 5 * np.exp(-k * t) - y) / 0.05 - 1.96, 0.1, 3.7)
    solution.save(tmp_path / "fit.nc")
    assert load(tmp_path / "fit.nc").parameters["k"].interval(0.95)[0] == pytest.approx(lower, rel=0.05)


def test_a_bound_on_one_side_only_is_told():
    own = CASES["barely_curved"]()
    t = own.places["t"]
    solution = Problem(**own.keys, data={"t": t, "T": 420 - 400 * np.exp(-t / 1200)}).solve()
    assert "or beyond" in solution.fit.notes[0] and solution.parameters["tau"].interval(0.95)[1] > 1e5


def test_a_blow_up_of_a_coarse_grid_is_not_believed():
    own = CASES["invasion_front"]()
    statement = own.drawn(np.random.default_rng(0)).statement
    model = DiscreteModel(experiments(statement)[0], FiniteDifferences(), Task(1e-4))
    assert model.predict(own.truth).fitted == pytest.approx(own.clean["u"], abs=3)


@pytest.mark.slow
def test_a_network_gives_the_grid_s_error_where_the_unknown_shapes_a_corner():
    x, keys = np.linspace(0.02, 0.3, 15), {"domain": {"x": [0, 1], "t": [0, 1]}, "fields": "u", "noise": 0.003}
    keys |= {"equations": "u_t = D*u_xx", "conditions": ["u(x, 0) = 0", "u(0, t) = 1", "u_x(1, t) = 0"]}
    problem = Problem(
        **keys, unknowns={"D": {"guess": 0.0045}}, data={"x": x, "t": 1 + 0 * x, "u": erfc(x / 0.02**0.5)}
    )
    grid, network = (problem.solve(method).parameters["D"] for method in ("fd", "pinn"))
    assert network.stderr == pytest.approx(grid.stderr, rel=0.02)


def test_the_solution_at_the_best_fit_holds_its_estimate():
    solution = Problem.load("conductivity").solve()
    x, t = np.random.default_rng(0).random((2, 20_000))
    true = slab_series(solution.parameters["k"].value, x, t)
    assert np.sqrt(np.mean(np.square(solution["T"](x=x, t=t) - true))) / true.std() < solution.error_estimate < 1e-4


def test_progress_carries_the_best_constants(decay):
    steps = []
    found = decay().solve(progress=steps.append).parameters["k"].value
    assert [step.estimates for step in steps if step.estimates][-1] == {"k": pytest.approx(found, rel=1e-3)}
