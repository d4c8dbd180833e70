"""The audit of an answer on a mesh, over patches of its own elements.

A patch is out of balance by what is left of its integral after what tol allows, and what the answer's own error
explains. That error shrinks as the mesh is refined, while a term or a condition that was dropped does not.

A relation is an equation or a condition, and its `where` is 1 at the places where it holds. Its defect is the integral
of its residual, and an excess is the part of that which nothing explains. A patch is the elements in one box of a
coarse grid. A snapshot is the computed answer over a window of time, and the companion is a second approximation. The
data are the terms that hold no unknown field, and a level is a function whose sign defines a region.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.defect import Defect, near, out_of_balance, too_narrow_a_peak
from pdsl.compiler.audit.mesh_balances import ConditionBalances, ElementSums, EquationBalances, MeshBalances
from pdsl.compiler.audit.mesh_features import hides_a_peak, peak_check, unseen_defects
from pdsl.compiler.audit.mesh_samples import MeshSnapshot
from pdsl.compiler.audit.mesh_windows import AuditWindow, time_windows
from pdsl.compiler.domain import domain_of
from pdsl.compiler.evaluation import coordinates_of
from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.on_meshes.materials import materials_of
from pdsl.compiler.on_meshes.surfaces import by_side_of_levels, facets_of, in_plane, on_faces
from pdsl.compiler.on_meshes.values import finest_field
from pdsl.fields.base import Floats
from pdsl.fields.mesh import MeshField
from pdsl.geometry.simplices import inverted_cells
from pdsl.language.statement import TIME, Relation
from pdsl.language.symbols import jet_variables, nonlocal_terms, symbol
from pdsl.numerics.mesh.boxes import BoxTree
from pdsl.numerics.mesh.cusps import near_cusps
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.mesh.quadrature import Elements

_PATCHES = (1, 3, 8)  # along each axis, in turn: the whole shows a small defect that is spread, and parts a local one
_SKEW = 0.13  # of a patch, so that the patches of a symmetric term do not each integrate to zero
_VALUES = 600_000  # of the finest field, in all the windows' means
_WINDOWS = (3, 12)  # the fewest and the most
_SURFACE_POINTS = 200  # of each true surface, which must all be near the mesh's
_GRADED = 0.5  # of those points, which are shared equally among its parts, however small
_CUSP_REACH = 0.03  # of the mesh's size: the first mesh's cells at a cusp, which later ones subdivide, reach so far
_REACH = 0.1  # of a cell, by which a true surface may lie outside it


def is_on_mesh(answer: Answer, relation: Relation) -> bool:
    """Whether the relation holds on cells or facets of the answer's mesh."""
    statement = answer.statement
    if not any(
        isinstance(answer.fields[jet.field], MeshField) and not jet.at for jet in jet_variables(relation.written)
    ):
        return False
    space = set(statement.space)
    if any(space & set(coordinates_of(statement, term)) for term in nonlocal_terms(relation.residual)):
        return False  # an integral at every quadrature point would cost more than the solve
    return space <= {*relation.free, *relation.fixed} and len(space & set(relation.fixed)) <= 1


