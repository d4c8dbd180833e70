"""What every discretisation offers to reports, checkpoints and fits, however its passes are solved.

There are two kinds. A `Discretisation` is discrete in space alone, and leaves steps and iterations to the shared
solvers. A `FullyDiscreteScheme` brings its own steps. A pass is one solve of the whole problem at one accuracy.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from pdsl.language.statement import Statement
from pdsl.results.work import Work


class BaseDiscretisation(ABC):
    """A problem on one mesh. It is immutable: refinement makes another.

    Making one must be cheap, since it is asked for its `size` before it is known to fit in memory. Whatever is large
    belongs in cached properties.
    """

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of unknowns at one time."""

    @property
    def model_error(self) -> float:
        """A relative error that refinement does not reduce, such as that of a kernel which is cut off."""
        return 0.0

    @property
    def details(self) -> Mapping[str, Any]:
        """Sizes and counts for the report, as JSON."""
        return {}

    def at_values(self, statement: Statement) -> Self | None:
        """On the same mesh, a statement that differs only in its parameters' values. None if it must be made anew."""
        return None

    def saved(self) -> Work | None:
        """The mesh as plain data. With None, a solve that is resumed starts afresh."""
        return None

    def restored(self, saved: Work) -> Self:
        """The same equations on a mesh that was `saved`."""
        raise NotImplementedError("a discretisation that can be saved must also be restored")
