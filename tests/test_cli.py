import dataclasses
import importlib
import io
import json
import math
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import pdsl
from pdsl.cli.app import main
from pdsl.solvers.base import OutOfTime, Task

ROD = """\
name: "[bold]Rod[/x] \\e[31m"
domain: {x: [0, L], t: [0, 0.1]}
fields: T
parameters: {k: 1, L: 1, spare: 7}
equations: T_t = k*T_xx
conditions:
  - T(x, 0) = sin(pi*x)
  - T = 0 on boundary
exact: {T: exp(-k*pi^2*t)*sin(pi*x)}
"""


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line beside rod.yaml, and returns its exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    Path("rod.yaml").write_text(ROD)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run


def end_solves(monkeypatch, failure, methods=("auto",)):
    """Makes these methods raise `failure`, which carries a poor attempt. Any other one is answered by fd."""
    solve = pdsl.Problem.solve

    def ending(problem, method, **options):
        solution = solve(problem, "fd", **options)
        if method not in methods:
            return solution
        report = dataclasses.replace(solution.report, method=method, errors={"T": 0.5})
        failure.solution = dataclasses.replace(solution, report=report)
        raise failure

    monkeypatch.setattr(pdsl.Problem, "solve", ending)


def test_solve_prints_values_and_writes_files(cli):
    status, out, err = cli("solve rod.yaml --tol 1e-8 --at x=L/2,t=0.1 -o rod.nc --plot rod.png")
    assert status == 0
    assert "T = 0.372707" in out.splitlines()[-1]
    assert out.endswith("at x = 0.5, t = 0.1\n")
    assert "[bold]Rod[/x]" in out
    assert "\x1b" not in out
    assert err == "Wrote rod.nc\nWrote rod.png\n"
    assert pdsl.load("rod.nc").true_error < 2e-8
    assert Path("rod.png").read_bytes().startswith(b"\x89PNG")


def test_json_holds_expressions_with_honest_errors(cli):
    status, out, _ = cli("solve rod.yaml --set k=max(1,2) -e -k*T_x(0,t) -e T(0.5,0.1) --at t=0.1 --at t=0.05 --json")
    result = json.loads(out)
    assert (status, result["checked"], result["method"]) == (0, True, "fd")
    decay = math.exp(-0.1 * math.pi**2)
    expected = [({}, decay**2), ({"t": 0.1}, -2 * math.pi * decay**2), ({"t": 0.05}, -2 * math.pi * decay)]
    for reading, (place, truth) in zip(result["values"], expected, strict=True):
        assert reading["at"] == place
        assert abs(reading["value"] - truth) <= 2 * reading["error"] < 0.02


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("solve rod.yaml --at x=2,t=0", "outside the domain"),
        ("solve rod.yaml --at x=0.5", "Use --at x=...,t=..."),
        ("solve rod.yaml --at 0.5", "name=value"),
        ("solve rod.yaml --at x=0,x=1", "twice"),
        ("solve rod.yaml --at x=t,t=0", "needs a constant"),
        ("solve rod.yaml --at y=0", "not a coordinate"),
        ("solve rod.yaml -e T_x", "give a value for x and t"),
        ("solve rod.yaml -e Tx --at x=0,t=0", "unknown name"),
        ("solve rod.yaml --set K=2", "Did you mean 'k'"),
        ("solve rod.yaml -o nowhere/rod.nc", "no folder"),
        ("solve rod.yaml --plot rod.yaml", "must end in"),
        ("solve poisson --plot still.gif", "nothing to animate"),
        ("solve rod.yaml --tol small", "Invalid value"),
        ("solve plate_with_holes --at x=0.3,y=0.3", "a region removes"),
        ("solve poisson_5d -o cube.vtu", "one to three coordinates"),
        ("solve rdo.yaml", "Did you mean 'rod.yaml'"),
        ("compare rod.yaml --plot nowhere/rod.png", "no folder"),
        ("compare rod.yaml --method fd --method pin", "Did you mean 'pinn'"),
        ("examples burger", "Did you mean 'burgers'"),
    ],
)
def test_faulty_options_are_reported_before_solving(cli, monkeypatch, line, words):
    monkeypatch.setattr(pdsl.Problem, "solve", lambda *_, **__: pytest.fail("it began to solve"))
    status, out, err = cli(line)
    assert (status, out) == (2, "")
    assert words in err


