"""Forward derivatives and Jacobians against autograd."""

from dataclasses import replace

import numpy as np
import pytest
import sympy
import torch

import pdsl
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.compiler.scales import Scale
from pdsl.fields.formula import Formula
from pdsl.fields.gaussians import Gaussians
from pdsl.fields.module import Differentiated, ModuleNetwork
from pdsl.fields.network import NetworkField, Term
from pdsl.fields.perceptron import Inputs, Perceptron
from pdsl.language.symbols import symbol

ORDERS = [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 3), (2, 2), (4, 0)]
BOUNDS = ((0.0, 2.0), (-1.0, 0.5))


def tensor(seed, *shape):
    return torch.tensor(np.random.default_rng(seed).uniform(0.1, 1, shape))


def gaussians(periodic=False, seed=0):
    return Gaussians(tensor(seed, 5, 2), 2 * tensor(seed + 1, 5, 2), tensor(seed + 2, 5), (2.0 * periodic, 0.0))


def drifting():
    return replace(gaussians(), drifts=tensor(5, 5, 2) * torch.tensor([-2.0, 0.0]), clock=1)


def perceptron(activation="tanh", periodic=False):
    return Perceptron.drawn(Inputs(BOUNDS, (periodic, False)), (4, 3), activation, 2.5, np.random.default_rng(0), "cpu")


def module():
    layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1)).double()
    return ModuleNetwork.around(Inputs(BOUNDS, (False, False)), layers, 2.0)


def with_factor():
    statement = pdsl.Problem(domain={"x": [0, 1]}, fields="u", equations="u_x = 1", conditions="u(0) = 0").statement
    x, y = symbol("x"), symbol("y")
    return Term(gaussians(), Formula(statement, sympy.erfc(x / sympy.sqrt(y)), ("x", "y")), ((0, 0.0, 0.7),))


TERMS = {
    "gaussians": lambda: Term(gaussians()),
    "periodic gaussians": lambda: Term(gaussians(periodic=True)),
    "drifting gaussians": lambda: Term(drifting()),
    "tanh": lambda: Term(perceptron()),
    "periodic sigmoid": lambda: Term(perceptron("sigmoid", periodic=True)),
    "sin": lambda: Term(perceptron("sin")),
    "module": lambda: Term(module()),
    "factor in a cell": with_factor,
}


def by_autograd(function, points, order):
    points = points.clone().requires_grad_()
    values = function(points)
    for axis, count in enumerate(order):
        for _ in range(count):
            values = torch.autograd.grad(values.sum(), points, create_graph=True)[0][:, axis]
    return values


def value_of(term):
    """The term's value, by plain operations where the network's own work in place."""
    network = term.network
    if not isinstance(network, Gaussians):
        return lambda points: term.jet(points, [(0, 0)])[0]

    def value(points):
        gaps = list((points[:, None] - network.centres).unbind(-1))
        if network.drifts is not None:
            gaps[0] = gaps[0] - network.drifts[:, 0] * gaps[1]
        if period := network.periods[0]:
            gaps[0] = period / np.pi * torch.sin(np.pi * gaps[0] / period)
        plain = torch.exp(-(torch.stack(gaps, -1) * network.sharpness).square().sum(-1)) @ network.weights
        if term.factor is None:
            return plain
        return plain * torch.erfc(points[:, 0] / points[:, 1].sqrt()) * (points[:, 0] < 0.7)

    return value


