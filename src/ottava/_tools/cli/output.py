"""What every command does when its output is closed or full."""

import errno
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

CLOSED = 141  # The exit status that a shell gives a program which a closed pipe has ended.


class OutputError(Exception):
    """Standard output cannot be written. This is no `OSError`, so that no command blames it on one of its files."""

    def __init__(self, cause: OSError, terminal: bool) -> None:
        super().__init__(f"cannot write to standard output: {cause.strerror or cause}")
        # Whether the reader has gone: the other end of a pipe or a socket, or a terminal.
        self.closed = isinstance(cause, ConnectionError) or (terminal and cause.errno == errno.EIO)


class _Guarded:
    """A text stream that remembers the first write that failed, and discards all that follows."""

    def __init__(self, stream: TextIO, raises: bool) -> None:
        self._stream, self._terminal, self.raises = stream, stream.isatty(), raises
        self.failure: OutputError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            self.failure = self.failure or OutputError(error, self._terminal)
            # Python would otherwise try its buffer again as it exits, and complain.
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        # A progress bar is drawn by another thread, which cannot end the command.
        if self.failure and self.raises and threading.current_thread() is threading.main_thread():
            raise self.failure
        return len(text)

    def flush(self) -> None:
        """Does nothing, because each write is flushed."""


_stdout: _Guarded | None = None


@contextmanager
def guarded() -> Iterator[None]:
    """Makes a failed write to standard output raise `OutputError`, and one to standard error do nothing."""
    global _stdout
    # A stream is None if the process was started without it.
    _stdout = _Guarded(sys.stdout, raises=True) if sys.stdout else None
    stderr = _Guarded(sys.stderr, raises=False) if sys.stderr else None
    try:
        with redirect_stdout(_stdout), redirect_stderr(stderr):
            yield
    finally:
        _stdout = None


@contextmanager
def deferring_failure() -> Iterator[None]:
    """Lets a block finish its work though standard output fails, and raises the failure when the block ends."""
    if _stdout is None:
        yield
        return
    _stdout.raises = False
    try:
        yield
    finally:
        _stdout.raises = True
    if _stdout.failure:
        raise _stdout.failure


def failure() -> OutputError | None:
    """Returns the reason why standard output has failed, if it has."""
    return _stdout.failure if _stdout else None
