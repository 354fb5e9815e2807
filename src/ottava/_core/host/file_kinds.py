"""Recognise, from its first bytes, a file that is not what its reader needs.

Each function returns words that complete the sentence "The file ...", or None if it finds nothing wrong.
"""

import re
import unicodedata
from pathlib import Path

HEAD_BYTES = 16_384  # How much of a file these functions need.

_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+(ext-.*\s+)*oid sha256:.*\s+size \d+\s*")
_COMPRESSED = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\0",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "zip": rb"PK\x03\x04",
}
# These can hold enough plain text at their start to pass for it.
_CONTAINERS = {
    "a PDF": rb"%PDF-\d",
    "a Parquet file": rb"PAR1\x15",
    "a tar archive": rb".{257}ustar( +)?\0",
    "a safetensors file": rb'.{4}\0{4}\{"',
}
# The control codes that text has no use for: all but white space, backspace, escape and the two shifts of ISO 2022.
_NOT_IN_TEXT = bytes([*range(0x08), *range(0x10, 0x1B), *range(0x1C, 0x20), 0x7F])
_WIDE_ENCODINGS = "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"


def read_head(path: Path) -> bytes:
    """Returns as much of the start of a file as the other functions need."""
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def without_content(head: bytes) -> str | None:
    """Says if the file is empty, or only stands in for one that was never downloaded."""
    if not head:
        return "is empty"
    if _LFS_POINTER.fullmatch(head):
        return "is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository"
    return None


def compressed(head: bytes) -> str | None:
    """Says if the file is in one of the common compressed formats."""
    name = _first_match(_COMPRESSED, head)
    return name and f"is compressed ({name}): decompress it first"


def not_text(head: bytes) -> str | None:
    """Says if the file is plainly not text, in any encoding."""
    if name := _first_match(_CONTAINERS, head):
        return f"is {name}, not text"
    controls = len(head) - len(head.translate(None, _NOT_IN_TEXT))
    if controls <= 0.05 * len(head):  # Among random bytes they are 11%.
        return None
    return None if any(_reads_as(encoding, head) for encoding in _WIDE_ENCODINGS) else "is not text"


def _first_match(signatures: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, signature in signatures.items() if re.match(signature, head, re.DOTALL)), None)


def _reads_as(encoding: str, head: bytes) -> bool:
    text = head.decode(encoding, "replace")
    strange = sum(c == "\ufffd" or (unicodedata.category(c) in ("Cc", "Cn", "Co") and c not in "\t\n\r") for c in text)
    return strange <= 0.02 * len(text)
