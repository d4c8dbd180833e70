"""The shipped library of equation files."""

import os
from pathlib import Path

from pdsl.language.errors import ProblemError, suggestion

_FOLDER = Path(__file__).resolve().parent


def names() -> list[str]:
    return sorted(name.removesuffix(".yaml") for name in os.listdir(_FOLDER) if name.endswith(".yaml"))


def path(name: str) -> Path:
    if name not in names():
        raise ProblemError(f"there is no shipped equation '{name}'.{suggestion(name, names())}")
    return _FOLDER / f"{name}.yaml"
