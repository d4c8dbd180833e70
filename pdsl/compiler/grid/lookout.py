"""The former names of what `resolution.py` holds."""

from pdsl.compiler.grid.resolution import Unresolved as Missed
from pdsl.compiler.grid.resolution import unresolved_cells as missed_peaks

__all__ = ["Missed", "missed_peaks"]
