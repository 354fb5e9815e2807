"""The folder that a run writes to."""

import itertools
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ottava._tools.train.settings import TrainError

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.json"
PLOT = "loss.png"
_RUNS = Path("runs")
_STAGING = re.compile(r"\.ottava-[0-9a-f]{32}\.partial")  # No folder of the user's has such a name.


def latest() -> Path | None:
    """The numbered folder that was made last."""
    runs = [path for path in _RUNS.glob("*") if path.name.isdecimal()]
    return max(runs, key=lambda path: int(path.name), default=None)


def _make_numbered() -> Path:
    """Makes the next of runs/001, runs/002, ..., even if other processes are doing the same."""
    last = latest()
    _RUNS.mkdir(exist_ok=True)
    numbers = itertools.count(int(last.name) + 1 if last else 1)
    while True:
        folder = _RUNS / f"{next(numbers):03}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def require_unused(folder: Path) -> None:
    if os.path.lexists(folder / CHECKPOINT):
        raise TrainError(f"{folder} already holds a run: add --resume to continue it, or choose another --out")
    for name in (METRICS, PLOT):
        if os.path.lexists(folder / name):
            raise TrainError(f"{folder} holds {name} but no checkpoint to resume from: choose another --out")


@contextmanager
def claimed(folder: Path | None) -> Iterator[Path]:
    """Makes `folder`, or the next numbered one, keep other runs out, and clear what a killed run left half written."""
    new = folder is None or not folder.exists()
    folder = folder or _make_numbered()
    if folder.exists() and not folder.is_dir():
        raise TrainError(f"{folder} is a file: --out needs a folder")
    if any("\ud800" <= character <= "\udfff" for character in str(folder)):
        raise TrainError(f"{folder} is not a UTF-8 name, which safetensors needs to read a checkpoint: rename it")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        try:
            for path in folder.iterdir():
                if _STAGING.fullmatch(path.name):
                    shutil.rmtree(path, ignore_errors=True)
            with _staging(folder, folder):
                pass  # This finds a read-only folder now, not after hours of training.
            yield folder
        finally:
            if new:
                with suppress(OSError):
                    folder.rmdir()  # Only if nothing was saved. Left behind, it would hide the last run from --resume.


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system drops this lock when the process ends, however it ends."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TrainError(f"another run is writing to {folder}: choose another --out") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder, which is no reason not to train.
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _staging(target: Path, folder: Path) -> Iterator[Path]:
    """Makes a temporary folder inside `folder`, and turns an `OSError` into a `TrainError` that names `target`."""
    # A folder and not a file, because safetensors puts temporary files of its own beside the one that it writes.
    staging = folder / f".ottava-{uuid.uuid4().hex}.partial"
    try:
        staging.mkdir()
        yield staging
    except OSError as error:
        raise TrainError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Replaces `path`, in a claimed folder, with what `write` makes. At any moment it is the old file or the new."""
    with _staging(path, path.parent) as staging:
        staged = staging / path.name
        staged.touch()
        usual_mode = staged.stat().st_mode
        write(staged)
        if staged.stat().st_mode != usual_mode:  # safetensors makes its files private, whatever the umask.
            staged.chmod(usual_mode)
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
        staged.replace(path)
