"""How smooth the data are: where a root or a logarithm makes them singular, and how many periodic modes they hold."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.kernel import Kernel
from pdsl.compiler.probes import PROBES, probe, scattered
from pdsl.fields.base import Floats
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import nonlocal_terms, symbol

_PRIME = 2053  # samples, so that no round wavenumber looks like a constant
_MOST_CORNERS = 1_000_000  # of the boxes between breaks, at which a term is evaluated


@lru_cache(maxsize=8)
def singular_places(statement: Statement) -> dict[str, set[float]]:
    """For each coordinate, the bounds and breaks where a root or a logarithm in the data has an argument of zero."""
    places: dict[str, set[float]] = {name: set() for name in statement.domain}
    known = {symbol(name) for name in (*statement.domain, *statement.parameters)}
    for relation in statement.relations:
        for term in relation.residual.atoms(sympy.Pow, sympy.log):
            names = [name for name in relation.free if term.args[0].has(symbol(name))]
            if not names or not term.free_symbols <= known or nonlocal_terms(term):
                continue
            base, *exponent = probe(statement, term.args, relation.fixed)
            if exponent and (exponent[0] % 1 == 0).all():
                continue
            anchors = [
                np.array([*statement.domain[name], *_own_breaks(statement, relation, term)[name]]) for name in names
            ]
            kernel = Kernel(statement, term.args[:1], [*map(symbol, (*names, *relation.fixed))])
            with np.errstate(all="ignore"):
                values = kernel(*np.meshgrid(*anchors, indexing="ij"), *map(np.float64, relation.fixed.values()))[0]
            for name, along, index in zip(names, anchors, np.nonzero(np.abs(values) < 1e-9 * np.nanmax(np.abs(base)))):
                places[name].update(along[index].tolist())
    return places


def _own_breaks(statement: Statement, relation: Relation, term: Expr) -> dict[str, Floats]:
    """The breaks beside which a term may be singular: all, or else its own if the whole statement has very many."""
    found = breaks(statement)
    if math.prod(len(places) + 2 for places in found.values()) > _MOST_CORNERS:
        found = breaks(replace(statement, equations=(replace(relation, written=term),), conditions=()))
    return {name: np.array(places) for name, places in found.items()}


def highest_mode(statement: Statement, name: str, tolerance: float) -> float:
    """The last Fourier mode that matters in the data along a periodic coordinate. Infinite if they join roughly."""
    lower, length, tolerance = statement.domain[name][0], statement.length(name), max(tolerance, 1e-12)
    near = lower + length * np.linspace(-0.01, 0.01, PROBES)  # a formula that joins smoothly repeats beyond the ends
    line = {other: points[0] for other, points in scattered(statement).items()}
    line[name], highest = lower + length * np.arange(_PRIME) / _PRIME, 0
    for relation in statement.relations:
        if name in relation.free and relation.residual.has(symbol(name)):
            whole, first, last = (
                probe(statement, [relation.residual], {**relation.fixed, **place})
                for place in ({}, {name: near}, {name: near + length})
            )
            if not np.abs(first - last).max() <= tolerance * np.ptp(whole):
                return np.inf
            values = probe(statement, [relation.residual], {**line, **relation.fixed}, _PRIME)[0]
            strong = (
                np.abs(np.fft.rfft(values, norm="forward")) > tolerance * np.ptp(whole) + 1e-14 * np.abs(whole).max()
            )
            highest = max(highest, *np.flatnonzero(strong), 0)
    return float(highest)
