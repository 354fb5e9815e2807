"""Compiled kernels, each in a pack of its own that is named by a digest of all that went into it."""

import os
from collections.abc import Callable
from pathlib import Path

from ottava import _device
from ottava._packs import archive, files
from ottava._packs.instances import Compiled, Instance, PackError, compiler_variables, digest, toolchain


def folder() -> Path:
    return files.cache_folder()


def find(instance: Instance, debug: bool) -> Compiled | None:
    """A damaged entry counts as none, and is replaced when the kernel has been compiled again."""
    if os.environ.get("TRITON_ALWAYS_COMPILE") == "1":
        return None
    try:
        return archive.decode(archive.read_bytes(_entry(instance, debug))).instances.get(instance.key)
    except PackError:
        return None


def obtain(instance: Instance, debug: bool, make: Callable[[], Compiled]) -> Compiled:
    """Of the processes that want an instance at once, one makes it and the others wait for that."""
    if compiled := find(instance, debug):
        return compiled
    entry = _entry(instance, debug)
    with files.locked(entry.with_suffix(".lock")):
        if compiled := find(instance, debug):
            return compiled
        compiled = make()
        pack = archive.Pack(toolchain(), "an entry of the cache", debug, {instance.key: compiled})
        try:
            files.write_atomically(entry, archive.encode(pack))
        except OSError as error:
            _device.warn_once(
                f"Compiled kernels cannot be kept in {str(folder())!r} ({error.strerror}). "
                "Set OTTAVA_CACHE_DIR to a folder that can be written."
            )
        return compiled


def _entry(instance: Instance, debug: bool) -> Path:
    return folder() / (digest([instance.key, debug, compiler_variables()]) + files.SUFFIX)
