# ruff: noqa: F811
import numpy as np
import pytest

from tests.run_fixtures import device, one_thread, oscillator, rod  # noqa: F401


@pytest.fixture(scope="session")
def series_reader(oscillator):
    return oscillator.train("cnn", window=40, dt=0.05, runs=400, steps=200)


@pytest.fixture(scope="session")
def series(oscillator):
    """Unseen records as (runs, times, fields), and their Dataset."""
    data = oscillator.simulate(runs=150, dt=0.05, seed=7)
    return np.stack([data.x, data.v], -1), data


@pytest.fixture(scope="session")
def frame_reader(rod):
    return rod.train("convlstm", window=6, dt=0.01, grid=33, runs=100, steps=150, noise=0)
