"""How many kernels to compile at once."""

import os
from pathlib import Path

from ottava._runtime.packs.instances import PackError

VARIABLES = ("NVTE_BUILD_MAX_JOBS", "MAX_JOBS")
_BYTES_PER_JOB = 2**30
_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")


def choose(option: int | None) -> int:
    """Zero leaves the choice to the machine, as it does in Transformer Engine."""
    given = [
        ("--jobs", "" if option is None else str(option)),
        *((n, os.environ.get(n, "").strip()) for n in VARIABLES),
    ]
    source, text = next(((source, text) for source, text in given if text), ("", "0"))
    if not text.isdecimal() or len(text) > 9:
        raise PackError(f"{source} must be a number of jobs, not {text!r}")
    return int(text) or max(1, min(_cores() + [free // _BYTES_PER_JOB for free in _free_bytes()]))


def _cores() -> list[int]:
    """Each limit that is known. A container sees every core of its host, whatever its quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    if len(quota) == 2:
        limits.append(-(-quota[0] // quota[1]))
    return limits


def _free_bytes() -> list[int]:
    lines = (line.split() for line in _text(_MEMINFO).splitlines())
    limits = [1024 * int(words[1]) for words in lines if words[:1] == ["MemAvailable:"]]
    # A container's usage counts cached files, which the system would drop. So allow one job's worth for this process.
    return limits + [
        most - _BYTES_PER_JOB for most in _numbers("memory.max") + _numbers("memory/memory.limit_in_bytes")
    ]


def _numbers(name: str) -> list[int]:
    """From a control group's file, which says "max" or -1 for no limit."""
    words = _text(_CGROUP / name).split()
    return list(map(int, words)) if all(map(str.isdecimal, words)) else []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
