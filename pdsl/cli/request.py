"""What `pdsl solve` is asked to print and to write, checked before the solve so that no fault shows only after it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from sympy import Expr, flatten

from pdsl.cli.options import assignments
from pdsl.compiler.evaluation import coordinates_of, defined, evaluate
from pdsl.language.build import parse_complex, parse_components, parse_expression
from pdsl.language.errors import ProblemError
from pdsl.language.names import INFINITY_NAMES
from pdsl.language.printing import place_text
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, jet_variables
from pdsl.results.export import checked_target
from pdsl.results.files import PICTURE_SUFFIXES, checked_output
from pdsl.results.points import checked_place, checked_points
from pdsl.results.vtk import VTK_SUFFIXES


class Query(NamedTuple):
    """An expression, a place, and the method of `Quantity` that reads it there: read, max or min."""

    text: str
    place: dict[str, float]
    method: str = "read"


@dataclass(frozen=True)
class Request:
    """What is wanted of the solution. The `exported` expressions go into the output beside the fields."""

    queries: Sequence[Query]
    output: Path | None
    plot: Path | None
    exported: Sequence[str] = ()

    @classmethod
    def checked(
        cls,
        statement: Statement,
        at: Sequence[str],
        expressions: Sequence[str],
        extremes: Mapping[str, Sequence[str]],
        output: str | None,
        plot: str | None,
    ) -> Self:
        """The request in the options, once every fault that can be found before the solve is ruled out.

        `at` has the texts of `--at`, `expressions` those of `--expr`, and `extremes` those for "max" and for "min". If
        there is an output file and no place, an expression that varies is exported, and not printed.
        """
        places = [_place(statement, text) for text in at]
        target = None if output is None else checked_target(statement, output, {})
        exported = [text for text in expressions if target and not places and _varies(statement, text, target)]
        printed = [text for text in expressions if text not in exported]
        peaks = [Query(text, place, how) for how in extremes for text in extremes[how] for place in places or [{}]]
        for query in peaks:
            parse_expression(statement, query.text)
        values = _queries(statement, places, printed) if printed or not peaks else ()
        return cls([*values, *peaks], target, None if plot is None else _checked_plot(statement, plot), exported)


def _varies(statement: Statement, text: str, target: Path) -> bool:
    """Whether an expression depends on a coordinate. For a VTK file it may be a vector or a tensor."""
    is_tensor_allowed = target.suffix.lower() in VTK_SUFFIXES and not statement.complex_fields
    parts = flatten([parse_components(statement, text)]) if is_tensor_allowed else [_magnitude(statement, text)]
    return any(coordinates_of(statement, part) for part in parts)


def _magnitude(statement: Statement, text: str) -> Expr:
    """An expression that has a value wherever the text does, which may be complex."""
    real, imaginary = parse_complex(statement, text)
    return real if imaginary == 0 else real**2 + imaginary**2


def is_animation(plot: Path | None) -> bool:
    return plot is not None and plot.suffix.lower() == ".gif"


def _checked_plot(statement: Statement, plot: str) -> Path:
    """The path, once it is known that this kind of picture can be made and written."""
    if is_animation(target := checked_output(plot, (*PICTURE_SUFFIXES, ".gif"), statement.inputs)):
        from pdsl.results.plots.animation import moving_coordinate

        moving_coordinate(statement.coordinates, statement.family)
    return target


def _place(statement: Statement, text: str) -> dict[str, float]:
    """The coordinates in one `--at`, whose values may be constant expressions."""
    place = {}
    for name, value in assignments("--at", [text]).items():
        if name in statement.infinite and value.lstrip("+-") in INFINITY_NAMES:
            place[name] = -math.inf if value.startswith("-") else math.inf
            continue
        expression = parse_expression(statement, value)
        if jet_variables(expression) or coordinates_of(statement, expression):
            raise ProblemError(f"--at needs a constant for {name}, not '{value}'.")
        place[name] = float(evaluate(statement, expression, {}, {}))
    return checked_place(statement, place)


def _queries(statement: Statement, places: Sequence[dict[str, float]], texts: Sequence[str]) -> Iterator[Query]:
    """Each expression at each place, or once if it is a constant. With no expression, each field that a place fixes."""
    asked = {text: _magnitude(statement, text) for text in texts}
    constant = [text for text, expression in asked.items() if not coordinates_of(statement, expression)]
    for text in constant:
        yield _query(statement, text, asked.pop(text), {})
    for text, expression in asked.items():
        for place in places or [{}]:
            yield _query(statement, text, expression, place)
    for place in places if not asked else []:
        placed = [name for name, coordinates in statement.fields.items() if set(coordinates) <= set(place)]
        for whole, name in {statement.whole_field(name): name for name in placed or statement.fields}.items():
            yield _query(statement, whole, JetVariable(name).symbol, place)


def _query(statement: Statement, text: str, expression: Expr, place: dict[str, float]) -> Query:
    """The query, once it is known to have a value."""
    try:
        points = checked_points(statement, expression, text, place)
    except ProblemError as error:
        example = ",".join(f"{name}=..." for name in coordinates_of(statement, expression))
        raise ProblemError(f"{error} Use --at {example}") from None
    if not defined(statement, expression, points):
        reason = "a region removes" if statement.mesh is None else "is outside the mesh"
        raise ProblemError(f"'{text}' has no value at {place_text(place) or 'that place'}, which {reason}.")
    return Query(text, place)
