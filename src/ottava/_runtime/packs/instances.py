"""What names a compiled kernel, and what the launcher needs of one."""

import functools
import hashlib
import importlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from ottava._core.version import __version__

CORE_SOURCES = ("adam", "formats", "groups", "microscaling", "operands", "sizes", "specs")  # Those that kernels import.

# Variables that change the code which Triton makes. Line information is apart, because a build sets that itself.
_COMPILER_VARIABLES = (
    "DISABLE_LLVM_OPT",
    "DISABLE_MMA_V3",
    "DISABLE_PTXAS_OPT",
    "PTXAS_OPTIONS",
    "TRITON_DEBUG",
    "TRITON_FORCE_DISABLE_FP_FUSION",
    "TRITON_KERNEL_OVERRIDE",
    "TRITON_LIBDEVICE_PATH",
    "TRITON_OVERRIDE_ARCH",
    "TRITON_PTXAS_BLACKWELL_PATH",
    "TRITON_PTXAS_PATH",
)


class PackError(Exception):
    """A problem that the user can mend."""


class Toolchain(NamedTuple):
    """What turns an `Instance` into machine code."""

    ottava: str
    source: str  # A digest of the kernels' source, which can change within a version.
    triton: str

    def difference(self, other: "Toolchain") -> str:
        """Why what this one made is of no use under `other`, or nothing if it is."""
        if self.ottava != other.ottava:
            return f"it is for Ottava {self.ottava}, and this is {other.ottava}"
        if self.triton != other.triton:
            return f"it is for Triton {self.triton}, and this is {other.triton}"
        return "" if self.source == other.source else f"it is for another revision of Ottava {self.ottava}"


@functools.cache
def toolchain() -> Toolchain:
    """Triton is known by its version alone. Hashing its files, as its own cache does, would slow the first step."""
    return Toolchain(
        __version__, source_digest(Path(__file__).parents[2]), importlib.import_module("triton").__version__
    )


def compiler_variables() -> list[str]:
    return [os.environ.get(name, "") for name in _COMPILER_VARIABLES]


def source_digest(package: Path) -> str:
    """Returns a digest of the kernels, of the records and sizes that they use, and of the code that compiles them."""
    files = [package / "_core" / f"{name}.py" for name in CORE_SOURCES]
    files += [package / "_runtime" / "launch.py", *sorted((package / "_kernels").rglob("*.py"))]
    return digest([[file.relative_to(package).as_posix(), file.read_text(encoding="utf-8")] for file in files])


def digest(plain: Any) -> str:
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


class Instance(NamedTuple):
    """A kernel for one architecture and one kind of argument list, as plain data."""

    kernel: str
    capability: int
    options: dict[str, Any]  # The fields of `launch.Options`.
    kinds: list[Any]  # As `launch.Signature` describes them.

    @property
    def key(self) -> str:
        return digest([toolchain(), self])


class Compiled(NamedTuple):
    kernel: str
    capability: int
    cubin: bytes
    threads: int
    shared: int  # Bytes of shared memory.
    boxes: list[tuple[tuple[int, ...], int]]  # For each descriptor, the box and swizzle that the compiler chose.
