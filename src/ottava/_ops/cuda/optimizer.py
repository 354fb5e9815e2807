"""Sorts parameters into launches of Adam's kernel."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.adam import EXP_AVG_SQ, AdamStep, AdamTensors
from ottava._core.fallback import warn_once
from ottava._core.formats import E4M3
from ottava._core.sizes import ceil_div
from ottava._kernels.optimizer import Scaling, adam_kernel
from ottava._ops import admission
from ottava._ops.reference import optimizer as reference
from ottava._runtime import hardware
from ottava._runtime.launch import Const, Count, Options, Stride

_PER_LAUNCH = 32  # Their pointers and sizes take under half of the 4 KiB that a kernel's arguments may.
_WARPS, _CHUNK = 8, Const(16384)


def adam(parameters: Sequence[AdamTensors], step: AdamStep) -> None:
    alike: dict[Hashable, list[AdamTensors]] = defaultdict(list)
    for own in parameters:
        if problem := _problem(own):
            warn_once(f"FusedAdam updates some tensors in plain PyTorch, which is slow, because {problem}.")
            reference.adam([own], step)
        elif own.master.numel():
            own = own._replace(grad=admission.with_strides(admission.admit([own.grad])[0], own.master.stride()))
            alike[own.master.numel() % 16 == 0, own.master_is_copy, *map(_kind, own.tensors)].append(own)
    for group in alike.values():
        for start in range(0, len(group), _PER_LAUNCH):
            _launch(group[start : start + _PER_LAUNCH], step)


def _problem(own: AdamTensors) -> str:
    """Returns why the kernel cannot update these tensors in place, or an empty string."""
    written = [x for x in (*own.states, own.rounded) if x is not None]
    admission.admit(written)  # It raises for any without memory.
    if not all(x.is_contiguous() for x in written):
        strides = tuple(admission.dense_strides(own.master))
        if any(x.stride() != strides for x in written):
            return "they have gaps, or lie otherwise than their states"
    return hardware.support(own.master.device).no_fp8 if any(x.dtype == E4M3 for x in written) else ""


def _kind(x: Tensor | None) -> Hashable:
    """Returns what the kernel is specialised on. With one kind to a launch, the instances are few."""
    return x if x is None else (x.dtype, x.ndim > 0 and x.data_ptr() % 16 == 0)


def _launch(batch: list[AdamTensors], step: AdamStep) -> None:
    first, padded = batch[0], batch + batch[-1:] * (_PER_LAUNCH - len(batch))
    sizes = tuple(Stride(own.master.numel()) for own in padded)
    starts = tuple(map(Count, itertools.accumulate((ceil_div(size, _CHUNK) for size in sizes), initial=0)))
    columns = zip(*(own.tensors for own in padded), strict=True)
    tensors = AdamTensors(*(None if column[0] is None else column for column in columns))
    limits, device = first.limits(), first.master.device
    floors = None, None, limits[EXP_AVG_SQ] and reference.smallest(first.exp_avg_sq.dtype)
    amaxes = torch.zeros(len(batch), 3, dtype=torch.float32, device=device) if any(limits) else None
    arguments = tensors, sizes, starts[:-1], step, tuple(map(Scaling, limits, floors)), amaxes
    widest = max(x.itemsize for x in (*first.states, first.grad))
    block = Const(32 * _WARPS * 16 // widest)  # 16 bytes a thread.
    programs, options = starts[len(batch)], Options(_WARPS)
    for measures in (False,) if amaxes is None else (True, False):
        adam_kernel(first.master.get_device(), programs, options, *arguments, measures, block, _CHUNK)
    if amaxes is not None:
        scales = [reference.next_scale(amax, limit or 1.0) for amax, limit in zip(amaxes.t(), limits, strict=True)]
        torch_internals.update_in_place([own.scales for own in batch], torch.stack(scales, 1).unbind(), overwrite=True)
