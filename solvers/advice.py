"""Advice that is given only where it is true."""

_USEFUL = 0.05  # an answer with a larger error is none


def looser_tol(error: float) -> str:
    """A sentence that suggests a tol of twice the checked `error`, or nothing if that error is too large to use.

    It is appended to the message of a solve that fell short of its tol.
    """
    return f" A looser tol, such as {2 * error:.0e}, would be met." if error < _USEFUL else ""
