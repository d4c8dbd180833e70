"""What lowering asks of a problem's names.

A name's value is found by lowering its text, and lowering looks up names. This protocol is the one side of that
recursion, so that `scope.py`, which fulfils it, can import the other.

To lower a text is to turn it into sympy expressions. `OWN` marks a coordinate that is passed as itself, as t is in
u(0, t). `BARE` marks one that is met outside any call, as both are in a plain u.
"""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

from sympy import Expr

from pdsl.language.calculus import Calculus
from pdsl.language.complex_parts import ComplexSplitter
from pdsl.language.frame import OrthonormalFrame
from pdsl.language.logic import Truth
from pdsl.language.names import Names
from pdsl.language.nearness import Nearness
from pdsl.language.statement import Statement, Table, Unknown
from pdsl.language.tensors import Quantity
from pdsl.language.vector_calculus import VectorCalculus

Value: TypeAlias = Quantity | Truth
Use = tuple[str, float | str]
"""A coordinate with how a line meets it: fixed at a number in a call, `OWN` in a call, or `BARE`."""
OWN = "own"
BARE = "bare"


class Environment(Protocol):
    """`Scope` documents each member."""

    source: Mapping[str, Any]
    names: Names
    statement: Statement | None
    calculus: Calculus
    splitter: ComplexSplitter
    frame: OrthonormalFrame
    vectors: VectorCalculus
    tables: tuple[Table, ...]
    used: set[str]
    spelled: dict[tuple[str, float], Expr]

    @property
    def infinite(self) -> Mapping[str, tuple[bool, bool]]: ...

    def unknown(self, name: str) -> Unknown: ...

    def constant(self, name: str) -> Expr: ...

    def known(self, text: str) -> float: ...

    def definition(self, name: str, bound: frozenset[str] = ...) -> tuple[Value, set[Use]]: ...

    def expression(self, text: str, bound: frozenset[str] = ...) -> Expr: ...

    def value(self, expression: Expr) -> float | None: ...

    def interval(self, coordinate: str) -> tuple[float, float]: ...

    def extent(self) -> float: ...

    def moving_bounds(self, coordinate: str) -> tuple[Expr, Expr] | None: ...

    def place(self, coordinate: str, value: float) -> float: ...

    def note_placing(self, expression: Expr) -> None: ...

    def checked(self, expression: Expr) -> Expr: ...

    def part(self, name: str) -> Expr | None: ...

    def nearness(self) -> Nearness: ...