class MeshAudit:
    """Judges the relations that hold on the cells or the facets of an answer's mesh."""

    def __init__(self, answer: Answer) -> None:
        """Takes the mesh and the polynomial order from the finest of the answer's fields."""
        finest = finest_field(answer.fields)
        assert finest is not None
        self._answer = answer
        self._statement = answer.statement
        self._finest = finest
        self._mesh = finest.mesh
        self._snapshots: dict[float | None, list[MeshSnapshot]] = {}

    def defects(self, relations: Sequence[Relation]) -> list[Defect]:
        """The defects of these relations, which must all be `is_on_mesh`."""
        if folded := self._folded_cells(relations[0]):
            return [folded]
        groups: dict[object, list[Relation]] = {}
        for relation in relations:
            is_equation = any(relation is equation for equation in self._statement.equations)
            place = (relation.surface, tuple(relation.fixed.items()), relation.where)
            groups.setdefault(None if is_equation else place, []).append(relation)
        found: list[Defect] = []
        for key, group in groups.items():
            snapshots = self._snapshots_of(group[0])
            first = snapshots[0]
            if key is None:
                found += self._judged(EquationBalances(first, group), snapshots)
            elif missing := self._missing_surface(group[0]):
                found.append(missing)
            else:
                for elements, where in self._places(group[0]):
                    found += self._judged(ConditionBalances(first, group, elements, where), snapshots)
        return found

    def _folded_cells(self, relation: Relation) -> Defect | None:
        """The cells whose maps fold over, other than at a cusp of the shape.

        An answer's gradient is meaningless in them, yet two passes share them, and its jumps would excuse any defect.
        """
        folded = inverted_cells(self._mesh)
        size = float(np.linalg.norm(np.ptp(np.vstack(self._mesh.cell_bounds), axis=0)))
        folded = folded[~near_cusps(self._mesh, folded, margin=_CUSP_REACH * size)]
        if not len(folded):
            return None
        cells = self._cells(folded, None)
        return Defect(relation, np.inf, cells, f"is solved on elements that fold over{near(cells)}")

    def _snapshots_of(self, relation: Relation) -> list[MeshSnapshot]:
        """The answer over windows that cover all the time at which the relation holds.

        Relations share them for the sake of their cached means and jumps.
        """
        statement = self._statement
        time = relation.fixed.get(TIME)
        if time not in self._snapshots:
            if time is not None or TIME not in statement.domain:
                windows = [AuditWindow.at(np.nan if time is None else time)]
            else:
                count = int(np.clip(_VALUES // self._finest.values.shape[1], *_WINDOWS))
                windows = time_windows(statement, self._finest.breaks(TIME), count)
            self._snapshots[time] = [MeshSnapshot(self._answer, self._mesh, self._finest.order, own) for own in windows]
        return self._snapshots[time]

    def _places(self, relation: Relation) -> Iterator[tuple[Elements, Expr]]:
        """The elements on which a condition holds, in groups, each with what is left of its `where`."""
        statement = self._statement
        mesh = self._mesh
        materials = materials_of(statement, mesh)
        if relation.surface:
            surface = facets_of(materials, relation.surface)
            places = [] if surface is None else list(by_side_of_levels(materials, surface, relation.where))
            if relation.surface in statement.regions:  # beyond a face of the box a level means nothing
                places = [(own[~on_faces(materials, own, statement.space)], where) for own, where in places if len(own)]
        elif planes := [name for name in statement.space if name in relation.fixed]:
            value = relation.fixed[planes[0]]
            is_face = value in statement.domain[planes[0]]
            facets = Elements(mesh, np.sort(mesh.boundary if is_face else mesh.facets), are_facets=True)
            where = relation.where.xreplace({symbol(planes[0]): sympy.Float(value)})
            places = [(facets[in_plane(statement, facets, planes[0], value)], where)]
        else:
            places = [(Elements(mesh, np.arange(len(mesh))), relation.where)]
        return ((elements, where) for elements, where in places if len(elements) and where != 0)

    def _missing_surface(self, relation: Relation) -> Defect | None:
        """The places where the statement has this condition's surface, and the mesh has no facet near."""
        statement = self._statement
        if statement.mesh is not None or (not relation.surface and not set(relation.fixed) & set(statement.space)):
            return None
        rule = domain_of(statement).place(relation).scatter(_SURFACE_POINTS, np.random.default_rng(0), graded=_GRADED)
        points = rule.points[:, np.isin(statement.coordinates, statement.space)]
        is_missing = np.ones(len(points), dtype=bool)
        is_missing[self._borders.containing(points)[0]] = False
        if not is_missing.any():
            return None
        cells = {
            name: np.repeat(points[is_missing, axis, None], 2, axis=1) for axis, name in enumerate(statement.space)
        }
        return Defect(relation, np.inf, cells, f"holds on a surface that the mesh lacks{near(cells)}")

    @cached_property
    def _borders(self) -> BoxTree:
        """Boxes around the cells that touch the boundary or an interface."""
        mesh = self._mesh
        cells = mesh.facets // FACETS_PER_CELL
        others = mesh.opposite[mesh.facets] // FACETS_PER_CELL
        cells = np.unique(cells[(others < 0) | (mesh.subdomains[cells] != mesh.subdomains[others])])
        margins = _REACH * mesh.sizes[cells, None]
        return BoxTree(mesh.cell_bounds[0][cells] - margins, mesh.cell_bounds[1][cells] + margins)

    def _judged(self, balances: MeshBalances, snapshots: Sequence[MeshSnapshot]) -> list[Defect]:
        """The relations whose unexplained defects, summed over patches and windows, pass the limit that tol sets."""
        patches = _Patches(balances.elements)
        sums = [self._sums(snapshot, balances) for snapshot in snapshots]
        if found := balances.out_of_range() or list(self._hidden_peaks(balances, snapshots)):
            return found
        shares = np.array([snapshot.window.share for snapshot in snapshots])
        limit = shares @ np.array([own.limit for own in sums])
        excesses = np.array([patches.excess(own) for own in sums])  # (windows, partitions, relations, elements)

        def sizes() -> Floats:
            """Each relation's excess over its limit, averaged over the windows, as (partitions, relations)."""
            return np.nan_to_num(np.einsum("i,ipre->pr", shares, excesses) / limit)

        # The companion is dear to evaluate, so it is asked only about the worst windows, and only while that matters.
        for number in np.argsort(-shares * np.nan_to_num(excesses.sum(axis=3) / limit).max(axis=(1, 2))).tolist():
            if not (is_over := sizes() > 1).any():
                return []
            if (chosen := (excesses[number][is_over] > 0).any(axis=0)).any():
                excesses[number] = patches.excess(balances.with_uncertainties(snapshots[number], sums[number], chosen))
        worst = sizes().argmax(axis=0)
        return [
            self._out_of_balance(balances, row, size, shares[:, None] * excesses[:, worst[row], row], snapshots)
            for row, size in enumerate(sizes().max(axis=0).tolist())
            if size > 1
        ]

    def _sums(self, snapshot: MeshSnapshot, balances: MeshBalances) -> ElementSums:
        """The integrals over the elements, with what narrow data add between the points of quadrature."""
        sums = balances.sums(snapshot)
        unseen = np.array([unseen_defects(snapshot, balances, row) for row in range(len(balances.relations))])
        return replace(sums, defect=sums.defect + unseen)

    def _hidden_peaks(self, balances: MeshBalances, snapshots: Sequence[MeshSnapshot]) -> Iterator[Defect]:
        """A defect for each relation with a term that peaks between the points of quadrature."""
        for row, relation in enumerate(balances.relations):
            check = peak_check(snapshots[0], balances, row)
            for snapshot in snapshots if check else ():
                if (hidden := hides_a_peak(snapshot, balances, check)).any():
                    yield too_narrow_a_peak(relation, self._cells(balances.elements.cells[hidden], snapshot.window))
                    break

    def _out_of_balance(
        self,
        balances: MeshBalances,
        row: int,
        size: float,
        excess: Floats,
        snapshots: Sequence[MeshSnapshot],
    ) -> Defect:
        """The defect of the relation in that `row`, which is `size` times over its limit.

        `excess` is (windows, elements). The places are the elements with any, in the worst window.
        """
        number = int(excess.sum(axis=1).argmax())
        order = np.argsort(-excess[number], kind="stable")[: np.count_nonzero(excess[number])]
        cells = self._cells(balances.elements.cells[order], snapshots[number].window)
        return out_of_balance(balances.relations[row], self._answer.tol * size, cells)

    def _cells(self, cells: Indices, window: AuditWindow | None) -> dict[str, Floats]:
        """The bounding boxes of some cells, as `Defect.cells` has them."""
        ends = np.stack([bounds[cells] for bounds in self._mesh.cell_bounds], axis=-1)
        times = (
            {TIME: np.tile([window.start, window.end], (len(cells), 1))}
            if window and TIME in self._statement.domain
            else {}
        )
        return {name: ends[:, axis] for axis, name in enumerate(self._statement.space)} | times


class _Patches:
    """Several partitions of some elements into patches, by the boxes of ever finer grids."""

    def __init__(self, elements: Elements) -> None:
        """Gives each element the number of its patch in each partition, by where its centre lies."""
        mesh = elements.mesh
        centres = (mesh.cell_bounds[0] + mesh.cell_bounds[1])[elements.cells] / 2
        shares = np.nan_to_num((centres - centres.min(axis=0)) / np.ptp(centres, axis=0))
        self._mesh = mesh
        self._numbers: list[Indices] = []
        for count in _PATCHES:
            boxes = np.floor(shares * count - _SKEW).clip(0, count - 1).astype(np.intp)
            self._numbers.append(np.ravel_multi_index(tuple(boxes.T), (count,) * mesh.dimension))

    def excess(self, sums: ElementSums) -> Floats:
        """As (partitions, relations, elements): what is left over in each patch, shared among its elements."""
        rows = np.zeros((len(self._numbers), *sums.defect.shape))
        for partition, patch in zip(rows, self._numbers):
            allowed = sums.allowed
            if sums.on_facets is not None:
                on_borders = np.where(self._is_on_border(patch), self._on_both_sides(sums.on_facets), 0.0)
                allowed = allowed + on_borders.reshape(*allowed.shape, FACETS_PER_CELL).sum(axis=2)
            for row, defect, own in zip(partition, sums.defect, allowed):
                left = np.fmax(np.abs(np.bincount(patch, defect)) - np.bincount(patch, own), 0)
                weights = np.abs(defect) + np.finfo(float).tiny
                row[:] = left[patch] * weights / np.bincount(patch, weights)[patch]
        return rows

    def _on_both_sides(self, on_facets: Floats) -> Floats:
        """Each facet's allowance, raised to that of its other side if that is larger.

        The flux through a facet is the mean of its sides', so a poor conductor shares a good neighbour's error.
        """
        opposite = self._mesh.opposite
        return np.maximum(on_facets, np.where(opposite >= 0, on_facets[:, opposite], 0.0))

    def _is_on_border(self, patch: Indices) -> Mask:
        """Whether each facet, by number, lies on the border of its cell's patch. The elements must be all the cells."""
        opposite = self._mesh.opposite
        return np.asarray((opposite < 0) | (np.repeat(patch, FACETS_PER_CELL) != patch[opposite // FACETS_PER_CELL]))
