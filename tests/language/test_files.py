import json
import pickle
import subprocess
import sys

import pytest

from pdsl import equations
from pdsl.language.build import build_statement, parse_expression
from pdsl.language.numeric import evaluator
from pdsl.problem import Problem

ROD = """\
domain: {x: [0, L], t: [0, 1]}
fields: u
parameters: {κ: 1e-3, L: 2, half: L/2}
equations: u_t = κ*u_xx
conditions:
  - u(x, 0) = sin(pi*x/L)
  - u(0, t) = 0
  - -κ*u_x(L, t) = half
"""


def meaning(statement):
    return [(r.residual, r.written, r.free, r.fixed, r.where, r.surface) for r in statement.relations], statement.domain


@pytest.mark.parametrize("name", equations.names())
def test_shipped_equation(name, worst_residual):
    problem = Problem.load(name)
    statement = problem.statement
    again = build_statement(json.loads(json.dumps(statement.source)))
    assert (meaning(again), again.source) == (meaning(statement), statement.source)
    assert statement.name and statement.description
    assert not statement.exact or worst_residual(problem) < 1e-12


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + ROD.replace("\n", "\r\n"),
        ROD.replace("-", "−").replace(" ", "\u00a0"),
        "---\n# a rod\n" + ROD.replace("= half", "=\n      half  # the flux") + "guess:\n",
    ],
)
def test_files_as_people_save_them(load, text):
    assert meaning(load(text).statement) == meaning(load(ROD).statement)


def test_a_message_shows_the_file_the_line_and_the_spot(load, refusal):
    message = refusal(load, ROD.replace("κ*u_xx", "hlaf*u_xx").replace("  - u(0, t) = 0\n", ""))
    assert message.endswith(
        "rod.yaml, line 4: unknown name 'hlaf'. Did you mean 'half'?\n    u_t = hlaf*u_xx\n          ^^^^"
    )


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ROD + "fields: v\n", "line 9: 'fields' is given twice; it is also on line 2"),
        (ROD.replace("parameters", "paramters"), "line 3: unknown key 'paramters'. Did you mean 'parameters'?"),
        (ROD + "  - u(0, t) = 1\n", "line 9: this contradicts line 7"),
        (ROD.replace("L: 2", "L: 2,5"), "decimal point"),
        (ROD.replace("L: 2", "L:2"), "a colon and a space"),
        (ROD.replace("L: 2", "L: "), "line 3: expected a number or an expression"),
        (ROD.replace("[0, 1]}", "[0, 1]"), "line 1: this is not valid YAML"),
        (ROD.replace("  - u(0", "\t- u(0"), "not tabs"),
        ("```yaml\n" + ROD.replace("κ*u_xx", "hlaf*u_xx") + "```", "line 5: unknown name 'hlaf'"),
        (ROD.replace("u_t =", "du/dt ="), "Write a derivative as u_t"),
        (ROD.replace("u_t =", "∂u/∂t ="), "Write a derivative as u_t"),
        (ROD.replace("L: 2", "L: 2 cm"), "If cm is a unit"),
        (ROD.replace("= half", "= Heaviside(t - 1)"), "if(x > a, 1, 0)"),
        (ROD.replace("= half", "= rand()"), "nothing between these brackets"),
        (ROD.replace("fields: u", "fields: u, v"), "[u, v]"),
        (ROD.replace("fields: u", "fields: !!python/name:os.getcwd"), "tags"),
        (ROD.replace("fields: u\n", ""), "'fields' is missing"),
        (ROD + "---\n" + ROD, "one problem"),
        (ROD.encode("utf-16"), "not UTF-8"),
        ("", "'key: value'"),
        (ALIASES, "limit"),
        ("a: " + "[" * 100, "limit"),
        ("#" * 11_000_000, "limit"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_faulty_file(load, refusal, text, words):
    assert words in refusal(load, text)


@pytest.mark.parametrize(
    "text", [f"\n```yaml\n{ROD}```\n", ROD.replace("\n  -", "\n\t-") + "name:\n  ''"], ids=["fence", "tabs"]
)
def test_a_pasted_fence_and_indents_of_tabs_alone_are_read(load, text):
    assert meaning(load(text).statement) == meaning(load(ROD).statement)


def test_a_name_keeps_its_joiners(load):
    assert load(ROD + "name: 👩\u200d🔬\n").statement.name == "👩\u200d🔬"


@pytest.mark.parametrize("missing", ["nan", "NaN", "NA"])
def test_a_reading_that_a_program_marked_as_missing(tmp_path, missing):
    (tmp_path / "d.csv").write_text(f"t,hare\n0,{missing}\n1,47.2\n2,{missing}\n3,77.4\n")
    columns = Problem.load("lynx_hare").with_data(tmp_path / "d.csv", None).statement.data.columns
    assert str(columns["hare"].tolist()) == "[nan, 47.2, nan, 77.4]"


def test_a_missing_file_gets_a_suggestion(refusal, tmp_path):
    assert "Did you mean 'burgers'?" in refusal(Problem.load, "burger")
    assert "cannot read" in refusal(Problem.load, tmp_path)


def test_replace_changes_all_that_depends_on_a_parameter(load, refusal):
    problem = load(ROD)
    longer = problem.replace(L="2*pi").statement
    assert longer.domain["x"][1] == longer.conditions[-1].fixed["x"] == 2 * longer.parameters["half"] > 6
    assert problem.statement.domain["x"] == (0, 2)
    assert "Did you mean 'L'?" in refusal(problem.replace, l=1)
    assert "line 4: this is diffusion backwards" in refusal(problem.replace, κ=-1)


def test_a_problem_is_immutable_and_can_be_pickled(load):
    problem = load(ROD)
    with pytest.raises(AttributeError):
        problem.statement = None
    with pytest.raises(TypeError):
        problem.statement.parameters["L"] = 3
    assert meaning(pickle.loads(pickle.dumps(problem)).statement) == meaning(problem.statement)


def test_loading_imports_no_array_library():
    code = "import sys, pdsl; pdsl.Problem.load('cavity'); print({'torch', 'pandas', 'scipy'} & set(sys.modules))"
    root = equations.path("cavity").parent.parent
    assert subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True).stdout == "set()\n"


