"""Keeps NGSolve's OpenBLAS out of the process's global symbols, where it would crash torch.

On Linux, importing NGSolve's wheel loads that library with RTLD_GLOBAL. If torch is imported afterwards, some of its
calls to its own MKL bind to OpenBLAS, and a batched product ends in a segmentation fault.
"""

import ctypes
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_PACKAGE = "ngsolve_openblas"


def keep_blas_private() -> None:
    """Stands in for the package that loads the library. Nothing is loaded until NGSolve is imported."""
    if sys.platform != "linux" or _PACKAGE in sys.modules or not (spec := find_spec(_PACKAGE)) or not spec.origin:
        return
    folder = Path(spec.origin).parent

    def get_libraries() -> list[str]:
        """Loads them privately, which serves NGSolve since it names them, and leaves it none to load."""
        for path in sorted(folder.glob("lib*.so*")):  # libgfortran, which OpenBLAS needs, sorts first
            ctypes.CDLL(str(path), ctypes.RTLD_LOCAL)
        return []

    stand_in = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    stand_in.__dict__.update(__spec__=spec, get_libraries=get_libraries)
