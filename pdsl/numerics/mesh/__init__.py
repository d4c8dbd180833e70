"""Unstructured meshes of curved cells, over numpy alone: reference cells, mapping, point location and quadrature."""
