"""Whether a small disturbance of a steady state grows, and where it leads.

The equations say what that means if every field diffuses: the state is then at rest under diffusion and reaction. The
linearised problem is solved for many smooth sources, and Rayleigh-Ritz on those solutions gives the slowest modes.
"""

from dataclasses import dataclass, replace

import numpy as np
import sympy
import torch
from torch import Tensor

from pdsl.compiler.domain import domain_of
from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.lowering import CollocationBatch, CollocationRows, LinearisedResidual
from pdsl.compiler.residuals.pointwise import JetSample, Pointwise
from pdsl.compiler.scales import typical_values
from pdsl.fields.gaussians import Gaussians
from pdsl.fields.network import Term
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable, partial
from pdsl.solvers.base import Stalled
from pdsl.solvers.neural.collocation import AdaptiveCollocation
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import UnitPlacement, is_plain, units_of

MARKED = "This steady state is unstable: a small disturbance of it would grow."

_SOURCES = 40  # smooth units for each field and coordinate
_RIDGE = 1e-9
_RANK = 1e-6  # of the largest singular value of the sources
_RESOLVED = 0.3  # the most by which a mode may miss its equation, as a share of its own rate
_NEUTRAL = 1e-2  # per time of diffusion across the domain: a slower rate is lost in the error of a rough state
_FAVOURED = 1e-4  # of its amplitude: a smaller lean toward one side may be the error of the state
_AMPLITUDES = 2.0 ** np.arange(-14, 30)  # of a disturbance, in units of its fields' sizes


class UnstableState(Stalled):
    """No other start would be of use."""


@dataclass(frozen=True)
class GrowingMode:
    """`escapes` are the state plus the growing mode, at each amplitude where that stops growing.

    There are two only if nothing favours either.
    """

    escapes: tuple[Model, ...]

    def refusal(self, formulation: Formulation) -> UnstableState:
        if len(self.escapes) < 2:
            return UnstableState(
                "The steady state that it found is unstable, and it reached no stable one from there. There may be "
                "several: give a 'guess' near the one that you want."
            )
        statement, name = formulation.statement, next(iter(formulation.statement.fields))
        points = domain_of(statement).sample(256, np.random.default_rng(0))
        fields = [formulation.fields(escape.fields)[name] for escape in self.escapes]
        values = [field.at([points[coordinate] for coordinate in field.coordinates]) for field in fields]
        first, second = (part[np.abs(values[0] - values[1]).argmax()] for part in values)
        return UnstableState(
            "The problem has several steady states, on either side of an unstable one, and nothing in it favours one. "
            f"Give a 'guess' in which {name} reaches about {first:.3g}, or about {second:.3g}."
        )


def may_be_unstable(formulation: Formulation) -> bool:
    statement = formulation.statement
    return not (formulation.along or TIME in statement.domain or formulation.linear or formulation.helpers)


def instability(formulation: Formulation, points: AdaptiveCollocation, model: Model) -> GrowingMode | None:
    """None if no mode grows, or if the equations do not say what that means."""
    statement, device = formulation.statement, points.residuals.device
    sources = [
        (name, Term(UnitPlacement(statement, name, cell, device).smooth(_SOURCES, points.random), None, cell))
        for name, own in statement.fields.items()
        for cell in pieces.cells(formulation.joints, own)
    ]
    # The state's own units hold whatever is sharp in a mode.
    change = Model(model.fields, (*sources, *(pair for pair in model.terms if isinstance(pair[1].network, Gaussians))))
    change = change.with_weights(0 * change.weights)
    batch, linear = points.probe(change, least=points.survey)
    if not (inertia := _inertia(formulation, batch, linear)):
        return None
    mass = inertia.linearise(change.fields).columns(change.terms)
    mode = _growing_mode(linear.columns(change.terms), mass, sum(len(term.network.weights) for _, term in sources))
    if mode is None:
        return None
    if len(change.terms) - len(sources) < len(model.terms):  # a dense network cannot take the mode in
        return GrowingMode(())
    moves = torch.cat([_values(formulation, change.with_weights(mode), name, batch) for name in statement.fields])
    mode = mode / moves.abs().max() * (1 if moves.sum() >= 0 else -1)
    amplitudes = [_saturation(batch, change, sign * mode, mass, linear.residual) * sign for sign in (1, -1)]
    # From rest, the fields drift to the side of this state that they start on.
    state = torch.cat([_values(formulation, model, name, batch) for name in statement.fields])
    shape = torch.cat([_values(formulation, change.with_weights(mode), name, batch) for name in statement.fields])
    rest, amplitudes = -float(state @ shape / (shape @ shape)), [size for size in amplitudes if size]
    favoured = [size for size in amplitudes if rest / size > _FAVOURED]
    return GrowingMode(tuple(_added(model, change.with_weights(size * mode)) for size in favoured or amplitudes))