@pytest.mark.parametrize("kind", TERMS)
def test_forward_derivatives_match_autograd(kind):
    term, points = TERMS[kind](), tensor(7, 9, 2)
    expected = torch.stack([by_autograd(value_of(term), points, order) for order in ORDERS])
    torch.testing.assert_close(term.jet(points, ORDERS), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("kind", TERMS)
def test_jacobian_matches_autograd(kind):
    term, points, orders = TERMS[kind](), tensor(7, 4, 2), ORDERS[:5]
    coefficients = tensor(8, len(orders), 4)

    def rows(weights):
        return (coefficients * term.with_weights(weights).jet(points, orders)).sum(0)

    expected = torch.autograd.functional.jacobian(rows, term.network.weights)
    torch.testing.assert_close(term.jacobian(points, orders, coefficients), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("network", [gaussians(periodic=True), perceptron(periodic=True)])
def test_periodic_networks_repeat_with_all_their_derivatives(network):
    points = tensor(3, 6, 2)
    shifted = points + torch.tensor([2.0, 0.0])
    torch.testing.assert_close(network.jet(points, ORDERS), network.jet(shifted, ORDERS), rtol=1e-10, atol=1e-10)


def test_still_and_drifting_units_join_and_are_saved():
    still, moving, points = gaussians(seed=3), drifting(), tensor(7, 9, 2)
    field = NetworkField(("x", "t"), 0.0, (Term(still.joined(moving)), Term(moving.joined(still))))
    expected = 2 * (still.jet(points, ORDERS) + moving.jet(points, ORDERS))
    torch.testing.assert_close(NetworkField.restored(field.saved()).jet(points, ORDERS), expected)


def test_blurred_slopes_see_across_a_kink():
    keys = {"domain": {"x": [0, 1]}, "fields": "u", "equations": "u_x = max(u, 0)", "conditions": "u(0) = 1"}
    residuals = Residuals(pdsl.Problem(**keys).statement, {"u": Scale(0.0, 1.0)}, weighted=False)
    batch, fields = residuals.sample(4, np.random.default_rng(0)), {"u": NetworkField(("x",), -0.05, ())}
    for linear, slope in ((batch.linearise(fields), 0.0), (residuals.blurred(batch, fields, 0.1), 0.05 / 0.2)):
        (reading,) = linear.parts[0][1]
        by_value = reading.partials[reading.orders.index((0,))] / batch.parts[0].weights
        torch.testing.assert_close(by_value, torch.full_like(by_value, -slope))


def test_widening_keeps_the_function():
    narrow, points = perceptron(), tensor(1, 5, 2)
    wide = narrow.widened((7, 6), np.random.default_rng(1))
    assert len(wide.weights) > len(narrow.weights)
    torch.testing.assert_close(wide.jet(points, ORDERS), narrow.jet(points, ORDERS))


@pytest.fixture(scope="module")
def coupled():
    """Nonlinear and coupled, with an integral, a value from elsewhere, and a branch that has no value if not taken."""
    statement = pdsl.Problem(
        domain={"x": [0, 2], "t": [0, 1]},
        fields=["u", "v"],
        parameters={"k": 0.5},
        equations=[
            "u_t = k*u_xx - u*v_x + integral(exp(-(x - s)^2)*u(s, t)^2, s, 0, 2)",
            "v_t = v_xx + u(1, t) + if(x > 1, sqrt(x - 1)*v, 0)",
        ],
        conditions=["u(x, 0) = x", "v(x, 0) = 0", "u_x = u^3 on boundary", "v = 0 on boundary"],
    ).statement
    terms = [("u", Term(perceptron())), ("v", Term(gaussians()))]
    return Residuals(statement).sample(12, np.random.default_rng(0), nodes=4), terms


def fields_of(terms, weights):
    parts = weights.split([len(term.network.weights) for _, term in terms])
    return {name: NetworkField(("x", "t"), 0.3, (term.with_weights(part),)) for (name, term), part in zip(terms, parts)}


def test_residual_jacobian_matches_differences_and_autograd(coupled):
    batch, terms = coupled
    weights = torch.cat([term.network.weights for _, term in terms])
    jacobian = batch.linearise(fields_of(terms, weights)).columns(terms)
    step = 1e-6 * tensor(5, len(weights))
    ahead, behind = (batch.linearise(fields_of(terms, weights + sign * step)).residual for sign in (1, -1))
    torch.testing.assert_close(jacobian @ step, (ahead - behind) / 2, rtol=1e-6, atol=1e-15)
    residual = batch.residual(fields_of(terms, weights.requires_grad_()))
    torch.testing.assert_close(torch.autograd.grad(residual.square().sum(), weights)[0], 2 * residual @ jacobian)


def test_parameters_are_arguments_of_the_residual(coupled):
    batch, terms = coupled
    fields = fields_of(terms, torch.cat([term.network.weights for _, term in terms]))
    k = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    slope = torch.autograd.grad(batch.residual(fields, {"k": k}).sum(), k)[0]
    change = batch.residual(fields, {"k": k.detach() + 1}).sum() - batch.residual(fields).sum()
    assert abs(change) > 0
    torch.testing.assert_close(slope, change)


def test_chunks_hold_the_same_rows(coupled):
    batch, terms = coupled
    batch = replace(batch, nodes=16)
    fields = fields_of(terms, torch.cat([term.network.weights for _, term in terms]))
    chunks = [chunk.linearise(fields).residual for chunk in batch.chunks(7)]
    assert max(map(len, chunks)) <= 7
    torch.testing.assert_close(torch.cat(chunks), batch.linearise(fields).residual)


def test_a_plain_function_gets_derivatives():
    points = tensor(2, 5, 2)
    jet = Differentiated(lambda p: torch.sin(p[:, 0]) * p[:, 1] ** 2).jet(points, [(1, 1)])
    torch.testing.assert_close(jet[0], 2 * torch.cos(points[:, 0]) * points[:, 1])
