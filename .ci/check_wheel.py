"""Builds the wheel, and checks that it holds all of pdsl and nothing else, and works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOMES = {"pdsl": "pdsl", "solvers": "pdsl/solvers", "equations": "pdsl/equations"}


def run(*command: object, **options: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def build(scratch: Path) -> Path:
    # From a copy, since setuptools would pack whatever an earlier build left behind.
    source = scratch / "source"
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=left_out)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch, source)
    return next(scratch.glob("*.whl"))


def source_files() -> set[str]:
    """Where each file belongs in the wheel. The walk does not follow the links inside pdsl/."""
    return {
        (home / Path(parent, name).relative_to(ROOT / folder)).as_posix()
        for folder, home in HOMES.items()
        for parent, _, names in os.walk(ROOT / folder)
        for name in names
        if Path(parent).name != "__pycache__" and not name.startswith(".") and not name.endswith(".md")
    }


def check_contents(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if not name.partition("/")[0].endswith(".dist-info")}
    expected = source_files()
    if packed != expected:
        sys.exit(f"The wheel lacks {sorted(expected - packed)} and should not hold {sorted(packed - expected)}.")


def check_use(wheel: Path, scratch: Path) -> None:
    site, work = scratch / "site", scratch / "work"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    work.mkdir()
    for name in ("solvers", "equations"):
        (work / f"{name}.py").write_text("raise SystemExit('pdsl imported a module of the user')\n")
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(work)])}}
    script = "import pdsl; print(pdsl.__file__, pdsl.solvers.__file__, pdsl.equations.__file__, sep='\\n')"
    for file in run(sys.executable, "-c", script, **options).splitlines():
        if not Path(file).is_relative_to(site):
            sys.exit(f"{file} was imported instead of the wheel's copy.")
    if not json.loads(run(site / "bin" / "pdsl", "solve", "poisson", "--json", **options))["checked"]:
        sys.exit("The installed wheel did not solve a shipped equation.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        wheel = build(scratch)
        check_contents(wheel)
        check_use(wheel, scratch)
    print("The wheel holds all of pdsl and nothing else, and solves from another folder.")
