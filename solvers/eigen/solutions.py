"""A compared mode as a Solution: scaled to a largest magnitude of 1, with a statement that holds its eigenvalue.

The companion is the mode's counterpart on a coarser mesh, from which the errors of readings are estimated. A root is
the eigenvalue, or its square.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pdsl.fields.base import Field
from pdsl.language.build import build_statement
from pdsl.language.cuts import with_cuts
from pdsl.language.statement import Frozen, Statement
from pdsl.language.symbols import JetVariable
from pdsl.results.readings.expression import greatest
from pdsl.results.readings.section import Section
from pdsl.results.report import POLLUTION, Report
from pdsl.results.solution import Solution
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.eigen.comparison import ComparedMode
from pdsl.solvers.eigen.lowering import Eigenproblem

_RIVAL = 1e-3  # a field whose RMS is less than this share of another's does not hold the largest magnitude


def mode_solution(
    problem: Eigenproblem, mode: ComparedMode, systems: tuple[Discretisation, Discretisation], report: Report
) -> Solution:
    """`systems` are the finer mesh's equations and the coarser's. `report` lacks only this mode's own errors."""
    value = complex(problem.eigenvalues(np.array(mode.root)))
    statement = replace(problem.mapping, stated=statement_at(problem.mapping.stated, value)).boxed
    peak = _peak(systems[0], mode.unknowns)
    fields, companion = (
        _fields(problem, statement, system, unknowns / peak)
        for system, unknowns in zip(systems, (mode.unknowns, mode.counterpart))
    )
    root_change = max(mode.root_change, POLLUTION * float(mode.changes.max()) * abs(mode.root))
    root_error = report.factor * root_change + report.margin * mode.root_scale
    # The square root of a change, where the root is zero.
    error = root_error if problem.step == 1 else root_error / max(2 * abs(value), root_error**0.5)
    errors = {problem.name: float(error / abs(value) if value else root_error / mode.root_scale)}
    scales = {}
    for name, change, scale in zip(problem.real.fields, mode.changes, mode.scales):
        for part in _parts(problem, statement, name):
            errors[part] = float(report.factor * change + report.margin)
            scales[part] = float(scale / abs(peak))
    notes = report.notes
    if mode.repeats > 1:
        notes += (f"{mode.repeats} modes share this {problem.name}, within tol. Any combination of them is one too.",)
    own = replace(report, errors=errors, scales=scales, notes=notes, eigenvalue_error=float(error))
    return Solution(statement, fields, companion, own)


def eigenvalue_of(statement: Statement) -> complex:
    """That of a mode's statement, or zero for any other."""
    return complex(*statement.source.get("mode", [0.0]))


def statement_at(statement: Statement, value: complex) -> Statement:
    """The eigenproblem's statement with this eigenvalue. If that is complex, so are the fields."""
    assert statement.eigenvalue
    source = {**statement.source, "mode": [value.real, value.imag]}
    parameters = {**statement.parameters, statement.eigenvalue: value.real}
    if not value.imag:
        return replace(statement, source=source, parameters=Frozen(parameters))
    built = with_cuts(build_statement(source), statement.domain)
    # The values of a fit's unknowns are not in the source.
    return replace(built, parameters=Frozen({**built.parameters, **parameters}), inputs=statement.inputs)


def _parts(problem: Eigenproblem, statement: Statement, name: str) -> tuple[str, ...]:
    """The statement's names for the real and any imaginary part of a field that was solved for."""
    if problem.is_complex:
        return next(parts for parts in statement.complex_fields.values() if parts[0] == name)
    return statement.complex_fields.get(name, (name,))


def _fields(problem: Eigenproblem, statement: Statement, system: Discretisation, unknowns: Any) -> dict[str, Field]:
    """The statement's fields from complex unknowns."""
    halves = [system.fields(half[None].copy()) for half in (unknowns.real, unknowns.imag)]
    found = {
        part: half[name] for name in problem.real.fields for part, half in zip(_parts(problem, statement, name), halves)
    }
    return {name: found[name] for name in statement.fields}


def _peak(system: Discretisation, unknowns: Any) -> complex:
    """The value of greatest magnitude that any field of the mode takes."""
    statement = system.plan.statement
    real, imaginary = (system.fields(half[None].copy()) for half in (unknowns.real, unknowns.imag))
    sizes = system.norms(np.array([unknowns.real, unknowns.imag]))[: len(statement.fields)]
    peaks = []
    for name, size in zip(statement.fields, sizes):
        if size >= _RIVAL * sizes.max():
            halves = {name: real[name], "imaginary#": imaginary[name]} if unknowns.imag.any() else {name: real[name]}
            both = replace(statement, fields=Frozen(dict.fromkeys(halves, statement.fields[name])))
            section = Section(both, halves, sum(JetVariable(half).symbol ** 2 for half in halves), {})
            place = greatest(section)[0] if section.free else np.empty(0)
            values = [replace(section, expression=JetVariable(half).symbol).values(place) for half in halves]
            peaks.append(complex(*map(float, values)))
    return max(peaks, key=abs)
