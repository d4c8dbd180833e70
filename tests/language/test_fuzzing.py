"""Whatever the input, it is either understood or refused with a PdslError."""

import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pdsl import equations
from pdsl.language.build import build_statement, parse_expression
from pdsl.language.coefficients import in_some_state
from pdsl.language.errors import PdslError
from pdsl.language.printing import to_text
from pdsl.language.probing import box_points
from pdsl.language.remarks import remarks
from pdsl.language.tables import read_table
from pdsl.problem import Problem

quick = settings(
    max_examples=75, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

ATOMS = ["x", "t", "k", "u", "u_x", "u_xx", "u_t", "u(0, t)", "u(x, 0)", "0", "1", "2", "0.5", "1e300", "pi", "dn(u)"]
FORMS = [
    *(f"({{}} {operator} {{}})" for operator in "+-*/^"),
    *(f"{name}({{}})" for name in ("sin", "tan", "exp", "log", "sqrt", "abs", "sign", "acosh", "coth", "erf", "-")),
    *("max({}, {})", "mod({}, {})", "atan2({}, {})", "if({} <= {}, {}, 1)", "diff({}, x)", "laplace({})"),
    *("integral({}, x, 0, {})", "convolve({}, {})", "u({}, t)"),
]
expressions = st.recursive(
    st.sampled_from(ATOMS),
    lambda parts: st.builds(str.format, st.sampled_from(FORMS), parts, parts, parts),
    max_leaves=12,
)
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5) | st.sampled_from(ATOMS),
    lambda parts: (
        st.lists(parts, max_size=3) | st.dictionaries(st.sampled_from(["x", "t", "u", "k", 1]), parts, max_size=2)
    ),
    max_leaves=5,
)
KEYS = "domain family periodic coordinates region fields parameters define tables equations conditions guess exact name"


def check_understood_or_refused(make):
    try:
        statement = make().statement
    except PdslError as error:
        assert str(error)
    else:
        assert build_statement(statement.source).source == statement.source
        assert all(remarks(statement))


@quick
@given(expressions)
def test_printing_keeps_the_value(heat, text):
    statement = heat().statement
    try:
        expression = parse_expression(statement, text)
    except PdslError:
        return
    again = parse_expression(statement, to_text(expression, statement))
    (point,) = box_points(statement, {}, 1)
    before, after = (in_some_state(statement, e)(point) for e in (expression, again))
    assert not math.isfinite(before) or after == pytest.approx(before)


@quick
@given(expressions, expressions, st.sampled_from(["", " on boundary", " on box where t < 1"]))
def test_drawn_lines(heat, source, data, clause):
    conditions = ["u(x, 0) = 0", "u(0, t) = 0", "u(1, t) = 0", f"u = {data}{clause}"]
    check_understood_or_refused(lambda: heat(equations=f"u_t = u_xx + {source}"))
    check_understood_or_refused(lambda: heat(conditions=conditions))
    check_understood_or_refused(lambda: heat().manufacture(u=source))


@quick
@given(st.sampled_from(KEYS.split()), values)
def test_drawn_keys(heat, key, value):
    check_understood_or_refused(lambda: heat(**{key: value}))


@quick
@given(
    st.sampled_from(equations.names()),
    st.floats(0.3, 1),
    st.integers(0, 4),
    st.text("()[]{},:-*&!'\"\n\t_ xu0.e", max_size=3) | st.text(max_size=2),
)
def test_damaged_files(tmp_path, name, where, cut, inserted):
    text = equations.path(name).read_text(encoding="utf-8")
    start = int(where * len(text))
    (tmp_path / "damaged.yaml").write_text(text[:start] + inserted + text[start + cut :], encoding="utf-8")
    check_understood_or_refused(lambda: Problem.load(tmp_path / "damaged.yaml"))


@quick
@given(st.text('0123456789,,;;\n\n\n\t .-e"q#', max_size=30).map(str.encode) | st.binary(max_size=10))
def test_drawn_tables(tmp_path, content):
    (tmp_path / "q.csv").write_bytes(content)
    try:
        table = read_table("q.csv", "q", tmp_path)
    except PdslError as error:
        assert "q.csv" in str(error)
    else:
        assert table["points"] == sorted(set(table["points"]))
        assert all(map(math.isfinite, table["values"]))
