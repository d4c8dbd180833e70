import pytest

from pdsl.solvers.batches.separate import SeparateRuns
from tests.run_fixtures import device, one_thread, oscillator, rod  # noqa: F401


@pytest.fixture
def solved_alone(monkeypatch):
    """The numbers of the runs that were left to solves of their own, other than for the audit."""
    runs, fill = [], SeparateRuns.fill
    monkeypatch.setattr(SeparateRuns, "fill", lambda *given: runs.extend(given[2]) or fill(*given))
    return runs
