"""The audit of an answer on a mesh, over patches of its own elements.

A patch is out of balance by what is left of its integral after what tol allows, and what the answer's own error
explains. That error shrinks as the mesh is refined, while a term or a condition that was dropped does not.

A relation is an equation or a condition, and its `where` is 1 at the places where it holds. Its defect is the integral
of its residual, and an excess is the part of that which nothing explains. A patch is the elements in one box of a
coarse grid. A snapshot is the computed answer at one instant, and the companion is a second approximation. The data are
the terms that hold no unknown field, and a level is a function whose sign defines a region.
"""

from collections.abc import Iterator, Mapping, Sequence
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
from pdsl.compiler.domain import domain_of
from pdsl.compiler.evaluation import coordinates_of
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.on_meshes.materials import materials_of
from pdsl.compiler.on_meshes.surfaces import by_side_of_levels, facets_of, in_plane, on_faces
from pdsl.compiler.on_meshes.values import finest_field
from pdsl.fields.base import Floats
from pdsl.fields.mesh import MeshField
from pdsl.geometry.simplices import inverted_cells
from pdsl.language.statement import NEARNESS, TIME, Relation
from pdsl.language.symbols import jet_variables, nonlocal_terms, symbol
from pdsl.numerics.mesh.boxes import BoxTree
from pdsl.numerics.mesh.cusps import near_cusps
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.mesh.quadrature import Elements

