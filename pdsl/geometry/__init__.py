"""Shapes from mesh and CAD files. This layer knows nothing of equations."""

from pdsl.geometry.reading import read_shape
from pdsl.geometry.shape import Shape, ShapeError

__all__ = ["Shape", "ShapeError", "read_shape"]
