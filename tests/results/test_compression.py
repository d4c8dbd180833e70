"""Long marches on meshes are stored compactly, and a mesh that fields share is stored once."""

from dataclasses import replace

import numpy as np
import pytest

from pdsl.fields.axes import CellAxis
from pdsl.fields.base import restore
from pdsl.fields.mesh import MeshField
from pdsl.results import compression
from pdsl.results.container import Contents, read_container, write_container
from pdsl.results.sampling import Samples
from tests.results.meshes import disc, meshed


@pytest.fixture(scope="module")
def wave():
    """Its first steps are a millionth as long as its last."""
    mesh = meshed(disc(1), 2, 0.15, 6).mesh
    steps = CellAxis(np.append(np.geomspace(1e-8, 0.01, 7), np.linspace(0.1, 1, 10)), tuple(np.linspace(-1, 1, 6)))
    x, y = mesh.nodes(6).positions.T
    return MeshField(("x", "y", "t"), mesh, 6, 300 + np.sin(3 * x + y * y - 5 * steps.points[:, None]), ("t", steps))


def stored(path, **records):
    write_container(path, Contents("test", {}, records), Samples({}, {}, {}))
    return read_container(path, "test").records


def test_values_slopes_and_rates_are_kept_far_within_tol(wave, tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "LARGEST_EXACT", 0)
    again = restore(compression.expanded(stored(tmp_path / "a.nc", u=compression.record_of(wave, 1e-4))["u"]))
    assert (tmp_path / "a.nc").stat().st_size < wave.values.nbytes / 6
    random = np.random.default_rng(0)
    points = [*random.uniform(-0.7, 0.7, (2, 200)), np.geomspace(1e-6, 1, 200)]
    for derivative in ((), ("x",), ("t",)):
        assert again.at(points, derivative) == pytest.approx(wave.at(points, derivative), abs=1e-5, rel=0)


def test_a_short_march_is_exact_and_its_mesh_is_stored_once(wave, tmp_path):
    record = compression.record_of(wave, 1e-4)
    records = stored(tmp_path / "two.nc", u=record, v=replace(record, arrays={**record.arrays, "values": np.ones(3)}))
    assert np.array_equal(restore(records["u"]).values, wave.values)
    largest = max((key for key in record.arrays if key.startswith("mesh/")), key=lambda key: record.arrays[key].size)
    assert np.shares_memory(records["u"].arrays[largest], records["v"].arrays[largest])
    assert np.array_equal(records["v"].arrays[largest], record.arrays[largest])
