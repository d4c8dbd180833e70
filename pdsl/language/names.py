"""What the names of a problem are, and how `u_xt` reads as a derivative.

A source is the mapping of an equation file's keys to their values. The coordinates of a `family` only index
independent solutions. Space is all other coordinates but t. A region is an inequality that cuts the domain out of
its bounding box. A part is a named subdomain, such as one material.
"""

import re
from collections.abc import Mapping
from typing import Any

from sympy import Expr

from pdsl.language import limits
from pdsl.language.errors import ProblemError, suggestion
from pdsl.language.mesh_file import read_mesh
from pdsl.language.statement import BOUNDARY, BOX, TIME
from pdsl.language.symbols import Indicator, symbol
from pdsl.language.text import origin_of

_KINDS = {
    "domain": "coordinate",
    "fields": "field",
    "parameters": "parameter",
    "define": "defined name",
    "tables": "table",
}
INFINITY_NAMES = ("inf", "Inf", "oo", "infinity", "Infinity", "infty")
_LONGEST = 200  # letters of a name, and of a suffix, that are tried as a derivative; trying more would be slow
_IMAGINARY_NUMBER = re.compile(r"(?<![\w.])[0-9.]+([eE][-+]?[0-9]+)?j(?!\w)")
_SYSTEM_SPACES = {"cylindrical": ({"r", "z", "theta"}, {"r", "z", "θ"}), "spherical": ({"r"},)}


