"""Run a test's function in several real processes, which meet through a file and talk over loopback."""

import datetime
import multiprocessing
import os
import runpy
import tempfile
import warnings

import torch
import torch.distributed as dist
import torch.multiprocessing

multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "ottava"])


def on_ranks(count, function, *arguments, backend="gloo"):
    """`function(rank, *arguments)` must be at the top level of its file. A rank that waits in vain fails."""
    with tempfile.TemporaryDirectory() as folder:
        where = function.__code__.co_filename, function.__name__
        job = count, backend, f"file://{folder}/store", *where, arguments
        torch.multiprocessing.start_processes(_rank, job, count, start_method="forkserver")


def _rank(rank, count, backend, store, file, name, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("ignore", "FP8 on the CPU")
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, store, datetime.timedelta(seconds=90), count, rank)
    torch.manual_seed(0)
    runpy.run_path(file)[name](rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
