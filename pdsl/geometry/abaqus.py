"""Reads the mesh in an Abaqus input file: its nodes, its solid or plane elements, its sets and its surfaces.

meshio's reader knows no `*SURFACE`, no thermal element and no assembly, which are what such files are made of.

A card is a keyword line with its data lines, and the deck is all of a file's cards. A label is the file's own number
for a node or an element.

NSET and ELSET are sets of nodes and of elements. An `ElementKind`, from `KINDS`, lists the corners of each edge and
face of a type of element. An `ElementBlock` holds elements of one kind, with the rows in each named group.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pdsl.geometry.elements import KINDS, ElementBlock, ElementKind, shape_from_elements
from pdsl.geometry.shape import Shape, ShapeError
from pdsl.numerics.mesh.reference import Indices

_SOLID = re.compile(r"(?:D|DC|A|EM|Q)?C?3D(\d+)")
_PLANE = re.compile(r"(?:D?C2D|AC2D|CPS|CPEG?|(?:D|A)?CG?AX|M3D|D?S|STRI)(\d)")
_SOLID_KINDS = {4: "tetra", 10: "tetra", 5: "pyramid", 6: "wedge", 15: "wedge", 8: "hexahedron", 20: "hexahedron"}
_PLANE_KINDS = {3: "triangle", 6: "triangle", 4: "quad", 8: "quad", 9: "quad"}


@dataclass
class _Card:
    """A keyword line, and the cells of each data line under it."""

    line: int
    keyword: str
    options: dict[str, str]
    rows: list[list[str]] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        return [word for row in self.rows for word in row]


def read_abaqus(path: Path) -> Shape:
    """The shape in an Abaqus input file. A card that cannot be parsed is reported with its line."""
    deck = _Deck()
    for card in _cards(path.read_text(encoding="utf-8-sig", errors="replace")):
        try:
            deck.add(card)
        except ShapeError:
            raise
        except (ValueError, KeyError, IndexError, OverflowError):
            raise ShapeError(f"the *{card.keyword} at line {card.line} is damaged or cut short.") from None
    return deck.shape()


def _cards(text: str) -> Iterator[_Card]:
    """The keyword lines in turn, without comments."""
    card = None
    for number, line in enumerate(text.splitlines(), 1):
        cells = [cell.strip().strip('"') for cell in line.split(",") if cell.strip()]
        if not cells or cells[0].startswith("**"):
            continue
        if cells[0].startswith("*"):
            yield from [card] if card else []
            settings = (cell.partition("=") for cell in cells[1:])
            options = {key.strip().upper(): value.strip(' "') for key, _, value in settings}
            card = _Card(number, " ".join(cells[0][1:].upper().split()), options)
        elif card:
            card.rows.append(cells)
    yield from [card] if card else []


class _Deck:
    """What the cards have said so far. Nodes and elements go by their labels, and sets by their names in capitals."""

    def __init__(self) -> None:
        """Starts empty. `_placement` will hold the rows of the *INSTANCE card, which shift and turn the part."""
        self._nodes: dict[int, list[float]] = {}
        self._elements: list[tuple[ElementKind, Indices]] = []  # each row is a label, and then the nodes
        self._sets: dict[str, dict[str, list[int]]] = {"NSET": {}, "ELSET": {}}
        self._shown: dict[str, dict[str, str]] = {"NSET": {}, "ELSET": {}}  # the spelling of each set that is named
        self._faces: dict[str, list[tuple[list[int], int]]] = {}  # for each surface: elements, and which face of them
        self._placement: list[list[float]] | None = None

    def add(self, card: _Card) -> None:
        """Takes in one card. Those about materials, steps and loads are passed over."""
        if card.keyword == "NODE":
            self._add_nodes(card)
        elif card.keyword == "ELEMENT":
            self._add_elements(card)
        elif card.keyword in self._sets:
            self._add_set(card)
        elif card.keyword == "SURFACE":
            self._add_surface(card)
        elif card.keyword == "INSTANCE" and self._placement is None:
            self._placement = [[float(word) for word in row] for row in card.rows]
        elif card.keyword == "INSTANCE":
            raise ShapeError("it has several instances, whose meshes are not joined. Merge them into one part.")
        elif card.keyword in ("INCLUDE", "NGEN", "NFILL", "NCOPY", "NMAP", "ELGEN", "ELCOPY") or (
            card.keyword == "SYSTEM" and card.rows
        ):
            raise ShapeError(f"the *{card.keyword} at line {card.line} is not read. Write out every node and element.")

    def _add_nodes(self, card: _Card) -> None:
        """Takes in a *NODE card: a label and coordinates in each row, perhaps with Fortran's D exponents."""
        if "INPUT" in card.options or card.options.get("SYSTEM", "R").upper() != "R":
            raise ShapeError(f"the *NODE at line {card.line} must list Cartesian coordinates itself.")
        labels = [int(row[0]) for row in card.rows]
        if not self._nodes.keys().isdisjoint(labels):
            if len(labels) > 1:
                raise ShapeError("it has several parts, whose meshes are not joined. Merge them into one part.")
            return  # an assembly numbers its reference points afresh
        for label, row in zip(labels, card.rows):
            self._nodes[label] = [*(float(word.upper().replace("D", "E")) for word in row[1:4]), 0.0, 0.0][:3]
        self._extend(card, "NSET", labels)

    def _add_elements(self, card: _Card) -> None:
        """Takes in an *ELEMENT card. Its TYPE gives the kind and the number of nodes, as C3D10 does."""
        name = card.options["TYPE"].upper()
        if found := _PLANE.match(name):
            kind = KINDS[_PLANE_KINDS[int(found[1])]]
            count = int(found[1])
        elif (found := _SOLID.match(name)) and int(found[1]) in _SOLID_KINDS:
            kind = KINDS[_SOLID_KINDS[int(found[1])]]
            count = int(found[1])
        elif found := re.match(r"T[23]D([23])", name):  # Gmsh writes the curves of a plane mesh as trusses
            kind = KINDS["line"]
            count = int(found[1])
        else:
            raise ShapeError(f"it has elements of type {name}, and only solid and plane ones are read.")
        rows = np.array(card.words, dtype=np.intp).reshape(-1, count + 1)
        self._elements.append((kind, rows[:, [0, 1, -1]] if kind is KINDS["line"] else rows))
        self._extend(card, "ELSET", rows[:, 0].tolist())

    def _add_set(self, card: _Card) -> None:
        """Takes in an *NSET or *ELSET card: labels and names of sets, or with GENERATE rows of first, last and step."""
        if "GENERATE" not in card.options:
            labels = [label for word in card.words for label in self._labels(card.keyword, word)]
        else:
            known = len(self._nodes) + sum(len(rows) for _, rows in self._elements)
            spans = [range(int(row[0]), int(row[1]) + 1, int([*row, "1"][2])) for row in card.rows]
            labels = [label for span in spans for label in span[: 10 * known]]  # a slip must not fill the memory
        self._extend(card, card.keyword, labels)

    def _add_surface(self, card: _Card) -> None:
        """Takes in a *SURFACE card, which lists sets of elements, each with a face such as S3."""
        name = card.options["NAME"]
        kind = card.options.get("TYPE", "ELEMENT").upper()
        for row in card.rows if kind == "ELEMENT" else ():
            if len(row) > 1 and (face := re.fullmatch(r"[SE](\d)", row[1].upper())):
                self._faces.setdefault(name, []).append((self._labels("ELSET", row[0]), int(face[1]) - 1))

    def _labels(self, kind: str, word: str) -> list[int]:
        """The labels that a word stands for: itself, or a set's."""
        word = word.rpartition(".")[2]  # less the name of the instance
        return [int(word)] if word.isdigit() else self._sets[kind][word.upper()]

    def _extend(self, card: _Card, kind: str, labels: list[int]) -> None:
        """Adds labels to the set that a card names, if it names one."""
        if (name := card.options.get(kind)) is not None:
            self._sets[kind].setdefault(name.upper(), []).extend(labels)
            if "INTERNAL" not in card.options:
                self._shown[kind].setdefault(name.upper(), name)

    def shape(self) -> Shape:
        """The shape of all the cards, placed as its instance says."""
        from scipy.spatial.transform import Rotation  # slow to import, and every solve imports this package

        labels = np.array(sorted(self._nodes), dtype=np.intp)
        points = np.array([self._nodes[label] for label in labels.tolist()]).reshape(-1, 3)
        for row in self._placement or ():  # a shift, and then a turn about the axis through two points
            # Seven numbers are the axis's two points and an angle in degrees.
            if len(row) == 7:
                axis = np.subtract(row[3:6], row[:3])
                turn = Rotation.from_rotvec(np.radians(row[6]) * axis / np.linalg.norm(axis))
                points = row[:3] + turn.apply(points - row[:3])
            else:
                points = points + [*row, 0.0, 0.0][:3]

        def numbered(nodes: Indices) -> Indices:
            return np.where(np.isin(nodes, labels), np.searchsorted(labels, nodes), -1)

        blocks = [
            ElementBlock(kind, numbered(rows[:, 1:]), self._groups("ELSET", rows[:, :1]))
            for kind, rows in self._elements
        ]
        blocks += [ElementBlock(kind, numbered(nodes), groups) for kind, nodes, groups in self._named_faces()]
        return shape_from_elements(points, blocks)

    def _groups(self, kind: str, labels: Indices) -> dict[str, Indices]:
        """For each named set, the rows all of whose labels are in it."""
        return {
            name: np.flatnonzero(np.isin(labels, self._sets[kind][key]).all(axis=1))
            for key, name in self._shown[kind].items()
        }

    def _named_faces(self) -> Iterator[tuple[ElementKind, Indices, dict[str, Indices]]]:
        """The faces that a surface lists, and those of the boundary whose corners are all in a set of nodes.

        Each item is a kind of facet, the facets' node labels in rows, and the rows that belong to each name. A set of
        nodes names no surface if a *SURFACE has its name, or if it only repeats a set of elements.
        """
        dimension = max((kind.dimension for kind, _ in self._elements), default=0)
        faces: dict[int, list[Indices]] = {}
        for kind, rows in (pair for pair in self._elements if pair[0].dimension == dimension > 1):
            for number, cycle in enumerate(kind.faces if dimension == 3 else kind.edges):
                corners = rows[:, 1:][:, cycle]
                faces.setdefault(len(cycle), []).append(corners)
                for name, listed in self._faces.items():
                    chosen = corners[np.isin(rows[:, 0], [e for own, face in listed if face == number for e in own])]
                    yield _facet_kind(len(cycle)), chosen, {name: np.arange(len(chosen))}
        taken = {name.upper() for name in self._faces}
        taken |= {key for key in self._shown["ELSET"] if dimension > 1 and self._is_meshed_set(key)}
        for count, parts in faces.items():
            corners = np.concatenate(parts)
            _, first, copies = np.unique(np.sort(corners, axis=1), axis=0, return_index=True, return_counts=True)
            outer = corners[first[copies == 1]]
            groups = {name: rows for name, rows in self._groups("NSET", outer).items() if name.upper() not in taken}
            yield _facet_kind(count), outer, groups

    def _is_meshed_set(self, key: str) -> bool:
        """Whether the set of nodes of this name only repeats a set of elements, as Abaqus/CAE writes both for a cell.

        For a face it writes the nodes of the face and the elements behind it, and then the nodes name a surface.
        """
        nodes = self._sets["NSET"].get(key, [])
        own = [rows[np.isin(rows[:, 0], self._sets["ELSET"][key]), 1:] for _, rows in self._elements]
        return all(np.isin(part, nodes).all() for part in own)


def _facet_kind(corners: int) -> ElementKind:
    return KINDS[{2: "line", 3: "triangle", 4: "quad"}[corners]]
