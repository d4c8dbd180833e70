"""Plane-wave enrichment, for an oscillation that training cannot find since no slow change lowers its residual.

The wave becomes the factor of a small network, as in the partition of unity method of Melenk and Babuška, Comput.
Methods Appl. Mech. Eng. 139 (1996). It is found in the periodogram of the residual at scattered points: Scargle,
Studies in astronomical time series analysis II, Astrophys. J. 263 (1982).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import sympy

from pdsl.fields.formula import Formula
from pdsl.language.symbols import symbol
from pdsl.numerics.arrays import on_host, slices
from pdsl.solvers.neural.collocation import AdaptiveCollocation, FirstUnits
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import is_plain

_WAVENUMBERS = np.arange(20.0, 400.0)  # per side of the domain: training finds fewer waves, and points miss more
_PERIODIC_WAVENUMBERS = 2 * np.pi * np.arange(3, 64)
# A fit is idle if its residual is above `_FAR`, and has kept the share `_IDLE` of it over so many rounds.
_FAR = 0.1
_IDLE = 0.8
_IDLE_ROUNDS = 2
_DOMINANT = 0.3  # of a relation's squared residual, in one wave
_POINTS = 400  # for each relation: among so many, noise alone gives no wave a tenth of that share


def with_waves(points: AdaptiveCollocation, model: Model, history: Sequence[float], start: FirstUnits) -> Model:
    """The model with terms for each coordinate along which its worst residual is mostly one wave, if its fit is idle.

    `history` is the best residual after each round, and `start` makes the network of a new term.
    """
    if len(history) <= _IDLE_ROUNDS or history[-1] < max(_FAR, _IDLE * history[-1 - _IDLE_ROUNDS]):
        return model
    statement = points.statement
    batch = points.residuals.sample([_POINTS] * len(statement.relations), points.random, spacing="random")
    linear = batch.linearise(model.fields)
    rows = slices(map(len, batch.parts))[linear.worst]
    shares = batch.shares[rows]
    weighted = on_host(linear.residual[rows]) * np.sqrt(shares)
    found = {}
    for name, places in zip(statement.coordinates, batch.places[rows].T):
        if name in batch.parts[linear.worst].relation.free:
            wavenumbers = (_PERIODIC_WAVENUMBERS if name in statement.periodic else _WAVENUMBERS) / statement.length(
                name
            )
            waves = np.exp(1j * np.outer(wavenumbers, places))
            power = 2 * np.abs(waves @ weighted) ** 2
            if power.max() > _DOMINANT * linear.squares[rows].sum():
                found[name] = float(wavenumbers[power.argmax()])
    terms = list(model.terms)
    for field, term in model.terms:
        own = statement.fields[field]
        for name in (name for name in found if is_plain(term) and name in own):
            for wave in (sympy.cos, sympy.sin):
                factor = Formula(statement, wave(found[name] * (symbol(name) - statement.domain[name][0])), own)
                terms.append((field, replace(term, network=start(points.placement(field, term)), factor=factor)))
    return model.with_terms(terms) if found else model
