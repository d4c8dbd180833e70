"""Amortised parameter identification: networks that are trained on simulated runs to read the unknowns from data."""

from typing import TYPE_CHECKING, Any

from pdsl.solvers.batches.runs import sliding
from pdsl.solvers.identifiers.answers import Estimates, Identification

if TYPE_CHECKING:
    from pdsl.solvers.identifiers.identifier import Identifier

__all__ = ["Estimates", "Identification", "Identifier", "sliding"]


def __getattr__(name: str) -> Any:
    """Imports `Identifier` on first use, since it loads torch, which takes longer than most simulations of ODEs."""
    if name != "Identifier":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    from pdsl.solvers.identifiers.identifier import Identifier

    return Identifier
