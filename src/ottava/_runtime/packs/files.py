"""Where packs and the cache are kept, and how a file that others may be reading is written."""

import os
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

SUFFIX = ".pack"
_OURS = re.compile(r"[0-9a-f]{16,64}\.(pack|lock|trials)(\.[0-9a-f]{32}\.partial)?")


def home() -> Path:
    if chosen := os.environ.get("OTTAVA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ottava")


def cache_folder() -> Path:
    return home() / "compiled"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a lock, which the system drops when the process ends. It only saves work, so it may be unavailable."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(path.open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing is not enough if a child was forked.
        yield


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file so that `path` is at any moment the old one or the new, whatever happens to the writers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        staged.write_bytes(data)
        staged.replace(path)
    finally:
        with suppress(OSError):
            staged.unlink()


def packs_in(folder: Path) -> list[Path]:
    return [path for path in _ours(folder) if path.suffix == SUFFIX]


def clear(folder: Path) -> int:
    """Removes what Ottava put in `folder`, and nothing else. Returns the number of packs among that."""
    paths = _ours(folder)
    for path in paths:
        path.unlink(missing_ok=True)
    return sum(path.suffix == SUFFIX for path in paths)


def _ours(folder: Path) -> list[Path]:
    names = os.listdir(folder) if os.access(folder, os.R_OK) and folder.is_dir() else []
    return [folder / name for name in sorted(names) if _OURS.fullmatch(name)]
