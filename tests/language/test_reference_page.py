import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("text", re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL), ids=lambda text: text[:20])
def test_equation_file(load, text):
    assert list(load(text).statement.fields) == ["T"]


def test_python_example(worst_residual):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert names["slower"].statement.parameters == {"k": 0.1}
    assert worst_residual(names["known"]) < 1e-12
