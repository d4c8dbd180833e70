"""Exponential substeps: their order, their answers on every kind of axis, and the safeguards that they must keep."""

from math import factorial

import numpy as np
import pytest

from pdsl import ConvergenceError, Problem
from pdsl.numerics.exponential import ExponentialStep, phi_functions
from pdsl.solvers.collocation.modal_bases import SeparableBasis
from pdsl.solvers.collocation.slaved_modes import active_shape, stay_slaved
from pdsl.solvers.transient import exponential_integrator
from pdsl.solvers.transient.history import History
from pdsl.solvers.transient.safeguards import RepeatMarch

SQUARE = {"x": [0, 1], "y": [0, 1], "t": [0, 1]}
CIRCLE = {"x": [0, "2*pi"], "t": [0, 12]}


@pytest.fixture(autouse=True)
def on_small_grids_too(monkeypatch):
    monkeypatch.setattr(exponential_integrator, "_LEAST_UNKNOWNS", 0)
    monkeypatch.setattr(exponential_integrator, "_LEAST_AXES", 1)


def substeps(solution):
    return solution.report.details.get("exponential_substeps", 0)


def test_phi_functions_are_their_series():
    z = np.outer([0, 1e-9, 0.2499, 0.2501, 3], [1, -1, 1j, -1 + 1j]).ravel()
    for order, found in enumerate(phi_functions(z)):
        assert found == pytest.approx(sum(z**n / factorial(n + order) for n in range(50)), rel=1e-12)


def test_a_step_is_of_fifth_order_and_its_estimate_of_fourth():
    def remainder(time, y):  # y = 1/(1 + t)
        return 2 / (1 + time) - y * y

    def errors(step):
        start = np.ones(1)
        end = ExponentialStep(np.array([-2.0]), np.array([0]), step)(remainder, 0.0, start, remainder(0.0, start))
        return np.abs([end.state[0] - 1 / (1 + step), end.error[0]])

    assert np.log2(errors(0.01) / errors(0.005)) == pytest.approx([5, 4], abs=0.15)


# The ends, and a solution that meets them.
AXES = {
    "periodic": ([], "sin(2*pi*(x - t))*cos(2*pi*y) + t", ["x", "y"]),
    "insulated": (["dn(u) = 0 on boundary"], "cos(pi*x)*cos(2*pi*y)*cos(2*t) + t", []),
    "given values": (["u = U on boundary"], None, []),
    "a cooled channel": (["u_y(x, 0, t) = 0", "u_y(x, 1, t) + tan(1)*u(x, 1, t) = 0"], "cos(y)*sin(2*pi*x - t)", ["x"]),
}


@pytest.mark.parametrize("name", AXES)
def test_a_known_solution(name):
    ends, exact, periodic = AXES[name]
    if exact is None:
        ends = ["u = 1 + sin(3*x)*y on boundary"]
        exact = "1 + sin(3*x)*y + sin(pi*x)*sin(2*pi*y)*sin(3*t)"
    operator = "(2*diff({0}, t) - 0.1*diff({0}, x, 2) - 0.3*diff({0}, y, 2) + 0.05*{0}*diff({0}, x) + 3*{0}^3)"
    solution = Problem(
        domain=SQUARE,
        periodic=periodic,
        fields="u",
        define={"U": exact},
        equations=f"{operator.format('u')} = {operator.format('U')}",
        conditions=["u(x, y, 0) = U(x, y, 0)", *ends],
        exact={"u": "U"},
    ).solve("fd")
    assert substeps(solution)
    assert solution.true_error < 1e-4


