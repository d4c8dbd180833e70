"""Tables from columns of a wider file, and tables of two and three arguments."""

import json

import numpy as np
import pandas
import pytest
import xarray
from scipy.interpolate import RegularGridInterpolator

import pdsl
from pdsl import Problem
from pdsl.kernel.evaluator import Kernel
from pdsl.language.build import parse_expression
from pdsl.language.numeric import evaluator
from pdsl.language.symbols import symbol
from pdsl.numerics.intervals import Interval
from pdsl.numerics.multilinear import enclose, interpolate

XS = [0.0, 0.3, 1.0]
YS = [0.0, 0.2, 0.7, 1.0]
VALUES = np.array([[1.0, 2, 4, 3], [2, 5, 1, 2], [3, 1, 2, 6]])
GRID = xarray.DataArray(VALUES, {"x": XS, "y": YS}, name="k")
SQUARE = {"domain": {"x": [0, 1], "y": [0, 1]}, "fields": "u", "conditions": "u = 0 on boundary"}


def plate(table, equations="laplace(u) = k(x, y)", **changes):
    return Problem(**SQUARE | changes, tables={"k": table}, equations=equations)


def test_every_source_gives_the_same_table(tmp_path):
    GRID.to_dataframe().reset_index().assign(note="a").sample(frac=1, random_state=1).to_csv(tmp_path / "k.csv")
    GRID.T.isel(y=slice(None, None, -1)).to_netcdf(tmp_path / "k.nc")
    for table in (
        {"file": tmp_path / "k.csv", "columns": ["x", "y", "k"]},
        {"file": GRID.to_dataframe(), "columns": ["x", "y", "k"]},
        tmp_path / "k.nc",
        GRID.T,
        {"points": [XS[::-1], YS], "values": VALUES[::-1]},
    ):
        source = json.loads(json.dumps(plate(table).statement.source))
        entry = Problem(**source).statement.source["tables"]["k"]
        assert (entry["points"], entry["values"]) == ([XS, YS], VALUES.tolist())


def test_columns_of_a_wider_file(tmp_path):
    (tmp_path / "soil.csv").write_text("time (min),T5cm (degF),T10cm\n0,,1\n30,32,2\n60,50,\n90,,4\n")
    table = {"file": tmp_path / "soil.csv", "columns": ["time", "T5cm"]}
    keys = {"domain": {"t": [0.5, 1]}, "fields": "T", "equations": "T = top(t)"}
    (top,) = Problem(**keys, units={"t": "h", "T": "degC"}, tables={"top": table}).statement.tables
    assert top.points == pytest.approx((0.5, 1))
    assert top.values == pytest.approx((0, 10), abs=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        "Run 7,Tuesday\nt,T\n0,0\n1,10\n",
        "time,flux\nmin,K\n0,273.15\n60,283.15\n",
        "Started,2026-03-05,12:00\nTime [s],Air (°F)\n0,32\n3600,50\n",
        "# t(min) T(degF)\n0 32\n60 50\n",
        "2026-03-05 12:00;0\n2026-03-05 13:00;10,0\n",
    ],
)
def test_the_units_of_two_columns(tmp_path, text):
    (tmp_path / "air.csv").write_text(text, encoding="utf-8")
    keys = {"domain": {"t": [0, 1]}, "fields": "T", "equations": "T = air(t)"}
    (air,) = Problem(**keys, units={"t": "h", "T": "degC"}, tables={"air": tmp_path / "air.csv"}).statement.tables
    assert (*air.points, *air.values) == pytest.approx((0, 1, 0, 10), abs=1e-12)


def test_a_quantity_that_the_problem_does_not_count_is_taken_as_it_stands(tmp_path):
    (tmp_path / "rain.csv").write_text("t (min),rain (mm)\n0,0\n60,5\n")
    keys = {"units": {"t": "h"}, "domain": {"t": [0, 1]}, "fields": "w", "tables": {"rain": tmp_path / "rain.csv"}}
    solution = Problem(**keys, equations="w' = rain(t)", conditions="w(0) = 0").solve()
    assert solution["w"](t=1) == pytest.approx(2.5, rel=1e-4)
    assert "the table rain was taken as it stands, not converted from mm" in repr(solution)
    (rain,) = Problem(**keys, parameters={"depth": "2 mm"}, equations="w = rain(t)/depth").statement.tables
    assert rain.values == pytest.approx((0, 0.005))