@pytest.fixture
def with_table(load, tmp_path):
    def load_table(content):
        (tmp_path / "q.csv").write_bytes(content.encode())
        return load(ROD.replace("= half", "= q(t)") + "tables: {q: q.csv}\n").statement

    return load_table


@pytest.mark.parametrize(
    "content",
    [
        "t,q\n0,1.5\n0.5,-2000\n1,0.25\n",
        "t,q,note\n0,1.5,checked\n0.5,-2000\n1,0.25,\n",
        "q (W),t\n1.5,0\n-2000,0.5\n0.25,1\n",
        "```csv\nt,q\n0,1.5\n0.5,-2000\n1,0.25\n```\n",
        "0, 1.5\n.5, -2e3\n1, 0.25",
        "\ufeffRun 3\r\n\r\nt (s);q (W/m²)\r\n0;1,5\r\n0,5;−2.000\r\n;\r\n1;0,25\r\n",
        "sep=;\n0;1,5\n0,5;-2 000\n1;0,25\n",
        "# measured\ntime\tflux\ns\tW\n1\t0.25\n0.5\t-2000\n0\t1.5\n",
        "  0.0   1.5\n  0.5  -2.0D3\n  1.0   0.25\n",
        '"t","q",\n"0","1,5",\n"0,5","-2000",\n"1","0,25",\n',
        ',t,q\n0,0,1.5\n1,0.5,"-2,000"\n2,1,0.25\n',
    ],
)
def test_tables_as_people_save_them(with_table, content):
    (table,) = with_table(content).tables
    assert (table.points, table.values) == ((0, 0.5, 1), (1.5, -2000, 0.25))


def test_a_table_travels_in_the_source(with_table, tmp_path):
    source = json.dumps(with_table("0,1\n2,5\n").source)
    (tmp_path / "q.csv").unlink()
    statement = build_statement(json.loads(source))
    assert evaluator(parse_expression(statement, "q(t/2) + diff(q(t), t)"), statement.tables)({"t": 1}) == 2 + 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("t;q\n0;1,234\n1;2,500\n", "line 2: in '1,234' the mark could be"),
        ("t,q\n0,0,1,5\n1,0,2,5\n", "commas are also decimal marks"),
        ("t;q\n0;1,5\n1;2.5\n", "line 3: '2.5' is not a number. The other rows"),
        ("t,q\n0,n/a\n1,2\n2,3\n", "line 2: 'n/a' is not a number"),
        ("t,q\n#DIV/0!,1\n1,2\n2,3\n", "line 2: '#DIV/0!' is not a number"),
        ("t,q\n0,1\n0.5,\n1,2\n", "line 3: a number is missing"),
        ("t,q\n0,NaN\n0.5,1\n1,2\n", "line 2: a number is missing"),
        ("t,q\n0,1\n1,2\ntotal,3\n", "line 4: 'total' is not a number"),
        ("t,q\n0,1\n0,2\n1,2\n", "two values"),
        ("0,1\n2,2\n1,3\n", "rise or fall"),
        ("t,q\n0,1\n", "two points"),
        ("t,q\n", "no row holds two numbers"),
    ],
)
def test_a_doubtful_table_is_refused(with_table, refusal, content, words):
    assert words in refusal(with_table, content)
