"""The symbols of an expression: those of coordinates and parameters, and the jet variables.

A jet variable is a field or one of its derivatives, taken as a plain symbol. A bound variable is a variable of
integration, and a part is a named subdomain, such as one material.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from sympy import Expr, Symbol

DELAY = "delay#"  # the start of each name in `Statement.delays`


@lru_cache(maxsize=4096)
def symbol(name: str) -> Symbol:
    """The symbol of a coordinate, a parameter or a bound variable."""
    return Symbol(name, real=True)


def normal(coordinate: str) -> Symbol:
    """The component of the outward unit normal along a coordinate. Whoever samples a surface gives its value."""
    return symbol(f"normal#{coordinate}")


@dataclass(frozen=True)
class JetVariable:
    """One derivative of one field. In expressions it is a plain symbol, whose name spells out these attributes.

    `derivative` lists a coordinate once per differentiation, sorted. `at` overrides where some coordinates are taken:
    at a number, at the bound variable of an enclosing `Integral`, or at the earlier time of a delay. The others follow
    the point of evaluation.

    On the boundary of a part, a jet variable is taken inside the part, unless it is `outer`. So `jump(T)` is the outer
    T less the plain one.
    """

    field: str
    derivative: tuple[str, ...] = ()
    at: tuple[tuple[str, float | str], ...] = ()
    outer: bool = False

    @cached_property
    def symbol(self) -> Symbol:
        """The symbol whose name is `field[derivative|at]`, with `|outer` if it is so. An @ marks a bound variable."""
        at = ",".join(f"{name}=@{v}" if isinstance(v, str) else f"{name}={float(v)!r}" for name, v in sorted(self.at))
        side = "|outer" if self.outer else ""
        return symbol(f"{self.field}[{','.join(sorted(self.derivative))}|{at}{side}]")

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(atom: Symbol) -> JetVariable | None:
        """The jet variable that a symbol stands for, or None for any other symbol."""
        field, bracket, rest = atom.name.partition("[")
        if not bracket:
            return None
        derivative, at, *side = rest[:-1].split("|")
        pairs = [item.split("=") for item in at.split(",") if item]
        return JetVariable(
            field,
            tuple(filter(None, derivative.split(","))),
            tuple((name, v[1:] if v.startswith("@") else float(v)) for name, v in pairs),
            outer=bool(side),
        )

    @property
    def delay(self) -> str | None:
        """The name in `Statement.delays` of the earlier time at which it is taken, if it is delayed."""
        return next((at for _, at in self.at if isinstance(at, str) and at.startswith(DELAY)), None)

    def order(self, coordinate: str) -> int:
        return self.derivative.count(coordinate)

    def derivatives_over(self, variable: str) -> tuple[str, ...]:
        """Its derivatives along the coordinates that this variable of integration stands for."""
        return tuple(name for name in self.derivative if (name, variable) in self.at)

    def differentiated(self, *coordinates: str) -> JetVariable:
        return replace(self, derivative=tuple(sorted(self.derivative + coordinates)))

    def integrated(self, coordinate: str) -> JetVariable:
        """The jet variable whose derivative along that coordinate this one is."""
        position = self.derivative.index(coordinate)
        return replace(self, derivative=self.derivative[:position] + self.derivative[position + 1 :])


def jet_variables(expression: Expr) -> list[JetVariable]:
    """The jet variables in an expression, those under integrals too, in a fixed order."""
    return list(_jet_variables(expression))


@lru_cache(maxsize=4096)
def _jet_variables(expression: Expr) -> tuple[JetVariable, ...]:
    return tuple(jet for atom in sorted(expression.free_symbols, key=lambda s: s.name) if (jet := JetVariable.of(atom)))
