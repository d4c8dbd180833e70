"""What the key `noise` declares: the standard deviation of each column of measurements, or that it holds counts.

An unknown is a constant or a function that is fitted to data, and a `Series` is such a function's expansion. The
`scope` holds the problem's declared names and works out their values.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.language.environment import Environment
from pdsl.language.errors import ProblemError, blaming, suggestion
from pdsl.language.headers import advice_on_columns
from pdsl.language.quantities import columns_in_noise, names_poisson
from pdsl.language.readings import Readings
from pdsl.language.symbols import Series, jet_variables, nonlocal_terms, symbol
from pdsl.language.text import origin_of

_ROUNDING = 1e-6  # by which a count may miss a whole number


def read_noise(scope: Environment, observed: tuple[str, ...]) -> dict[str, Expr]:
    """Each column's deviation, in which the column's own symbol stands for the fitted value."""
    stated = scope.source.get("noise", {})
    observable = [name for name, kind in scope.names.kinds.items() if kind in ("field", "defined name")]
    observable += [scope.names.eigenvalue] if scope.names.eigenvalue else []
    real_fields = [name for name in scope.names.fields if name in observable]
    texts = stated if isinstance(stated, Mapping) else dict.fromkeys(observed or real_fields, stated)
    noise = {}
    for name, text in texts.items():
        if name not in (observed or observable):
            hint = suggestion(name, observed or observable) or f" Choose from {', '.join(observed or observable)}."
            raise ProblemError(f"'{name}' in 'noise' is not an observed column.{hint}", origin_of(name))
        if names_poisson(text, scope.names.kinds):
            noise[str(name)] = sympy.sqrt(symbol(name))
            _check_counts(scope.source.get("data"), name)
            continue
        with blaming(origin_of(text)):
            given = columns_in_noise(text, scope.names.kinds)
            data = scope.source.get("data")
            if data is None and given:  # without their columns there are no deviations, and nothing to weigh
                continue
            if data and (absent := [column for column in given if column not in data.columns]):
                hint = suggestion(absent[0], scope.names.kinds) or advice_on_columns(absent, data.unused)
                raise ProblemError(f"'{absent[0]}' is neither a declared name nor a column of the data.{hint}")
            noise[str(name)] = _deviation(scope, text, name, given)
    return noise


def counted_columns(source: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """Those of these columns whose readings are counts, by `noise: poisson`."""
    stated = source.get("noise", "")
    declared = [name for key in ("parameters", "unknowns", "define") for name in source.get(key, ())]
    texts = stated if isinstance(stated, Mapping) else dict.fromkeys(names, stated)
    return [name for name in names if names_poisson(texts.get(name, ""), declared)]


def _check_counts(data: Readings | None, column: str) -> None:
    """Raises ProblemError, with its row, for a reading that is no count."""
    if data is not None and column in data.columns:
        values = data.columns[column]
        if (faulty := (values < 0) | (np.abs(values - values.round()) > _ROUNDING)).any():
            message = f"Poisson's noise is that of whole counts, and this {column} is {values[faulty][0]:g}."
            advice = f"For scaled counts, state 'noise: a*sqrt({column})', where a may be an unknown."
            raise data.fault(f"{message} {advice}", int(faulty.argmax()))


def _deviation(scope: Environment, text: str, column: str, given: list[str]) -> Expr:
    """The noise of one column, as an expression of its fitted value and of the `given` columns of the data."""
    deviation = scope.expression(text, frozenset([column, *given]))
    names = {atom.name for atom in deviation.free_symbols}
    if jet_variables(deviation) or nonlocal_terms(deviation):
        raise ProblemError(
            f"the noise of {column} may depend on the fitted value of {column}, but on no other field. "
            f"Give it column by column, as in 'noise: {{{column}: 0.05*{column}}}'."
        )
    if deviation.has(Series):
        raise ProblemError("the noise may hold unknown constants, but no unknown function.")
    value = None if column in names else scope.value(deviation)
    if value is not None and not value > 0:
        if names.isdisjoint(scope.source.get("unknowns", ())):
            raise ProblemError("the noise must be positive. Leave 'noise' out, and it is estimated.")
        raise ProblemError("the noise must be positive at the guesses of its unknowns. Give other guesses.")
    return deviation
