"""The device that a run uses, and the signals that stop it."""

import re
import signal
import sys
import threading
from types import FrameType
from typing import Any, Self

import torch

from ottava._train.settings import TrainError


def select_device(name: str | None) -> torch.device:
    """The named device, or the GPU if there is one. A GPU becomes the current device."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise TrainError(f"--device must be cpu, cuda or cuda:N, not {name}")
    if not torch.cuda.is_available():
        raise TrainError(f"--device {name}: PyTorch finds no GPU here; use --device cpu")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise TrainError(f"--device {name}: the last GPU here is cuda:{torch.cuda.device_count() - 1}")
    torch.cuda.set_device(index)
    torch.cuda.reset_peak_memory_stats(index)
    return torch.device("cuda", index)


def peak_memory(device: torch.device) -> int:
    """Bytes of tensors on a GPU, or of the whole process on a CPU; 0 if the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "DefaultCPUAllocator" in str(error)


class StopRequest:
    """Turns the first Ctrl-C or SIGTERM into a flag, so that no step is left half done. A second acts as usual."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.signal = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
