"""Summaries, pictures, files and the command line."""

import json

import numpy as np
import pytest

import pdsl
from pdsl.cli.app import main


@pytest.fixture(scope="module", params=["conductivity", "surface_flux"])
def solution(request):
    return pdsl.Problem.load(request.param).solve()


def test_a_saved_fit_loads_whole(solution, tmp_path):
    solution.save(tmp_path / "fit.nc")
    again = pdsl.load(tmp_path / "fit.nc")
    assert repr(again) == repr(solution) and again.parameters == solution.parameters
    assert np.array_equal(again.fit.columns["T"].residuals, solution.fit.columns["T"].residuals)
    assert again["-k*T_x"](x=0, t=0.5) == solution["-k*T_x"](x=0, t=0.5)
    for name in solution.statement.functions:
        assert np.array_equal(again[name].band(t=[5, 25]), solution[name].band(t=[5, 25]))


def test_the_picture_shows_readings_and_residuals(solution, tmp_path):
    top, bottom, *functions = solution.plot(tmp_path / "fit.png").axes
    column = solution.fit.columns["T"]
    rows = slice(len(top.lines[0].get_ydata()))
    assert top.lines[0].get_ydata() == pytest.approx(column.readings[rows])
    assert bottom.lines[0].get_ydata() == pytest.approx((column.residuals / column.deviations)[rows])
    assert [axes.get_ylabel() for axes in functions] == list(solution.statement.functions)
    assert (tmp_path / "fit.png").stat().st_size > 10_000


def run(line, capsys):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_the_command_line(capsys, tmp_path):
    found = json.loads(run("solve conductivity --json", capsys))["fit"]["parameters"]["k"]
    assert found["interval"][0] < 1 < found["interval"][1]
    assert f"{found['value']:.4f} ± " in run("solve conductivity", capsys)
    assert "120 readings" in run("check surface_flux", capsys)
    assert "q = " in run("solve surface_flux -e q --at t=25", capsys)
    (tmp_path / "mine.yaml").write_text(run("examples conductivity", capsys))
    assert pdsl.Problem.load(tmp_path / "mine.yaml").statement.observed == ("T",)
