"""`pdsl examples`: the shipped equations."""

from pdsl import equations
from pdsl.cli.terminal import columns
from pdsl.language.document import read_document


def catalogue() -> str:
    rows = []
    for name in equations.names():
        document = read_document(equations.path(name))
        rows.append((name, " ".join(str(document.get("name") or document.get("description", "")).split())))
    return f"{columns(rows)}\n\nPrint one with 'pdsl examples NAME', or solve it with 'pdsl solve NAME'."


def source_of(name: str) -> str:
    return equations.path(name).read_text(encoding="utf-8").rstrip("\n")
