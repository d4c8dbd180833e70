"""The parts of a solution, or of an unfinished solve, to and from the container."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pdsl.fields.base import Field, Record, restore
from pdsl.language.build import build_statement
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.results.container import Contents, read_container, reading, write_container
from pdsl.results.files import FilePath
from pdsl.results.fit import FitResult
from pdsl.results.fit_storage import fit_records, restore_fit
from pdsl.results.report import Report
from pdsl.results.sampling import Fields, Samples
from pdsl.results.work import Work, flattened, unflattened

_KIND, _UNFINISHED = "solution", "unfinished solve"

Parts = tuple[Statement, Fields, Fields | None, Report, FitResult | None, Work]


def write_solution(target: Path, samples: Samples, parts: Parts) -> None:
    statement, fields, companion, report, fit, work = parts
    roles = {"fields": fields, "companion": companion or {}}
    tree, records = _records(work, {f"{role}/{name}": own[name] for role, own in roles.items() for name in own})
    records |= fit_records(statement, fit) if fit else {}
    metadata = {"problem": statement.source, "report": vars(report), "has_companion": companion is not None}
    write_container(target, Contents(_KIND, metadata | {"work": tree}, records), samples)


def write_unfinished(target: Path, problem: Mapping[str, Any], work: Work) -> None:
    tree, records = _records(work, {})
    samples = Samples({}, {}, {"status": "unfinished"})
    write_container(target, Contents(_UNFINISHED, {"problem": problem, "work": tree}, records), samples)


def read_solution(path: FilePath) -> Parts:
    _, _, parts = read_solve(path)
    if parts is None:
        raise ProblemError(f"{path} holds an unfinished solve, which has no answer yet. Resume it.")
    return parts


def read_solve(path: FilePath) -> tuple[Mapping[str, Any], Work, Parts | None]:
    """The problem's source, the work in hand, and the solution if there is one."""
    contents = read_container(path, _KIND, _UNFINISHED)
    with reading(path):
        metadata, records = contents.metadata, contents.records
        source, field = metadata["problem"], cache(lambda name: restore(records[name]))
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
        return source, work, (statement, restored("fields"), companion, report, fit, work)


def _records(work: Work, fields: dict[str, Field]) -> tuple[Any, dict[str, Record]]:
    tree, arrays = flattened(work, fields)
    return tree, {name: field.to_record() for name, field in fields.items()} | {"work": arrays}
