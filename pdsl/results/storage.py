"""The parts of a solution, or of an unfinished solve, to and from the container.

The container is pdsl's NetCDF file: JSON metadata, and records, which each hold one object's settings and arrays. The
work is the solver's state, from which a solve is resumed. The companion is the second approximation that the fields
were checked against.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pdsl.compiler.mapped_field import in_user_coordinates, with_swept_domain
from pdsl.fields.base import Field, Record, restore
from pdsl.language.build import build_statement
from pdsl.language.coordinate_maps import CoordinateMap
from pdsl.language.cuts import with_cuts
from pdsl.language.errors import ProblemError
from pdsl.results.compression import expanded, record_of
from pdsl.results.container import Contents, read_container, reading, write_container
from pdsl.results.data import SolutionData
from pdsl.results.files import FilePath
from pdsl.results.fit_storage import fit_records, restore_fit
from pdsl.results.report import Report
from pdsl.results.sampling import Fields, Samples
from pdsl.results.work import Work, flattened, unflattened

_KIND = "solution"
_UNFINISHED = "unfinished solve"


def write_solution(target: Path, samples: Samples, solution: SolutionData) -> None:
    """Writes a solution's file. `samples` are for other programs: pdsl reads back only the records.

    The metadata hold the problem's source as "problem", the "report" of its checks, and as "work" the solver's state,
    whose arrays and fields are stored as records.
    """
    roles = {"fields": solution.fields, "companion": solution.companion or {}}
    fields = {f"{role}/{name}": field for role, own in roles.items() for name, field in own.items()}
    tree, records = _records(solution.work, fields, solution.report.tol)
    if solution.fit:
        records |= fit_records(solution.statement, solution.fit)
    metadata = {
        "problem": solution.statement.source,
        "report": vars(solution.report),
        "has_companion": solution.companion is not None,
        "work": tree,
    }
    write_container(target, Contents(_KIND, metadata, records), samples)


def write_unfinished(target: Path, problem: Mapping[str, Any], work: Work) -> None:
    """Keeps a solve that has no answer yet."""
    tree, records = _records(work, {}, None)
    samples = Samples({}, {}, {"status": "unfinished"})
    write_container(target, Contents(_UNFINISHED, {"problem": problem, "work": tree}, records), samples)


def read_solution(path: FilePath) -> SolutionData:
    """The solution in a file. Raises if the file holds only unfinished work."""
    _, _, solution = read_solve(path)
    if solution is None:
        raise ProblemError(f"{path} holds an unfinished solve, which has no answer yet. Resume it.")
    return solution


def read_solve(path: FilePath) -> tuple[Mapping[str, Any], Work, SolutionData | None]:
    """The problem's source, the work in hand, and the solution if there is one."""
    contents = read_container(path, _KIND, _UNFINISHED)
    with reading(path):
        metadata = contents.metadata
        records = contents.records
        source = metadata["problem"]
        field = cache(lambda name: restore(expanded(records[name])))  # the work may hold the solution's own fields
        work = unflattened(metadata["work"], records["work"], field) if "work" in metadata else {}
        if contents.kind == _UNFINISHED:
            return source, work, None
        statement, fit = restore_fit(source, records) if "fit" in records else (build_statement(source), None)
        saved = metadata["report"]
        sequences = {"history": tuple(map(tuple, saved["history"])), "notes": tuple(saved.get("notes", ()))}
        report = Report(**saved | sequences)

        def restored(role: str) -> Fields:
            return {name: field(f"{role}/{name}") for name in statement.fields}

        companion = restored("companion") if metadata["has_companion"] else None
        fields = restored("fields")
        if report.open_ends:  # the records are those of the fields on the box that was solved on
            statement = with_cuts(statement, report.open_ends["cuts"])
            mapping = CoordinateMap(statement, report.open_ends["stretches"], report.open_ends["gap"])
            statement = with_swept_domain(mapping, fields)
            fields, companion = (
                in_user_coordinates(mapping, fields),
                companion and in_user_coordinates(mapping, companion),
            )
        return source, work, SolutionData(statement, fields, companion, report, fit, work)


def _records(work: Work, fields: dict[str, Field], tol: float | None) -> tuple[Any, dict[str, Record]]:
    """The work as JSON, and the records of its arrays, of its fields and of those that are given.

    With a `tol`, the largest fields are compressed. A checkpoint has none, since it must be quick.
    """
    tree, arrays = flattened(work, fields)
    records = {name: record_of(field, tol) if tol else field.saved() for name, field in fields.items()}
    return tree, records | {"work": arrays}
