"""Fits networks to a state: the initial one, or that of the networks which they replace."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from pdsl.compiler.evolution.normal_equations import NormalEquations
from pdsl.compiler.evolution.operators import GalerkinOperator
from pdsl.compiler.evolution.sampled import StateBatch
from pdsl.fields.tensor_product import TensorProductNetwork
from pdsl.language.symbols import JetVariable
from pdsl.numerics.levenberg import Levenberg
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.evolution.shifted_solver import ShiftedSolver

_NEWTON_STEPS = 30
_ROUNDS = 12
_STEPS_IN_A_ROUND = 25


def fitted(
    system: NormalEquations,
    time: float,
    targets: Mapping[str, Tensor],
    allowed: Mapping[str, float],
    task: Task,
    before: Tensor | None,
) -> Tensor:
    """The weights at which the fields are nearest to their targets, and meet the conditions.

    A dense network starts from the weights that it had `before`.
    """
    space = system.space
    weights, times = space.first_weights.clone(), space.tensor([time])
    if all(isinstance(network, TensorProductNetwork) for network in space.networks.values()):
        return _projected(system, StateBatch(times, weights[None]), targets)
    weights = weights if before is None else before.clone()
    for name, target in targets.items():
        problem, optimiser = _StateFit(system, name, times, target), Levenberg()
        own, last = weights[space.columns[name]], float("inf")
        for _ in range(_ROUNDS):
            task.tick(f"fitting {name} at t = {time:g}")
            for _ in range(_STEPS_IN_A_ROUND):
                own, loss = optimiser.step(problem, own)
            error = float(loss) ** 0.5
            if error < allowed[name] / 10 or error > 0.9 * last:
                break
            last = error
        weights[space.columns[name]] = own
    return weights


def _projected(system: NormalEquations, moment: StateBatch, targets: Mapping[str, Tensor]) -> Tensor:
    """A lattice is linear in its weights, so only a nonlinear condition needs more than one step."""
    rows = system.equation_rows(moment, by_mass=False)
    gram = GalerkinOperator(
        [(item, list(system.fields[name].parts(moment))) for name, item in rows.items()], system.space
    )
    for _ in range(_NEWTON_STEPS if system.nonlinear_conditions else 1):
        conditions = system.condition_rows(moment, gram.size)
        solve = ShiftedSolver(gram, conditions, [1.0], 1e-14 * gram.size, accuracy=1e-9).solve
        gradient = system.projected(conditions.rows, moment)
        for name, target in targets.items():
            gradient += rows[name].project(system.fields[name].values(moment) - target, system.count)
        change = solve(gradient)
        moment = StateBatch(moment.times, moment.weights - change)
        if change.norm() < 1e-9 * moment.weights.norm():
            break
    if not moment.weights.isfinite().all():
        raise Stalled(f"No network could be fitted to the state at t = {float(moment.times):g}. Use method 'fd'.")
    return moment.weights[0]


class _StateFit:
    def __init__(self, system: NormalEquations, name: str, times: Tensor, target: Tensor) -> None:
        reading, roots = system.space.reading(JetVariable(name)), system.shares[name].sqrt()
        factor, _, self._outputs = reading.terms[0]
        self._shape, self._gains = roots.shape[1:], (roots * factor).ravel()
        self._goal = (roots * (target - reading.known(times))).ravel()

    def residual(self, weights: Tensor) -> Tensor:
        return self._gains * self._outputs.values(weights[None]).ravel() - self._goal

    def chunks(self, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        yield self.residual(weights), self._gains[:, None] * self._outputs.jacobian(weights, self._shape)[0]
