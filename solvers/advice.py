"""Advice that is given only where it is true."""

_USEFUL = 0.05  # an answer with a larger error is none


def looser_tol(error: float) -> str:
    """A sentence to append where a solve fell short of its tol, after an answer with this checked error."""
    return f" A looser tol, such as {2 * error:.0e}, would be met." if error < _USEFUL else ""
