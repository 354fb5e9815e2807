"""The signals that stop a run."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import CalledProcessError
from types import FrameType
from typing import Any, Self


class StopRequest:
    """Turns the first Ctrl-C or SIGTERM into a flag, so that no step is left half done. A second acts as usual."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore()

    @contextmanager
    def tolerating(self) -> Iterator[None]:
        """A terminal's Ctrl-C also kills ptxas, if a kernel is being compiled. That is the stop, and no failure."""
        try:
            yield
        except Exception as error:
            cause = error.__context__
            if not (self.signal and isinstance(cause, CalledProcessError) and cause.returncode == -self.signal):
                raise

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.signal = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
