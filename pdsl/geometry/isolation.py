"""Runs Netgen in a child process, since on a bad shape it may hang, crash, or print pages of warnings."""

import json
import os
import signal
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from select import select
from typing import Any, NoReturn

_MOST_SECONDS = 60  # of processor time; a coarse mesh that can be made at all takes far less
_POLL_SECONDS = 0.1


class MeshingFailure(Exception):
    """One attempt at a shape or its mesh went wrong. Another, with other settings, may succeed."""


def isolated_mesh(generate: Callable[[], Any], tick: Callable[[], None] = lambda: None) -> Any:
    """The Netgen mesh that `generate` returns, with its geometry. `tick` may end the wait by raising.

    Any exception in the child comes back as a MeshingFailure. Where processes cannot fork, there is no child.
    """
    from netgen import meshing

    if not hasattr(os, "fork"):
        return _attempt(generate)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "mesh.vol"
        reader, writer = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the child uses no other thread
            child = os.fork()
        if child == 0:
            _run_child(generate, path, writer)
        os.close(writer)
        try:
            while not select([reader], [], [], _POLL_SECONDS)[0]:
                tick()
            answer = os.read(reader, 4096)
        finally:
            os.close(reader)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        if reason := json.loads(answer) if answer else "the mesher crashed, or did not finish":
            raise MeshingFailure(reason)
        mesh = meshing.Mesh()
        mesh.Load(str(path))
        return mesh


def _attempt(generate: Callable[[], Any]) -> Any:
    from netgen import meshing, occ

    try:
        mesh = generate()
    except (meshing.NgException, occ.OCCException, RuntimeError) as error:
        raise MeshingFailure(f"the mesher gave up ({str(error).strip()})") from None
    # Netgen reports a face or a solid that it could not fill only by leaving it empty.
    geometry = mesh.GetGeometry()
    filled = (mesh.Elements2D() if mesh.dim == 2 else mesh.Elements3D()).NumPy()["index"]
    wanted = len(geometry.faces if mesh.dim == 2 else geometry.solids) if isinstance(geometry, occ.OCCGeometry) else 1
    if len(set(filled.tolist())) < max(wanted, 1):
        raise MeshingFailure("the mesher could not fill all of it")
    return mesh


def _run_child(generate: Callable[[], Any], path: Path, writer: int) -> NoReturn:
    """Saves the mesh, and then writes to the pipe why there is none, or an empty reason."""
    import resource

    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
        try:
            _attempt(generate).Save(str(path))
            reason = ""
        except Exception as error:
            reason = str(error)[:500] or type(error).__name__
        os.write(writer, json.dumps(reason).encode())
    finally:
        os._exit(0)
