"""No output takes the place of a file that it was made from."""

import os
from pathlib import Path

import pytest
import xarray

import pdsl
from pdsl.cli.app import main
from pdsl.solvers import solving

FILES = {
    "fit.yaml": """\
domain: {t: [0, 2]}
fields: y
unknowns: {k: {guess: 1, range: [0.1, 10]}}
tables: {q: feed.csv}
equations: y' = k*q(t)
conditions: y(0) = 0
data: data.csv
""",
    "feed.csv": "t,q\n0,1\n2,1\n",
    "data.csv": "t,y\n0.5,1.01\n1,1.98\n1.5,3.02\n2,3.99\n",
}


@pytest.fixture(autouse=True)
def untouched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("sub").mkdir()
    os.link("data.csv", "hard.csv")
    for suffix in ("nc", "png", "gif"):
        os.symlink("fit.yaml", f"link.{suffix}")
    yield
    assert {name: (tmp_path / name).read_text() for name in FILES} == FILES


def refused():
    return pytest.raises(pdsl.ProblemError, match=r"it is also (an|the) input")


@pytest.mark.parametrize(
    "line",
    [
        "solve fit.yaml -o data.csv",
        "solve sub/../fit.yaml -o ./feed.csv --set k=2",
        "solve fit.yaml -o hard.csv",
        "solve fit.yaml -o link.nc",
        "solve fit.yaml --plot link.png",
        "solve fit.yaml --plot link.gif",
        "compare fit.yaml --plot link.png",
        "simulate fit.yaml -o link.nc",
        "train fit.yaml -o link.nc",
        "train fit.yaml -o new.nc --checkpoint link.nc",
        "identify missing.nc data.csv -o hard.csv",
    ],
)
def test_a_command_refuses_before_it_solves(line, capsys, monkeypatch):
    monkeypatch.delattr(solving, "make_task")  # so that any solve fails
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert "input" in capsys.readouterr().err


def test_every_writer_of_a_fit_refuses_from_another_folder(monkeypatch):
    problem = pdsl.Problem.load("fit.yaml")
    monkeypatch.chdir("sub")
    solution = problem.solve()
    for write, name in [
        (solution.save, "data.csv"),
        (solution.save, "feed.csv"),
        (solution.plot, "link.png"),
        (solution.plot().write, "link.png"),
        (solution["y"].plot, "link.png"),
        (solution.plot_convergence, "link.png"),
        (solution.animate, "link.gif"),
        (lambda path: problem.solve(checkpoint=path), "link.nc"),
    ]:
        with refused():
            write(f"../{name}")


def test_a_fit_that_moves_a_boundary_knows_its_data():
    keys = {"domain": {"t": [0, "L"]}, "fields": "y", "equations": "y' = 2", "conditions": "y(L) = 6"}
    solution = pdsl.Problem(**keys, unknowns={"L": {"guess": 2.5}}, data="data.csv").solve()
    with refused():
        solution.save("data.csv")


def test_derived_problems_keep_their_inputs():
    problem = pdsl.Problem.load("fit.yaml")
    xarray.Dataset({"y": ("t", [1.0, 2.1, 2.9, 4.0])}, {"t": [0.5, 1, 1.5, 2]}).to_netcdf("other.nc")
    with xarray.open_dataset("other.nc") as dataset, refused():
        problem.with_data(dataset).solve().save("other.nc")
    with refused():
        problem.replace(k=1).manufacture(y="t^2").solve().save("feed.csv")


def test_results_may_be_replaced_and_name_no_folder(tmp_path):
    known = pdsl.Problem.load(tmp_path / "fit.yaml").replace(k=2)
    solution = known.solve()
    solution.save("made.csv")
    pdsl.Problem.load("fit.yaml").with_data("made.csv")
    solution.save("made.csv")  # an input of another problem
    solution.save("y.nc")
    pdsl.load("y.nc").save("y.nc")
    known.solve(resume="y.nc", checkpoint="y.nc").save("y.nc")
    assert pdsl.load("y.nc")["y"](t=2) == pytest.approx(4)
    assert tmp_path.name.encode() not in Path("y.nc").read_bytes()
