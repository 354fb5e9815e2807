"""The processes that share a run, and how they agree. Without torchrun there is one, and nothing to agree on."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ottava._tools.train.settings import Parallel, TrainError

T = TypeVar("T")


class SharedError(TrainError):
    """Every rank raises this at the same point, so one of them is enough to report it."""


@dataclass(frozen=True)
class Ranks:
    """`parallel` is None without torchrun. `gather`, `sum`, `max` and `together` must be reached by every rank.

    They go over a gloo `group` of their own, so they do not queue behind a GPU's work.
    """

    parallel: Parallel | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # A weak reference. The group's threads end only when it is freed, and one that is still letting go of a tensor
    # when Python exits aborts the process.
    group: Callable[[], Any] = lambda: None

    @property
    def first(self) -> bool:
        """The first rank alone prints and writes."""
        return self.rank == 0

    def share(self, rows: Tensor) -> Tensor:
        """This rank's rows. If they do not divide evenly, the first ranks have one more."""
        return rows.tensor_split(self.size)[self.rank]

    def gather(self, value: T) -> list[T]:
        if self.parallel is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group())
        return values

    def sum(self, values: Tensor) -> list[float]:
        total = values.to("cpu", memory_format=torch.contiguous_format, copy=True)
        if self.parallel is not None:
            dist.all_reduce(total, group=self.group())
        return total.tolist()

    def max(self, value: int) -> int:
        if self.parallel is None:
            return value
        largest = torch.tensor([value], dtype=torch.int64, device="cpu")
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group())
        return int(largest)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all ranks after the block, which must hold no collective.

        A `TrainError` in any is raised in all.
        """
        problem = None
        try:
            yield
        except TrainError as error:
            problem = error
        for rank, message in enumerate(self.gather(None if problem is None else str(problem))):
            if message is not None:
                raise SharedError(f"rank {rank}: {message}" if rank else message) from problem


ALONE = Ranks()


@contextmanager
def joined(parallel: Parallel | None, *, gpu: bool) -> Iterator[Ranks]:
    """Joins the other ranks, if torchrun started this process. Report a `SharedError` before leaving the block."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        if parallel is not None:
            raise TrainError(
                f"--parallel {parallel} needs torchrun, as in: torchrun --nproc-per-node 2 -m ottava train"
            )
        yield ALONE
        return
    if not dist.is_available() or (gpu and not dist.is_nccl_available()):
        raise TrainError(f"this PyTorch was built without {'NCCL' if gpu else 'torch.distributed'}: leave torchrun out")
    try:
        local = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
        # NCCL starts at its first collective, by when each rank has chosen its GPU.
        dist.init_process_group("nccl" if gpu else "gloo")
        group = weakref.ref(dist.new_group(backend="gloo"))
    except (ValueError, RuntimeError) as error:
        raise TrainError(f"cannot join the other ranks: {' '.join(str(error).split())[:200]}") from error
    ranks = Ranks(parallel or Parallel.DDP, dist.get_rank(), dist.get_world_size(), *local, group)
    try:
        yield ranks
        ranks.gather(None)  # torchrun ends every rank once one exits with a status, so let the first finish printing.
    except TrainError as error:
        # The others may be inside a collective, so this rank must not wait for them. torchrun ends them.
        raise TrainError(f"rank {ranks.rank}: {error}") from error
    except RuntimeError as error:
        if "gloo/transport" not in str(error):  # gloo has no exception class of its own.
            raise
        raise TrainError(f"rank {ranks.rank} lost touch with another rank, and stops without saving") from error
    dist.destroy_process_group()
