import csv
import errno
import os
from pathlib import Path

import h5py
import meshio
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import pdsl
from pdsl import ProblemError
from pdsl.results.container import Contents, write_container
from pdsl.results.sampling import Samples


@pytest.fixture
def saved(rod, tmp_path):
    rod.save(tmp_path / "rod.nc", x=[0, 0.5], t=[0, 1])
    return tmp_path / "rod.nc"


def test_a_loaded_solution_gives_the_same_numbers(rod, saved):
    loaded = pdsl.load(saved)
    x, t = np.random.default_rng(0).uniform(size=(2, 50))
    assert_array_equal(loaded["flux*bath"](x=x, t=t), rod["flux*bath"](x=x, t=t))
    assert_array_equal(loaded["flux"].error(x=x, t=t), rod["flux"].error(x=x, t=t))
    assert loaded.report == rod.report
    assert loaded.statement.source == rod.statement.source


def test_an_unchecked_attempt_stays_unchecked(known, tmp_path):
    known({"α": [0, 1]}, {"φ": "α"}, gap=None, name="Wärme", description="long " * 15000).save(tmp_path / "a.nc")
    loaded = pdsl.load(tmp_path / "a.nc")
    assert (loaded.checked, loaded.companion, loaded.statement.name) == (False, None, "Wärme")
    assert xarray.load_dataset(tmp_path / "a.nc").attrs["status"] == "unchecked"


def test_xarray_opens_the_file(rod, tmp_path):
    rod.save(tmp_path / "rod.nc")
    opened = xarray.load_dataset(tmp_path / "rod.nc")
    xarray.testing.assert_equal(opened, rod.to_xarray())
    assert (opened["T"].dims, opened["bath"].dims, opened.attrs["title"]) == (("x", "t"), ("t",), "Rod")
    assert opened["T"].sel(x=0.5, t=1) == pytest.approx(np.exp(-1))


def test_samples_resolve_a_front(known):
    edges = np.concatenate([[-1], np.linspace(-1e-4, 1e-4, 21), [1]])
    solution = known({"x": [-1, 1], "t": [0, 1]}, {"u": "tanh(x/1e-5)"}, edges={"x": edges})
    assert np.abs(solution.to_xarray()["u"].diff("x")).max() < 0.3


def test_a_truncated_file_is_refused(saved):
    whole = saved.read_bytes()
    for size in (0, 7, 100, len(whole) // 2, len(whole) - 1):
        saved.write_bytes(whole[:size])
        with pytest.raises(ProblemError, match="damaged"):
            pdsl.load(saved)


def test_one_changed_number_is_noticed(saved):
    with h5py.File(saved, "r+") as file:
        file["pdsl-records/numbers"][5] += 1e-9
    with pytest.raises(ProblemError, match=r"damaged.*checksum"):
        pdsl.load(saved)


def test_a_newer_file_asks_for_an_upgrade(saved):
    with h5py.File(saved, "r+") as file:
        file.attrs["pdsl_format"] = 99
    with pytest.raises(ProblemError, match=r"format 99.*Upgrade"):
        pdsl.load(saved)


def test_other_files_are_told_apart(tmp_path):
    xarray.Dataset({"u": ("x", [1.0])}).to_netcdf(tmp_path / "foreign.nc", engine="h5netcdf")
    (tmp_path / "slab.yaml").write_text("fields: T")
    write_container(tmp_path / "other.nc", Contents("checkpoint", {}, {}), Samples({}, {}, {}))
    write_container(tmp_path / "hollow.nc", Contents("solution", {}, {}), Samples({}, {}, {}))
    for name, words in {
        "foreign.nc": "not saved by pdsl",
        "slab.yaml": "Problem.load",
        "other.nc": "checkpoint, not a solution",
        "hollow.nc": "damaged",
        "absent.nc": "Cannot read",
    }.items():
        with pytest.raises(ProblemError, match=words):
            pdsl.load(tmp_path / name)


@pytest.mark.parametrize("name", ["old.nc", "old.csv", "old.vtu", "old.png"])
def test_a_full_disk_leaves_the_old_file_whole(rod, tmp_path, monkeypatch, name):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / name).write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ProblemError, match="No space left"):
        (rod.plot if name.endswith("png") else rod.save)(tmp_path / name, t=1)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "old")]


def test_saving_keeps_a_link_and_the_files_mode(rod, saved):
    saved.chmod(0o640)
    link = saved.with_name("latest.nc")
    link.symlink_to(saved)
    rod.save(link, x=0.25)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o640
    assert xarray.load_dataset(saved)["x"].values.tolist() == [0.25]


@pytest.mark.parametrize(("name", "words"), [("no/a.nc", "no folder"), ("a.txt", "must end in"), ("", "is a folder")])
def test_bad_paths_are_explained(rod, tmp_path, name, words):
    with pytest.raises(ProblemError, match=words):
        rod.save(tmp_path / name)


def test_csv_has_a_row_per_point_outside_the_holes(plate, rod, tmp_path):
    def rows(solution, **axes):
        solution.save(tmp_path / "table.csv", **axes)
        header, *numbers = csv.reader(Path(tmp_path, "table.csv").read_text().splitlines())
        return header, np.array(numbers, dtype=float)

    header, numbers = rows(plate, x=[-1, 0, 1], y=0)
    assert header == ["x", "y", "u"]
    assert_allclose(numbers, [[-1, 0, 1], [1, 0, 1]])
    assert_allclose(rows(rod, x=0.5, t=[0, np.log(2)])[1][:, 2:], [[1, 0], [0.5, 0.5]], atol=1e-12)


@pytest.mark.parametrize("suffix", [".vtu", ".vtk"])
def test_vtk_holds_space_and_snapshots(plate, rod, tmp_path, suffix):
    path = tmp_path / f"mesh{suffix}"
    plate.save(path)
    mesh = meshio.read(path)
    used = np.unique(mesh.cells_dict["triangle"])
    x, y, _ = mesh.points[used].T
    assert np.hypot(x, y).min() == pytest.approx(0.5)
    assert_allclose(mesh.point_data["u"].ravel()[used], 2 - x**2 - 2 * y**2, atol=1e-12)
    rod.save(path, t=[0, 2])
    assert set(meshio.read(path).point_data) == {f"{name}(t={t})" for name in ("T", "bath", "flux") for t in (0, 2)}


def test_vtk_draws_a_cylinder_round(known, tmp_path):
    domain = {"r": [1, 2], "theta": [0, 3], "z": [0, 1]}
    known(domain, {"u": "r*z"}, coordinates="cylindrical").save(tmp_path / "pipe.vtu", r=[1, 2], z=[0, 1])
    mesh = meshio.read(tmp_path / "pipe.vtu")
    x, y, z = mesh.points.T
    assert mesh.cells[0].type == "hexahedron"
    assert_allclose(mesh.point_data["u"], np.hypot(x, y) * z, atol=1e-12)
