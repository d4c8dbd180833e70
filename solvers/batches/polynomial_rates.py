"""Rates that are polynomials in the variables, as C text for `numerics.compiled_adams`.

Each largest part that holds no variable becomes a coefficient, which the evaluator works out once for each run. So the
text has only sums and products of numbered names, and none of the user's words or numbers.
"""

from collections.abc import Sequence

import numpy as np
import sympy
from sympy import Expr

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.solvers.batches.parameters import RunParameters, run_count


class PolynomialRates:
    """`texts` has each rate, over the variables `y[k]` and so many `coefficients` `c[k]`."""

    def __init__(self, statement: Statement, rates: Sequence[Expr], variables: Sequence[Expr]) -> None:
        self._variables = list(variables)
        self.coefficients: list[Expr] = []
        self.texts = [self._text(rate) for rate in rates]
        self._kernel = Kernel(statement, self.coefficients, [])

    def _text(self, node: Expr) -> str:
        if not node.has(*self._variables):
            if node not in self.coefficients:
                self.coefficients.append(node)
            return f"c[{self.coefficients.index(node)}]"
        if node.is_Symbol:
            return f"y[{self._variables.index(node)}]"
        if node.is_Pow:
            return f"({' * '.join([self._text(node.base)] * int(node.exp))})"
        if node.is_Mul and node.args[0] == -1:
            return f"(-{self._text(sympy.Mul(*node.args[1:]))})"
        return f"({(' + ' if node.is_Add else ' * ').join(map(self._text, node.args))})"

    def values(self, parameters: RunParameters) -> Floats:
        """The coefficients, as (coefficients, runs)."""
        result = np.empty((len(self.coefficients), run_count(parameters)))
        for row, value in zip(result, self._kernel(parameters=parameters)):
            row[:] = value
        return result
