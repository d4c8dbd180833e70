"""Expressions of mesh fields: their values in the right material, and their integrals over cells and facets."""
