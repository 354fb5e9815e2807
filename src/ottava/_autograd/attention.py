"""Attention as a block, attention to a cache, and the rotary embedding on its own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _ops, _torch_internals
from ottava._autograd import saving, steps
from ottava._autograd.running import run_backward, run_forward
from ottava._ops import Ops
from ottava._ops.attention import is_little, select, twin
from ottava._ops.pattern import PATTERN_TENSORS, Cache, Gradients, Pattern
from ottava._records import Rotary

_MOST_MADE = 4  # By any backend, for its backward.
KEPT = 3 + PATTERN_TENSORS + 1 + _MOST_MADE


class Spec(NamedTuple):
    ops: Ops
    small: bool
    backend: Ops
    dropout: float
    numbers: tuple[Any, ...]  # Those of the `Pattern`.
    for_bias: bool = False
    casts_gradients: tuple[bool, ...] = ()


def forward(spec: Spec, gemms: tuple[Any, ...], tensors: list[Any]) -> tuple[Any, ...]:
    """From the queries, keys, values and the pattern's tensors."""
    seed, pattern = steps.new_seed(spec.dropout, tensors[0].device), Pattern.of(tensors[3:], spec.numbers)
    with _torch_internals.no_autocast():
        made = spec.backend.forward(*tensors[:3], pattern, steps.dropout_of(seed, spec.dropout))
    return made[0], *tensors, seed, *made, *[None] * (_MOST_MADE - len(made))


def backward(spec: Spec, gemms: tuple[Any, ...], tensors: list[Any]) -> Gradients:
    grad, query, key, value, *masks, seed = tensors[:-_MOST_MADE]
    pattern, dropout = Pattern.of(masks, spec.numbers), steps.dropout_of(seed, spec.dropout)
    made = tuple([tensor for tensor in tensors[-_MOST_MADE:] if tensor is not None])
    with _torch_internals.no_autocast():
        return spec.backend.backward(grad, query, key, value, pattern, dropout, made, spec.for_bias)


class _Attention(_torch_internals.Function):
    """The pattern's bias and offsets are arguments too, because autograd does not look inside a tuple."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, pattern: Pattern, *tensors: Any) -> Tensor:
        return run_forward(ctx, forward, spec, (), [*tensors[:3], *pattern.tensors])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *run_backward(ctx, backward, [grad])


def attend(backend: Ops, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, dropout: float) -> Tensor:
    ops, small = _ops.select(query, plain=backend is twin), is_little(query.shape, key.shape)
    for_bias = pattern.bias is not None and pattern.bias.requires_grad
    spec = Spec(ops, small, backend, dropout, pattern.numbers, for_bias)
    return _Attention.apply(spec, pattern, query, key, value, pattern.bias, pattern.offsets)


class _CachedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, cache: Cache, pattern: Pattern, rotary: Any, rate: float
    ) -> Tensor:
        ops, dropout = select(query, key, value, cache.keys), steps.dropout_of(steps.new_seed(rate, query.device), rate)
        query, key, value = steps.admitted(ops, (query, key, value))
        if rotary is not None:
            rotary = Rotary._make([*steps.admitted(ops, rotary[:2]), rotary.interleaved])
        pattern = Pattern.of(steps.admitted(ops, pattern.tensors), pattern.numbers)
        with _torch_internals.no_autocast():
            return ops.attend_to_cache(query, key, value, cache, pattern, rotary, dropout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError("Attention with inference_params has no backward, because the cache keeps no graph")


def attend_cached(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Cache,
    pattern: Pattern,
    rotary: Rotary | None,
    dropout: float,
) -> Tensor:
    """Add the new keys and values to `cache`, and attend to all of them. The arguments are those of `append`."""
    if rotary is not None and not (len(rotary.query) and len(rotary.key)):  # Every sequence is empty.
        rotary = None
    return _CachedAttention.apply(query, key, value, cache, pattern, rotary, dropout)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        ctx.interleaved, ctx.ops = interleaved, select(x)
        x, angles = steps.admitted(ctx.ops, (x, angles))
        saving.save(ctx, [angles])
        return ctx.ops.rotate(x, angles, interleaved, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.ops.rotate(*steps.begin_backward(ctx, ctx.ops, [grad]), ctx.interleaved, backward=True), None, None


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """`x` is `[batch, heads, tokens, dim]`. `angles` is `[tokens, channels]`, or has a batch dimension too."""
    angles = angles[None] if angles.ndim == 2 else angles
    if angles.requires_grad:
        return twin.rotate(x, angles, interleaved, backward=False)
    return _Rotate.apply(x, angles, interleaved)
