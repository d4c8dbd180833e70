"""Evaluates the plain formulas of an equation file with numpy, sharing no code with pdsl."""

import ast
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from scipy import special

_NAMES = {"if_": np.where, "min": np.minimum, "max": np.maximum, "erf": special.erf, "erfc": special.erfc}
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def formula(text: Any, keys: Mapping[str, Any], points: Mapping[str, Any]) -> Any:
    """The value of a text without derivatives, which may use the file's parameters and defined names."""
    named = keys.get("parameters", {}) | keys.get("define", {})

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(number):
                return np.float64(number)
            case ast.Name(name) if name in points:
                return points[name]
            case ast.Name(name) if name in named:
                return formula(named[name], keys, points)
            case ast.Name(name):
                return _NAMES.get(name) or getattr(np, name)
            case ast.Call(function, arguments):
                return value(function)(*map(value, arguments))
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](value(operand))
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.BoolOp(op, parts):
                return reduce(_OPERATORS[type(op)], map(value, parts))
            case ast.Compare(first, ops, others):
                sides = [value(side) for side in (first, *others)]
                return reduce(np.logical_and, (_OPERATORS[type(op)](a, b) for op, a, b in zip(ops, sides, sides[1:])))
        raise ValueError(f"cannot evaluate {text}")

    with np.errstate(all="ignore"):
        return value(ast.parse(str(text).replace("^", "**").replace("if(", "if_("), mode="eval").body)
