"""The highest Fourier mode of the data along a periodic coordinate.

Spectra are taken on lines through every cell of `feature_edges`. Enclosures have shown that the data hide nothing
between a few nodes of those cells, so neither a ripple in a narrow band nor one of a very high mode is missed.

Data are the parts of a problem that hold no unknown field. An enclosure is a bound by interval arithmetic. A line runs
along the periodic coordinate, at fixed values of the others. `frozen` puts fixed numbers in place of a residual's
fields, which leaves a function of the coordinates.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import scipy  # which loads scipy.fft, slow to import, when it is first used
import sympy
from sympy import Expr

from pdsl.compiler.frozen_coefficients import frozen
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import symbol
from pdsl.numerics.polynomials import Floats, composite_gauss

_LINES_PER_CELL = 8  # a cell is at most eight widths of a spot across
_SAMPLES_PER_CELL = 81  # and at most 30 periods long. An odd number takes no round mode for a constant.
_REFINEMENT = 3  # by which the samples are multiplied while the spectrum has not died out
_MOST_SAMPLES_ALONG = 100_000  # data that need more are as good as rough
_MOST_SAMPLES = 30_000_000  # on all the lines together: about a second
_BATCH = 500_000  # samples that are held at once
_SEAM = np.linspace(-0.01, 0.01, 33)  # shares of the period, around the place where its two ends meet
_LEAST_TOLERANCE = 1e-12  # of the data's range: a fainter mode cannot be told from rounding,
_ROUNDING = 1e-14  # and nor can one that is this share of their size


@lru_cache(maxsize=64)
def highest_mode(statement: Statement, name: str, tolerance: float) -> float:
    """The last mode whose amplitude exceeds `tolerance` times the data's range.

    Infinite if the data join roughly at the ends of the period, or if their spectrum could not be seen to die out.
    """
    tolerance = max(tolerance, _LEAST_TOLERANCE)
    modes = [
        _highest_mode(statement, formula, name, tolerance)
        for relation in statement.relations
        if name in relation.free and relation.residual.has(symbol(name))
        for formula in _formulas(statement, relation, name)
    ]
    return max(modes, default=0.0)


def _formulas(statement: Statement, relation: Relation, name: str) -> list[Expr]:
    """The relation's terms that vary along the coordinate, summed by the set of coordinates that they depend on."""
    place = {symbol(other): sympy.Float(value) for other, value in relation.fixed.items()}
    coordinates = frozenset(map(symbol, statement.domain))
    groups: dict[frozenset[Expr], list[Expr]] = {}
    for term in sympy.Add.make_args(frozen(relation.residual).xreplace(place)):
        if term.has(symbol(name)):
            groups.setdefault(coordinates & term.free_symbols, []).append(term)
    return [sympy.Add(*terms) for terms in groups.values()]


def _highest_mode(statement: Statement, formula: Expr, name: str, tolerance: float) -> float:
    """`highest_mode` for one formula, by FFTs on ever more samples until the spectrum's upper half is negligible."""
    edges = feature_edges(statement)
    across = [other for other in statement.domain if other != name and formula.has(symbol(other))]
    nodes = [composite_gauss(edges[other], _LINES_PER_CELL)[0] for other in across]
    line_count = math.prod(map(len, nodes))
    kernel = Kernel(statement, [formula], [symbol(name), *map(symbol, across)])
    start, period = statement.domain[name][0], statement.length(name)

    def sampled(shares: Floats) -> Iterator[Floats]:
        """The values at these shares of the period, as (lines, shares), for a batch of the lines at a time."""
        for lines in np.array_split(np.arange(line_count), min(line_count, 1 + line_count * len(shares) // _BATCH)):
            indices = np.unravel_index(lines, [*map(len, nodes), 1])
            places = [along[index, None] for along, index in zip(nodes, indices)]
            with np.errstate(all="ignore"):
                yield np.atleast_2d(kernel(start + period * shares, *places)[0])

    count = _SAMPLES_PER_CELL * scipy.fft.next_fast_len(math.ceil(period / np.diff(edges[name]).min()), real=True)
    while count <= _MOST_SAMPLES_ALONG and count * line_count <= _MOST_SAMPLES:
        amplitudes, least, most = _spectrum(sampled(np.arange(count) / count))
        negligible = tolerance * (most - least) + _ROUNDING * max(-least, most)
        # A formula that joins smoothly repeats itself beyond the ends.
        if not all(np.abs(a - b).max() <= negligible for a, b in zip(sampled(_SEAM), sampled(_SEAM + 1))):
            break
        highest = int(np.flatnonzero(amplitudes > negligible).max(initial=0))
        if highest < count / 4:  # half the Nyquist mode, so that aliasing is unlikely
            return float(highest)
        count *= _REFINEMENT
    return np.inf


def _spectrum(batches: Iterator[Floats]) -> tuple[Floats, float, float]:
    """The largest amplitude of each mode on any line, and the least and the largest value."""
    amplitudes = np.zeros(1)
    least, most = np.inf, -np.inf
    for values in batches:
        amplitudes = np.maximum(amplitudes, np.abs(scipy.fft.rfft(values, norm="forward")).max(axis=0))
        least, most = np.minimum(least, values.min()), np.maximum(most, values.max())
    return amplitudes, float(least), float(most)
