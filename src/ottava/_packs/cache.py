"""Compiled kernels, each in a pack of its own that is named by a digest of all that went into it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ottava import _device
from ottava._packs import archive, files
from ottava._packs.instances import Compiled, Instance, PackError, digest, toolchain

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


def folder() -> Path:
    return files.home() / "compiled"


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
    with _locked(entry.with_suffix(".lock")):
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
    variables = [os.environ.get(name, "") for name in _COMPILER_VARIABLES]
    return folder() / (digest([instance.key, debug, variables]) + files.SUFFIX)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system drops this lock when the process ends. It only saves work, so a file system may do without locks."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(path.open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing is not enough if a child was forked.
        yield
