"""The results of passes as plain data, for a solve that is resumed."""

from dataclasses import astuple

import numpy as np

from pdsl.results.work import Work
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.transient.safeguards import AmplifiedRounding, MarchResult, Safeguards
from pdsl.solvers.transient.sensitivity import Sensitivity


def saved_result(result: PassResult | None) -> Work | None:
    if result is None:
        return None
    saved = {
        "fields": result.fields,
        "mesh": result.system.saved(),
        "means": result.means,
        "deviations": result.deviations,
        "details": result.details,
        "gain": result.gain,
    }
    if isinstance(result, MarchResult):
        rounding = result.rounding and astuple(result.rounding)
        return {**saved, "safeguards": saved_safeguards(result.safeguards), "rounding": rounding}
    return saved


def restored_result(saved: Work | None, system: Discretisation) -> PassResult | None:
    """`system` is the problem's discretisation on any mesh."""
    if not saved:
        return None
    unknown = np.full(len(saved["fields"]), np.nan)  # files of format 1 may lack the moments
    moments = saved.get("means", unknown), saved.get("deviations", unknown)
    common = system.restored(saved["mesh"]), saved["fields"], *moments, saved["details"]
    if "safeguards" not in saved:
        return PassResult(*common, gain=saved["gain"])
    rounding = saved["rounding"] and AmplifiedRounding(*saved["rounding"])
    return MarchResult(*common, safeguards=restored_safeguards(saved["safeguards"]), rounding=rounding)


def saved_safeguards(safeguards: Safeguards) -> Work:
    sensitivity = safeguards.sensitivity and (safeguards.sensitivity.times, safeguards.sensitivity.gains)
    return {**vars(safeguards), "sensitivity": sensitivity}


def restored_safeguards(saved: Work) -> Safeguards:
    sensitivity = saved["sensitivity"] and Sensitivity(*saved["sensitivity"])
    return Safeguards(**{**saved, "sensitivity": sensitivity, "regrowing": tuple(saved["regrowing"])})