def test_two_fields_with_different_ends_and_a_switch_in_time():
    solution = Problem(
        domain={"x": [0, "pi"], "t": [0, 2]},
        fields=["u", "v"],
        define={"U": "sin(x)*exp(-t)", "V": "cos(x)*exp(-2*t) + max(t - 1, 0)"},
        equations=["u_t = u_xx + u*v - U*V", "v_t = 2*v_xx - u^2 + U^2 + if(t > 1, 1, 0)"],
        conditions=["u(x, 0) = sin(x)", "v(x, 0) = cos(x)", "u = 0 on boundary", "dn(v) = 0 on boundary"],
        exact={"u": "U", "v": "V"},
    ).solve("fd")
    assert substeps(solution)
    assert solution.true_error < 1e-4


def test_a_wall_that_changes_in_time_is_left_to_radau():
    solution = Problem(
        domain={"x": [0, 1], "t": [0, 1]},
        fields="u",
        define={"U": "1/(1 + exp(x - 5*t))^2"},
        equations="u_t = u_xx + 6*u*(1 - u)",
        conditions=["u(x, 0) = U(x, 0)", "u = U on boundary"],
        exact={"u": "U"},
    ).solve("fd")
    assert not substeps(solution)
    assert solution.true_error < 1e-4


def test_a_stiff_reaction_is_left_to_radau():
    solution = Problem(
        domain=CIRCLE,
        periodic="x",
        fields="u",
        define={"U": "2 + sin(x)*exp(-t/10)"},
        equations="u_t = u_xx/10 - 1e4*(u^3 - U^3)",
        conditions="u(x, 0) = U(x, 0)",
        exact={"u": "U"},
    ).solve("fd")
    assert substeps(solution) < 200  # of the million that stability would ask for
    assert solution.true_error < 1e-4


@pytest.mark.slow
def test_a_seed_that_the_explicit_part_amplifies():
    """The pair u - sin(x) and v - cos(x) spirals out from far below tol, which no estimate of a substep sees."""
    solution = Problem(
        domain=CIRCLE,
        periodic="x",
        fields=["u", "v"],
        define={"p": "u - sin(x)", "q": "v - cos(x)", "r": "1/sqrt(1 + (1e10 - 1)*exp(-2*t))"},
        equations=["u_t = u_xx + sin(x) + p*(1 - p^2 - q^2) - 4*q", "v_t = v_xx + cos(x) + q*(1 - p^2 - q^2) + 4*p"],
        conditions=["u(x, 0) = sin(x) + 1e-5", "v(x, 0) = cos(x)"],
        exact={"u": "sin(x) + r*cos(4*t)", "v": "cos(x) + r*sin(4*t)"},
    ).solve("fd")
    assert substeps(solution)
    assert solution.true_error < 1e-4


@pytest.mark.slow
def test_an_oscillation_that_fades_and_returns():
    solution = Problem(
        domain={"x": [0, "2*pi"], "t": [0, 24]},
        periodic="x",
        fields=["u", "v"],
        define={"p": "u - sin(x)", "a": "(t - 12)/5", "r": "exp(((t - 12)^2 - 144)/10)"},
        equations=["u_t = u_xx + sin(x) + a*p + 3*v + p^2 + v^2 - r^2", "v_t = v_xx + a*v - 3*p"],
        conditions=["u(x, 0) = sin(x) + 1", "v(x, 0) = 0"],
        exact={"u": "sin(x) + r*cos(3*t)", "v": "-r*sin(3*t)"},
    ).solve("fd", tol=1e-3)
    assert solution.true_error < 1e-3


@pytest.mark.slow
def test_a_blow_up_is_timed():
    problem = Problem(domain=CIRCLE, periodic="x", fields="u", equations="u_t = u_xx + u^2", conditions="u(x, 0) = 2")
    with pytest.raises(ConvergenceError, match=r"blows up at t = 0\.5,"):
        problem.solve("fd")


