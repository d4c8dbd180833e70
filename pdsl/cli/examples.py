"""`pdsl examples`: the shipped equations."""

import json

from pdsl import equations
from pdsl.cli.terminal import columns
from pdsl.language.document import read_document


def catalogue() -> str:
    """A line for each shipped equation, with its name and its title, and then how to use one."""
    rows = []
    for name in equations.names():
        document = read_document(equations.path(name))
        rows.append((name, " ".join(str(document.get("name") or document.get("description", "")).split())))
    return f"{columns(rows)}\n\nPrint one with 'pdsl examples NAME', or solve it with 'pdsl solve NAME'."


def source_of(name: str) -> str:
    """The file, with the full path of its data, so that a copy works anywhere."""
    path = equations.path(name)
    data = path.with_suffix(".csv")
    text = path.read_text(encoding="utf-8").rstrip("\n")
    return text.replace(f"data: {data.name}", f"data: {json.dumps(str(data), ensure_ascii=False)}")
