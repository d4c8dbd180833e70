"""Meshes and passes as plain data, for a solve that is resumed."""

from dataclasses import astuple

from pdsl.compiler.grid.mesh import Mesh
from pdsl.results.work import Work
from pdsl.solvers.discretisation.level import Outcome
from pdsl.solvers.transient.safeguards import MarchOutcome, Rounding, Safeguards
from pdsl.solvers.transient.sensitivity import Sensitivity


def saved_mesh(mesh: Mesh) -> Work:
    return {key: getattr(mesh, key) for key in ("edges", "degree", "periodic", "even", "central")}


def restored_mesh(saved: Work) -> Mesh:
    return Mesh(saved["edges"], saved["degree"], tuple(saved["periodic"]), saved["even"], saved["central"])


def saved_outcome(outcome: Outcome | None) -> Work | None:
    if outcome is None:
        return None
    saved = {
        "fields": outcome.fields,
        "mesh": saved_mesh(outcome.mesh),
        "details": outcome.details,
        "gain": outcome.gain,
    }
    if isinstance(outcome, MarchOutcome):
        rounding = outcome.rounding and astuple(outcome.rounding)
        return {**saved, "safeguards": saved_safeguards(outcome.safeguards), "rounding": rounding}
    return saved


def restored_outcome(saved: Work | None) -> Outcome | None:
    if not saved:
        return None
    common = {"fields": saved["fields"], "mesh": restored_mesh(saved["mesh"]), "details": saved["details"]}
    if "safeguards" not in saved:
        return Outcome(**common, gain=saved["gain"])
    rounding = saved["rounding"] and Rounding(*saved["rounding"])
    return MarchOutcome(**common, safeguards=restored_safeguards(saved["safeguards"]), rounding=rounding)


def saved_safeguards(safeguards: Safeguards) -> Work:
    sensitivity = safeguards.sensitivity and (safeguards.sensitivity.times, safeguards.sensitivity.gains)
    return {**vars(safeguards), "sensitivity": sensitivity}


def restored_safeguards(saved: Work) -> Safeguards:
    sensitivity = saved["sensitivity"] and Sensitivity(*saved["sensitivity"])
    return Safeguards(**{**saved, "sensitivity": sensitivity, "regrowing": tuple(saved["regrowing"])})
