"""Solves every shipped equation with the defaults, and writes the gallery: a page with each file and its picture.

    python -m tutorials.gallery [--output docs] [NAME ...]

With names, only their pictures are drawn again.
"""

import argparse
import io
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import pdsl
from pdsl.language.document import read_document

WIDTH = 720  # pixels, and
COLOURS = 96  # in a picture, which keep the whole gallery near a megabyte

OPENING = """# Gallery

Each of these ships with pdsl. `pdsl solve NAME --plot picture.png` draws it, and `pdsl examples NAME > mine.yaml` gives
you a copy to change. `python -m tutorials.gallery` writes this page.
"""


def figure_of(name):
    """The picture of an equation's solution, or of one simulated run if it has unknowns and no data."""
    problem = pdsl.Problem.load(name)
    if problem.statement.unknowns and "data" not in read_document(pdsl.equations.path(name)):
        run = problem.simulate(runs=1, keep_settled=True, **({} if problem.statement.space else {"dt": 0.01}))
        values = run[next(iter(problem.statement.fields))].isel(run=0)
        figure = Figure(figsize=(7, 4), layout="constrained")
        (values.isel(t=-1) if values.ndim > 2 else values).plot(ax=figure.subplots())
        return figure
    solution = problem.solve(max_seconds=1800)
    beyond_three = list(solution.statement.domain.items())[3:]
    return solution.plot(**{coordinate: sum(ends) / 2 for coordinate, ends in beyond_three})


def draw(name, path):
    buffer = io.BytesIO()
    figure_of(name).savefig(buffer, format="png")
    picture = Image.open(buffer).convert("RGB")
    picture.thumbnail((WIDTH, 2 * WIDTH))
    picture.quantize(COLOURS, dither=Image.Dither.NONE).save(path, optimize=True)


def page():
    sections = [OPENING]
    for name in pdsl.equations.names():
        path = pdsl.equations.path(name)
        title = read_document(path)["name"]
        source = path.read_text(encoding="utf-8")
        sections.append(f"## `{name}`\n\n![{title}](gallery/{name}.png)\n\n```yaml\n{source}```\n")
    return "\n".join(sections)


def main(output, names=()):
    (output / "gallery").mkdir(parents=True, exist_ok=True)
    for name in names or pdsl.equations.names():
        print(name, flush=True)
        draw(name, output / "gallery" / f"{name}.png")
    (output / "gallery.md").write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--output", type=Path, default=Path("docs"), metavar="FOLDER")
    main(**vars(parser.parse_args()))
