"""However a material is spelled, and in whatever units, its flux is continuous."""

from math import log

import pytest

from pdsl import Problem, ProblemError

INSERT = 59.78765788  # by finite elements of order 10


@pytest.mark.parametrize(
    ("conductivity", "size"),
    [
        ("if(x < a and y < b, 390, 15)", 1e-2),
        ("if(x < a, if(y < b, 390, 15), 15)", 1e-9),
        ("if(x >= a or y >= b, 15, 390)", 1e9),
        ("15 + 375*if(x < a, 1, 0)*if(y < b, 1, 0)", 1),
        ("min(if(x < a, 390, 15), if(y < b, 390, 15))", 1),
        ("if(max(abs(x)/a, abs(y)/b) < 1, 390, 15)", 1),
        ("15 + 375*(1 - sign(max(x - a, y - b)))/2", 1),
        ("if(max(a - x, 0)*max(b - y, 0) > 0, 390, 15)", 1),
        ("if(floor(x/a) + floor(y/b) < 0.5, 390, 15)", 1),
    ],
)
def test_a_copper_insert(conductivity, size):
    problem = Problem(
        domain={"x": [0, "L"], "y": [0, "L"]},
        fields="T",
        parameters={"L": size, "a": "0.3*L", "b": "0.8*L"},
        define={"k": conductivity},
        equations="div(k*grad(T)) = 0",
        conditions=["k*T_y(x, L) = 1000/L", "T(x, 0) = 20", "T_x(0, y) = 0", "T_x(L, y) = 0"],
    )
    assert problem.solve("fd", tol=1e-2)["T"](x=size, y=size) == pytest.approx(INSERT, abs=0.05)


@pytest.mark.parametrize(
    ("equation", "middle"),
    [
        ("div(k*grad(T)) = 0", log(2) / (log(2) + log(1.5) / 10)),
        ("diff(r*k*T_r, r)/(r*k) = 0", log(2) / (log(2) + log(1.5) / 10)),
        ("div(slope'(r)*grad(T)) = 0", log(2) / (log(2) + log(1.5) / 10)),
        ("k*laplace(T) = 0", log(2) / log(3)),
    ],
)
def test_a_lagged_pipe(equation, middle):
    problem = Problem(
        domain={"r": [1, 3]},
        coordinates="cylindrical",
        fields="T",
        define={"k": "if(r < 2, 1, 10)"},
        tables={"slope": {"points": [1, 2, 3], "values": [0, 1, 11]}},
        equations=equation,
        conditions=["T(1) = 0", "T(3) = 1"],
    )
    assert problem.solve("fd")["T"](r=2) == pytest.approx(middle, rel=1e-5)


def test_the_normal_flux_of_an_anisotropic_layer_holds_the_slope_along_it():
    problem = Problem(
        domain={"x": [0, 1], "y": [0, 1]},
        fields="T",
        define={"k": "if(x < 0.5, 1, 4)", "c": "if(x < 0.5, 0, 1)", "U": "y + if(x < 0.5, 5*x, 2 + x)"},
        equations="div([k*T_x + c*T_y, c*T_x + 2*T_y]) = 0",
        conditions="T = U on boundary",
        exact={"T": "U"},
    )
    assert problem.solve("fd").true_error < 1e-6


def test_a_kink_in_one_field_is_an_impulse_in_the_equation_of_another():
    problem = Problem(
        domain={"x": [0, 1]},
        fields=["T", "u"],
        equations=["diff(if(x < 0.5, 1, 3)*T', x) = 0", "u'' = 2*T''"],
        conditions=["T(0) = 0", "T(1) = 1", "u(0) = 0", "u(1) = 2"],
    )
    assert problem.solve("fd")["u"](x=0.5) == pytest.approx(1.5, rel=1e-6)


def test_an_inflow_that_lasts_a_moment_needs_its_condition():
    speed = "if(0.3 < t < 0.3001, -1, 1)"
    keys = {"domain": {"x": [0, 1], "t": [0, 1]}, "fields": "u", "equations": f"u_t + {speed}*u_x = 0"}
    with pytest.raises(ProblemError, match="condition"):
        Problem(**keys, conditions=["u(x, 0) = x", "u(0, t) = -t"]).solve("fd")


@pytest.mark.slow
def test_a_batch_keeps_the_flux_continuous_although_the_stated_materials_are_equal():
    problem = Problem(
        domain={"x": [0, 1]},
        fields="T",
        parameters={"k": 1},
        equations="diff(if(x < 0.5, 1, k)*T', x) = 0",
        conditions=["T(0) = 0", "T(1) = 1"],
    )
    batch = problem.solve_batch({"k": [1, 2, 3]}, {"x": [0.5]})
    assert batch["T"][:, 0].tolist() == pytest.approx([1 / 2, 2 / 3, 3 / 4], rel=1e-4)
