import numpy as np
import pytest

from pdsl import Problem


@pytest.fixture
def measured():
    """Makes the problem of finding `truth` again, from noisy readings of its solution on a grid of places."""

    def make(keys, truth, unknowns, places, observed, deviation, **more):
        constants = {name: value for name, value in truth.items() if not isinstance(value, str)}
        functions = {name: value for name, value in truth.items() if isinstance(value, str)}
        known = {"parameters": keys.get("parameters", {}) | constants, "define": keys.get("define", {}) | functions}
        solution, generator = Problem(**keys | known).solve(tol=1e-5), np.random.default_rng(1)
        points = {name: part.ravel() for name, part in zip(places, np.meshgrid(*places.values(), indexing="ij"))}
        clean = {name: solution[name](**points) for name in observed}
        noisy = {name: values + deviation * generator.standard_normal(len(values)) for name, values in clean.items()}
        return Problem(**keys, unknowns=unknowns, data=points | noisy, **more)

    return make


@pytest.fixture
def decay():
    """Makes problems of exponential decay, at the rate 0.7 from 2, with readings that are off by about 0.01."""
    times = np.linspace(0.1, 3, 30)
    data = {"t": times, "c": 2 * np.exp(-0.7 * times) + 0.01 * np.random.default_rng(0).standard_normal(30)}
    keys = {"domain": {"t": [0, 3]}, "fields": "c", "equations": "c' = -k*c", "conditions": "c(0) = 2", "data": data}
    return lambda **changes: Problem(**keys | {"unknowns": {"k": {"guess": 1}}} | changes)
