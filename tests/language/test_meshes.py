"""Problems on a mesh: a strip of two unit squares, copper and steel, each of two triangles."""

import json
import pickle

import pytest

from pdsl.cli.check import description
from pdsl.language.build import parse_expression
from pdsl.language.printing import to_text
from pdsl.language.remarks import remarks
from pdsl.language.symbols import If, Indicator, JetVariable, normal, symbol
from pdsl.problem import Problem

NODES = [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (2, 1)]
EDGES = {"hot": [(1, 4)], "cold": [(3, 6)], "sides": [(1, 2), (2, 3), (4, 5), (5, 6)], "joint": [(2, 5)]}
TRIANGLES = {"copper": [(1, 2, 5), (1, 5, 4)], "steel": [(2, 3, 6), (2, 6, 5)]}
HEAT = {"fields": "T", "define": {"k": "if(copper, 390, 15)"}, "equations": "div(k*grad(T)) = 0"}
COVERED = "T = 100 on hot; T = 20 on cold; dn(T) = 0 on sides"
SOLID = {
    "fields": ["u", "v"],
    "define": {"U": ["u", "v"], "S": "2*sym(grad(U)) + div(U)*identity", "f": "dot(S, normal)"},
    "equations": "div(S) = [0, 1]",
}


@pytest.fixture(scope="module")
def strip(tmp_path_factory):
    """Makes a problem on the strip, from its keys and its conditions."""
    groups = list(enumerate((EDGES | TRIANGLES).items(), 1))
    sections = {
        "PhysicalNames": [f'{len(cells[0]) - 1} {tag} "{name}"' for tag, (name, cells) in groups],
        "Nodes": [f"{number} {x} {y} 0" for number, (x, y) in enumerate(NODES, 1)],
        "Elements": [
            f"{10 * tag + number} {len(cell) - 1} 2 {tag} {tag} {' '.join(map(str, cell))}"
            for tag, (_, cells) in groups
            for number, cell in enumerate(cells)
        ],
    }
    lines = ["$MeshFormat", "2.2 0 8", "$EndMeshFormat"]
    for name, rows in sections.items():
        lines += [f"${name}", str(len(rows)), *rows, f"$End{name}"]
    path = tmp_path_factory.mktemp("mesh") / "strip.msh"
    path.write_text("\n".join(lines) + "\n")
    return lambda keys, conditions: Problem(mesh=path, conditions=conditions.split("; "), **keys)


def test_the_mesh_gives_space_its_volumes_and_its_surfaces(strip):
    in_time = HEAT | {"domain": {"t": [0, 5]}, "equations": "T_t = div(k*grad(T))"}
    statement = strip(in_time, f"T(x, y, 0) = 20; {COVERED}").statement
    assert statement.domain == {"x": (0, 2), "y": (0, 1), "t": (0, 5)}
    assert statement.fields == {"T": ("x", "y", "t")}
    assert [condition.surface for condition in statement.conditions] == [None, "hot", "cold", "sides"]
    assert statement.conditions[-1].residual.has(normal("y"))
    assert statement.parts["steel"] == Indicator(1, symbol("x"), symbol("y"))
    conductivity = parse_expression(statement, "k")
    assert conductivity == If(statement.parts["copper"], 390, 15)
    assert to_text(conductivity, statement) == "if(copper, 390, 15)"
    assert [path.name for path in statement.inputs] == ["strip.msh"]


def test_the_source_holds_the_shape(strip):
    statement = strip(HEAT, COVERED).statement
    for again in (Problem(**json.loads(json.dumps(statement.source))).statement, pickle.loads(pickle.dumps(statement))):
        assert (again.domain, again.parts) == (statement.domain, statement.parts)
        assert list(again.mesh.surfaces) == list(statement.mesh.surfaces)


