"""Lowers a statement to a weak form for Galerkin's method. Only `coefficients` imports NGSolve.

The `plan` needs the statement alone. The `form` adds the integrals over the subdomains and surfaces of a mesh.
"""
