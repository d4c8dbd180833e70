"""An eigenproblem as an ordinary real statement, whose Jacobian is a polynomial in two parameters.

One is the eigenvalue. The other stands for the imaginary unit, in a complex problem. The language has split that into
real and imaginary parts, and the real part of a line that is linear, Re((A + iB)(u + iv)) = Au - Bv, holds all of it.
So the real parts alone, with v replaced by -ju, give (A + jB)u: half the unknowns, and no conjugate eigenvalues.

A jet variable is a field or one of its derivatives, taken as a plain symbol.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.kernel.evaluator import Kernel
from pdsl.language.coordinate_maps import CoordinateMap
from pdsl.language.eigenvalues import powers
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Frozen, Relation, Statement
from pdsl.language.symbols import jet_variables, nonlocal_terms, partial, symbol

UNIT = "unit#"  # the parameter that stands for the imaginary unit

_SAMPLES = 64  # points, which give the size of a coefficient to well within the factor of ten that is needed
_GENERIC = 0.7391  # a factor at which nothing special happens, so that no analysis finds a term to vanish


@dataclass(frozen=True)
class Eigenproblem:
    """`real` is the statement to discretise, and `mapping` takes the user's to the box that it is solved on.

    If only even powers of the eigenvalue occur, the problem is solved for its square, and `step` is 2. That square, or
    else the eigenvalue itself, is called the root below. `degree` is the highest power of the root, and `scale` is the
    size that the coefficients lead one to expect of the lowest roots.
    """

    mapping: CoordinateMap
    real: Statement
    name: str
    step: int
    degree: int
    scale: float

    @property
    def is_complex(self) -> bool:
        return bool(self.mapping.stated.complex_fields)

    @property
    def varying(self) -> tuple[str, ...]:
        """The parameters of `real` that take other values."""
        return (self.name, UNIT) if self.is_complex else (self.name,)

    def eigenvalues(self, roots: np.ndarray) -> np.ndarray:
        """The eigenvalues of these roots. A square has the one with a positive real part, or else imaginary part."""
        return np.sqrt(roots + 0j) if self.step == 2 else roots + 0j


@lru_cache(maxsize=8)
def eigenproblem_of(mapping: CoordinateMap) -> Eigenproblem:
    """The problem on the map's box, which must have an eigenvalue, made ready for a method."""
    statement = mapping.boxed
    name = statement.eigenvalue
    assert name
    if 0 < 2 * len(statement.complex_fields) < len(statement.fields):
        raise ProblemError("in an eigenproblem either all fields are complex or none is. Leave out the key 'complex'.")
    found = powers(statement)
    step = 2 if all(power % 2 == 0 for power in found) else 1
    real = replace(_real_parts(statement), eigenvalue=None, guess=Frozen(), exact=Frozen())
    size = _natural_size(real, name, found[-1])
    real = replace(real, parameters=Frozen({**real.parameters, name: _GENERIC * size}))
    return Eigenproblem(mapping, real, name, step, found[-1] // step, size**step)


def _real_parts(statement: Statement) -> Statement:
    """The real part of each line, in the real parts of the fields and `UNIT`. A real statement stays as it is."""
    if not statement.complex_fields:
        return statement
    partner = {imaginary: real for real, imaginary in statement.complex_fields.values()}

    def joined(relation: Relation) -> Relation:
        used = [*jet_variables(relation.residual), *jet_variables(relation.written)]
        jets = [jet for jet in used if jet.field in partner]
        moved = {jet.symbol: -symbol(UNIT) * replace(jet, field=partner[jet.field]).symbol for jet in jets}
        return replace(relation, residual=relation.residual.xreplace(moved), written=relation.written.xreplace(moved))

    def kept(relations: tuple[Relation, ...]) -> tuple[Relation, ...]:
        return tuple(joined(relation) for relation in relations if relation.component[-1:] != ("im",))

    return replace(
        statement,
        fields=Frozen({name: own for name, own in statement.fields.items() if name not in partner}),
        parameters=Frozen({**statement.parameters, UNIT: _GENERIC}),
        equations=kept(statement.equations),
        conditions=kept(statement.conditions),
        complex_fields=Frozen(),
    )


def _natural_size(statement: Statement, name: str, highest: int) -> float:
    """The eigenvalue at which its terms balance the others, in a mode as long as the domain. It is 1 if none do."""
    balances = []
    for relation in statement.relations:
        if relation.residual.has(symbol(name)):
            plain, *others = _sizes_by_power(statement, relation, name, highest)
            ratios = [(plain / size) ** (1 / power) for power, size in enumerate(others, 1) if size > 0]
            balances += [min(ratios)] if ratios and plain > 0 else []
    return min(balances, default=1.0)


def _sizes_by_power(statement: Statement, relation: Relation, name: str, highest: int) -> Iterator[float]:
    """For each power of the eigenvalue from 0 up, the size of the relation's largest term, in fields of size 1."""
    coordinates = [symbol(own) for own in statement.coordinates]
    known = {*coordinates, *map(symbol, statement.parameters)}
    points = domain_of(statement).sample(_SAMPLES, np.random.default_rng(0))
    length = max(map(statement.length, statement.coordinates), default=1.0)
    terms: list[tuple[Expr, int]] = []
    for jet in jet_variables(relation.residual):
        factor = partial(relation.residual, jet.symbol)
        if not nonlocal_terms(factor):  # what is not known here is a component of a normal
            terms.append(
                (factor.xreplace(dict.fromkeys(factor.free_symbols - known, sympy.S.One)), len(jet.derivative))
            )
    for power in range(highest + 1):
        values = Kernel(statement, [factor for factor, _ in terms], coordinates)(
            *points.values(), parameters={name: 0.0}
        )
        sizes = [
            np.mean(np.nan_to_num(np.abs(own), posinf=0.0)) / length**order for own, (_, order) in zip(values, terms)
        ]
        yield float(max(sizes, default=0.0)) / math.factorial(power)
        terms = [(partial(factor, symbol(name)), order) for factor, order in terms]
