"""Eigenproblems: modes of any discretisation, by shift and inversion, with passes of refinement to check them.

pencil      The Jacobian as a polynomial in the eigenvalue or its square, interpolated from a few linearisations.
spectrum    ARPACK finds the eigenvalues nearest to a shift, on the companion form, with one factorisation. A second
            search from a new start, with the first deflated, looks for copies that were missed.
adaptive    Refines one mesh for all the wanted modes, and roughly for those just beyond.
comparison  Compares each eigenvalue and mode with the pass before, which a spurious mode fails.
modes       Adds an estimate of rounding, and audits each mode against the lines as written.
"""
