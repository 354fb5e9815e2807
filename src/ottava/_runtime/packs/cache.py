"""Compiled kernels, each in a pack of its own that is named by a digest of all that went into it."""

import os
from collections.abc import Callable
from pathlib import Path

from ottava._core.fallback import warn_once
from ottava._runtime.packs import archive, files
from ottava._runtime.packs.instances import Compiled, Instance, PackError, compiler_variables, digest, toolchain


def folder() -> Path:
    return files.cache_folder()


def find(instance: Instance, debug: bool) -> Compiled | None:
    """Returns a cached kernel, or None. A damaged entry counts as none, and is replaced after the next compile."""
    if os.environ.get("TRITON_ALWAYS_COMPILE") == "1":
        return None
    try:
        return archive.decode(archive.read_bytes(_entry(instance, debug))).instances.get(instance.key)
    except PackError:
        return None


def obtain(instance: Instance, debug: bool, make: Callable[[], Compiled]) -> Compiled:
    """Returns an instance, compiling it if need be. Of the processes that want it at once, one compiles it."""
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
            warn_once(
                f"Compiled kernels cannot be kept in {str(folder())!r} ({error.strerror}). "
                "Set OTTAVA_CACHE_DIR to a folder that can be written."
            )
        return compiled


def _entry(instance: Instance, debug: bool) -> Path:
    return folder() / (digest([instance.key, debug, compiler_variables()]) + files.SUFFIX)
