"""A setting of the whole process that several solves may need at once, in any threads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock


class ProcessSetting:
    """The first user makes the change, and the last undoes it. `change` notes how, as callbacks on the given stack."""

    def __init__(self, change: Callable[[ExitStack], None]) -> None:
        self._change = change
        self._lock = Lock()
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Meanwhile the setting is in force. It may be nested."""
        with self._lock:
            if not self._users:
                self._change(self._undo)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()
