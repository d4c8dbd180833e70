"""A rate that is 0/0 at one value of a field is no pole, however near to that value a step looks."""

import numpy as np
from pytest import approx

from pdsl import Problem
from pdsl.solvers.transient.pole_crossings import is_barrier


def test_rounding_beside_a_removable_singularity_is_no_barrier():
    def kernel(voltage):
        level = 1 - np.exp(-(voltage + 55) / 10)
        return level, (voltage + 55) / level, 1

    below, above = 10 ** np.random.default_rng(0).uniform(-4, 0, (2, 1, 200))
    with np.errstate(all="ignore"):
        assert not is_barrier(kernel, -55 - below, -55 + above).any()


def test_hodgkin_and_huxleys_neuron_fires_twice():
    solution = Problem(
        domain={"t": [0, 40]},
        fields=["V", "m", "h", "n"],
        equations=[
            "V' = if(5 < t < 30, 10, 0) - 120*m^3*h*(V - 50) - 36*n^4*(V + 77) - 0.3*(V + 54.4)",
            "m' = 0.1*(V + 40)/(1 - exp(-(V + 40)/10))*(1 - m) - 4*exp(-(V + 65)/18)*m",
            "h' = 0.07*exp(-(V + 65)/20)*(1 - h) - h/(1 + exp(-(V + 35)/10))",
            "n' = 0.01*(V + 55)/(1 - exp(-(V + 55)/10))*(1 - n) - 0.125*exp(-(V + 65)/80)*n",
        ],
        conditions=["V(0) = -65", "m(0) = 0.053", "h(0) = 0.596", "n(0) = 0.318"],
    ).solve()
    assert solution["V"].crossings(0)[2].value == approx(21.82644, abs=1e-3)  # by scipy's DOP853
