"""A component of the displacement of a nearly incompressible solid, which brings the pressure that was solved for.

The slopes of such a field must be read with that pressure, as `compiler/on_meshes/strains.py` does.
"""

from dataclasses import replace
from typing import Self

from pdsl.fields.base import Floats, Record
from pdsl.fields.mesh import MeshField


class DisplacementField(MeshField):
    """The component along the coordinate of space with the number `axis`. The first holds the `pressure` for all.

    `sign` is that with which its normal stress counts in the pressure.
    """

    kind = "displacement"
    axis: int
    sign: int
    pressure: MeshField | None

    @classmethod
    def of(cls, field: MeshField, axis: int, sign: int, pressure: MeshField | None) -> Self:
        """The plain field as such a component."""
        component = cls(field.coordinates, field.mesh, field.order, field.values, field.time)
        component.axis = axis
        component.sign = sign
        component.pressure = pressure
        return component

    def saved(self) -> Record:
        """A mesh field's record, with the axis, the sign, and the nodal values of any pressure."""
        record = super().saved()
        arrays: dict[str, Floats] = {"pressure": self.pressure.values} if self.pressure else {}
        settings = {**record.settings, "axis": self.axis, "sign": self.sign}
        return replace(record, settings=settings, arrays={**record.arrays, **arrays})

    @classmethod
    def restored(cls, record: Record) -> Self:
        """The field that `saved` gave this record of. The pressure is one degree lower."""
        field = MeshField.restored(record)
        axis = int(record.settings["axis"])
        pressure = None
        if not axis:
            pressure = MeshField(field.coordinates, field.mesh, field.order - 1, record.arrays["pressure"], field.time)
        return cls.of(field, axis, int(record.settings["sign"]), pressure)
