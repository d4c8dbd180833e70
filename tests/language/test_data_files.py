"""Files of measurements as loggers and spreadsheets save them, with dates and units."""

import datetime

import numpy as np
import pandas
import pytest

import pdsl
from pdsl import Problem

COOLING = {
    "units": {"t": "hour", "T": "degC"},
    "domain": {"t": [0, 100]},
    "fields": "T",
    "unknowns": {"k": {"guess": 0.5}},
    "equations": "T' = -k*(T - 20)",
    "conditions": "T(0) = 100",
}
HOURS = [0, 0.5, 2]
CELSIUS = [100, 50, 25]
STAMPS = pandas.to_datetime(["2026-03-12 23:00", "2026-03-12 23:30", "2026-03-13 01:00"])


def cooling(data, **changes):
    return Problem(**COOLING | changes, data=data)


def check(data, hours=HOURS):
    columns = cooling(data).statement.data.columns
    assert columns["t"] == pytest.approx(hours, abs=1e-12)
    assert columns["T"] == pytest.approx(CELSIUS, rel=1e-13)


@pytest.fixture
def file(tmp_path):
    def written(text, **options):
        (tmp_path / "log.csv").write_text(text, encoding="utf-8")
        return {"file": tmp_path / "log.csv", **options}

    return written


def rows(times, separator=",", values=CELSIUS):
    return "".join(f"{time}{separator}{value}\n" for time, value in zip(times, values))


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M:%S %p",
        "%d-%b-%Y %H:%M",
        '"%B %d, %Y %H:%M"',
        "%H:%M",
        "%I:%M %p",
    ],
)
@pytest.mark.parametrize("separator", [",", ";"])
def test_dates_and_clock_times(file, pattern, separator):
    check(file(f"Logger 7\nWhen{separator}T\n" + rows(STAMPS.strftime(pattern), separator), columns={"t": "When"}))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("t (min),T (°F)\n0,212\n30,122\n120,77\n", {}),
        ("t,T\n[s],[K]\n0,373.15\n1800,323.15\n7200,298.15\n", {}),
        ("t in Hours,T (C)\n" + rows(HOURS), {}),
        ('#,t,"Temp, °F (S/N 12)"\n1,0,212\n2,0.5,122\n3,2,77\n', {"columns": {"T": "Temp, °F (S/N 12)"}}),
        ("Serial,17,2026\nt,T,Probe 1 (Deg F)\n0,1,212\n0.5,1,122\n2,1,77\n", {"columns": {"T": "probe 1"}}),
        ("time/min,T\n" + rows([0, 30, 120]), {"columns": {"t": "time/min"}}),
        ("t,T (left)\n" + rows(HOURS), {"columns": {"T": "T (left)"}}),
        ("Date,Time,T\n" + rows(STAMPS.strftime("%d/%m/%Y,%H:%M")), {"columns": {"t": "Time"}}),
        ("Date,Time,T\n" + rows(STAMPS.strftime("%d/%m/%Y,%H:%M")), {"columns": {"t": "Date"}}),
        ("t T\n" + rows(STAMPS.strftime("%Y-%m-%d %H:%M"), " "), {}),
        ("t,T\n" + rows(["05/03/2026 10:00", "05/03/2026 10:30", "05/03/2026 12:00"]), {}),
        ("t,T\n" + rows(["05/03/26 23:00", "05/03/26 23:30", "06/03/26 01:00"]), {"dates": "%d/%m/%y %H:%M"}),
        ("t,T\n" + rows(["05.03.26 23:00", "05.03.26 23:30", "06.03.26 1:00 AM"]), {"dates": "%d.%m.%y"}),
        ("t,T\n" + rows(STAMPS.strftime("%a %b %d %H:%M:%S %Y")), {"dates": "%a %b %d %H:%M:%S %Y"}),
        ("t (mm:ss),T\n" + rows(["0:00", "30:00", "120:00"]), {}),
        ("t,T\n" + rows(STAMPS.strftime("%Y%m%d%H%M")), {"dates": "%Y%m%d%H%M"}),
        ("t,T\n" + rows(["2026-03-29T01:00+01:00", "2026-03-29T01:30+01:00", "2026-03-29T04:00+02:00"]), {}),
    ],
)
def test_headers_and_options(file, text, options):
    check(file(text, **options))


