"""Learned identifiers: runs generated from a statement, and networks that read its unknowns from them."""

from pdsl.solvers.identifiers.answers import Estimates, Identification
from pdsl.solvers.identifiers.identifier import Identifier
from pdsl.solvers.identifiers.runs import sliding

__all__ = ["Estimates", "Identification", "Identifier", "sliding"]
