"""Runs Netgen in a child process, since on a bad shape it may hang, crash, or print pages of warnings."""

import faulthandler
import math
import os
import signal
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from select import select
from typing import Any, NoReturn

_MOST_SECONDS = 60  # of processor time; a coarse mesh that can be made at all takes far less
_BEAT_SECONDS = 0.02  # of processor time, between the signs of life that the child gives
_STALL_SECONDS = 3.0  # without one: the child waits for threads of its parent, as after the user's own calls to Netgen
_POLL_SECONDS = 0.1


class MeshingFailure(Exception):
    """One attempt at a shape or its mesh went wrong. Another, with other settings, may succeed."""


def isolated_mesh(
    generate: Callable[[], Any], tick: Callable[[], None] = lambda: None, seconds: float = math.inf
) -> Any:
    """The Netgen mesh that `generate` returns, with its geometry. `tick` may end the wait by raising.

    Any exception in the child comes back as a MeshingFailure. Where processes cannot fork, there is no child.

    If the child stalls, the mesh is made in this process instead. `seconds` lowers the limit on its processor time.
    """
    from netgen import meshing

    if not hasattr(os, "fork"):
        return _attempt(generate)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        reader, writer = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads, which `_wait` covers
            child = os.fork()
        if child == 0:
            _run_child(generate, folder, writer)
        os.close(writer)
        try:
            has_ended = _wait(reader, tick, min(seconds, _MOST_SECONDS))
        finally:
            os.close(reader)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        if not has_ended:
            return _attempt(generate)
        if not (folder / "reason").exists():
            raise MeshingFailure("the mesher crashed")
        if reason := (folder / "reason").read_text(encoding="utf-8"):
            raise MeshingFailure(reason)
        mesh = meshing.Mesh()
        mesh.Load(str(folder / "mesh.vol"))
        return mesh


def _wait(reader: int, tick: Callable[[], None], seconds: float) -> bool:
    """Counts the child's signs of life until it ends. False means that it has stalled.

    `reader` is the pipe to which the child writes one byte at each beat. Raises MeshingFailure at the time limit.
    """
    beats = 0
    silent_polls = 0
    while beats * _BEAT_SECONDS < seconds:
        tick()
        if select([reader], [], [], _POLL_SECONDS)[0]:
            if not (signs := os.read(reader, 1024)):
                return True
            beats += len(signs)
            silent_polls = 0
        elif (silent_polls := silent_polls + 1) * _POLL_SECONDS > _STALL_SECONDS:
            return False
    raise MeshingFailure(f"the mesher did not finish in {seconds:.3g} s")


def _attempt(generate: Callable[[], Any]) -> Any:
    """Calls `generate`, and turns each way in which Netgen fails into a MeshingFailure."""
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


def _run_child(generate: Callable[[], Any], folder: Path, writer: int) -> NoReturn:
    """Saves the mesh, and then the reason why there is none, which is empty if there is one.

    Both go into `folder`. `writer` is the pipe that tells the parent that the child is still computing.
    """
    import resource

    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
        # Python writes a byte to the wakeup pipe at each signal, even while compiled code is running.
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGPROF, lambda *_: None)
        signal.siginterrupt(signal.SIGPROF, False)
        signal.setitimer(signal.ITIMER_PROF, _BEAT_SECONDS, _BEAT_SECONDS)
        resource.setrlimit(resource.RLIMIT_CPU, _cpu_limits(resource.getrlimit(resource.RLIMIT_CPU)[1]))
        try:
            _attempt(generate).Save(str(folder / "mesh.vol"))
            reason = ""
        except Exception as error:
            reason = str(error) or type(error).__name__
        (folder / "reason").write_text(reason, encoding="utf-8")
    finally:
        os._exit(0)


def _cpu_limits(hard: int) -> tuple[int, int]:
    """Limits at which the system ends a child whose parent was killed while it waited.

    They are the soft and the hard limit in seconds of processor time. A negative `hard` means that there is none.
    """
    return (2 * _MOST_SECONDS if hard < 0 else min(hard, 2 * _MOST_SECONDS)), hard
