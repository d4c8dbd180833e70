"""Identifiers on finer grids than their own, on shapes, and for steady problems."""

import numpy as np
import pytest

import pdsl

DISC = {"domain": {"x": [-1, 1], "y": [-1, 1]}, "region": {"rim": "x^2 + y^2 < 0.95^2"}}


def relative(values, truths):
    return np.sqrt(np.nansum((values - truths) ** 2) / np.sum(np.where(np.isnan(values), 0, truths) ** 2))


@pytest.fixture(scope="module")
def bar():
    """A steady bar with an unknown conductivity."""
    return pdsl.Problem(
        domain={"x": [0, 1]},
        fields="u",
        unknowns={"k": {"of": ["x"], "range": [0.5, 2], "length": 0.4}},
        equations="k*u'' = -1",
        conditions=["u(0) = 0", "u(1) = 0"],
    )


@pytest.fixture(scope="module")
def bar_reader(bar):
    return bar.train("convlstm", grid=33, runs=60, steps=40, noise=0)


def test_a_steady_state_is_read_from_one_frame(bar, bar_reader, tmp_path):
    data = bar.simulate(runs=8, grid=33, seed=3)
    found = bar_reader.identify(data.u.values[..., None])
    assert relative(found["k"].value, data.k.values) < 0.01
    bar_reader.save(tmp_path / "bar.nc")
    assert np.array_equal(pdsl.load(tmp_path / "bar.nc").identify(data)["k"].value, found["k"].value)
    table = {"x": data.x.values[::-1], "u": data.u.values[0, ::-1]}
    assert bar_reader.identify(table)["k"].value == pytest.approx(found["k"].value[0], rel=1e-5)
    with pytest.raises(pdsl.ProblemError, match="nothing to forecast"):
        bar_reader.forecast(data, 1)


def test_a_finer_grid_is_interpolated_and_a_coarser_one_refused(bar, bar_reader):
    own, finer, coarser = (bar.simulate(runs=4, grid=count, seed=3, tol=1e-7) for count in (33, 100, 20))
    expected = bar_reader.identify(own)["k"].value
    for source in (finer, finer.isel(x=slice(None, None, -1)), finer.u.values[..., None]):
        assert bar_reader.identify(source)["k"].value == pytest.approx(expected, rel=1e-3)
    table = {"x": finer.x.values, "u": finer.u.values[0]}
    assert bar_reader.identify(table)["k"].value == pytest.approx(expected[0], rel=1e-3)
    for source in (coarser, finer.isel(x=slice(90))):
        with pytest.raises(pdsl.ProblemError, match="or a finer grid that spans them"):
            bar_reader.identify(source)


@pytest.mark.slow
def test_steady_sensors_give_constants():
    fin = pdsl.Problem(
        domain={"x": [0, 1]},
        fields="u",
        unknowns={"m": {"range": [1, 3]}, "q": {"range": [1, 2]}},
        equations="u'' = m^2*u",
        conditions=["u'(0) = -q", "u'(1) = 0"],
    )
    sensors = {"x": [0, 0.3, 0.6, 1]}
    identifier = fin.train("cnn", sensors=sensors, runs=300, steps=80, noise=0)
    data = fin.simulate(runs=10, sensors=sensors, seed=3)
    assert relative(identifier.identify(data)["m"].value, data.m.values) < 0.05
    refined = identifier.identify(data, refine=True)
    assert relative(refined["q"].value[refined.familiar], data.q.values[refined.familiar]) < 1e-3


@pytest.mark.slow
def test_a_map_on_a_shape_is_read_inside_it(tmp_path):
    """The runs are made from closed forms: u = (1 + a*x + b*y)*(0.95^2 - x^2 - y^2)."""
    import xarray

    def runs(count, points, seed):
        axis = np.linspace(-1, 1, points)
        x, y = axis[:, None], axis
        a, b = np.random.default_rng(seed).uniform(-0.3, 0.3, (2, count, 1, 1))
        bowl = 0.95**2 - x**2 - y**2
        u = np.where(bowl > 0, (1 + a * x + b * y) * bowl, np.nan)
        axes = ("run", "x", "y")
        return xarray.Dataset({"u": (axes, u), "f": (axes, 4 + 8 * (a * x + b * y))}, {"x": axis, "y": axis})

    unknowns = {"f": {"of": ["x", "y"], "range": [-1, 9], "length": 2}}
    problem = pdsl.Problem(
        **DISC, fields="u", unknowns=unknowns, equations="-laplace(u) = f", conditions="u = 0 on rim"
    )
    problem.train("convlstm", data=runs(40, 20, 0), steps=80, noise=0).save(tmp_path / "disc.nc")
    identifier = pdsl.load(tmp_path / "disc.nc")
    data = runs(6, 20, 1)
    found = identifier.identify(data)["f"].value
    assert np.array_equal(np.isnan(found), np.isnan(data.u))
    assert relative(found, data.f.values) < 0.2 * relative(4 + 0 * found, data.f.values)
    assert relative(identifier.regress(data)["f"], data.f.values) < 0.02
    assert relative(identifier.identify(runs(6, 77, 1))["f"].value, data.f.values) < 0.4 * relative(
        4 + 0 * found, data.f.values
    )
    patchy = runs(1, 77, 1)
    patchy.u[:, 30:40, 30:40] = np.nan
    with pytest.raises(pdsl.ProblemError, match="needs every value"):
        identifier.identify(patchy)
