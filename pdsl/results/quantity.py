"""One expression of a solution, and what can be read off it."""

from typing import Any

from pdsl.compiler.evaluation import evaluate


class Quantity:
    def __init__(self, solution: Any, text: str) -> None:
        from pdsl.language.build import parse_expression

        self.solution, self.expression = solution, parse_expression(solution.statement, text)

    def __call__(self, /, **at: Any) -> Any:
        return evaluate(self.solution.statement, self.expression, self.solution.fields, at)
