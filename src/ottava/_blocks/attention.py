"""The attention block, attention to a KV cache, and the block of the rotary embedding on its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import _ops
from ottava._blocks.function import Block, BlockCall, Context, admitted, new_dropout
from ottava._blocks.tree import Saved, flatten, unflatten
from ottava._core import torch_internals
from ottava._core.specs import Dropout, Rotary
from ottava._ops.attention import is_little, select
from ottava._ops.interface import AttentionOps, FullAttentionOps
from ottava._ops.pattern import AttentionResult, Cache, Pattern
from ottava._ops.reference import attention as reference_attention
from ottava._scaling.plan import Plan


class Attention(NamedTuple):
    """How attention is to run, apart from its queries, keys and values."""

    backend: AttentionOps
    pattern: Pattern
    dropout: float


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attention: Attention


class PatternGrads(NamedTuple):
    bias: Tensor | None
    offsets: Tensor | None


class AttentionGrads(NamedTuple):
    pattern: PatternGrads


class Grads(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attention: AttentionGrads


@dataclass
class SavedAttention(Saved):
    inputs: Inputs
    dropout: Dropout | None
    result: AttentionResult
    bias_needs_grad: bool

    def input_values(self) -> list[Tensor]:
        return [self.inputs.query, self.inputs.key, self.inputs.value]


def forward(context: Context, inputs: Inputs) -> tuple[Sequence[Tensor], SavedAttention]:
    query, key, value, (backend, pattern, rate) = inputs
    dropout = new_dropout(rate, query.device)
    with torch_internals.no_autocast():
        result = backend.forward(query, key, value, pattern, dropout)
    return [result.output], SavedAttention(inputs, dropout, result, context.gradient_dtype(pattern.bias) is not None)


def backward(context: Context, saved: SavedAttention, grads: Sequence[Tensor]) -> Grads:
    query, key, value, (backend, pattern, _) = saved.inputs
    with torch_internals.no_autocast():
        found = backend.backward(
            grads[0], query, key, value, pattern, saved.dropout, saved.result, saved.bias_needs_grad
        )
    return Grads(found.query, found.key, found.value, AttentionGrads(PatternGrads(found.bias, found.offsets)))


def formula(inputs: Inputs, saved: SavedAttention) -> list[Tensor]:
    """Returns the block's output in differentiable PyTorch, without dropout."""
    return [reference_attention.forward(inputs.query, inputs.key, inputs.value, inputs.attention.pattern, None).output]


_BLOCK = Block(forward, backward, formula)


def _context(x: Tensor, backend: Any) -> Context:
    return Context.of(_ops.select(x, use_reference=backend is reference_attention), Plan())


def attend(query: Tensor, key: Tensor, value: Tensor, attention: Attention, double_backward: bool = False) -> Tensor:
    """Returns attention over tensors `[batch, heads, tokens, dim]`.

    With `double_backward` and without dropout, the result has a second derivative.
    """
    inputs, small = flatten(Inputs(query, key, value, attention)), is_little(query.shape, key.shape)
    activations = (query, key, value) if double_backward and not attention.dropout else ()
    return BlockCall(_BLOCK, _context(query, attention.backend), inputs, small).apply(activations, are_saved=True)


class _CachedAttention(torch.autograd.Function):
    """Attention that writes to a cache. It is no block, because a block's passes may have no such effect."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, cache: Cache, pattern: Pattern, rotary: Any, rate: float
    ) -> Tensor:
        ops, dropout = select(query, key, value, cache.keys), new_dropout(rate, query.device)
        structure, tensors = flatten((query, key, value, pattern, rotary))
        query, key, value, pattern, rotary = unflatten(structure, admitted(ops, tensors))
        with torch_internals.no_autocast():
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
    """Adds the new keys and values to `cache`, and returns attention to all of them. See `attend_to_cache`."""
    if rotary is not None and not (len(rotary.query) and len(rotary.key)):  # Every sequence is empty.
        rotary = None
    return _CachedAttention.apply(query, key, value, cache, pattern, rotary, dropout)


class _Rotation(NamedTuple):
    backend: FullAttentionOps
    angles: Tensor
    interleaved: bool


class _RotaryInputs(NamedTuple):
    x: Tensor
    rotation: _Rotation


class _RotaryGrads(NamedTuple):
    x: Tensor


def _rotary_forward(context: Context, inputs: _RotaryInputs) -> tuple[Sequence[Tensor], _Rotation]:
    backend, angles, interleaved = inputs.rotation
    return [backend.rotate(inputs.x, angles, interleaved, backward=False)], inputs.rotation


def _rotary_backward(context: Context, saved: _Rotation, grads: Sequence[Tensor]) -> _RotaryGrads:
    return _RotaryGrads(saved.backend.rotate(grads[0], saved.angles, saved.interleaved, backward=True))


_ROTARY_BLOCK = Block(_rotary_forward, _rotary_backward)


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Returns the rotary embedding of `x [batch, heads, tokens, dim]`, by `angles [(batch,) tokens, channels]`."""
    angles = angles[None] if angles.ndim == 2 else angles
    if angles.requires_grad:
        return reference_attention.rotate(x, angles, interleaved, backward=False)
    rotation = _Rotation(select(x), angles, interleaved)
    return BlockCall(_ROTARY_BLOCK, _context(x, rotation.backend), flatten(_RotaryInputs(x, rotation))).apply()
