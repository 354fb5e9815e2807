"""Attention over `[batch, heads, sequence, dim]`: dense by the fastest of PyTorch's backends, the rest by ours."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention

from ottava import _device, _ops, _torch_internals
from ottava._ops import cudnn
from ottava._ops.twins import attention as twin

# cuDNN builds a plan for each new shape, which takes a tenth of a second or more. A job whose lengths keep changing
# gets it for its first shapes only.
_MOST_CUDNN_SHAPES = 16
_SHORTEST_FOR_CUDNN = 256
_cudnn_shapes: set[tuple[Sequence[int], Sequence[int]]] = set()
_LONGEST_FOR_OURS = 256  # Up to here ours are as fast as cuDNN, and much cheaper to launch.
_WIDEST_HEAD = 256


def select(*tensors: Tensor, channels: int = 0) -> _ops.Ops:
    """`fused.attention` or its twin, for these queries, keys or values, or for others like them with `channels`."""
    if any(_ops.select(x) is _ops.twins or x.dtype == torch.float64 for x in tensors):
        return twin
    if (channels or max(x.shape[-1] for x in tensors)) > _WIDEST_HEAD:
        _device.warn_once(
            f"With heads of more than {_WIDEST_HEAD} channels, attention that is not dense runs in plain PyTorch, "
            "which is slower and holds all its scores in memory."
        )
        return twin
    return _fused()


@functools.cache
def _fused() -> _ops.Ops:
    from ottava._ops.fused import attention

    return attention


def select_dense(x: Tensor, query: Sequence[int], key: Sequence[int], causal: bool, dropout: float) -> _ops.Ops | None:
    """What runs dense attention inside a block, for queries and keys of these shapes and otherwise like `x`.

    None means that PyTorch has a better backend, which needs an autograd node of its own.
    """
    if query[3] > _WIDEST_HEAD or (x.is_cuda and x.itemsize > 2):
        return None
    ours = select(x, channels=query[3])
    if key[2] <= _LONGEST_FOR_OURS:
        return ours
    if ours is twin or _device.chip(x.get_device()).capability < 90:
        return None
    row = x.new_empty(query[3], requires_grad=True)
    queries, keys = row.expand(query), row.expand(key)
    parameters = SDPAParams(queries, keys, keys, None, dropout, causal, query[1] != key[1])
    return cudnn if x.is_cuda and _suits_cudnn(query, key) and can_use_cudnn_attention(parameters) else ours


def attend_densely(query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout: float, scale: float) -> Tensor:
    """A causal mask is aligned with the first query and key. Keys and values may have fewer heads than queries."""
    grouped = query.shape[1] != key.shape[1]
    if query.numel() == 0 or key.numel() == 0:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        return query @ key.mT @ value  # Empty or zero, and attached to autograd.
    if query.is_cuda and _device.chip(query.get_device()).capability >= 90:
        parameters = SDPAParams(query, key, value, None, dropout, causal, grouped)
        if _suits_cudnn(query.shape, key.shape) and can_use_cudnn_attention(parameters):
            return _torch_internals.cudnn_attention(query, key, value, dropout, causal, scale)
        # Left to itself, SDPA may choose cuDNN on these chips.
        if query.shape[3] % 8 == 0 and can_use_flash_attention(parameters):
            return _torch_internals.flash_attention(query, key, value, dropout, causal, scale)
    return F.scaled_dot_product_attention(query, key, value, None, dropout, causal, scale=scale, enable_gqa=grouped)


def _suits_cudnn(query: Sequence[int], key: Sequence[int]) -> bool:
    if key[2] < _SHORTEST_FOR_CUDNN or torch.are_deterministic_algorithms_enabled():
        return False
    shapes = query, key
    if shapes not in _cudnn_shapes:
        if len(_cudnn_shapes) == _MOST_CUDNN_SHAPES:
            _device.warn_once(
                f"Attention has met more than {_MOST_CUDNN_SHAPES} shapes. New ones use flash attention, which needs "
                "no set-up for a shape but is slower than cuDNN on long sequences. Padding to a few lengths avoids it."
            )
            return False
        _cudnn_shapes.add(shapes)
    return True
