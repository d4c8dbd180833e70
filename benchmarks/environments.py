"""The peers' environments. Each is a folder in `.peers/`, made on first use from its file in `requirements/`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = Path(os.environ.get("PDSL_PEERS", ROOT / ".peers")).absolute()


def python_for(runner):
    """Return the interpreter that can import a runner."""
    if runner.startswith("pdsl") or runner == "solve_ivp":
        return Path(sys.executable)
    name = runner if runner in ("dedalus", "dolfinx", "finite_volumes", "pypesto") else "pypi"
    create = _create_conda if name in ("dedalus", "dolfinx") else _create_venv
    folder = PEERS / name
    if not folder.exists():
        print(f"Installing {folder}", file=sys.stderr)
        try:
            create(folder, Path(__file__).parent / "requirements" / f"{name}.txt")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)  # The next run would take half an environment for a whole one.
            raise
    return folder / "bin" / "python"


def _create_venv(folder, requirements):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "-qr", requirements], check=True)


def _create_conda(folder, requirements):
    installer = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if installer is None:
        sys.exit(f"{folder.name} comes from conda-forge. Install micromamba, mamba or conda, or choose other peers.")
    subprocess.run([installer, "create", "-qy", "-p", folder, "-c", "conda-forge", "--file", requirements], check=True)
