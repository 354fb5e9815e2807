"""What stops a run early: a signal, or the loss of its output."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import CalledProcessError
from types import FrameType
from typing import Any, Self

from ottava._tools.train.ranks import Ranks
from ottava._tools.train.settings import TrainError

_HANGUP = getattr(signal, "SIGHUP", None)  # Windows has none.


class StopRequest:
    """Turns Ctrl-C, SIGTERM, SIGHUP or a lost output into a flag, so that no step is left half done.

    A second Ctrl-C or SIGTERM acts as usual, except under torchrun.
    """

    def __init__(self, ranks: Ranks, output_lost: Callable[[], bool]) -> None:
        self._ranks, self._output_lost = ranks, output_lost
        self._received: list[int] = []
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if _HANGUP and signal.getsignal(_HANGUP) != signal.SIG_IGN:  # `nohup` ignores it, so that the run goes on.
            numbers.append(_HANGUP)
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore(*self._previous)

    def agreed(self) -> bool:
        """Returns whether any rank has been asked to stop. Every rank must ask at the same point."""
        return bool(self._ranks.max(bool(self._received) or self._output_lost()))

    def agreed_signal(self) -> int:
        """Returns the signal that has reached any rank, or 0. Every rank must ask at the same point."""
        return self._ranks.max(self._received[0] if self._received else 0)

    @contextmanager
    def tolerating(self) -> Iterator[None]:
        """A terminal's Ctrl-C also kills ptxas, if a kernel is being compiled. That is the stop, and no failure."""
        try:
            yield
        except Exception as error:
            cause = error.__context__
            if not (isinstance(cause, CalledProcessError) and -cause.returncode in self._received):
                raise
            if self._ranks.parallel:  # The other ranks are still inside the step.
                raise TrainError("stopped while a kernel was being compiled, without saving") from error

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._received.append(number)
        # A scheduler signals every process, and torchrun passes its own signal on, so there one request comes twice.
        # So does a hangup, from the shell and from the system, and it never means that the user is tired of waiting.
        if not self._ranks.parallel and number != _HANGUP:
            self._restore(signal.SIGINT, signal.SIGTERM)

    def _restore(self, *numbers: int) -> None:
        for number in numbers:
            signal.signal(number, self._previous[number])
