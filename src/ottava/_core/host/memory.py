"""How much host memory this process can still take, and how to recognise running out of memory."""

import errno
import os
import re
import sys
from pathlib import Path

import torch

_MEMINFO, _STATUS = Path("/proc/meminfo"), Path("/proc/self/status")
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_bytes(processes: int = 1) -> int:
    """Returns the most host memory that each of `processes` could still take, or `sys.maxsize` if that is unknown.

    Ask before reading a large file: Linux kills a process that runs out of memory, which leaves no error to report.
    """
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    machine, process = _sizes(_MEMINFO), _sizes(_STATUS)
    shared = [machine.get("MemAvailable", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))]
    for text in map(_text, _CONTAINER_LIMITS):
        if text.isdecimal():  # A container's own usage counts cached files, which the system would drop.
            shared.append(int(text) - processes * process.get("RssAnon", 0))
    free = (min(shared) + machine.get("SwapFree", 0)) // processes
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        free = min(free, address_space - process.get("VmSize", 0))
    return max(free, 0)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` says that the host or a GPU has run out of memory."""
    # PyTorch raises a plain RuntimeError when it cannot allocate host memory or map a file.
    signs = "DefaultCPUAllocator", os.strerror(errno.ENOMEM)
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(sign in str(error) for sign in signs)


def in_words(size: int) -> str:
    """Returns a number of bytes as MiB or GiB, for a message."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _sizes(path: Path) -> dict[str, int]:
    return {name: 1024 * int(size) for name, size in re.findall(r"^(\w+):\s+(\d+) kB$", _text(path), re.MULTILINE)}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