def test_a_volume_has_a_contact_resistance(strip):
    statement = strip(HEAT, f"{COVERED}; jump(T) = 1e-4*k*dn(T) on copper").statement
    assert statement.is_interface(statement.conditions[-1].surface)
    assert statement.conditions[-1].residual.has(JetVariable("T", outer=True).symbol)


def test_a_material_outside_the_divergence_is_remarked_on(strip):
    (remark,) = remarks(strip(HEAT | {"equations": "k*laplace(T) = 1"}, COVERED).statement)
    assert "jumps at a border of the mesh's volumes" in remark


def test_a_solution_is_not_manufactured_across_volumes(strip, refusal):
    assert "between the mesh's volumes" in refusal(strip(HEAT, COVERED).manufacture, T="x")


def test_check_and_notebooks_list_the_names_and_the_extent(strip):
    problem = strip(HEAT, COVERED)
    text = description(problem.statement)
    assert "x from 0 to 2, y from 0 to 1" in text
    assert "copper, steel" in text
    assert all(name in text and name in problem._repr_markdown_() for name in EDGES)


@pytest.mark.parametrize(
    ("keys", "conditions"),
    [
        (HEAT, "T = 1 on boundary where x <= 0; dn(T) = 0 on boundary where x > 0"),
        (HEAT, "T = 1 on boundary where x < 0.5; T = 0 on boundary where x > 0.5"),
        (HEAT, "T = 1 on boundary where copper; T = 0 on boundary where steel"),
        (HEAT, "T(0, y) = 1; T(2, y) = 0; dn(T) = 0 on sides"),
        (HEAT | {"periodic": "x"}, "T = 0 on sides"),
        (SOLID, "U = 0 on hot; f = 0 on boundary where x > 0"),
        (SOLID, "dot(U, normal) = 0 on boundary; cross(normal, f) = 0 on boundary"),
    ],
)
def test_well_posed_problems_load(strip, keys, conditions):
    assert len(strip(keys, conditions).statement.conditions) >= len(conditions.split("; "))


@pytest.mark.parametrize(
    ("keys", "conditions", "words"),
    [
        (HEAT, "T = 1 on hot; dn(T) = 0 on sides", "missing on cold. Add a line such as: T = 0 on cold"),
        (HEAT, "T = 1 on boundary where x < 2", "near x = 2, y = 0.5"),
        (HEAT, "T = 1 on boundary; T = 2 on hot", "contradicts"),
        (HEAT, "T = 1 on hott", "Did you mean 'hot'"),
        (HEAT, "T = 1 on box", "a mesh has no box"),
        (HEAT, "T = 1 on boundary where x > 2", "holds nowhere in the domain.\n    The mesh's extent: x from 0 to 2"),
        (HEAT, f"{COVERED}; dn(T) = 0 on joint", "could point either way"),
        (HEAT | {"define": {"k": "if(coper, 2, 1)"}}, COVERED, "Did you mean 'copper'"),
        (HEAT | {"define": {"k": "if(brass, 2, 1)"}}, COVERED, "volumes are copper, steel"),
        (HEAT | {"define": {"k": "if(hot, 2, 1)"}}, COVERED, "It is a surface"),
        (HEAT | {"domain": {"x": [0, 1]}}, COVERED, "the mesh gives all of space"),
        (HEAT | {"region": {"left": "x < 1"}}, COVERED, "no 'region'"),
        (SOLID, "f = 0 on boundary", "free to move"),
        (SOLID, "v = 0 on sides; S[x, y] = 0 on sides; f = 0 on hot; f = 0 on cold", "from sliding along x."),
    ],
)
def test_faulty_problem(strip, refusal, keys, conditions, words):
    assert words in refusal(strip, keys, conditions)


@pytest.mark.parametrize(
    ("mesh", "words"), [("absent.msh", "no such file"), (3, "the name of a file"), ({"points": 1}, "damaged")]
)
def test_faulty_mesh(refusal, mesh, words):
    assert words in refusal(Problem, mesh=mesh, **HEAT)
