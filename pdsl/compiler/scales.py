"""The likely level and variation of each field, read from the statement alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import Convolve, Integral, Slot, partial, slots, symbol

_SAMPLES = 256
_DECADES = 20
_WAVENUMBER = 3.0  # of a typical variation, per length of the domain


@dataclass(frozen=True)
class Scale:
    """A field's likely mean, and its likely RMS variation about that, which is always positive."""

    offset: float
    size: float


@lru_cache(maxsize=8)
def field_scales(statement: Statement) -> Mapping[str, Scale]:
    """Levels come from the values that conditions and guesses name; sizes from their spread and from the forcing."""
    generator = np.random.default_rng(0)
    points = {name: generator.uniform(*bounds, _SAMPLES) for name, bounds in statement.domain.items()}
    with np.errstate(all="ignore"):
        balances = [_Balance(statement, relation, points) for relation in statement.relations]
        offsets, sizes = {}, {}
        for name in statement.fields:
            levels = [balance.level(name) for balance in balances[len(statement.equations) :]]
            if name in statement.guess:
                guess = Kernel(statement, [statement.guess[name]], [*map(symbol, points)])(*points.values())[0]
                levels.append(np.broadcast_to(guess, _SAMPLES))
            values = _finite(np.concatenate([np.empty(0), *levels]))
            offsets[name] = float(values.mean()) if values.size else 0.0
            spread = float(values.std()) if values.size else 0.0
            sizes[name] = spread if spread > 1e-13 * abs(offsets[name]) else 0.0
        responses = [balance.response(offsets) for balance in balances]
    for balance, (forcing, gains) in zip(balances, responses):
        for name in balance.leading:
            if gains[name] > 0 and forcing / gains[name] > 1e-13 * abs(offsets[name]):
                sizes[name] = max(sizes[name], balance.limited(name, offsets, forcing / gains[name]))
    coupling = {name: [gains for _, gains in responses if gains.get(name, 0) > 0] for name in sizes}
    for _ in statement.fields:
        sizes = {name: size or _induced(name, sizes, coupling[name]) for name, size in sizes.items()}
    fallback = max(sizes.values()) or 1.0
    return {name: Scale(offsets[name], size or abs(offsets[name]) or fallback) for name, size in sizes.items()}


def _induced(name: str, sizes: Mapping[str, float], responses: list[dict[str, float]]) -> float:
    """The size at which a field balances the others in the relations that couple them."""
    balanced = [sum(gain * sizes[other] for other, gain in gains.items()) / gains[name] for gains in responses]
    return min(filter(None, balanced), default=0.0)


class _Balance:
    """One relation, sampled where it holds, with each field constant."""

    def __init__(self, statement: Statement, relation: Relation, points: Mapping[str, Floats]) -> None:
        self._statement = statement
        residual = localised(relation.residual)
        self._slots = slots(residual)
        self._points = [np.full(_SAMPLES, relation.fixed[c]) if c in relation.fixed else x for c, x in points.items()]
        unknowns = [slot.symbol for slot in self._slots]
        outputs = [relation.where, residual, *(partial(residual, unknown) for unknown in unknowns)]
        self._kernel = Kernel(statement, outputs, [*map(symbol, points), *unknowns])

    @property
    def leading(self) -> set[str]:
        """The fields that the relation mainly moves: those with its highest derivative, time first."""
        ranks = [(slot.order(TIME), len(slot.derivative)) for slot in self._slots]
        return {slot.field for slot, rank in zip(self._slots, ranks) if rank == max(ranks)}

    def level(self, name: str) -> Floats:
        """The constant values of a field that meet the relation, if it involves no other field."""
        if {slot.field for slot in self._slots} != {name}:
            return np.empty(0)
        for start in (0.0, 1.0, 1e3):
            value = np.full(_SAMPLES, start)
            for _ in range(60):
                residual, partials = self._evaluate({name: value})
                step = residual / sum((p for slot, p in zip(self._slots, partials) if not slot.derivative), 0 * value)
                value = value - step
                if not (np.abs(step) > 1e-9 * np.abs(value)).any():
                    break
            if (found := value[np.abs(step) <= 1e-6 * np.abs(value)]).size and np.isfinite(found).any():
                return found
        return np.empty(0)

    def response(self, offsets: Mapping[str, float]) -> tuple[float, dict[str, float]]:
        """The residual that the constant fields leave, and how much a unit variation of each field changes it."""
        residual, partials = self._evaluate({name: np.full(_SAMPLES, value) for name, value in offsets.items()})
        gains = {slot.field: 0.0 for slot in self._slots}
        for slot, values in zip(self._slots, partials):
            gains[slot.field] += _typical(values) * self._steepness(slot)
        return _typical(residual), gains

    def limited(self, name: str, offsets: Mapping[str, float], size: float) -> float:
        """A variation of at most that size, beyond which nonlinear terms would outweigh the forcing many times."""
        rest = {field: np.full(_SAMPLES, value) for field, value in offsets.items()}
        with np.errstate(all="ignore"):
            forcing = self._evaluate(rest)[0]
            for _ in range(_DECADES):
                moved = [self._evaluate(rest | {name: rest[name] + size * share})[0] for share in (0.1, -0.1)]
                if not min(_typical(residual - forcing) for residual in moved) > _typical(forcing):
                    break
                size /= 10
        return size

    def _steepness(self, slot: Slot) -> float:
        return prod(_WAVENUMBER / self._statement.length(name) for name in slot.derivative)

    def _evaluate(self, values: Mapping[str, Floats]) -> tuple[Floats, list[Floats]]:
        state = [np.zeros(_SAMPLES) if slot.derivative else values[slot.field] for slot in self._slots]
        where, *outputs = self._kernel(*self._points, *state)
        residual, *partials = (np.where(np.broadcast_to(where, _SAMPLES) > 0, part, np.nan) for part in outputs)
        return residual, partials


def localised(expression: Expr) -> Expr:
    """Integrals by their midpoint, and no convolutions: enough for magnitudes."""
    if not expression.has(Integral, Convolve):
        return expression
    if expression.func == Convolve:
        return sympy.S.Zero
    parts = [localised(part) for part in expression.args]
    if expression.func != Integral:
        return expression.func(*parts)
    integrand, bound, lower, upper = parts
    return (upper - lower) * integrand.xreplace({bound: (lower + upper) / 2})


def _finite(values: Floats) -> Floats:
    return values[np.isfinite(values)]


def _typical(values: Floats) -> float:
    """The mean magnitude, which a singular coefficient sways less than the RMS."""
    finite = _finite(values)
    return float(np.abs(finite).mean()) if finite.size else 0.0
