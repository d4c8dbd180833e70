"""The discretisation that a solve begins with."""

from dataclasses import replace

from pdsl.compiler.meshing import labelled_mesh
from pdsl.compiler.weak.form import weak_form
from pdsl.compiler.weak.plan import Role, weak_plan
from pdsl.language.statement import Statement
from pdsl.solvers.fem.adaptivity import first_recipe
from pdsl.solvers.fem.discretisation import Galerkin


def first_discretisation(statement: Statement, tol: float, order: int | None, size: float) -> Galerkin:
    plan = weak_plan(statement)
    form = weak_form(plan, labelled_mesh(statement, size))
    recipe = first_recipe(len(statement.space), tol, len(plan.having(Role.DIFFUSING)) > 1)
    return Galerkin.on(form, replace(recipe, order=order or recipe.order))
