"""The least-squares projection of a state onto networks: the initial state, or that of the networks they replace.

Targets are the fields' wanted values at the quadrature points, and `allowed` is the absolute RMS error allowed in each.
A field is known + factor * network: `space.reading(...).terms[0]` has that factor and the network's outputs. `shares`
are quadrature weights that sum to one.
"""

from collections.abc import Iterator, Mapping

from torch import Tensor

from pdsl.compiler.evolution.normal_equations import NormalEquations
from pdsl.compiler.evolution.operators import GalerkinOperator
from pdsl.compiler.evolution.sampled import StateBatch
from pdsl.fields.tensor_product import TensorProductNetwork
from pdsl.language.symbols import JetVariable
from pdsl.numerics.levenberg import Levenberg
from pdsl.numerics.newton import simplified_newton
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.evolution.shifted_solver import ROUNDING_DAMPING, ShiftedSolver

_ACCURACY = 1e-9  # of the weights, relative: far below any tol that a run can meet
_NEWTON_STEPS = 30  # from zero weights, a fourth power in a condition takes about half as many
# A dense network is trained in rounds, until its error is small or a round gains too little.
_ROUNDS = 12
_STEPS_IN_A_ROUND = 25
_PROGRESS = 0.9  # the share of the error that a useful round leaves at most
_SHARE = 0.1  # of a field's allowed error, which leaves the rest to the steps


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
    times = space.tensor([time])
    if all(isinstance(network, TensorProductNetwork) for network in space.networks.values()):
        return _projected(system, StateBatch(times, space.first_weights[None]), targets)
    weights = (space.first_weights if before is None else before).clone()
    for name, target in targets.items():
        problem = _StateFit(system, name, times, target)
        optimiser = Levenberg()
        own = weights[space.columns[name]]
        last = float("inf")
        for _ in range(_ROUNDS):
            task.tick(f"fitting {name} at t = {time:g}")
            for _ in range(_STEPS_IN_A_ROUND):
                own, loss = optimiser.step(problem, own)
            error = loss**0.5
            if error < _SHARE * allowed[name] or error > _PROGRESS * last:
                break
            last = error
        weights[space.columns[name]] = own
    return weights


def _projected(system: NormalEquations, start: StateBatch, targets: Mapping[str, Tensor]) -> Tensor:
    """The projection onto tensor-product networks. They are linear, so only a nonlinear condition needs iteration."""
    rows = system.equation_rows(start, by_mass=False)
    blocks = [(item, list(system.fields[name].parts(start))) for name, item in rows.items()]
    gram = GalerkinOperator(blocks, system.space)

    def correction(weights: Tensor) -> Tensor:
        """The Gauss-Newton correction to subtract from the weights, for the misfit plus the conditions' penalty."""
        moment = StateBatch(start.times, weights)
        conditions = system.condition_rows(moment, gram.size)
        gradient = system.projected(conditions.rows, moment)
        for name, target in targets.items():
            gradient += rows[name].project(system.fields[name].values(moment) - target, system.count)
        return ShiftedSolver(gram, conditions, [1.0], ROUNDING_DAMPING * gram.size, _ACCURACY).solve(gradient)

    def size(change: Tensor, weights: Tensor) -> float:
        return float(change.norm() / (_ACCURACY * weights.norm()))

    steps = _NEWTON_STEPS if system.nonlinear_conditions else 1
    weights = simplified_newton(correction, start.weights, size, aim=1.0, iterations=steps, patient=True).values
    if not weights.isfinite().all():
        raise Stalled(f"No network could be fitted to the state at t = {float(start.times):g}. Use method 'fd'.")
    return weights[0]


class _StateFit:
    """The least-squares problem of making one field's dense network match target values at the quadrature points."""

    def __init__(self, system: NormalEquations, name: str, times: Tensor, target: Tensor) -> None:
        """Prepares the residual gains * outputs - goal, whose norm is the RMS gap between the field and `target`.
        `times` holds the one time at which the field's known part is taken.
        """
        field = system.space.reading(JetVariable(name))
        roots = system.shares[name].sqrt()
        factor, _, self._outputs = field.terms[0]
        self._shape = roots.shape[1:]
        self._gains = (roots * factor).ravel()
        self._goal = (roots * (target - field.known(times))).ravel()

    def residual(self, weights: Tensor) -> Tensor:
        return self._gains * self._outputs.values(weights[None]).ravel() - self._goal

    def chunks(self, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the residual and its whole Jacobian, as one chunk."""
        yield self.residual(weights), self._gains[:, None] * self._outputs.jacobian(weights, self._shape)[0]
