"""Solutions on meshes with known fields and a known error, made without a solver."""

from dataclasses import replace

import numpy as np
import pytest

import pdsl
from pdsl.compiler.evaluation import evaluate
from pdsl.fields.axes import CellAxis
from pdsl.fields.mesh import MeshField
from pdsl.language.build import parse_expression
from pdsl.results.report import Report

ngsolve = pytest.importorskip("ngsolve")
occ = pytest.importorskip("netgen.occ")


def meshed(shape, dimension, size, order, layers=0):
    from pdsl.solvers.fem.to_field import MeshConverter

    mesh = ngsolve.Mesh(occ.OCCGeometry(shape, dim=dimension).GenerateMesh(maxh=size))
    if layers:
        mesh.RefineHP(layers, 0.2)
    mesh.Curve(order)
    return MeshConverter(mesh)


def rectangle(x, y, width, height):
    return occ.MoveTo(x, y).Rectangle(width, height).Face()


def disc(radius, centre=(0, 0)):
    return occ.Circle(centre, radius).Face()


def interpolant(statement, mesh, order, formula):
    """A formula, or one for each subdomain."""
    nodes = mesh.nodes(order)
    points = dict(zip(statement.space, nodes.positions.T))
    time = None
    if "t" in statement.domain:
        time = ("t", CellAxis(np.linspace(*statement.domain["t"], 4), tuple(-np.cos(np.pi * np.arange(8) / 7))))
        points["t"] = time[1].points[:, None]
    formulas = [formula] * (mesh.subdomains.max() + 1) if isinstance(formula, str) else formula
    values = [evaluate(statement, parse_expression(statement, text), {}, points) for text in formulas]
    return MeshField(statement.coordinates, mesh, order, np.choose(mesh.subdomains[nodes.cells], values), time)


def less_curved(mesh):
    def lowered(block):
        (down,) = block.shape.basis(block.order, block.shape.nodes(block.order - 1))
        return replace(block, order=block.order - 1, nodes=down @ block.nodes)

    return replace(mesh, blocks=tuple(lowered(block) if block.order > 2 else block for block in mesh.blocks))


def solution_on(mesh, order, formulas, /, **keys):
    """The fields interpolate `formulas` at this order, and the companion at one less, in its geometry too."""
    keys = {"fields": list(formulas), "equations": [f"{name} = 0" for name in formulas]} | keys
    statement = pdsl.Problem(**keys).statement
    fields, companion = (
        {name: interpolant(statement, own_mesh, own, formula) for name, formula in formulas.items()}
        for own_mesh, own in ((mesh, order), (less_curved(mesh), order - 1))
    )
    errors = dict.fromkeys(formulas, 1e-6)
    scales = dict.fromkeys(formulas, 1.0)
    report = Report("fem", {}, 1e-4, 0, "cpu", 0.1, errors, scales, "a lower order", 1.0, 0.0, ((0.1, 1e-6),), {})
    return pdsl.Solution(statement, fields, companion, report)
