"""Saved identifiers, measurements in files, and the three commands."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray

import pdsl
from pdsl.cli.app import main
from tutorials import chaotic_series, coefficient_fields


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return exit.value.code, *capsys.readouterr()


def table(data):
    return data.to_dataframe().reset_index()


@pytest.mark.slow
def test_identifiers_round_trip(series_reader, series, frame_reader, rod, tmp_path):
    frames = rod.simulate(runs=2, dt=0.01, grid=33).isel(t=slice(6))
    for identifier, given, name in ((series_reader, series[0][:5, :40], "mu"), (frame_reader, frames, "r")):
        identifier.save(tmp_path / "identifier.nc")
        loaded = pdsl.load(tmp_path / "identifier.nc")
        before, after = (one.identify(given, refine=True)[name] for one in (identifier, loaded))
        assert np.array_equal(before.value, after.value) and np.array_equal(before.stderr, after.stderr)
        assert repr(loaded) == repr(identifier)
    assert np.array_equal(loaded.forecast(frames, 8, check=False), frame_reader.forecast(frames, 8, check=False))


@pytest.mark.parametrize("name", ["cnn", "cnn-paper", "convlstm", "convlstm-paper"])
def test_identifiers_of_format_1_answer_as_they_did(name):
    folder = Path(__file__).parent / "format1"
    identifier, expected = pdsl.load(folder / f"{name}.nc"), json.loads((folder / "expected.json").read_text())[name]
    (found,) = identifier.identify(expected["window"]).values()
    assert np.allclose([found.value, found.stderr], [expected["value"], expected["stderr"]], rtol=1e-4)
    if "forecast" in expected:
        assert np.allclose(identifier.forecast(expected["window"], 1), expected["forecast"], atol=1e-5)


@pytest.mark.slow
def test_a_damaged_identifier_says_so(series_reader, tmp_path):
    series_reader.save(path := tmp_path / "identifier.nc")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(pdsl.ProblemError, match="damaged"):
        pdsl.load(path)


@pytest.mark.slow
def test_frames_in_a_table_may_come_in_any_order(frame_reader, rod):
    run = rod.simulate(runs=1, dt=0.01, grid=33).isel(run=0, t=slice(3, 9))[["u"]]
    rows = table(run).sample(frac=1, random_state=0)
    assert np.array_equal(frame_reader.identify(rows)["r"].value, frame_reader.identify(run.transpose())["r"].value)
    with pytest.raises(pdsl.ProblemError, match="have 32 of 33 places"):
        frame_reader.identify(rows[1:])
    with pytest.raises(pdsl.ProblemError, match="none of the places"):
        frame_reader.identify(rows.assign(x=rows.x / 2))
    with pytest.raises(pdsl.ProblemError, match="33 points of x"):
        frame_reader.identify(run.assign_coords(x=run.x / 2))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda r, d: r[:, :39], r"reads \(batch, 40 times, 2 for x, v\)"),
        (lambda r, d: r, "Use 'track'"),
        (lambda r, d: r[:, :40, :1], "was given"),
        (lambda r, d: r[:0, :40], "no windows"),
        (lambda r, d: [[1, 2], [3]], "not all of one shape"),
        (lambda r, d: np.where(np.arange(40)[:, None] == 7, np.nan, r[:, :40]), "no finite value of x in frame 7"),
        (lambda r, d: d.isel(t=slice(0, 80, 2)), "steps of 0.05 in t, but 0 is followed by 0.1"),
        (lambda r, d: d[["x"]], "no variable v"),
        (lambda r, d: table(d.isel(run=0)).drop(columns="t"), "no column t"),
        (lambda r, d: "missing.nc", "no file"),
    ],
)
def test_faulty_windows(series_reader, series, given, message):
    with pytest.raises(pdsl.ProblemError, match=message):
        series_reader.identify(given(*series))


def test_the_commands(oscillator, series_reader, series, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("problem.yaml").write_text(json.dumps(oscillator.statement.source))
    status, out, _ = command(capsys, "simulate", "problem.yaml", "--runs", 30, "--dt", 0.2, "-o", "runs.nc")
    assert status == 0 and "0 diverged" in out
    training = ["train", "problem.yaml", "--data", "runs.nc", "--window", 20, "--steps", 2, "--observed", "x"]
    assert command(capsys, *training, "-o", "small.nc")[0] == 0 and pdsl.load("small.nc").design.shape == (20, 1)
    assert "it is also an input" in command(capsys, *training, "-o", "runs.nc")[2]

    series_reader.save("identifier.nc")
    run = series[1].isel(run=4)
    table(run[["x", "v"]]).rename(columns={"t": "T (s)"}).to_csv("record.csv", sep=";", decimal=",", index=False)
    status, out, _ = command(capsys, "identify", "identifier.nc", "record.csv", "--refine", "--json", "-o", "found.csv")
    assert status == 0 and json.loads(out)["estimates"]["w"]["value"] == pytest.approx([float(run.w)] * 10, abs=1e-3)
    assert Path("found.csv").read_text().startswith("window,window_start,mu,mu_stderr")
    series[1].isel(run=[0, 1]).to_netcdf("records.nc")
    assert "run 1, from 18: mu = " in command(capsys, "identify", "identifier.nc", "records.nc", "-o", "found.nc")[1]
    assert xarray.load_dataset("found.nc").mu.shape == (2, 10)
    table(3 * run[["x", "v"]]).to_csv("loud.csv")
    status, out, err = command(capsys, "identify", "identifier.nc", "loud.csv")
    assert status == 2 and "mu =" not in out and "Not to be trusted, in 10 of 10" in err


@pytest.mark.long
def test_the_tutorial_on_series(tmp_path):
    tables = chaotic_series.main(quick=True, output=tmp_path, studies=["recipes"])
    default, refined = tables["recipes"][:2]
    assert default[1] < 0.6 and refined[2] < 0.2 * default[2] and (tmp_path / "chaotic_series.png").exists()


@pytest.mark.long
def test_the_tutorial_on_fields(tmp_path):
    results = coefficient_fields.main(quick=True, output=tmp_path)
    rows, forecast = results["unseen"]
    assert rows[0][3] < 0.3 * rows[0][5] and forecast < 0.2
    errors = {method: u for _, method, u, *_ in results["protocol"]}
    assert errors["convlstm"] < 0.3 * errors["last frame, mean label"]
