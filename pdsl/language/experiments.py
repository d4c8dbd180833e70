"""The readings, sorted into experiments and checked against the problem.

Readings are measured values. An experiment is the set of rows that share their `settings`: the values of the columns
that set parameters, or that choose among unknowns with a value for each experiment. `statement.placing` names the
unknowns that set a bound or a place, so that the statement must be built again when they change.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from sympy import Expr

from pdsl.language import limits
from pdsl.language.build import lower_statement
from pdsl.language.calculus import dependence
from pdsl.language.each import grouping_columns, label_of, members_for
from pdsl.language.errors import ProblemError, outside
from pdsl.language.headers import advice_on_columns
from pdsl.language.readings import MODE, Floats, Readings
from pdsl.language.scope import Scope
from pdsl.language.statement import NEARNESS, Frozen, Statement
from pdsl.language.symbols import Integral

_OF_MODES = "mode#"  # no name of the user's can be spelt so


@dataclass(frozen=True, eq=False)
class Observed:
    """One column's readings in one experiment. `rows` are their places in the data.

    `points` has an array for each coordinate that is needed. Those and `values` have an entry for each reading.
    """

    name: str
    expression: Expr
    rows: NDArray[np.intp]
    points: Mapping[str, Floats]
    values: Floats
    given: Mapping[str, Floats] = field(default_factory=dict)  # the columns that its noise mentions, and any of modes

    @property
    def modes(self) -> NDArray[np.intp]:
        """In an eigenproblem, the number of each reading's mode, from 1 for the eigenvalue nearest to zero. Else 1."""
        return self.given[_OF_MODES].astype(np.intp) if _OF_MODES in self.given else np.ones(len(self.rows), np.intp)

    def only(self, kept: NDArray[np.bool_]) -> "Observed":
        """The readings that are flagged."""
        points = {name: values[kept] for name, values in self.points.items()}
        given = {name: values[kept] for name, values in self.given.items()}
        return replace(self, rows=self.rows[kept], points=points, values=self.values[kept], given=given)


@dataclass(frozen=True, eq=False)
class Experiment:
    """One set of `settings`, the problem with those values, and the readings that were taken under them."""

    settings: Mapping[str, float]
    statement: Statement
    observed: tuple[Observed, ...]


@lru_cache(maxsize=2)
def experiments(statement: Statement) -> tuple[Experiment, ...]:
    """One for each combination of the parameters that the data set. Raises ProblemError for a faulty row."""
    data = statement.data
    assert data is not None
    if not statement.observed:
        hints = advice_on_columns(list(statement.fields), data.unused)
        raise ProblemError(f"no column of the data is named after a field or a defined name.{hints}")
    filled = {name: ~np.isnan(data.columns[name]) for name in statement.observed}
    if empty := [name for name, flags in filled.items() if not flags.any()]:
        raise ProblemError(f"the column {empty[0]} of the data holds no readings. Fill it in, or remove it.")
    found = []
    for settings, rows in _groups(statement, data, np.flatnonzero(np.any(list(filled.values()), axis=0))):
        try:
            own = with_settings(statement, settings)
        except ProblemError as error:
            raise data.fault(error.reason, rows[0]) from None
        columns = [(name, rows[flags[rows]]) for name, flags in filled.items()]
        found.append(Experiment(settings, own, tuple(_observed(own, data, *item) for item in columns if len(item[1]))))
    return tuple(found)


def with_settings(statement: Statement, settings: Mapping[str, float]) -> Statement:
    """The statement with these values of its parameters, and of the columns that choose among its unknowns.

    An unknown with a value for each experiment is written out as several, of which `members_for` picks this
    experiment's. The statement is then built again from its `source`, the keys of the equation file.
    """
    if not settings:
        return statement
    assert statement.data
    declared = statement.source["parameters"]
    values = {name: repr(value) for name, value in settings.items() if name in declared}
    labels = {name: label_of(statement.data, name, value) for name, value in settings.items()}
    parameters = {**declared, **values, **members_for(statement.source, labels)}
    return lower_statement(Scope({**statement.source, "parameters": parameters, "data": statement.data}))


