"""pdsl's one file format: NetCDF-4, for solutions and whatever else is made of JSON and arrays.

The root group holds samples for other programs. pdsl reads back only its own attributes and one subgroup, whose one
variable is all the records' arrays end to end.

A record is one stored object, such as a field: its kind, its settings as JSON, and its named arrays. Samples are the
fields' values on a grid.
"""

import hashlib
import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pdsl.fields.base import Floats, Record
from pdsl.language.errors import ProblemError
from pdsl.numerics.memory import is_out_of_memory
from pdsl.results.files import FilePath, replacing
from pdsl.results.sampling import Samples

FORMAT_VERSION = 1

_GROUP = "pdsl-records"  # no field can have this name
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MOST_COMPRESSION = 1000  # no zlib stream unpacks to more: beyond it, a file only claims a size to exhaust memory


@dataclass(frozen=True)
class Contents:
    """`kind` says what the file holds, such as "solution". `metadata` is JSON."""

    kind: str
    metadata: Mapping[str, Any]
    records: Mapping[str, Record]


def write_container(target: Path, contents: Contents, samples: Samples) -> None:
    """Writes the file whole, or leaves it as it was.

    The attribute "pdsl_header" is JSON: the kind, the metadata, and each record's settings and the shapes of its
    arrays. "pdsl_sha256" is a checksum of that and of the numbers.
    """
    import h5netcdf

    index = {
        name: {"kind": r.kind, "settings": r.settings, "shapes": {key: np.shape(a) for key, a in r.arrays.items()}}
        for name, r in contents.records.items()
    }
    header = json.dumps({"kind": contents.kind, "metadata": contents.metadata, "records": index}, default=_plain)
    arrays = [np.ravel(array) for record in contents.records.values() for array in record.arrays.values()]
    numbers = np.concatenate([*arrays, np.zeros(1)])  # never empty: NetCDF reads a length of 0 as unlimited

    # Built in memory, since HDF5 does not recover from a full disk.
    image = io.BytesIO()
    with h5netcdf.File(image, "w") as file:
        file.dimensions = {name: len(axis) for name, axis in samples.axes.items()}
        for name, axis in samples.axes.items():
            file.create_variable(name, (name,), data=axis).attrs.update(samples.attributes_of(name))
        for name, (over, values) in samples.variables.items():
            file.create_variable(name, over, data=values, fillvalue=np.nan).attrs.update(samples.attributes_of(name))
        for name, value in samples.attributes.items():
            if value != "":
                file.attrs[name] = _storable(value) if isinstance(value, str) else value
        file.attrs["pdsl_format"] = FORMAT_VERSION
        file.attrs["pdsl_header"] = np.bytes_(header)
        file.attrs["pdsl_sha256"] = np.bytes_(_checksum(header.encode(), numbers))
        group = file.create_group(_GROUP)
        group.dimensions = {"position": len(numbers)}
        group.create_variable("numbers", ("position",), data=numbers)
    with replacing(target) as draft:
        draft.write_bytes(image.getvalue())


def read_container(path: FilePath, kind: str, *others: str) -> Contents:
    """Reads a file's metadata and records, after checking its format and its checksum.

    The file must hold this kind of contents, or one of the others.
    """
    import h5py

    source = Path(os.path.expanduser(path))
    _check_signature(source)
    with reading(source), h5py.File(source, "r", locking=False) as file:
        if "pdsl_format" not in file.attrs:
            raise ProblemError(f"{source} was not saved by pdsl.")
        if (version := int(np.asarray(file.attrs["pdsl_format"]).item())) > FORMAT_VERSION:
            raise ProblemError(
                f"{source} has format {version}, and this pdsl reads up to format {FORMAT_VERSION}. Upgrade pdsl."
            )
        stored = file[_GROUP]["numbers"]
        if stored.nbytes > _MOST_COMPRESSION * source.stat().st_size:
            raise ValueError("its arrays are larger than it is")
        numbers = np.asarray(stored, dtype=np.float64)
        text = _as_bytes(file.attrs["pdsl_header"])
        if _checksum(text, numbers).encode() != _as_bytes(file.attrs["pdsl_sha256"]):
            raise ValueError("its checksum does not match")
        header = json.loads(text)
        if header["kind"] not in (kind, *others):
            raise ProblemError(f"{source} holds a pdsl {header['kind']}, not a {kind}.")
        return Contents(header["kind"], header["metadata"], dict(_records(header["records"], numbers)))


def stored_kind(path: FilePath) -> str | None:
    """The kind of contents that a file declares, unchecked. None if it cannot be told, which reading will explain."""
    import h5py

    with suppress(ProblemError), reading(path), h5py.File(os.path.expanduser(path), "r", locking=False) as file:
        return json.loads(_as_bytes(file.attrs["pdsl_header"]))["kind"]
    return None


@contextmanager
def reading(path: FilePath) -> Iterator[None]:
    """Reports whatever goes wrong in making sense of a file's contents as damage to the file."""
    try:
        yield
    except (OSError, LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        if is_out_of_memory(error):  # which says nothing about the file
            raise
        raise ProblemError(f"{path} is damaged and cannot be loaded ({error}).") from error


def _check_signature(source: Path) -> None:
    """Raises unless the file can be read and begins as HDF5 does, so that the library is not asked about others."""
    try:
        with source.open("rb") as file:
            start = file.read(len(_SIGNATURE))
    except OSError as error:
        raise ProblemError(f"Cannot read {source}: {error.strerror}.") from error
    if start != _SIGNATURE:
        hint = " An equation file is read by pdsl.Problem.load." if source.suffix in (".yaml", ".yml") else ""
        raise ProblemError(f"{source} was not saved by pdsl, or is damaged: it is not a NetCDF-4 file.{hint}")


def _records(index: Mapping[str, Any], numbers: Floats) -> Iterator[tuple[str, Record]]:
    """Cuts the one array of numbers back into the records that the index lists."""
    for name, entry in index.items():
        arrays = {}
        for key, shape in entry["shapes"].items():
            array, numbers = np.split(numbers, [math.prod(shape)])
            arrays[key] = array.reshape(shape)
        yield name, Record(entry["kind"], entry["settings"], arrays)


def _checksum(header: bytes, numbers: Floats) -> str:
    return hashlib.sha256(header + numbers.astype("<f8").tobytes()).hexdigest()


def _as_bytes(attribute: str | bytes) -> bytes:
    return attribute.encode() if isinstance(attribute, str) else bytes(attribute)


def _storable(text: str) -> str:
    """The text without what HDF5 cannot hold in a string."""
    return text.replace("\0", " ").encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    """What `json` is to write for a mapping or an array."""
    return dict(value) if isinstance(value, Mapping) else value.tolist()