def _inertia(formulation: Formulation, batch: CollocationBatch, linear: LinearisedResidual) -> CollocationBatch | None:
    """CollocationRows that match the batch's: in each equation, its own field times the rate at which that diffuses."""
    statement, parts, owners = formulation.statement, [], []
    for part, (_, readings) in zip(batch.parts, linear.parts):
        expression, weights = sympy.S.Zero, 0 * part.weights
        if any(part.relation is equation for equation in statement.equations):
            if not (found := _diffusion(formulation, part, readings)):
                return None
            name, weights = found
            expression = formulation.trials[name].expression if formulation.trials else JetVariable(name).symbol
            # The rate was read off the network's derivatives, which a trial function may multiply by a negative factor.
            factor = typical_values(statement, partial(expression, JetVariable(name).symbol))
            weights = weights * (-1 if np.nanmedian(factor) < 0 else 1)
            owners.append(name)
        parts.append(replace(part, expression=Pointwise(statement, expression, statement.coordinates), weights=weights))
    return CollocationBatch(parts, batch.nodes) if sorted(owners) == sorted(statement.fields) else None


def _diffusion(formulation: Formulation, part: CollocationRows, readings: list[JetSample]) -> tuple[str, Tensor] | None:
    """The field that diffuses most in an equation, with a capacity for each of its weighted rows."""
    statement, found = formulation.statement, []
    for reading in (item for item in readings if not item.pinned and len(item.points) == len(part.points)):
        own, top = statement.fields[reading.field], max(map(sum, reading.orders))
        pure = [tuple(top * (name == other) for other in own) for name in own if name in statement.space]
        if top and top % 2 == 0 and pure and set(pure) <= set(reading.orders):
            rates = torch.stack([reading.partials[reading.orders.index(order)] / part.weights for order in pure])
            lengths = [[statement.length(name)] for name in own if name in statement.space]
            rates = (-1) ** (top // 2) * rates / rates.new_tensor(lengths) ** top
            if (rates >= 0).all() or (rates <= 0).all():
                found.append((reading.field, float(rates.mean(1).sum())))
    if not found:
        return None
    name, rate = max(found, key=lambda pair: abs(pair[1]) * formulation.scales[pair[0]].size)
    return name, rate * part.weights


def _growing_mode(jacobian: Tensor, mass: Tensor, count: int) -> Tensor | None:
    """The weights of the mode that grows fastest. The first `count` columns of `mass` are the sources."""
    left, strengths, _ = torch.linalg.svd(mass[:, :count], full_matrices=False)
    sources = left[:, strengths > _RANK * strengths[0]]
    norms = jacobian.norm(dim=0).maximum(_RIDGE * mass.norm(dim=0)) + 1e-300
    turn, triangle = torch.linalg.qr(torch.cat([jacobian / norms, _RIDGE * torch.diag(torch.ones_like(norms))]))
    responses = torch.linalg.solve_triangular(triangle, turn[: len(mass)].T @ sources, upper=True) / norms[:, None]
    lifetimes, mixtures = np.linalg.eig((sources.T @ (mass @ responses)).cpu().numpy())
    growing = (lifetimes.imag == 0) & (lifetimes.real < 0) & (np.abs(lifetimes) < 1 / _NEUTRAL)
    for index in sorted(np.flatnonzero(growing), key=lambda index: -lifetimes[index].real):
        mode = responses @ responses.new_tensor(mixtures[:, index].real)
        if (jacobian @ mode * lifetimes[index].real - mass @ mode).norm() < _RESOLVED * (mass @ mode).norm():
            return mode
    return None


def _saturation(batch: CollocationBatch, change: Model, mode: Tensor, mass: Tensor, residual: Tensor) -> float:
    """The least amplitude at which the equations push the mode back, or 0 if they never do."""
    direction = mass @ mode
    for amplitude in _AMPLITUDES.tolist():
        push = float(direction @ (batch.linearise(change.with_weights(amplitude * mode).fields).residual - residual))
        if not push < 0:
            return amplitude if push > 0 else 0.0
    return 0.0


def _values(formulation: Formulation, change: Model, name: str, batch: CollocationBatch) -> Tensor:
    """What the terms add to a field at the batch's points, in units of its size."""
    own = formulation.statement.fields[name]
    points = batch.points[:, [*map(formulation.statement.coordinates.index, own)]]
    values = [term.jet(points, [(0,) * len(own)])[0] for owner, term in change.terms if owner == name]
    return torch.stack(values).sum(0) / formulation.scales[name].size


def _added(model: Model, change: Model) -> Model:
    """The sum. `change` has smooth units for each cell, and then the model's own."""
    count = len(change.terms) - len(model.terms)
    smooth = {(name, term.cell): units_of(term) for name, term in change.terms[:count]}
    moved = model.with_weights(model.weights + change.weights[sum(change.widths[:count]) :])
    return model.with_terms(
        (name, replace(term, network=units_of(term).joined(smooth[name, term.cell])) if is_plain(term) else term)
        for name, term in moved.terms
    )
