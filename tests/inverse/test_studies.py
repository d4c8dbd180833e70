"""The tutorials in their quick mode, the benchmarks' baselines, and the manual's examples."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks.inverse import coverage, papers

ROOT = Path(__file__).parents[2]


def tutorial(name):
    return runpy.run_path(str(ROOT / "tutorials" / f"{name}.py"))["main"]


@pytest.mark.long
def test_noise_study(tmp_path):
    rows = tutorial("noise_study")(quick=True, picture=tmp_path / "noise.png")
    assert len(rows) == 9 and (tmp_path / "noise.png").exists()
    for row in rows:
        assert row.error < (3 * row.bound if row.noise else 1e-4)
        assert not row.noise or row.reported == pytest.approx(row.bound, rel=0.2)


@pytest.mark.long
def test_lynx_hare(tmp_path):
    plain, proportional, periods = tutorial("lynx_hare")(quick=True, picture=tmp_path / "lynx.png")
    assert plain.parameters["alpha"].value == pytest.approx(0.482, abs=0.002)
    assert proportional.fit.misfit == pytest.approx(1, abs=0.25)
    assert np.mean(periods) == pytest.approx(10, abs=0.5)


@pytest.mark.slow
def test_fin_design(tmp_path):
    shed, best_known = tutorial("fin_design")(quick=True, output=tmp_path)
    assert shed["even"] == pytest.approx(best_known["even"], rel=2e-4)
    assert 0.98 < shed["tapered"] / best_known["tapered"] < 1


@pytest.mark.long
def test_intervals_cover_and_errors_meet_the_bound():
    covered, ratios, refused = coverage.study("lorenz_window", 30)
    assert 0.88 < covered <= 1 and ratios == pytest.approx(1, abs=0.4) and not refused


@pytest.mark.parametrize(("name", "within"), [("lorenz_window", 0.5), ("conductivity", 0.03)])
def test_the_baselines_find_the_answer(name, within):
    pytest.importorskip("scipy", minversion="1.16", reason="before that, LSODA fails on a banded Jacobian")
    assert [error < within for _, error, _ in papers.compare(name, 2)] == [True, True]


@pytest.mark.long
def test_the_manual(tmp_path, monkeypatch):
    pytest.importorskip("ngsolve")
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "inverse.md").read_text(encoding="utf-8"), re.S):
        exec(code, names)
    assert names["solution"].checked and names["flux"](t=25) == pytest.approx(1e5, rel=0.1)
    assert names["radius"].value == pytest.approx(0.17, abs=1e-4)
