"""Shapes from mesh and CAD files."""