def test_a_failed_solve_writes_nothing(cli):
    status, out, err = cli("solve rod.yaml --max-seconds 1e-9 -o rod.nc")
    assert (status, out) == (1, "")
    assert "max_seconds" in err
    assert not Path("rod.nc").exists()


def test_an_interrupt_keeps_the_best_attempt_beside_good_files(cli, monkeypatch):
    end_solves(monkeypatch, KeyboardInterrupt())
    for name in ("rod.nc", "rod.unchecked.nc"):
        Path(name).write_text("good")
    status, out, err = cli("solve rod.yaml -o rod.nc")
    assert status == 130
    assert "UNCHECKED" in out
    assert "Wrote rod.unchecked-2.nc" in err
    assert Path("rod.nc").read_text() == Path("rod.unchecked.nc").read_text() == "good"
    assert not pdsl.load("rod.unchecked-2.nc").checked


def test_a_solve_that_runs_out_of_time_is_resumed_and_tidied_away(cli, monkeypatch):
    steps = iter(range(5))

    def tick(*_):
        if next(steps, None) is None:
            raise OutOfTime

    with monkeypatch.context() as patch:
        patch.setattr(Task, "tick", tick)
        status, _, err = cli("solve rod.yaml --tol 1e-9 -o rod.csv")
    assert status == 1
    assert err.endswith("add --resume rod.unchecked.nc\n")
    assert not Path("rod.csv").exists()
    assert cli("solve rod.yaml --set k=2 -o rod.csv --resume rod.unchecked.nc")[0] == 2
    assert cli("solve rod.yaml --tol 1e-9 -o rod.nc --resume rod.unchecked.nc")[0] == 0
    assert pdsl.load("rod.nc").true_error < 1e-9
    assert cli("solve rod.yaml --tol 1e-10 -o fine.csv --resume rod.nc")[0] == 0
    assert sorted(path.name for path in Path().iterdir()) == ["fine.csv", "rod.nc", "rod.yaml"]


def test_the_schema_is_printed(cli):
    assert "equations" in json.loads(cli("schema")[1])["required"]


def test_compare_goes_on_after_a_failure(cli, monkeypatch):
    end_solves(monkeypatch, pdsl.ConvergenceError("[stalled]"), methods=["pinn"])
    status, out, _ = cli("compare rod.yaml --method pinn --method fd --plot both.svg")
    rows = {words[0]: words[1:] for words in map(str.split, out.splitlines())}
    assert status == 1
    assert rows["pinn"][:2] == ["failed", "5.0e-01"]
    assert rows["pinn:"] == ["[stalled]"]
    assert rows["fd"][0] == "checked"
    assert float(rows["fd"][2]) < 2e-4
    assert "<svg" in Path("both.svg").read_text()


def test_compare_runs_every_method_that_applies(cli, monkeypatch):
    end_solves(monkeypatch, None, methods=[])
    status, out, _ = cli("compare rod.yaml --json")
    assert status == 0
    assert {"fd", "pinn"} <= {row["method"] for row in json.loads(out)["methods"] if row["outcome"] == "checked"}


def test_check_shows_the_problem_as_understood(cli):
    status, out, _ = cli("check rod.yaml --set L=2")
    assert status == 0
    for words in ("linear, time-dependent PDE of order 2", "line 8  T(2, t) = 0", "'spare'", "applies"):
        assert words in out
    assert "A nonlinear" in cli("check burgers")[1]
    assert "does not apply: " in cli("check plate_with_holes")[1]


