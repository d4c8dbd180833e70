"""The exact derivatives of expressions by the unknowns."""

from collections.abc import Mapping, Sequence

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.grid.projection import Projected
from pdsl.compiler.kernel import Array
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import Series, partial, symbol
from pdsl.solvers.inverse.forward_model import Values, columns_of, flattened


class ParameterDerivatives:
    """Evaluate `expressions` in any way, and hand their values to `add_into` or `contract`."""

    def __init__(self, statement: Statement, originals: Sequence[Expr]) -> None:
        self.expressions: list[Expr] = []
        self._terms: list[tuple[int, str, tuple[int, ...], int]] = []  # row, unknown, orders, place in `expressions`
        for row, original in enumerate(originals):
            for name in statement.unknowns:
                if original.has(symbol(name)):
                    self._add(row, name, (), _by_constant(original, symbol(name)))
            for term in sorted(original.atoms(Series), key=str):
                hidden = sympy.Dummy(real=True)
                factor = partial(original.xreplace({term: hidden}), hidden).xreplace({hidden: term})
                self._add(row, statement.functions[int(term.args[0])], term.orders, factor, *term.arguments)

    def _add(self, row: int, name: str, orders: tuple[int, ...], *expressions: Expr) -> None:
        self._terms.append((row, name, orders, len(self.expressions)))
        self.expressions += expressions

    def add_into(
        self, targets: Mapping[int, Floats] | Sequence[Floats], results: Sequence[Array], values: Values
    ) -> None:
        """Each original's target has the shape of its values, and a last axis for the unknowns."""
        columns = columns_of(values)
        for row, name, orders, place in self._terms:
            if orders:
                design = values[name].design(orders, *results[place + 1 : place + 1 + len(orders)])
                factor = results[place]
                targets[row][..., columns[name]] += design * (factor[..., None] if hasattr(factor, "ndim") else factor)
            else:
                targets[row][..., columns[name].start] += results[place]

    def contract(self, weights: Sequence[Floats], results: Sequence[Array], values: Values) -> Floats:
        """The transpose: for each last-axis column of the originals' weights, the derivative of their weighted sum."""
        columns = columns_of(values)
        total = np.zeros((weights[0].shape[-1], len(flattened(values))))
        for row, name, orders, place in self._terms:
            weighted = weights[row] * np.asarray(results[place])[..., None]
            design = (
                values[name].design(orders, *results[place + 1 : place + 1 + len(orders)]) if orders else np.ones(1)
            )
            design = design.reshape((1,) * (weighted.ndim - design.ndim) + design.shape)
            # Summing first along what the function does not depend on keeps the product small.
            weighted = weighted.sum(tuple(np.flatnonzero(np.array(design.shape[:-1]) == 1)))
            total[:, columns[name]] += weighted.reshape(-1, len(total)).T @ design.reshape(-1, design.shape[-1])
        return total


def _by_constant(expression: Expr, constant: Expr) -> Expr:
    terms = [term for term in sympy.Add.make_args(expression) if term.has(constant)]
    return sympy.Add(
        *(Projected(partial(t.args[0], constant)) if t.func == Projected else partial(t, constant) for t in terms)
    )
