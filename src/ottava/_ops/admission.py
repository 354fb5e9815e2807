"""The checks between PyTorch's tensors and the kernels, which see only an address, a shape and strides.

Every tensor that comes from a caller or from autograd passes through `admit` before it reaches a kernel. In the other
direction the rule is that a kernel writes only `main_grad`, the tensors that an optimizer updates, or memory that
Ottava has allocated for it. It never writes the result of a PyTorch operator: selective checkpointing may have kept
that result, and would not notice the write.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ottava._core import torch_internals

_VECTOR_BYTES = 16  # cuDNN, cuBLAS and TMA load this much at a time, and assume addresses that are multiples of it.
_PLAIN_CLASSES = frozenset((Tensor, nn.Parameter))


def admit(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors as ones whose memory holds their values, and raises for any that cannot be made so."""
    return list(tensors) if are_plain(tensors) else [_materialized(x) for x in tensors]


def can_admit(x: Tensor) -> bool:
    """Returns whether `admit` takes tensors of this class."""
    return not torch_internals.is_wrapper(x) or _is_pending(x)


def _is_pending(x: Tensor) -> bool:
    """Returns whether `x` is the result of a functional collective, which has memory once it has been waited for."""
    return hasattr(x, "trigger_wait")


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Returns whether all these tensors have memory that a kernel can read and write as it is."""
    return (
        _PLAIN_CLASSES.issuperset(map(type, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and all(map(torch_internals.storage_address, tensors))
    )


def _materialized(x: Any) -> Tensor:
    requires_grad = x.requires_grad  # A block reads this to know which gradients to make.
    if _is_pending(x):
        x = x.trigger_wait()
    if torch_internals.is_lazy(x):
        x = x.clone()
    if torch_internals.is_wrapper(x):
        raise TypeError(f"Ottava's kernels need a tensor with data of its own, not a {type(x).__name__}")
    if x.numel() and not torch_internals.storage_address(x):
        raise RuntimeError(f"A tensor of shape {list(x.shape)} has no memory: its storage has been freed")
    return x if x.requires_grad == requires_grad else x.detach().requires_grad_(requires_grad)


def is_aligned(x: Tensor) -> bool:
    """Returns whether the last dimension is contiguous, and each run along it starts at a multiple of 16 bytes."""
    *strides, last = x.stride()
    return last == 1 and not any(step * x.itemsize % _VECTOR_BYTES for step in (x.storage_offset(), *strides))


def aligned(x: Tensor) -> Tensor:
    """Returns `x` if it `is_aligned`, and otherwise a contiguous copy."""
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
    """Returns `x` with these strides and an aligned start, as a copy if it lies otherwise."""
    same = all(own == wanted or size == 1 for size, own, wanted in zip(x.shape, x.stride(), strides, strict=True))
    starts_aligned = not x.storage_offset() * x.itemsize % _VECTOR_BYTES
    return x if same and starts_aligned else x.new_empty_strided(x.shape, strides).copy_(x)


def dense_strides(x: Tensor) -> list[int]:
    """Returns the strides of a tensor without gaps that has the shape of `x`, and its order of dimensions."""
    strides, step = [0] * x.ndim, 1
    for dim in sorted(range(x.ndim), key=lambda dim: (x.stride(dim) or float("inf"), -dim)):
        strides[dim], step = step, step * x.shape[dim]
    return strides
