"""Which files a problem was read from, so that none of its results is written over them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_read: ContextVar[list[Path] | None] = ContextVar("files read", default=None)


@contextmanager
def recording(known: Iterable[Path] = ()) -> Iterator[list[Path]]:
    """The files that are read inside, after the known ones and those of an enclosing recording."""
    files = [*(_read.get() or ()), *known]
    token = _read.set(files)
    try:
        yield files
    finally:
        _read.reset(token)


def note_read(path: Path) -> None:
    """Adds a file to the current recording, if there is one."""
    if (files := _read.get()) is not None:
        files.extend(files_of(path))


def files_of(*sources: Any) -> tuple[Path, ...]:
    """The files behind paths and opened xarray Datasets, in a form that outlasts a change of folder."""
    paths = (getattr(source, "encoding", {}).get("source") if hasattr(source, "dims") else source for source in sources)
    return tuple(Path(os.path.realpath(os.path.expanduser(p))) for p in paths if isinstance(p, str | os.PathLike))
