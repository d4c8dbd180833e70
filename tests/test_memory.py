"""The memory that is available, read from a made-up /proc and /sys."""

import pytest

from pdsl.numerics import memory

MACHINE = {"proc/meminfo": "MemTotal: 32000000 kB\nMemFree: 1000 kB\nMemAvailable: 8000000 kB\n"}
SYSTEMS = {
    "no container": ({}, 8.192e9),
    "a container without a limit": ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}, 8.192e9),
    "a container, whose cached files give way": (
        {
            "proc/self/cgroup": "0::/\n",
            "sys/fs/cgroup/memory.max": "2000000000\n",
            "sys/fs/cgroup/memory.current": "900000000\n",
            "sys/fs/cgroup/memory.stat": "anon 1\ninactive_file 400000000\n",
        },
        1.5e9,
    ),
    "a limit on an outer group": (
        {
            "proc/self/cgroup": "0::/jobs/one\n",
            "sys/fs/cgroup/jobs/one/memory.max": "max\n",
            "sys/fs/cgroup/jobs/memory.high": "3000000000\n",
        },
        3e9,
    ),
    "version 1, mounted without the group's path": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/a\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "250000000\n",
        },
        0.75e9,
    ),
    "ulimit -v": (
        {"proc/self/limits": "Max address space  2024000000  unlimited  bytes\n", "proc/self/status": "VmSize: 1e6 kB"},
        1e9,
    ),
}


@pytest.mark.parametrize(("files", "expected"), SYSTEMS.values(), ids=SYSTEMS)
def test_the_tightest_limit_counts(tmp_path, files, expected):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available_bytes(tmp_path) == expected


def test_a_system_without_proc_has_a_finite_limit(tmp_path):
    assert 1e8 < memory.available_bytes(tmp_path) < 1e15


@pytest.mark.parametrize(("available", "limit"), [(24.6e9, 12), (1e9, 0.5), (0, 0.05)])
def test_a_solve_plans_for_half(monkeypatch, available, limit):
    monkeypatch.setattr(memory, "available_bytes", lambda: available)
    assert memory.default_limit_gb() == limit
