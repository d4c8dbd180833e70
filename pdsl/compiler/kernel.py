"""`Kernel` under the name that earlier manuals give it. It lies in `pdsl.kernel`, since fields need it too."""

from pdsl.kernel.evaluator import Kernel

__all__ = ["Kernel"]
