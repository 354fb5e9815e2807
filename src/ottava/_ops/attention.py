"""Attention over `[batch, heads, sequence, dim]`: dense by the fastest of PyTorch's backends, the rest by ours."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention

from ottava import _device, _ops, _torch_internals
from ottava._ops.twins import attention as twin

# cuDNN builds a plan for each new shape, which takes a tenth of a second or more. A job whose lengths keep changing
# gets it for its first shapes only.
_MOST_CUDNN_SHAPES = 16
_SHORTEST_FOR_CUDNN = 256
_cudnn_shapes: set[tuple[torch.Size, torch.Size]] = set()
_WIDEST_HEAD = 256


def select(*tensors: Tensor) -> _ops.Ops:
    """`fused.attention` or its twin, for these queries, keys or values."""
    if any(_ops.select(x) is _ops.twins or x.dtype == torch.float64 for x in tensors):
        return twin
    if any(x.shape[-1] > _WIDEST_HEAD for x in tensors):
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


def attend_densely(query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout: float, scale: float) -> Tensor:
    """A causal mask is aligned with the first query and key. Keys and values may have fewer heads than queries."""
    grouped = query.shape[1] != key.shape[1]
    if query.numel() == 0 or key.numel() == 0:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        return query @ key.mT @ value  # Empty or zero, and attached to autograd.
    if query.is_cuda and _device.chip(query.get_device()).capability >= 90:
        parameters = SDPAParams(query, key, value, None, dropout, causal, grouped)
        if _suits_cudnn(query, key) and can_use_cudnn_attention(parameters):
            return _torch_internals.cudnn_attention(query, key, value, dropout, causal, scale)
        # Left to itself, SDPA may choose cuDNN on these chips.
        if query.shape[3] % 8 == 0 and can_use_flash_attention(parameters):
            return _torch_internals.flash_attention(query, key, value, dropout, causal, scale)
    return F.scaled_dot_product_attention(query, key, value, None, dropout, causal, scale=scale, enable_gqa=grouped)


def _suits_cudnn(query: Tensor, key: Tensor) -> bool:
    if key.shape[2] < _SHORTEST_FOR_CUDNN or torch.are_deterministic_algorithms_enabled():
        return False
    shapes = query.shape, key.shape
    if shapes not in _cudnn_shapes:
        if len(_cudnn_shapes) == _MOST_CUDNN_SHAPES:
            _device.warn_once(
                f"Attention has met more than {_MOST_CUDNN_SHAPES} shapes. New ones use flash attention, which needs "
                "no set-up for a shape but is slower than cuDNN on long sequences. Padding to a few lengths avoids it."
            )
            return False
        _cudnn_shapes.add(shapes)
    return True
