"""Models as plain data, for a solve that is resumed."""

from collections.abc import Mapping
from dataclasses import astuple, replace

from pdsl.compiler.residuals.corners import Corner
from pdsl.compiler.residuals.sampling import SamplingBoxes
from pdsl.compiler.residuals.singularities import Singularity
from pdsl.fields.formula import decode, encode
from pdsl.fields.network import NetworkField
from pdsl.results.work import Work
from pdsl.solvers.neural.model import Model


def saved_model(model: Model) -> Work:
    """Without its base, which follows from the statement and the earlier windows."""
    terms = [(name, NetworkField(model.base[name].coordinates, 0.0, (term,))) for name, term in model.terms]
    return {"terms": terms, "singularities": [*map(_saved_singularity, model.singularities)]}


def restored_model(saved: Work, base: Mapping[str, NetworkField], device: str) -> Model:
    terms = [(name, field.terms[0]) for name, field in saved["terms"]]
    moved = tuple((name, replace(term, network=term.network.moved(device))) for name, term in terms)
    return Model(base, moved, tuple(map(_restored_singularity, saved["singularities"])))


def _saved_singularity(found: Singularity) -> Work:
    forms = {name: [*map(encode, own)] for name, own in found.forms.items()}
    return {"corner": astuple(found.corner), "forms": forms, "easing": encode(found.easing), "boxes": vars(found.boxes)}


def _restored_singularity(saved: Work) -> Singularity:
    place, sides, *rest = saved["corner"]
    corner = Corner(tuple(map(tuple, place)), tuple(sides), *rest)
    forms = {name: [*map(decode, own)] for name, own in saved["forms"].items()}
    return Singularity(corner, forms, decode(saved["easing"]), SamplingBoxes(**saved["boxes"]))
