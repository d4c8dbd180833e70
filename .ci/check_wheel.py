"""Checks that the wheel holds all of pdsl and nothing else, and that it and a git install work outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOMES = {"pdsl": "pdsl", "solvers": "pdsl/solvers", "equations": "pdsl/equations"}
ROD = "domain: {x: [0, 1]}\nfields: u\nequations: u_xx = -2\nconditions: u = 0 on boundary\n"
DISC = (
    "domain: {x: [-1, 1], y: [-1, 1]}\nregion: {rim: x^2 + y^2 < 1}\nfields: u\n"
    "equations: laplace(u) = -4\nconditions: u = 0 on rim\n"
)


def run(*command: object, **options: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def repository(scratch: Path) -> Path:
    """A copy of the working tree, committed. In place, setuptools would pack what an earlier build left behind."""
    source = scratch / "source"
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=left_out)
    shutil.copy(ROOT / ".gitignore", source)
    git = ("git", "-C", source, "-c", "user.name=check", "-c", "user.email=check@example.invalid")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Check the install"]):
        run(*git, *step)
    return source


def build(source: Path, scratch: Path) -> Path:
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


def check_use(requirement: object, scratch: Path) -> None:
    site, work = scratch / "site", scratch / "work"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        requirement,
    )
    work.mkdir()
    for name in ("solvers", "equations"):
        (work / f"{name}.py").write_text("raise SystemExit('pdsl imported a module of the user')\n")
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(work)])}}
    script = "import pdsl; print(pdsl.__file__, pdsl.solvers.__file__, pdsl.equations.__file__, sep='\\n')"
    for file in run(sys.executable, "-c", script, **options).splitlines():
        if not Path(file).is_relative_to(site):
            sys.exit(f"{file} was imported instead of the installed copy.")
    (work / "rod.yaml").write_text(ROD)
    (work / "disc.yaml").write_text(DISC)
    for file in ("poisson", "rod.yaml", *["disc.yaml"] * bool(find_spec("ngsolve"))):
        if not json.loads(run(site / "bin" / "pdsl", "solve", file, "--json", **options))["checked"]:
            sys.exit(f"Installed from {requirement}, pdsl did not solve {file}.")


def check_without_links(source: Path, scratch: Path) -> None:
    """A clone with no symbolic links, as on Windows, must work from its root."""
    run("git", "clone", "--config", "core.symlinks=false", source, scratch)
    script = "import pdsl; print(pdsl.solvers.__file__, pdsl.equations.__file__, sep='\\n')"
    for file in run(sys.executable, "-c", script, cwd=scratch).splitlines():
        if not Path(file).is_relative_to(scratch):
            sys.exit(f"In a clone without links, {file} was imported.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        source = repository(scratch)
        wheel = build(source, scratch)
        check_contents(wheel)
        check_use(wheel, scratch / "from-wheel")
        check_use(f"git+{source.as_uri()}", scratch / "from-git")
        check_without_links(source, scratch / "no-links")
    print(
        "The wheel holds all of pdsl and nothing else. Installed from it and from git, pdsl solves in another folder."
    )
