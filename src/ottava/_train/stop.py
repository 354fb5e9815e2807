"""The signals that stop a run."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import CalledProcessError
from types import FrameType
from typing import Any, Self

from ottava._train.ranks import Ranks
from ottava._train.settings import TrainError


class StopRequest:
    """Turns the first Ctrl-C or SIGTERM into a flag, so that no step is left half done.

    A second acts as usual, except under torchrun.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._signal = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore()

    def agreed(self) -> int | None:
        """The signal that has reached any rank. Every rank must ask at the same point, and gets the same answer."""
        return self._ranks.max(self._signal) or None

    @contextmanager
    def tolerating(self) -> Iterator[None]:
        """A terminal's Ctrl-C also kills ptxas, if a kernel is being compiled. That is the stop, and no failure."""
        try:
            yield
        except Exception as error:
            cause = error.__context__
            if not (self._signal and isinstance(cause, CalledProcessError) and cause.returncode == -self._signal):
                raise
            if self._ranks.parallel:  # The other ranks are still inside the step.
                raise TrainError("stopped while a kernel was being compiled, without saving") from error

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._signal = self._signal or number
        # A scheduler signals every process, and torchrun passes its own signal on, so there one request comes twice.
        if not self._ranks.parallel:
            self._restore()

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
