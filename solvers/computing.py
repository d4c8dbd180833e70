"""What surrounds all work that may use torch: its settings, and a plain error where memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

from pdsl.language.errors import ConvergenceError
from pdsl.numerics.devices import torch_settings
from pdsl.numerics.memory import is_out_of_memory


@contextmanager
def computing_on(device: object = "cpu") -> Iterator[None]:
    """Holds `torch_settings` for the device, and turns a failed allocation into a ConvergenceError."""
    try:
        with torch_settings(device):
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        where = "" if str(device) == "cpu" else f" on {device}, or on its host"
        raise ConvergenceError(f"pdsl ran out of memory{where}. Free some, or make the problem smaller.") from None
