"""A piece of a surface as the lowering of its conditions sees it: its normal, and some points to try matrices at.

A piece is a named patch of the boundary or of an interface. Its conditions are turned into terms of the weak form by
symbolic matrices, whose ranks and zeros are judged from their values at these points. A jet variable is the symbol
for a field or one of its derivatives, such as u or u_xx. `field_scales` estimates each field's `offset` and the
`size` of its variation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.scales import field_scales
from pdsl.compiler.weak.algebra import Matrix, Simplifier, substitute
from pdsl.compiler.weak.divergence import in_space
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, normal, symbols_in

_FLAT = 1e-9  # a component of the normal that stays this close to 0 or to 1 in size is that number
_DEPENDENT = 1e-7  # a singular value below this, of a matrix scaled to entries of one, is rounding


@dataclass(frozen=True, eq=False)
class SurfaceSample:
    """`points` and `normals` have a row for each point, and a column for each coordinate of space."""

    statement: Statement
    points: Floats
    normals: Floats

    @cached_property
    def normal(self) -> tuple[Expr, ...]:
        """The outward normal. A component is a symbol unless it is 0, 1 or -1 all over the piece."""
        components = []
        for name, values in zip(self.statement.space, self.normals.T):
            whole = round(values[0])
            components.append(sympy.Integer(whole) if np.abs(values - whole).max() < _FLAT else normal(name))
        return tuple(components)

    @cached_property
    def simplify(self) -> Simplifier:
        return Simplifier([component for component in self.normal if component.is_Symbol])

    def with_normal(self, expression: Expr) -> Expr:
        """With the components of the normal that are known put in."""
        return substitute(expression, dict(zip(map(normal, self.statement.space), self.normal)))

    @property
    def place(self) -> str:
        """One of its points, for a message."""
        point = self.points[len(self.points) // 2]
        return ", ".join(f"{name} = {value:.4g}" for name, value in zip(self.statement.space, point))

    def values(self, matrix: Matrix) -> Floats:
        """The matrix at each point, as (points, rows, columns), for fields of about their likely sizes."""
        entries = [entry for row in matrix for entry in row]
        atoms = {atom for entry in entries for atom in symbols_in(entry) if atom.name not in self.statement.parameters}
        inputs = sorted(atoms, key=lambda atom: atom.name)
        if all(entry.is_Number for entry in entries):
            found = [float(entry) for entry in entries]
        else:
            with np.errstate(all="ignore"):
                found = Kernel(self.statement, entries, inputs)(*self._likely_values(inputs))
        values = np.array([np.broadcast_to(part, len(self.points)) for part in found], float)
        return np.nan_to_num(values.T, posinf=0.0, neginf=0.0).reshape(len(self.points), len(matrix), len(matrix[0]))

    def _likely_values(self, atoms: Sequence[Expr]) -> list[Floats]:
        """Returns an array over the points for each symbol: the true position or normal, or else a random likely
        value.
        """
        statement = self.statement
        known: Mapping[str, Floats] = {
            **dict(zip(statement.space, self.points.T)),
            **{normal(name).name: column for name, column in zip(statement.space, self.normals.T)},
        }
        random = np.random.default_rng(0)
        values = []
        for atom in atoms:
            # These fractions keep clear of 0 and 1, where a coefficient is apt to vanish.
            share = random.uniform(0.2, 0.8, len(self.points))
            if atom.name in known:
                values.append(known[atom.name])
            elif atom.name in statement.domain:
                values.append(statement.domain[atom.name][0] + share * statement.length(atom.name))
            elif (jet := JetVariable.of(atom)) and jet.field in statement.fields:
                scale = field_scales(statement)[jet.field]
                extent = np.prod([statement.length(name) for name in in_space(jet)])
                values.append(share * scale.size / extent + (0.0 if jet.derivative else scale.offset))
            else:
                values.append(share)
        return values


def rank(matrices: Floats) -> int:
    """The highest rank among (points, rows, columns). It does not depend on the units of rows or of columns."""
    if not matrices.size:
        return 0
    # Scale the rows, the columns and the rows again to a largest entry of one.
    for axes in ((0, 2), (0, 1), (0, 2)):
        sizes = np.abs(matrices).max(axis=axes, keepdims=True)
        matrices = matrices / np.where(sizes > 0, sizes, 1.0)
    return int(np.linalg.matrix_rank(matrices, tol=_DEPENDENT).max())