class Names:
    """The declarations of a normalised source, checked against each other."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        """Collects the declarations. `kinds` tells what each name is, and `fields` gives each field's coordinates."""
        record = read_mesh(source["mesh"]) if "mesh" in source else None
        self.mesh = record.shape if record else None
        self.mesh_coordinates = record.coordinates if record else ()
        self.coordinates = (*self.mesh_coordinates, *map(str, source.get("domain", ())))
        if len(self.coordinates) > limits.COORDINATES:
            raise ProblemError(f"the domain is past the limit of {limits.COORDINATES} coordinates.")
        self._check_mesh(source)
        self.kinds: dict[str, str] = dict.fromkeys(self.mesh_coordinates, "coordinate")
        for key, kind in _KINDS.items():
            for name in source.get(key, ()):
                self._declare(name, kind)
        for name, entry in source.get("unknowns", {}).items():
            self._declare(name, "function to identify" if "of" in entry else "constant to identify")
        self.eigenvalue = str(source["eigenvalue"]) if "eigenvalue" in source else None
        if self.eigenvalue:
            self._declare(source["eigenvalue"], "constant to solve for")
        # The sign of each name that stands for an infinity: the built-in ones, and parameters that are given as one.
        self.infinities = {name: 1 for name in INFINITY_NAMES if name not in self.kinds}
        for name, text in source.get("parameters", {}).items():
            if text.lstrip("+-") in INFINITY_NAMES and text.lstrip("+-") not in self.kinds:
                self.infinities[name] = -1 if text.startswith("-") else 1
        self.functions = tuple(str(name) for name, kind in self.kinds.items() if kind == "function to identify")
        for name in self.kinds:
            if reading := self._derivative(name):
                message = f"'{name}' also reads as a derivative of {reading[0]}. Give it another name."
                raise ProblemError(message, origin_of(name))
        self.family = self._coordinates(source.get("family", ()), "family")
        self.periodic = self._coordinates(source.get("periodic", ()), "periodic")
        self.space = tuple(name for name in self.coordinates if name != TIME and name not in self.family)
        self.fields = {str(name): self._arguments(name, of) for name, of in source["fields"].items()}
        self.complex_fields = {name: (f"re({name})", f"im({name})") for name in self._complex(source)}
        # The fields that are solved for. Lowering meets both these and the complex ones.
        self.real_fields = {
            part: own for name, own in self.fields.items() for part in self.complex_fields.get(name, [name])
        }
        self.fields |= self.real_fields
        self._check_roles(source)
        # What `on` may name besides the parts, and the mesh's volumes that no declared name hides.
        if self.mesh is None:
            self.boundaries = (BOUNDARY, BOX, *map(str, source.get("region", ())))
        else:
            self.boundaries = (BOUNDARY, *self.mesh.surfaces)
        volumes = self.mesh.volumes if self.mesh is not None else ()
        self.volumes = {name: index for index, name in enumerate(volumes) if name not in self.kinds}

    def volume_level(self, name: str) -> Expr:
        """The function that is positive in a volume of the mesh."""
        return Indicator(self.volumes[name], *map(symbol, self.mesh_coordinates))

    def split(self, name: str) -> tuple[str, tuple[str, ...]]:
        """A name without its suffix of derivatives, and their coordinates."""
        return (name, ()) if name in self.kinds else self._derivative(name) or (name, ())

    def _derivative(self, name: str) -> tuple[str, tuple[str, ...]] | None:
        """The field or defined name, and the coordinates, that a name such as `u_xt` spells."""
        readings = {
            (name[:cut], spelling)
            for cut, letter in enumerate(name[:_LONGEST])
            if letter == "_" and self.kinds.get(name[:cut]) in ("field", "defined name", "function to identify")
            for spelling in self._spellings(name[cut + 1 : cut + 1 + _LONGEST])
        }
        if len(readings) > 1:
            message = f"'{name}' reads as more than one derivative. Write diff(...), or rename a coordinate."
            raise ProblemError(message, origin_of(name) if name in self.kinds else None)
        return next(iter(readings), None)

    def _spellings(self, letters: str) -> list[tuple[str, ...]]:
        """Up to two ways to cut the letters into coordinates.

        Two are enough to show that a suffix is ambiguous.
        """
        ways: list[list[tuple[str, ...]]] = [[()]]
        for end in range(1, len(letters) + 1):
            last = [name for name in self.coordinates if letters.endswith(name, 0, end)]
            ways.append(sorted({tuple(sorted((*way, name))) for name in last for way in ways[end - len(name)]})[:2])
        return ways[-1] if letters else []

    def _complex(self, source: Mapping[str, Any]) -> list[str]:
        """The complex fields: those listed under `complex`, or else all if the problem holds an imaginary number."""
        for name in source.get("complex", ()):
            if name not in self.fields:
                hint = suggestion(name, self.fields)
                raise ProblemError(f"'{name}' in 'complex' is not a field.{hint}", origin_of(name))
        if source.get("mode", (0, 0))[1]:
            return list(self.fields)
        if "complex" in source:
            return [name for name in self.fields if name in source["complex"]]
        texts = [text for key in ("equations", "conditions", "events") for text in source.get(key, ())]
        texts += [text for key in ("parameters", "define", "guess") for text in source.get(key, {}).values()]
        joined = " ".join(texts)
        return list(self.fields) if "j" in joined and _IMAGINARY_NUMBER.search(joined) else []

    def _declare(self, name: str, kind: str) -> None:
        """Notes what a name is. It may be only one thing."""
        if name in self.kinds:
            first = origin_of(next(earlier for earlier in self.kinds if earlier == name))
            place = f" (line {first.line})" if first.line else ""
            hint = " An eigenvalue is declared only under 'eigenvalue'." * (kind == "constant to solve for")
            message = f"'{name}' cannot be both a {self.kinds[name]}{place} and a {kind}.{hint}"
            raise ProblemError(message, origin_of(name))
        self.kinds[name] = kind

    def _coordinates(self, names: list[str], user: str) -> tuple[str, ...]:
        """The names that a key or a field lists, in the domain's order. Each must be a coordinate."""
        for name in names:
            if name not in self.coordinates:
                hint = suggestion(name, self.coordinates) or f" The domain has {', '.join(self.coordinates)}."
                raise ProblemError(f"'{name}' in '{user}' is not a coordinate.{hint}", origin_of(name))
        return tuple(name for name in self.coordinates if name in names)

    def _arguments(self, field: str, names: list[str]) -> tuple[str, ...]:
        """A field's coordinates, which must be listed in the domain's order."""
        ordered = self._coordinates(names, field)
        if ordered != tuple(names):
            message = f"list the coordinates of {field} in the domain's order: [{', '.join(ordered)}]."
            raise ProblemError(message, origin_of(field))
        return ordered

    def _check_mesh(self, source: Mapping[str, Any]) -> None:
        """A mesh gives all of space, so no other key may shape it."""
        if self.mesh is None:
            return
        given = ", ".join(self.mesh_coordinates)
        for name in source.get("domain", ()):
            if name in self.mesh_coordinates or name not in (TIME, *source.get("family", ())):
                message = f"the mesh gives all of space ({given}), so 'domain' may list only t and a family."
                raise ProblemError(message, origin_of(name))
        for name in source.get("family", ()):
            if name in self.mesh_coordinates:
                raise ProblemError(f"'{name}' is a coordinate of the mesh, and cannot index a family.", origin_of(name))
        for name in source.get("region", ()):
            message = "the mesh gives the shape, so there can be no 'region'. Name a part of it under 'define'."
            raise ProblemError(message, origin_of(name))

    def _check_roles(self, source: Mapping[str, Any]) -> None:
        """The family, the coordinate system and the regions' names must fit the domain."""
        for name in source.get("family", ()):
            if name == TIME or name in self.periodic:
                role = "time" if name == TIME else "periodic"
                raise ProblemError(f"'{name}' is {role}, so it cannot index a family.", origin_of(name))
        system = source.get("coordinates")
        if system in _SYSTEM_SPACES:
            allowed = _SYSTEM_SPACES[system]
            if "r" not in self.space or not any(set(self.space) <= names for names in allowed):
                wanted = "r alone" if system == "spherical" else "r, with z or theta if needed"
                found = ", ".join(self.space) or "none"
                raise ProblemError(f"{system} space is {wanted}, but the domain has {found}.", origin_of(system))
        for name in source.get("region", ()):
            if name in (BOX, BOUNDARY):
                raise ProblemError(f"'on {name}' has its own meaning. Give the region another name.", origin_of(name))
