"""Chooses the backend that runs attention over `[batch, heads, sequence, dim]`: one of PyTorch's, or ours."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, cudnn_sdp_enabled, flash_sdp_enabled

from ottava._core import torch_internals
from ottava._core.fallback import warn_once
from ottava._ops import admission, dense
from ottava._ops.interface import AttentionOps, FullAttentionOps
from ottava._ops.reference import attention as reference_attention
from ottava._runtime import hardware

# cuDNN builds a plan for each new shape, which takes a tenth of a second or more. A job whose lengths keep changing
# gets it for its first shapes only.
_MOST_CUDNN_SHAPES = 16
_cudnn_shapes: set[tuple[Sequence[int], Sequence[int]]] = set()
# Our kernels cost the host far less than cuDNN, and at this many keys they are as fast on the GPU. They also take what
# has under this many multiply-adds in its scores: an estimate of where the host stops setting the pace.
_FEW_KEYS, _LITTLE_WORK = 256, 2e10
_WIDEST_HEAD = 256


def select(*tensors: Tensor, channels: int = 0) -> FullAttentionOps:
    """Returns our kernels or else the reference, for these queries, keys or values, or for others like them with
    `channels`.
    """
    if any(_lacks_kernels(x) or x.dtype == torch.float64 for x in tensors):
        return reference_attention
    if any(x.itemsize == 1 for x in tensors) and (reason := hardware.support(tensors[0].device).no_fp8):
        warn_once(f"Attention to an FP8 cache runs in plain PyTorch, which is slow, because {reason}.")
        return reference_attention
    if (channels or max(x.shape[-1] for x in tensors)) > _WIDEST_HEAD:
        warn_once(
            f"With heads of more than {_WIDEST_HEAD} channels, attention that is not dense runs in plain PyTorch, "
            "which is slower and holds all its scores in memory."
        )
        return reference_attention
    return _kernels()


def _lacks_kernels(x: Tensor) -> bool:
    support = hardware.support(x.device)
    return bool(support.no_kernels or support.no_attention) or x.numel() == 0


@functools.cache
def _kernels() -> FullAttentionOps:
    from ottava._ops.cuda import attention

    return attention


class Allowed(NamedTuple):
    """The backends that PyTorch's settings allow now.

    Apart from its arguments, `select_dense` depends on these alone.
    """

    flash: bool  # Ours counts as flash attention.
    cudnn: bool

    @staticmethod
    def now() -> "Allowed":
        if torch_internals.transforms_are_active():
            return Allowed(False, False)
        return Allowed(flash_sdp_enabled(), cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled())


def select_dense(
    x: Tensor, query: Sequence[int], key: Sequence[int], causal: bool, dropout: float
) -> AttentionOps | None:
    """Returns the backend for dense attention, for queries and keys of these shapes that are otherwise like `x`.

    None means `attend_densely`, which needs an autograd node of its own. A causal mask starts at the first key.
    """
    allowed = Allowed.now()
    if not allowed.flash or 0 in (*query, *key) or query[3] > _WIDEST_HEAD:
        return None
    if _lacks_kernels(x):
        return dense if x.is_cpu and not dropout else None
    if x.itemsize > 2 or hardware.chip(x.get_device()).capability < 90:
        return None
    if key[2] <= _FEW_KEYS or is_little(query, key) or not (allowed.cudnn and x.is_cuda):
        return _kernels()
    if _cudnn_accepts(x, query, key, causal, dropout):
        return dense if _has_room_for_cudnn(query, key) else _kernels()
    if dropout and _cudnn_accepts(x, query, key, causal, 0.0):
        warn_once(
            f"Attention with a dropout of {dropout} runs on Ottava's kernels, which are slower than cuDNN. With this "
            "PyTorch and GPU, cuDNN takes only multiples of 1/16, such as 0.0625 and 0.125."
        )
    return _kernels()


def _cudnn_accepts(x: Tensor, query: Sequence[int], key: Sequence[int], causal: bool, dropout: float) -> bool:
    """Returns whether cuDNN runs this call, and with the rate of dropout that it asks for."""
    # Some of cuDNN's kernels round the rate to sixteenths. Hopper's do not, as a GPU test shows.
    if (16 * dropout) % 1 and hardware.chip(x.get_device()).capability != 90:
        return False
    row = x.new_empty(query[3]).requires_grad_()
    queries, keys = row.expand(query), row.expand(key)
    return can_use_cudnn_attention(SDPAParams(queries, keys, keys, None, dropout, causal, query[1] != key[1]))


def is_little(query: Sequence[int], key: Sequence[int]) -> bool:
    """Returns whether attention of these shapes takes the GPU less time than cuDNN takes the host."""
    return math.prod(query) * key[2] < _LITTLE_WORK


def attend_densely(query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout: float, scale: float) -> Tensor:
    """Returns attention by PyTorch's SDPA, with autograd. Keys and values may have fewer heads than queries."""
    grouped = query.shape[1] != key.shape[1]
    if query.numel() == 0 or key.numel() == 0:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        return query @ key.mT @ value  # Empty or zero, and attached to autograd.
    dropout = dropout or dense.NO_DROPOUT
    y = F.scaled_dot_product_attention(query, key, value, None, dropout, causal, scale=scale, enable_gqa=grouped)
    if (
        y.is_cuda and y.requires_grad and not torch_internals.is_transformed_or_traced()
    ):  # It may be cuDNN's. See `dense.backward`.
        strides = y.stride()
        y.register_hook(lambda grad: None if grad is None else admission.with_strides(grad, strides))
    return y


def _has_room_for_cudnn(query: Sequence[int], key: Sequence[int]) -> bool:
    """Returns whether cuDNN has a plan for these shapes, or may build one more."""
    if (query, key) not in _cudnn_shapes:
        if len(_cudnn_shapes) == _MOST_CUDNN_SHAPES:
            warn_once(
                f"Attention has met more than {_MOST_CUDNN_SHAPES} large shapes. New ones use Ottava's kernels, which "
                "need no set-up for a shape but are slower than cuDNN. Padding to a few lengths avoids it."
            )
            return False
        _cudnn_shapes.add((query, key))
    return True
