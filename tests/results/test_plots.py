import io
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from pdsl import ProblemError

UNIT = [0, 1]


def panels(figure):
    return [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]


def labels(figure):
    return [(axes.get_xlabel(), axes.get_ylabel()) for axes in panels(figure)]


def test_curves_share_a_panel_unless_one_would_be_flat(known):
    figure = known({"t": UNIT}, {"a": "t", "b": "1 - t", "c": "1e-5*t"}).plot()
    assert isinstance(figure, Figure)
    assert [len(axes.lines) for axes in figure.axes] == [2, 1]
    assert figure.axes[0].get_xscale() == "linear"


def test_a_stiff_start_gets_a_logarithmic_time_axis(known):
    edges = {"t": np.array([0, *np.geomspace(1e-5, 1, 20)])}
    assert known({"t": UNIT}, {"a": "exp(-1e4*t)"}, edges=edges).plot().axes[0].get_xscale() == "log"


def test_space_and_time_give_a_map_and_profiles(rod):
    assert labels(rod.plot()) == [("t", "x"), ("x", "T"), ("t", "bath")]


def test_an_expression_is_drawn_over_its_free_coordinates(rod):
    t, flux = rod["flux"].plot(x=0).axes[0].lines[0].get_data()
    assert flux == pytest.approx(-3 * np.pi * np.exp(-t))
    with pytest.raises(ProblemError, match="nothing to draw"):
        rod["flux"].plot(x=0, t=0)


def test_a_hole_is_left_blank(plate):
    (axes,) = panels(plate.plot())
    corners = np.concatenate([path.vertices for path in axes.collections[0].get_paths()])
    assert np.hypot(*corners.T).min() == pytest.approx(0.5, abs=1e-3)


def test_a_polar_domain_is_a_disc(known):
    disc = known({"r": UNIT, "theta": [0, "2*pi"]}, {"u": "r*cos(theta)"}, coordinates="cylindrical", periodic="theta")
    (axes,) = panels(disc.plot())
    assert (*axes.get_xlim(), *axes.get_ylim(), axes.get_aspect()) == pytest.approx((-1, 1, -1, 1, 1))


@pytest.mark.parametrize(("domain", "sliced"), [("xyt", "t"), ("xyz", "z"), ("xyzt", "tz")])
def test_further_coordinates_are_sliced(known, domain, sliced):
    figure = known(dict.fromkeys(domain, UNIT), {"u": "+".join(domain)}).plot()
    assert [axes.get_title()[0] for axes in panels(figure)] == [name for name in sliced for _ in range(4)]


def test_an_error_map_shows_the_true_error_or_else_the_estimate(known):
    def drawn(solution):
        (axes,) = solution.plot_error().axes
        return axes.get_ylabel(), *axes.lines[0].get_data()

    label, x, heights = drawn(known({"x": UNIT}, {"u": "x^2"}, exact="x^2 + 1e-3*x"))
    assert (label, heights) == ("true error of u", pytest.approx(1e-3 * x))
    label, _, heights = drawn(known({"x": UNIT}, {"u": "x^2"}, gap="2e-5"))
    assert (label, heights) == ("estimated error of u", pytest.approx(2e-5))
    with pytest.raises(ProblemError, match="error is unknown"):
        known({"x": UNIT}, {"u": "x"}, gap=None).plot_error()


def test_errors_are_coloured_by_decades(known):
    figure = known({"x": UNIT, "y": UNIT}, {"u": "x"}, exact="x + exp(-9*y)").plot_error()
    assert figure.axes[1].get_yscale() == "log"
    assert figure.axes[1].get_ylim() == pytest.approx((np.exp(-9), 1))


def test_convergence_shows_each_checked_attempt_and_tol(rod):
    attempts, tol = rod.plot_convergence().axes[0].lines
    assert (attempts.get_xydata().tolist(), tol.get_ydata()[0]) == ([[0.1, 1e-6]], 1e-4)


@pytest.mark.parametrize("domain", ["t", "xt", "xyt", "xyzt"])
def test_an_animation_has_a_frame_for_each_time(known, tmp_path, domain):
    animation = known(dict.fromkeys(domain, UNIT), {"u": "*".join(domain)}).animate(tmp_path / "u.gif", frames=3)
    assert (tmp_path / "u.gif").read_bytes() == animation.gif
    assert Image.open(io.BytesIO(animation.gif)).n_frames == 3  # equal frames would have been merged
    assert animation._repr_html_().startswith("<img")


@pytest.mark.parametrize(
    ("options", "words"), [({"t": 1}, "nothing to"), ({"frames": 1}, "frames"), ({"path": "a.mp4"}, "gif")]
)
def test_a_faulty_animation_is_refused(rod, options, words):
    with pytest.raises(ProblemError, match=words):
        rod.animate(**options)


def test_a_name_stays_text(known, tmp_path):
    name = r"=cost $\frac{ <b>5$"
    solution = known({"x": UNIT, "y": UNIT}, {"u": "0"}, name=name)
    figure = solution.plot(tmp_path / "cost.png")
    assert figure.get_suptitle().startswith(name)
    assert (tmp_path / "cost.png").read_bytes()[:4] == figure._repr_png_()[:4] == b"\x89PNG"
    assert "&lt;b&gt;" in solution._repr_html_()
    solution.save(tmp_path / "cost.csv", x=0, y=0)
    assert "=" not in (tmp_path / "cost.csv").read_text()


@pytest.mark.slow
def test_plotting_leaves_pyplot_alone_until_a_figure_is_shown(rod, tmp_path):
    rod.save(tmp_path / "rod.nc", x=0, t=0)
    script = """
import sys, matplotlib, pdsl
before = dict(dict.items(matplotlib.rcParams))
figure = pdsl.load("rod.nc").plot("rod.png", x=0.5)
assert "matplotlib.pyplot" not in sys.modules and dict(dict.items(matplotlib.rcParams)) == before
matplotlib.use("agg")
figure.show()
assert sys.modules["matplotlib.pyplot"].gcf() is figure
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
