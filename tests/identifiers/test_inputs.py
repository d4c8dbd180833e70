"""Data in other units, on other grids, at other times or beyond the ranges are converted, marked or refused."""

import numpy as np
import pint
import pytest
import xarray

import pdsl
from pdsl.solvers.batches.datasets import from_dataset
from pdsl.solvers.identifiers.calibration import _conformal_factors
from pdsl.solvers.identifiers.dataset import WindowDataset

RATES = np.linspace(0.12, 0.48, 40)
BRIEF = {"window": 8, "steps": 2, "noise": 0}


@pytest.fixture(scope="module")
def cooling():
    return pdsl.Problem(
        units={"t": "min", "T": "degC", "k": "1/min"},
        domain={"t": [0, 3]},
        fields="T",
        unknowns={"k": {"range": ["0.002 1/s", "0.008 1/s"]}},
        equations="T' = -k*(T - 20)",
        conditions="T(0) = 90",
    )


def cooled(rates):
    """Exact runs, in seconds and degrees Fahrenheit."""
    minutes = np.linspace(0, 3, 31)
    celsius = 20 + 70 * np.exp(-np.outer(rates, minutes))
    variables = {"T": (("run", "t"), 32 + 1.8 * celsius, {"units": "degF"}), "k": ("run", rates / 60, {"units": "1/s"})}
    return xarray.Dataset(variables, {"t": ("t", 60 * minutes, {"units": "seconds since 2020-01-01"})})


def windows_of(cooling, rates):
    runs = from_dataset(cooling.statement, cooled(rates))
    return WindowDataset(cooling.statement, runs, 8, ("T",), ("k",), lambda _: True, 0)


def test_units_are_converted_in_training_and_in_reading(cooling, tmp_path):
    identifier = cooling.train("mlp", data=cooled(RATES), **BRIEF)
    own = cooling.simulate(runs=3, dt=0.1, output=tmp_path / "runs.nc").isel(t=slice(8))
    assert xarray.load_dataset(tmp_path / "runs.nc")["T"].attrs == {"units": "degC"}
    other = cooled(own.k.values).isel(t=slice(8))
    for source in (own, other, other["T"], pint.Quantity(other["T"].values[..., None], "degF")):
        assert identifier.regress(source)["k"] == pytest.approx(own.k.values, rel=1e-3)
    found = identifier.identify(own, start=pint.Quantity(30, "s")).to_xarray()
    assert found.window_start.values == pytest.approx(0.5)
    assert (found.window_start.units, found.k.units, found.k_stderr.units) == ("min", "1/min", "1/min")
    with pytest.raises(pdsl.ProblemError, match="differ in dimension"):
        identifier.identify(pint.Quantity(other["T"].values[..., None], "m"))


def test_runs_beyond_a_range_are_refused(cooling):
    with pytest.raises(pdsl.ProblemError, match=r"k lies between 0.24 and 0.96. Widen its range, 0.12 to 0.48"):
        cooling.train(data=cooled(2 * RATES), **BRIEF)


def test_repeats_of_a_run_stay_in_one_split(cooling):
    examples = windows_of(cooling, np.tile(RATES, 3))
    parts = [set(examples.runs.truths["k"][own]) for own in examples.parts.values()]
    assert sum(map(len, parts)) == len(RATES) and sum(map(len, examples.parts.values())) == 3 * len(RATES)


def test_a_checkpoint_knows_its_runs(cooling, tmp_path):
    cooling.train("mlp", data=cooled(RATES), **BRIEF, checkpoint=tmp_path / "checkpoint.nc")
    with pytest.raises(pdsl.ProblemError, match="on other runs"):
        cooling.train("mlp", data=cooled(RATES[::-1]), **BRIEF, checkpoint=tmp_path / "checkpoint.nc")


def test_bars_from_six_runs_still_cover(cooling):
    """For normal misses, whose 95% quantile so few runs underrate: unwidened, the bars cover 86%."""
    design = windows_of(cooling, RATES).design
    misses = np.random.default_rng(0).standard_normal((300, 6, 1)).repeat(16, 1)
    factors = np.array([_conformal_factors(design, own, np.ones_like(own), 6)[:, 5] for own in misses])
    unseen = np.random.default_rng(1).standard_normal((100, 1, 1))
    assert (np.abs(unseen) < 1.96 * factors).mean() > 0.9


@pytest.fixture(scope="module")
def slab():
    """Its faces warm steadily."""
    return pdsl.Problem(
        domain={"x": [0, 1], "t": [0, 0.2]},
        fields="u",
        unknowns={"a": {"range": [0.5, 1.5]}},
        equations="u_t = a*u_xx + 1",
        conditions=["u(x, 0) = sin(pi*x)", "u(0, t) = t", "u(1, t) = t"],
    )


def warmed(points):
    """Exact runs of the slab."""
    a = xarray.DataArray(np.linspace(0.5, 1.5, 40), dims="run")
    t, x = (xarray.DataArray(own, {name: own}, name) for name, own in [("t", np.linspace(0, 0.2, 21)), ("x", points)])
    return xarray.Dataset({"u": t + np.exp(-(np.pi**2) * a * t) * np.sin(np.pi * x), "a": a})


def test_a_falling_grid_is_sorted_and_an_uneven_one_refused(slab):
    data = warmed(np.linspace(1, 0, 12))
    found = slab.train("mlp", data=data, **BRIEF).regress(data.isel(t=slice(8), run=[0, 20]))
    assert found["a"] == pytest.approx(data.a.values[[0, 20]], rel=1e-3)
    with pytest.raises(pdsl.ProblemError, match="values of x must rise in equal steps"):
        slab.train("mlp", data=warmed(np.linspace(0, 1, 12) ** 1.5), **BRIEF)


def test_a_driven_problem_is_not_read_outside_its_times(slab):
    data = warmed(np.array([0.3, 0.5])).rename(x="sensor").rename_vars(sensor="sensor_x")
    identifier = slab.train("mlp", data=data, **BRIEF)
    window = data.u.transpose("run", "t", "sensor").values[20, :8, :, None]
    for refine in (False, True):
        found = identifier.identify([window] * 3, refine, start=[0, -0.05, 0.14])
        assert found.familiar.tolist() == [True, False, False] and "outside the times" in found.doubts[1]


@pytest.mark.slow
def test_a_forecast_stops_where_the_training_runs_do(slab):
    data = warmed(np.linspace(0, 1, 8))
    identifier = slab.train("convlstm", data=data, **BRIEF | {"window": 5})
    late = data.isel(run=20, t=slice(10, 15))
    assert identifier.forecast(late, 6).shape == identifier.forecast(late, 7, check=False)[:6].shape
    with pytest.raises(pdsl.ProblemError, match="would leave the training runs"):
        identifier.forecast(late, 7)
