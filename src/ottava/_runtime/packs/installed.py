"""The packs that this process can see: those that `OTTAVA_KERNELS` names, then the installed ones."""

import functools
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from ottava._core.fallback import warn_once
from ottava._core.host.text import one_line
from ottava._runtime import hardware
from ottava._runtime.packs import archive, files
from ottava._runtime.packs.archive import Pack
from ottava._runtime.packs.instances import Compiled, Instance, PackError, toolchain


class Found(NamedTuple):
    path: Path
    pack: Pack | None
    refusal: str = ""  # Why there is no `pack`.

    def problem(self, capability: int | None = None) -> str:
        """Returns why this process cannot use the pack on a GPU of this `capability`, or on any, or else nothing."""
        if self.pack is None:
            return self.refusal
        if reason := hardware.triton_problem() or self.pack.toolchain.difference(toolchain()):
            return reason
        if capability is not None and capability not in self.pack.capabilities:
            return f"it is for {architectures(self.pack)}, and this GPU is sm_{capability}"
        return ""


def architectures(pack: Pack) -> str:
    return ", ".join(f"sm_{capability}" for capability in pack.capabilities) or "no GPU"


def folder() -> Path:
    return files.home() / "packs"


def install(data: bytes) -> Found:
    """Installs a pack under a name made from its content, so that installing it twice leaves one."""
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
        warn_once(
            "This run needs kernels that are in no pack, and compiles them. To pack them, repeat it with "
            "OTTAVA_RECORD_KERNELS=FILE and run `ottava kernels build --recorded FILE`."
        )
    return compiled


@functools.cache
def _usable(capability: int) -> dict[str, Compiled]:
    """Returns the usable packs. They are read once, so that one may be replaced or removed while a run goes on."""
    usable: dict[str, Compiled] = {}
    for found in search():
        if problem := found.problem(capability):
            warn_once(
                f"The kernel pack {str(found.path)!r} is passed over, because {one_line(problem)}. "
                "Kernels that no other pack has are compiled on first use."
            )
        elif found.pack is not None:
            usable = {key: c for key, c in found.pack.instances.items() if c.capability == capability} | usable
    return usable
