"""scimba's neural Galerkin method on the unit square, with the conditions built into its network."""

import numpy as np
import torch
import torch._dynamo  # torch imports this on an optimiser's first use, and imports are charged to no one.
from scimba_torch.approximation_space.nn_space import NNxSpace
from scimba_torch.domain.meshless_domain.domain_2d import Square2D
from scimba_torch.integration.monte_carlo import DomainSampler, TensorizedSampler
from scimba_torch.integration.monte_carlo_parameters import UniformParametricSampler
from scimba_torch.neural_nets.coordinates_based_nets.mlp import GenericMLP
from scimba_torch.numerical_solvers.temporal_pde.neural_galerkin import NeuralGalerkin
from scimba_torch.numerical_solvers.temporal_pde.time_discrete import TimeDiscreteNaturalGradientProjector
from scimba_torch.physical_models.temporal_pde.heat_equation import HeatEquation2DStrongForm

from benchmarks import truths


class Walled(GenericMLP):
    def forward(self, inputs, *args, **kwargs):
        return 16 * (inputs * (1 - inputs)).prod(-1, keepdim=True) * super().forward(2 * inputs - 1, *args, **kwargs)


class Periodic(GenericMLP):
    def __init__(self, in_size, out_size, **options):
        super().__init__(2 * in_size, out_size, **options)

    def forward(self, inputs, *args, **kwargs):
        angles = 2 * torch.pi * inputs
        return super().forward(torch.cat([angles.cos(), angles.sin()], -1), *args, **kwargs)


class Heat(HeatEquation2DStrongForm):
    network, diffusivity = Walled, 1.0

    @staticmethod
    def start(x, y):
        return truths.heat_2d(x, y, 0)

    def space_operator(self, w, t, x, mu):
        u = w.get_components()
        laplacian = sum(tuple(self.grad(slope, x))[axis] for axis, slope in enumerate(self.grad(u, x)))
        return -self.diffusivity * laplacian


class AllenCahn(Heat):
    network, diffusivity = Periodic, truths.ALLEN_CAHN_DIFFUSIVITY
    start = staticmethod(truths.allen_cahn_2d_start)

    def rhs(self, w, t, x, mu):
        return w.w - w.w**3


def run(trial, layers, activation, points, epochs, fit_damping, damping, scheme, steps_per_frame):
    """A frame's steps are even in number, since the answer is read at its middle."""
    problem, kind = trial.problem, {"heat_2d": Heat, "allen_cahn_2d": AllenCahn}[trial.name]
    torch.manual_seed(trial.seed)
    torch.set_default_device(None)  # scimba sets one on import, which slows every call into torch.
    trial.start()
    domain = Square2D([(0.0, 1.0), (0.0, 1.0)], is_main_domain=True)
    sampler = TensorizedSampler([DomainSampler(domain), UniformParametricSampler([])])
    space = NNxSpace(1, 0, kind.network, domain, sampler, layer_sizes=layers, activation_type=activation)
    equation = kind(space, lambda x, mu: torch.from_numpy(kind.start(*x.x.detach().numpy().T))[:, None])
    projector = TimeDiscreteNaturalGradientProjector(equation, matrix_regularization=fit_damping)
    method = NeuralGalerkin(equation, projector, scheme, n_collocation=points, matrix_regularization=damping)
    method.initialization(epochs=epochs, n_collocation=points, silent=True)
    step, frames = problem.box["t"][1] / (problem.frames * steps_per_frame), []
    for count in range(problem.frames * steps_per_frame - steps_per_frame // 2):
        method.update(count * step, step)
        if (count + 1) % steps_per_frame == steps_per_frame // 2:
            frames.append(space.get_dof(flag_scope="all", flag_format="tensor").detach().clone())

    @torch.no_grad()
    def predict(x, y, t):
        values = np.empty(len(t))
        for time, weights in zip(problem.frame_times, frames):
            space.set_dof(weights, flag_scope="all")
            rows = np.isclose(t, time)
            values[rows] = space.forward(torch.from_numpy(np.column_stack([x[rows], y[rows]]))).numpy()[:, 0]
        return values

    trial.record(predict)
