import re

import pytest
from matplotlib.mathtext import MathTextParser

from pdsl import Problem, equations


def formulas(problem):
    return re.findall(r"\$\$ (.*) \$\$", problem._repr_markdown_())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("u_xxt", r"\frac{{\partial}^{3} u}{\partial t\,\partial {x}^{2}}"),
        ("(1 + x)/(2*k)*u", r"\frac{1 + x}{2 \, k} \, u"),
        ("2*3 - -x^(k + 1)", r"2 \cdot 3 - -{x}^{k + 1}"),
        ("u_x^2*-1e-3", r"{\left(\frac{\partial u}{\partial x}\right)}^{2} \, \left(-1 \times 10^{-3}\right)"),
        ("div(k*grad(u))", r"\nabla\cdot \left(k \, \nabla u\right)"),
        ("T_inf*sqrt(rho)", r"{T}_{\mathrm{inf}} \, \sqrt{\rho}"),
    ],
)
def test_an_expression_keeps_its_meaning(heat, text, expected):
    problem = heat(define={"q": text}, parameters={"k": 3, "T_inf": 1, "rho": 2})
    assert formulas(problem)[1] == f"q := {expected}"


@pytest.mark.parametrize("name", ["plate_with_holes", "lynx_hare", "stirred_bath", "two_materials", "cylinder"])
def test_shipped_equations_are_valid_tex(name):
    found = formulas(Problem.load(equations.path(name)))
    assert len(found) >= 3
    assert all(MathTextParser("path").parse(f"${formula}$").width > 0 for formula in found)


def test_free_text_stays_text(heat):
    shown = heat(name="$x$ <b>*a*</b>", description="one\n\n# two `\\(y\\)`")._repr_markdown_()
    texts = re.findall(r"<pre [^>]*>(.*)</pre>", shown)
    assert len(texts) == 2
    assert all(re.fullmatch(r"(\w| |&#\d+;)+", text) for text in texts)
