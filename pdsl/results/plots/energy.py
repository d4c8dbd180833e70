"""The energy records of gradient flows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import SubFigure

from pdsl.language.errors import ProblemError
from pdsl.results.files import FilePath
from pdsl.results.plots.figure import PanelGroup, Picture, assemble


def energy_picture(
    runs: Mapping[str, Mapping[str, Any]], title: str, path: FilePath | None = None, inputs: Sequence[Path] = ()
) -> Picture:
    """The energies, and how fast they fall. `runs` maps a label to the `details` of a report."""
    if not all("energy" in details for details in runs.values()):
        raise ProblemError(
            "This solution has no record of energy. Solve a gradient flow by 'ednn', 'ednn-sav' or an sESAV stepper."
        )

    def draw(part: SubFigure) -> None:
        """Draws each run's energy on the left, and its rate of change on the right."""
        levels, slopes = part.subplots(1, 2)
        for index, (label, details) in enumerate(runs.items()):
            times = np.array(details["times"])
            for key, style in (("energy", "-"), ("modified_energy", "--")):
                if key in details:
                    look: dict[str, Any] = {"color": f"C{index}", "linestyle": style}
                    # Steps are marked only while they are few enough to tell apart.
                    marker = "." if len(times) < 50 else ""
                    levels.plot(times, details[key], marker=marker, label=f"{label}: {key.replace('_', ' ')}", **look)
                    slopes.stairs(np.diff(details[key]) / np.diff(times), times, baseline=None, **look)
        slopes.axhline(0, color="grey", linewidth=0.8)
        levels.set(xlabel="t", ylabel="energy")
        slopes.set(xlabel="t", ylabel="rate of change over each step")
        levels.legend()

    return assemble([PanelGroup(2, draw)], title, path, inputs)
