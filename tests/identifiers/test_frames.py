"""The ConvLSTM, and the coupled networks that read frames."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d

import pdsl
from pdsl.solvers.identifiers.derivatives import SMOOTHINGS, local_polynomial
from pdsl.solvers.identifiers.encoder_decoder import ConvLstm, EncoderDecoder
from pdsl.solvers.identifiers.kriging import Kriging


def relative(values, truths):
    return np.linalg.norm(values - truths) / np.linalg.norm(truths)


@pytest.fixture(scope="module")
def unseen(rod):
    data = rod.simulate(runs=16, dt=0.01, grid=33, seed=2)
    return data.u.values[..., None], data.r.values


def test_the_cell_is_that_of_shi_et_al():
    generator = torch.Generator().manual_seed(0)
    cell = ConvLstm(generator, 2, 3, (5, 4))
    cell.peepholes.data.normal_(generator=generator)
    x, old, hidden = torch.randn(3, 2, 3, 5, 4, generator=generator)
    kernels = [layer.weight.view(12, 3, 3, 3).permute(0, 3, 1, 2) for layer in (cell.from_input, cell.from_hidden)]
    i, f, g, o = (conv2d(x, kernels[0], padding=1) + conv2d(hidden, kernels[1], padding=1)).chunk(4, 1)
    to_i, to_f, to_o = cell.peepholes.movedim(-1, 1)
    new = (f + 1 + to_f * old).sigmoid() * old + (i + to_i * old).sigmoid() * g.tanh()
    _, state = cell(x, 1, (old, hidden))
    assert torch.allclose(state[0], new, atol=1e-6)
    assert torch.allclose(state[1], (o + to_o * new).sigmoid() * new.tanh(), atol=1e-6)


@pytest.mark.parametrize("grid", [(21,), (13, 10)])
@pytest.mark.parametrize("skips", [True, False])
def test_any_grid_comes_back_and_every_weight_counts(grid, skips):
    generator = torch.Generator().manual_seed(0)
    network = EncoderDecoder(generator, grid, 2, 3, (4, 4, 6, 6), skips)
    network.last.weight.data.normal_(generator=generator)
    outputs, _ = network(torch.randn(2, 3, 2, *(*grid, 1)[:2], generator=generator))
    assert outputs.shape == (2, 3, 3, *(*grid, 1)[:2])
    outputs.square().sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in network.parameters())


@pytest.mark.parametrize("skips", [True, False])
def test_the_last_step_alone_is_that_of_the_whole_sequence(skips):
    generator = torch.Generator().manual_seed(0)
    network = EncoderDecoder(generator, (13, 10), 2, 3, (4, 4, 6, 6), skips, output_gain=1.0)
    sequence = torch.randn(2, 3, 2, 13, 10, generator=generator)
    whole, last = (network(sequence, last_only)[0].detach().numpy() for last_only in (False, True))
    assert last.shape == whole[:, -1:].shape and relative(last, whole[:, -1:]) < 1e-4


@pytest.mark.parametrize("smoothing", range(len(SMOOTHINGS)))
def test_smoothed_derivatives_are_exact_on_cubics(smoothing):
    x = np.arange(40.0)
    assert local_polynomial(40, 2, smoothing) @ x**3 == pytest.approx(6 * x, abs=1e-6)


def smooth_maps(count, generator):
    """Random quadratics on a grid of 24 x 20."""
    x, y = (torch.linspace(-1, 1, size, dtype=torch.float64)[:, None] ** torch.arange(3) for size in (24, 20))
    return x @ torch.randn(count, 3, 3, generator=generator, dtype=torch.float64) @ y.T


def test_kriging_fills_in_imprecise_sites_and_keeps_the_detail_of_rough_maps():
    generator = torch.Generator().manual_seed(0)
    kriging, maps = Kriging((24, 20)), smooth_maps(41, generator)
    kriging.fit(maps[1:])
    spoilt, precisions = maps[:1].clone(), torch.full_like(maps[:1], 1e6)
    spoilt[:, :3], precisions[:, :3] = 4, 1e-6
    assert relative(kriging(spoilt, precisions), maps[:1]) < 1e-4
    rough = maps.sign()
    kriging.fit(rough[1:])
    assert relative(kriging(rough[:1], torch.full_like(precisions, 1e6)), rough[:1]) < 1e-4


def test_kriging_has_the_exact_gradient():
    generator = torch.Generator().manual_seed(0)
    kriging, maps = Kriging((24, 20)), smooth_maps(41, generator).tanh()
    kriging.fit(maps[1:])
    noise, logarithms = torch.randn(2, 1, 24, 20, generator=generator, dtype=torch.float64)
    inputs = (maps[:1] + noise).requires_grad_(), logarithms.exp().requires_grad_()
    assert torch.autograd.gradcheck(kriging, inputs, fast_mode=True)


@pytest.mark.slow
def test_an_unseen_field_is_read_and_refined(frame_reader, unseen):
    frames, r = unseen
    rough, fine = (frame_reader.identify(frames[:, 10:16], refine=refine) for refine in (False, True))
    assert rough["r"].value.shape == (16, 33) and rough.familiar.mean() > 0.8
    assert relative(rough["r"].value, r) < 0.2 * relative(0.65, r)
    assert relative(fine["r"].value[fine.familiar], r[fine.familiar]) < 2e-3
    low, high = rough["r"].interval()
    assert np.mean((low <= r) & (r <= high)) > 0.85


@pytest.mark.slow
def test_the_forecast_beats_the_last_frame(frame_reader, unseen):
    frames = unseen[0]
    forecast = frame_reader.forecast(frames[:, :6], steps=22, check=False)
    assert np.linalg.norm(forecast - frames[:, 6:28]) < 0.1 * np.linalg.norm(frames[:, 5:6] - frames[:, 6:28])
    with pytest.raises(pdsl.ProblemError, match="window 0 gets no forecast"):
        frame_reader.forecast(3 * frames[:, :6], steps=6)


def zeroed(identifier, network):
    learner = deepcopy(identifier.learner)
    for weight in getattr(learner, network).parameters():
        weight.data.zero_()
    return replace(identifier, learner=learner)


@pytest.mark.slow
def test_a_clean_window_is_read_as_well_as_by_the_quotient_that_the_network_is_fed(frame_reader, unseen):
    frames, r = unseen[0][:, 10:16], unseen[1]
    learner = frame_reader.learner
    quotient = learner.local_estimates(learner.tensor(frames))[0][:, -1, :, 0].numpy()
    design = learner.design
    fed = 0.65 + 0.35 * (quotient * design.spreads + design.centres)
    assert relative(frame_reader.identify(frames)["r"].value, r) < 1.1 * relative(fed, r)


@pytest.mark.long
def test_the_inverse_network_earns_its_place_in_noise(rod, unseen):
    identifier = rod.train("convlstm", window=6, dt=0.01, grid=33, runs=100, steps=120, noise="1%")
    clean, r = unseen
    frames = clean[:, :6] * (1 + 0.01 * np.random.default_rng(0).standard_normal(clean[:, :6].shape))
    error = relative(identifier.identify(frames)["r"].value, r)
    assert error < 0.6 * relative(zeroed(identifier, "inverse_network").identify(frames)["r"].value, r)
    assert error < min(relative(identifier.regress(frames, smoothing)["r"], r) for smoothing in range(3))


@pytest.fixture(scope="module")
def wave():
    return pdsl.Problem(
        domain={"x": [0, 1], "t": [0, 0.5]},
        periodic="x",
        fields="u",
        unknowns={"a": {"range": [0.3, 0.7]}, "c": {"range": [0.5, 1]}},
        equations="u_t + u*u_x = 0.03*u_xx",
        conditions="u(x, 0) = c + a*sin(2*pi*x)",
    )


@pytest.mark.long
def test_the_forward_network_earns_its_place_on_a_nonlinear_wave(wave):
    settings = {"dt": 0.025, "grid": 24, "tol": 1e-3}
    identifier = wave.train("convlstm", window=5, runs=60, steps=200, noise=0, **settings)
    frames = wave.simulate(runs=8, seed=1, **settings).u.values[..., None]
    errors = [
        np.linalg.norm(own.forecast(frames[:, :5], steps=15, check=False) - frames[:, 5:20])
        for own in (identifier, zeroed(identifier, "forward_network"))
    ]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "persists"), [(200, True), (20, False)])
def test_persistence_replaces_a_failing_trend_if_there_are_steps_to_learn_the_change(wave, steps, persists):
    def interrupt(progress):
        if progress.activity.startswith("step"):
            raise KeyboardInterrupt

    either_way = {"a": {"range": [0.3, 0.7]}, "c": {"range": [-2, 2]}}
    problem = pdsl.Problem(**{**wave.statement.source, "unknowns": either_way})
    runs = problem.simulate(runs=32, dt=0.025, grid=24, tol=1e-3)
    identifier = problem.train("convlstm", window=5, data=runs, steps=steps, progress=interrupt)
    baseline = zeroed(identifier, "forward_network").forecast(runs.u.values[:2, :5, :, None], steps=5, check=False)
    assert np.allclose(baseline, baseline[:, :1]) == persists


@pytest.mark.slow
def test_two_fields_in_two_dimensions_with_a_flux_form_and_a_constant():
    problem = pdsl.Problem(
        domain={"x": [0, 1], "y": [0, 2], "t": [0, 0.02]},
        periodic=["x", "y"],
        fields=["u", "v"],
        unknowns={"d": {"of": ["y"], "range": [0.1, 0.3], "length": 0.8}, "c": {"range": [1, 5]}},
        equations=["u_t = div(d*grad(u)) - c*v", "v_t = c*u"],
        conditions=["u(x, y, 0) = sin(2*pi*x) + cos(pi*y)", "v(x, y, 0) = 1"],
    )
    settings = {"dt": 0.002, "grid": {"x": 16, "y": 20}}
    identifier = problem.train("convlstm", window=5, runs=20, steps=4, noise=0, tol=1e-3, **settings)
    data = problem.simulate(runs=2, **settings).isel(t=slice(5))
    assert identifier.forecast(data, 6, check=False).shape == (2, 6, 16, 20, 2)
    found = identifier.regress(data)
    assert relative(found["d"], data.d.values) < 5e-3 and relative(found["c"], data.c.values) < 1e-4


@pytest.mark.parametrize("method", ["convlstm-paper", "ae-convlstm"])
@pytest.mark.slow
def test_the_papers_networks_learn(rod, method):
    history = rod.train(method, window=4, dt=0.025, grid=16, runs=12, steps=60).report["history"]
    assert history[-1][2] < 0.95 * history[0][2]
