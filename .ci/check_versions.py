"""Runs the tests on the oldest or the newest versions that setup.cfg allows, in an environment of their own.

Run it with the Python to be tested, as in `python3.13 .ci/check_versions.py newest`. Further arguments go to pytest.
Each environment takes several GB, which is why .ci/run leaves this out.
"""

import argparse
import configparser
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOR_THE_TESTS = ["dask[distributed]", "hypothesis", "jsonschema", "pytest", "pytest-xdist", "vtk"]
# The oldest matplotlib and typer use names that the newest pyparsing and click deprecate. pdsl uses neither directly.
OF_OLD_LIBRARIES = ["-W", "ignore::pyparsing.PyparsingDeprecationWarning", "-W", "ignore:'click.:DeprecationWarning"]


def requirements(end: str) -> list[str]:
    """What pdsl needs, with each library held to its lower bound if `end` is "oldest"."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = setup["options"]["install_requires"].strip().splitlines()
    return [line.replace(">=", "==", 1) for line in lines] if end == "oldest" else lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("end", choices=["oldest", "newest"])
    options, for_pytest = parser.parse_known_args()
    folder = ROOT / f".venv-{options.end}"
    venv.create(folder, with_pip=True)
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*install, "--upgrade", *requirements(options.end), *FOR_THE_TESTS], check=True)
    subprocess.run([*install, "--no-deps", "--editable", ROOT], check=True)
    tests = [python, "-m", "pytest", *(for_pytest or ["-n", "auto", "-m", "not slow and not long"])]
    tests += OF_OLD_LIBRARIES if options.end == "oldest" else []
    return subprocess.run(tests, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode


if __name__ == "__main__":
    sys.exit(main())
