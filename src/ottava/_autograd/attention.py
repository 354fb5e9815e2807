"""Attention that is not dense, attention to a cache, and the rotary embedding on its own."""

from typing import Any

import torch
from torch import Tensor

from ottava import _torch_internals
from ottava._autograd import steps
from ottava._ops.attention import select, twin
from ottava._ops.pattern import Pattern
from ottava._records import Rotary


class _Attention(torch.autograd.Function):
    """The pattern's bias and offsets are arguments too, because autograd does not look inside a tuple."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Any, offsets: Any, pattern: Pattern, rate: float
    ) -> Tensor:
        ctx.ops, ctx.rate, ctx.numbers = select(query, key, value), rate, pattern.numbers
        seed = steps.new_seed(rate, query.device)
        with _torch_internals.no_autocast():
            made = ctx.ops.forward(query, key, value, pattern, steps.dropout_of(seed, rate))
        ctx.save_for_backward(query, key, value, seed, *pattern.tensors, *made)
        return made[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, seed, *saved = steps.begin_backward(ctx)
        pattern = Pattern.of(saved[:10], ctx.numbers)
        dropout, made = steps.dropout_of(seed, ctx.rate), tuple(saved[10:])
        with _torch_internals.no_autocast():
            grads = ctx.ops.backward(grad, query, key, value, pattern, dropout, made, ctx.needs_input_grad[3])
        return *grads, None, None


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    return _Attention.apply(query, key, value, pattern.bias, pattern.offsets, pattern, dropout)


class _CachedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, caches: Any, pattern: Pattern, rotary: Any, rate: float
    ) -> Tensor:
        ops, dropout = select(query, key, value), steps.dropout_of(steps.new_seed(rate, query.device), rate)
        with _torch_internals.no_autocast():
            query = ops.append(query, key, value, caches, pattern, rotary)
            return ops.infer(query, *caches, pattern, dropout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError("Attention with inference_params has no backward, because the cache keeps no graph")


def attend_cached(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    caches: tuple[Tensor, Tensor],
    pattern: Pattern,
    rotary: Rotary | None,
    dropout: float,
) -> Tensor:
    """Add the new keys and values to `caches`, and attend to all of them. The arguments are those of `append`."""
    return _CachedAttention.apply(query, key, value, caches, pattern, rotary, dropout)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        ctx.interleaved = interleaved
        ctx.save_for_backward(angles)
        return select(x).rotate(x, angles, interleaved, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return select(grad).rotate(grad, *steps.begin_backward(ctx), ctx.interleaved, backward=True), None, None


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """`x` is `[batch, heads, tokens, dim]`. `angles` is `[tokens, channels]`, or has a batch dimension too."""
    angles = angles[None] if angles.ndim == 2 else angles
    if angles.requires_grad:
        return twin.rotate(x, angles, interleaved, backward=False)
    return _Rotate.apply(x, angles, interleaved)
