"""The problems as DeepXDE states them. Each function may adapt the network, and returns the data and loss weights."""

import deepxde as dde
import numpy as np
import torch
from deepxde.gradients import hessian, jacobian
from deepxde.icbc import IC, DirichletBC, NeumannBC, OperatorBC

from benchmarks import truths


def poisson(network):
    square = dde.geometry.Rectangle([0, 0], [1, 1])

    def residual(x, u):
        return hessian(u, x, i=0, j=0) + hessian(u, x, i=1, j=1) - truths.poisson_source(x[:, :1], x[:, 1:], xp=torch)

    edges = DirichletBC(square, lambda x: truths.poisson(x[:, :1], x[:, 1:]), _all)
    return dde.data.PDE(square, residual, edges, num_domain=1000, num_boundary=200), [1, 100]


def heat_flux(network):
    strip = _strip(0, 1)

    def residual(x, u):
        return jacobian(u, x, j=1) - hessian(u, x, i=0, j=0)

    conditions = [IC(strip, _zero, _all), NeumannBC(strip, lambda x: 1 - x[:, :1], _all)]
    return _evolution(strip, residual, conditions, points=1000), [1, 10, 10]


def burgers(network):
    """The points and weights are those of DeepXDE's own example."""
    strip = _strip(-1, 1)

    def residual(x, u):
        return jacobian(u, x, j=1) + u * jacobian(u, x, j=0) - truths.BURGERS_VISCOSITY * hessian(u, x, i=0, j=0)

    conditions = [IC(strip, lambda x: truths.burgers_start(x[:, :1]), _all), DirichletBC(strip, _zero, _all)]
    return _evolution(strip, residual, conditions, points=2540), [1, 1, 1]


def wave(network):
    strip = _strip(0, 1)
    network.apply_feature_transform(lambda x: 10 * (x - 0.5))  # Inputs of unit size learn the fast mode too slowly.

    def residual(x, u):
        return hessian(u, x, i=1, j=1) - 4 * hessian(u, x, i=0, j=0)

    conditions = [
        IC(strip, lambda x: truths.wave(x[:, :1], 0), _all),
        OperatorBC(strip, lambda x, u, _: jacobian(u, x, j=1), lambda x, _: np.isclose(x[1], 0)),
        DirichletBC(strip, _zero, _all),
    ]
    return _evolution(strip, residual, conditions, points=2000), [1e-3, 10, 0.1, 10]


def lane_emden(network):
    interval = dde.geometry.Interval(0, 1)

    def residual(x, u):
        """Multiplied by x, so that it is finite at the centre."""
        return x * (hessian(u, x) + 4 * (2 * torch.exp(u) + torch.exp(u / 2))) + 2 * jacobian(u, x)

    conditions = [kind(interval, _zero, lambda x, _: np.isclose(x[0], 0)) for kind in (DirichletBC, NeumannBC)]
    return dde.data.PDE(interval, residual, conditions, num_domain=100, num_boundary=2), [1, 1, 1]


def lotka_volterra(network):
    """As in DeepXDE's own example, the populations are scaled and the start is built into the network."""
    start = torch.tensor(truths.LOTKA_VOLTERRA_START)
    network.apply_feature_transform(lambda t: t - 5)
    network.apply_output_transform(lambda t, y: start * torch.exp(torch.tanh(t) * y))

    def residual(t, y):
        """Relative rates of growth, which the extinct state does not satisfy."""
        rates = truths.lotka_volterra_rates(y[:, :1], y[:, 1:])
        return [(jacobian(y, t, i=i) - rate) / y[:, i : i + 1] for i, rate in enumerate(rates)]

    return dde.data.PDE(dde.geometry.TimeDomain(0, 10), residual, [], num_domain=500, num_boundary=2), [1, 1]


def _strip(left, right):
    return dde.geometry.GeometryXTime(dde.geometry.Interval(left, right), dde.geometry.TimeDomain(0, 1))


def _evolution(strip, residual, conditions, points):
    return dde.data.TimePDE(strip, residual, conditions, num_domain=points, num_boundary=80, num_initial=160)


def _all(x, on_face):
    return on_face


def _zero(x):
    return np.zeros((len(x), 1))
