"""Output paths: checked before the work is done, and written whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pdsl.language.errors import ProblemError

FilePath = str | os.PathLike[str]

PICTURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg", ".jpeg")


def checked_output(path: FilePath, suffixes: Collection[str], inputs: Iterable[Path] = ()) -> Path:
    """The path, once it is known that a file of one of these types can be written there.

    `inputs` are the files that its contents come from, such as `Statement.inputs`.
    """
    target = Path(os.path.expanduser(path))
    with _explained(target):
        if target.is_dir():
            raise ProblemError(f"Cannot write {target}: it is a folder.")
        if target.suffix.lower() not in suffixes:
            raise ProblemError(f"Cannot write {target}: the name must end in one of {', '.join(suffixes)}.")
        refuse_input(target, inputs)
        if not target.parent.is_dir():
            raise ProblemError(f"Cannot write {target}: there is no folder {target.parent}.")
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise ProblemError(f"Cannot write {target}: it is read-only, or not a regular file.")
        _new_draft(target.resolve()).unlink()
    return target


def checked_folder(folder: Path, create: bool = False) -> Path:
    """The path, once it is known that it is a folder or can be made one."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise ProblemError(f"Cannot write into {folder}: it is a file, and no folder.")
    if create:
        with _explained(folder):
            folder.mkdir(exist_ok=True)
    return folder


def refuse_input(path: FilePath, inputs: Iterable[Path]) -> None:
    """Raises if the path is one of the input files, by whatever link, relative path or letter case."""
    target = Path(os.path.expanduser(path))
    for source in inputs:
        with suppress(OSError):  # one of the two does not exist
            if target.samefile(source):
                what = "an input" if target.name == source.name else f"the input {source.name}"
                raise ProblemError(f"Cannot write {target}: it is also {what}, which would be lost. Name another file.")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Gives a path to write to. That takes the target's place only once it is complete and on the disk."""
    with _explained(target):
        real = target.resolve()
        draft = _new_draft(real)
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(real, draft)
            os.replace(draft, real)
        finally:
            draft.unlink(missing_ok=True)


def _new_draft(target: Path) -> Path:
    """An empty hidden file beside the target, on the same disk so that it can be renamed."""
    # Not tempfile, whose files only their owner may read.
    draft = target.with_name(f".pdsl-{secrets.token_hex(6)}.part")
    draft.touch(exist_ok=False)
    return draft


@contextmanager
def _explained(target: Path) -> Iterator[None]:
    """Turns the system's refusal into an error that names the target."""
    try:
        yield
    except OSError as error:
        raise ProblemError(f"Cannot write {target}: {error.strerror or error}.") from error
