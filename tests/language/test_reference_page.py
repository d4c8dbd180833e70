import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
PAGE = "".join(
    (DOCS / f"{name}.md").read_text(encoding="utf-8") for name in ("language", "vectors", "complex", "shapes", "units")
)


@pytest.mark.parametrize("text", re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL), ids=lambda text: text[:20])
def test_equation_file(load, text):
    statement = load(text).statement
    assert len(statement.equations) == len(statement.fields)


def test_python_example(worst_residual):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert names["slower"].statement.parameters == {"k": 0.1}
    assert worst_residual(names["known"]) < 1e-12
