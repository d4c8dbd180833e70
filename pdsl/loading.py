"""Opens whatever pdsl saved.

An Identifier is a trained network that estimates a problem's unknowns from measurements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pdsl.results import solution
from pdsl.results.container import stored_kind
from pdsl.results.files import FilePath
from pdsl.solvers.computing import computing_on


@computing_on()
def load(path: FilePath, network: Callable[..., Any] | None = None) -> Any:
    """A Solution or an Identifier. Nothing in the file is executed, so a `network` of your own is given again."""
    if stored_kind(path) == "identifier":
        from pdsl.solvers.identifiers import Identifier

        return Identifier.load(path)
    loaded = solution.load(path, network)
    if loaded.fit is None:
        return loaded
    from pdsl.solvers.inverse.perturbation import with_perturbations

    return with_perturbations(loaded)
