"""Linear stability of a steady state: whether a small disturbance of it grows, and where that leads.

The equations say what that means if every field diffuses: the state is then at rest under diffusion and reaction. The
linearised problem is solved for many smooth sources, and Rayleigh-Ritz on those solutions gives the slowest modes. That
is one step of inverse subspace iteration: Saad, Numerical Methods for Large Eigenvalue Problems (SIAM, 2011).

A model is a fixed base plus terms, each a sum of Gaussian units, and a mode is a vector of their weights. A batch is
the collocation points, with a row of the residual for each. The inertia is the term c ∂u/∂t that each steady equation
is imagined to have, with the capacity c chosen so that diffusion crosses the domain in about unit time. Its Jacobian by
the weights is the mass matrix. A sample holds the derivatives of a field that a residual reads, with its partial
derivatives by them.
"""

from dataclasses import dataclass, replace

import numpy as np
import sympy
import torch
from torch import Tensor

from pdsl.compiler.domain import domain_of
from pdsl.compiler.residuals.batch import CollocationBatch, CollocationRows, LinearisedResidual
from pdsl.compiler.residuals.pointwise import JetSample, Pointwise
from pdsl.compiler.scales import typical_value
from pdsl.fields.gaussians import Gaussians
from pdsl.fields.network import Term
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable, partial
from pdsl.numerics.subsets import RidgeQR
from pdsl.solvers.neural.collocation import TINY, AdaptiveCollocation
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import UnitPlacement, is_plain, units_of
from pdsl.solvers.neural.stalls import FinalStall

MARKED = "This steady state is unstable: a small disturbance of it would grow."

_SOURCES = 40  # smooth units for each field and coordinate
_RIDGE = 1e-9  # far below the accuracy that a mode needs, and far above rounding
_RANK = 1e-6  # of the largest singular value of the sources
_RESOLVED = 0.3  # the most by which a mode may miss its equation, as a share of its own rate
_NEUTRAL = 1e-2  # per time of diffusion across the domain: a slower rate is lost in the error of a rough state
_FAVOURED = 1e-4  # of its amplitude: a smaller lean toward one side may be the error of the state
_AMPLITUDES = 2.0 ** np.arange(-14, 30)  # of a disturbance, in units of its fields' sizes
_SAMPLES = 256  # among which two states are told apart for the user


@dataclass(frozen=True)
class GrowingMode:
    """`escapes` are the state plus the growing mode, at each amplitude where that stops growing.

    There are two only if nothing favours either.
    """

    escapes: tuple[Model, ...]

    def refusal(self, formulation: Formulation) -> FinalStall:
        """The error for an unstable state that leads to no one stable state, with the guesses that would choose one."""
        if len(self.escapes) < 2:
            return FinalStall(
                "The steady state that it found is unstable, and it reached no stable one from there. There may be "
                "several: give a 'guess' near the one that you want."
            )
        name = next(iter(formulation.statement.fields))
        points = domain_of(formulation.statement).sample(_SAMPLES, np.random.default_rng(0))
        fields = [formulation.fields(escape.fields)[name] for escape in self.escapes]
        values = [field.at([points[coordinate] for coordinate in field.coordinates]) for field in fields]
        first, second = (part[np.abs(values[0] - values[1]).argmax()] for part in values)
        return FinalStall(
            "The problem has several steady states, on either side of an unstable one, and nothing in it favours one. "
            f"Give a 'guess' in which {name} reaches about {first:.3g}, or about {second:.3g}."
        )


def may_be_unstable(formulation: Formulation) -> bool:
    """Whether the problem is steady and nonlinear, in the fields that the user stated."""
    statement = formulation.statement
    return not (formulation.along or TIME in statement.domain or formulation.linear or formulation.helpers)


def instability(formulation: Formulation, points: AdaptiveCollocation, model: Model) -> GrowingMode | None:
    """The fastest growing disturbance of a model's state. None if none grows, or if the equations do not say."""
    statement = formulation.statement
    sources = []
    for name, cell, subdomain in formulation.supports:
        units = UnitPlacement(statement, name, cell, subdomain, points.residuals.device).smooth(_SOURCES, points.random)
        sources.append((name, Term(units, None, cell, subdomain)))
    # A disturbance is made of those, and of the state's own units, which hold whatever is sharp in a mode.
    own = [(name, term) for name, term in model.terms if isinstance(term.network, Gaussians)]
    change = Model(model.fields, (*sources, *own))
    change = change.with_weights(0 * change.weights)
    batch, linear = points.probe(change, least=points.survey)
    if not (inertia := _inertia(formulation, batch, linear)):
        return None
    mass = inertia.linearise(change.fields).columns(change.terms)
    mode = _growing_mode(linear.columns(change.terms), mass, sum(change.widths[: len(sources)]))
    if mode is None:
        return None
    if len(own) < len(model.terms):  # a dense network cannot take the mode in
        return GrowingMode(())
    shape = _values(formulation, change.with_weights(mode), batch)
    size = shape.abs().max() * (1 if shape.sum() >= 0 else -1)
    mode, shape = mode / size, shape / size
    amplitudes = [_saturation(batch, change, sign * mode, mass, linear.residual) * sign for sign in (1, -1)]
    amplitudes = [amplitude for amplitude in amplitudes if amplitude]
    # From rest, the fields drift to the side of this state that they start on.
    rest = -float(_values(formulation, model, batch) @ shape / (shape @ shape))
    favoured = [amplitude for amplitude in amplitudes if rest / amplitude > _FAVOURED]
    return GrowingMode(tuple(_added(model, change.with_weights(a * mode)) for a in favoured or amplitudes))