@pytest.mark.slow
def test_an_interrupted_solve_goes_on_as_it_would_have(tmp_path):
    problem = Problem(
        domain={"x": [0, "pi"], "t": [0, 4]},
        fields="u",
        equations="u_t = 0.1*u_xx + u - u^3",
        conditions=["u(x, 0) = 0.5*cos(x)", "dn(u) = 0 on boundary"],
    )
    ticks = []
    whole = problem.solve("fd", progress=ticks.append)

    def interrupt(_):
        ticks.pop()
        if len(ticks) == 3:
            ticks.clear()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        problem.solve("fd", progress=interrupt, checkpoint=tmp_path / "work.nc")
    resumed = problem.solve("fd", resume=tmp_path / "work.nc")
    assert substeps(resumed) == substeps(whole) > 0
    assert resumed["u"](x=1, t=4) == pytest.approx(whole["u"](x=1, t=4), abs=1e-6)


def test_the_second_pass_is_finer_than_the_first_at_every_time(monkeypatch):
    """A layer steepens, so each pass starts on a coarser mesh than it ends on."""
    meshes = []
    list_meshes = History.meshes
    monkeypatch.setattr(History, "meshes", lambda history: meshes.append(list_meshes(history)) or meshes[-1])
    solution = Problem(
        domain=CIRCLE,
        periodic="x",
        fields="u",
        equations="u_t = 0.02*u_xx + u - u^3",
        conditions="u(x, 0) = 0.1*sin(x)",
    ).solve("fd")
    assert solution["u"](x=0.1, t=12) == pytest.approx(np.tanh(0.5), abs=1e-4)

    def sizes(one_pass):
        starts, systems = zip(*one_pass)
        return np.array([systems[np.searchsorted(starts, time) - 1].size for time in np.linspace(1e-3, 12, 200)])

    first, second = map(sizes, meshes[:2])
    assert (second >= 1.2 * first).all()
    assert second[0] < first[-1]


@pytest.fixture
def truncations(monkeypatch):
    """The numbers of modes that substeps have been confined to."""
    counts = []
    truncate = SeparableBasis.truncated
    monkeypatch.setattr(SeparableBasis, "truncated", lambda basis, kept: counts.append(kept) or truncate(basis, kept))
    return counts


def test_slaved_modes_become_active_when_a_source_drives_them(truncations):
    solution = Problem(
        domain={"x": [0, "pi"], "t": [0, 1]},
        fields="u",
        define={"U": "cos(x)*exp(-t) + 0.1*cos(14*x)*exp(-100*(t - 0.6)^2)"},
        equations="u_t - u_xx + u^3 = diff(U, t) - diff(U, x, 2) + U^3",
        conditions=["u(x, 0) = U(x, 0)", "dn(u) = 0 on boundary"],
        exact={"u": "U"},
    ).solve("fd")
    assert min(truncations) < (14,) < max(truncations)
    assert solution.true_error < 1e-4


def test_a_slaved_mode_is_freed_when_the_reaction_rises_within_a_step():
    eigenvalues = -(np.arange(10.0)[None] ** 2)
    shape = active_shape(eigenvalues, radius=4.0, counts=[1])
    assert shape == (4,)
    assert stay_slaved(eigenvalues, 4.0, shape)
    assert not stay_slaved(eigenvalues, 16.0, shape)


@pytest.mark.slow
def test_a_seed_that_fades_while_it_is_slaved_and_then_returns(monkeypatch):
    repeats = []
    make = RepeatMarch.__init__
    monkeypatch.setattr(RepeatMarch, "__init__", lambda *parts: repeats.append(parts[-1]) or make(*parts))
    solution = Problem(
        domain={"x": [0, "pi"], "t": [0, 1.6]},
        fields="u",
        define={"B": "sin(x)*exp(-t)", "U": "B + 1e-5*sin(8*x)*exp(t^5 - 2*t)"},
        equations="u_t = (u_xx + B)/32 - B + 5*t^4*(u - B) + 0.01*(u^2 - U^2)",
        conditions=["u(x, 0) = U(x, 0)", "u = 0 on boundary"],
        exact={"u": "U"},
    ).solve("fd", tol=1e-3)
    assert solution.true_error < 1e-3
    assert repeats[-1].all_modes