def test_faulty_tables(refusal):
    rows = GRID.to_dataframe().reset_index()
    columns = ["x", "y", "k"]
    assert "none has x = 0.3, y = 0.2" in refusal(plate, {"file": rows.drop(5), "columns": columns})
    assert "another value" in refusal(plate, {"file": pandas.concat([rows, rows.assign(k=0)]), "columns": columns})
    assert "in this order: k(x, y)" in refusal(plate, GRID, "laplace(u) = k(y, x)")
    assert "columns: [a, b, k]" in refusal(plate, GRID.rename(x="a", y="b"))
    assert "3 x 4 points and 4 x 3 values" in refusal(plate, {"points": [XS, YS], "values": VALUES.T})
    assert "spans 0 to 1" in refusal(lambda: plate(GRID, "laplace(u) = k(x, 2*y)").solve("fd", tol=1e-2))


def test_values_and_slopes_agree_with_scipy_on_every_back_end():
    import torch

    random = np.random.default_rng(0)
    values = random.normal(size=(3, 4, 3))
    statement = plate({"points": [XS, YS, XS], "values": values}, "laplace(u) = k(x, y, x*y)").statement
    scipys = RegularGridInterpolator([XS, YS, XS], values)
    x, y = random.uniform(0.01, 0.99, (2, 20))
    right = scipys((x, y, x * y))
    slope = (scipys((x + 1e-7, y, (x + 1e-7) * y)) - right) / 1e-7
    for text, expected in (("k(x, y, x*y)", right), ("diff(k(x, y, x*y), x)", slope)):
        expression = parse_expression(statement, text)
        kernel = Kernel(statement, [expression], [symbol("x"), symbol("y")])
        assert kernel(x, y)[0] == pytest.approx(expected, abs=1e-4)
        assert kernel.on_torch(torch.tensor(x), torch.tensor(y))[0].numpy() == pytest.approx(expected, abs=1e-4)
        one_by_one = evaluator(expression, statement.tables)
        assert [one_by_one({"x": a, "y": b}) for a, b in zip(x, y)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("orders", [(0, 0), (1, 0), (1, 1)])
def test_enclosures_hold_every_value_and_shrink_with_the_box(orders):
    random = np.random.default_rng(1)
    values = random.normal(size=(21, 21))
    lower = random.uniform(0, 10, (2, 300))
    upper = lower + 10 * random.uniform(size=(2, 300)) ** 4
    bounds = enclose(values, orders, list(map(Interval, lower, upper)))
    inside = lower[:, None] + (upper - lower)[:, None] * random.uniform(size=(2, 200, 300))
    found = interpolate(np, values, orders, inside)
    assert ((bounds.lower - 1e-12 <= found) & (found <= bounds.upper + 1e-12)).all()
    assert enclose(values, orders, list(map(Interval, lower, lower + 1e-9))).width.max() < 1e-7


@pytest.mark.parametrize("method", ["fd", pytest.param("fem", marks=pytest.mark.slow)])
def test_a_conductivity_with_kinks(method):
    """With k = a(x)*b(y) and insulated sides, u is the integral of 1/a."""
    table = {"points": [[0, 0.3, 1], YS], "values": np.outer([1, 4, 4], VALUES[0])}
    conditions = ["u(0, y) = 0", "u(1, y) = 1", "u_y(x, 0) = 0", "u_y(x, 1) = 0"]
    solution = plate(table, "div(k(x, y)*grad(u)) = 0", conditions=conditions).solve(method)
    assert solution["u"](x=0.3, y=0.5) == pytest.approx(np.log(4) / 10 / (np.log(4) / 10 + 0.7 / 4), rel=2e-4)


def test_an_initial_state_is_saved_with_its_table(tmp_path):
    keys = {"domain": SQUARE["domain"] | {"t": [0, 1]}, "conditions": "u(x, y, 0) = k(x, y)"}
    plate(GRID, "u_t = -u", **keys).solve().save(tmp_path / "u.nc")
    right = RegularGridInterpolator([XS, YS], VALUES)((0.4, 0.5)) / np.e
    assert pdsl.load(tmp_path / "u.nc")["u"](x=0.4, y=0.5, t=1) == pytest.approx(right, rel=1e-4)
