"""A closed-form expression that is part of a field: it can be differentiated, and saved as plain JSON.

A `Statement` is a parsed problem, which here supplies the domain and the values of parameters and tables. A `Kernel` is
a list of expressions compiled into code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any, Self

import sympy
import torch
from sympy import Expr
from torch import Tensor

from pdsl.fields.expression_trees import decode, encode
from pdsl.geometry import Shape
from pdsl.kernel.evaluator import Kernel
from pdsl.kernel.series import written_out
from pdsl.language.statement import Statement, Table
from pdsl.language.symbols import If, Indicator, Lookup, differentiate, symbol

Order = tuple[int, ...]  # a derivative, as the number of differentiations in each coordinate


def raised(order: Order, axis: int, step: int = 1) -> Order:
    """The derivative with `step` more differentiations along an axis, or fewer if it is negative."""
    return (*order[:axis], order[axis] + step, *order[axis + 1 :])


class Formula:
    """An expression of `coordinates`, and of the parameters, tables and fields of `statement`."""

    def __init__(self, statement: Statement, expression: Expr, coordinates: tuple[str, ...]) -> None:
        """Rewrites abs as the language's choice `If(level, a, b)`, which is a where level > 0, for differentiation."""
        expression = expression.replace(sympy.Abs, lambda inner: If(inner, inner, -inner))  # from sqrt(x^2)
        self.statement = statement
        self.expression = expression
        self.coordinates = coordinates
        self._derivatives: dict[Order, Expr] = {(0,) * len(coordinates): expression}
        self._kernels: dict[tuple[Order, ...], Kernel] = {}

    def derivative(self, order: Order) -> Expr:
        """The expression's symbolic derivative of that order. Each is built from a lower one, and cached."""
        if order not in self._derivatives:
            axis = next(axis for axis, count in enumerate(order) if count)
            lower = self.derivative(raised(order, axis, -1))
            self._derivatives[order] = differentiate(lower, self.coordinates[axis], self.statement.fields)
        return self._derivatives[order]

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The derivatives of these `orders`, as (orders, points), at `points` given as (points, coordinates).

        The expression must hold no fields. A value that is infinite or NaN is returned as 0.
        """
        if (key := tuple(orders)) not in self._kernels:
            derivatives = [self.derivative(order) for order in orders]
            self._kernels[key] = Kernel(self.statement, derivatives, [*map(symbol, self.coordinates)])
        rows = points.new_empty(len(orders), len(points))
        for index, values in enumerate(self._kernels[key].on_torch(*points.T)):
            rows[index] = values
        return torch.nan_to_num(rows, 0.0, 0.0, 0.0)

    def saved(self) -> dict[str, Any]:
        """The expression as JSON, with as much of its statement as it takes to evaluate it.

        `written_out` expands fitted functions into cosines. The tables are kept only if a `Lookup` reads one, and the
        mesh only if an `Indicator` tests for one of its volumes.
        """
        mesh = self.statement.mesh
        return {
            "expression": encode(written_out(self.statement, self.expression)),
            "coordinates": list(self.coordinates),
            "domain": [[name, *bounds] for name, bounds in self.statement.domain.items()],
            "fields": {name: list(coordinates) for name, coordinates in self.statement.fields.items()},
            "parameters": dict(self.statement.parameters),
            "tables": [astuple(table) for table in self.statement.tables] if self.expression.has(Lookup) else [],
            **({"mesh": mesh.saved()} if mesh and self.expression.has(Indicator) else {}),
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Self:
        """The formula that `saved` saved, in a statement that has no equations."""
        setting = Statement(
            domain={name: (lower, upper) for name, lower, upper in saved["domain"]},
            fields={name: tuple(coordinates) for name, coordinates in saved["fields"].items()},
            parameters=saved["parameters"],
            tables=tuple(Table(name, tuple(points), tuple(values)) for name, points, values in saved["tables"]),
            family=(),
            periodic=(),
            system="cartesian",
            regions={},
            equations=(),
            conditions=(),
            guess={},
            exact={},
            name="",
            description="",
            source={},
            mesh=Shape.restored(saved["mesh"]) if "mesh" in saved else None,
        )
        return cls(setting, decode(saved["expression"]), tuple(saved["coordinates"]))
