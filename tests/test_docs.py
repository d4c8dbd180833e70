"""The examples in the manual run, one page at a time."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from pdsl.cli.app import main
from tutorials import gallery

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    return re.findall(r"(?m)^(?:\$ )?pdsl (.*)", "".join(blocks(page, "sh|console")))


@pytest.fixture
def beside_the_manuals_files(tmp_path, monkeypatch):
    """Writes each equation file of the manual whose first line is a comment with its name."""
    monkeypatch.chdir(tmp_path)
    for source in (source for page in PAGES for source in blocks(page, "yaml")):
        if named := re.match(r"# (\w+\.yaml)\n", source):
            Path(named[1]).write_text(source, encoding="utf-8")


@pytest.mark.usefixtures("beside_the_manuals_files")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
@pytest.mark.slow
def test_the_examples_run_and_their_solution_is_checked(page):
    names = {}
    for code in blocks(page, "python"):
        if code.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(code, names, page, page, 0)
            assert doctest.DocTestRunner().run(session).failed == 0
        else:
            exec(code, names)
    assert "solution" not in names or names["solution"].checked


@pytest.mark.usefixtures("beside_the_manuals_files")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_succeed(page):
    for command in commands(page):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command.partition(" > ")[0], comments=True))
        assert stop.value.code == 0, command


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[page].read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / (name or page)
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_gallery_shows_every_shipped_file_as_it_is():
    assert PAGES["gallery.md"].read_text(encoding="utf-8") == gallery.page()
