"""How much memory this process can take without swapping or being killed, and how much of it a solve plans for."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_SHARE = 0.5  # of what is available. The rest is for temporaries that a plan leaves out, and for other programs.
_ASSUMED = 4e9  # bytes available, where the system does not say
_LEAST_GB = 0.05  # enough for small problems, which are worth trying on a machine that is full

# How torch, CUDA, C++, SuperLU, the system and its loader of libraries say that an allocation failed.
_FAILED_ALLOCATION = re.compile(
    r"out of memory|(can't|cannot|unable to) allocate|not enough memory|bad_alloc|malloc fails|failed to map segment",
    re.I,
)

# For each version of Linux's control groups: its name in /proc/self/cgroup, its folder, the files of its limits and
# of its usage, and the entry of memory.stat for cached files, which count as usage but give way.
_CONTROL_GROUPS = (
    ("", "sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", "inactive_file"),
    ("memory", "sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
)


def default_limit_gb() -> float:
    """What a solve may plan for, unless it is given a limit. It has two digits, since messages quote it."""
    return max(float(f"{_SHARE * available_bytes() / 1e9:.2g}"), _LEAST_GB)


def available_bytes(root: Path = Path("/")) -> float:
    """The least of what the machine has free, what a container leaves, and what `ulimit -v` leaves.

    `root` is the folder that holds proc and sys.
    """
    return max(min(_of_machine(root), *_of_control_groups(root), _of_address_space(root)), 0.0)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means a failed allocation. Libraries raise general types for it, so its text is searched."""
    general = isinstance(error, RuntimeError | OSError | ImportError)
    return isinstance(error, MemoryError) or (general and bool(_FAILED_ALLOCATION.search(str(error))))


def _of_machine(root: Path) -> float:
    """The bytes that the machine has free for a new program."""
    if (kilobytes := _number(root / "proc/meminfo", "MemAvailable:")) is not None:
        return 1024 * kilobytes
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size
        return float(status[2]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else _ASSUMED
    with suppress(ValueError, OSError):  # macOS and the BSDs tell only what is installed, of which half may be in use
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    return _ASSUMED


def _of_control_groups(root: Path) -> Iterator[float]:
    """The bytes that each limit of a container leaves."""
    for folder, limit, usage, cached in _limits_of_control_groups(root):
        yield limit - (_number(folder / usage) or 0) + (_number(folder / "memory.stat", f"{cached} ") or 0)


@cache
def _limits_of_control_groups(root: Path) -> list[tuple[Path, float, str, str]]:
    """The folder, the limit and the two names of usage of each limited group that holds this process.

    They are looked for once, which takes a millisecond.
    """
    entries = (line.split(":", 2) for line in _text(root / "proc/self/cgroup").splitlines())
    groups = {name: Path(path.lstrip("/")) for _, names, path in entries for name in names.split(",")}
    found = []
    for name, mount, limits, usage, cached in _CONTROL_GROUPS:
        group = groups.get(name, Path())
        for folder in (root / mount / part for part in (group, *group.parents)):
            found += [(folder, limit, usage, cached) for file in limits if (limit := _number(folder / file))]
    return found


def _of_address_space(root: Path) -> float:
    """The bytes that `ulimit -v` leaves."""
    limit = _number(root / "proc/self/limits", "Max address space")
    return float("inf") if limit is None else limit - 1024 * (_number(root / "proc/self/status", "VmSize:") or 0)


def _number(path: Path, label: str = "") -> float | None:
    """The number after a label that begins a line. None if there is none, as for "max" and "unlimited"."""
    for line in _text(path).splitlines():
        if line.startswith(label):
            with suppress(ValueError, IndexError):
                return float(line.removeprefix(label).split()[0])
    return None


def _text(path: Path) -> str:
    """The file's text, or nothing if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return ""
