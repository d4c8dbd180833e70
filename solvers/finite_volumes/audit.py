"""The audit of an answer by finite volumes, whose jumps no pointwise residual can judge.

The answer must be a weak solution of the equations as written, and meet the conditions. `weak_solutions.py` and
`weak_conditions.py` in `compiler/audit` test that without the scheme. Here it is also checked that the scheme's totals
balance to rounding, and that the answer stays where the equations are defined and well-posed.

A pass is one march on one grid. A defect is a relation that the answer fails, and a jet variable is the symbol of a
field or of one of its derivatives.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.audit import Answer, Defect, Findings
from pdsl.compiler.audit.weak_conditions import wrong_inflows, wrong_sides, wrong_starts
from pdsl.compiler.audit.weak_solutions import weak_defects
from pdsl.compiler.conservation.form import ConservationForm
from pdsl.compiler.conservation.initial import evaluated
from pdsl.compiler.conservation.laws import BalanceLaw
from pdsl.compiler.conservation.terms import carried_out, fields_in, value_of
from pdsl.compiler.enclosure.subterms import subterms
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.symbols import Diff, JetVariable, jet_variables, partial, symbol
from pdsl.numerics.point_sets import kronecker_points
from pdsl.results.points import listing
from pdsl.solvers.finite_volumes.march import VolumePass

Known = dict[Expr, Floats]

_POINTS = 2048
_IMBALANCE = 1e-9  # of a total and what has left: far above the rounding of a million steps
_BACKWARD = 1e-3  # of the largest diffusivity: a less negative one may come from the answer's own error


def audit_volumes(form: ConservationForm, result: VolumePass, answer: Answer) -> Findings:
    """The defects of a pass's answer. Raises ProblemError if it shows the problem to be ill-posed."""
    if result.objection:
        raise result.objection
    statement = form.statement
    shares = kronecker_points(_POINTS, len(statement.domain)).T
    known = {symbol(name): np.interp(own, (0, 1), ends) for own, (name, ends) in zip(shares, statement.domain.items())}
    known |= {value_of(name): field.at([*known.values()]) for name, field in answer.fields.items()}
    defects = [*_unbalanced(form, result), *_out_of_range(answer, known)]
    for law in form.laws:
        answer.tick()
        _check_direction(form, law, answer, known)
    with np.errstate(all="ignore"):
        defects += [*weak_defects(answer), *wrong_starts(answer)]
        defects += wrong_sides(answer) if form.has_diffusion else wrong_inflows(answer, result.binding)
    lines = len({id(condition.origin) for condition in statement.conditions})
    imbalance = max(result.imbalances.values(), default=None)
    return _VolumeFindings(defects, len(statement.equations), lines, answer.tol, imbalance=imbalance)


@dataclass(frozen=True)
class _VolumeFindings(Findings):
    """`imbalance` is the largest of any law without a source, or None if all have one."""

    imbalance: float | None = None

    def summary(self, tol: float) -> str:
        count = f"{self.equations} equation{'s' * (self.equations > 1)}"
        read = f"{count} integrated as written, across any jumps, and found to hold"
        return read if self.imbalance is None else f"{read}; totals conserved to {max(self.imbalance, 1e-16):.0e}"


def _unbalanced(form: ConservationForm, result: VolumePass) -> Iterator[Defect]:
    """The laws without a source whose total has changed by more than has passed through the sides."""
    for row, size in result.imbalances.items():
        if not size <= _IMBALANCE:
            yield Defect(form.laws[row].relation, 1.0, {}, f"has a total that is off by a relative {size:.1e}")


def _out_of_range(answer: Answer, known: Known) -> Iterator[Defect]:
    """The equations with a root of something clearly negative, which the loops take for zero."""
    statement = answer.statement
    for equation in statement.equations:
        operands = [equation.written, *(term.args[0] for term in equation.written.atoms(Diff))]
        for found in (found for operand in operands for found in subterms(operand)):
            term = found.term
            is_local = not sympy.Tuple(term, found.use).has(Diff) and all(
                not jet.derivative for jet in jet_variables(term + found.use)
            )
            if term.is_Pow and not term.exp.is_Integer and is_local:
                base, exponent, use = evaluated(statement, [*term.args, found.use], known)
                below = np.nan_to_num(np.where((use > 0) & (exponent % 1 != 0), -base, 0.0))
                if below.max() > answer.tol * np.nanmax(np.abs(base)):
                    yield Defect(equation, 1.0, {}, "takes a root of a negative number")
                    break


def _check_direction(form: ConservationForm, law: BalanceLaw, answer: Answer, known: Known) -> None:
    """Raises ProblemError if a law's diffusion runs backwards, in any direction, at a state in the answer's range."""
    statement = form.statement
    fluxes = sympy.Tuple(*(carried_out(statement, flux) for flux in law.diffusive))
    if not set(fields_in(fluxes)) <= set(answer.fields) or not any(flux != 0 for flux in fluxes):
        return
    points = [known[symbol(own)] for own in statement.coordinates]
    slopes = {jet.symbol: answer.fields[jet.field].at(points, jet.derivative) for jet in jet_variables(fluxes)}
    states = [known | slopes]
    if len(form.laws) == 1:  # a front passes through states that no sample may meet
        values = known[value_of(law.unknown)]
        states.append(states[0] | {value_of(law.unknown): np.linspace(values.min(), values.max(), len(values))})
    entries = [-partial(flux, JetVariable(law.unknown, (name,)).symbol) for flux in fluxes for name in statement.space]
    found = np.nan_to_num(np.hstack([evaluated(form.tabulator.statement, entries, own) for own in states]))
    tensors = found.T.reshape(-1, len(fluxes), len(fluxes))
    # Each axis is scaled by its own largest diffusivity, since their units may differ.
    sizes = np.sqrt(np.abs(tensors).max(axis=0).diagonal())
    sizes = np.where(sizes > 0, sizes, sizes.max() or 1.0)
    least, directions = np.linalg.eigh((tensors + tensors.transpose(0, 2, 1)) / 2 / np.outer(sizes, sizes))
    if least.min() < -_BACKWARD:
        shares = np.abs(directions[least[:, 0].argmin(), :, 0])
        names = [name for name, share in zip(statement.space, shares) if share > _BACKWARD]
        along = names[0] if len(names) == 1 else f"a diagonal of {listing(names)}"
        message = f"its diffusion along {along} runs backwards in time, so the problem is ill-posed. Check the signs."
        raise ProblemError(message, law.relation.origin)
