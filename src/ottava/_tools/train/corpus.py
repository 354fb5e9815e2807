"""Reads the files that a run trains on, and says what is wrong with them."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ottava._core.host import file_kinds, memory
from ottava._tools.train.settings import TrainError

_CHUNK_BYTES = 2**22  # Reading by chunks needs no second copy of a file.


class Corpus(NamedTuple):
    text: bytearray
    sha256: str
    notes: list[str]  # About the files that are empty or not text.


def name(files: Sequence[Path]) -> str:
    """Returns what a message calls the corpus."""
    return str(files[0]) if len(files) == 1 else f"the text of the {len(files)} files"


def read(files: Sequence[Path], room: int, trained_on: str | None) -> Corpus:
    """Joins the bytes of `files`, which may take `room` bytes of memory.

    Compressed files and Git LFS pointers are refused, unless the joined bytes have the SHA-256 `trained_on`: a run
    that began on them can still be resumed.
    """
    size = sum(map(_size, files))
    if size > room:
        raise _too_large(files, f"it has {memory.in_words(size)}, and there is room for {memory.in_words(room)}")
    text, empty, binary, refusal = bytearray(), [], [], None
    for file in files:
        with _reading(file), file.open("rb") as stream:
            chunk = head = stream.read(file_kinds.HEAD_BYTES)
            if not head:
                empty.append(f"Skipping {file}, which is empty")
            elif problem := file_kinds.without_content(head) or file_kinds.compressed(head):
                refusal = refusal or TrainError(f"{file} {problem}")
                if trained_on is None:
                    raise refusal
            elif problem := file_kinds.not_text(head):
                binary.append(f"Training on the raw bytes of {file}, which {problem}")
            try:
                while chunk:
                    text += chunk
                    if len(text) > room:  # The size of a pipe is not known beforehand.
                        raise MemoryError
                    chunk = stream.read(_CHUNK_BYTES)
            except MemoryError:
                raise _too_large(files, f"memory ran out after {memory.in_words(len(text))}") from None
    sha256 = hashlib.sha256(text).hexdigest()
    if refusal and sha256 != trained_on:
        raise refusal
    return Corpus(text, sha256, [_summary(lines) for lines in (empty, binary) if lines])


def _size(file: Path) -> int:
    with _reading(file):
        if file.is_dir():
            raise TrainError(f"{file} is a folder: name the files in it, such as {file / '*.txt'}")
        if file.is_char_device():
            raise TrainError(f"{file} is a device, not a file")
        return file.stat().st_size


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainError(f"cannot read {file}: {error.strerror}") from error


def _too_large(files: Sequence[Path], figures: str) -> TrainError:
    return TrainError(f"{name(files)} is too large for memory: {figures}. Train on a part of it")


def _summary(lines: list[str]) -> str:
    return f"{lines[0]}, and {len(lines) - 1} more like it." if len(lines) > 1 else f"{lines[0]}."
