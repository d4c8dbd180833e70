"""scimba's torch back end on laplace(u) = f, with the Dirichlet conditions in the loss."""

import contextlib

import numpy as np
import torch
import torch._dynamo  # torch imports this on an optimiser's first use, and imports are charged to no one.
from scimba_torch.approximation_space.nn_space import NNxSpace
from scimba_torch.domain.meshless_domain.domain_2d import Square2D
from scimba_torch.domain.meshless_domain.domain_nd import HypercubeND
from scimba_torch.integration.monte_carlo import DomainSampler, TensorizedSampler
from scimba_torch.integration.monte_carlo_parameters import UniformParametricSampler
from scimba_torch.neural_nets.coordinates_based_nets.mlp import GenericMLP
from scimba_torch.numerical_solvers.elliptic_pde.pinns import NaturalGradientPinnsElliptic
from scimba_torch.physical_models.elliptic_pde.laplacians import Laplacian2DDirichletStrongForm


class Poisson(Laplacian2DDirichletStrongForm):
    """laplace(u) = f in any dimension, without the parameter that scimba's own class feeds to the network."""

    def operator(self, w, x, mu):
        gradient = self.grad(w.get_components(), x)
        return sum(tuple(self.grad(component, x))[axis] for axis, component in enumerate(gradient))

    def functional_operator(self, func, x, mu, theta):
        return torch.func.jacrev(torch.func.jacrev(func))(x, mu, theta).diagonal(dim1=-2, dim2=-1).sum(-1)


class _Finished(Exception):
    """Ends scimba's training loop, which takes no callback."""


def run(trial, layers, activation, points, boundary_points, **optimizer_options):
    problem = trial.problem
    torch.manual_seed(trial.seed)
    torch.set_default_device(None)  # scimba sets one on import, which slows every call into torch.
    trial.start()
    bounds = [(float(low), float(high)) for low, high in problem.box.values()]
    domain = (Square2D if len(bounds) == 2 else HypercubeND)(bounds, is_main_domain=True)
    sampler = TensorizedSampler([DomainSampler(domain), UniformParametricSampler([])])
    space = NNxSpace(1, 0, GenericMLP, domain, sampler, layer_sizes=layers, activation_type=activation)
    equation = Poisson(
        space,
        f=lambda x, mu: problem.source(*x.get_components(), xp=torch),
        g=lambda x, mu: problem.truth(*x.get_components(), xp=torch),
    )
    solver = NaturalGradientPinnsElliptic(equation, bc_type="weak", **optimizer_options)
    sample = solver.sample_all_vars

    @torch.no_grad()
    def predict(*coordinates):
        return space.forward(torch.from_numpy(np.column_stack(coordinates))).numpy()

    def record_then_sample(**options):
        trial.record(predict)
        if trial.finished:
            raise _Finished
        return sample(**options)

    solver.sample_all_vars = record_then_sample  # Each epoch begins by drawing its points.
    with contextlib.suppress(_Finished):
        solver.solve(epochs=10**6, n_collocation=points, n_bc_collocation=boundary_points, silent=True)
