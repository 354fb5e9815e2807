"""The one error that reading and writing saved scales raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class ExtraStateError(ValueError):
    """An `_extra_state` that cannot be used. Its argument completes the sentence "The _extra_state ..."."""

    def __str__(self) -> str:
        return f"The _extra_state {self.args[0]}."


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Reports any failure to parse `what` as damage: parsers raise many kinds of error on bad bytes."""
    try:
        yield
    except ExtraStateError:
        raise
    except Exception as error:
        raise ExtraStateError(f"is damaged: its {what} cannot be read") from error
