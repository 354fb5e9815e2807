"""The pack format, which docs/kernels.md describes. A pack is read in memory, and nothing in it is ever extracted."""

import hashlib
import io
import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from ottava._core.host import file_kinds
from ottava._runtime.packs.instances import Compiled, PackError, Toolchain

FORMAT = 1
MOST_BYTES = 256 * 2**20  # Of the file, and of its members together once they are inflated.
_MOST_MEMBER_BYTES = 16 * 2**20
_MANIFEST = "manifest.json"
_CODE = re.compile(r"code/[0-9a-f]{64}\.cubin")
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, TypeError, RuntimeError, OverflowError


class Pack(NamedTuple):
    toolchain: Toolchain
    model: str  # What it was built for, in words.
    debug: bool
    instances: dict[str, Compiled]  # By `Instance.key`.

    @property
    def capabilities(self) -> list[int]:
        return sorted({compiled.capability for compiled in self.instances.values()})


def encode(pack: Pack) -> bytes:
    """Returns the bytes of a pack, which are always the same for the same pack."""
    members, entries = {}, {}
    for key, compiled in sorted(pack.instances.items()):
        entry = compiled._asdict()
        name = _code_name(entry.pop("cubin"))
        members[name], entries[key] = compiled.cubin, entry | {"code": name}
    manifest = {"format": FORMAT, **pack.toolchain._asdict(), "model": pack.model, "debug": pack.debug}
    members = {_MANIFEST: json.dumps(manifest | {"instances": entries}, indent=1).encode(), **members}
    _check_sizes([len(data) for data in members.values()])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def read_bytes(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for a writer.
            raise PackError("it is not a file")
        check_size(path.stat().st_size)
        return require_content(path.read_bytes())
    except OSError as error:
        raise PackError(f"it cannot be read ({error.strerror or error})") from error


def require_content(data: bytes) -> bytes:
    """Returns `data`, unless it is empty or is a Git LFS pointer."""
    if problem := file_kinds.without_content(data[: file_kinds.HEAD_BYTES]):
        raise PackError(f"it {problem}")
    return data


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise PackError(f"it is oversized: a pack may take {MOST_BYTES // 2**20} MiB")


def decode(data: bytes) -> Pack:
    """Checks every member. A `PackError` says what is wrong, with "it" for the pack."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return _decode(archive)
    except _DAMAGE as error:
        raise PackError(f"it is damaged, or not a pack ({type(error).__name__}: {error})") from error


def _decode(archive: zipfile.ZipFile) -> Pack:
    _check_sizes([member.file_size for member in archive.infolist()])
    manifest = json.loads(_inflate(archive, _MANIFEST))
    if _field(manifest, "format", int) != FORMAT:
        raise PackError(f"it has format {manifest['format']}, and this version of Ottava reads format {FORMAT}")
    code = {name: _inflate(archive, _inside(name)) for name in dict.fromkeys(archive.namelist()) if name != _MANIFEST}
    if any(name != _code_name(cubin) for name, cubin in code.items()):
        raise ValueError("machine code does not match its digest")
    return Pack(
        Toolchain(*(_field(manifest, name, str) for name in Toolchain._fields)),
        _field(manifest, "model", str),
        _field(manifest, "debug", bool),
        {key: _compiled(entry, code) for key, entry in _field(manifest, "instances", dict).items()},
    )


def _compiled(entry: Any, code: dict[str, bytes]) -> Compiled:
    return Compiled(
        _field(entry, "kernel", str),
        _count(entry["capability"]),
        code[_inside(_field(entry, "code", str))],
        _count(entry["threads"]),
        _count(entry["shared"]),
        [(tuple(map(_count, box)), _count(swizzle)) for box, swizzle in _field(entry, "boxes", list)],
    )


def _inflate(archive: zipfile.ZipFile, name: str) -> bytes:
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # The others inflate without a limit.
        raise ValueError(f"{name} is neither stored nor deflated")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)


def _check_sizes(sizes: list[int]) -> None:
    check_size(sum(sizes))
    if max(sizes, default=0) > _MOST_MEMBER_BYTES:
        raise PackError(f"it is oversized: a member of a pack may take {_MOST_MEMBER_BYTES // 2**20} MiB")


def _code_name(cubin: bytes) -> str:
    return f"code/{hashlib.sha256(cubin).hexdigest()}.cubin"


def _inside(name: str) -> str:
    if not _CODE.fullmatch(name):
        raise PackError(f"it names the path {name[:200]!r}, which is outside its code folder or is not machine code")
    return name


def _field(record: Any, name: str, kind: type) -> Any:
    if type(record[name]) is not kind:
        raise TypeError(f"{name} is not {kind.__name__}")
    return record[name]


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**31:
        raise ValueError("a size is not a whole number below 2**31")
    return value
