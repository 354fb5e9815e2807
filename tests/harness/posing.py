"""Make the CPU take the path of a GPU, with something else in place of each launch."""

import ctypes
import importlib
import math
import pkgutil
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from ottava import _kernels
from ottava._ops import dense, reference
from ottava._ops.cuda import cublas
from ottava._runtime import driver, hardware, launch
from ottava._runtime.hardware import Chip
from ottava._runtime.replay import launch_graph, recording
from ottava._scaling import quantizers, state

_REAL_SCALED_ADDMM = getattr(F, "scaled_addmm_", None)


def pose_as(monkeypatch, capability, num_sms, load):
    """`load(kernel, options, arguments)` stands in for the compiler, and what it returns for the driver."""

    def load_instance(kernel, device, options, arguments):
        run = load(kernel, options, arguments)
        function = SimpleNamespace(
            launch=lambda programs, values, maps: run(programs, values),
            bind=partial(_bound, run),
            pointers=driver.pointer_indices(launch.Signature(arguments).formats),
        )
        return launch._Instance(
            function, [argument[1:] for argument in arguments if isinstance(argument, launch.Tiles)]
        )

    _pose_as_chip(monkeypatch, capability, num_sms)
    for user in (
        "attention",
        "fused_layer",
    ):  # The attention kernels have tests of their own, and are slow to interpret.
        monkeypatch.setattr(f"ottava._nn.{user}.select_dense", lambda *options: None if options[-1] else dense)
    monkeypatch.setattr(launch.Kernel, "_load", load_instance)
    monkeypatch.setattr(launch, "destination", lambda device: ())
    monkeypatch.setattr(torch, "empty", _poisoned(torch.empty))


def _bound(run, programs, values, maps, pointers):
    def bound(addresses):
        addressed = {at: addresses[source] + offset for at, source, offset in pointers}
        run(programs, [addressed.get(at, value) for at, value in enumerate(values)])

    return bound


class IdleDriver:
    """A CUDA driver whose every call succeeds and does nothing."""

    def __init__(self):
        self.loaded, self.launches = [], 0

    def cuModuleLoadData(self, module, cubin):
        self.loaded.append(cubin)
        return 0

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = {16: 132, 81: 228 * 1024}[attribute]  # An H100's SMs, and the shared memory of each.
        return 0

    def cuLaunchKernelEx(self, *arguments):
        self.launches += 1
        return 0

    def __getattr__(self, name):
        return lambda *arguments: 0


def pose_with_driver(monkeypatch, capability, num_sms):
    """The whole launcher runs, from a fresh start, against the driver that this returns."""
    idle = IdleDriver()
    _pose_as_chip(monkeypatch, capability, num_sms)
    monkeypatch.setattr(driver, "library", lambda: idle)
    monkeypatch.setattr(driver, "_context", driver._context.__wrapped__)
    monkeypatch.setattr(driver, "tensor_map", driver.tensor_map.__wrapped__)
    monkeypatch.setattr(launch, "destination", lambda device: (0, True))
    monkeypatch.setattr(recording, "_recordings", {})
    for module in pkgutil.walk_packages(_kernels.__path__, "ottava._kernels."):
        importlib.import_module(module.name)
    for kernel in launch.KERNELS.values():
        monkeypatch.setattr(kernel, "_instances", {})
    return idle


def _pose_as_chip(monkeypatch, capability, num_sms):
    def product(a, b, dtype, promote, bias=None):
        return reference.gemm(a, b, dtype, "promoted", bias)

    monkeypatch.setattr(hardware, "chip", lambda index: Chip(capability, num_sms))
    monkeypatch.setattr(hardware, "support", lambda device: hardware.Support())
    monkeypatch.setattr(state, "runnable", lambda settings, device: settings.recipe)
    monkeypatch.setattr(cublas, "product", product)
    monkeypatch.setattr(F, "scaled_addmm_", _scaled_addmm, raising=False)
    monkeypatch.setattr(launch_graph, "SHORTEST", math.inf)


def _scaled_addmm(total, a, b, a_scales, a_kind, b_scales, b_kind, **options):
    """`F.scaled_addmm_`, which only a GPU has, with the layouts that PyTorch's `ScaledBlas.cpp` demands."""
    if _REAL_SCALED_ADDMM is not None:
        meta = [torch.empty_like(x, device="meta") for x in (total, a, b, a_scales, b_scales)]
        _REAL_SCALED_ADDMM(*meta[:4], a_kind, meta[4], b_kind, **options)

    def values(codes, scales, kind):
        assert codes.stride(1) == 1 and not (len(codes) | codes.shape[1]) % 16
        if kind == F.ScalingType.TensorWise:
            return codes.float() * scales.view(())
        assert kind == F.ScalingType.BlockWise1x128 and not options["use_fast_accum"]
        assert codes.dtype == torch.float8_e4m3fn
        assert scales.shape == (len(codes), math.ceil(codes.shape[1] / 128)) and scales.t().is_contiguous()
        return codes.float() * scales.repeat_interleave(128, 1)[:, : codes.shape[1]]

    assert total.is_contiguous() and not total.data_ptr() % 16
    left, right = values(a, a_scales, a_kind), values(b.t(), b_scales, b_kind)
    return total.copy_(torch.addmm(total.float(), left, right.t(), beta=options["beta"]))


def _poisoned(empty):
    """New memory is full of NaN, so that reading what no kernel wrote shows."""

    def poisoned_empty(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if tensor.is_cpu:
            ctypes.memset(tensor.data_ptr(), 0xFF, tensor.nbytes)
        return tensor

    return poisoned_empty


def pose_in_plain_pytorch(monkeypatch, capability, cuda="12.9", triton_problem=""):
    """Modules on the CPU get the recipe that this GPU would get, and run it in plain PyTorch."""
    real_support = hardware.support.__wrapped__
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(hardware, "chip", lambda index: Chip(capability, 100))
    monkeypatch.setattr(hardware, "triton_problem", lambda: triton_problem)
    monkeypatch.setattr(hardware, "support", real_support)
    monkeypatch.setattr(
        state, "runnable", lambda settings, device: quantizers.runnable(settings, torch.device("cuda", 0))
    )
