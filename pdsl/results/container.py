"""pdsl's one file format: NetCDF-4, for solutions and whatever else is made of JSON and arrays.

The root group holds samples for other programs. pdsl reads back only its own attributes and one subgroup, whose
variables hold all the records' arrays end to end: one those of floats, and one any of bytes.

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
from numpy.typing import NDArray

from pdsl.fields.base import Floats, Record
from pdsl.language.errors import ProblemError
from pdsl.numerics.memory import is_out_of_memory
from pdsl.results.files import FilePath, replacing
from pdsl.results.sampling import Samples

FORMAT_VERSION = 2  # which adds arrays of bytes, and shared ones. A file that has neither is of format 1.

Bytes = NDArray[np.uint8]

_GROUP = "pdsl-records"  # no field can have this name
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WORTH_SHARING = 1000  # numbers in an array that several records hold, as fields do their mesh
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

    index, numbers, raw = _index(contents.records)
    header = json.dumps({"kind": contents.kind, "metadata": contents.metadata, "records": index}, default=_plain)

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
        file.attrs["pdsl_format"] = FORMAT_VERSION if any("offsets" in entry for entry in index.values()) else 1
        file.attrs["pdsl_header"] = np.bytes_(header)
        file.attrs["pdsl_sha256"] = np.bytes_(_checksum(header.encode(), numbers, raw))
        group = file.create_group(_GROUP)
        group.dimensions = {"position": len(numbers)}
        group.create_variable("numbers", ("position",), data=numbers)
        if len(raw):
            group.dimensions["byte"] = len(raw)
            group.create_variable("bytes", ("byte",), data=raw)
    with replacing(target) as draft:
        draft.write_bytes(image.getvalue())  # a view of the buffer that outlives a failed write can crash Python 3.12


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
        stored = file[_GROUP]["numbers"], file[_GROUP].get("bytes", np.empty(0))
        if sum(part.nbytes for part in stored) > _MOST_COMPRESSION * source.stat().st_size:
            raise ValueError("its arrays are larger than it is")
        numbers = np.asarray(stored[0], dtype=np.float64)
        raw = np.asarray(stored[1], dtype=np.uint8)
        text = _as_bytes(file.attrs["pdsl_header"])
        if _checksum(text, numbers, raw).encode() != _as_bytes(file.attrs["pdsl_sha256"]):
            raise ValueError("its checksum does not match")
        header = json.loads(text)
        if header["kind"] not in (kind, *others):
            raise ProblemError(f"{source} holds a pdsl {header['kind']}, not a {kind}.")
        return Contents(header["kind"], header["metadata"], dict(_records(header["records"], numbers, raw)))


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


def _index(records: Mapping[str, Record]) -> tuple[dict[str, Any], Floats, Bytes]:
    """Each record's entry in the header, and all the arrays of floats and of bytes, end to end.

    An array follows the one before among the floats, unless the entry's `offsets` give its variable and its start.
    """
    index = {}
    parts: dict[str, list[Any]] = {"numbers": [], "bytes": []}
    lengths = dict.fromkeys(parts, 0)
    shared: dict[int, tuple[str, int]] = {}  # by the identity of an array
    for name, record in records.items():
        shapes = {key: np.shape(array) for key, array in record.arrays.items()}
        entry: dict[str, Any] = {"kind": record.kind, "settings": record.settings, "shapes": shapes}
        for key, array in record.arrays.items():
            variable = "bytes" if np.asarray(array).dtype == np.uint8 else "numbers"
            place = shared.get(id(array), (variable, lengths[variable]))
            if id(array) in shared or variable == "bytes":
                entry.setdefault("offsets", {})[key] = place
            if id(array) not in shared:
                parts[variable].append(np.ravel(array))
                lengths[variable] += np.size(array)
            if np.size(array) >= _WORTH_SHARING:
                shared[id(array)] = place
        index[name] = entry
    numbers = np.concatenate([*parts["numbers"], np.zeros(1)])  # never empty: NetCDF reads a length of 0 as unlimited
    return index, numbers, np.concatenate([*parts["bytes"], np.empty(0, np.uint8)])


def _records(index: Mapping[str, Any], numbers: Floats, raw: Bytes) -> Iterator[tuple[str, Record]]:
    """Cuts the floats and the bytes back into the records that the index lists."""
    variables: dict[str, Any] = {"numbers": numbers, "bytes": raw}
    position = 0
    for name, entry in index.items():
        arrays = {}
        offsets = entry.get("offsets", {})
        for key, shape in entry["shapes"].items():
            variable, start = offsets.get(key, ("numbers", position))
            arrays[key] = variables[variable][start : start + math.prod(shape)].reshape(shape)
            position += 0 if key in offsets else math.prod(shape)
        yield name, Record(entry["kind"], entry["settings"], arrays)


def _checksum(header: bytes, numbers: Floats, raw: Bytes) -> str:
    digest = hashlib.sha256(header)
    digest.update(np.ascontiguousarray(numbers, "<f8").data)
    digest.update(raw.data)
    return digest.hexdigest()


def _as_bytes(attribute: str | bytes) -> bytes:
    return attribute.encode() if isinstance(attribute, str) else bytes(attribute)


def _storable(text: str) -> str:
    """The text without what HDF5 cannot hold in a string."""
    return text.replace("\0", " ").encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    """What `json` is to write for a mapping or an array."""
    return dict(value) if isinstance(value, Mapping) else value.tolist()
