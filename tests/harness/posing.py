"""Make the CPU take the path of a GPU, with something else in place of each launch."""

import ctypes
from types import SimpleNamespace

import torch

from ottava import _device
from ottava._kernels import driver, launch
from ottava._ops import twins
from ottava._ops.fused import cublas
from ottava._records import Chip
from ottava._scaling import state


def pose_as(monkeypatch, capability, processors, load):
    """`load(kernel, options, arguments)` stands in for the compiler, and what it returns for the driver."""

    def load_instance(kernel, device, options, arguments):
        run = load(kernel, options, arguments)
        function = SimpleNamespace(
            launch=lambda programs, values, maps: run(programs, values),
            pointers=driver.pointer_indices(launch.Signature(arguments).formats),
        )
        return launch._Instance(
            function, [argument[1:] for argument in arguments if isinstance(argument, launch.Tiles)]
        )

    def product(a, b, dtype, promote, bias=None):
        return twins.gemm(a, b, dtype, "promoted", bias)

    monkeypatch.setattr(_device, "chip", lambda index: Chip(capability, processors))
    monkeypatch.setattr(_device, "path", lambda device: _device.Path())
    monkeypatch.setattr(state, "runnable", lambda settings, device: settings.recipe)
    monkeypatch.setattr(cublas, "product", product)
    monkeypatch.setattr(launch.Kernel, "_load", load_instance)
    monkeypatch.setattr(launch, "destination", lambda device: ())
    monkeypatch.setattr(torch, "empty", _poisoned(torch.empty))


def _poisoned(empty):
    """New memory is full of NaN, so that reading what no kernel wrote shows."""

    def poisoned_empty(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if tensor.is_cpu:
            ctypes.memset(tensor.data_ptr(), 0xFF, tensor.nbytes)
        return tensor

    return poisoned_empty
