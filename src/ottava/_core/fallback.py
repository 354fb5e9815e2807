"""The warning that says when something slower, or in another precision, runs in place of what was asked for."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """Something slower, or in another precision, runs in place of what was asked for."""


def warn_once(message: str) -> None:
    """Gives a `FallbackWarning`, unless this process has given the same one already."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


@contextmanager
def warning_afresh() -> Iterator[None]:
    """Lets each warning be given again inside the block, and then forgets those that the block gave."""
    earlier = set(_warned)
    _warned.clear()
    try:
        yield
    finally:
        _warned.clear()
        _warned.update(earlier)