def test_a_printed_example_is_an_equation_file(cli):
    assert "burgers " in cli("examples")[1]
    Path("copy.yaml").write_text(cli("examples burgers")[1])
    assert pdsl.Problem.load("copy.yaml").statement.source == pdsl.Problem.load("burgers").statement.source


def test_progress_goes_to_a_terminal(cli, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    status, out, _ = cli("solve rod.yaml --json")
    assert (status, json.loads(out)["checked"]) == (0, True)
    assert "fd: " in terminal.getvalue()


@pytest.mark.parametrize("command", ["check rod.yaml", "solve rod.yaml --at x=0.5,t=0"])
def test_small_jobs_load_no_heavy_library(cli, command):
    line = [sys.executable, "-X", "importtime", "-m", "pdsl", *command.split()]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    loaded = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "sympy" in loaded
    assert not loaded & {"torch", "xarray", "pandas", "matplotlib", "h5py", "scipy.stats"}


def test_the_memory_limit_can_be_set_and_raised_on_resuming(cli):
    status, _, errors = cli("solve rod.yaml --tol 1e-9 --memory-gb 1e-4 -o rod.nc")
    assert status == 1 and "its limit is 0.0001 GB" in errors and "--memory-gb" in errors
    assert cli("solve rod.yaml --tol 1e-9 --memory-gb 1 -o rod.nc --resume rod.unchecked.nc")[0] == 0
    assert "positive" in cli("solve rod.yaml --memory-gb -1")[2]


@pytest.mark.parametrize("line", ["solve rod.yaml", "compare rod.yaml --method fd", "simulate rod.yaml -o runs.nc"])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_running_out_of_memory_is_reported(cli, monkeypatch, line, library):
    for name in ("solve", "simulate"):
        monkeypatch.setattr(pdsl.Problem, name, lambda *_, **__: importlib.import_module(library).empty(10**17))
    status, *streams = cli(line)
    assert status == 1 and "ran out of memory" in "".join(streams)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("line", "status"),
    [("solve rod.yaml -o rod.csv > /dev/full", 2), ("--help > /dev/full", 2), ("schema >&-", 2), ("schema", 141)],
)
@pytest.mark.slow
def test_a_full_or_closed_standard_output_takes_one_line(cli, line, status):
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONPATH": str(Path(pdsl.__file__).parents[1])}
    command = f"{shlex.quote(sys.executable)} -m pdsl {line}"
    done = subprocess.run(command, shell=True, stdout=writer, stderr=subprocess.PIPE, text=True, env=environment)
    os.close(writer)
    *written, last = done.stderr.splitlines()
    assert done.returncode == status and last.startswith("Cannot write to standard output")
    assert written == (["Wrote rod.csv"] if "-o" in line else [])


def test_extremes_are_printed_with_their_places(cli):
    status, out, _ = cli("solve rod.yaml --max T --min T_x --at t=0.1 --json")
    peak, slope = json.loads(out)["values"]
    assert status == 0 and peak["expression"] == "max of T"
    assert peak["value"] == pytest.approx(math.exp(-0.1 * math.pi**2), rel=1e-4)
    assert (peak["at"]["x"], slope["at"]["x"]) == pytest.approx((0.5, 1), abs=1e-3)


def test_an_expression_without_a_place_goes_into_the_output(cli):
    assert cli("solve rod.yaml -e k*T_x -o rod.csv")[0] == 0
    header, first = Path("rod.csv").read_text().splitlines()[:2]
    assert header == "x,t,T,k*T_x"
    assert float(first.split(",")[-1]) == pytest.approx(math.pi, rel=1e-3)


@pytest.mark.slow
def test_simulating_odes_loads_no_torch(tmp_path):
    command = ["simulate", "learn_lorenz", "--runs", "2", "--dt", "0.1", "-o", tmp_path / "runs.nc"]
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "pdsl", *command], capture_output=True, check=True)
    assert b" xarray\n" in done.stderr and b" torch\n" not in done.stderr
