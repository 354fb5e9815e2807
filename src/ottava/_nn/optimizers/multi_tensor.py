"""The helpers with which trainers clip and copy gradients, on PyTorch's `_foreach` operators.

Each takes a chunk size, which it ignores, and a `flag` `[1]`, which it sets to 1 if a value is not finite.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ottava._core import torch_internals
from ottava._core.tensors import local_part

Lists = Sequence[Sequence[Tensor]]


class MultiTensorApply:
    """Calls one of the helpers, on this rank's shards of any DTensors, and without the empty tensors."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: Lists, *args: Any) -> Any:
        lists = [[x for x in map(local_part, tensors) if x.numel()] for tensors in tensor_lists]
        return op(self.chunk_size, noop_flag_buffer, lists, *args)


multi_tensor_applier = MultiTensorApply(65536)


@torch.no_grad()
def multi_tensor_scale(chunk_size: int, flag: Tensor, tensor_lists: Lists, scale: float | Tensor) -> None:
    """Writes each tensor of the first list, times `scale`, into that of the second. They may be the same tensor."""
    sources, targets = map(list, tensor_lists)
    if not (pairs := list(zip(sources, targets, strict=True))):
        return
    flag.masked_fill_(~torch_internals.norms(sources, torch.inf).isfinite().all(), 1)
    factor: Any = scale.reshape(()) if isinstance(scale, Tensor) else scale
    if not isinstance(scale, Tensor) and scale == 1:
        torch_internals.update_in_place(targets, sources, overwrite=True)
    elif all(_can_scale_a_copy(source, target, scale) for source, target in pairs):
        if any(source is not target for source, target in pairs):
            torch_internals.update_in_place(targets, sources, overwrite=True)
        torch_internals.multiply_in_place(targets, factor)
    else:
        for source, target in pairs:
            torch.mul(source.float(), factor, out=target)


multi_tensor_scale_tensor = multi_tensor_scale


def _can_scale_a_copy(source: Tensor, target: Tensor, scale: float | Tensor) -> bool:
    """Returns whether a copy and a product in place round only once.

    PyTorch rounds the scale to a 16-bit target's type, unless it is a Python number and the target is on a GPU.
    """
    keeps_scale = not target.is_cpu and not isinstance(scale, Tensor)
    return target.dtype == torch.float32 or (target.dtype == source.dtype and keeps_scale)


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, flag: Tensor, tensor_lists: Lists, per_tensor: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the FP32 norm `[1]` of all tensors in the one list, and with `per_tensor` that of each."""
    (tensors,) = tensor_lists
    each = torch_internals.norms(tensors, 2) if tensors else flag.new_empty(0, dtype=torch.float32)
    total = torch.linalg.vector_norm(each, keepdim=True)
    flag.masked_fill_(~total.isfinite(), 1)
    return total, each if per_tensor else each[:0]
