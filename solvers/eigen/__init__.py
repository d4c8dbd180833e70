"""Eigenproblems: modes of any discretisation, by shift and inversion, with passes of refinement to check them."""
