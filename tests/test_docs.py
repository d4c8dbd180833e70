"""The examples in the manual run, one page at a time."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "docs/results.md", "docs/finite-differences.md", "docs/ednn.md", "docs/inverse.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_give_a_checked_solution(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("slab.yaml").write_text(blocks("README.md", "yaml")[0])
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    assert names["solution"].checked


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
