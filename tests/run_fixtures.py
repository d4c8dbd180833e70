"""Fixtures that the tests of batches and of identifiers share."""

import pytest
import torch

import pdsl


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The batches and networks here are small, and tests run side by side."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def oscillator():
    return pdsl.Problem(
        domain={"t": [0, 20]},
        fields=["x", "v"],
        unknowns={"mu": {"range": [0.5, 2]}, "w": {"range": [2, 4]}},
        equations=["x' = v", "v' = mu*(1 - x^2)*v - w^2*x"],
        conditions=["x(0) = 1", "v(0) = 0"],
    )


@pytest.fixture(scope="session")
def rod():
    return pdsl.Problem(
        domain={"x": [0, 2], "t": [0, 0.3]},
        fields="u",
        unknowns={"r": {"of": ["x"], "range": [0.3, 1], "length": 0.7}},
        equations="u_t = r*u_xx",
        conditions=["u(x, 0) = x^2", "u_x(0, t) = 0", "u_x(2, t) = 4"],
    )
