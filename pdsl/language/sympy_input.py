"""Prints the users' own sympy as pdsl's text, which is then parsed like any other."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
from sympy import Expr, S
from sympy.core.function import AppliedUndef

from pdsl.language import limits
from pdsl.language.calculus import Fields
from pdsl.language.errors import ProblemError
from pdsl.language.printing import ATOM, LOGIC, SUM, Printed, TextPrinter, checked_name, printed


def input_to_text(expression: Any, fields: Fields) -> str:
    """Prints a user's sympy before there is a statement. `fields` are those declared so far."""
    return printed(_InputPrinter(fields), expression)


class _InputPrinter(TextPrinter):
    """Adds the kinds of node that no Statement holds."""

    def _print_ImaginaryUnit(self, node: Expr) -> Printed:
        return "1j", ATOM

    def _print_Infinity(self, node: Expr) -> Printed:
        return "oo", ATOM

    def _print_NegativeInfinity(self, node: Expr) -> Printed:
        return "-oo", SUM

    def _print_BooleanAtom(self, node: Expr) -> Printed:
        raise ProblemError(f"sympy has already reduced this to {node}, so it says nothing about the fields.")

    def _print_Indexed(self, node: Any) -> Printed:
        return checked_name(node.base.name) + self._list(list(node.indices)), ATOM

    def _print_Relational(self, node: Expr) -> Printed:
        operator = "=" if node.rel_op == "==" else node.rel_op
        return f"{self.text(node.lhs)} {operator} {self.text(node.rhs)}", SUM

    def _print_And(self, node: Expr) -> Printed:
        return f" {type(node).__name__.lower()} ".join(self.text(part, SUM) for part in node.args), LOGIC

    _print_Or = _print_And

    def _print_Not(self, node: Expr) -> Printed:
        return f"not {self.text(node.args[0], ATOM)}", LOGIC

    def _print_Piecewise(self, node: Expr) -> Printed:
        """As nested `if`s."""
        *cases, (last, otherwise) = node.args
        if otherwise is not S.true and sympy.Or(*(test for _, test in node.args)).simplify() is not S.true:
            raise ProblemError("a Piecewise needs a value everywhere. End it with (value, True).")
        result = self._print(last)
        for value, test in reversed(cases):
            result = self._call("if", test, value, result[0])
        return result

    def _print_Heaviside(self, node: Expr) -> Printed:
        return self._call("if", f"{self.text(node.args[0])} > 0", "1", "0")

    def _print_DiracDelta(self, node: Expr) -> Printed:
        order = int(node.args[1]) if node.args[1:] else 0
        return self._call("delta" + "'" * order, node.args[0])

    def _print_Derivative(self, node: Expr) -> Printed:
        """By a suffix or primes on a field, and by `diff` on anything else."""
        operand = node.expr
        counts = node.variable_count
        if not all(count.is_Integer and count <= limits.DERIVATIVE_ORDER for _, count in counts):
            raise ProblemError(f"a derivative's order is a whole number up to the limit of {limits.DERIVATIVE_ORDER}.")
        variables = node.variables
        if isinstance(operand, AppliedUndef) and all(operand.args.count(variable) == 1 for variable in variables):
            # sympy writes u_x(L, t) as a derivative by L, so the argument's position tells the coordinate.
            coordinates = dict(zip(operand.args, self.fields.get(operand.name, ())))
            if len(operand.args) == 1:
                suffix = "'" * len(variables)
            else:
                suffix = "_" + "".join(checked_name(coordinates.get(variable, str(variable))) for variable in variables)
            return self._call(checked_name(operand.name) + suffix, *operand.args)
        if not self.substituted.keys().isdisjoint(variables) and (expanded := node.doit()) != node:
            return self._print(expanded)
        result = self._print(operand)
        for variable, count in counts:
            result = self._call("diff", result[0], variable, *[count] * (count != 1))
        return result

    def _print_Subs(self, node: Expr) -> Printed:
        """Prints sympy's unevaluated substitution, with each point in place of its variable."""
        points = {variable: self._print(point) for variable, point in zip(node.variables, node.point)}
        return replace(self, substituted={**self.substituted, **points})._print(node.expr)

    def _print_Integral(self, node: Expr) -> Printed:
        """Prints sympy's definite integral. One over several variables becomes nested calls."""
        if any(len(limit) != 3 for limit in node.limits):
            raise ProblemError("an integral needs its limits: Integral(expr, (x, a, b)).")
        *inner, (variable, lower, upper) = node.limits
        free = {key: point for key, point in self.substituted.items() if key != variable}
        integrand = sympy.Integral(node.function, *inner) if inner else node.function
        body = replace(self, substituted=free).text(integrand)
        return self._call("integral", body, checked_name(variable.name), lower, upper)
