"""A figure that needs no back end until it is shown, and the packing of panels into it."""

import io
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure, SubFigure

from pdsl.results.files import PICTURE_SUFFIXES, FilePath, checked_output, replacing

_PANEL_INCHES = (5.0, 3.7)
_TITLE_INCHES = 0.3
_LETTERS_PER_INCH = 10  # in the title's font
_DPI = 120  # sharp on a screen, and a few hundred kilobytes
_ALONE = 1.25  # a picture of one panel is enlarged
_SPARE = 0.9  # of a panel: a row that is shorter by less is stretched, and otherwise leaves a gap
_ROW_WIDTH = 3.0  # in panels


class Picture(Figure):
    """A matplotlib Figure that pyplot does not know of, so that making one changes no global state."""

    inputs: Sequence[Path] = ()  # the files behind what it shows

    def show(self, warn: bool = True) -> None:
        """Opens it in a window, as `pyplot.show` does."""
        from matplotlib import pyplot

        if self.canvas.manager is None:
            pyplot.figure(FigureClass=lambda *_, **__: self)  # type: ignore[arg-type]
        pyplot.show()

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()

    def write(self, path: FilePath) -> None:
        """Like `savefig`, but an existing file is replaced whole or not at all."""
        target = checked_output(path, PICTURE_SUFFIXES, self.inputs)
        with replacing(target) as draft:
            self.savefig(draft, format=target.suffix[1:].lower(), dpi=_DPI)


@dataclass(frozen=True)
class PanelGroup:
    """One or more panels side by side. `width` and `height` are in ordinary panels."""

    width: float
    draw: Callable[[SubFigure], None]
    height: float = 1.0


def assemble(
    blocks: Sequence[PanelGroup], title: str, path: FilePath | None = None, inputs: Sequence[Path] = ()
) -> Picture:
    """Fills rows from left to right, and writes the picture to `path` if there is one."""
    # Four ordinary panels are set two by two.
    is_square = [block.width for block in blocks] == [1.0] * 4
    limit = 2.0 if is_square else _ROW_WIDTH
    rows: list[list[PanelGroup]] = [[]]
    for block in blocks:
        if rows[-1] and sum(other.width for other in rows[-1]) + block.width > limit:
            rows.append([])
        rows[-1].append(block)
    width = max(sum(block.width for block in row) for row in rows)
    heights = [max(block.height for block in row) for row in rows]
    zoom = _ALONE if width == 1 and len(rows) == 1 else 1.0
    inches = (zoom * width * _PANEL_INCHES[0], zoom * sum(heights) * _PANEL_INCHES[1] + _TITLE_INCHES)
    picture = Picture(figsize=inches, layout="constrained")
    picture.inputs = inputs
    for row, strip in zip(rows, picture.subfigures(len(rows), 1, squeeze=False, height_ratios=heights).flat):
        widths = [block.width for block in row]
        if (spare := width - sum(widths)) >= _SPARE:
            widths.append(spare)
        for block, part in zip(row, strip.subfigures(1, len(widths), squeeze=False, width_ratios=widths).flat):
            block.draw(part)
    printable = ("".join(letter if letter.isprintable() else " " for letter in line) for line in title.splitlines())
    lines = [textwrap.fill(line, int(_LETTERS_PER_INCH * inches[0]), max_lines=2) for line in printable]
    picture.suptitle("\n".join(lines), fontsize="medium", parse_math=False, usetex=False)
    if path is not None:
        picture.write(path)
    return picture
