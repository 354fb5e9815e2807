"""The time, the memory and the launches of a step."""

import gc
import math
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

import torch
from torch.autograd import DeviceType

from ottava._tools.bench.stack import Inputs, Stack

_T = TypeVar("_T")


def is_gpu(device: torch.device) -> bool:
    """Only a GPU has work to wait for, launches to count, and an allocator that keeps figures."""
    return device.type == "cuda"


def _synchronize(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.synchronize(device)


def milliseconds(stack: Stack, inputs: Inputs, seconds: float) -> float:
    """The mean of steps that run back to back for about `seconds`.

    A GPU that rests between steps boosts its clock beyond what its power limit sustains, so nothing waits in between.
    """

    def mean_seconds(steps: int) -> float:
        _synchronize(inputs.x.device)
        start = perf_counter()
        for _ in range(steps):
            stack.step(inputs)
        _synchronize(inputs.x.device)
        return (perf_counter() - start) / steps

    estimate = mean_seconds(3)  # These also let the allocator settle after another rung's turn.
    return 1e3 * mean_seconds(max(3, math.ceil(seconds / estimate)))


def allocated(device: torch.device) -> int:
    """Bytes of live tensors on a GPU."""
    gc.collect()
    return torch.cuda.memory_allocated(device)


def memory(stack: Stack, inputs: Inputs, floor: int) -> tuple[int, int]:
    """The bytes that a forward pass leaves allocated, and the peak of a step, with its inputs.

    `floor` is what was allocated before the stack was built, so the peak counts its weights and whatever it caches.
    """
    device = inputs.x.device
    before = allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    y = stack.forward(inputs.x)
    kept = torch.cuda.memory_allocated(device) - before
    y.backward(inputs.grad)
    stack.drop_gradients(inputs)
    return kept, torch.cuda.max_memory_allocated(device) - floor + inputs.x.nbytes + inputs.grad.nbytes


def launches(stack: Stack, inputs: Inputs) -> tuple[int, int, float]:
    """The GPU's kernels, copies and fills in the forward pass and in the whole step, and their milliseconds.

    Once the profiler has run, every later launch in the process is slower. So this must come after all timing.
    """
    device = inputs.x.device
    y, forward = _profiled(lambda: stack.forward(inputs.x), device)
    _, backward = _profiled(lambda: y.backward(inputs.grad), device)
    stack.drop_gradients(inputs)
    if not forward or not backward:
        raise RuntimeError("the profiler saw no work on the GPU")
    return len(forward), len(forward) + len(backward), sum(forward + backward) / 1e3


def _profiled(function: Callable[[], _T], device: torch.device) -> tuple[_T, list[float]]:
    """The function's result, and the microseconds of each thing that it ran on the GPU."""
    _synchronize(device)
    # Without `acc_events`, the profiler warns about schedules, and there is none here.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        result = function()
        _synchronize(device)
    events = [e for e in profile.events() if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    return result, [event.time_range.elapsed_us() for event in events]
