"""NGSolve and torch share a process, whichever is imported first."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_torch_multiplies_batches_after_ngsolve_is_loaded():
    pytest.importorskip("ngsolve")
    script = (
        "import pdsl, ngsolve, torch; a = torch.ones(40, 40, dtype=torch.float64);"
        "print(int(torch.bmm(a.expand(3, 40, 40), a.expand(3, 40, 40).clone()).sum()))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split() == ["192000"]
