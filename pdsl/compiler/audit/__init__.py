"""The audit: does an answer satisfy the statement as it was written?

Two passes of one method share whatever its lowering misread. The audit shares only the parser and the evaluator with
the solvers. `balances.py` says what must add up, `cells.py` and `points.py` integrate it, and `ranges.py` checks
denominators, roots and tables.
"""

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.audit.findings import Findings, audit

__all__ = ["Answer", "Defect", "Findings", "audit"]
