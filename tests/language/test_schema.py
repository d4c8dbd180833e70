"""The schema for editors accepts the same shapes as the reader."""

import json
from importlib.resources import files

import pytest
import yaml
from jsonschema import Draft7Validator

from pdsl import ProblemError, equations
from pdsl.language.document import read_document
from pdsl.language.source import normalise

SCHEMA = json.loads(files("pdsl.language").joinpath("schema.json").read_text(encoding="utf-8"))
BASE = {"domain": {"x": [0, 1]}, "fields": "u", "equations": "u = 1"}
SHAPES = [
    *(None, [], {}, "x", "α_1", "where", "1x", "x + 1", 2.5, "spherical", "Cylindrical", "q.csv"),
    *(["x", "y"], ["x", 1], [["x"]], [{"x": 1}, {"u": 2}], ["u", {"v": "x"}]),
    *({"u": value} for value in (None, 1, "q.csv", [], ["x"], [0, 1], [0, "2*pi"], [0, 1, 2], {}, {"gues": 1})),
    *({"u": {"guess": 1} | more} for more in ({}, {"of": "x"}, {"of": []}, {"length": 1}, {"range": [1]})),
    {"u": {"range": [0, 1], "of": ["x", "u"], "length": 0.1}},
    {"u": {"of": "x"}},
    {"u": {"points": [0, 1], "values": [2, 3]}},
    {"u": {"points": [0, 1]}},
    {"a b": 1},
]


def test_it_is_a_schema_with_the_readers_keys(refusal):
    Draft7Validator.check_schema(SCHEMA)
    assert refusal(normalise, {"zzz": 1}).endswith(f"The keys are {', '.join(SCHEMA['properties'])}.\n    zzz")


def test_a_file_with_a_mesh_needs_no_domain():
    keys = {"fields": "u", "equations": "u = 1"}
    assert Draft7Validator(SCHEMA).is_valid(keys | {"mesh": "part.msh"})
    assert not Draft7Validator(SCHEMA).is_valid(keys)


@pytest.mark.parametrize("name", equations.names())
def test_shipped_equations_are_valid(name):
    Draft7Validator(SCHEMA).validate(yaml.safe_load(equations.path(name).read_text(encoding="utf-8")))


@pytest.mark.parametrize("key", [*(key for key in SCHEMA["properties"] if key != "mesh"), "equation"])
def test_every_shape_of_every_key_gets_the_readers_verdict(key, tmp_path):
    def is_read(document):
        (tmp_path / "a.yaml").write_text(yaml.safe_dump(document))
        try:
            normalise(read_document(tmp_path / "a.yaml"), tmp_path)
        except ProblemError as error:
            return "no column" in str(error)  # a schema cannot compare one key's names with another's
        return True

    for name in (shape for shape in SHAPES if isinstance(shape, str)):
        (tmp_path / name).write_text("x,y\n0,1\n1,2\n")
    valid = Draft7Validator(SCHEMA).is_valid
    assert [shape for shape in SHAPES if valid(BASE | {key: shape}) != is_read(BASE | {key: shape})] == []
