"""The audit of answers on meshes passes right ones, and catches the right answer to a slightly different problem."""

import pytest

import pdsl
from pdsl.compiler.audit import Answer, audit

pytest.importorskip("ngsolve")

SQUARE = {"x": [-1, 1], "y": [-1, 1]}
PLATE = {
    "domain": SQUARE,
    "region": {"hole": "(x - 0.4)^2 + (y - 0.4)^2 > 0.04"},
    "fields": "T",
    "define": {"core": "(x + 0.3)^2 + (y + 0.2)^2 < 0.16", "k": "if(core, 8, 1)"},
    "equations": "div(k*grad(T)) = -1 + 2*T",
    "conditions": [
        "T = 1 on box where x <= -1",
        "dn(T) = 0 on box where x > -1",
        "-k*dn(T) = 3*T on hole",
        "jump(T) = 0.1*k*dn(T) on core",
    ],
}
TOL = 1e-4


@pytest.fixture(scope="module")
def plate():
    return pdsl.Problem(**PLATE).solve(method="fem", tol=TOL)


def defects(solution, source):
    """The lines of another problem that this solution does not satisfy."""
    answer = Answer(pdsl.Problem(**source).statement, solution.fields, solution.companion, solution.report.scales, TOL)
    return {defect.relation.origin.text for defect in audit(answer).defects}


def test_a_right_answer_passes(plate):
    assert defects(plate, PLATE) == set()


@pytest.mark.parametrize(
    "equation",
    [
        "div(k*grad(T)) = -1.02 + 2*T",
        "div(k*grad(T)) = -1 + 2*T + 0.05*T_x",
        "div(k*grad(T)) = -1 + 2*T + 0.1*x*y",
        "div(k*grad(T)) = -1 + 2*T + 3e4*exp(-((x - 0.5)^2 + (y + 0.5)^2)/1e-6)",
        "div(k*if(x > 0.1 - 0.3*y, 1.2, 1)*grad(T)) = (-1 + 2*T)*if(x > 0.1 - 0.3*y, 1.2, 1)",
        "k*laplace(T) = -1 + 2*T",
        "div(k*grad(T)) = -1 + 2*T + 1e7*exp(-((T - 0.6)/1e-8)^2)",
    ],
)
def test_a_term_that_the_solver_lacked_is_caught(plate, equation):
    assert defects(plate, PLATE | {"equations": equation}) == {equation}


@pytest.mark.parametrize(
    ("number", "condition"),
    [
        (0, "T = 1.002 on box where x <= -1"),
        (1, "dn(T) = if(abs(x) < 0.1, 0.05, 0) on box where x > -1"),
        (2, "-k*dn(T) = 3.1*T on hole"),
        (3, "jump(T) = 0.11*k*dn(T) on core"),
    ],
)
def test_a_condition_that_the_solver_misread_is_caught(plate, number, condition):
    conditions = [condition if position == number else line for position, line in enumerate(PLATE["conditions"])]
    assert defects(plate, PLATE | {"conditions": conditions}) == {condition}


def test_a_tiny_hole_that_the_mesh_lacks_is_caught(plate):
    region = {"hole": PLATE["region"]["hole"] + " and (x - 0.45)^2 + (y + 0.5)^2 > 1e-8"}
    assert "-k*dn(T) = 3*T on hole" in defects(plate, PLATE | {"region": region})


def test_a_slit_passes_though_its_flux_is_unbounded():
    source = {
        "domain": {"x": [-1, 1], "y": [0, 1]},
        "fields": "u",
        "equations": "laplace(u) = 0",
        "conditions": [
            "u = 0 on box where y <= 0 and x < 0",
            "dn(u) = 0 on box where y <= 0 and x >= 0",
            "u = sqrt((sqrt(x^2 + y^2) + x)/2) on box where y > 0",
        ],
    }
    solution = pdsl.Problem(**source).solve(method="fem", tol=TOL)
    assert solution["u"](x=0.49, y=0) == pytest.approx(0.7, abs=3e-4)


@pytest.mark.slow
def test_a_pulse_in_time_and_an_initial_state_are_checked():
    source = {
        "domain": SQUARE | {"t": [0, 1]},
        "region": {"rim": "x^2 + y^2 < 1"},
        "fields": "u",
        "equations": "u_t = laplace(u) + 4",
        "conditions": ["u(x, y, 0) = 0", "dn(u) = -u on rim"],
    }
    solution = pdsl.Problem(**source).solve(method="fem", tol=1e-3)
    assert defects(solution, source) == set()
    for equation in ("u_t = laplace(u) + 4 + if(0.5 < t < 0.501, 100, 0)", "1.05*u_t = laplace(u) + 4"):
        assert defects(solution, source | {"equations": equation}) == {equation}
    assert defects(solution, source | {"conditions": ["u(x, y, 0) = 0.1*x", "dn(u) = -u on rim"]}) == {
        "u(x, y, 0) = 0.1*x"
    }


@pytest.fixture(scope="module")
def warming():
    source = {
        "domain": SQUARE | {"t": [0, 1]},
        "region": {"rim": "x^2 + y^2 < 1"},
        "fields": "u",
        "equations": "u_t = laplace(u) + 1",
        "conditions": ["u(x, y, 0) = 0", "dn(u) = 0 on rim"],
    }
    return source, pdsl.Problem(**source).solve(method="fem", tol=TOL)


@pytest.mark.parametrize(
    "term",
    [
        "if(0.41 < u < 0.47, 0.1, 0)",  # which acts only for a while, and shows in no data
        "5*exp(-((u - 0.6)/0.002)^2)",
        "if(mod(t, 0.01) < 0.005 and 0.7 < t < 0.71, 1, 0)",
        "0.1*sin(200*pi*t)",
        "3e4*exp(-((x - t + 0.5)^2 + y^2)/1e-4)*if(0.3 < t < 0.32, 1, 0)",
    ],
)
def test_a_term_that_the_solver_lacked_is_caught_whenever_it_acts(warming, term):
    source, solution = warming
    equation = f"{source['equations']} + {term}"
    assert defects(solution, source) == set()
    assert defects(solution, source | {"equations": equation}) == {equation}


def test_a_point_source_is_counted():
    source = {"domain": SQUARE, "fields": "u", "conditions": "u = 0 on box"}
    right, wrong = (f"laplace(u) + {strength}*delta(x - 0.3)*delta(y) = 0" for strength in (1, 1.1))
    solution = pdsl.Problem(**source, equations=right).solve(method="fem", tol=1e-3)
    assert defects(solution, source | {"equations": wrong}) == {wrong}


def test_a_loss_that_acts_in_half_of_a_part_is_no_hidden_peak():
    source = {
        "domain": SQUARE,
        "region": {"rim": "x^2 + y^2 < 1"},
        "fields": "u",
        "equations": "laplace(u) + 4 = if(x > 0, u - (1 - x^2 - y^2), 0)",
        "conditions": "u = 0 on rim",
    }
    assert pdsl.Problem(**source).solve(method="fem")["u"](x=0.5, y=0) == pytest.approx(0.75, abs=1e-4)


def test_a_coefficient_on_an_interface_is_that_of_its_own_side():
    source = {
        "domain": SQUARE,
        "fields": "u",
        "equations": "div(if(x < 0.25 and y < 0.25, 1.5, 1)*grad(u)) = 0",
        "conditions": "u = x + 2*y on boundary",
    }
    assert defects(pdsl.Problem(**source).solve(method="fem", tol=TOL), source) == set()
