"""Run a test's function in several real processes, which meet through a file and talk over loopback."""

import collections
import contextlib
import datetime
import importlib
import multiprocessing
import os
import runpy
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from ottava._core import torch_internals

multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "ottava"])


def on_ranks(count, function, *arguments, backend="gloo"):
    """`function(rank, *arguments)` must be at the top level of its file. A rank that waits in vain fails."""
    with tempfile.TemporaryDirectory() as folder:
        job = count, backend, f"file://{folder}/store", _address(function), arguments
        torch.multiprocessing.start_processes(_rank, job, count, start_method="forkserver")


def on_ranks_with_kernels(count, function, *arguments):
    """`function(rank, device, *arguments)` runs the kernels: on a GPU over NCCL, or else in the interpreter."""
    pytest.importorskip("triton")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    on_ranks(count, _with_kernels, _address(function), *arguments, backend=backend)


def _with_kernels(rank, address, *arguments):
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cpu":
        from harness import interpreter, posing

        importlib.import_module("harness.gluon")
        posing.pose_as(pytest.MonkeyPatch(), capability=90, num_sms=2, load=interpreter.load)
    _at(address)(rank, device, *arguments)


def _address(function):
    return function.__code__.co_filename, function.__name__


def _at(address):
    file, name = address
    return runpy.run_path(file)[name]


def _rank(rank, count, backend, store, address, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("ignore", "FP8 on the CPU")
    if backend == "nccl":
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, store, datetime.timedelta(seconds=90), count, rank)
    torch.manual_seed(0)
    _at(address)(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def whole(tensors):
    """The same names, with each DTensor gathered."""
    return {name: getattr(x, "full_tensor", x.detach)() for name, x in tensors.items()}


# For each operator of a collective, its name and which of its arguments a rank contributes.
_COLLECTIVES = {
    "_allgather_base_": ("all_gather", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "allreduce_": ("all_reduce", 0),
    "alltoall_base_": ("all_to_all", 1),
}


@contextlib.contextmanager
def counting_bytes():
    """Counts the bytes that this rank hands to each kind of collective."""
    counts = collections.Counter()

    def note(operator, args, kwargs, result):
        if operator.namespace == "c10d":
            name, index = _COLLECTIVES[operator.overloadpacket.__name__]
            counts[name] += sum(x.nbytes for x in torch_internals.flatten(args[index])[0])

    with torch_internals.WatchOperators(note):
        yield counts
