"""Labels that show the user's names as they were typed."""

from typing import Any

from matplotlib.axes import Axes

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

_SHORT = 3  # letters, up to which a name stays upright: on its side, u reads as n


def beside_an_axis(label: str) -> dict[str, Any]:
    """The options of a label to the left or the right of a panel."""
    upright = {"rotation": 0, "va": "center", "labelpad": 6 + 3 * len(label)}
    return AS_TEXT | (upright if len(label) <= _SHORT else {})


def label_axes(plot: Axes, horizontal: str, vertical: str) -> None:
    plot.set_xlabel(horizontal, **AS_TEXT)
    plot.set_ylabel(vertical, **beside_an_axis(vertical))
    plot.locator_params(nbins=5)


def label_curves(plot: Axes, horizontal: str, vertical: str) -> None:
    label_axes(plot, horizontal, vertical)
    plot.margins(x=0)
    plot.grid(alpha=0.3)
