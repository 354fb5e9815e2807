"""The device that a run uses, and its memory."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ottava._core.host.memory import is_out_of_memory
from ottava._tools.train.ranks import ALONE, Ranks
from ottava._tools.train.settings import TrainError

_OUT_OF_MEMORY = "out of memory: use a smaller --batch, --sequence or model, or in FP8 --memory lean"


def select_device(name: str | None, ranks: Ranks = ALONE) -> torch.device:
    """The named device, or this rank's GPU if there is one. A GPU becomes the current device."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise TrainError(f"--device must be cpu, cuda or cuda:N, not {name}")
    if not torch.cuda.is_available():
        raise TrainError(f"--device {name}: PyTorch finds no GPU here; use --device cpu")
    if match[1] and ranks.local_size > 1:
        raise TrainError(f"--device {name} would put every rank on one GPU: choose GPUs with CUDA_VISIBLE_DEVICES")
    if ranks.local_rank >= (count := torch.cuda.device_count()):
        raise TrainError(f"each rank needs a GPU of its own, and this machine has {count}: lower --nproc-per-node")
    index = int(match[1] or ranks.local_rank)
    if index >= count:
        raise TrainError(f"--device {name}: the last GPU here is cuda:{count - 1}")
    torch.cuda.set_device(index)
    torch.cuda.reset_peak_memory_stats(index)
    return torch.device("cuda", index)


def require_memory(device: torch.device, needed: int) -> None:
    """Refuses at once what cannot fit. On a CPU the system would otherwise kill the process without a word."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif sys.platform == "win32":
        return
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > total:
        raise TrainError(
            f"this run needs over {needed / 2**30:,.1f} GiB, and {device} has {total / 2**30:,.1f} GiB: "
            "use a smaller --batch, --sequence or model"
        )


def peak_memory(device: torch.device) -> int:
    """Bytes of tensors on a GPU, or of the whole process on a CPU; 0 if the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def plain_errors(out_of_memory: str = _OUT_OF_MEMORY) -> Iterator[None]:
    """Turns a lack of memory, or a file that cannot be used, into a `TrainError`."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise TrainError(f"cannot use {error.filename}: {error.strerror}") from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainError(out_of_memory) from error