_PATCHES = (1, 3, 8)  # along each axis, in turn: the whole shows a small defect that is spread, and parts a local one
_SKEW = 0.13  # of a patch, so that the patches of a symmetric term do not each integrate to zero
_VALUES = 600_000  # of the finest field, in all the instants that are audited
_INSTANTS = (3, 12)  # the fewest and the most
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
        self._snapshots: dict[float | None, MeshSnapshot] = {}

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
            instants = self._instants(group[0])
            first = instants[0][0]
            if key is None:
                found += self._judged(EquationBalances(first, group), instants)
            elif missing := self._missing_surface(group[0]):
                found.append(missing)
            else:
                for elements, where in self._places(group[0]):
                    found += self._judged(ConditionBalances(first, group, elements, where), instants)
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
        cells = self._cells(folded, {})
        return Defect(relation, np.inf, cells, f"is solved on elements that fold over{near(cells)}")

    def _instants(self, relation: Relation) -> list[tuple[MeshSnapshot, float]]:
        """The answer at some times, each with the share of the whole interval that it stands for."""
        if TIME not in self._statement.domain or TIME in relation.fixed:
            return [(self._snapshot(relation.fixed.get(TIME)), 1.0)]
        first, last = self._statement.domain[TIME]
        steps = np.union1d(self._finest.breaks(TIME), [first, last])
        count = int(np.clip(_VALUES // self._finest.values.shape[1], *_INSTANTS))
        # A collocation method meets its equations at the end of a step, so that only the error in space is left there.
        ends = steps[np.searchsorted(steps, np.linspace(first, last, count + 1)[1:]).clip(1, len(steps) - 1)]
        pieces = feature_edges(self._statement)[TIME]
        middles = ((pieces[:-1] + pieces[1:]) / 2)[:: 1 + len(pieces) // count] if len(pieces) > 2 else np.empty(0)
        # Each piece of the data is seen too: at the end of a step within it, or at its middle if none ends there.
        after = steps[np.searchsorted(steps, middles)]
        is_within = np.searchsorted(pieces, after) == np.searchsorted(pieces, middles)
        times = np.union1d(ends, np.where(is_within, after, middles))
        piece = np.searchsorted(pieces, times).clip(1, len(pieces) - 1) - 1
        shares = np.diff(pieces)[piece] / np.bincount(piece)[piece] / (last - first)
        # Each instant is moved just before its time, so that it belongs to the step that ends there.
        before = times - NEARNESS * np.diff(steps)[np.searchsorted(steps, times).clip(1) - 1]
        before = np.minimum(before, np.nextafter(times, first))
        return [(self._snapshot(time), share) for time, share in zip(before.tolist(), shares.tolist())]

    def _snapshot(self, time: float | None) -> MeshSnapshot:
        """The answer at one time, which relations share for the sake of its cached jumps."""
        if time not in self._snapshots:
            fixed = {} if time is None else {TIME: time}
            self._snapshots[time] = MeshSnapshot(self._answer, self._mesh, self._finest.order, fixed)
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

    def _judged(self, balances: MeshBalances, instants: Sequence[tuple[MeshSnapshot, float]]) -> list[Defect]:
        """The relations whose unexplained defects, summed over patches and instants, pass the limit that tol sets."""
        patches = _Patches(balances.elements)
        sums = [self._sums(snapshot, balances) for snapshot, _ in instants]
        if found := balances.out_of_range() or list(self._hidden_peaks(balances, instants)):
            return found
        shares = np.array([share for _, share in instants])
        limit = shares @ np.array([own.limit for own in sums])
        excesses = np.array([patches.excess(own) for own in sums])  # (instants, partitions, relations, elements)

        def sizes() -> Floats:
            """Each relation's excess over its limit, averaged over the instants, as (partitions, relations)."""
            return np.nan_to_num(np.einsum("i,ipre->pr", shares, excesses) / limit)

        # The companion is dear to evaluate, so it is asked only about the worst instants, and only while that matters.
        for instant in np.argsort(-shares * np.nan_to_num(excesses.sum(axis=3) / limit).max(axis=(1, 2))).tolist():
            if not (is_over := sizes() > 1).any():
                return []
            if (chosen := (excesses[instant][is_over] > 0).any(axis=0)).any():
                excesses[instant] = patches.excess(
                    balances.with_uncertainties(instants[instant][0], sums[instant], chosen)
                )
        worst = sizes().argmax(axis=0)
        return [
            self._out_of_balance(balances, row, size, shares[:, None] * excesses[:, worst[row], row], instants)
            for row, size in enumerate(sizes().max(axis=0).tolist())
            if size > 1
        ]

    def _sums(self, snapshot: MeshSnapshot, balances: MeshBalances) -> ElementSums:
        """The integrals over the elements, with what narrow data add between the points of quadrature."""
        sums = balances.sums(snapshot)
        unseen = np.array([unseen_defects(snapshot, balances, row) for row in range(len(balances.relations))])
        return replace(sums, defect=sums.defect + unseen)

    def _hidden_peaks(self, balances: MeshBalances, instants: Sequence[tuple[MeshSnapshot, float]]) -> Iterator[Defect]:
        """A defect for each relation with a term that peaks between the points of quadrature."""
        for row, relation in enumerate(balances.relations):
            check = peak_check(instants[0][0], balances, row)
            for snapshot, _ in instants if check else ():
                if (hidden := hides_a_peak(snapshot, balances, check)).any():
                    yield too_narrow_a_peak(relation, self._cells(balances.elements.cells[hidden], snapshot.fixed))
                    break

    def _out_of_balance(
        self,
        balances: MeshBalances,
        row: int,
        size: float,
        excess: Floats,
        instants: Sequence[tuple[MeshSnapshot, float]],
    ) -> Defect:
        """The defect of the relation in that `row`, which is `size` times over its limit.

        `excess` is (instants, elements). The places are the elements with any, at the worst instant.
        """
        instant = int(excess.sum(axis=1).argmax())
        order = np.argsort(-excess[instant], kind="stable")[: np.count_nonzero(excess[instant])]
        cells = self._cells(balances.elements.cells[order], instants[instant][0].fixed)
        return out_of_balance(balances.relations[row], self._answer.tol * size, cells)

    def _cells(self, cells: Indices, fixed: Mapping[str, float]) -> dict[str, Floats]:
        """The bounding boxes of some cells, as `Defect.cells` has them."""
        ends = np.stack([bounds[cells] for bounds in self._mesh.cell_bounds], axis=-1)
        times = {name: np.full((len(cells), 2), value) for name, value in fixed.items()}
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
