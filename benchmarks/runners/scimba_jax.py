"""scimba's JAX back end on laplace(u) = f, with the Dirichlet conditions in the loss. It is charged for compiling."""

import jax
import jax.numpy as jnp
import numpy as np
from scimba_jax.domains.meshless_domains.domains_nd import HypercubeND
from scimba_jax.nonlinear_approximation.approximation_spaces.approximation_spaces import ApproximationSpace
from scimba_jax.nonlinear_approximation.integration.monte_carlo import DomainSampler, TensorizedSampler
from scimba_jax.nonlinear_approximation.networks.mlp import MLP
from scimba_jax.nonlinear_approximation.numerical_solvers.projectors import Projector
from scimba_jax.physical_models.elliptic_pde.laplacians import LaplacianDirichletND
from scimba_jax.utils.scimba_pytree import strip_weak_types


def run(trial, layers, activation, points, boundary_points, bc_weight, **optimizer_options):
    problem = trial.problem
    trial.start()
    domain = HypercubeND([(float(low), float(high)) for low, high in problem.box.values()], is_main_domain=True)
    model = LaplacianDirichletND(
        domain,
        f_rhs=lambda x: -problem.source(*x, xp=jnp)[None],
        f_bc_rhs=lambda x, normal: problem.truth(*x, xp=jnp)[None],
    )
    network_key, key = jax.random.split(jax.random.PRNGKey(trial.seed))
    network = MLP(domain.dim, 1, layers, activation, key=network_key)
    space = ApproximationSpace({"x": domain.dim}, [(network, "scalar", None)], model_type="x")
    sampler = TensorizedSampler([DomainSampler(domain)], model_type="x")
    projector = Projector(
        model, space, sampler, weights={"interior": [1.0], "boundary": [bc_weight]}, **optimizer_options
    )
    step = projector.build_one_step_optim(points, boundary_points)
    # Weak types would change after the first step, and cost a second compilation.
    space, optimizer = strip_weak_types((space, projector.optimizer))

    def predict(*coordinates):
        return np.asarray(projector.evaluator.evaluate_variables(space, np.column_stack(coordinates)))

    while not trial.finished:
        _, space, key, optimizer = jax.block_until_ready(step(space, key, optimizer))
        trial.record(predict)