@pytest.mark.parametrize("origin", ["2026-03-12 22:00", "22:00", datetime.datetime(2026, 3, 12, 22)])
def test_an_origin(file, origin):
    check(file("t,T\n" + rows(STAMPS), origin=origin), [1, 1.5, 3])


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("t,T\n05/03/2026,9\n06/03/2026,8\n", {}, "line 3: in '06/03/2026' the day and the month could be swapped"),
        ("t,T\n05.03.26 10:00,9\n06.03.26 10:00,8\n", {}, 'dates: "%d.%m.%y" or "%m.%d.%y"'),
        ("t,T\n13/03/2026,9\n03/14/2026,8\n", {}, "line 3: '03/14/2026' is not a date in the same order"),
        ("t,T\n2026-03-05,9\nlater,8\n", {}, "line 3: 'later' is not a date"),
        ("t,T\n2026-03-05,9\n", {"dates": "%d/%m"}, "does not have the format"),
        ("t,T\n28/02,9\n01/03,8\n", {"dates": "%d/%m"}, "end of February"),
        ("t,T\n08:00,9\n09:00,8\n08:00,7\n", {}, "line 4: the clock runs back"),
        ("t,T\n10:00,9\n45:00,8\n", {}, "could be hours or minutes"),
        ("t,T\n0,9\n1,8\n", {"origin": "2026-03-05"}, "for a column of dates"),
        ("time_min,T\n0,9\n", {"columns": {"t": "time_min"}}, "may be in min, or in hour"),
        ("t,T (mV)\n0,9\n", {}, "differ in dimension"),
        ("t,T (left)\n0,9\n", {}, "'left' is not among the known units"),
        ("Wt,Time,T\n70,0,9\n", {}, "Is it 'Time'? Name it as in data: {file: ..., columns: {t: Time}}"),
        ("t,Temperature\n0,9\n", {}, "Is it 'Temperature'?"),
        ("t,Probe 1\n0,9\n", {"columns": {"T": "Prob 1"}}, "Did you mean 'Probe 1'?"),
        ("t,Probe\n0,9\n", {"columns": {"Probe": "T"}}, "Write T: Probe"),
        ("t,T\n0,9\n", {"colums": {}}, "Did you mean 'columns'?"),
        ('t,T,note\n0,9,"two\nlines"\n1,x,\n', {}, "line 4: 'x' is not a number"),
    ],
)
def test_a_doubtful_file_is_refused(file, refusal, text, options, words):
    assert words in refusal(cooling, file(text, **options))


def test_without_units_a_column_is_taken_as_it_stands_and_dates_are_refused(file, refusal):
    data = cooling(file("t,T (degF)\n0,212\n"), units=None).statement.data
    assert data.columns["T"] == [212]
    assert data.notes == ("the column 'T (degF)' was taken as it stands, not converted from degF.",)
    assert "units: {t: hour}" in refusal(cooling, file("t,T\n" + rows(STAMPS)), units=None)


def test_a_column_of_a_parameter_needs_its_unit(file, refusal):
    keys = {"parameters": {"tau": "5 min"}, "equations": "tau*T' = -k*(T - 20)"}
    assert cooling(file("t,T,tau (s)\n1,9,1800\n"), **keys).statement.data.columns["tau"] == pytest.approx([0.5])
    assert "as in 'tau (min)'" in refusal(cooling, file("t,T,tau\n1,9,30\n"), **keys)


def test_a_workbook(tmp_path, refusal):
    frame = pandas.DataFrame({"When": STAMPS, "T (K)": np.add(CELSIUS, 273.15)})
    with pandas.ExcelWriter(tmp_path / "log.xlsx") as book:
        pandas.DataFrame({"about": ["a test"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Run 1", startrow=2)
    entry = {"file": tmp_path / "log.xlsx", "columns": {"t": "When"}}
    check(entry)
    with pandas.ExcelWriter(tmp_path / "log.xlsx", mode="a") as book:
        frame.assign(When=STAMPS.time).to_excel(book, sheet_name="Run 2")
    assert "several sheets could be meant: Run 1, Run 2" in refusal(cooling, entry)
    check(entry | {"sheet": "Run 2"})


@pytest.mark.parametrize("times", [STAMPS, STAMPS.tz_localize("Asia/Tokyo"), STAMPS - STAMPS[0]])
def test_datetimes_of_pandas(times):
    check(pandas.DataFrame({"t": times, "T": CELSIUS}))
    check({"file": pandas.DataFrame({"Probe": CELSIUS}, index=times), "columns": {"T": "Probe"}})


def test_a_long_table(file):
    text = "t,what,reading,unit\n0,Probe,212,degF\n0,battery,low,\n1,loss,3,\n2,Probe,25,degC\n"
    entry = file(text, observed="what", value="reading", columns={"T": "Probe"})
    data = cooling(entry, define={"loss": "-T'"}).statement.data
    np.testing.assert_allclose(data.columns["T"], [100, np.nan, np.nan, 25])
    np.testing.assert_allclose(data.columns["loss"], [np.nan, np.nan, 3, np.nan])
    assert data.unused == ("battery",)


def test_files_with_dates_share_their_origin(file, refusal):
    entry = file("t,air (K),T\n" + rows(STAMPS, values=["293.15,100", "294.15,50", "295.15,25"]))
    early = {"origin": "2026-03-12 22:00"}
    tables = {"air": entry | early | {"columns": ["t", "air"]}}
    assert "the same 'origin: 2026-03-12 22:00:00'" in refusal(cooling, entry, tables=tables)
    (air,) = cooling(entry | early, tables=tables).statement.tables
    assert (air.points, air.values) == ((1, 1.5, 3), pytest.approx((20, 21, 22)))


def test_a_fit_to_a_logger_is_saved_without_its_folder(file, tmp_path):
    fahrenheit = 68 + 144 * np.exp(-0.9 * np.array(HOURS))
    solution = cooling(file("t,T (degF)\n" + rows(STAMPS, values=fahrenheit)), noise="0.18 degF").solve()
    assert solution.parameters["k"].value == pytest.approx(0.9, rel=1e-3)
    assert solution.fit.columns["T"].deviations == pytest.approx(0.1)
    assert "t is counted from 2026-03-12 23:00:00" in repr(solution)
    solution.save(tmp_path / "fit.nc")
    assert str(tmp_path).encode() not in (tmp_path / "fit.nc").read_bytes()
    assert pdsl.load(tmp_path / "fit.nc").statement.data.file == "log.csv"
