"""The audit: does an answer satisfy the statement as it was written?

Two passes of one method share whatever its lowering misread. The audit shares only the parser and the evaluator with
the solvers. It checks the integral form of each relation, as a finite volume method states it (LeVeque, Finite Volume
Methods for Hyperbolic Problems, 2002, chapter 2). `balances.py` says what must add up; `cells.py` integrates that over
boxes, `on_mesh.py` over finite elements and `points.py` at scattered points; `ranges.py` checks denominators and roots.
`events.py` checks the jumps that events make.

On finite elements the parts are the whole shape and two finer partitions of it. Elements are cut around narrow data
until their quadrature sees them, and Bernstein bounds on their Jacobians prove curved ones valid. A run in time has
Gauss points in every step and every piece of its data. Where a term may switch or peak with the solution, no gap
between them exceeds 0.6% of the run.

A relation is an equation or a condition of the statement (the parsed problem). A pass is a solve on one mesh, and a
lowering is a method's translation of the statement into discrete equations.
"""

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.audit.findings import Findings, audit

__all__ = ["Answer", "Defect", "Findings", "audit"]
