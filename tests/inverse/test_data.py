"""Measurements as people save them."""

import numpy as np
import pandas
import pytest
import xarray

from pdsl import Problem, ProblemError

TIMES, READINGS = [0.5, 1.25, 2.0], [1.41, 0.83, 0.49]


@pytest.fixture
def saved(decay, tmp_path):
    def load(text, **changes):
        (tmp_path / "readings.csv").write_bytes(text.encode())
        return decay(data=tmp_path / "readings.csv", **changes)

    return load


@pytest.mark.parametrize(
    "text",
    [
        "t,c\n0.5,1.41\n1.25,0.83\n2,0.49\n",
        "\ufefft;c\r\n0,5;1,41\r\n1,25;0,83\r\n2;0,49\r\n",
        "c\tt\n1.41\t0.5\n0.83\t1.25\n0.49\t2\n",
        " T , C \n0.5,1.41\n\n,\n1.25,0.83\n2,0.49",
        "Run 7, Tuesday\n\nt (s),c [mol/l]\n0.5,1.41\n1.25,0.83\n2,0.49\n",
        "t,c\ns,mol/l\n0.5,1.41\n1.25,0.83\n2,0.49\n",
        "# t c\n0.5 1.41\n1.25 0.83\n2 0.49\n",
        ",t,c,operator\n0,0.5,1.41,Ann\n1,1.25,0.83,\n2,2,0.49,Bo\n",
    ],
)
def test_one_table_in_many_forms(saved, text):
    columns = saved(text).statement.data.columns
    assert (columns["t"].tolist(), columns["c"].tolist()) == (TIMES, READINGS)


@pytest.mark.parametrize(
    "data",
    [
        pandas.DataFrame({"t": TIMES, "c": READINGS}),
        pandas.DataFrame({"t": TIMES, "c": READINGS}).set_index("t"),
        xarray.Dataset({"c": ("t", READINGS)}, {"t": TIMES}),
        {"t": np.array(TIMES), "c": list(map(str, READINGS))},
    ],
)
def test_tables_from_python(decay, data):
    columns = decay(data=data).statement.data.columns
    assert (columns["t"].tolist(), columns["c"].tolist()) == (TIMES, READINGS)


def test_the_problem_keeps_its_own_copy(decay):
    readings = np.array(READINGS)
    problem = decay(data={"t": TIMES, "c": readings})
    readings[:] = 0
    assert problem.statement.data.columns["c"].tolist() == READINGS


def test_what_is_left_out_is_reported(saved):
    fit = saved("t,c,pH\n0.5,1.41,7\n1,,7\n1.25,0.83,7\n2,0.49,7\n").solve().fit
    assert fit.notes == ("unused columns: pH.", "rows without a reading: 1 (line 3).")
    assert np.isnan(fit.columns["c"].residuals).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("t,c\n0.5,1.41\n4,0.83\n", "line 3: t = 4 is outside the domain"),
        ("t,c\n0.5,1.41\n1,n/a\n", "line 3: 'n/a' is not a number"),
        ("t,c\n0.5,n/a\n1,0.8\n", "line 2: 'n/a' is not a number"),
        ("t,c\n0.5x,1.4x\n1,0.8\n", "line 2"),
        ("t,c\nn/a,n/a\n1,0.8\n2,0.5\nmean,0.65\n", "line 5"),
        ("t,c\n0.5,1.41\n,0.83\n", "line 3: this row has a reading, but no t"),
        ("t,c\n0,5,1,41\n1,25,0,83\n", "line 2: this row has 4 cells"),
        ("t,c,c\n0.5,1.41,1.4\n", "both read as c"),
        ("0.5,1.41\n1,0.83\n", "no header"),
        ("time,c\n0.5,1.41\n", "depends on t, but the data have no such column"),
        ("t,conc\n0.5,1.41\n", "no column of the data is named after a field"),
    ],
)
def test_faulty_files(saved, text, words):
    with pytest.raises(ProblemError, match=words):
        saved(text)


@pytest.mark.parametrize(("header", "words"), [("X,T,T", "both read as T"), ("X,T,t", "could be T or t")])
def test_a_letter_case_that_could_mean_two_things(tmp_path, header, words):
    (tmp_path / "upper.csv").write_text(f"{header}\n0.1,0.5,0.7\n")
    with pytest.raises(ProblemError, match=words):
        Problem.load("conductivity").with_data(tmp_path / "upper.csv")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"t": TIMES, "c": [1, 2]}, "differ in length"),
        ({"t": TIMES, "c": [1, "x", 2]}, "row 2 of the data: 'x'"),
        ({"t": TIMES, "c": [1, 2, np.inf]}, "row 3 of the data"),
        ({"t": np.array(["2020"], "datetime64[s]"), "c": [1]}, "real numbers"),
        ([1, 2], "data is a CSV file"),
    ],
)
def test_faulty_arrays(decay, data, words):
    with pytest.raises(ProblemError, match=words):
        decay(data=data)