def _inertia(formulation: Formulation, batch: CollocationBatch, linear: LinearisedResidual) -> CollocationBatch | None:
    """The rows of the mass matrix, which match the batch's: each equation's own field times the rate of its diffusion.

    None unless every field diffuses in an equation of its own.
    """
    statement = formulation.statement
    parts = []
    owners = []
    for part, (_, samples) in zip(batch.parts, linear.parts):
        expression = sympy.S.Zero
        weights = 0 * part.weights
        if any(part.relation is equation for equation in statement.equations):
            if not (found := _diffusion(formulation, part, samples)):
                return None
            name, weights = found
            expression = formulation.trials[name].expression if formulation.trials else JetVariable(name).symbol
            # The rate was read off the network's derivatives, which a trial function may multiply by a negative factor.
            factor = typical_value(statement, partial(expression, JetVariable(name).symbol))
            weights = weights * (-1 if factor < 0 else 1)
            owners.append(name)
        parts.append(replace(part, expression=Pointwise(statement, expression, statement.coordinates), weights=weights))
    return CollocationBatch(parts, batch.nodes) if sorted(owners) == sorted(statement.fields) else None


def _diffusion(formulation: Formulation, part: CollocationRows, samples: list[JetSample]) -> tuple[str, Tensor] | None:
    """The field that diffuses most in an equation, with a capacity for each of its weighted rows. None if none does.

    `part` is the equation's rows. A field diffuses if its highest derivatives are of even order, appear along every
    axis of space, and have coefficients of one sign. A `pinned` sample is read at a fixed place.
    """
    statement = formulation.statement
    found = []
    for sample in (item for item in samples if not item.pinned and len(item.points) == len(part.points)):
        own = statement.fields[sample.field]
        top = max(map(sum, sample.orders))
        pure = [tuple(top * (name == other) for other in own) for name in own if name in statement.space]
        if top and top % 2 == 0 and pure and set(pure) <= set(sample.orders):
            rates = torch.stack([sample.partials[sample.orders.index(order)] / part.weights for order in pure])
            lengths = [[statement.length(name)] for name in own if name in statement.space]
            rates = (-1) ** (top // 2) * rates / rates.new_tensor(lengths) ** top
            if (rates >= 0).all() or (rates <= 0).all():
                found.append((sample.field, float(rates.mean(1).sum())))
    if not found:
        return None
    name, rate = max(found, key=lambda pair: abs(pair[1]) * formulation.scales[pair[0]].size)
    return name, rate * part.weights


def _growing_mode(jacobian: Tensor, mass: Tensor, count: int) -> Tensor | None:
    """The weights of the mode that grows fastest, or None. The first `count` columns of `mass` are the sources."""
    left, strengths, _ = torch.linalg.svd(mass[:, :count], full_matrices=False)
    sources = left[:, strengths > _RANK * strengths[0]]
    responses = RidgeQR(jacobian, sources[:, 0], _RIDGE, _RIDGE * mass.norm(dim=0) + TINY).solutions(sources)
    # A mode's lifetime is one over its rate of decay, so a negative one belongs to a mode that grows.
    lifetimes, mixtures = np.linalg.eig((sources.T @ (mass @ responses)).cpu().numpy())
    growing = (lifetimes.imag == 0) & (lifetimes.real < 0) & (np.abs(lifetimes) < 1 / _NEUTRAL)
    for index in sorted(np.flatnonzero(growing), key=lambda index: -lifetimes[index].real):
        mode = responses @ responses.new_tensor(mixtures[:, index].real)
        if (jacobian @ mode * lifetimes[index].real - mass @ mode).norm() < _RESOLVED * (mass @ mode).norm():
            return mode
    return None


def _saturation(batch: CollocationBatch, change: Model, mode: Tensor, mass: Tensor, residual: Tensor) -> float:
    """The least amplitude at which the equations push the mode back, or 0 if they never do.

    `change` is the steady state with terms of zero weight for the disturbance, and `residual` is that state's.
    """
    direction = mass @ mode
    for amplitude in _AMPLITUDES.tolist():
        push = float(direction @ (batch.linearise(change.with_weights(amplitude * mode).fields).residual - residual))
        if not push < 0:
            return amplitude if push > 0 else 0.0
    return 0.0


def _values(formulation: Formulation, model: Model, batch: CollocationBatch) -> Tensor:
    """What a model's terms add to its base at the batch's points: field after field, each in units of its size."""
    statement = formulation.statement
    parts = []
    for name, own in statement.fields.items():
        points = batch.points[:, [*map(statement.coordinates.index, own)]]
        values = [term.jet(points, [(0,) * len(own)])[0] for owner, term in model.terms if owner == name]
        parts.append(torch.stack(values).sum(0) / formulation.scales[name].size)
    return torch.cat(parts)


def _added(model: Model, change: Model) -> Model:
    """The sum of a model and a disturbance, whose terms are smooth units for each plain term, and then the model's."""
    count = len(change.terms) - len(model.terms)
    smooth = (units_of(term) for _, term in change.terms[:count])
    moved = model.with_weights(model.weights + change.weights[sum(change.widths[:count]) :])
    return model.with_terms(
        (name, replace(term, network=units_of(term).joined(next(smooth))) if is_plain(term) else term)
        for name, term in moved.terms
    )
