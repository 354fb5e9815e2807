"""The packs that this process can see: those that `OTTAVA_KERNELS` names, then the installed ones."""

import functools
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from ottava import _device
from ottava._host.text import one_line
from ottava._packs import archive, files
from ottava._packs.archive import Pack
from ottava._packs.instances import Compiled, Instance, PackError, toolchain


class Found(NamedTuple):
    path: Path
    pack: Pack | None
    refusal: str = ""  # Why there is no `pack`.

    def problem(self, capability: int | None = None) -> str:
        """Why this process cannot use it, on a GPU of this `capability` or on any. Nothing if it can."""
        if self.pack is None:
            return self.refusal
        if reason := _device.triton_problem() or self.pack.toolchain.difference(toolchain()):
            return reason
        if capability is not None and capability not in self.pack.capabilities:
            return f"it is for {architectures(self.pack)}, and this GPU is sm_{capability}"
        return ""


def architectures(pack: Pack) -> str:
    return ", ".join(f"sm_{capability}" for capability in pack.capabilities) or "no GPU"


def folder() -> Path:
    return files.home() / "packs"


def install(data: bytes) -> Found:
    """Named by its content, so that installing a pack twice leaves one."""
    pack = archive.decode(data)
    path = folder() / (hashlib.sha256(data).hexdigest()[:16] + files.SUFFIX)
    files.write_atomically(path, data)
    return Found(path, pack)


def search() -> list[Found]:
    named = [Path(name) for name in os.environ.get("OTTAVA_KERNELS", "").split(os.pathsep) if name]
    return [_open(path) for path in dict.fromkeys(named + files.packs_in(folder()))]


def _open(path: Path) -> Found:
    try:
        return Found(path, archive.decode(archive.read_bytes(path)))
    except PackError as error:
        return Found(path, None, str(error))


def find(instance: Instance) -> Compiled | None:
    usable = _usable(instance.capability)
    compiled = usable.get(instance.key)
    if usable and compiled is None:
        _device.warn_once(
            "This run needs kernels that are in no pack, and compiles them. To pack them, repeat it with "
            "OTTAVA_RECORD_KERNELS=FILE and run `ottava kernels build --recorded FILE`."
        )
    return compiled


@functools.cache
def _usable(capability: int) -> dict[str, Compiled]:
    """Read once, so that a pack may be replaced or removed while a run goes on."""
    usable: dict[str, Compiled] = {}
    for found in search():
        if problem := found.problem(capability):
            _device.warn_once(
                f"The kernel pack {str(found.path)!r} is passed over, because {one_line(problem)}. "
                "Kernels that no other pack has are compiled on first use."
            )
        elif found.pack is not None:
            usable = {key: c for key, c in found.pack.instances.items() if c.capability == capability} | usable
    return usable
