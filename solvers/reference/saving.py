"""Meshes and passes as plain data, for a solve that is resumed."""

from pdsl.compiler.grid.mesh import Mesh
from pdsl.results.work import Work
from pdsl.solvers.reference.level import Outcome


def saved_mesh(mesh: Mesh) -> Work:
    return {key: getattr(mesh, key) for key in ("edges", "degree", "periodic", "even", "central")}


def restored_mesh(saved: Work) -> Mesh:
    return Mesh(saved["edges"], saved["degree"], tuple(saved["periodic"]), saved["even"], saved["central"])


def saved_outcome(outcome: Outcome | None) -> Work | None:
    if outcome is None:
        return None
    return {
        "fields": outcome.fields,
        "mesh": saved_mesh(outcome.mesh),
        "details": outcome.details,
        "gain": outcome.gain,
    }


def restored_outcome(saved: Work | None) -> Outcome | None:
    return Outcome(saved["fields"], restored_mesh(saved["mesh"]), saved["details"], saved["gain"]) if saved else None
