"""Real accidents in another process: a kill in the middle of a save, and a disk that takes no more."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and resource limits")

# A forked child saves over and over. Its samples are made beforehand, so that most of its time goes to the file.
KILLS = """
import os, random, signal, time, pdsl, xarray
solution = pdsl.load("rod.nc")
samples, expected = solution._samples({}), solution.to_xarray()
pdsl.Solution._samples = lambda *_: samples
solution.save("rod.nc")
for _ in range(50):
    if not (child := os.fork()):
        while True:
            solution.save("rod.nc")
    time.sleep(random.uniform(0, 0.08))
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    print(pdsl.load("rod.nc").report == solution.report and xarray.load_dataset("rod.nc").equals(expected))
"""
FULL = """
import resource, pdsl, matplotlib.font_manager
solution = pdsl.load("rod.nc")
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
saves = [(solution.save, f"old.{suffix}") for suffix in ("nc", "csv", "vtu", "vtk")]
for write, name in [*saves, (solution.plot, "old.png"), (lambda name: solution.animate(name, 2), "old.gif")]:
    with open(name, "w") as file:
        file.write("old")
    try:
        write(name)
    except pdsl.ProblemError as error:
        print(error)
"""


@pytest.fixture
def run(rod, tmp_path):
    def printed(script):
        rod.save(tmp_path / "rod.nc")
        done = subprocess.run([sys.executable, "-Bc", script], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return printed


@pytest.mark.slow
def test_fifty_kills_at_random_moments_never_damage_the_file(run):
    assert run(KILLS) == ["True"] * 50


@pytest.mark.slow
def test_writes_that_fail_halfway_leave_the_old_files_whole_and_no_litter(run, tmp_path):
    messages = run(FULL)
    left = {file.name: file.read_text() for file in tmp_path.iterdir() if file.name != "rod.nc"}
    assert sorted(message.partition(":")[0] for message in messages) == [
        f"Cannot write {name}" for name in sorted(left)
    ]
    assert list(left.values()) == ["old"] * 6
