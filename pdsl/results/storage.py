"""The parts of a solution, to and from the container."""

from pathlib import Path

from pdsl.fields.base import restore
from pdsl.language.build import build_statement
from pdsl.language.statement import Statement
from pdsl.results.container import Contents, read_container, reading, write_container
from pdsl.results.files import FilePath
from pdsl.results.fit import Fit
from pdsl.results.fit_storage import fit_records, restore_fit
from pdsl.results.report import Report
from pdsl.results.sampling import Fields, Samples

_KIND = "solution"


def write_solution(
    target: Path,
    samples: Samples,
    statement: Statement,
    fields: Fields,
    companion: Fields | None,
    report: Report,
    fit: Fit | None,
) -> None:
    roles = {"fields": fields, "companion": companion or {}}
    records = {f"{role}/{name}": field.to_record() for role, group in roles.items() for name, field in group.items()}
    records |= fit_records(statement, fit) if fit else {}
    metadata = {"problem": statement.source, "report": vars(report), "has_companion": companion is not None}
    write_container(target, Contents(_KIND, metadata, records), samples)


def read_solution(path: FilePath) -> tuple[Statement, Fields, Fields | None, Report, Fit | None]:
    contents = read_container(path, _KIND)
    with reading(path):
        metadata = contents.metadata
        source, records = metadata["problem"], contents.records
        statement, fit = restore_fit(source, records) if "fit" in records else (build_statement(source), None)
        report = Report(**metadata["report"] | {"history": tuple(map(tuple, metadata["report"]["history"]))})

        def restored(role: str) -> Fields:
            return {name: restore(contents.records[f"{role}/{name}"]) for name in statement.fields}

        companion = restored("companion") if metadata["has_companion"] else None
        return statement, restored("fields"), companion, report, fit