def at_values(statement: Statement, values: Mapping[str, object]) -> Statement:
    """The statement with these values of its unknowns: a number for a constant, and an expansion for a function.

    An expansion is the cosine series that stands for an unknown function. The constants become the new guesses.
    """
    constants = {name: float(value) for name, value in values.items() if isinstance(value, float | int)}
    expansions = Frozen({name: value for name, value in values.items() if name not in constants})
    declared = statement.source["unknowns"]
    moved = {name: {**declared[name], "guess": repr(value)} for name, value in constants.items()}
    source = {**statement.source, "unknowns": {**declared, **moved}}
    if statement.placing or statement.moving:  # a solution's domain is the one that its bounds swept
        return replace(lower_statement(Scope({**source, "data": statement.data})), expansions=expansions)
    parameters = Frozen({**statement.parameters, **constants})
    return replace(statement, source=source, parameters=parameters, expansions=expansions)


def _groups(
    statement: Statement, data: Readings, rows: NDArray[np.intp]
) -> Iterator[tuple[dict[str, float], NDArray[np.intp]]]:
    """Each combination of parameters in the data, with the rows that have it."""
    separating = [*statement.source.get("parameters", ()), *grouping_columns(statement.source)]
    names = [name for name in data.columns if name in separating]
    if not names:
        yield {}, rows
        return
    table = np.column_stack([_complete(data, name, rows) for name in names])
    distinct, which = np.unique(table, axis=0, return_inverse=True)
    if len(distinct) > limits.EXPERIMENTS:
        raise ProblemError(
            f"the values under {', '.join(names)} make {len(distinct):,} experiments, past the limit of "
            f"{limits.EXPERIMENTS}. If that is a record over time, give it under 'tables'."
        )
    for index, values in enumerate(distinct):
        yield dict(zip(names, values.tolist())), rows[which.ravel() == index]


def _complete(data: Readings, name: str, rows: NDArray[np.intp]) -> Floats:
    """A column's values in these rows, none of which may be missing."""
    values = data.columns[name][rows]
    if np.isnan(values).any():
        raise data.fault(f"this row has a reading, but no {name}.", rows[np.isnan(values).argmax()])
    return values


def _observed(statement: Statement, data: Readings, name: str, rows: NDArray[np.intp]) -> Observed:
    """The readings of one column in these rows, with the coordinates that they need."""
    expression = Scope(statement.source).expression(name)
    needed = {*dependence(expression, statement.coordinates, statement.fields)}
    needed |= {atom.name for atom in statement.noise[name].free_symbols} if name in statement.noise else set()
    points = {}
    for coordinate, (lower, upper) in statement.domain.items():
        if coordinate not in needed:
            continue
        if coordinate not in data.columns:
            near = advice_on_columns([coordinate], data.unused)
            where = "" if expression.has(Integral) else " For one fixed place, observe a defined name instead."
            raise ProblemError(f"{name} depends on {coordinate}, but the data have no such column.{near or where}")
        values = _complete(data, coordinate, rows)
        points[coordinate] = values if statement.placing else np.clip(values, lower, upper)
        if (beyond := np.abs(values - points[coordinate]) > NEARNESS * (upper - lower)).any():
            message = outside(coordinate, values[beyond][0], lower, upper)
            raise data.fault(f"{message} Widen the domain, or remove the row.", rows[beyond.argmax()])
    known = {*statement.domain, *statement.parameters, name}
    given = {column: _complete(data, column, rows) for column in data.columns if column in needed - known}
    if statement.eigenvalue:
        given[_OF_MODES] = _mode_numbers(data, rows, has_places=bool(points))
    return Observed(name, expression, rows, points, data.columns[name][rows], given)


def _mode_numbers(data: Readings, rows: NDArray[np.intp], has_places: bool) -> Floats:
    """The mode that each of these readings is of. Without a column for that, it is the first, if that is clear."""
    if MODE not in data.columns:
        if len(rows) > 1 and not has_places:
            raise ProblemError(f"say which mode each reading is of, in a column '{MODE}' that counts them from 1.")
        return np.ones(len(rows))
    numbers = _complete(data, MODE, rows)
    if (faulty := (numbers < 1) | (numbers != numbers.round()) | (MODE in data.labels)).any():
        message = f"'{MODE}' counts the modes by whole numbers, from 1 for the eigenvalue that is nearest to zero."
        raise data.fault(message, rows[faulty.argmax()])
    return numbers
