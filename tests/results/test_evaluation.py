import numpy as np
import pytest
from numpy import cos, exp, pi, sin
from numpy.testing import assert_allclose

from pdsl import Problem, ProblemError
from pdsl.compiler import evaluation, field_values

X = np.linspace(0, 1, 7)
T = np.linspace(0, 2, 5)[:, None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("T", exp(-T) * sin(pi * X)),
        ("flux", -3 * pi * exp(-T) * cos(pi * X)),
        ("T_xt + bath'", -pi * exp(-T) * cos(pi * X) + exp(-T)),
        ("T(0.5, t) - T(x, 0)", exp(-T) - sin(pi * X)),
        ("k", 3),
        ("integral(T, x, 0, 1)", 2 / pi * exp(-T)),
        ("integral(T, x, 1, x)", -exp(-T) * (1 + cos(pi * X)) / pi),
        ("integral(integral(T, x, 0, x), t, 0, t)", (1 - exp(-T)) * (1 - cos(pi * X)) / pi),
        ("integral(abs(s - x), s, 0, 1)", (X**2 + (1 - X) ** 2) / 2),
        ("integral(if(T > exp(-t)/2, 1, 0), x, 0, 1)", 2 / 3),
        ("integral(mod(s, 0.3), s, 0, 1)", 3 * 0.045 + 0.005),
        ("integral(sqrt(s), s, 0, x)", X**1.5 / 1.5),
        ("integral(exp(-1e4*(s - 0.31)^2), s, 0, 1)", pi**0.5 / 100),
        ("convolve(x, T)", (2 * X - 1) / pi * exp(-T)),
    ],
)
def test_expressions_match_their_closed_forms(rod, text, expected):
    expected = np.broadcast_to(expected, (5, 7))
    assert_allclose(rod[text](x=X, t=T), expected, atol=1e-10)
    scattered = {name: part.ravel() for name, part in zip("xt", np.broadcast_arrays(X, T))}
    assert_allclose(rod[text](**scattered), expected.ravel(), atol=1e-10)


def test_large_requests_are_split_without_changing_the_values(rod, monkeypatch):
    x, t = np.random.default_rng(0).uniform(size=(2, 9, 11))
    whole = rod["T*integral(T, x, 0, x)"](x=x, t=t)
    monkeypatch.setattr(evaluation, "MOST_VALUES", 6000)
    monkeypatch.setattr(field_values, "_MOST_SCATTERED", 40)
    assert_allclose(rod["T*integral(T, x, 0, x)"](x=x, t=t), whole, atol=1e-15)


def test_a_dense_mesh_is_recognised_as_a_grid(rod, monkeypatch):
    monkeypatch.setattr(type(rod.fields["T"]), "at", None)
    x, t = np.meshgrid(X, T)
    assert_allclose(rod["T"](x=x, t=t), exp(-t) * sin(pi * x), atol=1e-12)


def test_holes_contribute_nothing(plate):
    in_hole = 2 * pi * 0.25 - 3 * pi * 0.5**4 / 4
    assert plate["integral(integral(u, x, -1, 1), y, -1, 1)"]() == pytest.approx(4 - in_hole, abs=1e-9)
    assert plate["integral(u(x, 0), x, -1, 1)"]() == pytest.approx(2 - 2 * 0.875 / 3, abs=1e-12)


def test_an_integral_is_cut_at_a_tables_rows(known, tmp_path):
    (tmp_path / "q.csv").write_text("x,q\n0,0\n0.37,1\n1,0\n")
    solution = known({"x": [0, 1]}, {"u": "x"}, tables={"q": str(tmp_path / "q.csv")})
    assert solution["integral(q(u), x, 0, 1)"]() == pytest.approx(0.5, abs=1e-14)


def test_an_integral_may_not_leave_the_domain(rod):
    with pytest.raises(ProblemError, match="beyond the domain"):
        rod["integral(T, x, 0, t)"](t=1.5)


@pytest.mark.parametrize("space", [["x"], ["x", "y"]])
def test_a_periodic_convolution_uses_the_nearest_image(known, space):
    solution = known(dict.fromkeys(space, (-1, 1)), {"u": "cos(pi*x)"}, periodic=space)
    kernel = f"exp(-({' + '.join(f'{name}^2' for name in space)})/0.01)"
    gain = (pi * 0.01) ** (len(space) / 2) * exp(-(pi**2) * 0.01 / 4)
    assert_allclose(solution[f"convolve({kernel}, u)"](**dict.fromkeys(space, X)), gain * cos(pi * X), atol=1e-11)


def test_a_removable_singularity_gives_its_limit(known):
    ball = known({"r": [0, 1]}, {"T": "cos(r)"}, coordinates="spherical")
    assert_allclose(ball["laplace(T)"](r=[0, 1]), [-3, -cos(1) - 2 * sin(1)], atol=1e-8)
    assert ball["sqrt(sin(4*r)/r)"](r=0) == pytest.approx(2)
    assert ball["T/r"](r=0) == np.inf
    assert ball["(r + 1e-6)/r"](r=0) == np.inf
    assert ball["(sin(r) - r + r^3/6)/r^5"](r=0) == pytest.approx(1 / 120)
    assert ball["laplace(T)"].error(r=0) < 1e-6
    assert ball["(T - 0.9999)/r"].error(r=0) == np.inf


def test_the_laplacian_of_a_laplacian_has_a_value_at_the_centre():
    keys = {"domain": {"r": [0, 1]}, "coordinates": "spherical", "fields": "T", "conditions": ["T(1) = 1"]}
    ball = Problem(**keys, equations="laplace(T) = exp(-r^2)").solve("fd", tol=1e-6)
    assert ball["laplace(laplace(T))"](r=0) == pytest.approx(-6, abs=0.05)


@pytest.mark.slow
def test_the_error_of_such_a_limit_can_be_read_where_it_does_not_converge():
    keys = {"domain": {"r": [0, 1], "t": [0, 0.2]}, "coordinates": "spherical", "fields": "T"}
    ball = Problem(**keys, equations="T_t = laplace(T)", conditions=["T(1, t) = 0", "T(r, 0) = 1"]).solve("fd")
    reading = ball["laplace(laplace(T))"].read(r=0, t=0.1)
    assert abs(reading.value - 14.645) <= reading.error  # by the series of its modes


def test_the_terms_of_a_polar_laplacian_cancel_on_the_axis(known):
    domain = {"r": [0, 1], "theta": [0, "2*pi"]}
    disc = known(domain, {"u": "r*cos(theta) + r^2"}, coordinates="cylindrical", periodic="theta")
    assert_allclose(disc["laplace(u)"](r=0, theta=[0.3, 2]), 4, atol=1e-5)
